"""gloo, the backend for runs on the CPU."""

from __future__ import annotations

import os
from contextlib import suppress

from harness.backends.backend import Backend, Variables


def _environment(rank: int, interface: str, shares_gpu: bool) -> tuple[Variables, Variables]:
    return {}, {"GLOO_SOCKET_IFNAME": interface}  # Otherwise it listens wherever the host name resolves to.


def _wake_without_preempting() -> None:
    """gloo's I/O thread spins on a lock. Woken on the holder's core, it would spin away a whole time slice."""
    with suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


GLOO = Backend(
    name="gloo",
    title="gloo",
    needs_gpu=False,
    prefix="GLOO_",
    environment=_environment,
    tune_process=_wake_without_preempting,
    most_idle_connections=128,  # Each is a socket. Shutting a group down takes 20 ms.
    has_tags=True,
    exact_receives=False,
    lost_peer=r"gloo.*(Broken pipe|Connection refused|Socket closed)|connectFullMesh failed|pair closure",
)
