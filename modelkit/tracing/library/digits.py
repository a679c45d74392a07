"""NumPy's functions of the digits of numbers: divisors, bits and exponents."""

from __future__ import annotations

from typing import Any

import numpy as np

from modelkit.tracing.library.scalars import stands_for

_BIT_VALUES = {"big": 128 >> np.arange(8), "little": 1 << np.arange(8)}


@stands_for(np.gcd)
def gcd(x1: Any, x2: Any, /) -> Any:
    a, b = _integers(x1, x2)
    while b.any():
        a, b = np.where(b == 0, a, b), a % b
    return abs(a)


@stands_for(np.lcm)
def lcm(x1: Any, x2: Any, /) -> Any:
    a, b = _integers(x1, x2)
    return abs(a // gcd(a, b)) * abs(b)


def _integers(*items: Any) -> Any:
    dtype = np.result_type(*[x if np.isscalar(x) else np.asarray(x) for x in items])
    if dtype.kind not in "iu":
        raise TypeError(f"the operands must be integers, not {dtype}")
    return np.broadcast_arrays(*[np.asarray(item, dtype) for item in items])


@stands_for(np.bitwise_count)
def bitwise_count(x: Any, /) -> Any:
    [number] = _integers(x)
    places = np.arange(8 * number.itemsize, dtype=number.dtype)
    return (abs(number)[..., None] >> places & 1).sum(axis=-1, dtype=np.uint8)


@stands_for(np.packbits)
def packbits(a: Any, /, axis: Any = None, bitorder: str = "big") -> Any:
    if a.dtype.kind not in "biu":
        raise TypeError("only integers and bools can be packed")
    bits = (np.ravel(a) if axis is None else np.moveaxis(a, axis, -1)) != 0
    *outer, count = bits.shape
    padded = np.concatenate([bits, np.zeros((*outer, -count % 8), bool)], axis=-1)
    packed = padded.reshape(*outer, (count + 7) // 8, 8) @ _BIT_VALUES[bitorder]
    return np.moveaxis(packed.astype(np.uint8), -1, axis or 0)


@stands_for(np.unpackbits)
def unpackbits(a: Any, /, axis: Any = None, count: Any = None, bitorder: str = "big") -> Any:
    if a.dtype != np.uint8:
        raise TypeError("only uint8 can be unpacked")
    packed = np.ravel(a) if axis is None else np.moveaxis(a, axis, -1)
    *outer, size = packed.shape
    bits = (packed[..., None] // _BIT_VALUES[bitorder].astype(np.uint8) % 2).reshape(
        *outer, 8 * size
    )
    if count is not None:
        if count < -8 * size:
            raise ValueError("-count is larger than the number of elements")
        padding = np.zeros((*outer, max(count - 8 * size, 0)), np.uint8)
        bits = np.concatenate([bits, padding], axis=-1)[..., :count]
    return np.moveaxis(bits, -1, axis or 0)


@stands_for(np.ldexp)
def ldexp(x1: Any, x2: Any, /) -> Any:
    """No float holds every power, so there are three factors. Only the last can round."""
    x, [exponent] = _floats(x1), _integers(x2)
    whole = exponent.astype(np.float64)
    last = whole.clip(-1022, 1023)
    middle = (whole - last).clip(-1022, 1023)
    first = (whole - last - middle).clip(-1022, 1023)
    return (x.astype(np.float64) * 2.0**first * 2.0**middle * 2.0**last).astype(x.dtype)


@stands_for(np.frexp)
def frexp(x: Any, /) -> tuple[Any, Any]:
    x = _floats(x)
    is_ordinary = np.isfinite(x) & (x != 0)
    size = np.where(is_ordinary, abs(x.astype(np.float64)), 0.5)
    nearest = np.rint(np.log2(size)).astype(np.int32)
    exponent = nearest + (ldexp(size, -nearest) >= 1)
    return ldexp(x, -exponent), exponent


@stands_for(np.spacing)
def spacing(x: Any, /) -> Any:
    x = _floats(x)
    return np.nextafter(x, np.where(x < 0, -np.inf, np.inf).astype(x.dtype)) - x


def _floats(x: Any) -> Any:
    array = np.asarray(x)
    return array.astype(np.promote_types(array.dtype, np.float16))
