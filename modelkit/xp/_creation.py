"""New arrays. Their sizes may be symbols."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from modelkit.builder.numpy.core import as_dtype
from modelkit.builder.numpy.joining import is_sequence
from modelkit.builder.value import Device, Value
from modelkit.errors import BuildValueError
from modelkit.protos.foreign import to_numpy
from modelkit.xp._calling import Array, DType, Length, Operand, Shape, call, call_any, create


def asarray(
    obj: Any,
    /,
    *,
    dtype: DType | None = None,
    device: Device | None = None,
    copy: bool | None = None,
) -> Value:
    """A value for an array, a number or nested lists, which may hold values and symbols.

    Example:
        >>> model = mk.trace(lambda x: x @ mk.xp.asarray([1.0, 2.0]), mk.float64["N", 2])
        >>> model.outputs
        {'output': double[N]}
    """
    if is_sequence(obj):
        obj = call(np.stack, obj)
    if isinstance(obj, Value) and not obj._is_weak and not copy:
        if dtype is None or as_dtype(dtype) == obj.dtype:
            return obj.to_device(device) if isinstance(device, Device) else obj
        if copy is False:
            raise BuildValueError(
                f"copy=False cannot convert {obj._described} to {as_dtype(dtype)}"
            )
    return create(np.array if copy else np.asarray, device, obj, dtype)


def from_dlpack(x: Any, /, *, device: Device | None = None, copy: bool | None = None) -> Value:
    """A constant with the elements of another library's array."""
    return asarray(x if isinstance(x, Value) else to_numpy(x), device=device, copy=copy)


def arange(
    start: float | Value,
    /,
    stop: float | Value | None = None,
    step: float | Value = 1,
    *,
    dtype: DType | None = None,
    device: Device | None = None,
) -> Value:
    """Evenly spaced numbers, without the last."""
    bounds = (0, start) if stop is None else (start, stop)
    return create(np.arange, device, *bounds, step, dtype=dtype)


def linspace(
    start: Operand,
    stop: Operand,
    /,
    num: Length,
    *,
    dtype: DType | None = None,
    device: Device | None = None,
    endpoint: bool = True,
) -> Value:
    """A given count of evenly spaced numbers."""
    return create(np.linspace, device, start, stop, num, endpoint, dtype=dtype)


def eye(
    n_rows: Length,
    n_cols: Length | None = None,
    /,
    *,
    k: Length = 0,
    dtype: DType | None = None,
    device: Device | None = None,
) -> Value:
    """A matrix with ones on one diagonal."""
    return create(np.eye, device, n_rows, n_cols, k, float if dtype is None else dtype)


def full(
    shape: Shape, fill_value: Operand, *, dtype: DType | None = None, device: Device | None = None
) -> Value:
    """An array of one number."""
    return create(np.full, device, shape, fill_value, dtype)


def full_like(
    x: Array, /, fill_value: Operand, *, dtype: DType | None = None, device: Device | None = None
) -> Value:
    """An array of one number, in the shape of another."""
    return call(np.full_like, asarray(x, device=device), fill_value, dtype)


def zeros(shape: Shape, *, dtype: DType | None = None, device: Device | None = None) -> Value:
    """An array of zeros."""
    return create(np.zeros, device, shape, dtype)


def zeros_like(x: Array, /, *, dtype: DType | None = None, device: Device | None = None) -> Value:
    """As `zeros`, in the shape of another array."""
    return call(np.zeros_like, asarray(x, device=device), dtype)


def ones(shape: Shape, *, dtype: DType | None = None, device: Device | None = None) -> Value:
    """An array of ones."""
    return create(np.ones, device, shape, dtype)


def ones_like(x: Array, /, *, dtype: DType | None = None, device: Device | None = None) -> Value:
    """As `ones`, in the shape of another array."""
    return call(np.ones_like, asarray(x, device=device), dtype)


def empty(shape: Shape, *, dtype: DType | None = None, device: Device | None = None) -> Value:
    """An array of zeros, since a graph has no memory to leave unset."""
    return create(np.empty, device, shape, dtype)


def empty_like(x: Array, /, *, dtype: DType | None = None, device: Device | None = None) -> Value:
    """As `empty`, in the shape of another array."""
    return call(np.empty_like, asarray(x, device=device), dtype)


def meshgrid(*arrays: Array, indexing: Literal["xy", "ij"] = "xy") -> tuple[Value, ...]:
    """A grid of coordinates from each vector."""
    return tuple(call_any(np.meshgrid, *arrays, indexing=indexing)) if arrays else ()


def tril(x: Array, /, *, k: Length = 0) -> Value:
    """The lower triangle of each matrix."""
    return call(np.tril, x, k)


def triu(x: Array, /, *, k: Length = 0) -> Value:
    """The upper triangle of each matrix."""
    return call(np.triu, x, k)
