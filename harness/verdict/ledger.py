"""Lines up the ranks' journals, so that each operation stands beside its counterparts."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from harness.model.jobs import Phase
from harness.model.journal import CREATE, Call, Define, Enter, Fail, Issue, Record, Undo, Unwatched, Wait
from harness.verdict.mismatch import agree
from harness.verdict.slots import Channel, Inbox, Op, Slot, members_of

# A refusal comes right after its operation, unless the rank's other threads issue some in between.
RECENT = 16
# A receive that can't be paired may still be waited for, so this many of an inbox's latest are kept.
_UNPAIRED_RECEIVES = 64


class Ledger:
    """The open operations of one world. What is settled is dropped at once, so a long job costs no more per call."""

    def __init__(self, calls: dict[tuple[int, int], Call] | None = None) -> None:
        self.unwatched: str | None = None  # Why nothing can be proven for the rest of this job.
        self.ops: dict[int, dict[int, Op]] = defaultdict(dict)  # By rank and index.
        # For each rank, what its default CUDA stream has yet to do: (False, op) starts op, (True, op) waits for it.
        self.streams: dict[int, deque[tuple[bool, Op]]] = defaultdict(deque)
        # Sends can't be paired with receives in an inbox that has seen a recv from any source, only counted.
        self.any_source: dict[Inbox, dict[Slot, None]] = {}  # With the receives that are kept, oldest first.
        self.surplus: dict[Inbox, int] = {}  # Sends less receives, where that isn't zero.
        self._calls = {} if calls is None else calls  # By rank and number.
        self._channels: dict[tuple[object, ...], Channel] = {}
        self._recent: dict[int, deque[Op]] = defaultdict(deque)
        self._failed: set[int] = set()
        self._may_move: set[int] = set()  # The ranks whose streams are to be looked at again.

    def for_new_world(self) -> Ledger:
        return Ledger(self._calls)  # A rank's numbers for its calls outlast the world.

    def for_next_job(self, has_threads: bool) -> Ledger:
        """The ledger for another job in the same world. Only the user's threads can leave operations open."""
        may_be_open = has_threads if self.unwatched else self.surplus or self.unmatched()
        if may_be_open:
            self._failed.clear()
            return self
        return self.for_new_world()

    def feed(self, rank: int, records: Iterable[Record]) -> Phase | None:
        """Take in more of a rank's journal. Return the last phase that it entered there."""
        phase = None
        for record in records:
            match record:
                case Issue() if not self.unwatched:
                    self._issue(rank, self._calls[rank, record.number], record.index, record.tag)
                case Wait() if op := self.ops[rank].get(record.index):
                    op.waited = True
                    self.streams[rank].append((True, op))
                case Define():
                    self._calls[rank, record.number] = record.call
                case Undo():
                    self._undo(self.ops[rank].get(record.index))
                case Enter():
                    phase = record.phase
                case Fail():
                    self._failed.add(rank)
                case Unwatched():
                    self.unwatched = self.unwatched or record.reason
        self._may_move.add(rank)
        self._run_streams()
        return phase

    @property
    def all_met(self) -> bool:
        """Whether every operation has met its counterparts, and no stream is held up."""
        return not (self.any_source or any(self.streams.values())) and all(slot.full for slot in self.slots())

    def slots(self) -> Iterator[Slot]:
        """The open slots whose operations can be paired for certain."""
        for channel in () if self.unwatched else self._channels.values():
            if channel.inbox not in self.any_source:
                yield from channel.slots.values()

    def unmatched(self) -> list[Slot]:
        """Operations that some ranks issued and others have not."""
        found = [s for s in self.slots() if not s.full and next(iter(s.ops.values())).call.op != CREATE]
        for inbox in () if self.unwatched else self.any_source:
            if self.surplus.get(inbox, 0) < 0:  # There is no telling which receive lacks a send, so name the latest.
                found += [op.slot for op in self.ops[inbox[1]].values() if op.slot.channel.inbox == inbox][-1:]
        return found

    def _issue(self, rank: int, call: Call, index: int, tag: int) -> None:
        channel = self._channel(rank, call, index, tag)
        position = channel.issued.get(rank, 0)
        channel.issued[rank] = position + 1
        slot = channel.slots.get(position) or channel.slots.setdefault(position, Slot(channel, position))
        op = slot.ops[rank] = self.ops[rank][index] = Op(rank, index, call, slot, rank in self._failed)
        slot.recent += 1
        self._count(op, 1)
        if call.ordered:
            self.streams[rank].append((False, op))
        else:
            self._start(op)
        recent = self._recent[rank]
        recent.append(op)
        if len(recent) > RECENT:
            older = recent.popleft().slot
            older.recent -= 1
            self._drop_if_settled(older)

    def _channel(self, rank: int, call: Call, index: int, tag: int) -> Channel:
        group = (call.group, call.members, call.backend)
        key: tuple[object, ...]
        if call.op not in ("send", "recv"):
            key = (group, call.op == CREATE)
            return self._channels.get(key) or self._channels.setdefault(key, Channel(key, members_of(call.members)))
        source, target = (rank, call.peer) if call.op == "send" else (call.peer, rank)
        assert target is not None
        inbox = (group, target)
        if source is None and inbox not in self.any_source:
            self.any_source[inbox] = {}
            for slot in [s for c in self._channels.values() if c.inbox == inbox for s in c.slots.values()]:
                self._drop_if_settled(slot)
        key = (rank, index) if inbox in self.any_source else (inbox, source, tag)
        members = (target,) if source is None else (source, target)
        return self._channels.get(key) or self._channels.setdefault(key, Channel(key, members, inbox))

    def _count(self, op: Op, sign: int) -> None:
        inbox = op.slot.channel.inbox
        if inbox and (surplus := self.surplus.pop(inbox, 0) + (sign if op.call.op == "send" else -sign)):
            self.surplus[inbox] = surplus

    def _undo(self, op: Op | None) -> None:
        if op is None or op.slot.channel.issued[op.rank] != op.slot.position + 1:
            self.unwatched = self.unwatched or "the backend refused a call after other threads had made later ones"
            return
        slot = op.slot
        slot.channel.issued[op.rank] -= 1
        slot.started -= op.started
        del slot.ops[op.rank], self.ops[op.rank][op.index]
        if op in self._recent[op.rank]:
            self._recent[op.rank].remove(op)
            slot.recent -= 1
        if op.call.ordered:
            self.streams[op.rank] = deque(step for step in self.streams[op.rank] if step[1] is not op)
        self._count(op, -1)
        if not slot.ops:
            self._drop(slot)

    def _start(self, op: Op) -> None:
        op.started = True
        op.slot.started += 1
        if self.streams and op.slot.started == len(op.slot.channel.members):
            self._may_move.update(op.slot.channel.members)

    def _run_streams(self) -> None:
        """Take each rank's CUDA stream as far as it can get with what has been issued."""
        while self._may_move:
            stream = self.streams.get(self._may_move.pop())
            while stream:
                is_wait, op = stream[0]
                if not is_wait:
                    self._start(op)
                    self._drop_if_settled(op.slot)
                elif op.call.needs_all and op.slot.started < len(op.slot.channel.members):
                    break
                stream.popleft()

    def _drop_if_settled(self, slot: Slot) -> None:
        if slot.recent or slot.started < len(slot.ops):
            return
        inbox = slot.channel.inbox
        if inbox is None or inbox not in self.any_source:
            if slot.full and agree(slot):
                self._drop(slot)
        elif inbox[1] not in slot.ops:  # It is a send.
            self._drop(slot)
        else:
            kept = self.any_source[inbox]
            kept[slot] = None
            if len(kept) > _UNPAIRED_RECEIVES:
                self._drop(next(iter(kept)))

    def _drop(self, slot: Slot) -> None:
        for op in slot.ops.values():
            del self.ops[op.rank][op.index]
        slot.ops.clear()  # This breaks a cycle of references, so the memory is free at once.
        channel = slot.channel
        del channel.slots[slot.position]
        if channel.inbox and channel.inbox in self.any_source:
            self.any_source[channel.inbox].pop(slot, None)
        if not channel.slots:  # Its members are level, so a new channel can count from zero.
            del self._channels[channel.key]
