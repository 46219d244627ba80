"""The value of the `world` fixture."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


class World:
    """One rank's view of the case that it is running."""

    def __init__(self, rank: int, size: int, backend: str, device: torch.device) -> None:
        self.rank = rank
        self.size = size
        self.backend = backend
        self.device = device
        self._shared_path: Path | None = None
        self._recorded: list[tuple[str, str, list[float]]] = []  # Names, units and samples.

    def __repr__(self) -> str:
        return f"<World rank {self.rank} of {self.size}, {self.backend} on {self.device}>"

    @property
    def group(self) -> torch.distributed.ProcessGroup:
        """The default process group."""
        import torch.distributed as dist

        if dist.group.WORLD is None:
            raise RuntimeError("world.group: there is no default group; call init_process_group() first")
        return dist.group.WORLD

    @property
    def shared_path(self) -> Path:
        """One folder for all ranks, new for this case."""
        if self._shared_path is None:
            raise RuntimeError("world.shared_path needs all ranks on one node: add one_node=True to the marker")
        self._shared_path.mkdir(parents=True, exist_ok=True)
        return self._shared_path

    def record(self, name: str, samples: float | Iterable[float], unit: str) -> None:
        """Keep a measurement in the result file. A unit that ends in "/s" is a rate: more is better."""
        if not (isinstance(name, str) and isinstance(unit, str)):
            raise TypeError('world.record takes (name, samples, unit), as in record("step", [0.1, 0.2], "s")')
        values = [float(samples)] if isinstance(samples, int | float) else [float(s) for s in samples]
        if not values or not all(map(math.isfinite, values)):
            raise ValueError(f"world.record({name!r}): samples must be one or more finite numbers")
        self._recorded.append((name, unit, values))
