"""A rank's life: prepare, run a job, and again, until it is told to close."""

from __future__ import annotations

import faulthandler
import io
import os
import socket
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from harness import backends, linux
from harness.backends import cuda
from harness.model import messages as m
from harness.model.jobs import Payload, Phase, Policy
from harness.model.journal import Enter, Fail
from harness.model.ranks import Handover
from harness.model.results import Measurement
from harness.observe.tap import Tap
from harness.private import torch as private
from harness.rank import probe
from harness.rank.debugger import Debugger
from harness.rank.groups import Groups
from harness.rank.isolation import Isolation
from harness.rank.profiler import Profiler
from harness.wire import Wire
from harness.world import World

_LONGEST_TEXT = 1 << 18


@dataclass(frozen=True)
class Ending:
    """How a task ended, apart from its failures, which are told to the rank as they happen."""

    report: Payload = None
    skip: m.Skip | None = None
    needs_new_process: bool = False


class Runner(Protocol):
    """A workload's part in a rank."""

    def run(self, task: Payload) -> Ending:
        """An exception from here fails the job."""

    def close(self) -> None:
        """Clean up what was kept for later jobs."""


class Rank:
    def __init__(self, handover: Handover) -> None:
        """Do what must come before any of the user's code runs in this process."""
        crew, spec, fds = handover.crew, handover.spec, handover.fds
        self.crew, self.folder = crew, Path(handover.folder)
        on_gpu = spec.gpu is not None and backends.BY_NAME[crew.backend].needs_gpu
        self.world = World(spec.rank, crew.size, crew.backend, torch.device(f"cuda:{spec.gpu}" if on_gpu else "cpu"))
        self.isolation = Isolation(crew.keeps_world) if crew.isolate in ("group", "shared") else None
        self._wire = Wire[m.RankOrder, m.RankEvent](socket.socket(fileno=fds.control), m.RankOrder)
        self.send = self._wire.send
        self.debugger = Debugger(spec.rank, self.send, fds, self.folder.parent)
        self._groups = Groups(crew, spec, self.world.device)
        self._stacks = fds.stacks
        self._failures: list[str] = []  # The messages of those in this job.
        self._tap = Tap(fds.journal, spec.rank, crew.size)
        if crew.watch:
            self._tap.install()
        if not crew.init:
            private.give_each_init_clean_keys()
        private.note_symmetric_memory()
        probe.start(Wire(socket.socket(fileno=fds.probe), m.Probe), self._tap)
        self._dump_stacks_on_signals()

    # For the workload to say how a job goes

    def enter(self, phase: Phase) -> None:
        self._tap.note(Enter(phase))

    def fail(
        self, phase: Phase, message: str, error: BaseException | None = None, text: str | None = None
    ) -> m.Failure:
        """Tell of a failure now, since cleaning up may wait for ever on a peer.

        Without `text`, send the returned failure again once it has its traceback, or else send Retracted.
        """
        # The backends raise RuntimeError, so an OSError with the same words comes from the user's own connection.
        lost_a_peer = not isinstance(error, OSError) and backends.says_peer_is_lost(message)
        failure = m.Failure(phase, clip(message), lost_a_peer, None if text is None else clip(text))
        self._failures.append(failure.message)
        self._tap.note(Fail())
        self.send(failure)
        return failure

    def fail_with(self, phase: Phase, error: BaseException) -> None:
        self.fail(phase, describe(error), error, "".join(traceback.format_exception(error)))

    # The loop

    def serve(self, runner: Runner, profile: bool = False) -> None:
        """Call it once the user's code is loaded."""
        # Unbuffered, so that a crash loses nothing.
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(io.FileIO(fd, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
            for fd in (1, 2)
        )
        self._dump_stacks_on_signals()  # Loading may have pointed faulthandler somewhere else.
        profiler = Profiler() if profile else None
        while not isinstance(order := self._wire.receive(), m.Close):
            try:
                self.send(self._prepare(order) if isinstance(order, m.Prepare) else self._run(order, runner, profiler))
            except Exception as error:
                self.fail_with("setup", error)
                self.send(m.Done(needs_new_process=True))
        try:
            runner.close()
        except BaseException:
            self.send(m.CloseFailed(clip(traceback.format_exc())))

    def _dump_stacks_on_signals(self) -> None:
        faulthandler.enable(self._stacks)
        faulthandler.register(linux.STACK_SIGNAL, self._stacks)

    def _prepare(self, order: m.Prepare) -> m.Ready:
        self._tap.active = False
        if self.crew.isolate != "none":
            self._groups.renew(order.serial, order.port)
        if order.serial:
            os.environ["MASTER_PORT"] = str(order.port)
        return m.Ready()

    def _run(self, order: m.Run, runner: Runner, profiler: Profiler | None) -> m.Done:
        world = self.world
        self._failures, world._recorded = [], []
        world._shared_path = self.folder.parent / order.shared_folder if order.shared_folder else None
        if self.isolation:
            self.isolation.begin()
        if profiler:
            profiler.start()
        self._tap.begin_job()
        ending = runner.run(order.task)
        # Threads may go on issuing after the job, and the peers' threads with them.
        self._tap.active = has_threads = probe.has_other_threads()
        fit = not ending.needs_new_process
        if torch.cuda.is_initialized():
            self.send(m.Finished(ending.skip, has_threads))
            fit &= self._gpu_is_sound(order.policy)
        trace = profiler.finish() if profiler else None
        if self.isolation:
            fit &= self.isolation.end()
        return m.Done(
            skip=ending.skip,
            has_threads=has_threads,
            report=ending.report,
            measurements=[Measurement(name=n, unit=u, rank=world.rank, samples=s) for n, u, s in world._recorded],
            trace=trace,
            needs_new_process=not fit,
            imported_compiler=private.compiler_imported(),
        )

    def _gpu_is_sound(self, policy: Policy) -> bool:
        try:
            cuda.raise_late_errors(wait=not policy.may_abandon)
        except RuntimeError as error:
            if not self._failures:
                self.fail_with("call", error)
            return False
        return not any(map(cuda.may_have_broken_the_context, self._failures))


def clip(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    half = _LONGEST_TEXT // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters cut]\n{text[-half:]}"


def describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"SystemExit: called sys.exit({error.code!r})"
    return "".join(traceback.format_exception_only(error)).rstrip()
