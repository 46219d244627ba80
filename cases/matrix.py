"""Picks rows from a matrix of dimensions. The choice depends on nothing but the matrix, so ids are stable."""

import itertools
import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any

Row = dict[str, Any]
Dimensions = Mapping[str, Iterable[Any]]


def every_row(dimensions: Dimensions, where: Callable[[Row], bool]) -> list[Row]:
    rows = (dict(zip(dimensions, values, strict=True)) for values in itertools.product(*dimensions.values()))
    return [row for row in rows if where(row)]


def pairwise(dimensions: Dimensions, where: Callable[[Row], bool]) -> list[Row]:
    """Few rows that between them hold every allowed pair of values, on as few ranks as that leaves open."""
    columns = [list(values) for values in dimensions.values()]
    couples = list(itertools.combinations(range(len(columns)), 2))
    open_pairs = {
        (a, i, b, j): None for a, b in couples for i in range(len(columns[a])) for j in range(len(columns[b]))
    }
    dice = random.Random(0)
    costly = next(index for index, name in enumerate(dimensions) if name in ("team", "size"))

    def as_row(picks: list[int]) -> Row:
        return {name: column[pick] for name, column, pick in zip(dimensions, columns, picks, strict=True)}

    def pairs(picks: list[int]) -> list[tuple[int, int, int, int]]:
        return [(a, picks[a], b, picks[b]) for a, b in couples]

    chosen, missed = [], []
    while open_pairs:
        a, i, b, j = wanted = next(iter(open_pairs))
        candidates = []
        for _ in range(200):
            picks = [int(dice.random() * len(column)) for column in columns]
            if dice.random() < 0.5:
                picks[costly] = 0
            picks[a], picks[b] = i, j
            if where(as_row(picks)):
                candidates.append(picks)
                if len(candidates) == 12:
                    break
        del open_pairs[wanted]
        if not candidates:
            missed.append(wanted)
        else:
            best = max(candidates, key=lambda picks: (sum(pair in open_pairs for pair in pairs(picks)), -picks[costly]))
            chosen.append(best)
            for pair in pairs(best):
                open_pairs.pop(pair, None)
    # Most missed pairs are not allowed. One that is only rare is a single change away from a chosen row.
    for a, i, b, j in missed:
        near = [picks for picks in chosen if picks[a] == i or picks[b] == j]
        changed = ([{a: i, b: j}.get(k, pick) for k, pick in enumerate(picks)] for picks in near)
        allowed = next((picks for picks in changed if where(as_row(picks))), None)
        if allowed and not any(picks[a] == i and picks[b] == j for picks in near):
            chosen.append(allowed)
    return [as_row(picks) for picks in chosen]
