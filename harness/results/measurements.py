"""Makes sense of what cases gave to `world.record`."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from harness.model.results import CaseResult

SHARED_GPU = "ranks shared a GPU, so this is no measure of the interconnect"
FEWEST_SAMPLES = 5
SLOWDOWN = 1.5
POINT_SLOWDOWN = 1.9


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


def series(case: CaseResult) -> dict[tuple[str, str], Series]:
    """Where ranks took as many samples each, a sample is the worst rank's. Otherwise they are pooled."""
    by_rank: dict[tuple[str, str], dict[object, list[float]]] = defaultdict(lambda: defaultdict(list))
    for measurement in case.measurements:
        by_rank[measurement.name, measurement.unit][measurement.rank] += measurement.samples
    merged = {}
    for (name, unit), ranks in by_rank.items():
        if len({len(samples) for samples in ranks.values()}) == 1:
            samples = list(map(min if _is_rate(unit) else max, zip(*ranks.values(), strict=True)))
        else:
            samples = [sample for samples in ranks.values() for sample in samples]
        merged[name, unit] = Series(name, unit, samples)
    return merged


def _worsening(old: Series, new: Series) -> float:
    """Noise only ever adds time, and moves the best samples least. So they and the median must both have moved."""
    before, after = (sorted(1 / x if _is_rate(s.unit) else x for x in s.samples) for s in (old, new))
    best = after[len(after) // 20] / before[len(before) // 20]
    return min(best, statistics.median(after) / statistics.median(before))


def slowdowns(old_case: CaseResult, new_case: CaseResult) -> Iterator[str]:
    """Say which curves, or single points of a curve, are worse beyond noise."""
    old, new = series(old_case), series(new_case)
    curves: dict[tuple[str, str], dict[tuple[str, str], float]] = defaultdict(dict)
    for key, after in new.items():
        if key in old and all(len(s.samples) >= FEWEST_SAMPLES and min(s.samples) > 0 for s in (old[key], after)):
            curves[after.curve, after.unit][key] = _worsening(old[key], after)
    for (curve, unit), ratios in curves.items():
        worst = max(ratios, key=ratios.__getitem__)
        example = f"{worst[0]} {old[worst].median:.4g} -> {new[worst].median:.4g} {unit}"
        # One point is noisier than a whole curve, so it must also stand out from the rest.
        overall, others = statistics.geometric_mean(ratios.values()), [r for k, r in ratios.items() if k != worst]
        if overall >= SLOWDOWN:
            yield f"{curve} is {overall:.1f}x worse ({example})"
        elif others and ratios[worst] >= POINT_SLOWDOWN * max(1, statistics.median(others)):
            yield f"{ratios[worst]:.1f}x worse at one point ({example})"


def table(case: CaseResult) -> list[str]:
    rows: dict[int | None, list[str]] = defaultdict(list)
    for one in series(case).values():
        rows[one.point].append(f"{one.curve} {one.median:9.4g} {one.unit}")
    lines = [f"{case.id}  ({SHARED_GPU})" if case.shares_gpu else case.id]
    return lines + [f"{'' if point is None else point:>14}  {'   '.join(cells)}" for point, cells in rows.items()]
