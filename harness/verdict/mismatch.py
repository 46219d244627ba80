"""Finds ranks that disagree about an operation, whether or not the call returned."""

from __future__ import annotations

from harness.model.journal import Call
from harness.verdict.finding import Finding, describe
from harness.verdict.slots import Slot
from harness.verdict.words import join, name, sides

_FIELDS = {"op": "op", "dtype": "dtype", "count": "element count", "reduce": "reduce op", "root": "root"}


def _disagreement(slot: Slot) -> str | None:
    """The field of `Call` on which the slot's operations differ, if any."""
    if len(slot.ops) < 2:
        return None
    calls = [op.call for op in slot.ops.values()]
    if slot.channel.inbox:
        send, recv = calls if calls[0].op == "send" else calls[::-1]
        if send.dtype != recv.dtype and send.count:
            return "dtype"
        assert isinstance(send.count, int) and isinstance(recv.count, int)
        return "count" if send.count > recv.count or (send.exact and send.count < recv.count) else None
    for field in _FIELDS:
        values = [value for call in calls if (value := getattr(call, field)) is not None]
        if values and values.count(values[0]) != len(values):
            return field
    return None


def _uneven_pair(slot: Slot) -> tuple[int, int, int, int] | None:
    """In an all_to_all: a sender and a receiver who count differently, with their counts."""
    if not slot.full or all(op.call.sends is None for op in slot.ops.values()):
        return None
    members = slot.channel.members
    calls = [slot.ops[rank].call for rank in members]

    def row(call: Call, splits: tuple[int, ...] | None) -> tuple[int, ...]:
        return splits or (call.count if isinstance(call.count, int) else 0,) * len(members)

    sent = [row(call, call.sends) for call in calls]
    received = [row(call, call.receives) for call in calls]
    for j, column in enumerate(zip(*sent, strict=True)):
        for i, count in enumerate(column):
            if count != received[j][i]:
                return members[i], members[j], count, received[j][i]
    return None


def agree(slot: Slot) -> bool:
    calls = [op.call for op in slot.ops.values()]
    if calls[0].sends is None and calls.count(calls[0]) == len(calls):
        return True
    return not (_disagreement(slot) or _uneven_pair(slot))


def mismatch(slot: Slot, size: int) -> Finding:
    """Describe a slot whose operations don't agree."""
    ops, field = slot.ops, _disagreement(slot)
    pair = None if field else _uneven_pair(slot)
    places = sides(sorted(ops), lambda rank: describe(ops[rank], size))
    details = tuple(f"{name(ranks)}: {place}" for place, ranks in places.items())
    first = ops[min(ops)]
    if pair:
        source, target, sent, expected = pair
        headline = (
            f"mismatch of element count in {describe(ops[source], size)}: "
            f"rank {source} sends {sent}, rank {target} expects {expected}"
        )
        return Finding("mismatch", tuple(sorted({source, target})), headline, details)

    assert field
    known = [rank for rank in sorted(ops) if getattr(ops[rank].call, field) is not None]
    views = sorted(sides(known, lambda rank: str(getattr(ops[rank].call, field))).items(), key=lambda s: len(s[1]))
    has_majority = 2 * len(views[-1][1]) > len(known)
    culprits = tuple(sorted(rank for _, ranks in (views[:-1] if has_majority else views) for rank in ranks))
    if field == "op":
        clauses = [f"{name(ranks)} called {describe(ops[ranks[0]], size)}" for _, ranks in views]
        headline = f"mismatch of collectives, which would deadlock: {join(clauses)}"
    else:
        clauses = [f"{name(ranks)} passed {value}" for value, ranks in views]
        headline = f"mismatch of {_FIELDS[field]}: {join(clauses)}, in {describe(first, size)}"
    return Finding("mismatch", culprits, headline, details)
