"""Reads, from a c10d operator's arguments, what all ranks must agree on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from msgspec.structs import replace

from harness.model.journal import Call

Args = Sequence[Any]
# A tensor that gives the dtype and device, and a hashable element count.
Shape = tuple[torch.Tensor, Any]
_RedOpType: Any = dist.ReduceOp.RedOpType
_REDUCE_OPS = {int(op): name for name, op in _RedOpType.__members__.items()}


def _total(tensors: Sequence[torch.Tensor]) -> Shape:
    return tensors[0], tensors[0].numel() if len(tensors) == 1 else sum(t.numel() for t in tensors)


def _each(tensors: Sequence[torch.Tensor]) -> Shape:
    """The count of one rank's part where all are alike, so that list and tensor forms compare equal."""
    counts = tuple(t.numel() for t in tensors)
    return tensors[0], counts[0] if len(set(counts)) == 1 else counts


def _all_to_all(args: Args) -> Shape:
    return args[1][0], (tuple(t.numel() for t in args[1]), tuple(t.numel() for t in args[0]))


def _all_to_all_single(args: Args) -> Shape:
    def splits(tensor: torch.Tensor, rows: Sequence[int]) -> tuple[int, ...] | int:
        return tuple(n * tensor.shape[1:].numel() for n in rows) or tensor.numel()

    return args[1], (splits(args[1], args[4]), splits(args[0], args[3]))


# monitored_barrier is left out: it has a timeout and a diagnosis of its own.
OPERATORS: dict[str, tuple[str, Callable[[Args], Shape]]] = {
    "allreduce_": ("all_reduce", lambda a: _total(a[0])),
    "allreduce_coalesced_": ("all_reduce", lambda a: _total(a[0])),
    "broadcast_": ("broadcast", lambda a: _total(a[0])),
    "reduce_": ("reduce", lambda a: _total(a[0])),
    "allgather_": ("all_gather", lambda a: _each(a[0][0])),
    "_allgather_base_": ("all_gather", lambda a: (a[1], a[1].numel())),
    "allgather_coalesced_": ("all_gather", lambda a: _total(a[1])),
    "allgather_into_tensor_coalesced_": ("all_gather", lambda a: _total(a[1])),
    "reduce_scatter_": ("reduce_scatter", lambda a: _each(a[1][0])),
    "_reduce_scatter_base_": ("reduce_scatter", lambda a: (a[0], a[0].numel())),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", lambda a: _total(a[0])),
    "gather_": ("gather", lambda a: _total(a[1])),
    "gather_into_tensor_": ("gather", lambda a: (a[1], a[1].numel())),
    "scatter_": ("scatter", lambda a: _total(a[0])),
    "alltoall_": ("all_to_all", _all_to_all),
    "alltoall_base_": ("all_to_all", _all_to_all_single),
    "barrier": ("barrier", lambda a: (a[0], None)),
    "send": ("send", lambda a: _total(a[0])),
    "recv_": ("recv", lambda a: _total(a[0])),
    "recv_any_source_": ("recv", lambda a: _total(a[0])),
}


def with_counts(call: Call, dtype: torch.dtype, count: Any, members: list[int]) -> Call:
    """Add the dtype and the element counts. `members` is in the group's order."""
    if call.op == "barrier":
        return call
    name = str(dtype).removeprefix("torch.")
    if call.op != "all_to_all":
        return replace(call, dtype=name, count=count)
    size = len(members)
    sends, receives = ((side // size,) * size if isinstance(side, int) else side for side in count)
    call = replace(call, dtype=name if any(sends) or any(receives) else None)
    if len({*sends, *receives}) == 1:
        return replace(call, count=sends[0])
    if not len(sends) == len(receives) == size:
        return call
    order = sorted(range(size), key=members.__getitem__)  # The ledger has the members in the world's order.
    return replace(call, sends=tuple(sends[i] for i in order), receives=tuple(receives[i] for i in order))


def reduce_op(boxed: Any, caller: FrameType | None) -> str | None:
    try:
        return _REDUCE_OPS.get(int(boxed.op()))
    except AttributeError:
        # Older torch has no `op()` on a boxed ReduceOp, but a direct call still has the op among its arguments.
        if caller is None or caller.f_globals is not vars(dist.distributed_c10d):
            return None
        op = caller.f_locals.get("op")
        op = getattr(op, "op", op)
        return _REDUCE_OPS.get(int(op)) if isinstance(op, _RedOpType) else None
