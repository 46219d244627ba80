"""Makes each case's process group, and disposes of the old ones."""

from __future__ import annotations

import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from harness.private import torch as private
from harness.seat import Seat

# The harness keeps the time, also through a long stop in the debugger, so the backend must not.
_NO_TIMEOUT = timedelta(days=1)


class Groups:
    def __init__(self, seat: Seat, device: torch.device) -> None:
        self._seat = seat
        self._device = device
        self._store: dist.TCPStore | None = None
        self._retired: list[dist.ProcessGroup] = []
        # Shutting a group down is nearly all sleep (20 ms on gloo, 400 ms on NCCL), so many go at once.
        # Until then a gloo group holds a socket for each peer, and a NCCL group about 16 MiB for each.
        self._batch = 1 if seat.exclusive else max(2, (96 if seat.backend == "nccl" else 128) // max(seat.size, 3))

    def renew(self, serial: int, port: int) -> None:
        """Call it only when every rank is through the last case: a peer may still be reading until then."""
        self._retired += private.detach_groups()
        if len(self._retired) >= self._batch:
            self._shut_down_retired()
        private.clear_caches()
        seat = self._seat
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        if not seat.init:
            return
        if self._store is None or self._store.port != port:
            self._store = dist.TCPStore(seat.env["MASTER_ADDR"], port, timeout=_NO_TIMEOUT)
        store = dist.PrefixStore(f"case{serial}", self._store)
        excepthook = sys.excepthook
        dist.init_process_group(seat.backend, store=store, rank=seat.rank, world_size=seat.size, timeout=_NO_TIMEOUT)
        sys.excepthook = excepthook
        if seat.backend == "nccl":
            # NCCL connects on first use. Doing it here lets that overlap with a case on other ranks.
            dist.all_reduce(count := torch.ones(1, dtype=torch.int32, device=self._device))
            if count.item() != seat.size:  # As after a ncclGroupStart that an earlier case left open.
                raise RuntimeError(f"the new group's first all_reduce gave {count.item()} for {seat.size} ranks")

    def _shut_down_retired(self) -> None:
        def shut_down_one(_: int) -> None:
            # gloo does its waiting in the destructor, so the last reference must go on this thread.
            private.shut_down(self._retired.pop())

        with ThreadPoolExecutor(len(self._retired)) as threads:
            list(threads.map(shut_down_one, range(len(self._retired))))
