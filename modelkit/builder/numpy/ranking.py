"""What rests on the order of elements: partitions, quantiles, bins and interpolation."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from modelkit.builder.array_functions import implements
from modelkit.builder.calls.literals import is_literal
from modelkit.builder.numpy.arithmetic import ceil, floor, rint
from modelkit.builder.numpy.core import (
    FLOAT64,
    INT64,
    axes_in,
    cast,
    common_dtype,
    compared,
    holds_values,
    kind,
    lengths,
    node,
    require,
    require_choice,
    require_rank,
    tensor,
)
from modelkit.builder.numpy.creation import asarray
from modelkit.builder.numpy.indexing import flat_unless, flip
from modelkit.builder.numpy.logic import isnan, maximum, minimum, where
from modelkit.builder.numpy.reductions import any_, require_elements
from modelkit.builder.numpy.searching import argsort, searchsorted, sort
from modelkit.builder.numpy.shapes import expand_dims, moveaxis, reshape
from modelkit.builder.value import Value
from modelkit.protos.elements import kind_of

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
        result = where(weight < 0.5, low + gap * weight, high - gap * (1 - weight))
    if kind(x) == "f":
        result = where(any_(isnan(rows), 0), np.nan, result)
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
    found = searchsorted(where(rises, edges, flip(edges)), values, side)
    return where(rises, found, edges.shape[0] - found)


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
    result = where(is_at_knot, heights[low], slope * (x - knots[low]) + heights[low])
    if left is not None:
        result = where(x < knots[0], asarray(left, FLOAT64), result)
    if right is not None:
        result = where(x > knots[-1], asarray(right, FLOAT64), result)
    return where(isnan(x) & (tensor(knots.shape[0]) > 1), x, result)


def _partitioned_axis(a: Value, kth: Any, axis: Any) -> tuple[Value, int]:
    x, at = flat_unless(tensor(a), axis)
    for k in lengths(kth, "kth"):
        for holds in (k < x.shape[at], k >= -x.shape[at]):
            require(holds, ValueError, f"kth={k} is out of range", unless=x.size == 0)
    return x, at
