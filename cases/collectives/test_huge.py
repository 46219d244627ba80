"""Counts and offsets past 2^31 elements, where 32-bit arithmetic goes wrong."""

import psutil
import pytest
import torch
import torch.distributed as dist

from harness import World

from .. import oracle
from ..oracle import PERIOD

ROWS = 2**31 // PERIOD + 2  # Whole periods, so that a row can be compared with the pattern.
BYTES_A_RANK = 4 * ROWS * PERIOD
pytestmark = pytest.mark.exhaustive


def _pattern(rank: int, part: int = 0) -> torch.Tensor:
    return oracle.pattern(rank, part, torch.uint8)


def _check_rows(got: torch.Tensor, period: torch.Tensor) -> None:
    __tracebackhide__ = True
    expected = period.to(got.device)
    for index, block in enumerate(got.view(-1, PERIOD).split(16384)):
        if not (block == expected).all():
            oracle.check(block, period.expand_as(block), f"result from row {index * 16384} on")


@pytest.mark.parametrize("op", ["all_reduce", "broadcast", "send_recv", "all_gather", "reduce_scatter", "all_to_all"])
@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("nccl", marks=pytest.mark.ranks(2, backend="nccl", isolate="shared", memory=BYTES_A_RANK)),
        pytest.param("gloo", marks=pytest.mark.ranks(2, backend="gloo", isolate="shared", exclusive=True)),
    ],
)
def test_more_than_2_to_the_31_elements(world: World, op: str, backend: str) -> None:
    if backend == "gloo" and psutil.virtual_memory().total < 2.5 * BYTES_A_RANK:
        pytest.skip("needs 20 GiB of memory")
    rank, half = world.rank, ROWS // 2 + 1

    def filled(*periods: torch.Tensor) -> torch.Tensor:
        rows = ROWS if len(periods) == 1 else half
        return torch.stack(periods).to(world.device)[:, None].expand(-1, rows, -1).reshape(-1)

    def poisoned(rows: int) -> torch.Tensor:
        return torch.full((rows * PERIOD,), oracle.POISON, dtype=torch.uint8, device=world.device)

    if op == "all_reduce":
        dist.all_reduce(got := filled(_pattern(rank)))
        expected = [_pattern(0) + _pattern(1)]
    elif op in ("broadcast", "send_recv"):
        got, expected = filled(_pattern(1)) if rank else poisoned(ROWS), [_pattern(1)]
        if op == "broadcast":
            dist.broadcast(got, 1)
        else:
            (dist.send if rank else dist.recv)(got, 1 - rank)
    elif op == "all_gather":
        dist.all_gather_into_tensor(got := poisoned(2 * half), _pattern(rank).to(world.device).repeat(half))
        expected = [_pattern(0), _pattern(1)]
    elif op == "reduce_scatter":
        dist.reduce_scatter_tensor(got := poisoned(half), filled(_pattern(rank, 0), _pattern(rank, 1)))
        expected = [_pattern(0, rank) + _pattern(1, rank)]
    else:
        dist.all_to_all_single(got := poisoned(2 * half), filled(_pattern(rank, 0), _pattern(rank, 1)))
        expected = [_pattern(0, rank), _pattern(1, rank)]
    for part, period in zip(got.chunk(len(expected)), expected, strict=True):
        _check_rows(part, period)
