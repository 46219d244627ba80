"""Finds the user's own line in a stack."""

from __future__ import annotations

import os
import sys
import threading
from types import FrameType

import torch

from harness.private import torch as private

LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(__file__) + os.sep,
    private.__file__,
    os.path.dirname(os.__file__) + os.sep + "contextlib",
)
_START_DIR = os.getcwd() + os.sep


def main_frame() -> FrameType:
    return sys._current_frames()[threading.main_thread().ident or 0]


def user_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost frame, from this one out, that is neither torch's nor ours."""
    while frame is not None and frame.f_code.co_filename.startswith(LIBRARIES):
        frame = frame.f_back
    return frame


def source_line(frame: FrameType | None) -> str:
    if frame is None:
        return ""
    return f"{frame.f_code.co_filename.removeprefix(_START_DIR)}:{frame.f_lineno}"


def call_site(frame: FrameType | None) -> str:
    """A barrier in a `finally` block is out of step because of the exception, so name that too."""
    error = sys.exc_info()[1]
    text = source_line(frame) + (f" (while handling {repr(error)[:200]})" if error else "")
    return text.encode(errors="backslashreplace").decode()  # The journal is strict UTF-8.
