"""The functions of `math`, and Python's searches of items whose number depends on the data."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from modelkit.builder.array_functions import implements

stands_for = partial(implements, traced=True)


def _checked(result: Any, *numbers: Any, overflows: bool = False) -> float:
    """Finite numbers must give a finite result, and only NaN may give NaN."""
    are_finite = are_numbers = np.True_
    for number in numbers:
        are_finite, are_numbers = are_finite & np.isfinite(number), are_numbers & ~np.isnan(number)
    is_infinite = np.isinf(result) & are_finite
    if overflows and is_infinite & (numbers[0] != 0):  # At 0 it is a pole, as in `pow(0, -1)`.
        raise OverflowError("math range error")
    if (np.isnan(result) & are_numbers) | is_infinite:
        raise ValueError("math domain error")
    return float(result)


def _on_floats(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    def apply(*numbers: Any) -> Any:
        if name.startswith("is") and np.result_type(*numbers).kind in "biu":
            return name == "isfinite"
        floats = [np.float64(float(number)) for number in numbers]
        result = function(*floats)
        return (
            result.item()
            if name in _TOTAL
            else _checked(result, *floats, overflows=name in _OVERFLOWING)
        )

    return apply


def _special(name: str) -> Callable[[Any], Any]:
    def apply(x: Any) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(x)

    return apply


def _whole(rounding: Callable[[Any], Any]) -> Callable[[Any], int]:
    return lambda x: int(rounding(x) if np.result_type(x).kind == "f" else x)


_TOTAL = {"atan", "atan2", "asinh", "tanh", "cbrt", "fabs", "copysign", "degrees", "radians"}
_TOTAL |= {"nextafter", "isnan", "isinf", "isfinite", "erf", "erfc"}
_OVERFLOWING = {"exp", "exp2", "expm1", "pow", "sinh", "cosh", "gamma"}
_PARTIAL = {"sqrt", "log2", "log10", "log1p", "fmod", "sin", "cos", "tan", "asin", "acos", "acosh"}
_PARTIAL |= {"atanh", "lgamma"}
_SCIPYS = {"erf": "erf", "erfc": "erfc", "gamma": "gamma", "lgamma": "gammaln"}

for _name in _TOTAL | _OVERFLOWING | _PARTIAL:
    _function = _special(_SCIPYS[_name]) if _name in _SCIPYS else getattr(np, _name)
    stands_for(getattr(math, _name))(_on_floats(_function, _name))
for _name in ("floor", "ceil", "trunc"):
    stands_for(getattr(math, _name))(_whole(getattr(np, _name)))

_log = _on_floats(np.log, "log")


@stands_for(math.log)
def log(x: Any, *base: Any) -> Any:
    return _log(x) / _log(*base) if base else _log(x)


@stands_for(math.hypot)
def hypot(*coordinates: Any) -> float:
    total = np.float64(0)
    for coordinate in coordinates:
        total = np.hypot(total, float(coordinate))
    return float(total)


@stands_for(math.dist)
def dist(p: Any, q: Any) -> float:
    total = 0.0
    for a, b in zip(p, q, strict=True):
        total = hypot(total, float(a) - float(b))
    return total


@stands_for(math.fsum)
def fsum(numbers: Any) -> float:
    """What each addition rounds away is summed apart, which doubles the digits."""
    total = lost = 0.0
    for number in numbers:
        x = float(number)
        new = total + x
        lost += (total - (new - (new - total))) + (x - (new - total))
        total = new
    return total + lost if math.isfinite(total) else total


@stands_for(math.prod)
def prod(numbers: Any, *, start: Any = 1) -> Any:
    for number in numbers:
        start = start * number
    return start


@stands_for("math.sumprod")
def sumprod(p: Any, q: Any) -> Any:
    return sum(a * b for a, b in zip(p, q, strict=True))


@stands_for(math.isclose)
def isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> bool:
    a, b = np.float64(float(a)), np.float64(float(b))
    allowed = np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol)
    return bool((a == b) | (np.isfinite(a - b) & (abs(a - b) <= allowed)))


@stands_for(math.modf)
def modf(x: Any) -> tuple[float, float]:
    fraction, whole = np.modf(float(x))
    return float(fraction), float(whole)


@stands_for(math.frexp)
def frexp(x: Any) -> tuple[float, int]:
    mantissa, exponent = np.frexp(np.float64(float(x)))
    return float(mantissa), int(exponent)


@stands_for(math.ldexp)
def ldexp(x: Any, i: Any) -> float:
    return _checked(
        np.ldexp(np.float64(float(x)), np.int64(operator.index(i))), float(x), overflows=True
    )


@stands_for(math.ulp)
def ulp(x: Any) -> float:
    size = np.float64(abs(float(x)))
    above, below = np.nextafter(size, np.inf), np.nextafter(size, 0.0)
    return float(np.where(np.isinf(above), size - below, above - size))


@stands_for(math.remainder)
def remainder(x: Any, y: Any) -> float:
    """What is left after the nearest multiple, or the even one of two that are equally near."""
    x, size = np.float64(float(x)), np.float64(abs(float(y)))
    rest = np.fmod(abs(x), size)
    is_odd = np.fmod(abs(x), 2 * size) >= size
    is_above = (rest > size - rest) | ((rest == size - rest) & is_odd)
    return _checked(np.copysign(1.0, x) * np.where(is_above, rest - size, rest), x, size)


@stands_for(math.gcd)
def gcd(*integers: Any) -> Any:
    a = 0
    for integer in integers:
        b = abs(operator.index(integer))
        while b:
            a, b = b, a % b
    return a


@stands_for(math.lcm)
def lcm(*integers: Any) -> Any:
    a = 1
    for integer in integers:
        b = abs(operator.index(integer))
        a = a // max(gcd(a, b), 1) * b
    return a


@stands_for(math.isqrt)
def isqrt(n: Any) -> int:
    n = operator.index(n)
    if n < 0:
        raise ValueError("isqrt() argument must be nonnegative")
    root = int(math.sqrt(n))  # Rounding may have moved it by one, either way.
    root -= root > 0 and root > n // root
    return int(root + (root + 1 <= n // (root + 1)))


@stands_for(math.factorial)
def factorial(n: Any) -> Any:
    return perm(n, n)


@stands_for(math.perm)
def perm(n: Any, k: Any = None) -> Any:
    n, k = _naturals(n, n if k is None else k)
    if k > n:
        return 0
    product = 1
    for factor in range(n - k + 1, n + 1):
        product *= factor
    return product


@stands_for(math.comb)
def comb(n: Any, k: Any) -> Any:
    n, k = _naturals(n, k)
    if k > n:
        return 0
    ways = 1
    for i in range(1, min(k, n - k) + 1):
        common = gcd(ways, i)  # Dividing first keeps each step within the size of the result.
        ways = ways // common * ((n - i + 1) // (i // common))
    return ways


def _naturals(n: Any, k: Any) -> tuple[Any, Any]:
    n, k = operator.index(n), operator.index(k)
    if n < 0 or k < 0:
        raise ValueError("the arguments must be non-negative integers")
    return n, k


# Python's searches of items whose number depends on the data.


def extreme(items: Any, is_beyond: Any, key: Any, *default: Any) -> Any:
    """`max` or `min`, with a key or a default."""
    if len(items) == 0:
        if default:
            return default[0]
        raise ValueError("max() or min() of an empty sequence")
    best = items[0]
    score = key(best) if key else best
    for position in range(1, len(items)):
        item = items[position]
        rival = key(item) if key else item
        if is_beyond(rival, score):
            best, score = item, rival
    return best


def index(items: Any, wanted: Any) -> Any:
    """`list.index`."""
    for position, item in enumerate(items):
        if item == wanted:
            return position
    raise ValueError("an item is not in the list")
