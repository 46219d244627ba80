"""From the ranks' evidence to one verdict."""

import random

import pytest

from harness.backends import says_peer_is_lost
from harness.model.messages import Done, Failure, Skip
from harness.verdict.evidence import Evidence
from harness.verdict.expected import Xfail, apply_xfail, fails_as
from harness.verdict.merge import merge
from harness.verdict.words import name, spans, unspan


def passed():
    return Evidence(finished=True, done=Done())


def skipped():
    return Evidence(finished=True, done=Done(), skip=Skip("call", "why", ("test_it.py", 1)))


def failed(message, phase="call", xfail=None):
    failure = Failure(phase, message, says_peer_is_lost(message), "traceback", expected=xfail)
    return Evidence(failures=[failure], finished=True, done=Done())


VICTIM = "RuntimeError: [pair.cc:553] Connection closed by peer"


@pytest.mark.parametrize(
    ("ranks", "outcome", "headline"),
    [
        ([passed(), passed()], "passed", ""),
        ([passed(), skipped()], "passed", ""),
        ([skipped(), skipped()], "skipped", "why"),
        ([skipped(), failed("E\nmore")], "failed", "rank 1: E"),
        ([passed(), Evidence()], "failed", "rank 1 never reported"),
        ([passed(), Evidence(finished=True)], "failed", "rank 1 never reported"),
        ([passed(), Evidence(exit=0)], "failed", "rank 1: exited with code 0 before the case ended"),
        ([failed(VICTIM), Evidence(exit=-11)], "failed", "rank 1: killed by SIGSEGV"),
        ([passed(), failed(VICTIM)], "failed", f"rank 1: {VICTIM}"),
        ([failed("A"), failed("B"), failed("A")], "failed", "rank 1: B; ranks 0, 2: A"),
    ],
)
def test_rules(ranks, outcome, headline):
    verdict = merge(ranks)
    assert (verdict.outcome, verdict.headline) == (outcome, headline)


def test_identical_failures_fold_and_distinct_ones_are_capped():
    alike = merge([passed() if rank == 1 else failed("E") for rank in range(32)])
    assert (alike.headline, len(alike.evidence)) == ("ranks 0, 2-31: E", 1)
    distinct = merge([failed(f"E{rank}") for rank in range(1024)])
    assert distinct.headline.endswith("and 1021 more")
    assert (len(distinct.evidence), len(distinct.culprits)) == (17, 1024)


def test_xfail_applies_once_to_the_merged_verdict():
    def outcome(ranks, mark):
        return apply_xfail(merge(ranks), mark).outcome

    assert outcome([passed(), Evidence(exit=-9)], Xfail("r", strict=True)) == "xfailed"
    assert outcome([passed(), Evidence(exit=-9)], Xfail("r", names_exceptions=True)) == "failed"
    assert outcome([failed(VICTIM), failed("E", xfail="r")], Xfail("r", names_exceptions=True)) == "xfailed"
    assert outcome([failed("F"), failed("E", xfail="r")], Xfail("r", names_exceptions=True)) == "failed"
    assert outcome([passed(), passed()], Xfail("r")) == "xpassed"
    assert outcome([passed(), passed()], Xfail("r", strict=True)) == "failed"


def test_a_known_bug_must_explain_every_rank():
    assert fails_as(merge([failed("wrong at 1"), failed("wrong at 2"), failed(VICTIM)]), "^wrong")
    assert not fails_as(merge([failed("wrong at 1"), Evidence(exit=-11)]), "^wrong")


def test_spans_round_trip():
    dice = random.Random(0)
    for _ in range(200):
        ranks = dice.sample(range(40), dice.randint(1, 40))
        assert unspan(spans(ranks)) == sorted(ranks)
    assert (name([3]), name([1, 0])) == ("rank 3", "ranks 0, 1")
