"""What each backend is known not to support. Only there does a refusal, in these words, pass."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..known_bugs import TORCH
from .job import Job


def _allowed(backend: str, op: str, job: Job) -> Iterator[str]:
    if job.layout not in ("contiguous", "offset") and not op.startswith("functional"):
        yield "contiguous|non-overlapping and dense"
    if backend == "gloo" and job.dtype.is_complex:
        yield "Invalid scalar type"
    assert torch and TORCH


@contextmanager
def unless_unsupported(backend: str, op: str, job: Job) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, TypeError, NotImplementedError) as error:
        if not any(re.search(words, str(error)) for words in _allowed(backend, op, job)):
            raise
