"""A rank in a new interpreter, which imports and collects the tests for itself."""

from __future__ import annotations

import sys
from collections.abc import Generator
from typing import Any

import msgspec
import pytest

from harness.model.ranks import Handover
from harness.workloads.pytest import patches
from harness.workloads.pytest.messages import Recipe, Startup


def main(handover: Handover) -> int:
    recipe = msgspec.convert(handover.recipe, Recipe)
    sys.path[:], sys.argv[:] = recipe.path, recipe.argv
    if recipe.coverage:
        import coverage

        coverage.Coverage(data_suffix=True, **msgspec.structs.asdict(recipe.coverage)).start()
    return pytest.main(recipe.args, plugins=[_BecomeRank(handover, recipe)])


class _BecomeRank:
    """A pytest plugin that turns the session into a rank once it has collected."""

    def __init__(self, handover: Handover, recipe: Recipe) -> None:
        from harness.rank.loop import Rank  # This imports torch, which must come after coverage has started.

        self._rank, self._recipe = Rank(handover), recipe
        self._files = msgspec.convert(handover.startup, Startup).files
        self._items: dict[str, pytest.Item] = {}
        self._broken: list[pytest.CollectReport] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        vars(config.option).update(self._recipe.overrides)
        if self._files is not None:
            config.args = self._files
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        for name in ("lfplugin", "nfplugin", "stepwiseplugin"):  # They would overwrite the controller's cache.
            if config.pluginmanager.has_plugin(name):
                config.pluginmanager.unregister(name=name)
        patches.silence_terminal(config)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[item.nodeid] = item

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed and report.nodeid not in self._recipe.broken_collectors:
            self._broken.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        from harness.workloads.pytest.runner import serve

        if self._broken:
            nodeid, text = self._broken[0].nodeid, self._broken[0].longreprtext
            cause = text.strip().splitlines()[-1].removeprefix("E").strip()
            self._rank.fail("setup", f"could not collect {nodeid}: {cause}", text=text)
        else:
            # Plugins may rename items after they are collected, as xdist's groups do.
            serve(self._rank, session, self._items | {item.nodeid: item for item in session.items})
        return True
