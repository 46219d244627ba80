"""A fault that lies between ranks, not in one rank's exception or exit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from harness.model.journal import CREATE
from harness.verdict.slots import Op, members_of


@dataclass(frozen=True)
class Finding:
    kind: Literal["mismatch", "abandoned", "deadlock", "stopped", "timeout"]
    culprits: tuple[int, ...]
    headline: str
    details: tuple[str, ...] = ()
    # Tells this finding from a like one later in a loop, so that it can be seen to last.
    token: tuple[int, ...] = ()


def describe(op: Op, size: int) -> str:
    """Say what an operation is and where the user called it."""
    call = op.call
    text = call.op
    if call.op == "send":
        text += f" to rank {call.peer}"
    elif call.op == "recv":
        text += " from any rank" if call.peer is None else f" from rank {call.peer}"
    elif call.op == CREATE and call.group == "0":
        text = "init_process_group"
    elif len(members_of(call.members)) != size:
        text += f" on group [{call.members}]"
    elif call.group != "0":
        text += f" on group {call.group!r}"
    return f"{text} at {call.where}" if call.where else text
