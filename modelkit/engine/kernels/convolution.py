"""Convolution, as matrix products over the windows of the input."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from modelkit.engine.checks import as_ints, check_size
from modelkit.engine.kernels.windows import (
    Axes,
    Axis,
    Ints,
    Sweep,
    at_end,
    check_padding,
    declared_axes,
    is_same,
    overlap_add,
    pad,
    patches,
    per_axis,
    slide,
    spatial_shape,
    split_padding,
    suits_sweep,
)
from modelkit.engine.registry import kernel
from modelkit.protos.elements import Array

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
    if is_depthwise and suits_sweep(x, axes):
        return add_bias(_by_rows(x, w, axes), bias)
    return add_bias(_by_columns(x, w, axes, group), bias)


def _by_rows(x: Array, w: Array, axes: Axes) -> Array:
    """Multiply whole rows by each column of their plane's filter, and add up the products."""
    *outer, last = axes
    filters = np.concatenate([w.reshape(len(w), -1, last.kernel).mT] * len(x))
    sweep = Sweep(x, axes, 0, 1 + sum(filters.shape[1:]))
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
