import ctypes
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial

SIZE = int(os.environ.get("FAULT_RANKS", 3))
pytestmark = pytest.mark.ranks(SIZE, timeout=60)
hangs = pytest.mark.ranks(SIZE, timeout=2)
on_gpu = pytest.mark.ranks(SIZE, backend="nccl", timeout=60)


def ones(world, count=4, **kwargs):
    return torch.ones(count, device=world.device, **kwargs)


def meet(world):
    x = ones(world)
    dist.all_reduce(x)
    assert x[0].item() == world.size


@pytest.mark.parametrize("n", range(50))
def test_healthy(world, n):
    meet(world)


def test_exception_while_peers_wait(world):
    if world.rank == 1:
        raise ValueError("boom")
    meet(world)


def test_exception_with_nobody_waiting(world):
    meet(world)
    if world.rank == 1:
        raise ValueError("boom")


def test_exception_while_peers_sleep(world):
    if world.rank == 1:
        raise ValueError("boom")
    time.sleep(100)


def test_exception_before_a_barrier_in_finally(world):
    try:
        if world.rank == 1:
            raise ValueError("boom")
        meet(world)
    finally:
        dist.barrier()


def test_exception_and_destroy(world):
    try:
        if world.rank == 1:
            raise ValueError("boom")
        meet(world)
    finally:
        dist.destroy_process_group()


def test_pytest_fail(world):
    if world.rank == 1:
        pytest.fail("no good")


def test_raises_that_does_not(world):
    with pytest.raises(ZeroDivisionError):
        assert 1 / (world.rank == 1)
    meet(world)


@pytest.fixture
def bad_setup(world):
    if world.rank == 1:
        raise OSError("no set-up")


@pytest.fixture
def bad_teardown(world):
    yield
    if world.rank == 1:
        raise OSError("no teardown")
    meet(world)


@pytest.fixture
def barrier_after():
    yield
    dist.barrier()


def test_setup(world, bad_setup):
    meet(world)


def test_teardown(world, bad_teardown):
    meet(world)


def test_exception_then_teardown_barrier(world, barrier_after):
    if world.rank == 1:
        raise ValueError("boom")
    meet(world)


DEATHS = {
    "segfault": lambda: ctypes.string_at(0),
    "abort": os.abort,
    "sigkill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exit_0": lambda: os._exit(0),
    "sys_exit": lambda: sys.exit(3),
    "sigstop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}


@pytest.mark.parametrize("how", DEATHS)
def test_death(world, how):
    if world.rank == 1:
        DEATHS[how]()
    meet(world)


def test_death_leaving_a_daemon(world):
    if world.rank == 1:
        daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
        if folder := os.environ.get("FAULT_PIDS"):
            open(os.path.join(folder, str(daemon.pid)), "w").close()
        os._exit(7)


@on_gpu
def test_device_side_assert(world):
    if world.rank == 1:
        ones(world)[torch.tensor([99], device=world.device)]
    meet(world)


@on_gpu
def test_illegal_access_that_nobody_waits_for(world):
    if world.rank == 1:
        x = ones(world)
        wild = torch._C._construct_storage_from_data_pointer(x.data_ptr() + (1 << 44), x.device, 16)
        x.new_empty(0).set_(wild).add_(1)


def test_skip_while_peers_wait(world):
    if world.rank == 1:
        pytest.skip("not here")
    meet(world)


def test_early_return(world):
    if world.rank != 1:
        meet(world)


@pytest.mark.ranks(SIZE, backend="gloo", timeout=60)
def test_early_return_before_new_group(world):
    if world.rank != 1:
        dist.new_group()


def test_different_collectives(world):
    if world.rank == 1:
        dist.broadcast(x := ones(world), 0)
        x[0].item()
    else:
        meet(world)


def exchange_in_the_wrong_order(world):
    if world.rank < 2:
        dist.recv(x := ones(world), 1 - world.rank)
        dist.send(x, 1 - world.rank)
        x[0].item()


def test_recv_against_recv(world):
    exchange_in_the_wrong_order(world)


def test_recv_against_recv_once_connected(world):
    for source in (0, 1):
        if world.rank < 2:
            (dist.send if world.rank == source else dist.recv)(ones(world), 1 - world.rank)
    exchange_in_the_wrong_order(world)


@pytest.mark.parametrize("connected", [False, True])
def test_cycle_across_subgroups(world, connected):
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    if world.rank < 2:
        for group in groups * connected + groups[:: 1 if world.rank else -1]:
            dist.all_reduce(x := ones(world), group=group)
        x[0].item()


def test_cycle_through_functional_collectives(world):
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    if world.rank < 2:
        for group in groups[:: 1 if world.rank else -1]:
            functional.all_reduce(ones(world), "sum", group).sum().item()


def test_mismatch_of_dtype(world):
    dist.all_reduce(ones(world, dtype=torch.int32 if world.rank == 1 else torch.float32))


def test_mismatch_of_count(world):
    dist.all_reduce(ones(world, 4000 if world.rank == 1 else 8))


def test_mismatch_of_reduce_op(world):
    dist.all_reduce(ones(world), op=dist.ReduceOp.MAX if world.rank == 1 else dist.ReduceOp.SUM)


def test_mismatch_of_root(world):
    dist.broadcast(ones(world), src=int(world.rank == 1))


def test_mismatch_of_splits(world):
    sends = [2 if (world.rank, peer) == (1, 0) else 3 for peer in range(world.size)]
    dist.all_to_all_single(ones(world, 3 * world.size), ones(world, sum(sends)), [3] * world.size, sends)


def test_mismatch_early_in_a_long_loop(world):
    for step in range(300):
        dist.all_reduce(ones(world, dtype=torch.int32 if (world.rank, step) == (1, 3) else torch.float32))


def test_mismatch_inside_dtensor(world):
    mesh = init_device_mesh(world.device.type, (world.size,))
    local = ones(world, dtype=torch.int32 if world.rank == 1 else torch.float32)
    DTensor.from_local(local, mesh, [Partial()]).full_tensor()


def test_ddp_with_uneven_steps(world):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).to(world.device))
    for _ in range(3 if world.rank == 1 else 4):
        model(ones(world)).sum().backward()


def test_leaked_async_collective(world):
    if world.rank == 1:
        dist.all_reduce(ones(world), async_op=True)


@hangs
def test_sleeps_for_ever(world):
    if world.rank == 1:
        time.sleep(1000)
    meet(world)


@hangs
def test_spins_holding_the_gil(world):
    if world.rank == 1:
        sum(range(10**13))
    meet(world)


@pytest.fixture
def endless_teardown(world):
    yield
    if world.rank == 1:
        time.sleep(1000)


@hangs
def test_hangs_in_teardown(world, endless_teardown):
    meet(world)


@hangs
def test_hangs_in_destroy(world, monkeypatch):
    if world.rank == 1:
        monkeypatch.setattr(dist.distributed_c10d, "_update_default_pg", lambda group: time.sleep(1000))
    dist.destroy_process_group()


def test_same_failure_everywhere(world):
    raise KeyError("all of us")


@pytest.mark.xfail(reason="it crashes")
def test_xfail_covers_a_crash(world):
    if world.rank == 1:
        os.abort()
    meet(world)


@pytest.mark.xfail(raises=KeyError)
def test_xfail_of_another_exception(world):
    if world.rank == 1:
        raise ValueError("boom")


@pytest.mark.xfail(strict=True, reason="one rank is enough")
def test_strict_xfail_on_one_rank(world):
    assert world.rank != 1
