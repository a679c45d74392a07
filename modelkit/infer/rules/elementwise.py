"""Operators that work element by element, and what they do to known values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from modelkit.infer.call import Call, all_numbers, may_match, rule, small_count
from modelkit.infer.facts import Fact, either
from modelkit.ops import dims
from modelkit.ops.signature import allowed_types
from modelkit.protos.elements import DTYPES, ELEMENT_NAMES, element_name, is_numpy_own
from modelkit.protos.types import Shape, Size, TensorType, has_kind


@rule(
    "Acos Acosh Asin Asinh Atan Atanh BitwiseNot Celu Cos Cosh Elu Erf Exp Expm1 Gelu HardSigmoid "
    "HardSwish IsInf IsNaN LeakyRelu Log Log1p Mish Reciprocal Relu Round Selu Shrink Sigmoid Sign "
    "Sin Sinh Softplus Softsign Swish Tan Tanh ThresholdedRelu"
)
def same_shape(call: Call) -> Fact:
    return call.result(call.shape(0))


@rule("GeGLU SwiGLU")
def gated(call: Call) -> Fact:
    call.need_alike(1, 0)
    a, b = call.shape(0), call.shape(1)
    return call.result(tuple(map(either, a, b)) if a and b else b if a is None else a)


@rule("Softmax LogSoftmax Hardmax LpNormalization LogCumSumExp")
def along_axis(call: Call) -> Fact:
    call.bounded("p", 1, 2)
    shape = call.shape(0)
    # Before opset 11 the axis is a place to cut the shape in two, so it may be the rank.
    is_cut = call.operator.since < 11 and call.operator.name != "LpNormalization"
    if shape is not None and not (is_cut and call.attribute("axis") == len(shape)):
        call.axis(call.attribute("axis"), len(shape))
    return call.result(shape)


@rule("CumProd CumSum")
def running(call: Call) -> Fact:
    call.need_scalar(1)
    call.need_axes(0, 1)
    call.bounded("exclusive", 0, 1)
    call.bounded("reverse", 0, 1)
    shape, axis = call.shape(0), call.number(1)
    if shape is not None and isinstance(axis, int):
        call.axis(axis, len(shape))
    return call.result(shape)


@rule("Identity")
def identity(call: Call) -> Fact:
    return Fact(call.type(0), call.values(0))


@rule("Clip")
def clip(call: Call) -> Fact:
    call.need_scalar(1, 2)
    values = call.values(0) if has_kind(call.type(0), "iu") else None
    for position, limit in ((1, dims.maximum), (2, dims.minimum)):
        if values is not None and call.has(position):
            bound = (call.values(position) or (None,))[0]
            values = tuple(limit(value, bound) for value in values)
    return call.result(call.shape(0), values)


@rule("PRelu")
def prelu(call: Call) -> Fact:
    x, slope = call.shape(0), call.shape(1) or ()
    # Before opset 7 there may also be one slope of any rank, or a vector by channel.
    is_legacy = may_match(slope, [1] * len(slope)) or may_match(slope, x and x[1:2])
    if call.operator.since >= 7 or not is_legacy:
        call.need_broadcast(1, x)
    return call.result(call.shape(0))


@rule(
    "Abs Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Ceil Div Equal Floor Greater "
    "GreaterOrEqual Less LessOrEqual Max Mean Min Mul Neg Not Or Pow Sqrt StringConcat Sub Sum "
    "Where Xor"
)
def broadcasting(call: Call) -> Fact:
    shape = call.shape(0)
    if "broadcast" in call.operator.attributes:  # Before opset 7, B is stretched to fit A.
        _need_legacy_broadcast(call)
        return call.result(shape)
    for position in range(1, len(call.inputs)):
        if call.operator.since < 8 and call.operator.inputs[0].variadic and shape is not None:
            call.need_shape(position, shape, "there is no broadcasting before opset 8")
        shape = call.broadcast(shape, call.shape(position))
    divisors = call.values(1) if call.operator.name in ("Div", "Mod") else None
    if divisors and 0 in divisors and has_kind(call.type(1), "iu") and 0 not in (shape or ()):
        call.fail("cannot divide integers by 0")
    for fact in call.inputs:
        if fact and fact.values is not None and small_count(shape) is not None:
            return call.result(shape, _compute(call, shape))
    return call.result(shape)


@rule("Mod")
def mod(call: Call) -> Fact:
    truncates = call.bounded("fmod", 0, 1)
    if call.operator.since < 28 and has_kind(call.type(0), "f") and not truncates:
        call.fail(f"needs fmod=1 for {call.type(0)} at this opset")
    return broadcasting(call)


@rule("Cast")
def cast(call: Call) -> Fact:
    to = call.attribute("to")
    if isinstance(to, str):  # Opset 1 names the type.
        to = next((code for code, name in ELEMENT_NAMES.items() if name == to.lower()), to)
    if to not in DTYPES:
        call.fail(f"cannot convert to {to!r}, which is no element type")
    if TensorType(to, None) not in allowed_types(call.operator.outputs[0]):
        call.fail(f"cannot convert to {element_name(to)} at this opset")
    return _converted(call, to)


@rule("CastLike")
def cast_like(call: Call) -> Fact:
    target = call.type(1)
    return _converted(call, target.element if isinstance(target, TensorType) else 0)


def stored(value: Any, element: int) -> Any:
    """A value as a tensor of this element type holds it, or None where that is in doubt."""
    dtype = DTYPES.get(element)
    if value is None or dtype is None or not is_numpy_own(dtype) or dtype.kind not in "biuf":
        return None
    if dtype.kind == "b":
        return _not(_equal(value, 0)) if isinstance(value, str) else bool(value)
    if isinstance(value, str):
        is_wide = element in (TensorProto.INT32, TensorProto.INT64)
        return value if is_wide else None
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.array(value).astype(dtype).item()
    info = np.iinfo(dtype)
    return int(value) if info.min <= value <= info.max else None


def spread(values: Sequence[Any], shape: Any, target: Any) -> list[Any]:
    """The values of a small tensor, broadcast to a small shape."""
    if shape == target:
        return list(values)
    return list(np.broadcast_to(np.array(values, object).reshape(shape), target).flat)


def _converted(call: Call, element: int) -> Fact:
    values = call.values(0)
    converted = None if values is None else [stored(value, element) for value in values]
    return call.result(call.shape(0), converted, element=element)


def _need_legacy_broadcast(call: Call) -> None:
    """Before opset 7, B has one element, or matches the axes of A from `axis` on."""
    a, b = call.shape(0), call.shape(1)
    if not call.attribute("broadcast"):
        if not may_match(a, b):
            call.fail(f"cannot combine {call.type(0)} with {call.type(1)} without broadcast=1")
    elif a is not None and b is not None:
        start = call.attribute("axis", len(a) - len(b))
        if "axis" in call.attributes:
            call.axis(start, len(a))
        is_single = len(b) <= len(a) and may_match(b, [1] * len(b))
        call.need_broadcast(1, a if is_single else a[start:][: len(b)])


def _compute(call: Call, shape: Shape | None) -> list[Any] | None:
    name, result = call.operator.name, call.results[0]
    is_float = has_kind(call.type(0), "f")
    function = (_ON_FLOATS if is_float else _ON_SIZES).get(name)
    if name == "Mod" and call.attribute("fmod") and not is_float:
        function = _truncated_remainder
    if function is None or not isinstance(result, TensorType):
        return None
    columns = []
    for position in range(len(call.inputs)):
        elements = call.elements(position)
        if elements is None or (is_float and not all_numbers(elements)):
            return None
        columns.append(spread(elements, call.shape(position), shape))
    try:
        return [stored(function(*row), result.element) for row in zip(*columns, strict=True)]
    except (ArithmeticError, ValueError):  # Infinities and NaNs are never sizes.
        return None


def _less(a: Size, b: Size) -> bool | None:
    return True if dims.at_most(dims.add(a, 1), b) else False if dims.at_most(b, a) else None


def _equal(a: Size, b: Size) -> bool | None:
    return True if a == b and a is not None else False if dims.differ(a, b) else None


def _not(a: bool | None) -> bool | None:
    return None if a is None else not a


def _and(a: bool | None, b: bool | None) -> bool | None:
    return False if False in (a, b) else a and b


def _negate(a: Size) -> Size:
    return dims.subtract(0, a)


def _abs(a: Size) -> Size:
    return dims.maximum(a, _negate(a))


def _truncated_quotient(a: Size, b: Size) -> Size:
    exact = dims.exact_quotient(a, b)
    signs = [1 if dims.at_most(0, x) else -1 if dims.at_most(x, 0) else None for x in (a, b)]
    if exact is not None or None in signs:
        return exact
    return dims.multiply(dims.product(signs), dims.floor_divide(_abs(a), _abs(b)))


def _truncated_remainder(a: Size, b: Size) -> Size:
    return dims.subtract(a, dims.multiply(b, _truncated_quotient(a, b)))


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "Abs": _abs,
    "Add": dims.add,
    "And": _and,
    "Div": _truncated_quotient,
    "Equal": _equal,
    "Greater": lambda a, b: _less(b, a),
    "GreaterOrEqual": lambda a, b: _not(_less(a, b)),
    "Less": _less,
    "LessOrEqual": lambda a, b: _not(_less(b, a)),
    "Max": lambda *sizes: reduce(dims.maximum, sizes),
    "Min": lambda *sizes: reduce(dims.minimum, sizes),
    "Mod": lambda a, b: dims.subtract(a, dims.multiply(b, dims.floor_divide(a, b))),
    "Mul": dims.multiply,
    "Neg": _negate,
    "Not": _not,
    "Or": lambda a, b: _not(_and(_not(a), _not(b))),
    "Sub": dims.subtract,
    "Where": lambda test, a, b: a if test or a == b else None if test is None else b,
    "Xor": lambda a, b: _not(_equal(a, b)),
}

# Only what IEEE 754 defines exactly, so that every runtime gets the same.
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "Abs": abs,
    "Add": operator.add,
    "Ceil": lambda x: float(math.ceil(x)),
    "Div": operator.truediv,
    "Floor": lambda x: float(math.floor(x)),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
}
