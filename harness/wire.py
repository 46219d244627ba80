"""Control messages: one JSON object a line, over a socket."""

from __future__ import annotations

import json
import socket
from typing import Any

Message = dict[str, Any]


class Wire:
    """One end of a connection. Both directions raise OSError once the other end has gone."""

    def __init__(self, sock: socket.socket) -> None:
        sock.settimeout(None)  # A test module may have called socket.setdefaulttimeout.
        self.sock = sock
        self._partial = bytearray()
        self._unread: list[Message] = []

    def fileno(self) -> int:
        return self.sock.fileno()

    def send(self, type: str, **fields: Any) -> None:
        line = json.dumps({"type": type, **fields}, default=str) + "\n"
        self.sock.sendall(line.encode(), socket.MSG_NOSIGNAL)

    def read(self) -> list[Message]:
        """Read once, and return the messages that this completes. For use when the socket is readable."""
        if self._unread:
            messages, self._unread = self._unread, []
            return messages
        data = self.sock.recv(1 << 16)
        if not data:
            raise ConnectionResetError("the connection was closed")
        self._partial += data
        if b"\n" not in data:
            return []
        *lines, self._partial = self._partial.split(b"\n")
        return [json.loads(line) for line in lines]

    def receive(self) -> Message:
        """Wait for the next message."""
        while not self._unread:
            self._unread = self.read()
        return self._unread.pop(0)

    def close(self) -> None:
        self.sock.close()
