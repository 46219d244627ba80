"""The stores through which a crew's ranks find each other. The controller hosts them, so that they outlive a rank."""

from __future__ import annotations

import socket
from collections import deque
from typing import Any

import torch
import torch.distributed as dist

_WORLDS_A_STORE = 256  # Each world leaves its keys behind.


def listen(everywhere: bool, backlog: int) -> socket.socket:
    """Listen on a port that the kernel picks, on all interfaces or on loopback alone."""
    both = everywhere and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(
        ("" if everywhere else "127.0.0.1", 0), family=family, dualstack_ipv6=both, backlog=backlog
    )


class Stores:
    def __init__(self, spans_nodes: bool, harness_makes_groups: bool) -> None:
        self._spans_nodes = spans_nodes
        # The harness gives each of its groups a prefix in the store. A job that makes its own needs an empty one.
        self._worlds_a_store = _WORLDS_A_STORE if harness_makes_groups else 1
        # A group that waits to be shut down may go on polling its store, so the last few are kept.
        self._open: deque[dist.TCPStore] = deque(maxlen=2 if harness_makes_groups else 34)

    def port_for(self, serial: int) -> int:
        """The port of the store for the crew's world with this number."""
        if serial % self._worlds_a_store == 0:
            listener = listen(self._spans_nodes, backlog=1024)
            port = listener.getsockname()[1]
            # Before torch 2.8, only the older server takes a socket that is already bound.
            server: Any = {"master_listen_fd": listener.detach(), "use_libuv": torch.__version__ >= "2.8"}
            self._open.append(dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, **server))
        return self._open[-1].port
