"""Searching, sorting and sets."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from modelkit.builder.value import Value
from modelkit.xp._calling import (
    Array,
    Operand,
    call,
    call_any,
)


class UniqueAll(NamedTuple):
    """What `unique_all` gives."""

    values: Value
    indices: Value
    inverse_indices: Value
    counts: Value


class UniqueCounts(NamedTuple):
    """What `unique_counts` gives."""

    values: Value
    counts: Value


class UniqueInverse(NamedTuple):
    """What `unique_inverse` gives."""

    values: Value
    inverse_indices: Value


def argmax(x: Array, /, *, axis: int | None = None, keepdims: bool = False) -> Value:
    """The position of the first greatest element."""
    return call(np.argmax, x, axis, keepdims=keepdims)


def argmin(x: Array, /, *, axis: int | None = None, keepdims: bool = False) -> Value:
    """The position of the first least element."""
    return call(np.argmin, x, axis, keepdims=keepdims)


def nonzero(x: Array, /) -> tuple[Value, ...]:
    """For each axis, the positions of the elements that are not zero."""
    return tuple(call_any(np.nonzero, x))


def searchsorted(
    x1: Array,
    x2: Operand,
    /,
    *,
    side: Literal["left", "right"] = "left",
    sorter: Array | None = None,
) -> Value:
    """Where elements would go in a sorted vector."""
    return call(np.searchsorted, x1, x2, side, sorter)


def isin(x1: Operand, x2: Operand, /, *, invert: bool = False) -> Value:
    """Whether each element is among those of another array."""
    return call(np.isin, x1, x2, invert=invert)


def sort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Value:
    """Sort along an axis."""
    result = call(np.sort, x, axis, stable=True)
    return call(np.flip, result, axis) if descending else result


def argsort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Value:
    """The positions that sort an axis. Equal elements always keep their order."""
    if not descending:
        return call(np.argsort, x, axis, stable=True)
    backwards = argsort(call(np.flip, x, axis), axis=axis)
    return call(np.subtract, x.shape[axis] - 1, call(np.flip, backwards, axis))


def unique_all(x: Array, /) -> UniqueAll:
    """The distinct elements, where each first is, which each element is, and their counts."""
    return UniqueAll(*call_any(np.unique, x, True, True, True, equal_nan=False))


def unique_counts(x: Array, /) -> UniqueCounts:
    """The distinct elements, and how often each occurs."""
    return UniqueCounts(*call_any(np.unique, x, return_counts=True, equal_nan=False))


def unique_inverse(x: Array, /) -> UniqueInverse:
    """The distinct elements, and which of them each element is."""
    return UniqueInverse(*call_any(np.unique, x, return_inverse=True, equal_nan=False))


def unique_values(x: Array, /) -> Value:
    """The distinct elements, in order. Each NaN is distinct."""
    return call(np.unique, x, equal_nan=False)
