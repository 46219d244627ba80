"""The two ways in which a supervisor's child becomes a rank: it goes on as a fork, or starts a new interpreter."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import msgspec
import torch

import harness
from harness import linux, wire
from harness.model.ranks import Handover
from harness.rank.loop import Rank
from harness.rank.settings import seed_apart
from harness.supervisor.workload import Workload


def become_rank(handover: Handover, workload: Workload) -> NoReturn:
    if workload.serve_in_fork and workload.forks(handover.crew):
        _go_on_as_fork(handover, workload, workload.serve_in_fork)
    _start_interpreter(handover, workload)


def _go_on_as_fork(handover: Handover, workload: Workload, serve: Callable[[Rank], None]) -> NoReturn:
    atexit._clear()  # The handlers so far are the controller's.
    if "OMP_NUM_THREADS" not in workload.environ:
        torch.set_num_threads(1)
    os.environ.update(handover.spec.defaults | dict(os.environ) | handover.spec.env)
    seed_apart(workload.random_state)
    serve(Rank(handover))
    atexit._run_exitfuncs()
    linux.exit_now(0)


def _start_interpreter(handover: Handover, workload: Workload) -> NoReturn:
    file = linux.scratch_file(workload.scratch)  # A command line has a limit, which a handover may pass.
    os.write(file, wire.encode(handover))
    os.lseek(file, 0, os.SEEK_SET)
    for fd in (*msgspec.structs.astuple(handover.fds), file):
        os.set_inheritable(fd, True)
    os.chdir(workload.directory)
    # The harness need not be installed, so say where it is.
    code = "import sys; sys.path.append(sys.argv[1]); from harness.rank.entry import main; main(*sys.argv[2:])"
    command = [sys.executable, "-c", code, str(Path(harness.__file__).parents[1]), workload.entry, str(file)]
    os.execve(sys.executable, command, handover.spec.defaults | workload.environ | handover.spec.env)
