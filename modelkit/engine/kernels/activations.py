"""Activation functions, and the Softmax family."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from modelkit.engine.checks import as_matrix, check_broadcasts_to, normal_axis
from modelkit.engine.registry import Run, kernel
from modelkit.engine.values import in_blocks, typed
from modelkit.protos.elements import Array

# In float32, erf(x) is tanh(x * P(x^2)) and Gelu(x) is x * sigmoid(x * Q(x^2)). P and Q are minimax
# fits, highest power first, that keep growing past the range where the result is not yet flat.
# fmt: off
_ERF = (
    1.4189655e-7, -5.6690687e-6, 8.764006e-5, -6.1978993e-4, -1.918267e-4, 0.102769054, 1.1283792,
)
_GELU = {
    "none": (
        8.85381e-14, -8.905283e-12, 2.906447e-10, 1.4494103e-10, -2.691836e-7, 8.326182e-6,
        -1.13685266e-4, -5.575904e-5, 0.07265478, 1.5957737,
    ),
    "tanh": (math.sqrt(8 / math.pi) * 0.044715, math.sqrt(8 / math.pi)),
}
# fmt: on


@kernel("Relu", in_place=True)
def relu(x: Array, out: Array | None = None) -> Any:
    if x.dtype.char in "fd":  # NumPy vectorises `clip` better than `maximum`.
        return x.clip(typed(0, x.dtype), typed(math.inf, x.dtype), out)
    if x.dtype == np.float16:  # As integers, negative numbers run from the lowest up to -inf.
        bits, result = x.view(np.int16), np.empty_like(x) if out is None else out
        np.multiply(bits, bits > typed(-math.inf, x.dtype).view(np.int16), result.view(np.int16))
        return result
    return np.maximum(x, typed(0, x.dtype), out=out)


@kernel("LeakyRelu", widen=True, fresh=True)
def leaky_relu(x: Array, *, alpha: float) -> Any:
    if 0 < alpha <= 1 and x.ndim:  # Several times faster than `where`.
        scaled = x * alpha
        return np.maximum(x, scaled, out=scaled)
    return np.where(x < 0, x * alpha, x)


@kernel("PRelu", since=7, fresh=True)
def prelu(x: Array, slope: Array) -> Any:
    check_broadcasts_to(slope, x.shape, "slope")
    return np.where(x < 0, x * slope, x)


@kernel("PRelu", since=1, fresh=True)
def prelu_by_channel(x: Array, slope: Array) -> Any:
    """Before opset 7, a vector has one slope for each channel."""
    if slope.size == 1:
        return prelu(x, slope.reshape(()))
    if slope.shape == x.shape[1:2]:
        return prelu(x, slope.reshape(-1, *[1] * (x.ndim - 2)))
    return prelu(x, slope)


@kernel("ThresholdedRelu", widen=True, fresh=True)
def thresholded_relu(x: Array, *, alpha: float) -> Any:
    return np.where(x > alpha, x, 0)


@kernel("Elu", widen=True, fresh=True)
def elu(x: Array, *, alpha: float) -> Any:
    return np.where(x < 0, alpha * np.expm1(x), x)


@kernel("Selu", widen=True, fresh=True)
def selu(x: Array, *, alpha: float, gamma: float) -> Any:
    return gamma * elu(x, alpha=alpha)


@kernel("Celu", widen=True, fresh=True)
def celu(x: Array, *, alpha: float) -> Any:
    return np.where(x < 0, alpha * np.expm1(x / alpha), x)


@kernel("Shrink", widen=True, fresh=True)
def shrink(x: Array, *, bias: float, lambd: float) -> Any:
    shift: Any = np.int64(bias).astype(x.dtype) if x.dtype.kind in "iu" and bias % 1 == 0 else bias
    return np.where(x < -lambd, x + shift, np.where(x > lambd, x - shift, 0)).astype(x.dtype)


@kernel("Sigmoid", widen=True, fresh=True)
def sigmoid(x: Array) -> Any:
    one = typed(1, x.dtype)
    return one / (np.exp(-x) + one)


@kernel("HardSigmoid", widen=True, fresh=True)
def hard_sigmoid(x: Array, *, alpha: float, beta: float) -> Any:
    return np.clip(alpha * x + beta, 0, 1)


@kernel("HardSwish", widen=True, fresh=True)
def hard_swish(x: Array) -> Any:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@kernel("Swish", widen=True, fresh=True)
def swish(x: Array, *, alpha: float) -> Any:
    return x / (1 + np.exp(-alpha * x))


@kernel("Softplus", widen=True, fresh=True)
def softplus(x: Array) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


@kernel("Softsign", widen=True, fresh=True)
def softsign(x: Array) -> Any:
    return x / (1 + abs(x))


@kernel("Mish", widen=True, fresh=True)
def mish(x: Array) -> Any:
    return x * np.tanh(softplus(x))


@kernel("Erf", widen=True, fresh=True)
def erf(x: Array) -> Any:
    if x.dtype == np.float32:  # Four times faster than SciPy's, which is also slow to import.
        return in_blocks(lambda part: np.tanh(_odd_polynomial(part, _ERF)), x.dtype, x)
    from scipy import special

    return special.erf(x).astype(x.dtype, copy=False)


@kernel("Gelu", widen=True, fresh=True)
def gelu(x: Array, *, approximate: str = "none") -> Any:
    if approximate == "none" and x.dtype != np.float32:
        from scipy import special

        return x * special.ndtr(x)
    negated = tuple(-c for c in _GELU[approximate])
    return in_blocks(lambda part: part / (np.exp(_odd_polynomial(part, negated)) + 1), x.dtype, x)


def _odd_polynomial(x: Array, coefficients: tuple[float, ...]) -> Array:
    """x * P(x^2), in a new array."""
    square = x * x
    result = np.asarray(square * coefficients[0])
    for coefficient in coefficients[1:-1]:
        result += coefficient
        result *= square
    result += coefficients[-1]
    result *= x
    return result


@kernel("GeGLU", widen=True, fresh=True)
def geglu(a: Array, b: Array, *, approximate: str) -> Any:
    return _gated(gelu(a, approximate=approximate), b)


@kernel("SwiGLU", widen=True, fresh=True)
def swiglu(a: Array, b: Array, *, alpha: float) -> Any:
    return _gated(swish(a, alpha=alpha), b)


def _gated(gate: Array, value: Array) -> Any:
    if gate.shape != value.shape:
        raise ValueError("A and B must have the same shape")
    return gate * value


@kernel("Softmax", since=13, widen=True, fresh=True)
def softmax(x: Array, *, axis: int) -> Array:
    weights = _below_peak(x, axis)
    np.exp(weights, out=weights)
    weights /= weights.sum(axis, keepdims=True)
    return weights


@kernel("LogSoftmax", since=13, widen=True, fresh=True)
def log_softmax(x: Array, *, axis: int) -> Array:
    """The peak's own weight of 1 stays out of the sum, where it would swamp small ones."""
    shifted = _below_peak(x, axis)
    is_peak = shifted == 0
    others = np.where(is_peak, 0, np.exp(shifted)).sum(axis, keepdims=True)
    shifted -= np.log1p(others + (is_peak.sum(axis, x.dtype, keepdims=True) - 1))
    return shifted


@kernel("Hardmax", since=13, fresh=True)
def hardmax(x: Array, *, axis: int) -> Array:
    axis = normal_axis(axis, x.ndim)
    result = np.zeros(x.shape, x.dtype)
    if x.size:
        np.put_along_axis(result, x.argmax(axis, keepdims=True), 1, axis)
    return result


def _below_peak(x: Array, axis: int) -> Array:
    peak: Array = x.max(normal_axis(axis, x.ndim), keepdims=True, initial=-np.inf)
    return x - peak


def _flattened(function: Run) -> Run:
    """Before opset 13, all axes from `axis` onwards are normalised together."""

    def run(x: Array, *, axis: int) -> Any:
        return function(as_matrix(x, axis), axis=1).reshape(x.shape)

    return run


for _name, _function in {"Softmax": softmax, "LogSoftmax": log_softmax, "Hardmax": hardmax}.items():
    kernel(_name, since=1, widen=True, fresh=True)(_flattened(_function))
