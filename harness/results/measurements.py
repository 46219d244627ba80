"""Makes sense of what cases gave to `world.record`."""

from __future__ import annotations

import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

SHARED_GPU = "ranks shared a GPU, so this is no measure of the interconnect"
FEWEST_SAMPLES = 5
SLOWDOWN = 1.5


@dataclass(frozen=True)
class Series:
    """One measurement, over all ranks. The name "busbw@1024" is the point 1024 on the curve "busbw"."""

    name: str
    unit: str
    samples: list[float]

    @property
    def curve(self) -> str:
        return self.name if self.point is None else self.name.rpartition("@")[0]

    @property
    def point(self) -> int | None:
        _, at, number = self.name.rpartition("@")
        return int(number) if at and number.isdecimal() and len(number) < 19 else None

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


def _is_rate(unit: str) -> bool:
    return unit.endswith("/s")


def series(case: dict[str, Any]) -> dict[tuple[str, str], Series]:
    """Where ranks took as many samples each, a sample is the worst rank's. Otherwise they are pooled."""
    by_rank: dict[tuple[str, str], dict[object, list[float]]] = defaultdict(lambda: defaultdict(list))
    for measurement in case.get("measurements", ()):
        by_rank[measurement["name"], measurement["unit"]][str(measurement.get("rank"))] += measurement["samples"]
    merged = {}
    for (name, unit), ranks in by_rank.items():
        if len({len(samples) for samples in ranks.values()}) == 1:
            samples = list(map(min if _is_rate(unit) else max, zip(*ranks.values(), strict=True)))
        else:
            samples = [sample for samples in ranks.values() for sample in samples]
        merged[name, unit] = Series(name, unit, samples)
    return merged


def slowdown(old: Series, new: Series) -> float | None:
    """How many times worse `new` is, where that is beyond noise.

    Noise, within a run and between runs, only ever adds time, and moves the best samples least. So the best
    tenth and the median must both have moved by SLOWDOWN, and the new best tenth must be worse than the old median.
    """
    if min(len(old.samples), len(new.samples)) < FEWEST_SAMPLES or min(*old.samples, *new.samples) <= 0:
        return None
    before, after = (sorted(1 / x if _is_rate(s.unit) else x for x in s.samples) for s in (old, new))
    best_before, best_after = before[len(before) // 10], after[len(after) // 10]
    ratio = statistics.median(after) / statistics.median(before)
    beyond_noise = min(ratio, best_after / best_before) >= SLOWDOWN and best_after > statistics.median(before)
    return ratio if beyond_noise else None


def table(case_id: str, case: dict[str, Any]) -> list[str]:
    rows: dict[int | None, list[str]] = defaultdict(list)
    for one in series(case).values():
        rows[one.point].append(f"{one.curve} {one.median:9.4g} {one.unit}")
    lines = [f"{case_id}  ({SHARED_GPU})" if case.get("shares_gpu") else case_id]
    return lines + [f"{'' if point is None else point:>14}  {'   '.join(cells)}" for point, cells in rows.items()]
