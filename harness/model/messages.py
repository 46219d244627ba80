"""Every message between the controller, the supervisors and the ranks. Orders go down, and events come up."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from harness.model.hardware import Node
from harness.model.jobs import CrewSpec, Payload, Phase, Policy
from harness.model.ranks import RankSpec
from harness.model.results import Measurement


class Message(Struct, tag=True, omit_defaults=True):
    """On the wire, the name of its class says which message it is."""


# Orders that a supervisor passes on to each rank of a crew


class Prepare(Message):
    """End the last world, make the next one, and answer with Ready."""

    serial: int  # How many worlds this crew has had.
    port: int  # The store's.


class Run(Message):
    task: Payload
    policy: Policy
    shared_folder: str | None  # None where the crew spans nodes.


class Close(Message):
    """Clean up and exit."""


RankOrder = Prepare | Run | Close

# Orders that a supervisor carries out


class Start(Message):
    crew: CrewSpec
    ranks: list[RankSpec]  # Those on this node.
    startup: Payload


class Probe(Message):
    """The supervisor answers with each rank's Status, and the rank with its Activity."""


class Halt(Message):
    """Kill the ranks."""

    stacks: bool  # Have them dump their stacks first.


Order = RankOrder | Start | Probe | Halt


class ToCrew(Message):
    crew: int
    order: Order


class Preload(Message):
    """Import torch's compiler, so that later forks have it, and answer with Preloaded."""


class Quit(Message):
    status: int  # What every node exits with.


# Events that a rank sends


class Ready(Message):
    pass


class Failure(Message):
    """Sent at once, and again with its traceback, which can take a second to format."""

    phase: Phase
    message: str
    lost_a_peer: bool = False  # It only follows from the end of another rank.
    traceback: str | None = None
    where: tuple[str, int] | None = None
    expected: str | None = None  # The reason, where the workload expected this very exception.


class Retracted(Message):
    """The failure that still lacks its traceback has turned out not to be one."""


class Skip(Struct, frozen=True):
    phase: Phase
    reason: str
    where: tuple[str, int]


class Finished(Message):
    """The job's own code has ended, though its GPU may still be at work."""

    skip: Skip | None = None
    has_threads: bool = False  # Another thread of the user's is alive, and may yet issue collectives.


class Trace(Struct, frozen=True):
    events: list[dict[str, Any]]  # In Chrome's trace format, timed in microseconds of the wall clock.
    has_cuda: bool


class Done(Finished):
    """The rank's last word on a job."""

    report: Payload = None
    measurements: list[Measurement] = []
    trace: Trace | None = None
    needs_new_process: bool = False
    imported_compiler: bool = False


class Activity(Message):
    """What the rank's main thread is doing."""

    waiting: int | None = None  # The journal index of the operation that it waits for.
    waiting_unseen: bool = False  # It is idle inside torch's C++, which waits for an operation that we can't see.
    has_threads: bool = False
    line: str = ""  # The user's source line that it is on.


class Paused(Message):
    """The rank is in the debugger, or is waiting for its turn there."""


class Resumed(Message):
    pass


class CloseFailed(Message):
    traceback: str


RankEvent = Ready | Failure | Retracted | Finished | Done | Activity | Paused | Resumed | CloseFailed

# Events that a supervisor sees from outside a rank


class Status(Message):
    stopped: bool
    answered: bool  # It has answered the last probe.


class Halted(Message):
    stack: str


class Exited(Message):
    code: int  # A negative number is a signal.
    stack: str


class Reaped(Message):
    """The process is gone, and holds no GPU."""


Event = RankEvent | Status | Halted | Exited | Reaped


class Report(Message):
    """News of one rank: what it has written since the last report, and then perhaps an event."""

    crew: int
    rank: int
    event: Event | None = None
    journal: bytes = b""
    journal_behind: bool = False  # Some of the journal up to the latest event is still to come.
    stdout: str = ""
    stderr: str = ""


class Preloaded(Message):
    pass


# Between the controller and another node, before that node has a supervisor


class Join(Message):
    token: str
    node: int


class Introduce(Message):
    """Asks for Hello or Bye. Hello is large, so it is only sent once the controller is there to read it."""


class Hello(Message):
    node: Node
    jobs: dict[str, str]  # The name and a fingerprint of each job that this node has loaded.


class Bye(Message):
    """The node won't serve."""

    why: str


class Lease(Message):
    """Lease these GPUs for the whole run, and start the supervisor. Answered by Leased, perhaps after Waiting."""

    gpus: list[str]


class Waiting(Message):
    pass


class Leased(Message):
    pass


ToNode = ToCrew | Preload | Quit | Introduce | Lease
FromNode = Report | Preloaded | Join | Hello | Bye | Waiting | Leased
