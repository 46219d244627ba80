"""Cuts a faulthandler dump down to what the user needs, and to what is alike on ranks in the same place."""

from __future__ import annotations

import re
from itertools import takewhile

_RUNNER = re.compile(r"/(_pytest|pluggy)/|/harness/rank/loop.py")  # What calls the user's code on the main thread.
_OURS = re.compile(r"/harness/(backends|observe|private|rank|supervisor|wire|workloads)")


def trim_stacks(dump: str) -> str:
    threads = []
    for block in re.split(r"(?m)^(?:Current thread|Thread) 0x.*\n", dump)[1:]:
        frames = [line for line in block.splitlines() if line.startswith("  File ")]
        if not frames or "/harness/rank/probe.py" in frames[-1]:
            continue
        inner = [line for line in takewhile(lambda line: not _RUNNER.search(line), frames) if not _OURS.search(line)]
        is_main = any(map(_RUNNER.search, frames))
        threads.append((not is_main, inner or frames[:8]))
    return "\n".join(
        f"{'Another' if other else 'Main'} thread (most recent call first):\n" + "\n".join(frames)
        for other, frames in sorted(threads)
    )
