"""The sign of life that every lifecycle case asks of a group."""

import torch
import torch.distributed as dist

from harness import World

from ..oracle import check, total, values


def check_sums(world: World, group: dist.ProcessGroup | None = None, members: list[int] | None = None) -> None:
    __tracebackhide__ = True
    x = values(world.rank).to(world.device)
    (group or world.group).allreduce([x]).wait()
    check(x, total(members or range(world.size)))
    if world.device.type == "cuda":
        torch.cuda.synchronize()
