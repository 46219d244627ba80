"""A coalescing block does all that it is given or refuses, and leaves the group as it found it."""

from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _coalescing_manager

from harness import World

from .forms import FORMS, all_reduce, cat
from .job import Job, wait

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize("second", ["all_gather", "all_reduce_max"])
def test_different_ops_in_one_block_are_all_done_or_refused(world: World, second: str) -> None:
    """https://github.com/pytorch/pytorch/issues/175573"""
    first, other = Job(world.device, world.group), Job(world.device, world.group, reduce="max")
    try:
        with _coalescing_manager():
            all_reduce(first)
            if second == "all_gather":
                dist.all_gather_into_tensor(other.output(cat(other.from_all())), other.input(other.mine()))
            else:
                all_reduce(other)
    except (RuntimeError, ValueError) as error:
        if "oalesc" not in str(error):
            raise
    else:
        first.check()
        other.check()


@pytest.mark.parametrize("op", ["all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"])
def test_collectives_work_after_an_exception_in_a_block(world: World, op: str) -> None:
    with suppress(KeyError), _coalescing_manager():
        raise KeyError
    job = Job(world.device, world.group)
    wait(FORMS[op](job))
    job.check()


@pytest.mark.ranks(1, backend="gloo", gpus=1, isolate="process")
@pytest.mark.parametrize("op", ["all_gather_in_a_block", "all_reduce_in_a_block", "reduce_scatter_in_a_block"])
def test_cuda_tensors_on_gloo_are_done_or_refused(world: World, op: str) -> None:
    """https://github.com/pytorch/pytorch/issues/152645"""
    job = Job(torch.device("cuda"), world.group)
    try:
        wait(FORMS[op](job))
    except RuntimeError as error:
        if "unsupported device type" not in str(error):
            raise
    else:
        job.check()
