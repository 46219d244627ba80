"""A crew's state machine, with no processes."""

import random
from functools import partial

import pytest

from harness.engine.crew import ClosingError, Crew, Fate, Stage
from harness.model import journal
from harness.model import messages as m
from harness.model.hardware import Placement
from harness.model.jobs import CrewSpec, Job, Policy
from harness.verdict.merge import Verdict

OPEN_CALL = [journal.Define(0, journal.Call("barrier", "0", "0, 1")), journal.Issue(0, 0)]
UNWATCHED = [journal.Unwatched("why")]


def lines(records):
    return b"".join(journal.encode(record) + b"\n" for record in records)


def tell(crew, event, ranks=(0, 1), **fields):
    for rank in ranks:
        crew.receive(m.Report(crew.id, rank, event, **fields))


def running(last=False, policy=None, keeps_state=False, **spec):
    job = Job(0, "job", CrewSpec(2, "gloo", **spec), policy or Policy(), keeps_state=keeps_state)
    crew = Crew(0, job.crew, [Placement(0, rank, 2) for rank in range(2)])
    tell(crew, m.Ready())
    crew.run(job, None, last)
    return crew, job


def stages(crew):
    return [member.stage.name for member in crew.members]


def test_a_life_of_two_jobs():
    crew, job = running()
    tell(crew, m.Done(), [0])
    assert stages(crew) == ["DONE", "RUNNING"]
    tell(crew, m.Done(), [1], stdout="of the first job")
    crew.end_job()
    assert (crew.prepare(port=7), crew.ready) == (m.Prepare(serial=1, port=7), False)
    tell(crew, m.Ready())
    assert (crew.ready, crew.evidence[1].stdout, crew.evidence[1].done) == (True, "", None)
    crew.run(job, None, last=True)
    tell(crew, m.Done())
    crew.close()
    tell(crew, m.Exited(0, ""))
    assert (crew.ended, crew.gone) == (True, False)
    tell(crew, m.Reaped())
    assert (crew.gone, crew.closing_errors) == (True, [])


@pytest.mark.parametrize(
    ("how", "outcome", "done", "records", "fate"),
    [
        ({}, "passed", m.Done(), [], Fate.GO_ON),
        ({}, "failed", m.Done(), [], Fate.GO_ON),
        ({"last": True}, "passed", m.Done(), [], Fate.CLOSE),
        ({}, "passed", m.Done(needs_new_process=True), [], Fate.CLOSE),
        ({"isolate": "process"}, "passed", m.Done(), [], Fate.CLOSE),
        ({"policy": Policy(may_abandon=True)}, "passed", m.Done(), [], Fate.CLOSE),
        ({"isolate": "shared"}, "passed", m.Done(), [], Fate.GO_ON),
        ({"isolate": "shared"}, "failed", m.Done(), [], Fate.CLOSE),
        ({"isolate": "none"}, "failed", m.Done(), [], Fate.CLOSE),
        ({"watch": False}, "failed", m.Done(), [], Fate.CLOSE),
        ({}, "failed", m.Done(), UNWATCHED, Fate.CLOSE),
        ({}, "failed", m.Done(), OPEN_CALL, Fate.HALT),
        ({"isolate": "shared"}, "passed", m.Done(has_threads=True), OPEN_CALL, Fate.GO_ON),
        ({}, "passed", m.Done(has_threads=True), OPEN_CALL, Fate.CLOSE),
        ({}, "failed", m.Exited(1, ""), [], Fate.HALT),
    ],
)
def test_whether_a_crew_goes_on(how, outcome, done, records, fate):
    crew, job = running(**how)
    tell(crew, m.Done(), [0], journal=lines(records))
    tell(crew, done, [1])
    assert crew.fate(job, Verdict(outcome), how.get("last", False)) is fate


@pytest.mark.parametrize(("isolate", "still_open"), [("group", 0), ("shared", 1)])
def test_a_ledger_lasts_as_long_as_its_world(isolate, still_open):
    crew, job = running(isolate=isolate)
    tell(crew, m.Done(has_threads=True))
    tell(crew, None, [0], journal=lines(OPEN_CALL))
    crew.end_job()
    crew.run(job, None, last=False)
    assert len(crew.ledger.unmatched()) == still_open


def test_a_failure_is_completed_or_taken_back():
    crew, _ = running()
    tell(crew, m.Failure("call", "first"))
    tell(crew, m.Retracted(), [0])
    tell(crew, m.Failure("call", "first", traceback="lines"), [1])
    tell(crew, m.Retracted())
    assert [[f.traceback for f in rank.failures] for rank in crew.evidence] == [[], ["lines"]]


def test_our_own_kill_is_not_the_ranks_death():
    crew, _ = running()
    crew.halt()
    tell(crew, m.Exited(-11, ""), [0])
    tell(crew, m.Halted("stack"))
    tell(crew, m.Exited(-9, ""))
    assert [rank.exit for rank in crew.evidence] == [-11, None]


def test_trouble_while_cleaning_up_is_kept():
    crew, _ = running(keeps_state=True)
    tell(crew, m.Done())
    crew.close()
    tell(crew, m.CloseFailed("text"), [0])
    tell(crew, m.Exited(-6, "stack"), [1])
    assert crew.closing_errors == [ClosingError([0], "text"), ClosingError([1], "ended with code -6\nstack")]


def test_a_journal_may_be_cut_anywhere_but_not_overwritten():
    crew, _ = running()
    for byte in lines([*OPEN_CALL, journal.Enter("teardown")]):
        tell(crew, None, journal=bytes([byte]))
    assert (len(list(crew.ledger.slots())), crew.evidence[1].phase, crew.broken) == (1, "teardown", False)
    tell(crew, None, [1], journal=b"not a record\n")
    assert "journal was overwritten" in crew.evidence[1].failures[0].message


def test_in_any_order_no_rank_comes_back_from_its_end():
    events = [m.Ready(), m.Done(), m.Failure("call", "x"), m.Halted(""), m.Exited(1, ""), m.Reaped(), m.Resumed()]
    order = list(Stage)
    for seed in range(300):
        dice = random.Random(seed)
        crew, job = running()
        orders = [crew.close, crew.halt, crew.end_job, partial(crew.prepare, 1), partial(crew.run, job, None, False)]
        for _ in range(30):
            before = [member.stage for member in crew.members]
            if dice.random() < 0.3:
                dice.choice(orders)()
            else:
                tell(crew, dice.choice(events), [dice.randrange(2)])
            for was, member in zip(before, crew.members, strict=True):
                assert order.index(member.stage) >= order.index(was) or was in (Stage.READY, Stage.DONE), seed
            assert not (crew.ending and crew.ready), seed
