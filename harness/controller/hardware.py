"""Finds out what this node has, without starting CUDA in this process."""

from __future__ import annotations

import dataclasses
import glob
import os
import platform
import re
import socket
from contextlib import suppress
from typing import Any

import psutil
import torch
import torch.distributed as dist

from harness import linux
from harness.controller.placement import Gpu, Node
from harness.private import torch as private
from harness.results.secrets import safe_settings
from harness.wire import Wire


def inspect_node(environ: dict[str, str]) -> Node:
    gpus, problem = _find_gpus() if torch.version.cuda else ((), None)
    nccl = torch.cuda.nccl.version() if torch.version.cuda and dist.is_nccl_available() else None
    stack = {
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "nccl": nccl and ".".join(map(str, nccl)),
        "driver": _nvml("nvmlSystemGetDriverVersion") if gpus else None,
        "python": platform.python_version(),
        "cpu": f"{len(os.sched_getaffinity(0))} x {_cpu_model()}",
        "gpus": [gpu.name for gpu in gpus],
        "settings": safe_settings(environ),
    }
    return Node(socket.gethostname(), int(environ.get("LOCAL_WORLD_SIZE", 1)), gpus, stack, problem)


def with_free_memory(gpu: Gpu) -> Gpu:
    handle = _nvml("nvmlDeviceGetHandleByUUID", gpu.uuid)
    memory = handle and _nvml("nvmlDeviceGetMemoryInfo", handle)
    return dataclasses.replace(gpu, free=memory.free) if memory else gpu


def interface_of(address: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in addresses):
            return name
    return "lo"


def _cpu_model() -> str:
    with open("/proc/cpuinfo") as file:
        found = re.search(r"model name\s*: (.*)", file.read(4096))
    return found[1] if found else platform.machine()


def _nvml(function: str, *args: object) -> Any:
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return getattr(pynvml, function)(*args)
        finally:
            pynvml.nvmlShutdown()
    return None


def _gpus_are_present() -> bool:
    return bool(glob.glob("/dev/nvidia[0-9]*") or _nvml("nvmlDeviceGetCount"))


def _find_gpus() -> tuple[tuple[Gpu, ...], str | None]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if (visible is not None and visible.strip() in ("", "-1")) or not _gpus_are_present():
        return (), None
    answer = _ask_cuda() if private.cuda_spoils_fork() else _ask_cuda_in_child()
    if "problem" in answer:
        return (), answer["problem"]
    tokens = visible.split(",") if visible else map(str, range(len(answer["gpus"])))
    pairs = zip(answer["gpus"], tokens, strict=False)
    return tuple(with_free_memory(Gpu(uuid, name, token.strip(), total)) for (uuid, name, total), token in pairs), None


def _ask_cuda() -> dict[str, Any]:
    try:
        torch.cuda.init()
        devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return {"gpus": [(f"GPU-{device.uuid}", device.name, device.total_memory) for device in devices]}
    except Exception as error:
        return {"problem": str(error).strip().partition("\n")[0]}


def _ask_cuda_in_child() -> dict[str, Any]:
    ours, theirs = map(Wire, socket.socketpair())
    if (child := linux.fork()) == 0:
        try:
            theirs.send("answer", **_ask_cuda())
        finally:
            os._exit(0)
    theirs.close()
    ours.sock.settimeout(120)
    try:
        return ours.receive()
    except OSError as error:
        return {"problem": f"starting CUDA crashed or hung ({error})"}
    finally:
        ours.close()
        psutil.Process(child).kill()
        os.waitpid(child, 0)
