"""Turns collected tests into jobs: what each needs, and whether this hardware has it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pytest
from msgspec.structs import replace

from harness import backends
from harness.engine import placement
from harness.model.hardware import Node
from harness.model.jobs import CrewSpec, Isolation, Job, Policy
from harness.workloads.pytest import marker, patches
from harness.workloads.pytest.marker import MarkerError, Needs
from harness.workloads.pytest.messages import Startup
from harness.workloads.pytest.options import Settings

_START_THEIR_OWN_RANKS = {
    "MultiProcessTestCase",
    "MultiProcContinuousTest",
    "MultiProcContinousTest",  # As torch 2.6 spells it.
    "MultiThreadedTestCase",
    "DistributedExec",  # DeepSpeed's.
}


@dataclass(eq=False)
class Case:
    """A test that the harness reports on. It runs as its job, unless it has an error or a skip."""

    item: pytest.Item
    job: Job
    timeout: float | None = None  # The marker's.
    error: str | None = None
    skip: str | None = None
    lacks_hardware: bool = False

    @property
    def runs(self) -> bool:
        return self.error is None and self.skip is None


def plan(items: Sequence[pytest.Item], settings: Settings, nodes: Sequence[Node], backend: str) -> list[Case]:
    """A job's id is the position of its test among `items`. Tests that pytest should run as usual are left out."""
    cases = [
        _case(index, item, settings, nodes, backend) for index, item in enumerate(items) if _is_case(item, settings)
    ]
    by_spec = defaultdict(list)
    for case in cases:
        if case.runs:
            by_spec[case.job.crew].append(case)
    for spec, alike in by_spec.items():
        startup = Startup(None if spec.isolate == "none" else _files([case.item for case in alike]))
        for case in alike:
            case.job = replace(case.job, startup=startup)
    return cases


def _is_case(item: pytest.Item, settings: Settings) -> bool:
    if item.get_closest_marker("ranks"):
        return True
    ancestors = {cls.__name__ for cls in getattr(getattr(item, "cls", None), "__mro__", ())}
    return bool(settings.workers) and not ancestors & _START_THEIR_OWN_RANKS


def _files(items: list[pytest.Item]) -> list[str]:
    """Relative to where the run was started, which may be another folder on each node."""
    start = items[0].config.invocation_params.dir
    paths = dict.fromkeys(item.path for item in items)
    return [str(path.relative_to(start) if path.is_relative_to(start) else path) for path in paths]


def _case(index: int, item: pytest.Item, settings: Settings, nodes: Sequence[Node], backend: str) -> Case:
    size, needs, skip = settings.workers, Needs(init=False), None
    isolate: Isolation = "none"
    if mark := item.get_closest_marker("ranks"):
        try:
            size, needs, isolate = _read_marker(item, mark, settings, nodes)
            skip = patches.skip_reason(item)
        except (MarkerError, pytest.fail.Exception) as error:
            return Case(item, Job(index, item.nodeid, CrewSpec(0, backend)), error=str(error))
    wanted = backends.BY_NAME[needs.backend or backend]
    spec = CrewSpec(
        size,
        wanted.name,
        isolate,
        needs.init,
        watch=settings.watch and needs.watch,
        env=tuple(tuple(sorted(needs.env_for(rank).items())) for rank in range(size)) if needs.env else (),
        uses_gpus=wanted.needs_gpu or bool(needs.gpus or needs.memory),
        one_node=needs.one_node,
    )
    places = placement.place(spec, nodes)
    # Warm ranks take up to a third of the memory, so a case that needs under half can have them beside it.
    spec = replace(spec, exclusive=needs.exclusive or placement.lacks_memory(places, 2 * needs.memory) is not None)
    # watch=False says that the test stops or abandons things on purpose.
    policy = Policy(may_stop=not needs.watch, may_abandon=not needs.watch)
    keeps_state = isolate == "none" or bool(patches.wide_fixtures(item))
    case = Case(item, Job(index, item.nodeid, spec, policy, needs.memory, keeps_state), needs.timeout, skip=skip)
    if max(place.local_size for place in places) > placement.MOST_RANKS_A_NODE:
        case.error = f"{size} ranks: a node takes at most {placement.MOST_RANKS_A_NODE}; use fewer, or more nodes"
    elif skip is None and spec.uses_gpus:
        case.skip = placement.shortfall(places, needs.gpus)
        if wanted.needs_gpu and not all(place.gpu for place in places):
            case.skip = f"needs {wanted.title}, and there is no GPU"
        elif wanted.needs_gpu and case.skip is None and wanted.name != backend:
            case.skip = f"needs {wanted.title}, and this run's backend is {backend}"
        case.lacks_hardware = case.skip is not None
    return case


def _read_marker(
    item: pytest.Item, mark: pytest.Mark, settings: Settings, nodes: Sequence[Node]
) -> tuple[int, Needs, Isolation]:
    sizes, needs = marker.parse_sizes(mark.args), marker.parse_needs(mark.kwargs)
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if len(sizes) > 1 and marker.SIZE_PARAMETER not in params:
        raise MarkerError("ranks can have only one size on a unittest method or a pytest.param: keep one")
    size: Any = params[marker.SIZE_PARAMETER] if len(sizes) > 1 else sizes[0]
    if size == "all":
        size = settings.workers if settings.workers > 1 else max(2, len(nodes[0].gpus))
    marker.check_fits(needs, size)
    isolate: Any = needs.isolate or settings.isolate
    if isolate == "shared" and not needs.init:
        isolate = "group"
    holder = next((f for f in patches.wide_fixtures(item) if "world" in f.argnames), None)
    if holder and isolate != "shared" and patches.is_our_fixture(item, "world"):
        raise MarkerError(
            f"the {holder.scope}-scoped fixture {holder.argname!r} requests world, whose group ends with each "
            'test: add isolate="shared" to the ranks marker, or make the fixture function-scoped'
        )
    for bug in item.iter_markers("upstream_bug"):
        marker.parse_bug(bug.args, bug.kwargs)
    return size, needs, isolate
