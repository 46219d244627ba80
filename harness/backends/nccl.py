"""NCCL, the backend for runs on GPUs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from harness.backends.backend import Backend, Variables

if TYPE_CHECKING:
    import torch


def _version() -> str | None:
    import torch

    if not (torch.version.cuda and torch.distributed.is_nccl_available()):
        return None
    return ".".join(map(str, torch.cuda.nccl.version()))


def _environment(rank: int, interface: str, shares_gpu: bool) -> tuple[Variables, Variables]:
    if not shares_gpu:
        return {}, {}
    # NCCL refuses two ranks on a GPU unless it takes them for different hosts. It then talks over sockets.
    return {"NCCL_HOSTID": f"harness-rank-{rank}"}, {"NCCL_SOCKET_IFNAME": interface, "NCCL_IB_DISABLE": "1"}


def _connect(device: torch.device, size: int) -> None:
    """NCCL connects on first use. Doing that before the job lets it overlap with a job on other ranks."""
    import torch

    torch.distributed.all_reduce(count := torch.ones(1, dtype=torch.int32, device=device))
    if count.item() != size:  # This happens when an earlier job has left a ncclGroupStart open.
        raise RuntimeError(f"the new group's first all_reduce gave {count.item()} for {size} ranks")


NCCL = Backend(
    name="nccl",
    title="NCCL",
    needs_gpu=True,
    version=_version,
    prefix="NCCL_",
    read_once=("NCCL_", "TORCH_NCCL_"),
    environment=_environment,
    connect=_connect,
    slow_to_connect=True,
    most_idle_connections=96,  # Each takes about 16 MiB on a shared GPU. Shutting a group down takes 400 ms.
    has_tags=False,
    exact_receives=True,
    # NCCL may buffer a send or a rooted collective, so those can end before a peer has come.
    needs_all=frozenset({"all_reduce", "all_gather", "reduce_scatter", "barrier", "recv"}),
    lost_peer=r"remote process exited|ncclRemoteError|NCCL communicator was aborted",
)
