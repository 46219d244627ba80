"""Every form of every collective, each as a statement of what goes in and what must come out."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.distributed_c10d import _coalescing_manager

from .job import Job, wait

FORMS: dict[str, Callable[[Job], Any]] = {}
TWO = (0, 10)  # The first parts of the two tensors in a coalesced call.


def form(function: Callable[[Job], Any]) -> Callable[[Job], Any]:
    FORMS[function.__name__] = function
    return function


def cat(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([torch.atleast_1d(part) for part in parts])


@form
def all_reduce(j: Job) -> Any:
    return dist.all_reduce(j.in_place(j.mine(), j.reduced()), j.op, **j.how)


@form
def reduce(j: Job) -> Any:
    # torch promises nothing about the tensor on the other ranks, and gloo uses it as scratch space.
    return dist.reduce(j.in_place(j.mine(), j.reduced() if j.is_root else None), j.in_world(j.root), j.op, **j.how)


@form
def broadcast(j: Job) -> Any:
    tensor = j.input(j.mine()) if j.is_root else j.output(j.of(j.root))
    return dist.broadcast(tensor, j.in_world(j.root), **j.how)


@form
def all_gather(j: Job) -> Any:
    return dist.all_gather([*map(j.output, j.from_all())], j.input(j.mine()), **j.how)


@form
def all_gather_into_tensor(j: Job) -> Any:
    return dist.all_gather_into_tensor(j.output(cat(j.from_all())), j.input(j.mine()), **j.how)


@form
def gather(j: Job) -> Any:
    outputs = [*map(j.output, j.from_all())] if j.is_root else None
    return dist.gather(j.input(j.mine()), outputs, j.in_world(j.root), **j.how)


@form
def scatter(j: Job) -> Any:
    inputs = [*map(j.input, j.for_all())] if j.is_root else None
    return dist.scatter(j.output(j.of(j.root, j.rank)), inputs, j.in_world(j.root), **j.how)


@form
def reduce_scatter(j: Job) -> Any:
    return dist.reduce_scatter(j.output(j.reduced(j.rank)), [*map(j.input, j.for_all())], j.op, **j.how)


@form
def reduce_scatter_tensor(j: Job) -> Any:
    return dist.reduce_scatter_tensor(j.output(j.reduced(j.rank)), j.input(cat(j.for_all())), j.op, **j.how)


@form
def all_to_all(j: Job) -> Any:
    return dist.all_to_all([*map(j.output, j.from_all(j.rank))], [*map(j.input, j.for_all())], **j.how)


@form
def all_to_all_single(j: Job) -> Any:
    return dist.all_to_all_single(j.output(cat(j.from_all(j.rank))), j.input(cat(j.for_all())), **j.how)


@form
def all_to_all_uneven(j: Job) -> Any:
    def piece(source: int, target: int) -> torch.Tensor:
        whole = torch.atleast_1d(j.of(source, target))
        return whole[: len(whole) * ((source + 2 * target + 1) % 3) // 2]  # None, half or all of it.

    sent, received = [piece(j.rank, peer) for peer in j.ranks], [piece(peer, j.rank) for peer in j.ranks]
    splits = [*map(len, received)], [*map(len, sent)]
    return dist.all_to_all_single(j.output(cat(received)), j.input(cat(sent)), *splits, **j.how)


# Point to point


@form
def send_recv(j: Job) -> Any:
    """The root sends to each other rank in turn."""
    send, recv = (dist.isend, dist.irecv) if j.async_op else (dist.send, dist.recv)
    if j.is_root:
        works: list[Any] = [send(j.input(j.mine(r)), j.in_world(r), j.group) for r in j.ranks if r != j.root]
    else:
        works = [recv(j.output(j.of(j.root, j.rank)), j.in_world(j.root), j.group)]
    return works if j.async_op else None


@form
def batch_isend_irecv(j: Job) -> Any:
    """Around the ring."""
    receive = dist.P2POp(dist.irecv, j.output(j.of(j.rank - 1)), j.in_world(j.rank - 1), j.group)
    works = dist.batch_isend_irecv(
        [receive, dist.P2POp(dist.isend, j.input(j.mine()), j.in_world(j.rank + 1), j.group)]
    )
    return works if j.async_op else wait(works)


# Coalesced


@form
def all_reduce_coalesced(j: Job) -> Any:
    return dist.all_reduce_coalesced([j.in_place(j.mine(part), j.reduced(part)) for part in TWO], j.op, **j.how)


@form
def all_gather_coalesced(j: Job) -> Any:
    outputs = [[j.output(j.of(rank, part)) for part in TWO] for rank in j.ranks]
    return dist.all_gather_coalesced(outputs, [j.input(j.mine(part)) for part in TWO], **j.how)


def _in_a_block(j: Job, call: Callable[..., Any], *arguments: tuple[Any, ...]) -> Any:
    with _coalescing_manager(j.group, async_ops=j.async_op) as block:
        for args in arguments:
            call(*args, group=j.group)
    return block.works


@form
def all_reduce_in_a_block(j: Job) -> Any:
    return _in_a_block(j, dist.all_reduce, *((j.in_place(j.mine(p), j.reduced(p)), j.op) for p in TWO))


@form
def all_gather_in_a_block(j: Job) -> Any:
    pairs = ((j.output(cat(j.from_all(p))), j.input(j.mine(p))) for p in TWO)
    return _in_a_block(j, dist.all_gather_into_tensor, *pairs)


@form
def reduce_scatter_in_a_block(j: Job) -> Any:
    triples = ((j.output(j.reduced(p + j.rank)), j.input(cat(j.for_all(p))), j.op) for p in TWO)
    return _in_a_block(j, dist.reduce_scatter_tensor, *triples)


# Functional. Their results wait by themselves, when they are first read.


@form
def functional_all_reduce(j: Job) -> None:
    j.returned(functional.all_reduce(j.input(j.mine()), str(j.reduce), j.group), j.reduced())


@form
def functional_broadcast(j: Job) -> None:
    j.returned(functional.broadcast(j.input(j.mine()), j.root, j.group), j.of(j.root))


@form
def functional_all_gather(j: Job) -> None:
    j.returned(functional.all_gather_tensor(j.input(torch.atleast_1d(j.mine())), 0, j.group), cat(j.from_all()))


@form
def functional_reduce_scatter(j: Job) -> None:
    got = functional.reduce_scatter_tensor(j.input(cat(j.for_all())), str(j.reduce), 0, j.group)
    j.returned(got, torch.atleast_1d(j.reduced(j.rank)))


@form
def functional_all_to_all(j: Job) -> None:
    j.returned(functional.all_to_all_single(j.input(cat(j.for_all())), None, None, j.group), cat(j.from_all(j.rank)))


@form
def functional_all_reduce_coalesced(j: Job) -> None:
    got = functional.all_reduce_coalesced([j.input(j.mine(part)) for part in TWO], str(j.reduce), j.group)
    for tensor, part in zip(got, TWO, strict=True):
        j.returned(tensor, j.reduced(part))


@form
def functional_all_gather_coalesced(j: Job) -> None:
    got = functional.all_gather_into_tensor_coalesced([j.input(torch.atleast_1d(j.mine(p))) for p in TWO], j.group)
    for tensor, part in zip(got, TWO, strict=True):
        j.returned(tensor, cat(j.from_all(part)))


@form
def functional_reduce_scatter_coalesced(j: Job) -> None:
    inputs = [j.input(cat(j.for_all(part))) for part in TWO]
    got = functional.reduce_scatter_tensor_coalesced(inputs, str(j.reduce), [0, 0], j.group)
    for tensor, part in zip(got, TWO, strict=True):
        j.returned(tensor, torch.atleast_1d(j.reduced(part + j.rank)))


REDUCING = {name for name in FORMS if "reduce" in name}
ROOTED = {"reduce", "broadcast", "gather", "scatter", "send_recv", "functional_broadcast"}
POINT_TO_POINT = {"send_recv", "batch_isend_irecv"}
