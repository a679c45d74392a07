"""NumPy's arrays as values with the same memory.

A mirror starts as a constant. Once data is written to it, its array is *promoted*: from then on the
mirror has the elements, and the array and its views stand for it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from modelkit.builder import memory
from modelkit.builder.calls.append import as_slot
from modelkit.builder.handles import Form, Handle
from modelkit.builder.value import Value
from modelkit.builder.views import View
from modelkit.errors import UnsupportedError
from modelkit.graph.draft import Draft

_Array = np.ndarray[Any, Any]


def base_of(array: _Array) -> _Array:
    """The array that owns the memory."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class Mirrors:
    def __init__(self) -> None:
        self.promoted: dict[int, Value] = {}
        """By the id of the array."""
        self._handles: dict[tuple[Draft, int], Value] = {}
        self._arrays: dict[int, _Array] = {}
        """By the id of the handle."""

    def of(self, draft: Draft, array: _Array, is_shared: bool) -> Value:
        """The mirror of an array. One that `is_shared` with the caller is never promoted."""
        if isinstance(current := self.current(array), Value):
            return current
        base = array if is_shared else base_of(array)  # The rest may be a whole file of weights.
        slot = as_slot(draft, np.asarray(base))
        handle = self._handles.get((draft, id(base)))
        if handle is None:
            handle = self._handles[draft, id(base)] = Value(slot)
            handle._layout, handle._form = memory.layout_of(base), Form.ARRAY
            self._arrays[id(handle)] = base
        elif handle._slot.tensor is not slot.tensor:
            handle._slot = slot
        if array is base:
            return handle
        return _part(handle, base, array, Value(as_slot(draft, np.asarray(array))))

    def current(self, item: Any) -> Any:
        """What an item means now, which for a promoted array or a view of one is a value."""
        handle = self.promoted.get(id(base_of(item))) if type(item) is np.ndarray else None
        if handle is None:
            return item
        base = self._arrays[id(handle)]
        return handle if item is base else _part(handle, base, item, None)

    def unpromoted_array(self, handle: Handle) -> _Array | None:
        array = self._arrays.get(id(handle))
        return None if array is None or id(array) in self.promoted else array

    def promote(self, array: _Array, handle: Value) -> None:
        draft = handle._draft
        handle._slot, handle._home = as_slot(draft, np.asarray(array)), draft.block
        draft.journal.put(self.promoted, id(array), handle)

    def follow(self, array: _Array) -> None:
        """NumPy itself may have written to an array, so bring its mirrors up to date."""
        base = base_of(array)
        for handle in [h for h in self._handles.values() if base_of(self._arrays[id(h)]) is base]:
            slot = as_slot(handle._draft, np.asarray(self._arrays[id(handle)]))
            if slot.tensor is not handle._slot.tensor and id(base) not in self.promoted:
                memory.invalidate_others(handle)
                handle._slot = slot


def _part(handle: Value, base: _Array, array: _Array, now: Value | None) -> Value:
    """The view of a mirror that has the elements which `array` has of `base`."""
    is_whole = array.size == base.size and array.flags.c_contiguous and base.flags.c_contiguous

    def forward(whole: Value) -> Value:
        if array.dtype != base.dtype or not base.flags.forc:
            raise UnsupportedError(
                "an array is written in place, and another reads its memory as something else; "
                "take a copy()"
            )
        return whole.reshape(array.shape) if is_whole else whole.ravel()[_positions(base, array)]

    def back(before: Value, new: Value) -> Value:
        forward(before)
        flat = before.flatten()
        flat[... if is_whole else _positions(base, array)] = new.ravel() if is_whole else new
        return flat.reshape(base.shape)

    result = handle._draft.lower(forward, Value(handle._slot)) if now is None else now
    way_back = back if array.flags.writeable else None
    return View(result, handle, forward, way_back, memory.layout_of(array))


def _positions(base: _Array, array: _Array) -> _Array:
    """For each element of a view, its position in the flattened base."""
    numbers = np.empty_like(base, np.int64)
    numbers[...] = np.arange(base.size).reshape(base.shape)
    offset = (array.ctypes.data - base.ctypes.data) // base.itemsize
    strides = [stride // base.itemsize * numbers.itemsize for stride in array.strides]
    return np.array(as_strided(numbers.ravel("K")[offset:], array.shape, strides))
