"""Times the harness and its peers in turn, and prints medians and ratios.

2 ranks, one checked all_reduce a test, all fault detection on, wall time of the whole process.
"""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable

import torch
from timing import OURS, OURS_BY_TORCHRUN, PYTEST, TORCHRUN, marked, run

GPUS = torch.cuda.device_count()
PEER = f"""
BACKEND = "{"nccl" if GPUS else "gloo"}"

def place(rank):
    if {GPUS} == 1:  # As the harness does, so that NCCL takes two ranks on one GPU.
        os.environ.update(NCCL_HOSTID=f"rank{{rank}}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    if {GPUS}:
        torch.cuda.set_device(rank % {GPUS or 1})
    return "cuda" if {GPUS} else "cpu"
"""
CONTINUOUS = """
from torch.testing._internal.common_distributed import MultiProcContinuousTest

class TestIt(MultiProcContinuousTest):
    world_size = 2

    @classmethod
    def backend_str(cls):
        return BACKEND

    @classmethod
    def _init_pg(cls, rank, world_size, rdvz_file):
        cls.where = place(rank)
        super()._init_pg(rank, world_size, rdvz_file)

for n in range(COUNT):
    setattr(TestIt, f"test_{n}", lambda self: check(self.where))
"""
MULTI_PROCESS = """
from torch.testing._internal.common_distributed import MultiProcessTestCase

class TestIt(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

def one(self):
    device = place(self.rank)
    dist.init_process_group(BACKEND, store=dist.FileStore(self.file_name, 2), rank=self.rank, world_size=2)
    check(device)

for n in range(COUNT):
    setattr(TestIt, f"test_{n}", one)
"""
BY_HAND = """
RANK = int(os.environ["RANK"])
STORE = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))

@pytest.fixture(scope="{scope}")
def device(request):
    where = place(RANK)
    dist.init_process_group(BACKEND, store=dist.PrefixStore(request.node.name, STORE), rank=RANK, world_size=2)
    yield where
    dist.destroy_process_group()

@many
def test_it(device, n):
    check(device)
"""
SUITES = {
    "default": (OURS, marked()),
    "process": (OURS, marked('2, isolate="process"')),
    "shared": (OURS, marked('2, isolate="shared"')),
    "default, by torchrun": (OURS_BY_TORCHRUN, marked()),
    "shared, by torchrun": (OURS_BY_TORCHRUN, marked('2, isolate="shared"')),
    "--harness-adopt": ([*OURS, "--harness-adopt"], PEER + MULTI_PROCESS),
    "MultiProcContinuousTest": (PYTEST, PEER + CONTINUOUS),
    "MultiProcessTestCase": (PYTEST, PEER + MULTI_PROCESS),
    "torchrun -m pytest, a group a test": ([*TORCHRUN, "pytest"], PEER + BY_HAND.format(scope="function")),
    "torchrun -m pytest, one group": ([*TORCHRUN, "pytest"], PEER + BY_HAND.format(scope="session")),
}
# Ours and its test counts, the peer and its counts, and the target ratio on gloo and on NCCL.
# Two counts ask for the slope between them.
ROWS: list[tuple[str, tuple[int, ...], str, tuple[int, ...], tuple[float, float] | None]] = [
    ("default", (200,), "MultiProcContinuousTest", (200,), (3, 2)),
    (
        "default",
        (200, 600 if GPUS else 1200),
        "torchrun -m pytest, a group a test",
        (5, 25) if GPUS else (20, 320),
        (4, 10),
    ),
    ("process", (5, 35) if GPUS else (10, 110), "MultiProcessTestCase", (1, 3), (50, 20)),
    ("shared", (200,), "torchrun -m pytest, one group", (200,), (1.5, 2)),
    ("shared, by torchrun", (200,), "torchrun -m pytest, one group", (200,), (1 / 1.15, 1 / 1.15)),
    ("default, by torchrun", (200,), "MultiProcContinuousTest", (200,), None),
    ("--harness-adopt", (1, 11) if GPUS else (1, 41), "MultiProcessTestCase", (1, 3), (10, 10)),
]


def figure(seconds: Callable[[str, int], float], suite: str, counts: tuple[int, ...]) -> float:
    if len(counts) == 1:
        return seconds(suite, counts[0])
    return (seconds(suite, counts[1]) - seconds(suite, counts[0])) / (counts[1] - counts[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", type=int, nargs="+", default=range(1, len(ROWS) + 1), help="counted from 1")
    given = parser.parse_args()
    rows = [ROWS[number - 1] for number in given.rows]
    samples: dict[tuple[int, int], list[float]] = {}
    for _ in range(given.repeats):
        seconds = functools.cache(lambda suite, count: run(*SUITES[suite], count).seconds)
        for index, (ours, our_counts, peer, peer_counts, _) in enumerate(rows):
            samples.setdefault((index, 0), []).append(figure(seconds, ours, our_counts))
            samples.setdefault((index, 1), []).append(figure(seconds, peer, peer_counts))
    print(f"torch {torch.__version__}, {'NCCL' if GPUS else 'gloo'}, medians of {given.repeats}\n")
    print("| ours | time | peer | time | ratio | target |\n| --- | --- | --- | --- | --- | --- |")
    for index, (ours, counts, peer, _, targets) in enumerate(rows):
        mine, theirs = (statistics.median(samples[index, side]) for side in (0, 1))
        what = f"{counts[0]} tests" if len(counts) == 1 else "per test"
        times = [f"{value:.2f} s" if value >= 1 else f"{value * 1000:.1f} ms" for value in (mine, theirs)]
        target = f"{targets[bool(GPUS)]:.3g}x" if targets else ""
        print(f"| {ours}, {what} | {times[0]} | {peer} | {times[1]} | {theirs / mine:.2f}x | {target} |")


if __name__ == "__main__":
    main()
