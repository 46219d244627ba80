"""PowerSGD (Vogels et al., 2019) in float64, on the mean gradient, in one process.

Every step is linear in the ranks' gradients and errors, so their means are all that it needs.
"""

import math
from dataclasses import dataclass, field

import numpy
import torch

Gradients = dict[str, torch.Tensor]


@dataclass
class Reference:
    rank: int
    start: int
    error_feedback: bool
    warm_start: bool
    min_compression: float
    batched: bool  # The whole bucket is one square matrix.
    draw_as: torch.dtype  # The hook draws its first Q in this dtype.
    seeds: numpy.random.RandomState = field(default_factory=lambda: numpy.random.RandomState(0))
    errors: Gradients = field(default_factory=dict)
    qs: Gradients = field(default_factory=dict)

    def step(self, step: int, mean: Gradients, buckets: list[list[str]]) -> Gradients:
        if step < self.start:
            return mean
        result: Gradients = {}
        for bucket in buckets:
            if self.batched:
                flat = torch.cat([mean[name].flatten() for name in bucket])
                side = math.ceil(math.sqrt(len(flat)))
                square = torch.nn.functional.pad(flat, (0, side * side - len(flat))).view(side, side)
                whole = self._compress({bucket[0]: square})[bucket[0]].flatten()[: len(flat)]
                parts = whole.split([mean[name].numel() for name in bucket])
                result |= {name: part.view_as(mean[name]) for name, part in zip(bucket, parts, strict=True)}
            else:
                matrices = {name: mean[name].reshape(len(mean[name]), -1) for name in bucket}
                done = self._compress({name: m for name, m in matrices.items() if self._is_worth_it(*m.shape)})
                result |= {name: done.get(name, mean[name]).view_as(mean[name]) for name in bucket}
        return result

    def _is_worth_it(self, rows: int, columns: int) -> bool:
        return (rows + columns) * min(rows, columns, self.rank) * self.min_compression < rows * columns

    def _compress(self, matrices: Gradients) -> Gradients:
        if not (self.warm_start and self.qs.keys() & matrices.keys()):
            dice = torch.Generator().manual_seed(int(self.seeds.randint(1_000_000_000)))
            for name, matrix in matrices.items():
                self.qs[name] = torch.randn(matrix.shape[1], self.rank, generator=dice, dtype=self.draw_as).double()
        result = {}
        for name, gradient in matrices.items():
            matrix = gradient + self.errors.get(name, 0)
            basis = torch.linalg.qr(matrix @ self.qs[name]).Q
            self.qs[name] = matrix.T @ basis
            result[name] = basis @ self.qs[name].T
            if self.error_feedback:
                self.errors[name] = matrix - result[name]
        return result
