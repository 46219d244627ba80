"""Reads known_bugs.toml."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def version(text: str) -> tuple[int, ...]:
    """Major, minor and patch. A nightly counts as the release that it leads to."""
    return (*map(int, re.findall(r"\d+", re.split(r"[^\d.]", text)[0])), 0, 0)[:3]


TORCH = version(torch.__version__)


def _applies(bug: dict[str, Any]) -> bool:
    has_nccl = torch.version.cuda and torch.distributed.is_nccl_available()
    installed = {"torch": TORCH, "nccl": torch.cuda.nccl.version()[:3] if has_nccl else (0,)}
    for library, have in installed.items():
        since, fixed = bug.get(f"{library}_since"), bug.get(f"{library}_fixed")
        if (since and have < version(since)) or (fixed and have >= version(fixed)):
            return False
    return not bug.get("needs_gpu") or torch.cuda.device_count() > 0


def bugs_in_this_install() -> Iterator[tuple[re.Pattern[str], pytest.MarkDecorator]]:
    for bug in filter(_applies, tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["bug"]):
        link = f"https://github.com/pytorch/pytorch/issues/{bug['report']}" if "report" in bug else ""
        yield (
            re.compile("|".join(bug["cases"])),
            pytest.mark.upstream_bug(
                bug["title"], bug["fails"], link, bug.get("backend"), bug.get("intermittent", False)
            ),
        )
