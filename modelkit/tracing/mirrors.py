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
from modelkit.builder.numpy.complex_values import Complex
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
        self._mirrors: dict[tuple[Draft, int], tuple[_Array, Value]] = {}
        self._arrays: dict[int, _Array] = {}
        """By the id of a mirror, or of a part of a complex one."""

    def of(self, draft: Draft, array: _Array, is_shared: bool) -> Value:
        """The mirror of an array. One that `is_shared` with the caller is never promoted."""
        if isinstance(current := self.current(array), Value):
            return current
        base = array if is_shared else base_of(array)  # The rest may be a whole file of weights.
        new = _constant(draft, base)
        _, mirror = self._mirrors.setdefault((draft, id(base)), (base, new))
        for part, now in zip(parts(mirror), parts(new), strict=True):
            self._arrays[id(part)] = base
            if part._slot.tensor is not now._slot.tensor or not draft.names.holds(part._slot):
                part._slot = now._slot
        return mirror if array is base else _view(mirror, base, array, _constant(draft, array))

    def current(self, item: Any) -> Any:
        """What an item means now, which for a promoted array or a view of one is a value."""
        base = base_of(item) if type(item) is np.ndarray else None
        if base is None or (mirror := self.promoted.get(id(base))) is None:
            return item
        return mirror if item is base else _view(mirror, base, item, None)

    def unpromoted_array(self, handle: Handle) -> _Array | None:
        array = self._arrays.get(id(handle))
        return None if array is None or id(array) in self.promoted else array

    def promote(self, draft: Draft, array: _Array) -> None:
        mirror = self.of(draft, array, False)
        for part in parts(mirror):
            part._home = draft.block
        draft.journal.put(self.promoted, id(array), mirror)

    def follow(self, array: _Array) -> None:
        """NumPy itself may have written to an array, so bring its mirrors up to date."""
        base = base_of(array)
        for own, mirror in [x for x in self._mirrors.values() if base_of(x[0]) is base]:
            pairs = zip(parts(mirror), parts(_constant(mirror._draft, own)), strict=True)
            for part, now in pairs:
                if now._slot.tensor is not part._slot.tensor and id(base) not in self.promoted:
                    memory.invalidate_others(part)
                    part._slot = now._slot


def parts(value: Value) -> tuple[Value, ...]:
    return (value.real, value.imag) if value._has_parts else (value,)


def _constant(draft: Draft, array: _Array) -> Value:
    halves = (array.real, array.imag) if array.dtype.kind == "c" else (array,)
    values = [Value(as_slot(draft, np.asarray(half))) for half in halves]
    for value in values:
        value._layout, value._form = memory.layout_of(array), Form.ARRAY
    return draft.lower(Complex, *values) if values[1:] else values[0]


def _view(mirror: Value, base: _Array, array: _Array, now: Value | None) -> Value:
    """The view of a mirror that has the elements which `array` has of `base`."""
    if mirror._has_parts and array.dtype == base.dtype:
        pairs = zip(parts(mirror), parts(now) if now is not None else (None, None), strict=True)
        return mirror._draft.lower(Complex, *(_view(x, base, array, y) for x, y in pairs))
    if mirror._has_parts:
        mirror = parts(mirror)[bool((array.ctypes.data - base.ctypes.data) % base.itemsize)]
    is_whole = array.size == base.size and array.flags.c_contiguous and base.flags.c_contiguous

    def forward(whole: Value) -> Value:
        if array.dtype not in (base.dtype, base.real.dtype) or not base.flags.forc:
            raise UnsupportedError(
                "an array is written in place, and another reads its memory as something else; "
                "take a copy()"
            )
        return whole.reshape(array.shape) if is_whole else whole.ravel()[_positions(base, array)]

    def back(before: Value, new: Value) -> Value:
        forward(before)
        if is_whole:
            return new.reshape(base.shape)
        flat = before.flatten()
        flat[_positions(base, array)] = new
        return flat.reshape(base.shape)

    result = mirror._draft.lower(forward, Value(mirror._slot)) if now is None else now
    way_back = back if array.flags.writeable else None
    return View(result, mirror, forward, way_back, memory.layout_of(array))


def _positions(base: _Array, array: _Array) -> _Array:
    """For each element of a view, its position in the flattened base."""
    numbers = np.empty_like(base, np.int64)
    numbers[...] = np.arange(base.size).reshape(base.shape)
    offset = (array.ctypes.data - base.ctypes.data) // base.itemsize
    strides = [stride // base.itemsize * numbers.itemsize for stride in array.strides]
    return np.array(as_strided(numbers.ravel("K")[offset:], array.shape, strides))
