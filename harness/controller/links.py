"""The controller's connections to the supervisors, one for each node."""

from __future__ import annotations

import select
import time
from collections.abc import Iterator, Sequence

from harness.wire import Message, Wire


class NodeLost(Exception):
    def __init__(self, node: int, why: object) -> None:
        super().__init__(str(why))
        self.node = node


class Links:
    def __init__(self, wires: Sequence[Wire]) -> None:
        self.wires = wires
        self.heard = [time.monotonic()] * len(wires)
        self._nodes = {wire.fileno(): node for node, wire in enumerate(wires)}
        self._poll = select.poll()
        for fd in self._nodes:
            self._poll.register(fd, select.POLLIN)

    def receive(self, timeout: float) -> Iterator[Message]:
        """What has come, as soon as anything has."""
        for fd, _ in self._poll.poll(max(0, min(timeout, 60)) * 1000):
            node = self._nodes[fd]
            try:
                messages = self.wires[node].read()
            except OSError as error:
                raise self.lose(node, error) from None
            self.heard[node] = time.monotonic()
            for message in messages:
                if message["type"] == "bye":
                    raise self.lose(node, "its supervisor has ended")
                yield message

    def lose(self, node: int, why: object) -> NodeLost:
        self._poll.unregister(self.wires[node])
        self.wires[node].close()
        return NodeLost(node, why)
