"""Runs the harness as a user would: in a process of its own, on a project in a folder of its own."""

import json
import os
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent
PYTEST = [sys.executable, "-m", "pytest"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
DOORS = {"pytest": PYTEST, "torchrun": [*TORCHRUN, "--standalone", "--nproc-per-node=2", "-m", "harness"]}
IMPORTS = "import os, signal, subprocess, sys, time, pytest, torch, torch.distributed as dist\n"


@dataclass
class Run:
    status: int
    output: str
    result: dict | None

    @property
    def cases(self):
        assert self.result, self.output
        return {case["id"].partition("::")[2]: case for case in self.result["cases"]}

    @property
    def verdicts(self):
        return {name: case["verdict"] for name, case in self.cases.items()}

    def check_passed(self, count):
        assert (self.status, list(self.verdicts.values())) == (0, ["passed"] * count), self.output


class Project:
    def __init__(self, path):
        self.path = path
        self.started = []
        self.write("pytest.ini", "[pytest]")

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(textwrap.dedent(text))

    def tests(self, text, name="test_it.py"):
        self.write(name, IMPORTS + textwrap.dedent(text))

    def environ(self, **more):
        plain = {"PYTEST_ADDOPTS": "-p no:randomly", "HARNESS_LOCK_DIR": str(self.path / "leases"), "COLUMNS": "200"}
        return {**os.environ, **plain, "PYTHONPATH": str(self.path), **more}

    def start(self, *args, door="pytest", name="run", **env):
        command = [*(DOORS[door] if isinstance(door, str) else door), *map(str, args), f"--harness-json={name}.json"]
        (self.path / f"{name}.json").unlink(missing_ok=True)
        with open(self.path / f"{name}.log", "w") as log:
            process = subprocess.Popen(
                command, cwd=self.path, env=self.environ(**env), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        process.name = name
        self.started.append(process)
        return process

    def finish(self, process):
        status, written = process.wait(400), self.path / f"{process.name}.json"
        output = (self.path / f"{process.name}.log").read_text(errors="replace")
        return Run(status, output, json.loads(written.read_text()) if written.exists() else None)

    def run(self, *args, **options):
        return self.finish(self.start(*args, **options))

    def lines(self, name):
        return (self.path / name).read_text().splitlines() if (self.path / name).exists() else []


@pytest.fixture
def project(tmp_path):
    yield (project := Project(tmp_path))
    for process in project.started:
        process.kill()
        process.wait()


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def alive(pids):
    def running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [pid for pid in map(int, pids) if running(pid)]
