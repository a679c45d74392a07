"""Operators that make a tensor from attributes or from a few numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from modelkit.engine.checks import as_ints, as_scalar, check_size
from modelkit.engine.precision import HALVES
from modelkit.engine.registry import Run, kernel, kernel_factory
from modelkit.engine.values import frozen
from modelkit.protos.elements import DTYPES, Array, element_code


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
