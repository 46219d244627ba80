"""A crew as the controller knows it: one state machine, with no sockets and no clock.

Each method that gives an order returns the message for the caller to send. `receive` takes what comes back.
"""

from __future__ import annotations

import signal
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec import DecodeError
from msgspec.structs import replace

from harness import backends
from harness.model import journal
from harness.model import messages as m
from harness.model.hardware import Placement
from harness.model.jobs import CrewSpec, Job, Payload
from harness.verdict.evidence import Evidence
from harness.verdict.ledger import Ledger
from harness.verdict.merge import Verdict
from harness.verdict.words import sides


class Stage(Enum):
    """Where a rank is in its life."""

    PREPARING = auto()
    READY = auto()
    RUNNING = auto()
    DONE = auto()
    CLOSING = auto()
    HALTING = auto()
    ENDED = auto()
    REAPED = auto()


_WORKING = {Stage.PREPARING, Stage.READY, Stage.RUNNING, Stage.DONE}
_ALIVE = _WORKING | {Stage.CLOSING, Stage.HALTING}
# For each message, the stages that it moves a rank out of, and the stage that it leads to. A message that comes
# at another stage has been overtaken, as Done is by a Halt, and leaves the rank where it is.
_MOVES: dict[type, tuple[set[Stage], Stage]] = {
    m.Prepare: ({Stage.READY}, Stage.PREPARING),
    m.Ready: ({Stage.PREPARING}, Stage.READY),
    m.Run: ({Stage.READY}, Stage.RUNNING),
    m.Done: ({Stage.RUNNING}, Stage.DONE),
    m.Close: (_WORKING, Stage.CLOSING),
    m.Halt: (_ALIVE, Stage.HALTING),
    m.Halted: (_ALIVE, Stage.ENDED),
    m.Exited: (_ALIVE, Stage.ENDED),
    m.Reaped: (_ALIVE | {Stage.ENDED}, Stage.REAPED),
}


class Fate(Enum):
    """What becomes of a crew after a job."""

    GO_ON = auto()
    CLOSE = auto()
    HALT = auto()


@dataclass(frozen=True)
class ClosingError:
    """Trouble that comes after a crew's last verdict."""

    ranks: list[int]
    text: str


@dataclass
class Member:
    stage: Stage = Stage.PREPARING
    evidence: Evidence = field(default_factory=Evidence)
    prompts: int = 0  # How many debugger prompts it has open.
    partial_record: bytes = b""  # The start of a journal line whose end is still to come.

    @property
    def alive(self) -> bool:
        return self.stage in _ALIVE


class Crew:
    """Ranks that start and end together."""

    def __init__(self, id: int, spec: CrewSpec, placements: list[Placement]) -> None:
        self.id, self.spec, self.placements = id, spec, placements
        self.nodes = sorted({placement.node for placement in placements})
        self.members = [Member() for _ in placements]
        self.ledger = Ledger()
        self.jobs = 0  # How many it has been given.
        self.keeps_state = False  # Closing it cleans up what its jobs have left for later ones.
        self.ending = False  # It has been told to close, or is being halted.
        self._closing_errors: dict[int, str] = {}

    # What it is doing

    @property
    def evidence(self) -> list[Evidence]:
        return [member.evidence for member in self.members]

    def at(self, stage: Stage) -> bool:
        return all(member.stage is stage for member in self.members)

    @property
    def ready(self) -> bool:
        return self.at(Stage.READY) and not self.broken and not self.journal_behind

    @property
    def broken(self) -> bool:
        return any(member.evidence.broken for member in self.members)

    @property
    def ended(self) -> bool:
        return not any(member.alive for member in self.members)

    @property
    def gone(self) -> bool:
        """Whether there is nothing more to hear from it, or to decide about it."""
        return self.ending and self.at(Stage.REAPED)

    @property
    def paused(self) -> bool:
        return any(member.prompts and member.alive for member in self.members)

    @property
    def journal_behind(self) -> bool:
        return any(member.evidence.journal_behind for member in self.members)

    @property
    def has_threads(self) -> bool:
        return any(member.evidence.has_threads for member in self.members)

    @property
    def closing_errors(self) -> list[ClosingError]:
        alike = sides(sorted(self._closing_errors), self._closing_errors.__getitem__)
        return [ClosingError(ranks, text) for text, ranks in alike.items()]

    def fate(self, job: Job, verdict: Verdict, last: bool) -> Fate:
        """Decide whether these ranks go on after this job. It is decided nowhere else."""
        failed, left_open = verdict.outcome == "failed", bool(self.ledger.unmatched())
        if not self.at(Stage.DONE) or (left_open and (failed or not self.has_threads)):
            return Fate.HALT  # Cleaning up might wait for ever for a peer.
        # Only a new world, after a job that was watched, is sure to be rid of what a failure has left half done.
        starts_clean = self.spec.isolate == "group" and self.spec.watch and not self.ledger.unwatched
        unfit = any(rank.done and rank.done.needs_new_process for rank in self.evidence)
        unfit |= left_open and not self.spec.keeps_world  # A thread is still in a call on the world that ends.
        return Fate.CLOSE if last or job.single_use or unfit or (failed and not starts_clean) else Fate.GO_ON

    # Orders

    def prepare(self, port: int) -> m.Prepare:
        self._move_all(m.Prepare)
        return m.Prepare(self.jobs, port)

    def run(self, job: Job, task: Payload, last: bool) -> m.Run:
        self._move_all(m.Run)
        self.jobs += 1
        # A crew's last job does the cleaning up itself.
        self.keeps_state = (self.keeps_state or job.keeps_state) and not (last or job.single_use)
        if not self.spec.keeps_world:
            self.ledger = self.ledger.for_new_world()
        return m.Run(task, job.policy, f"shared{self.id}-{self.jobs}" if len(self.nodes) == 1 else None)

    def end_job(self) -> None:
        """Put the job's evidence aside, so that anything from now on is new trouble."""
        if self.spec.keeps_world:
            self.ledger = self.ledger.for_next_job(self.has_threads)
        for member in self.members:
            member.evidence = Evidence()
            if member.stage is Stage.DONE:
                member.stage = Stage.READY

    def close(self) -> m.Close:
        self._move_all(m.Close)
        self.ending = True
        return m.Close()

    def halt(self, stacks: bool = False) -> m.Halt:
        self._move_all(m.Halt)
        self.ending = True
        return m.Halt(stacks)

    def _move_all(self, order: type) -> None:
        for member in self.members:
            _move(member, order)

    # Events

    def receive(self, report: m.Report) -> None:
        member = self.members[report.rank]
        evidence = member.evidence
        if report.journal:
            self._read_journal(report.rank, report.journal)
        evidence.journal_behind = report.journal_behind
        evidence.stdout += report.stdout
        evidence.stderr += report.stderr
        unexplained = evidence.failures[-1] if evidence.failures and evidence.failures[-1].traceback is None else None
        match event := report.event:
            case m.Failure():
                if unexplained and (unexplained.phase, unexplained.message) == (event.phase, event.message):
                    evidence.failures.pop()
                evidence.failures.append(event)
            case m.Retracted() if unexplained:
                evidence.failures.pop()
            case m.Finished() if member.stage is Stage.RUNNING:
                evidence.finished, evidence.skip = True, event.skip
                evidence.activity = m.Activity(has_threads=event.has_threads)
                if isinstance(event, m.Done):
                    evidence.done = event
            case m.Activity() if not evidence.finished:
                evidence.activity = event
            case m.Status():
                evidence.stopped = event.stopped
                if not event.answered:  # What it last said may be long out of date.
                    evidence.activity = replace(evidence.activity, waiting=None, waiting_unseen=False)
            case m.Paused():
                member.prompts += 1
            case m.Resumed() if member.prompts:
                member.prompts -= 1
            case m.CloseFailed():
                self._closing_errors[report.rank] = event.traceback
            case m.Halted() if member.alive:
                evidence.stack = event.stack
            case m.Exited() if member.alive:
                evidence.exit, evidence.stack = event.code, event.stack
                aborted = event.code == -signal.SIGABRT
                evidence.aborted_for_a_peer = aborted and backends.says_peer_is_lost(evidence.stderr[-4000:])
                if event.code and member.stage is Stage.CLOSING and self.keeps_state:
                    self._closing_errors[report.rank] = f"ended with code {event.code}\n{event.stack}"
        _move(member, type(event))

    def _read_journal(self, rank: int, data: bytes) -> None:
        member = self.members[rank]
        lines, _, member.partial_record = (member.partial_record + data).rpartition(b"\n")
        try:
            member.evidence.phase = self.ledger.feed(rank, journal.decode_lines(lines)) or member.evidence.phase
        except (DecodeError, KeyError) as error:
            member.evidence.failures.append(m.Failure("call", f"its journal was overwritten: {error}", traceback=""))


def _move(member: Member, message: type) -> None:
    sources, target = _MOVES.get(message, ((), member.stage))
    if member.stage in sources:
        member.stage = target
