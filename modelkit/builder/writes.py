"""Writes in place. Values have no views, so a write reaches one handle where NumPy's reaches many.

Each handle knows what it would share memory with in NumPy. Plain tracing uses that to warn of a
write that is lost, and `mk.script` to agree with NumPy or refuse.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Collection
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np

from modelkit.builder.handles import Handle
from modelkit.errors import BuildError
from modelkit.graph.draft import Draft
from modelkit.graph.journal import users_frame
from modelkit.graph.nodes import Node, Slot, next_serial

VIEWS = {operator.getitem, np.reshape, np.ravel, np.transpose, np.matrix_transpose, np.swapaxes}
VIEWS |= {np.moveaxis, np.squeeze, np.expand_dims, np.broadcast_to, np.diagonal, np.asarray}
VIEWS |= {np.flip, np.fliplr, np.flipud, np.atleast_1d, np.atleast_2d, np.atleast_3d, np.real}
VIEWS |= {np.split, np.array_split, np.hsplit, np.vsplit, np.dsplit, np.rot90}
VIEWS |= {np.lib.stride_tricks.sliding_window_view}
"""The functions whose results may share memory with their first argument."""


class Watcher(Protocol):
    def carries(self, handle: Handle) -> bool:
        """Whether a write to a handle from outside the current body will be carried out of it."""

    def note_write(self, written: Handle, updated: Slot) -> None: ...

    def note_shared(self, handle: Handle) -> None: ...

    def forbid_aliases(self, memory: Collection[object], spared: Collection[object]) -> None: ...

    def note_scalar_write(self, handle: Handle) -> None: ...


WATCHER: ContextVar[Watcher | None] = ContextVar("watcher", default=None)
"""The call of a `mk.script` function that is under way."""


def bases(item: object) -> tuple[object, ...]:
    """The handles and arrays whose memory a handle or an array may be."""
    while isinstance(item, np.ndarray) and isinstance(item.base, np.ndarray):
        item = item.base
    return getattr(item, "_bases", (item,))


def share(handle: Handle, *others: object) -> None:
    handle._bases = tuple({id(base): base for other in others for base in bases(other)}.values())
    if watcher := WATCHER.get():
        watcher.note_shared(handle)


def mark_views(function: Any, args: Any, result: Any) -> None:
    if function is operator.getitem:
        keys = args[1] if isinstance(args[1], tuple) else (args[1],)
        is_number = getattr(result._fact.type, "shape", None) == ()
        if is_number or any(isinstance(key, list) or getattr(key, "ndim", 0) for key in keys):
            return
    for part in result if isinstance(result, list | tuple) else [result]:
        if isinstance(part, Handle) and not part._is_weak:
            share(part, *args[:1])


def write(handle: Handle, slot: Slot) -> None:
    """Make a handle mean its updated value."""
    draft, watcher = handle._draft, WATCHER.get()
    is_captured = handle._home is not draft.block and handle._home.is_open
    if is_captured and not (watcher and watcher.carries(handle)):
        raise BuildError(
            f"a body cannot assign to {handle._described}, which it captured from outside; "
            "assign to a copy(), and return that"
        )
    if watcher:
        watcher.note_write(handle, slot)
    elif hasattr(handle, "_bases"):
        note_unseen(handle, slot)
    handle._slot = slot


def note_unseen(handle: Handle, updated: Slot) -> None:
    """Remember a write that the handles which share `handle`'s memory will not see."""
    unchanged = [base._slot for base in bases(handle) if isinstance(base, Handle)]
    if frame := users_frame():
        place = frame.f_code.co_filename, frame.f_lineno
        handle._draft.unseen_writes.append((updated, unchanged, next_serial(), place))


def warn_of_lost_writes(draft: Draft) -> None:
    """Warn where an updated value is never read, though the one before it is read afterwards."""
    lost: dict[tuple[str, int], None] = {}
    for updated, unchanged, moment, place in draft.unseen_writes:
        uses = [use for slot in unchanged for use in slot.uses]
        serials = (u.serial if isinstance(u, Node) else u.block.outputs[u] for u in uses)
        is_unread = updated.node and updated.node.is_alive and not updated.uses
        if is_unread and any(serial > moment for serial in serials):
            lost[place] = None
    draft.unseen_writes.clear()
    for file, line in lost:
        message = (
            "this write is lost: values have no views, so it changes only the name that it is "
            "made through, which is never read again. Assign to the whole, as in b[:, :2] = 0, "
            "or return the new value"
        )
        warnings.warn_explicit(message, UserWarning, file, line)
