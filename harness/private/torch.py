"""The private parts of torch that the harness uses, for torch 2.6 and later."""

from __future__ import annotations

import ctypes
import functools
import multiprocessing.forkserver
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

_C: Any = torch._C
_c10d: Any = dist.distributed_c10d

# Forks


def cuda_spoils_fork() -> bool:
    """Whether this process has started the CUDA driver, after which a forked child can't use CUDA."""
    if not torch.version.cuda:
        return False
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    not_initialized = 3
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != not_initialized)


def import_compiler() -> None:
    """Import what DDP, FSDP2, optimizers and torch.compile otherwise import on first use, in every rank."""
    import torch._dynamo  # noqa: F401


def compiler_imported() -> bool:
    return "torch._dynamo" in sys.modules or "sympy" in sys.modules


# Groups


def detach_groups() -> list[dist.ProcessGroup]:
    """Make torch forget every group, as destroy_process_group does, but leave the slow shutdown for later."""
    if not dist.is_initialized():
        return []
    groups = list(_c10d._world.pg_names)
    _c10d._world.pg_names.clear()  # destroy_process_group shuts down the groups that it finds here.
    dist.destroy_process_group()
    return groups


def shut_down(group: dist.ProcessGroup) -> None:
    if hasattr(group, "shutdown"):
        group.shutdown()
    else:
        _c10d._shutdown_backend(group)


def group_count() -> int:
    return len(_c10d._world.pg_names)


def describe_group(group: dist.ProcessGroup) -> tuple[str, list[int], str] | None:
    """A name that all members share, the members by group rank, and the backends. None for a private group."""
    table = _c10d._world.pg_group_ranks
    if group not in table:
        return None
    label: str = group.group_name
    if not (label.isdigit() and len(label) < 10):
        # A hashed name may differ between the members of a split. Their order of creation doesn't.
        alike = [other for other, members in table.items() if members == table[group]]
        label = f"#{alike.index(group)}"
    return label, sorted(table[group], key=table[group].get), str(_c10d._world.pg_backend_config[group])


def around_group_creation(wrapper: Callable[..., Any]) -> None:
    """Call `wrapper(create, size, rank, members, name)` to make each group. `members` is empty for a world."""
    original = _c10d._new_process_group_helper

    @functools.wraps(original)
    def helper(*args: Any, **kwargs: Any) -> Any:
        if len(args) < 6:
            return original(*args, **kwargs)
        return wrapper(lambda: original(*args, **kwargs), args[0], args[1], args[2], args[5])

    _c10d._new_process_group_helper = helper


def give_each_init_clean_keys() -> None:
    """A second init_process_group on one store would read the first one's addresses, and hang."""
    original = _c10d.rendezvous
    inits: Counter[tuple[int, int]] = Counter()

    def rendezvous(url: str, *args: Any, **kwargs: Any) -> Iterator[tuple[dist.Store, int, int]]:
        store, rank, size = next(original(url, *args, **kwargs))
        if isinstance(store, dist.TCPStore):
            inits[store.port, size] += 1
            store = dist.PrefixStore(f"init{inits[store.port, size]}of{size}", store)
        yield store, rank, size

    _c10d.rendezvous = rendezvous


@contextmanager
def pretend_groups(size: int) -> Iterator[None]:
    """Let init_process_group return at once, with a group that joins nobody and moves no data."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401  Registers the "fake" backend.

    create, rendezvous = _c10d._new_process_group_helper, _c10d.rendezvous

    def pretend(size: int, rank: int, members: Any, backend: Any, store: Any, name: str, **kwargs: Any) -> Any:
        kwargs.update(backend_options=None, device_id=None)
        group, store = create(size, rank, members, dist.Backend("fake"), store, name, **kwargs)
        if group in _c10d._world.pg_map:
            _c10d._world.pg_map[group] = (backend, store)  # So that get_backend() answers as on a rank.
        return group, store

    _c10d._new_process_group_helper = pretend
    _c10d.rendezvous = lambda *args, **kwargs: iter([(dist.HashStore(), 0, size)])
    try:
        yield
    finally:
        _c10d._new_process_group_helper, _c10d.rendezvous = create, rendezvous


# What a case leaves behind


def clear_caches() -> None:
    """Group names restart with each world, so whatever remembers a mesh or a name would serve a dead group."""
    meshes = sys.modules["torch.distributed.device_mesh"]._mesh_resources
    meshes.__init__()
    if tensor := sys.modules.get("torch.distributed.tensor"):
        sharding = tensor.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding
        getattr(sharding, "cache", sharding).cache_clear()
        if hasattr(_C, "_clear_DTensor_sharding_propagator_cache"):
            _C._clear_DTensor_sharding_propagator_cache()
        for clear in _dtensor_caches(len(sys.modules)):
            clear()
    dynamo = sys.modules.get("torch._dynamo")
    if dynamo and dynamo.convert_frame.input_codes.seen:
        dynamo.reset()


@functools.lru_cache(maxsize=1)
def _dtensor_caches(modules_loaded: int) -> list[Callable[[], None]]:
    modules = [module for name, module in sys.modules.items() if name.startswith("torch.distributed.tensor")]
    caches = {id(v): v for m in modules for v in vars(m).values() if isinstance(v, functools._lru_cache_wrapper)}
    clears = [cache.cache_clear for cache in caches.values()]
    return clears + [
        m.clear_redistribute_planner_cache for m in modules if "clear_redistribute_planner_cache" in vars(m)
    ]


_symmetric_memory_used = False


def note_symmetric_memory() -> None:
    memory = getattr(_C._distributed_c10d, "_SymmetricMemory", None)
    if memory is None or not torch.version.cuda:
        return

    def noting(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            global _symmetric_memory_used
            _symmetric_memory_used = True
            return original(*args, **kwargs)

        return staticmethod(call)

    for method in ("empty_strided_p2p", "rendezvous", "set_group_info"):
        if hasattr(memory, method):
            setattr(memory, method, noting(getattr(memory, method)))


def rpc_running() -> bool:
    rpc = getattr(_C, "_distributed_rpc", None)
    return bool(rpc and rpc._is_current_rpc_agent_set())


def beyond_reset() -> bool:
    """Whether this process holds state that no later case should meet, and that can't be put back."""
    rpc = sys.modules.get("torch.distributed.rpc")
    return bool(
        _symmetric_memory_used  # Its C++ caches go by group name.
        or _c10d._world.pg_coalesce_state  # An exception in a coalescing block leaves the backend's group call open.
        or getattr(rpc, "_init_counter", 0)
        or _C._len_torch_dispatch_stack()
        or _C._len_torch_function_stack() > (default_device() is not None)
        or torch.is_inference_mode_enabled()
        or torch.autograd._profiler_enabled()
    )


def default_device() -> torch.device | None:
    """Unlike torch.get_default_device, this tells "never set" from "cpu", and makes no tensor."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context.device if context else None


def before_any_profiler(callback: Callable[[], None]) -> None:
    def calling(original: Callable[..., Any]) -> Callable[..., Any]:
        def method(*args: Any, **kwargs: Any) -> Any:
            callback()
            return original(*args, **kwargs)

        return method

    autograd = torch.autograd
    for cls, method in (
        (autograd.profiler.profile, "_prepare_trace"),
        (autograd.profiler_legacy.profile, "_start_trace"),
    ):
        setattr(cls, method, calling(getattr(cls, method)))


# Seeing collectives

unbox_group: Callable[[Any], dist.ProcessGroup] = dist.ProcessGroup.unbox
unbox_work: Callable[[Any], dist.Work | None] = dist.Work.unbox
BELOW_TAP = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
_library = functools.cache(lambda: torch.library.Library("c10d", "IMPL"))


def observe_op(op: str, make_kernel: Callable[[list[str], Callable[..., Any]], Callable[..., Any]]) -> None:
    """Put `make_kernel(argument names, redispatch)` in front of a c10d operator, where this torch has it.

    Every caller comes through the dispatcher, DDP's reducer and functional collectives included.
    """
    if hasattr(torch.ops.c10d, op):
        overload = getattr(torch.ops.c10d, op).default
        names = [argument.name for argument in overload._schema.arguments]
        _library().impl(op, make_kernel(names, overload._handle.redispatch_boxed), "BackendSelect", with_keyset=True)


def work_address(work: dist.Work) -> int:
    """Identifies a Work without keeping it, and its tensors, alive: pybind11 stores the C++ pointer first."""
    return ctypes.c_size_t.from_address(id(work) + object.__basicsize__).value


def on_default_stream(device: int) -> bool:
    return not _C._cuda_getCurrentRawStream(device)


def hide_from_compiler(code: CodeType) -> None:
    """Keep torch.compile from tracing a function that runs inside a compiled region."""
    frames = _C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(code)


def waits_in_cpp(frame: FrameType) -> bool:
    """Whether a thread with this top frame may be waiting for a collective that has no Python handle."""
    if frame.f_globals.get("__name__") == "torch._ops":
        op = frame.f_locals.get("self")
        return "wait_tensor" in str(op)
    return frame.f_code.co_name == "_engine_run_backward"


# MultiProcessTestCase


def multi_process_test_case() -> Any:
    """The class, if the tests have imported it."""
    return getattr(sys.modules.get("torch.testing._internal.common_distributed"), "MultiProcessTestCase", None)


def adopt_test_case(cls: Any, process_class: Callable[[Any], Any], wait: Callable[..., None]) -> None:
    """Start ranks with `process_class(torch's choice)`, and call `wait` ahead of torch's own polling loop."""
    common: Any = sys.modules[cls.__module__]
    start, join = cls._start_processes, cls._join_processes

    def _join_processes(self: Any, fn: Any) -> None:
        checked = fn not in self.skip_return_code_checks and fn not in getattr(self, "special_return_code_checks", ())
        accepted = {0, *(skip.exit_code for skip in common.TEST_SKIPS.values())} if checked else None
        timeout, began = common.get_timeout(self.id()), time.monotonic()
        wait(self.processes, timeout, accepted, cls.TEST_ERROR_EXIT_CODE)
        with mock.patch.object(common, "get_timeout", lambda _: max(0, round(began + timeout - time.monotonic(), 1))):
            join(self, fn)

    cls._start_processes = lambda self, proc: start(self, process_class(proc))
    cls._join_processes = _join_processes


@contextmanager
def counting_gpus_without_cuda() -> Iterator[None]:
    """Importing torch's test utilities counts the GPUs in ways that start the driver. NVML can count them too."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"))
        if torch.version.cuda and (count := torch.cuda._device_count_nvml()) >= 0:
            stack.enter_context(mock.patch.object(_C, "_cuda_getDeviceCount", lambda: count))
        yield


def stop_fork_server() -> None:
    multiprocessing.forkserver._forkserver._stop()  # type: ignore[attr-defined]
