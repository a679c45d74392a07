"""The ufuncs of `scipy.special`. They are registered by name, so SciPy need not be imported."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

import numpy as np

from modelkit.builder.array_functions import implements
from modelkit.builder.numpy.core import FLOAT32, FLOAT64, cast, node, operands
from modelkit.builder.numpy.logic import isinf, isnan, minimum, where
from modelkit.builder.numpy.transcendental import exp, expm1, log, log1p
from modelkit.builder.value import Value

_Formula = Callable[..., Value]

_ROOT_HALF = math.sqrt(0.5)
_CENTRE = 3.75
"""`(x - 3.75) / (x + 3.75)` maps the numbers from 0 up to where a polynomial fits erfcx well."""


def _special(formula: _Formula) -> _Formula:
    """Register a formula under its name. SciPy has loops for float32 and float64 alone."""

    @wraps(formula)
    def apply(*items: Any) -> Value:
        values = operands(*items)
        return formula(*(x if x.dtype == FLOAT32 else cast(x, FLOAT64) for x in values))

    implements(f"scipy.special.{formula.__name__}")(apply)
    return formula


@_special
def expit(x: Value) -> Value:
    return 1 / (1 + exp(-x))  # onnxruntime's Sigmoid loses the small results.


@_special
def log_expit(x: Value) -> Value:
    return minimum(x, 0) - log1p(exp(-abs(x)))


@_special
def logit(x: Value) -> Value:
    offset = 2 * (x - 0.5)
    return where(abs(offset) < 0.4, log1p(offset) - log1p(-offset), log(x / (1 - x)))


@_special
def exprel(x: Value) -> Value:
    return where(x == 0, 1, where(x == np.inf, x, expm1(x) / x))


@_special
def xlogy(x: Value, y: Value) -> Value:
    return where((x == 0) & ~isnan(y), 0, x * log(y))


@_special
def xlog1py(x: Value, y: Value) -> Value:
    return where((x == 0) & ~isnan(y), 0, x * log1p(y))


@_special
def entr(x: Value) -> Value:
    return where(x < 0, -np.inf, -xlogy(x, x))


@_special
def rel_entr(x: Value, y: Value) -> Value:
    ratio = x / y
    plain = where((ratio < 1e-30) | isinf(ratio), log(x) - log(y), log(ratio))
    inside = x * where(abs(ratio - 1) < 0.5, log1p((x - y) / y), plain)
    outside = where((x == 0) & (y >= 0), abs(x), np.inf)
    return where((x > 0) & (y > 0), inside, where(isnan(x) | isnan(y), np.nan, outside))


@_special
def kl_div(x: Value, y: Value) -> Value:
    entropy = rel_entr(x, y)
    return where((x < 0) | (y < 0) | ((x > 0) & (y == 0)), entropy, entropy - x + y)


@_special
def boxcox(x: Value, lmbda: Value) -> Value:
    return where(lmbda == 0, log(x), expm1(lmbda * log(x)) / lmbda)


@_special
def boxcox1p(x: Value, lmbda: Value) -> Value:
    return where(lmbda == 0, log1p(x), expm1(lmbda * log1p(x)) / lmbda)


@_special
def erf(x: Value) -> Value:
    if x.dtype == FLOAT32:
        return node("Erf", x)
    # onnxruntime has no kernel in float64. Near zero, `1 - erfc(x)` would cancel.
    taylor = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(13)]
    near = x * _polynomial(x * x, taylor) * (2 / math.sqrt(math.pi))
    far = 1 - _tail(abs(x))
    return where(abs(x) < 0.5, near, where(x < 0, -far, far))


@_special
def erfc(x: Value) -> Value:
    tail = _tail(abs(x))
    return where(x < 0, 2 - tail, tail)


@_special
def erfcx(x: Value) -> Value:
    scaled = _scaled_tail(abs(x))
    return where(x < 0, 2 * exp(x * x) - scaled, scaled)


@_special
def ndtr(x: Value) -> Value:
    return 0.5 * erfc(x * -_ROOT_HALF)


@_special
def log_ndtr(x: Value) -> Value:
    half, square = 0.5 * _scaled_tail(abs(x) * _ROOT_HALF), x * x * 0.5
    return where(x < 0, log(half) - square, log1p(-half * exp(-square)))


def _tail(x: Value) -> Value:
    return exp(-x * x) * _scaled_tail(x)


def _scaled_tail(x: Value) -> Value:
    """`exp(x**2) * erfc(x)`, for `x >= 0`."""
    coefficients = _tail_coefficients(24 if x.dtype == FLOAT64 else 11)
    return _polynomial(1 - 2 * _CENTRE / (x + _CENTRE), coefficients) / (1 + 2 * x)


@cache
def _tail_coefficients(degree: int) -> list[float]:
    from scipy import special

    def smooth(t: Any) -> Any:
        x = _CENTRE * (1 + t) / (1 - t)
        return special.erfcx(x) * (1 + 2 * x)

    chebyshev = np.polynomial.chebyshev
    return list(map(float, chebyshev.cheb2poly(chebyshev.chebinterpolate(smooth, degree))))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


_special(expm1)
_special(log1p)
