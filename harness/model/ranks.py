"""All that a new process is given to become a rank, however it was started."""

from __future__ import annotations

from msgspec import Struct

from harness.model.jobs import CrewSpec, Payload


class RankSpec(Struct, frozen=True):
    """What sets one rank apart from the others in its crew."""

    rank: int
    gpu: int | None  # Its device index among the GPUs that `env` makes visible.
    env: dict[str, str]
    defaults: dict[str, str]  # More environment, for where the user has not set it.


class Descriptors(Struct, frozen=True):
    """A rank's open files, beside its stdout and stderr."""

    control: int
    probe: int
    journal: int
    stacks: int
    terminal_in: int
    terminal_out: int


class Handover(Struct, frozen=True):
    crew: CrewSpec
    spec: RankSpec
    fds: Descriptors
    folder: str  # For this rank's temporary files. The folder above it is common to the node's ranks.
    recipe: Payload  # The workload's.
    startup: Payload  # The job's.
