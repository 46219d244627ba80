"""Work is ordered against CUDA events, streams and graphs, and outlives its handle."""

import gc

import pytest
import torch
import torch.distributed as dist

from harness import World

from ..collectives.forms import FORMS
from ..collectives.job import wait
from ..oracle import check, total, values
from .gate import Rehearsed, becomes_true, held_stream, issue_held

pytestmark = pytest.mark.ranks(2, backend="nccl")
common_ops = pytest.mark.parametrize(
    "op", ["all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "send_recv"]
)


@pytest.mark.ranks(1, backend="nccl")
def test_an_event_is_done_until_recorded_and_then_follows_its_stream(world: World) -> None:
    """An unrecorded event counts as done, which is why reading completion from one is a bug."""
    event = torch.cuda.Event()
    with held_stream():
        assert event.query()
        event.synchronize()
        event.record()
        assert not event.query()
    assert becomes_true(event.query, 20)


@common_ops
def test_work_waits_for_the_side_stream_that_it_was_issued_on(world: World, op: str) -> None:
    def is_pending(works: list[dist.Work]) -> None:
        assert not becomes_true(lambda: any(work.is_completed() for work in works), 0.05)

    with torch.cuda.stream(torch.cuda.Stream()):
        job, works = issue_held(world, op, is_pending)
    wait(works)  # On the default stream.
    job.check()


@common_ops
def test_wait_holds_back_the_stream_that_waits_and_not_the_host(world: World, op: str) -> None:
    side = torch.cuda.Stream()

    def wait_on_the_side(works: list[dist.Work]) -> None:
        with torch.cuda.stream(side):
            wait(works)
        assert not becomes_true(side.query, 0.05)

    job, _ = issue_held(world, op, wait_on_the_side)
    with torch.cuda.stream(side):
        job.check()


@pytest.mark.ranks(2)
def test_work_goes_on_when_its_handle_is_dropped(world: World) -> None:
    dist.all_reduce(x := values(world.rank).to(world.device), async_op=True)
    gc.collect()
    dist.barrier()
    check(x, total(range(world.size)))


def test_a_dropped_input_is_not_reused_under_pending_work(world: World) -> None:
    out = torch.zeros(world.size * 1031, device=world.device)
    x = values(world.rank).to(world.device)
    dist.all_gather_into_tensor(out, torch.full_like(x, -1))  # Loads the kernels, which would wait for the stream.
    torch.cuda.synchronize()
    with held_stream():
        work = dist.all_gather_into_tensor(out, x, async_op=True)
        address = x.data_ptr()
        del x
        later = [torch.full((1031,), -1.0, device=world.device) for _ in range(4)]
    work.wait()
    assert address not in [tensor.data_ptr() for tensor in later], "the input's memory was handed out again"
    check(out, torch.cat([values(rank) for rank in range(world.size)]))


# A graph holds on to its communicator, which then can't be shut down.
@pytest.mark.ranks(2, backend="nccl", isolate="process")
@common_ops
def test_a_captured_collective_runs_at_each_replay(world: World, op: str) -> None:
    job = Rehearsed(world.device, world.group, async_op=True)
    job.rehearse(op)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        wait(FORMS[op](job))
    for _ in range(3):
        for buffer in job.buffers:
            buffer.reset()
        graph.replay()
        job.check()
