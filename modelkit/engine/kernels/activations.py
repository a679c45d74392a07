"""Activation functions, and the Softmax family."""

from __future__ import annotations

import numpy as np

from modelkit.engine.registry import kernel
from modelkit.engine.shapes import as_matrix, normal_axis
from modelkit.protos.elements import Array


@kernel("Relu", fresh=True)
def relu(x: Array) -> Array:
    return np.maximum(x, x.dtype.type(0))


@kernel("LeakyRelu", widen=True, fresh=True)
def leaky_relu(x: Array, *, alpha: float) -> Array:
    if 0 < alpha <= 1:  # Several times faster than `where`.
        return np.maximum(x, x * alpha)
    return np.where(x < 0, x * alpha, x)


@kernel("Sigmoid", widen=True, fresh=True)
def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


@kernel("Softmax", since=13, widen=True, fresh=True)
def softmax(x: Array, *, axis: int) -> Array:
    weights = x - x.max(normal_axis(axis, x.ndim), keepdims=True, initial=-np.inf)
    np.exp(weights, out=weights)
    weights /= weights.sum(axis, keepdims=True)
    return weights


@kernel("Softmax", since=1, widen=True, fresh=True)
def softmax_flattened(x: Array, *, axis: int) -> Array:
    """Before opset 13, all axes from `axis` onwards are normalised together."""
    return softmax(as_matrix(x, axis), axis=1).reshape(x.shape)
