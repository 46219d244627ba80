"""Runs one test in a rank by pytest's own protocol, and tells the rank how it goes."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections.abc import Generator
from os import getpid  # Bound now, since a test may replace os.getpid with a mock.
from typing import Any

import msgspec
import pytest
from msgspec.structs import replace

from harness import linux
from harness.model.jobs import Payload, Phase
from harness.model.messages import Failure, Paused, Resumed, Retracted, Skip
from harness.rank import loop
from harness.rank.isolation import Isolation
from harness.rank.loop import Ending, Rank, clip
from harness.workloads.pytest import options, parameters, patches
from harness.workloads.pytest.messages import RankReport, RecordedWarning, Task


def serve(rank: Rank, session: pytest.Session, items: dict[str, pytest.Item]) -> None:
    """Turn a session that has collected into this rank's."""
    config = session.config
    if controller := config.pluginmanager.get_plugin(options.CONTROLLER):  # A forked rank has a copy.
        config.pluginmanager.unregister(controller)
    patches.stop_capturing(config)
    patches.silence_reporters(config)
    patches.set_base_temp(config, rank.folder)
    rank.debugger.install()
    patches.send_set_trace_to_pdb()
    if rank.crew.isolate != "none":
        config.stash[options.WORLD] = rank.world
    if rank.isolation:
        config.pluginmanager.register(_IsolationHooks(rank.isolation))
    config.pluginmanager.register(runner := Runner(rank, session, items))
    rank.serve(runner, profile=bool(config.option.harness_profile))


class Runner:
    """The rank's runner, and a pytest plugin."""

    def __init__(self, rank: Rank, session: pytest.Session, items: dict[str, pytest.Item]) -> None:
        self._rank, self._session, self._items = rank, session, items
        config = session.config
        self._debugs = config.option.harness_pdb == rank.world.rank or config.getoption("usepdb", False)
        self._pid = getpid()
        self._reports: list[pytest.TestReport] = []
        self._warnings: list[RecordedWarning] = []

    def run(self, task: Payload) -> Ending:
        task = msgspec.convert(task, Task)
        item = self._items.get(task.nodeid)
        if item is None or (task.fingerprint and task.fingerprint != parameters.fingerprint(item)):
            problem = f"{'has other parameters for' if item else 'did not collect'} {task.nodeid}. {parameters.ADVICE}"
            self._rank.fail("setup", problem, text=problem)
            return Ending(needs_new_process=True)
        try:
            return self._run_test(item, self._items.get(task.next_nodeid))
        finally:
            _save_coverage()

    def close(self) -> None:
        try:
            patches.tear_down_to(self._session, None)
        finally:
            _save_coverage()

    def _run_test(self, item: pytest.Item, nextitem: pytest.Item | None) -> Ending:
        self._reports, self._warnings = [], []
        item.user_properties.clear()
        try:
            # Fixtures were kept for the case that was expected next, which need not be this one.
            patches.tear_down_to(item.session, item)
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=nextitem)
        except BaseException as error:
            text = "".join(traceback.format_exception(error))
            self._rank.fail("call" if self._reports else "setup", _describe(error), error, text)
            stop = str(error) if isinstance(error, pytest.exit.Exception) else None
            return Ending(RankReport(stop=stop), needs_new_process=True)
        patches.drop_sections(item)
        report = RankReport(
            xfail=patches.xfail_mark(item),
            durations={report.when: float(report.duration) for report in self._reports},
            sections=[(title, clip(text)) for title, text in self._reports[-1].sections],
            properties=[(_plain(name), _plain(value)) for name, value in item.user_properties],
            warnings=self._warnings,
        )
        skipped = next((r for r in self._reports[:2] if r.skipped and not hasattr(r, "wasxfail")), None)
        return Ending(report, _skip(skipped, item) if skipped else None)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        # The harness has set the current device, so this advice is not for the test's author.
        warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
        # This comes ahead of any plugin that reruns. A rerun is of the whole crew, so it is the controller's.
        self._reports = patches.runtestprotocol(item, log=False, nextitem=nextitem)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        self._rank.enter("call")
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        self._rank.enter("teardown")
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        if getpid() != self._pid:
            linux.exit_now(1)  # A child that the test forked has run on into pytest.
        rank, phase = self._rank, call.when
        assert phase != "collect"
        raised = call.excinfo and not _is_skip(call.excinfo.value)
        # Making the report can take a second, so the failure goes first. Or the clock stops, if a prompt may open.
        failure = self._announce(phase, call, None) if raised and not self._debugs else None
        if raised and self._debugs:
            rank.send(Paused())
        report = yield
        expected = getattr(report, "wasxfail", None) if report.skipped else None
        strict_xpass = call.excinfo is None and str(report.longrepr).startswith("[XPASS(strict)]")
        if self._debugs and report.failed and call.excinfo:
            rank.debugger.post_mortem(call.excinfo.value, call.excinfo.tb)
        if expected is not None or (report.failed and not strict_xpass):
            crash = getattr(report.longrepr, "reprcrash", None)
            explained = replace(
                failure or self._announce(phase, call, report),
                traceback=clip(report.longreprtext),
                where=(str(crash.path), crash.lineno or 0) if crash else None,
                expected=None if expected is None else str(expected),
            )
            rank.send(explained)
        elif failure:
            rank.send(Retracted())  # A plugin has turned this exception into a skip or a pass.
        if raised and self._debugs:
            rank.send(Resumed())
        return report

    def _announce(self, phase: Phase, call: pytest.CallInfo[None], report: Any) -> Failure:
        if call.excinfo:
            return self._rank.fail(phase, _describe(call.excinfo.value), call.excinfo.value)
        return self._rank.fail(phase, str(report.longrepr))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest" and len(self._warnings) < 100:
            w = warning_message
            line = w.lineno if isinstance(w.lineno, int) else 0  # warnings.showwarning takes anything.
            self._warnings.append(RecordedWarning(clip(str(w.message)), w.category.__name__, str(w.filename), line))

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool:
        return True  # The controller keeps the time.


class _IsolationHooks:
    """A pytest plugin. Wider-scoped fixtures are set up first, and what they change stays."""

    def __init__(self, isolation: Isolation) -> None:
        self._isolation = isolation

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        with patches.after_function_fixtures(item, self._isolation.restore):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            self._isolation.remember()
            return (yield)
        with self._isolation.for_later_jobs():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        self._isolation.remember()
        try:
            return (yield)
        finally:
            self._isolation.note_lasting_changes()


def _describe(error: BaseException) -> str:
    """As pytest's own summary would put it."""
    if isinstance(error, SystemExit):
        return loop.describe(error)
    text = pytest.ExceptionInfo.from_exception(error).exconly(tryshort=True)
    return f"AssertionError: {text}" if text.startswith("assert ") else text


def _plain(value: object) -> object:
    """The value as JSON can hold it, with text for the parts that it can't."""
    if isinstance(value, dict):
        return {str(key): _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    if isinstance(value, float):
        return float(value)
    return value if value is None or type(value) in (bool, int) else str(value)


def _is_skip(error: BaseException) -> bool:
    return isinstance(error, pytest.skip.Exception) or type(error).__name__ == "SkipTest"


def _skip(report: pytest.TestReport, item: pytest.Item) -> Skip:
    # A plugin that turns a report into a skip may leave it without pytest's (path, line, reason).
    path, line, reason = report.longrepr if isinstance(report.longrepr, tuple) else (item.path, 0, report.longreprtext)
    phase: Phase = "setup" if report.when == "setup" else "call"
    return Skip(phase, str(reason).removeprefix("Skipped: "), (str(path), int(line or 0)))


def _save_coverage() -> None:
    """Save after every case, since a later one may kill this rank. pytest-cov combines the files."""
    coverage: Any = sys.modules.get("coverage")
    if coverage and (running := coverage.Coverage.current()):
        running.save()
