"""A run on several nodes: the first node's worker is the controller, and each other node serves it."""

from __future__ import annotations

import hmac
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch.distributed as dist
from msgspec.structs import replace

from harness.engine import hardware, stores
from harness.engine.leases import Leases
from harness.engine.links import NodeWire
from harness.model import messages as m
from harness.model.errors import CannotRun
from harness.model.hardware import Node
from harness.supervisor import process
from harness.supervisor.workload import Workload
from harness.wire import Wire

_JOIN_WAIT = 300.0
_ANSWER_WAIT = 5.0


def join() -> Cluster | Follower:
    """Meet the other nodes of this torchrun job. Do it first, so that they can agree on any way that the run ends."""
    index, count = int(os.environ["GROUP_RANK"]), int(os.environ["GROUP_WORLD_SIZE"])
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    hosting = index == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    store = dist.TCPStore(host, port, is_master=hosting, wait_for_workers=False, timeout=timedelta(seconds=_JOIN_WAIT))
    key = f"harness/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/controller"
    if index == 0:
        return Cluster(count, partial(store.set, key))
    controller_port, token = store.get(key).decode().split()
    return Follower(index, socket.create_connection((host, int(controller_port)), _JOIN_WAIT), token)


def _keep_alive(sock: socket.socket) -> socket.socket:
    """Have the kernel notice, within about 8 s, a peer that can't be reached."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, 1),
        (socket.TCP_KEEPINTVL, 1),
        (socket.TCP_USER_TIMEOUT, 8000),
    ):
        sock.setsockopt(socket.IPPROTO_TCP, option, value)
    return sock


def _address(endpoint: tuple[str, ...]) -> str:
    return endpoint[0].removeprefix("::ffff:")


class Cluster:
    """The first node's side."""

    def __init__(self, count: int, publish: Callable[[str], None]) -> None:
        token, deadline = secrets.token_hex(16), time.monotonic() + _JOIN_WAIT
        joined: dict[int, tuple[NodeWire, str]] = {}  # With our own address on each connection.
        with stores.listen(everywhere=True, backlog=count + 8) as listener:
            publish(f"{listener.getsockname()[1]} {token}")
            while len(joined) < count - 1:
                listener.settimeout(max(0.001, deadline - time.monotonic()))
                sock = _keep_alive(listener.accept()[0])
                wire: NodeWire = Wire(sock, m.FromNode)
                with suppress(OSError, TypeError):  # It is a stranger, such as a port scanner.
                    message = wire.receive(_ANSWER_WAIT)
                    if isinstance(message, m.Join) and hmac.compare_digest(message.token, token):
                        joined[message.node] = wire, _address(sock.getsockname())
        self.wires = [joined[node][0] for node in sorted(joined)]
        self._address = joined[1][1]

    def gather(self, here: Node) -> list[m.Hello]:
        """Hear from each other node what it has, and which jobs it has loaded."""
        hellos = []
        for index in range(1, len(self.wires) + 1):
            hello = self._ask(index, m.Introduce())
            assert isinstance(hello, m.Hello)
            if hello.node.stack.torch != here.stack.torch:
                raise CannotRun(
                    f"node {index} ({hello.node.name}) has torch {hello.node.stack.torch}, and node 0 has "
                    f"{here.stack.torch}: install the same version on every node"
                )
            hellos.append(hello)
        return hellos

    def facing_the_others(self, here: Node) -> Node:
        return replace(here, interface=hardware.interface_of(self._address))

    def begin(self, nodes: Sequence[Node], leases: Leases | None, on_wait: Callable[[str, int], None]) -> None:
        """Lease every node's GPUs for the whole run, in node order, and have the others start their supervisors."""
        leased: set[str] = set()
        for index, node in enumerate(nodes):
            # Two agents on one machine have the same GPUs.
            gpus = [gpu.uuid for gpu in node.gpus if leases and gpu.uuid not in leased]
            leased.update(gpus)
            say_waiting = partial(on_wait, f"node {index}", len(gpus))
            if index > 0 and isinstance(self._ask(index, m.Lease(gpus)), m.Waiting):
                say_waiting()
                self._ask(index, None)
            elif index == 0 and leases and gpus:
                leases.acquire(gpus, len(gpus), say_waiting)

    def _ask(self, index: int, question: m.ToNode | None) -> m.FromNode:
        """Loading and leasing take as long as they take, but a node that dies or is cut off ends the wait."""
        wire = self.wires[index - 1]
        try:
            if question:
                wire.send(question)
            answer = wire.receive()
        except OSError as error:
            raise CannotRun(f"lost node {index} before the first case: {error}") from None
        if isinstance(answer, m.Bye):
            trouble = "collected different tests, or none" if isinstance(question, m.Introduce) else "can't run"
            raise CannotRun(f"node {index} {trouble}: {answer.why}")
        return answer

    def finish(self, status: int) -> None:
        """Have every node exit with this status."""
        for wire in self.wires:
            wire.post(m.Quit(status))
        deadline = time.monotonic() + _ANSWER_WAIT
        for wire in self.wires:
            # Closing with unread data would reset the connection, and might lose the order. So let the node close.
            with suppress(OSError, ValueError):
                while True:
                    wire.receive(deadline - time.monotonic())


class Follower:
    """The side of any other node."""

    def __init__(self, index: int, sock: socket.socket, token: str) -> None:
        self._index = index
        self._controller, self._own = _address(sock.getpeername()), _address(sock.getsockname())
        self._wire = Wire[m.ToNode, m.FromNode](_keep_alive(sock), m.ToNode)
        self._wire.send(m.Join(token, index))

    def serve(self, workload: Workload, here: Node, jobs: dict[str, str], lock_dir: Path) -> int:
        """Run this node's ranks until the run ends, and return the status to exit with."""
        node = replace(here, address=self._controller, interface=hardware.interface_of(self._own))
        leases = Leases(lock_dir)
        try:
            while not isinstance(order := self._wire.receive(), m.Quit):
                if isinstance(order, m.Introduce):
                    self._wire.send(m.Hello(node, jobs))
                elif isinstance(order, m.Lease):
                    if order.gpus:
                        leases.acquire(order.gpus, len(order.gpus), lambda: self._wire.send(m.Waiting()))
                    self._wire.send(m.Leased())
                    status = process.wait(process.start(workload, self._wire))
                    return self._lost("its connection or its supervisor has ended") if status is None else status
        except CannotRun as error:
            return self.decline(str(error))
        except OSError as error:
            return self._lost(error)
        return order.status

    def decline(self, why: str) -> int:
        """Say why this node won't serve, and return the first node's status."""
        try:
            self._wire.post(m.Bye(why[-4000:]))  # It is short, since the first node may not read for a long time.
            while not isinstance(order := self._wire.receive(), m.Quit):
                pass
        except OSError as error:
            return self._lost(error)
        return order.status

    def _lost(self, why: object) -> int:
        print(f"harness: node {self._index} lost node 0, which has the report: {why}", file=sys.__stderr__)
        return process.LOST
