"""Operators from quantized tensors to quantized tensors: dequantize, compute, and quantize."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from modelkit.engine.checks import (
    as_matrix,
    as_scalar,
    check_broadcasts_to,
    check_channels,
    normal_axes,
)
from modelkit.engine.kernels import activations, pooling
from modelkit.engine.kernels.contrib.fused import with_omitted
from modelkit.engine.kernels.quantization import dequantize_linear, quantize_linear, rounded
from modelkit.engine.kernels.quantized_products import prepare_matmul_integer, prepare_qlinear_conv
from modelkit.engine.kernels.windows import Ints
from modelkit.engine.registry import Constants, Run, kernel, kernel_factory
from modelkit.engine.values import in_blocks
from modelkit.ops.contrib import MICROSOFT
from modelkit.protos.elements import Array

_BYTES = np.arange(256, dtype=np.uint8)

_kernel = partial(kernel, domain=MICROSOFT)

_kernel("QuantizeLinear")(quantize_linear)
_kernel("DequantizeLinear", fresh=True)(dequantize_linear)


def dequantized(x: Array, scale: Array, zero_point: Array | None) -> Array:
    """`x` in float32, by one scale and zero point."""
    values = x.astype(np.float32)
    values -= 0 if zero_point is None else as_scalar(zero_point, "a zero point")
    values *= as_scalar(scale, "a scale")
    return values


def _quantized(
    y: Any, dtype: np.dtype[Any], scale: Array, zero_point: Array | None = None
) -> Array:
    offset = 0 if zero_point is None else as_scalar(zero_point, "a zero point")
    return rounded(np.asarray(y / as_scalar(scale, "a scale")), np.array(offset, dtype))


def _through(compute: Run, x: Array, scale: Array, zero_point: Array | None, *output: Any) -> Array:
    return _quantized(compute(dequantized(x, scale, zero_point)), x.dtype, *output)


def _by_table(compute: Run, x: Array, *parameters: Any) -> Any:
    """The same for an elementwise function, which is computed once for each byte."""
    table = _through(compute, _BYTES.view(x.dtype), *parameters)
    return in_blocks(table.take, x.dtype, x.view(np.uint8))


def _in_layout(compute: Callable[[Array], Array], x: Array, channels_last: int) -> Array:
    """Apply a function that takes the channels as axis 1."""
    check_channels(x)
    return np.moveaxis(compute(np.moveaxis(x, -1, 1)), 1, -1) if channels_last else compute(x)


def _combined(ufunc: np.ufunc, *inputs: Any) -> Array:
    a, b = inputs[0], inputs[3]
    given = with_omitted([*inputs[1:3], *inputs[4:]], 6)
    numbers = [0 if x is None else as_scalar(x, "a scale or a zero point") for x in given]
    table = _pair_table(ufunc, a.dtype, *numbers)

    def look_up(left: Array, right: Array) -> Any:
        return table.take(left * np.uint16(256) + right)

    return in_blocks(look_up, a.dtype, a.view(np.uint8), b.view(np.uint8))


@lru_cache(256)
def _pair_table(ufunc: np.ufunc, dtype: np.dtype[Any], *numbers: float) -> Array:
    """The result for each pair of bytes, from the scales and zero points of A, B and C."""
    parameters, codes = list(map(np.array, numbers)), _BYTES.view(dtype)
    y = ufunc(dequantized(codes[:, None], *parameters[:2]), dequantized(codes, *parameters[2:4]))
    return _quantized(y, dtype, *parameters[4:])


_kernel("QLinearAdd")(partial(_combined, np.add))
_kernel("QLinearMul")(partial(_combined, np.multiply))


@_kernel("QLinearWhere")
def where(condition: Array, *inputs: Array) -> Any:
    x, y = (_by_table(np.asarray, *inputs[at : at + 3], *inputs[6:]) for at in (0, 3))
    return np.where(condition, x, y)


@_kernel("QLinearConcat")
def concat(scale: Array, zero_point: Array, *inputs: Array, axis: int) -> Array:
    types = [zero_point.dtype, np.float32, zero_point.dtype] * (len(inputs) // 3)
    if [getattr(x, "dtype", None) for x in inputs] != types:
        raise ValueError("each part needs a tensor, a float scale and a zero point, of Y's type")
    parts = (inputs[at : at + 3] for at in range(0, len(inputs), 3))
    return np.concatenate([_by_table(np.asarray, *p, scale, zero_point) for p in parts], axis)


@_kernel("QLinearSigmoid")
def sigmoid(*inputs: Any) -> Any:
    return _by_table(activations.sigmoid, *inputs)


@_kernel("QLinearLeakyRelu")
def leaky_relu(*inputs: Any, alpha: float) -> Any:
    return _by_table(partial(activations.leaky_relu, alpha=alpha), *inputs)


@_kernel("QLinearSoftmax")
def softmax(x: Array, *parameters: Any, axis: int, opset: int) -> Array:
    """The attribute `opset` is that of the Softmax that it stands for."""
    rows, axis = (as_matrix(x, axis), 1) if opset < 13 else (x, axis)
    return _through(partial(activations.softmax, axis=axis), rows, *parameters).reshape(x.shape)


@_kernel("QLinearReduceMean")
def reduce_mean(x: Array, *parameters: Any, axes: Ints, keepdims: int) -> Array:
    return _mean(x, normal_axes(axes or range(x.ndim), x.ndim), bool(keepdims), *parameters)


def _mean(x: Array, axes: tuple[int, ...], keepdims: bool, *parameters: Any) -> Array:
    count = math.prod(x.shape[axis] for axis in axes)
    sums = np.asarray(x.sum(axes, np.int32 if count < 2**23 else np.int64, keepdims=keepdims))
    return _quantized(dequantized(sums / count, *parameters[:2]), x.dtype, *parameters[2:])


@_kernel("QLinearGlobalAveragePool")
def global_average_pool(x: Array, *parameters: Any, channels_last: int) -> Array:
    check_channels(x)
    axes = range(1, x.ndim - 1) if channels_last else range(2, x.ndim)
    return _mean(x, tuple(axes), True, *parameters)


@_kernel("QLinearAveragePool")
def average_pool(*inputs: Any, channels_last: int, **window: Any) -> Array:
    pool = partial(pooling.average_pool, dilations=None, **window)
    return _through(partial(_in_layout, pool, channels_last=channels_last), *inputs)


@_kernel("NhwcMaxPool")
def max_pool(x: Array, **window: Any) -> Array:
    pool: Run = partial(pooling.max_pool, outputs=1, **window)
    return _in_layout(pool, x, channels_last=1)


@kernel_factory("QLinearConv", domain=MICROSOFT)
def prepare_conv(*, constants: Constants, channels_last: int, **window: Any) -> Run:
    conv = prepare_qlinear_conv(constants=constants, **window)
    return lambda x, *rest: _in_layout(lambda image: conv(image, *rest), x, channels_last)


@kernel_factory("QGemm", domain=MICROSOFT)
def prepare_gemm(*, constants: Constants, alpha: float, transA: int, transB: int) -> Run:
    known = constants[3].T if transB and constants[3] is not None else constants[3]
    integer_product = prepare_matmul_integer(constants=[None, known, None, constants[5]])

    def run(*inputs: Any) -> Array:
        a, a_scale, a_zero, b, b_scale, b_zero, c, y_scale, y_zero = with_omitted(inputs, 9)
        if a.ndim != 2 or b.ndim != 2:
            raise ValueError("A and B must be matrices")
        if (y_scale is None) != (y_zero is None):
            raise ValueError("y_scale and y_zero_point must be given together")
        sums = integer_product(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
        if c is not None:
            check_broadcasts_to(c, sums.shape, "C")
            sums += c
        check_broadcasts_to(b_scale, sums.shape[1:], "b_scale")
        y: Array = sums.astype(np.float32) * (alpha * as_scalar(a_scale, "a_scale") * b_scale)
        return y if y_zero is None else _quantized(y, y_zero.dtype, y_scale, y_zero)

    return run
