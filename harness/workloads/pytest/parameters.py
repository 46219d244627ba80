"""Fingerprints of a test's parameters, to be sure that every process means the same by one test id."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping

import pytest

ADVICE = (
    "Each new interpreter collects for itself, so parameters must not depend on the process: "
    "parametrize over sorted(...) of a set, and seed whatever is random."
)


def fingerprint(item: pytest.Item) -> str:
    params = item.callspec.params if hasattr(item, "callspec") else {}
    # An unmarked torchrun suite may well give each rank its own random tensors.
    text = _describe(params, item.get_closest_marker("ranks") is not None, depth=6)
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _describe(value: object, strict: bool, depth: int) -> str:
    def each(values: object) -> list[str]:
        return [_describe(v, strict, depth - 1) for v in values]  # type: ignore[attr-defined]

    if depth == 0:
        return type(value).__name__
    if isinstance(value, Mapping):
        return str(sorted(each(value.items())))
    if isinstance(value, set | frozenset):
        return str(sorted(each(value)))
    if isinstance(value, list | tuple):
        return str(each(value))
    if hasattr(value, "shape") and not strict:
        return type(value).__name__
    if type(value).__repr__ is object.__repr__:
        return type(value).__name__ + _describe(getattr(value, "__dict__", None), strict, depth - 1)
    return re.sub(r" at 0x[0-9a-f]+| id='\d+'", "", repr(value))
