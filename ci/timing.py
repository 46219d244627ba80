"""What the benchmarks share: writing a suite, and timing whole processes that must pass it."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

PYTEST = [sys.executable, "-m", "pytest"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m"]
OURS = [*PYTEST, "-p", "harness.plugin"]
OURS_BY_TORCHRUN = [*TORCHRUN, "harness"]

HEAD = """
import os, time, pytest, torch, torch.distributed as dist
COUNT = int(os.environ["COUNT"])
many = pytest.mark.parametrize("n", range(COUNT))

def check(device):
    x = torch.ones(4, device=device)
    dist.all_reduce(x)
    assert x[0].item() == dist.get_world_size()
"""


def marked(marker: str = "2", body: str = "check(world.device)") -> str:
    return f"\n@pytest.mark.ranks({marker})\n@many\ndef test_it(world, n):\n    {body}\n"


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mib: float  # Of the largest process.
    output: str


def run(command: list[str], source: str, count: int, head: str = HEAD, may_fail: bool = False, **env: str) -> Run:
    """Other plugins are off for everyone, so that each side loads only what it needs."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        Path(folder, "test_it.py").write_text(head + source)
        Path(folder, "pytest.ini").touch()
        environ = os.environ | {"COUNT": str(count), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | env
        environ.pop("PYTHONDONTWRITEBYTECODE", None)
        began = time.perf_counter()
        process = subprocess.Popen([*command, "-q", "test_it.py"], cwd=folder, env=environ, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, status
        log.seek(0)
        output = log.read()
    if (status and not may_fail) or not re.search(r"\d+ passed", output):
        sys.exit(f"{' '.join(command)} failed:\n{output[-4000:]}")
    return Run(seconds, usage.ru_maxrss / 1024, output)
