"""What is known of one rank in one case."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass, field

PHASES = ("setup", "call", "teardown")

# How gloo, NCCL and the store say that some other rank has gone.
_PEER_GONE = re.compile(
    r"Connection (closed|reset) by (remote )?peer|gloo.*(Broken pipe|Connection refused|Socket closed)"
    r"|remote process exited|ncclRemoteError|NCCL communicator was aborted|connectFullMesh failed"
    r"|Failed to recv, got 0 bytes|pair closure",
    re.IGNORECASE,
)


@dataclass
class Failure:
    phase: str
    message: str
    traceback: str | None = None  # None until the rank has formatted it.
    where: tuple[str, int] | None = None
    xfail: str | None = None  # The reason, where pytest takes this very exception as expected.


@dataclass
class Evidence:
    phase: str = "setup"
    failures: list[Failure] = field(default_factory=list)
    skip: str | None = None
    finished: bool = False  # It is through teardown, and will issue nothing more.
    exit: int | None = None  # A negative number is a signal.
    stopped: bool = False
    threads: bool = False  # It has another live thread of the user's.
    waiting: int | None = None  # The journal index of the operation that its main thread waits for.
    waiting_unseen: bool = False  # It is idle inside torch's C++, which waits for an operation that we can't see.
    line: str = ""  # The user's source line that it was last seen on.
    stack: str = ""
    stdout: str = ""
    stderr: str = ""

    @property
    def broken(self) -> bool:
        return bool(self.failures) or self.exit is not None

    @property
    def suffered(self) -> bool:
        """Whether its trouble is that of a rank whose peer has gone."""
        if self.failures:
            return _PEER_GONE.search(self.failures[0].message) is not None
        return self.exit == -signal.SIGABRT and _PEER_GONE.search(self.stderr[-4000:]) is not None
