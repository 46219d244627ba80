"""Finds out what this node has, and which backend a run on some nodes gets."""

from __future__ import annotations

import os
import platform
import re
import socket
from collections.abc import Mapping, Sequence

import psutil
import torch

from harness.backends import CPU, GPU, cuda
from harness.model.errors import CannotRun
from harness.model.hardware import Node
from harness.model.results import Stack
from harness.results.secrets import safe_settings


def inspect_node(environ: Mapping[str, str]) -> Node:
    found = cuda.find_gpus()
    stack = Stack(
        name=socket.gethostname(),
        torch=str(torch.__version__),
        cuda=torch.version.cuda,
        gpu_backend=GPU.version(),
        driver=cuda.driver_version() if found.gpus else None,
        python=platform.python_version(),
        cpu=f"{len(os.sched_getaffinity(0))} x {_cpu_model()}",
        gpus=[gpu.name for gpu in found.gpus],
        settings=safe_settings(environ),
    )
    return Node(stack, int(environ.get("LOCAL_WORLD_SIZE", 1)), found.gpus, found.problem)


def choose_backend(asked: str, nodes: Sequence[Node]) -> str:
    """`asked` is a backend's name, or "auto"."""
    if asked == CPU.name:
        return asked
    on_cpu = f"--harness-backend={CPU.name}"
    for node in nodes:
        if node.problem:
            raise CannotRun(
                f"{node.name} has GPUs, but CUDA can't use them: {node.problem}\n"
                f"Mend the driver or CUDA_VISIBLE_DEVICES, or ask for a CPU run with {on_cpu}."
            )
    if asked == "auto" and not any(node.gpus for node in nodes):
        return CPU.name
    for node in nodes:
        if not (node.gpus and node.stack.gpu_backend):
            lacking = f"has torch {node.stack.torch}, which is built without {GPU.title}"
            why = "sees no GPU" if node.stack.gpu_backend else lacking
            raise CannotRun(f"{GPU.title} can't run: {node.name} {why}. For a CPU run, use {on_cpu}.")
    return GPU.name


def interface_of(address: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in addresses):
            return name
    return "lo"


def _cpu_model() -> str:
    with open("/proc/cpuinfo") as file:
        found = re.search(r"model name\s*: (.*)", file.read(4096))
    return found[1] if found else platform.machine()
