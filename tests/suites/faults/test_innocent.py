"""Correct programs that look suspicious. Each pause is longer than the harness takes to prove a deadlock."""

import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

SIZE = int(os.environ.get("FAULT_RANKS", 3))
PAUSE = 2
pytestmark = pytest.mark.ranks(SIZE, timeout=120)
on_gloo = pytest.mark.ranks(SIZE, backend="gloo", timeout=120)


def ones(world, *shape):
    return torch.ones(*shape or [4], device=world.device)


def test_slow_rank_and_long_compute(world):
    if world.rank == 1:
        time.sleep(PAUSE)
    dist.all_reduce(x := ones(world))
    end = time.monotonic() + PAUSE
    while world.rank == 0 and time.monotonic() < end:
        torch.ones(200, 200) @ torch.ones(200, 200)
    dist.all_reduce(x)
    assert x[0] == world.size**2


@on_gloo
def test_async_issued_and_waited_in_another_order(world):
    groups = [dist.new_group(), dist.new_group()][:: 1 if world.rank else -1]
    tensors = [ones(world), ones(world)]
    first = dist.all_reduce(tensors[0], group=groups[0], async_op=True)
    time.sleep(PAUSE)
    dist.all_reduce(tensors[1], group=groups[1], async_op=True).wait()
    first.wait()
    assert tensors[0][0] == tensors[1][0] == world.size


def test_async_waited_in_another_order(world):
    tensors = [ones(world) * i for i in range(3)]
    works = [dist.all_reduce(x, async_op=True) for x in tensors]
    for work in works[:: 1 if world.rank else -1]:
        work.wait()
    assert tensors[2][0] == 2 * world.size


def test_uneven_splits(world):
    sends = [world.rank + 2 * peer for peer in range(world.size)]
    receives = [peer + 2 * world.rank for peer in range(world.size)]
    out = torch.zeros(sum(receives), 2, device=world.device)
    dist.all_to_all_single(out, ones(world, sum(sends), 2), receives, sends)
    assert out.all()


def test_subgroup_that_leaves_a_rank_out(world):
    group = dist.new_group(list(range(1, world.size)))
    if world.rank:
        time.sleep(PAUSE * (world.rank == 1))
        dist.broadcast(x := ones(world) * world.rank, src=1, group=group)
        assert x[0] == 1


def test_skip_while_nobody_waits(world):
    dist.all_reduce(x := ones(world))
    if world.rank == 1:
        pytest.skip("nothing more to do here")
    assert x[0] == world.size


def test_one_shape_against_another(world):
    dist.all_reduce(x := ones(world, 2, 3) if world.rank else ones(world, 6))
    assert x.sum() == 6 * world.size


@on_gloo
def test_recv_that_another_thread_answers(world):
    if world.rank == 0:
        timer = threading.Timer(PAUSE, dist.send, (ones(world) * 5, 1))
        timer.start()
        dist.recv(x := ones(world), 1)
        timer.join()
        assert x[0] == 5
    elif world.rank == 1:
        dist.recv(x := ones(world), 0)
        dist.send(x, 0)


@on_gloo
def test_recv_from_any_source(world):
    if world.rank:
        time.sleep(PAUSE * (world.rank == 1))
        dist.send(ones(world), 0)
    else:
        assert sorted(dist.recv(ones(world)) for _ in range(1, world.size)) == list(range(1, world.size))


def test_ring_of_batched_p2p(world):
    ops = [
        dist.P2POp(dist.irecv, x := ones(world), (world.rank - 1) % world.size),
        dist.P2POp(dist.isend, ones(world) * world.rank, (world.rank + 1) % world.size),
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    time.sleep(PAUSE)
    assert x[0] == (world.rank - 1) % world.size


@on_gloo
def test_call_refused_on_one_rank(world):
    if world.rank == 1:
        with pytest.raises(RuntimeError):
            dist.all_gather([ones(world, 5)] * world.size, ones(world))
    dist.all_reduce(x := ones(world))
    assert x[0] == world.size


def test_ddp_with_join(world):
    model = DistributedDataParallel(torch.nn.Linear(4, 4).to(world.device))
    with model.join():
        for _ in range(2 + world.rank):
            model(ones(world)).sum().backward()
    assert model.module.bias.grad is not None


def test_fsdp2(world):
    if world.backend == "gloo" and torch.__version__ < "2.7":
        return  # This torch has no FSDP2 on the CPU.
    model = torch.nn.Sequential(torch.nn.Linear(4, 12), torch.nn.Linear(12, 12)).to(world.device)
    mesh = init_device_mesh(world.device.type, (world.size,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    model(ones(world)).sum().backward()
    assert model[1].bias.grad.full_tensor().tolist() == pytest.approx([1] * 12)


@pytest.mark.ranks(4, timeout=120)
@pytest.mark.parametrize("groups_before", [0, 1, 2])
def test_dtensor_on_a_2x2_mesh(world, groups_before):
    for _ in range(groups_before):
        dist.new_group([0, 3])
    mesh = init_device_mesh(world.device.type, (2, 2), mesh_dim_names=("a", "b"))
    whole = torch.arange(16.0, device=world.device).view(4, 4)
    x = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
    assert torch.equal((x @ x.redistribute(mesh, [Replicate(), Shard(0)])).full_tensor(), whole @ whole)
    assert torch.equal((distribute_tensor(whole, mesh["b"], [Shard(0)]) + 1).full_tensor(), whole + 1)


@pytest.mark.parametrize("groups_before", [0, 1])
def test_torch_compile(world, groups_before):
    for _ in range(groups_before):
        dist.new_group([0])
    group = dist.new_group()

    @torch.compile(backend="aot_eager")
    def step(x):
        x = functional.all_reduce(x + 1, "sum", group) * 1
        dist.all_reduce(x, async_op=True).wait()  # A graph break, with the tap inside the region.
        return x * 2

    assert step(ones(world))[0] == 4 * world.size**2


@pytest.mark.ranks(SIZE, backend="gloo", watch=False)
def test_abandoned_on_purpose(world):
    if world.rank == 1:
        assert not dist.all_reduce(ones(world), async_op=True).is_completed()
