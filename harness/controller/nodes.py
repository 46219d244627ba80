"""A run on several nodes: the first node's worker is the controller, and each other node serves it."""

from __future__ import annotations

import dataclasses
import hmac
import json
import os
import secrets
import socket
import sys
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn

import pytest
import torch.distributed as dist

from harness import linux, options, parameters
from harness.controller import hardware
from harness.controller.console import Console
from harness.controller.leases import Leases
from harness.controller.placement import Gpu, Node
from harness.supervisor import forkable, start
from harness.wire import Message, Wire

_JOIN_WAIT = 300.0


def _keep_alive(sock: socket.socket) -> Wire:
    """Have the kernel notice, within about 8 s, a peer that can't be reached."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, 1),
        (socket.TCP_KEEPINTVL, 1),
        (socket.TCP_USER_TIMEOUT, 8000),
    ):
        sock.setsockopt(socket.IPPROTO_TCP, option, value)
    return Wire(sock)


def _address(endpoint: tuple[str, ...]) -> str:
    return endpoint[0].removeprefix("::ffff:")


def _tests(session: pytest.Session) -> dict[str, str]:
    return {item.nodeid: parameters.fingerprint(item) for item in session.items}


class Cluster:
    """A pytest plugin, made before the session starts so that the nodes agree on how any session ends."""

    def __init__(self) -> None:
        self._index, self._count = int(os.environ["GROUP_RANK"]), int(os.environ["GROUP_WORLD_SIZE"])
        self.is_first = self._index == 0
        self._gone: set[Wire] = set()  # Nodes whose session has already ended.
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        hosting = self.is_first and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        store = dist.TCPStore(
            host, port, is_master=hosting, wait_for_workers=False, timeout=timedelta(seconds=_JOIN_WAIT)
        )
        key = f"harness/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/controller"
        if self.is_first:
            self.wires = self._accept(store, key)
        else:
            port, token = json.loads(store.get(key))
            self.wires = [_keep_alive(socket.create_connection((host, port), _JOIN_WAIT))]
            self.wires[0].send("join", token=token, node=self._index)
            self.wires[0].receive()

    def _accept(self, store: dist.Store, key: str) -> list[Wire]:
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        token, deadline = secrets.token_hex(16), time.monotonic() + _JOIN_WAIT
        joined: dict[int, Wire] = {}
        with socket.create_server(("", 0), family=family, dualstack_ipv6=both, backlog=self._count + 8) as listener:
            store.set(key, json.dumps([listener.getsockname()[1], token]))
            while len(joined) < self._count - 1:
                listener.settimeout(max(0.001, deadline - time.monotonic()))
                wire = _keep_alive(listener.accept()[0])
                wire.sock.settimeout(5)
                with suppress(OSError, ValueError, KeyError, TypeError):  # A stranger, such as a port scanner.
                    message = wire.receive()
                    if hmac.compare_digest(message["token"], token):
                        wire.sock.settimeout(None)
                        wire.send("welcome")
                        joined[message["node"]] = wire
        return [joined[node] for node in sorted(joined)]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        config.stash[CLUSTER] = self
        if config.getoption("numprocesses", None):
            raise pytest.UsageError("-n runs cases side by side on one node, and here each case spans nodes: drop -n")
        if not self.is_first:
            vars(config.option).update(xmlpath=None, harness_json=None, harness_html=None, lf=False, stepwise=False)
        return (yield)

    # On the first node

    def gather(self, session: pytest.Session, here: Node) -> list[Node]:
        """Hear from each other node what it has and what it collected."""
        towards_others = _address(self.wires[0].sock.getsockname())
        nodes = [dataclasses.replace(here, interface=hardware.interface_of(towards_others))]
        ours = _tests(session)
        for index, wire in enumerate(self.wires, 1):
            hello = self._expect(index, wire)
            node = Node(**hello["node"] | {"gpus": tuple(Gpu(**gpu) for gpu in hello["node"]["gpus"])})
            who, theirs = f"node {index} ({node.name})", hello["tests"]
            if node.stack["torch"] != here.stack["torch"]:
                raise pytest.UsageError(
                    f"{who} has torch {node.stack['torch']}, and node 0 has {here.stack['torch']}: "
                    "install the same version on every node"
                )
            # --lf and --sw select by the first node's cache alone.
            selected_here = session.config.getoption("lf", False) or session.config.getoption("stepwise", False)
            differing = [test for test in ours if theirs.get(test) != ours[test]]
            differing += [] if selected_here else [test for test in theirs if test not in ours]
            if differing:
                raise pytest.UsageError(
                    f"{who} and node 0 collected different tests ({len(differing)}, such as {differing[0]}): "
                    f"give every node the same files and arguments. {parameters.ADVICE}"
                )
            nodes.append(node)
        return nodes

    def _expect(self, index: int, wire: Wire) -> Message:
        try:
            message = wire.receive()
        except OSError as error:
            raise pytest.UsageError(f"lost node {index} before the first case: {error}") from None
        if message["type"] == "bye":
            self._gone.add(wire)
            raise pytest.UsageError(f"node {index} collected different tests, or none: {message['why']}")
        return message

    def begin(self, nodes: Sequence[Node], leases: Leases | None, console: Console) -> None:
        """Lease every node's GPUs for the whole run, in node order, and start the supervisors."""
        leased: set[str] = set()
        for index, node in enumerate(nodes):
            # Two agents on one machine have the same GPUs.
            gpus = [gpu.uuid for gpu in node.gpus if leases and gpu.uuid not in leased]
            leased.update(gpus)

            def on_wait(index: int = index, count: int = len(gpus)) -> None:
                console.waiting_for_gpus(f"node {index}", count)

            if index > 0:
                self.wires[index - 1].send("begin", gpus=gpus)
                while self._expect(index, self.wires[index - 1])["type"] == "waiting":
                    on_wait()
            elif leases and gpus:
                leases.acquire(gpus, len(gpus), on_wait)

    def finish(self, status: int, why: str) -> int:
        """Return the status that every node exits with."""
        if not self.is_first:
            return self._await_status(why)
        for wire in self.wires:
            with suppress(OSError):
                wire.send("quit")
        for wire in self.wires:
            with suppress(OSError, ValueError):
                wire.sock.settimeout(5)
                while wire not in self._gone and wire.receive()["type"] != "bye":
                    pass
                wire.send("status", status=status)
        return status

    # On the other nodes

    def serve(self, session: pytest.Session) -> NoReturn:
        wire, config = self.wires[0], session.config
        obstacle = forkable.obstacle(start.sources(config, session.items))
        node = dataclasses.replace(
            hardware.inspect_node(config.stash[options.ORIGIN].environ),
            address=_address(wire.sock.getpeername()),
            interface=hardware.interface_of(_address(wire.sock.getsockname())),
        )
        leases = Leases(config.stash[options.SETTINGS].lock_dir)
        with suppress(OSError):
            wire.send("hello", node=dataclasses.asdict(node), tests=_tests(session))
            if (order := wire.receive())["type"] == "begin":
                if order["gpus"]:
                    leases.acquire(order["gpus"], len(order["gpus"]), lambda: wire.send("waiting"))
                wire.send("begun")
                os.waitpid(start.start(session, Wire(wire.sock.dup()), obstacle), 0)
        linux.exit_now(self._await_status(""))

    def _await_status(self, why: str) -> int:
        try:
            self.wires[0].send("bye", why=why)
            while (message := self.wires[0].receive())["type"] != "status":
                pass
        except OSError as error:
            print(f"harness: node {self._index} lost node 0, which has the report: {error}", file=sys.__stderr__)
            return pytest.ExitCode.INTERNAL_ERROR
        return int(message["status"])


CLUSTER = pytest.StashKey[Cluster]()
