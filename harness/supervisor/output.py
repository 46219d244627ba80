"""A rank's stdout or stderr, kept in bounded memory."""

from __future__ import annotations

import os

KEPT = 64 << 10  # Bytes from the start, and as many from the end.


class Output:
    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self.fd = fd
        self.closed = False
        self._head = bytearray()
        self._tail = bytearray()
        self._cut = 0

    def read(self) -> None:
        """Read what is there, but never so much that a flood starves the supervisor's other work."""
        for _ in range(32):
            if not (data := self._read_once()):
                return
            room = KEPT - len(self._head)
            self._head += data[:room]
            self._tail += data[room:]
            if len(self._tail) > KEPT:
                self._cut += len(self._tail) - KEPT
                del self._tail[:-KEPT]

    def take(self) -> str:
        self.read()
        note = f"\n[{self._cut:,} bytes of output cut]\n".encode() if self._cut else b""
        text = (self._head + note + self._tail).decode(errors="replace")
        self._head, self._tail, self._cut = bytearray(), bytearray(), 0
        return text

    def take_lines(self) -> str:
        """For live output: the whole lines that have come, with nothing cut."""
        self._head += self._read_once()
        end = self._head.rfind(b"\n") + 1 if len(self._head) < KEPT else len(self._head)
        lines, self._head = self._head[:end], self._head[end:]
        return lines.decode(errors="replace")

    def _read_once(self) -> bytes:
        try:
            data = os.read(self.fd, 1 << 16)
        except BlockingIOError:
            return b""
        self.closed = not data
        return data
