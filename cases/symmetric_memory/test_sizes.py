"""Allocations work at every size, and both of their ends can be read from a peer.

https://github.com/pytorch/pytorch/pull/137145: a 32-bit count made a 2 GiB workspace fail as "out of memory".
So nothing here catches that error. A lack of memory is the marker's business.
"""

import ctypes
from typing import Any

import pytest
import torch

from harness import World

from ..oracle import check

GRANULE = 2 << 20  # What the CUDA driver rounds a mapping up to.
THRESHOLDS = {"granule": GRANULE, "2^31": 2**31, "2^32": 2**32}
NEAR = {"under": -1, "at": 0, "over": 1}


def needs(size: int, memory: int, exhaustive: bool = False) -> list[pytest.MarkDecorator]:
    memory = memory + (64 << 20) if memory > 2**30 else 0
    ranks = pytest.mark.ranks(size, backend="nccl", one_node=True, isolate="process", memory=memory)
    return [ranks] + [pytest.mark.exhaustive] * exhaustive


def counts(itemsize: int) -> list[Any]:
    """Every threshold at 2 ranks, and 2^31 at 4. The rest is exhaustive."""
    return [
        pytest.param(
            limit + extra,
            id=f"{size}ranks-{near}_{name}",
            marks=needs(size, (limit + extra) * itemsize, size == 4 and (name != "2^31" or itemsize > 1)),
        )
        for size in (2, 4)
        for name, limit in THRESHOLDS.items()
        for near, extra in NEAR.items()
    ]


def check_both_ends_from_a_peer(world: World, handle: Any, count: int, dtype: torch.dtype) -> None:
    __tracebackhide__ = True
    mine, peer = handle.get_buffer(world.rank, (count,), dtype), (world.rank + 1) % world.size
    mine[:1], mine[-1:] = 10 + world.rank, 20 + world.rank
    handle.barrier()
    theirs = handle.get_buffer(peer, (count,), dtype)
    last_by_offset = handle.get_buffer(peer, (1,), dtype, count - 1)
    got = torch.cat([theirs[:1], theirs[-1:], last_by_offset])
    handle.barrier()
    check(got, torch.tensor([10 + peer, 20 + peer, 20 + peer], dtype=dtype), "first, last and last by offset")


def mapped_bytes(address: int) -> int:
    """The size of the mapping at this address, by the driver's account."""
    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    status = ctypes.CDLL("libcuda.so.1").cuMemGetAddressRange_v2(
        ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address)
    )
    assert status == 0, f"cuMemGetAddressRange failed with {status}"
    return size.value


@pytest.mark.parametrize("count", counts(1))
def test_workspace_of_so_many_bytes(world: World, symm: Any, count: int) -> None:
    assert not symm._group_name_to_workspace_tensor, "an earlier workspace would be handed back"
    handle = symm.get_symm_mem_workspace(world.group.group_name, count)
    assert handle.buffer_size == count
    assert count <= mapped_bytes(handle.buffer_ptrs[world.rank]) <= count + 2 * GRANULE
    check_both_ends_from_a_peer(world, handle, count, torch.uint8)


@pytest.mark.parametrize("count", counts(2))
def test_tensor_of_so_many_elements(world: World, symm: Any, count: int) -> None:
    tensor = symm.empty(count, dtype=torch.bfloat16, device=world.device)
    handle = symm.rendezvous(tensor, world.group)
    assert tensor.numel() == count
    assert handle.buffer_size >= 2 * count
    assert mapped_bytes(tensor.data_ptr()) >= 2 * count
    check_both_ends_from_a_peer(world, handle, count, torch.bfloat16)


@pytest.mark.ranks(2, backend="nccl", one_node=True, isolate="process", memory=2**31 + (64 << 20))
def test_the_workspace_is_reused_until_it_must_grow(world: World, symm: Any) -> None:
    def workspace(size: int) -> Any:
        return symm.get_symm_mem_workspace(world.group.group_name, size)

    small = workspace(GRANULE).buffer_ptrs[world.rank]
    assert [workspace(size).buffer_ptrs[world.rank] for size in (1, GRANULE)] == [small, small]
    for size in (GRANULE + 1, 2**31 + 1):
        assert workspace(size).buffer_size == workspace(1).buffer_size == size
        check_both_ends_from_a_peer(world, workspace(size), size, torch.uint8)
