"""Applies an expected failure, once, to the merged verdict."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from harness.verdict.merge import Verdict


@dataclass(frozen=True)
class Xfail:
    reason: str
    strict: bool = False
    names_exceptions: bool = False  # It has `raises=`, which a crash or a hang doesn't meet.


def apply_xfail(verdict: Verdict, mark: Xfail | None) -> Verdict:
    if verdict.outcome == "failed":
        if verdict.expected is not None:
            return replace(verdict, outcome="xfailed", headline=verdict.expected)
        if mark and not mark.names_exceptions:
            return replace(verdict, outcome="xfailed", headline=mark.reason)
    elif verdict.outcome == "passed" and mark:
        if mark.strict:
            return Verdict("failed", f"[XPASS(strict)] {mark.reason}")
        return Verdict("xpassed", mark.reason)
    return verdict


def fails_as(verdict: Verdict, pattern: str) -> bool:
    """Whether a failure is wholly the known one: each of its causes matches."""
    return bool(verdict.causes) and all(re.search(pattern, cause, re.DOTALL) for cause in verdict.causes)
