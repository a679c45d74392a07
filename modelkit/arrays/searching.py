"""What rests on the order of elements: sorting, searching, quantiles and bins."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from modelkit.arrays import logic
from modelkit.arrays.arithmetic import ceil, floor, rint
from modelkit.arrays.core import (
    FLOAT64,
    INT64,
    axes_in,
    cast,
    common_dtype,
    compared,
    draft,
    has_rank,
    holds_values,
    kind,
    lengths,
    node,
    refine,
    require,
    require_choice,
    require_rank,
    sizes,
    tensor,
    truth,
    vector,
)
from modelkit.arrays.creation import asarray, concatenate
from modelkit.arrays.indexing import along, flat_unless, flip
from modelkit.arrays.logic import isnan, maximum, minimum
from modelkit.arrays.reductions import any_, mean, replace_nan, require_elements
from modelkit.arrays.shapes import expand_dims, moveaxis, ravel, reshape, with_rank
from modelkit.arrays.widening import compute, in_signed_order, widen, working_dtype
from modelkit.builder.array_functions import implements
from modelkit.builder.calls.append import is_literal
from modelkit.builder.handles import Form, Layout
from modelkit.builder.memory import layout_of
from modelkit.builder.operators import call
from modelkit.builder.value import Value
from modelkit.errors import BuildValueError, UnsupportedError
from modelkit.protos.elements import kind_of

_COMPARED_DIRECTLY = 64
"""`isin` compares with each of this many candidates, and sorts when there may be more."""

_INT32 = np.dtype(np.int32)


@implements(np.argmax, order="C")
def argmax(a: Any, axis: Any = None, *, keepdims: bool = False) -> Value:
    return _position("ArgMax", tensor(a), axis, keepdims)


@implements(np.argmin, order="C")
def argmin(a: Any, axis: Any = None, *, keepdims: bool = False) -> Value:
    return _position("ArgMin", tensor(a), axis, keepdims)


@implements(np.where, view=True)
def where(condition: Any, /, *choices: Any) -> Any:
    if len(choices) not in (0, 2):
        raise BuildValueError("give both x and y, or neither")
    if not choices:
        return nonzero(tensor(condition))
    result = logic.where(condition, *choices).copy("C" if layout_of([condition, *choices]) else "F")
    result._form = Form.ARRAY
    return result


@implements(np.nonzero, view=True)
def nonzero(a: Value) -> tuple[Value, ...]:
    require_rank(a, 1)
    found = node("NonZero", truth(a))
    columns = tuple(node("Gather", found, axis) for axis in range(a.ndim))
    for column in columns if a.ndim > 1 else ():  # In NumPy they are those of one matrix.
        column._layout = Layout.ORDERED
    return columns


@implements(np.flatnonzero)
def flatnonzero(a: Value) -> Value:
    return nonzero(ravel(a))[0]


@implements(np.argwhere)
def argwhere(a: Value) -> Value:
    found = node("Transpose", node("NonZero", truth(with_rank(a, 1))))
    return found if a.ndim else along(found, 1, 0, 0)


@implements(np.argsort, order="C")
def argsort(a: Value, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Value:
    return _order(*flat_unless(a, axis))


@implements(np.sort, order="K")
def sort(a: Value, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Value:
    x, axis = flat_unless(a, axis)
    return node("GatherElements", x, _order(x, axis), axis=axis)


@implements(np.median, order="K")
def median(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    axes = list(range(a.ndim)) if axis is None else axes_in(a, axis)
    kept = [size for i, size in enumerate(a.shape) if i not in axes]
    count = math.prod(a.shape[i] for i in axes)
    rows = reshape(moveaxis(a, axes, range(len(kept), a.ndim)), [*kept, count])
    result = mean(along(sort(rows), len(kept), (count - 1) // 2, count // 2 + 1), -1)
    if kind(a) == "f":
        result = logic.where(any_(isnan(rows), -1), np.nan, result)
    return expand_dims(result, axes) if keepdims else result


@implements(np.searchsorted, order="C")
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Value:
    """Sort both together, and count the elements of `a` before each of `v`."""
    require_choice("side", side, ("left", "right"))
    known, wanted = compared(a, v)
    require_rank(known, 1, 1)
    if sorter is not None:
        require(
            np.size(sorter) == known.size, ValueError, "the sorter must be as long as the array"
        )
        known = known[sorter]
    flat = ravel(wanted)
    # The sort is stable, so on a tie what was joined first comes first.
    order = _order(concatenate([flat, known] if side == "left" else [known, flat]), 0)
    is_known = order >= flat.shape[0] if side == "left" else order < known.shape[0]
    counts = node("ScatterElements", order, order, node("CumSum", cast(is_known, INT64), 0))
    bounds = (0, flat.shape[0]) if side == "left" else (known.shape[0], None)
    return reshape(along(counts, 0, *bounds), wanted.shape)


@implements(np.isin, order="C", zero_d=True)
def isin(
    element: Any,
    test_elements: Any,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: Any = None,
) -> Value:
    x, candidates = compared(element, test_elements)
    candidates = ravel(candidates)
    count = sizes(candidates)[0]
    if x.dtype.kind == "O" or (isinstance(count, int) and count <= _COMPARED_DIRECTLY):
        found = any_(expand_dims(x, -1) == candidates, -1)
    else:
        found = searchsorted(candidates, x, "left") < searchsorted(candidates, x, "right")
        found &= x == x
    return ~found if invert else found


@implements(np.unique)
def unique(
    ar: Value,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    x, at = flat_unless(ar, axis)
    key = _ranks(x, equal_nan and x.ndim == 1) if kind(x) == "f" else _sortable("Unique", x)
    _, first, inverse, counts = _unique(key, at)
    if return_inverse:
        inverse = reshape(inverse, ar.shape) if axis is None else refine(inverse, [sizes(x)[at]])
    asked = zip(
        (first, inverse, counts), (return_index, return_inverse, return_counts), strict=True
    )
    values, extras = node("Gather", x, first, axis=at), [v for v, is_asked in asked if is_asked]
    return (values, *extras) if extras else values


def _position(op_type: str, a: Value, axis: Any, keepdims: bool) -> Value:
    x, at = flat_unless(a, axis)
    require_elements(x, at)
    is_flattened = axis is None or (has_rank(a) and a.ndim == 0)
    keywords = {"axis": at, "keepdims": int(bool(keepdims) and not is_flattened)}
    found = compute(op_type, x, **keywords)
    if kind(x) == "f":
        flags = cast(isnan(x), _INT32)
        has_nan = node("ReduceMax", flags, axes=[at], keepdims=keywords["keepdims"])
        found = logic.where(has_nan, node("ArgMax", flags, **keywords), found)
    return with_rank(found, a.ndim) if keepdims and is_flattened else found


def _sortable(op_type: str, x: Value) -> Value:
    """Values in the same order, in a type that an operator takes."""
    if x.dtype == np.uint64:
        return in_signed_order(x)
    return widen(x, working_dtype(op_type, x.dtype))


def _order(x: Value, axis: int) -> Value:
    """The positions that sort an axis. Equal elements keep their order."""
    if kind(x) not in "biuf":
        raise UnsupportedError(f"only numbers can be sorted, not {x._described}")

    def ascending(key: Value) -> Value:
        keywords = {"axis": axis, "largest": 0}
        inputs = [_sortable("TopK", key), vector([x.shape[axis]])]
        return refine(call(draft(), "", "TopK", inputs, keywords)[1], sizes(x))

    if sizes(x)[axis] == 0:
        return cast(x, INT64)
    order = ascending(replace_nan(x, np.inf))
    if kind(x) != "f":
        return order
    # A second pass parts NaN from infinity.
    is_nan = node("GatherElements", isnan(x), order, axis=axis)
    return node("GatherElements", order, ascending(is_nan), axis=axis)


def _unique(x: Value, axis: int) -> tuple[Value, ...]:
    return tuple(
        call(draft(), "", "Unique", [x], {"axis": axis if x.ndim > 1 else None, "outputs": 4})
    )


def _ranks(x: Value, equal_nan: bool) -> Value:
    """Integers that are ordered as these floats are, with NaN last."""
    flat = ravel(x)
    ranks = _unique(_sortable("Unique", replace_nan(flat, np.inf)), 0)[2]
    is_nan = cast(isnan(flat), INT64)
    return reshape(ranks + (is_nan if equal_nan else is_nan * is_nan.cumsum()), x.shape)


# What rests on the order of elements: partitions, quantiles, bins and interpolation.

_ROUNDINGS = {"lower": floor, "higher": ceil, "nearest": rint}


@implements(np.partition)
def partition(a: Value, kth: Any, axis: Any = -1, kind: Any = None) -> Value:
    """A sorted axis is partitioned at every position."""
    return sort(*_partitioned_axis(a, kth, axis))


@implements(np.argpartition)
def argpartition(a: Value, kth: Any, axis: Any = -1, kind: Any = None) -> Value:
    return argsort(*_partitioned_axis(a, kth, axis))


@implements(np.percentile)
def percentile(
    a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Value:
    share = (
        q / 100
        if isinstance(q, Value | int | float)
        else (tensor(q, FLOAT64) / 100 if holds_values(q) else np.divide(q, 100))
    )
    return quantile(a, share, axis, method=method, keepdims=keepdims)


@implements(np.quantile)
def quantile(
    a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Value:
    require_choice("method", method, ("linear", "midpoint", *_ROUNDINGS))
    x, shares = tensor(a), asarray(q)
    reason = "quantiles lie between 0 and 1, and percentiles between 0 and 100"
    require((cast(shares, FLOAT64) >= 0) & (cast(shares, FLOAT64) <= 1), ValueError, reason)
    axes = list(range(x.ndim)) if axis is None else axes_in(x, axis)
    require_elements(x, axes, IndexError)
    kept = [size for i, size in enumerate(x.shape) if i not in axes]
    count = math.prod(x.shape[i] for i in axes)
    rows = reshape(moveaxis(x, axes, range(len(axes))), [count, *kept])
    ordered, place = sort(rows, 0), cast(shares, FLOAT64) * (count - 1)

    def at(whole: Value) -> Value:
        return node("Gather", ordered, cast(whole, INT64))

    if method in _ROUNDINGS:
        result = at(_ROUNDINGS[method](place))
    elif method == "linear" and kind(shares) != "f":
        result = at(place)
    else:
        dtype = common_dtype([x, q]) if is_literal(q) else np.result_type(x.dtype, shares.dtype)
        dtype = dtype if kind_of(dtype) == "f" else FLOAT64
        low, high = cast(at(floor(place)), dtype), cast(at(ceil(place)), dtype)
        weight = place - floor(place) if method == "linear" else (ceil(place) - floor(place)) / 2
        weight = expand_dims(cast(weight, dtype), range(shares.ndim, shares.ndim + len(kept)))
        gap = high - low
        result = logic.where(weight < 0.5, low + gap * weight, high - gap * (1 - weight))
    if kind(x) == "f":
        result = logic.where(any_(isnan(rows), 0), np.nan, result)
    return expand_dims(result, [shares.ndim + i for i in axes]) if keepdims else result


@implements(np.digitize, order="C")
def digitize(x: Any, bins: Any, right: bool = False) -> Value:
    values, edges = compared(x, bins)
    require_rank(edges, 1, 1)
    side, known = "left" if right else "right", edges.const_value
    if known is not None and np.all(known[:-1] <= known[1:]):
        return searchsorted(edges, values, side)
    rises = ~any_(edges[:-1] > edges[1:])
    is_monotonic = rises | ~any_(edges[:-1] < edges[1:])
    require(is_monotonic, ValueError, "the bins must rise or fall throughout")
    found = searchsorted(logic.where(rises, edges, flip(edges)), values, side)
    return logic.where(rises, found, edges.shape[0] - found)


@implements(np.interp, order="C")
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Value:
    x, knots, heights = (asarray(item, FLOAT64) for item in (x, xp, fp))
    for line in (knots, heights):
        require_rank(line, 1, 1)
        require_elements(line, 0)
    require(knots.shape[0] == heights.shape[0], ValueError, "xp and fp must be equally long")
    after = searchsorted(knots, x, "right")
    low, high = maximum(after - 1, 0), minimum(after, knots.shape[0] - 1)
    slope = (heights[high] - heights[low]) / (knots[high] - knots[low])
    is_at_knot = (low == high) | (x == knots[low])
    result = logic.where(is_at_knot, heights[low], slope * (x - knots[low]) + heights[low])
    if left is not None:
        result = logic.where(x < knots[0], asarray(left, FLOAT64), result)
    if right is not None:
        result = logic.where(x > knots[-1], asarray(right, FLOAT64), result)
    return logic.where(isnan(x) & (tensor(knots.shape[0]) > 1), x, result)


def _partitioned_axis(a: Value, kth: Any, axis: Any) -> tuple[Value, int]:
    x, at = flat_unless(tensor(a), axis)
    for k in lengths(kth, "kth"):
        for holds in (k < x.shape[at], k >= -x.shape[at]):
            require(holds, ValueError, f"kth={k} is out of range", unless=x.size == 0)
    return x, at
