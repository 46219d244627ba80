"""Which node and which GPU each rank gets. Pure functions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

MOST_RANKS_A_GPU = 8
MOST_RANKS_A_NODE = 128
RANK_MEMORY = 5 << 28  # About what a CUDA context and a NCCL communicator take.


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    token: str  # How CUDA_VISIBLE_DEVICES names it.
    free: int


@dataclass(frozen=True)
class Node:
    name: str
    workers: int = 1  # torchrun's --nproc-per-node there.
    gpus: tuple[Gpu, ...] = ()
    stack: dict[str, Any] = field(default_factory=dict)  # Versions and settings, as in the result file.
    problem: str | None = None  # Why GPUs that are present can't be used.
    address: str = "127.0.0.1"  # Where this node reaches the controller.
    interface: str = "lo"  # Its network interface towards the other nodes.


@dataclass(frozen=True)
class Place:
    node: int
    local_rank: int
    local_size: int
    gpu: Gpu | None = None
    visible: tuple[Gpu, ...] = ()  # The case's GPUs on this node, in device order.


def spread(size: int, nodes: Sequence[Node], one_node: bool) -> list[int]:
    """How many ranks each node gets: torchrun's own layout, or else over all nodes, sharing GPUs last."""
    if one_node:
        return [size] + [0] * (len(nodes) - 1)
    if size == sum(node.workers for node in nodes):
        return [node.workers for node in nodes]
    counts = [0] * len(nodes)
    for _ in range(size):
        counts[min(range(len(nodes)), key=lambda i: (counts[i] // max(1, len(nodes[i].gpus)), counts[i]))] += 1
    return counts


def place(size: int, nodes: Sequence[Node], *, use_gpus: bool, one_node: bool = False) -> list[Place]:
    # By UUID, since two torchrun agents on one machine see the same GPUs.
    load: Counter[str] = Counter()
    places = []
    for index, count in enumerate(spread(size, nodes, one_node)):
        chosen: list[Gpu] = []
        for _ in range(count if use_gpus and nodes[index].gpus else 0):
            chosen.append(min(nodes[index].gpus, key=lambda gpu: load[gpu.uuid]))
            load[chosen[-1].uuid] += 1
        visible = tuple(dict.fromkeys(chosen))
        places += [Place(index, i, count, chosen[i] if chosen else None, visible) for i in range(count)]
    return places


def gpu_load(places: Sequence[Place]) -> Counter[str]:
    return Counter(place.gpu.uuid for place in places if place.gpu)


def shares_gpu(places: Sequence[Place]) -> bool:
    return max(gpu_load(places).values(), default=0) > 1


def shortfall(places: Sequence[Place], gpus: int) -> str | None:
    """Why these places, for a case that uses GPUs, won't do."""
    load = gpu_load(places)
    if any(place.gpu is None for place in places):
        return "needs a GPU"
    if len(load) < gpus:
        return f"needs {gpus} separate GPUs"
    if max(load.values()) > MOST_RANKS_A_GPU:
        return f"needs more than {MOST_RANKS_A_GPU} ranks on a GPU"
    return None


def lacks_memory(places: Sequence[Place], memory: int) -> str | None:
    load = gpu_load(places)
    if memory and any(p.gpu and load[p.gpu.uuid] * (memory + RANK_MEMORY) > p.gpu.free for p in places):
        return f"needs {memory / 2**30:.3g} GiB of free GPU memory a rank"
    return None


def environment(rank: int, places: Sequence[Place], nodes: Sequence[Node]) -> tuple[dict[str, str], dict[str, str]]:
    """A rank's variables, as torchrun would set them: those that we insist on, and defaults."""
    place = places[rank]
    node = nodes[place.node]
    used = sorted({p.node for p in places})
    interface = node.interface if len(used) > 1 else "lo"
    env = {
        "RANK": rank,
        "ROLE_RANK": rank,
        "WORLD_SIZE": len(places),
        "ROLE_WORLD_SIZE": len(places),
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.local_size,
        "GROUP_RANK": used.index(place.node),
        "GROUP_WORLD_SIZE": len(used),
        "MASTER_ADDR": node.address,
        "TORCHELASTIC_USE_AGENT_STORE": True,  # The controller hosts the store, so no rank's death takes it down.
    }
    defaults = {
        "OMP_NUM_THREADS": "1",  # As torchrun does: ranks would fight over the cores.
        "GLOO_SOCKET_IFNAME": interface,  # gloo would listen wherever the host name resolves to.
        "TP_SOCKET_IFNAME": interface,  # And so would RPC.
        "TORCHELASTIC_RUN_ID": "harness",
        "TORCHELASTIC_RESTART_COUNT": "0",
    }
    if place.gpu:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.token for gpu in place.visible)
    if shares_gpu(places):
        # NCCL refuses two ranks on a GPU unless it takes them for different hosts; then it talks over sockets.
        env["NCCL_HOSTID"] = f"harness-rank-{rank}"
        env["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        defaults |= {"NCCL_SOCKET_IFNAME": interface, "NCCL_IB_DISABLE": "1"}
    return {name: str(value) for name, value in env.items()}, defaults
