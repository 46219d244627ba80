"""Merges the ranks' evidence into the one verdict of a job."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from harness.model.jobs import PHASES, Phase
from harness.verdict.evidence import Evidence
from harness.verdict.finding import Finding
from harness.verdict.words import join, name, sides

MOST_SHOWN = 16  # Distinct tracebacks, stacks or outputs in one report.
_LONGEST_CAUSE = 400


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["passed", "failed", "skipped", "xfailed", "xpassed"]
    headline: str = ""  # For a failure, who and why. Otherwise the reason for a skip or xfail.
    phase: Phase = "call"
    culprits: tuple[int, ...] = ()
    evidence: list[tuple[str, str]] = field(default_factory=list)  # Titled tracebacks and stacks.
    where: tuple[str, int] | None = None
    causes: tuple[str, ...] = ()  # Each distinct cause, uncut.
    expected: str | None = None  # The reason, where the workload expected every cause.


def exit_cause(code: int) -> str:
    if code >= 0:
        return f"exited with code {code} before the case ended"
    known = {sig.value: sig.name for sig in signal.Signals}
    return f"killed by {known.get(-code, f'signal {-code}')}"


def _death(evidence: Evidence) -> str:
    assert evidence.exit is not None
    cause = exit_cause(evidence.exit)
    if evidence.exit == -signal.SIGABRT and (said := re.search(r"what\(\): +(.+)", evidence.stderr)):
        cause += f": {said[1]}"
    return cause


def _cause(evidence: Evidence) -> str:
    return evidence.failures[0].message if evidence.failures else _death(evidence)


def _first_line(text: str) -> str:
    line = text.strip().partition("\n")[0]
    return line if len(line) <= _LONGEST_CAUSE else line[:_LONGEST_CAUSE] + "..."


def _phase(evidence: Evidence) -> Phase:
    return evidence.failures[0].phase if evidence.failures else evidence.phase


def _likeness(evidence: Evidence) -> tuple[object, ...]:
    """Equal for ranks whose trouble differs at most in local values."""
    return (*((f.phase, f.message, f.where) for f in evidence.failures), evidence.exit, evidence.stack)


def _show(ranks: Sequence[Evidence], chosen: list[int]) -> list[tuple[str, str]]:
    shown = []
    for side in sides(chosen, lambda rank: _likeness(ranks[rank])).values():
        evidence = ranks[side[0]]
        title = name(side) + (f" (as on rank {side[0]})" if len(side) > 1 else "")
        shown += [(f"{title}, in {f.phase}", f.traceback or f.message) for f in evidence.failures]
        if evidence.exit is not None:
            shown.append((title, f"{_death(evidence)}\n{evidence.stack}".strip()))
        elif evidence.stack:
            shown.append((f"stack of {title}", evidence.stack.strip()))
    return cap(shown)


def cap(titled: list[tuple[str, str]]) -> list[tuple[str, str]]:
    rest = titled[MOST_SHOWN:]
    return titled[:MOST_SHOWN] + ([(f"{len(rest)} more", join([title for title, _ in rest], 8))] if rest else [])


def merge(ranks: Sequence[Evidence], finding: Finding | None = None) -> Verdict:
    everyone = range(len(ranks))
    broken = [rank for rank in everyone if ranks[rank].broken]
    culprits = [rank for rank in broken if not ranks[rank].lost_a_peer]
    if finding:
        evidence = [("what each rank is in", "\n".join(finding.details))] if finding.details else []
        others = [rank for rank in everyone if rank in culprits or rank not in broken]
        evidence += _show(ranks, sorted(others, key=lambda rank: rank not in finding.culprits))
        phase = min((_phase(ranks[rank]) for rank in finding.culprits), key=PHASES.index)
        # Only a hang belongs to the phase that the rank is in; the rest is about what the job did.
        phase = phase if finding.kind in ("timeout", "stopped") else "call"
        return Verdict("failed", finding.headline, phase, finding.culprits, evidence, causes=(finding.headline,))
    if broken:
        return _merge_broken(ranks, culprits or broken, broken)
    if silent := [rank for rank in everyone if not ranks[rank].done]:
        headline = f"{name(silent)} never reported"
        return Verdict("failed", headline, culprits=tuple(silent), causes=(headline,))
    if (skip := ranks[0].skip) and all(evidence.skip for evidence in ranks):
        return Verdict("skipped", skip.reason, skip.phase, where=skip.where)
    return Verdict("passed")


def _merge_broken(ranks: Sequence[Evidence], culprits: list[int], broken: list[int]) -> Verdict:
    lines = sides(culprits, lambda rank: _first_line(_cause(ranks[rank])))
    ordered = sorted(lines.items(), key=lambda side: len(side[1]))
    headline = join([f"{name(side)}: {line}" for line, side in ordered], 3)
    evidence = _show(ranks, [rank for _, side in ordered for rank in side])
    if victims := sorted(set(broken) - set(culprits)):
        evidence.append((name(victims), "Lost the connection to a failed rank."))
    if ended := [rank for rank, e in enumerate(ranks) if not e.broken and not e.finished]:
        evidence.append((name(ended), "Had not finished, and had not failed. Ended by the harness."))
    first = ranks[ordered[0][1][0]]
    reasons = [f.expected for rank in culprits for f in ranks[rank].failures]
    crashed = any(not ranks[rank].failures for rank in culprits)
    return Verdict(
        "failed",
        headline,
        min((_phase(ranks[rank]) for rank in culprits), key=PHASES.index),
        tuple(culprits),
        evidence,
        where=first.failures[0].where if first.failures else None,
        causes=tuple(dict.fromkeys(_cause(ranks[rank]) for rank in culprits)),
        expected=None if crashed or None in reasons else reasons[0],
    )
