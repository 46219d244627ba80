"""Signals, barriers and all-reduce over symmetric memory."""

import itertools
import time
from typing import Any

import pytest
import torch
import torch.distributed as dist

from harness import World

from ..oracle import check, total, values


def on(*sizes: int, **more: Any) -> pytest.MarkDecorator:
    return pytest.mark.ranks(*sizes, backend="nccl", one_node=True, isolate="process", **more)


def shared_tensor(world: World, symm: Any, group: Any = None) -> tuple[torch.Tensor, Any]:
    tensor = symm.empty(1031, dtype=torch.float32, device=world.device).zero_()
    return tensor, symm.rendezvous(tensor, group or world.group)


@on(2, 4)
def test_a_barrier_orders_a_late_write_before_the_read(world: World, symm: Any) -> None:
    tensor, handle = shared_tensor(world, symm)
    for step in range(3):
        time.sleep(0.05 * (world.rank == step % world.size))
        tensor.copy_(values(world.rank, part=step))
        handle.barrier(channel=step)
        for peer in range(world.size):
            check(handle.get_buffer(peer, (1031,), torch.float32), values(peer, part=step), f"buffer of rank {peer}")
        handle.barrier(channel=step)


@on(2, 4)
def test_a_signal_orders_a_remote_write_before_the_read(world: World, symm: Any) -> None:
    tensor, handle = shared_tensor(world, symm)
    handle.barrier()
    source, target = (world.rank - 1) % world.size, (world.rank + 1) % world.size
    time.sleep(0.1 * (world.rank == 0))
    handle.get_buffer(target, (1031,), torch.float32).copy_(values(world.rank))
    handle.put_signal(target, channel=1)
    handle.wait_signal(source, channel=1)
    check(tensor, values(source))
    handle.barrier()


@on(2)
@pytest.mark.parametrize("channel", ["last", "first_past_the_pad"])
def test_a_signal_stays_inside_the_pad(world: World, symm: Any, channel: str) -> None:
    """https://github.com/pytorch/pytorch/issues/191618"""
    _, handle = shared_tensor(world, symm)
    channels = handle.get_signal_pad(world.rank).nbytes // 4 // world.size
    if channel == "last":
        handle.put_signal(1 - world.rank, channel=channels - 1, timeout_ms=20_000)
        handle.wait_signal(1 - world.rank, channel=channels - 1, timeout_ms=20_000)
        handle.barrier()
        assert not handle.get_signal_pad(world.rank)[2 * world.size :].view(torch.int32).any()
    else:
        with pytest.raises(RuntimeError, match="channel"):
            handle.put_signal(1 - world.rank, channel=channels, timeout_ms=1000)


@on(2, 4)
@pytest.mark.parametrize("algorithm", ["one_shot_all_reduce", "two_shot_all_reduce_"])
def test_all_reduce(world: World, symm: Any, algorithm: str) -> None:
    for dtype, count in itertools.product((torch.float32, torch.bfloat16), (8, 1032, 1 << 20)):
        tensor = symm.empty(count, dtype=dtype, device=world.device).copy_(values(world.rank, (count,), dtype))
        handle = symm.rendezvous(tensor, world.group)
        got = getattr(torch.ops.symm_mem, algorithm)(tensor, "sum", world.group.group_name)
        check(got, total(range(world.size), (count,), dtype))
        if algorithm == "one_shot_all_reduce":
            check(tensor, values(world.rank, (count,), dtype), "input")
        handle.barrier()
        torch.cuda.synchronize()


@on(2, timeout=4)
def test_rendezvous_on_a_subgroup_and_then_on_the_world(world: World, symm: Any) -> None:
    """https://github.com/pytorch/pytorch/issues/196082"""
    alone = dist.new_group([0])
    if world.rank == 0:
        shared_tensor(world, symm, alone)
    tensor, handle = shared_tensor(world, symm)
    tensor.copy_(values(world.rank))
    handle.barrier()
    check(handle.get_buffer(1 - world.rank, (1031,), torch.float32), values(1 - world.rank))
    handle.barrier()
