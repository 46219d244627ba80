"""What is known of one rank in one job."""

from __future__ import annotations

from dataclasses import dataclass, field

from harness.model.jobs import Phase
from harness.model.messages import Activity, Done, Failure, Skip


@dataclass
class Evidence:
    phase: Phase = "setup"
    activity: Activity = field(default_factory=Activity)
    failures: list[Failure] = field(default_factory=list)
    skip: Skip | None = None
    finished: bool = False  # Its main thread is through the job, and will issue nothing more.
    done: Done | None = None
    journal_behind: bool = False  # The ledger lacks some of what it did before this evidence.
    stopped: bool = False
    exit: int | None = None  # A negative number is a signal.
    aborted_for_a_peer: bool = False
    stack: str = ""
    stdout: str = ""
    stderr: str = ""

    @property
    def broken(self) -> bool:
        return bool(self.failures) or self.exit is not None

    @property
    def lost_a_peer(self) -> bool:
        """Whether its trouble only follows from the end of another rank."""
        return self.failures[0].lost_a_peer if self.failures else self.aborted_for_a_peer

    @property
    def has_threads(self) -> bool:
        return self.activity.has_threads
