"""Adapters for operators whose meaning changed, which their signatures do not always show."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from modelkit.infer import dims
from modelkit.protos.elements import DTYPES, bit_width
from modelkit.protos.types import UNKNOWN, OptionalType, TensorType, has_kind
from modelkit.transform.opset.rewrite import Refusal, Rewrite, down, up

_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
_POOLS = ("AveragePool", "LpPool", "MaxPool")
_OLD_HAMMING = {"alpha": 25 / 46, "beta": 21 / 46}


@up(13, *_SOFTMAXES)
def flatten_for_softmax(call: Rewrite) -> str | None:
    """Before opset 13, all axes from `axis` onwards are normalised together."""
    x, axis = call.input(0), call.get("axis")
    if _is_last_that_counts(call, axis):
        return None
    call.set("axis", -1)
    return call.reshape_like(call.emit_itself(call.emit("Flatten", x, axis=axis))[0], x)


@down(13, *_SOFTMAXES)
def move_the_axis_last(call: Rewrite) -> str | None:
    axis = call.get("axis")
    if _is_last_that_counts(call, axis):
        return None
    swap = list(range(call.rank(0)))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    call.set("axis", len(swap) - 1)
    [result] = call.emit_itself(call.emit("Transpose", call.input(0), perm=swap))
    return call.emit("Transpose", result, perm=swap)


def _is_last_that_counts(call: Rewrite, axis: int) -> bool:
    shape = call.shape(0)
    return axis == -1 or (shape is not None and all(size == 1 for size in shape[axis:][1:]))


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
        raise Refusal("with ceil_mode, a window may start in the padding, which opset 22 changed")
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
        signed = call.emit("Mul", call.emit("Sign", x), large)
        call.set_input(0, call.emit("Where", call.emit("IsInf", x), signed, x))


@down(28, "Mod")
def require_integers_for_floor(call: Rewrite) -> None:
    if not call.get("fmod") and not has_kind(TensorType(call.element(0)), "iu"):
        raise Refusal("fmod=0 on floats needs opset 28")


@down(28, "BitShift")
def zero_long_shifts(call: Rewrite) -> str | None:
    """Shifting by the whole width or more was undefined, and from opset 28 gives 0."""
    width, amounts = bit_width(call.element(0)), call.known(1)
    if amounts is not None and max(amounts, default=0) < width:
        return None
    [shifted] = call.emit_itself()
    is_short = call.emit("Less", call.cast(call.input(1), TensorProto.FLOAT), _float(call, width))
    return call.emit("Mul", shifted, call.cast(is_short, call.element(0)), opset=14)


def _float(call: Rewrite, value: float) -> str:
    return call.constant(value, np.float32)


@down(14, "Add", "Sub", "Mul", "Div")
def widen_small_integers(call: Rewrite) -> str | None:
    """Casting back drops the high bits, which is how these types overflow."""
    if not has_kind(call.type(0), "iu") or bit_width(call.element(0)) >= 32:
        return None
    wide = (call.cast(call.input(position), TensorProto.INT32) for position in (0, 1))
    return call.cast(call.emit_itself(*wide)[0], call.element(0))


@down(29, "Gemm")
def multiply_batches(call: Rewrite) -> str | None:
    if not call.get("beta"):
        call.set_input(2, "")
    if len(call.shape(0) or ()) == 2:
        return None
    a, b = call.input(0), call.input(1)
    if call.get("transA") and (rank := call.rank(0)) > 1:
        a = call.emit("Transpose", a, perm=[*range(rank - 2), rank - 1, rank - 2])
    terms = [call.emit("MatMul", a, call.emit("Transpose", b) if call.get("transB") else b)]
    terms += filter(None, [call.input(2)])
    for position, factor in enumerate((call.get("alpha"), call.get("beta"))[: len(terms)]):
        if factor != 1 and not has_kind(call.type(0), "f"):
            raise Refusal("scaling a batch of integer matrices needs opset 29")
        if factor != 1:
            terms[position] = call.emit("Mul", terms[position], call.like(factor, 0))
    return call.emit("Add", *terms) if len(terms) == 2 else terms[0]


@down(11, "Gemm")
def give_a_bias(call: Rewrite) -> None:
    if not call.input(2):
        call.set_input(2, call.like(0, 0))


@up(29, "HammingWindow")
def name_the_old_coefficients(call: Rewrite) -> None:
    for name, value in _OLD_HAMMING.items():
        call.set(name, value)


@down(29, "HammingWindow")
def require_the_old_coefficients(call: Rewrite) -> None:
    if any(call.pop(name) != float(np.float32(value)) for name, value in _OLD_HAMMING.items()):
        raise Refusal("these coefficients need opset 29")


@down(29, "MeanVarianceNormalization")
def avoid_the_old_variance(call: Rewrite) -> None:
    raise Refusal("before opset 29 its variance loses precision")  # So its body is used.


@up(24, "Attention")
@down(24, "Attention")
def give_the_mask_its_full_length(call: Rewrite) -> None:
    """A mask that is shorter than the keys was broadcast. From opset 24 it is padded."""
    mask, shape = call.input(3), call.shape(3)
    if not mask or shape == ():
        return
    lengths = [(call.shape(i) or (None, None))[-2] for i in (1, 4) if call.input(i)]
    last = shape[-1] if shape else None
    is_upgrade = call.old.since < 24
    if (last and last == dims.total(lengths)) or (
        is_upgrade and isinstance(last, int) and last > 1
    ):
        return
    total = call.size(1, -2)
    if call.input(4):
        total = call.emit("Add", total, call.size(4, -2))
    if is_upgrade:
        call.set_input(3, call.emit("Expand", mask, total))
        return
    missing = call.emit("Sub", total, call.size(3, -1))
    pads = call.emit("Concat", [0] * (2 * call.rank(3) - 1), missing, axis=0)
    value = call.like(-math.inf if has_kind(call.type(3), "f") else 0, 3)
    call.set_input(3, call.emit("Pad", mask, pads, value))


@up(14, "BatchNormalization")
def refuse_training(call: Rewrite) -> None:
    if any(call.node.output[1:]):
        raise Refusal("its outputs for training changed in opset 14")


@down(14, "RNN", "GRU", "LSTM")
def put_time_first(call: Rewrite) -> list[str] | None:
    if not call.pop("layout"):
        return None
    for position in filter(call.input, (0, 5, 6)):
        call.set_input(position, call.emit("Transpose", call.input(position), perm=[1, 0, 2]))
    return [
        name and call.emit("Transpose", name, perm=[1, 0, 2] if position else [2, 0, 1, 3])
        for position, name in enumerate(call.emit_itself())
    ]


@down(13, "QuantizeLinear", "DequantizeLinear")
def require_one_scale(call: Rewrite) -> None:
    if call.rank(1) and call.shape(1) != (1,):
        raise Refusal("a scale for each index of an axis needs opset 13")
    call.drop("axis")


@down(21, "QuantizeLinear")
def give_the_type_by_a_zero_point(call: Rewrite) -> None:
    element = call.pop("output_dtype")
    if element not in (0, TensorProto.UINT8) and not call.input(2):
        zero = call.constant(0, DTYPES[element])
        if call.shape(1) != ():
            zero = call.emit("Expand", zero, call.emit("Shape", call.input(1)))
        call.set_input(2, zero)


@down(23, "QuantizeLinear", "DequantizeLinear")
def drop_the_type_of_the_scale(call: Rewrite) -> None:
    name = "precision" if call.old.name == "QuantizeLinear" else "output_dtype"
    if call.get(name) and call.get(name) == call.element(1):
        call.drop(name)


@down(18, "OptionalHasElement", "OptionalGetElement")
def answer_for_plain_values(call: Rewrite) -> str | None:
    if call.input(0) and (isinstance(call.type(0), OptionalType) or call.type(0) is UNKNOWN):
        return None
    if call.old.name == "OptionalGetElement":
        return call.input(0)
    return call.constant(bool(call.input(0)), np.bool_)


@down(11, "If")
def require_branches_of_one_shape(call: Rewrite) -> None:
    for name in filter(None, call.node.output):
        fact = call.site.fact(name)
        shape = fact.type.shape if fact and isinstance(fact.type, TensorType) else None
        if shape is None or None in shape:
            raise Refusal("branches that may differ in shape need opset 11")


@down(11, "Scan")
def require_axes_from_the_front(call: Rewrite) -> None:
    if min([0, *(call.get("scan_input_axes") or ()), *(call.get("scan_output_axes") or ())]) < 0:
        raise Refusal("negative axes need opset 11")


@up(9, "Scan")
@down(9, "Scan")
def refuse_the_batch_axis(call: Rewrite) -> None:
    raise Refusal("it lost its batch axis in opset 9")


@down(8, "Max", "Mean", "Min", "Sum")
def require_equal_shapes(call: Rewrite) -> None:
    shape, *others = map(call.shape, range(len(call.node.input)))
    if any(shape is None or None in shape or other != shape for other in others):
        raise Refusal("broadcasting needs opset 8")
