"""Holds work back, so that "not yet complete" is a certainty and no race."""

import ctypes
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from harness import World

from ..collectives.forms import FORMS
from ..collectives.job import Job, wait

_flags: list[torch.Tensor] = []


@contextmanager
def held_stream() -> Iterator[None]:
    """Nothing that is queued on the current stream in this block starts before the block ends."""
    flag = torch.zeros(1, dtype=torch.int32, device="cpu").pin_memory()
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    status = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2(stream, ctypes.c_uint64(flag.data_ptr()), 1, 0)
    assert status == 0, f"cuStreamWaitValue32 failed with {status}"
    _flags.append(flag)  # The GPU reads it until the stream has moved on.
    try:
        yield
    finally:
        flag.fill_(1)


class Rehearsed(Job):
    """A job that hands out, a second time, the tensors that it made the first time.

    Copying an input to the GPU, loading a kernel or connecting to a peer would wait for a held stream.
    """

    def rehearse(self, op: str) -> None:
        wait(FORMS[op](self))
        for buffer in self.buffers:
            buffer.reset()
        torch.cuda.synchronize()
        self._again = iter(self.buffers)

    def _guard(self, before: torch.Tensor | None, after: torch.Tensor | None, what: str) -> torch.Tensor:
        return next(self._again).tensor if hasattr(self, "_again") else super()._guard(before, after, what)


def issue_held(world: World, op: str, while_held: Callable[[list[Any]], None]) -> tuple[Job, list[Any]]:
    """Issue an async op, and call `while_held` with its works where none of them can have completed."""
    # Rank 0 gets the data, so it can't finish without its peers.
    job = Rehearsed(world.device, world.group, root=0 if op in ("reduce", "gather") else 1, async_op=True)

    def issue() -> list[Any]:
        works = FORMS[op](job)
        return works if isinstance(works, list) else [works]

    if world.backend == "nccl":
        job.rehearse(op)
        with held_stream():
            while_held(works := issue())
    elif world.rank == 0:
        side = dist.new_group()
        works = issue()
        try:
            while_held(works[:1])
        finally:
            dist.barrier(side)
    else:
        dist.barrier(dist.new_group())
        works = issue()
    return job, works


def becomes_true(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return condition()
