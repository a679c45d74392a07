"""Operators that pick or write elements, by index or by value."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from modelkit.engine.binding import widened
from modelkit.engine.checks import as_scalar, check_size, normal_axis
from modelkit.engine.registry import kernel
from modelkit.protos.elements import Array, kind_of

_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}

_WIDE_ROW = 256
_CHUNK = 2**15

_Index = tuple[Array, ...]


@kernel("Gather", fresh=True)
def gather(data: Array, indices: Array, *, axis: int) -> Any:
    return data.take(indices, normal_axis(axis, data.ndim))


@kernel("GatherElements", fresh=True)
def gather_elements(data: Array, indices: Array, *, axis: int) -> Any:
    return data[_element_index(data, indices, axis)]


@kernel("GatherND")
def gather_nd(data: Array, indices: Array, *, batch_dims: int = 0) -> Any:
    if not 0 <= batch_dims < min(data.ndim, indices.ndim):
        raise ValueError(f"batch_dims must be below the ranks of both inputs, not {batch_dims}")
    if data.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise ValueError(f"data and indices must agree in their first {batch_dims} dimensions")
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    index = (*batches, *_tuple_index(indices, data.ndim - batch_dims))
    if not indices.shape[-1]:
        raise ValueError("the last axis of indices must hold at least one coordinate")
    return data[index]


@kernel("Scatter", fresh=True)
@kernel("ScatterElements", fresh=True)
def scatter_elements(
    data: Array, indices: Array, updates: Array, *, axis: int, reduction: str = "none"
) -> Array:
    if indices.shape != updates.shape:
        raise ValueError("indices and updates must have the same shape")
    return _scattered(data, _element_index(data, indices, axis), updates, reduction)


@kernel("ScatterND", fresh=True)
def scatter_nd(data: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    index = _tuple_index(indices, data.ndim)
    expected = indices.shape[:-1] + data.shape[len(index) :]
    if updates.shape != expected:
        raise ValueError(f"updates must have the shape {list(expected)}")
    if index:
        return _scattered(data, index, updates, reduction)
    whole = (np.zeros(indices.shape[:-1], np.int64),)  # An empty tuple addresses all of the data.
    return _scattered(data[np.newaxis], whole, updates, reduction).reshape(data.shape)


@kernel("TensorScatter", fresh=True)
def tensor_scatter(
    cache: Array, update: Array, write_indices: Array | None = None, *, axis: int, mode: str
) -> Array:
    axis = normal_axis(axis, cache.ndim)
    if axis == 0:
        raise ValueError("axis cannot be the batch axis")
    result = cache.copy()
    target, source = np.moveaxis(result, axis, 1), np.moveaxis(update, axis, 1)
    (batch, room), length = target.shape[:2], source.shape[1]
    if source.shape != (batch, length, *target.shape[2:]) or length > room:
        raise ValueError(f"update must have the cache's shape, or be shorter along axis {axis}")
    starts = np.zeros(batch, np.int64) if write_indices is None else write_indices
    if starts.shape != (batch,):
        raise ValueError(f"write_indices must have the shape [{batch}]")
    positions = starts[:, np.newaxis] + np.arange(length)
    if mode == "circular":
        positions %= room
    elif ((positions < 0) | (positions >= room)).any():
        raise ValueError(f"the update does not fit in a cache of length {room}")
    target[np.arange(batch)[:, np.newaxis], positions] = source
    return result


def _element_index(data: Array, indices: Array, axis: int) -> _Index:
    """Each element's own coordinates, with that along `axis` taken from `indices`."""
    if indices.ndim != data.ndim:
        raise ValueError("data and indices must have the same rank")
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[normal_axis(axis, data.ndim)] = indices
    return tuple(index)


def _tuple_index(indices: Array, rank: int) -> _Index:
    """An index array for each coordinate in the last axis of `indices`."""
    if not indices.ndim or indices.shape[-1] > rank:
        raise ValueError(f"the last axis of indices must hold at most {rank} coordinates")
    return tuple(indices[..., i] for i in range(indices.shape[-1]))


def _scattered(data: Array, index: _Index, updates: Array, reduction: str) -> Array:
    if reduction == "none":
        result = data.copy()
        result[index] = updates
        return result
    if reduction == "mean":
        return _scattered_mean(data, index, updates)
    result = np.array(widened(data), order="C")
    _combine_at(_REDUCTIONS[reduction], result, index, widened(updates))
    return result.astype(data.dtype, copy=False)


def _combine_at(ufunc: np.ufunc, result: Array, index: _Index, updates: Array) -> None:
    """`ufunc.at(result, index, updates)`, which is fast only for single elements of a vector."""
    outer, width = result.shape[: len(index)], math.prod(result.shape[len(index) :])
    places = np.arange(math.prod(outer)).reshape(outer)[index].ravel()
    rows, updates = result.reshape(math.prod(outer), width), updates.reshape(len(places), width)
    if width >= _WIDE_ROW:
        for place, update in zip(places.tolist(), updates, strict=True):
            row = rows[place]
            ufunc(row, update, out=row)
        return
    if ufunc is np.add and rows.dtype.kind == "f" and width % 2 == 0:
        pair = np.result_type(rows, 1j)  # The time goes by the index, and this adds two for each.
        rows, updates, width = rows.view(pair), np.ascontiguousarray(updates).view(pair), width // 2
    count = _CHUNK // max(width, 1)
    columns = np.tile(np.arange(width), min(count, len(places)))
    for start in range(0, len(places), count):
        elements = (places[start : start + count] * width).repeat(width)
        elements += columns[: len(elements)]
        ufunc.at(rows.ravel(), elements, updates[start : start + count].ravel())


def _scattered_mean(data: Array, index: _Index, updates: Array) -> Array:
    """The original value counts once. Sums are taken where they cannot overflow."""
    if kind_of(data.dtype) not in "iuf":
        raise ValueError("the mean reduction needs integers or floats")
    counts = np.ones(data.shape, np.int64)
    np.add.at(counts, index, 1)
    if kind_of(data.dtype) == "f":
        # Dividing by a power of two is exact, and keeps the largest doubles in range.
        scale = 2.0 ** np.ceil(np.log2(counts))
        sums = data.astype(np.float64) / scale
        np.add.at(sums, index, updates.astype(np.float64) / scale[index])
        return np.asarray(sums / counts * scale).astype(data.dtype)
    exact = data.astype(object)
    np.add.at(exact, index, updates.astype(object))
    return np.asarray(exact // counts.astype(object)).astype(data.dtype)


# Operators that rank, mark, pick or reorder elements by their values.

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


# NonMaxSuppression: keep the best box, drop those that overlap it too much, and repeat.

_BLOCK = 128
"""This many candidates are compared with each other at once."""


@kernel("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_boxes: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int,
) -> Array:
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise ValueError("boxes must be [batches, n, 4] and scores [batches, classes, n]")
    limit = 0 if max_boxes is None else as_scalar(max_boxes, "max_output_boxes_per_class")
    overlap = 0.0 if iou_threshold is None else as_scalar(iou_threshold, "iou_threshold")
    floor = -np.inf if score_threshold is None else as_scalar(score_threshold, "score_threshold")
    if not 0 <= overlap <= 1:
        raise ValueError(f"iou_threshold must be from 0 to 1, not {overlap}")
    one, other = np.split(np.ascontiguousarray(boxes.mT), 2, 1)
    if center_point_box:
        one, other = one - other / 2, one + other / 2
    low, high = np.minimum(one, other), np.maximum(one, other)
    tables = np.concatenate([low, high, (high - low).prod(1, keepdims=True)], 1)
    selected = [np.empty((0, 3), np.int64)]
    for batch, label in np.ndindex(scores.shape[:2]) if limit > 0 else ():
        kept = _survivors(tables[batch], _ranked(scores[batch, label], floor), limit, overlap)
        rows = np.empty((len(kept), 3), np.int64)
        rows[:, 0], rows[:, 1], rows[:, 2] = batch, label, kept
        selected.append(rows)
    return np.concatenate(selected)


def _ranked(scores: Array, floor: float) -> Iterator[Array]:
    """Blocks of candidates, best first. The first few are often enough, so the rest sort later."""
    candidates = (scores >= floor).nonzero()[0]
    parts = [candidates]
    if len(candidates) > 8 * _BLOCK:
        values = scores[candidates]
        are_best = values >= np.partition(values, -2 * _BLOCK)[-2 * _BLOCK]
        parts = [candidates[are_best], candidates[~are_best]]
    for part in parts:
        ranked = part[(-scores[part]).argsort(kind="stable")]
        yield from (ranked[start : start + _BLOCK] for start in range(0, len(ranked), _BLOCK))


def _survivors(table: Array, blocks: Iterator[Array], limit: int, overlap: float) -> list[int]:
    """`table` has a column for each box: its two low edges, its two high edges, and its area."""
    kept: list[int] = []
    winners = table[:, :0]
    for block in blocks:
        if kept:
            block = block[~_overlapping(table.take(block, 1), winners, overlap).any(1)]
        columns = table.take(block, 1)
        pairs = _overlapping(columns, columns, overlap)
        np.fill_diagonal(pairs, False)
        dropped = np.zeros(len(block), bool)
        for i in np.flatnonzero(pairs.any(1)).tolist():
            if not dropped[i]:
                dropped |= pairs[i]
        chosen = ~dropped
        kept += block[chosen].tolist()
        if len(kept) >= limit:
            break
        winners = np.concatenate([winners, columns[:, chosen]], 1)
    return kept[:limit]


def _overlapping(a: Array, b: Array, overlap: float) -> Array:
    """Which pairs overlap too much. Two empty boxes give NaN, and both stay."""
    a, b = a[:, :, None], b[:, None]
    sides = np.minimum(a[2:4], b[2:4])
    sides -= np.maximum(a[:2], b[:2])
    np.maximum(sides, 0, out=sides)
    shared = sides[0] * sides[1]
    too_much: Array = shared / (a[4] + b[4] - shared) > overlap
    return too_much
