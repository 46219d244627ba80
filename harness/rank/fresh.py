"""A rank in a new interpreter, which imports and collects the tests for itself."""

from __future__ import annotations

import atexit
import json
import os
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from harness import linux
from harness.private import pytest as private
from harness.seat import Descriptors, Seat


class FreshRank:
    """A pytest plugin that turns the session into a rank once it has collected."""

    def __init__(self, spec: dict[str, Any]) -> None:
        from harness.rank.serve import Rank  # Imports torch, which must come after coverage has started.

        self._spec = spec
        self._seat = Seat(**spec["seat"])
        self.rank = Rank(self._seat, Descriptors(*spec["fds"]), Path(spec["temp"]))
        self._items: dict[str, pytest.Item] = {}
        self._errors: list[str] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        vars(config.option).update(self._spec["options"])
        if self._seat.files is not None:
            config.args = self._seat.files
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        for name in ("lfplugin", "nfplugin", "stepwiseplugin"):  # They would overwrite the controller's cache.
            if config.pluginmanager.has_plugin(name):
                config.pluginmanager.unregister(name=name)
        private.silence_terminal(config)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[item.nodeid] = item

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed and report.nodeid not in self._spec["broken"]:
            cause = report.longreprtext.strip().splitlines()[-1].removeprefix("E").strip()
            self._errors.append(f"could not collect {report.nodeid}: {cause}\n{report.longreprtext}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if self._errors:
            self.rank.refuse(self._errors[0])
        else:
            # Plugins may rename items after they are collected, as xdist's groups do.
            self.rank.serve(session, self._items | {item.nodeid: item for item in session.items})
        return True


def main() -> None:
    with open(int(sys.argv[1])) as file:
        spec = json.load(file)
    for fd in spec["fds"]:
        os.set_inheritable(fd, False)
    sys.path[:], sys.argv[:] = spec["path"], spec["argv"]
    if spec["coverage"]:
        import coverage

        coverage.Coverage(data_suffix=True, **spec["coverage"]).start()
    status = pytest.main(spec["args"], plugins=[FreshRank(spec)])
    atexit._run_exitfuncs()
    linux.exit_now(status)


if __name__ == "__main__":
    main()
