"""The supervisor's event loop: messages from the controller, from ranks, and the ends of processes."""

from __future__ import annotations

import os
import selectors
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import psutil

from harness import linux
from harness.private import torch as private
from harness.seat import Seat
from harness.supervisor.child import Child, Template
from harness.supervisor.output import Output
from harness.wire import Message, Wire

_STACK_WAIT = 0.5


class Supervisor:
    def __init__(self, controller: Wire, template: Template) -> None:
        self._controller, self._template = controller, template
        self._live = template.session.config.getoption("capture", "no") == "no"
        self._children: dict[int, Child] = {}
        self._selector = selectors.DefaultSelector()
        self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._handlers = {sig: signal.getsignal(sig) for sig in (signal.SIGCHLD, signal.SIGTERM)}

    def run(self) -> None:
        """Serve until the controller goes or we are told to end. Leave no descendant behind."""
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        signal.set_wakeup_fd(self._wakeup[1], warn_on_full_buffer=False)
        linux.adopt_orphans()
        self._watch(self._wakeup[0], self._on_child_signal)
        self._watch(self._controller.fileno(), self._on_controller)
        try:
            with suppress(ConnectionError, TimeoutError):
                while True:
                    for key, _ in self._selector.select():
                        if self._selector.get_map().get(key.fd) is key:  # An earlier handler may have closed it.
                            key.data()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            self._children.clear()
            self._kill_strays()

    def _watch(self, fd: int, handler: Callable[[], None]) -> None:
        self._selector.register(fd, selectors.EVENT_READ, handler)

    def _unwatch(self, fd: int) -> None:
        with suppress(KeyError):
            self._selector.unregister(fd)

    def _on_controller(self) -> None:
        for message in self._controller.read():
            crew = [child for child in self._children.values() if child.crew == message.get("crew")]
            match message["type"]:
                case "start":
                    self._start(message)
                case "preload":
                    private.import_compiler()
                    self._controller.send("preloaded")
                case "tell":
                    for child in crew:
                        with suppress(OSError):  # It has died, and that is about to be reported.
                            child.control.send(**message["message"])
                case "probe":
                    self._probe(crew)
                case "halt":
                    self._halt(crew, message["stacks"])
                case "quit":
                    sys.exit(0)

    def _start(self, message: Message) -> None:
        fresh = message["fresh"] or self._template.obstacle is not None
        for seat in message["seats"]:
            child = Child(message["crew"], Seat(**seat), fresh, self._template, self._leave)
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

    def _send(self, child: Child, type: str, **fields: object) -> None:
        # The journal goes with every message, so that it is never behind what the message says.
        self._controller.send(type, crew=child.crew, rank=child.rank, journal=child.take_journal(), **fields)

    def _on_rank(self, child: Child, wire: Wire) -> None:
        try:
            messages = wire.read()
        except OSError:
            self._unwatch(wire.fileno())
            return
        for message in messages:
            if message["type"] == "state":
                child.probing = False
            elif message["type"] == "done":
                message |= self._output(child)
            self._send(child, **message)

    def _on_output(self, child: Child, output: Output) -> None:
        if not self._live:
            output.read()
        elif lines := output.take_lines():
            self._send(child, "output", **{"stdout" if output is child.stdout else "stderr": lines})
        if output.closed:
            self._unwatch(output.fd)

    def _output(self, child: Child) -> dict[str, str]:
        if self._live:
            self._on_output(child, child.stdout)
            self._on_output(child, child.stderr)
        return child.take_output()

    def _probe(self, crew: list[Child]) -> None:
        for child in crew:
            if not child.mourned and (code := linux.exit_under_way(child.pid)) is not None:
                self._mourn(child, code)
            self._send(child, "status", stopped=child.stopped, answered=not child.probing)
            if not child.probing:
                child.probing = True
                with suppress(OSError):
                    child.probe.send("probe")

    def _halt(self, crew: list[Child], stacks: bool) -> None:
        if stacks:
            for child in crew:
                child.signal(linux.STACK_SIGNAL)
                child.signal(signal.SIGCONT)
            deadline, sizes = time.monotonic() + _STACK_WAIT, [0]
            while time.monotonic() < deadline:
                time.sleep(0.02)
                sizes, before = [child.stack_size for child in crew], sizes
                if all(sizes) and sizes == before:
                    break
        for child in crew:
            child.kill()
        for child in crew:
            self._send(child, "halted", stack=child.stack(), **self._output(child))

    def _on_child_signal(self) -> None:
        os.read(self._wakeup[0], 4096)
        ended = []
        with suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if child := self._children.pop(reaped[0], None):
                    ended.append((child, os.waitstatus_to_exitcode(reaped[1])))
        for child, code in ended:
            if not child.mourned:
                self._mourn(child, code)
            self._send(child, "reaped")
            for fd in (child.probe.fileno(), child.stdout.fd, child.stderr.fd):
                self._unwatch(fd)
            child.close()
        if ended:
            self._kill_strays()

    def _mourn(self, child: Child, code: int) -> None:
        """Pass on a dead rank's last messages, and then its exit."""
        child.mourned = True
        child.control.sock.setblocking(False)  # A grandchild may hold the other end open.
        while child.control.fileno() in self._selector.get_map():
            self._on_rank(child, child.control)
        self._send(child, "exit", code=code, stack=child.stack(), **self._output(child))

    def _kill_strays(self) -> None:
        """A live rank adopts its own orphans, so any other child of ours is what a dead rank left."""
        while strays := [child for child in psutil.Process().children() if child.pid not in self._children]:
            for stray in strays:
                stray.kill()
            for stray in strays:
                os.waitpid(stray.pid, 0)
