"""Resize and Upsample, and the interpolation between elements that they rest on."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from modelkit.engine.binding import widened
from modelkit.engine.checks import as_ints, check_size, normal_axes
from modelkit.engine.registry import kernel
from modelkit.protos.elements import Array

# Values between the elements of a tensor, as weighted sums of their neighbours.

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


# Resize and Upsample, one axis after the other.

_CROP = "tf_crop_and_resize"
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda points: np.ceil(points - 0.5),
    "round_prefer_ceil": lambda points: np.floor(points + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _Stretch(NamedTuple):
    """What becomes of one axis."""

    axis: int
    old: int
    new: int
    scale: Fraction | np.float32
    """As it was given, or the exact ratio of sizes, with which ties fall where they should."""
    start: float = 0
    end: float = 1

    def unscaled(self, places: Array) -> Array:
        if isinstance(self.scale, Fraction):
            return np.asarray(places * self.scale.denominator / self.scale.numerator)
        # A scale stands for the decimal that it was rounded from: 3 / float32(0.6) is to be 5.
        quotient = places / float(self.scale)
        halves = np.rint(2 * quotient) / 2
        return np.where(quotient.astype(np.float32) == halves, halves, quotient)

    def points(self, transform: str) -> Array:
        """Where in the input each element of the output lies."""
        places, last = np.arange(self.new, dtype=np.float64), self.old - 1
        if transform == _CROP:
            shares = places / (self.new - 1) if self.new > 1 else places + 0.5
            points = (self.start * (1 - shares) + self.end * shares) * last
            return points.astype(np.float32).astype(np.float64)  # As precise as the roi is.
        if transform == "asymmetric":
            return self.unscaled(places)
        if transform == "tf_half_pixel_for_nn":
            return self.unscaled(places + 0.5)
        if self.new == 1 and transform in ("align_corners", "pytorch_half_pixel"):
            return places
        if transform == "align_corners":
            return places * last / (self.new - 1)
        if transform == "half_pixel_symmetric":
            return self.unscaled(places + 0.5 - self.new / 2) + last / 2
        return self.unscaled(places + 0.5) - 0.5


@kernel("Resize", since=11)
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str,
    cubic_coeff_a: float,
    exclude_outside: int,
    extrapolation_value: float,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str,
    nearest_mode: str,
) -> Array:
    transform = coordinate_transformation_mode
    chosen = normal_axes(axes or range(x.ndim), x.ndim)
    regions = _regions(roi, len(chosen)) if transform == _CROP else [(0.0, 1.0)] * len(chosen)
    if sizes is not None and sizes.size:
        if scales is not None and scales.size:
            raise ValueError("give either scales or sizes, not both")
        stretches = _by_sizes(x, chosen, as_ints(sizes), keep_aspect_ratio_policy, regions)
    elif scales is not None and (scales.size or not chosen):
        stretches = _by_scales(x, chosen, scales, regions)
    else:
        raise ValueError("either scales or sizes must be given")

    if mode == "nearest":
        y = _resample(x, stretches, transform, partial(_nearest, _ROUNDINGS[nearest_mode]))
    else:
        coefficient = cubic_coeff_a if mode == "cubic" else None
        blend = partial(_blend, coefficient, antialias, exclude_outside)
        y = _resample(to_blendable(widened(x)), stretches, transform, blend)
        y = from_blended(y, x.dtype, rounded=bool(antialias))
    return _extrapolated(y, stretches, extrapolation_value) if transform == _CROP else y


@kernel("Resize", since=10)
@kernel("Upsample", since=9)
def resize_asymmetric(x: Array, scales: Array, *, mode: str) -> Array:
    """These versions name no coordinates or rounding. They are those of Caffe2 and onnxruntime."""
    if mode == "cubic":
        raise ValueError("the mode cubic needs opset 11")
    stretches = _by_scales(x, range(x.ndim), scales, [(0, 1)] * x.ndim)
    if mode == "nearest":
        return _resample(x, stretches, "asymmetric", partial(_nearest, None))
    y = _resample(to_blendable(widened(x)), stretches, "asymmetric", partial(_blend, None, 0, 0))
    return from_blended(y, x.dtype)


@kernel("Upsample", since=7)
def upsample(x: Array, *, mode: str, scales: list[float]) -> Array:
    return resize_asymmetric(x, np.array(scales, np.float32), mode=mode)


@kernel("Upsample", since=1)
def upsample_image(x: Array, *, height_scale: float, mode: str, width_scale: float) -> Array:
    if x.ndim != 4:
        raise ValueError(f"the input must have rank 4, not {x.ndim}")
    mode = "linear" if mode == "bilinear" else mode
    return upsample(x, mode=mode, scales=[1, 1, height_scale, width_scale])


_Regions = Sequence[tuple[float, float]]


def _regions(roi: Array | None, count: int) -> _Regions:
    if roi is None or roi.shape != (2 * count,) or not np.isfinite(roi).all():
        raise ValueError(f"{_CROP} needs a roi of {2 * count} finite values")
    return list(zip(roi[:count].tolist(), roi[count:].tolist(), strict=True))


def _by_scales(x: Array, axes: Sequence[int], scales: Array, regions: _Regions) -> list[_Stretch]:
    if scales.shape != (len(axes),):
        raise ValueError(f"scales must have {len(axes)} values, not the shape {list(scales.shape)}")
    if not np.all((scales > 0) & np.isfinite(scales)):
        raise ValueError(f"scales must be positive and finite, not {scales.tolist()}")
    stretches = []
    for axis, scale, (start, end) in zip(axes, scales, regions, strict=True):
        length = x.shape[axis] * abs(end - start) * float(scale)
        # Rounded as the scale was, so that 10 * float32(0.7) is 7.
        new = int(np.float32(length) if length < 2**24 else length)
        stretches.append(_Stretch(axis, x.shape[axis], new, scale, start, end))
    return stretches


def _by_sizes(
    x: Array, axes: Sequence[int], sizes: list[int], policy: str, regions: _Regions
) -> list[_Stretch]:
    if len(sizes) != len(axes) or min(sizes) < 0:
        raise ValueError(f"sizes must be {len(axes)} values of 0 or more, not {sizes}")
    olds = [x.shape[axis] for axis in axes]
    scales = [Fraction(new, old or 1) for new, old in zip(sizes, olds, strict=True)]
    if policy != "stretch":
        ratios = [scale for scale, old in zip(scales, olds, strict=True) if old] or scales
        scales = [min(ratios) if policy == "not_larger" else max(ratios)] * len(axes)
        sizes = [math.floor(scales[0] * old + Fraction(1, 2)) for old in olds]
    rows = zip(axes, olds, sizes, scales, regions, strict=True)
    return [_Stretch(axis, old, new, scale, *region) for axis, old, new, scale, region in rows]


def _resample(
    x: Array,
    stretches: list[_Stretch],
    transform: str,
    sample: Callable[[Array, _Stretch, Array], Array],
) -> Array:
    shape = list(x.shape)
    for stretch in stretches:
        shape[stretch.axis] = stretch.new
    check_size(shape, x.dtype)
    if 0 in shape:
        return np.empty(shape, x.dtype)
    if not x.size:
        raise ValueError(f"an empty tensor cannot be resized to {shape}")
    # The last axes are the slowest to gather along, so they go when the tensor is smallest.
    for stretch in sorted(stretches, key=lambda s: (1, -s.axis) if s.new > s.old else (0, s.axis)):
        check_size([stretch.new], np.float64)
        points = stretch.points(transform)
        if stretch.new != stretch.old or not np.array_equal(points, np.arange(stretch.old)):
            x = sample(x, stretch, points)
    return x


def _nearest(
    rounding: Callable[[Array], Array] | None, x: Array, stretch: _Stretch, points: Array
) -> Array:
    rounding = rounding or (np.ceil if stretch.scale < 1 else np.floor)
    return x.take(rounding(points).clip(0, stretch.old - 1).astype(np.int64), stretch.axis)


def _blend(
    cubic_coefficient: float | None,
    antialias: int,
    exclude_outside: int,
    x: Array,
    stretch: _Stretch,
    points: Array,
) -> Array:
    widening = max(1 / float(stretch.scale), 1) if antialias else 1
    if cubic_coefficient is None:
        taps = taps_around(points, linear, 1, widening)
    else:
        taps = taps_around(points, partial(cubic, a=cubic_coefficient), 2, widening)
    places, weights = taps.within(stretch.old) if exclude_outside else taps
    taps = Taps(places.clip(0, stretch.old - 1), weights / weights.sum(0))
    return blend_axis(x, taps, stretch.axis)


def _extrapolated(y: Array, stretches: list[_Stretch], value: float) -> Array:
    fill = np.array("", object) if y.dtype == object else from_blended(np.array([value]), y.dtype)
    for stretch in stretches if y.size else ():
        points = stretch.points(_CROP).reshape(-1, *[1] * (y.ndim - stretch.axis - 1))
        outside = (points < 0) | (points > stretch.old - 1)
        if outside.any():
            y = np.where(outside, fill, y)
    return y
