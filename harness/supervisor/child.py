"""One rank's process, as its supervisor holds it."""

from __future__ import annotations

import atexit
import dataclasses
import json
import os
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import psutil
import pytest
import torch

from harness import linux
from harness.rank.serve import Rank
from harness.rank.settings import seed_apart
from harness.seat import Descriptors, Seat
from harness.supervisor.output import Output
from harness.verdict.stacks import trim_stacks
from harness.wire import Wire


@dataclass
class Template:
    """What ranks are made from: the session that has collected, or how to collect again."""

    session: pytest.Session
    base: Path
    terminal: tuple[int, int]
    obstacle: str | None  # Why this process can't be forked.
    random_state: object | None  # Where a test module has seeded `random`.
    environ: dict[str, str]  # As it was before any conftest was imported.
    recipe: dict[str, Any]  # For rank.fresh.

    def __post_init__(self) -> None:
        self.items = {item.nodeid: item for item in self.session.items}


def _scratch_file(folder: Path) -> int:
    fd, path = tempfile.mkstemp(dir=folder)
    appending = os.open(path, os.O_RDWR | os.O_APPEND)
    os.close(fd)
    os.unlink(path)
    return appending


class Child:
    def __init__(self, crew: int, seat: Seat, fresh: bool, template: Template, leave: Callable[[], None]) -> None:
        """Start the rank. `leave` runs in the new process, to drop what belongs to the supervisor."""
        self.crew, self.rank = crew, seat.rank
        self.probing = self.mourned = False
        (control, their_control), (probe, their_probe) = socket.socketpair(), socket.socketpair()
        (out, their_out), (err, their_err) = os.pipe(), os.pipe()
        self.control, self.probe = Wire(control), Wire(probe)
        self.stdout, self.stderr = Output(out), Output(err)
        self._journal, self._stacks = _scratch_file(template.base), _scratch_file(template.base)
        self._journal_read = 0
        fds = Descriptors(their_control.detach(), their_probe.detach(), self._journal, self._stacks, *template.terminal)
        supervisor = os.getpid()
        self.pid = linux.fork()
        if self.pid == 0:
            try:
                leave()
                os.setpgid(0, 0)
                linux.die_with_parent(supervisor, signal.SIGKILL)
                linux.adopt_orphans()
                linux.wake_without_preempting()
                os.dup2(their_out, 1)
                os.dup2(their_err, 2)
                os.dup2(nothing := os.open(os.devnull, os.O_RDONLY), 0)
                for fd in (nothing, out, err, their_out, their_err, control.detach(), probe.detach()):
                    os.close(fd)
                (_exec if fresh else _carry_on)(seat, fds, template.base / f"crew{crew}-rank{seat.rank}", template)
            except BaseException:
                traceback.print_exc()
            finally:
                linux.exit_now(70)
        for fd in (their_out, their_err, fds.control, fds.probe):
            os.close(fd)

    def signal(self, sig: int) -> None:
        os.kill(self.pid, sig)  # It can't be gone: we have not reaped it.

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.signal(signal.SIGKILL)

    @property
    def stopped(self) -> bool:
        return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED

    @property
    def stack_size(self) -> int:
        return os.fstat(self._stacks).st_size

    def take_journal(self) -> str:
        data = os.pread(self._journal, os.fstat(self._journal).st_size - self._journal_read, self._journal_read)
        data = data[: data.rfind(b"\n") + 1]
        self._journal_read += len(data)
        return data.decode()

    def take_output(self) -> dict[str, str]:
        return {"stdout": self.stdout.take(), "stderr": self.stderr.take()}

    def stack(self) -> str:
        return trim_stacks(os.pread(self._stacks, 1 << 18, 0).decode(errors="replace"))

    def close(self) -> None:
        self.control.close()
        self.probe.close()
        for fd in (self.stdout.fd, self.stderr.fd, self._journal, self._stacks):
            os.close(fd)


def _carry_on(seat: Seat, fds: Descriptors, temp: Path, template: Template) -> NoReturn:
    atexit._clear()  # The handlers so far are the controller's.
    if "OMP_NUM_THREADS" not in template.environ:
        torch.set_num_threads(1)
    os.environ.update(seat.defaults | dict(os.environ) | seat.env)
    seed_apart(template.random_state)
    Rank(seat, fds, temp).serve(template.session, template.items)
    atexit._run_exitfuncs()
    linux.exit_now(0)


def _exec(seat: Seat, fds: Descriptors, temp: Path, template: Template) -> NoReturn:
    spec = _scratch_file(template.base)  # A file, since a command line has a limit.
    os.write(
        spec, json.dumps(template.recipe | {"seat": dataclasses.asdict(seat), "fds": fds, "temp": str(temp)}).encode()
    )
    os.lseek(spec, 0, os.SEEK_SET)
    for fd in (*fds, spec):
        os.set_inheritable(fd, True)
    os.chdir(template.session.config.invocation_params.dir)
    environ = seat.defaults | template.environ | seat.env
    os.execve(sys.executable, [sys.executable, "-m", "harness.rank.fresh", str(spec)], environ)
