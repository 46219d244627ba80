"""Starts and ends the supervisor's own process."""

from __future__ import annotations

import gc
import os
import resource
import signal
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from harness import linux
from harness.model.messages import FromNode, ToNode
from harness.supervisor.loop import Supervisor
from harness.supervisor.workload import Workload
from harness.wire import Wire

LOST = 70  # The exit status of a supervisor that was not told one by the controller.
_STOP_WAIT = 30.0


def start(workload: Workload, wire: Wire[ToNode, FromNode], others: Iterable[Wire[Any, Any]] = ()) -> int:
    """Fork it, and return its process id. It takes `wire` from the caller, and closes its copies of `others`."""
    # This spares every process a walk over torch's million objects at each full collection, and the page copies.
    gc.freeze()
    parent = os.getpid()
    if pid := linux.fork():
        wire.close()
        for fd in workload.terminal:
            os.close(fd)
        return pid
    status = None
    try:
        for other in others:
            other.close()
        os.setsid()  # Out of reach of Ctrl-C and of torchrun's killpg, so that it lives to clean up.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        linux.die_with_parent(parent, signal.SIGTERM)
        with suppress(ValueError):  # A rank takes six descriptors here, and a socket for each peer in each group.
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        status = Supervisor(wire, workload).run()
    except Exception:
        traceback.print_exc()
    finally:
        linux.exit_now(LOST if status is None else status)


def wait(pid: int) -> int | None:
    """The status that the controller told the supervisor to quit with. None if it ended in another way."""
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return None if status < 0 or status == LOST else status


def stop(pid: int) -> None:
    """Have it kill its ranks and end. This uses signals, since it may be too busy to read a message, or stopped."""
    os.kill(pid, signal.SIGTERM)
    os.kill(pid, signal.SIGCONT)
    deadline = time.monotonic() + _STOP_WAIT
    while not os.waitpid(pid, os.WNOHANG)[0]:
        if time.monotonic() > deadline:
            os.kill(pid, signal.SIGKILL)  # The kernel then kills its ranks.
        time.sleep(0.0005)
