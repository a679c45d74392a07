"""Operators that rearrange, pad or crop elements, or report a shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from modelkit.engine.checks import (
    as_ints,
    as_matrix,
    as_scalar,
    check_size,
    normal_axes,
    normal_axis,
)
from modelkit.engine.registry import kernel
from modelkit.engine.values import part_of
from modelkit.protos.elements import Array

# Operators that rearrange elements, or report a shape.

_Ints = Array | Sequence[int]


@kernel("Identity")
def identity(value: Any = None) -> Any:
    return value


@kernel("Shape", fresh=True)
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@kernel("Size", fresh=True)
def size_of(x: Array) -> Array:
    return np.array(x.size, np.int64)


@kernel("Reshape", since=5)
def reshape(x: Array, shape: _Ints, *, allowzero: int = 0) -> Array:
    sizes = as_ints(shape)
    if 0 in sizes and not allowzero:
        if 0 in sizes[x.ndim :]:
            raise ValueError(f"a 0 in {sizes} copies a dimension that the input does not have")
        given, sizes = sizes, [size or x.shape[axis] for axis, size in enumerate(sizes)]
        if 0 in sizes and -1 in sizes:  # Copied sizes cancel out, so an empty batch reshapes too.
            rest = [size for axis, size in enumerate(x.shape) if given[axis : axis + 1] != [0]]
            sizes[sizes.index(-1)] = math.prod(rest) // abs(math.prod(filter(None, given)))
    if sizes and min(sizes) < -1:  # NumPy would take any negative size for -1.
        raise ValueError(f"the shape {sizes} has a size below -1")
    return x.reshape(sizes)


@kernel("Reshape", since=1)
def reshape_by_attribute(x: Array, *, shape: list[int] | None) -> Array:
    return reshape(x, shape or [])


@kernel("Flatten")
def flatten(x: Array, *, axis: int) -> Array:
    return as_matrix(x, axis)


@kernel("Squeeze", since=13)
def squeeze(x: Array, axes: _Ints | None = None) -> Array:
    """The specification is silent on empty `axes`. To onnxruntime they are as good as none."""
    listed = [] if axes is None else as_ints(axes)
    return x.squeeze(tuple(listed) or None)


@kernel("Squeeze", since=1)
def squeeze_by_attribute(x: Array, *, axes: list[int] | None) -> Array:
    return squeeze(x, axes)


@kernel("Unsqueeze", since=13)
def unsqueeze(x: Array, axes: _Ints) -> Array:
    listed, sizes = as_ints(axes), list(x.shape)
    for axis in sorted(normal_axes(listed, x.ndim + len(listed))):
        sizes.insert(axis, 1)
    return x.reshape(sizes)


@kernel("Unsqueeze", since=1)
def unsqueeze_by_attribute(x: Array, *, axes: list[int]) -> Array:
    return unsqueeze(x, axes)


@kernel("Transpose")
def transpose(x: Array, *, perm: list[int] | None) -> Array:
    if perm is not None and sorted(perm) != list(range(x.ndim)):
        raise ValueError(f"{perm} is not a permutation of {x.ndim} axes")
    return x.transpose(perm)


@kernel("Concat", fresh=True)
def concat(*inputs: Array, axis: int = 1) -> Array:
    return np.concatenate(inputs, axis)


@kernel("Split", since=13)
def split_by_input(
    x: Array, sizes: _Ints | None = None, *, axis: int, outputs: int, num_outputs: int | None = None
) -> tuple[Array, ...]:
    axis = normal_axis(axis, x.ndim)
    length = x.shape[axis]
    if num_outputs is not None:
        if sizes is not None:
            raise ValueError("give either split or num_outputs, not both")
        if num_outputs < outputs:
            raise ValueError(f"num_outputs is {num_outputs}, but there are {outputs} outputs")
        chunk = -(-length // num_outputs)
        if chunk * (num_outputs - 1) > length:  # Only the last part may be smaller.
            raise ValueError(
                f"a size of {length} does not split into {num_outputs} parts of {chunk}"
            )
        parts = [min(chunk, length - i * chunk) for i in range(outputs)]
    elif sizes is None or not len(sizes):
        if length % outputs:
            raise ValueError(f"a size of {length} does not split into {outputs} equal parts")
        parts = [length // outputs] * outputs
    else:
        parts = [int(size) for size in as_ints(sizes)]
        if sum(parts) != length or min(parts) < 0 or len(parts) < outputs:
            raise ValueError(f"a size of {length} does not split into {outputs} parts of {parts}")
    before = (slice(None),) * axis
    edges = accumulate(parts, initial=0)
    return tuple(part_of(x, (*before, slice(*ends))) for ends in pairwise(edges))


@kernel("Split", since=1)
def split_by_attribute(
    x: Array, sizes: Array | None = None, *, outputs: int, split: list[int] | None, axis: int = 0
) -> tuple[Array, ...]:
    return split_by_input(x, split if sizes is None else sizes, axis=axis, outputs=outputs)


@kernel("Slice", since=10)
def slice_by_inputs(
    x: Array, starts: _Ints, ends: _Ints, axes: _Ints | None = None, steps: _Ints | None = None
) -> Array:
    firsts, lasts = as_ints(starts), as_ints(ends)
    listed = range(len(firsts)) if axes is None else as_ints(axes)
    strides = [1] * len(firsts) if steps is None else as_ints(steps)
    if not len(firsts) == len(lasts) == len(listed) == len(strides):
        raise ValueError("starts, ends, axes and steps must be equally long")
    index: list[Any] = [slice(None)] * x.ndim
    for axis, first, last, step in zip(
        normal_axes(listed, x.ndim), firsts, lasts, strides, strict=True
    ):
        # Stepping backwards from before the front, Python takes nothing and ONNX the first element.
        index[axis] = slice(max(first, -x.shape[axis]), last, step)
    return part_of(x, tuple(index)) if index else x


@kernel("Slice", since=1)
def slice_by_attributes(
    x: Array, *, starts: list[int], ends: list[int], axes: list[int] | None
) -> Array:
    return slice_by_inputs(x, starts, ends, axes)


@kernel("Expand")
def expand(x: Array, shape: Array) -> Array:
    given = as_ints(shape)
    if tuple(given) == x.shape:
        return x
    rank = max(x.ndim, len(given))
    own = [1] * (rank - x.ndim) + list(x.shape)
    wanted = [1] * (rank - len(given)) + given
    sizes = [mine if size == 1 else size for mine, size in zip(own, wanted, strict=True)]
    if any(mine not in (1, size) for mine, size in zip(own, sizes, strict=True)):
        raise ValueError(f"the shape {list(x.shape)} does not broadcast with {given}")
    check_size(sizes, x.dtype)
    return np.broadcast_to(x, sizes)


@kernel("Tile", since=6)
def tile(x: Array, repeats: _Ints) -> Array:
    counts = as_ints(repeats)
    if len(counts) != x.ndim or min(counts, default=0) < 0:
        raise ValueError(f"repeats needs a count for each of {x.ndim} axes, not {counts}")
    check_size(list(map(math.prod, zip(x.shape, counts, strict=True))), x.dtype)
    return np.tile(x, counts)


@kernel("Tile", since=1)
def tile_one_axis(x: Array, tiles: Array, axis: Array) -> Array:
    counts = [1] * x.ndim
    counts[normal_axis(int(as_scalar(axis, "axis")), x.ndim)] = int(as_scalar(tiles, "tiles"))
    return tile(x, counts)


# Padding and cropping, and moving blocks between space and depth.


@kernel("Pad", since=11, fresh=True)
def pad(
    x: Array,
    pads: Array,
    value: Array | None = None,
    axes: Array | None = None,
    *,
    mode: str,
    opset: int,
) -> Array:
    # Exporters write an empty tensor for a value that is not given.
    fill = as_scalar(value, "constant_value") if value is not None and value.size else None
    if mode == "wrap" and opset < 19:
        raise ValueError("the mode wrap needs opset 19")
    return _pad(x, as_ints(pads), None if axes is None else as_ints(axes), mode, fill)


@kernel("Pad", since=1, fresh=True)
def pad_by_attributes(
    x: Array, *, mode: str, paddings: list[int] | None, pads: list[int] | None, value: float
) -> Array:
    if mode == "wrap":
        raise ValueError("the mode wrap needs opset 19")
    return _pad(x, pads or paddings or [], None, mode, value)


@kernel("CenterCropPad", since=18, fresh=True)
def center_crop_pad(x: Array, shape: Array, *, axes: list[int] | None) -> Array:
    sizes, chosen = as_ints(shape), normal_axes(axes or range(x.ndim), x.ndim)
    if len(sizes) != len(chosen) or min(sizes, default=0) < 0:
        raise ValueError(f"the shape must be {len(chosen)} sizes, not {sizes}")
    gains = [size - x.shape[axis] for axis, size in zip(chosen, sizes, strict=True)]
    before = [gain // 2 if gain > 0 else -(-gain // 2) for gain in gains]
    after = [gain - first for gain, first in zip(gains, before, strict=True)]
    return _pad(x, before + after, chosen, "constant", None)


def _pad(x: Array, pads: list[int], axes: Sequence[int] | None, mode: str, fill: Any) -> Array:
    """Negative amounts crop first. The other modes then repeat what is left."""
    axes = range(x.ndim) if axes is None else normal_axes(axes, x.ndim)
    if len(pads) != 2 * len(axes):
        raise ValueError(f"pads must have {2 * len(axes)} values, not {len(pads)}")
    # The ellipsis keeps a 0-d array an array.
    kept: list[Any] = [*[slice(None)] * x.ndim, ...]
    shape, placed = list(x.shape), kept.copy()
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        shape[axis] += before + after
        first, start = max(-before, 0), max(before, 0)
        count = max(x.shape[axis] - first + min(after, 0), 0)
        kept[axis], placed[axis] = slice(first, first + count), slice(start, start + count)
    check_size(shape, x.dtype)
    y: Array = x[tuple(kept)]
    if mode == "constant" or 0 in shape:
        padded = np.zeros(shape, x.dtype)
        if fill is not None or x.dtype == object:
            padded.fill("" if fill is None else fill)
        padded[tuple(placed)] = y
        return padded
    grown = [axis for axis in axes if shape[axis] != y.shape[axis]]
    for axis in grown:
        if not y.shape[axis]:
            raise ValueError(f"axis {axis} has no elements for the mode {mode} to repeat")
        y = y.take(folded(np.arange(shape[axis]) - placed[axis].start, y.shape[axis], mode), axis)
    return y if grown else y.copy()


def folded(places: Array, size: int, mode: str) -> Any:
    """Places along an endless axis, brought back among `size` elements by a mode of Pad."""
    if mode == "wrap":
        return places % size
    if mode == "reflect" and size > 1:
        return size - 1 - np.abs(places % (2 * size - 2) - (size - 1))
    return places.clip(0, size - 1)


@kernel("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, depth, height, width = _image_shape(x, blocksize)
    channels, rest = divmod(depth, blocksize**2)
    if rest:
        raise ValueError(f"{depth} channels do not fill blocks of {blocksize} by {blocksize}")
    if mode == "DCR":
        blocks = np.moveaxis(x.reshape(batch, blocksize, blocksize, channels, height, width), 3, 1)
    else:
        blocks = x.reshape(batch, channels, blocksize, blocksize, height, width)
    image = blocks.transpose(0, 1, 4, 2, 5, 3)
    return image.reshape(batch, channels, height * blocksize, width * blocksize)


@kernel("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = _image_shape(x, blocksize)
    if height % blocksize or width % blocksize:
        raise ValueError(f"{height} by {width} cannot be cut into blocks of {blocksize}")
    rows, columns = height // blocksize, width // blocksize
    image = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    blocks = image.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return blocks.reshape(batch, channels * blocksize**2, rows, columns)


def _image_shape(x: Array, blocksize: int) -> tuple[int, ...]:
    if x.ndim != 4:
        raise ValueError(f"the input must have rank 4, not {x.ndim}")
    if blocksize < 1:
        raise ValueError(f"blocksize must be at least 1, not {blocksize}")
    return x.shape
