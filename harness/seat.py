"""What a supervisor is told, and a rank knows, about that rank's place."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


@dataclass
class Seat:
    rank: int
    size: int
    backend: str
    gpu: int | None  # Its device index among the GPUs that `env` makes visible.
    env: dict[str, str]
    defaults: dict[str, str]  # More environment, for where the user has not set it.
    mode: str  # "group", "process" or "shared"; or "suite", for unmarked tests under torchrun
    init: bool
    watch: bool
    exclusive: bool
    files: list[str] | None  # What a new interpreter collects. None: all that the controller did.


class Descriptors(NamedTuple):
    """A rank's open files, beside its stdout and stderr."""

    control: int
    probe: int
    journal: int
    stacks: int
    terminal_in: int
    terminal_out: int
