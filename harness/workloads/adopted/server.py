"""multiprocessing's fork server, with torch and the test modules already imported in it."""

from __future__ import annotations

import contextlib
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any
from unittest import mock

import psutil

from harness.private import torch as private
from harness.rank.settings import seed_apart
from harness.supervisor import forkable

_MODULES = "HARNESS_WARM_MODULES"
_obstacle: str | None = None


def start_server(modules: list[str]) -> Any:
    """Return a multiprocessing context. Its server imports as much as leaves it safe to fork."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    for wanted in (modules, []):
        # The server is not told our sys.path.
        with mock.patch.dict(os.environ, {_MODULES: ",".join(wanted), "PYTHONPATH": os.pathsep.join(sys.path)}):
            multiprocessing.forkserver.ensure_running()
        (check := context.Process(target=_exit_if_spoiled)).start()
        check.join()
        if check.exitcode == 0:
            return context
        private.stop_fork_server()
    return multiprocessing.get_context("spawn")


def _exit_if_spoiled() -> None:
    os._exit(_obstacle is not None)


def run_rank(environ: dict[str, str], output: list[Any], target: Callable[..., None], args: Any, kwargs: Any) -> None:
    for fd, stream in enumerate(output, 1):
        os.dup2(stream.fileno(), fd)
    os.environ.clear()
    os.environ.update(environ)
    seed_apart(None)
    threading.Thread(target=_end_with_the_test_run, daemon=True).start()
    target(*args, **kwargs)


def _end_with_the_test_run() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    multiprocessing.connection.wait([parent.sentinel])
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os.kill(os.getpid(), signal.SIGKILL)


def _warm_up(modules: str) -> None:
    global _obstacle
    with private.counting_gpus_without_cuda():
        private.import_compiler()
        try:
            for module in filter(None, modules.split(",")):
                importlib.import_module(module)
        except BaseException:
            _obstacle = "failed"
    _obstacle = _obstacle or forkable.obstacle(())
    gc.freeze()


if _MODULES in os.environ:  # Importing this module is the fork server's only hook.
    _warm_up(os.environ.pop(_MODULES))
