"""Follows one running case, and decides when there is nothing more to wait for."""

from __future__ import annotations

import time

from harness.controller.console import Console
from harness.controller.crew import Crew
from harness.controller.pool import Pool
from harness.verdict.diagnose import diagnose, standstill, waits
from harness.verdict.finding import Finding
from harness.verdict.words import join, name

PROBE_EVERY = 0.25
PROBE_AFTER_FAILURE = 0.01
SETTLE = 1.0  # How long a finding must last: ranks are seen at slightly different moments.
SETTLE_STOPPED = 2.0
GRACE = 0.5  # After a failure, for other ranks to fail in their own way.
TEARDOWN_GRACE = 10.0  # After a failure, where all ranks are cleaning up and none is stuck.
SLOW_AFTER = 30.0
NODE_SILENCE = 10.0


class Watch:
    def __init__(self, pool: Pool, crew: Crew, console: Console, label: str, timeout: float) -> None:
        self._pool, self._crew, self._console = pool, crew, console
        self._label, self._timeout = label, timeout
        self._began = time.monotonic()
        self._clock = 0.0  # Seconds that count: none do while a rank is in the debugger.
        self._failed_at: float | None = None
        self._suspicion: tuple[Finding | None, float] = (None, 0.0)
        self._slow_at = SLOW_AFTER

    def run(self) -> Finding | None:
        """Return when every rank is done, or the crew has been halted."""
        crew = self._crew
        last, probe_at = time.monotonic(), PROBE_EVERY
        while len(crew.results) < crew.size:
            paused = bool(crew.paused)
            self._pool.pump(PROBE_EVERY if paused else min(probe_at, self._timeout) - self._clock)
            now = time.monotonic()
            # A long gap is the controller's own, as after Ctrl-Z, and no fault of the case.
            self._clock += 0 if paused else min(now - last, 2.0)
            last = now
            if crew.paused or len(crew.results) == crew.size:
                self._began = now
                continue
            if not crew.broken:
                self._failed_at = None
            elif self._failed_at is None:
                self._failed_at = probe_at = self._clock
            if self._clock < min(probe_at, self._timeout):
                continue
            finding = self._look()
            if self._failed_at is not None:
                if self._clock >= self._timeout or self._seen_enough(self._clock - self._failed_at):
                    self._pool.halt(crew)
                    return self._diagnose()
            elif finding:
                self._pool.halt(crew, stacks=True)
                return finding
            crew.probe()
            probe_at = self._clock + (PROBE_EVERY if self._failed_at is None else PROBE_AFTER_FAILURE)
        return self._diagnose()

    def _diagnose(self) -> Finding | None:
        return diagnose(self._crew.ledger, self._crew.ranks) if self._crew.first.watch else None

    def _look(self) -> Finding | None:
        crew, links = self._crew, self._pool.links
        for node in crew.nodes:
            if node and time.monotonic() - max(links.heard[node], self._began) > NODE_SILENCE:
                raise links.lose(node, f"it has not answered for {NODE_SILENCE:g} s")
        stopped = [rank for rank, evidence in enumerate(crew.ranks) if evidence.stopped]
        if stopped and crew.first.needs.watch:
            finding: Finding | None = Finding(
                "stopped", tuple(stopped), f"{name(stopped)}: stopped by a signal (SIGSTOP)"
            )
        else:
            finding = self._diagnose()
        if finding != self._suspicion[0]:
            self._suspicion = (finding, self._clock)
        elif finding and self._clock - self._suspicion[1] >= (SETTLE_STOPPED if stopped else SETTLE):
            return finding
        if self._clock >= self._timeout:
            culprits, clauses = standstill(crew.ledger, crew.ranks)
            return Finding("timeout", tuple(culprits), f"timeout after {self._timeout:g} s: {join(clauses)}")
        if self._clock >= self._slow_at:
            self._slow_at *= 2
            clauses = standstill(crew.ledger, crew.ranks)[1]
            self._console.say(f"harness: {self._label} has run for {self._clock:.0f} s: {join(clauses)}")
        return None

    def _seen_enough(self, since_failure: float) -> bool:
        """The case has failed. Is there still a traceback, a cause or a clean-up worth waiting for?"""
        crew = self._crew
        culprits = [rank for rank in crew.ranks if rank.broken and not rank.suffered]
        if since_failure > TEARDOWN_GRACE:
            return True
        if any(f.traceback is None and rank.exit is None for rank in culprits for f in rank.failures):
            return False
        active = [rank for rank in range(crew.size) if rank not in crew.results and rank not in crew.exited]
        stuck = {} if crew.ledger.blind else waits(crew.ledger, crew.ranks)
        if all(rank in stuck for rank in active):
            return True
        if not culprits:  # Only victims so far: the cause may be busy dumping core.
            return since_failure > 3
        tidying = not stuck and not crew.exited and all(crew.ranks[rank].phase == "teardown" for rank in active)
        return since_failure > GRACE and not (tidying and not crew.ledger.unmatched())
