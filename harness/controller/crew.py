"""A crew: ranks that start and end together, as the controller knows them."""

from __future__ import annotations

import dataclasses
import itertools
import socket
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from harness.controller import placement
from harness.controller.placement import Node, Place
from harness.controller.plan import Case
from harness.seat import Seat
from harness.verdict.evidence import Evidence, Failure
from harness.verdict.ledger import Ledger
from harness.wire import Message, Wire

_ids = itertools.count()
_CASES_A_STORE = 256  # Each group leaves its keys behind.


class Crew:
    def __init__(self, case: Case, places: list[Place], wires: Sequence[Wire]) -> None:
        self.id = next(_ids)
        self.first = case
        self.places = places
        self.nodes = sorted({place.node for place in places})
        self._wires = [wires[node] for node in self.nodes]
        self._listen_on = "127.0.0.1" if self.nodes == [0] else ""
        # A retired NCCL group goes on polling its store until it is shut down.
        self._stores: deque[dist.TCPStore] = deque(maxlen=34)
        self._serial = 0
        self.ledger = Ledger()
        self.ready: set[int] = set()
        self.exited: set[int] = set()
        self.reaped: set[int] = set()
        self.halted: set[int] = set()
        self.paused: list[int] = []  # The ranks that are in the debugger, once for each prompt.
        self.used = False
        self.holds_fixtures = False
        self.ending = False
        self.close_errors: dict[int, str] = {}
        self.clear()

    def clear(self) -> None:
        self.ranks = [Evidence() for _ in self.places]
        self.results: dict[int, Message] = {}

    @property
    def size(self) -> int:
        return len(self.places)

    @property
    def broken(self) -> bool:
        return any(rank.broken for rank in self.ranks)

    def _send(self, type: str, **fields: Any) -> None:
        for wire in self._wires:
            with suppress(OSError):  # A lost node is noticed, and named, on the next read.
                wire.send(type, crew=self.id, **fields)

    def tell(self, type: str, **fields: Any) -> None:
        self._send("tell", message={"type": type, **fields})

    def probe(self) -> None:
        self._send("probe")

    def halt(self, stacks: bool = False) -> None:
        self.ending = True
        self._send("halt", stacks=stacks)

    def close(self) -> None:
        self.ending = True
        self.tell("close")

    def _open_store(self) -> int:
        both = not self._listen_on and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        listener = socket.create_server((self._listen_on, 0), family=family, dualstack_ipv6=both, backlog=1024)
        port = listener.getsockname()[1]
        # Before torch 2.8, only the older server takes a socket that is already bound.
        server: Any = {"master_listen_fd": listener.detach(), "use_libuv": torch.__version__ >= "2.8"}
        self._stores.append(dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, **server))
        return port

    def start(self, nodes: Sequence[Node], files: list[str] | None) -> None:
        case, port = self.first, self._open_store()
        seats = [self._seat(rank, nodes, files, port) for rank in range(self.size)]
        fresh = case.mode == "suite" or bool(case.needs.env)
        for node, wire in zip(self.nodes, self._wires, strict=True):
            here = [dataclasses.asdict(seat) for seat in seats if self.places[seat.rank].node == node]
            with suppress(OSError):
                wire.send("start", crew=self.id, seats=here, fresh=fresh)
        self.tell("prepare", serial=0, port=port)

    def _seat(self, rank: int, nodes: Sequence[Node], files: list[str] | None, port: int) -> Seat:
        case, place = self.first, self.places[rank]
        env, defaults = placement.environment(rank, self.places, nodes)
        gpu = place.visible.index(place.gpu) if place.gpu else None
        if case.mode == "suite" and place.gpu:
            # Such a suite picks its own device, from all that torchrun would have shown it.
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.token for gpu in nodes[place.node].gpus)
        asked = case.needs.env_for(rank)
        if gpu is not None and "CUDA_VISIBLE_DEVICES" in asked:
            gpu = None if asked["CUDA_VISIBLE_DEVICES"] in ("", "-1") else 0
        env |= {"MASTER_PORT": str(port), **asked}
        needs = case.needs
        return Seat(
            rank, self.size, case.backend, gpu, env, defaults, case.mode, needs.init, case.watch, case.alone, files
        )

    def turn_over(self) -> None:
        """Get ready for another case."""
        self.clear()
        self.ledger = self.ledger.next_case()
        if self.first.mode in ("shared", "suite"):
            return
        self._serial += 1
        self.ready.clear()
        new_store = not self.first.needs.init or self._serial % _CASES_A_STORE == 0
        if new_store and self.first.needs.init and len(self._stores) > 1:
            self._stores.popleft()
        self.tell("prepare", serial=self._serial, port=self._open_store() if new_store else self._stores[-1].port)

    def on_message(self, message: Message) -> None:
        rank = message["rank"]
        evidence = self.ranks[rank]
        if message["journal"]:
            self.ledger.feed(rank, message["journal"])
            evidence.phase = self.ledger.phases.get(rank, evidence.phase)
        evidence.stdout += message.get("stdout", "")
        evidence.stderr += message.get("stderr", "")
        match message["type"]:
            case "ready":
                self.ready.add(rank)
            case "failure":
                evidence.failures.append(Failure(message["phase"], message["message"]))
            case "traceback":
                failure = evidence.failures[-1]
                failure.traceback, failure.xfail = message["text"], message.get("xfail")
                failure.where = tuple(message["where"]) if message.get("where") else None
            case "retract":
                evidence.failures.pop()
            case "finished" | "done":
                evidence.finished, evidence.threads = True, message.get("threads", False)
                if skip := message.get("skip"):
                    evidence.phase, evidence.skip = skip[0], skip[-1].removeprefix("Skipped: ")
                if message["type"] == "done":
                    self.results[rank] = message
            case "status":
                evidence.stopped = message["stopped"]
                if not message["answered"]:
                    evidence.waiting, evidence.waiting_unseen = None, False
            case "state" if not evidence.finished:
                evidence.waiting, evidence.waiting_unseen = message["waiting"], message["waiting_unseen"]
                evidence.threads, evidence.line = message["threads"], message["line"]
            case "paused":
                self.paused.append(rank)
            case "resumed":
                self.paused.remove(rank)
            case "halted":
                self.halted.add(rank)
                evidence.stack = message["stack"]
            case "close_failed":
                self.close_errors[rank] = message["text"]
            case "reaped":
                self.reaped.add(rank)
            case "exit":
                self.exited.add(rank)
                self.paused = [other for other in self.paused if other != rank]
                if rank not in self.halted:
                    evidence.exit, evidence.stack = message["code"], message["stack"]
