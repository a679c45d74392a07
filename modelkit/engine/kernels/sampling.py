"""Operators that decode images, and sample them at computed points."""

from __future__ import annotations

import io
import math

import numpy as np

from modelkit.engine.checks import as_ints, check_size
from modelkit.engine.kernels.convolution import add_bias, check_filters
from modelkit.engine.kernels.layout import folded
from modelkit.engine.kernels.resize import (
    Taps,
    blend_axis,
    blend_points,
    cubic,
    from_blended,
    linear,
    pick_points,
    taps_around,
    to_blendable,
)
from modelkit.engine.kernels.windows import Ints, slide, spatial_shape
from modelkit.engine.registry import Run, kernel, kernel_factory
from modelkit.protos.elements import Array


@kernel("AffineGrid", since=20, widen=True, fresh=True)
def affine_grid(theta: Array, size: Array, *, align_corners: int) -> Array:
    """The schema's body steps through floats with Range, which can add or lose a point."""
    shape = as_ints(size)
    rank = len(shape) - 2
    if rank not in (2, 3) or theta.shape != (shape[0], rank, rank + 1):
        raise ValueError(f"theta must be [N,2,3] for a size of [N,C,H,W], or [N,3,4], not {shape}")
    check_size((len(theta), *shape[2:], rank), np.float64)
    if 0 in (len(theta), *shape[2:]):
        return np.empty((len(theta), *shape[2:], rank), theta.dtype)
    lines = [  # A single point cannot be at both corners. In onnxruntime it is at the last.
        np.linspace(1, -1, count)[::-1] if align_corners else (2 * np.arange(count) + 1) / count - 1
        for count in shape[2:]
    ]
    points = np.stack(np.meshgrid(*lines, indexing="ij")[::-1], -1).reshape(-1, rank)
    grid: Array = points @ theta[:, :, :rank].swapaxes(1, 2) + theta[:, None, :, rank]
    return grid.reshape(len(theta), *shape[2:], rank).astype(theta.dtype, copy=False)


@kernel("GridSample", since=16, widen=True, fresh=True)
def grid_sample(
    x: Array, grid: Array, *, align_corners: int, mode: str, padding_mode: str
) -> Array:
    sizes = spatial_shape(x)
    if grid.ndim != x.ndim or len(grid) != len(x) or grid.shape[-1] != len(sizes):
        raise ValueError(f"the grid must have rank {x.ndim} and shape [{len(x)},...,{len(sizes)}]")
    shape = (*x.shape[:2], *grid.shape[1:-1])
    check_size(shape, x.dtype)
    zero = np.array("" if x.dtype == object else 0, x.dtype)
    if 0 in shape or not x.size:
        return np.full(shape, zero)
    columns = np.moveaxis(grid.reshape(len(x), -1, len(sizes)), -1, 0)[::-1]
    taps = [
        _grid_taps(column, size, mode, padding_mode, align_corners)
        for column, size in zip(columns, sizes, strict=True)
    ]
    if mode != "nearest":
        return from_blended(blend_points(to_blendable(x), taps), x.dtype).reshape(shape)
    inside = np.all([axis.weights[0] for axis in taps], 0)[:, None]
    return np.where(inside, pick_points(x, [axis.places[0] for axis in taps]), zero).reshape(shape)


def _grid_taps(grid: Array, size: int, mode: str, padding_mode: str, align_corners: int) -> Taps:
    points = (grid + 1) / 2 * (size - 1) if align_corners else ((grid + 1) * size - 1) / 2
    if padding_mode != "reflection":
        points = points.clip(-3, size + 2)  # No filter reaches the data from further out.
    if mode == "nearest":
        places = np.nan_to_num(np.rint(points), nan=-1).astype(np.int64)
        taps = Taps(places[None], np.ones((1, *places.shape), bool))
    else:
        taps = taps_around(points, *((cubic, 2) if mode.endswith("cubic") else (linear, 1)))
    if padding_mode == "zeros":
        return taps.within(size)
    if padding_mode == "border" or align_corners:
        places = folded(taps.places, size, "edge" if padding_mode == "border" else "reflect")
    else:  # The mirror stands at the outer side of the last pixel, so that pixel repeats.
        places = np.minimum(taps.places % (2 * size), (-1 - taps.places) % (2 * size))
    return Taps(places, taps.weights)


@kernel("DeformConv", since=19, widen=True, fresh=True)
def deform_conv(
    x: Array,
    w: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    dilations: Ints | None,
    group: int,
    kernel_shape: Ints | None,
    offset_group: int,
    pads: Ints | None,
    strides: Ints | None,
) -> Array:
    check_filters(x, w, group, kernel_shape)
    if offset_group < 1 or x.shape[1] % offset_group:
        raise ValueError(f"{x.shape[1]} channels cannot be divided into {offset_group} groups")
    axes = slide(x.shape[2:], w.shape[2:], strides, dilations, pads)
    steps, area, rank = [axis.steps for axis in axes], math.prod(w.shape[2:]), len(axes)
    for name, value, depth in (("offset", offset, area * rank), ("mask", mask, area)):
        shape = [len(x), offset_group * depth, *steps]
        if value is not None and list(value.shape) != shape:
            raise ValueError(f"{name} must have shape {shape}, not {list(value.shape)}")

    # Each offset group is sampled as a batch entry of its own.
    entries, count = len(x) * offset_group, math.prod(steps)
    shifts = offset.reshape(entries, area, rank, count)
    elements = np.indices(w.shape[2:]).reshape(rank, area, 1)
    windows = np.indices(steps).reshape(rank, 1, count)
    taps = []
    for i, axis in enumerate(axes):
        regular = elements[i] * axis.dilation + windows[i] * axis.stride - axis.before
        points = (regular + shifts[:, :, i]).reshape(entries, area * count).clip(-1, axis.size)
        taps.append(taps_around(points, linear, 1).within(axis.size))
    columns = blend_points(x.reshape(entries, x.shape[1] // offset_group, *x.shape[2:]), taps)
    if mask is not None:
        columns *= mask.reshape(entries, 1, area * count)
    depth = w.shape[1] * area
    y = w.reshape(group, len(w) // group, depth) @ columns.reshape(len(x), group, depth, count)
    return add_bias(y.reshape(len(x), len(w), *steps), bias)


@kernel("RoiAlign", since=10, widen=True, fresh=True)
def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    coordinate_transformation_mode: str = "output_half_pixel",
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
) -> Array:
    transform = coordinate_transformation_mode
    if sampling_ratio < 0:
        raise ValueError(f"sampling_ratio must be at least 0, not {sampling_ratio}")
    bins = (output_height, output_width)
    y = _pooled(x, rois, 4, batch_indices, bins)
    corners = rois * spatial_scale - (0.5 if transform == "half_pixel" else 0)
    starts, extents = corners[:, 1::-1], corners[:, :1:-1] - corners[:, 1::-1]
    if transform != "half_pixel":
        extents = np.maximum(extents, 1)
    images = np.ascontiguousarray(np.moveaxis(x, 1, -1))  # A sample is then a run of memory.
    for pooled, entry, start, extent in zip(y, batch_indices, starts, extents, strict=True):
        counts = [sampling_ratio or math.ceil(e / n) for e, n in zip(extent, bins, strict=True)]
        if min(counts) < 1 or not x.size:
            continue
        samples = (bins[0], counts[0], bins[1], counts[1], x.shape[1])
        check_size(samples, np.float64)
        rows, columns = map(_bin_taps, start, extent, bins, counts, x.shape[2:])
        if mode == "avg":
            values = blend_axis(blend_axis(images[entry], rows, 0), columns, 1)
            values = values.reshape(samples).mean((1, 3))
        else:
            values = _largest_term(images[entry], rows, columns).reshape(samples).max((1, 3))
        pooled[...] = values.transpose(2, 0, 1)
    return y


def _bin_taps(start: float, extent: float, bins: int, count: int, size: int) -> Taps:
    """`count` even samples in each bin. Those up to a pixel outside take the edge's value."""
    points = start + (np.arange(bins * count) + 0.5) * extent / (bins * count)
    places, weights = taps_around(points.clip(0, size - 1), linear, 1).within(size)
    return Taps(places, weights * ((points >= -1) & (points <= size)))


def _largest_term(image: Array, rows: Taps, columns: Taps) -> Array:
    """The conformance suite and onnxruntime take the largest of the four terms, not their sum."""
    terms = [
        blend_axis(blend_axis(image, Taps(*row), 0), Taps(*column), 1)
        for row in zip(rows.places[:, None], rows.weights[:, None], strict=True)
        for column in zip(columns.places[:, None], columns.weights[:, None], strict=True)
    ]
    largest: Array = np.maximum.reduce(terms)
    return largest


@kernel("MaxRoiPool", widen=True, fresh=True)
def max_roi_pool(x: Array, rois: Array, *, pooled_shape: Ints, spatial_scale: float) -> Array:
    """As in Fast R-CNN: corners are rounded and included, and an empty bin gives zero."""
    entries = rois[:, 0].astype(np.int64) if rois.shape[1:] == (5,) else rois
    y = _pooled(x, rois, 5, entries, pooled_shape)
    scaled = rois[:, 1:] * spatial_scale
    corners = np.trunc(scaled + np.copysign(0.5, scaled, dtype=np.float64))
    for pooled, entry, (left, top, right, bottom) in zip(y, entries, corners, strict=True):
        rows = _bins(top, bottom, pooled_shape[0], x.shape[2])
        columns = _bins(left, right, pooled_shape[1], x.shape[3])
        for i, row in rows.items():
            band = x[entry, :, row].max(1)
            for j, column in columns.items():
                pooled[:, i, j] = band[:, column].max(1)
    return y


def _bins(first: float, last: float, count: int, size: int) -> dict[int, slice]:
    """The bins that are not empty, by their number."""
    edges = np.arange(count + 1) * max(last - first + 1, 1) / count
    starts = (np.floor(edges[:-1]) + first).clip(0, size).astype(int)
    ends = (np.ceil(edges[1:]) + first).clip(0, size).astype(int)
    return {i: slice(starts[i], ends[i]) for i in range(count) if starts[i] < ends[i]}


def _pooled(x: Array, rois: Array, width: int, entries: Array, bins: Ints) -> Array:
    """Check the inputs of a pooling over regions, and make its result, all zeros."""
    if x.ndim != 4:
        raise ValueError(f"the input must have rank 4, not {x.ndim}")
    if rois.shape[1:] != (width,) or not np.isfinite(rois).all():
        raise ValueError(f"rois must be rows of {width} finite values")
    if entries.shape != (len(rois),):
        raise ValueError(f"there must be a batch index for each of the {len(rois)} rois")
    outside = entries[(entries < 0) | (entries >= len(x))]
    if outside.size:
        raise ValueError(f"batch index {outside[0]} is out of range for a batch of {len(x)}")
    if len(bins) != 2 or min(bins) < 1:
        raise ValueError(f"the output's height and width must be positive, not {list(bins)}")
    shape = (len(rois), x.shape[1], *bins)
    check_size(shape, x.dtype)
    return np.zeros(shape, x.dtype)


# ImageDecoder, which needs pillow.

_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
"""Those of the specification. Some others of pillow's would start an outside program."""

_MODES = {"RGB": "RGB", "BGR": "RGB", "Grayscale": "L"}


@kernel_factory("ImageDecoder", since=20)
def prepare_image_decoder(*, pixel_format: str) -> Run:
    try:
        from PIL import Image
    except ImportError:
        raise ValueError(
            'decoding images needs pillow; run `pip install ".[pillow]"` in the clone of '
            "modelkit, or `pip install pillow`"
        ) from None
    mode = _MODES[pixel_format]

    def decode(data: Array) -> Array:
        try:
            image: Image.Image = Image.open(io.BytesIO(data.tobytes()), formats=_FORMATS)
            if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            pixels = np.atleast_3d(np.array(image.convert(mode)))
        except (OSError, ValueError, SyntaxError, EOFError):  # As the specification asks.
            return np.zeros((0, 0, len(mode)), np.uint8)
        return pixels[..., ::-1] if pixel_format == "BGR" else pixels

    return decode
