"""--harness-adopt: MultiProcessTestCase keeps its own protocol, but its ranks are forked from a warm process."""

from __future__ import annotations

import multiprocessing.connection
import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

from harness.private import torch as private
from harness.verdict.merge import exit_cause
from harness.workloads.adopted import server

# torch reads these when it is imported, so a warm process would not notice that setUp has changed them.
_READ_ON_IMPORT = ("TORCH_DISTRIBUTED_DEBUG", "TORCH_LOGS", "TORCH_CPP_LOG_LEVEL", "OMP_NUM_THREADS", "PYTORCH_TEST_")


def _read_on_import() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_READ_ON_IMPORT)}


def adopt(candidates: Iterable[type | None], fail: Callable[[str], NoReturn]) -> None:
    """Adopt those of these classes that are MultiProcessTestCases. `fail` fails the running test."""
    base = private.multi_process_test_case()
    classes = {cls for cls in candidates if base and cls and issubclass(cls, base)}
    if not classes:
        return
    environment = _read_on_import()
    context = server.start_server(sorted({cls.__module__ for cls in classes}))

    def process_class(original: Callable[..., Any]) -> Callable[..., Any]:
        def make(target: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> Any:
            # As a spawned rank would, it gets the environment and the (captured) output of this moment.
            output = [multiprocessing.connection.Connection(os.dup(fd), readable=False) for fd in (1, 2)]
            launch = (dict(os.environ), output, target, args, kwargs or {})
            return context.Process(target=server.run_rank, name=name, args=launch)

        return make if _read_on_import() == environment else original

    private.adopt_test_case(base, process_class, partial(_wait_and_judge, fail))


def _wait_and_judge(
    fail: Callable[[str], NoReturn], processes: list[Any], timeout: float, accepted: set[int] | None, error_code: int
) -> None:
    """Wait without polling. torch looks at the exit code of rank 0 alone, so fail here for the others."""
    deadline = time.monotonic() + timeout
    while True:
        codes = [process.exitcode for process in processes]
        if error_code in codes:
            return  # torch reports this one, with its traceback.
        bad = [(rank, code) for rank, code in enumerate(codes) if accepted and code not in (None, *accepted)]
        if bad:
            for process in processes:
                process.kill()
            fail("; ".join(f"rank {rank}: {exit_cause(code)}" for rank, code in bad))
        running = [process.sentinel for process, code in zip(processes, codes, strict=True) if code is None]
        if not running or not multiprocessing.connection.wait(running, deadline - time.monotonic()):
            return
