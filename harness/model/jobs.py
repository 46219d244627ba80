"""What the engine is asked to run, and what is expected of it."""

from __future__ import annotations

from typing import Any, Literal, get_args

from msgspec import Struct

# One of a workload's own structs. The engine only carries it, and the workload checks it with msgspec.convert.
Payload = Any
# With "none", ranks run as under torchrun: they see all GPUs and make their own group, and nothing is put back.
Isolation = Literal["group", "process", "shared", "none"]
Phase = Literal["setup", "call", "teardown"]
PHASES: tuple[Phase, ...] = get_args(Phase)


class CrewSpec(Struct, frozen=True):
    """The ranks that a job needs. Jobs with equal specs can run on the same crew."""

    size: int
    backend: str
    isolate: Isolation = "group"
    init: bool = True  # The harness makes the default process group.
    watch: bool = True  # Collectives are written to the journal.
    env: tuple[tuple[tuple[str, str], ...], ...] = ()  # More environment for each rank, or () for none.
    uses_gpus: bool = False
    one_node: bool = False
    exclusive: bool = False  # No other ranks of ours may be on its GPUs.

    @property
    def keeps_world(self) -> bool:
        """Whether the process groups of one job live on into the next."""
        return self.isolate in ("shared", "none")

    @property
    def needs_new_interpreter(self) -> bool:
        """Whether the environment must be in place before anything is imported."""
        return self.isolate == "none" or bool(self.env)


class Policy(Struct, frozen=True):
    """What a job's ranks may do without failing it."""

    timeout: float = float("inf")
    may_stop: bool = False  # A rank may be stopped by a signal.
    may_abandon: bool = False  # A rank may end the job with work still in flight.


class Job(Struct, frozen=True):
    """One thing to run on a crew, for one verdict."""

    id: int  # Unique in the run.
    name: str
    crew: CrewSpec
    policy: Policy = Policy()
    memory: int = 0  # The free GPU memory that each rank needs, in bytes.
    keeps_state: bool = False  # It leaves something in its ranks for later jobs, which closing them cleans up.
    startup: Payload = None  # What a new interpreter must load to run the jobs with this spec.

    @property
    def single_use(self) -> bool:
        """Whether its ranks end with it. Abandoned work leaves them in no known state."""
        return self.crew.isolate == "process" or self.policy.may_abandon
