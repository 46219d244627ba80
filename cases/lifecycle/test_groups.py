"""Subgroups have the members that they were given, in whatever order and way they are made."""

import pytest
import torch.distributed as dist

from harness import World

from .sums import check_sums


@pytest.mark.ranks(3, 4)
def test_overlapping_groups(world: World) -> None:
    teams = [[0, 1], [1, 2], [0, 2], [2]]
    for members, group in [(members, dist.new_group(members)) for members in teams]:
        assert dist.get_rank(group) == (members.index(world.rank) if world.rank in members else -1)
        if world.rank in members:
            assert dist.get_process_group_ranks(group) == members
            check_sums(world, group, members)


@pytest.mark.ranks(4)
def test_new_subgroups_divides_the_world(world: World) -> None:
    mine, _ = dist.new_subgroups(2)
    check_sums(world, mine, [0, 1] if world.rank < 2 else [2, 3])


@pytest.mark.ranks(2)
def test_destroying_a_subgroup_spares_the_others(world: World) -> None:
    first, second = dist.new_group(), dist.new_group()
    check_sums(world, first)
    check_sums(world, second)
    dist.destroy_process_group(first)
    for group in (second, world.group, dist.new_group()):
        check_sums(world, group)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("members", [[0, 2], [0, 1, 1]], ids=["outside_the_world", "too_many"])
def test_impossible_members_are_refused(world: World, members: list[int]) -> None:
    with pytest.raises(ValueError, match=r"range|world.size|duplicate"):
        dist.new_group(members)
    check_sums(world)


def local_group(world: World, members: list[int]) -> None:
    if world.rank in members:
        check_sums(world, dist.new_group(members, use_local_synchronization=True), members)


@pytest.mark.ranks(4)
def test_disjoint_groups_made_by_their_members_alone(world: World) -> None:
    local_group(world, [0, 1])
    local_group(world, [2, 3])


@pytest.mark.ranks(3, timeout=4)
def test_overlapping_groups_made_by_their_members_alone(world: World) -> None:
    """https://github.com/pytorch/pytorch/issues/173608"""
    local_group(world, [0, 1])
    local_group(world, [1, 2])


@pytest.mark.ranks(3, timeout=10)
def test_new_group_after_some_ranks_made_one_alone(world: World) -> None:
    local_group(world, [0, 1])
    check_sums(world, dist.new_group())


# In new processes, since torch counts every backend that a process has ever made.
@pytest.mark.ranks(2, init=False, isolate="process")
@pytest.mark.parametrize("world_number", ["first_world", "second_world"])
def test_split(world: World, world_number: str) -> None:
    """https://github.com/pytorch/pytorch/pull/192106"""
    on_nccl = world.backend == "nccl"
    if not on_nccl and not hasattr(dist.ProcessGroup, "split_group"):
        pytest.skip("this torch can't split a gloo group")
    for _ in range(1 if world_number == "first_world" else 2):
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group("nccl" if on_nccl else "cpu:gloo", device_id=world.device if on_nccl else None)
        dist.barrier()
    group = dist.split_group(split_ranks=[[0, 1]]) if on_nccl else world.group.split_group([0, 1])
    check_sums(world, group)
    dist.barrier()
