"""Linear quantization: per tensor, per axis or in blocks."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from modelkit.engine.checks import normal_axis
from modelkit.engine.kernels.casts import cast
from modelkit.engine.precision import widened
from modelkit.engine.registry import kernel
from modelkit.protos.elements import DTYPES, Array, element_code, element_name, kind_of


@kernel("QuantizeLinear", since=10)
def quantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int | None,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    opset: int,
) -> Array:
    if zero_point is None:
        zero_point = np.zeros(scale.shape, DTYPES[element_code(output_dtype or np.uint8)])
    elif output_dtype not in (0, element_code(zero_point.dtype)):
        raise ValueError(f"output_dtype is {element_name(output_dtype)}, but not the zero point")
    # Only from opset 23 does the specification ask for a division in half precision.
    exact = _division_type(scale.dtype if opset >= 23 else np.dtype(np.float32), precision)
    scale, zero_point = _spread(scale, zero_point, x.shape, axis, block_size)
    quotient = np.asarray(x.astype(exact, copy=False) / scale.astype(exact))
    return rounded(widened(quotient), zero_point, saturate=saturate)


def _division_type(scale: np.dtype[Any], precision: int) -> np.dtype[Any]:
    """A type that cannot hold a quotient, such as int32 or float8e8m0, gives way to float64."""
    dtype = DTYPES[element_code(precision)] if precision else scale
    return dtype if kind_of(dtype) == "f" and dtype.itemsize > 1 else np.dtype(np.float64)


def rounded(values: Array, zero_point: Array, *, saturate: int = 1) -> Array:
    """Scaled values, moved by the zero point and given its type. `values` is overwritten."""
    target, offset = zero_point.dtype, zero_point.astype(np.float32)
    if kind_of(target) == "f":
        np.subtract(values, 0 - offset, out=values)  # Adding a zero would lose the sign of -0.
        # Infinity saturates at every opset, where Cast made it NaN in a FNUZ type until opset 24.
        return cast(values, to=element_code(target), saturate=saturate, opset=24)
    limits = ml_dtypes.iinfo(target)
    np.rint(values, out=values)
    values += offset
    values.clip(limits.min, limits.max, out=values)
    if np.isnan(values.min(initial=0)):
        values[np.isnan(values)] = limits.min
    return values.astype(target)


@kernel("DequantizeLinear", since=10, fresh=True)
def dequantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int | None,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    target = DTYPES[element_code(output_dtype)] if output_dtype else scale.dtype
    if kind_of(target) != "f" or target.itemsize == 1:
        raise ValueError(f"cannot dequantize to {element_name(element_code(target))}")
    if zero_point is None:
        zero_point = np.zeros(scale.shape, x.dtype)
    scale, zero_point = _spread(scale, zero_point, x.shape, axis, block_size)
    exact = np.int64 if x.dtype == np.int32 else np.float32
    values: Array = x.astype(exact)
    values -= zero_point.astype(exact)
    values = values.astype(np.float32, copy=False)
    values *= scale.astype(np.float32)
    return values.astype(target, copy=False)


@kernel("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(x: Array) -> tuple[Array, Array, Array]:
    """The range leaves NaN out. Older function bodies divide by zero when all values are zero."""
    low, high = x.min(initial=0), x.max(initial=0)
    if np.isnan(low):
        low, high = np.nanmin(x, initial=0), np.nanmax(x, initial=0)
    scale = np.array((high - low) / 255 if high > low else 1, np.float32)
    zero_point = rounded(np.array(-low / scale), np.zeros((), np.uint8))
    return rounded(np.asarray(x / scale), zero_point), scale, zero_point


def _spread(
    scale: Array, zero_point: Array, shape: tuple[int, ...], axis: int | None, block_size: int
) -> tuple[Array, Array]:
    """The scale and the zero point, made to broadcast against a tensor of `shape`."""
    if scale.size == 1 == zero_point.size and scale.ndim <= 1:
        return scale.reshape(()), zero_point.reshape(())
    if scale.shape != zero_point.shape:
        raise ValueError("the scale and the zero point must have the same shape")
    if axis is None:
        raise ValueError("before opset 13, the scale must be a scalar")
    if block_size < 0:
        raise ValueError(f"block_size cannot be {block_size}")
    axis = normal_axis(axis, len(shape))
    length, before, after = shape[axis], shape[:axis], shape[axis + 1 :]
    expected = (*before, -(-length // block_size), *after) if block_size else (length,)
    if scale.shape != expected:
        raise ValueError(f"the scale must have shape {list(expected)}, not {list(scale.shape)}")
    if block_size:
        blocks = np.arange(length) // block_size
        return scale.take(blocks, axis), zero_point.take(blocks, axis)
    column = (length, *[1] * len(after))
    return scale.reshape(column), zero_point.reshape(column)
