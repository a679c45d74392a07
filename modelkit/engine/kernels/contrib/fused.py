"""Products and convolutions with what the optimizer fuses into them, and Gelu in its forms."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from modelkit.engine.checks import check_broadcasts_to
from modelkit.engine.kernels import elementwise
from modelkit.engine.kernels.convolution import convolve
from modelkit.engine.kernels.products import gemm, matmul
from modelkit.engine.registry import all_kernels, kernel
from modelkit.ops.contrib import FUSED_ACTIVATIONS, MICROSOFT
from modelkit.protos.elements import Array

_kernel = partial(kernel, domain=MICROSOFT, widen=True)


@_kernel("Gelu", fresh=True)
def gelu(x: Array) -> Any:
    return elementwise.gelu(x)


@_kernel("BiasGelu", fresh=True)
def bias_gelu(x: Array, bias: Array) -> Any:
    return elementwise.gelu(plus(x, bias, "the bias"))


@_kernel("FastGelu", fresh=True)
def fast_gelu(x: Array, bias: Array | None = None) -> Any:
    return elementwise.gelu(plus(x, bias, "the bias"), approximate="tanh")


@_kernel("QuickGelu", fresh=True)
def quick_gelu(x: Array, *, alpha: float) -> Any:
    return elementwise.swish(x, alpha=alpha)


@_kernel("FusedMatMul", fresh=True)
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float,
    transA: int,
    transB: int,
    transBatchA: int,
    transBatchB: int,
) -> Any:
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
    **window: Any,
) -> Any:
    y = plus(convolve(x, w, bias, **window), addend, "Z")
    return _activated(y, activation, activation_params or [])


@_kernel("FusedGemm", fresh=True)
def fused_gemm(
    *inputs: Any,
    activation: str = "",
    activation_alpha: float | None,
    activation_beta: float | None,
    activation_gamma: float | None,
    **product: Any,
) -> Any:
    given = [x for x in (activation_alpha, activation_beta, activation_gamma) if x is not None]
    return _activated(gemm(*inputs, opset=13, **product), activation, given)


def _activated(y: Array, activation: str, parameters: list[float]) -> Any:
    """Apply the standard operator of that name."""
    if not activation:
        return y
    if activation not in FUSED_ACTIVATIONS:
        raise ValueError(f"the activation {activation} is not supported")
    count = FUSED_ACTIVATIONS[activation]
    if count and len(parameters) != count:
        raise ValueError(f"{activation} takes {count} activation_params, not {len(parameters)}")
    if activation == "Clip":
        return y.clip(parameters[0], parameters[1])
    names = ["alpha", "gamma" if activation == "Selu" else "beta"][:count]
    return all_kernels()["", activation][0].function(
        y, **dict(zip(names, parameters, strict=False))
    )


def plus(x: Array, addend: Array | None, name: str) -> Any:
    """`x` with an optional addend, which may not enlarge it."""
    if addend is None:
        return x
    check_broadcasts_to(addend, x.shape, name)
    return x + addend


def with_omitted(inputs: Sequence[Any], count: int) -> list[Any]:
    """The inputs, with None for those that are left off the end."""
    return [*inputs, *[None] * (count - len(inputs))]
