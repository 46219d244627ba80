"""What is known of the cases to come. Under xdist, that is only the next one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

import pytest

from harness.controller.plan import Case

_WORTH_ROTATING = 32  # Cases soon to come. Another crew costs as much as a dozen groups.


class Schedule:
    def __init__(self, cases: Iterable[Case], side_by_side: bool) -> None:
        self.side_by_side = side_by_side
        self.nextitem: pytest.Item | None = None
        self._order = [case for case in cases if case.skip is None and case.error is None]
        self._position = {case.item: index for index, case in enumerate(self._order)}
        self._by_key: dict[str, list[Case]] = defaultdict(list)
        for case in self._order:
            self._by_key[case.key].append(case)
        self._successor = {a: b for alike in self._by_key.values() for a, b in pairwise(alike)}
        self._rotating = {
            key
            for key, alike in self._by_key.items()
            if len(alike) >= _WORTH_ROTATING and not side_by_side and all(map(_can_rotate, alike))
        }

    def rotates(self, case: Case) -> bool:
        """Whether several crews take turns, so that one makes its NCCL group while another runs."""
        if case.key not in self._rotating:
            return False
        return sum(other.key == case.key for other in self.upcoming(case, 2 * _WORTH_ROTATING)) >= _WORTH_ROTATING

    def upcoming(self, case: Case, count: int) -> list[Case]:
        if self.side_by_side:
            return [self._order[self._position[self.nextitem]]] if self.nextitem in self._position else []
        start = self._position[case.item] + 1
        return self._order[start : start + count]

    def next_on_crew(self, case: Case) -> pytest.Item | None:
        """The test for which this case's crew should keep its fixtures. None if the crew is then done."""
        if self.side_by_side:
            return self.nextitem
        return self._successor[case].item if case in self._successor else None

    def files(self, case: Case) -> list[str] | None:
        """What a new interpreter must collect, relative to where the run was started."""
        if case.mode == "suite":
            return None
        start = case.item.config.invocation_params.dir
        paths = dict.fromkeys(other.item.path for other in self._by_key[case.key])
        return [str(path.relative_to(start) if path.is_relative_to(start) else path) for path in paths]


def _can_rotate(case: Case) -> bool:
    # Each crew would set up a wider-scoped fixture for itself, where the user expects it to be done once.
    return case.backend == "nccl" and case.mode == "group" and not (case.needs.env or case.has_wide_fixtures)
