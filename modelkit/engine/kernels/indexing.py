"""Gathering and scattering."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from modelkit.engine.checks import normal_axis
from modelkit.engine.precision import widened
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
