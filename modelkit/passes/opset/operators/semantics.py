"""Adapters for operators whose meaning changed, which their signatures do not show."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto

from modelkit.builder.value import Value
from modelkit.graph.queries import producer
from modelkit.passes.opset.adapter import Rewrite, Unconvertible, down, up
from modelkit.passes.opset.operators.arguments import spread, to_input
from modelkit.passes.opset.operators.formulas import OLD_HAMMING
from modelkit.protos.elements import DTYPES, Array, bit_width
from modelkit.protos.types import UNKNOWN, OptionalType, TensorType, has_kind

_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
_POOLS = ("AveragePool", "LpPool", "MaxPool")


@up(13, *_SOFTMAXES)
def flatten_for_softmax(call: Rewrite) -> Value | None:
    """Before opset 13, all axes from `axis` onwards are normalised together."""
    x, axis = call.input(0), call.get("axis")
    if _is_last_that_counts(call, axis):
        return None
    call.set("axis", -1)
    [rows] = call.itself(x.Flatten(axis=axis))
    return call.reshape(rows, x.Shape())


@down(13, *_SOFTMAXES)
def move_the_axis_last(call: Rewrite) -> Value | None:
    axis = call.get("axis")
    if _is_last_that_counts(call, axis):
        return None
    swap = list(range(call.rank(0)))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    call.set("axis", len(swap) - 1)
    [result] = call.itself(call.input(0).Transpose(perm=swap))
    return result.Transpose(perm=swap)


def _is_last_that_counts(call: Rewrite, axis: int) -> bool:
    shape = call.shape(0)
    if shape is None or axis == len(shape):
        return axis == -1
    return all(size == 1 for size in shape[axis:][1:])


@up(22, *_POOLS)
@down(22, *_POOLS)
def mind_windows_in_the_padding(call: Rewrite) -> None:
    """From opset 22, `ceil_mode` leaves out a window that would start in the padding at the end."""
    if not call.get("ceil_mode") or call.get("auto_pad").startswith("SAME"):
        return
    kernel = call.get("kernel_shape")
    count = len(kernel)
    strides, dilations = (call.get(name) or [1] * count for name in ("strides", "dilations"))
    pads = call.get("pads") or [0] * 2 * count
    sizes = (call.shape(0) or [None] * (count + 2))[2:]
    differs = needs_ceil = False
    for size, width, stride, dilation, before, after in zip(
        sizes, kernel, strides, dilations, pads, pads[count:], strict=False
    ):
        reach = dilation * (width - 1) + 1
        if isinstance(size, int):
            room = size + before + after - reach
            is_left_out = -(-room // stride) * stride >= size + before
            differs |= is_left_out
            needs_ceil |= room // stride != -(-room // stride) - is_left_out
        else:
            differs |= after + stride > reach
            needs_ceil = True
    if differs and (needs_ceil or call.old.since < 22):
        raise Unconvertible(
            "with ceil_mode, a window may start in the padding, which opset 22 changed"
        )
    if differs:
        call.drop("ceil_mode")


@up(24, "Cast", "CastLike")
@down(24, "Cast", "CastLike")
def keep_what_infinity_becomes(call: Rewrite) -> None:
    """A saturating cast to a FNUZ type made infinity NaN. From opset 24 it gives the largest."""
    call.drop("round_mode")
    like = call.type(1)
    to = like.element if isinstance(like, TensorType) else call.get("to")
    if to not in (TensorProto.FLOAT8E4M3FNUZ, TensorProto.FLOAT8E5M2FNUZ):
        return
    if call.get("saturate") and not has_kind(call.type(0), "biu"):
        wide = TensorProto.DOUBLE if call.element(0) == TensorProto.DOUBLE else TensorProto.FLOAT
        x = call.cast(call.input(0), wide)
        large = call.constant(math.nan if call.old.since < 24 else 2.0**16, DTYPES[wide])
        signed = x.Sign().Mul(large)
        call.set_input(0, call.op.Where(x.IsInf(), signed, x))


@down(28, "Mod")
def require_integers_for_floor(call: Rewrite) -> None:
    if not call.get("fmod") and not has_kind(TensorType(call.element(0)), "iu"):
        raise Unconvertible("fmod=0 on floats needs opset 28")


@down(28, "BitShift")
def zero_long_shifts(call: Rewrite) -> Value | None:
    """Shifting by the whole width or more was undefined, and from opset 28 gives 0."""
    width, amounts = bit_width(call.element(0)), call.known(1)
    if amounts is not None and max(amounts, default=0) < width:
        return None
    [shifted] = call.itself()
    is_short = call.cast(call.input(1), TensorProto.FLOAT).Less(_float(call, width))
    with call.at(14):
        return shifted.Mul(call.cast(is_short, call.element(0)))


def _float(call: Rewrite, value: float) -> Value:
    return call.constant(value, np.float32)


@down(11, "Gather")
def count_indices_from_the_front(call: Rewrite) -> None:
    """Negative indices came with opset 11. Runtimes take them before, so unknown ones may stay."""
    indices, shape = call.known(1), [n for n in call.shape(1) or () if isinstance(n, int)]
    if indices and min(indices) < 0:
        size = call.cast(call.size(0, call.get("axis")).Squeeze([0]), call.element(1))
        is_negative = call.constant(np.less(indices, 0).reshape(shape), DTYPES[call.element(1)])
        call.set_input(1, call.input(1).Add(is_negative.Mul(size)))


@down(18, "ScatterElements")
def keep_the_last_of_rising_updates(call: Rewrite) -> None:
    """Assignment finds the last write to each place so. Older runtimes take updates in order."""
    zeros, rising = (producer(call.input(i)._slot, op) for i, op in ((0, "Expand"), (2, "Range")))
    ends = [*zeros.inputs[:1], *rising.inputs[::2]] if zeros and rising else []
    if call.get("reduction") == "max" and [x and x.fact.values for x in ends] == [(0,), (0,), (1,)]:
        call.drop("reduction")


@down(11, "ScatterElements")
def to_scatter(call: Rewrite) -> None:
    count_indices_from_the_front(call)
    call.rename("Scatter")


@up(11, "Scatter")
def to_scatter_elements(call: Rewrite) -> None:
    call.rename("ScatterElements")


@down(13, "Clip")
def keep_min_below_max(call: Rewrite) -> None:
    """Only from opset 13 is it said that `max` wins."""
    low, high = call.known(1), call.known(2)
    if low and high:
        call.set_input(1, call.input(2 if low > high else 1))
    elif call.has(1) and call.has(2):
        call.set_input(1, call.input(1).Min(call.input(2)))


@down(14, "Add", "Sub", "Mul", "Div")
def widen_small_integers(call: Rewrite) -> Value | None:
    """Casting back drops the high bits, which is how these types overflow."""
    if not has_kind(call.type(0), "iu") or bit_width(call.element(0)) >= 32:
        return None
    wide = (call.cast(call.input(position), TensorProto.INT32) for position in (0, 1))
    return call.cast(call.itself(*wide)[0], call.element(0))


@down(29, "Gemm")
def require_matrices(call: Rewrite) -> None:
    if len(call.shape(0) or ()) != 2:
        raise Unconvertible("a batch of matrices needs opset 29")  # So it is lowered.
    if not call.get("beta"):
        call.set_input(2, None)


@down(11, "Gemm")
def give_a_bias(call: Rewrite) -> None:
    if not call.has(2):
        call.set_input(2, call.like(0, 0))


@up(29, "HammingWindow")
def name_the_old_coefficients(call: Rewrite) -> None:
    for name, value in OLD_HAMMING.items():
        call.set(name, value)


@down(29, "HammingWindow")
def require_the_old_coefficients(call: Rewrite) -> None:
    if any(call.pop(name) != float(np.float32(value)) for name, value in OLD_HAMMING.items()):
        raise Unconvertible("these coefficients need opset 29")


@down(14, "RNN", "GRU", "LSTM")
def put_time_first(call: Rewrite) -> list[Value | None] | None:
    if not call.pop("layout"):
        return None
    for position in filter(call.has, (0, 5, 6)):
        call.set_input(position, call.input(position).Transpose(perm=[1, 0, 2]))
    return [
        None if y is None else y.Transpose(perm=[1, 0, 2] if position else [2, 0, 1, 3])
        for position, y in enumerate(call.itself())
    ]


@down(18, "OptionalHasElement", "OptionalGetElement")
def answer_for_plain_values(call: Rewrite) -> Value | None:
    if call.has(0) and (isinstance(call.type(0), OptionalType) or call.type(0) is UNKNOWN):
        return None
    if call.old.name == "OptionalGetElement":
        return call.input(0)
    return call.constant(call.has(0), np.bool_)


@down(11, "If")
def require_branches_of_one_shape(call: Rewrite) -> None:
    """Also where the condition is known, since onnx checks the branch that never runs."""
    branches = ([output.slot.fact for output in body.outputs] for body in call.node.bodies)
    for first, *others in zip(*branches, strict=False):
        shape = first.type.shape if isinstance(first.type, TensorType) else None
        if shape is None or None in shape or any(other.type != first.type for other in others):
            raise Unconvertible("branches that may differ in shape need opset 11")


@down(11, "Scan")
def require_axes_from_the_front(call: Rewrite) -> None:
    if min([0, *(call.get("scan_input_axes") or ()), *(call.get("scan_output_axes") or ())]) < 0:
        raise Unconvertible("negative axes need opset 11")


@up(9, "Scan")
@down(9, "Scan")
def refuse_the_batch_axis(call: Rewrite) -> None:
    raise Unconvertible("it lost its batch axis in opset 9")


@down(8, "Max", "Mean", "Min", "Sum")
def require_equal_shapes(call: Rewrite) -> None:
    shape, *others = map(call.shape, range(len(call.node.inputs)))
    if any(shape is None or None in shape or other != shape for other in others):
        raise Unconvertible("broadcasting needs opset 8")


# Adapters for the operators that sample images: Resize, Upsample, GridSample and RoiAlign.

_MODE = "coordinate_transformation_mode"
_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}


@up(9, "Upsample")
def scales_to_input(call: Rewrite) -> None:
    to_input(call, "scales", 1)


@down(9, "Upsample")
def scales_to_attribute(call: Rewrite) -> None:
    call.set("scales", call.values(1), AttributeProto.FLOATS)
    call.set_input(1, None)


@up(10, "Upsample")
def upsample_to_resize(call: Rewrite) -> Value | None:
    if call.target == 10:
        call.rename("Resize")
        return None
    return _resize(call, call.input(0), call.input(1), "floor")


@down(10, "Resize")
def resize_to_upsample(call: Rewrite) -> None:
    if min(call.values(1), default=1) < 1:
        raise Unconvertible("making an image smaller needs opset 10")
    call.rename("Upsample")


@up(11, "Resize")
def name_the_old_sampling(call: Rewrite) -> Value:
    """Resize-10 takes the nearest pixel by rounding down where it enlarges, and up elsewhere."""
    x, scales, known = call.input(0), call.input(1), call.known(1)
    if call.get("mode") != "nearest" or (known and min(known) >= 1):
        return _resize(call, x, scales, "floor")
    if known and max(known) <= 1:
        return _resize(call, x, scales, "ceil")
    one = call.constant([1], np.float32)
    smaller = _resize(call, x, scales.Min(one), "ceil")
    larger = scales.Max(one)
    sizes = zip(known or (), call.shape(0) or (), strict=False)
    if any(scale >= 2 or (isinstance(n, int) and n * scale > n + 1) for scale, n in sizes):
        return _resize(call, smaller, larger, "floor")
    # onnxruntime copies an input whose shape stays, though a scale of 1.1 moves its elements.
    # So where the first step shrinks it, the second doubles a new axis as well.
    shrinks = scales.ReduceMin().Less(one)
    larger = call.op.Concat(one.Add(call.cast(shrinks, TensorProto.FLOAT)), larger, axis=0)
    return _resize(call, smaller.Unsqueeze([0]), larger, "floor").Gather(0)


def _resize(call: Rewrite, x: Value, scales: Value, rounding: str) -> Value:
    mode = _GRID_MODES.get(call.get("mode"), call.get("mode"))
    options: dict[str, Any] = {_MODE: "asymmetric"}
    if mode == "nearest":
        options["nearest_mode"] = rounding
    return x.Resize(None, scales, mode=mode, **options)


@down(11, "Resize")
def require_the_old_sampling(call: Rewrite) -> None:
    mode, rounding = call.get("mode"), call.pop("nearest_mode")
    if call.pop(_MODE) != "asymmetric" or mode == "cubic" or _is_used(call, 3):
        raise Unconvertible(
            "before opset 11 it is nearest or linear, asymmetric, and takes only scales"
        )
    scales = call.values(2) if mode == "nearest" else []
    if any(scale != 1 and rounding != ("floor" if scale > 1 else "ceil") for scale in scales):
        raise Unconvertible(f"nearest_mode={rounding} needs opset 11")
    for name in ("cubic_coeff_a", "exclude_outside", "extrapolation_value"):
        call.drop(name)
    call.keep_inputs(0, 2)


@up(13, "Resize")
def omit_empty_inputs(call: Rewrite) -> None:
    if call.get(_MODE) == "tf_half_pixel_for_nn":
        raise Unconvertible("tf_half_pixel_for_nn was removed in opset 13")
    call.set_input(2 if _is_used(call, 3) else 3, None)
    if not _is_used(call, 1):
        call.set_input(1, None)


@down(13, "Resize")
def give_empty_inputs(call: Rewrite) -> None:
    for position in (1, 2):
        if not call.has(position):
            call.set_input(position, call.constant([], np.float32))


@down(18, "Resize")
def resize_every_axis(call: Rewrite) -> None:
    if call.get("mode") == "nearest":
        call.drop("antialias")
    if not _is_used(call, 3):
        call.drop("keep_aspect_ratio_policy")
    if (listed := call.pop("axes")) is None:
        return
    rank = call.rank(0)
    axes = [axis % rank for axis in listed]
    if _is_used(call, 1):
        whole = np.repeat([0, 1], rank).astype(DTYPES[call.element(1)])
        _fill(call, 1, whole, axes + [rank + axis for axis in axes])
    if _is_used(call, 3):
        shape = call.input(0).Shape()
        call.set_input(3, spread(call, call.input(3), shape, axes, rank))
    else:
        _fill(call, 2, np.ones(rank, np.float32), axes)


def _fill(call: Rewrite, position: int, defaults: Array, places: list[int]) -> None:
    if call.known(position) is None:
        others = call.constant(defaults, defaults.dtype)
        call.set_input(position, spread(call, call.input(position), others, places, len(defaults)))
    else:
        defaults[places] = call.values(position)
        call.set_input(position, call.constant(defaults, defaults.dtype))


def _is_used(call: Rewrite, position: int) -> bool:
    return call.has(position) and call.known(position) != []


@up(20, "GridSample")
def use_new_mode_names(call: Rewrite) -> None:
    call.set("mode", _GRID_MODES.get(call.get("mode"), call.get("mode")))


@down(20, "GridSample")
def use_old_mode_names(call: Rewrite) -> None:
    if call.rank(1 if call.shape(0) is None else 0) != 4:
        raise Unconvertible("before opset 20 it samples only in two dimensions")
    old_names = {new: old for old, new in _GRID_MODES.items()}
    call.set("mode", old_names.get(call.get("mode"), call.get("mode")))


@up(16, "RoiAlign")
def name_the_old_coordinates(call: Rewrite) -> None:
    call.set(_MODE, "output_half_pixel")


@down(16, "RoiAlign")
def require_the_old_coordinates(call: Rewrite) -> None:
    if call.pop(_MODE) != "output_half_pixel":
        raise Unconvertible("half_pixel coordinates need opset 16")
