"""Roots, exponentials, logarithms and trigonometry."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from modelkit.builder.array_functions import implements
from modelkit.builder.calls.literals import dtype_of
from modelkit.builder.numpy.arithmetic import as_float, copysign, float_operands, sign
from modelkit.builder.numpy.core import FLOAT32, FLOAT64, cast, kind, node, tensor
from modelkit.builder.numpy.logic import isinf, maximum, signbit, where
from modelkit.builder.numpy.widening import compute, in_full_precision
from modelkit.builder.value import Value

_Formula = Callable[..., Value]

_LN2 = math.log(2)


def _operator(ufunc: np.ufunc, op_type: str, in_float64: _Formula | None = None) -> _Formula:
    """onnxruntime has no float64 kernel for some, and float32 would lose half of the digits."""

    def apply(x: Value, /) -> Value:
        x = as_float(x)
        dtype = dtype_of(x)
        return in_float64(x) if in_float64 and dtype and dtype == FLOAT64 else compute(op_type, x)

    return implements(ufunc)(apply)


def _formula(*functions: Any) -> Callable[[_Formula], _Formula]:
    """Register a function of floats that takes several steps."""

    def register(formula: _Formula) -> _Formula:
        def apply(*items: Any) -> Value:
            values = float_operands(*items)
            return cast(formula(*map(in_full_precision, values)), values[0].dtype)

        implements(*functions)(apply)
        return formula

    return register


sqrt = _operator(np.sqrt, "Sqrt")
exp = _operator(np.exp, "Exp")
log = _operator(np.log, "Log")
sin = _operator(np.sin, "Sin")
cos = _operator(np.cos, "Cos")
tanh = _operator(np.tanh, "Tanh")

_formula(np.exp2)(lambda x: node("Pow", tensor(2, x.dtype), x))
_formula(np.log10)(lambda x: _logarithm(x, 10))
_formula(np.log2)(lambda x: _logarithm(x, 2))
_formula(np.deg2rad, np.radians)(lambda x: x * (math.pi / 180))
_formula(np.rad2deg, np.degrees)(lambda x: x * (180 / math.pi))
_formula(np.cbrt)(lambda x: sign(x) * abs(x) ** (1 / 3))


@implements(np.sinc, order="K")
def sinc(x: Value) -> Value:
    x = tensor(x) if kind(x) == "f" else cast(x, FLOAT64)  # It is no ufunc.
    angle = in_full_precision(x) * math.pi
    return cast(where(x == 0, 1, sin(angle) / angle), x.dtype)


@_formula(np.expm1)
def expm1(x: Value) -> Value:
    """Near zero `exp(x) - 1` cancels, and the same in terms of tanh does not."""
    half = tanh(x * 0.5)
    return where(abs(x) < 0.5, 2 * half / (1 - half), exp(x) - 1)


@_formula(np.log1p)
def log1p(x: Value) -> Value:
    """The logarithm of `1 + x` as it was rounded, corrected by what the rounding lost."""
    rounded = 1 + x
    plain = log(rounded)
    return where(abs(x) < 0.5, plain + (x - (rounded - 1)) / rounded, plain)


@_formula(np.logaddexp)
def logaddexp(a: Value, b: Value) -> Value:
    return maximum(a, b) + log1p(exp(-_distance(a, b)))


@_formula(np.logaddexp2)
def logaddexp2(a: Value, b: Value) -> Value:
    return maximum(a, b) + log1p(exp(_distance(a, b) * -_LN2)) / _LN2


@_formula(np.hypot)
def hypot(a: Value, b: Value) -> Value:
    """Scaled by a power of two, so that no square overflows and exact cases stay exact."""
    step = 2.0 ** (600 if a.dtype == FLOAT64 else 90)
    larger = maximum(abs(a), abs(b))
    is_large, is_small = larger > step**0.6, larger < step**-0.6
    scale = where(is_large, 1 / step, where(is_small, tensor(step, a.dtype), 1))
    x, y = a * scale, b * scale
    return where(isinf(a) | isinf(b), np.inf, sqrt(x * x + y * y) / scale)


@_formula(np.arctan2)
def arctan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    slope = where(rise == run, cast(rise > 0, x.dtype), rise / run)  # 0/0 and inf/inf
    angle = arctan(slope)
    return copysign(where(signbit(x), math.pi - angle, angle), y)


def _logarithm(x: Value, base: int) -> Value:
    """Exact at the powers of the base, so that `floor(log2(8))` is 3."""
    near = log(x) / math.log(base)
    whole = node("Round", near)
    return where(node("Pow", tensor(base, x.dtype), whole) == x, whole, near)


def _distance(a: Value, b: Value) -> Value:
    return where(a == b, 0, abs(a - b))  # Equal infinities are no distance apart.


def _arctan(x: Value) -> Value:
    """The float32 answer, plus the tangent of what it is off by. That triples its digits."""
    x = x.clip(-1e30, 1e30)
    guess = cast(node("Atan", cast(x, FLOAT32)), FLOAT64)
    sine, cosine = sin(guess), cos(guess)
    return guess + (x * cosine - sine) / (cosine + x * sine)


def _cosh(x: Value) -> Value:
    root = exp(abs(x) * 0.5)  # `exp(x)` overflows a little before `cosh(x)` does.
    return root * 0.5 * root + 0.5 / root / root


def _other_side(x: Value) -> Value:
    return sqrt((1 - x) * (1 + x))


def _arcsinh(x: Value) -> Value:
    size = abs(x)
    moderate = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    return sign(x) * where(size > 1e9, log(size) + _LN2, moderate)


def _arccosh(x: Value) -> Value:
    above = x - 1
    return where(x > 1e9, log(x) + _LN2, log1p(above + sqrt(above) * sqrt(x + 1)))


arctan = _operator(np.arctan, "Atan", _arctan)
_operator(np.tan, "Tan", lambda x: sin(x) / cos(x))
_operator(np.arcsin, "Asin", lambda x: _arctan(x / _other_side(x)))
_operator(np.arccos, "Acos", lambda x: 2 * _arctan(sqrt((1 - x) / (1 + x))))
_operator(np.cosh, "Cosh", _cosh)
_operator(np.sinh, "Sinh", lambda x: tanh(x) * _cosh(x))
_operator(np.arcsinh, "Asinh", _arcsinh)
_operator(np.arccosh, "Acosh", _arccosh)
_operator(np.arctanh, "Atanh", lambda x: (log1p(x) - log1p(-x)) * 0.5)
