"""Arithmetic, rounding and signs. Integers are exact, and wrap round."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from modelkit.arrays.core import (
    BOOL,
    FLOAT64,
    INT64,
    broadcast_sizes,
    cast,
    common_dtype,
    for_promotion,
    has_rank,
    integer,
    is_positive,
    kind,
    known_values,
    length,
    length_at,
    node,
    operands,
    refine,
    require,
    require_natural,
    sizes,
    tensor,
)
from modelkit.arrays.logic import clip, isinf, isnan, signbit, where
from modelkit.arrays.shapes import broadcast_arrays, expand_dims, moveaxis, ravel, with_rank
from modelkit.arrays.widening import compute, in_full_precision, is_typed, widen
from modelkit.builder.array_functions import implements
from modelkit.builder.calls.append import dtype_of, is_literal, literal_kind
from modelkit.builder.control import cond, loop, scan
from modelkit.builder.value import Value
from modelkit.errors import BuildTypeError, UnsupportedError
from modelkit.protos.elements import kind_of

# Integer sums, products and powers that are exact, and wrap round.
# onnxruntime takes ReduceSum, ReduceProd and Pow through float64.

_UNROLLED = 8
"""So many factors are multiplied one by one, which inference can follow too."""

_MOST_ELEMENTS = 2**37
"""What a tensor of unknown size is taken to have, so that sums of 16 bits are exact in float64."""


def integer_reduction(op_type: str, x: Value, axes: list[int] | None, keepdims: bool) -> Value:
    """ReduceSum or ReduceProd."""
    result = cast(x, INT64)
    if _fits_a_double(op_type, x, axes):
        return cast(node(op_type, result, axes=axes, keepdims=int(keepdims)), x.dtype)
    along = _sum_along if op_type == "ReduceSum" else _product_along
    if axes is None:
        result = along(ravel(result), 0)
        return cast(with_rank(result, x.ndim) if keepdims else result, x.dtype)
    for axis in axes if len(axes) == 1 else sorted((i % x.ndim for i in axes), reverse=True):
        result = along(result, axis)
    return cast(expand_dims(result, axes) if keepdims else result, x.dtype)


def integer_power(base: Value, exponent: Value) -> Value:
    known, is_single = known_values(exponent), has_rank(exponent) and not exponent.ndim
    if kind(exponent) == "i" and is_single:
        require_natural(length(exponent, "an exponent"), "the power of an integer")
    elif kind(exponent) == "i":
        require(exponent >= 0, ValueError, "the power of an integer cannot be negative")
    if known and is_single:
        return _repeated_product(base, known[0])
    if known_values(base) == (2,) and not base.ndim:
        return 1 << exponent

    def step(_: Value, state: Any) -> tuple[Any, None]:
        product, square, rest = state
        return (where(rest % 2 == 1, product * square, product), square * square, rest // 2), None

    base, exponent = broadcast_arrays(base, exponent)
    start = base * 0 + 1, base, exponent
    (result, _, _), _ = loop(step, start, until=lambda state: np.all(state[2] <= 0))
    return refine(result, sizes(base))


def _repeated_product(base: Value, count: int) -> Value:
    if count <= 1:
        return base if count else base * 0 + 1
    half = _repeated_product(base, count // 2)
    return half * half * base if count % 2 else half * half


def _fits_a_double(op_type: str, x: Value, axes: list[int] | None) -> bool:
    """Whether a result is below 2**53, going by the narrowest type that `x` was cast from."""
    narrowest, slot = x.dtype, x._slot
    while slot.node and slot.node.key == ("", "Cast", "") and slot.node.inputs[0]:
        slot = slot.node.inputs[0]
        if (dtype := dtype_of(slot)) is None or not np.can_cast(dtype, narrowest):
            break
        narrowest = dtype
    bits = 0 if narrowest.kind == "b" else 8 * narrowest.itemsize
    shape = sizes(x) if has_rank(x) else ()
    reduced = [size for i, size in enumerate(shape) if axes is None or i in axes] or [None]
    count = math.prod(size if isinstance(size, int) else _MOST_ELEMENTS for size in reduced)
    count = min(count, _MOST_ELEMENTS)
    return count << bits <= 2**53 if op_type == "ReduceSum" else count * bits <= 53


def _sum_along(x: Value, axis: int) -> Value:
    if not is_positive(length_at(x, axis)):
        x = _with_neutral("ReduceSum", x, axis)
    return node("Gather", node("CumSum", x, axis), -1, axis=axis)


def _product_along(x: Value, axis: int) -> Value:
    count = length_at(x, axis)
    if isinstance(count, int) and 0 < count <= _UNROLLED:
        first, *others = (node("Gather", x, i, axis=axis) for i in range(count))
        return math.prod(others, start=first)
    factors = moveaxis(_with_neutral("ReduceProd", x, axis), axis, 0)
    product, _ = scan(lambda a, b: (a * b, None), factors[0], factors)
    return refine(product, sizes(factors)[1:])


def _with_neutral(op_type: str, x: Value, axis: int) -> Value:
    """With the result for no elements in front, so that the axis is not empty."""
    neutral = node(op_type, node("Slice", x, [0], [0], [axis]), axes=[axis], keepdims=1)
    return node("Concat", neutral, x, axis=axis)


# Arithmetic, rounding and signs.

_INT8 = np.dtype(np.int8)

_ROUND_KEEPS_INTEGERS = np.round(_integers := np.arange(2)) is _integers
"""In older versions of NumPy, rounding an array of integers gives the array itself."""


@implements(np.add)
def add(x1: Any, x2: Any, /) -> Value:
    if any(dtype is not None and dtype.kind == "O" for dtype in map(dtype_of, (x1, x2))):
        return node("StringConcat", x1, x2)
    return node("Or", *operands(x1, x2)) if _are_bool(x1, x2) else compute("Add", x1, x2)


@implements(np.multiply)
def multiply(x1: Any, x2: Any, /) -> Value:
    return node("And", *operands(x1, x2)) if _are_bool(x1, x2) else compute("Mul", x1, x2)


@implements(np.subtract)
def subtract(x1: Any, x2: Any, /) -> Value:
    if _are_bool(x1, x2):
        raise BuildTypeError("bools cannot be subtracted; use ^ or ~, or convert with astype")
    return compute("Sub", x1, x2)


@implements(np.divide)
def divide(x1: Any, x2: Any, /) -> Value:
    typed = [x for x in (x1, x2) if not is_literal(x)]
    if not all(map(is_typed, typed)) or (typed and kind_of(common_dtype(typed)) not in "biu"):
        return compute("Div", x1, x2)
    return compute("Div", *(cast(tensor(x, FLOAT64), FLOAT64) for x in (x1, x2)))


@implements(np.floor_divide)
def floor_divide(x1: Any, x2: Any, /) -> Value:
    a, b = _numbers(x1, x2)
    if kind(a) == "f":
        return cast(_floor_divide_floats(in_full_precision(a), in_full_precision(b)), a.dtype)
    divisor = _safe_divisor(b)
    quotient = compute("Div", a, divisor)
    if kind(a) == "i":
        # Div rounds towards zero, which is one too high where the two kinds of remainder differ.
        quotient -= cast(a - quotient * divisor != compute("Mod", a, divisor), a.dtype)
    return quotient if divisor is b else quotient * where(divisor == b, 1, b)


@implements(np.remainder)
def remainder(x1: Any, x2: Any, /) -> Value:
    a, b = _numbers(x1, x2)
    if kind(a) != "f":
        return compute("Mod", a, _safe_divisor(b))
    rest = compute("Mod", a, b, fmod=1)
    return where(_is_opposed(rest, b), rest + b, rest)


@implements(np.divmod)
def divmod_(x1: Any, x2: Any, /) -> tuple[Value, Value]:
    return floor_divide(x1, x2), remainder(x1, x2)


@implements(np.fmod)
def fmod(x1: Any, x2: Any, /) -> Value:
    a, b = _numbers(x1, x2)
    if kind(a) == "f":
        return compute("Mod", a, b, fmod=1)
    # onnxruntime takes Mod with fmod=1 through float64, which cannot hold every int64.
    divisor = _safe_divisor(b)
    return a - compute("Div", a, divisor) * divisor


@implements(np.power)
def power(x1: Any, x2: Any, /) -> Value:
    base, exponent = _numbers(x1, x2)
    if kind(base) not in "iu":
        return compute("Pow", base, exponent)
    return integer_power(base, exponent)


@implements(np.float_power)
def float_power(x1: Any, x2: Any, /) -> Value:
    return node("Pow", *(cast(tensor(x, FLOAT64), FLOAT64) for x in (x1, x2)))


@implements(np.square)
def square(x: Value, /) -> Value:
    [x] = _numbers(x)
    return x * x


@implements(np.reciprocal)
def reciprocal(x: Value, /) -> Value:
    [x] = _numbers(x)
    return compute("Reciprocal", x) if kind(x) == "f" else where(abs(x) == 1, x, 0)


@implements(np.negative)
def negative(x: Value, /) -> Value:
    _refuse_bool(x)
    dtype = dtype_of(x)
    return compute("Sub", 0, x) if dtype and kind_of(dtype) == "u" else compute("Neg", x)


@implements(np.positive)
def positive(x: Value, /) -> Value:
    _refuse_bool(x)
    return x


@implements(np.absolute)
def absolute(x: Value, /) -> Value:
    return x if _are_bool(x) else compute("Abs", x)


@implements(np.sign)
def sign(x: Value, /) -> Value:
    _refuse_bool(x)
    # onnxruntime's kernel for half precision turns NaN into 0.
    return cast(compute("Sign", in_full_precision(x)), x.dtype)


@implements(np.copysign)
def copysign(x1: Any, x2: Any, /) -> Value:
    a, b = float_operands(x1, x2)
    return abs(a) * (1 - 2 * cast(signbit(b), a.dtype))


@implements(np.nextafter)
def nextafter(x1: Any, x2: Any, /) -> Value:
    """A step of just over half a unit in the last place rounds to the neighbour."""
    x, goal = float_operands(x1, x2)
    if x.dtype.itemsize < 4:
        raise UnsupportedError("runtimes lose a step of half precision; convert to float32")
    info = np.finfo(x.dtype)
    unit, tiny, largest = float(info.eps) / 2, float(info.tiny), float(info.max)
    way = cast(goal > x, x.dtype) - cast(goal < x, x.dtype)
    scale = where(
        abs(x) < tiny / unit**2, tensor(1 / unit, x.dtype), 1
    )  # The step must not underflow.
    scaled = x * scale
    moved = (scaled + way * abs(scaled) * (unit * (1 + 2 * unit))) / scale
    moved = where(abs(x) < 2 * tiny, x + way * float(info.smallest_subnormal), moved)
    moved = where(isinf(x), x.clip(-largest, largest), moved)
    return where(isnan(goal) | (goal == x), goal, moved)


@implements(np.fabs)
def fabs(x: Value, /) -> Value:
    return abs(as_float(x))


@implements(np.heaviside)
def heaviside(x1: Any, x2: Any, /) -> Value:
    x, at_zero = float_operands(x1, x2)
    return where(x == 0, at_zero, where(isnan(x), x, cast(x > 0, x.dtype)))


@implements(np.floor)
def floor(x: Value, /) -> Value:
    return compute("Floor", x) if kind(x) == "f" else x


@implements(np.ceil)
def ceil(x: Value, /) -> Value:
    return compute("Ceil", x) if kind(x) == "f" else x


@implements(np.trunc, np.fix)
def trunc(x: Value, /) -> Value:
    return where(x < 0, ceil(x), floor(x)) if kind(x) == "f" else x


@implements(np.rint)
def rint(x: Value, /) -> Value:
    return compute("Round", as_float(x))


@implements(np.modf)
def modf(x: Value, /) -> tuple[Value, Value]:
    x = as_float(x)
    whole = trunc(x)
    return where(isinf(x), 0, x - whole), whole


@implements(np.round, np.around, view=True)
def round_(a: Value, decimals: int = 0) -> Value:
    a, decimals = tensor(a), integer(decimals, "decimals")
    if kind(a) in "iu" and decimals >= 0:
        return a if _ROUND_KEEPS_INTEGERS and a.ndim else np.positive(a)  # type: ignore[return-value]
    if kind(a) in "iu":
        return round_(a.astype(FLOAT64), decimals).astype(a.dtype)
    if decimals == 0:
        return np.rint(a)  # type: ignore[return-value]
    scale = 10.0 ** abs(decimals)
    return np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale  # type: ignore[return-value]


def as_float(x: Value) -> Value:
    """Integers as the smallest float that holds them, which is how NumPy's ufuncs take them."""
    dtype = dtype_of(x)
    if dtype is None or kind_of(dtype) not in "biu":
        return x
    return widen(x, np.result_type(dtype, np.float16))


def float_operands(*items: Any) -> list[Value]:
    """Operands of a ufunc that has loops for floats alone. It takes the first that holds each."""
    dtype = common_dtype(items)
    if kind_of(dtype) not in "biu" or literal_kind(items) == "f":
        return operands(*items)
    typed = [x for x in map(for_promotion, items) if isinstance(x, np.dtype) and x != BOOL]
    dtype = np.result_type(*(np.result_type(x, np.float16) for x in typed or [dtype]))
    return [widen(tensor(x, dtype), dtype) for x in items]


def _are_bool(*items: Any) -> bool:
    return all(is_typed(x) and literal_kind(x) == "b" for x in items)


def _refuse_bool(x: Value) -> None:
    if _are_bool(x):
        raise BuildTypeError(f"{x._described} has no sign; use ~, or convert it with astype")


def _numbers(*items: Any) -> list[Value]:
    """Operands of a ufunc that has no loop for bools, and so takes them as int8."""
    return [widen(x, _INT8) if x.dtype == BOOL else x for x in operands(*items)]


def _safe_divisor(b: Value) -> Value:
    """1 in place of 0 and -1, on which a processor may trap. Both leave no remainder."""
    known = known_values(b)
    if known is not None and 0 not in known and -1 not in known:
        return b
    return where((b == 0) | (b == -1) if kind(b) == "i" else b == 0, 1, b)


def _is_opposed(rest: Value, divisor: Value) -> Value:
    """Whether a remainder of C's kind has the wrong sign for Python's."""
    known = known_values(divisor)
    if known and min(known) > 0:
        return rest < 0
    return rest * sign(divisor) < 0


def _floor_divide_floats(a: Value, b: Value) -> Value:
    """`floor(a / b)` would make `1 // 0.1` 10, where it is 9, so start from the remainder."""

    def by_remainder() -> Value:
        rest = node("Mod", a, b, fmod=1)
        near = (a - rest) / b - cast(_is_opposed(rest, b), a.dtype)
        whole = floor(near)
        quotient = whole + cast(near - whole > 0.5, a.dtype)
        known = known_values(b)
        return quotient if known and all(known) else where(b == 0, a / b, quotient)

    shape = broadcast_sizes(sizes(a), sizes(b)) if has_rank(a) and has_rank(b) else ()
    # With fixed sizes the batch may yet be freed, which an If on all the samples would prevent.
    if a.dtype == FLOAT64 or all(isinstance(size, int) for size in shape):
        return by_remainder()
    # Mod is slow. float64 has the digits to do without, while NumPy's own rounding plays no part.
    divisor = clip(cast(b, FLOAT64), -1e200, 1e200)  # So that `-1 // inf` is -1.
    quotient = cast(floor(cast(a, FLOAT64) / divisor), a.dtype)
    excess = node("ReduceL1", quotient - clip(quotient, -(2**21), 2**21), keepdims=0)
    return refine(cond(excess == 0, lambda: quotient, by_remainder), shape)
