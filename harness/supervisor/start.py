"""Forks the supervisor from a session that has collected its tests and run none."""

from __future__ import annotations

import gc
import os
import random
import resource
import signal
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from harness import linux, options
from harness.private import pytest as private
from harness.supervisor.child import Template
from harness.supervisor.loop import Supervisor
from harness.wire import Wire


def sources(config: pytest.Config, items: Iterable[pytest.Item]) -> set[Path]:
    """The Python files of these tests, the conftests, and what they have imported from the project."""
    root = f"{config.rootpath}/"
    loaded = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    own = [
        file
        for file in loaded
        if isinstance(file, str) and file.startswith(root) and "-packages/" not in file[len(root) :]
    ]
    files = {*own, *(module.__file__ for module in private.conftest_modules(config)), *(item.path for item in items)}
    return {path for path in map(Path, files) if path.suffix == ".py" and path.is_file()}


def _recipe(config: pytest.Config, broken: list[str]) -> dict[str, Any]:
    """How a new interpreter collects the same tests, and does nothing else that was asked of this run."""
    args = [str(arg) for arg in config.invocation_params.args]
    overrides = {"numprocesses": 0, "dist": "no", "tx": [], "distload": False, "xmlpath": None, "basetemp": None}
    overrides |= {"lf": False, "stepwise": False, "cacheclear": False, "maxfail": 0, "verbose": config.option.verbose}
    overrides |= {"log_file": os.devnull, "debug": None}
    if hasattr(config.option, "randomly_seed"):
        overrides["randomly_seed"] = config.option.randomly_seed
    coverage = None
    if config.getoption("cov_source", None) and not config.option.no_cov:
        args.insert(0, "--no-cov")  # pytest-cov would erase and combine the data as if it were alone.
        source = config.option.cov_source
        coverage = {
            "source": None if True in source else source,
            "branch": config.option.cov_branch,
            "config_file": config.option.cov_config,
        }
    return {
        "args": ["--harness-in-rank", "-p", "harness.plugin", *args],
        "options": overrides,
        "coverage": coverage,
        "broken": broken,
        "path": sys.path,
        "argv": sys.argv,
    }


def start(session: pytest.Session, wire: Wire, obstacle: str | None, others: Iterable[Wire] = ()) -> int:
    """Return the supervisor's process id. It takes `wire` from the caller, and closes its copies of `others`."""
    config = session.config
    origin = config.stash[options.ORIGIN]
    seeded = random.getstate() if random.getstate() != origin.random_state else None
    recipe = _recipe(config, origin.broken_collectors)
    template = Template(
        session, private.base_temp(config), private.terminal_fds(config), obstacle, seeded, origin.environ, recipe
    )
    # Spares every process a walk over torch's million objects at each full collection, and the page copies.
    gc.freeze()
    parent = os.getpid()
    if pid := linux.fork():
        wire.close()
        for fd in template.terminal:
            os.close(fd)
        return pid
    try:
        for other in others:
            other.close()
        os.setsid()  # Out of reach of Ctrl-C and of torchrun's killpg, so that it lives to clean up.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        linux.die_with_parent(parent, signal.SIGTERM)
        with suppress(ValueError):  # A rank takes six descriptors here, and a socket for each peer in each group.
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        Supervisor(wire, template).run()
    except Exception:
        traceback.print_exc()
    finally:
        linux.exit_now(0)
