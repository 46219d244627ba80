"""The result file: JSON that is whole after every case. docs/results.md has the format."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

FORMAT = 1
LARGEST_FILE = 2 << 30
VERDICTS = ("passed", "failed", "skipped", "xfailed", "xpassed", "upstream_bug")

Result = dict[str, Any]
CaseResult = dict[str, Any]


class Unreadable(Exception):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"can't read {path}: {cause}")


class Writer:
    """Each case replaces the file's closing text in one write, so a run that is killed leaves valid JSON."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        self._end = self._cases = 0

    def _append(self, text: str, closing: str = '\n], "complete": false}\n') -> None:
        os.pwrite(self._fd, (text + closing).encode(), self._end)
        self._end += len(text)

    def begin(self, head: Result, cases: list[CaseResult]) -> None:
        self._end, self._cases = 0, len(cases)
        self._append(json.dumps(head)[:-1] + ', "cases": [' + ",".join("\n" + json.dumps(case) for case in cases))

    def add(self, case: CaseResult) -> None:
        self._append(("," if self._cases else "") + "\n" + json.dumps(case))
        self._cases += 1

    def close(self, tail: Result) -> None:
        self._append("", "\n], " + json.dumps(tail)[1:] + "\n")
        os.close(self._fd)


def _is_number(value: object) -> bool:
    return type(value) in (int, float) and math.isfinite(value)  # type: ignore[arg-type]


def _has(**fields: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(isinstance(value.get(k), t) for k, t in fields.items())


def _list_of(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _is_measurement(value: Any) -> bool:
    return _has(name=str, unit=str, samples=list)(value) and value["samples"] and all(map(_is_number, value["samples"]))


_TITLED_TEXTS = _list_of(lambda pair: _list_of(_is_text)(pair) and len(pair) == 2)
_CASE_FIELDS: dict[str, Callable[[Any], bool]] = {
    "id": _is_text,
    "verdict": lambda value: value in VERDICTS,
    "duration": _is_number,
    "message": _is_text,
    "backend": _is_text,
    "ranks": _is_number,
    "culprits": _list_of(_is_number),
    "bug": _has(title=str, link=str),
    "measurements": _list_of(_is_measurement),
    "evidence": _TITLED_TEXTS,
    "output": _TITLED_TEXTS,
    "properties": _TITLED_TEXTS,
    "params": lambda value: isinstance(value, dict) and all(map(_is_text, value.values())),
}


def _fault(result: Any) -> str | None:
    if not _has(format=int)(result):
        return "it is not a result file; write one with --harness-json=PATH"
    if result["format"] != FORMAT:
        return f"it has format {result['format']}, and this release reads format {FORMAT}; upgrade torchrun-harness"
    if not _has(cases=list, nodes=list, complete=bool)(result):
        return 'it lacks "cases", "nodes" or "complete"'
    if not all(_has(gpus=list, settings=dict)(node) and all(map(_is_text, node["gpus"])) for node in result["nodes"]):
        return 'a node lacks "gpus" or "settings"'
    for number, case in enumerate(result["cases"], 1):
        if not isinstance(case, dict) or "id" not in case or "verdict" not in case:
            return f'case {number} lacks "id" or "verdict"'
        for field, value in case.items():
            if field in _CASE_FIELDS and not _CASE_FIELDS[field](value):
                return f'case {number} has a bad "{field}": {repr(value)[:80]}'
        if case["verdict"] == "upstream_bug" and "bug" not in case:
            return f'case {number} lacks "bug"'
    return None


def read(path: Path) -> Result:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise Unreadable(path, f"it is over {LARGEST_FILE >> 30} GiB")
        result = json.loads(path.read_bytes())
    except OSError as error:
        raise Unreadable(path, error.strerror or str(error)) from None
    except (ValueError, RecursionError) as error:
        raise Unreadable(path, f"it is not valid JSON ({error})") from None
    if fault := _fault(result):
        raise Unreadable(path, fault)
    return result
