"""Lines up the ranks' journals, so that each operation stands beside its counterparts.

A journal is JSON, one record a line, written before the thing that it tells of happens:

    ["call", id, {...}]   defines a `Call`
    [id, index]           issues that call, as the rank's operation number `index`
    ["undo", index]       the backend refused that operation
    ["wait", index]       the default CUDA stream now waits for that operation
    ["phase", name]       a phase of the test starts
    ["failed"]            the test has failed here, so what follows may be out of step
    ["blind"]             the test made a world that isn't ours, so ranks can't be told apart
"""

from __future__ import annotations

import json
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from harness.verdict.words import unspan

CREATE = "new_group"
# NCCL may buffer a send or a rooted collective, so only these are sure to need every peer on the device.
_NEEDS_ALL = {"all_reduce", "all_gather", "reduce_scatter", "barrier", "recv"}


@dataclass(frozen=True)
class Call:
    """An operation as one rank asked for it. Ranks are numbered as in the world."""

    op: str
    group: str
    members: str
    where: str = ""
    dtype: str | None = None
    count: int | list[int] | None = None
    reduce: str | None = None
    root: int | None = None
    peer: int | None = None  # On a recv, None stands for any source.
    tag: int = 0
    sends: list[int] | None = None  # Elements to and from each member, in an uneven all_to_all.
    receives: list[int] | None = None
    nccl: bool = False
    ordered: bool = False  # It is queued on the default CUDA stream, behind all that this stream waits for.


@dataclass(eq=False, slots=True)
class Op:
    rank: int
    index: int
    call: Call
    slot: Slot
    tainted: bool
    started: bool = False
    waited: bool = False


@dataclass(eq=False, slots=True)
class Slot:
    """One position in a channel: the operations that meet there."""

    channel: Channel
    position: int
    ops: dict[int, Op] = field(default_factory=dict)
    started: int = 0

    @property
    def full(self) -> bool:
        return len(self.ops) == len(self.channel.members)

    @property
    def missing(self) -> list[int]:
        return [rank for rank in self.channel.members if rank not in self.ops]


@dataclass(eq=False)
class Channel:
    """A sequence that its members must issue alike: a group's collectives, or one direction of p2p."""

    members: tuple[int, ...]
    inbox: tuple[str, int] | None = None  # For p2p: the group and the receiver.
    issued: Counter[int] = field(default_factory=Counter)
    slots: dict[int, Slot] = field(default_factory=dict)


@lru_cache(maxsize=256)
def members_of(text: str) -> tuple[int, ...]:
    return tuple(unspan(text))


@lru_cache(maxsize=1024)
def _interned(definition: str) -> Call:
    """Ranks that agree get the same object, which makes the usual comparison a cheap one."""
    return Call(**json.loads(definition))


class Ledger:
    """Holds only what is not yet settled, so its size doesn't grow with the number of operations."""

    def __init__(self) -> None:
        self.blind = False
        self.phases: dict[int, str] = {}
        self.ops: dict[int, dict[int, Op]] = defaultdict(dict)
        # For each rank, what its default CUDA stream has yet to do: (False, op) starts op, (True, op) waits for it.
        self.streams: dict[int, deque[tuple[bool, Op]]] = defaultdict(deque)
        # Sends less receives, for each inbox that has seen a recv from any source.
        self.any_source: set[tuple[str, int]] = set()
        self.surplus: Counter[tuple[str, int]] = Counter()
        self._channels: dict[tuple[object, ...], Channel] = {}
        self._calls: dict[tuple[int, int], Call] = {}
        self._failed: set[int] = set()

    def feed(self, rank: int, journal: str) -> None:
        for kind, *rest in json.loads("[" + journal.rstrip().replace("\n", ",") + "]"):
            if isinstance(kind, int):
                self._issue(rank, self._calls[rank, kind], rest[0])
            elif kind == "call":
                self._calls[rank, rest[0]] = _interned(json.dumps(rest[1]))
            elif kind == "phase":
                self.phases[rank] = rest[0]
            elif kind == "failed":
                self._failed.add(rank)
            elif kind == "blind":
                self.blind = True
            elif op := self.ops[rank].get(rest[0]):
                if kind == "undo":
                    self._undo(op)
                else:
                    op.waited = True
                    self.streams[rank].append((True, op))

    def _issue(self, rank: int, call: Call, index: int) -> None:
        group = f"{call.group} {call.members} {call.nccl}"
        key: tuple[object, ...]
        if call.op in ("send", "recv"):
            source, target = (rank, call.peer) if call.op == "send" else (call.peer, rank)
            assert target is not None
            inbox = (group, target)
            self.surplus[inbox] += 1 if call.op == "send" else -1
            if source is None:
                self.any_source.add(inbox)
            key, members = (inbox, source, call.tag), (target,) if source is None else (source, target)
            channel = self._channels.get(key) or self._channels.setdefault(key, Channel(members, inbox))
        else:
            key = (group, call.op == CREATE)
            channel = self._channels.get(key) or self._channels.setdefault(key, Channel(members_of(call.members)))
        position = channel.issued[rank]
        channel.issued[rank] += 1
        slot = channel.slots.get(position) or channel.slots.setdefault(position, Slot(channel, position))
        op = slot.ops[rank] = self.ops[rank][index] = Op(rank, index, call, slot, rank in self._failed)
        if call.ordered:
            self.streams[rank].append((False, op))
        else:
            _start(op)

    def _undo(self, op: Op) -> None:
        slot, channel = op.slot, op.slot.channel
        if channel.issued[op.rank] != slot.position + 1:
            self.blind = True  # Another thread has issued on this group since.
            return
        channel.issued[op.rank] -= 1
        slot.started -= op.started
        del slot.ops[op.rank], self.ops[op.rank][op.index]
        self.streams[op.rank] = deque(step for step in self.streams[op.rank] if step[1] is not op)
        if channel.inbox:
            self.surplus[channel.inbox] -= 1 if op.call.op == "send" else -1
        if not slot.ops:
            del channel.slots[slot.position]

    def run_streams(self) -> None:
        """Take each rank's CUDA stream as far as it can get with what has been issued."""
        ready = [rank for rank, stream in self.streams.items() if stream]
        while ready:
            stream = self.streams[ready.pop()]
            while stream:
                is_wait, op = stream[0]
                slot, size = op.slot, len(op.slot.channel.members)
                if not is_wait:
                    _start(op)
                    if slot.started == size:
                        ready += slot.channel.members
                elif op.call.op in _NEEDS_ALL and op.call.count != 0 and slot.started < size:
                    break
                stream.popleft()

    def slots(self) -> Iterator[Slot]:
        """The open slots whose operations can be paired for certain."""
        for channel in self._channels.values():
            if channel.inbox not in self.any_source:
                yield from channel.slots.values()

    def forget(self, keep: set[Slot]) -> None:
        """Drop the slots that are settled, other than `keep`."""
        for channel in self._channels.values():
            # A rank's latest operation stays, since it may yet be undone.
            if channel.inbox in self.any_source:
                horizon = max(channel.issued.values()) - 1
            else:
                horizon = min(channel.issued[rank] for rank in channel.members) - 1
            for slot in [s for s in channel.slots.values() if s.position < horizon]:
                if slot.started == len(slot.ops) and slot not in keep:
                    del channel.slots[slot.position]
                    for op in slot.ops.values():
                        self.ops[op.rank].pop(op.index, None)

    def unmatched(self) -> list[Slot]:
        """Operations that some ranks issued and others have not."""
        return [s for s in self.slots() if not s.full and next(iter(s.ops.values())).call.op != CREATE]

    def next_case(self) -> Ledger:
        """The ledger for the next case on these ranks. Background threads may leave operations open."""
        if not self.unmatched():
            fresh = Ledger()
            fresh.blind, fresh._calls = self.blind, self._calls
            return fresh
        self._failed.clear()
        self.phases.clear()
        return self


def _start(op: Op) -> None:
    op.started = True
    op.slot.started += 1
