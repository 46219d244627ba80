"""Typed messages over a socket, as one line of JSON each."""

from __future__ import annotations

import functools
import json
import select
import socket
from collections import deque
from time import monotonic
from typing import Any, Generic, TypeVar

import msgspec

In = TypeVar("In")
Out = TypeVar("Out")

_READ_SIZE = 1 << 16
# msgspec's own JSON refuses lone surrogates, which stand for the odd bytes of file names and the environment.
_dumps = json.JSONEncoder(separators=(",", ":")).encode
_loads = json.JSONDecoder().decode


class BadMessage(ConnectionError):
    """The other end sent something that is not one of its messages, so nothing after it can be trusted."""


def encode(value: object) -> bytes:
    """The hook is for subclasses of str, such as torch.__version__."""
    return _dumps(msgspec.to_builtins(value, enc_hook=str)).encode()


@functools.cache
def _holder(kind: Any) -> Any:
    """msgspec analyses a struct only once, but a bare union on every call."""
    return msgspec.defstruct("Holder", [("value", kind)], array_like=True)


def decode(data: bytes | bytearray, kind: Any) -> Any:
    try:
        return msgspec.convert([_loads(data.decode())], _holder(kind)).value
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise BadMessage(f"a message could not be read: {error}") from None


class Wire(Generic[In, Out]):
    """One end of a connection. Reading raises OSError once the other end has gone.

    `post`, `flush` and `read` never wait, and are all that the controller and the supervisor use while jobs run.
    `send` and `receive` do wait, and are for a process that has nothing else to do.
    """

    def __init__(self, sock: socket.socket, incoming: object) -> None:
        sock.settimeout(None)  # The user's code may have called socket.setdefaulttimeout.
        self._sock, self._incoming = sock, incoming
        self._unsent = bytearray()
        self._partial = bytearray()
        self._unread: deque[In] = deque()

    def fileno(self) -> int:
        return self._sock.fileno()

    @property
    def backlog(self) -> int:
        """The bytes that were posted, and that the other end has not yet had room for."""
        return len(self._unsent)

    def post(self, message: Out) -> None:
        """Send what fits now. While there is a backlog, call `flush` whenever the socket is writable."""
        self._unsent += encode(message) + b"\n"
        self.flush()

    def flush(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: self._sock.send(self._unsent, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # The other end has gone, which the next read reports.

    def read(self) -> list[In]:
        """The messages that have come. It reads a bounded amount, so that a flood leaves time for other work."""
        if not self._unread:
            self._fill(socket.MSG_DONTWAIT)
        messages = list(self._unread)
        self._unread.clear()
        return messages

    def send(self, message: Out) -> None:
        self._sock.sendall(encode(message) + b"\n", socket.MSG_NOSIGNAL)

    def receive(self, timeout: float | None = None) -> In:
        """Wait for the next message. With a timeout, any backlog is sent meanwhile."""
        deadline = None if timeout is None else monotonic() + timeout
        while not self._unread:
            if deadline is None:
                self._fill(0)
                continue
            poll = select.poll()
            poll.register(self._sock, select.POLLIN | (select.POLLOUT if self._unsent else 0))
            if (left := deadline - monotonic()) <= 0 or not poll.poll(left * 1000):
                raise TimeoutError(f"no answer in {timeout:g} s")
            self.flush()
            self._fill(socket.MSG_DONTWAIT)
        return self._unread.popleft()

    def _fill(self, flags: int) -> None:
        try:
            data = self._sock.recv(_READ_SIZE, flags)
        except BlockingIOError:
            return
        if not data:
            raise ConnectionResetError("the connection was closed")
        self._partial += data
        if b"\n" in data:
            *lines, self._partial = self._partial.split(b"\n")
            self._unread.extend(decode(line, self._incoming) for line in lines)

    def close(self) -> None:
        self._unsent.clear()
        self._sock.close()
