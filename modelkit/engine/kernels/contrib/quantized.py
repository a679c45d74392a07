"""Operators on quantized tensors, and layers whose weights alone are quantized."""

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
    normal_axis,
)
from modelkit.engine.kernels import elementwise, pooling, windows
from modelkit.engine.kernels.attention import LSTM, recurrent
from modelkit.engine.kernels.contrib.fused import plus, with_omitted
from modelkit.engine.kernels.gguf import bit_fields
from modelkit.engine.kernels.products import matmul
from modelkit.engine.kernels.quantization import (
    dequantize_linear,
    dynamic_quantize_linear,
    prepare_matmul_integer,
    prepare_qlinear_conv,
    quantize_linear,
    rounded,
)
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
    return _by_table(elementwise.sigmoid, *inputs)


@_kernel("QLinearLeakyRelu")
def leaky_relu(*inputs: Any, alpha: float) -> Any:
    return _by_table(partial(elementwise.leaky_relu, alpha=alpha), *inputs)


@_kernel("QLinearSoftmax")
def softmax(x: Array, *parameters: Any, axis: int, opset: int) -> Array:
    """The attribute `opset` is that of the Softmax that it stands for."""
    rows, axis = (as_matrix(x, axis), 1) if opset < 13 else (x, axis)
    return _through(partial(elementwise.softmax, axis=axis), rows, *parameters).reshape(x.shape)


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
def average_pool(
    *inputs: Any, channels_last: int, count_include_pad: int, kernel_shape: Ints, **window: Any
) -> Array:
    def pool(x: Array) -> Array:
        if not count_include_pad:
            return pooling.average_pool(x, kernel_shape=kernel_shape, dilations=None, **window)
        # Unlike AveragePool, it counts what `ceil_mode` adds as padding too.
        axes = windows.slide(x.shape[2:], kernel_shape, **window)
        return pooling.reduce_windows(np.add, x, axes) / math.prod(kernel_shape)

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


# Layers whose weights are quantized, and whose results are floats.


@kernel_factory("MatMulNBits", domain=MICROSOFT, widen=True, fresh=True)
def prepare_matmul_n_bits(
    *,
    constants: Constants,
    K: int,
    N: int,
    block_size: int,
    bits: int,
    accuracy_level: int,
) -> Run:
    """`accuracy_level` only permits a lower precision, so the product is always in float32."""
    if min(K, N) < 0 or block_size < 8 or block_size % 8 or not 2 <= bits <= 8:
        raise ValueError(
            f"cannot unpack {N} x {K} weights of {bits} bits in blocks of {block_size}"
        )
    unpack = partial(_unpack_weights, (N, K), bits, block_size)
    known = with_omitted(constants[1:5], 4)
    prepared = None if known[0] is None or known[1] is None else unpack(*known)

    def run(a: Array, *rest: Any) -> Any:
        *given, bias = with_omitted(rest, 5)
        is_prepared = all((x is None) == (y is None) for x, y in zip(given, known, strict=True))
        weights = prepared if prepared is not None and is_prepared else unpack(*given)
        return plus(matmul(a, weights.T), bias, "the bias")

    return run


def _unpack_weights(
    shape: tuple[int, int],
    bits: int,
    block_size: int,
    packed: Array,
    scales: Array,
    zero_points: Array | None,
    block_of: Array | None,
) -> Array:
    rows, depth = shape
    if packed.size == 0:  # It stands for a projection that was left out.
        return np.broadcast_to(np.float32(0), shape)
    blocks = -(-depth // block_size)
    codes = bit_fields(_rows(packed, rows, blocks * block_size * bits // 8, "B"), bits)
    if block_of is None:
        block_of = np.arange(depth) // block_size
    elif block_of.ndim != 1 or len(block_of) < depth or (block_of < 0).any():
        raise ValueError(f"g_idx must give the block of each of the {depth} inputs")
    if zero_points is None:
        zero_points = np.full((rows, blocks), 2 ** (bits - 1), np.uint8)
    elif zero_points.dtype == np.uint8:
        width = -(-blocks * bits // 8)
        zero_points = bit_fields(_rows(zero_points, rows, width, "zero_points"), bits)
    else:
        zero_points = _rows(zero_points, rows, blocks, "zero_points")
    weights = codes[:, :depth].astype(np.float32)
    weights -= zero_points.take(block_of[:depth], 1)
    weights *= _rows(scales, rows, blocks, "scales").take(block_of[:depth], 1)
    return weights


def _rows(x: Array, rows: int, columns: int, name: str) -> Array:
    if x.size != rows * columns:
        raise ValueError(f"{name} must have {rows} x {columns} elements, not {x.size}")
    return x.reshape(rows, columns)


@kernel("GatherBlockQuantized", domain=MICROSOFT, fresh=True)
def gather_block_quantized(
    data: Array,
    indices: Array,
    scales: Array,
    zero_points: Array | None = None,
    *,
    bits: int,
    block_size: int,
    gather_axis: int,
    quantize_axis: int,
) -> Array:
    """Only what is gathered is dequantized. An index that is out of range gives zeros."""
    along, across = (normal_axis(axis, data.ndim) for axis in (gather_axis, quantize_axis))
    is_packed = data.dtype == np.uint8 and bits != 8
    if is_packed and (bits not in (2, 4) or along in (across, data.ndim - 1)):
        raise ValueError("packed data must have 2 or 4 bits, and be gathered along another axis")
    shape = [*data.shape[:-1], data.shape[-1] * (8 // bits if is_packed else 1)]
    block_size = block_size or max(shape[across], 1)
    blocks = [-(-size // block_size) if i == across else size for i, size in enumerate(shape)]
    if scales.ndim != data.ndim or block_size < 0:
        raise ValueError(f"scales must have shape {blocks}, not {list(scales.shape)}")
    check_broadcasts_to(scales, tuple(blocks), "scales")
    inside = (indices >= -shape[along]) & (indices < shape[along])
    picked = np.where(inside, indices, 0).ravel().astype(np.int64) % max(shape[along], 1)

    before: list[Any] = [slice(None)] * along

    def codes(x: Array, rows: Array) -> Array:
        x = x[(*before, rows)]
        return (bit_fields(x, bits) if is_packed else x).astype(np.float32)

    def spread(x: Array) -> Array:
        return x if along == across else x.take(np.arange(shape[across]) // block_size, across)

    block_rows = picked // block_size if along == across else picked
    values = codes(data, picked)
    if zero_points is not None:
        values -= spread(codes(zero_points, block_rows))[..., : values.shape[-1]]
    elif data.dtype == np.uint8:
        values -= 2 ** (bits - 1)
    values *= spread(np.broadcast_to(scales, blocks)[(*before, block_rows)])
    values[(*before, ~inside.ravel())] = 0
    return values.reshape(*shape[:along], *indices.shape, *shape[along + 1 :]).astype(scales.dtype)


@kernel_factory("MatMulIntegerToFloat", domain=MICROSOFT, widen=True, fresh=True)
def prepare_integer_product(*, constants: Constants) -> Run:
    known = with_omitted(constants, 6)
    integer_product = prepare_matmul_integer(constants=[None, known[1], None, known[5]])

    def run(a: Array, b: Array, a_scale: Array, b_scale: Array, *rest: Any) -> Any:
        a_zero, b_zero, bias = with_omitted(rest, 3)
        y = integer_product(a, b, a_zero, b_zero).astype(np.float32)
        scale = a_scale * b_scale
        check_broadcasts_to(scale, y.shape, "the product of the scales")
        y *= scale
        return plus(y, bias, "the bias")

    return run


@kernel_factory("DynamicQuantizeMatMul", domain=MICROSOFT, fresh=True)
def prepare_dynamic_product(*, constants: Constants) -> Run:
    known = with_omitted(constants, 4)
    product = prepare_integer_product(constants=[None, known[1], None, None, None, known[3]])

    def run(x: Array, b: Array, b_scale: Array, *rest: Any) -> Any:
        a, a_scale, a_zero = dynamic_quantize_linear(x)
        return product(a, b, a_scale, b_scale, a_zero, *rest)

    return run


@kernel("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(x: Array, w: Array, r: Array, *inputs: Any, **options: Any) -> Any:
    """An LSTM whose products see X, and the hidden state of each step, rounded to bytes."""
    *states, w_scale, w_zero, r_scale, r_zero = inputs
    w, r = _lstm_weights(w, w_scale, w_zero, "W"), _lstm_weights(r, r_scale, r_zero, "R")

    def cell(direction: Any) -> Run:
        step = LSTM.cell(direction)
        return lambda projected, h, c: step(projected, _through_bytes(h), c)

    return recurrent(LSTM._replace(cell=cell), _through_bytes(x), w, r, *states, **options)


def _through_bytes(x: Array) -> Array:
    return dequantized(*dynamic_quantize_linear(x))


def _lstm_weights(codes: Array, scale: Array, zero_point: Array, name: str) -> Array:
    """They come transposed, with a scale for each direction or for each of its columns."""
    if codes.ndim != 3:
        raise ValueError(f"{name} must have rank 3, not {codes.ndim}")
    shapes = codes.shape[:1], codes.shape[::2]
    if scale.shape not in shapes or zero_point.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"the scale and the zero point of {name} must have shape {wanted}")
    scale, zero_point = (np.atleast_3d(x.T).swapaxes(0, 1) for x in (scale, zero_point))
    weights: Array = (codes.mT.astype(np.float32) - zero_point) * scale
    return weights
