"""Keeps what one case changed from reaching the next, on warm ranks."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest
import torch.distributed as dist

from harness.private import torch as private
from harness.rank.settings import Snapshot
from harness.threads import user_threads


class Isolation:
    """A pytest plugin. Wider-scoped fixtures come first, so the snapshot is taken when they are done."""

    def __init__(self, shared: bool) -> None:
        self._shared = shared
        self._snapshot: Snapshot | None = None
        self._threads: set[int] = set()
        self._group: dist.ProcessGroup | None = None
        self._spent = False

    def begin(self, item: pytest.Item) -> None:
        self._snapshot = None
        self._threads = user_threads()
        self._group = dist.group.WORLD if self._shared else None

        def teardown() -> None:
            # pytest calls this after the function-scoped fixtures are finished, and before wider ones are.
            try:
                type(item).teardown(item)
            finally:
                if self._snapshot and not self._snapshot.restore():
                    self._spent = True

        item.teardown = teardown  # type: ignore[method-assign]

    def end(self, item: pytest.Item) -> bool:
        """Whether this process is fit for another case."""
        del item.teardown
        self._snapshot = None
        if self._shared and dist.group.WORLD is not self._group:
            return False
        return not (self._spent or private.beyond_reset() or user_threads() - self._threads)

    def _take_snapshot(self) -> Snapshot:
        self._snapshot = self._snapshot or Snapshot()
        return self._snapshot

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            self._take_snapshot()
            return (yield)
        before = self._snapshot and Snapshot()  # A test may ask for a wider fixture late.
        threads, groups = user_threads(), private.group_count()
        try:
            return (yield)
        finally:
            self._threads |= user_threads() - threads
            if before and self._snapshot:
                self._snapshot.accept_changes_since(before)
            if not self._shared and private.group_count() > groups:
                self._spent = True  # The fixture holds groups that end with this case.

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        snapshot = self._take_snapshot()
        try:
            return (yield)
        finally:
            self._spent |= snapshot.has_lasting_change()
