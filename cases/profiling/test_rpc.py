"""Profiling an RPC brings back the callee's events, whatever hardware the callee has.

https://github.com/pytorch/pytorch/pull/44967: a callee with no CUDA crashed when the caller profiled with it.
"""

from typing import Any

import pytest
import torch
from torch.distributed import rpc

from harness import World

from ..oracle import check, values

pytestmark = pytest.mark.skipif(not rpc.is_available(), reason="this torch has no RPC")
NO_GPU_ON_RANK_1 = {1: {"CUDA_VISIBLE_DEVICES": ""}}


def remote_events(world: World, **options: Any) -> dict[str, Any]:
    """Rank 0 calls rank 1 under the profiler. Return, on rank 0, the callee's events by name."""
    rpc.init_rpc(f"rank{world.rank}", rank=world.rank, world_size=world.size)
    if world.rank != 0:
        assert world.rank != 1 or not options or not torch.cuda.is_available()
        rpc.shutdown()
        return {}
    x = values(0)
    with torch.autograd.profiler_legacy.profile(**options) as profile:
        answers = [rpc.rpc_sync("rank1", torch.mul, (x, 2)), rpc.rpc_async("rank1", torch.neg, (x,)).wait()]
    rpc.shutdown()
    check(torch.stack(answers), torch.stack([2 * x, -x]))
    events = {event.name.rpartition("remote_op: ")[2]: event for event in profile.function_events if event.is_remote}
    assert events, "no event came back"
    assert all(event.node_id == 1 and not event.kernels for event in events.values())
    return events


def check_the_ops_are_there(world: World, events: dict[str, Any]) -> None:
    assert world.rank or {"aten::mul", "aten::neg"} <= events.keys(), "the events of the called ops are lost"


@pytest.mark.ranks(2, backend="gloo", init=False, isolate="process")
def test_remote_events_come_back(world: World) -> None:
    check_the_ops_are_there(world, remote_events(world))


@pytest.mark.ranks(2, 4, backend="nccl", init=False, isolate="process", env=NO_GPU_ON_RANK_1)
def test_a_callee_with_no_gpu_answers_with_cpu_events(world: World) -> None:
    assert bool(remote_events(world, use_cuda=True)) == (world.rank == 0)


@pytest.mark.ranks(2, backend="nccl", init=False, isolate="process", env=NO_GPU_ON_RANK_1)
def test_a_callee_with_no_gpu_loses_no_event(world: World) -> None:
    check_the_ops_are_there(world, remote_events(world, use_cuda=True))
