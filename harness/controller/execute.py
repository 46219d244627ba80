"""Runs one case on a crew, from lease to verdict."""

from __future__ import annotations

import dataclasses
import itertools
import time
from dataclasses import dataclass, field

from harness import parameters
from harness.controller import placement
from harness.controller.console import Console
from harness.controller.crew import Crew
from harness.controller.links import NodeLost
from harness.controller.plan import Case
from harness.controller.pool import Pool
from harness.controller.schedule import Schedule
from harness.controller.watch import GRACE, Watch
from harness.verdict.evidence import Evidence
from harness.verdict.finding import Finding
from harness.verdict.merge import Verdict, merge
from harness.verdict.words import name
from harness.wire import Message

_START_UP_ALLOWANCE = 60.0
_folders = itertools.count()


@dataclass
class Outcome:
    verdict: Verdict
    ranks: list[Evidence] = field(default_factory=list)
    results: dict[int, Message] = field(default_factory=dict)  # Each rank's "done" message.
    duration: float = 0.0
    shares_gpu: bool = False
    lacks_hardware: bool = False
    stop: str | None = None  # Why the run can't go on.


class Executor:
    def __init__(self, pool: Pool, schedule: Schedule, console: Console, forks: bool) -> None:
        self._pool, self._schedule, self._console = pool, schedule, console
        self._forks = forks

    def run(self, case: Case, timeout: float) -> Outcome:
        if case.error is not None:
            return Outcome(Verdict("failed", case.error, "setup"))
        if case.skip is not None:
            return Outcome(Verdict("skipped", case.skip, "setup"), lacks_hardware=case.lacks_hardware)
        with self._pool.busy:
            try:
                self._pool.lease_for(case)
                if case.needs.memory and (short := placement.lacks_memory(self._pool.places(case), case.needs.memory)):
                    return Outcome(Verdict("skipped", short, "setup"), lacks_hardware=True)
                return self._run_on_crew(case, timeout)
            except NodeLost as lost:
                ranks = tuple(rank for rank, place in enumerate(self._pool.places(case)) if place.node == lost.node)
                what = "the supervisor" if lost.node == 0 else f"node {lost.node} ({self._pool.nodes[lost.node].name})"
                headline = f"{name(ranks) + ': ' if ranks else ''}lost {what}: {lost}"
                return Outcome(Verdict("failed", headline, culprits=ranks), stop=f"lost {what}")

    def _ready_crew(self, case: Case, timeout: float) -> tuple[Crew, Finding | None]:
        pool, limit = self._pool, timeout + _START_UP_ALLOWANCE
        while True:
            crew = pool.crew_for(case)
            in_time = pool.wait(lambda: len(crew.ready) == crew.size or crew.broken, 30 if crew.used else limit)  # noqa: B023
            if in_time and not crew.broken:
                pool.look_ahead(case)
                return crew, None
            if in_time and not crew.used:
                pool.wait(lambda: all(rank.broken for rank in crew.ranks), GRACE)  # noqa: B023
            pool.halt(crew, stacks=not in_time)
            if not crew.used:  # Otherwise the trouble is an earlier case's legacy, and new ranks are the cure.
                late = tuple(rank for rank in range(crew.size) if rank not in crew.ready)
                finding = Finding("timeout", late, f"{name(late)} did not start within {limit:g} s")
                return crew, None if in_time else finding

    def _run_on_crew(self, case: Case, timeout: float) -> Outcome:
        crew, finding = self._ready_crew(case, timeout)
        started = time.monotonic()
        following = self._schedule.next_on_crew(case)
        keep_for = None if case.single_use else following
        forked = self._forks and case.mode != "suite" and not case.needs.env
        if not crew.ending:
            crew.used, crew.holds_fixtures = (
                True,
                keep_for is not None and (crew.holds_fixtures or case.has_wide_fixtures),
            )
            crew.tell(
                "run",
                id=case.item.nodeid,
                next=keep_for and keep_for.nodeid,
                fingerprint=None if forked and crew.nodes == [0] else parameters.fingerprint(case.item),
                folder=f"shared{next(_folders)}" if len(crew.nodes) == 1 else None,
                wait_for_gpu=case.needs.watch,
            )
            try:
                finding = Watch(self._pool, crew, self._console, case.item.nodeid, timeout).run()
            except BaseException:
                crew.halt()  # What these ranks say from now on must not be taken for another case's.
                raise
        ranks, results = [dataclasses.replace(rank) for rank in crew.ranks], crew.results
        verdict = merge(ranks, finding)
        outcome = Outcome(verdict, ranks, results, time.monotonic() - started, placement.shares_gpu(crew.places))
        outcome.stop = next((f"pytest.exit: {r['stop']}" for r in results.values() if r.get("stop")), None)
        self._pool.heavy |= forked and any(result.get("heavy") for result in results.values())
        if not crew.ending:
            self._dispose(crew, case, verdict, reuse=keep_for is not None)
        if following is None:
            self._pool.close_unneeded(case)
        return outcome

    def _dispose(self, crew: Crew, case: Case, verdict: Verdict, reuse: bool) -> None:
        failed = verdict.outcome == "failed"
        if crew.exited or (crew.ledger.unmatched() and (failed or not any(rank.threads for rank in crew.ranks))):
            self._pool.halt(crew)
            return
        spent = any(result.get("spent") for result in crew.results.values())
        # Only in "group" mode is all that a failure may have left half done thrown away before the next case.
        spent |= failed and (case.mode != "group" or not case.watch or any("CUDA error" in c for c in verdict.causes))
        if reuse and not spent:
            crew.turn_over()
        else:
            crew.clear()
            self._pool.close([crew], wait=False)
