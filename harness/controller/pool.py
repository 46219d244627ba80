"""Keeps crews warm, starts the next ones early, and holds the GPU leases that they need."""

from __future__ import annotations

import dataclasses
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from harness.controller import hardware, placement
from harness.controller.console import Console
from harness.controller.crew import Crew
from harness.controller.leases import Leases
from harness.controller.links import Links, NodeLost
from harness.controller.placement import Node, Place
from harness.controller.plan import Case
from harness.controller.schedule import Schedule
from harness.verdict.words import name, sides

_MOST_CPU_RANKS = 64
_MOST_WARM_RANKS_A_GPU = 24
_MOST_AHEAD = 3  # The driver makes contexts and communicators one at a time, so more gains nothing.
_HORIZON = 24
_LEASE_QUANTUM = 3.0  # Starting ranks takes about a second, so don't hand over after every case.
_CLOSE_WAIT = 60.0


class Pool:
    def __init__(
        self, links: Links, nodes: Sequence[Node], leases: Leases, schedule: Schedule, console: Console
    ) -> None:
        self.links, self.nodes = links, list(nodes)
        self.busy = threading.Lock()  # Held through a case. Between cases, another thread may give up the leases.
        self.heavy = False  # Whether the supervisor should import torch's compiler before it forks.
        self._preloaded = 0
        self.close_errors: list[str] = []
        self._leases, self._schedule, self._console = leases, schedule, console
        self._inventory = nodes[0].gpus
        self._crews: dict[int, Crew] = {}  # Least recently used first.
        self._cores = len(os.sched_getaffinity(0))
        self._finished = threading.Event()
        if self._inventory and len(nodes) == 1:
            threading.Thread(target=self._yield_while_idle, name="harness-leases", daemon=True).start()

    def pump(self, timeout: float) -> bool:
        """Pass on what the supervisors say. Return whether they said anything."""
        heard = False
        for message in self.links.receive(timeout):
            heard = True
            self._console.relay_output(message)
            if message["type"] == "preloaded":
                self._preloaded += 1
            elif crew := self._crews.get(message["crew"]):
                crew.on_message(message)
                if len(crew.reaped) == crew.size and crew.ending:
                    self._forget(crew)
        return heard

    def wait(self, done: Callable[[], bool], limit: float) -> bool:
        deadline = time.monotonic() + limit
        while not done() and time.monotonic() < deadline:
            self.pump(deadline - time.monotonic())
        return done()

    def _forget(self, crew: Crew) -> None:
        del self._crews[crew.id]
        errors = dict(crew.close_errors)
        if crew.holds_fixtures and not crew.halted:
            errors |= {rank: f"ended with code {e.exit}\n{e.stack}" for rank, e in enumerate(crew.ranks) if e.exit}
        for text, ranks in sides(sorted(errors), errors.__getitem__).items():
            self.close_errors.append(f"{name(ranks)}, while finishing wider-scoped fixtures: {text}")

    # Crews

    def _live(self) -> list[Crew]:
        return [crew for crew in self._crews.values() if not crew.ending]

    def crew_for(self, case: Case) -> Crew:
        while self.pump(0):
            pass
        for crew in self._live():
            if crew.broken and crew.used:
                self.halt(crew)
        if case.alone:
            keep = next((crew for crew in self._live() if crew.first.key == case.key), None)
            self.close([crew for crew in self._crews.values() if crew is not keep], wait=True)
        elif case.needs.memory:
            self.close([crew for crew in self._crews.values() if crew.ending], wait=True)
        if matching := [crew for crew in self._live() if crew.first.key == case.key]:
            crew = max(matching, key=lambda crew: (len(crew.ready) == crew.size, crew.used))
            self._crews[crew.id] = self._crews.pop(crew.id)
            return crew
        while (others := self._like(case)) and not self._has_room(case):
            self.close(others[:1], wait=case.uses_gpus)
        return self._start(case)

    def places(self, case: Case) -> list[Place]:
        return placement.place(case.size, self.nodes, use_gpus=case.uses_gpus, one_node=case.needs.one_node)

    def _start(self, case: Case) -> Crew:
        if self.heavy and not self._preloaded:
            for wire in self.links.wires:
                with suppress(OSError):
                    wire.send("preload")
            self.wait(lambda: self._preloaded == len(self.nodes), 300)
        crew = Crew(case, self.places(case), self.links.wires)
        crew.start(self.nodes, self._schedule.files(case))
        self._crews[crew.id] = crew
        return crew

    def _like(self, case: Case) -> list[Crew]:
        return [crew for crew in self._live() if crew.first.uses_gpus == case.uses_gpus]

    def _has_room(self, case: Case) -> bool:
        crews = self._like(case)
        if not case.uses_gpus:
            return case.size + sum(crew.size for crew in crews) <= _MOST_CPU_RANKS * len(self.nodes)
        places = self.places(case)
        load = placement.gpu_load(places + [place for crew in crews for place in crew.places])
        # Idle ranks get at most a third of the memory.
        return all(
            load[p.gpu.uuid] <= min(_MOST_WARM_RANKS_A_GPU, p.gpu.free // (3 * placement.RANK_MEMORY))
            for p in places
            if p.gpu
        )

    def look_ahead(self, running: Case) -> None:
        """Start the crews that the next cases need, in other processes, while this one runs."""
        if running.alone or running.mode == "suite":
            return
        depth = max(1, min(_MOST_AHEAD, self._cores // running.size - 1))
        wanted: Counter[str] = Counter()
        upcoming = self._schedule.upcoming(running, _HORIZON)
        keys = {case.key for case in (running, *upcoming)}
        for position, case in enumerate(upcoming):
            if position >= depth and not case.needs.env:  # A new interpreter needs a longer run-up than a fork.
                continue
            if case.alone or case.mode == "suite" or self._gpus_wanted(case) > len(self._leases.held):
                break
            wanted[case.key] += 1
            takes_turns = case.single_use or (position < depth and self._schedule.rotates(case))
            need = min(depth, wanted[case.key]) + (case.key == running.key) if takes_turns else 1
            if sum(crew.first.key == case.key for crew in self._live()) >= need:
                continue
            idle = [crew for crew in self._like(case) if crew.first.key not in keys and not crew.holds_fixtures]
            while idle and not self._has_room(case):
                self.close([idle.pop(0)], wait=False)
            if self._has_room(case):
                self._start(case)

    def halt(self, crew: Crew, stacks: bool = False) -> None:
        """Kill the ranks, and wait only for their last words."""
        crew.halt(stacks)
        self.wait(lambda: len(crew.halted | crew.exited) == crew.size, 10)
        if len(crew.reaped) == crew.size:
            self._crews.pop(crew.id, None)

    def close(self, crews: Iterable[Crew], wait: bool) -> None:
        """Let the ranks finish their fixtures and exit."""
        crews = list(crews)
        for crew in crews:
            if crew.ending:
                continue
            if crew.used and not crew.broken:
                crew.close()
            else:
                self.halt(crew)
        # The next crew may set up the same fixtures, so these must be done with them.
        awaited = [crew for crew in crews if wait or crew.holds_fixtures]
        if not self.wait(lambda: not any(crew.id in self._crews for crew in awaited), _CLOSE_WAIT):
            for crew in awaited:
                if crew.id in self._crews and not crew.halted:
                    self.halt(crew, stacks=True)
                    stuck = [f"rank {rank}: {crew.ranks[rank].stack}" for rank in sorted(crew.halted)]
                    self.close_errors.append(f"ranks did not end within {_CLOSE_WAIT:g} s\n" + "\n".join(stuck[:4]))

    def close_unneeded(self, case: Case) -> None:
        self.close([crew for crew in self._live() if crew.first.key == case.key], wait=False)

    def finish(self, gently: bool) -> None:
        self._finished.set()
        with self.busy, suppress(NodeLost):
            if gently:
                self.close([crew for crew in self._live() if crew.used], wait=True)

    # Leases

    def _gpus_wanted(self, case: Case) -> int:
        """How many of this node's GPUs to lease. A run on several nodes leases them all at its start."""
        if not case.uses_gpus or len(self.nodes) > 1:
            return 0
        if case.mode == "suite" and not self._schedule.side_by_side:
            return len(self._inventory)
        return min(case.size, len(self._inventory))

    def lease_for(self, case: Case) -> None:
        self._yield_if_wanted()
        count = self._gpus_wanted(case)
        if count <= len(self._leases.held):
            return
        self._give_up_gpus()
        candidates = [gpu.uuid for gpu in self._inventory]
        self._leases.acquire(candidates, count, lambda: self._console.waiting_for_gpus(case.item.nodeid, count))
        leased = tuple(hardware.with_free_memory(gpu) for gpu in self._inventory if gpu.uuid in self._leases.held)
        self.nodes[0] = dataclasses.replace(self.nodes[0], gpus=leased)

    def _give_up_gpus(self) -> None:
        self.close([crew for crew in self._crews.values() if crew.first.uses_gpus], wait=True)
        self._leases.release()

    def _yield_if_wanted(self) -> None:
        if len(self.nodes) == 1 and time.monotonic() - self._leases.since > _LEASE_QUANTUM and self._leases.wanted():
            self._give_up_gpus()

    def _yield_while_idle(self) -> None:
        with suppress(NodeLost):
            while not self._finished.wait(0.25):
                with self.busy:
                    if not self._finished.is_set():
                        self._yield_if_wanted()
