"""Arithmetic, comparison, logic and bit operators.

NumPy and ml_dtypes compute each half-precision element in float32, so most need no widening.
"""

from __future__ import annotations

from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np

from modelkit.engine.checks import normal_axis
from modelkit.engine.precision import widened
from modelkit.engine.registry import Run, kernel, kernel_factory
from modelkit.protos.elements import Array

_SAME_TYPE = {
    "Abs": np.absolute,
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseNot": np.invert,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Floor": np.floor,
    "Log": np.log,
    "Log1p": np.log1p,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Sqrt": np.sqrt,
    "Tan": np.tan,
    "Tanh": np.tanh,
}
for _name, _ufunc in _SAME_TYPE.items():
    kernel(_name, in_place=True)(_ufunc)

kernel("GreaterOrEqual", fresh=True)(np.greater_equal)
kernel("LessOrEqual", fresh=True)(np.less_equal)
kernel("IsNaN", fresh=True)(np.isnan)


@kernel("Where", fresh=True)
def where(condition: Array, x: Array, y: Array) -> Any:
    return np.where(condition, x, y)  # NumPy 2.0 gives it no signature.


def divide(a: Array, b: Array, out: Array | None = None) -> Any:
    """Integer quotients round towards zero."""
    if a.dtype.kind not in "iu":
        return np.divide(a, b, out)
    _refuse_zero(a, b)
    return np.floor_divide(a - np.fmod(a, b), b, out)


def power(x: Array, y: Array) -> Any:
    """The result has the type of the base, whatever that of the exponent."""
    if x.dtype.kind in "iu":
        return _integer_power(x, y)
    if y.size == 1 and y.ndim <= x.ndim and y.item() in (2, 3):  # `pow` is many times slower.
        wide = widened(x)
        result = wide * wide if y.item() == 2 else wide * wide * wide
    elif x.dtype == y.dtype:
        result = np.power(x, y)
    else:
        result = np.power(x.astype(np.float64), y.astype(np.float64))
    return result.astype(x.dtype, copy=False)


def _integer_power(x: Array, y: Array) -> Any:
    if y.dtype.kind not in "iu":
        exponents = y.astype(np.float64)
        is_whole = (exponents % 1 == 0) & (abs(exponents) < 2**63)
        exact = _integer_power(x, np.where(is_whole, exponents, 0).astype(np.int64))
        return np.where(is_whole, exact, np.power(x, exponents).astype(x.dtype))
    # Unsigned arithmetic wraps as signed does. 1 / x ** n truncates to 0 unless x is 1 or -1.
    result = np.power(x.astype(np.uint64), y.astype(np.uint64)).astype(x.dtype)
    return np.where((y < 0) & (abs(x) != 1), x.dtype.type(0), result)


def _with_legacy_broadcast(function: Run) -> Run:
    """Before opset 7 only B is broadcast, on request, and it lines up with A from `axis`."""

    def prepare(*, broadcast: int, axis: int | None) -> Run:
        def run(a: Array, b: Array) -> Any:
            if not broadcast and a.shape != b.shape:
                raise ValueError("before opset 7, inputs of different shapes need broadcast=1")
            if broadcast and b.size == 1 and b.ndim <= a.ndim:
                b = b.reshape(())
            elif broadcast and axis is not None:
                b = b.reshape(b.shape + (1,) * (a.ndim - normal_axis(axis, a.ndim) - b.ndim))
            return function(a, np.broadcast_to(b, a.shape))

        return run

    return prepare


_ARITHMETIC: dict[str, Run] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": divide,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
}
_OTHER_BINARY: dict[str, Run] = {
    "Equal": np.equal,
    "Greater": np.greater,
    "Less": np.less,
    "Pow": power,
}
for _name, _function in (_ARITHMETIC | _OTHER_BINARY).items():
    kernel(_name, since=7, fresh=True, in_place=_name in _ARITHMETIC)(_function)
    kernel_factory(_name, since=1, fresh=True)(_with_legacy_broadcast(_function))


@kernel("Mod", fresh=True)
def mod(a: Array, b: Array, *, fmod: int) -> Any:
    if fmod not in (0, 1):
        raise ValueError(f"fmod is 0 or 1, not {fmod}")
    if a.dtype.kind in "iu":
        _refuse_zero(a, b)
    return np.fmod(a, b) if fmod else np.remainder(a, b)


def _refuse_zero(a: Array, b: Array) -> None:
    if a.size and not b.all():
        raise ValueError("integer division by zero")


@kernel("BitShift", fresh=True)
def bit_shift(x: Array, y: Array, *, direction: str) -> Any:
    """NumPy too leaves only the sign's fill when the amount is negative or past the width."""
    return x << y if direction == "LEFT" else x >> y


@kernel("IsInf", fresh=True)
def is_inf(x: Array, *, detect_negative: int, detect_positive: int) -> Any:
    return np.isinf(x) & np.where(np.signbit(x), bool(detect_negative), bool(detect_positive))


@kernel("Clip", since=11, fresh=True)
def clip(x: Array, low: Any = None, high: Any = None) -> Any:
    """A bound that is left out is the type's last finite value, so infinities are clipped."""
    limits = np.iinfo(x.dtype) if x.dtype.kind in "iu" else ml_dtypes.finfo(x.dtype)
    bounds = (limits.min if low is None else low, limits.max if high is None else high)
    if any(np.size(bound) != 1 for bound in bounds):
        raise ValueError("min and max must be scalars")
    low, high = (np.asarray(bound, x.dtype).reshape(()) for bound in bounds)
    return np.clip(x, low, high).astype(x.dtype, copy=False)


@kernel("Clip", since=1, fresh=True)
def clip_by_attributes(x: Array, *, min: float | None, max: float | None) -> Any:
    return clip(x, min, max)


def _combined(ufunc: np.ufunc, inputs: tuple[Array, ...]) -> Any:
    return reduce(ufunc, inputs) if len(inputs) > 1 else inputs[0].copy()


@kernel("Max", fresh=True)
def maximum(*inputs: Array) -> Any:
    return _combined(np.maximum, inputs)


@kernel("Min", fresh=True)
def minimum(*inputs: Array) -> Any:
    return _combined(np.minimum, inputs)


@kernel("Sum", in_place=True)
def total(*inputs: Array, out: Array | None = None) -> Any:
    if len(inputs) == 2:
        return np.add(inputs[0], inputs[1], out=out)
    return _combined(np.add, tuple(map(widened, inputs))).astype(inputs[0].dtype, copy=False)


@kernel("Mean", widen=True, fresh=True)
def mean(*inputs: Array) -> Any:
    return total(*inputs) / len(inputs)
