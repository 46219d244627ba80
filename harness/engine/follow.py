"""Follows one job from the start of its ranks to its verdict, as a function of events and time.

`step` reads no clock and touches no socket. Its caller passes in each report, then a Tick, and does the actions that
come back. The next Tick is due by `Following.wake_at`. Exactly one step returns one of Conclude, Retry and GiveUp.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec import Struct

from harness.engine.crew import Crew, Stage
from harness.model.jobs import Job, Payload
from harness.model.messages import Order, Probe, Report
from harness.verdict.diagnose import diagnose, standstill, waits
from harness.verdict.finding import Finding
from harness.verdict.merge import Verdict, merge
from harness.verdict.words import join, name

PROBE_EVERY = 0.25
PROBE_AFTER_FAILURE = 0.01
SETTLE = 1.0  # How long a finding must last, since ranks are seen at slightly different moments.
SETTLE_STOPPED = 2.0
GRACE = 0.5  # After a failure, for other ranks to fail in their own way.
CORE_DUMP_GRACE = 3.0  # After a failure that only follows from another, for its cause to show.
TEARDOWN_GRACE = 10.0  # After a failure, where all ranks are cleaning up and none is stuck.
START_ALLOWANCE = 60.0  # New ranks have this long to start, on top of the job's timeout.
WARM_START_LIMIT = 30.0
SLOW_AFTER = 30.0
NODE_SILENCE = 10.0
LOCAL_SILENCE = 60.0  # This node's supervisor can't be cut off, but it may be busy forking on a loaded machine.
LONGEST_STEP = 2.0  # A longer gap between steps is the controller's own, as after Ctrl-Z, and doesn't count.


class Tick(Struct):
    """All reports that have come so far have been passed in."""


class Say(Struct):
    line: str


class LookAhead(Struct):
    """The ranks are ready, so starting others can no longer hold them up."""


class Conclude(Struct):
    verdict: Verdict
    duration: float


class Retry(Struct):
    """An earlier job may have broken these ranks, so try again on new ones."""


class GiveUp(Struct):
    """A node's supervisor is lost, and the run with it."""

    node: int
    why: str


Action = Order | Say | LookAhead | Conclude | Retry | GiveUp


class Period(Enum):
    STARTING = auto()  # Until every rank is ready.
    RUNNING = auto()  # Until every rank is done.
    HALTING = auto()  # Until the killed ranks' last words have come.
    OVER = auto()


@dataclass
class Following:
    job: Job
    task: Payload
    crew: Crew
    last: bool  # No later job will want this crew.
    now: float  # The time of the latest Tick.
    period: Period = Period.STARTING
    wake_at: float = 0.0
    began: float | None = None  # When the ranks were told to run.
    looked_ahead: bool = False
    finding: Finding | None = None  # What the crew is being halted for, unless that is a rank's own failure.

    # The seconds that count against the period, and moments by that count. None pass while a debugger is open.
    clock: float = 0.0
    probe_at: float = PROBE_EVERY
    slow_at: float = field(default_factory=lambda: SLOW_AFTER)
    failed_at: float | None = None
    done_at: float | None = None
    suspicion: tuple[Finding | None, float] = (None, 0.0)
    heard_at: dict[int, float] = field(default_factory=dict)  # By node.


def step(state: Following, event: Report | Tick, now: float) -> list[Action]:
    if isinstance(event, Report):
        state.crew.receive(event)
        state.heard_at[state.crew.placements[event.rank].node] = state.clock
        return []
    if state.period is Period.OVER:
        return []
    paused = state.period is Period.RUNNING and state.crew.paused
    state.clock += 0 if paused else min(now - state.now, LONGEST_STEP)
    state.now, state.wake_at = now, now + PROBE_EVERY
    if state.period is Period.STARTING:
        return _starting(state)
    if state.period is Period.HALTING:
        return _halting(state)
    if state.crew.at(Stage.DONE):
        return _all_done(state)
    return [] if paused else _running(state)


def _starting(state: Following) -> list[Action]:
    crew = state.crew
    if crew.ready and not state.looked_ahead:
        state.looked_ahead, state.wake_at = True, state.now
        return [LookAhead()]
    if crew.ready:
        _enter(state, Period.RUNNING)
        state.began = state.now
        return [crew.run(state.job, state.task, state.last)]
    if crew.broken:
        state.failed_at = state.clock if state.failed_at is None else state.failed_at
        if crew.jobs or all(rank.broken for rank in crew.evidence) or state.clock - state.failed_at >= GRACE:
            return _halt(state)
    elif state.clock >= (limit := WARM_START_LIMIT if crew.jobs else state.job.policy.timeout + START_ALLOWANCE):
        late = tuple(rank for rank, member in enumerate(crew.members) if member.stage is not Stage.READY)
        late = late or tuple(range(crew.spec.size))
        return _halt(state, Finding("timeout", late, f"{name(late)} did not start within {limit:g} s"))
    return []


def _running(state: Following) -> list[Action]:
    crew, timeout = state.crew, state.job.policy.timeout
    if not crew.broken:
        state.failed_at = None
    elif state.failed_at is None:
        state.failed_at = state.probe_at = state.clock
    actions: list[Action] = []
    if state.clock >= min(state.probe_at, timeout):
        if lost := _give_up_if_silent(state, crew.nodes):
            return lost
        if state.failed_at is not None:
            if state.clock >= timeout or _seen_enough(crew, state.clock - state.failed_at):
                return _halt(state)
        elif finding := _lasting_finding(state) or _timeout(state):
            return _halt(state, finding)
        elif state.clock >= state.slow_at:
            state.slow_at *= 2
            clauses = standstill(crew.ledger, crew.evidence)[1]
            actions.append(Say(f"{state.job.name} has run for {state.clock:.0f} s: {join(clauses)}"))
        state.probe_at = state.clock + (PROBE_EVERY if state.failed_at is None else PROBE_AFTER_FAILURE)
        actions.append(Probe())
    state.wake_at = state.now + min(state.probe_at, timeout) - state.clock
    return actions


def _all_done(state: Following) -> list[Action]:
    crew = state.crew
    if state.done_at is None:
        state.done_at = state.clock
        state.heard_at = dict.fromkeys(crew.nodes, state.clock)
    behind = {crew.placements[rank].node for rank, evidence in enumerate(crew.evidence) if evidence.journal_behind}
    if behind:  # The job is over, so the time that reading takes doesn't count against it.
        return _give_up_if_silent(state, sorted(behind))
    finding = diagnose(crew.ledger, crew.evidence)
    if not finding and crew.has_threads and not crew.spec.keeps_world:
        # The world ends with the job, so the user's threads get only a moment to answer what the job has left open.
        finding = diagnose(crew.ledger, crew.evidence, world_ends=True)
        if finding and state.clock - state.done_at < SETTLE:
            return _probe_if_due(state)
    return _conclude(state, finding)


def _halting(state: Following) -> list[Action]:
    crew = state.crew
    if not crew.ended:
        nodes = {crew.placements[rank].node for rank, member in enumerate(crew.members) if member.alive}
        return _give_up_if_silent(state, sorted(nodes))
    if state.began is None and crew.jobs:
        state.period = Period.OVER
        return [Retry()]
    return _conclude(state, state.finding or diagnose(crew.ledger, crew.evidence))


def _enter(state: Following, period: Period) -> None:
    state.period, state.clock, state.failed_at, state.heard_at = period, 0.0, None, {}


def _halt(state: Following, finding: Finding | None = None) -> list[Action]:
    _enter(state, Period.HALTING)
    state.finding, state.wake_at = finding, state.now
    return [state.crew.halt(stacks=finding is not None)]


def _conclude(state: Following, finding: Finding | None) -> list[Action]:
    state.period = Period.OVER
    return [Conclude(merge(state.crew.evidence, finding), 0.0 if state.began is None else state.now - state.began)]


def _probe_if_due(state: Following) -> list[Action]:
    if state.clock < state.probe_at:
        return []
    state.probe_at = state.clock + PROBE_EVERY
    return [Probe()]


def _give_up_if_silent(state: Following, nodes: list[int]) -> list[Action]:
    for node in nodes:
        if state.clock - state.heard_at.get(node, 0.0) > (limit := NODE_SILENCE if node else LOCAL_SILENCE):
            state.period = Period.OVER
            return [GiveUp(node, f"it has not answered for {limit:g} s")]
    return []


def _lasting_finding(state: Following) -> Finding | None:
    ranks = state.crew.evidence
    stopped = () if state.job.policy.may_stop else tuple(rank for rank, e in enumerate(ranks) if e.stopped)
    if stopped:
        finding: Finding | None = Finding("stopped", stopped, f"{name(stopped)}: stopped by a signal (SIGSTOP)")
    else:
        finding = diagnose(state.crew.ledger, ranks)
    if finding != state.suspicion[0]:
        state.suspicion = (finding, state.clock)
    return finding if state.clock - state.suspicion[1] >= (SETTLE_STOPPED if stopped else SETTLE) else None


def _timeout(state: Following) -> Finding | None:
    if state.clock < (timeout := state.job.policy.timeout):
        return None
    culprits, clauses = standstill(state.crew.ledger, state.crew.evidence)
    return Finding("timeout", tuple(culprits), f"timeout after {timeout:g} s: {join(clauses)}")


def _seen_enough(crew: Crew, since_failure: float) -> bool:
    """The job has failed. Is there still a traceback, a cause or a clean-up worth waiting for?"""
    ranks = crew.evidence
    culprits = [rank for rank in ranks if rank.broken and not rank.lost_a_peer]
    if since_failure > TEARDOWN_GRACE:
        return True
    if any(failure.traceback is None and rank.exit is None for rank in culprits for failure in rank.failures):
        return False
    if any(member.alive and member.evidence.journal_behind for member in crew.members):
        return False  # Only the journal tells who is cleaning up.
    running = [rank for rank, member in enumerate(crew.members) if member.stage is Stage.RUNNING]
    stuck = waits(crew.ledger, ranks)
    if all(rank in stuck for rank in running):
        return True
    if not culprits:
        return since_failure > CORE_DUMP_GRACE
    cleaning_up = all(member.alive for member in crew.members) and all(ranks[r].phase == "teardown" for r in running)
    return since_failure > GRACE and not (cleaning_up and not stuck and not crew.ledger.unmatched())
