"""What is known of the jobs to come."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

from harness import backends
from harness.model.jobs import CrewSpec, Job

_WORTH_ROTATING = 32  # Jobs soon to come. Another crew costs as much as a dozen groups.


class Schedule:
    def __init__(self, jobs: Iterable[Job], side_by_side: bool = False) -> None:
        """With `side_by_side`, other controllers share these jobs out, and only `up_next` is known to be ours."""
        self.jobs = list(jobs)
        self.side_by_side = side_by_side
        self.up_next: Job | None = None
        self._position = {job.id: index for index, job in enumerate(self.jobs)}
        by_spec: dict[CrewSpec, list[Job]] = defaultdict(list)
        for job in self.jobs:
            by_spec[job.crew].append(job)
        self._successor = {a.id: b for alike in by_spec.values() for a, b in pairwise(alike)}
        self._rotating = {spec for spec, alike in by_spec.items() if not side_by_side and all(map(_can_rotate, alike))}

    def upcoming(self, job: Job, count: int) -> list[Job]:
        if self.side_by_side:
            return [self.up_next] if self.up_next else []
        start = self._position[job.id] + 1
        return self.jobs[start : start + count]

    def successor(self, job: Job) -> Job | None:
        """The next job that can run on the same crew."""
        return self._successor.get(job.id)

    def rotates(self, job: Job) -> bool:
        """Whether several crews take turns, so that one makes its group while another runs."""
        if job.crew not in self._rotating:
            return False
        return sum(other.crew == job.crew for other in self.upcoming(job, 2 * _WORTH_ROTATING)) >= _WORTH_ROTATING


def _can_rotate(job: Job) -> bool:
    # Each crew would set up the state for itself, where the user expects that to be done once.
    spec = job.crew
    slow = backends.BY_NAME[spec.backend].slow_to_connect
    return slow and spec.isolate == "group" and not (spec.env or job.keeps_state)
