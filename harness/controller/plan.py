"""Turns collected tests into cases: what each needs, and whether this hardware has it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pytest

from harness import marker
from harness.controller import placement
from harness.controller.placement import Node
from harness.marker import MarkerError, Needs
from harness.options import Settings
from harness.private import pytest as private

_START_THEIR_OWN_RANKS = {
    "MultiProcessTestCase",
    "MultiProcContinuousTest",
    "MultiProcContinousTest",  # As torch 2.6 spells it.
    "MultiThreadedTestCase",
    "DistributedExec",  # DeepSpeed's.
}


@dataclass(eq=False)
class Case:
    item: pytest.Item
    size: int = 0
    needs: Needs = field(default_factory=Needs)
    backend: str = "gloo"
    mode: str = "group"  # As in Seat.
    watch: bool = True
    error: str | None = None
    skip: str | None = None
    lacks_hardware: bool = False
    alone: bool = False  # No other ranks of ours may be on its GPUs.

    @property
    def uses_gpus(self) -> bool:
        return self.backend == "nccl" or bool(self.needs.gpus or self.needs.memory)

    @property
    def single_use(self) -> bool:
        # A test that abandons collectives leaves its ranks in no known state.
        return self.mode == "process" or not self.needs.watch

    @cached_property
    def has_wide_fixtures(self) -> bool:
        return self.mode == "suite" or bool(private.wide_fixtures(self.item))

    @cached_property
    def key(self) -> str:
        """Equal for cases that can run on the same ranks."""
        needs = self.needs
        env = [needs.env_for(rank) for rank in range(self.size)] if needs.env else None
        parts = [self.size, self.backend, self.mode, env, needs.init, self.watch, self.single_use, needs.one_node]
        return json.dumps([*parts, self.uses_gpus, self.alone], sort_keys=True)


def choose_backend(settings: Settings, nodes: Sequence[Node]) -> str:
    if settings.backend == "gloo":
        return "gloo"
    for node in nodes:
        if node.problem:
            raise pytest.UsageError(
                f"{node.name} has GPUs, but CUDA can't use them: {node.problem}\n"
                "Mend the driver or CUDA_VISIBLE_DEVICES, or ask for a CPU run with --harness-backend=gloo."
            )
    if settings.backend == "auto" and not any(node.gpus for node in nodes):
        return "gloo"
    for node in nodes:
        if not (node.gpus and node.stack["nccl"]):
            why = (
                "sees no GPU" if node.stack["nccl"] else f"has torch {node.stack['torch']}, which is built without NCCL"
            )
            raise pytest.UsageError(f"NCCL can't run: {node.name} {why}. For a CPU run, use --harness-backend=gloo.")
    return "nccl"


def plan(item: pytest.Item, settings: Settings, nodes: Sequence[Node], backend: str) -> Case | None:
    """None for a test that pytest should run as usual."""
    mark = item.get_closest_marker("ranks")
    if mark is None:
        ancestors = {cls.__name__ for cls in getattr(getattr(item, "cls", None), "__mro__", ())}
        if not settings.workers or ancestors & _START_THEIR_OWN_RANKS:
            return None
        case = Case(item, settings.workers, Needs(init=False), backend, "suite", settings.watch)
    else:
        try:
            case = _from_marker(item, mark, settings, nodes, backend)
            case.skip = private.skip_reason(item)
        except (MarkerError, pytest.fail.Exception) as error:
            return Case(item, error=str(error))
    places = placement.place(case.size, nodes, use_gpus=case.uses_gpus, one_node=case.needs.one_node)
    if max(place.local_size for place in places) > placement.MOST_RANKS_A_NODE:
        case.error = f"{case.size} ranks: a node takes at most {placement.MOST_RANKS_A_NODE}; use fewer, or more nodes"
    elif case.skip is None and case.uses_gpus:
        case.skip = placement.shortfall(places, case.needs.gpus)
        if case.skip is None and case.backend == "nccl" and backend != "nccl":
            case.skip = "needs NCCL, and this run's backend is gloo"
        elif case.skip == "needs a GPU" and case.backend == "nccl":
            case.skip = "needs NCCL, and there is no GPU"
        case.lacks_hardware = case.skip is not None
    # Warm ranks take up to a third of the memory, so a case that needs under half can have them beside it.
    case.alone = case.needs.exclusive or placement.lacks_memory(places, 2 * case.needs.memory) is not None
    return case


def _from_marker(item: pytest.Item, mark: pytest.Mark, settings: Settings, nodes: Sequence[Node], backend: str) -> Case:
    sizes, needs = marker.parse_sizes(mark.args), marker.parse_needs(mark.kwargs)
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if len(sizes) > 1 and marker.SIZE_PARAMETER not in params:
        raise MarkerError("ranks can have only one size on a unittest method or a pytest.param: keep one")
    size: Any = params[marker.SIZE_PARAMETER] if len(sizes) > 1 else sizes[0]
    if size == "all":
        size = settings.workers if settings.workers > 1 else max(2, len(nodes[0].gpus))
    marker.check_fits(needs, size)
    mode = needs.isolate or settings.isolate
    if mode == "shared" and not needs.init:
        mode = "group"
    holder = next((f for f in private.wide_fixtures(item) if "world" in f.argnames), None)
    if holder and mode != "shared" and private.is_our_fixture(item, "world"):
        raise MarkerError(
            f"the {holder.scope}-scoped fixture {holder.argname!r} requests world, whose group ends with each "
            'test: add isolate="shared" to the ranks marker, or make the fixture function-scoped'
        )
    for bug in item.iter_markers("upstream_bug"):
        marker.parse_bug(bug.args, bug.kwargs)
    return Case(item, size, needs, needs.backend or backend, mode, settings.watch and needs.watch)
