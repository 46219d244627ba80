"""Proves that ranks can never finish, and otherwise says who is waiting for whom."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from harness.verdict.evidence import Evidence
from harness.verdict.finding import Finding, describe
from harness.verdict.ledger import Ledger
from harness.verdict.mismatch import agree, mismatch
from harness.verdict.slots import Op, members_of
from harness.verdict.words import join, name, sides


def diagnose(ledger: Ledger, ranks: Sequence[Evidence], world_ends: bool = False) -> Finding | None:
    """Return what these facts prove.

    While ranks still run, the facts are of slightly different moments: trust a finding once it has lasted.
    With `world_ends`, other threads have no more time to answer what a main thread has left open.
    """
    # A rank that has failed is out of step for that reason, so its later operations are left out.
    wrong = [s for s in ledger.slots() if not agree(s) and not any(op.after_failure for op in s.ops.values())]
    if wrong:
        return mismatch(min(wrong, key=lambda slot: min(op.index for op in slot.ops.values())), len(ranks))
    if not _has_every_operation(ledger, ranks) or any(rank.broken and not rank.lost_a_peer for rank in ranks):
        return None
    if ledger.all_met:  # This is how nearly every job ends.
        return None
    return _abandoned(ledger, ranks, world_ends) or _deadlock(ledger, ranks)


def _has_every_operation(ledger: Ledger, ranks: Sequence[Evidence]) -> bool:
    """Only then does an operation that is missing from the ledger mean anything."""
    return not ledger.unwatched and not any(rank.journal_behind for rank in ranks)


def _lacks_peer(ledger: Ledger, op: Op) -> bool:
    inbox = op.slot.channel.inbox
    if inbox in ledger.any_source:
        assert inbox
        return op.call.op == "recv" and ledger.surplus.get(inbox, 0) < 0
    return not op.slot.full


def _host_wait(ledger: Ledger, rank: int, evidence: Evidence) -> Op | None:
    """The operation that blocks this rank's main thread for want of a peer."""
    if evidence.finished:
        return None
    if evidence.activity.waiting is not None:
        op = ledger.ops[rank].get(evidence.activity.waiting)
        return op if op and _lacks_peer(ledger, op) else None
    if evidence.activity.waiting_unseen:
        open_ops = [op for op in ledger.ops[rank].values() if _lacks_peer(ledger, op)]
        if len({op.slot.channel for op in open_ops}) == 1:
            return open_ops[0]
    return None


def waits(ledger: Ledger, ranks: Sequence[Evidence]) -> dict[int, Op]:
    """For each rank that can't go on until a peer does something: the operation that it waits for."""
    found = {}
    for rank, evidence in enumerate(ranks if _has_every_operation(ledger, ranks) else ()):
        stream = ledger.streams.get(rank)
        if op := (stream[0][1] if stream else None) or _host_wait(ledger, rank, evidence):
            found[rank] = op
    return found


def _awaited(ledger: Ledger, op: Op) -> list[int]:
    if op.slot.channel.inbox in ledger.any_source:
        return [rank for rank in members_of(op.call.members) if rank != op.rank]
    ops = op.slot.ops
    return [rank for rank in op.slot.channel.members if rank not in ops or not ops[rank].started]


def who_waits(ledger: Ledger, waiting: dict[int, Op], size: int) -> list[str]:
    places = sides(sorted(waiting), lambda rank: (waiting[rank].slot, describe(waiting[rank], size)))
    return [
        f"{name(ranks)} {'waits' if len(ranks) == 1 else 'wait'} for "
        f"{name(_awaited(ledger, waiting[ranks[0]]) or ranks)} in {place}"
        for (_, place), ranks in places.items()
    ]


def _abandoned(ledger: Ledger, ranks: Sequence[Evidence], world_ends: bool) -> Finding | None:
    """An operation that needs a rank which has already finished the job."""
    finished = {rank for rank, evidence in enumerate(ranks) if evidence.finished}
    silent = {rank for rank in finished if not ranks[rank].has_threads}
    if not (finished if world_ends else silent):
        return None
    waiting = waits(ledger, ranks)
    candidates = {op.slot: op for op in waiting.values()}
    for slot in ledger.unmatched():
        candidates.setdefault(slot, slot.ops[min(slot.ops)])
    for slot, op in candidates.items():
        gone = finished if world_ends and not op.call.background else silent
        if slot.channel.inbox in ledger.any_source:
            absent = _awaited(ledger, op) if gone.issuperset(_awaited(ledger, op)) else []
        else:
            absent = [rank for rank in slot.missing if rank in gone]
        if not absent or op.after_failure:
            continue
        issuers, place = sorted(slot.ops), describe(op, len(ranks))
        skipped = [rank for rank in absent if ranks[rank].skip is not None]
        waited = op.waited or op.rank in waiting or ranks[op.rank].broken
        if not skipped and (len(issuers) < len(absent) or (len(issuers) == len(absent) and not waited)):
            headline = f"{name(issuers)} issued {place}, which {name(absent)} never did"
            blamed = issuers if len(issuers) < len(absent) else sorted(issuers + absent)
            return Finding("abandoned", tuple(blamed), headline, token=(op.index,))
        culprits = skipped or absent
        skip = ranks[culprits[0]].skip
        how = f"skipped ({skip.reason})" if skip else "returned early"
        headline = f"{name(culprits)} {how} and never joined {name(issuers)} in {place}"
        return Finding("abandoned", tuple(culprits), headline, token=(op.index,))
    return None


def _deadlock(ledger: Ledger, ranks: Sequence[Evidence]) -> Finding | None:
    """Find what can never move. A rank has two movers: its main thread ("host") and its CUDA stream."""
    needs: dict[Hashable, list[Hashable]] = {}
    any_will_do: set[Hashable] = set()
    blocked: dict[tuple[str, int], Op] = {}

    def block(mover: tuple[str, int], op: Op) -> None:
        blocked[mover] = op
        meeting = (mover[0], op.slot)  # One node for all who wait at a slot keeps the graph linear.
        needs[mover] = [meeting]
        if meeting in needs:
            return
        peers = _awaited(ledger, op)
        needs[meeting] = [("host", peer) for peer in peers if peer not in op.slot.ops]
        if mover[0] == "stream":
            needs[meeting] += [("stream", peer) for peer in peers if not ranks[peer].has_threads]
        if op.slot.channel.inbox in ledger.any_source:
            any_will_do.add(meeting)

    for rank, evidence in enumerate(ranks):
        if evidence.has_threads:
            continue
        if op := _host_wait(ledger, rank, evidence):
            block(("host", rank), op)
        elif evidence.finished:
            needs["host", rank] = [("host", rank)]
        if stream := ledger.streams.get(rank):
            block(("stream", rank), stream[0][1])

    stuck = _never_free(needs, any_will_do)
    waiting = {rank: op for (mover, rank), op in blocked.items() if (mover, rank) in stuck}
    if not waiting:
        return None
    awaited = {peer for op in {op.slot: op for op in waiting.values()}.values() for peer in _awaited(ledger, op)}
    in_cycle = {rank: op for rank, op in waiting.items() if rank in awaited} or waiting
    # Those who wait for everyone else are the minority that left the common path.
    camps = sorted(sides(in_cycle, lambda rank: in_cycle[rank].slot).values(), key=len)
    has_majority = len(camps) > 1 and 2 * len(camps[-1]) > len(in_cycle)
    culprits = sorted(rank for camp in (camps[:-1] if has_majority else camps) for rank in camp)
    clauses = [clause for camp in camps for clause in who_waits(ledger, {r: waiting[r] for r in camp}, len(ranks))]
    details = tuple(who_waits(ledger, waiting, len(ranks)))
    token = tuple(op.index for op in waiting.values())
    return Finding("deadlock", tuple(culprits), f"deadlock: {join(clauses)}", details, token)


def _never_free(needs: dict[Hashable, list[Hashable]], any_will_do: set[Hashable]) -> set[Hashable]:
    """The nodes that stay blocked when all that can move has moved. A node not in `needs` is free."""
    needed_by = defaultdict(list)
    left = {}
    for node, wanted in needs.items():
        blockers = [other for other in wanted if other in needs]
        if node in any_will_do:
            left[node] = int(len(blockers) == len(wanted))
        else:
            left[node] = len(blockers)
        for other in blockers:
            needed_by[other].append(node)
    free = [node for node, count in left.items() if count == 0]
    while free:
        for node in needed_by[free.pop()]:
            left[node] -= 1
            if left[node] == 0:
                free.append(node)
    return {node for node, count in left.items() if count > 0}


def standstill(ledger: Ledger, ranks: Sequence[Evidence]) -> tuple[list[int], list[str]]:
    """For a job that is slow: the ranks that hold it up, and a clause for each thing that ranks are doing."""
    waiting = waits(ledger, ranks)
    busy = [rank for rank, evidence in enumerate(ranks) if not evidence.finished and rank not in waiting]
    awaited = {peer for op in {op.slot: op for op in waiting.values()}.values() for peer in _awaited(ledger, op)}
    culprits = [rank for rank in busy if rank in awaited] or busy or sorted(waiting) or list(range(len(ranks)))

    def doing(rank: int) -> str:
        evidence = ranks[rank]
        if evidence.finished:
            return "waiting for the GPU to finish"
        phase = "" if evidence.phase == "call" else f" in {evidence.phase}"
        return f"still running{phase}" + (f" at {evidence.activity.line}" if evidence.activity.line else "")

    running = sides([rank for rank in culprits if rank not in waiting], doing)
    clauses = [f"{name(side)} {'is' if len(side) == 1 else 'are'} {what}" for what, side in running.items()]
    return culprits, clauses + who_waits(ledger, waiting, len(ranks))
