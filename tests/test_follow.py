"""Following a job, with a made-up clock and no processes."""

import heapq
import itertools
import random
from dataclasses import dataclass, field

import pytest

from harness.engine import follow
from harness.engine.crew import Crew
from harness.engine.follow import Conclude, Following, GiveUp, Retry, Say, Tick, step
from harness.model import journal
from harness.model import messages as m
from harness.model.hardware import Placement
from harness.model.jobs import CrewSpec, Job, Policy

TIMEOUT = 100
BOOM = m.Failure("call", "boom", traceback="lines")
VICTIM = m.Failure("call", "Connection closed by peer", lost_a_peer=True, traceback="lines")
SEND, RECV = "send", "recv"


def issue(op, peer, index=0, **more):
    records = [
        journal.Define(0, journal.Call(op, "0", "0, 1", dtype="int8", count=1, peer=peer, **more)),
        journal.Issue(0, index),
    ]
    return b"".join(journal.encode(record) + b"\n" for record in records)


def at(seconds, rank, event, **fields):
    return seconds, m.Report(0, rank, event, **fields)


@dataclass
class Played:
    ends: list = field(default_factory=list)
    others: list = field(default_factory=list)
    seconds: float = 0.0

    @property
    def verdict(self):
        (end,) = self.ends
        return end.verdict


def play(script, size=2, ready=True, answers=True, nodes=None, earlier_jobs=0, policy=None, **spec):
    """Deliver each report at its time, and stand in for a supervisor that answers. Go on past the first end."""
    job = Job(0, "job", CrewSpec(size, "gloo", **spec), policy or Policy(TIMEOUT))
    crew = Crew(0, job.crew, [Placement(node, 0, 1) for node in nodes or [0] * size])
    crew.jobs = earlier_jobs
    state, played, now, serial = Following(job, None, crew, last=False, now=0.0), Played(), 0.0, itertools.count()
    script = [at(0, rank, m.Ready()) for rank in range(size) if ready] + script
    queue = sorted((seconds, next(serial), report) for seconds, report in script)
    while now < 2000 and (queue or not played.ends):
        while queue and queue[0][0] <= now:
            assert step(state, heapq.heappop(queue)[2], now) == []
        for action in step(state, Tick(), now):
            if isinstance(action, Conclude | Retry | GiveUp):
                played.ends.append(action)
                played.seconds = now
            else:
                assert not played.ends
                played.others.append(action)
            for rank in range(size) if answers and isinstance(action, m.Halt) else ():
                heapq.heappush(queue, (now + 0.01, next(serial), m.Report(0, rank, m.Halted(""))))
            if answers and isinstance(action, m.Probe):
                state.heard_at = dict.fromkeys(crew.nodes, state.clock)
        wake_at = now + 1 if played.ends else state.wake_at
        now = max(now + 0.001, min(wake_at, queue[0][0] if queue else wake_at))
    return played


DEADLOCK = [at(1, rank, m.Activity(waiting=0), journal=issue(RECV, 1 - rank)) for rank in range(2)]
STOPPED = [at(1, 1, m.Status(stopped=True, answered=False))]
LEAK = [at(1, 0, m.Done(), journal=issue(SEND, 1)), at(1, 1, m.Done(has_threads=True))]
CLEANING_UP = [at(1, rank, None, journal=journal.encode(journal.Enter("teardown")) + b"\n") for rank in range(2)]


def done(seconds, *ranks):
    return [at(seconds, rank, m.Done()) for rank in ranks or (0, 1)]


# What happens, how the job was set up, the start of the verdict's headline ("" for a pass), and when it is due.
STORIES = {
    "a pass": (done(1), {}, "", 1),
    "a silent rank": (done(1, 0), {}, "timeout after 100 s: rank 1 is still running", TIMEOUT),
    "a failure that leaves nobody running": ([at(1, 1, BOOM), *done(1)], {}, "rank 1: boom", 1),
    "a failure while a peer runs on": ([at(1, 1, BOOM), *done(1, 1)], {}, "rank 1: boom", 1 + follow.GRACE),
    "a failure while all clean up": ([at(1, 1, BOOM), *CLEANING_UP, *done(6)], {}, "rank 1: boom", 6),
    "a traceback that never comes": ([at(1, 1, m.Failure("call", "boom"))], {}, "rank 1: boom", 11),
    "a victim before its cause": (
        [at(1, 0, VICTIM), *done(1, 0), at(3, 1, m.Exited(-11, ""))],
        {},
        "rank 1: killed",
        3,
    ),
    "a failure taken back": ([at(1, 1, m.Failure("call", "x")), at(2, 1, m.Retracted()), *done(20)], {}, "", 20),
    "a death after Done": ([*done(1, 0), at(2, 0, m.Exited(0, "")), *done(2, 1)], {}, "rank 0: exited with code 0", 2),
    "a deadlock": (DEADLOCK, {}, "deadlock", 1 + follow.SETTLE),
    "a deadlock that doesn't last": (
        [*DEADLOCK, *(at(1.8, rank, m.Done(), journal=issue(SEND, 1 - rank, 1)) for rank in range(2))],
        {},
        "",
        1.8,
    ),
    "a stopped rank": (STOPPED, {}, "rank 1: stopped", 1 + follow.SETTLE_STOPPED),
    "a stop that the policy allows": ([*STOPPED, *done(9)], {"policy": Policy(may_stop=True)}, "", 9),
    "no timeout": (done(1500), {"policy": Policy()}, "", 1500),
    "a long stay in the debugger": ([at(1, 0, m.Paused()), at(500, 0, m.Resumed()), *done(501)], {}, "", 501),
    "a death in the debugger": ([at(1, 0, m.Paused()), at(5, 0, m.Exited(-9, "")), *done(5, 1)], {}, "rank 0: kill", 5),
    "a leak beside an idle thread": (LEAK, {}, "rank 0 issued send", 1 + follow.SETTLE),
    "a thread that answers in time": ([*LEAK, at(1.5, 1, None, journal=issue(RECV, 0))], {}, "", 1.5),
    "a thread that is parked in a call": (
        [at(1, rank, m.Done(has_threads=True), journal=issue(RECV, 1 - rank, background=True)) for rank in range(2)],
        {},
        "",
        1,
    ),
    "a clean-up that shows late in a long journal": (
        [at(1, 1, BOOM, journal_behind=True), *((3, report) for _, report in CLEANING_UP), *done(6)],
        {},
        "rank 1: boom",
        6,
    ),
    "an open call in a world that goes on": (LEAK, {"isolate": "shared"}, "", 1),
    "a journal that is still being read at the timeout": (
        [
            at(99, 0, m.Done(), journal=issue(SEND, 1)),
            at(99, 1, m.Done(), journal_behind=True),
            at(105, 1, None, journal=issue(RECV, 0)),
        ],
        {},
        "",
        105,
    ),
    "ranks that never start": ([], {"ready": False}, "ranks 0, 1 did not start within 160 s", 160),
    "a rank that fails to start": ([at(1, 1, BOOM)], {"ready": False}, "rank 1: boom", 1 + follow.GRACE),
}


@pytest.mark.parametrize("story", STORIES)
def test_the_verdict_and_its_time(story):
    script, how, headline, seconds = STORIES[story]
    played = play(script, **how)
    assert played.verdict.outcome == ("failed" if headline else "passed")
    assert played.verdict.headline.startswith(headline)
    assert seconds <= played.seconds <= seconds + 0.55


def test_the_timeout_holds_whatever_the_traffic():
    flood = [at(n / 100, n % 2, None, journal_behind=True) for n in range(1, 200 * TIMEOUT)]
    played = play(flood)
    assert (played.verdict.headline[:7], round(played.seconds)) == ("timeout", TIMEOUT)


def test_a_slow_job_says_so_ever_less_often():
    said = [action.line for action in play([]).others if isinstance(action, Say)]
    assert said == [f"job has run for {seconds} s: ranks 0, 1 are still running in setup" for seconds in (30, 60)]


@pytest.mark.parametrize("script", [[], [at(1, 1, m.Exited(-6, ""))]])
def test_warm_ranks_that_do_not_get_ready_are_not_this_jobs_fault(script):
    played = play(script, ready=False, earlier_jobs=1)
    assert played.ends == [Retry()]
    assert not any(isinstance(action, m.Run) for action in played.others)


def test_a_supervisor_that_is_silent_is_given_up():
    for nodes, limit in (([0, 1], follow.NODE_SILENCE), ([0, 0], follow.LOCAL_SILENCE)):
        played = play([], nodes=nodes, answers=False)
        assert (played.ends[0].node, round(played.seconds)) == (nodes[1], limit)


def test_time_that_the_controller_was_stopped_for_does_not_count():
    crew = Crew(0, CrewSpec(1, "gloo"), [Placement(0, 0, 1)])
    state = Following(Job(0, "job", crew.spec, Policy(5)), None, crew, last=False, now=0.0)
    step(state, m.Report(0, 0, m.Ready()), 0)
    assert [type(a) for now in (0, 0, 3600) for a in step(state, Tick(), now)] == [follow.LookAhead, m.Run, m.Probe]


def any_report(dice, size):
    rank = dice.randrange(size)
    events = [
        *(None, m.Ready(), m.Finished(), m.Done(), m.Done(), m.Done(has_threads=True), m.Done(), m.Retracted()),
        *(BOOM, VICTIM, m.Failure("setup", "no traceback yet"), m.CloseFailed(""), m.Resumed()),
        *(m.Activity(waiting=0), m.Activity(waiting_unseen=True), m.Status(True, False), m.Status(False, True)),
        *(m.Exited(dice.choice([0, 1, -6]), ""), m.Halted(""), m.Reaped()),
    ]
    return at(
        dice.expovariate(1) * dice.choice([1, 1, 30]), rank, dice.choice(events), journal_behind=dice.random() < 0.1
    )


def test_any_order_of_events_ends_in_one_verdict_and_a_pass_is_earned():
    """These include orders that no rank or supervisor would produce."""
    endings = set()
    for seed in range(1500):
        dice = random.Random(seed)
        size = dice.randint(2, 3)
        script = [any_report(dice, size) for _ in range(dice.randint(0, 12))]
        script += [
            at(dice.random(), rank, None, journal=issue(RECV, 1 - rank)) for rank in (0, 1) if dice.random() < 0.2
        ]
        script += [at(dice.uniform(0, 5), rank, m.Done()) for rank in range(size) if dice.random() < 0.8]
        played = play(
            script,
            size,
            ready=dice.random() < 0.9,
            answers=dice.random() < 0.9,
            nodes=[dice.random() < 0.1 for _ in range(size)],
            earlier_jobs=dice.randrange(2),
            policy=Policy(timeout=8),
        )
        (end,) = played.ends
        runs = sum(isinstance(action, m.Run) for action in played.others)
        assert runs <= 1 - isinstance(end, Retry), seed
        endings.add(end.verdict.outcome if isinstance(end, Conclude) else type(end))
        if isinstance(end, Conclude) and end.verdict.outcome != "failed":
            heard = [report for seconds, report in script if seconds <= played.seconds]
            assert runs == 1, seed
            assert {report.rank for report in heard if isinstance(report.event, m.Done)} == set(range(size)), seed
            assert not [r for r in heard if r.event in (BOOM, VICTIM) or isinstance(r.event, m.Exited)], seed
    assert endings == {"passed", "failed", Retry, GiveUp}


def test_the_culprit_is_the_same_however_the_ranks_reports_interleave():
    for seed in range(300):
        dice = random.Random(seed)
        size = dice.randint(2, 6)
        culprit, script = dice.randrange(size), []
        for rank in range(size):
            lives = [[m.Failure("call", "boom"), BOOM, m.Done()], [BOOM], [m.Exited(-11, ""), m.Reaped()]]
            life = dice.choice(lives if rank == culprit else [[], [m.Done()], [VICTIM, m.Done()]])
            times = sorted(dice.uniform(0.1, 2) for _ in life)
            script += [at(seconds, rank, event) for seconds, event in zip(times, life, strict=True)]
        played = play(script, size)
        assert (played.verdict.culprits, played.seconds < 3) == ((culprit,), True), seed
