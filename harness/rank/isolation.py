"""Keeps what one job changed from reaching the next, on warm ranks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from harness.private import torch as private
from harness.rank.settings import Snapshot
from harness.threads import user_threads


class Isolation:
    """The rank calls `begin` and `end`. Between them the workload says where the job's own part starts and ends."""

    def __init__(self, keeps_world: bool) -> None:
        self._keeps_world = keeps_world
        self._snapshot: Snapshot | None = None
        self._threads: set[int] = set()
        self._group: dist.ProcessGroup | None = None
        self._needs_new_process = False

    def begin(self) -> None:
        self._threads = user_threads()
        self._group = dist.group.WORLD if self._keeps_world else None

    def remember(self) -> None:
        """Note the settings to go back to, unless that has been done for this job."""
        self._snapshot = self._snapshot or Snapshot()

    def note_lasting_changes(self) -> None:
        """Call it before the job cleans up: a variable that was put back may already have been read."""
        self._needs_new_process |= bool(self._snapshot and self._snapshot.has_lasting_change())

    def restore(self) -> None:
        self._needs_new_process |= bool(self._snapshot and not self._snapshot.restore())

    @contextmanager
    def for_later_jobs(self) -> Iterator[None]:
        """What is set up in here is meant to outlast the job."""
        before = self._snapshot and Snapshot()
        threads, groups = user_threads(), private.group_count()
        try:
            yield
        finally:
            self._threads |= user_threads() - threads
            if before and self._snapshot:
                self._snapshot.accept_changes_since(before)
            if not self._keeps_world and private.group_count() > groups:
                self._needs_new_process = True  # It holds groups that end with this job.

    def end(self) -> bool:
        """Whether this process is fit for another job."""
        self._snapshot = None
        if self._keeps_world and dist.group.WORLD is not self._group:
            return False
        return not (self._needs_new_process or private.beyond_reset() or user_threads() - self._threads)
