"""Joining tensors, and cutting them apart."""

from __future__ import annotations

import operator
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from modelkit.builder.array_functions import implements
from modelkit.builder.eager import call
from modelkit.builder.handles import Layout
from modelkit.builder.numpy.core import (
    array_operands,
    axis_in,
    convert,
    draft,
    integer,
    is_several,
    joined,
    lengths,
    node,
    require,
    require_rank,
    size_of,
    sizes,
    tensor,
    vector,
)
from modelkit.builder.numpy.creation import asarray
from modelkit.builder.numpy.shapes import (
    at_least_3d,
    broadcast_views,
    expand_dims,
    ravel,
    reshape,
    squeeze,
    with_rank,
)
from modelkit.builder.value import Value
from modelkit.builder.views import View
from modelkit.errors import BuildValueError, DataDependenceError
from modelkit.ops import dims
from modelkit.protos.types import SequenceType


@implements(np.concatenate, order="K")
def concatenate(
    arrays: Any, /, axis: Any = 0, *, dtype: Any = None, casting: Any = "same_kind"
) -> Value:
    if is_sequence(arrays) and axis is not None and dtype is None:
        return node("ConcatFromSequence", arrays, axis=axis)
    parts = _parts(arrays, dtype, casting)
    if axis is None:
        parts, axis = [ravel(part) for part in parts], 0
    axis = axis_in(parts[0], axis)
    return parts[0] if len(parts) == 1 else joined(parts, axis)


@implements(np.stack, order="K")
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None, casting: Any = "same_kind") -> Value:
    if is_sequence(arrays) and dtype is None:
        return node("ConcatFromSequence", arrays, axis=axis, new_axis=1)
    parts = _parts(arrays, dtype, casting)
    axis = axis_in(parts[0], axis, added=1)
    return concatenate([expand_dims(part, axis) for part in parts], axis)


@implements(np.hstack, order="K")
def hstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Value:
    parts = [with_rank(part, 1) for part in _parts(tup, dtype, casting)]
    return concatenate(parts, 0 if parts[0].ndim == 1 else 1)


@implements(np.vstack, order="K")
def vstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Value:
    return concatenate([with_rank(part, 2) for part in _parts(tup, dtype, casting)], 0)


@implements(np.dstack, order="K")
def dstack(tup: Any) -> Value:
    return concatenate([at_least_3d(part) for part in _parts(tup)], 2)


@implements(np.column_stack, order="K")
def column_stack(tup: Any) -> Value:
    return concatenate([expand_dims(part, range(part.ndim, 2)) for part in _parts(tup)], 1)


@implements(np.append, order="K")
def append(arr: Any, values: Any, axis: Any = None) -> Value:
    return concatenate([arr, values], axis)


@implements(np.meshgrid, view=True)
def meshgrid(
    *xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Value, ...]:
    if indexing not in ("xy", "ij"):
        raise BuildValueError(f"indexing is 'xy' or 'ij', not {indexing!r}")
    places = list(range(len(xi)))
    if indexing == "xy":
        places[:2] = places[:2][::-1]
    lines = [
        expand_dims(reshape(x, -1), [axis for axis in places if axis != place])
        for x, place in zip(xi, places, strict=True)
    ]
    grids = lines if sparse else broadcast_views(*lines)
    return tuple(grid.copy() if copy else grid for grid in grids)


@implements(np.split, view=True)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    return _split(tensor(ary), indices_or_sections, axis, evenly=True)


@implements(np.array_split, view=True)
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    return _split(tensor(ary), indices_or_sections, axis, evenly=False)


def _splitter(least_rank: int, axis: int) -> Callable[[Value, Any], list[Value]]:
    def split_along(ary: Value, indices_or_sections: Any) -> list[Value]:
        require_rank(ary, least_rank)
        return split(ary, indices_or_sections, min(axis, ary.ndim - 1))

    return split_along


implements(np.hsplit, view=True)(_splitter(1, 1))
implements(np.vsplit, view=True)(_splitter(2, 0))
implements(np.dsplit, view=True)(_splitter(3, 2))


@implements(np.unstack, view=True)
def unstack(x: Value, /, *, axis: int = 0) -> tuple[Value, ...]:
    require_rank(x, 1)
    count = sizes(x)[axis_in(x, axis)]
    if not isinstance(count, int):
        raise DataDependenceError(
            f"the size of axis {axis} of {x._described} is not known until the model runs"
        )
    parts = [squeeze(part, axis) for part in split(x, count, axis)] if count else []
    return tuple(parts if x.ndim > 1 else (Value(part._slot) for part in parts))


def is_sequence(item: Any) -> bool:
    return isinstance(item, Value) and isinstance(item.type, SequenceType)


def _parts(arrays: Any, dtype: Any = None, casting: Any = "same_kind") -> list[Value]:
    if not len(arrays):
        raise BuildValueError("there is nothing to join")
    if dtype is None:
        return array_operands(*arrays)
    return [convert(asarray(part), dtype, casting) for part in arrays]


def _split(x: Value, cuts: Any, axis: int, evenly: bool) -> list[Value]:
    require_rank(x, 1)
    axis = axis_in(x, axis)
    total = x.shape[axis]
    if is_several(cuts):
        edges = [0, *lengths(cuts, "an index"), total]
        if all(dims.at_most(size_of(a), size_of(b)) for a, b in pairwise(edges)):
            return _split_by_sizes(x, [b - a for a, b in pairwise(edges)], axis)
        before = (slice(None),) * axis
        return [x[(*before, slice(a, b))] for a, b in pairwise([None, *edges[1:-1], None])]
    count = integer(cuts, "the number of sections")
    if count < 1:
        raise BuildValueError(f"the number of sections must be positive, not {count}")
    if evenly:
        reason = f"the size {total} does not divide into {count} equal parts; use np.array_split"
        require(total // count * count == total, ValueError, reason)
    parts = [(total + (0 if evenly else count - 1 - i)) // count for i in range(count)]
    return _split_by_sizes(x, parts, axis)


def _split_by_sizes(x: Value, parts: list[Any], axis: int) -> list[Value]:
    if len(parts) == 1:
        return [x]
    is_known = all(isinstance(part, int) for part in parts)
    edges = pairwise(accumulate(parts, initial=0))
    indices = [(*[slice(None)] * axis, slice(a, b)) for a, b in edges]
    if not is_known and draft().opset < 13:  # The sizes were an attribute.
        return [x[index] for index in indices]
    keywords = {"split": parts if is_known else vector(parts), "axis": axis}
    layout = x._layout if axis == 0 else min(x._layout, Layout.ORDERED)

    def view(piece: Value, index: Any) -> Value:
        def back(before: Value, new: Value) -> Any:
            return before._numpy(operator.setitem, before, index, new)

        return View(piece, x, operator.itemgetter(index), back, layout)

    return list(map(view, call(draft(), "", "Split", [x], keywords), indices))
