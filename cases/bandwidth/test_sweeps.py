"""Time, algorithm bandwidth and bus bandwidth by message size, as nccl-tests defines them."""

import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
import torch.distributed as dist

from harness import World

from ..oracle import check

# busbw = algbw x this, for n ranks. algbw is the larger of a rank's input and output, over the time.
BUS_FACTOR: dict[str, Callable[[int], float]] = {
    "all_reduce": lambda n: 2 * (n - 1) / n,
    "all_gather": lambda n: (n - 1) / n,
    "reduce_scatter": lambda n: (n - 1) / n,
    "all_to_all": lambda n: (n - 1) / n,
    "broadcast": lambda n: 1,
    "reduce": lambda n: 1,
    "send_recv": lambda n: 1,
}
SIZES = {"nccl": [1 << k for k in range(10, 29, 3)], "gloo": [1 << k for k in range(18, 25, 2)]}
ROUNDS = 25
SECONDS = 3
BYTES_A_SAMPLE = 4 << 20  # Small messages are timed several at once.


class Exchange:
    """One op at one size. Rank r's input is r + 1 throughout."""

    def __init__(self, world: World, op: str, size: int, group: dist.ProcessGroup) -> None:
        self._world, self._op, self._group = world, op, group
        part = size // 4 // group.size()
        self.bytes = 4 * part * group.size()
        self._whole, self._other, self._part = (
            torch.zeros(n, device=world.device) for n in (self.bytes // 4,) * 2 + (part,)
        )

    def __call__(self) -> None:
        whole, other, part, world, group = self._whole, self._other, self._part, self._world, self._group
        match self._op:
            case "all_reduce":
                dist.all_reduce(whole, group=group)
            case "all_gather":
                dist.all_gather_into_tensor(whole, part, group)
            case "reduce_scatter":
                dist.reduce_scatter_tensor(part, whole, group=group)
            case "all_to_all":
                dist.all_to_all_single(other, whole, group=group)
            case "broadcast":
                dist.broadcast(whole, group=group, group_src=0)
            case "reduce":
                dist.reduce(whole, group=group, group_dst=0)
            case "send_recv":
                receive = dist.P2POp(dist.irecv, other, (world.rank - 1) % world.size)
                for work in dist.batch_isend_irecv(
                    [receive, dist.P2POp(dist.isend, whole, (world.rank + 1) % world.size)]
                ):
                    work.wait()

    def check(self) -> None:
        __tracebackhide__ = True
        rank, size = self._world.rank, self._world.size
        self._whole.fill_(rank + 1)
        self._part.fill_(rank + 1)
        self._other.fill_(-1)
        self()
        each, summed = list(range(1, size + 1)), [size * (size + 1) // 2]
        got, expected = {
            "all_reduce": (self._whole, summed),
            "all_gather": (self._whole, each),
            "reduce_scatter": (self._part, summed),
            "all_to_all": (self._other, each),
            "broadcast": (self._whole, [1]),
            "reduce": (self._whole, summed),
            "send_recv": (self._other, [(rank - 1) % size + 1]),
        }[self._op]
        got = got.view(len(expected), -1)
        wanted = torch.tensor(expected, dtype=got.dtype, device=got.device)[:, None].expand_as(got)
        if (self._op != "reduce" or rank == 0) and not torch.equal(got, wanted):
            check(got, wanted)
        self._whole.zero_()  # Repeated sums stay finite.

    def seconds(self) -> float:
        repeats = max(1, min(10, BYTES_A_SAMPLE // self.bytes))
        dist.barrier(self._group)
        if self._world.backend == "gloo":
            began = time.perf_counter()
            for _ in range(repeats):
                self()
            return (time.perf_counter() - began) / repeats
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(repeats):
            self()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / repeats


def rounds(world: World) -> Iterator[int]:
    """At least ROUNDS. On the CPU, where a noisy neighbour's spell lasts a second or two, also at least SECONDS."""
    end = time.monotonic() + SECONDS * (world.backend == "gloo")
    for number in itertools.count():
        dist.broadcast(more := torch.tensor([number < ROUNDS or time.monotonic() < end], device=world.device), 0)
        if not more.item():
            return
        yield number


def find_straggler(world: World, op: str, size: int, together: float) -> str | None:
    """In a collective every rank waits for the slowest, so all take as long. Alone, each shows its own pace."""
    alone, _ = dist.new_subgroups(1)
    exchange = Exchange(world, "all_reduce" if op == "send_recv" else op, size, alone)
    seconds = [0.0] * world.size
    dist.all_gather_object(seconds, statistics.median(exchange.seconds() for _ in range(ROUNDS)))
    slowest = max(range(world.size), key=seconds.__getitem__)
    usual = statistics.median(seconds[:slowest] + seconds[slowest + 1 :])
    if seconds[slowest] > 3 * usual and seconds[slowest] - usual > together / 4:
        return f"rank {slowest} takes {seconds[slowest] * 1e6:.0f} us alone, and the others {usual * 1e6:.0f} us"
    return None


# Watching costs microseconds a call, and is the harness's time, not the backend's.
@pytest.mark.bandwidth
@pytest.mark.ranks("all", exclusive=True, watch=False)
@pytest.mark.parametrize("op", BUS_FACTOR)
def test_sweep(world: World, op: str, record_property: Any) -> None:
    exchanges = {size: Exchange(world, op, size, world.group) for size in SIZES[world.backend]}
    for exchange in exchanges.values():  # Also the warm-up.
        exchange.check()
        exchange.seconds()
    samples: dict[int, list[float]] = {size: [] for size in exchanges}
    for _ in rounds(world):  # Round by round, so that a noisy moment costs each size one sample.
        for size, exchange in exchanges.items():
            samples[size].append(exchange.seconds())
    for size, exchange in exchanges.items():
        exchange.check()
        algbw = [exchange.bytes / seconds / 1e9 for seconds in samples[size]]
        world.record(f"time@{size}", [seconds * 1e6 for seconds in samples[size]], "us")
        world.record(f"algbw@{size}", algbw, "GB/s")
        world.record(f"busbw@{size}", [rate * BUS_FACTOR[op](world.size) for rate in algbw], "GB/s")
    smallest = min(samples)
    if straggler := find_straggler(world, op, smallest, statistics.median(samples[smallest])):
        record_property("straggler", straggler)
        warnings.warn(f"straggler in {op}: {straggler}", stacklevel=1)
