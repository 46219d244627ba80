"""What this workload sends through the engine, and what it attaches to pytest's reports."""

from __future__ import annotations

from typing import Any

import msgspec
import pytest
from msgspec import Struct

from harness.model.results import CaseResult, Stack
from harness.verdict.expected import Xfail


class Coverage(Struct):
    source: list[str] | None
    branch: bool | None
    config_file: str


class Recipe(Struct):
    """How a new interpreter collects the same tests, and does nothing else that was asked of this run."""

    args: list[str]
    overrides: dict[str, Any]  # Values for pytest's options.
    coverage: Coverage | None
    broken_collectors: list[str]  # The controller has reported these already.
    path: list[str]
    argv: list[str]


class Startup(Struct):
    files: list[str] | None  # What a new interpreter collects. None stands for all that the controller did.


class Task(Struct):
    nodeid: str
    next_nodeid: str | None  # The test to keep wider-scoped fixtures for.
    fingerprint: str | None  # Of its parameters. None where the rank has the controller's very objects.


class RecordedWarning(Struct, frozen=True):
    text: str
    category: str
    file: str
    line: int


class RankReport(Struct, omit_defaults=True):
    """What pytest has to say of a test in one rank, beside its failures and its skip."""

    xfail: Xfail | None = None
    durations: dict[str, float] = {}
    sections: list[tuple[str, str]] = []
    properties: list[tuple[Any, Any]] = []
    warnings: list[RecordedWarning] = []
    stop: str | None = None  # The reason given to pytest.exit.


class RunFacts(Struct):
    backend: str
    nodes: list[Stack]
    shares_gpu: bool
    obstacle: str | None  # Why ranks can't be forked.


class Facts(Struct, omit_defaults=True):
    """Goes with the report of the deciding phase, so that it also reaches xdist's master."""

    case: CaseResult
    fixed: list[str] = []  # The titles of known bugs that it no longer has.
    profiled_without_cuda: bool = False
    run: RunFacts | None = None  # Only with a controller's first case.


def attach(report: pytest.TestReport, facts: Facts) -> None:
    vars(report)["harness"] = msgspec.to_builtins(facts, enc_hook=str)  # xdist sends only plain values.


def facts_of(report: pytest.TestReport) -> Facts | None:
    return msgspec.convert(report.harness, Facts) if hasattr(report, "harness") else None
