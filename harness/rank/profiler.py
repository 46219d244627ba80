"""Profiles one rank through one job, for --harness-profile."""

from __future__ import annotations

import json
import tempfile
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from harness.model.messages import Trace
from harness.private import torch as private


class Profiler:
    def __init__(self) -> None:
        self._running: torch.profiler.profile | None = None
        self._events: list[dict[str, Any]] = []
        self._with_cuda = torch.cuda.is_available()
        # A process has room for one profiler, and a test's own comes first.
        private.before_any_profiler(self._stop)

    def start(self) -> None:
        activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * self._with_cuda
        profile = torch.profiler.profile(activities=activities)
        profile.start()
        self._running = profile

    def _stop(self) -> None:
        profile, self._running = self._running, None
        if profile is None:
            return
        profile.stop()
        with tempfile.TemporaryDirectory() as folder:
            profile.export_chrome_trace(path := f"{folder}/trace.json")
            with open(path, errors="replace") as file:
                trace = json.load(file, strict=False)
        base = trace.get("baseTimeNanoseconds", 0) / 1000
        self._events = [event | {"ts": event.get("ts", 0) + base} for event in trace["traceEvents"]]

    def finish(self) -> Trace:
        self._stop()
        events, self._events = self._events, []
        return Trace(events, self._with_cuda)
