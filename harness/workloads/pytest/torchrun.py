"""The torchrun door: one worker on each node runs pytest, and its supervisor holds all of that node's ranks."""

from __future__ import annotations

import atexit
import contextlib
import io
import json
import os
import signal
import sys
import time
from collections.abc import Generator
from typing import Any, NoReturn

import pytest

from harness import linux
from harness.workloads.pytest import arguments, patches


class _Door:
    """A pytest plugin for what this door does differently."""

    def __init__(self) -> None:
        self.verdict = ""

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        if config.option.verbose == 0 and not config.option.collectonly:
            config.option.verbose = 1  # One line a case.
        if config.rootpath == arguments.built_in_cases():
            patches.show_ids_as_they_are(config)
        return (yield)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        parts, _ = terminalreporter.build_summary_stats_line()
        self.verdict = ", ".join(text for text, _ in parts)


def _tell_torchrun(verdict: str) -> None:
    """torchrun follows a failure with some 30 lines of its own. This puts the verdict at their end."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        text = f"harness: {verdict or 'the run failed'}. The report is above, on the first node."
        details = {"py_callstack": text, "timestamp": str(int(time.time()))}
        with contextlib.suppress(OSError), open(path, "w") as file:
            json.dump({"message": {"message": text, "extraInfo": details}}, file)


def _run(args: list[str], plugins: list[object]) -> int:
    try:
        args = arguments.for_pytest(args)
    except pytest.UsageError as error:
        print(f"ERROR: {error}", file=sys.stderr)
        return pytest.ExitCode.USAGE_ERROR
    if "TORCHELASTIC_RUN_ID" in os.environ:
        args.insert(0, f"--harness-workers={os.environ['WORLD_SIZE']}")
    return pytest.main(args, plugins)


def run(args: list[str]) -> NoReturn:
    door = _Door()
    launched = "TORCHELASTIC_RUN_ID" in os.environ
    if launched:
        linux.die_with_parent(os.getppid(), signal.SIGKILL)  # A worker would outlive a killed torchrun.
    if launched and int(os.environ.get("GROUP_WORLD_SIZE", 1)) > 1:
        from harness.engine import cluster
        from harness.workloads.pytest.nodes import OnSeveralNodes

        side, said = cluster.join(), io.StringIO()
        if isinstance(side, cluster.Cluster):
            status = _run(args, [door, OnSeveralNodes(side)])
            side.finish(status)
        else:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # There is one report.
            with contextlib.redirect_stderr(said):
                _run(args, [door, OnSeveralNodes(side)])  # This returns only if the node never came to serve.
            status = side.decline(said.getvalue().strip())
    else:
        status = _run(args, [door])
    if status:
        _tell_torchrun(door.verdict)
    atexit._run_exitfuncs()
    linux.exit_now(status)
