"""One self-contained HTML page, for a run or for a comparison."""

from __future__ import annotations

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import jinja2

from harness.model.results import VERDICTS, CaseResult, KnownBug, Result
from harness.results import measurements
from harness.results.compare import Comparison, stack

_MOST_PLOTS = 100
_WORST_FIRST = ("failed", "upstream_bug", "xfailed", "passed", "xpassed", "skipped")


def _grid(cases: list[CaseResult]) -> dict[str, Any]:
    cells: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for case in cases:
        if {"op", "dtype"} <= case.params.keys():
            cells[case.params["op"], case.params["dtype"]][case.verdict] += 1
    return {
        "ops": sorted({op for op, _ in cells}),
        "dtypes": sorted({dtype for _, dtype in cells}),
        "cells": {key: (min(counts, key=_WORST_FIRST.index), counts) for key, counts in cells.items()},
    }


def _measured(new: Result, old: Result | None) -> list[dict[str, Any]]:
    cases = [case for case in new.cases if case.measurements]
    if not cases:
        return []
    from harness.results.curves import plot  # matplotlib takes half a second to import.

    befores = {case.id: case for case in old.cases} if old else {}
    return [
        {
            "case": case,
            "plot": plot(case, befores.get(case.id)) if index < _MOST_PLOTS else None,
            "table": "\n".join(measurements.table(case)[1:]),
        }
        for index, case in enumerate(cases)
    ]


def write(path: Path, new: Result, old: Result | None = None, found: Comparison | None = None) -> None:
    by_verdict = {verdict: [case for case in new.cases if case.verdict == verdict] for verdict in VERDICTS}
    if found:
        bad, verdict = found.worse, found.verdict
    else:
        bad = bool(by_verdict["failed"] or new.exit_status or not new.complete)
        verdict = "Incomplete" if not new.complete else "Failed" if bad else "Passed"
    bugs: dict[KnownBug | None, list[CaseResult]] = defaultdict(list)
    for case in by_verdict["upstream_bug"]:
        bugs[case.bug].append(case)
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    html = environment.get_template("page.html").render(
        verdict=verdict,
        bad=bad,
        found=found,
        result=new,
        stack=stack(new),
        by_verdict=by_verdict,
        bugs=bugs,
        skips=Counter(case.message for case in by_verdict["skipped"]).most_common(),
        grid=_grid(new.cases),
        measured=_measured(new, old),
        shared_gpu=measurements.SHARED_GPU,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(html, encoding="utf-8", errors="backslashreplace")
