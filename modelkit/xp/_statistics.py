"""Reductions and running totals."""

from __future__ import annotations

import numpy as np

from modelkit.builder.value import Value
from modelkit.xp._calling import (
    Array,
    Axes,
    DType,
    call,
)


def all(x: Array, /, *, axis: Axes | None = None, keepdims: bool = False) -> Value:
    """Whether every element is true."""
    return call(np.all, x, axis, keepdims=keepdims)


def any(x: Array, /, *, axis: Axes | None = None, keepdims: bool = False) -> Value:
    """Whether some element is true."""
    return call(np.any, x, axis, keepdims=keepdims)


def count_nonzero(x: Array, /, *, axis: Axes | None = None, keepdims: bool = False) -> Value:
    """How many elements are not zero."""
    return call(np.count_nonzero, x, axis, keepdims=keepdims)


def max(x: Array, /, *, axis: Axes | None = None, keepdims: bool = False) -> Value:
    """The greatest element, or NaN if there is one."""
    return call(np.max, x, axis, keepdims=keepdims)


def min(x: Array, /, *, axis: Axes | None = None, keepdims: bool = False) -> Value:
    """The least element, or NaN if there is one."""
    return call(np.min, x, axis, keepdims=keepdims)


def mean(x: Array, /, *, axis: Axes | None = None, keepdims: bool = False) -> Value:
    """The arithmetic mean."""
    return call(np.mean, x, axis, keepdims=keepdims)


def sum(
    x: Array, /, *, axis: Axes | None = None, dtype: DType | None = None, keepdims: bool = False
) -> Value:
    """The sum."""
    return call(np.sum, x, axis, dtype, keepdims=keepdims)


def prod(
    x: Array, /, *, axis: Axes | None = None, dtype: DType | None = None, keepdims: bool = False
) -> Value:
    """The product."""
    return call(np.prod, x, axis, dtype, keepdims=keepdims)


def std(
    x: Array, /, *, axis: Axes | None = None, correction: float = 0.0, keepdims: bool = False
) -> Value:
    """The standard deviation."""
    return call(np.std, x, axis, ddof=correction, keepdims=keepdims)


def var(
    x: Array, /, *, axis: Axes | None = None, correction: float = 0.0, keepdims: bool = False
) -> Value:
    """The variance."""
    return call(np.var, x, axis, ddof=correction, keepdims=keepdims)


def cumulative_sum(
    x: Array,
    /,
    *,
    axis: int | None = None,
    dtype: DType | None = None,
    include_initial: bool = False,
) -> Value:
    """The running sum."""
    return call("numpy.cumulative_sum", x, axis=axis, dtype=dtype, include_initial=include_initial)


def cumulative_prod(
    x: Array,
    /,
    *,
    axis: int | None = None,
    dtype: DType | None = None,
    include_initial: bool = False,
) -> Value:
    """The running product."""
    return call("numpy.cumulative_prod", x, axis=axis, dtype=dtype, include_initial=include_initial)


def diff(
    x: Array,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: Array | None = None,
    append: Array | None = None,
) -> Value:
    """The differences between neighbours."""
    edges = {"prepend": prepend, "append": append}
    return call(np.diff, x, n, axis, **{k: edge for k, edge in edges.items() if edge is not None})
