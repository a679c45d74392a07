"""Conversions between element types."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto

from modelkit.engine.registry import kernel
from modelkit.protos.arrays import round_floats
from modelkit.protos.elements import (
    DTYPES,
    Array,
    bit_width,
    element_code,
    element_name,
    is_numpy_own,
    kind_of,
)

_NATIVE = frozenset(filter(is_numpy_own, DTYPES.values())) - {np.dtype(object)}
"""The numeric types that NumPy itself has."""


@kernel("Cast", since=6)
def cast(x: Array, *, to: int, opset: int, saturate: int = 1, round_mode: str = "up") -> Array:
    target = DTYPES.get(to)
    if target is None or target.kind == "c":
        raise ValueError(f"there is no cast to {element_name(to)}")
    if x.dtype in _NATIVE and target in _NATIVE:
        return x.astype(target, copy=False)
    if x.dtype == target and to != TensorProto.FLOAT8E5M2:  # Its infinities may have to saturate.
        return x
    if x.dtype == object:
        x = _parsed(x, target)
    elif x.dtype not in _NATIVE:  # ml_dtypes cannot convert directly between many of its types.
        x = x.astype(np.float32 if kind_of(x.dtype) == "f" else np.int8)
    if to == TensorProto.STRING:
        return np.array(list(map(_formatted, x.ravel().tolist())), dtype=object).reshape(x.shape)
    if target in _NATIVE:
        return x.astype(target, copy=False)
    if kind_of(target) != "f":
        return x.astype(np.float32 if x.dtype.kind == "f" else np.int64).astype(target)
    if to == TensorProto.BFLOAT16:
        return x.astype(target) if x.dtype == np.float32 else round_floats(x.astype(float), target)
    if to == TensorProto.FLOAT8E8M0:
        return _to_powers_of_two(x.astype(np.float64), saturate, round_mode)
    wide = x.astype(np.float64)
    if saturate:
        limit = float(ml_dtypes.finfo(target).max)
        keeps_infinity = opset < 24 and target.name.endswith("fnuz")  # It becomes NaN there.
        wide = np.where(keeps_infinity & np.isinf(wide), wide, np.clip(wide, -limit, limit))
    return round_floats(wide, target)


@kernel("Cast", since=1)
def cast_by_name(x: Array, *, to: str) -> Array:
    return cast(x, to=TensorProto.DataType.Value(to.upper()), opset=1)


@kernel("CastLike")
def cast_like(
    x: Array, like: Array, *, opset: int, saturate: int = 1, round_mode: str = "up"
) -> Array:
    to = element_code(like.dtype)
    return cast(x, to=to, opset=opset, saturate=saturate, round_mode=round_mode)


@kernel("BitCast")
def bit_cast(x: Array, *, to: int) -> Array:
    source, to = element_code(x.dtype), element_code(to)
    if to == TensorProto.STRING or bit_width(source) != bit_width(to):
        raise ValueError(f"{element_name(source)} and {element_name(to)} differ in width")
    if bit_width(to) < 8:  # Each takes a byte in memory, whose other bits must be clear.
        x = np.asarray(x.view(np.uint8) & (2 ** bit_width(to) - 1))
    return x.view(DTYPES[to])


def _parsed(texts: Array, target: np.dtype[Any]) -> Array:
    """Integers are read as integers, since float64 would round those beyond 2 ** 53."""
    if kind_of(target) in "iu":
        numbers = [_parsed_integer(text) % 2**64 for text in texts.flat]
        return np.array(numbers, np.uint64).view(np.int64).reshape(texts.shape)
    return np.array([float(text) for text in texts.flat]).reshape(texts.shape)


def _parsed_integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        return int(float(text))


def _formatted(number: float) -> str:
    """The specification leaves the number of digits open. Eight is onnxruntime's choice."""
    if isinstance(number, int):
        return str(int(number))
    return "NaN" if math.isnan(number) else f"{number:.8g}".replace("inf", "INF")


def _to_powers_of_two(x: Array, saturate: int, round_mode: str) -> Array:
    """float8e8m0 is a biased exponent alone, from 2 ** -127 to 2 ** 127, with 255 for NaN."""
    size = abs(x)
    fraction, exponent = np.frexp(np.clip(size, 2.0**-127, 2.0**127))
    rounds_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}
    fits = ~np.isnan(size) if saturate else (size >= 2.0**-127) & (size <= 2.0**127)
    bits: Array = np.where(fits, exponent + 126 + rounds_up[round_mode], 255)
    return bits.astype(np.uint8).view(DTYPES[TensorProto.FLOAT8E8M0])
