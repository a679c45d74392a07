"""Roots, exponentials, logarithms, trigonometry and the ufuncs of `scipy.special`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

import numpy as np

from modelkit.arrays.arithmetic import as_float, copysign, float_operands, sign
from modelkit.arrays.core import FLOAT32, FLOAT64, cast, kind, node, operands, tensor
from modelkit.arrays.logic import clip, isinf, isnan, maximum, minimum, signbit, where
from modelkit.arrays.widening import compute, in_full_precision
from modelkit.builder.array_functions import implements
from modelkit.builder.calls.append import dtype_of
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
    """Near zero `exp(x) - 1` cancels, and this form of it does nowhere."""
    return tanh(x * 0.5) * (exp(x) + 1)


@_formula(np.log1p)
def log1p(x: Value) -> Value:
    """The logarithm of `1 + x` as it was rounded, corrected near zero by what the rounding lost."""
    near = clip(x, -0.5, 0.5)
    rounded = 1 + near
    return log(1 + x) + (near - (rounded - 1)) / rounded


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


# The ufuncs of `scipy.special`. They are registered by name, so SciPy need not be imported.

_Special = Callable[..., Value]

_ROOT_HALF = math.sqrt(0.5)
_HALF_ROOT_PI = math.sqrt(math.pi) / 2
_BERNOULLI = [1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510]
_CENTRE = 3.75
"""`(x - 3.75) / (x + 3.75)` maps the numbers from 0 up to where a polynomial fits erfcx well."""


def _special(formula: _Special) -> _Special:
    """Register a formula under its name. SciPy has loops for float32 and float64 alone."""

    @wraps(formula)
    def apply(*items: Any) -> Value:
        values = operands(*items)
        return formula(*(x if x.dtype == FLOAT32 else cast(x, FLOAT64) for x in values))

    implements(f"scipy.special.{formula.__name__}")(apply)
    return formula


def _in_float64(formula: _Special) -> _Special:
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
