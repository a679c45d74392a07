"""Padding and cropping, and moving blocks between space and depth."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from modelkit.engine.checks import as_ints, as_scalar, check_size, normal_axes
from modelkit.engine.registry import kernel
from modelkit.protos.elements import Array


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
