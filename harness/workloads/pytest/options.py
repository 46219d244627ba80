"""Command-line options, their ini twins, and what the plugin keeps in pytest's stash."""

from __future__ import annotations

import argparse
import os
import random
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from harness.backends import CPU, GPU
from harness.workloads.pytest.marker import BACKENDS, ISOLATION
from harness.world import World

DEFAULT_TIMEOUT = 300.0
CONTROLLER = "harness-controller"  # Its name among pytest's plugins.
_CHOICES = {"backend": ("auto", *BACKENDS), "isolate": ISOLATION, "watch": ("on", "off")}


@dataclass
class Origin:
    """The process as it was before any conftest or test module was imported."""

    environ: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    random_state: object = field(default_factory=random.getstate)
    broken_collectors: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Settings:
    backend: str
    isolate: str
    timeout: float | None
    watch: bool
    strict: bool
    adopt: bool
    lock_dir: Path
    workers: int  # torchrun's world size, or 0 without torchrun.


ORIGIN = pytest.StashKey[Origin]()
SETTINGS = pytest.StashKey[Settings]()
WORLD = pytest.StashKey[World]()


def add(parser: pytest.Parser) -> None:
    group = parser.getgroup("harness", "tests on several ranks (harness)")

    def twins(name: str, help: str, metavar: str | None = None) -> None:
        metavar = "{" + ",".join(_CHOICES[name]) + "}" if name in _CHOICES else metavar
        if metavar:
            group.addoption(f"--harness-{name}", metavar=metavar, help=help)
        else:
            group.addoption(f"--harness-{name}", action="store_true", default=None, help=help)
        kind: Any = "string" if metavar else "bool"
        parser.addini(f"harness_{name.replace('-', '_')}", help, type=kind)

    twins("backend", f"The backend of cases that name none. Default: {GPU.name} with a GPU, else {CPU.name}.")
    twins("isolate", "The isolation of cases that name none. Default: group.")
    twins("timeout", f"The timeout of cases that name none. Default: {DEFAULT_TIMEOUT:g}.", "SECONDS")
    twins("watch", "Watch collectives for deadlocks, mismatches and leaks. Default: on.")
    twins("strict", "Fail the run if a case was skipped for lack of hardware, or shared a GPU.")
    twins("adopt", "Fork the ranks of MultiProcessTestCase classes from a warm process.")
    twins("lock-dir", "The folder of GPU leases. Runs that see the same folder take turns.", "DIR")
    group.addoption("--harness-pdb", metavar="RANK", type=int, help="Open pdb when this rank fails.")
    group.addoption("--harness-json", metavar="PATH", help="Write a result file, for `python -m harness compare`.")
    group.addoption("--harness-html", metavar="PATH", help="Write the results as one page.")
    group.addoption("--harness-profile", metavar="DIR", help="Write one Perfetto trace for each case.")
    # Options, so that xdist workers and new interpreters inherit them, and a test's own subprocesses don't.
    group.addoption("--harness-workers", type=int, default=0, help=argparse.SUPPRESS)
    group.addoption("--harness-in-rank", action="store_true", help=argparse.SUPPRESS)


def read(config: pytest.Config) -> Settings:
    def value(name: str) -> str:
        given = config.getoption(f"harness_{name}")
        return config.getini(f"harness_{name}") if given is None else given

    def refuse(name: str, wanted: str) -> pytest.UsageError:
        source = f"harness_{name}" if config.getoption(f"harness_{name}") is None else f"--harness-{name}"
        return pytest.UsageError(f"{source} takes {wanted}, not {value(name)!r}")

    def choice(name: str) -> str:
        chosen = value(name) or _CHOICES[name][0]
        if chosen not in _CHOICES[name]:
            raise refuse(name, "one of " + ", ".join(_CHOICES[name]))
        return chosen

    try:
        timeout = float(value("timeout")) if value("timeout") else None
    except ValueError:
        timeout = 0.0
    if timeout is not None and not timeout > 0:
        raise refuse("timeout", "a number of seconds above 0")
    if config.option.harness_pdb is not None:
        if config.option.harness_pdb < 0:
            raise pytest.UsageError("--harness-pdb takes a rank: 0, 1, ...")
        if config.getoption("numprocesses", None):
            raise pytest.UsageError("--harness-pdb needs the terminal, which xdist workers lack: drop -n")
    # Not TMPDIR: schedulers give each job its own, and leases must be seen by every job on the machine.
    shared_temp = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    lock_dir = value("lock_dir") or os.environ.get("HARNESS_LOCK_DIR") or f"{shared_temp}/harness-leases"
    return Settings(
        backend=choice("backend"),
        isolate=choice("isolate"),
        timeout=timeout,
        watch=choice("watch") == "on",
        strict=bool(value("strict")),
        adopt=bool(value("adopt")),
        lock_dir=config.invocation_params.dir / lock_dir,
        workers=config.option.harness_workers,
    )
