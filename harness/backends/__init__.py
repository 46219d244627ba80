"""All that is particular to a backend. The rest of the harness asks a `Backend`. Importing this imports no torch."""

from __future__ import annotations

import re

from harness.backends.backend import Backend
from harness.backends.gloo import GLOO as CPU
from harness.backends.nccl import NCCL as GPU

__all__ = ["ALL", "BY_NAME", "CPU", "GPU", "Backend", "says_peer_is_lost"]

ALL = (GPU, CPU)
BY_NAME = {backend.name: backend for backend in ALL}
_STORE_LOST_PEER = r"Connection (closed|reset) by (remote )?peer|Failed to recv, got 0 bytes"


def says_peer_is_lost(text: str) -> bool:
    """Whether an error is how a backend, or torch's store, says that another rank has gone."""
    patterns = (_STORE_LOST_PEER, *(backend.lost_peer for backend in ALL))
    return any(re.search(pattern, text, re.IGNORECASE) for pattern in patterns)
