"""Windows that slide over the spatial axes, for convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided

from modelkit.engine.checks import check_size
from modelkit.ops import geometry
from modelkit.protos.elements import Array

Ints = Sequence[int]


class Axis(NamedTuple):
    """How a window moves along one axis."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int = 0
    after: int = 0
    steps: int = 0
    """How many places the window takes."""

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def padded(self) -> int:
        """The length that holds the padding in front, the data, and every window."""
        return max(self.before + self.size, (self.steps - 1) * self.stride + self.span)

    @property
    def data(self) -> slice:
        """Where the data lies in the padded axis."""
        return slice(self.before, self.before + self.size)

    def tap(self, index: int) -> slice:
        """Where one element of the window goes in the padded axis, step by step."""
        start = index * self.dilation
        return slice(start, start + self.steps * self.stride, self.stride)


Axes = Sequence[Axis]


def spatial_shape(x: Array) -> tuple[int, ...]:
    if x.ndim < 3:
        raise ValueError(
            f"the input needs a batch, a channel and a spatial axis, not rank {x.ndim}"
        )
    return x.shape[2:]


def per_axis(name: str, values: Ints | None, count: int, least: int) -> Ints:
    """An attribute with `count` values. Each is by default the least that is allowed."""
    if not values:
        return [least] * count
    if len(values) != count:
        raise ValueError(f"{name} must have {count} values, not {len(values)}")
    if min(values) < least:
        raise ValueError(f"{name} must be at least {least}, not {list(values)}")
    return values


def declared_axes(
    sizes: Ints, kernel: Ints, strides: Ints | None, dilations: Ints | None, pads: Ints | None
) -> list[Axis]:
    """The axes as the attributes give them, with no steps yet."""
    rank = len(sizes)
    if not kernel:
        raise ValueError("the kernel shape is empty")
    pads = per_axis("pads", pads, 2 * rank, 0)
    return list(
        map(
            Axis,
            sizes,
            per_axis("the kernel shape", kernel, rank, 1),
            per_axis("strides", strides, rank, 1),
            per_axis("dilations", dilations, rank, 1),
            pads[:rank],
            pads[rank:],
        )
    )


def slide(
    sizes: Ints,
    kernel: Ints,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Axes:
    """The windows over an input whose spatial axes have `sizes`."""
    lists = [tuple(values or ()) for values in (sizes, kernel, strides, dilations, pads)]
    return _slide(*lists, auto_pad, ceil_mode)


@lru_cache(1024)  # Working this out takes as long as a small convolution.
def _slide(
    sizes: Ints,
    kernel: Ints,
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    auto_pad: str,
    ceil_mode: int,
) -> Axes:
    declared = declared_axes(sizes, kernel, strides, dilations, pads)
    check_padding(pads, auto_pad, is_pool=True)
    return tuple(_placed(axis, auto_pad, ceil_mode) for axis in declared)


def check_padding(pads: Ints | None, auto_pad: str, *, is_pool: bool = False) -> None:
    if fault := geometry.padding_fault(pads, auto_pad, is_pool=is_pool):
        raise ValueError(f"it {fault}")


def is_same(auto_pad: str) -> bool:
    if auto_pad not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(
            f"auto_pad must be NOTSET, SAME_UPPER, SAME_LOWER or VALID, not {auto_pad!r}"
        )
    return auto_pad.startswith("SAME")


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    """Padding before and after. Only SAME_UPPER puts the odd element at the end."""
    total = max(total, 0)
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def _placed(axis: Axis, auto_pad: str, ceil_mode: int) -> Axis:
    size, kernel, stride, dilation, before, after, _ = axis
    if is_same(auto_pad):
        steps = -(-size // stride)
        before, after = split_padding((steps - 1) * stride + axis.span - size, auto_pad)
        return Axis(size, kernel, stride, dilation, before, after, steps)
    if auto_pad == "VALID":
        before = after = ceil_mode = 0
    padded, rounds_up = before + size + after, bool(ceil_mode)
    steps = cast(int, geometry.window_count(padded, axis.span, stride, rounds_up=rounds_up))
    if ceil_mode:  # The last would start in the trailing padding.
        steps -= steps > cast(int, geometry.starts_inside(size, before, stride))
    if steps < 0:
        raise ValueError(f"a window of {axis.span} does not fit in a padded axis of {padded}")
    return Axis(size, kernel, stride, dilation, before, after, steps)


def at_end(*indices: Any) -> Any:
    """An index into the last axes of an array."""
    return (..., *indices)


def pad(x: Array, axes: Axes, fill: Any = 0) -> Array:
    """`x` with its last axes padded to hold every window. It is not copied if they already do."""
    shape = (*x.shape[: -len(axes)], *[axis.padded for axis in axes])
    if shape == x.shape:
        return x
    check_size(shape, x.dtype)
    padded = np.full(shape, fill, x.dtype) if fill else np.zeros(shape, x.dtype)
    padded[at_end(*[axis.data for axis in axes])] = x
    return padded


def patches(padded: Array, axes: Axes) -> Array:
    """A view of every window: the leading axes, then the kernel's, then the steps'."""
    lead = padded.ndim - len(axes)
    pitches = list(zip(axes, padded.strides[lead:], strict=True))
    shape = (*padded.shape[:lead], *[a.kernel for a in axes], *[a.steps for a in axes])
    strides = (
        *padded.strides[:lead],
        *[pitch * axis.dilation * (axis.kernel > 1) for axis, pitch in pitches],
        *[pitch * axis.stride * (axis.steps > 1) for axis, pitch in pitches],
    )
    return as_strided(padded, shape, strides, writeable=False)


def overlap_add(columns: Array, axes: Axes) -> Array:
    """The reverse of `pad` and `patches`: add up windows in their places, and drop the padding."""
    shape = (*columns.shape[: -2 * len(axes)], *[axis.padded for axis in axes])
    check_size(shape, columns.dtype)
    padded = np.full(shape, "" if columns.dtype == object else 0, columns.dtype)
    steps = [slice(None)] * len(axes)
    for taps in np.ndindex(*[axis.kernel for axis in axes]) if columns.size else ():
        padded[at_end(*map(Axis.tap, axes, taps))] += columns[at_end(*taps, *steps)]
    return np.ascontiguousarray(padded[at_end(*[axis.data for axis in axes])])


# Windows that overlap, over a few planes at a time. A plane is one channel of one batch entry.

SWEEP_BYTES = 2**19
"""What the buffers of a sweep may take together, and stay in the cache."""
SWEEP_ELEMENTS = 2**13
"""A smaller input does not repay setting the buffers up."""


def suits_sweep(x: Array, axes: Axes) -> bool:
    """A sweep copies whole planes, and also computes the places where no window starts."""
    if x.size < SWEEP_ELEMENTS or any(axis.padded >= 3 * axis.steps for axis in axes):
        return False
    overlap = sum(axis.kernel - axis.stride for axis in axes)
    is_copied_anyway = any(axis.padded > axis.size for axis in axes)
    return overlap > (0 if is_copied_anyway else 2) and math.prod(a.padded for a in axes) <= 2**20


class Sweep:
    """Calls on the buffers of one block of padded planes, which are repeated for each block.

    NumPy is several times faster in one long loop than over rows, so buffers are read as flat.
    What is computed across the end of a row lands where no window starts, and is never used.
    """

    def __init__(self, x: Array, axes: Axes, fill: Any, buffers: int) -> None:
        self._x, self._axes = x, axes
        count, shape = math.prod(x.shape[: -len(axes)]), [axis.padded for axis in axes]
        blocks = -(-count * buffers * math.prod(shape) * x.itemsize // SWEEP_BYTES)
        check_size((buffers, *shape), x.dtype)
        self.padded = np.full((-(-count // blocks), *shape), fill, x.dtype)
        self.calls: list[Callable[[], Any]] = []

    def copied(self, view: Array) -> Array:
        """A contiguous buffer that follows a view."""
        if view.flags.c_contiguous:
            return view
        copy = np.empty(view.shape, view.dtype)
        self.calls.append(partial(np.copyto, copy, view))
        return copy

    def along(self, position: int, combine: np.ufunc, terms: Sequence[Array], out: Array) -> Array:
        """Combine a buffer for each element of the window on an axis, each shifted to its start."""
        axis = self._axes[position]
        shift = axis.dilation * math.prod(out.shape[position + 2 :])
        length = out.size - shift * (axis.kernel - 1)
        first, *others = [term.ravel()[i * shift :][:length] for i, term in enumerate(terms)]
        flat = out.ravel()[:length]
        for other in others:
            self.calls.append(partial(combine, first, other, out=flat))
            first = flat
        result = out if others else terms[0]
        return result[(slice(None), *[slice(None)] * position, slice(None, None, axis.stride))]

    def run(self, result: Array, *loads: tuple[Array, Array]) -> Array:
        """The `result` of all planes. A load is a buffer, and what it holds for each plane."""
        lead, steps = self._x.shape[: -len(self._axes)], [axis.steps for axis in self._axes]
        data = self.padded[at_end(*[axis.data for axis in self._axes])]
        loads += ((data, self._x.reshape(-1, *data.shape[1:])),)
        y = np.empty((*lead, *steps), data.dtype)
        planes, result = y.reshape(-1, *steps), result[at_end(*map(slice, steps))]
        for end in range(len(planes), 0, -len(data)):
            block = slice(max(end - len(data), 0), max(end, len(data)))  # The last two may overlap.
            for buffer, source in loads:
                buffer[...] = source[block]
            for call in self.calls:
                call()
            planes[block] = result
        return y
