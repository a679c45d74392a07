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
    draft,
    holds_values,
    kind,
    node,
    operands,
    require_choice,
    require_rank,
    sizes,
    tensor,
)
from modelkit.builder.numpy.creation import asarray
from modelkit.builder.numpy.indexing import flat_unless, flip
from modelkit.builder.numpy.keys import as_positions, require_in_range
from modelkit.builder.numpy.logic import isnan, maximum, minimum, where
from modelkit.builder.numpy.reductions import all_, any_, require_elements
from modelkit.builder.numpy.searching import argsort, searchsorted, sort
from modelkit.builder.numpy.shapes import expand_dims, moveaxis, reshape
from modelkit.builder.value import Value
from modelkit.errors import BuildValueError
from modelkit.infer.shapes import clash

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
    share = q / 100 if isinstance(q, Value | int | float) else np.divide(q, 100)
    return quantile(a, share, axis, method=method, keepdims=keepdims)


@implements(np.quantile)
def quantile(
    a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Value:
    require_choice("method", method, ("linear", "midpoint", *_ROUNDINGS))
    if not holds_values(q) and not np.all((np.asarray(q) >= 0) & (np.asarray(q) <= 1)):
        raise BuildValueError("quantiles lie between 0 and 1, and percentiles between 0 and 100")
    x, shares = tensor(a), asarray(q)
    axes = list(range(x.ndim)) if axis is None else axes_in(x, axis)
    require_elements(x, axes)
    kept = [size for i, size in enumerate(x.shape) if i not in axes]
    count = math.prod(x.shape[i] for i in axes)
    rows = reshape(moveaxis(x, axes, range(len(axes))), [count, *kept])
    ordered, place = sort(rows, 0), cast(shares, FLOAT64) * (count - 1)

    def at(whole: Value) -> Value:
        return node("Gather", ordered, cast(whole, INT64))

    if method in _ROUNDINGS:
        result = at(_ROUNDINGS[method](place))
    else:
        is_weak = type(q) in (int, float) or (is_literal(q) and not draft().promotes)
        dtype = x.dtype if is_weak else np.result_type(x.dtype, shares.dtype)
        dtype = dtype if kind(x) == "f" else FLOAT64
        low, high = cast(at(floor(place)), dtype), cast(at(ceil(place)), dtype)
        weight = place - floor(place) if method == "linear" else (ceil(place) - floor(place)) / 2
        weight = expand_dims(cast(weight, dtype), range(shares.ndim, shares.ndim + len(kept)))
        gap = high - low
        result = where(weight < 0.5, low + gap * weight, high - gap * (1 - weight))
    if kind(x) == "f":
        result = where(any_(isnan(rows), 0), np.nan, result)
    return expand_dims(result, [shares.ndim + i for i in axes]) if keepdims else result


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Value:
    values, edges = operands(x, bins)
    require_rank(edges, 1, 1)
    side, known = "left" if right else "right", edges.const_value
    if known is not None and np.all(known[:-1] <= known[1:]):
        return searchsorted(edges, values, side)
    if known is not None and not np.all(known[:-1] >= known[1:]):
        raise BuildValueError("the bins must rise or fall throughout")
    rises = all_(edges[:1] <= edges[-1:])
    found = searchsorted(where(rises, edges, flip(edges)), values, side)
    return where(rises, found, edges.shape[0] - found)


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Value:
    x, knots, heights = (asarray(item, FLOAT64) for item in (x, xp, fp))
    for line in (knots, heights):
        require_rank(line, 1, 1)
        require_elements(line, 0)
    if clash(sizes(knots)[0], sizes(heights)[0]):
        raise BuildValueError(f"xp is {knots.type} and fp {heights.type}, and must be equally long")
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
    require_in_range(x, as_positions(kth), at)
    return x, at
