"""The controller's connections to the supervisors, one for each node. Nothing here waits on a single one."""

from __future__ import annotations

import select
from collections.abc import Iterable, Iterator, Sequence

from harness.model.messages import FromNode, ToNode
from harness.wire import Wire

NodeWire = Wire[FromNode, ToNode]


class NodeLost(Exception):
    def __init__(self, node: int, why: object) -> None:
        super().__init__(str(why))
        self.node = node


class Links:
    def __init__(self, wires: Sequence[NodeWire]) -> None:
        self._wires = wires
        self._nodes = {wire.fileno(): node for node, wire in enumerate(wires)}
        self._poll = select.poll()
        for wire in wires:
            self._poll.register(wire, select.POLLIN)
        self._lost: NodeLost | None = None

    @property
    def has_news(self) -> bool:
        return bool(self._lost or self._poll.poll(0))

    def post(self, nodes: Iterable[int], message: ToNode) -> None:
        for node in nodes:
            self._wires[node].post(message)

    def receive(self, timeout: float) -> Iterator[FromNode]:
        """Some of what has come, as soon as anything has. It also sends what there was no room for earlier."""
        if self._lost:
            raise self._lost
        for wire in self._wires:
            self._poll.modify(wire, select.POLLIN | (select.POLLOUT if wire.backlog else 0))
        for fd, _ in self._poll.poll(max(0, min(timeout, 60)) * 1000):
            wire = self._wires[self._nodes[fd]]
            wire.flush()
            try:
                messages = wire.read()
            except OSError as error:
                raise self.lose(self._nodes[fd], error) from None
            yield from messages

    def lose(self, node: int, why: object) -> NodeLost:
        self._wires[node].close()
        self._lost = NodeLost(node, why)
        return self._lost
