"""Turns a case's outcome into the three reports that pytest expects of a test."""

from __future__ import annotations

import builtins
import dataclasses
import warnings
from typing import Any

import pytest

from harness import marker
from harness.controller.execute import Outcome
from harness.controller.plan import Case
from harness.private import pytest as private
from harness.verdict.evidence import PHASES
from harness.verdict.merge import Verdict, Xfail, apply_xfail, cap, fails_as
from harness.verdict.words import name, sides


def _expectations(case: Case, outcome: Outcome) -> tuple[Verdict, dict[str, Any]]:
    """Apply xfail and upstream_bug, once, to the merged verdict."""
    verdict = outcome.verdict
    if not outcome.ranks:  # It never ran.
        return verdict, {}
    marks = [] if case.item.config.option.runxfail else case.item.iter_markers("upstream_bug")
    bugs = [bug for mark in marks if (bug := marker.parse_bug(mark.args, mark.kwargs)).backend in (None, case.backend)]
    for bug in bugs:
        if verdict.outcome == "failed" and fails_as(verdict, bug.match):
            known = dataclasses.replace(verdict, outcome="xfailed", headline=f"upstream bug: {bug.title}")
            return known, {"bug": {"title": bug.title, "link": bug.link}}
    added = next((Xfail(**result["xfail"]) for result in outcome.results.values() if result.get("xfail")), None)
    fixed = [bug.title for bug in bugs if verdict.outcome == "passed" and not bug.intermittent]
    return apply_xfail(verdict, added or private.xfail_mark(case.item)), {"fixed": fixed} if fixed else {}


def _labelled(texts: list[str], culprits: tuple[int, ...]) -> str:
    folded = sides([rank for rank, text in enumerate(texts) if text], texts.__getitem__)
    ordered = sorted(folded.items(), key=lambda side: not set(side[1]) & set(culprits))
    shown = cap([(name(ranks), text) for text, ranks in ordered])
    return "".join(f"[{label}] {line}\n" for label, text in shown for line in text.splitlines())


def _sections(outcome: Outcome) -> list[tuple[str, str]]:
    streams = {
        "Captured stdout": [rank.stdout for rank in outcome.ranks],
        "Captured stderr": [rank.stderr for rank in outcome.ranks],
    }
    for rank, result in outcome.results.items():
        for title, text in result.get("sections", ()):
            streams.setdefault(title, [""] * len(outcome.ranks))[rank] += text
    return [(title, _labelled(texts, outcome.verdict.culprits)) for title, texts in streams.items() if any(texts)]


def _failure(verdict: Verdict, headline: str, where: tuple[str, int]) -> Any:
    body = "".join(f"\n\n---- {title} ----\n{text.strip(chr(10))}" for title, text in verdict.evidence)
    return private.failure_repr(headline + body, headline, *where)


def build(case: Case, outcome: Outcome, now: float) -> dict[str, pytest.TestReport]:
    item = case.item
    verdict, extras = _expectations(case, outcome)
    results = [outcome.results[rank] for rank in sorted(outcome.results)]
    said = outcome.verdict.headline if verdict.outcome == "xfailed" else verdict.headline
    here = (str(item.path), (item.location[1] or 0) + 1)
    params = item.callspec.params if hasattr(item, "callspec") else {}
    facts = extras | {
        "params": {key: str(params[key]).removeprefix("torch.")[:60] for key in ("op", "dtype") if key in params},
        "ranks": case.size,
        "backend": case.backend,
        "message": said,
        "culprits": list(verdict.culprits),
        "evidence": [list(pair) for pair in verdict.evidence],
        "shares_gpu": outcome.shares_gpu,
        "lacks_hardware": outcome.lacks_hardware,
        "measurements": [m for result in results for m in result.get("measurements", ())],
    }
    properties = list(item.user_properties)
    for pair in (tuple(pair) for result in results for pair in result.get("properties", ())):
        if pair not in properties:
            properties.append(pair)
    durations = {when: max((r.get("durations", {}).get(when, 0.0) for r in results), default=0.0) for when in PHASES}
    if len(results) < len(outcome.ranks):
        durations = dict.fromkeys(PHASES, 0.0) | {verdict.phase: outcome.duration}
    keywords: Any = dict.fromkeys(item.keywords, 1)
    sections = _sections(outcome)

    reports = {}
    for when in PHASES:
        status: Any = "passed"
        longrepr: Any = None
        extra: dict[str, Any] = {}
        if when == verdict.phase:
            extra["harness"] = facts
            if verdict.outcome in ("failed", "xfailed"):
                status = "failed" if verdict.outcome == "failed" else "skipped"
                longrepr = _failure(verdict, said, verdict.where or here)
            elif verdict.outcome == "skipped":
                path, line = results[0]["skip"][1:3] if results else here
                status, longrepr = "skipped", (path, line, f"Skipped: {verdict.headline}")
            if verdict.outcome in ("xfailed", "xpassed"):
                extra["wasxfail"] = verdict.headline
        reports[when] = pytest.TestReport(
            item.nodeid,
            item.location,
            keywords,
            status,
            longrepr,
            when,  # type: ignore[arg-type]
            sections if when != "setup" or status != "passed" else (),
            durations[when],
            now - outcome.duration,
            now,
            properties,
            **extra,
        )
    return reports


def pass_on_warnings(case: Case, outcome: Outcome) -> None:
    seen = [tuple(w.values()) for result in outcome.results.values() for w in result.get("warnings", ())]
    for text, category_name, file, line in dict.fromkeys(seen):
        category = getattr(builtins, category_name, None) or getattr(pytest, category_name, None)
        if category is None:  # xdist must be able to import the class.
            category, text = UserWarning, f"{category_name}: {text}"
        message = warnings.WarningMessage(text, category, file, line)
        case.item.ihook.pytest_warning_recorded.call_historic(
            kwargs={"warning_message": message, "when": "runtest", "nodeid": case.item.nodeid, "location": None}
        )
