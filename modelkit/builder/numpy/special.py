"""The ufuncs of `scipy.special`. They are registered by name, so SciPy need not be imported."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

import numpy as np

from modelkit.builder.array_functions import implements
from modelkit.builder.numpy.core import FLOAT32, FLOAT64, cast, node, operands, tensor
from modelkit.builder.numpy.logic import isinf, isnan, maximum, minimum, where
from modelkit.builder.numpy.transcendental import cos, exp, expm1, log, log1p, sin, sqrt
from modelkit.builder.value import Value

_Formula = Callable[..., Value]

_ROOT_HALF = math.sqrt(0.5)
_HALF_ROOT_PI = math.sqrt(math.pi) / 2
_BERNOULLI = [1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510]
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


def _in_float64(formula: _Formula) -> _Formula:
    """Likewise, for a formula whose steps would lose too many of the digits of float32."""

    @wraps(formula)
    def apply(*values: Value) -> Value:
        return cast(formula(*(cast(x, FLOAT64) for x in values)), values[0].dtype)

    return _special(apply)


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
    far = 1 - _tail(abs(x))
    return where(abs(x) < 0.5, _erf_near_zero(x), where(x < 0, -far, far))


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


@_in_float64
def erfinv(y: Value) -> Value:
    root = _inverse_erf(abs(y), 1 - abs(y))
    return where(y < 0, -root, root)


@_in_float64
def ndtri(p: Value) -> Value:
    root = _inverse_erf(abs(2 * p - 1), 2 * minimum(p, 1 - p)) / _ROOT_HALF
    return where(p < 0.5, -root, root)


@_in_float64
def gammaln(x: Value) -> Value:
    y = abs(x)
    near_two, above, below = _gamma_from_two(y, 8)
    large = (y - 0.5) * (log(y) - 1) + (_stirling(y) - 0.5)
    positive = where(y < 8, near_two + log(above) - log(below), large)
    sine = abs(_sin_pi(y))
    reflected = where(sine == 0, np.inf, math.log(math.pi) - log(y) - log(sine) - positive)
    return where(isinf(x), x, where(x < 0, reflected, positive))


@_in_float64
def gamma(x: Value) -> Value:
    y = abs(x)
    near_two, above, below = _gamma_from_two(y, 24)  # So the factorials that fit are exact.
    # `gamma(y)` is `rest * root`, in two parts so that no step overflows before the result does.
    bounded = minimum(y, 200)
    root = where(y < 24, 1, bounded ** (bounded * 0.5 - 0.25))
    large = root * exp(_stirling(y)) * exp(-bounded)
    rest, sine = where(y < 24, exp(near_two) * above / below, large), _sin_pi(y)
    reflected = where(sine == 0, np.nan, -math.pi / sine / (y * rest) / root)
    return where(y < 1e-20, 1 / x, where(x < 0, reflected, rest * root))


@_in_float64
def betaln(a: Value, b: Value) -> Value:
    low, high = minimum(a, b), maximum(a, b)
    # At a pole that the one of the sum cancels, the limit is a value elsewhere.
    is_limit = (node("Round", a) == a) & (node("Round", b) == b) & (high > 0) & (a + b <= 0)
    low = where(is_limit, 1 - a - b, low)
    total, first = high + low, gammaln(low)
    # Two large logarithms would cancel, so Stirling's formula gives their difference.
    far = low * (1 - log(total)) - (high - 0.5) * log1p(low / high)
    far = far + (_stirling(high) - _stirling(total))
    rest = where((high > 8) & (total > 8), far, gammaln(high) - gammaln(total))
    return where(isinf(first), first, where(high == np.inf, -high, first + rest))


@_in_float64
def psi(x: Value) -> Value:
    """SciPy's `digamma` is another name for it."""
    y = where(x < 0, 1 - x, x)
    far = y + 8
    square = 1 / (far * far)
    series = _polynomial(square, [b / (2 * k + 2) for k, b in enumerate(_BERNOULLI)])
    total = log(far) - 0.5 / far - series * square
    for step in range(7, 0, -1):
        total = total - 1 / (y + step)
    total, angle = total - 1 / y, (x - node("Round", x)) * math.pi
    reflected = where(angle == 0, np.nan, total - math.pi * cos(angle) / sin(angle))
    return where(x < 0, reflected, total)


def _inverse_erf(centre: Value, tail: Value) -> Value:
    """Where erf is `centre` and erfc is `tail`: Winitzki's guess, and then Halley's method."""
    is_near, log_tail = centre < 0.5, log(tail)
    logarithm = log_tail + log1p(centre)
    middle = 2 / (math.pi * 0.147) + logarithm * 0.5
    x = where(centre < 1e-3, centre, sqrt(sqrt(middle * middle - logarithm / 0.147) - middle))
    for _ in range(3):
        near = (_erf_near_zero(x) - centre) * exp(x * x)
        step = where(is_near, near, exp(log_tail + x * x) - _scaled_tail(x)) * _HALF_ROOT_PI
        x = x - step / (1 + x * step)
    return where(tail == 0, np.inf, x)


def _gamma_from_two(y: Value, limit: int) -> tuple[Value, Value, Value]:
    """`a`, `b` and `c` such that `gamma(y)` is `exp(a) * b / c`, for `0 <= y < limit`."""
    whole = node("Round", y)
    offset, above = y - whole, tensor(1, FLOAT64)
    for factor in range(2, limit):
        above = above * where(whole > factor, offset + factor, 1)
    below = where(whole > 1, 1, where(whole > 0, y, y * (1 + y)))
    return offset * _polynomial(2 * offset, _gamma_coefficients()), above, below


def _stirling(y: Value) -> Value:
    """`gammaln(y) - (y - 0.5) * log(y) + y`, for `y >= 8`."""
    series = [b / ((2 * k + 2) * (2 * k + 1)) for k, b in enumerate(_BERNOULLI)]
    return _polynomial(1 / (y * y), series) / y + math.log(2 * math.pi) / 2


def _sin_pi(x: Value) -> Value:
    whole = node("Round", x)
    sine = sin((x - whole) * math.pi)
    return where(node("Round", whole * 0.5) * 2 == whole, sine, -sine)


def _erf_near_zero(x: Value) -> Value:
    taylor = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(13)]
    return x * _polynomial(x * x, taylor) / _HALF_ROOT_PI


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

    return _fitted(smooth, degree)


@cache
def _gamma_coefficients() -> list[float]:
    """Those of `gammaln(2 + z) / z` in `2 * z`. The degree is odd, so that no sample is at 0."""
    from scipy import special

    return _fitted(lambda t: special.gammaln(2 + t / 2) / (2 + t / 2 - 2), 19)


def _fitted(smooth: Callable[[Any], Any], degree: int) -> list[float]:
    chebyshev = np.polynomial.chebyshev
    return list(map(float, chebyshev.cheb2poly(chebyshev.chebinterpolate(smooth, degree))))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


_special(expm1)
_special(log1p)
