"""What a supervisor needs from a workload to turn a process into a rank."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness.model.jobs import CrewSpec, Payload
from harness.rank.loop import Rank


@dataclass(frozen=True, kw_only=True)
class Workload:
    # A workload can always be loaded from data alone: a new process calls `main(handover)` in the module named
    # `entry`, and that loads the user's code as `recipe` says, makes a Rank and serves.
    entry: str
    recipe: Payload
    directory: Path  # Where the run was started.
    environ: dict[str, str]  # As it was before any of the user's code was imported.
    # Serves in a fork of the process that has already loaded the user's code. None if that can't be forked.
    serve_in_fork: Callable[[Rank], None] | None = None
    preload_compiler: bool = False  # Forks are expected to use torch's compiler.
    random_state: object | None = None  # Where the user's code has seeded `random`.

    scratch: Path  # A folder for this run's temporary files.
    terminal: tuple[int, int]  # The user's stdin and stdout, for the debugger. The supervisor takes them over.
    live_output: bool = False  # Ranks' output is shown as it comes, and is not cut.

    def forks(self, spec: CrewSpec) -> bool:
        return self.serve_in_fork is not None and not spec.needs_new_interpreter
