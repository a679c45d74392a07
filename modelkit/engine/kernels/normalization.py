"""Normalizations, Dropout, losses and optimizers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from modelkit.engine.binding import widened
from modelkit.engine.checks import (
    as_matrix,
    as_scalar,
    check_broadcasts_to,
    check_channels,
    normal_axes,
    normal_axis,
)
from modelkit.engine.kernels.elementwise import log_softmax
from modelkit.engine.kernels.pooling import reduce_windows
from modelkit.engine.kernels.windows import slide, spatial_shape
from modelkit.engine.registry import Stream, kernel
from modelkit.protos.elements import DTYPES, Array, element_name, kind_of


def moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """The mean, `x` less the mean as a new array, and the variance.

    Two passes keep the digits that `mean(x * x) - mean(x) ** 2` loses.
    """
    mean = _mean(x, axes)
    centred = x - mean
    return mean, centred, _mean(centred * centred, axes)


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    # NumPy sums pairwise only along the last axes. Along others, float32 would drift.
    is_last = min(axes, default=0) + len(axes) == x.ndim
    total = np.add.reduce(x, axes, x.dtype if is_last else np.float64, keepdims=True)
    mean: Array = total / math.prod([x.shape[axis] for axis in axes])
    return mean.astype(x.dtype, copy=False)


@kernel("BatchNormalization", widen=True, fresh=True)
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    var: Array,
    *,
    epsilon: float,
    is_test: int = 0,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
    opset: int,
    outputs: int,
) -> Array | tuple[Array, ...]:
    """Before opset 14, a node is in training mode when it has outputs for the statistics."""
    if outputs > 1 and (is_test or (opset >= 14 and not training_mode)):
        raise ValueError("the statistics are outputs only in training mode")
    data = x.reshape(len(x), 1) if x.ndim == 1 else x
    check_channels(data)
    # Before opset 7 the parameters have one value for each channel, whatever `spatial` says.
    shape = data.shape[1:2] if spatial or (opset < 7 and mean.ndim == 1) else data.shape[1:]
    scale, bias, old_mean, old_var = _aligned(data, shape, scale=scale, B=bias, mean=mean, var=var)
    if outputs == 1 and not training_mode:
        centred = data - old_mean
        return _scaled(centred, scale / np.sqrt(old_var + epsilon), bias, x)
    new_mean, centred, new_var = moments(data, (0, *range(1 + len(shape), data.ndim)))
    y = _scaled(centred, scale / np.sqrt(new_var + epsilon), bias, x)
    new_mean, new_var = (s.reshape(shape).astype(mean.dtype) for s in (new_mean, new_var))
    running_mean = mean * momentum + new_mean * (1 - momentum)
    return y, running_mean, var * momentum + new_var * (1 - momentum), new_mean, new_var


@kernel("InstanceNormalization", widen=True, fresh=True)
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float) -> Array:
    spatial_shape(x)
    scale, bias = _aligned(x, x.shape[1:2], scale=scale, B=bias)
    _, centred, variance = moments(x, tuple(range(2, x.ndim)))
    return _scaled(centred, scale / np.sqrt(variance + epsilon), bias, x)


@kernel("GroupNormalization", since=18, widen=True, fresh=True)
def group_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    epsilon: float,
    num_groups: int,
    stash_type: int = TensorProto.FLOAT,
    opset: int,
) -> Array:
    """Scale and bias have a value for each channel, but before opset 21 for each group."""
    check_channels(x)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"{x.shape[1]} channels cannot be divided into {num_groups} groups")
    groups = x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups)
    _, centred, variance = moments(stashed(groups, stash_type), (2,))
    centred /= np.sqrt(variance + epsilon)
    y = centred if opset < 21 else centred.reshape(x.shape)
    scale, bias = _aligned(y, y.shape[1:2], scale=scale, bias=bias)
    return _scaled(y, scale, bias, x)


@kernel("LayerNormalization", since=17, fresh=True)
def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int = TensorProto.FLOAT,
) -> tuple[Array, Array, Array]:
    """The result, the mean and the inverse standard deviation."""
    axis = normal_axis(axis, x.ndim)
    check_broadcasts_to(scale, x.shape, "Scale")
    if bias is not None:
        check_broadcasts_to(bias, x.shape, "B")
    rows = as_matrix(stashed(x, stash_type), axis)
    mean = _mean(rows, (1,))
    centred = rows - mean
    inverse = 1 / np.sqrt(_mean_square(centred) + epsilon)
    centred *= inverse
    y = _scaled(centred.reshape(x.shape), widened(scale), widened(bias), x)
    shape, dtype = x.shape[:axis] + (1,) * (x.ndim - axis), DTYPES[stash_type]
    return y, mean.reshape(shape).astype(dtype), inverse.reshape(shape).astype(dtype)


@kernel("RMSNormalization", since=23, fresh=True)
def rms_normalization(
    x: Array, scale: Array, *, axis: int, epsilon: float, stash_type: int
) -> Array:
    return rms_scaled(x, scale, axis, epsilon, stash_type)[0].astype(scale.dtype, copy=False)


def rms_scaled(
    x: Array, scale: Array, axis: int, epsilon: float, stash_type: int
) -> tuple[Array, Array]:
    """`x` scaled and divided by its root mean square, and that root, both in the stashed type."""
    check_broadcasts_to(scale, x.shape, "scale")
    axis, x = normal_axis(axis, x.ndim), stashed(x, stash_type)
    root = np.sqrt(_mean_square(as_matrix(x, axis)) + epsilon)
    root = root.reshape(x.shape[:axis] + (1,) * (x.ndim - axis))
    return x / root * widened(scale), root


def _mean_square(rows: Array) -> Array:
    mean: Array = np.vecdot(rows, rows)[:, None] / rows.shape[1]
    return mean


@kernel("MeanVarianceNormalization", since=9, widen=True, fresh=True)
def mean_variance_normalization(x: Array, *, axes: Sequence[int], epsilon: float = 1e-9) -> Array:
    _, centred, variance = moments(x, normal_axes(axes or range(x.ndim), x.ndim))
    y: Array = centred / (np.sqrt(variance) + epsilon)
    return y


@kernel("LpNormalization", widen=True, fresh=True)
def lp_normalization(x: Array, *, axis: int, p: int) -> Array:
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {p}")
    # Squares may overflow or vanish in float32, where the result would not.
    terms = np.abs(x) if p == 1 else np.square(x, dtype=np.float64)
    norm = terms.sum(normal_axis(axis, x.ndim), np.float64, keepdims=True) ** (1 / p)
    y: Array = x / np.where(norm == 0, 1, norm)
    return y.astype(x.dtype, copy=False)


@kernel("LRN", widen=True, fresh=True)
def local_response_normalization(
    x: Array, *, alpha: float, beta: float, bias: float, size: int
) -> Array:
    check_channels(x)
    if size < 1:
        raise ValueError(f"size must be at least 1, not {size}")
    squares = (x * x).reshape(*x.shape[:2], math.prod(x.shape[2:]))
    reach = min(size, 2 * x.shape[1] + 1)
    axes = slide(squares.shape[1:], [reach, 1], auto_pad="SAME_UPPER")
    sums = reduce_windows(np.add, squares, axes).reshape(x.shape)
    y: Array = x / (bias + alpha / size * sums) ** beta
    return y


def _scaled(y: Array, scale: Array, bias: Array | None, like: Array) -> Array:
    """Scale and shift `y` in place, and give it the shape and element type of `like`."""
    y *= scale
    if bias is not None:
        y += bias
    return y.reshape(like.shape).astype(like.dtype, copy=False)


def stashed(x: Array, stash_type: int) -> Array:
    """`x` in a type that is at least as precise as its own, as `stash_type` and as float32."""
    if stash_type not in DTYPES or kind_of(DTYPES[stash_type]) != "f":
        raise ValueError(f"stash_type must be a float type, not {element_name(stash_type)}")
    is_double = stash_type == TensorProto.DOUBLE or x.dtype == np.float64
    return x.astype(np.float64 if is_double else np.float32, copy=False)


def _aligned(x: Array, shape: tuple[int, ...], **parameters: Array) -> list[Array]:
    """Parameters that must have `shape`, lined up with the axes of `x` after the batch."""
    for name, value in parameters.items():
        if value.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, not {list(value.shape)}")
    lined_up = shape + (1,) * (x.ndim - 1 - len(shape))
    return [value.reshape(lined_up) for value in parameters.values()]


# Dropout, which passes its input through unless it is training.


@kernel("Dropout", since=12)
def dropout(
    x: Array,
    ratio: Array | None = None,
    training_mode: Array | None = None,
    *,
    seed: int | None,
    outputs: int,
    stream: Stream,
) -> Array | tuple[Array, Array]:
    if training_mode is not None and as_scalar(training_mode, "training_mode"):
        return _drop(x, 0.5 if ratio is None else float(as_scalar(ratio, "ratio")), seed, stream)
    return x if outputs == 1 else (x, np.ones(x.shape, bool))


@kernel("Dropout", since=1)
def dropout_by_attribute(
    x: Array, *, is_test: int = 1, ratio: float, opset: int, outputs: int, stream: Stream
) -> Array | tuple[Array, Array]:
    """Opsets 7 to 11 cannot ask for training. Before opset 10 the mask has the type of `x`.

    These versions do not say what the mask holds in inference. In onnxruntime it is all zeros.
    """
    if is_test and outputs == 1:
        return x
    y, mask = (x, np.zeros(x.shape, bool)) if is_test else _drop(x, ratio, None, stream)
    return y, mask if opset >= 10 else mask.astype(x.dtype)


def _drop(x: Array, ratio: float, seed: int | None, stream: Stream) -> tuple[Array, Array]:
    if not 0 <= ratio < 1:
        raise ValueError(f"ratio must be at least 0 and less than 1, not {ratio}")
    # The conformance suite expects the draws of this generator.
    generator = stream.generator(np.random.RandomState, None if seed is None else seed % 2**32)
    mask = np.asarray(generator.random_sample(x.shape) >= ratio)
    return np.asarray(x.astype(np.float64) * mask / (1 - ratio)).astype(x.dtype), mask


# Losses, and the optimizers of ai.onnx.preview.training.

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
