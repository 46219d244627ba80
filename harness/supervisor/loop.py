"""The supervisor's event loop: orders from the controller, events from ranks, and the ends of processes.

It never waits for a connection. While the controller is slow to read, journals wait in their files and live output
in its pipes, so that events are never far back in the queue and memory stays bounded.
"""

from __future__ import annotations

import os
import selectors
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import psutil

from harness import linux
from harness.model import messages as m
from harness.private import torch as private
from harness.supervisor.child import Child, RankWire
from harness.supervisor.output import Output
from harness.supervisor.workload import Workload
from harness.wire import BadMessage, Wire

_STACK_WAIT = 0.5
_JOURNAL_PIECE = 1 << 15  # About 2,000 operations, which take the controller a few milliseconds.
_LAST_JOURNAL_PIECE = 1 << 17  # For a rank that has ended. Its job has failed, so the rest can be dropped.


class Supervisor:
    def __init__(self, controller: Wire[m.ToNode, m.FromNode], workload: Workload) -> None:
        self._controller, self._workload = controller, workload
        self._children: dict[int, Child] = {}
        self._status: int | None = None
        self._selector = selectors.DefaultSelector()
        self._sending: set[Wire[Any, Any]] = set()  # The wires that have a backlog.
        self._behind: set[Child] = set()  # The ranks whose journals have yet to catch up with their events.
        self._held_back: dict[int, Callable[[], None]] = {}  # Live output that is not being read, by descriptor.
        self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._handlers = {sig: signal.getsignal(sig) for sig in (signal.SIGCHLD, signal.SIGTERM)}

    def run(self) -> int | None:
        """Serve until told to quit with a status, or the controller has gone. Leave no descendant behind."""
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        signal.set_wakeup_fd(self._wakeup[1], warn_on_full_buffer=False)
        linux.adopt_orphans()
        self._watch(self._wakeup[0], self._on_child_signal)
        self._watch(self._controller.fileno(), self._on_controller)
        try:
            with suppress(_ControllerGone):
                self._on_controller()  # The wire may already hold an order.
                while self._status is None:
                    self._turn()
            return self._status
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            self._children.clear()
            self._kill_strays()

    def _turn(self) -> None:
        has_room = not self._controller.backlog
        while has_room and self._held_back:
            self._watch(*self._held_back.popitem())
        for key, _ in self._selector.select(0 if has_room and self._behind else None):
            if key.fd in self._selector.get_map() and self._selector.get_key(key.fd).data is key.data:
                key.data()  # Unless an earlier handler has closed it.
        for wire in list(self._sending):
            wire.flush()
            self._track_backlog(wire)
        if not self._controller.backlog:
            self._catch_up_journals()

    def _watch(self, fd: int, handler: Callable[[], None]) -> None:
        self._selector.register(fd, selectors.EVENT_READ, handler)

    def _unwatch(self, fd: int) -> None:
        self._held_back.pop(fd, None)
        with suppress(KeyError):
            self._selector.unregister(fd)

    def _post(self, wire: Wire[Any, Any], message: m.Message) -> None:
        wire.post(message)
        self._track_backlog(wire)

    def _track_backlog(self, wire: Wire[Any, Any]) -> None:
        """Wake up when a wire with a backlog has room."""
        if bool(wire.backlog) != (wire in self._sending):
            self._sending ^= {wire}
            if wire.fileno() >= 0 and (key := self._selector.get_map().get(wire.fileno())):
                events = selectors.EVENT_READ | (selectors.EVENT_WRITE if wire.backlog else 0)
                self._selector.modify(key.fd, events, key.data)

    # Orders

    def _on_controller(self) -> None:
        try:
            messages = self._controller.read()
        except BadMessage:
            raise
        except OSError:
            raise _ControllerGone from None
        for message in messages:
            match message:
                case m.ToCrew():
                    self._carry_out(message.crew, message.order)
                case m.Preload():
                    private.import_compiler()
                    self._post(self._controller, m.Preloaded())
                case m.Quit():
                    self._status = message.status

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
                    self._post(child.control, order)

    def _start(self, crew: int, order: m.Start) -> None:
        for spec in order.ranks:
            child = Child(crew, order, spec, self._workload, self._leave)
            self._children[child.pid] = child
            for wire in (child.control, child.probe):
                self._watch(wire.fileno(), partial(self._on_rank, child, wire))
            for output in (child.stdout, child.stderr):
                self._watch(output.fd, partial(self._on_output, child, output))

    def _leave(self) -> None:
        signal.set_wakeup_fd(-1)
        for sig, handler in self._handlers.items():
            signal.signal(sig, handler or signal.SIG_DFL)
        for child in self._children.values():
            child.close()
        for fd in self._wakeup:
            os.close(fd)
        self._selector.close()
        self._controller.close()

    def _probe(self, children: list[Child]) -> None:
        for child in children:
            if (code := linux.exit_under_way(child.pid)) is not None:
                self._report_exit(child, code)
            self._report(child, m.Status(child.stopped, answered=not child.probing))
            if not child.probing:
                child.probing = True
                self._post(child.probe, m.Probe())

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
            self._report(child, m.Halted(child.stack()))

    # Reports

    def _report(self, child: Child, event: m.Event) -> None:
        """Send the event, with as much of the journal that leads up to it as there is room for."""
        ends, most = isinstance(event, m.Halted | m.Exited), 0
        if not child.end_reported:
            child.mark_journal()
            has_room = not (self._controller.backlog or self._behind)
            most = _LAST_JOURNAL_PIECE if ends else _JOURNAL_PIECE if has_room else 0
        stdout, stderr = (child.stdout.take(), child.stderr.take()) if ends or isinstance(event, m.Done) else ("", "")
        child.end_reported |= ends
        self._send(child, event, most, stdout, stderr)

    def _send(self, child: Child, event: m.Event | None, most: int, stdout: str = "", stderr: str = "") -> None:
        journal = child.take_journal(most)
        behind = child.journal_unsent > 0
        if behind and not child.end_reported:
            self._behind.add(child)
        else:
            self._behind.discard(child)
        self._post(self._controller, m.Report(child.crew, child.rank, event, journal, behind, stdout, stderr))

    def _catch_up_journals(self) -> None:
        """Send the same fraction of each, which keeps the ranks about level in the ledger, and so keeps it small."""
        unsent = sum(child.journal_unsent for child in self._behind)
        for child in list(self._behind):
            self._send(child, None, -(-child.journal_unsent * _JOURNAL_PIECE // unsent))

    def _on_rank(self, child: Child, wire: RankWire) -> None:
        try:
            events = wire.read()
        except OSError as error:
            self._unwatch(wire.fileno())
            if not isinstance(error, BadMessage):
                return  # The rank is ending, which is reported when it has.
            events = [m.Failure("call", f"it broke its connection to the harness: {error}", traceback="")]
        for event in events:
            child.probing &= not isinstance(event, m.Activity)
            self._report(child, event)

    def _on_output(self, child: Child, output: Output) -> None:
        if not self._workload.live_output:
            output.read()
        elif self._controller.backlog:
            self._held_back[output.fd] = self._selector.unregister(output.fd).data
        elif lines := output.take_lines():
            self._send(child, None, 0, *((lines, "") if output is child.stdout else ("", lines)))
        if output.closed:
            self._unwatch(output.fd)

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
            self._report(child, m.Reaped())
            for fd in (child.control.fileno(), child.probe.fileno(), child.stdout.fd, child.stderr.fd):
                self._unwatch(fd)
            child.close()
        if ended:
            self._kill_strays()

    def _report_exit(self, child: Child, code: int) -> None:
        """Pass on a dead rank's last messages, and then its exit."""
        if child.end_reported:
            return
        for _ in range(64):  # That is more than a socket holds. A grandchild may hold the other end and go on writing.
            if child.control.fileno() in self._selector.get_map():
                self._on_rank(child, child.control)
        self._report(child, m.Exited(code, child.stack()))

    def _kill_strays(self) -> None:
        """A live rank adopts its own orphans, so any other child of ours is what a dead rank left."""
        while strays := [child for child in psutil.Process().children() if child.pid not in self._children]:
            for stray in strays:
                stray.kill()
            for stray in strays:
                os.waitpid(stray.pid, 0)


class _ControllerGone(Exception):
    pass
