"""Operators that make a tensor from attributes, a few numbers or a random generator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from modelkit.engine.binding import HALVES
from modelkit.engine.checks import as_ints, as_scalar, check_size
from modelkit.engine.registry import Run, Stream, kernel, kernel_factory
from modelkit.engine.values import frozen
from modelkit.protos.elements import DTYPES, Array, element_code, element_name, kind_of

# Operators that make a tensor from attributes or from a few numbers.


@kernel_factory("Constant")
def prepare_constant(
    *,
    value: Array | None,
    sparse_value: Array | None,
    value_float: float | None,
    value_floats: list[float] | None,
    value_int: int | None,
    value_ints: list[int] | None,
    value_string: str | None,
    value_strings: list[str] | None,
) -> Run:
    forms = {
        None: (value, sparse_value),
        np.float32: (value_float, value_floats),
        np.int64: (value_int, value_ints),
        object: (value_string, value_strings),
    }
    given = [np.asarray(v, dtype) for dtype, pair in forms.items() for v in pair if v is not None]
    if len(given) != 1:
        raise ValueError(f"it needs exactly one attribute, not {len(given)}")
    array = frozen(given[0])
    return lambda: array


@kernel("ConstantOfShape", fresh=True)
def constant_of_shape(shape: Array, *, value: Array | None) -> Array:
    fill = np.zeros(1, np.float32) if value is None else value
    as_scalar(fill, "value")
    check_size(as_ints(shape), fill.dtype)
    return np.full(as_ints(shape), fill.reshape(()), fill.dtype)


@kernel("Range", fresh=True)
def number_range(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Any:
    first, last = as_scalar(start, "start"), as_scalar(limit, "limit")
    step = as_scalar(delta, "delta")
    if step == 0 or not all(map(math.isfinite, (first, last, step))):
        raise ValueError(f"there is no range from {first} to {last} in steps of {step}")
    if start.dtype.kind == "i":
        work: np.dtype[Any] = np.dtype(np.int64)
        count = -((first - last) // step)
    else:  # The length is worked out in float64, as in onnxruntime. Float32 may overshoot by one.
        work = DTYPES[element_code(stash_type)] if start.dtype in HALVES else start.dtype
        count = math.ceil((last - first) / step)
    check_size([max(count, 0)], work)
    values = work.type(first) + np.arange(max(count, 0)).astype(work) * work.type(step)
    return values.astype(start.dtype, copy=False)


# Random numbers. A node with a seed draws the same values in each run.


@kernel("RandomNormal")
def random_normal(
    *,
    shape: Sequence[int],
    dtype: int,
    mean: float,
    scale: float,
    seed: float | None,
    stream: Stream,
) -> Array:
    check_size(shape, np.float64)
    draws = _generator(stream, seed).standard_normal(shape)
    return np.asarray(mean + scale * draws, _float_type(dtype))


@kernel("RandomNormalLike")
def random_normal_like(
    x: Array, *, dtype: int | None, mean: float, scale: float, seed: float | None, stream: Stream
) -> Array:
    element = dtype or element_code(x.dtype)
    return random_normal(
        shape=x.shape, dtype=element, mean=mean, scale=scale, seed=seed, stream=stream
    )


@kernel("RandomUniform")
def random_uniform(
    *, shape: Sequence[int], dtype: int, low: float, high: float, seed: float | None, stream: Stream
) -> Array:
    check_size(shape, np.float64)
    draws = _generator(stream, seed).random(shape)
    values = np.asarray(low + (high - low) * draws, _float_type(dtype))
    # Rounding can reach `high`, as one float16 in 4,096 would. A model may rely on `x < high`.
    first, end = np.array([low, high], values.dtype)
    return np.where(values == end, np.nextafter(end, first), values)


@kernel("RandomUniformLike")
def random_uniform_like(
    x: Array, *, dtype: int | None, low: float, high: float, seed: float | None, stream: Stream
) -> Array:
    element = dtype or element_code(x.dtype)
    return random_uniform(
        shape=x.shape, dtype=element, low=low, high=high, seed=seed, stream=stream
    )


@kernel("Bernoulli", since=15)
def bernoulli(p: Array, *, dtype: int | None, seed: float | None, stream: Stream) -> Any:
    """The function body has the comparison backwards, and gives 1 with probability 1 - p."""
    draws = _generator(stream, seed).random(p.shape) < p.astype(np.float64)
    return draws.astype(DTYPES[element_code(dtype or p.dtype)])


@kernel("Multinomial", since=7)
def multinomial(
    x: Array, *, dtype: int, sample_size: int, seed: float | None, stream: Stream
) -> Array:
    if dtype not in (TensorProto.INT32, TensorProto.INT64):
        raise ValueError(f"dtype is int32 or int64, not {element_name(dtype)}")
    if x.ndim != 2:
        raise ValueError(f"the input must have rank 2, not {x.ndim}")
    check_size([len(x), sample_size], np.float64)
    logits = x.astype(np.float64)
    peaks = logits.max(1, keepdims=True, initial=-np.inf)
    if not np.isfinite(peaks).all():
        raise ValueError("the largest log-probability of each row must be finite")
    totals = np.exp(logits - peaks).cumsum(1)
    draws = _generator(stream, seed).random((len(x), sample_size)) * totals[:, -1:]
    samples = [row.searchsorted(draw, "right") for row, draw in zip(totals, draws, strict=True)]
    return np.array(samples, DTYPES[dtype]).reshape(draws.shape)


def _generator(stream: Stream, seed: float | None) -> np.random.Generator:
    """The seed is a float, and all its bits count."""
    bits = None if seed is None else int(np.float32(seed).view(np.uint32))
    return stream.generator(np.random.default_rng, bits)


def _float_type(element: int) -> np.dtype[Any]:
    dtype = DTYPES[element_code(element)]
    if kind_of(dtype) != "f" or dtype.itemsize == 1:
        raise ValueError(f"cannot draw values of {element_name(element)}; set dtype to a float")
    return dtype
