"""One rank's part in one collective: guarded tensors, and what each must hold afterwards."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from .. import oracle
from ..oracle import Guarded, Shape


@dataclass
class Job:
    device: torch.device
    group: dist.ProcessGroup
    shape: Shape = (1031,)
    dtype: torch.dtype = torch.float32
    reduce: str | None = "sum"
    root: int = 0  # As a rank of the group.
    layout: str = "contiguous"
    async_op: bool = False
    buffers: list[Guarded] = field(default_factory=list)
    results: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.rank, self.size = self.group.rank(), self.group.size()
        self.ranks = range(self.size)
        self.is_root = self.rank == self.root
        self.op = getattr(dist.ReduceOp, (self.reduce or "sum").upper())
        self.how: dict[str, Any] = {"group": self.group, "async_op": self.async_op}

    def in_world(self, rank: int) -> int:
        return dist.get_global_rank(self.group, rank % self.size)

    # Values, on the CPU. A rank that sends something different to each peer has a `part` for each.

    def _pattern(self, rank: int, part: int) -> torch.Tensor:
        return oracle.pattern(self.in_world(rank), part, self.dtype, self.reduce)

    def of(self, rank: int, part: int = 0) -> torch.Tensor:
        return oracle.tile(self._pattern(rank, part), self.shape)

    def mine(self, part: int = 0) -> torch.Tensor:
        return self.of(self.rank, part)

    def reduced(self, part: int = 0) -> torch.Tensor:
        patterns = [self._pattern(rank, part) for rank in self.ranks]
        return oracle.tile(oracle.reduced(patterns, self.reduce or "sum"), self.shape)

    def from_all(self, part: int = 0) -> list[torch.Tensor]:
        return [self.of(rank, part) for rank in self.ranks]

    def for_all(self, first_part: int = 0) -> list[torch.Tensor]:
        return [self.mine(first_part + rank) for rank in self.ranks]

    # Tensors, on the device

    def _guard(self, before: torch.Tensor | None, after: torch.Tensor | None, what: str) -> torch.Tensor:
        self.buffers.append(Guarded(before, after, self.device, self.layout, what))
        return self.buffers[-1].tensor

    def input(self, value: torch.Tensor) -> torch.Tensor:
        return self._guard(value, value, "input")

    def output(self, expected: torch.Tensor) -> torch.Tensor:
        return self._guard(None, expected, "result")

    def in_place(self, value: torch.Tensor, expected: torch.Tensor | None) -> torch.Tensor:
        return self._guard(value, expected, "result")

    def returned(self, got: torch.Tensor, expected: torch.Tensor) -> None:
        self.results.append((got, expected))

    def check(self) -> None:
        __tracebackhide__ = True
        # NCCL averages by multiplying each input with 1/size first, and a third is not exact.
        inexact = self.reduce == "avg" and self.size == 3 and self.dtype.is_floating_point
        tolerance = 64 * torch.finfo(self.dtype).eps if inexact else 0
        for got, expected in self.results:
            oracle.check(got, expected, tolerance=tolerance)
        for buffer in self.buffers:
            buffer.check(tolerance)


def wait(works: Any) -> None:
    for work in works if isinstance(works, list) else [works]:
        if work is not None:
            work.wait()
