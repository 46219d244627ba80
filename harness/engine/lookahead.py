"""Starts the crews that the next jobs need, in other processes, while one job runs."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable

from harness.engine.dispatcher import Dispatcher
from harness.engine.pool import Pool
from harness.engine.schedule import Schedule
from harness.model.jobs import CrewSpec, Job

_MOST_AHEAD = 3  # The driver makes contexts and communicators one at a time, so more gains nothing.
_HORIZON = 24


def look_ahead(
    running: Job, schedule: Schedule, pool: Pool, dispatcher: Dispatcher, has_gpus_for: Callable[[CrewSpec], bool]
) -> None:
    if _wants_the_machine(running.crew):
        return
    depth = max(1, min(_MOST_AHEAD, len(os.sched_getaffinity(0)) // running.crew.size - 1))
    wanted: Counter[CrewSpec] = Counter()
    upcoming = schedule.upcoming(running, _HORIZON)
    for position, job in enumerate(upcoming):
        spec = job.crew
        if position >= depth and not spec.env:  # A new interpreter needs a longer run-up than a fork.
            continue
        if _wants_the_machine(spec) or not has_gpus_for(spec):
            break
        wanted[spec] += 1
        takes_turns = job.single_use or (position < depth and schedule.rotates(job))
        if len(pool.matching(spec)) >= (min(depth, wanted[spec]) + (spec == running.crew) if takes_turns else 1):
            continue
        in_demand = {other.crew for other in (running, *upcoming)}
        idle = [crew for crew in pool.rivals(spec) if crew.spec not in in_demand and not crew.keeps_state]
        while idle and not pool.has_room(spec):
            dispatcher.close([idle.pop(0)], wait=False)
        if pool.has_room(spec):
            dispatcher.start(job)


def _wants_the_machine(spec: CrewSpec) -> bool:
    return spec.exclusive or spec.isolate == "none"
