"""Process-wide settings that a job may change, and that the next job must find as they were."""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy
import torch

from harness import backends
from harness.private import torch as private

Knob = tuple[Callable[[], Any], Callable[[Any], object]]
# Read once a process, so putting the variable back doesn't undo the change.
_READ_ONCE = (
    *(b"CUDA_VISIBLE_DEVICES", b"PYTORCH_CUDA_ALLOC_CONF", b"PYTORCH_ALLOC_CONF"),
    *(prefix.encode() for backend in backends.ALL for prefix in backend.read_once),
)
_ENVIRON: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]  # Read 50 times faster than os.environ.
_UNREADABLE = object()


def _attributes(owner: object, *names: str) -> list[Knob]:
    return [(partial(getattr, owner, name), partial(setattr, owner, name)) for name in names if hasattr(owner, name)]


def _knobs() -> list[Knob]:
    knobs: list[Knob] = [
        (os.getcwd, os.chdir),
        (torch.get_default_dtype, torch.set_default_dtype),
        (private.default_device, torch.set_default_device),
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        (
            lambda: (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            lambda value: torch.use_deterministic_algorithms(value[0], warn_only=value[1]),
        ),
        *_attributes(sys, "excepthook"),  # Each init_process_group wraps it once more.
        *_attributes(torch.backends.cudnn, "enabled", "benchmark", "deterministic", "allow_tf32"),
        *_attributes(torch.backends.mkldnn, "enabled"),
        *_attributes(torch.backends, "fp32_precision"),
        *_attributes(torch.backends.cuda.matmul, "fp32_precision", "allow_fp16_reduced_precision_reduction"),
        *_attributes(torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
        (torch.backends.cuda.flash_sdp_enabled, torch.backends.cuda.enable_flash_sdp),
        (torch.backends.cuda.math_sdp_enabled, torch.backends.cuda.enable_math_sdp),
        (torch.backends.cuda.mem_efficient_sdp_enabled, torch.backends.cuda.enable_mem_efficient_sdp),
    ]
    for device in ("cpu", "cuda"):
        knobs.append((partial(torch.is_autocast_enabled, device), partial(torch.set_autocast_enabled, device)))
        knobs.append((partial(torch.get_autocast_dtype, device), partial(torch.set_autocast_dtype, device)))
    return knobs


_KNOBS = _knobs()
_GPU_KNOBS: list[Knob] = [
    (torch.cuda.current_stream, torch.cuda.set_stream),  # Setting a stream sets its device too.
    (torch.cuda.get_sync_debug_mode, torch.cuda.set_sync_debug_mode),
]
_SEEDS: list[Knob] = [
    (torch.get_rng_state, torch.set_rng_state),
    (random.getstate, random.setstate),
    (numpy.random.get_state, numpy.random.set_state),
]
_GPU_SEED: Knob = (torch.cuda.get_rng_state, torch.cuda.set_rng_state)


def _read(knob: Knob) -> object:
    try:
        return knob[0]()
    except (RuntimeError, OSError):  # Old and new TF32 switches are mixed, or the directory is gone.
        return _UNREADABLE


class Snapshot:
    def __init__(self) -> None:
        self._on_gpu = torch.cuda.is_initialized()
        self._env = dict(_ENVIRON)
        self._values = {knob: _read(knob) for knob in _KNOBS + _GPU_KNOBS * self._on_gpu}
        self._seeds = {knob: knob[0]() for knob in _SEEDS + [_GPU_SEED] * self._on_gpu}

    def accept_changes_since(self, earlier: Snapshot) -> None:
        """Take on what has changed since `earlier`: it was set up to outlast the job."""
        for name in earlier._changed_env():
            self._env.pop(name, None)
            if name in _ENVIRON:
                self._env[name] = _ENVIRON[name]
        self._values |= {knob: now for knob, then in earlier._values.items() if (now := _read(knob)) != then}

    def _changed_env(self) -> set[bytes]:
        return {name for name, _ in self._env.items() ^ _ENVIRON.items()} - {b"PYTEST_CURRENT_TEST"}

    def has_lasting_change(self) -> bool:
        return any(name.startswith(_READ_ONCE) for name in self._changed_env())

    def restore(self) -> bool:
        """Put everything back, and say whether that worked."""
        for name in self._changed_env():
            if name in self._env:
                os.environb[name] = self._env[name]
            else:
                del os.environb[name]
        try:
            for knob, value in self._values.items():
                if _read(knob) != value:
                    knob[1](value)
            for knob, state in self._seeds.items():
                knob[1](state)
        except (RuntimeError, OSError, TypeError, AttributeError):
            return False
        return self._on_gpu == torch.cuda.is_initialized()


def seed_apart(random_state: object | None) -> None:
    """After a fork, give this rank its own random numbers, unless the user's code seeded them on import."""
    if torch.initial_seed() >= 2**32:  # Users' seeds are small; torch's own is 64 random bits.
        torch.seed()
    if numpy.random.get_state()[1][0] == 0x80000000:  # type: ignore[index]  # The mark of an unseeded, unused generator.
        numpy.random.seed()
    if isinstance(random_state, tuple):
        random.setstate(random_state)  # Python reseeds `random` at every fork.
