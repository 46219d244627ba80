"""The supervisor's event loop: orders from the controller, events from ranks, and the ends of processes."""

from __future__ import annotations

import os
import signal
import sys
import time
from contextlib import suppress
from functools import partial

import psutil

from harness import linux
from harness.model import messages as m
from harness.private import torch as private
from harness.supervisor.child import Child, RankWire
from harness.supervisor.output import Output
from harness.supervisor.poller import Poller
from harness.supervisor.reporter import Reporter
from harness.supervisor.workload import Workload
from harness.wire import BadMessage, Wire

_STACK_WAIT = 0.5


class Supervisor:
    def __init__(self, controller: Wire[m.ToNode, m.FromNode], workload: Workload) -> None:
        self._controller, self._workload = controller, workload
        self._children: dict[int, Child] = {}
        self._serving = True
        self._status: int | None = None
        self._poller = Poller()
        self._reporter = Reporter(controller, self._poller)
        self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._handlers = {sig: signal.getsignal(sig) for sig in (signal.SIGCHLD, signal.SIGTERM)}

    def run(self) -> int | None:
        """Serve until told to quit with a status, or the controller has gone. Leave no descendant behind."""
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        signal.set_wakeup_fd(self._wakeup[1], warn_on_full_buffer=False)
        linux.adopt_orphans()
        self._poller.watch(self._wakeup[0], self._on_child_signal)
        self._poller.watch(self._controller.fileno(), self._on_controller)
        try:
            self._on_controller()  # The wire may already hold an order.
            while self._serving:
                self._poller.turn(wait=not self._reporter.catch_up())
            return self._status
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            self._children.clear()
            self._kill_strays()

    # Orders

    def _on_controller(self) -> None:
        try:
            messages = self._controller.read()
        except BadMessage:
            raise
        except OSError:
            messages, self._serving = [], False
        for message in messages:
            match message:
                case m.ToCrew():
                    self._carry_out(message.crew, message.order)
                case m.Preload():
                    private.import_compiler()
                    self._poller.post(self._controller, m.Preloaded())
                case m.Quit():
                    self._serving, self._status = False, message.status

    def _carry_out(self, crew: int, order: m.Order) -> None:
        children = [child for child in self._children.values() if child.crew == crew]
        match order:
            case m.Start():
                self._start(crew, order)
            case m.Probe():
                self._probe(children)
            case m.Halt():
                self._halt(children, order.stacks)
            case _:
                for child in children:
                    self._poller.post(child.control, order)

    def _start(self, crew: int, order: m.Start) -> None:
        for spec in order.ranks:
            child = Child(crew, order, spec, self._workload, self._leave)
            self._children[child.pid] = child
            for wire in (child.control, child.probe):
                self._poller.watch(wire.fileno(), partial(self._on_rank, child, wire))
            for output in (child.stdout, child.stderr):
                self._poller.watch(output.fd, partial(self._on_output, child, output))

    def _leave(self) -> None:
        signal.set_wakeup_fd(-1)
        for sig, handler in self._handlers.items():
            signal.signal(sig, handler or signal.SIG_DFL)
        for child in self._children.values():
            child.close()
        for fd in self._wakeup:
            os.close(fd)
        self._poller.close()
        self._controller.close()

    def _probe(self, children: list[Child]) -> None:
        for child in children:
            if (code := linux.exit_under_way(child.pid)) is not None:
                self._report_exit(child, code)
            self._reporter.event(child, m.Status(child.stopped, answered=not child.probing))
            if not child.probing:
                child.probing = True
                self._poller.post(child.probe, m.Probe())

    def _halt(self, children: list[Child], stacks: bool) -> None:
        if stacks:
            for child in children:
                child.signal(linux.STACK_SIGNAL)
                child.signal(signal.SIGCONT)
            deadline, sizes = time.monotonic() + _STACK_WAIT, [0]
            while time.monotonic() < deadline:
                time.sleep(0.02)
                sizes, before = [child.stack_size for child in children], sizes
                if all(sizes) and sizes == before:
                    break
        for child in children:
            child.kill()
        for child in children:
            self._reporter.event(child, m.Halted(child.stack()))

    # What ranks send

    def _on_rank(self, child: Child, wire: RankWire) -> None:
        try:
            events = wire.read()
        except OSError as error:
            self._poller.unwatch(wire.fileno())
            if not isinstance(error, BadMessage):
                return  # The rank is ending, which is reported when it has.
            if child.pid in self._children:  # Nothing more can be heard from it.
                child.kill()
            events = [m.Failure("call", f"it broke its connection to the harness: {error}", traceback="")]
        for event in events:
            child.probing &= not isinstance(event, m.Activity)
            self._reporter.event(child, event)

    def _on_output(self, child: Child, output: Output) -> None:
        if self._workload.live_output:
            self._reporter.live_output(child, output)
        else:
            output.read()
        if output.closed:
            self._poller.unwatch(output.fd)

    # The ends of processes

    def _on_child_signal(self) -> None:
        os.read(self._wakeup[0], 4096)
        ended = []
        with suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if child := self._children.pop(reaped[0], None):
                    ended.append((child, os.waitstatus_to_exitcode(reaped[1])))
        for child, code in ended:
            self._report_exit(child, code)
            self._reporter.event(child, m.Reaped())
            for fd in (child.control.fileno(), child.probe.fileno(), child.stdout.fd, child.stderr.fd):
                self._poller.unwatch(fd)
            child.close()
        if ended:
            self._kill_strays()

    def _report_exit(self, child: Child, code: int) -> None:
        """Pass on a dead rank's last messages, and then its exit."""
        if child.end_reported:
            return
        for _ in range(64):  # That is more than a socket holds. A grandchild may hold the other end and go on writing.
            if self._poller.watches(child.control.fileno()):
                self._on_rank(child, child.control)
        self._reporter.event(child, m.Exited(code, child.stack()))

    def _kill_strays(self) -> None:
        """A live rank adopts its own orphans, so any other child of ours is what a dead rank left."""
        while strays := [child for child in psutil.Process().children() if child.pid not in self._children]:
            for stray in strays:
                stray.kill()
            for stray in strays:
                os.waitpid(stray.pid, 0)
