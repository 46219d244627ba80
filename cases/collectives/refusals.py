"""What each backend is known not to support. Only there does a refusal, in these words, pass."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from ..known_bugs import TORCH
from .forms import POINT_TO_POINT
from .job import Job

ON_GLOO_SINCE = {"reduce_scatter": (2, 8), "all_to_all": (2, 13)}
_NOT_CONTIGUOUS = "contiguous|non-overlapping and dense"
_GLOO_WANTS_CONTIGUOUS = {"all_to_all_single", "all_to_all_uneven", *POINT_TO_POINT}
# gloo computes these wrongly on a view with gaps, so a refusal would be a fix.
_GLOO_SHOULD_REFUSE_GAPS = {"all_reduce", "reduce", "broadcast", "scatter", "reduce_scatter"}
_GLOO_LACKS_COMPLEX = {
    "gather",
    "all_gather_in_a_block",
    "functional_all_gather",
    "functional_all_gather_coalesced",
    "functional_all_to_all",
    "functional_broadcast",
}
_NCCL_LACKS_COMPLEX = {
    "gather",
    "reduce_scatter",
    "reduce_scatter_tensor",
    "reduce_scatter_in_a_block",
    "functional_all_gather_coalesced",
    "functional_all_reduce_coalesced",
    "functional_reduce_scatter_coalesced",
    "functional_all_to_all",
}


def _allowed(backend: str, op: str, job: Job) -> Iterator[str]:
    has_gaps = job.layout in ("strided", "column")
    permuted = job.layout in ("transposed", "channels_last")
    if op.startswith("functional"):
        if (has_gaps or permuted) and TORCH < (2, 12):
            yield f"{_NOT_CONTIGUOUS}|^$"  # A bare assert, before torch 2.10.
    elif backend == "nccl":
        if has_gaps or (permuted and op not in POINT_TO_POINT):
            yield _NOT_CONTIGUOUS
    elif ((has_gaps or permuted) and op in _GLOO_WANTS_CONTIGUOUS) or (has_gaps and op in _GLOO_SHOULD_REFUSE_GAPS):
        yield _NOT_CONTIGUOUS
    if backend == "nccl":
        if op == "all_gather_coalesced":
            yield "does not support allgather_coalesced"
        if job.reduce in ("band", "bor", "bxor"):
            yield r"Cannot use ReduceOp\.B\w+ with NCCL"
        if job.dtype.is_complex and op in _NCCL_LACKS_COMPLEX:
            yield "ComplexFloat"
    else:
        if ON_GLOO_SINCE.get(op, ()) > TORCH:
            yield "does not support"
        if job.dtype.is_complex and (op in _GLOO_LACKS_COMPLEX or TORCH < (2, 9)):
            yield "Invalid scalar type"
        if job.reduce == "avg" and TORCH < (2, 8):
            yield "Cannot use ReduceOp.AVG"


@contextmanager
def unless_unsupported(backend: str, op: str, job: Job) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, TypeError, AssertionError) as error:
        if not any(re.search(words, str(error)) for words in _allowed(backend, op, job)):
            raise
