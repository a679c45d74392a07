"""Linear quantization, and the products and convolutions of quantized tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np

from modelkit.engine.binding import widened
from modelkit.engine.checks import check_broadcasts_to, normal_axis
from modelkit.engine.kernels.casts import cast
from modelkit.engine.kernels.convolution import add_bias, convolve
from modelkit.engine.kernels.products import matmul
from modelkit.engine.kernels.windows import Ints
from modelkit.engine.registry import Constants, Run, kernel, kernel_factory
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


# Matrix products and convolutions of quantized tensors.
# NumPy has no fast integer product, so these go through BLAS. That is exact while no partial sum
# passes 2 ** 24, up to which float32 holds every integer.

_EXACT_WEIGHT = 2**24 // 255
"""While the magnitudes of some weights sum to no more, their product with any bytes is exact."""


class _Columns:
    """The right operand of a product, less its zero point."""

    def __init__(self, b: Array, zero_point: Array | None) -> None:
        self.values = _centred(b, zero_point, "b_zero_point")
        self.is_integer = kind_of(b.dtype) != "f"
        self.pieces = _exact_pieces(self.values) if self.is_integer and b.ndim else 1

    def multiply(self, a: Array, zero_point: Array | None) -> Any:
        """The product with `a`: int32, wrapping on overflow, or float64 for float8 operands."""
        rows, columns = _centred(a, _per_row(zero_point), "a_zero_point"), self.values
        if not self.is_integer or kind_of(a.dtype) == "f":
            return matmul(rows.astype(np.float64), columns.astype(np.float64))
        # Operands that do not go together are left whole, for `matmul` to explain.
        if self.pieces == 1 or rows.shape[-1:] != (columns.shape[_inner_axis(columns)],):
            return matmul(rows, columns).astype(np.int32)
        left = np.array_split(rows, self.pieces, -1)
        right = np.array_split(columns, self.pieces, _inner_axis(columns))
        return reduce(np.add, (part.astype(np.int32) for part in map(matmul, left, right)))


def _exact_pieces(columns: Array) -> int:
    """Into how many pieces the inner dimension must be cut, for each product to be exact."""
    sizes, axis, count = np.abs(columns), _inner_axis(columns), 1
    while any(
        piece.sum(axis).max(initial=0) > _EXACT_WEIGHT
        for piece in np.array_split(sizes, count, axis)
    ):
        count *= 2
    return count


def _inner_axis(columns: Array) -> int:
    return max(columns.ndim - 2, 0)


@kernel_factory("MatMulInteger", since=10, fresh=True)
def prepare_matmul_integer(*, constants: Constants) -> Run:
    columns = _once(_Columns, constants, 1, 3)

    def run(a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Any:
        return columns(b, b_zero).multiply(a, a_zero)

    return run


@kernel_factory("QLinearMatMul", since=10)
def prepare_qlinear_matmul(*, constants: Constants) -> Run:
    columns = _once(_Columns, constants, 3, 5)

    def run(*inputs: Array) -> Array:
        a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = map(widened, inputs)
        product = np.asarray(columns(b, b_zero).multiply(a, a_zero), np.float32)
        a_scale = _fitted(_per_row(a_scale), a.shape, "a_scale")
        b_scale = _fitted(b_scale, b.shape, "b_scale")
        # A vector operand has lost its axis in the product, but the scales still count on it.
        lost = [axis for axis, operand in ((-2, a), (-1, b)) if operand.ndim == 1]
        matrices = np.expand_dims(product, lost)
        matrices *= a_scale * b_scale / _fitted(_per_row(y_scale), matrices.shape, "y_scale")
        y_zero = _fitted(_per_row(y_zero), matrices.shape, "y_zero_point")
        return rounded(matrices, y_zero).reshape(product.shape)

    return run


class _Filters:
    """The weights of a convolution, less their zero point, in a type that keeps it exact."""

    def __init__(self, w: Array, zero_point: Array | None) -> None:
        values = _centred(w, _per_channel(zero_point, w.ndim - 1), "w_zero_point")
        weights = np.abs(values).reshape(*w.shape[:1], math.prod(w.shape[1:])).sum(-1)
        fits = weights.max(initial=0) <= _EXACT_WEIGHT
        self.values = values if fits else values.astype(np.float64)

    def convolve(self, x: Array, zero_point: Array | None, attributes: dict[str, Any]) -> Array:
        centred = _centred(x, _scalar(zero_point, "x_zero_point"), "x_zero_point")
        y = convolve(centred.astype(self.values.dtype, copy=False), self.values, **attributes)
        # A float beyond int32 would not wrap.
        return (y if y.dtype == np.float32 else y.astype(np.int64)).astype(np.int32)


@kernel_factory("ConvInteger", since=10, fresh=True)
def prepare_conv_integer(
    *,
    constants: Constants,
    auto_pad: str,
    dilations: Ints | None,
    group: int,
    kernel_shape: Ints | None,
    pads: Ints | None,
    strides: Ints | None,
) -> Run:
    filters = _once(_Filters, constants, 1, 3)
    attributes = {"auto_pad": auto_pad, "dilations": dilations, "group": group}
    attributes |= {"kernel_shape": kernel_shape, "pads": pads, "strides": strides}

    def run(x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None) -> Any:
        return filters(w, w_zero).convolve(x, x_zero, attributes)

    return run


@kernel_factory("QLinearConv", since=10)
def prepare_qlinear_conv(
    *,
    constants: Constants,
    auto_pad: str,
    dilations: Ints | None,
    group: int,
    kernel_shape: Ints | None,
    pads: Ints | None,
    strides: Ints | None,
) -> Run:
    conv_integer = prepare_conv_integer(
        constants=[constants[position] for position in (0, 3, 2, 5)],
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )

    def run(*inputs: Array) -> Array:
        x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
        y = conv_integer(x, w, x_zero, w_zero)
        y = add_bias(y, bias[0] if bias else None).astype(np.float32)
        w_scale = _fitted(_per_channel(w_scale, y.ndim - 2), y.shape[1:], "w_scale")
        y *= _scalar(x_scale, "x_scale") * w_scale / _scalar(y_scale, "y_scale")
        return rounded(y, _scalar(y_zero, "y_zero_point"))

    return run


def _once(prepare: Run, constants: Constants, weights: int, zero: int) -> Callable[..., Any]:
    """`prepare(weights, zero_point)`, done at planning if the inputs there are constant."""
    if constants[weights] is None:
        return prepare
    known = constants[zero] if zero < len(constants) else None
    prepared = prepare(constants[weights], known)
    # An omitted zero point and one that is not constant look alike until the node runs.
    return lambda w, given: prepared if given is None or known is not None else prepare(w, given)


def _centred(x: Array, zero_point: Array | None, name: str) -> Array:
    values = x.astype(np.float32)
    if zero_point is not None and zero_point.any():
        values -= _fitted(zero_point, x.shape, name).astype(np.float32)
    return values


def _fitted(parameter: Array, shape: tuple[int, ...], name: str) -> Array:
    if parameter.size == 1:
        return parameter.reshape(())
    check_broadcasts_to(parameter, shape, name)
    return parameter


def _scalar(parameter: Any, name: str) -> Any:
    return None if parameter is None else _fitted(parameter, (), name)


def _per_row(parameter: Any) -> Any:
    return _per_channel(parameter, 1)


def _per_channel(parameter: Any, axes_after: int) -> Any:
    is_vector = parameter is not None and parameter.ndim == 1
    return parameter.reshape(len(parameter), *[1] * axes_after) if is_vector else parameter
