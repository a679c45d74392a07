"""Resizing, sampling on grids, and regions of images."""

from __future__ import annotations

import math

from onnx import TensorProto

from modelkit.errors import plural
from modelkit.infer.call import Call, all_numbers, rule, spell, unknown_sizes
from modelkit.infer.facts import Fact
from modelkit.infer.rules.elementwise import stored
from modelkit.infer.rules.layout import need_sizes
from modelkit.infer.shapes import either
from modelkit.infer.upstream import ask_onnx
from modelkit.ops import dims
from modelkit.protos.types import Size, has_kind


@rule("Resize Upsample")
def resize(call: Call) -> Fact | list[Fact]:
    x = call.shape(0)
    scales, sizes = call.argument("scales", ()), call.argument("sizes", ())
    if "height_scale" in call.attributes:
        scales = (1.0, 1.0, call.attribute("height_scale"), call.attribute("width_scale"))
    if scales == sizes == () or (scales and sizes):
        call.fail(f"needs either scales or sizes{', not both' if scales else ''}")
    for position in range(1, len(call.inputs)):
        if call.operator.inputs[position].name != "roi":
            call.need_rank(position, 1)
    if not all(scale is None or 0 < scale < math.inf for scale in scales or ()):
        call.fail(f"needs positive scales, not {spell(scales or ())}")
    if call.operator.name == "Upsample" and any(s is not None and s < 1 for s in scales or ()):
        call.fail(f"needs scales of at least 1, not {spell(scales or ())}")
    if has_kind(call.type(0), "O") and call.attribute("mode") != "nearest":
        call.fail("cannot interpolate strings; use the mode nearest")
    if x is None and "axes" not in call.attributes:
        x = unknown_sizes(sizes or scales or None)
    if x is None:
        return call.result(None)
    axes = call.axes(call.attribute("axes") or range(len(x)), len(x))
    given = sizes or scales or (None,) * len(axes)
    if len(given) != len(axes):
        wanted = plural(len(axes), "size" if sizes else "scale")
        call.fail(f"needs {wanted} for {call.type(0)}, not {spell(given)}")
    is_cropped = call.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    if is_cropped:
        _need_region(call, len(axes))
    need_sizes(call, sizes or ())
    if (policy := call.attribute("keep_aspect_ratio_policy", "stretch")) != "stretch":
        if sizes == ():
            call.fail(f"needs sizes, not scales, for keep_aspect_ratio_policy={policy}")
        if all_numbers(sizes) and all(isinstance(x[axis], int) and x[axis] for axis in axes):
            return ask_onnx(call)
        given = (None,) * len(axes)
    if not sizes and is_cropped:
        given = (None,) * len(axes)  # The standard scales the crop, and runtimes the whole.
    new = list(x)
    for axis, value in zip(axes, given, strict=True):
        new[axis] = value if sizes else _scaled(call, x[axis], value)
    if 0 in x and all(isinstance(size, int) and size for size in new):
        call.fail(f"cannot fill {spell(new)} from the empty {call.type(0)}")
    return call.result(new)


def _scaled(call: Call, size: Size, scale: float | None) -> Size:
    if scale is None or size is None:
        return None
    numerator, denominator = scale.as_integer_ratio()
    exact = dims.floor_divide(dims.multiply(size, numerator), denominator)
    if isinstance(size, str):
        return exact if denominator <= 64 else None
    # 10 * 0.7 is 7 in float32 and just under it in float64, and runtimes use either.
    return exact if exact == stored(size * scale, TensorProto.FLOAT) // 1 else None


def _need_region(call: Call, axes: int) -> None:
    if not call.has(1):
        call.fail("needs a roi for tf_crop_and_resize")
    call.need_shape(1, [2 * axes], "a start and an end for each axis")


@rule("GridSample")
def grid_sample(call: Call) -> Fact:
    if call.operator.since < 20:
        call.need_rank(0, 4)
    call.need_axes(0, 3)
    call.need_axes(1, 3)
    x = call.shape(0) or unknown_sizes(call.shape(1))
    if x is None:
        return call.result(None)
    count = len(x) - 2
    meaning = f"a point in {call.type(0)} for each place of the output"
    call.need_shape(1, (x[0], *[None] * count, count), meaning)
    grid = call.sizes(1, len(x))
    return call.result((either(x[0], grid[0]), x[1], *grid[1:-1]))


@rule("AffineGrid")
def affine_grid(call: Call) -> Fact:
    call.need_rank(0, 3)
    call.need_rank(1, 1)
    call.need_values(1, 0)
    size = call.elements(1)
    if size is None:
        return call.result(None)
    if len(size) not in (4, 5):
        call.fail(f"needs the size [N,C,H,W] or [N,C,D,H,W], not {spell(size)}")
    count = len(size) - 2
    call.need_shape(0, (size[0], count, count + 1), f"a matrix for each image of {spell(size)}")
    return call.result((either(size[0], call.sizes(0, 3)[0]), *size[2:], count))


@rule("RoiAlign")
def roi_align(call: Call) -> Fact:
    batch, channels, *_ = call.sizes(0, 4)
    call.need_shape(1, (None, 4), "two corners for each region")
    regions = call.sizes(1, 2)[0]
    call.need_shape(2, [regions], "one for each region")
    call.need_values(2, 0, dims.subtract(batch, 1), f"an image of {call.type(0)}")
    call.bounded("sampling_ratio", 0)
    bins = call.bounded("output_height", 1), call.bounded("output_width", 1)
    return call.result((either(regions, call.sizes(2, 1)[0]), channels, *bins))


@rule("MaxRoiPool")
def max_roi_pool(call: Call) -> Fact:
    call.need_shape(1, (None, 5), "an image and two corners for each region")
    bins = call.attribute("pooled_shape")
    if len(bins) != 2 or min(bins) < 1:
        call.fail(f"needs pooled_shape to be a positive height and width, not {spell(bins)}")
    return call.result((call.sizes(1, 2)[0], call.sizes(0, 4)[1], *bins))


@rule("NonMaxSuppression")
def non_max_suppression(call: Call) -> Fact:
    call.need_shape(0, (None, None, 4), "batches, boxes, coordinates")
    batches, boxes, _ = call.sizes(0, 3)
    call.need_shape(1, (batches, None, boxes), "batches, classes, boxes")
    call.need_scalar(2, 3, 4)
    call.need_values(3, 0, 1)
    call.bounded("center_point_box", 0, 1)
    return call.result((None, 3))
