"""A thread that tells the controller what the rank's main thread is doing, when asked."""

from __future__ import annotations

import _thread
import time
from contextlib import suppress

import psutil

from harness.model.messages import Activity, Probe
from harness.observe.frames import main_frame, source_line, user_frame
from harness.observe.tap import Tap
from harness.private import torch as private
from harness.threads import user_threads
from harness.wire import Wire


def has_other_threads() -> bool:
    # RPC serves calls on C++ threads, which may run the user's code at any time.
    return bool(user_threads()) or private.rpc_running()


def start(wire: Wire[Probe, Activity], tap: Tap) -> None:
    # A bare thread doesn't show in threading.enumerate(), where a test may look for its own leaks.
    _thread.start_new_thread(_answer, (wire, tap))


def _answer(wire: Wire[Probe, Activity], tap: Tap) -> None:
    cpu, wall = time.process_time(), time.monotonic()
    with suppress(OSError):
        while wire.receive():
            busy = (time.process_time() - cpu) / (time.monotonic() - wall)
            cpu, wall = time.process_time(), time.monotonic()
            wire.send(_look(tap, busy))


def _look(tap: Tap, busy: float) -> Activity:
    frame = main_frame()
    idle = busy < 0.05 and private.waits_in_cpp(frame) and psutil.Process().status() == psutil.STATUS_SLEEPING
    return Activity(tap.waiting_for(frame), idle, has_other_threads(), source_line(user_frame(frame)))
