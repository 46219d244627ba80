"""Makes each job's process group, and disposes of the old ones."""

from __future__ import annotations

import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from harness import backends
from harness.model.jobs import CrewSpec
from harness.model.ranks import RankSpec
from harness.private import torch as private

# The harness keeps the time, also through a long stop in the debugger, so the backend must not.
_NO_TIMEOUT = timedelta(days=1)


class Groups:
    def __init__(self, crew: CrewSpec, spec: RankSpec, device: torch.device) -> None:
        self._crew, self._spec, self._device = crew, spec, device
        self._backend = backends.BY_NAME[crew.backend]
        self._store: dist.TCPStore | None = None
        self._retired: list[dist.ProcessGroup] = []
        # Shutting a group down is nearly all sleep, so many go at once. Until then each is connected to every peer.
        self._batch = 1 if crew.exclusive else max(2, self._backend.most_idle_connections // max(crew.size, 3))

    def renew(self, serial: int, port: int) -> None:
        """Call it only when every rank is through the last job: a peer may still be reading until then."""
        self._retired += private.detach_groups()
        if len(self._retired) >= self._batch:
            self._shut_down_retired()
        private.clear_caches()
        crew, rank = self._crew, self._spec.rank
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        if not crew.init:
            return
        if self._store is None or self._store.port != port:
            self._store = dist.TCPStore(self._spec.env["MASTER_ADDR"], port, timeout=_NO_TIMEOUT)
        store = dist.PrefixStore(f"case{serial}", self._store)
        excepthook = sys.excepthook
        dist.init_process_group(crew.backend, store=store, rank=rank, world_size=crew.size, timeout=_NO_TIMEOUT)
        sys.excepthook = excepthook
        self._backend.connect(self._device, crew.size)

    def _shut_down_retired(self) -> None:
        def shut_down_one(_: int) -> None:
            # A backend may do its waiting in the destructor, so the last reference must go on this thread.
            private.shut_down(self._retired.pop())

        with ThreadPoolExecutor(len(self._retired)) as threads:
            list(threads.map(shut_down_one, range(len(self._retired))))
