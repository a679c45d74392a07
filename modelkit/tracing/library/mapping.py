"""NumPy's functions that go over elements, rows or segments one by one."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from modelkit.arrays.core import lengths
from modelkit.builder.array_functions import implements
from modelkit.builder.symbols import Symbol
from modelkit.errors import UnsupportedError
from modelkit.tracing.calls import call_for_array
from modelkit.tracing.library.scalars import stands_for
from modelkit.tracing.numbers import NumberOrScalar
from modelkit.tracing.steps import Steps


@implements(np.ndindex)
def ndindex(*shape: Any) -> Steps:
    sizes = lengths(shape[0] if len(shape) == 1 else shape, "a size")

    def index(step: Any) -> tuple[Any, ...]:
        found = []
        for size in reversed(sizes[1:]):
            step, position = divmod(step, size)
            found.append(position)
        return (step, *reversed(found)) if sizes else ()

    steps = Steps(math.prod(sizes), index)
    return Steps(steps.count, index, steps)  # With a part, it is an iterator and is used up.


@stands_for(np.ndenumerate)
def ndenumerate(arr: Any) -> Any:
    array = np.asarray(arr)
    return map(lambda index: (index, array[index]), np.ndindex(array.shape))  # noqa: C417


@stands_for(np.fromiter)
def fromiter(iter: Any, dtype: Any, count: Any = -1) -> Any:
    items = np.array(list(iter), dtype)
    if count > len(items):
        raise ValueError("the iterator is too short")
    return items if count < 0 else items[:count]


@stands_for(np.apply_along_axis)
def apply_along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    rows = np.moveaxis(arr, axis, -1)
    outer = rows.shape[:-1]
    if math.prod(outer) == 0:
        raise ValueError("cannot apply_along_axis when any iteration dimensions are 0")
    if len(outer) != 1:
        rows = rows.reshape(math.prod(outer), rows.shape[-1])
    results = np.array(
        [np.array(_of_one_type(call_for_array(func1d, row, *args, **kwargs))) for row in rows]
    )
    results = results.reshape(outer + results.shape[1:])
    added = np.arange(results.ndim - len(outer))
    return np.moveaxis(results, list(added + len(outer)), list(added + axis % (len(outer) + 1)))


@stands_for(vars(np.vectorize)["_vectorize_call"], zero_d=True)
def vectorize(self: Any, func: Any, args: Any) -> Any:
    """As in NumPy, the function gets Python's numbers, and a first call shows its types."""
    if self.signature is not None:
        return self._vectorize_call_with_signature(func, args)
    arrays = np.broadcast_arrays(*args)
    columns, dtypes = [array.ravel() for array in arrays], self.otypes
    if dtypes is None:
        if columns[0].size == 0:
            raise ValueError("cannot call vectorize on size 0 inputs unless otypes is set")
        firsts = _several(func(*[column[0] for column in columns]))
        dtypes = [np.asarray(_of_one_type(first)).dtype for first in firsts]
    outputs = [np.zeros(columns[0].size, dtype) for dtype in dtypes]
    for i in range(columns[0].size):
        results = _several(func(*[column[i].item() for column in columns]))
        for output, result in zip(outputs, results, strict=True):
            output[i] = result if self.otypes else _of_one_type(result)
    outputs = [output.reshape(arrays[0].shape) for output in outputs]
    return tuple(outputs) if outputs[1:] else outputs[0]


def _of_one_type(result: Any) -> Any:
    """NumPy converts every result to the type of the first, so the data must not choose that."""
    if isinstance(result, NumberOrScalar) or (
        isinstance(result, Symbol) and result._may_be_integer
    ):
        raise UnsupportedError(
            "the type of the function's result depends on the data; give it one type on every path"
        )
    return result


def _several(result: Any) -> Any:
    return result if isinstance(result, tuple) else (result,)


def reduceat(ufunc: Any, array: Any, indices: Any, axis: int = 0, dtype: Any = None) -> Any:
    rows, starts = np.moveaxis(np.asarray(array, dtype), axis, 0), np.asarray(indices, np.intp)
    if ((starts < 0) | (starts >= len(rows))).any():
        raise IndexError("an index of reduceat is out of bounds")
    stops = np.maximum(np.append(starts[1:], len(rows)), starts + 1)
    parts = [ufunc.reduce(rows[starts[i] : stops[i]]) for i in range(len(starts))]
    return np.moveaxis(np.array(parts, dtype), 0, axis)


def accumulate(ufunc: Any, array: Any, axis: int = 0) -> Any:
    rows = np.moveaxis(array, axis, 0)
    totals = rows.astype(ufunc(rows[:0], rows[:0]).dtype)
    for i in range(1, len(totals)):
        totals[i] = ufunc(totals[i - 1], totals[i])
    return np.moveaxis(totals, 0, axis)


def reduce(ufunc: Any, array: Any, axis: Any = 0, *, keepdims: bool = False) -> Any:
    rows = np.ravel(array) if axis is None else np.moveaxis(array, axis, 0)
    identity = ufunc.reduce(np.zeros(0, rows.dtype))
    total = np.full(rows.shape[1:], identity)
    for row in rows:
        total = ufunc(total, row)
    axes = tuple(range(np.ndim(array))) if axis is None else axis
    return np.expand_dims(total, axes) if keepdims else total


def _offer(method: Any, *ufuncs: np.ufunc) -> None:
    for ufunc in ufuncs:
        stands_for((ufunc, method.__name__))(partial(method, ufunc))


# ONNX has no reduction for these.
_FOLDED = (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.gcd, np.hypot, np.logaddexp)

_offer(reduce, *_FOLDED)
_offer(accumulate, *_FOLDED, np.lcm, np.fmax, np.fmin, np.subtract, np.divide)
_offer(reduceat, *_FOLDED, np.add, np.multiply, np.maximum, np.minimum)
_offer(reduceat, np.logical_and, np.logical_or)
