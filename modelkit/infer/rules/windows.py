"""Convolution, pooling and resizing."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from onnx import TensorProto

from modelkit.errors import plural
from modelkit.infer import dims
from modelkit.infer.call import Call, all_numbers, rule, spell, unknown_sizes
from modelkit.infer.facts import Fact
from modelkit.infer.rules.elementwise import stored
from modelkit.infer.rules.layout import need_sizes
from modelkit.infer.shapes import clash, either
from modelkit.infer.upstream import ask_onnx
from modelkit.protos.types import Shape, Size


class _Window(NamedTuple):
    """How a kernel moves along one axis."""

    size: Size
    reach: Size
    """The kernel's size with its dilation."""
    stride: int
    before: int
    after: int


@rule("Conv ConvInteger QLinearConv")
def conv(call: Call) -> Fact:
    second = 3 if call.operator.name == "QLinearConv" else 1
    x, w = _image_and_kernel(call, second)
    if x is None or w is None:
        return call.result(None)
    _need_channels(call, second, x[1], dims.multiply(w[1], call.attribute("group")))
    if isinstance(w[0], int) and w[0] % call.attribute("group"):
        call.fail(f"cannot share the {w[0]} filters among {call.attribute('group')} groups")
    _need_bias(call, 8 if second == 3 else 2 if call.operator.name == "Conv" else None, w[0])
    return call.result((x[0], w[0], *(_places(call, axis) for axis in _windows(call, x, w[2:]))))


@rule("ConvTranspose")
def conv_transpose(call: Call) -> Fact:
    x, w = _image_and_kernel(call, 1)
    if x is None or w is None:
        return call.result(None)
    _need_channels(call, 1, x[1], w[0])
    filters = dims.multiply(w[1], call.attribute("group"))
    _need_bias(call, 2, filters)
    windows = _windows(call, x, w[2:])
    extras = _numbers(call, "output_padding", len(windows), 0)
    sizes = [_spread(call, *pair) for pair in zip(windows, extras, strict=True)]
    if stated := call.attribute("output_shape"):  # Some exporters include the batch and channels.
        is_whole = len(stated) == len(x)
        sizes = stated[2:] if is_whole else _numbers(call, "output_shape", len(windows), 0)
    need_sizes(call, tuple(sizes))
    return call.result((x[0], filters, *sizes))


@rule("AveragePool LpPool MaxPool")
def pool(call: Call) -> list[Fact]:
    kernel = call.attribute("kernel_shape")
    x = call.shape(0)
    if x is None and kernel:
        x = (None,) * (len(kernel) + 2)
    shape = None
    if x is not None:
        _need_image(call, x)
        windows = _windows(call, x, (None,) * (len(x) - 2))
        shape = (*x[:2], *(_places(call, window) for window in windows))
    return [call.result(shape, output=i) for i in range(len(call.results))]


@rule("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def global_pool(call: Call) -> Fact:
    x = call.shape(0)
    return call.result(None if x is None else x[:2] + (1,) * len(x[2:]))


@rule("MaxUnpool")
def max_unpool(call: Call) -> Fact:
    x = call.shape(0)
    if call.has(2) or x is None:
        return call.result((call.has(2) and call.elements(2)) or unknown_sizes(x))
    _need_image(call, x)
    windows = _windows(call, x, (None,) * (len(x) - 2))
    return call.result((*x[:2], *(_spread(call, window, 0) for window in windows)))


@rule("Resize Upsample")
def resize(call: Call) -> Fact | list[Fact]:
    x = call.shape(0)
    scales, sizes = call.argument("scales", ()), call.argument("sizes", ())
    if "height_scale" in call.attributes:
        scales = (1.0, 1.0, call.attribute("height_scale"), call.attribute("width_scale"))
    if scales == sizes == () or (scales and sizes):
        call.fail("needs either scales or sizes" + ", not both" * bool(scales))
    if x is None and "axes" not in call.attributes:
        x = unknown_sizes(sizes or scales or None)
    if x is None:
        return call.result(None)
    axes = call.axes(call.attribute("axes") or range(len(x)), len(x))
    given = sizes or scales or (None,) * len(axes)
    if len(given) != len(axes):
        wanted = plural(len(axes), "size" if sizes else "scale")
        call.fail(f"needs {wanted} for {call.type(0)}, not {spell(given)}")
    if sizes and call.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        if all_numbers(sizes) and all(isinstance(x[axis], int) and x[axis] for axis in axes):
            return ask_onnx(call)
        given = (None,) * len(axes)
    if not sizes and call.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        given = (None,) * len(axes)  # The standard scales the crop, and runtimes the whole.
    new = list(x)
    for axis, value in zip(axes, given, strict=True):
        new[axis] = value if sizes else _scaled(call, x[axis], value)
    need_sizes(call, tuple(new))
    return call.result(new)


@rule("DepthToSpace SpaceToDepth")
def move_blocks(call: Call) -> Fact:
    call.need_rank(0, 4)
    block = call.attribute("blocksize")
    if block < 1:
        call.fail(f"needs a positive blocksize, not {block}")
    batch, *sizes = call.shape(0) or (None,) * 4
    new = [batch]
    for axis, (size, factor) in enumerate(zip(sizes, (block**2, block, block), strict=True)):
        shrinks = (axis == 0) == (call.operator.name == "DepthToSpace")
        if shrinks and isinstance(size, int) and size % factor:
            call.fail(f"cannot cut {call.type(0)} into blocks: {size} does not divide by {factor}")
        new.append((dims.floor_divide if shrinks else dims.multiply)(size, factor))
    return call.result(new)


def _scaled(call: Call, size: Size, scale: float | None) -> Size:
    if scale is None or size is None:
        return None
    if not 0 < scale < math.inf:
        call.fail(f"needs positive scales, not {scale}")
    numerator, denominator = scale.as_integer_ratio()
    exact = dims.floor_divide(dims.multiply(size, numerator), denominator)
    if isinstance(size, str):
        return exact if denominator <= 64 else None
    # 10 * 0.7 is 7 in float32 and just under it in float64, and runtimes use either.
    return exact if exact == stored(size * scale, TensorProto.FLOAT) // 1 else None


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
        call.fail(f"cannot filter {operands}: its channels are {have}, not {want}")


def _need_bias(call: Call, position: int | None, filters: Size) -> None:
    bias = None if position is None else call.shape(position)
    if position and bias is not None and (len(bias) != 1 or clash(bias[0], filters)):
        call.fail(f"needs a bias of shape {spell([filters])}, not {call.type(position)}")


def _numbers(call: Call, name: str, count: int, least: int, default: Any = ...) -> list[Any]:
    numbers: list[int] = call.attribute(name)
    if not numbers:
        return [least if default is ... else default] * count
    if len(numbers) != count:
        call.fail(
            f"needs {plural(count, 'number')} in {name} for {call.type(0)}, not {spell(numbers)}"
        )
    if min(numbers) < least:
        call.fail(f"needs {name} of at least {least}, not {spell(numbers)}")
    return numbers


def _windows(call: Call, x: Shape, kernel: Shape) -> list[_Window]:
    count = len(kernel)
    stated = _numbers(call, "kernel_shape", count, 1, None)
    if any(map(clash, stated, kernel)):
        call.fail(f"has the kernel_shape {spell(stated)}, but its weights have {spell(kernel)}")
    reaches = [
        dims.add(dims.multiply(dims.subtract(size, 1), dilation), 1)
        for size, dilation in zip(
            map(either, stated, kernel), _numbers(call, "dilations", count, 1), strict=True
        )
    ]
    mode = call.attribute("auto_pad") or "NOTSET"
    if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        call.fail(f"has no auto_pad {mode!r}: use VALID, SAME_UPPER or SAME_LOWER")
    pads = _numbers(call, "pads", 2 * count, 0)
    if mode != "NOTSET" and any(pads):  # The standard forbids both; runtimes pick one.
        x = (None,) * len(x)
    strides = _numbers(call, "strides", count, 1)
    return list(map(_Window, x[2:], reaches, strides, pads[:count], pads[count:]))


def _places(call: Call, window: _Window) -> Size:
    """How many places a window takes along its axis."""
    size, reach, stride, before, after = window
    mode = call.attribute("auto_pad")
    if mode.startswith("SAME"):
        return dims.ceil_divide(size, stride)
    room = dims.subtract(dims.add(size, before + after), reach)
    whole = dims.add(dims.floor_divide(room, stride), 1)
    rounds_up = call.attribute("ceil_mode")
    places = dims.add(dims.ceil_divide(room, stride), 1) if rounds_up else whole
    if dims.at_most(places, 0 if "Conv" in call.operator.name else -1):
        padded = dims.add(size, before + after)
        call.fail(f"cannot fit a window of {reach} in {call.type(0)}: the padded size is {padded}")
    if places == whole and not rounds_up:
        return None if places == 0 else places
    if mode == "VALID" and places != whole:
        return None  # The standard rounds down here, and runtimes up.
    # A last window that would start in the padding is left out. Before opset 22 the standard
    # counted it and runtimes did not, so models declare either size.
    inside = dims.ceil_divide(dims.add(size, before), stride)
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
    return dims.total(
        [dims.multiply(dims.subtract(size, 1), stride), reach, extra - before - after]
    )
