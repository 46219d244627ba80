"""Times the harness away from the benchmark's centre: few and many tests, many ranks, failures, heavy modules."""

from __future__ import annotations

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from timing import OURS, OURS_BY_TORCHRUN, PYTEST, marked, run

from harness.model.journal import Call, Define, Issue
from harness.model.messages import Activity, Failure
from harness.verdict.diagnose import diagnose
from harness.verdict.evidence import Evidence
from harness.verdict.ledger import Ledger
from harness.verdict.merge import merge

MODELS = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

def train(world, fsdp):
    model = torch.nn.Linear(8, 8).to(world.device)
    if fsdp:
        fully_shard(model, mesh=init_device_mesh(world.device.type, (2,)))
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    model(torch.ones(8, device=world.device)).sum().backward()
"""
LOOP = """
@pytest.mark.ranks(2, timeout=3000)
def test_it(world):
    x, began = torch.zeros(4, device=world.device), time.perf_counter()
    for _ in range(COUNT):
        dist.all_reduce(x)
    assert x[0].item() == 0
    print("each", (time.perf_counter() - began) / COUNT * 1e6)
"""


def both_doors(source: str, count: int, *args: str, may_fail: bool = False) -> str:
    one, other = (run([*door, *args], source, count, may_fail=may_fail) for door in (OURS, OURS_BY_TORCHRUN))
    return f"{one.seconds:.1f} s ({one.peak_mib:.0f} MiB); by torchrun {other.seconds:.1f} s"


def watching(count: int) -> str:
    runs = [run([*OURS, "-s", f"--harness-watch={watch}"], LOOP, count) for watch in ("off", "on") * 3]
    each = [float(re.findall(r"each ([\d.]+)", one.output)[0]) for one in runs]
    off, on = statistics.median(each[::2]), statistics.median(each[1::2])
    return (
        f"{off:.0f} us off, {on:.0f} us on ({on / off - 1:+.0%}); {runs[0].peak_mib:.0f} and {runs[1].peak_mib:.0f} MiB"
    )


def unmarked() -> str:
    pairs = [[run(command, "def test_it(): pass", 1, head="").seconds for command in (PYTEST, OURS)] for _ in range(15)]
    return f"{1000 * statistics.median(ours - plain for plain, ours in pairs):+.0f} ms"


def simulated(size: int = 1024) -> str:
    began, ledger = time.perf_counter(), Ledger()
    for rank in range(size):
        barrier, ring = (
            Call("barrier", "0", f"0-{size - 1}"),
            Call("recv", "0", f"0-{size - 1}", peer=(rank + 1) % size),
        )
        ledger.feed(rank, [Define(0, barrier), *(Issue(0, n) for n in range(20)), Define(1, ring), Issue(1, 20)])
    ranks = [Evidence(activity=Activity(waiting=20), stack=f"stack {rank}") for rank in range(size)]
    assert merge(ranks, diagnose(ledger, ranks)).headline.startswith("deadlock")
    merge([Evidence(failures=[Failure("call", f"error {rank}", traceback="...")]) for rank in range(size)])
    return f"{time.perf_counter() - began:.2f} s"


def comparing(count: int = 50_000) -> str:
    case = {"verdict": "passed", "duration": 0.01, "ranks": 2, "backend": "gloo", "params": {"op": "a", "dtype": "b"}}
    cases = [case | {"id": f"collectives/test_forms.py::test_values[{n}]"} for n in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "r.json")).write_text(
            json.dumps({"format": 1, "nodes": [], "complete": True, "cases": cases})
        )
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "harness", "compare", path, path], check=True, capture_output=True)
    return f"{time.perf_counter() - began:.2f} s"


SLEEPY = marked(body="time.sleep(0.1); check(world.device)")
SCENARIOS: dict[str, Callable[[], str]] = {
    "1 test": lambda: both_doors(marked(), 1),
    "500 tests": lambda: both_doors(marked(), 500),
    "5,000 tests": lambda: both_doors(marked(), 5000),
    "100 tests at 8 ranks": lambda: both_doors(marked("8"), 100),
    "20 tests at 32 ranks": lambda: both_doors(marked("32"), 20),
    "200 tests at 2 and 4 ranks in turn": lambda: both_doors(marked("2, 4"), 100),
    "20 process tests, 5 s import": lambda: both_doors("time.sleep(5)\n" + marked('2, isolate="process"'), 20),
    "50 DDP tests": lambda: both_doors(MODELS + marked(body="train(world, False)"), 50),
    "50 FSDP2 tests": lambda: both_doors(MODELS + marked(body="train(world, True)"), 50),
    "100 tests, every second one failing": lambda: both_doors(
        marked(body="assert n % 2 or world.rank == 0; check(world.device)"), 100, may_fail=True
    ),
    "gloo, 200 tests of 0.1 s, serial": lambda: both_doors(SLEEPY, 200, "--harness-backend=gloo"),
    "gloo, 200 tests of 0.1 s, -n 4": lambda: both_doors(
        SLEEPY, 200, "--harness-backend=gloo", "-p", "xdist.plugin", "-n4"
    ),
    "a small all_reduce, in a loop of 100,000": lambda: watching(100_000),
    "the plugin, with no marked test": unmarked,
    "merging and diagnosing 1,024 ranks": simulated,
    "comparing 50,000 cases": comparing,
}

if __name__ == "__main__":
    for name, scenario in SCENARIOS.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            print(f"| {name} | {scenario()} |", flush=True)
