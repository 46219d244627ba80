"""The ledger holds only what is open, so its memory and its work per call don't grow with the job."""

import gc
import sys

import pytest

from harness.model.journal import Call, Define, Issue, Undo, Unwatched, Wait
from harness.model.messages import Activity
from harness.verdict.diagnose import diagnose
from harness.verdict.evidence import Evidence
from harness.verdict.ledger import RECENT, Ledger

FINISHED = [Evidence(finished=True)] * 2


def call(op, group="0", **fields):
    return Call(op, group, "0, 1", dtype="float32", **{"count": 1} | fields)


def p2p(rank, source=0):
    return call("recv", peer=source) if rank else call("send", peer=1)


# The records of a rank's nth call.
SHAPES = {
    "one collective": lambda rank, n: [Define(0, call("all_reduce")), Issue(0, n)],
    "a tag for each": lambda rank, n: [Define(0, p2p(rank)), Issue(0, n, tag=n)],
    "a tag for each, from any source": lambda rank, n: [Define(0, p2p(rank, None)), Issue(0, n, tag=n)],
    "a size for each": lambda rank, n: [Define(n % 50, call("all_reduce", count=n)), Issue(n % 50, n)],
    "a group for each": lambda rank, n: [
        Define(0, call("send" if rank else "recv", str(n), peer=1 - rank)),
        Issue(0, n),
    ],
    "on a stream": lambda rank, n: [Define(0, call("all_reduce", ordered=True, needs_all=True)), Issue(0, n), Wait(n)],
    "each one refused": lambda rank, n: [Define(0, p2p(rank)), Issue(0, n, tag=n), Undo(n)],
}


def feed(ledger, shape, calls):
    for rank in range(2):
        ledger.feed(rank, [record for n in calls for record in SHAPES[shape](rank, n)])


def objects_in(ledger):
    seen, todo = {}, [vars(ledger)]
    while todo:
        if id(thing := todo.pop()) not in seen and not isinstance(thing, type):
            seen[id(thing)] = thing
            todo += gc.get_referents(thing)
    return len(seen)


def lines_run(function):
    """A measure of work that a busy machine doesn't change."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("shape", SHAPES)
def test_memory_and_work_per_call_stay_flat(shape):
    ledger, total = Ledger(), 1_000_000 if shape == "a tag for each" else 20_000

    def cost(start):
        work = lines_run(lambda: (feed(ledger, shape, range(start, start + 500)), diagnose(ledger, FINISHED)))
        return work, objects_in(ledger)

    feed(ledger, shape, range(500))
    early = cost(500)
    for start in range(1000, total, 500):
        feed(ledger, shape, range(start, start + 500))
    late = cost(total)
    assert late[0] <= early[0] and late[1] <= early[1] < 3000
    assert diagnose(ledger, FINISHED) is None


@pytest.mark.parametrize(
    ("odd", "says"),
    [
        ([[Define(0, call("send", peer=1)), Issue(0, -1, tag=-1)], []], "rank 0 issued send to rank 1"),
        ([[Define(0, call("all_reduce", count=rank + 1)), Issue(0, -1)] for rank in range(2)], "mismatch of element"),
    ],
)
def test_one_fault_is_remembered_however_many_calls_follow(odd, says):
    ledger = Ledger()
    for rank, records in enumerate(odd):
        ledger.feed(rank, records)
    feed(ledger, "a tag for each", range(50 * RECENT))
    assert says in diagnose(ledger, FINISHED).headline


def test_an_old_receive_from_any_source_can_still_be_shown_to_hang():
    ledger = Ledger()
    ledger.feed(1, [Define(0, p2p(1, None)), Issue(0, -1)])
    feed(ledger, "one collective", range(50 * RECENT))
    ranks = [Evidence(finished=True), Evidence(activity=Activity(waiting=-1))]
    assert diagnose(ledger, ranks).headline.startswith("rank 0 returned early and never joined rank 1 in recv from any")


def test_a_receive_from_any_source_that_is_left_open_is_a_leak():
    ledger = Ledger()
    feed(ledger, "a tag for each, from any source", range(200))
    assert diagnose(ledger, FINISHED) is None
    ledger.feed(1, [Issue(0, 200)])
    assert diagnose(ledger, FINISHED).headline.startswith("rank 1 issued recv from any rank")


def test_a_tag_can_be_used_again_after_it_was_forgotten():
    ledger = Ledger()
    for start in (0, 100):
        for rank in range(2):
            ledger.feed(rank, [Define(0, p2p(rank)), *(Issue(0, start + n, tag=n) for n in range(100))])
    assert not ledger.unmatched()
    ledger.feed(0, [Issue(0, 200, tag=3)])
    assert [list(slot.ops) for slot in ledger.unmatched()] == [[0]]


def test_a_refusal_that_comes_after_the_peer_has_moved_on_is_taken_back():
    ledger = Ledger()
    ledger.feed(0, [Define(0, call("all_reduce", count=5)), Issue(0, 0)])
    ledger.feed(1, [Define(0, call("all_reduce")), *(Issue(0, n) for n in range(100))])
    ledger.feed(0, [Undo(0), Define(0, call("all_reduce")), *(Issue(0, n) for n in range(1, 101))])
    assert (diagnose(ledger, FINISHED), ledger.unwatched) == (None, None)


def test_a_journal_that_is_behind_proves_no_absence():
    ledger = Ledger()
    ledger.feed(0, SHAPES["one collective"](0, 0))
    assert diagnose(ledger, FINISHED).kind == "abandoned"
    assert diagnose(ledger, [Evidence(finished=True), Evidence(finished=True, journal_behind=True)]) is None


def test_unwatched_has_a_reason_and_ends_with_the_job():
    ledger = Ledger()
    ledger.feed(0, [Unwatched("a reason"), *SHAPES["one collective"](0, 0)])
    assert (ledger.unwatched, diagnose(ledger, FINISHED)) == ("a reason", None)
    assert ledger.for_next_job(has_threads=True).unwatched == "a reason"  # Their open calls were never seen.
    ledger = ledger.for_next_job(has_threads=False)
    ledger.feed(0, [Issue(0, 1)])
    assert diagnose(ledger, FINISHED).kind == "abandoned"
