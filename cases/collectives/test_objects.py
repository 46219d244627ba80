"""Python objects arrive whole, whatever their sizes."""

from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist

from harness import World

pytestmark = pytest.mark.ranks(1, 2, 3)
payloads = pytest.mark.parametrize("payload", ["none", "nested", "uneven"])


def thing(payload: str, rank: int, part: int = 0) -> Any:
    if payload == "uneven":
        return bytes([rank, part]) * (1 + 70_001 * rank)
    return {"rank": rank, "part": (part, "é\0"), "set": {1.5}} if payload == "nested" else None


@payloads
def test_all_gather_object(world: World, payload: str) -> None:
    got = ["poison"] * world.size
    dist.all_gather_object(got, thing(payload, world.rank))
    assert got == [thing(payload, rank) for rank in range(world.size)]


@payloads
def test_gather_object(world: World, payload: str) -> None:
    root = world.size - 1
    got = ["poison"] * world.size if world.rank == root else None
    dist.gather_object(thing(payload, world.rank), got, dst=root)
    assert got == ([thing(payload, rank) for rank in range(world.size)] if world.rank == root else None)


@payloads
def test_broadcast_object_list(world: World, payload: str) -> None:
    root = world.size - 1
    expected = [thing(payload, root, part) for part in range(2)]
    got = list(expected) if world.rank == root else ["poison"] * 2
    dist.broadcast_object_list(got, src=root)
    assert got == expected


@payloads
def test_scatter_object_list(world: World, payload: str) -> None:
    got = ["poison"]
    dist.scatter_object_list(got, [thing(payload, rank) for rank in range(world.size)], src=world.size - 1)
    assert got == [thing(payload, world.rank)]


@pytest.mark.ranks(2)
@payloads
def test_send_object_list(world: World, payload: str) -> None:
    expected = [thing(payload, 1, part) for part in range(2)]
    if world.rank == 1:
        dist.send_object_list(expected, dst=0)
    else:
        dist.recv_object_list(got := ["poison"] * 2, src=1)
        assert got == expected


@pytest.mark.ranks(2, backend="gloo")
def test_broadcast_by_group_rank_on_a_group_outside_the_world(world: World) -> None:
    """https://github.com/pytorch/pytorch/issues/149200"""
    store = dist.PrefixStore("outside", dist.distributed_c10d._get_default_store())
    group = dist.ProcessGroup(store, world.rank, world.size)
    gloo = dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(gloo)
    group._register_backend(
        torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, world.rank, world.size, timedelta(minutes=5))
    )
    got = [thing("nested", world.rank)]
    dist.broadcast_object_list(got, group=group, group_src=1, device=torch.device("cpu"))
    dist.barrier()  # The group must outlive the peer's read.
    assert got == [thing("nested", 1)]
