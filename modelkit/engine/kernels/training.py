"""Losses, and the optimizers of ai.onnx.preview.training."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from modelkit.engine.checks import as_scalar
from modelkit.engine.kernels.activations import log_softmax
from modelkit.engine.registry import kernel
from modelkit.protos.elements import Array

TRAINING = "ai.onnx.preview.training"


@kernel("NegativeLogLikelihoodLoss", since=12, widen=True)
def negative_log_likelihood(
    x: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int | None,
    reduction: str,
) -> Any:
    """The function body would count a negative class from the back, where it is an error."""
    if x.ndim < 2 or target.shape != x.shape[:1] + x.shape[2:]:
        raise ValueError("the input must be [N, C, ...] and the target [N, ...]")
    classes = x.shape[1]
    if weight is not None and weight.shape != (classes,):
        raise ValueError(f"the weights must have shape [{classes}], not {list(weight.shape)}")
    counted = np.asarray(target != ignore_index)
    labels = target[counted]
    outside = labels[(labels < 0) | (labels >= classes)]
    if outside.size:
        raise ValueError(f"class {outside[0]} is out of range for {classes} classes")
    weights = np.ones(len(labels), x.dtype) if weight is None else weight[labels]
    losses = np.zeros(target.shape, x.dtype)
    losses[counted] = -np.moveaxis(x, 1, -1)[*np.nonzero(counted), labels] * weights
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / weights.sum()


@kernel("SoftmaxCrossEntropyLoss", since=12, widen=True)
def softmax_cross_entropy(
    x: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int | None,
    reduction: str,
) -> tuple[Array, Array]:
    y = log_softmax(x, axis=1)
    loss = negative_log_likelihood(
        y, target, weight, ignore_index=ignore_index, reduction=reduction
    )
    return loss, y


@kernel("Adagrad", domain=TRAINING)
def adagrad(
    rate: Array,
    count: Array,
    *tensors: Array,
    decay_factor: float,
    epsilon: float,
    norm_coefficient: float,
) -> tuple[Array, ...]:
    step = as_scalar(rate, "R") / (1 + as_scalar(count, "T") * decay_factor)

    def update(x: Array, gradient: Array, squares: Array) -> tuple[Array, ...]:
        gradient = norm_coefficient * x + gradient
        squares = squares + gradient * gradient
        return x - step * gradient / (np.sqrt(squares) + epsilon), squares

    return _update_each(update, tensors, 3)


@kernel("Adam", domain=TRAINING)
def adam(
    rate: Array,
    count: Array,
    *tensors: Array,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> tuple[Array, ...]:
    step, done = as_scalar(rate, "R"), as_scalar(count, "T")
    if done > 0:
        step *= float(np.sqrt(1 - beta**done) / (1 - alpha**done))

    def update(x: Array, gradient: Array, mean: Array, squares: Array) -> tuple[Array, ...]:
        gradient = norm_coefficient * x + gradient
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        x = x - step * mean / (np.sqrt(squares) + epsilon)
        return (1 - norm_coefficient_post) * x, mean, squares

    return _update_each(update, tensors, 4)


@kernel("Momentum", domain=TRAINING)
def momentum(
    rate: Array,
    count: Array,
    *tensors: Array,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> tuple[Array, ...]:
    step, share = as_scalar(rate, "R"), beta if as_scalar(count, "T") > 0 else 1.0

    def update(x: Array, gradient: Array, velocity: Array) -> tuple[Array, ...]:
        gradient = norm_coefficient * x + gradient
        velocity = alpha * velocity + share * gradient
        direction = velocity if mode == "standard" else gradient + alpha * velocity
        return x - step * direction, velocity

    return _update_each(update, tensors, 3)


def _update_each(
    update: Callable[..., tuple[Array, ...]], tensors: tuple[Array, ...], kinds: int
) -> tuple[Array, ...]:
    """Inputs and outputs are ordered by kind: all the variables, all their gradients, and so on."""
    count, extra = divmod(len(tensors), kinds)
    if extra:
        raise ValueError(f"each variable takes {kinds} inputs, but there are {len(tensors)} in all")
    results = [update(*tensors[index::count]) for index in range(count)]
    return tuple(value for kind in zip(*results, strict=True) for value in kind)
