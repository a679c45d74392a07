"""Views: a view is its parent, a way from the parent to it, and a way back for writes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from modelkit.builder import memory
from modelkit.builder.array_functions import implements
from modelkit.builder.handles import Form, Handle, Layout, Stale
from modelkit.builder.value import Value, with_shape_of
from modelkit.errors import BuildValueError
from modelkit.graph.nodes import Slot

Forward = Callable[[Value], Value]
Back = Callable[[Value, Value], Value]
"""Takes the parent and the view's new elements, and gives the parent's new elements."""


class View(Value):
    """It holds no state of its own: after a write to its parent, it is computed again when read."""

    __slots__ = ("_back", "_first", "_forward", "_index", "_latest", "_parent")

    def __init__(
        self, result: Value, parent: Value, forward: Forward, back: Back | None, layout: Layout
    ) -> None:
        # What NumPy makes of a scalar is a new array.
        self._parent = parent if memory.is_mutable(parent) else Value(parent._slot)
        self._forward, self._back = forward, back
        self._home, self._sharing, self._form = result._home, None, Form.ARRAY
        self._layout = layout
        self._index: Any = self
        """The index that made it, if one did."""
        self._first = self._latest = parent._slot, result._slot

    @property
    def _root(self) -> Handle:
        root = self._parent
        while isinstance(root, View):
            root = root._parent
        return root

    @property
    def _is_writeable(self) -> bool:
        return self._back is not None and self._parent._is_writeable

    @property
    def _slot(self) -> Slot:
        chain, parent = [self], self._parent
        while isinstance(parent, View):  # Not by recursion, since `x = x[1:]` may be repeated.
            chain.append(parent)
            parent = parent._parent
        slot = parent._slot
        for view in reversed(chain):
            slot = view._first[1] if slot is view._first[0] else view._from(slot)
        return slot

    @_slot.setter
    def _slot(self, slot: Slot) -> None:
        self._first = self._latest = self._parent._slot, slot

    def _from(self, source: Slot) -> Slot:
        """The view of a parent that has been written since the view was made."""
        if isinstance(source, Stale):
            return Stale(self._first[1], source.cause, source.line)
        seen, slot = self._latest
        is_usable = slot.block.is_open and (slot.node is None or slot.node.is_alive)
        if seen is not source or not is_usable:
            made = source.block.draft.lower(self._forward, Value(source))
            self._latest = source, with_shape_of(made._slot, self._first[1])
        return self._latest[1]

    def _write(self, slot: Slot) -> None:
        if not self._is_writeable:
            raise BuildValueError(f"{self._described} is a read-only view; assign to a copy()")
        view: Value = self
        while isinstance(view, View):
            assert view._back is not None
            before = view._parent._slot
            after = self._draft.lower(view._back, Value(before), Value(slot))
            view, slot = view._parent, with_shape_of(after._slot, before)
        view._write(slot)

    def _is_part(self, whole: Value, index: Any) -> bool:
        return self._parent is whole and self._index is index


class Flat(View):
    """`x.flat`. It is written through whatever the layout, and what is read from it is a copy."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Value:
        return Value(self._slot)[index].copy()

    def __setitem__(self, index: Any, update: Any) -> None:
        if np.ndim(update):  # NumPy repeats it as often as it takes, where it would broadcast.
            update = np.asarray(update, like=self).ravel()
            update = update[np.arange(self[index].size, like=self) % update.size]
        super().__setitem__(index, update)


@implements(np.flatiter, view=True)
def flat(array: Value) -> Value:
    def forward(whole: Value) -> Value:
        return whole.reshape(-1)

    def back(before: Value, new: Value) -> Value:
        return new.reshape(before.shape)

    return Flat(forward(array), array, forward, back, Layout.ORDERED)


def view_or_copy(result: Value, source: Value) -> Value:
    """A result that has its source's memory or not, by a layout or a class that is not known."""
    doubtful = Value(result._slot)
    doubtful._layout, doubtful._form = min(source._layout, Layout.ORDERED), Form.ARRAY
    memory.hold(doubtful, memory.buffers([source]))
    return doubtful
