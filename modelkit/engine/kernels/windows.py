"""Windows that slide over the spatial axes: convolution and pooling."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial, reduce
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


# Windows that overlap, over a few planes at a time. A plane is one channel of one batch entry.

SWEEP_BYTES = 2**19
"""What the buffers of a sweep may take together, and stay in the cache."""
SWEEP_ELEMENTS = 2**13
"""A smaller input does not repay setting the buffers up."""


def _suits_sweep(x: Array, axes: Axes) -> bool:
    """A sweep copies whole planes, and also computes the places where no window starts."""
    if x.size < SWEEP_ELEMENTS or any(axis.padded >= 3 * axis.steps for axis in axes):
        return False
    overlap = sum(axis.kernel - axis.stride for axis in axes)
    is_copied_anyway = any(axis.padded > axis.size for axis in axes)
    return overlap > (0 if is_copied_anyway else 2) and math.prod(a.padded for a in axes) <= 2**20


class _Sweep:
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


# Convolution, as matrix products over the windows of the input.

BLOCK_ELEMENTS = 2**16
BLOCK_COLUMNS = 1024
"""BLAS packs the filters anew for each block, which fewer columns would not repay."""
_LONG_ROW = 64
"""BLAS takes no view of windows that overlap. From this length on, it repays a copy of them."""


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
    is_depthwise = w.shape[:2] == (group, 1) and math.prod(w.shape[2:-1]) > 1
    if is_depthwise and _suits_sweep(x, axes):
        return add_bias(_by_rows(x, w, axes), bias)
    return add_bias(_by_columns(x, w, axes, group), bias)


def _by_rows(x: Array, w: Array, axes: Axes) -> Array:
    """Multiply whole rows by each column of their plane's filter, and add up the products."""
    *outer, last = axes
    filters = np.concatenate([w.reshape(len(w), -1, last.kernel).mT] * len(x))
    sweep = _Sweep(x, axes, 0, 1 + sum(filters.shape[1:]))
    count = len(sweep.padded)
    whole_row = Axis(last.padded, 1, 1, 1, steps=last.padded)
    rows = sweep.copied(patches(sweep.padded, [*outer, whole_row]))
    own = np.empty((count, *filters.shape[1:]), x.dtype)
    products = np.empty((last.kernel, count, *rows.shape[-len(axes) :]), x.dtype)
    out = products.reshape(last.kernel, count, -1).swapaxes(0, 1)
    sweep.calls.append(partial(np.matmul, own, rows.reshape(count, own.shape[2], -1), out=out))
    return sweep.run(sweep.along(len(outer), np.add, list(products), products[0]), (own, filters))


def _by_columns(x: Array, w: Array, axes: Axes, group: int) -> Array:
    """Copy each window into a column, and multiply by the filters as rows."""
    steps, depth = [axis.steps for axis in axes], math.prod(w.shape[1:])
    filters = w.reshape(group, len(w) // group, depth)
    result = np.empty((len(x), len(w), *steps), np.result_type(x, w))
    y = result.reshape(len(x), *filters.shape[:2], math.prod(steps))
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
            if axes[-1].stride == 1 and steps[-1] >= _LONG_ROW:
                block = np.ascontiguousarray(block)
            np.matmul(filters[groups], block.reshape(*out.shape[:2], depth, out.shape[3]), out=out)
    return result  # A view would be copied to be an output.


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
    if _suits_sweep(x, axes):
        sweep = _Sweep(x, axes, fill, 1 + len(axes))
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
