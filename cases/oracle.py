"""Inputs that every rank can compute for every other, and checks that say exactly what is wrong."""

import functools
from collections.abc import Callable, Sequence

import torch

Shape = tuple[int, ...]
PERIOD = 4099  # Inputs repeat after a prime number of elements, so a misplaced chunk never lines up.
POISON = 113

REDUCTIONS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
# These put bits at both ends of the wide types, so that a detour through a narrower one shows.
_SCALE = {torch.int32: 2**20 + 1, torch.int64: 2**40 + 1, torch.float64: 1 + 2**-30}


def pattern(rank: int, part: int, dtype: torch.dtype, reduce: str | None = None) -> torch.Tensor:
    """One period of a rank's input: whole numbers, small enough that reducing four ranks is exact in any dtype."""
    generator = torch.Generator().manual_seed(1000 * rank + part)

    def draw(low: int, high: int) -> torch.Tensor:
        return torch.randint(low if dtype.is_signed else max(low, 0), high + 1, (PERIOD,), generator=generator)

    if dtype == torch.bool:
        return draw(0, 3) == 0
    if dtype.is_complex:
        return torch.complex(draw(-25, 25).float(), draw(-25, 25).float()).to(dtype)
    if reduce == "product":
        return draw(-3, 3).to(dtype)
    if reduce == "avg":
        return (12 * draw(-2, 2)).to(dtype)  # Any number of ranks up to four divides it.
    return draw(-25, 25).to(dtype) * _SCALE.get(dtype, 1)


def reduced(patterns: Sequence[torch.Tensor], reduce: str) -> torch.Tensor:
    total = functools.reduce(REDUCTIONS[reduce], patterns)
    return (total / len(patterns)).to(total.dtype) if reduce == "avg" else total


def tile(period: torch.Tensor, shape: Shape) -> torch.Tensor:
    count = torch.Size(shape).numel()
    return period.repeat(count // PERIOD + 1)[:count].view(shape)


def values(rank: int, shape: Shape = (1031,), dtype: torch.dtype = torch.float32, part: int = 0) -> torch.Tensor:
    return tile(pattern(rank, part, dtype), shape)


def total(
    ranks: Sequence[int], shape: Shape = (1031,), dtype: torch.dtype = torch.float32, part: int = 0
) -> torch.Tensor:
    return tile(reduced([pattern(rank, part, dtype) for rank in ranks], "sum"), shape)


def check(got: torch.Tensor, expected: torch.Tensor, what: str = "result", tolerance: float = 0) -> None:
    __tracebackhide__ = True
    got, expected = got.detach().cpu(), expected.cpu()
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        raise AssertionError(
            f"wrong {what}: got {got.dtype}{list(got.shape)}, expected {expected.dtype}{list(expected.shape)}"
        )
    right = (got.double() - expected.double()).abs() <= tolerance if tolerance else got == expected
    if not right.all():
        index = tuple(int(i) for i in torch.unravel_index((~right).flatten().byte().argmax(), got.shape or (1,)))
        index = index[: got.dim()]
        raise AssertionError(
            f"wrong {what} at index {list(index)}: got {got[index].item()}, expected {expected[index].item()} "
            f"({int((~right).sum())} of {got.numel()} elements differ)"
        )


_MARGIN = 64
# For each layout: how many times the view's own size it spans, and how to make it from that much memory.
LAYOUTS: dict[str, tuple[int, Callable[[torch.Tensor, Shape], torch.Tensor]]] = {
    "contiguous": (1, lambda flat, shape: flat.view(shape)),
    "offset": (1, lambda flat, shape: flat.view(shape)),
    "strided": (2, lambda flat, shape: flat[::2].view(shape)),
    "column": (3, lambda flat, shape: flat.view(*shape, 3)[..., 1]),
    "transposed": (1, lambda flat, shape: flat.view(shape[::-1]).permute(*reversed(range(len(shape))))),
    "channels_last": (1, lambda flat, shape: flat.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)),
}


class Guarded:
    """A view in the middle of poisoned memory. Without `before`, the view is poisoned too."""

    def __init__(
        self, before: torch.Tensor | None, after: torch.Tensor | None, device: torch.device, layout: str, what: str
    ) -> None:
        like = after if before is None else before
        assert like is not None
        self._after, self._what = after, what
        spread, self._make = LAYOUTS[layout]
        start = _MARGIN + (layout == "offset")  # One element off, so that it is aligned for no vector load.
        self._span, self._shape = slice(start, start + spread * like.numel()), tuple(like.shape)
        memory = torch.full((self._span.stop + _MARGIN,), POISON, dtype=like.dtype)
        if before is not None:
            self._view(memory).copy_(before)
        elif like.dtype == torch.bool:
            self._view(memory).copy_(~like)
        self._initial, self._memory = memory, memory.to(device, copy=True)
        self.tensor = self._view(self._memory)

    def reset(self) -> None:
        self._memory.copy_(self._initial)

    def _view(self, memory: torch.Tensor) -> torch.Tensor:
        return self._make(memory[self._span], self._shape)

    def check(self, tolerance: float = 0) -> None:
        __tracebackhide__ = True
        memory = self._memory.to("cpu", copy=True)
        if self._after is not None:
            check(self._view(memory), self._after, self._what, tolerance)
        self._view(memory).fill_(POISON)
        check(memory, torch.full_like(memory, POISON), f"memory around the {self._what}")
