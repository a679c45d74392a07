"""Windows that slide over the spatial axes: convolution and pooling."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided

from modelkit.engine.checks import as_ints, check_channels, check_size
from modelkit.engine.registry import kernel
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


# Convolution, as matrix products over the windows of the input.

BLOCK_ELEMENTS = 2**16
BLOCK_COLUMNS = 1024
"""BLAS packs the filters anew for each block, which fewer columns would not repay."""


@kernel("Conv", widen=True, fresh=True)
def convolve(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    check_filters(x, w, group, kernel_shape)
    check_padding(pads, auto_pad)
    axes = slide(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    check_size((len(x), len(w), *[axis.steps for axis in axes]), x.dtype)
    return add_bias(_by_columns(x, w, axes, group), bias)


def _by_columns(x: Array, w: Array, axes: Axes, group: int) -> Array:
    """Copy each window into a column, and multiply by the filters as rows."""
    steps, depth = [axis.steps for axis in axes], math.prod(w.shape[1:])
    filters = w.reshape(group, len(w) // group, depth)
    y = np.empty((len(x), *filters.shape[:2], math.prod(steps)), np.result_type(x, w))
    if all(a.kernel == 1 and not a.before and a.steps == a.padded == a.size for a in axes):
        np.matmul(filters, x.reshape(len(x), group, depth, y.shape[3]), out=y)
    elif y.size:
        windows = patches(pad(x, axes), axes)
        windows = windows.reshape(len(x), group, w.shape[1], *windows.shape[2:])
        line, whole = math.prod(steps[1:]), [slice(None)] * (len(axes) - 1)
        for entries, groups, lines in _blocks(len(x), group, steps[0], line, depth):
            block = windows[entries, groups][at_end(lines, *whole)]
            check_size(block.shape, x.dtype)
            out = y[entries, groups, :, lines.start * line : lines.stop * line]
            np.matmul(filters[groups], block.reshape(*out.shape[:2], depth, out.shape[3]), out=out)
    return y.reshape(len(x), len(w), *steps)


def _blocks(
    batch: int, groups: int, lines: int, line: int, depth: int
) -> Iterator[tuple[slice, ...]]:
    """Parts of the batch, the groups and the output's first axis, whose columns fit the cache.

    All columns at once would be as many times larger than the input as the kernel has elements.
    """
    columns = max(BLOCK_ELEMENTS // max(depth, 1), BLOCK_COLUMNS)
    room, cuts = columns // line, []
    for count in (lines, groups, batch):
        parts = -(-count // max(room, 1))
        cuts.append([slice(i * count // parts, (i + 1) * count // parts) for i in range(parts)])
        room //= count
    return itertools.product(*reversed(cuts))


@kernel("ConvTranspose", widen=True, fresh=True)
def convolve_transposed(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str,
    dilations: Ints | None,
    group: int,
    kernel_shape: Ints | None,
    output_padding: Ints | None,
    output_shape: Ints | None,
    pads: Ints | None,
    strides: Ints | None,
) -> Array:
    _check_kernel(x, w, group, kernel_shape)
    if x.shape[1] != len(w):
        raise ValueError(f"the input has {x.shape[1]} channels, but the weights take {len(w)}")
    check_padding(pads, auto_pad)
    declared = declared_axes(x.shape[2:], w.shape[2:], strides, dilations, pads)
    axes = _transposed_axes(declared, auto_pad, output_padding, output_shape)
    depth, maps = len(w) // group, w.shape[1] * group
    shape = (len(x), maps, *w.shape[2:], *x.shape[2:])
    check_size(shape, x.dtype)
    filters = w.reshape(group, depth, math.prod(w.shape[1:])).swapaxes(1, 2)
    columns = filters @ x.reshape(len(x), group, depth, math.prod(x.shape[2:]))
    return add_bias(overlap_add(columns.reshape(shape), axes), bias)


def _transposed_axes(
    declared: Axes, auto_pad: str, output_padding: Ints | None, output_shape: Ints | None
) -> list[Axis]:
    """The windows of the convolution that leads from the output back to the input."""
    rank = len(declared)
    extras = per_axis("output_padding", output_padding, rank, 0)
    wanted = [axis.size * axis.stride for axis in declared] if is_same(auto_pad) else None
    if output_shape:  # Some exporters put the batch and the channels in front.
        sizes = output_shape[2:] if len(output_shape) == rank + 2 else output_shape
        wanted = list(per_axis("output_shape", sizes, rank, 0))
    axes = []
    for index, (axis, extra) in enumerate(zip(declared, extras, strict=True)):
        full = (axis.size - 1) * axis.stride + axis.span + extra
        size, before = full - axis.before - axis.after, axis.before
        if wanted:
            size, before = wanted[index], split_padding(full - wanted[index], auto_pad)[0]
        if size < 0:
            raise ValueError(f"the pads take more than the {full} elements of the output")
        axes.append(axis._replace(size=size, before=before, steps=axis.size))
    return axes


@kernel("Col2Im", since=18, widen=True, fresh=True)
def col2im(
    columns: Array,
    image_shape: Array,
    block_shape: Array,
    *,
    dilations: Ints | None,
    pads: Ints | None,
    strides: Ints | None,
) -> Array:
    image, block = as_ints(image_shape), as_ints(block_shape)
    check_size(image, columns.dtype)
    axes = slide(image, block, strides, dilations, pads)
    steps, area = [axis.steps for axis in axes], math.prod(block)
    if columns.ndim != 3 or columns.shape[1] % area or columns.shape[2] != math.prod(steps):
        raise ValueError(
            f"blocks of {block} in an image of {image} need an input of shape "
            f"[N, C * {area}, {math.prod(steps)}]"
        )
    channels = columns.shape[1] // area
    return overlap_add(columns.reshape(len(columns), channels, *block, *steps), axes)


def check_filters(x: Array, w: Array, group: int, kernel_shape: Ints | None) -> None:
    _check_kernel(x, w, group, kernel_shape)
    if x.shape[1] != w.shape[1] * group:
        raise ValueError(
            f"the input has {x.shape[1]} channels, but the weights take {w.shape[1] * group}"
        )


def _check_kernel(x: Array, w: Array, group: int, kernel_shape: Ints | None) -> None:
    if len(spatial_shape(x)) != w.ndim - 2:
        raise ValueError(f"the input has rank {x.ndim}, but the weights have rank {w.ndim}")
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(
            f"kernel_shape is {list(kernel_shape)}, but the weights have {list(w.shape[2:])}"
        )
    if group < 1 or len(w) % group:
        raise ValueError(f"the {len(w)} filters cannot be divided into {group} groups")


def add_bias(y: Array, bias: Array | None) -> Array:
    """Add one value for each channel, in place."""
    if bias is not None:
        if bias.shape != y.shape[1:2]:
            raise ValueError(f"the bias must have shape [{y.shape[1]}], not {list(bias.shape)}")
        y += bias.reshape(len(bias), *[1] * (y.ndim - 2))
    return y


# Pooling over windows and over whole channels.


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
    padded = pad(x, axes, -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min)
    y = reduce_windows(np.maximum, padded, axes)
    return y if outputs == 1 else (y, _indices_of(y, padded, axes, storage_order))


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
    y = reduce_windows(np.add, pad(x, axes), axes)
    counts = math.prod(np.ix_(*[_counts(axis, count_include_pad) for axis in axes]))
    y /= np.maximum(counts, 1).astype(x.dtype)
    return y


def _counts(axis: Axis, with_padding: int) -> Array:
    """How many elements each window averages. What `ceil_mode` adds to an axis is not padding."""
    low, high = (-axis.before, axis.size + axis.after) if with_padding else (0, axis.size)
    starts = np.arange(axis.steps) * axis.stride - axis.before
    first = np.maximum(-((starts - low) // axis.dilation), 0)
    end = np.minimum(-((starts - high) // axis.dilation), axis.kernel)
    counts: Array = np.maximum(end - first, 0)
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
    sums = reduce_windows(np.add, pad(_powers(x, p), axes), axes)
    return (sums ** (1 / p)).astype(x.dtype)


def _powers(x: Array, p: float) -> Array:
    """`|x| ** p` in float64, since it may overflow float32 where the norm does not."""
    if p <= 0:
        raise ValueError(f"p must be positive, not {p}")
    powers: Array = np.abs(x, dtype=np.float64) ** p
    return powers


def reduce_windows(combine: np.ufunc, padded: Array, axes: Axes) -> Array:
    """Reduce each window over the last axes, one axis after the other, into a new array."""
    y = padded
    for position, axis in enumerate(axes, padded.ndim - len(axes)):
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
