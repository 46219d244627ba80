"""The result file: JSON that is whole after every case. docs/results.md has the format."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from harness.model.results import FORMAT, CaseResult, Result

LARGEST_FILE = 2 << 30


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

    def begin(self, result: Result) -> None:
        """Write the result so far, in place of all that the file had."""
        head = msgspec.to_builtins(result)
        cases = ",".join("\n" + json.dumps(case) for case in head.pop("cases"))
        del head["complete"], head["exit_status"]
        self._end, self._cases = 0, len(result.cases)
        self._append(json.dumps(head)[:-1] + ', "cases": [' + cases)

    def add(self, case: CaseResult) -> None:
        self._append(("," if self._cases else "") + "\n" + json.dumps(msgspec.to_builtins(case, enc_hook=str)))
        self._cases += 1

    def close(self, result: Result) -> None:
        self._append(
            "", "\n], " + json.dumps({"complete": result.complete, "exit_status": result.exit_status})[1:] + "\n"
        )
        os.close(self._fd)


def _with_reasons_as_text(data: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 wrote a marker's reason, title and link as they were given, which need not have been text."""
    with suppress(AttributeError, KeyError, TypeError):  # The check that follows says what is wrong.
        for case in data["cases"]:
            if "message" in case:
                case["message"] = str(case["message"])
            if "bug" in case:
                case["bug"] = {key: str(value or "") for key, value in case["bug"].items()}
    return data


def read(path: Path) -> Result:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise Unreadable(path, f"it is over {LARGEST_FILE >> 30} GiB")
        data = json.loads(path.read_bytes())  # Unlike msgspec's parser, this takes UTF-16 and lone surrogates.
    except OSError as error:
        raise Unreadable(path, error.strerror or str(error)) from None
    except (ValueError, RecursionError) as error:
        raise Unreadable(path, f"it is not valid JSON ({error})") from None
    if not (isinstance(data, dict) and isinstance(data.get("format"), int)):
        raise Unreadable(path, "it is not a result file; write one with --harness-json=PATH")
    if data["format"] != FORMAT:
        cause = f"it has format {data['format']}, and this release reads format {FORMAT}; upgrade torchrun-harness"
        raise Unreadable(path, cause)
    try:
        return msgspec.convert(_with_reasons_as_text(data), Result)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Unreadable(path, str(error)) from None
