"""Pooling over windows and over whole channels."""

from __future__ import annotations

import math
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from modelkit.engine.checks import as_ints, check_channels, check_size
from modelkit.engine.kernels.windows import (
    Axes,
    Axis,
    Ints,
    Sweep,
    at_end,
    declared_axes,
    pad,
    patches,
    slide,
    spatial_shape,
    suits_sweep,
)
from modelkit.engine.registry import kernel
from modelkit.protos.elements import Array


@kernel("MaxPool", widen=True, fresh=True)
def max_pool(
    x: Array,
    *,
    auto_pad: str,
    ceil_mode: int = 0,
    dilations: Ints | None,
    kernel_shape: Ints,
    pads: Ints | None,
    storage_order: int = 0,
    strides: Ints | None,
    outputs: int,
) -> Array | tuple[Array, Array]:
    axes = slide(spatial_shape(x), kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    least = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    y = reduce_windows(np.maximum, x, axes, least)
    return y if outputs == 1 else (y, _indices_of(y, pad(x, axes, least), axes, storage_order))


def _indices_of(maxima: Array, padded: Array, axes: Axes, storage_order: int) -> Array:
    """Where in the input each window first has its maximum, or -1 if it holds only padding."""
    sizes = [axis.size for axis in axes]
    area = math.prod(sizes)
    places = np.arange(area, dtype=np.int64).reshape(sizes, order="F" if storage_order else "C")
    places = pad(places, axes, -1)
    indices = np.full(maxima.shape, -1, np.int64)
    for taps in np.ndindex(*[axis.kernel for axis in axes]):
        tap = at_end(*map(Axis.tap, axes, taps))
        values = padded[tap]
        is_first = (indices < 0) & ((values == maxima) | (values != values))
        np.copyto(indices, places[tap], where=is_first)
    planes = np.arange(math.prod(maxima.shape[:2])).reshape(*maxima.shape[:2], *[1] * len(axes))
    return np.where(indices < 0, indices, indices + planes * area)


@kernel("AveragePool", widen=True, fresh=True)
def average_pool(
    x: Array,
    *,
    auto_pad: str,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None,
    kernel_shape: Ints,
    pads: Ints | None,
    strides: Ints | None,
) -> Array:
    axes = slide(spatial_shape(x), kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    y = reduce_windows(np.add, x, axes)
    y /= reduce(np.multiply.outer, [_counts(axis, count_include_pad, x.dtype) for axis in axes])
    return y


@lru_cache(64)
def _counts(axis: Axis, with_padding: int, dtype: np.dtype[Any]) -> Array:
    """How many elements each window averages. What `ceil_mode` adds to an axis is not padding."""
    low, high = (-axis.before, axis.size + axis.after) if with_padding else (0, axis.size)
    starts = np.arange(axis.steps) * axis.stride - axis.before
    first = np.maximum(-((starts - low) // axis.dilation), 0)
    end = np.minimum(-((starts - high) // axis.dilation), axis.kernel)
    counts: Array = np.maximum(end - first, 1).astype(dtype)  # Padding alone averages to zero.
    return counts


@kernel("LpPool", widen=True, fresh=True)
def lp_pool(
    x: Array,
    *,
    auto_pad: str,
    ceil_mode: int = 0,
    dilations: Ints | None,
    kernel_shape: Ints,
    p: float,
    pads: Ints | None,
    strides: Ints | None,
) -> Array:
    axes = slide(spatial_shape(x), kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    sums = reduce_windows(np.add, _powers(x, p), axes)
    return (sums ** (1 / p)).astype(x.dtype)


def _powers(x: Array, p: float) -> Array:
    """`|x| ** p` in float64, since it may overflow float32 where the norm does not."""
    if p <= 0:
        raise ValueError(f"p must be positive, not {p}")
    powers: Array = np.abs(x, dtype=np.float64) ** p
    return powers


def reduce_windows(combine: np.ufunc, x: Array, axes: Axes, fill: Any = 0) -> Array:
    """Reduce each window over the last axes, one axis after the other, into a new array."""
    if suits_sweep(x, axes):
        sweep = Sweep(x, axes, fill, 1 + len(axes))
        y = sweep.padded
        for position, axis in enumerate(axes):
            y = sweep.copied(y)
            y = sweep.along(position, combine, [y] * axis.kernel, np.empty_like(y))
        return sweep.run(y)
    y = pad(x, axes, fill)
    for position, axis in enumerate(axes, x.ndim - len(axes)):
        if axis.kernel > axis.steps:  # Few long windows.
            windows = patches(np.moveaxis(y, position, -1), [axis])
            y = np.moveaxis(combine.reduce(windows, -2), -1, position)
            continue
        taps = [y[(*[slice(None)] * position, axis.tap(i))] for i in range(axis.kernel)]
        y = combine(taps[0], taps[1]) if axis.kernel > 1 else taps[0].copy()
        for tap in taps[2:]:
            combine(y, tap, out=y)
    return y


@kernel("GlobalAveragePool", widen=True, fresh=True)
def global_average_pool(x: Array) -> Array:
    return _over_channels(np.add, x, 0) / math.prod(x.shape[2:])


@kernel("GlobalMaxPool", widen=True, fresh=True)
def global_max_pool(x: Array) -> Array:
    return _over_channels(np.maximum, x, -np.inf)


@kernel("GlobalLpPool", widen=True, fresh=True)
def global_lp_pool(x: Array, *, p: float) -> Array:
    return (_over_channels(np.add, _powers(x, p), 0) ** (1 / p)).astype(x.dtype)


def _over_channels(combine: np.ufunc, x: Array, initial: Any) -> Array:
    check_channels(x)
    y: Array = combine.reduce(x, tuple(range(2, x.ndim)), keepdims=True, initial=initial)
    return y


@kernel("MaxUnpool", since=9, fresh=True)
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Array | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None,
    strides: Ints | None,
) -> Array:
    if indices.shape != x.shape:
        raise ValueError("the indices must have the shape of the input")
    axes = declared_axes(spatial_shape(x), kernel_shape, strides, None, pads)
    shape = [*x.shape[:2], *[(a.size - 1) * a.stride + a.span - a.before - a.after for a in axes]]
    if output_shape is not None:
        shape = as_ints(output_shape)
        if len(shape) != x.ndim or tuple(shape[:2]) != x.shape[:2]:
            raise ValueError(f"output_shape {shape} must keep the rank, batch and channels")
    check_size(shape, x.dtype)
    y = np.zeros(shape, x.dtype)
    outside = indices[(indices < 0) | (indices >= y.size)]
    if outside.size:
        raise ValueError(f"index {outside[0]} is out of range for an output of shape {shape}")
    y.reshape(-1)[indices] = x
    return y
