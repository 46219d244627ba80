"""The records of a rank's journal. Each is one line of JSON, written before the thing that it tells of happens."""

from __future__ import annotations

import msgspec
from msgspec import Struct

from harness.model.jobs import Phase

CREATE = "new_group"  # The `op` of making a group, which waits for the other members as a collective does.


class Call(Struct, frozen=True, omit_defaults=True, gc=False):
    """An operation as one rank asked for it. Ranks are numbered as in the world."""

    op: str
    group: str
    members: str  # As in "0, 2-4".
    backend: str = ""
    where: str = ""
    dtype: str | None = None
    count: int | tuple[int, ...] | None = None
    reduce: str | None = None
    root: int | None = None
    peer: int | None = None  # On a recv, None stands for any source.
    sends: tuple[int, ...] | None = None  # Elements to and from each member, in an uneven all_to_all.
    receives: tuple[int, ...] | None = None
    background: bool = False  # It comes from a thread other than the main one.
    exact: bool = False  # A receiver may not offer more room than the message needs.
    ordered: bool = False  # It is queued on the default CUDA stream, behind all that this stream waits for.
    needs_all: bool = False  # On the device, it can't end until every member has started it.


class _Record(Struct, array_like=True, gc=False):
    pass


class Define(_Record, tag=0):
    """Gives a call a number, so that a loop writes it out only once. Numbers are used again."""

    number: int
    call: Call


class Issue(_Record, tag=1):
    """The rank makes a call. `index` counts the rank's operations."""

    number: int
    index: int
    tag: int = 0


class Undo(_Record, tag=2):
    """The backend refused the operation."""

    index: int


class Wait(_Record, tag=3):
    """The default CUDA stream now waits for the operation."""

    index: int


class Enter(_Record, tag=4):
    phase: Phase


class Fail(_Record, tag=5):
    """The job has failed on this rank, so what follows may be out of step."""


class Unwatched(_Record, tag=6):
    """For the rest of the job, this rank's operations can't be lined up with those of the others."""

    reason: str


Record = Define | Issue | Undo | Wait | Enter | Fail | Unwatched
encode = msgspec.json.Encoder().encode
decode_lines = msgspec.json.Decoder(Record).decode_lines
