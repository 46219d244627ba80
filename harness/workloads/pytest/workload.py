"""Describes a session that has collected its tests, and run none, so that ranks can be made from it."""

from __future__ import annotations

import os
import random
import sys
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from harness.supervisor.workload import Workload
from harness.workloads.pytest import interpreter, options, patches, runner
from harness.workloads.pytest.messages import Coverage, Recipe


def sources(session: pytest.Session) -> set[Path]:
    """The Python files of these tests, the conftests, and what they have imported from the project."""
    root = f"{session.config.rootpath}/"
    loaded = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    own = [
        file
        for file in loaded
        if isinstance(file, str) and file.startswith(root) and "-packages/" not in file[len(root) :]
    ]
    conftests = [module.__file__ for module in patches.conftest_modules(session.config)]
    files = {*own, *conftests, *(item.path for item in session.items)}
    return {path for path in map(Path, files) if path.suffix == ".py" and path.is_file()}


def describe(session: pytest.Session, can_fork: bool, preload_compiler: bool = False) -> Workload:
    config = session.config
    origin = config.stash[options.ORIGIN]
    items = {item.nodeid: item for item in session.items}
    return Workload(
        entry=interpreter.__name__,
        recipe=_recipe(config, origin.broken_collectors),
        directory=config.invocation_params.dir,
        environ=origin.environ,
        serve_in_fork=partial(runner.serve, session=session, items=items) if can_fork else None,
        preload_compiler=preload_compiler,
        random_state=random.getstate() if random.getstate() != origin.random_state else None,
        scratch=patches.base_temp(config),
        terminal=patches.terminal_fds(config),
        live_output=config.getoption("capture", "no") == "no",
    )


def _recipe(config: pytest.Config, broken_collectors: list[str]) -> Recipe:
    args = [str(arg) for arg in config.invocation_params.args]
    overrides: dict[str, Any] = {"numprocesses": 0, "dist": "no", "tx": [], "distload": False}
    overrides |= {"xmlpath": None, "basetemp": None, "log_file": os.devnull, "debug": None}
    overrides |= {"lf": False, "stepwise": False, "cacheclear": False, "maxfail": 0, "verbose": config.option.verbose}
    if hasattr(config.option, "randomly_seed"):
        overrides["randomly_seed"] = config.option.randomly_seed
    coverage = None
    if config.getoption("cov_source", None) and not config.option.no_cov:
        args.insert(0, "--no-cov")  # pytest-cov would erase and combine the data as if it were alone.
        source = config.option.cov_source
        coverage = Coverage(None if True in source else source, config.option.cov_branch, config.option.cov_config)
    args = ["--harness-in-rank", "-p", "harness.plugin", *args]
    return Recipe(args, overrides, coverage, broken_collectors, [*map(str, sys.path)], [*map(str, sys.argv)])
