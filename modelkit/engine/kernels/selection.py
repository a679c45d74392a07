"""Operators that rank, mark, pick or reorder elements by their values."""

from __future__ import annotations

import math

import numpy as np

from modelkit.engine.checks import as_scalar, check_size, normal_axis
from modelkit.engine.precision import widened
from modelkit.engine.registry import kernel
from modelkit.protos.elements import Array

_LONG_AXIS = 256
"""From this length on, TopK narrows the candidates down before it sorts them."""


@kernel("TopK", since=1, widen=True)
def top_k(
    x: Array,
    count: Array | None = None,
    *,
    axis: int,
    k: int = 0,
    largest: int = 1,
    sorted: int = 1,
) -> tuple[Array, Array]:
    """The result is always sorted. NaN is larger than any number; a tie goes to the lower index."""
    k = k if count is None else as_scalar(count, "K")
    rows = np.moveaxis(x, normal_axis(axis, x.ndim), -1)
    if not 0 <= k <= rows.shape[-1]:
        raise ValueError(f"cannot take the top {k} of {rows.shape[-1]} elements")
    places = _winners(rows, k, largest)
    if places is None:
        places = _ranking(rows, largest)[..., :k]
    else:
        order = _ranking(np.take_along_axis(rows, places, -1), largest)
        places = np.take_along_axis(places, order, -1)
    indices = np.moveaxis(places, -1, axis).astype(np.int64)
    return np.take_along_axis(x, indices, axis), indices


def _ranking(rows: Array, largest: int) -> Array:
    if not largest:
        return np.argsort(rows, kind="stable")
    # Negating would overflow, and reversing only the result would reverse the ties.
    from_back = np.argsort(rows[..., ::-1], kind="stable")[..., ::-1]
    return np.asarray(rows.shape[-1] - 1 - from_back)


def _winners(rows: Array, k: int, largest: int) -> Array | None:
    """Where the top k are, in index order. None if a tie at the cut calls for a full sort."""
    length = rows.shape[-1]
    if length < _LONG_AXIS or k == 0:
        return None
    cut = length - k if largest else k - 1
    last = np.partition(rows, cut)[..., cut, None]
    places = np.flatnonzero(~(rows < last if largest else rows > last))
    return (places % length).reshape(*rows.shape[:-1], k) if len(places) == last.size * k else None


@kernel("Unique", since=11)
def unique(x: Array, *, axis: int | None, sorted: int) -> tuple[Array, ...]:
    if axis is None:
        x, axis = x.ravel(), 0
    slices = np.moveaxis(widened(x), normal_axis(axis, x.ndim), 0)
    if slices.ndim > 1:  # Ranks stand in for the values, since NumPy cannot sort rows of strings.
        ranks = np.unique(slices, return_inverse=True)[1]
        slices = ranks.reshape(len(slices), math.prod(slices.shape[1:]))
    _, first, inverse, counts = np.unique(
        slices, True, True, True, axis=0 if slices.ndim > 1 else None
    )
    inverse = inverse.ravel()
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return x.take(first, axis), *(part.astype(np.int64) for part in (first, inverse, counts))


@kernel("NonZero", since=9)
def nonzero(x: Array) -> Array:
    return np.argwhere(widened(x).astype(bool)).T.astype(np.int64)


@kernel("Compress", since=9)
def compress(x: Array, condition: Array, *, axis: int | None) -> Array:
    if condition.ndim != 1:
        raise ValueError(f"the condition must have rank 1, not {condition.ndim}")
    length = x.size if axis is None else x.shape[normal_axis(axis, x.ndim)]
    return np.compress(condition[:length], x, axis)


@kernel("OneHot", since=9)
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int, opset: int) -> Array:
    classes, axis = int(as_scalar(depth, "depth")), normal_axis(axis, indices.ndim + 1)
    if values.shape != (2,):
        raise ValueError("values must hold two elements, for off and on")
    check_size([*indices.shape, classes], values.dtype)
    # Beyond int64, a cast could land inside the range.
    hot = np.where(np.abs(indices.astype(np.float64)) < 2**62, indices.astype(np.int64), classes)
    if opset >= 11:
        hot = np.where(hot < 0, hot + classes, hot)
    positions = np.arange(classes).reshape(classes, *[1] * (indices.ndim - axis))
    return np.where(np.expand_dims(hot, axis) == positions, values[1:], values[:1])


@kernel("ReverseSequence", since=10)
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int, time_axis: int) -> Array:
    if {batch_axis, time_axis} != {0, 1} or x.ndim < 2:
        raise ValueError("batch_axis and time_axis must be the first two axes of the input")
    batch, steps = x.shape[batch_axis], x.shape[time_axis]
    if lengths.shape != (batch,) or ((lengths < 0) | (lengths > steps)).any():
        raise ValueError(f"sequence_lens must hold {batch} lengths from 0 to {steps}")
    time = np.arange(steps)[:, None]
    source = np.where(time < lengths, lengths - 1 - time, time)
    return x.swapaxes(0, time_axis)[source, np.arange(batch)].swapaxes(0, time_axis)
