"""What the harness needs from the operating system, mostly in order to leave no process behind."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

# A real-time signal, so that a suite's own SIGUSR1 and SIGUSR2 handlers keep working.
STACK_SIGNAL = signal.SIGRTMIN + 7

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None)


def die_with_parent(parent: int, sig: signal.Signals) -> None:
    """Have the kernel send us `sig` when our parent ends, however it ends."""
    _libc.prctl(_PR_SET_PDEATHSIG, int(sig), 0, 0, 0)
    if os.getppid() != parent:
        os.kill(os.getpid(), sig)


def adopt_orphans() -> None:
    """Become the parent of any descendant that loses its own, so that a daemon can still be found."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def exit_under_way(pid: int) -> int | None:
    """The exit code of a process that is dying. One that holds a GPU can take seconds more to be reapable."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
    exiting = 4  # PF_EXITING, among the flags of field 9. Field 52 is the wait status.
    return os.waitstatus_to_exitcode(int(fields[49])) if int(fields[6]) & exiting and len(fields) > 49 else None


def scratch_file(folder: Path) -> int:
    """A file with no name, open for reading and appending."""
    fd, path = tempfile.mkstemp(dir=folder)
    appending = os.open(path, os.O_RDWR | os.O_APPEND)
    os.close(fd)
    os.unlink(path)
    return appending


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    _libc.fflush(None)


def fork() -> int:
    flush()
    with warnings.catch_warnings():
        # Python warns about any thread. Those that matter are looked for in supervisor.forkable.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def exit_now(status: int) -> NoReturn:
    """Exit without the interpreter's shutdown, which takes 1-2 s once torch is imported."""
    flush()
    os._exit(status)
