"""The `ranks` marker: what it accepts, and what a case therefore needs."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from harness import backends

BACKENDS = tuple(backends.BY_NAME)
ISOLATION = ("group", "process", "shared")
MAX_RANKS = 1024
SIZE_PARAMETER = "harness_world_size"


class MarkerError(Exception):
    """A marker that can't be followed. The message names the mend."""


@dataclass(frozen=True)
class Needs:
    """A marker's keywords. None stands for the run's default."""

    backend: str | None = None
    isolate: str | None = None
    timeout: float | None = None
    env: Mapping[Any, Any] = field(default_factory=dict)
    init: bool = True
    watch: bool = True
    gpus: int = 0
    memory: int = 0
    one_node: bool = False
    exclusive: bool = False

    def env_for(self, rank: int) -> dict[str, str]:
        return dict(self.env if _is_flat_env(self.env) else self.env.get(rank, {}))


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _is_flat_env(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(k, str) and isinstance(v, str) and k and "=" not in k and "\0" not in k + v for k, v in value.items()
    )


def _is_env(value: object) -> bool:
    return _is_flat_env(value) or (
        isinstance(value, Mapping) and all(_is_count(k) and _is_flat_env(v) for k, v in value.items())
    )


_FLAG = (lambda v: isinstance(v, bool), "True or False")
_KEYWORDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "backend": (lambda v: v is None or v in BACKENDS, " or ".join(f'"{name}"' for name in BACKENDS)),
    "isolate": (lambda v: v is None or v in ISOLATION, '"group", "process" or "shared"'),
    "timeout": (lambda v: v is None or (type(v) in (int, float) and v > 0), "a number of seconds above 0"),
    "env": (_is_env, 'strings, as {"NAME": "value"} for all ranks or {1: {"NAME": "value"}} for some'),
    "init": _FLAG,
    "watch": _FLAG,
    "gpus": (_is_count, "a whole number of GPUs"),
    "memory": (_is_count, "a whole number of bytes, such as 4 * 2**30"),
    "one_node": _FLAG,
    "exclusive": _FLAG,
}


def parse_sizes(args: tuple[Any, ...]) -> list[int | str]:
    if not args:
        raise MarkerError('ranks needs a world size: write ranks(2), ranks(2, 4) or ranks("all")')
    for size in args:
        if isinstance(size, list | tuple | range):
            raise MarkerError(f"ranks({size!r}): give each size as an argument, as in ranks(2, 4)")
        if not ((isinstance(size, str) and size == "all") or (_is_count(size) and 1 <= size <= MAX_RANKS)):
            raise MarkerError(f'ranks({size!r}): a size is a whole number from 1 to {MAX_RANKS}, or "all"')
    return list(dict.fromkeys(args))


def parse_needs(kwargs: Mapping[str, Any]) -> Needs:
    for name, value in kwargs.items():
        if name not in _KEYWORDS:
            close = difflib.get_close_matches(name, _KEYWORDS, n=1)
            mend = (
                f"did you mean {close[0]}=?" if close else f"sizes are positional, keywords are {', '.join(_KEYWORDS)}"
            )
            raise MarkerError(f"ranks has no keyword {name!r}: {mend}")
        accepts, wanted = _KEYWORDS[name]
        if not accepts(value):
            raise MarkerError(f"ranks({name}={value!r}): {name} takes {wanted}")
    needs = Needs(**kwargs)
    if needs.isolate == "shared" and not needs.init:
        raise MarkerError('ranks(isolate="shared", init=False): there is no group to share; drop one of the two')
    return needs


def check_fits(needs: Needs, size: int) -> None:
    if needs.gpus > size:
        raise MarkerError(f"ranks({size}, gpus={needs.gpus}): a rank has one GPU; use gpus={size} or more ranks")
    beyond = [rank for rank in needs.env if isinstance(rank, int) and rank >= size]
    if beyond:
        raise MarkerError(f"ranks({size}, env=...) names rank {beyond[0]}: the ranks are 0 to {size - 1}")


@dataclass(frozen=True)
class Bug:
    """The `upstream_bug` marker."""

    title: str
    match: str
    link: str = ""
    backend: str | None = None
    intermittent: bool = False  # A pass is then no sign of a fix.


def parse_bug(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Bug:
    try:
        bug = Bug(*args, **kwargs)
        re.compile(bug.match)
    except (TypeError, re.error) as error:
        raise MarkerError(f'write upstream_bug("title", match="regular expression"): {error}') from None
    return bug
