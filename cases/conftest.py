"""Chooses which built-in cases run, and marks those that meet a known upstream bug."""

import re

import pytest

from .known_bugs import bugs_in_this_install
from .matrix import every_row, pairwise

_ON_REQUEST = ("exhaustive", "bandwidth")


def _asked_for(config: pytest.Config, marker: str) -> bool:
    return re.search(rf"(?<!not )\b{marker}\b", config.option.markexpr) is not None


def pytest_configure(config: pytest.Config) -> None:
    if config.option.verbose == 0 and not config.option.collectonly:
        config.option.verbose = 1  # One line a case.


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """A matrix has a dimension `team` or `size`, which gives the number of ranks."""
    mark = metafunc.definition.get_closest_marker("matrix")
    if mark is None:
        return
    dimensions = dict(mark.kwargs)
    where, needs = dimensions.pop("where", lambda row: True), dimensions.pop("marker", {})
    exhaustive = _asked_for(metafunc.config, "exhaustive")
    if exhaustive:
        needs = {"isolate": "shared"} | needs
    rows = (every_row if exhaustive else pairwise)(dimensions, where)
    params = []
    for size, row in sorted(((row.get("size") or row["team"].world, row) for row in rows), key=lambda pair: pair[0]):
        marks = [pytest.mark.ranks(size, **needs)] + [pytest.mark.exhaustive] * exhaustive
        label = "-".join(
            f"{v}ranks" if k == "size" else str(v).removeprefix("torch.") for k, v in row.items() if v is not None
        )
        params.append(pytest.param(*(v for k, v in row.items() if k != "size"), id=label, marks=marks))
    metafunc.parametrize([name for name in dimensions if name != "size"], params)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    unasked = [marker for marker in _ON_REQUEST if not _asked_for(config, marker)]
    items[:] = [item for item in items if not any(map(item.get_closest_marker, unasked))]
    for cases, mark in bugs_in_this_install():
        for item in items:
            if cases.match(item.nodeid):
                item.add_marker(mark)
