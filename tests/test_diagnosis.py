"""Seeded properties of the diagnosis, over generated programs on a simulated backend."""

import random

import pytest

from harness.backends import GPU
from harness.model.journal import Call, Define, Issue, Wait
from harness.model.messages import Activity
from harness.verdict.diagnose import diagnose
from harness.verdict.evidence import Evidence
from harness.verdict.ledger import Ledger
from harness.verdict.words import spans

SEEDS = range(150)


def correct_program(dice, size):
    """Steps taken in one global order can't deadlock. Each rank's list has (meeting, call, members)."""
    groups = [list(range(size))] + [sorted(dice.sample(range(size), dice.randint(2, size))) for _ in range(3)]
    programs = [[] for _ in range(size)]
    for meeting in range(dice.randint(1, 25)):
        number = dice.randrange(len(groups))
        members = groups[number]
        call = {"group": str(number), "members": spans(members), "dtype": "float32", "count": dice.choice([1, 8])}
        if dice.random() < 0.3:
            a, b = dice.sample(members, 2)
            programs[a].append((meeting, call | {"op": "send", "peer": b}, [a, b]))
            programs[b].append((meeting, call | {"op": "recv", "peer": a}, [a, b]))
        else:
            call |= dice.choice([{"op": "all_reduce", "reduce": "SUM"}, {"op": "broadcast", "root": members[0]}])
            for rank in members:
                programs[rank].append((meeting, call, members))
    return programs


def simulate(dice, programs, on_stream=False, threads=()):
    """Run in a random order until nothing can move, and yield the diagnosis after each step.

    On the host, a rank blocks in each call, or defers the wait. On a stream, it only queues them.
    """
    size = len(programs)
    ledger, arrived = Ledger(), {}
    issued, pending, blocked = [0] * size, [[] for _ in programs], [None] * size

    def can_move(rank):
        if blocked[rank] is not None:
            meeting, _, members = programs[rank][blocked[rank]]
            return arrived[meeting] >= set(members)
        return issued[rank] < len(programs[rank]) or pending[rank]

    while movable := [rank for rank in range(size) if can_move(rank)]:
        rank = dice.choice(movable)
        if blocked[rank] is not None:
            blocked[rank] = None
        elif issued[rank] == len(programs[rank]):
            blocked[rank] = pending[rank].pop(dice.randrange(len(pending[rank])))
        else:
            index = issued[rank]
            meeting, call, _ = programs[rank][index]
            call = {key: value for key, value in call.items() if key != "sync"}
            defined = Define(0, Call(**call, ordered=on_stream, needs_all=call["op"] in GPU.needs_all))
            ledger.feed(rank, [defined, Issue(0, index)] + [Wait(index)] * on_stream)
            arrived.setdefault(meeting, set()).add(rank)
            issued[rank] += 1
            if not on_stream and ("sync" in programs[rank][index][1] or dice.random() < 0.7):
                blocked[rank] = index
            elif not on_stream:
                pending[rank].append(index)
        ranks = [
            Evidence(
                activity=Activity(blocked[r], has_threads=r in threads), finished=blocked[r] is None and not can_move(r)
            )
            for r in range(size)
        ]
        yield diagnose(ledger, ranks)


@pytest.mark.parametrize("on_stream", [False, True])
def test_correct_programs_raise_no_alarm(on_stream):
    for seed in SEEDS:
        dice = random.Random(seed)
        assert not any(simulate(dice, correct_program(dice, dice.randint(2, 6)), on_stream)), seed


def with_a_cycle(dice):
    size = dice.randint(2, 6)
    programs, cycle = correct_program(dice, size), dice.sample(range(size), dice.randint(2, size))
    links = [sorted([rank, cycle[(i + 1) % len(cycle)]]) for i, rank in enumerate(cycle)]
    calls = [
        {"op": "all_reduce", "group": f"link{i}", "members": spans(pair), "sync": 1} for i, pair in enumerate(links)
    ]
    for i, rank in enumerate(cycle):  # Each turns to its right-hand neighbour first.
        programs[rank] += [(f"link{j % len(cycle)}", calls[j], links[j]) for j in (i, i - 1)]
    return programs, cycle


@pytest.mark.parametrize("on_stream", [False, True])
def test_a_cycle_is_found_and_blamed_on_its_members(on_stream):
    for seed in SEEDS:
        programs, cycle = with_a_cycle(dice := random.Random(seed))
        *_, found = simulate(dice, programs, on_stream)
        assert found and (found.kind, found.culprits) == ("deadlock", tuple(sorted(cycle))), seed


def test_a_cycle_is_no_proof_while_a_member_has_another_thread():
    for seed in SEEDS:
        programs, cycle = with_a_cycle(dice := random.Random(seed))
        assert not any(simulate(dice, programs, threads=cycle[:1])), seed


def test_a_changed_argument_is_found_and_the_minority_is_blamed():
    for seed in SEEDS:
        dice = random.Random(seed)
        programs = correct_program(dice, dice.randint(3, 6))
        rank = dice.randrange(len(programs))
        if steps := [i for i, (_, _, members) in enumerate(programs[rank]) if len(members) > 2]:
            meeting, call, members = programs[rank][step := dice.choice(steps)]
            change = dice.choice([{"dtype": "int32"}, {"count": 3}, {"op": "barrier"}])
            programs[rank][step] = (meeting, call | change, members)
            *_, found = simulate(dice, programs)
            assert found and (found.kind, found.culprits) == ("mismatch", (rank,)), seed


def test_a_rank_that_leaves_early_is_found():
    for seed in SEEDS:
        dice = random.Random(seed)
        programs = correct_program(dice, dice.randint(2, 6))
        rank = dice.choice([rank for rank, program in enumerate(programs) if program])
        del programs[rank][dice.randrange(len(programs[rank])) :]
        if any(programs):
            *_, found = simulate(dice, programs)
            assert found and found.kind == "abandoned", seed
