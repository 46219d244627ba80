"""Decides whether ranks can be forked from the process that has imported the user's code."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from harness import linux
from harness.private import torch as private
from harness.threads import user_threads

_READS_RANK_ON_IMPORT = re.compile(rb"""^[^\s#@].*(environ|getenv).*["'](LOCAL_)?RANK["']""", re.MULTILINE)
_USES_COMPILER = re.compile(rb"(DistributedDataParallel|DDP|fully_shard|torch\.compile|\boptim\.\w+)\(")


def obstacle(sources: Iterable[Path]) -> str | None:
    """What importing the user's code did that a forked rank could not live with."""
    if private.cuda_spoils_fork():
        return "started CUDA"
    if dist.is_initialized():
        return "made a process group"
    if user_threads() or _has_native_threads():
        return "started threads"
    if any(_READS_RANK_ON_IMPORT.search(path.read_bytes()) for path in sources):
        return "read RANK"
    return None


def _has_native_threads() -> bool:
    """OpenMP's pool, for one: a child that inherits it hangs in its first parallel region."""

    def count() -> int:
        # NVML keeps a thread named "cuda...", which a child doesn't miss.
        names = []
        for comm in Path("/proc/self/task").glob("*/comm"):
            with suppress(OSError):  # It has just ended.
                names.append(comm.read_text())
        return sum(not name.startswith("cuda") for name in names) - len(sys._current_frames())

    if count() > 0:
        # Pools that are safe to fork, such as OpenBLAS's, stop their threads when a fork happens.
        if (child := linux.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
    return count() > 0


def will_use_compiler(sources: Iterable[Path]) -> bool:
    return any(_USES_COMPILER.search(path.read_bytes()) for path in sources)
