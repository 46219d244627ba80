"""Finds this node's GPUs without starting CUDA in this process, and checks a rank's GPU after a job."""

from __future__ import annotations

import glob
import os
import socket
from contextlib import suppress
from typing import Any

import psutil
import torch
from msgspec import Struct
from msgspec.structs import replace

from harness import linux
from harness.model.hardware import Gpu
from harness.private import torch as private
from harness.wire import Wire

_IDLE_CACHE = 256 << 20  # The bytes that a warm rank's allocator may keep between jobs.


class Inventory(Struct):
    gpus: tuple[Gpu, ...] = ()
    problem: str | None = None  # Why GPUs that are present can't be used.


def find_gpus() -> Inventory:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not torch.version.cuda or (visible is not None and visible.strip() in ("", "-1")) or not _gpus_are_present():
        return Inventory()
    found = _ask_cuda(visible) if private.cuda_spoils_fork() else _ask_cuda_in_child(visible)
    return replace(found, gpus=tuple(map(with_free_memory, found.gpus)))


def with_free_memory(gpu: Gpu) -> Gpu:
    handle = _nvml("nvmlDeviceGetHandleByUUID", gpu.uuid)
    memory = handle and _nvml("nvmlDeviceGetMemoryInfo", handle)
    return replace(gpu, free=memory.free) if memory else gpu


def driver_version() -> str | None:
    return _nvml("nvmlSystemGetDriverVersion")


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


def _ask_cuda(visible: str | None) -> Inventory:
    try:
        torch.cuda.init()
        devices = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    except Exception as error:
        return Inventory(problem=str(error).strip().partition("\n")[0])
    tokens = visible.split(",") if visible else map(str, range(len(devices)))
    pairs = zip(devices, tokens, strict=False)
    return Inventory(tuple(Gpu(f"GPU-{d.uuid}", d.name, token.strip(), d.total_memory) for d, token in pairs))


def _ask_cuda_in_child(visible: str | None) -> Inventory:
    ours, theirs = (Wire[Inventory, Inventory](sock, Inventory) for sock in socket.socketpair())
    if (child := linux.fork()) == 0:
        try:
            theirs.send(_ask_cuda(visible))
        finally:
            os._exit(0)
    theirs.close()
    try:
        return ours.receive(timeout=120)
    except OSError as error:
        return Inventory(problem=f"starting CUDA crashed or hung ({error})")
    finally:
        ours.close()
        psutil.Process(child).kill()
        os.waitpid(child, 0)


def raise_late_errors(wait: bool) -> None:
    """A kernel fails after its launch has returned, so ask for its error before another job is blamed."""
    if not wait:
        torch.cuda.current_stream().query()
        return
    torch.cuda.synchronize()
    if torch.cuda.memory_reserved() > _IDLE_CACHE:
        torch.cuda.empty_cache()


def may_have_broken_the_context(error: str) -> bool:
    return "CUDA error" in error
