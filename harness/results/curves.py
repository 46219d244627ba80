"""Plots a case's measured curves, old and new together."""

from __future__ import annotations

import base64
import io
from collections import defaultdict

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from harness.model.results import CaseResult
from harness.results.measurements import Series, series

_STYLES = {"old": {"color": "#8a8f98", "linestyle": "--"}, "new": {"color": "#1f5fbf"}}


def _curves(case: CaseResult | None) -> dict[tuple[str, str], list[Series]]:
    curves = defaultdict(list)
    for one in series(case).values() if case else ():
        if one.point:
            curves[one.curve, one.unit].append(one)
    return {key: sorted(points, key=lambda one: one.point or 0) for key, points in curves.items()}


def _binary(value: float, _: object) -> str:
    power = min(4, max(0, int(value).bit_length() - 1) // 10)
    return f"{value / 1024**power:g}{' KMGT'[power]}".strip()


def plot(new: CaseResult, old: CaseResult | None) -> str | None:
    """The data URL of an SVG picture: bus bandwidth, or else the case's first curve. None if it has no curve."""
    runs = {"old": _curves(old), "new": _curves(new)}
    if not runs["new"]:
        return None
    key = next((key for key in runs["new"] if key[0] == "busbw"), next(iter(runs["new"])))
    figure = Figure(figsize=(4.2, 2.6))
    axes = figure.add_axes((0.16, 0.17, 0.81, 0.79))
    for label, curves in runs.items():
        if points := curves.get(key):
            xs, ordered = [one.point or 0 for one in points], [sorted(one.samples) for one in points]
            axes.plot(xs, [one.median for one in points], marker=".", label=label, **_STYLES[label])  # type: ignore[arg-type]
            low, high = [s[len(s) // 4] for s in ordered], [s[len(s) * 3 // 4] for s in ordered]
            axes.fill_between(xs, low, high, color=_STYLES[label]["color"], alpha=0.15, linewidth=0)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(_binary))
    axes.set_xlabel("bytes" if key[0] == "busbw" else "")
    axes.set_ylabel("".join(filter(str.isprintable, f"{key[0]} ({key[1]})")), parse_math=False)
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
    if runs["old"].get(key):
        axes.legend(frameon=False)
    figure.savefig(svg := io.BytesIO(), format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
