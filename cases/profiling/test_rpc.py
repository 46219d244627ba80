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


def profile_calls(world: World, **options: Any) -> None:
    rpc.init_rpc(f"rank{world.rank}", rank=world.rank, world_size=world.size)
    if world.rank == 0:
        x = values(0)
        with torch.autograd.profiler_legacy.profile(**options) as profile:
            answers = [rpc.rpc_sync("rank1", torch.mul, (x, 2)), rpc.rpc_async("rank1", torch.neg, (x,)).wait()]
        callee_has_cuda = rpc.rpc_sync("rank1", torch.cuda.is_available)
    rpc.shutdown()
    if world.rank == 0:
        check(torch.stack(answers), torch.stack([2 * x, -x]))
        remote = {event.name.rpartition("remote_op: ")[2]: event for event in profile.function_events if event.is_remote}
        assert {"aten::mul", "aten::neg"} <= remote.keys(), "the callee's events did not come back"
        assert remote["aten::mul"].node_id == 1
        assert remote["aten::mul"].cpu_time_total > 0
        if options.get("use_cuda"):
            assert not callee_has_cuda
            assert not remote["aten::mul"].kernels


@pytest.mark.ranks(2, backend="gloo", init=False, isolate="process")
def test_remote_events_come_back(world: World) -> None:
    profile_calls(world)


@pytest.mark.ranks(2, 4, backend="nccl", init=False, isolate="process", env=NO_GPU_ON_RANK_1)
def test_a_callee_with_no_gpu_falls_back_to_cpu(world: World) -> None:
    profile_calls(world, use_cuda=True)
