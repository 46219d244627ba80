"""Runs many cases with random faults, checks every verdict, and watches the harness's own resources.

python ci/soak.py [--cases 2000] [--seed 0]
"""

from __future__ import annotations

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from faults import EXPECTED, SUITE, wrong

FAULT_SHARE = 0.25
PICKER = """
import json
PLAN = json.load(open("plan.json"))

def pytest_generate_tests(metafunc):
    turns = [turn for turn, name in enumerate(PLAN) if name.partition("[")[0] == metafunc.function.__name__]
    metafunc.fixturenames.append("turn")
    metafunc.parametrize("turn", turns)

def pytest_collection_modifyitems(items):
    def is_planned(item):
        params = getattr(item, "callspec", None) and item.callspec.params
        rest = [str(value) for key, value in params.items() if key != "turn"]
        turn = params["turn"]
        return isinstance(turn, int) and PLAN[turn] == item.originalname + "".join(f"[{value}]" for value in rest)

    items[:] = sorted(filter(is_planned, items), key=lambda item: item.callspec.params["turn"])
"""


def usage(process: psutil.Process) -> tuple[float, int, int]:
    return process.memory_info().rss / 2**20, process.num_fds(), process.num_threads()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    dice = random.Random(given.seed)
    weights = [1 / expected["within"] for expected in EXPECTED.values()]  # The quick faults come more often.
    plan = [
        dice.choices(list(EXPECTED), weights)[0] if dice.random() < FAULT_SHARE else "test_healthy[0]"
        for _ in range(given.cases)
    ]
    samples: dict[str, list[tuple[float, int, int]]] = {"controller": [], "supervisor": []}
    seen: set[psutil.Process] = set()
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        source = (SUITE / "test_faults.py").read_text()
        Path(folder, "test_faults.py").write_text(source.replace('"n", range(50)', '"n", [0]'))
        shutil.copy(SUITE / "pytest.ini", folder)
        Path(folder, "conftest.py").write_text(PICKER)
        Path(folder, "plan.json").write_text(json.dumps(plan))
        command = [sys.executable, "-m", "pytest", "-p", "no:randomly", "--harness-json=result.json"]
        run = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        while run.poll() is None:
            time.sleep(1)
            with suppress(psutil.Error, IndexError):
                seen.update(run.children(recursive=True))
                now = usage(run), usage(run.children()[0])
                for history, sample in zip(samples.values(), now, strict=True):
                    history.append(sample)
        result = json.loads(Path(folder, "result.json").read_text())
    bad = 0
    for name, case in zip(plan, result["cases"], strict=True):
        if fault := wrong(case | {"id": f"::{name}"}, result["backend"]):
            bad += 1
            print(f"WRONG {case['id']}: {fault}: {case.get('message')}")
    left = [process for process in seen if process.is_running()]
    faults = sum(name in EXPECTED for name in plan)
    print(
        f"{len(plan)} cases, {faults} faults, {time.monotonic() - began:.0f} s: {bad} wrong, {len(left)} processes left"
    )
    for who, history in samples.items():
        fifth = max(1, len(history) // 5)
        early, late = (
            [*map(statistics.median, zip(*part, strict=True))] for part in (history[:fifth], history[-fifth:])
        )
        print(f"{who}, first and last fifth: {early[0]:.0f} -> {late[0]:.0f} MiB, ", end="")
        print(f"{early[1]:.0f} -> {late[1]:.0f} descriptors, {early[2]:.0f} -> {late[2]:.0f} threads")
        # pytest keeps every report until the end, which is some KiB a case.
        bad += late[0] > early[0] + 30 * len(plan) / 1024 or late[1] > early[1] + 20 or late[2] > early[2] + 2
    return int(bool(bad or left))


if __name__ == "__main__":
    sys.exit(main())
