"""Layers whose weights are quantized, and whose results are floats."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from modelkit.engine.checks import check_broadcasts_to, normal_axis
from modelkit.engine.kernels.contrib.fused import plus, with_omitted
from modelkit.engine.kernels.contrib.quantized import dequantized
from modelkit.engine.kernels.matmul import matmul
from modelkit.engine.kernels.packing import bit_fields
from modelkit.engine.kernels.quantization import dynamic_quantize_linear
from modelkit.engine.kernels.quantized_products import prepare_matmul_integer
from modelkit.engine.kernels.recurrent import LSTM, recurrent
from modelkit.engine.registry import Constants, Run, kernel, kernel_factory
from modelkit.ops.contrib import MICROSOFT
from modelkit.protos.elements import Array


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
