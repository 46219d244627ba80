"""A Work is complete when, and only when, its data is there.

https://github.com/pytorch/pytorch/issues/49343 read completion from a CUDA event that was never recorded.
"""

from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist

from harness import World

from ..collectives.forms import FORMS
from ..collectives.job import Job, wait
from ..collectives.refusals import ON_GLOO_SINCE
from ..known_bugs import TORCH
from ..oracle import check
from .gate import becomes_true, issue_held

OPS = [op for op in FORMS if not op.startswith("functional") and not op.endswith("_coalesced")]
WITH_FUTURES = ["all_reduce", "broadcast", "all_gather", "all_to_all_single", "all_reduce_in_a_block"]
pytestmark = pytest.mark.ranks(2)


@pytest.fixture(params=OPS)
def op(request: pytest.FixtureRequest, world: World) -> str:
    if world.backend == "gloo" and ON_GLOO_SINCE.get(request.param, ()) > TORCH:
        pytest.skip("this torch has no such collective on gloo")
    return str(request.param)


def _is_pending(works: list[Any]) -> None:
    assert not any(work.is_completed() for work in works), "is_completed() is true before the work can have run"


@pytest.mark.ranks(2, 4)
def test_held_work_is_pending_and_wait_delivers(world: World, op: str) -> None:
    job, works = issue_held(world, op, _is_pending)
    wait(works)
    job.check()


def test_is_completed_turns_true_with_the_data_there(world: World, op: str) -> None:
    """https://github.com/pytorch/pytorch/issues/30723"""
    job, works = issue_held(world, op, _is_pending)
    if world.backend == "gloo":
        dist.barrier()  # gloo's barrier waits for earlier work, so little patience is needed after it.
    try:
        patience = 0.5 if world.backend == "gloo" else 20
        assert becomes_true(lambda: all(work.is_completed() for work in works), patience), "is_completed() stays false"
        job.check()
    finally:
        wait(works)


def test_a_second_wait_returns(world: World, op: str) -> None:
    job, works = issue_held(world, op, _is_pending)
    wait(works)
    job.check()
    dist.barrier()
    for work in works:
        assert work.wait(timedelta(seconds=0.2))
    job.check()


@pytest.mark.parametrize("op", WITH_FUTURES)
def test_a_callback_on_the_future_sees_the_result(world: World, op: str) -> None:
    job, (work,) = issue_held(world, op, _is_pending)
    tensors = [buffer.tensor for buffer in job.buffers]
    seen = work.get_future().then(lambda _: [tensor.clone() for tensor in tensors]).wait()
    work.wait()
    job.check()
    for copy, tensor in zip(seen, tensors, strict=True):
        check(copy, tensor, "value in the callback")


@pytest.mark.parametrize("op", WITH_FUTURES)
def test_empty_work_completes(world: World, op: str) -> None:
    job = Job(world.device, world.group, shape=(0,), async_op=True)
    works = FORMS[op](job)
    works = works if isinstance(works, list) else [works]
    assert becomes_true(lambda: all(work.is_completed() for work in works), 20), "is_completed() stays false"
    wait(works)
    job.check()


@pytest.mark.ranks(2, backend="gloo")
@pytest.mark.parametrize("op", ["all_reduce", "broadcast"])
def test_a_timed_out_wait_raises_and_the_work_goes_on(world: World, op: str) -> None:
    def times_out(works: list[Any]) -> None:
        with pytest.raises(RuntimeError, match="timed out"):
            works[0].wait(timedelta(milliseconds=50))

    job, works = issue_held(world, op, times_out)
    wait(works)
    job.check()


# By default, torch ends the process after a NCCL timeout.
@pytest.mark.ranks(2, backend="nccl", watch=False, timeout=60, env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"})
def test_a_timed_out_wait_raises_on_nccl(world: World) -> None:
    side = dist.new_group(backend="gloo")
    if world.rank == 0:
        work = dist.all_reduce(torch.ones(4, device=world.device), async_op=True)
        with pytest.raises(RuntimeError, match=r"timeout|timed out"):
            work.wait(timedelta(milliseconds=200))
    dist.barrier(side)
