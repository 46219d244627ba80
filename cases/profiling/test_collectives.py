"""Collectives show in torch.profiler, and still give the right values under it."""

import pytest
from torch.profiler import ProfilerActivity, profile

from harness import World

from ..collectives.forms import FORMS
from ..collectives.job import Job, wait

EVENTS = {
    "all_reduce": "c10d::allreduce_",
    "broadcast": "c10d::broadcast_",
    "all_gather": "c10d::allgather_",
    "all_to_all_single": "c10d::alltoall_base_",
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("op", EVENTS)
def test_the_call_and_the_backends_work_are_recorded(world: World, op: str) -> None:
    job = Job(world.device, world.group)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        wait(FORMS[op](job))
        job.check()
    names = {event.name for event in profiler.events()}
    assert EVENTS[op] in names
    assert f"{world.backend}:{op.removesuffix('_single')}" in names


@pytest.mark.ranks(2, backend="nccl", isolate="process")
def test_the_nccl_kernel_is_recorded(world: World) -> None:
    job = Job(world.device, world.group)
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        wait(FORMS["all_reduce"](job))
        job.check()
    assert any("nccl" in event.name and "AllReduce" in event.name for event in profiler.events())
