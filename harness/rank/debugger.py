"""A pdb prompt in a rank, on the controller's terminal."""

from __future__ import annotations

import os
import pdb
import sys
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any

from harness.model.messages import Paused, RankEvent, Resumed
from harness.model.ranks import Descriptors


class Debugger:
    def __init__(self, rank: int, send: Callable[[RankEvent], None], fds: Descriptors, base: Path) -> None:
        self._rank, self._send, self._fds = rank, send, fds
        self._turn = base / "terminal.lock"

    def install(self) -> None:
        """Take over breakpoint() and pdb.set_trace()."""

        def set_trace(*args: Any, **kwargs: Any) -> None:
            self._make().set_trace(sys._getframe(1))

        pdb.set_trace = set_trace

    def post_mortem(self, error: BaseException, traceback: TracebackType) -> None:
        prompt = self._make(f"{type(error).__name__}: {error}")
        prompt.reset()
        prompt.interaction(None, traceback)

    def _make(self, banner: str = "") -> pdb.Pdb:
        from filelock import FileLock  # It is slow to import.

        outer = self

        class Prompt(pdb.Pdb):
            def interaction(self, frame: Any, traceback: Any) -> None:
                outer._send(Paused())
                try:
                    with FileLock(outer._turn):  # Ranks take turns at the one terminal.
                        self.message(f"\n[rank {outer._rank}] {banner}")
                        super().interaction(frame, traceback)
                finally:
                    outer._send(Resumed())

        # Unbuffered, so that this rank reads no line that was typed for the next one.
        keys = _Lines(self._fds.terminal_in)
        screen = os.fdopen(self._fds.terminal_out, "w", buffering=1, closefd=False)
        prompt = Prompt(stdin=keys, stdout=screen, nosigint=True)  # type: ignore[arg-type]
        prompt.prompt = f"(Pdb rank {self._rank}) "
        return prompt


class _Lines:
    def __init__(self, fd: int) -> None:
        self._file = os.fdopen(fd, "rb", buffering=0, closefd=False)

    def readline(self) -> str:
        return self._file.readline().decode(errors="replace")
