"""The memory that a value would have in NumPy: its layout, who may share it, and writes to it.

A write moves a handle to a new slot. Views follow their base exactly (see `views.py`). Where it is
not known whether two handles share memory, a write to one makes the other stale, and reading a
stale one is refused.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np

from modelkit.builder.handles import Form, Handle, Layout, Stale
from modelkit.errors import BuildError, UnsupportedError
from modelkit.graph.draft import Draft
from modelkit.graph.journal import is_library, users_frame, users_line
from modelkit.graph.nodes import Slot
from modelkit.protos.types import SequenceType


class Watcher(Protocol):
    """What the builder needs of the tracer, while that runs a function."""

    def carries(self, handle: Handle) -> bool:
        """Whether a write to a handle from outside the current body will be carried out of it."""

    def note_write(self, handle: Handle) -> None:
        """A handle is about to be written, or to become stale."""

    def mirror(self, draft: Draft, array: np.ndarray[Any, Any]) -> Any:
        """The value that has the same memory as an array."""

    def converted(self, function: Any) -> Any:
        """A callable as the tracer runs it."""


WATCHER: ContextVar[Watcher | None] = ContextVar("watcher", default=None)
"""The call of a traced function that is under way."""


class Buffer:
    """A piece of memory, with the handles that may be it."""

    def __init__(self, *, is_list: bool = False) -> None:
        self.is_list = is_list
        """Whether it is a list itself, and not the elements of an array."""
        self.holders: list[Handle] = []


class Sharing:
    """The buffers that a handle may be."""

    def __init__(self) -> None:
        self.buffers: set[Buffer] = set()
        self.apart: list[Handle] = []
        """Handles that may be the same buffers but never at once, as after `a, b = b, a`."""


def sharing(handle: Handle) -> Sharing:
    root = handle._root
    if root._sharing is None:
        root._sharing = Sharing()
        hold(root, [Buffer()])
    return root._sharing


def buffers(handles: Iterable[Handle]) -> set[Buffer]:
    return {b for handle in handles if is_mutable(handle) for b in sharing(handle).buffers}


def hold(handle: Handle, more: Iterable[Buffer]) -> None:
    """Note that a handle may be any of these buffers."""
    for buffer in list(more):
        if buffer not in (own := sharing(handle).buffers):
            own.add(buffer)
            buffer.holders.append(handle._root)


def may_share(a: Handle, b: Handle) -> bool:
    if any(other is b._root for other in sharing(a).apart):
        return False
    return not buffers([a]).isdisjoint(buffers([b]))


def is_mutable(handle: Handle) -> bool:
    """Whether it is an array or a list, and not a number."""
    is_scalar = handle._form is Form.SCALAR and getattr(handle._fact.type, "shape", None) == ()
    return not handle._is_weak and not is_scalar


def layout_of(item: Any) -> Layout:
    """How well an operand is known to be in C order."""
    if isinstance(item, Handle):
        return item._layout
    if isinstance(item, np.ndarray) and not item.flags.c_contiguous:
        return Layout.ORDERED if item.ndim == 1 else Layout.UNKNOWN
    if isinstance(item, list | tuple):
        return min(map(layout_of, item), default=Layout.CONTIGUOUS)
    return Layout.CONTIGUOUS


class Flags:
    """What `numpy.ndarray.flags` would say of a value."""

    aligned = True

    def __init__(self, value: Any) -> None:
        self._value = value
        self.writeable: bool = value._is_writeable
        self.owndata: bool = value._root is value

    @property
    def c_contiguous(self) -> bool:
        return self._value._layout is Layout.CONTIGUOUS or self._unknown()

    @property
    def f_contiguous(self) -> bool:
        long = [size for size in self._value.type.shape if size != 1]
        if len(long) < 2:
            return self.c_contiguous
        is_known = self._value._layout and all(isinstance(size, int) and size for size in long)
        return not is_known and self._unknown()

    @property
    def fnc(self) -> bool:
        return self.f_contiguous and not self.c_contiguous

    contiguous, fortran = c_contiguous, f_contiguous

    def __getitem__(self, name: str) -> Any:
        short = {"C": "c_contiguous", "F": "f_contiguous", "W": "writeable"}
        return getattr(self, short.get(name, name.lower()))

    def _unknown(self) -> bool:
        """A library asks only to choose a faster way, and its general way is right for any."""
        frame = users_frame()
        if frame and is_library(frame.f_code.co_filename):
            return False
        raise UnsupportedError(
            f"the memory layout of {self._value._described} is not known; np.ascontiguousarray "
            "gives it one"
        )


def overwrite(handle: Handle, slot: Slot, *, is_list: bool = False) -> None:
    """Make a handle that is no view mean its updated value."""
    draft, watcher = handle._draft, WATCHER.get()
    if watcher:
        watcher.note_write(handle)
    is_captured = handle._home is not draft.block and handle._home.is_open
    if is_captured and not (watcher and watcher.carries(handle)):
        raise BuildError(
            f"a body cannot assign to {handle._described}, which it captured from outside; "
            "assign to a copy(), and return that"
        )
    invalidate_others(handle, is_list=is_list)
    handle._slot = slot


def invalidate_others(handle: Handle, *, is_list: bool = False) -> None:
    """Make each handle stale that a write to this one may or may not reach."""
    own = handle._sharing.buffers if handle._sharing else ()
    for other in [h for buffer in own if buffer.is_list == is_list for h in buffer.holders]:
        is_reached = not is_list or isinstance(other._fact.type, SequenceType)
        if is_reached and other is not handle and may_share(handle, other):
            cause = (
                "may be a list that was changed; take a copy() before the change"
                if is_list
                else _MAY_SHARE
            )
            invalidate(other, cause)


def invalidate(handle: Handle, cause: str) -> None:
    if not isinstance(handle._slot, Stale):
        if watcher := WATCHER.get():
            watcher.note_write(handle)
        handle._slot = Stale(handle._slot, cause, users_line())


_MAY_SHARE = (
    "may share memory with an array that was written in place, and whether it does depends on "
    "the data or on a memory layout; take a copy() before the write"
)
