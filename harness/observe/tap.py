"""Writes each collective to the rank's journal, just before it is issued.

The journal is a file, so it survives a crash and wakes no other process. model.journal has its records.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from os import register_at_fork, write  # Bound now, since the user's code may replace os.write with a mock.
from threading import get_ident, main_thread
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch.distributed as dist
from msgspec.structs import replace

from harness import backends
from harness.model.journal import CREATE, Call, Define, Issue, Record, Undo, Unwatched, Wait, encode
from harness.observe.calls import OPERATORS, Args, Shape, reduce_op, with_counts
from harness.observe.frames import LIBRARIES, call_site, main_frame, source_line, user_frame
from harness.private import torch as private
from harness.verdict.words import spans

__tracebackhide__ = True  # A backend's error passes through here, and is not about this code.
_MOST_REMEMBERED = 4096
_OWN_WORLD = "it made a world that numbers the ranks in its own way"

Known = tuple[int, bool, bool]  # A call's number, whether it is ordered, and whether its tag counts.


class Tap:
    def __init__(self, journal: int, rank: int, size: int) -> None:
        self.active = False
        self._journal = journal
        self._rank, self._size = rank, size
        self._in_own_world = False  # The latest world was not made with our rank and size.
        self._indexes = itertools.count()
        self._numbers = itertools.count()
        self._calls: dict[tuple[Any, ...], Known] = {}
        self._works: dict[int, tuple[int, int | None]] = {}  # By address: its index, and its GPU if ordered.
        self._blocking: set[CodeType] = set()

    def note(self, record: Record) -> None:
        write(self._journal, encode(record) + b"\n")

    def begin_job(self) -> None:
        self._forget_calls()
        self.active = True
        if self._in_own_world and dist.is_initialized():
            self.note(Unwatched(_OWN_WORLD))

    def _forget_calls(self) -> None:
        self._calls.clear()
        self._numbers = itertools.count()

    def waiting_for(self, frame: FrameType | None) -> int | None:
        """The index of the operation that a thread with this top frame is blocked in."""
        for _ in range(4):  # Making a group blocks a few frames below ours.
            if frame is None:
                break
            if frame.f_code in self._blocking:
                return frame.f_locals.get("index")
            if not frame.f_code.co_filename.startswith(LIBRARIES):
                break
            frame = frame.f_back
        return None

    def install(self) -> None:
        for operator, (op, shape) in OPERATORS.items():
            private.observe_op(operator, self._kernel_maker(op, shape))
        self._observe_waits()
        private.around_group_creation(self._create_group)
        self._blocking.add(self._create_group.__code__)
        register_at_fork(after_in_child=lambda: setattr(self, "active", False))
        helpers = [*vars(Tap).values(), user_frame, source_line, call_site, private.work_address]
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
            below, journal, works, main = private.BELOW_TAP, self._journal, self._works, main_thread().ident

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
                    reduce_op(args[reduce_at], caller) if reduce_at else None,
                    args[other_at] if other_at else None,
                    tensor.is_meta,
                    device >= 0 and private.on_default_stream(device),
                    device,
                    get_ident() != main,
                    frame and (id(frame.f_code), frame.f_lasti),
                )
                known = self._calls.get(key) or self._define(key, group, frame)
                if known is None:
                    return redispatch(keyset & below, *args)
                number, ordered, has_tags = known
                index = next(self._indexes)
                write(journal, encode(Issue(number, index, args[tag_at] if tag_at and has_tags else 0)) + b"\n")
                try:
                    result = redispatch(keyset & below, *args)
                except BaseException:
                    self.note(Undo(index))
                    raise
                if ordered and 0 < async_at < len(args) and not args[async_at]:
                    self.note(Wait(index))
                work = private.unbox_work(result[-1] if type(result) is tuple else result)
                if work is not None:
                    if len(works) > _MOST_REMEMBERED:
                        works.clear()
                    works[private.work_address(work)] = (index, device if ordered else None)
                return result

            self._blocking.add(kernel.__code__)
            return kernel

        return make

    def _define(self, key: tuple[Any, ...], group: Any, frame: FrameType | None) -> Known | None:
        """Write a call's definition. None if it is of a kind that isn't watched."""
        op, _, dtype, count, reduce, other, is_meta, on_default_stream, device, background, _ = key
        described = private.describe_group(group)
        if described is None or is_meta:
            return None
        label, members, offered = described
        backend = next((b for b in backends.ALL if b.name in offered and (device >= 0 or not b.needs_gpu)), None)
        if backend is None or not (other is None or 0 <= other < len(members)):
            return None
        other = None if other is None else members[other]
        call = Call(op, label, spans(members), backend.name, call_site(frame), background=background)
        if op not in ("send", "recv"):
            call = replace(call, root=other, reduce=reduce)
        elif other == self._rank:
            return None
        else:
            call = replace(call, peer=other, exact=backend.exact_receives)
        call = with_counts(call, dtype, count, members)
        ordered = backend.needs_gpu and on_default_stream
        number = self._number(replace(call, ordered=ordered, needs_all=op in backend.needs_all and call.count != 0))
        self._calls[key] = known = (number, ordered, backend.has_tags)
        return known

    def _number(self, call: Call) -> int:
        if (number := next(self._numbers)) >= _MOST_REMEMBERED:
            self._forget_calls()
        self.note(Define(number, call))
        return number

    def _observe_waits(self) -> None:
        original = dist.Work.wait

        def wait(work: dist.Work, *args: Any, **kwargs: Any) -> bool:
            index, device = self._works.get(private.work_address(work), (None, None))
            if args or kwargs:
                index = None  # A wait with a timeout ends by itself.
            elif index is not None and device is not None and self.active and private.on_default_stream(device):
                self.note(Wait(index))
            return original(work, *args, **kwargs)

        self._blocking.add(wait.__code__)
        dist.Work.wait = wait  # type: ignore[method-assign, assignment]

    def _create_group(self, create: Callable[[], Any], size: int, rank: int, members: list[int], name: str) -> Any:
        """Making a group may wait for the other members, just as a collective does. A world has no `members`."""
        self._calls.clear()  # The name may be one that an earlier group had.
        if not members:
            self._in_own_world = (size, rank) != (self._size, self._rank)
        if self.active and self._in_own_world:
            self.note(Unwatched(_OWN_WORLD))
        elif self.active and self._rank in (members := members or list(range(size))):
            number = self._number(Call(CREATE, name, spans(members), where=call_site(user_frame(sys._getframe()))))
            index = next(self._indexes)  # waiting_for reads this variable.
            self.note(Issue(number, index))
        return create()
