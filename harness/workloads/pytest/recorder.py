"""Writes --harness-json and --harness-html from the session's reports."""

from __future__ import annotations

from datetime import datetime, timezone
from pathlib import Path

import pytest

import harness
from harness.model.results import CaseResult, CaseVerdict, Result
from harness.results.file import Writer
from harness.workloads.pytest.messages import facts_of


def _case(reports: list[pytest.TestReport]) -> CaseResult:
    """Plugins may have changed the reports since they were made, so the verdict is read from them."""
    deciding = next((r for r in reports if r.failed), None) or next(
        (r for r in reports if r.skipped or hasattr(r, "wasxfail")), reports[-1]
    )
    facts = next(filter(None, map(facts_of, reports)), None)
    case = facts.case if facts else CaseResult(deciding.nodeid, "passed")
    verdict: CaseVerdict = deciding.outcome
    if hasattr(deciding, "wasxfail") and not deciding.failed:
        verdict = "upstream_bug" if case.bug else "xpassed" if deciding.passed else "xfailed"
    case.id, case.verdict, case.duration = deciding.nodeid, verdict, round(sum(r.duration for r in reports), 4)
    case.message = "" if verdict == "passed" else case.message or _message(deciding)
    if verdict in ("failed", "upstream_bug"):
        case.output = list(reports[-1].sections)
        case.evidence = case.evidence or [("traceback", deciding.longreprtext)]
    case.properties = [(str(name), str(value)) for name, value in reports[-1].user_properties]
    return case


def _message(report: pytest.TestReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    return crash.message if crash else report.longreprtext


class Recorder:
    """A pytest plugin."""

    def __init__(self, config: pytest.Config) -> None:
        def path(given: str | None) -> Path | None:
            return config.invocation_params.dir / Path(given).expanduser() if given else None

        self._json, self._html = path(config.option.harness_json), path(config.option.harness_html)
        if self._json == self._html:
            raise pytest.UsageError("--harness-json and --harness-html name the same file: give each its own")
        started = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self._result = Result(harness=harness.__version__, started=started, nodes=[], cases=[], complete=False)
        self._open: dict[str, list[pytest.TestReport]] = {}
        try:  # Now, and not after an hour of cases.
            if self._html:
                self._html.parent.mkdir(parents=True, exist_ok=True)
                self._html.write_text("<!doctype html><title>harness</title>The run did not finish.")
            self._writer = Writer(self._json) if self._json else None
        except OSError as error:
            raise pytest.UsageError(f"can't write the results to {error.filename}: {error.strerror}") from None
        if self._writer:
            self._writer.begin(self._result)

    def _add(self, case: CaseResult) -> None:
        self._result.cases.append(case)
        if self._writer:
            self._writer.add(case)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            evidence = [("traceback", report.longreprtext)]
            self._add(CaseResult(report.nodeid, "failed", message="collection failed", evidence=evidence))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._open.pop(nodeid, None)  # An attempt that a rerun replaces.

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not self._result.nodes and (facts := facts_of(report)) and facts.run:
            self._result.backend, self._result.nodes = facts.run.backend, facts.run.nodes
            if self._writer:
                self._writer.begin(self._result)
        reports = self._open.setdefault(report.nodeid, [])
        reports.append(report)
        if report.when not in ("setup", "call"):  # xdist reports a crashed worker with a phase of "???".
            del self._open[report.nodeid]
            if all(r.outcome in ("passed", "failed", "skipped") for r in reports):
                self._add(_case(reports))

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        ran_through = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        self._result.complete = ran_through and not (session.shouldfail or session.shouldstop)
        self._result.exit_status = int(session.exitstatus)
        if self._writer:
            self._writer.close(self._result)
        if self._html:
            from harness.results import page

            page.write(self._html, self._result)
