"""`& | ^ ~ << >>` on bools and integers."""

from __future__ import annotations

from typing import Any

import numpy as np

from modelkit.builder.array_functions import implements
from modelkit.builder.numpy.core import cast, draft, kind, known_values, node, operands
from modelkit.builder.numpy.logic import where
from modelkit.builder.numpy.widening import widen
from modelkit.builder.value import Value
from modelkit.errors import BuildTypeError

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
