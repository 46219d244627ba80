"""The parts of the ledger: operations, the slots where they meet, and the channels that put slots in order."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache

from harness.model.journal import Call
from harness.verdict.words import unspan

Inbox = tuple[tuple[str, ...], int]  # A group, and a rank that receives on it.


@dataclass(eq=False, slots=True)
class Op:
    rank: int
    index: int
    call: Call
    slot: Slot
    after_failure: bool  # Its rank had already failed, so it may well be out of step.
    started: bool = False
    waited: bool = False


@dataclass(eq=False, slots=True)
class Slot:
    """One position in a channel: the operations that meet there."""

    channel: Channel
    position: int
    ops: dict[int, Op] = field(default_factory=dict)  # By rank.
    started: int = 0  # How many of them have started.
    recent: int = 0  # How many are so recent that the backend may yet refuse them.

    @property
    def full(self) -> bool:
        return len(self.ops) == len(self.channel.members)

    @property
    def missing(self) -> list[int]:
        return [rank for rank in self.channel.members if rank not in self.ops]


@dataclass(eq=False, slots=True)
class Channel:
    """A sequence that its members must issue alike: a group's collectives, or one direction and tag of p2p."""

    key: tuple[object, ...]
    members: tuple[int, ...]
    inbox: Inbox | None = None  # For p2p.
    issued: dict[int, int] = field(default_factory=dict)  # How many operations each rank has issued here.
    slots: dict[int, Slot] = field(default_factory=dict)


@lru_cache(maxsize=256)
def members_of(text: str) -> tuple[int, ...]:
    return tuple(unspan(text))
