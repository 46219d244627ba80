"""Writes each collective to the rank's journal just before it is issued, and never alters one.

The journal is a file, so it survives a crash and costs no wake-up. verdict.ledger has its format.
"""

from __future__ import annotations

import itertools
import json
import os
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
import torch.distributed as dist

from harness.private import torch as private
from harness.rank.calls import OPERATORS, Args, Shape, count_fields
from harness.verdict.ledger import CREATE
from harness.verdict.words import spans

__tracebackhide__ = True  # A backend's error passes through here, and is not about this code.
_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    __file__,
    private.__file__,
    os.path.dirname(os.__file__) + os.sep + "contextlib",
)
_RedOpType: Any = dist.ReduceOp.RedOpType
_REDUCE_OPS = {int(op): name for name, op in _RedOpType.__members__.items()}
_MOST_REMEMBERED = 4096
_START_DIR = os.getcwd() + os.sep


def user_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost frame, from this one out, that is neither torch's nor ours."""
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame


def source_line(frame: FrameType | None) -> str:
    if frame is None:
        return ""
    path = frame.f_code.co_filename
    return f"{path.removeprefix(_START_DIR)}:{frame.f_lineno}"


class Observer:
    def __init__(self, journal: int, rank: int, size: int) -> None:
        self.active = False
        self._journal = journal
        self._rank, self._size = rank, size
        self._indexes = itertools.count()
        self._call_ids = itertools.count()
        self._calls: dict[tuple[Any, ...], tuple[int, bool] | None] = {}
        self._works: dict[int, tuple[int, int | None]] = {}  # By address: its index, and its GPU if ordered.
        self._blocking: set[CodeType] = set()

    def note(self, *record: object) -> None:
        os.write(self._journal, (json.dumps(record) + "\n").encode())

    def forget(self) -> None:
        self._calls.clear()
        self._call_ids = itertools.count()

    def waiting_for(self, frame: FrameType | None) -> int | None:
        """The index of the operation that a thread with this top frame is blocked in."""
        for _ in range(4):  # Making a group blocks a few frames below ours.
            if frame is None:
                break
            if frame.f_code in self._blocking:
                return frame.f_locals.get("index")
            if not frame.f_code.co_filename.startswith(_LIBRARIES):
                break
            frame = frame.f_back
        return None

    def install(self) -> None:
        for operator, (op, shape) in OPERATORS.items():
            private.observe_op(operator, self._kernel_maker(op, shape))
        self._observe_waits()
        private.around_group_creation(self._create_group)
        self._blocking.add(self._create_group.__code__)
        os.register_at_fork(after_in_child=lambda: setattr(self, "active", False))
        helpers = [*vars(Observer).values(), user_frame, source_line, private.work_address]
        for code in self._blocking | {f.__code__ for f in helpers if isinstance(f, FunctionType)}:
            private.hide_from_compiler(code)

    def _kernel_maker(self, op: str, shape: Callable[[Args], Shape]) -> Callable[..., Any]:
        def make(names: list[str], redispatch: Callable[..., Any]) -> Callable[..., Any]:
            def position(*wanted: str) -> int:
                """0 where the operator has no such argument: its first is always a tensor."""
                return next((names.index(name) for name in wanted if name in names), 0)

            group_at, reduce_at = position("process_group"), position("reduce_op")
            other_at, tag_at = position("root_rank", "dst", "src"), position("tag")
            async_at = position("async_op")
            below, journal, works = private.BELOW_OBSERVER, self._journal, self._works

            def kernel(keyset: Any, *args: Any) -> Any:
                if not self.active:
                    return redispatch(keyset & below, *args)
                try:
                    tensor, count = shape(args)
                except IndexError:  # An empty list, which the backend will refuse in its own words.
                    return redispatch(keyset & below, *args)
                group = private.unbox_group(args[group_at])
                device = tensor.get_device()
                caller = sys._getframe().f_back
                # DDP issues from autograd's threads, which have no frames, while the main one is in backward().
                frame = user_frame(caller or main_frame())
                key = (
                    op,
                    group.group_name,
                    tensor.dtype,
                    count,
                    _reduce_op(args[reduce_at], caller) if reduce_at else None,
                    args[other_at] if other_at else None,
                    args[tag_at] if tag_at else 0,
                    tensor.is_meta,
                    device >= 0 and private.on_default_stream(device),
                    device,
                    frame and (id(frame.f_code), frame.f_lasti),
                )
                call = self._calls.get(key) or self._define(key, group, frame)
                if call is None:
                    return redispatch(keyset & below, *args)
                index = next(self._indexes)
                os.write(journal, b"[%d,%d]\n" % (call[0], index))
                try:
                    result = redispatch(keyset & below, *args)
                except BaseException:
                    self.note("undo", index)
                    raise
                if call[1] and 0 < async_at < len(args) and not args[async_at]:
                    os.write(journal, b'["wait",%d]\n' % index)
                work = private.unbox_work(result[-1] if type(result) is tuple else result)
                if work is not None:
                    if len(works) > _MOST_REMEMBERED:
                        works.clear()
                    works[private.work_address(work)] = (index, device if call[1] else None)
                return result

            self._blocking.add(kernel.__code__)
            return kernel

        return make

    def _define(self, key: tuple[Any, ...], group: Any, frame: FrameType | None) -> tuple[int, bool] | None:
        """Write a call's definition. Return its id and whether it is ordered, or None if it isn't watched."""
        op, _, dtype, count, reduce, other, tag, is_meta, on_default_stream, device, _ = key
        described = private.describe_group(group)
        if described is None or is_meta:
            return None
        label, members, backends = described
        nccl = device >= 0 and "nccl" in backends
        if not (nccl or "gloo" in backends) or not (other is None or 0 <= other < len(members)):
            return None
        other = None if other is None else members[other]
        call = {"op": op, "group": label, "members": spans(members), "where": _where(frame), "nccl": nccl}
        call |= count_fields(op, dtype, count, len(members)) | {"ordered": nccl and on_default_stream}
        if op in ("send", "recv"):
            if other == self._rank:
                return None
            call |= {"peer": other, "tag": 0 if nccl else tag}  # NCCL ignores tags.
        else:
            call |= {"root": other, "reduce": _REDUCE_OPS.get(reduce)}
        if "sends" in call:  # The ledger has the members in world order.
            order = sorted(range(len(members)), key=members.__getitem__)
            call |= {side: [call[side][i] for i in order] for side in ("sends", "receives")}
        if len(self._calls) > _MOST_REMEMBERED:
            self.forget()
        call_id = next(self._call_ids)
        self.note("call", call_id, call)
        self._calls[key] = (call_id, call["ordered"])
        return self._calls[key]

    def _observe_waits(self) -> None:
        original = dist.Work.wait

        def wait(work: dist.Work, *args: Any, **kwargs: Any) -> bool:
            index, device = self._works.get(private.work_address(work), (None, None))
            if args or kwargs:
                index = None  # A wait with a timeout ends by itself.
            elif device is not None and self.active and private.on_default_stream(device):
                self.note("wait", index)
            return original(work, *args, **kwargs)

        self._blocking.add(wait.__code__)
        dist.Work.wait = wait  # type: ignore[method-assign, assignment]

    def _create_group(self, create: Callable[[], Any], size: int, rank: int, members: list[int], name: str) -> Any:
        """Making a gloo group waits for the other members, just as a collective does."""
        self._calls.clear()  # The name may be one that an earlier group had.
        if not members and (size, rank) != (self._size, self._rank):
            self.note("blind")
        elif self.active and self._rank in (members := members or list(range(size))):
            call_id, index = next(self._call_ids), next(self._indexes)
            where = _where(user_frame(sys._getframe()))
            self.note("call", call_id, {"op": CREATE, "group": name, "members": spans(members), "where": where})
            self.note(call_id, index)
        return create()


def main_frame() -> FrameType:
    return sys._current_frames()[threading.main_thread().ident or 0]


def _where(frame: FrameType | None) -> str:
    """A barrier in a `finally` block is out of step because of the exception, so name that too."""
    error = sys.exc_info()[1]
    return source_line(frame) + (f" (while handling {repr(error)[:200]})" if error else "")


def _reduce_op(boxed: Any, caller: FrameType | None) -> int | None:
    try:
        return int(boxed.op())
    except AttributeError:
        # Older torch can't open the box, but a direct call still has the op among its arguments.
        if caller is None or caller.f_globals is not vars(dist.distributed_c10d):
            return None
        op = caller.f_locals.get("op")
        op = getattr(op, "op", op)
        return int(op) if isinstance(op, _RedOpType) else None
