"""What the harness needs to know about a backend."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

Variables = dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: str  # As torch and the options spell it.
    title: str  # As a sentence does.
    needs_gpu: bool  # Its calls are then queued on CUDA streams, and return before they have run.
    version: Callable[[], str | None] = lambda: None

    # A job may make groups of any backend, so every rank gets these from each of them.
    prefix: str  # Of its environment variables.
    read_once: tuple[str, ...] = ()  # Prefixes of the variables that a process reads only once.
    # From a rank, its network interface and whether GPUs are shared, to the variables that must be set, and defaults.
    environment: Callable[[int, str, bool], tuple[Variables, Variables]]
    tune_process: Callable[[], None] = lambda: None

    connect: Callable[[torch.device, int], None] = lambda device, size: None  # Finishes making a world of this size.
    slow_to_connect: bool = False
    most_idle_connections: int  # How many a rank may hold in groups that wait to be shut down.

    has_tags: bool
    exact_receives: bool  # A receiver may not offer more room than the message needs.
    needs_all: frozenset[str] = frozenset()  # The operations that hold up a CUDA stream until every member is there.
    lost_peer: str  # A regular expression for its errors about a rank that has gone.
