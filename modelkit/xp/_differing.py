"""The functions whose parameters or meaning differ from NumPy's, or from NumPy 2.0's."""

from __future__ import annotations

from typing import Any

import numpy as np

from modelkit.builder.numpy.core import as_dtype
from modelkit.builder.value import Device, Value
from modelkit.errors import BuildValueError, UnsupportedError
from modelkit.protos.foreign import to_numpy
from modelkit.xp._calling import Array, DType, Length, Operand, Shape, call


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
    if isinstance(obj, Value) and isinstance(device, Device):
        obj.to_device(device)
    if isinstance(obj, Value) and copy is False and as_dtype(dtype or obj.dtype) != obj.dtype:
        raise BuildValueError(f"copy=False cannot convert {obj._described} to {as_dtype(dtype)}")
    return call(np.array if copy else np.asarray, obj, dtype, device=device)


def from_dlpack(x: Any, /, *, device: Device | None = None, copy: bool | None = None) -> Value:
    """A constant with the elements of another library's array."""
    return asarray(x if isinstance(x, Value) else to_numpy(x), device=device, copy=copy)


def reshape(x: Array, /, shape: Shape, *, copy: bool | None = None) -> Value:
    """Give an array another shape. The result is a view wherever NumPy's is."""
    result = call(np.reshape, x, shape, copy=copy) if copy is False else call(np.reshape, x, shape)
    if copy is False and isinstance(x, Value) and x.ndim and result._root is not x._root:
        raise UnsupportedError(
            f"whether {x._described} can be reshaped without a copy rests on its memory layout; "
            "leave out copy=False"
        )
    return result.copy() if copy else result


def expand_dims(x: Array, /, axis: int | tuple[int, ...] = 0) -> Value:
    """Add axes of size 1. The standard had this default until 2024.12."""
    return call(np.expand_dims, x, axis)


def take_along_axis(x: Array, indices: Array, /, *, axis: int = -1) -> Value:
    """For each row along an axis, the elements at its own positions."""
    return call(np.take_along_axis, x, indices, axis)


def clip(x: Array, /, min: Operand | None = None, max: Operand | None = None) -> Value:
    """Limit each element to a range."""
    return call(np.clip, x, min, max)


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
    given: dict[str, Any] = {key: edge for key, edge in edges.items() if edge is not None}
    return call(np.diff, x, n, axis, **given)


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


def unique_values(x: Array, /) -> Value:
    """The distinct elements, in order. Each NaN is distinct."""
    return call(np.unique, x, equal_nan=False)


def fftfreq(
    n: Length, /, *, d: float = 1.0, dtype: DType | None = None, device: Device | None = None
) -> Value:
    """The frequency of each bin of `fft`."""
    return asarray(call(np.fft.fftfreq, n, d, device=device), dtype=dtype)


def rfftfreq(
    n: Length, /, *, d: float = 1.0, dtype: DType | None = None, device: Device | None = None
) -> Value:
    """The frequency of each bin of `rfft`."""
    return asarray(call(np.fft.rfftfreq, n, d, device=device), dtype=dtype)


def pinv(x: Array, /, *, rtol: Operand | None = None) -> Value:
    """The pseudo-inverse of each matrix. By default `rtol` is its longer side times epsilon."""
    return call(np.linalg.pinv, x, rtol=rtol)
