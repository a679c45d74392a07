"""NumPy's functions that move elements about, or ask about shapes, memory and digits."""

from __future__ import annotations

import math
from functools import reduce
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any

import numpy as np

from modelkit.arrays.core import broadcast_sizes, draft, lengths, require, size_of
from modelkit.builder import memory
from modelkit.builder.array_functions import implements
from modelkit.builder.value import Value
from modelkit.errors import UnsupportedError
from modelkit.graph.journal import is_library, users_frame
from modelkit.tracing.library.scalars import stands_for


class _Converter(list[Any]):
    """What NumPy's own source uses to give subclasses back, and so does nothing here."""

    def as_arrays(self, **_: Any) -> Any:
        return self

    def wrap(self, array: Any, **_: Any) -> Any:
        return array


@stands_for("numpy._core._multiarray_umath._array_converter")
def array_converter(*items: Any) -> _Converter:
    return _Converter([np.asarray(item) for item in items])


@implements(np.broadcast_shapes)
def broadcast_shapes(*shapes: Any) -> tuple[Any, ...]:
    backwards = [lengths(shape, "a size")[::-1] for shape in shapes]
    columns = zip_longest(*backwards, fillvalue=1)
    return tuple(reduce(_broadcast_size, column) for column in columns)[::-1]


def _broadcast_size(a: Any, b: Any) -> Any:
    require((a == b) | (a == 1) | (b == 1), ValueError, "the shapes cannot be broadcast together")
    [known] = broadcast_sizes((size_of(a),), (size_of(b),))
    if known is None:
        return a + (a == 1) * (b - 1)
    return a if size_of(a) == known else b


@stands_for(np.broadcast)
def broadcast(*arrays: Any) -> Any:
    shape = np.broadcast_shapes(*[np.shape(array) for array in arrays])
    return SimpleNamespace(shape=shape, ndim=len(shape), nd=len(shape), size=math.prod(shape))


@implements(np.shares_memory, np.may_share_memory)
def shares_memory(a: Any, b: Any, /, max_work: Any = None) -> Any:
    if watcher := memory.WATCHER.get():
        a, b = (watcher.mirror(draft(), x) if isinstance(x, np.ndarray) else x for x in (a, b))
    if not (isinstance(a, Value) and isinstance(b, Value) and memory.may_share(a, b)):
        return False
    frame = users_frame()
    if frame and is_library(frame.f_code.co_filename):
        return True  # A library asks only to learn whether it must make a copy.
    if a is not b:
        raise UnsupportedError("whether these two overlap is not known; take a copy() of one")
    return a.size > 0


@stands_for(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    array, axis = (np.ravel(arr), 0) if axis is None else (np.asarray(arr), axis)
    count = array.shape[axis]
    if not isinstance(obj, slice) and np.ndim(obj) == 0:
        position, kept = _position(obj, count, count), np.arange(count - 1)
        return np.take(array, kept + (kept >= position), axis)
    is_kept = np.ones(count, bool)
    is_kept[obj if isinstance(obj, slice) else (obj,)] = False
    return np.compress(is_kept, array, axis)


@stands_for(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    array, axis = (np.ravel(arr), 0) if axis is None else (np.asarray(arr), axis)
    count, shape = array.shape[axis], list(array.shape)
    places = np.arange(count)[obj] if isinstance(obj, slice) else np.asarray(obj)
    if places.dtype.kind == "f" and places.size == 0:  # An empty list.
        places = places.astype(np.intp)
    if places.ndim > 1 or places.dtype == bool:
        raise UnsupportedError("the places must be an integer, a slice or a vector of integers")
    new = np.array(values, array.dtype, ndmin=array.ndim)
    new = new if places.ndim else np.moveaxis(new, 0, axis)
    shape[axis] = new.shape[axis] if places.size == 1 else places.size
    new = np.broadcast_to(new, shape)
    if places.ndim == 0:
        before, after = np.split(array, [_position(obj, count, count + 1)], axis)
        return np.concatenate([before, new, after], axis)
    # Each new element goes before the old one at its place, and after earlier ones at that place.
    places = np.broadcast_to(_position(places, count, count + 1), shape[axis])
    order = np.argsort(np.append(places, np.arange(count)), stable=True)
    return np.take(np.concatenate([new, array], axis), order, axis)


def _position(index: Any, count: Any, limit: Any) -> Any:
    if np.asarray(index).dtype.kind not in "iu" or np.any((index < -count) | (index >= limit)):
        raise IndexError("an index is out of bounds, or is no integer")
    return index + (index < 0) * count


@stands_for(np.resize, order="C")
def resize(a: Any, new_shape: Any) -> Any:
    source, result = np.ravel(a), np.zeros(new_shape, np.asarray(a).dtype)
    if source.size == 0:
        return result
    return source[np.arange(result.size) % source.size].reshape(result.shape)


@stands_for(np.block)
def block(arrays: Any) -> Any:
    depth, rank = _nesting(arrays)
    return _joined(arrays, depth, max(depth, rank))


def _nesting(item: Any) -> tuple[int, int]:
    """How deep the lists go, and the greatest rank in them."""
    if isinstance(item, tuple):
        raise TypeError("only lists can arrange blocks, not tuples")
    if not isinstance(item, list):
        return 0, np.ndim(item)
    depths, ranks = zip(*[_nesting(part) for part in item], strict=True)
    if len(set(depths)) > 1:
        raise ValueError("the depths of the lists do not match")
    return depths[0] + 1, max(ranks)


def _joined(item: Any, depth: int, rank: int) -> Any:
    if depth == 0:
        return np.array(item, ndmin=rank)
    return np.concatenate([_joined(part, depth - 1, rank) for part in item], axis=-depth)


@stands_for(np.trim_zeros, view=True)
def trim_zeros(filt: Any, trim: str = "fb", axis: Any = None) -> Any:
    if np.ndim(filt) != 1 or isinstance(filt, list | tuple):
        raise UnsupportedError("only an array of one axis can be trimmed")
    kept = np.flatnonzero(filt)
    start = kept.min(initial=len(filt)) if "f" in trim.lower() else 0
    return filt[start : kept.max(initial=-1) + 1 if "b" in trim.lower() else None]


@stands_for(np.choose)
def choose(a: Any, choices: Any, *, mode: str = "raise") -> Any:
    if np.asarray(a).dtype.kind not in "biu":
        raise TypeError("the choices are made by integers")
    index = _within(np.asarray(a, np.intp), len(choices), mode)
    if mode == "raise" and ((index < 0) | (index >= len(choices))).any():
        raise ValueError("invalid entry in choice array")
    if isinstance(choices, list | tuple):
        dtype = np.result_type(*[x if np.isscalar(x) else np.asarray(x) for x in choices])
        choices = np.stack(np.broadcast_arrays(*[np.asarray(x, dtype) for x in choices]))
    return choices[(index, *np.indices(choices.shape[1:], sparse=True))]


@stands_for(np.put)
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    positions = _within(np.ravel(np.asarray(ind, np.intp)), a.size, mode)
    if a.size == 0 and positions.size > 0:
        raise IndexError("cannot replace elements of an empty array")
    if np.size(v) > 0:
        flat = a.flatten()
        flat[positions] = np.resize(np.asarray(v, a.dtype), positions.size)
        a[...] = flat.reshape(a.shape)


@stands_for(np.putmask)
def putmask(a: Any, /, mask: Any, values: Any) -> None:
    chosen = np.reshape(mask, a.shape).astype(bool)
    if np.size(values) > 0:
        a[...] = np.where(chosen, np.resize(np.asarray(values, a.dtype), a.shape), a)


@stands_for(np.place)
def place(arr: Any, mask: Any, vals: Any) -> None:
    positions = np.flatnonzero(np.reshape(mask, arr.shape))
    if np.size(vals) == 0 and positions.size > 0:
        raise ValueError("cannot insert from an empty array")
    put(arr, positions, vals)


@stands_for(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    if a.ndim < 2 or (a.ndim > 2 and min(a.shape) != max(a.shape)):
        raise ValueError("the array must be a matrix, or have more axes, all equally long")
    end = a.size if wrap or a.ndim > 2 else min(a.size, a.shape[1] ** 2)
    put(a, np.arange(0, end, sum(a.shape[1] ** k for k in range(a.ndim))), val)


@stands_for(np.diagflat)
def diagflat(v: Any, k: int = 0) -> Any:
    return np.diag(np.ravel(v), k)


def _within(index: Any, count: Any, mode: str) -> Any:
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode is 'raise', 'wrap' or 'clip', not {mode!r}")
    if mode == "clip":
        return index.clip(0, count - 1)
    return index % count if mode == "wrap" else index


@stands_for(np.lexsort)
def lexsort(keys: Any, axis: int = -1) -> Any:
    order = np.argsort(keys[0], axis, stable=True)
    for key in keys[1:]:
        ranked = np.take_along_axis(np.asarray(key), order, axis)
        if np.shape(key) != order.shape:
            raise ValueError("all keys need to be the same shape")
        order = np.take_along_axis(order, np.argsort(ranked, axis, stable=True), axis)
    return order


@stands_for("numpy.minmax")
def minmax(a: Any, axis: Any = None, **options: Any) -> Any:
    return np.min(a, axis, **options), np.max(a, axis, **options)


@stands_for("numpy.matvec")
def matvec(x1: Any, x2: Any, /) -> Any:
    return (x1 @ np.expand_dims(x2, -1))[..., 0]


@stands_for("numpy.vecmat")
def vecmat(x1: Any, x2: Any, /) -> Any:
    return (np.expand_dims(x1, -2).conj() @ x2)[..., 0, :]


# NumPy's functions of the digits of numbers: divisors, bits and exponents.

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
