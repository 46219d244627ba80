"""Holds the leases of the GPUs that this run's crews are on, and hands them over when another run is waiting."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from harness.backends import cuda
from harness.engine.dispatcher import Dispatcher
from harness.engine.leases import Leases
from harness.engine.links import NodeLost
from harness.model.jobs import CrewSpec

_QUANTUM = 3.0  # Starting ranks takes about a second, so don't hand over after every job.


class GpuHolder:
    def __init__(self, leases: Leases, dispatcher: Dispatcher, side_by_side: bool) -> None:
        self.busy = threading.Lock()  # Held through a job. Between jobs, a thread may use the dispatcher to hand over.
        self._leases, self._dispatcher, self._side_by_side = leases, dispatcher, side_by_side
        # A run on several nodes leases all GPUs at its start, and keeps them.
        self._gpus = dispatcher.nodes[0].gpus if len(dispatcher.nodes) == 1 else ()
        self._stopped = threading.Event()
        if self._gpus:
            threading.Thread(target=self._hand_over_while_idle, name="harness-leases", daemon=True).start()

    def has_gpus_for(self, spec: CrewSpec) -> bool:
        return self._needed(spec) <= len(self._leases.held)

    def lease_for(self, spec: CrewSpec, on_wait: Callable[[int], None]) -> None:
        """Wait for the GPUs that such a crew needs, and have new crews placed on them."""
        self._hand_over_if_wanted()
        if self.has_gpus_for(spec):
            return
        self._give_up_gpus()
        count = self._needed(spec)
        self._leases.acquire([gpu.uuid for gpu in self._gpus], count, lambda: on_wait(count))
        leased = tuple(cuda.with_free_memory(gpu) for gpu in self._gpus if gpu.uuid in self._leases.held)
        self._dispatcher.nodes[0] = replace(self._dispatcher.nodes[0], gpus=leased)

    def stop(self) -> None:
        self._stopped.set()

    def _needed(self, spec: CrewSpec) -> int:
        if not spec.uses_gpus:
            return 0
        picks_its_own = spec.isolate == "none" and not self._side_by_side
        return len(self._gpus) if picks_its_own else min(spec.size, len(self._gpus))

    def _give_up_gpus(self) -> None:
        self._dispatcher.close([crew for crew in self._dispatcher.crews if crew.spec.uses_gpus], wait=True)
        self._leases.release()

    def _hand_over_if_wanted(self) -> None:
        if self._gpus and time.monotonic() - self._leases.since > _QUANTUM and self._leases.wanted():
            self._give_up_gpus()

    def _hand_over_while_idle(self) -> None:
        with suppress(NodeLost):
            while not self._stopped.wait(0.25):
                with self.busy:
                    if not self._stopped.is_set():
                        self._hand_over_if_wanted()
