"""The com.microsoft operators that optimized models most often hold.

onnx has no schemas for them, so the defaults are given here, and the inputs are checked here.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from modelkit.engine.kernels import activations
from modelkit.engine.kernels.convolution import convolve
from modelkit.engine.kernels.matmul import matmul
from modelkit.engine.kernels.normalization import layer_normalization
from modelkit.engine.kernels.packing import bit_fields
from modelkit.engine.kernels.windows import Ints
from modelkit.engine.precision import widened
from modelkit.engine.registry import Constants, Run, kernel, kernel_factory
from modelkit.engine.shapes import check_broadcasts_to
from modelkit.protos.elements import Array, element_code, element_name, kind_of

MICROSOFT = "com.microsoft"

_ACTIVATIONS: dict[str, tuple[int, Callable[..., Any]]] = {
    "": (0, lambda y: y),
    "Relu": (0, activations.relu),
    "Tanh": (0, np.tanh),
    "Sigmoid": (0, activations.sigmoid),
    "HardSwish": (0, activations.hard_swish),
    "LeakyRelu": (1, lambda y, alpha: activations.leaky_relu(y, alpha=alpha)),
    "HardSigmoid": (2, lambda y, alpha, beta: activations.hard_sigmoid(y, alpha=alpha, beta=beta)),
    "Clip": (2, np.clip),
}
"""What FusedConv can apply, each with the number of its parameters."""

_kernel = partial(kernel, domain=MICROSOFT, widen=True)


@_kernel("Gelu", fresh=True)
def gelu(x: Array) -> Any:
    _check_floats(x)
    return activations.gelu(x)


@_kernel("BiasGelu", fresh=True)
def bias_gelu(x: Array, bias: Array) -> Any:
    return activations.gelu(_plus(x, bias, "the bias"))


@_kernel("FastGelu", fresh=True)
def fast_gelu(x: Array, bias: Array | None = None) -> Any:
    return activations.gelu(_plus(x, bias, "the bias"), approximate="tanh")


@_kernel("QuickGelu", fresh=True)
def quick_gelu(x: Array, *, alpha: float = 1.702) -> Any:
    _check_floats(x)
    return activations.swish(x, alpha=alpha)


@_kernel("FusedMatMul", fresh=True)
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Any:
    _check_floats(a, b)
    product = matmul(_transposed(a, transBatchA, transA), _transposed(b, transBatchB, transB))
    return product if alpha == 1 else product * alpha


def _transposed(x: Array, batch: int, matrices: int) -> Array:
    if x.ndim < 2:
        return x
    x = np.moveaxis(x, 0, -2) if batch else x
    return x.mT if matrices else x


@_kernel("FusedConv", fresh=True)
def fused_conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    addend: Array | None = None,
    *,
    activation: str = "",
    activation_params: list[float] | None,
    auto_pad: str = "NOTSET",
    dilations: Ints | None,
    group: int = 1,
    kernel_shape: Ints | None,
    pads: Ints | None,
    strides: Ints | None,
) -> Any:
    _check_floats(x, w, bias)
    if activation not in _ACTIVATIONS:
        raise ValueError(f"the activation {activation} is not supported")
    count, activate = _ACTIVATIONS[activation]
    parameters = activation_params if count and activation_params else []
    if len(parameters) != count:
        raise ValueError(f"{activation} takes {count} activation_params, not {len(parameters)}")
    y = convolve(
        x,
        w,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return activate(_plus(y, addend, "Z"), *parameters)


@kernel("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Array,
    skip: Array,
    gamma: Array,
    beta: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Array, ...]:
    """It widens by itself, since the mean and the inverse deviation are always float32."""
    _check_floats(x, skip, gamma, beta, bias)
    total = _plus(_plus(widened(x), widened(skip), "skip"), widened(bias), "the bias")
    y, mean, inverse = layer_normalization(total, gamma, beta, axis=-1, epsilon=epsilon)
    return y.astype(x.dtype, copy=False), mean, inverse, total.astype(x.dtype, copy=False)


@kernel_factory("MatMulNBits", domain=MICROSOFT, widen=True, fresh=True)
def prepare_matmul_n_bits(
    *,
    constants: Constants,
    K: int | None,
    N: int | None,
    block_size: int | None,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Run:
    """`accuracy_level` only permits a lower precision, so the product is always in float32."""
    if K is None or N is None or block_size is None:
        raise ValueError("the attributes K, N and block_size are needed")
    if min(K, N) < 0 or block_size < 8 or block_size % 8 or not 2 <= bits <= 8:
        raise ValueError(
            f"cannot unpack {N} x {K} weights of {bits} bits in blocks of {block_size}"
        )
    if weight_prepacked:
        raise ValueError("weights that are prepacked for a GPU are not supported")
    unpack = partial(_unpack_weights, (N, K), bits, block_size)
    known: list[Any] = [*constants[1:], None, None, None][:4]
    prepared = None if known[0] is None or known[1] is None else unpack(*known)

    def run(a: Array, *rest: Any) -> Any:
        given: list[Any]
        *given, bias = [*rest, None, None, None][:5]
        is_prepared = all((x is None) == (y is None) for x, y in zip(given, known, strict=True))
        weights = prepared if prepared is not None and is_prepared else unpack(*given)
        _check_floats(a, given[1])
        return _plus(matmul(a, weights.T), bias, "the bias")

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
    if packed.dtype != np.uint8:
        raise ValueError("B must be of uint8")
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


def _plus(x: Array, addend: Array | None, name: str) -> Any:
    _check_floats(x, addend)
    if addend is None:
        return x
    check_broadcasts_to(addend, x.shape, name)
    return x + addend


def _check_floats(first: Array, *others: Array | None) -> None:
    if kind_of(first.dtype) != "f" or first.itemsize == 1:
        raise ValueError(f"the input cannot be of {element_name(element_code(first.dtype))}")
    if any(other is not None and other.dtype != first.dtype for other in others):
        raise ValueError("the inputs must have the same element type")
