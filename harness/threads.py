"""Tells the user's Python threads from those of torch, pytest and other tools."""

from __future__ import annotations

import sys
import threading
import traceback

_TOOLS = ("torch", "tqdm", "harness", "filelock", "execnet", "xdist", "coverage", "_pytest")


def _is_tool(module: str) -> bool:
    if module.startswith("harness.cases"):
        return False
    top = module.partition(".")[0]
    return top in _TOOLS or top.startswith("pytest_")


def user_threads() -> set[int]:
    """The ids of live threads, beside the main one, that may yet run the user's code."""
    found = set()
    for ident, top in sys._current_frames().items():
        if ident == threading.main_thread().ident:
            continue
        modules = {frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(top)}
        outside = [m for m in modules if m.partition(".")[0] not in sys.stdlib_module_names]
        # A thread with only standard-library frames is a Timer or an idle pool worker: it may be the user's.
        if not outside or not all(map(_is_tool, outside)):
            found.add(ident)
    return found
