"""The machines of a run, and a rank's place on them."""

from __future__ import annotations

from msgspec import Struct

from harness.model.results import Stack


class Gpu(Struct, frozen=True):
    uuid: str
    name: str
    token: str  # How CUDA_VISIBLE_DEVICES names it.
    free: int  # Bytes.


class Node(Struct, frozen=True):
    stack: Stack
    workers: int = 1  # torchrun's --nproc-per-node there.
    gpus: tuple[Gpu, ...] = ()
    problem: str | None = None  # Why GPUs that are present can't be used.
    address: str = "127.0.0.1"  # Where this node reaches the controller.
    interface: str = "lo"  # Its network interface towards the other nodes.

    @property
    def name(self) -> str:
        return self.stack.name


class Placement(Struct, frozen=True):
    """The node and the GPU of one rank."""

    node: int
    local_rank: int
    local_size: int
    gpu: Gpu | None = None
    visible: tuple[Gpu, ...] = ()  # The crew's GPUs on this node, in device order.
