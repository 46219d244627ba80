"""One rank's process, as its supervisor holds it."""

from __future__ import annotations

import os
import signal
import socket
import traceback
from collections.abc import Callable
from contextlib import suppress

import psutil

from harness import backends, linux
from harness.model.messages import Probe, RankEvent, RankOrder, Start
from harness.model.ranks import Descriptors, Handover, RankSpec
from harness.supervisor.output import Output
from harness.supervisor.spawn import become_rank
from harness.supervisor.workload import Workload
from harness.verdict.stacks import trim_stacks
from harness.wire import Wire

RankWire = Wire[RankEvent, RankOrder | Probe]


class Child:
    def __init__(self, crew: int, start: Start, spec: RankSpec, workload: Workload, leave: Callable[[], None]) -> None:
        """Start the rank. `leave` runs in the new process, to drop what belongs to the supervisor."""
        self.crew, self.rank = crew, spec.rank
        self.probing = False  # It has yet to answer a probe.
        self.end_reported = False  # It has been halted or has exited, and the controller has been told.
        (control, their_control), (probe, their_probe) = socket.socketpair(), socket.socketpair()
        (out, their_out), (err, their_err) = os.pipe(), os.pipe()
        self.control: RankWire = Wire(control, RankEvent)
        self.probe: RankWire = Wire(probe, RankEvent)
        self.stdout, self.stderr = Output(out), Output(err)
        self._journal, self._stacks = linux.scratch_file(workload.scratch), linux.scratch_file(workload.scratch)
        self._journal_sent = self._journal_due = 0
        fds = Descriptors(their_control.detach(), their_probe.detach(), self._journal, self._stacks, *workload.terminal)
        folder = str(workload.scratch / f"crew{crew}-rank{spec.rank}")
        supervisor = os.getpid()
        self.pid = linux.fork()
        if self.pid == 0:
            try:
                leave()
                os.setpgid(0, 0)
                linux.die_with_parent(supervisor, signal.SIGKILL)
                linux.adopt_orphans()
                for backend in backends.ALL:
                    backend.tune_process()
                os.dup2(their_out, 1)
                os.dup2(their_err, 2)
                os.dup2(nothing := os.open(os.devnull, os.O_RDONLY), 0)
                for fd in (nothing, out, err, their_out, their_err, control.detach(), probe.detach()):
                    os.close(fd)
                become_rank(Handover(start.crew, spec, fds, folder, workload.recipe, start.startup), workload)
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

    def mark_journal(self) -> None:
        """Make all that the rank has written so far due to be sent."""
        self._journal_due = max(self._journal_due, os.fstat(self._journal).st_size)

    @property
    def journal_unsent(self) -> int:
        return self._journal_due - self._journal_sent

    def take_journal(self, most: int) -> bytes:
        start, count = self._journal_sent, min(most, self.journal_unsent)
        self._journal_sent += count
        return os.pread(self._journal, count, start)

    @property
    def stack_size(self) -> int:
        return os.fstat(self._stacks).st_size

    def stack(self) -> str:
        return trim_stacks(os.pread(self._stacks, 1 << 18, 0).decode(errors="replace"))

    def close(self) -> None:
        self.control.close()
        self.probe.close()
        for fd in (self.stdout.fd, self.stderr.fd, self._journal, self._stacks):
            os.close(fd)
