"""Carries orders to crews and reports back to them, from a crew's start until its processes are gone."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from harness.engine import placement
from harness.engine.crew import ClosingError, Crew
from harness.engine.links import Links
from harness.engine.stores import Stores
from harness.model.hardware import Node
from harness.model.jobs import Job
from harness.model.messages import Order, Preload, Preloaded, Report, Start, ToCrew

_HALT_WAIT = 10.0
_CLOSE_WAIT = 60.0
_PRELOAD_WAIT = 300.0


class Dispatcher:
    def __init__(self, links: Links, nodes: Sequence[Node], show_output: Callable[[str], None] | None) -> None:
        """With `show_output`, the ranks' output is shown as it comes, and is not kept for their verdicts."""
        self.nodes = list(nodes)
        self.preload_compiler = False  # Whether the supervisors should import torch's compiler before they fork again.
        self._errors: list[ClosingError] = []  # Those of crews that have been forgotten.
        self._links, self._show_output = links, show_output
        self._crews: dict[int, Crew] = {}
        self._stores: dict[int, Stores] = {}
        self._ids = itertools.count()
        self._preloaded = 0  # How many nodes have.

    @property
    def crews(self) -> list[Crew]:
        """Those that may still have a process, the ending ones included."""
        for crew in [crew for crew in self._crews.values() if crew.gone]:
            del self._crews[crew.id], self._stores[crew.id]
            self._errors += crew.closing_errors
        return list(self._crews.values())

    @property
    def closing_errors(self) -> list[ClosingError]:
        return self._errors + [error for crew in self._crews.values() for error in crew.closing_errors]

    def start(self, job: Job) -> Crew:
        if self.preload_compiler and not self._preloaded:
            self._links.post(range(len(self.nodes)), Preload())
            self.wait(lambda: self._preloaded == len(self.nodes), _PRELOAD_WAIT)
        crew = Crew(next(self._ids), job.crew, placement.place(job.crew, self.nodes))
        stores = Stores(crew.nodes != [0], job.crew.init)
        port = stores.port_for(0)
        for node in crew.nodes:
            here = [rank for rank, place in enumerate(crew.placements) if place.node == node]
            ranks = [placement.rank_spec(rank, job.crew, crew.placements, self.nodes, port) for rank in here]
            self._links.post([node], ToCrew(crew.id, Start(job.crew, ranks, job.startup)))
        self.send(crew, crew.prepare(port))
        self._crews[crew.id], self._stores[crew.id] = crew, stores  # Only now is it sure to have processes.
        return crew

    def send(self, crew: Crew, order: Order) -> None:
        self._links.post(crew.nodes, ToCrew(crew.id, order))

    def renew_world(self, crew: Crew) -> None:
        self.send(crew, crew.prepare(self._stores[crew.id].port_for(crew.jobs)))

    def halt(self, crew: Crew, stacks: bool = False) -> None:
        """Kill the ranks, and wait only for their last words."""
        self.send(crew, crew.halt(stacks))
        self.wait(lambda: crew.ended, _HALT_WAIT)

    def close(self, crews: Iterable[Crew], wait: bool) -> None:
        """Let the ranks clean up and exit. Those that have nothing to clean up, or are broken, are killed."""
        crews = list(crews)
        for crew in crews:
            if crew.ending:
                continue
            if crew.jobs and not crew.broken:
                self.send(crew, crew.close())
            else:
                self.halt(crew)
        # The next crew may set up the same things, so these ranks must be done with them first.
        awaited = [crew for crew in crews if wait or crew.keeps_state]
        self.wait(lambda: all(crew.gone for crew in awaited), _CLOSE_WAIT)
        for crew in awaited:
            if stuck := [rank for rank, member in enumerate(crew.members) if member.alive]:
                self.halt(crew, stacks=True)
                stacks = "".join(f"\nrank {rank}: {crew.evidence[rank].stack}" for rank in stuck[:4])
                self._errors.append(ClosingError(stuck, f"did not end within {_CLOSE_WAIT:g} s{stacks}"))

    def pump(self, timeout: float, followed: Crew | None = None) -> list[Report]:
        """Pass on a bounded part of what the supervisors say. Reports about `followed` are returned instead."""
        returned = []
        for message in self._links.receive(timeout):
            if isinstance(message, Preloaded):
                self._preloaded += 1
            elif isinstance(message, Report):
                report = self._without_shown_output(message)
                if followed and report.crew == followed.id:
                    returned.append(report)
                elif crew := self._crews.get(report.crew):
                    crew.receive(report)
        return returned

    def catch_up(self) -> None:
        """Pass on what has come meanwhile. That is a few reads' worth, unless a rank is flooding us."""
        for _ in range(32):
            if not self._links.has_news:
                return
            self.pump(0)

    def wait(self, done: Callable[[], bool], limit: float) -> None:
        deadline = time.monotonic() + limit
        while not done() and (left := deadline - time.monotonic()) > 0:
            self.pump(left)

    def _without_shown_output(self, report: Report) -> Report:
        if not (self._show_output and (text := report.stdout + report.stderr)):
            return report
        self._show_output("\n".join(f"[rank {report.rank}] {line}" for line in text.splitlines()))
        return replace(report, stdout="", stderr="")
