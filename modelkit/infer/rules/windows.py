"""Operators on images: convolution, pooling, resizing and sampling."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from onnx import TensorProto

from modelkit.errors import plural
from modelkit.infer.call import Call, all_numbers, format_sizes, may_match, rule, unknown_sizes
from modelkit.infer.facts import Fact, clash, either
from modelkit.infer.rules.elementwise import stored
from modelkit.infer.rules.layout import need_sizes
from modelkit.infer.upstream import ask_onnx
from modelkit.ops import dims, geometry
from modelkit.protos.types import Shape, Size, has_kind


class _Window(NamedTuple):
    """How a kernel moves along one axis."""

    size: Size
    reach: Size
    """The kernel's size with its dilation."""
    stride: int
    before: int
    after: int


@rule("Conv")
def conv(call: Call) -> Fact:
    return call.result(convolved(call, 1, 2))


def convolved(call: Call, weights: int, bias: int | None) -> Shape | None:
    """The shape of a convolution whose weights and bias are the inputs at these positions."""
    x, w = _image_and_kernel(call, weights)
    if x is None or w is None:
        return None
    _need_channels(call, weights, x[1], dims.multiply(w[1], call.attribute("group")))
    call.need_multiple(w[0], call.attribute("group"), "filter", "groups")
    if bias is not None:
        _need_bias(call, bias, w[0])
    return (x[0], w[0], *(_places(call, axis) for axis in _windows(call, x, w[2:])))


@rule("DeformConv")
def deform_conv(call: Call) -> Fact:
    groups, y = call.bounded("offset_group", 1), convolved(call, 1, 3)
    if y is not None:
        x, w = (call.sizes(position, len(y)) for position in (0, 1))
        call.need_multiple(x[1], groups, "channel", "offset groups")
        taps = dims.product((groups, *w[2:]))
        offsets = (y[0], dims.multiply(taps, len(y) - 2), *y[2:])
        call.need_shape(2, offsets, "a shift along each axis, for each tap at each place")
        call.need_shape(4, (y[0], taps, *y[2:]), "a value for each tap at each place")
    return call.result(y)


@rule("Col2Im")
def col2im(call: Call) -> Fact:
    batch, depth, places = call.sizes(0, 3)
    call.need_rank(1, 1)
    call.need_rank(2, 1)
    call.need_alike(2, 1)
    call.need_values(1, 0)
    call.need_values(2, 1)
    image = call.elements(1) or unknown_sizes(call.elements(2))
    if image is None:
        return call.result(None)
    if not image:
        call.fail("needs an image of at least one axis")
    block = call.elements(2) or (None,) * len(image)
    call.need_multiple(depth, dims.product(block), "row", "places of a block")
    windows = _windows(call, (None, None, *image), block)
    count = dims.product(_places(call, window) for window in windows)
    if clash(count, places):
        call.fail(
            f"fits {count} blocks of {format_sizes(block)} in {format_sizes(image)}, not {places}"
        )
    return call.result((batch, dims.floor_divide(depth, dims.product(block)), *image))


@rule("ConvTranspose")
def conv_transpose(call: Call) -> Fact:
    x, w = _image_and_kernel(call, 1)
    if x is None or w is None:
        return call.result(None)
    _need_channels(call, 1, x[1], w[0])
    call.need_multiple(either(x[1], w[0]), call.attribute("group"), "channel", "groups")
    filters = dims.multiply(w[1], call.attribute("group"))
    _need_bias(call, 2, filters)
    windows = _windows(call, x, w[2:])
    extras = _numbers(call, "output_padding", len(windows), 0)
    sizes = [_spread(call, *pair) for pair in zip(windows, extras, strict=True)]
    if stated := call.attribute("output_shape"):  # Some exporters include the batch and channels.
        is_whole = len(stated) == len(x) and may_match(stated[:2], (x[0], filters))
        sizes = stated[2:] if is_whole else _numbers(call, "output_shape", len(windows), 0)
    need_sizes(call, tuple(sizes))
    return call.result((x[0], filters, *sizes))


@rule("AveragePool LpPool MaxPool")
def pool(call: Call) -> list[Fact]:
    _need_positive_power(call)
    call.bounded("storage_order", 0, 1)
    kernel = call.attribute("kernel_shape")
    if not kernel:
        call.fail("needs a kernel_shape")
    x = call.shape(0)
    if x is None:
        x = (None,) * (len(kernel) + 2)
    _need_image(call, x)
    windows = _windows(call, x, (None,) * (len(x) - 2))
    shape = (*x[:2], *(_places(call, window) for window in windows))
    return [call.result(shape, output=i) for i in range(len(call.results))]


@rule("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def global_pool(call: Call) -> Fact:
    _need_positive_power(call)
    call.need_axes(0, 2)
    x = call.shape(0)
    return call.result(None if x is None else x[:2] + (1,) * len(x[2:]))


@rule("MaxUnpool")
def max_unpool(call: Call) -> Fact:
    x = call.shape(0)
    call.need_alike(1, 0)
    call.need_rank(2, 1)
    if x is None:
        return call.result(call.elements(2))
    _need_image(call, x)
    windows = _windows(call, x, (None,) * (len(x) - 2))
    y = (*x[:2], *(_spread(call, window, 0) for window in windows))
    if call.has(2):
        call.need_shape(2, [len(x)], f"a size for each axis of {call.type(0)}")
        y = call.elements(2) or (None,) * len(x)
        if not may_match(x[:2], y[:2]):
            call.fail(
                f"keeps the batch and channels of {call.type(0)}, so cannot give {format_sizes(y)}"
            )
    need_sizes(call, y)
    call.need_values(1, 0, dims.subtract(dims.product(y), 1), f"a place in {format_sizes(y)}")
    return call.result(y)


def _image_and_kernel(call: Call, second: int) -> tuple[Shape | None, Shape | None]:
    x, w = call.shape(0), call.shape(second)
    if call.attribute("group") < 1:
        call.fail(f"needs at least one group, not {call.attribute('group')}")
    if x is not None and w is not None and len(x) != len(w):
        call.fail(f"cannot filter {call.type(0)} with {call.type(second)}: the ranks differ")
    x, w = unknown_sizes(w) if x is None else x, unknown_sizes(x) if w is None else w
    if x is not None:
        _need_image(call, x)
    return x, w


def _need_image(call: Call, x: Shape) -> None:
    if len(x) < 3:
        call.fail(f"needs a batch, channels and at least one more axis, not {call.type(0)}")


def _need_channels(call: Call, second: int, have: Size, want: Size) -> None:
    if clash(have, want):
        operands = f"{call.type(0)} with {call.type(second)}"
        groups = f" in {count} groups" if (count := call.attribute("group")) != 1 else ""
        call.fail(f"cannot filter {operands}{groups}: its channels are {have}, not {want}")


def _need_bias(call: Call, position: int, filters: Size) -> None:
    if not may_match(call.shape(position), [filters]):
        call.fail(f"needs a bias of shape {format_sizes([filters])}, not {call.type(position)}")


def _need_positive_power(call: Call) -> None:
    if not call.attribute("p", 1) > 0:
        call.fail(f"needs a positive p, not {call.attribute('p')}")


def _numbers(call: Call, name: str, count: int, least: int, default: Any = ...) -> list[Any]:
    numbers: list[int] = call.attribute(name)
    if name not in call.attributes:
        return [least if default is ... else default] * count
    if len(numbers) != count:
        call.fail(
            f"needs {plural(count, 'number')} in {name} for {call.type(0)}, "
            f"not {format_sizes(numbers)}"
        )
    if min(numbers) < least:
        call.fail(f"needs {name} of at least {least}, not {format_sizes(numbers)}")
    return numbers


def _windows(call: Call, x: Shape, kernel: Shape) -> list[_Window]:
    count = len(kernel)
    if 0 in kernel:
        call.fail(f"cannot use the empty kernel {format_sizes(kernel)}")
    stated = _numbers(call, "kernel_shape", count, 1, None)
    if any(map(clash, stated, kernel)):
        call.fail(
            f"has the kernel_shape {format_sizes(stated)}, "
            f"but its weights have {format_sizes(kernel)}"
        )
    reaches = [
        geometry.reach(size, dilation)
        for size, dilation in zip(
            map(either, stated, kernel), _numbers(call, "dilations", count, 1), strict=True
        )
    ]
    pads = _numbers(call, "pads", 2 * count, 0)
    mode, is_pool = call.attribute("auto_pad", ""), "Conv" not in call.operator.name
    if fault := geometry.padding_fault(call.attribute("pads"), mode, is_pool=is_pool):
        call.fail(fault)
    strides = _numbers(call, "strides", count, 1)
    return list(map(_Window, x[2:], reaches, strides, pads[:count], pads[count:]))


def _places(call: Call, window: _Window) -> Size:
    """How many places a window takes along its axis."""
    size, reach, stride, before, after = window
    mode = call.attribute("auto_pad", "")
    if mode.startswith("SAME"):
        return dims.ceil_divide(size, stride)
    padded, rounds_up = dims.add(size, before + after), call.attribute("ceil_mode")
    whole = geometry.window_count(padded, reach, stride)
    places = geometry.window_count(padded, reach, stride, rounds_up=rounds_up)
    if dims.at_most(places, -1 if "Pool" in call.operator.name else 0):
        call.fail(f"cannot fit a window of {reach} in {call.type(0)}: the padded size is {padded}")
    if places == whole and not rounds_up:
        return None if places == 0 else places
    if mode == "VALID" and places != whole:
        return None  # The standard rounds down here, and runtimes up.
    # A last window that would start in the padding is left out. Before opset 22 the standard
    # counted it and runtimes did not, so models declare either size.
    inside = geometry.starts_inside(size, before, stride)
    if dims.at_most(places, inside):
        return places
    is_settled = call.operator.since >= 22 and dims.at_most(dims.subtract(places, 1), inside)
    return dims.minimum(places, inside) if is_settled else None


def _spread(call: Call, window: _Window, extra: int) -> Size:
    """The size that a transposed window spreads its axis to."""
    size, reach, stride, before, after = window
    if call.attribute("auto_pad", "").startswith("SAME"):
        # Runtimes differ where this would take negative padding, or output_padding.
        return dims.multiply(size, stride) if dims.at_most(stride, reach) and not extra else None
    return dims.add(geometry.extent(size, reach, stride), extra - before - after)


# Resizing, sampling on grids, and regions of images.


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
        call.fail(f"needs positive scales, not {format_sizes(scales or ())}")
    if call.operator.name == "Upsample" and any(s is not None and s < 1 for s in scales or ()):
        call.fail(f"needs scales of at least 1, not {format_sizes(scales or ())}")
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
        call.fail(f"needs {wanted} for {call.type(0)}, not {format_sizes(given)}")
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
        call.fail(f"cannot fill {format_sizes(new)} from the empty {call.type(0)}")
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
        call.fail(f"needs the size [N,C,H,W] or [N,C,D,H,W], not {format_sizes(size)}")
    count = len(size) - 2
    call.need_shape(
        0, (size[0], count, count + 1), f"a matrix for each image of {format_sizes(size)}"
    )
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
        call.fail(f"needs pooled_shape to be a positive height and width, not {format_sizes(bins)}")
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
