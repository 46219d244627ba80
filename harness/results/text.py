"""A comparison for a terminal, or as Markdown for a CI job's summary."""

from __future__ import annotations

import re

from harness.results.compare import Comparison, Row

_MOST_IN_MARKDOWN = 100  # Rows a section. GitHub drops a job summary that is over 1 MiB.


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text) if not text.isprintable() else text


def plain(found: Comparison) -> str:
    lines = []
    for title, rows in found.sections:
        if rows is found.stack:
            lines += [title + (":" if rows else ": none"), *(f"  {key}: {change}" for key, change in rows), ""]
        elif rows:
            lines.append(f"{title} ({len(rows)}):")
            for said, ids in _fold(rows).items():
                lines += [f"  {said}", *(f"    {case_id}" for case_id in ids)]
            lines.append("")
    return "\n".join(map(_printable, [*lines, *found.notes, found.verdict]))


def _fold(rows: list[Row]) -> dict[str, list[str]]:
    folded: dict[str, list[str]] = {}
    for case_id, said in rows:
        folded.setdefault(said, []).append(case_id)
    return folded


def _code(text: str) -> str:
    """In a code span nothing is markup, a link or a mention."""
    text = _printable(text[:500])
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"


def markdown(found: Comparison) -> str:
    lines = [f"## {found.verdict}", "", *(f"{note}\n" for note in found.notes)]
    for title, rows in found.sections:
        if rows:
            lines += [f"### {title} ({len(rows)})", ""]
            lines += [f"- {_code(key)}: {_code(said)}" for key, said in rows[:_MOST_IN_MARKDOWN]]
            lines += [f"- and {len(rows) - _MOST_IN_MARKDOWN} more"] * (len(rows) > _MOST_IN_MARKDOWN) + [""]
    return "\n".join(lines)
