"""Runs one test by pytest's own protocol, and tells the controller how it goes."""

from __future__ import annotations

import dataclasses
import os
import traceback
import warnings
from collections.abc import Generator
from typing import Any

import pytest

from harness import linux
from harness.private import pytest as private
from harness.rank.debugger import Debugger
from harness.rank.observer import Observer
from harness.wire import Wire

_LONGEST_TEXT = 1 << 18


def clip(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    half = _LONGEST_TEXT // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters cut]\n{text[-half:]}"


def describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"SystemExit: called sys.exit({error.code!r})"
    text = pytest.ExceptionInfo.from_exception(error).exconly(tryshort=True)
    return clip(f"AssertionError: {text}" if text.startswith("assert ") else text)


class Protocol:
    """A pytest plugin. A failure is sent at once, since teardown may wait for ever on a peer."""

    def __init__(self, wire: Wire, observer: Observer, debugger: Debugger | None) -> None:
        self._wire, self._observer, self._debugger = wire, observer, debugger
        self._pid = os.getpid()
        self._reports: list[pytest.TestReport] = []
        self._warnings: list[dict[str, Any]] = []
        self.failed = False

    def fail(self, phase: str, error: BaseException) -> None:
        """Report an error that pytest has not seen."""
        self._announce(phase, describe(error))
        self._wire.send("traceback", text=clip("".join(traceback.format_exception(error))))

    def _announce(self, phase: str, message: str) -> None:
        self.failed = True
        self._observer.note("failed")
        self._wire.send("failure", phase=phase, message=message)

    def run(self, item: pytest.Item, nextitem: pytest.Item | None) -> dict[str, Any]:
        """Return what is left to tell once the test is over."""
        self._reports, self._warnings = [], []
        item.user_properties.clear()
        try:
            # Fixtures were kept for the case that was expected next, which need not be this one.
            private.tear_down_to(item.session, item)
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=nextitem)
        except BaseException as error:
            self.fail("call" if self._reports else "setup", error)
            return {"spent": True, "stop": str(error) if isinstance(error, pytest.exit.Exception) else None}
        skipped = next((r for r in self._reports[:2] if r.skipped and not hasattr(r, "wasxfail")), None)
        mark = private.xfail_mark(item)
        private.drop_sections(item)
        return {
            "skip": skipped and [skipped.when, *skipped.longrepr],  # type: ignore[misc]
            "xfail": mark and dataclasses.asdict(mark),
            "durations": {report.when: report.duration for report in self._reports},
            "sections": [(title, clip(text)) for title, text in self._reports[-1].sections],
            "properties": item.user_properties,
            "warnings": self._warnings,
        }

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        # The harness has set the current device, so this advice is not for the test's author.
        warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
        # Ahead of any plugin that reruns: a rerun is of the whole group, so it is the controller's.
        self._reports = private.runtestprotocol(item, log=False, nextitem=nextitem)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        self._observer.note("phase", "call")
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        self._observer.note("phase", "teardown")
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        if os.getpid() != self._pid:
            linux.exit_now(1)  # A child that the test forked has run on into pytest.
        early = call.excinfo and not _is_skip(call.excinfo.value)
        if early and not self._debugger:
            # Formatting the traceback can take a second.
            self._announce(call.when, describe(call.excinfo.value))  # type: ignore[union-attr]
        elif early:
            self._wire.send("paused")
        report = yield
        expected = getattr(report, "wasxfail", None) if report.skipped else None
        strict_xpass = call.excinfo is None and str(report.longrepr).startswith("[XPASS(strict)]")
        failed = expected is not None or (report.failed and not strict_xpass)
        if self._debugger and report.failed and call.excinfo:
            self._debugger.post_mortem(call.excinfo.value, call.excinfo.tb)
        if failed and (self._debugger or not early):
            self._announce(call.when, describe(call.excinfo.value) if call.excinfo else clip(str(report.longrepr)))
        if failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            where = crash and (crash.path, crash.lineno)
            self._wire.send("traceback", text=clip(report.longreprtext), where=where, xfail=expected)
        elif early and not self._debugger:
            self._wire.send("retract")  # A plugin has turned this exception into a skip or a pass.
        if early and self._debugger:
            self._wire.send("resumed")
        return report

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest" and len(self._warnings) < 100:
            w = warning_message
            self._warnings.append(
                {"text": clip(str(w.message)), "category": w.category.__name__, "file": w.filename, "line": w.lineno}
            )

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool:
        return True  # The controller keeps the time.


def _is_skip(error: BaseException) -> bool:
    return isinstance(error, pytest.skip.Exception) or type(error).__name__ == "SkipTest"
