"""Each form of each collective gives exactly the right values, and touches nothing else."""

from typing import Any, NamedTuple

import pytest
import torch
import torch.distributed as dist

from harness import World

from ..matrix import Row
from ..oracle import LAYOUTS, REDUCTIONS, Shape
from .forms import FORMS, POINT_TO_POINT, REDUCING, ROOTED
from .job import Job, wait
from .refusals import unless_unsupported


class Team(NamedTuple):
    world: int
    members: tuple[int, ...] = ()  # Of a subgroup.

    def __str__(self) -> str:
        return f"{self.world}ranks" + "_group" * bool(self.members) + "".join(map(str, self.members))


TEAMS = [Team(2), Team(1), Team(3), Team(4), Team(3, (0, 2)), Team(4, (1, 2, 3))]
INTEGERS = [torch.uint8, torch.int8, torch.int32, torch.int64]
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, *INTEGERS, torch.bool, torch.complex64]
# Bytes, and elements more or less. NCCL changes protocol and channel count between 16 KiB and a few hundred, and
# cuts messages into chunks of up to 512 KiB in a 4 MiB buffer. gloo's segments are 1 MiB.
NEAR_THRESHOLDS = {
    "16KiB_under": (16 << 10, -1),
    "64KiB": (64 << 10, 0),
    "512KiB_over": (512 << 10, 1),
    "1MiB_under": (1 << 20, -1),
    "4MiB_over": (4 << 20, 1),
}
SMALL: dict[str, Shape] = {"empty": (0,), "0dim": (), "one": (1,), "odd": (1031,), "matrix": (7, 5)}


def shape_of(count: str, dtype: torch.dtype) -> Shape:
    if count in SMALL:
        return SMALL[count]
    size, extra = NEAR_THRESHOLDS[count]
    return (size // dtype.itemsize + extra,)


def makes_sense(row: Row) -> bool:
    op, dtype, reduce = row["op"], row["dtype"], row["reduce"]
    if (reduce is None) == (op in REDUCING) or (row["root"] is None) == (op in ROOTED):
        return False
    if row["team"].world == 1 and (op in POINT_TO_POINT or row["root"] == "last"):
        return False
    if op.startswith("functional") and row["mode"] == "sync":
        return False
    if reduce in ("band", "bor", "bxor"):
        return dtype in INTEGERS
    if reduce == "avg":
        return bool(dtype.is_floating_point)
    return reduce in {torch.bool: (None, "min", "max"), torch.complex64: (None, "sum")}.get(dtype, [reduce])


def run(world: World, op: str, team: Team, root: str | None, **details: Any) -> None:
    __tracebackhide__ = True
    group = dist.new_group(list(team.members)) if team.members else world.group
    if not team.members or world.rank in team.members:
        job = Job(world.device, group, root=group.size() - 1 if root == "last" else 0, **details)
        with unless_unsupported(world.backend, op, job):
            wait(FORMS[op](job))
            job.check()
    if team.members:
        dist.all_reduce(done := torch.ones(1, device=world.device))  # Nobody may leave the subgroup early.
        assert done.item() == world.size
        if world.rank in team.members and world.backend == "gloo":
            dist.destroy_process_group(group)


@pytest.mark.matrix(
    op=FORMS,
    dtype=DTYPES,
    count=[*SMALL, *NEAR_THRESHOLDS],
    reduce=[None, *REDUCTIONS],
    team=TEAMS,
    root=[None, "first", "last"],
    mode=["sync", "async"],
    where=makes_sense,
)
def test_values(
    world: World, op: str, dtype: torch.dtype, count: str, reduce: str | None, team: Team, root: str | None, mode: str
) -> None:
    run(world, op, team, root, shape=shape_of(count, dtype), dtype=dtype, reduce=reduce, async_op=mode == "async")


# Layouts have a matrix of their own, so that the known bugs with views hide no dtype or size.
@pytest.mark.matrix(
    op=FORMS,
    layout=[layout for layout in LAYOUTS if layout != "contiguous"],
    dtype=[torch.float32, torch.bfloat16, torch.int64],
    size=[2, 3],
    mode=["sync", "async"],
)
def test_views(world: World, op: str, layout: str, dtype: torch.dtype, mode: str) -> None:
    """https://github.com/pytorch/pytorch/issues/191187, 192920, 24836 and 128066"""
    run(world, op, Team(world.size), "last", shape=(2, 3, 4, 5), dtype=dtype, layout=layout, async_op=mode == "async")
