"""Reductions, the positions of extremes, and running totals."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np

from modelkit.engine.checks import as_ints, as_scalar, normal_axes, normal_axis
from modelkit.engine.registry import Run, kernel, kernel_factory
from modelkit.engine.values import typed
from modelkit.protos.elements import Array

_Axes = tuple[int, ...]
_Reduce = Callable[[Array, _Axes], Any]
"""Reduces some axes of an array, leaving them with size 1."""


def _reduction(name: str) -> Callable[[_Reduce], _Reduce]:
    """Register an operator at every opset. `axes` began as an attribute and became an input."""

    def register(reduce: _Reduce) -> _Reduce:
        @kernel_factory(name, widen=True, fresh=True)
        def prepare(*, keepdims: int, axes: list[int] | None, noop_with_empty_axes: int = 0) -> Run:
            stated = tuple(axes or ())

            def run(x: Array, axes_input: Array | None = None) -> Array:
                listed = stated if axes_input is None else tuple(as_ints(axes_input))
                chosen = _chosen_axes(listed, x.ndim, noop_with_empty_axes)
                result = np.asarray(reduce(x, chosen), x.dtype)
                return result if keepdims else result.squeeze(chosen)

            return run

        return reduce

    return register


@lru_cache(256)  # Working this out takes as long as a small reduction.
def _chosen_axes(listed: _Axes, rank: int, noop_with_empty_axes: int) -> _Axes:
    return normal_axes(listed if listed or noop_with_empty_axes else range(rank), rank)


@_reduction("ReduceSum")
def _sum(x: Array, axes: _Axes) -> Any:
    return np.add.reduce(x, axes, keepdims=True)


@_reduction("ReduceProd")
def _product(x: Array, axes: _Axes) -> Any:
    return np.multiply.reduce(x, axes, keepdims=True)


@_reduction("ReduceMax")
def _max(x: Array, axes: _Axes) -> Any:
    return np.maximum.reduce(x, axes, keepdims=True, initial=_extremes(x.dtype)[0])


@_reduction("ReduceMin")
def _min(x: Array, axes: _Axes) -> Any:
    return np.minimum.reduce(x, axes, keepdims=True, initial=_extremes(x.dtype)[1])


@_reduction("ReduceMean")
def _mean(x: Array, axes: _Axes) -> Any:
    """The mean of nothing is undefined. In onnxruntime it is 0."""
    total = _sum(x, axes)
    count = x.size // total.size if x.size else 1
    if x.dtype.kind == "f":
        return total / typed(count, x.dtype)
    # Summing quotients and remainders apart is exact, and cannot overflow.
    quotients, remainders = np.divmod(x, count)
    carry, left = np.divmod(_sum(remainders, axes), count)
    floor = _sum(quotients, axes) + carry
    return floor + ((floor < 0) & (left != 0))


@_reduction("ReduceL1")
def _l1(x: Array, axes: _Axes) -> Any:
    return _sum(abs(x), axes)


@_reduction("ReduceSumSquare")
def _sum_square(x: Array, axes: _Axes) -> Any:
    return _sum(x * x, axes)


@_reduction("ReduceL2")
def _l2(x: Array, axes: _Axes) -> Any:
    norms = np.sqrt(_sum_square(_as_float(x), axes))
    if x.dtype.kind == "f" or norms.max(initial=0) < 2**26:  # Beyond, float64 rounds the squares.
        return norms
    squares = _sum_square(np.array(x, object, ndmin=1), axes)
    roots = [min(math.isqrt(square), _extremes(x.dtype)[1]) for square in squares.flat]
    return np.array(roots, x.dtype).reshape(norms.shape)


@_reduction("ReduceLogSum")
def _log_sum(x: Array, axes: _Axes) -> Any:
    return np.log(_sum(_as_float(x), axes))


@_reduction("ReduceLogSumExp")
def _log_sum_exp(x: Array, axes: _Axes) -> Any:
    peak = _max(x, axes)
    if x.dtype.kind == "f":
        shift = np.where(np.isfinite(peak), peak, 0)
        return np.log(_sum(np.exp(x - shift), axes)) + shift
    # Only what the others add to the peak is a float. The result truncates towards zero.
    gaps = (peak.astype(np.uint64) - x.astype(np.uint64)).astype(np.float64)
    gain = np.log(np.maximum(_sum(np.exp(-gaps), axes), 1))
    floor = peak + gain.astype(x.dtype)
    return floor + ((floor < 0) & (gain % 1 != 0))


def _as_float(x: Array) -> Array:
    return x if x.dtype.kind == "f" else x.astype(np.float64)


@cache
def _extremes(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def _position_of(find: Run) -> Run:
    def run(x: Array, *, axis: int, keepdims: int, select_last_index: int = 0) -> Array:
        axis = normal_axis(axis, x.ndim)
        found = find(np.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
        return np.asarray(x.shape[axis] - 1 - found if select_last_index else found, np.int64)

    return run


kernel("ArgMax", widen=True, fresh=True)(_position_of(np.argmax))
kernel("ArgMin", widen=True, fresh=True)(_position_of(np.argmin))


def _running(ufunc: np.ufunc) -> Run:
    def run(x: Array, axis: Array, *, exclusive: int, reverse: int) -> Array:
        along = normal_axis(as_scalar(axis, "axis"), x.ndim)
        result = np.full(x.shape, ufunc.identity, x.dtype)
        source, target = (np.moveaxis(a, along, 0)[:: -1 if reverse else 1] for a in (x, result))
        if exclusive:
            source, target = source[:-1], target[1:]
        if math.prod(x.shape[along + 1 :]) < 256:
            ufunc.accumulate(source, 0, x.dtype, target)
            return result
        target[:1] = source[:1]
        for i in range(1, len(source)):  # `accumulate` would go through memory column by column.
            ufunc(target[i - 1], source[i], target[i])
        return result

    return run


kernel("CumSum", widen=True, fresh=True)(_running(np.add))
kernel("CumProd", widen=True, fresh=True)(_running(np.multiply))


@kernel("LogCumSumExp", widen=True, fresh=True)
def log_cum_sum_exp(x: Array, *, axis: int) -> Array:
    totals = np.logaddexp.accumulate(x, normal_axis(axis, x.ndim), np.float64)
    return totals.astype(x.dtype, copy=False)
