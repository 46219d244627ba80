"""Waits for descriptors to become readable, and sends what a wire had no room for when it has."""

from __future__ import annotations

import selectors
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from harness.model.messages import Message
from harness.wire import Wire


class Poller:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._sending: set[Wire[Any, Any]] = set()  # The wires that have a backlog.
        self._paused: dict[int, Callable[[], None]] = {}

    def watch(self, fd: int, handler: Callable[[], None]) -> None:
        self._selector.register(fd, selectors.EVENT_READ, handler)

    def unwatch(self, fd: int) -> None:
        self._paused.pop(fd, None)
        with suppress(KeyError):
            self._selector.unregister(fd)

    def watches(self, fd: int) -> bool:
        return fd >= 0 and fd in self._selector.get_map()

    def pause(self, fd: int) -> None:
        self._paused[fd] = self._selector.unregister(fd).data

    def resume_all(self) -> None:
        while self._paused:
            self.watch(*self._paused.popitem())

    def post(self, wire: Wire[Any, Any], message: Message) -> None:
        wire.post(message)
        self._track_backlog(wire)

    def turn(self, wait: bool) -> None:
        """Call the handlers of the descriptors that are ready. A handler may find nothing to read."""
        for key, _ in self._selector.select(None if wait else 0):
            # An earlier handler may have closed this descriptor, and its number may even be in use again.
            if self.watches(key.fd) and self._selector.get_key(key.fd).data is key.data:
                key.data()
        for wire in list(self._sending):
            wire.flush()
            self._track_backlog(wire)

    def close(self) -> None:
        self._selector.close()

    def _track_backlog(self, wire: Wire[Any, Any]) -> None:
        if bool(wire.backlog) != (wire in self._sending):
            self._sending ^= {wire}
            if self.watches(fd := wire.fileno()):
                events = selectors.EVENT_READ | (selectors.EVENT_WRITE if wire.backlog else 0)
                self._selector.modify(fd, events, self._selector.get_key(fd).data)
