"""The result file, format 1. docs/results.md says what each field holds, and every later release must read it."""

from __future__ import annotations

import sys
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct, field

FORMAT = 1
CaseVerdict = Literal["passed", "failed", "skipped", "xfailed", "xpassed", "upstream_bug"]
VERDICTS: tuple[CaseVerdict, ...] = get_args(CaseVerdict)
Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
TitledTexts = list[tuple[str, str]]


class Stack(Struct, kw_only=True):
    """One node's versions, hardware and settings."""

    name: str = ""
    torch: str | None = None
    cuda: str | None = None
    gpu_backend: str | None = field(default=None, name="nccl")  # Its version, where torch is built with it.
    driver: str | None = None
    python: str | None = None
    cpu: str | None = None
    gpus: list[str]
    settings: dict[str, str]


class Measurement(Struct, kw_only=True):
    name: str
    unit: str
    rank: int | None = None
    samples: Annotated[list[Finite], Meta(min_length=1)]


class KnownBug(Struct, frozen=True):
    title: str
    link: str


class CaseResult(Struct, omit_defaults=True):
    id: str
    verdict: CaseVerdict
    duration: Finite | None = None  # None for a file that could not be collected.
    ranks: int = 0
    backend: str | None = None
    message: str = ""
    culprits: list[int] = []
    params: dict[str, str] = {}
    shares_gpu: bool = False
    lacks_hardware: bool = False
    unwatched: str | None = None
    bug: KnownBug | None = None
    measurements: list[Measurement] = []
    evidence: TitledTexts = []
    output: TitledTexts = []
    properties: TitledTexts = []

    def __post_init__(self) -> None:
        if self.verdict == "upstream_bug" and self.bug is None:
            raise ValueError("An upstream bug lacks the field `bug`")


class Result(Struct, kw_only=True):
    format: int = FORMAT
    harness: str = ""
    started: str = ""
    backend: str | None = None
    nodes: list[Stack]
    cases: list[CaseResult]
    complete: bool
    exit_status: int | None = None
