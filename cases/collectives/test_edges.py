"""Documented inputs that the matrix doesn't reach."""

import time

import pytest
import torch
import torch.distributed as dist

from harness import World

from ..oracle import check, total, values
from .forms import FORMS
from .job import Job, wait

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize("reduce", ["max", "min"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_nan_on_one_rank_gives_one_answer_at_every_position(world: World, reduce: str, dtype: torch.dtype) -> None:
    x = torch.full((1031,), float("nan") if world.rank == 0 else 1.0, dtype=dtype, device=world.device)
    dist.all_reduce(x, getattr(dist.ReduceOp, reduce.upper()))
    check(x.isnan(), x[0].isnan().expand(1031), "NaN-ness")


def test_all_gather_into_a_stacked_output(world: World) -> None:
    """https://github.com/pytorch/pytorch/issues/178798"""
    job = Job(world.device, world.group, shape=(3, 5))
    dist.all_gather_into_tensor(job.output(torch.stack(job.from_all())), job.input(job.mine()))
    job.check()


def test_reduce_scatter_of_a_stacked_input(world: World) -> None:
    job = Job(world.device, world.group, shape=(3, 5))
    dist.reduce_scatter_tensor(job.output(job.reduced(job.rank)), job.input(torch.stack(job.for_all())))
    job.check()


def test_all_gather_in_place(world: World) -> None:
    whole = torch.zeros(world.size * 1031, device=world.device)
    dist.all_gather_into_tensor(whole, whole.chunk(world.size)[world.rank].copy_(values(world.rank)))
    check(whole, torch.cat([values(rank) for rank in range(world.size)]))


@pytest.mark.ranks(3, backend="nccl")
def test_all_gather_of_uneven_sizes(world: World) -> None:
    job = Job(world.device, world.group)
    parts = [part[: 1 + 500 * rank] for rank, part in enumerate(job.from_all())]
    dist.all_gather([*map(job.output, parts)], job.input(parts[world.rank]))
    job.check()


@pytest.mark.ranks(1, 2, backend="nccl")
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=lambda d: str(d)[6:]
)
@pytest.mark.parametrize("factor", ["number", "tensor"])
def test_premultiplied_sum(world: World, dtype: torch.dtype, factor: str) -> None:
    """https://github.com/pytorch/pytorch/issues/190745"""
    x = torch.full((1031,), 8.0, dtype=dtype, device=world.device)
    quarter = 0.25 if factor == "number" else torch.tensor([0.25], dtype=dtype, device=world.device)
    dist.all_reduce(x, dist._make_nccl_premul_sum(quarter))
    check(x, torch.full((1031,), 2.0 * world.size, dtype=dtype))


@pytest.mark.ranks(2, 3, backend="gloo")
def test_sparse_all_reduce(world: World) -> None:
    dist.all_reduce(x := values(world.rank, (9, 7)).relu().to_sparse())
    check(x.to_dense(), torch.stack([values(rank, (9, 7)).relu() for rank in range(world.size)]).sum(0))


@pytest.mark.ranks(2, env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"})
@pytest.mark.parametrize("op", [op for op in FORMS if op.startswith("functional")] + ["all_reduce", "send_recv"])
def test_under_debug_detail(world: World, op: str) -> None:
    """https://github.com/pytorch/pytorch/issues/157622"""
    job = Job(world.device, world.group)
    wait(FORMS[op](job))
    job.check()


def test_batched_send_to_oneself(world: World) -> None:
    """https://github.com/pytorch/pytorch/issues/106164"""
    job = Job(world.device, world.group)
    send = dist.P2POp(dist.isend, job.input(job.mine()), world.rank)
    wait(dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, job.output(job.mine()), world.rank)]))
    job.check()


@pytest.mark.ranks(2, backend="gloo")
def test_messages_are_matched_by_tag(world: World) -> None:
    job = Job(world.device, world.group)
    if world.rank == 0:
        wait([dist.isend(job.input(job.mine(tag)), 1, tag=tag) for tag in (1, 2)])
    else:
        wait([dist.irecv(job.output(job.of(0, tag)), 0, tag=tag) for tag in (2, 1)])
    job.check()


@pytest.mark.ranks(3, backend="gloo")
def test_recv_from_any_rank_names_the_sender(world: World) -> None:
    if world.rank:
        dist.send(values(world.rank), 0)
        return
    for _ in range(1, world.size):
        sender = dist.recv(got := torch.zeros(1031))
        check(got, values(sender))


@pytest.mark.ranks(2, 4, one_node=True)
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_nobody_passes_a_barrier_before_the_last_arrives(world: World, mode: str) -> None:
    if world.rank == world.size - 1:
        time.sleep(0.2)
        (world.shared_path / "arrived").touch()
    wait(dist.barrier(async_op=mode == "async"))
    assert (world.shared_path / "arrived").exists()


@pytest.mark.ranks(2, backend="gloo")
def test_monitored_barrier_leaves_the_group_usable(world: World) -> None:
    dist.monitored_barrier()
    dist.all_reduce(x := values(world.rank))
    check(x, total(range(world.size)))
