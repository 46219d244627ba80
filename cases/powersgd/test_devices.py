"""The hook touches only its bucket's device. https://github.com/pytorch/pytorch/pull/49711"""

from typing import Any

import pytest
import torch

from harness import World

from .trainer import Trainer


@pytest.mark.ranks(2, 4, backend="nccl")
@pytest.mark.parametrize("precision", ["float32", "fp16"])
def test_every_sync_names_the_buckets_device(world: World, precision: str, monkeypatch: pytest.MonkeyPatch) -> None:
    named = []
    for module in (torch.cuda, torch.accelerator):

        def noting(device: Any = None, synchronize: Any = module.synchronize) -> None:
            named.append(device)
            synchronize(device)

        monkeypatch.setattr(module, "synchronize", noting)
    Trainer(world, precision=precision).check_steps(4)
    wrong = [device for device in named if device not in (world.device, world.device.index)]
    assert not wrong, f"the hook synchronized {wrong[0] or 'the current device'}, and its bucket is on {world.device}"


@pytest.mark.ranks(2, backend="nccl", gpus=2, isolate="process")
def test_no_rank_opens_a_context_on_another_gpu(world: World) -> None:
    Trainer(world).check_steps(4)
    has_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    opened = [index for index in range(torch.cuda.device_count()) if has_context(index)]
    assert opened == [world.device.index]


@pytest.mark.ranks(2, backend="gloo", gpus=1)
def test_a_cpu_model_trains_beside_a_gpu(world: World) -> None:
    Trainer(world).check_steps(4)
