"""How ranks are named in messages."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from itertools import groupby
from typing import TypeVar

K = TypeVar("K", bound=Hashable)


def spans(ranks: Iterable[int]) -> str:
    """[0, 2, 3, 4] becomes "0, 2-4"."""
    parts: list[str] = []
    for _, pairs in groupby(enumerate(sorted(set(ranks))), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    return ", ".join(parts)


def unspan(text: str) -> list[int]:
    bounds = (part.split("-") for part in text.split(", "))
    return [rank for ends in bounds for rank in range(int(ends[0]), int(ends[-1]) + 1)]


def name(ranks: Iterable[int]) -> str:
    """Either "rank 1" or "ranks 0, 2-31"."""
    unique = set(ranks)
    return f"rank{'s' if len(unique) > 1 else ''} {spans(unique)}"


def sides(ranks: Iterable[int], key: Callable[[int], K]) -> dict[K, list[int]]:
    """Fold the ranks that have the same key."""
    found: dict[K, list[int]] = {}
    for rank in ranks:
        found.setdefault(key(rank), []).append(rank)
    return found


def join(clauses: list[str], most: int = 4) -> str:
    more = f"; and {len(clauses) - most} more" if len(clauses) > most else ""
    return "; ".join(clauses[:most]) + more
