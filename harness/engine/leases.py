"""GPU leases: a file lock for each GPU, and a first-come queue, shared by every run on the machine.

A waiter holds a ticket, which is a lock too, for each GPU that would suit it, and takes a GPU only where no
older ticket is held. It takes all that it needs or none. So the oldest waiter always gets its turn, nobody
waits while holding a GPU, and the kernel frees the leases and tickets of a process that is killed.
"""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from harness.model.errors import CannotRun

if TYPE_CHECKING:
    from filelock import BaseFileLock

_POLL = 0.05


class Leases:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: dict[str, BaseFileLock] = {}
        self.since = 0.0

    @property
    def held(self) -> list[str]:
        return list(self._held)

    def acquire(self, candidates: Sequence[str], count: int, on_wait: Callable[[], None]) -> None:
        """Lease `count` of these GPUs, by UUID, waiting as long as it takes."""
        self.release()
        self._make_folder()
        turn = f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}"
        if not self._try(candidates, count, turn):
            on_wait()
            with ExitStack() as tickets:
                for gpu in candidates:
                    ticket = self._folder / f"{gpu}.{turn}.wait"
                    tickets.enter_context(self._lock(ticket))
                    tickets.callback(ticket.unlink, missing_ok=True)
                while not self._try(candidates, count, turn):
                    time.sleep(_POLL)
        self.since = time.monotonic()

    def release(self) -> None:
        while self._held:
            self._held.popitem()[1].release()

    def wanted(self) -> bool:
        """Whether someone is waiting for a GPU that we hold."""
        return any(True for gpu in self._held for _ in self._tickets(gpu))

    def _make_folder(self) -> None:
        with suppress(OSError):
            self._folder.mkdir(parents=True)
            self._folder.chmod(0o777)  # Not sticky: anyone may clear away a dead run's ticket.
        if not (self._folder.is_dir() and os.access(self._folder, os.W_OK)):
            raise CannotRun(f"can't write GPU leases in {self._folder}: choose another with --harness-lock-dir")

    def _lock(self, path: Path) -> BaseFileLock:
        from filelock import FileLock  # It is slow to import, and a run on the CPU never needs it.

        return FileLock(path, mode=0o666, thread_local=False)

    def _tickets(self, gpu: str, before: str = "~") -> Iterator[Path]:
        for ticket in self._folder.glob(f"{gpu}.*.wait"):
            if ticket.name.split(".")[-2] < before:
                try:
                    with self._lock(ticket).acquire(timeout=0):
                        ticket.unlink(missing_ok=True)  # Its owner is dead.
                except (TimeoutError, PermissionError):
                    yield ticket

    def _try(self, candidates: Sequence[str], count: int, turn: str) -> bool:
        for gpu in candidates:
            if len(self._held) < count and not any(self._tickets(gpu, before=turn)):
                lock = self._lock(self._folder / f"{gpu}.lock")
                with suppress(TimeoutError, PermissionError):  # The second: another user is just making the file.
                    lock.acquire(timeout=0)
                    self._held[gpu] = lock
        if len(self._held) < count:
            self.release()
        return len(self._held) == count
