"""New tensors, from sizes or from the pieces of others."""

from __future__ import annotations

import operator
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from modelkit.arrays.core import (
    FLOAT64,
    INT64,
    array_operands,
    as_dtype,
    axis_in,
    cast,
    convert,
    draft,
    has_rank,
    holds_values,
    integer,
    is_several,
    joined,
    length,
    lengths,
    node,
    refine,
    require,
    require_natural,
    require_rank,
    size_of,
    sizes,
    tensor,
    vector,
)
from modelkit.arrays.logic import inexact_operands, where
from modelkit.arrays.shapes import (
    at_least_3d,
    broadcast_to,
    broadcast_views,
    converted,
    expand_dims,
    moveaxis,
    ravel,
    reshape,
    squeeze,
    with_rank,
)
from modelkit.builder.array_functions import implements
from modelkit.builder.calls.append import DType, is_literal, literal_kind
from modelkit.builder.handles import Form, Layout
from modelkit.builder.memory import is_mutable
from modelkit.builder.operators import call
from modelkit.builder.value import Value
from modelkit.builder.views import View
from modelkit.errors import BuildTypeError, BuildValueError, DataDependenceError
from modelkit.ops import dims
from modelkit.protos.elements import kind_of
from modelkit.protos.types import SequenceType

LISTED_POSITIONS = 1024
"""A range of more numbers is computed by the graph, not stored in it."""


@implements(np.asarray, np.asanyarray, view=True)
def as_array(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Value:
    source = a if isinstance(a, Value) and is_mutable(a) else asarray(a, dtype).copy()
    result = converted(source, asarray(source, dtype), order, copy)
    result._form = Form.ARRAY if result is not a else result._form
    return result


@implements(np.array, view=True)
def array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = None, ndmin: int = 0
) -> Value:
    x = as_array(object, dtype, order, copy=copy)
    return with_rank(x, ndmin) if ndmin else x


implements(np.ascontiguousarray, view=True)(
    lambda a, dtype=None: array(a, dtype, copy=None, order="C", ndmin=1)
)
implements(np.asfortranarray, view=True)(
    lambda a, dtype=None: array(a, dtype, copy=None, order="F", ndmin=1)
)


def asarray(a: Any, dtype: Any = None) -> Value:
    """Unlike an operand, what is given here takes NumPy's default types, and converts freely."""
    wanted = None if dtype is None else as_dtype(dtype)
    if not holds_values(a):
        try:
            return tensor(np.asarray(a, dtype if dtype is str else wanted))
        except ValueError as error:
            raise BuildValueError(str(error)) from None
        except (TypeError, OverflowError) as error:
            raise BuildTypeError(str(error)) from None
    if wanted is not None and isinstance(a, list | tuple):
        return tensor([asarray(item, dtype) for item in a])
    is_float = is_literal(a) and literal_kind(a) == "f"
    is_checked = wanted is not None and wanted.kind in "iu"  # A symbol must not wrap round.
    x = tensor(a, FLOAT64 if is_float else wanted if is_checked else None)
    return x if wanted is None else convert(x, dtype)


@implements(np.full, order="C", zero_d=True)
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Value:
    return broadcast_to(asarray(fill_value, dtype), shape)


@implements(np.full_like, order="K", zero_d=True)
def full_like(a: Value, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Value:
    fill = asarray(fill_value, a.dtype if dtype is None else dtype)
    if shape is not None:
        return broadcast_to(fill, shape)
    if has_rank(a) and (fill.ndim or all(isinstance(size, int) for size in sizes(a))):
        return broadcast_to(fill, a.shape)
    return node("Expand", fill, node("Shape", a, once=True))


def _filler(make: Callable[..., Any]) -> Callable[..., Value]:
    return lambda shape, dtype=float: full(shape, make((), as_dtype(dtype or float)))


def _filler_like(make: Callable[..., Any]) -> Callable[..., Value]:
    def fill(a: Value, dtype: Any = None, *, shape: Any = None) -> Value:
        dtype = a.dtype if dtype is None else as_dtype(dtype)
        return full_like(a, make((), dtype), dtype, shape=shape)

    return fill


def zeros(shape: Any, dtype: DType) -> Any:
    """As `np.zeros`, but a string's zero is the empty string."""
    return np.full(shape, "", object) if dtype.kind == "O" else np.zeros(shape, dtype)


implements(np.zeros, np.empty, order="C", zero_d=True)(_filler(zeros))
implements(np.ones, order="C", zero_d=True)(_filler(np.ones))
implements(np.zeros_like, np.empty_like, order="K", zero_d=True)(_filler_like(zeros))
implements(np.ones_like, order="K", zero_d=True)(_filler_like(np.ones))


@implements(np.arange)
def arange(start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None) -> Value:
    if stop is None:
        start, stop = None, start
    bounds = [0 if start is None else start, stop, 1 if step is None else step]
    error = ZeroDivisionError if all(map(is_literal, bounds)) else ValueError
    require(bounds[2] != 0, error, "the step cannot be zero")
    if not holds_values(bounds) and (stop - bounds[0]) / bounds[2] <= LISTED_POSITIONS:
        return asarray(np.arange(*bounds, dtype=None if dtype is None else as_dtype(dtype)))
    is_float = any(literal_kind(bound) == "f" for bound in bounds)
    wide = FLOAT64 if is_float else INT64
    limits = [cast(tensor(bound, wide), wide) for bound in bounds]
    for limit in limits:
        require_rank(limit, 0, 0)
    first, last, stride = limits
    if is_float:  # Range adds its step again and again, and so gathers errors.
        count = cast(node("Ceil", (last - first) / stride), INT64)
        result = cast(node("Range", 0, count, 1), wide) * (first + stride - first) + first
    else:
        result = node("Range", *limits)
    return result if dtype is None else cast(result, as_dtype(dtype))


@implements(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    first, last = inexact_operands(start, stop)
    num, span = length(num, "num"), last - first
    require_natural(num, "num")
    places = expand_dims(arange(num), range(1, 1 + span.ndim))
    steps = tensor(num - bool(endpoint), INT64)
    step = span / cast(np.maximum(steps, 1), span.dtype)  # type: ignore[arg-type]
    result = cast(places, span.dtype) * step + first
    if endpoint:
        result = where((places == steps) & (steps > 0), last, result)
    if dtype is not None:
        is_whole = kind_of(as_dtype(dtype)) in "iu"
        result = cast(node("Floor", result) if is_whole else result, as_dtype(dtype))
    result = moveaxis(result, 0, axis)
    return (result, where(steps > 0, step, np.nan)) if retstep else result


@implements(np.eye, order="C")
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Value:
    rows, columns = _grid(N, M, k)
    return cast(rows == columns, as_dtype(dtype))


@implements(np.identity, order="C")
def identity(n: Any, dtype: Any = float) -> Value:
    return eye(n, dtype=dtype)


@implements(np.tri, order="C")
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Value:
    height, width = lengths([N, N if M is None else M], "a size")
    rows, columns = _grid(np.maximum(height, 0), np.maximum(width, 0), k)
    return cast(rows >= columns, as_dtype(dtype))


def positions(count: Any, first: Any = 0) -> Value:
    """`count` integers from `first`. Even a known count is a Range, which keeps the model small."""
    return refine(node("Range", first, first + count, 1), [size_of(count)])


def _grid(height: Any, width: Any, offset: Any) -> tuple[Value, Value]:
    """A column and a row of numbers that are equal on the diagonal at an offset."""
    height, width = lengths([height, height if width is None else width], "a size")
    for size in (height, width):
        require_natural(size, "a size")
    return expand_dims(positions(height, length(offset, "k")), 1), positions(width)


# Joining tensors, and cutting them apart.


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
