"""CPU copies of a state dict, pinned and shared, as asynchronous checkpointing stages them."""

import gc
import subprocess
import sys
from typing import Any

import pytest
import torch
from torch.distributed import _state_dict_utils as utils

from harness import World

from ..oracle import check, values

SHAPES = {"matrix": (33, 31), "one": (1,), "0dim": (), "empty": (0, 3), "large": (300, 4099)}
KINDS = [
    pytest.param(False, False, id="plain", marks=pytest.mark.ranks(1)),
    pytest.param(False, True, id="shared", marks=pytest.mark.ranks(1)),
    pytest.param(True, False, id="pinned", marks=pytest.mark.ranks(2, backend="nccl")),
    pytest.param(True, True, id="pinned_shared", marks=pytest.mark.ranks(2, backend="nccl")),
]
FLIP_BYTES = """
import mmap, sys
with mmap.mmap(int(sys.argv[1]), 0) as memory:
    memory[:] = memory[:].translate(bytes(range(255, -1, -1)))
"""


def stage(world: World, tensor: torch.Tensor, pin: bool, share: bool) -> torch.Tensor:
    state = {"layer": {"weight": tensor.to(world.device), "step": 7}}
    staged = utils._create_cpu_state_dict(state, pin_memory=pin, share_memory=share)
    copied = utils._copy_state_dict(state, staged, non_blocking=pin)
    if pin:
        torch.cuda.synchronize()
    assert copied["layer"]["step"] == 7
    return staged["layer"]["weight"]


@pytest.mark.parametrize(("pin", "share"), KINDS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64], ids=["bfloat16", "int64"])
def test_round_trip(world: World, pin: bool, share: bool, shape: str, dtype: torch.dtype) -> None:
    original = values(world.rank, SHAPES[shape], dtype)
    staged = stage(world, original, pin, share)
    assert staged.device.type == "cpu"
    check(staged, original, "staged value")
    check(staged.to(world.device, non_blocking=pin), original, "restored value")


@pytest.mark.parametrize(("pin", "share"), KINDS[1::2])
@pytest.mark.parametrize("shape", ["matrix", "one", "0dim"])
def test_another_process_reads_and_writes_it(world: World, pin: bool, share: bool, shape: str) -> None:
    original = values(world.rank, SHAPES[shape], torch.int64)
    staged = stage(world, original, pin, share)
    assert staged.is_shared(), "the tensor is not in shared memory"
    fd, _ = staged.untyped_storage()._share_fd_cpu_()
    subprocess.run([sys.executable, "-S", "-c", FLIP_BYTES, str(fd)], pass_fds=[fd], check=True)
    check(staged, ~original, "value after the other process wrote")


@pytest.mark.ranks(2, 4, backend="nccl")
@pytest.mark.parametrize("share", [False, True], ids=["pinned", "pinned_shared"])
@pytest.mark.parametrize("shape", ["matrix", "0dim"])
def test_it_is_pinned(world: World, share: bool, shape: str) -> None:
    assert stage(world, values(world.rank, SHAPES[shape]), True, share).is_pinned(), "the tensor is not pinned"


@pytest.mark.ranks(1, backend="nccl")
def test_shared_memory_is_unpinned_with_its_tensor(world: World) -> None:
    staged = stage(world, values(0), True, True)
    same_memory = torch.empty(0).set_(staged.untyped_storage())
    assert same_memory.is_pinned()
    del staged
    gc.collect()
    assert not same_memory.is_pinned(), "the memory is still pinned"


ALREADY_REGISTERED = 712


@pytest.fixture
def refusal(world: World, monkeypatch: pytest.MonkeyPatch) -> str:
    """The message of a real failure: CUDA is asked to register the same memory twice."""
    cudart = torch.cuda.cudart()

    class Twice:
        def __getattr__(self, name: str) -> Any:
            return getattr(cudart, name)

        def cudaHostRegister(self, *args: int) -> Any:
            assert int(cudart.cudaHostRegister(*args)) == 0
            return cudart.cudaHostRegister(*args)

    state = {"weight": torch.ones(1031, device=world.device)}
    with monkeypatch.context() as patch, pytest.raises((RuntimeError, AssertionError)) as caught:
        patch.setattr(torch.cuda, "cudart", Twice)
        utils._create_cpu_state_dict(state, pin_memory=True, share_memory=True)
    return str(caught.value)


@pytest.mark.ranks(1, backend="nccl", isolate="process")
def test_a_refused_registration_gives_the_numeric_code(refusal: str) -> None:
    """https://github.com/pytorch/pytorch/pull/132089 printed "cudaError.???"."""
    assert str(ALREADY_REGISTERED) in refusal


@pytest.mark.ranks(1, backend="nccl", isolate="process")
def test_cuda_works_after_a_refused_registration(world: World, refusal: str) -> None:
    check(torch.ones(4, device=world.device) + 1, torch.full((4,), 2.0))
