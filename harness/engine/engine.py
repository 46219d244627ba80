"""What a workload uses to run its jobs: from a lease, through a crew, to a verdict."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from harness.engine import follow, placement
from harness.engine.cluster import Cluster
from harness.engine.crew import ClosingError, Crew, Fate
from harness.engine.dispatcher import Dispatcher
from harness.engine.holder import GpuHolder
from harness.engine.leases import Leases
from harness.engine.links import Links, NodeLost, NodeWire
from harness.engine.lookahead import look_ahead
from harness.engine.pool import Pool
from harness.engine.schedule import Schedule
from harness.model.errors import CannotRun
from harness.model.hardware import Node, Placement
from harness.model.jobs import Job, Payload
from harness.model.messages import FromNode, ToNode
from harness.supervisor import process
from harness.supervisor.workload import Workload
from harness.verdict.evidence import Evidence
from harness.verdict.merge import Verdict
from harness.verdict.words import name
from harness.wire import Wire


@dataclass
class Outcome:
    verdict: Verdict
    ranks: list[Evidence] = field(default_factory=list)  # Empty for a job that never reached its ranks.
    duration: float = 0.0
    shares_gpu: bool = False
    lacks_hardware: bool = False
    unwatched: str | None = None  # Why some of its collectives could not be checked.
    stop: str | None = None  # Why the run can't go on.


class Engine:
    """A context manager. Entering it starts this node's supervisor, and leaving it ends every rank."""

    def __init__(
        self,
        workload: Workload,
        schedule: Schedule,
        nodes: Sequence[Node],
        lock_dir: Path,
        say: Callable[[str], None],
        cluster: Cluster | None = None,
    ) -> None:
        self._workload, self._schedule, self._nodes = workload, schedule, nodes
        self._say, self._cluster = say, cluster
        self._leases = Leases(lock_dir)
        self.closing_errors: list[ClosingError] = []  # Filled in when the engine is left.

    def __enter__(self) -> Engine:
        ours, theirs = socket.socketpair()
        wires: list[NodeWire] = [Wire(ours, FromNode), *(self._cluster.wires if self._cluster else ())]
        with ExitStack() as stack:
            stack.callback(self._leases.release)
            stack.callback(wires[0].close)
            stack.callback(process.stop, process.start(self._workload, Wire(theirs, ToNode), wires))
            self._links = Links(wires)
            self._dispatcher = Dispatcher(self._links, self._nodes, self._say if self._workload.live_output else None)
            stack.callback(lambda: self.closing_errors.extend(self._dispatcher.closing_errors))
            self._dispatcher.preload_compiler = self._workload.preload_compiler
            self._pool = Pool(self._dispatcher)
            self._holder = GpuHolder(self._leases, self._dispatcher, self._schedule.side_by_side)
            if self._cluster:
                uses_gpus = any(job.crew.uses_gpus for job in self._schedule.jobs)
                self._cluster.begin(self._nodes, self._leases if uses_gpus else None, self._say_waiting)
            self._clean_up = stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._holder.stop()
        with self._clean_up, self._holder.busy, suppress(NodeLost):
            if not (kind and issubclass(kind, KeyboardInterrupt)):
                self._dispatcher.close([crew for crew in self._pool.warm() if crew.jobs], wait=True)

    def run(self, job: Job, task: Payload, last: bool) -> Outcome:
        """Give `task` to the job's ranks, under its policy. `last` says that no later job will want such a crew."""
        with self._holder.busy:
            try:
                self._holder.lease_for(job.crew, lambda count: self._say_waiting(job.name, count))
                if job.memory and (short := placement.lacks_memory(self._place(job), job.memory)):
                    return Outcome(Verdict("skipped", short, "setup"), lacks_hardware=True)
                outcome = None
                while outcome is None:
                    outcome = self._attempt(job, task, last)
                if last:
                    self._dispatcher.close(self._pool.matching(job.crew), wait=False)
                return outcome
            except CannotRun as error:
                return Outcome(Verdict("failed", str(error), "setup"))
            except NodeLost as lost:
                ranks = tuple(rank for rank, place in enumerate(self._place(job)) if place.node == lost.node)
                what = "the supervisor" if lost.node == 0 else f"node {lost.node} ({self._nodes[lost.node].name})"
                headline = f"{name(ranks) + ': ' if ranks else ''}lost {what}: {lost}"
                return Outcome(Verdict("failed", headline, culprits=ranks), stop=f"lost {what}")

    def _attempt(self, job: Job, task: Payload, last: bool) -> Outcome | None:
        """None if the job should be tried on other ranks."""
        crew = self._pool.take(job)
        try:
            end = self._follow(follow.Following(job, task, crew, last, time.monotonic()))
        except BaseException:
            self._dispatcher.send(crew, crew.halt())  # What these ranks say next must not be taken for another job's.
            raise
        if end is None:
            return None
        outcome = Outcome(end.verdict, crew.evidence, end.duration, placement.shares_gpu(crew.placements))
        outcome.unwatched = crew.ledger.unwatched
        if self._workload.forks(job.crew):
            self._dispatcher.preload_compiler |= any(r.done and r.done.imported_compiler for r in outcome.ranks)
        if not crew.ending:
            self._dispose(crew, crew.fate(job, end.verdict, last))
        return outcome

    def _follow(self, state: follow.Following) -> follow.Conclude | None:
        dispatcher = self._dispatcher
        while True:
            for action in follow.step(state, follow.Tick(), time.monotonic()):
                match action:
                    case follow.Conclude():
                        return action
                    case follow.Retry():
                        return None
                    case follow.GiveUp():
                        raise self._links.lose(action.node, action.why)
                    case follow.LookAhead():
                        look_ahead(state.job, self._schedule, self._pool, dispatcher, self._holder.has_gpus_for)
                    case follow.Say():
                        self._say(f"harness: {action.line}")
                    case _:
                        dispatcher.send(state.crew, action)
            for report in dispatcher.pump(state.wake_at - time.monotonic(), state.crew):
                follow.step(state, report, time.monotonic())

    def _dispose(self, crew: Crew, fate: Fate) -> None:
        crew.end_job()
        if fate is Fate.HALT:
            self._dispatcher.halt(crew)
        elif fate is Fate.CLOSE:
            self._dispatcher.close([crew], wait=False)
        elif not crew.spec.keeps_world:
            self._dispatcher.renew_world(crew)

    def _place(self, job: Job) -> list[Placement]:
        return placement.place(job.crew, self._dispatcher.nodes)

    def _say_waiting(self, who: str, count: int) -> None:
        self._say(f"harness: {who} is waiting for {count} GPU{'s' * (count > 1)}, leased by other runs or workers")
