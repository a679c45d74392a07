"""Repeating, rolling and padding, diagonals and triangles, and sliding windows."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from modelkit.arrays.arithmetic import remainder
from modelkit.arrays.core import (
    BOOL,
    FLOAT32,
    INT64,
    array_operands,
    axis_in,
    cast,
    draft,
    integer,
    is_positive,
    is_several,
    kind,
    length,
    lengths,
    listed,
    node,
    refine,
    require,
    require_choice,
    require_natural,
    require_rank,
    size_of,
    sizes,
    tensor,
    vector,
)
from modelkit.arrays.creation import asarray, concatenate, eye, full_like, positions, tri, zeros
from modelkit.arrays.indexing import WHOLE, along, as_positions, flat_unless, flip, getitem, parse
from modelkit.arrays.logic import where
from modelkit.arrays.reductions import require_elements, sum_
from modelkit.arrays.searching import searchsorted
from modelkit.arrays.shapes import (
    broadcast_to,
    expand,
    expand_dims,
    moveaxis,
    ravel,
    read_only,
    refuse_overlap,
    reshape,
    swapaxes,
    with_rank,
)
from modelkit.arrays.widening import compute, widen, working_dtype
from modelkit.builder.array_functions import implements
from modelkit.builder.control import cond
from modelkit.builder.handles import Layout
from modelkit.builder.value import Value
from modelkit.builder.views import Back, View
from modelkit.errors import BuildValueError
from modelkit.ops import dims


@implements(np.tile, order="K")
def tile(A: Any, reps: Any) -> Value:
    counts = _counts(reps, "reps")
    x = with_rank(tensor(A), len(counts))
    return node("Tile", x, vector([1] * (x.ndim - len(counts)) + counts)) if counts else x


@implements(np.repeat, order="C")
def repeat(a: Any, repeats: Any, axis: Any = None) -> Value:
    x, axis = flat_unless(tensor(a), axis)
    counts = repeats if isinstance(repeats, Value) else as_positions(repeats)
    if counts.ndim > 1:
        raise BuildValueError("repeats is one count, or a vector with one for each element")
    if counts.ndim == 0 or (isinstance(counts.size, int) and counts.size == 1):
        [count] = _counts(counts, "repeats")
        shape = [*x.shape[:axis], x.shape[axis] * count, *x.shape[axis + 1 :]]
        copies = expand(expand_dims(x, axis + 1), [count] + [1] * (x.ndim - axis - 1))
        return reshape(copies, shape)
    if isinstance(counts, Value):
        counts = broadcast_to(cast(counts, INT64), x.shape[axis])
        require(counts >= 0, ValueError, "repeats cannot be negative")
        places = node("Range", 0, sum_(counts), 1)
        return node("Gather", x, searchsorted(counts.cumsum(), places, "right"), axis=axis)
    _counts(counts, "repeats")
    require(
        x.shape[axis] == len(counts), ValueError, f"{len(counts)} counts do not match their axis"
    )
    return node("Gather", x, np.repeat(np.arange(len(counts)), counts), axis=axis)


@implements(np.roll, order="K", zero_d=True)
def roll(a: Value, shift: Any, axis: Any = None) -> Value:
    if axis is None:
        return reshape(roll(ravel(a), shift, 0), a.shape)
    shifts, axes = lengths(shift, "shift"), listed(axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise BuildValueError(f"{len(shifts)} shifts do not match {len(axes)} axes")
    x = a
    for i in range(max(len(shifts), len(axes))):
        at, count = axis_in(a, axes[i % len(axes)]), shifts[i % len(shifts)]
        size = a.shape[at]
        # A slice wraps a shift of one place by itself.
        if not (isinstance(count, int) and abs(count) <= 1):
            count = count % (size or 1) if isinstance(size, int) else count % size
        if size_of(count) != 0:
            x = concatenate([along(x, at, -count), along(x, at, None, -count)], at)
    return refine(x, sizes(a))


@implements(np.rot90, view=True)
def rot90(m: Value, k: int = 1, axes: Any = (0, 1)) -> Value:
    found = [axis_in(m, axis) for axis in listed(axes)]
    if len(found) != 2 or found[0] == found[1]:
        raise BuildValueError(f"axes must be two different axes, not {axes}")
    turns = integer(k, "k") % 4
    flipped = flip(m, [[], found[1:], found, found[:1]][turns])
    return swapaxes(flipped, *found) if turns % 2 else flipped


@implements(np.pad, order="K", zero_d=True)
def pad(array: Value, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Value:
    require_choice("mode", mode, ("constant", "edge", "reflect", "symmetric", "wrap"))
    if isinstance(pad_width, dict):
        by_axis = {axis_in(array, axis): pair for axis, pair in pad_width.items()}
        pad_width = [_pairs(by_axis.get(i, 0), 1, "pad_width")[0] for i in range(array.ndim)]
    widths = [_counts(pair, "a width") for pair in _pairs(pad_width, array.ndim, "pad_width")]
    x = array
    if mode == "constant":
        fills = _pairs(constant_values, array.ndim, "constant_values")
        if not is_several(constant_values):
            return _pad_with(x, widths, fills[0][0]) if widths else x
        for axis, ((before, after), pair) in enumerate(zip(widths, fills, strict=True)):
            for side, fill in zip(([before, 0], [0, after]), pair, strict=True):
                x = _pad_with(x, [side if i == axis else [0, 0] for i in range(x.ndim)], fill)
        return x
    padded = [axis for axis, pair in enumerate(widths) if any(size_of(n) != 0 for n in pair)]
    for axis in padded:
        reason = "an empty axis has no elements to pad it with"
        require(x.shape[axis] > 0, ValueError, reason, unless=sum(widths[axis]) == 0)
    if padded and _is_native(x, widths, mode):
        return compute("Pad", x, pads=_pads(widths), mode=mode)
    for axis in padded:
        x = node("Gather", x, _sources(array.shape[axis], widths[axis], mode), axis=axis)
    return x


@implements(np.tril, order="K")
def tril(m: Value, k: Any = 0) -> Value:
    return _triangle(m, length(k, "k"), is_upper=False)


@implements(np.triu, order="K")
def triu(m: Value, k: Any = 0) -> Value:
    return _triangle(m, length(k, "k"), is_upper=True)


@implements(np.diagonal, view=True)
def diagonal(a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    a = tensor(a)
    forward = partial(_diagonal, offset=integer(offset, "offset"), axis1=axis1, axis2=axis2)
    return read_only(forward(a), a, forward)


def _diagonal(a: Value, offset: int, axis1: int, axis2: int) -> Value:
    require_rank(a, 2)
    x = moveaxis(a, (axis1, axis2), (-2, -1))
    *batch, height, width = x.shape
    row, column = max(-offset, 0), max(offset, 0)
    count = np.maximum(np.minimum(height - row, width - column), 0)
    places = positions(length(count, "a size")) * (width + 1) + (row * width + column)
    return node("Gather", reshape(x, [*batch, height * width]), places, axis=len(batch))


@implements(np.trace)
def trace(a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Value:
    return sum_(diagonal(a, offset, axis1, axis2), -1, dtype)


implements(np.linalg.diagonal, view=True)(lambda x, /, *, offset=0: diagonal(x, offset, -2, -1))
implements(np.linalg.trace)(lambda x, /, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype))


@implements(np.diag, view=True)
def diag(v: Value, k: int = 0) -> Value:
    require_rank(v, 1, 2)
    if v.ndim == 2:
        return diagonal(v, k)
    k = integer(k, "k")
    line = _pad_with(v, [[max(k, 0), max(-k, 0)]], 0) if k else v
    return where(eye(line.shape[0], k=k, dtype=BOOL), line, zeros((), v.dtype))


def _counts(numbers: Any, name: str) -> list[Any]:
    counts = lengths(numbers, name)
    for count in counts:
        require_natural(count, name)
    return counts


def _pairs(given: Any, rank: int, name: str) -> list[list[Any]]:
    """One number, one pair, or either for each axis, as a pair for each axis."""
    items = listed(given)
    rows = [listed(item) for item in items] if any(map(is_several, items)) else [items]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise BuildValueError(
            f"{name} is a number, a pair, or a pair for each of the {rank} axes, not {given}"
        )
    return [[row[0], row[-1]] for row in (rows if len(rows) == rank else rows * rank)]


def _pads(widths: list[list[Any]]) -> Value:
    return vector([pair[side] for side in (0, 1) for pair in widths])


def _pad_with(x: Value, widths: list[list[Any]], fill: Any) -> Value:
    if type(fill) is int and fill == 0:
        return compute("Pad", x, pads=_pads(widths))
    wide = widen(asarray(fill, x.dtype), working_dtype("Pad", x.dtype))
    return compute("Pad", x, pads=_pads(widths), constant_value=wide)


def _is_native(x: Value, widths: list[list[Any]], mode: str) -> bool:
    """Whether Pad has this mode. onnxruntime's needs elements, and will not reflect twice."""
    if mode == "edge":
        return all(map(is_positive, x.shape))
    return mode == "reflect" and all(
        dims.at_most(size_of(width), dims.subtract(size, 1))
        for size, pair in zip(sizes(x), widths, strict=True)
        for width in pair
    )


def _sources(size: Any, widths: list[Any], mode: str) -> Value:
    """For each place along a padded axis, the place that it copies."""
    before, after = widths
    places = positions(before + size + after, -before)
    if mode == "edge":
        return places.clip(0, size - 1)
    if mode == "wrap":
        return remainder(places, size)
    period = 2 * size if mode == "symmetric" else 2 * size - 2
    phase = places % period
    return where(phase < size, phase, period - int(mode == "symmetric") - phase)


def _triangle(m: Value, k: Any, is_upper: bool) -> Value:
    require_rank(m, 1)
    x = broadcast_to(m, m.shape * 2) if m.ndim == 1 else m
    if draft().opset >= 14 and kind(x) != "O":
        return compute("Trilu", x, k=None if size_of(k) == 0 else tensor(k), upper=int(is_upper))
    is_lower = tri(x.shape[-2], x.shape[-1], k - int(is_upper), BOOL)
    return refine(where(~is_lower if is_upper else is_lower, x, zeros((), x.dtype)), sizes(x))


# Sliding windows, convolution and correlation.

_Axis = tuple[int, Value, Any]
"""An axis, where each of the windows along it starts, and their width."""


class _Windows(View):
    """Every window. In NumPy they cost nothing, so `[::hop]` must not gather them all first."""

    __slots__ = ("_axes",)

    def __init__(self, source: Value, axes: list[_Axis], back: Back | None) -> None:
        forward = partial(_gather, axes=axes)
        super().__init__(forward(source), source, forward, back, Layout.UNKNOWN)
        self._axes = axes

    def __getitem__(self, index: Any) -> Value:
        return self._draft.lower(self._select, index)

    def _select(self, index: Any) -> Value:
        parts = parse(self, index)
        cuts = {p.axis: p.key for p in parts if p.kind == "slice"}
        axes = [(at, starts[cuts.get(at, WHOLE)], width) for at, starts, width in self._axes]
        done = {axis for axis, _, _ in axes}
        rest = tuple(
            ... if p.kind == "gap" else WHOLE if p.kind == "slice" and p.axis in done else p.key
            for p in parts
        )
        if all(key is ... or key is WHOLE for key in rest):
            return _Windows(self._parent, axes, self._back)
        return getitem(_Windows(self._parent, axes, self._back), rest)


@implements(np.lib.stride_tricks.sliding_window_view, view=True)
def sliding_window_view(
    x: Value, window_shape: Any, axis: Any = None, *, writeable: bool = False
) -> Value:
    widths, back = lengths(window_shape, "a window's size"), refuse_overlap if writeable else None
    axes = list(range(x.ndim)) if axis is None else [axis_in(x, at) for at in listed(axis)]
    if len(axes) != len(widths):
        raise BuildValueError(f"{len(widths)} sizes of a window do not match {len(axes)} axes")
    pending: list[_Axis] = []
    for at, width in zip(axes, widths, strict=True):
        if any(at == other for other, _, _ in pending):
            x, pending = _Windows(x, pending, back), []
        count = x.shape[at] - width + 1
        require_natural(width, "a window's size")
        require(count > 0, ValueError, f"a window of {width} does not fit axis {at}")
        pending.append((at, node("Range", 0, count, 1), width))
    return _Windows(x, pending, back)


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Value:
    x, kernel = _vectors(a, v)
    return _correlate(x, flip(kernel), mode, is_mirrored=False)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Value:
    x, kernel = _vectors(a, v)
    return _correlate(x, kernel, mode, is_mirrored=True)


def _gather(x: Value, axes: list[_Axis]) -> Value:
    for axis, starts, width in axes:
        windows = node("Gather", x, starts[:, None] + positions(width), axis=axis)
        x = moveaxis(windows, axis + 1, -1)
    return x


def _vectors(a: Any, v: Any) -> list[Value]:
    vectors = [with_rank(x, 1) for x in array_operands(a, v)]
    for x in vectors:
        require_rank(x, 1, 1)
        require_elements(x, 0)
    return vectors


def _correlate(x: Value, kernel: Value, mode: str, is_mirrored: bool) -> Value:
    """Every overlap, and of those the ones that the mode keeps."""
    require_choice("mode", mode, ("full", "same", "valid"))
    [n], [m] = x.shape, kernel.shape
    padded = pad(x, m - 1)

    def with_zeros() -> Value:
        if x.dtype == FLOAT32:  # onnxruntime has no other kernel for Conv.
            return node("Conv", padded[None, None], kernel[None, None])[0, 0]
        wide = [value.astype(np.int64) if kind(x) == "b" else value for value in (padded, kernel)]
        return cast(sliding_window_view(wide[0], m) @ wide[1], x.dtype)

    def without_zeros() -> Value:
        """The padding would make NaN of a weight that is not finite."""
        is_inside = sliding_window_view(pad(full_like(x, True, bool), m - 1), m)
        return where(is_inside, sliding_window_view(padded, m) * kernel, 0).sum(-1)

    known = kernel.const_value
    is_finite = kind(x) != "f" or np.isfinite(kernel if known is None else known).all()
    full = refine(cond(is_finite, with_zeros, without_zeros), [size_of(n + m - 1)])
    shorter, longer = np.minimum(n, m), np.maximum(n, m)
    if mode != "same":
        return along(full, 0, shorter - 1, longer) if mode == "valid" else full
    # NumPy correlates with the longer one first, and mirrors the result if it had to swap them.
    start = (shorter - 1 + (np.minimum(longer - n, 1) if is_mirrored else 0)) // 2
    return refine(along(full, 0, start, start + longer), [size_of(longer)])
