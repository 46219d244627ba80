"""A DDP model whose gradients are whatever the case says, with a PowerSGD hook on it."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from harness import World

from ..oracle import Shape, check
from .reference import Gradients, Reference

SHAPES: dict[str, Shape] = {"wide": (24, 40), "filter": (32, 3, 3, 3), "small": (6, 5), "bias": (17,)}
# The wrapper, the dtype that the hook then works in, and the error allowed, as a share of the largest gradient.
PRECISIONS: dict[str, tuple[Any, torch.dtype, float]] = {
    "float32": (lambda hook: hook, torch.float32, 1e-3),
    "fp16": (default_hooks.fp16_compress_wrapper, torch.float16, 0.02),
    "bf16": (default_hooks.bf16_compress_wrapper, torch.bfloat16, 0.12),
}


class _Dictated(torch.nn.ParameterDict):
    def __call__(self, gradients: Gradients) -> torch.Tensor:
        return torch.stack([(self[name] * gradient).sum() for name, gradient in gradients.items()]).sum()


def _gradient(shape: Shape, index: int, rank: int, step: int) -> torch.Tensor:
    """A few strong directions that last, so that the iteration is well conditioned, and noise of each rank's own."""
    lasting, own = (torch.Generator().manual_seed(seed) for seed in (index, 1000 * (step + 1) + 10 * index + rank))
    rows, columns = shape[0], torch.Size(shape[1:]).numel()
    strengths = torch.tensor([1, 0.7, 0.5, 0.35, 0.1]).diag()
    strong = torch.randn(rows, 5, generator=lasting) @ strengths @ torch.randn(5, columns, generator=lasting)
    return (strong + 0.1 * torch.randn(rows, columns, generator=own)).view(shape) / 8


class Trainer:
    def __init__(
        self,
        world: World,
        *,
        hook: str = "plain",
        precision: str = "float32",
        rank: int = 2,
        start: int = 2,
        error_feedback: bool = True,
        warm_start: bool = True,
        min_compression: float = 2,
        shapes: Mapping[str, Shape] = SHAPES,
        bucket_cap_mb: float = 25,
        **more: Any,
    ) -> None:
        wrap, dtype, self._tolerance = PRECISIONS[precision]
        self._world, self._shapes, self._step = world, shapes, 0
        self._reference = Reference(rank, start, error_feedback, warm_start, min_compression, hook == "batched", dtype)
        self.state = powerSGD_hook.PowerSGDState(None, rank, start, min_compression, error_feedback, warm_start, **more)
        self._module = _Dictated({name: torch.zeros(shape) for name, shape in shapes.items()}).to(world.device)
        self._model = DistributedDataParallel(self._module, bucket_cap_mb=bucket_cap_mb)
        self.buckets: list[list[str]] = []
        names = {parameter: name for name, parameter in self._module.items()}
        under_test = wrap(powerSGD_hook.batched_powerSGD_hook if hook == "batched" else powerSGD_hook.powerSGD_hook)

        def noting_buckets(_: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
            self.buckets.append([names[parameter] for parameter in bucket.parameters()])
            return under_test(self.state, bucket)

        self._model.register_comm_hook(None, noting_buckets)

    def backward(self, gradients: Gradients) -> Gradients:
        self.buckets.clear()
        self._model.zero_grad()
        self._model({name: gradient.to(self._world.device) for name, gradient in gradients.items()}).backward()
        return {name: parameter.grad for name, parameter in self._module.items()}

    def gradients(self, rank: int) -> Gradients:
        return {name: _gradient(shape, i, rank, self._step) for i, (name, shape) in enumerate(self._shapes.items())}

    def check_steps(self, count: int) -> None:
        """Take steps, and hold each one's gradients to the reference."""
        __tracebackhide__ = True
        for _ in range(count):
            everyone = [self.gradients(rank) for rank in range(self._world.size)]
            got = self.backward(everyone[self._world.rank])
            mean = {name: torch.stack([own[name] for own in everyone]).double().mean(0) for name in self._shapes}
            for name, expected in self._reference.step(self._step, mean, self.buckets).items():
                tolerance = self._tolerance * float(expected.abs().max())
                check(got[name].double(), expected, f"gradient of {name!r} in step {self._step}", tolerance)
            self._step += 1
