"""What got worse, and what got better, between two results."""

from __future__ import annotations

from dataclasses import dataclass, field

import msgspec

from harness.backends import CPU, GPU
from harness.model.results import CaseResult, Result
from harness.results.measurements import slowdowns

_GOOD = ("passed", "xpassed")
_BAD = ("failed", "upstream_bug")

Row = tuple[str, str]  # A case id or a setting, and what there is to say of it.


@dataclass
class Comparison:
    stack: list[Row] = field(default_factory=list)
    new_failures: list[Row] = field(default_factory=list)
    fixes: list[Row] = field(default_factory=list)
    lost: list[Row] = field(default_factory=list)
    slowdowns: list[Row] = field(default_factory=list)
    still_failing: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    incomplete: bool = False

    @property
    def sections(self) -> list[tuple[str, list[Row]]]:
        return [
            ("Stack differences", self.stack),
            ("New failures", self.new_failures),
            ("Fixes", self.fixes),
            ("Lost coverage", self.lost),
            ("Slowdowns", self.slowdowns),
            ("Still failing", self.still_failing),
        ]

    @property
    def worse(self) -> bool:
        return bool(self.new_failures or self.lost or self.slowdowns or self.incomplete)

    @property
    def verdict(self) -> str:
        if not self.worse:
            return "No regression"
        counts = {"new failure(s)": self.new_failures, "lost case(s)": self.lost, "slowdown(s)": self.slowdowns}
        reasons = [f"{len(rows)} {what}" for what, rows in counts.items() if rows]
        return "REGRESSION: " + ", ".join(reasons + ["the new run is incomplete"] * self.incomplete)


def stack(result: Result) -> dict[str, str]:
    """Each version and setting, with the nodes that differ from the first."""
    described = []
    for node in result.nodes:
        gpus = ", ".join(f"{node.gpus.count(name)} x {name}" for name in dict.fromkeys(node.gpus))
        versions = {key: value for key, value in msgspec.to_builtins(node).items() if key not in ("name", "settings")}
        described.append(versions | {"gpus": gpus} | node.settings)
    flat = {"backend": result.backend, "nodes": len(described), **(described[0] if described else {})}
    for index, other in enumerate(described[1:], 1):
        for key in dict.fromkeys([*described[0], *other]):
            if other.get(key) != described[0].get(key):
                flat[f"{key} on node {index}"] = other.get(key) or "none"
    return {key: str(value) for key, value in flat.items() if value}


def _hardware(result: Result) -> list[object]:
    return [(node.cpu, node.gpus) for node in result.nodes]


def _says(case: CaseResult) -> str:
    return f"upstream bug: {title}" if (title := _bug(case)) is not None else case.message.partition("\n")[0]


def _bug(case: CaseResult) -> str | None:
    return case.bug.title if case.bug and case.verdict == "upstream_bug" else None


def _is_new_failure(before: CaseResult | None, after: CaseResult, old_bugs: set[str | None]) -> bool:
    was = before.verdict if before else "skipped"
    if after.verdict == "failed":
        return was != "failed"
    if after.verdict == "upstream_bug":
        return was in _GOOD or (was != "failed" and _bug(after) not in old_bugs)
    return after.verdict == "xfailed" and was == "passed"


def _loss(before: CaseResult, after: CaseResult | None) -> str | None:
    if before.verdict == "skipped":
        return None
    if after is None:
        return "missing"
    if after.verdict == "skipped":
        return f"skipped: {_says(after)}"
    if (before.backend, after.backend) == (GPU.name, CPU.name):
        return f"ran on {GPU.name}, and now on {CPU.name}"
    if after.ranks < before.ranks:
        return f"ran on {before.ranks} ranks, and now on {after.ranks}"
    return None


def _slowdown(before: CaseResult, after: CaseResult) -> str | None:
    if (before.backend, before.ranks, before.shares_gpu) != (after.backend, after.ranks, after.shares_gpu):
        return None
    return next(slowdowns(before, after), None)


def compare(old: Result, new: Result) -> Comparison:
    found = Comparison(incomplete=not new.complete)
    was, now = stack(old), stack(new)
    for key in dict.fromkeys([*was, *now]):
        if was.get(key) != now.get(key):
            found.stack.append((key, f"{was.get(key, 'none')} -> {now.get(key, 'none')}"))
    befores, afters = ({case.id: case for case in result.cases} for result in (old, new))
    old_bugs = set(map(_bug, old.cases))
    same_hardware, measured = _hardware(old) == _hardware(new), False
    for case_id, after in afters.items():
        before = befores.get(case_id)
        if _is_new_failure(before, after, old_bugs):
            found.new_failures.append((case_id, _says(after)))
        elif after.verdict == "failed":
            found.still_failing.append((case_id, _says(after)))
        elif before and before.verdict in _BAD and after.verdict in _GOOD:
            found.fixes.append((case_id, f"was {_says(before)}"))
        if before and before.measurements and after.measurements:
            measured = True
            if same_hardware and (change := _slowdown(before, after)):
                found.slowdowns.append((case_id, change))
    found.lost = [
        (case_id, loss) for case_id, before in befores.items() if (loss := _loss(before, afters.get(case_id)))
    ]
    if measured and not same_hardware:
        found.notes.append("Timings are not compared: the hardware differs.")
    if not old.complete:
        found.notes.append("The old run is incomplete, so it is a weaker baseline.")
    return found
