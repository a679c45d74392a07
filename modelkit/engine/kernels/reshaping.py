"""Operators that rearrange elements, or report a shape."""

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
