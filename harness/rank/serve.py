"""A rank's life: prepare, run a case, and again, until it is told to close."""

from __future__ import annotations

import faulthandler
import io
import os
import socket
import sys
import traceback
from pathlib import Path
from typing import Any

import pytest
import torch

from harness import linux, options, parameters
from harness.private import pytest as private_pytest
from harness.private import torch as private_torch
from harness.rank import probe
from harness.rank.debugger import Debugger
from harness.rank.groups import Groups
from harness.rank.isolation import Isolation
from harness.rank.observer import Observer
from harness.rank.profiler import Profiler
from harness.rank.protocol import Protocol, describe
from harness.seat import Descriptors, Seat
from harness.wire import Message, Wire
from harness.world import World

_IDLE_GPU_CACHE = 256 << 20


class Rank:
    def __init__(self, seat: Seat, fds: Descriptors, temp: Path) -> None:
        """Do what must come before any of the user's code runs in this process."""
        self._seat, self._fds, self._temp = seat, fds, temp
        self._wire = Wire(socket.socket(fileno=fds.control))
        self._observer = Observer(fds.journal, seat.rank, seat.size)
        if seat.watch:
            self._observer.install()
        if not seat.init:
            private_torch.give_each_init_clean_keys()
        private_torch.note_symmetric_memory()
        probe.start(Wire(socket.socket(fileno=fds.probe)), self._observer)
        self._dump_stacks_on_signals()

    def _dump_stacks_on_signals(self) -> None:
        faulthandler.enable(self._fds.stacks)
        faulthandler.register(linux.STACK_SIGNAL, self._fds.stacks)

    def refuse(self, message: str) -> None:
        """Tell the controller that this rank can't take a case."""
        self._wire.send("failure", phase="setup", message=message.strip().splitlines()[0])
        self._wire.send("traceback", text=message)

    def serve(self, session: pytest.Session, items: dict[str, pytest.Item]) -> None:
        self._take_over(session.config)
        while (message := self._wire.receive())["type"] != "close":
            try:
                if message["type"] == "prepare":
                    self._prepare(message)
                else:
                    self._run(message, items)
            except Exception as error:
                self._protocol.fail("setup", error)
                self._wire.send("done", spent=True)
        try:
            private_pytest.tear_down_to(session, None)
        except BaseException as error:
            self._wire.send("close_failed", message=describe(error), text=traceback.format_exc())
        _save_coverage()

    def _take_over(self, config: pytest.Config) -> None:
        seat = self._seat
        if controller := config.pluginmanager.get_plugin(options.CONTROLLER):  # A forked rank has a copy.
            config.pluginmanager.unregister(controller)
        private_pytest.stop_capturing(config)
        private_pytest.silence_reporters(config)
        private_pytest.set_base_temp(config, self._temp)
        # Unbuffered, so that a crash loses nothing.
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(io.FileIO(fd, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
            for fd in (1, 2)
        )
        self._dump_stacks_on_signals()  # pytest has pointed faulthandler at stderr since.
        device = torch.device("cpu" if seat.gpu is None or seat.backend == "gloo" else f"cuda:{seat.gpu}")
        self._world = World(seat.rank, seat.size, seat.backend, device)
        if seat.mode != "suite":
            config.stash[options.WORLD] = self._world
        self._groups = Groups(seat, device)
        debugger = Debugger(seat.rank, self._wire, self._fds, self._temp.parent)
        debugger.install()
        wanted = config.option.harness_pdb == seat.rank or config.getoption("usepdb", False)
        self._protocol = Protocol(self._wire, self._observer, debugger if wanted else None)
        self._isolation = Isolation(seat.mode == "shared") if seat.mode in ("group", "shared") else None
        self._profiler = Profiler() if config.option.harness_profile else None
        for plugin in filter(None, (self._isolation, self._protocol)):
            config.pluginmanager.register(plugin)

    def _prepare(self, message: Message) -> None:
        if self._seat.mode != "suite":
            self._groups.renew(message["serial"], message["port"])
        if message["serial"]:
            os.environ["MASTER_PORT"] = str(message["port"])
        self._wire.send("ready")

    def _run(self, message: Message, items: dict[str, pytest.Item]) -> None:
        self._protocol.failed = False
        item = items.get(message["id"])
        if item is None or (message["fingerprint"] and message["fingerprint"] != parameters.fingerprint(item)):
            problem = "has other parameters for" if item else "did not collect"
            self.refuse(f"{problem} {message['id']}. {parameters.ADVICE}")
            self._wire.send("done", spent=True)
            return
        world = self._world
        world._measurements = []
        world._shared_path = self._temp.parent / message["folder"] if message["folder"] else None
        if self._isolation:
            self._isolation.begin(item)
        if self._profiler:
            self._profiler.start()
        self._observer.forget()
        self._observer.active = True
        result = self._protocol.run(item, items.get(message["next"]))
        result["threads"] = probe.has_other_threads()
        self._observer.active = result["threads"]  # They may issue between cases, and peers' threads with them.
        if torch.cuda.is_initialized():
            self._wire.send("finished", skip=result.get("skip"), threads=result["threads"])
            if not self._gpu_is_sound(wait=message["wait_for_gpu"]):
                result["spent"] = True
        if self._profiler:
            result |= {"trace": self._profiler.finish(), "trace_has_cuda": self._profiler.with_cuda}
        if self._isolation and not self._isolation.end(item):
            result["spent"] = True
        _save_coverage()
        self._wire.send("done", **result, measurements=world._measurements, heavy=private_torch.compiler_imported())

    def _gpu_is_sound(self, wait: bool) -> bool:
        """Kernels fail after their launch has returned: charge that to the case that launched them."""
        try:
            if wait:
                torch.cuda.synchronize()
                if torch.cuda.memory_reserved() > _IDLE_GPU_CACHE:
                    torch.cuda.empty_cache()
            else:
                torch.cuda.current_stream().query()
        except RuntimeError as error:
            if not self._protocol.failed:
                self._protocol.fail("call", error)
            return False
        return True


def _save_coverage() -> None:
    """Save after every case, since a later one may kill this rank. pytest-cov combines the files."""
    coverage: Any = sys.modules.get("coverage")
    if coverage and (running := coverage.Coverage.current()):
        running.save()
