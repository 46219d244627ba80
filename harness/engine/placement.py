"""Which node and which GPU each rank gets. Pure functions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from harness import backends
from harness.model.hardware import Gpu, Node, Placement
from harness.model.jobs import CrewSpec
from harness.model.ranks import RankSpec

MOST_RANKS_A_GPU = 8
MOST_RANKS_A_NODE = 128
RANK_MEMORY = 5 << 28  # About what a CUDA context and a communicator take.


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


def place(spec: CrewSpec, nodes: Sequence[Node]) -> list[Placement]:
    # By UUID, since two torchrun agents on one machine see the same GPUs.
    load: Counter[str] = Counter()
    places = []
    for index, count in enumerate(spread(spec.size, nodes, spec.one_node)):
        chosen: list[Gpu] = []
        for _ in range(count if spec.uses_gpus and nodes[index].gpus else 0):
            chosen.append(min(nodes[index].gpus, key=lambda gpu: load[gpu.uuid]))
            load[chosen[-1].uuid] += 1
        visible = tuple(dict.fromkeys(chosen))
        places += [Placement(index, i, count, chosen[i] if chosen else None, visible) for i in range(count)]
    return places


def gpu_load(places: Sequence[Placement]) -> Counter[str]:
    return Counter(place.gpu.uuid for place in places if place.gpu)


def shares_gpu(places: Sequence[Placement]) -> bool:
    return max(gpu_load(places).values(), default=0) > 1


def shortfall(places: Sequence[Placement], gpus: int) -> str | None:
    """Why these places, for a job that uses GPUs, won't do."""
    load = gpu_load(places)
    if any(place.gpu is None for place in places):
        return "needs a GPU"
    if len(load) < gpus:
        return f"needs {gpus} separate GPUs"
    if max(load.values()) > MOST_RANKS_A_GPU:
        return f"needs more than {MOST_RANKS_A_GPU} ranks on a GPU"
    return None


def lacks_memory(places: Sequence[Placement], memory: int) -> str | None:
    load = gpu_load(places)
    if memory and any(p.gpu and load[p.gpu.uuid] * (memory + RANK_MEMORY) > p.gpu.free for p in places):
        return f"needs {memory / 2**30:.3g} GiB of free GPU memory a rank"
    return None


def rank_spec(rank: int, spec: CrewSpec, places: Sequence[Placement], nodes: Sequence[Node], port: int) -> RankSpec:
    """A rank's device, and its variables as torchrun would set them."""
    place = places[rank]
    node = nodes[place.node]
    used = sorted({p.node for p in places})
    interface = node.interface if len(used) > 1 else "lo"
    torchrun = {
        "RANK": rank,
        "ROLE_RANK": rank,
        "WORLD_SIZE": len(places),
        "ROLE_WORLD_SIZE": len(places),
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.local_size,
        "GROUP_RANK": used.index(place.node),
        "GROUP_WORLD_SIZE": len(used),
        "MASTER_ADDR": node.address,
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,  # The controller hosts the store, so no rank's death takes it down.
    }
    env = {name: str(value) for name, value in torchrun.items()}
    defaults = {
        "OMP_NUM_THREADS": "1",  # As torchrun does: ranks would fight over the cores.
        "TP_SOCKET_IFNAME": interface,  # RPC would listen wherever the host name resolves to.
        "TORCHELASTIC_RUN_ID": "harness",
        "TORCHELASTIC_RESTART_COUNT": "0",
    }
    sharing = shares_gpu(places)
    if sharing:
        env["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"  # Symmetric memory would refuse two ranks on a GPU.
    for backend in backends.ALL:
        required, preferred = backend.environment(rank, interface, sharing)
        env, defaults = env | required, defaults | preferred
    asked, gpu = dict(spec.env[rank]) if spec.env else {}, None
    if place.gpu:
        # Ranks that run as under torchrun pick their own device, from all that torchrun would have shown them.
        visible = node.gpus if spec.isolate == "none" else place.visible
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.token for gpu in visible)
        gpu = place.visible.index(place.gpu)
        if "CUDA_VISIBLE_DEVICES" in asked:
            gpu = None if asked["CUDA_VISIBLE_DEVICES"] in ("", "-1") else 0
    return RankSpec(rank, gpu, env | asked, defaults)
