"""A world can be made, ended and made again."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from harness import World

from .sums import check_sums

pytestmark = pytest.mark.ranks(2, init=False)


def a_store() -> dist.Store:
    return dist.PrefixStore("case", dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))


@pytest.mark.ranks(1, 2, 4, init=False)
def test_init_from_the_environment_and_destroy(world: World) -> None:
    assert not dist.is_initialized()
    dist.init_process_group(world.backend)
    assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (world.rank, world.size, world.backend)
    check_sums(world)
    dist.barrier()
    dist.destroy_process_group()
    assert not dist.is_initialized()
    with pytest.raises(ValueError, match="not been initialized"):
        dist.all_reduce(torch.ones(1))


@pytest.mark.ranks(2, init=False, one_node=True)
def test_init_from_a_file(world: World) -> None:
    dist.init_process_group(world.backend, f"file://{world.shared_path}/store", rank=world.rank, world_size=world.size)
    check_sums(world)


@pytest.mark.ranks(2)
def test_a_second_init_is_refused_and_harms_nothing(world: World) -> None:
    with pytest.raises(ValueError, match="twice"):
        dist.init_process_group(world.backend)
    check_sums(world)


@pytest.mark.parametrize(
    "store",
    [
        pytest.param("new_store", marks=pytest.mark.ranks(2, init=False)),
        pytest.param("same_store", marks=pytest.mark.ranks(2, init=False, timeout=5)),
    ],
)
def test_init_again_after_destroy(world: World, store: str) -> None:
    """https://github.com/pytorch/pytorch/issues/55967"""
    base = a_store()
    # On gloo a stale address does no harm where, by the luck of port numbers, its owner is the one to connect.
    for attempt in range(16 if (store, world.backend) == ("same_store", "gloo") else 3):
        if attempt and attempt % 2 != world.rank:
            time.sleep(0.1)  # A late rank leaves its peer time to read stale keys.
        used = base if store == "same_store" else dist.PrefixStore(str(attempt), base)
        dist.init_process_group(world.backend, store=used, rank=world.rank, world_size=2)
        check_sums(world)
        dist.barrier()
        dist.destroy_process_group()


@pytest.mark.ranks(2, backend="nccl", init=False)
def test_one_world_serves_cpu_and_cuda_tensors(world: World) -> None:
    dist.init_process_group("cpu:gloo,cuda:nccl")
    check_sums(world)
    dist.all_reduce(x := torch.tensor([world.rank + 1]))
    assert x.item() == 3


@pytest.mark.ranks(2, backend="nccl", init=False, isolate="process")
def test_init_again_after_abort(world: World) -> None:
    for _ in range(2):
        dist.init_process_group("nccl", device_id=world.device)
        check_sums(world)
        dist.distributed_c10d._abort_process_group()
        assert not dist.is_initialized()


@pytest.mark.ranks(2, backend="nccl", watch=False, timeout=60)
def test_abort_frees_a_rank_whose_peer_never_comes(world: World) -> None:
    side, group = dist.new_group(backend="gloo"), dist.new_group()
    check_sums(world, group)
    if world.rank == 0:
        work = dist.all_reduce(torch.ones(4, device=world.device), group=group, async_op=True)
        assert not work.is_completed()
    dist.barrier(side)
    dist.distributed_c10d._abort_process_group(group)
    torch.cuda.synchronize()
    check_sums(world)
