"""Comparisons, truth values, bit operators, and choosing between elements."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from modelkit.arrays.core import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    cast,
    common_dtype,
    draft,
    has_rank,
    is_several,
    kind,
    known_values,
    node,
    operands,
    tensor,
    truth,
)
from modelkit.arrays.widening import compute, in_full_precision, widen
from modelkit.builder.array_functions import implements
from modelkit.builder.calls.append import dtype_of, literal_kind
from modelkit.builder.memory import is_mutable
from modelkit.builder.symbols import Symbol, symbol_fits
from modelkit.builder.value import Value
from modelkit.errors import BuildTypeError, BuildValueError
from modelkit.protos.elements import kind_of

_UINT64 = np.dtype(np.uint64)


def _comparison(op_type: str) -> Callable[[Any, Any], Value]:
    def compare(x1: Any, x2: Any, /) -> Value:
        x1, x2 = _comparable(x1, x2)
        if op_type.endswith("OrEqual") and draft().opset < 12:
            return compute(op_type.removesuffix("OrEqual"), x1, x2) | compute("Equal", x1, x2)
        return compute(op_type, x1, x2)

    return compare


def _comparable(x1: Any, x2: Any) -> tuple[Any, Any]:
    """NumPy compares integers by their values, whether or not one's type holds the other."""
    first, second = dtype_of(x1), dtype_of(x2)
    dtype, number = (first, x2) if first else (second, x1)
    if dtype is None or dtype.kind not in "iu":
        return x1, x2
    if first and second:
        if {first.kind, second.kind} != {"i", "u"} or common_dtype((x1, x2)).kind != "f":
            return x1, x2
    elif isinstance(number, Symbol):
        if symbol_fits(number, dtype):
            return x1, x2
    elif type(number) is int:
        info = np.iinfo(dtype)
        if info.min <= number <= info.max:
            return x1, x2
        zeros, side = cast(_never(tensor(x1 if first else x2)), INT64), 1 if number > 0 else -1
        return (zeros, side) if first else (side, zeros)
    elif not is_several(number) or literal_kind(number) != "i":
        return x1, x2
    a, b = tensor(x1), tensor(x2)
    if _UINT64 not in (a.dtype, b.dtype):
        return cast(a, INT64), cast(b, INT64)
    # A negative number is less than any uint64, as 0 is less than 1.
    is_negative = (b if a.dtype == _UINT64 else a) < 0
    a, b = (where(is_negative, int(x.dtype == _UINT64), cast(x, _UINT64)) for x in (a, b))
    return a, b


def _connective(op_type: str) -> Callable[[Any, Any], Value]:
    return lambda x1, x2, /: node(op_type, truth(x1), truth(x2))


implements(np.equal)(_comparison("Equal"))
implements(np.less)(_comparison("Less"))
implements(np.less_equal)(_comparison("LessOrEqual"))
implements(np.greater)(_comparison("Greater"))
implements(np.greater_equal)(_comparison("GreaterOrEqual"))
implements(np.logical_and)(_connective("And"))
implements(np.logical_or)(_connective("Or"))
implements(np.logical_xor)(_connective("Xor"))


@implements(np.not_equal)
def not_equal(x1: Any, x2: Any, /) -> Value:
    return node("Not", compute("Equal", *_comparable(x1, x2)))


@implements(np.logical_not)
def logical_not(x: Any, /) -> Value:
    return node("Not", truth(x))


def where(condition: Any, x: Any, y: Any) -> Value:
    """`np.where` with three arguments."""
    return compute("Where", *operands(x, y), first=truth(condition))


@implements(np.select, order="K", zero_d=True)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Value:
    if not 0 < len(condlist) == len(choicelist):
        raise BuildValueError(
            f"each condition needs one choice, and there are {len(condlist)} and {len(choicelist)}"
        )
    if type(default) is int and default == 0:
        default = False  # The zero that suits bools as well as numbers.
    *choices, result = operands(*choicelist, default)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = where(condition, choice, result)
    return result


@implements(np.maximum)
def maximum(x1: Any, x2: Any, /) -> Value:
    return _extreme("Max", "Greater", x1, x2)


@implements(np.minimum)
def minimum(x1: Any, x2: Any, /) -> Value:
    return _extreme("Min", "Less", x1, x2)


@implements(np.fmax)
def fmax(x1: Any, x2: Any, /) -> Value:
    return maximum(*_without_nan(x1, x2))


@implements(np.fmin)
def fmin(x1: Any, x2: Any, /) -> Value:
    return minimum(*_without_nan(x1, x2))


@implements(np.clip, order="K")
def clip(
    a: Value, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Value:
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise BuildValueError("give a_min and a_max, or min and max, but not both")
    low, high = (min, max) if a_min is None and a_max is None else (a_min, a_max)
    dtype = dtype_of(a)
    if dtype is not None and dtype.kind in "iu":
        # NumPy lets a Python integer lie beyond the type, where it limits nothing.
        low = None if type(low) is int and low <= np.iinfo(dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(dtype).max else high
        if isinstance(low, Symbol) and not symbol_fits(low, dtype):
            low = np.maximum(low, np.iinfo(dtype).min)
        if isinstance(high, Symbol) and dtype.itemsize < 8 and not symbol_fits(high, dtype):
            high = np.minimum(high, np.iinfo(dtype).max)
    if low is not None and high is not None:
        a, low, high = operands(a, low, high)
        bounds = [*(known_values(low) or ()), *(known_values(high) or ())]
        is_plain = len(bounds) == 2 and bounds[0] <= bounds[1] and low.ndim == high.ndim == 0
        if is_plain and draft().opset >= (11 if a.dtype == FLOAT32 else 12):
            return compute("Clip", a, low, high)
    result = a if low is None else maximum(a, low)
    return result if high is None else minimum(result, high)


@implements(np.isnan)
def isnan(x: Value, /) -> Value:
    return compute("IsNaN", x) if kind(x) == "f" else _never(x)


@implements(np.isinf)
def isinf(x: Value, /) -> Value:
    return compute("IsInf", x) if kind(x) == "f" else _never(x)


@implements(np.isposinf)
def isposinf(x: Value) -> Value:
    return x == np.inf if kind(x) == "f" else _never(x)


@implements(np.isneginf)
def isneginf(x: Value) -> Value:
    return x == -np.inf if kind(x) == "f" else _never(x)


@implements(np.isfinite)
def isfinite(x: Value, /) -> Value:
    return abs(x) < np.inf if kind(x) == "f" else ~_never(x)


@implements(np.signbit)
def signbit(x: Any, /) -> Value:
    x = in_full_precision(tensor(x))
    if kind(x) == "b":
        return _never(x)
    # Only its reciprocal shows the sign of a zero.
    return compute("Less", x + node("Reciprocal", x) if kind(x) == "f" else x, 0)


@implements(np.nan_to_num, view=True)
def nan_to_num(
    x: Value, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Value:
    target = x if not copy and is_mutable(x) else x.copy("K")
    if kind(x) == "f":
        largest = float(ml_dtypes.finfo(x.dtype).max)
        result = where(isposinf(x), largest if posinf is None else posinf, x)
        result = where(isneginf(x), -largest if neginf is None else neginf, result)
        target._write(cast(where(isnan(x), nan, result), x.dtype)._slot)
    return target[()] if has_rank(x) and not x.ndim else target


@implements(np.isclose, order="K")
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Value:
    a, b = inexact_operands(a, b)
    close = (abs(a - b) <= atol + rtol * abs(b)) & isfinite(b) | (a == b)
    return close | isnan(a) & isnan(b) if equal_nan else close  # type: ignore[no-any-return]


def inexact_operands(*items: Any) -> list[Value]:
    """Operands of a function that takes integers as float64."""
    if kind_of(common_dtype(items, FLOAT64)) == "f":
        return operands(*items, default=FLOAT64)
    return [widen(tensor(item, FLOAT64), FLOAT64) for item in items]


def _extreme(op_type: str, comparison: str, x1: Any, x2: Any) -> Value:
    a, b = operands(x1, x2)
    if kind(a) != "f" and draft().opset < 12:
        return where(compute(comparison, a, b), a, b)
    return compute(op_type, a, b)


def _without_nan(x1: Any, x2: Any) -> tuple[Value, Value]:
    """Two operands, each standing in where the other is NaN."""
    a, b = operands(x1, x2)
    return (where(isnan(a), b, a), where(isnan(b), a, b)) if kind(a) == "f" else (a, b)


def _never(x: Value) -> Value:
    """False in the shape of `x`."""
    mask = cast(x, BOOL)
    return node("Xor", mask, mask)


# `& | ^ ~ << >>` on bools and integers.

_BITWISE_OPSET = 18


@implements(np.bitwise_and)
def bitwise_and(x1: Any, x2: Any, /) -> Value:
    a, b = _integers(x1, x2)
    return _native("And", a, b) if _is_native(a) else _common_bits(a, b)


@implements(np.bitwise_or)
def bitwise_or(x1: Any, x2: Any, /) -> Value:
    a, b = _integers(x1, x2)
    return _native("Or", a, b) if _is_native(a) else a - _common_bits(a, b) + b


@implements(np.bitwise_xor)
def bitwise_xor(x1: Any, x2: Any, /) -> Value:
    a, b = _integers(x1, x2)
    if _is_native(a):
        return _native("Xor", a, b)
    common = _common_bits(a, b)
    return (a - common) + (b - common)


@implements(np.invert)
def invert(x: Any, /) -> Value:
    [a] = _integers(x)
    if _is_native(a):
        return _native("Not", a)
    return (-1 if kind(a) == "i" else int(np.iinfo(a.dtype).max)) - a


@implements(np.left_shift)
def left_shift(x1: Any, x2: Any, /) -> Value:
    a, count = _shiftable(x1, x2)
    return _shift(a, count, "LEFT")


@implements(np.right_shift)
def right_shift(x1: Any, x2: Any, /) -> Value:
    a, count = _shiftable(x1, x2)
    if kind(a) == "u":
        return _shift(a, count, "RIGHT")
    # BitShift brings in zeros, so invert a negative number before and after.
    is_negative = a < 0
    shifted = _shift(where(is_negative, ~a, a), count, "RIGHT")
    return where(is_negative, ~shifted, shifted)


def _integers(*items: Any) -> list[Value]:
    values = operands(*items)
    if kind(values[0]) not in "biu":
        raise BuildTypeError(f"bit operators take bools and integers, not {values[0]._described}")
    return values


def _shiftable(x1: Any, x2: Any) -> list[Value]:
    return [widen(x, np.dtype(np.int8)) if kind(x) == "b" else x for x in _integers(x1, x2)]


def _is_native(x: Value) -> bool:
    return kind(x) == "b" or draft().opset >= _BITWISE_OPSET


def _native(op_type: str, *values: Value) -> Value:
    return node(op_type if kind(values[0]) == "b" else f"Bitwise{op_type}", *values)


def _unsigned(x: Value) -> Value:
    """In a type that BitShift takes everywhere."""
    return widen(x, np.dtype(np.uint64 if x.dtype.itemsize == 8 else np.uint32))


def _shift(a: Value, count: Value, direction: str) -> Value:
    def shifted(by: Value) -> Value:
        return cast(node("BitShift", _unsigned(a), _unsigned(by), direction=direction), a.dtype)

    width, known = 8 * a.dtype.itemsize, known_values(count)
    if known is not None and all(0 <= n < width for n in known):
        return shifted(count)
    # In NumPy any other count shifts every bit out. In C its effect is undefined.
    is_valid = _unsigned(count) < width
    return where(is_valid, shifted(where(is_valid, count, 0)), 0)


def _common_bits(a: Value, b: Value) -> Value:
    """`a & b` before ONNX had it: spread the bits along a new axis, multiply, and sum them."""
    wide_a, wide_b = _unsigned(a), _unsigned(b)
    places = np.arange(8 * a.dtype.itemsize, dtype=wide_a.dtype)
    bits_a, bits_b = (
        node("BitShift", node("Unsqueeze", x, axes=[-1]), places, direction="RIGHT") % 2
        for x in (wide_a, wide_b)
    )
    total = node("MatMul", bits_a * bits_b, (1 << places)[:, None])
    return cast(node("Squeeze", total, axes=[-1]), a.dtype)
