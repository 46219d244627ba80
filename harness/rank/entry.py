"""Where a rank in a new interpreter begins. It imports no torch, so that the workload can start its tools first."""

from __future__ import annotations

import atexit
import importlib
import os
from typing import NoReturn

import msgspec

from harness import linux, wire
from harness.model.ranks import Handover


def main(entry: str, handover_fd: str) -> NoReturn:
    with open(int(handover_fd), "rb") as file:
        handover: Handover = wire.decode(file.read(), Handover)
    for fd in msgspec.structs.astuple(handover.fds):
        os.set_inheritable(fd, False)
    status = importlib.import_module(entry).main(handover)
    atexit._run_exitfuncs()
    linux.exit_now(status)
