"""Gradients flow back through collectives as they would through the same arithmetic in one process."""

from collections.abc import Callable

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as nn

from harness import World

from ..known_bugs import TORCH
from ..oracle import check, values
from .refusals import ON_GLOO_SINCE

Tensor = torch.Tensor
SHAPE = (12, 3)


def _part(x: Tensor, rank: int, size: int) -> Tensor:
    return x.chunk(size)[rank]


def _sum(xs: list[Tensor]) -> Tensor:
    return torch.stack(xs).sum(0)


# What rank r gets, from everyone's inputs.
MEANING: dict[str, Callable[[list[Tensor], int], Tensor]] = {
    "all_reduce": lambda xs, r: _sum(xs),
    "all_reduce_avg": lambda xs, r: _sum(xs) / len(xs),
    "broadcast": lambda xs, r: xs[0] + 0 * xs[r],
    "all_gather": lambda xs, r: torch.cat(xs),
    "reduce_scatter": lambda xs, r: _part(_sum(xs), r, len(xs)),
    "all_to_all": lambda xs, r: torch.cat([_part(x, r, len(xs)) for x in xs]),
}
CALLS: dict[str, Callable[[Tensor, World], Tensor]] = {
    "nn.all_reduce": lambda x, w: nn.all_reduce(x, group=w.group),
    "nn.broadcast": lambda x, w: nn.broadcast(x, 0, w.group),
    "nn.all_gather": lambda x, w: torch.cat(nn.all_gather(x, w.group)),
    "nn.reduce_scatter": lambda x, w: nn.reduce_scatter(
        torch.empty_like(_part(x, 0, w.size)), list(x.chunk(w.size)), dist.ReduceOp.SUM, w.group
    ),
    "nn.all_to_all": lambda x, w: nn.all_to_all_single(torch.empty_like(x), x, group=w.group),
    "autograd.all_gather": lambda x, w: functional.all_gather_tensor_autograd(x, 0, w.group),
    "autograd.reduce_scatter": lambda x, w: functional.reduce_scatter_tensor_autograd(x, "sum", 0, w.group),
    "autograd.all_to_all": lambda x, w: functional.all_to_all_single_autograd(x, None, None, w.group),
    "functional.all_reduce": lambda x, w: functional.all_reduce(x, "sum", w.group),
    "functional.all_reduce_avg": lambda x, w: functional.all_reduce(x, "avg", w.group),
    "functional.all_gather": lambda x, w: functional.all_gather_tensor(x, 0, w.group),
    "functional.reduce_scatter": lambda x, w: functional.reduce_scatter_tensor(x, "sum", 0, w.group),
    "functional.all_to_all": lambda x, w: functional.all_to_all_single(x, None, None, w.group),
}


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("call", CALLS)
def test_gradient(world: World, call: str) -> None:
    """https://github.com/pytorch/pytorch/issues/190007"""
    family, _, op = call.partition(".")
    if family == "functional" and not hasattr(functional, "all_reduce_backward"):
        pytest.skip("this torch has no gradients for plain functional collectives")
    if (call, world.backend) == ("nn.reduce_scatter", "gloo") and ON_GLOO_SINCE["reduce_scatter"] > TORCH:
        pytest.skip("this torch has no reduce_scatter of a list on gloo")
    inputs = [values(rank, SHAPE).clone().requires_grad_() for rank in range(world.size)]
    outputs = [MEANING[op](inputs, rank) for rank in range(world.size)]
    weights = [values(rank, tuple(out.shape), part=1) for rank, out in enumerate(outputs)]
    torch.autograd.backward(outputs, weights)

    x = values(world.rank, SHAPE).to(world.device, copy=True).requires_grad_()
    y = CALLS[call](x, world)
    (y * weights[world.rank].to(world.device)).sum().backward()
    check(y, outputs[world.rank].detach())
    check(x.grad, inputs[world.rank].grad, "gradient")  # type: ignore[arg-type]
