"""A thread that tells the controller what the rank's main thread is doing, when asked."""

from __future__ import annotations

import _thread
import time
from contextlib import suppress

import psutil

from harness.private import torch as private
from harness.rank.observer import Observer, main_frame, source_line, user_frame
from harness.threads import user_threads
from harness.wire import Wire


def has_other_threads() -> bool:
    # RPC serves calls on C++ threads, which may run the user's code at any time.
    return bool(user_threads()) or private.rpc_running()


def start(wire: Wire, observer: Observer) -> None:
    # A bare thread doesn't show in threading.enumerate(), where a test may look for its own leaks.
    _thread.start_new_thread(_answer, (wire, observer))


def _answer(wire: Wire, observer: Observer) -> None:
    cpu, wall = time.process_time(), time.monotonic()
    with suppress(OSError):
        while wire.receive():
            busy = (time.process_time() - cpu) / (time.monotonic() - wall)
            cpu, wall = time.process_time(), time.monotonic()
            wire.send("state", **_look(observer, busy))


def _look(observer: Observer, busy: float) -> dict[str, object]:
    frame = main_frame()
    idle = busy < 0.05 and private.waits_in_cpp(frame) and psutil.Process().status() == psutil.STATUS_SLEEPING
    return {
        "waiting": observer.waiting_for(frame),
        "waiting_unseen": idle,
        "threads": has_other_threads(),
        "line": source_line(user_frame(frame)),
    }
