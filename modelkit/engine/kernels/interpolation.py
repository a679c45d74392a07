"""Values between the elements of a tensor, as weighted sums of their neighbours."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from modelkit.engine.checks import check_size
from modelkit.protos.elements import Array

_BLOCK = 2**15
"""Channels are sampled a few at a time, so that about this many results stay in the cache."""

Filter = Callable[[Array], Array]
"""The weight of an element, from its distance to the sampled point."""


class Taps(NamedTuple):
    """Along one axis, the elements that each point draws on. Both are `[taps, *points]`."""

    places: Array
    weights: Array

    def within(self, size: int) -> Taps:
        """With no weight for the elements that lie outside an axis."""
        inside = (self.places >= 0) & (self.places < size)
        return Taps(self.places.clip(0, size - 1), self.weights * inside)


def linear(distance: Array) -> Array:
    weights: Array = np.maximum(1 - distance, 0)
    return weights


def cubic(distance: Array, a: float = -0.75) -> Array:
    """Keys' filter, in factors, so that it is exactly zero at whole distances."""
    near = (distance - 1) * (((a + 2) * distance - 1) * distance - 1)
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance >= 2, 0, np.where(distance > 1, far, near))


def taps_around(points: Array, weigh: Filter, radius: int, stretch: float = 1) -> Taps:
    """The neighbours of each point, for a filter that is zero beyond `radius`."""
    reach = math.ceil(radius * stretch)
    check_size((2 * reach, *points.shape), np.float64)
    offsets = np.arange(1 - reach, reach + 1).reshape(-1, *[1] * points.ndim)
    below = np.floor(points)
    weights = weigh(np.abs(points - below - offsets.astype(below.dtype)) / stretch)
    return Taps(below.astype(np.int64) + offsets, weights)


def blend_axis(x: Array, taps: Taps, axis: int) -> Array:
    """`x` resampled along one axis, at the same points in every row."""

    def term(places: Array, weights: Array) -> Array:
        values = x.take(places, axis)
        values *= weights.reshape(-1, *[1] * (x.ndim - axis - 1))
        values[(*[slice(None)] * axis, weights == 0)] = 0  # Zero times infinity is not zero.
        return values

    total: Array = reduce(operator.iadd, map(term, taps.places, taps.weights.astype(x.dtype)))
    return total


def blend_points(x: Array, taps: Sequence[Taps]) -> Array:
    """Sample `x[N, C, *sizes]` at points `[N, P]` that all channels share, giving `[N, C, P]`."""
    shape = (*x.shape[:2], taps[0].places.shape[-1])
    check_size(shape, x.dtype)
    total = np.zeros(shape, x.dtype)
    if not x.size or not total.size:
        return total
    pitches = [math.prod(x.shape[axis + 1 :]) for axis in range(2, x.ndim)]
    axes = [
        zip(t.places * pitch, t.weights, strict=True)
        for t, pitch in zip(taps, pitches, strict=True)
    ]
    corners = [
        (reduce(np.add, places), reduce(np.multiply, weights).astype(x.dtype, copy=False))
        for places, weights in (zip(*corner, strict=True) for corner in itertools.product(*axes))
    ]
    planes, count = x.reshape(*x.shape[:2], -1), max(_BLOCK // shape[2], 1)
    for entry, first in itertools.product(range(len(x)), range(0, shape[1], count)):
        source, target = planes[entry, first : first + count], total[entry, first : first + count]
        is_finite = np.isfinite(source).all()
        for places, weights in corners:
            term = source.take(places[entry], 1, mode="wrap")  # The quickest mode. None wraps.
            term *= weights[entry]
            if not is_finite:
                term[:, weights[entry] == 0] = 0
            target += term
    return total


def pick_points(x: Array, places: Sequence[Array]) -> Array:
    """The elements of `x[N, C, *sizes]` at whole coordinates `[N, P]`, as `[N, C, P]`."""
    flat = np.ravel_multi_index(tuple(places), x.shape[2:])
    planes = x.reshape(*x.shape[:2], -1)
    return np.stack([plane.take(row, 1) for plane, row in zip(planes, flat, strict=True)])


def to_blendable(x: Array) -> Array:
    """`x` in a float type that holds its values."""
    if x.dtype == object:
        raise ValueError("strings cannot be interpolated; use the mode nearest")
    if x.dtype.kind in "biu":
        return x.astype(np.longdouble if x.dtype.itemsize == 8 else np.float64)
    return x


def from_blended(y: Array, dtype: np.dtype[Any], *, rounded: bool = False) -> Array:
    """Back in the input's type. Integers are truncated unless `rounded`, and they saturate."""
    if dtype.kind not in "iu":
        return y.astype(dtype, copy=False)
    nearest = np.rint(y)
    # Weights that sum to a hair under one must not turn 255 into 254.
    whole = nearest if rounded else np.where(np.abs(y - nearest) < 1e-6, nearest, y)
    info = np.iinfo(dtype)
    result: Array = np.nan_to_num(whole).clip(info.min, info.max).astype(dtype)
    return result
