"""Which node and GPU each rank gets."""

import pytest

from harness.engine.placement import lacks_memory, place, rank_spec, shortfall
from harness.model.hardware import Gpu, Node
from harness.model.jobs import CrewSpec
from harness.model.results import Stack


def node(tokens, machine="a", workers=1):
    gpus = tuple(Gpu(f"{machine}{token}", "H100", str(token), 80 << 30) for token in tokens)
    return Node(Stack(name=machine, gpus=[], settings={}), workers, gpus)


def on_gpus(size, **options):
    return CrewSpec(size, "nccl", uses_gpus=True, **options)


def layout(size, *nodes, **options):
    return [(p.node, p.gpu and p.gpu.uuid) for p in place(on_gpus(size, **options), nodes)]


def env(rank, size, *nodes):
    spec = rank_spec(rank, on_gpus(size), place(on_gpus(size), nodes), nodes, port=1)
    return spec.defaults | spec.env


@pytest.mark.parametrize(("gpus", "size"), [(1, 1), (2, 2), (8, 2), (8, 8)])
def test_with_enough_gpus_each_rank_has_its_own_and_nccl_is_left_alone(gpus, size):
    assert layout(size, node(range(gpus))) == [(0, f"a{n}") for n in range(size)]
    assert not [name for name in env(0, size, node(range(gpus))) if name.startswith(("NCCL", "TORCH_SYMM"))]


def test_ranks_stay_inside_the_callers_visible_devices():
    assert layout(2, node([5, 3, 7])) == [(0, "a5"), (0, "a3")]
    assert env(1, 2, node([5, 3, 7]))["CUDA_VISIBLE_DEVICES"] == "5,3"


@pytest.mark.parametrize(("gpus", "expected"), [(1, "0000"), (2, "0101"), (3, "0120")])
def test_with_too_few_they_share_evenly_as_different_hosts(gpus, expected):
    assert layout(4, node(range(gpus))) == [(0, f"a{n}") for n in expected]
    assert len({env(rank, 4, node(range(gpus)))["NCCL_HOSTID"] for rank in range(4)}) == 4


def test_a_small_case_crosses_the_network_and_a_full_one_has_torchruns_layout():
    nodes = node(range(8), "a", 8), node(range(4), "b", 4)
    assert layout(2, *nodes) == [(0, "a0"), (1, "b0")]
    assert layout(2, *nodes, one_node=True) == [(0, "a0"), (0, "a1")]
    assert [n for n, _ in layout(12, *nodes)] == [0] * 8 + [1] * 4
    assert len({gpu for _, gpu in layout(11, *nodes)}) == 11
    seen = env(9, 12, *nodes)
    assert [seen[name] for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")] == ["9", "1", "4", "1"]


def test_two_agents_on_one_machine_see_that_they_have_the_same_gpus():
    assert layout(2, node([0, 1]), node([0, 1])) == [(0, "a0"), (1, "a1")]
    assert "NCCL_HOSTID" in env(0, 2, node([0]), node([0]))


def test_hardware_that_falls_short():
    def places(size, gpus):
        return place(on_gpus(size), [node(range(gpus))])

    assert shortfall(places(8, 1), gpus=1) is None
    assert shortfall(places(9, 1), gpus=0) == "needs more than 8 ranks on a GPU"
    assert shortfall(places(2, 1), gpus=2) == "needs 2 separate GPUs"
    assert shortfall(places(2, 0), gpus=0) == "needs a GPU"
    assert lacks_memory(places(2, 2), 40 << 30) is None
    assert lacks_memory(places(2, 1), 40 << 30) == "needs 40 GiB of free GPU memory a rank"
