"""Turns a case's outcome into the three reports that pytest expects of a test."""

from __future__ import annotations

import builtins
import dataclasses
import warnings
from typing import Any

import msgspec
import pytest

from harness.engine.engine import Outcome
from harness.model.jobs import PHASES
from harness.model.results import CaseResult, KnownBug
from harness.verdict.expected import apply_xfail, fails_as
from harness.verdict.merge import Verdict, cap
from harness.verdict.words import name, sides
from harness.workloads.pytest import marker, patches
from harness.workloads.pytest.messages import Facts, RankReport
from harness.workloads.pytest.plan import Case


class CaseReports:
    def __init__(self, case: Case, outcome: Outcome) -> None:
        self._item, self._outcome = case.item, outcome
        done = {rank: evidence.done for rank, evidence in enumerate(outcome.ranks) if evidence.done}
        self._told = {rank: msgspec.convert(one.report or {}, RankReport) for rank, one in done.items()}
        self._verdict, bug, fixed = self._apply_expectations(case.job.crew.backend)
        verdict = self._verdict
        params = case.item.callspec.params if hasattr(case.item, "callspec") else {}
        result = CaseResult(
            case.item.nodeid,
            verdict.outcome,
            ranks=case.job.crew.size,
            backend=case.job.crew.backend,
            message=outcome.verdict.headline if verdict.outcome == "xfailed" else verdict.headline,
            culprits=list(verdict.culprits),
            params={key: str(params[key]).removeprefix("torch.")[:60] for key in ("op", "dtype") if key in params},
            shares_gpu=outcome.shares_gpu,
            lacks_hardware=outcome.lacks_hardware,
            unwatched=outcome.unwatched,
            bug=bug,
            measurements=[measurement for one in done.values() for measurement in one.measurements],
            evidence=verdict.evidence,
        )
        self.facts, self.phase = Facts(result, fixed), verdict.phase
        self.stop = outcome.stop or next((f"pytest.exit: {r.stop}" for r in self._told.values() if r.stop), None)

    def _apply_expectations(self, backend: str) -> tuple[Verdict, KnownBug | None, list[str]]:
        """The verdict after xfail and upstream_bug, the known bug that it is, and those that it no longer has."""
        item, verdict = self._item, self._outcome.verdict
        if not self._outcome.ranks:  # It never ran.
            return verdict, None, []
        marks = [] if item.config.option.runxfail else item.iter_markers("upstream_bug")
        bugs = [bug for mark in marks if (bug := marker.parse_bug(mark.args, mark.kwargs)).backend in (None, backend)]
        for bug in bugs:
            if verdict.outcome == "failed" and fails_as(verdict, bug.match):
                known = dataclasses.replace(verdict, outcome="xfailed", headline=f"upstream bug: {bug.title}")
                return known, KnownBug(str(bug.title), str(bug.link or "")), []
        added = next((report.xfail for report in self._told.values() if report.xfail), None)
        fixed = [str(bug.title) for bug in bugs if verdict.outcome == "passed" and not bug.intermittent]
        return apply_xfail(verdict, added or patches.xfail_mark(item)), None, fixed

    def build(self, now: float) -> dict[str, pytest.TestReport]:
        item, outcome, verdict, told = self._item, self._outcome, self._verdict, self._told.values()
        where = verdict.where or (str(item.path), (item.location[1] or 0) + 1)
        properties = list(item.user_properties)
        for pair in (pair for report in told for pair in report.properties):
            if pair not in properties:
                properties.append(pair)
        durations = {when: max((report.durations.get(when, 0.0) for report in told), default=0.0) for when in PHASES}
        if len(told) < len(outcome.ranks):
            durations = dict.fromkeys(PHASES, 0.0) | {verdict.phase: outcome.duration}
        keywords: Any = dict.fromkeys(item.keywords, 1)
        sections = self._sections()

        reports: dict[str, pytest.TestReport] = {}
        for when in PHASES:
            status: Any = "passed"
            longrepr: Any = None
            extra: dict[str, Any] = {}
            if when == verdict.phase:
                if verdict.outcome in ("failed", "xfailed"):
                    status = "failed" if verdict.outcome == "failed" else "skipped"
                    longrepr = _failure(verdict, self.facts.case.message, where)
                elif verdict.outcome == "skipped":
                    status, longrepr = "skipped", (*where, f"Skipped: {verdict.headline}")
                if verdict.outcome in ("xfailed", "xpassed"):
                    extra["wasxfail"] = verdict.headline
            reports[when] = pytest.TestReport(
                item.nodeid,
                item.location,
                keywords,
                status,
                longrepr,
                when,
                sections if when != "setup" or status != "passed" else (),
                durations[when],
                now - outcome.duration,
                now,
                properties,
                **extra,
            )
        return reports

    def _sections(self) -> list[tuple[str, str]]:
        ranks = self._outcome.ranks
        streams = {
            "Captured stdout": [rank.stdout for rank in ranks],
            "Captured stderr": [rank.stderr for rank in ranks],
        }
        for rank, report in self._told.items():
            for title, text in report.sections:
                streams.setdefault(title, [""] * len(ranks))[rank] += text
        culprits = self._outcome.verdict.culprits
        return [(title, _labelled(texts, culprits)) for title, texts in streams.items() if any(texts)]

    def pass_on_warnings(self) -> None:
        for warning in dict.fromkeys(warning for report in self._told.values() for warning in report.warnings):
            text = warning.text
            category = getattr(builtins, warning.category, None) or getattr(pytest, warning.category, None)
            if category is None:  # xdist must be able to import the class.
                category, text = UserWarning, f"{warning.category}: {text}"
            message = warnings.WarningMessage(text, category, warning.file, warning.line)
            self._item.ihook.pytest_warning_recorded.call_historic(
                kwargs={"warning_message": message, "when": "runtest", "nodeid": self._item.nodeid, "location": None}
            )


def _labelled(texts: list[str], culprits: tuple[int, ...]) -> str:
    folded = sides([rank for rank, text in enumerate(texts) if text], texts.__getitem__)
    ordered = sorted(folded.items(), key=lambda side: not set(side[1]) & set(culprits))
    shown = cap([(name(ranks), text) for text, ranks in ordered])
    return "".join(f"[{label}] {line}\n" for label, text in shown for line in text.splitlines())


def _failure(verdict: Verdict, headline: str, where: tuple[str, int]) -> Any:
    body = "".join(f"\n\n---- {title} ----\n{text.strip(chr(10))}" for title, text in verdict.evidence)
    return patches.failure_repr(headline + body, headline, *where)
