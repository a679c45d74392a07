"""Run-time values: arrays, lists, dicts and None, and who may write to them."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from modelkit.protos.elements import Array


def as_value(result: Any) -> Any:
    """A kernel's result as a value. NumPy gives scalars where ONNX has 0-d tensors."""
    if result is None or isinstance(result, list | dict):
        return result
    return np.array(result, dtype=object) if isinstance(result, str) else np.asarray(result)


def frozen(value: Any) -> Any:
    """A read-only view of a value. Views of it are read-only too, which is how `owned` knows."""
    if isinstance(value, np.ndarray):
        if value.flags.writeable:
            value = value.view()
            value.flags.writeable = False
        return value
    if isinstance(value, list):
        return [frozen(item) for item in value]
    if isinstance(value, dict):
        return {key: frozen(item) for key, item in value.items()}
    return value


@lru_cache(256)
def typed(number: float, dtype: np.dtype[Any]) -> Array:
    """On small arrays, NumPy spends longer converting a Python number than computing."""
    return np.array(number, dtype)


def part_of(x: Array, slices: tuple[slice, ...]) -> Array:
    """A view, or a copy if the view would keep much more memory alive than it needs.

    Read-only arrays are feeds and constants, which outlive the run anyway.
    """
    part = x[slices]
    whole = x.base if isinstance(x.base, np.ndarray) else x
    return part.copy() if whole.nbytes > 4 * part.nbytes + 1024 and x.flags.writeable else part


def owned(value: Any, seen: set[int]) -> Any:
    """A value that the caller may change freely: it shares memory with nothing else."""
    if isinstance(value, np.ndarray):
        flags = value.flags
        if flags.owndata and flags.writeable and flags.c_contiguous and id(value) not in seen:
            seen.add(id(value))
            return value
        return value.copy()
    if isinstance(value, list):
        return [owned(item, seen) for item in value]
    if isinstance(value, dict):
        return {key: owned(item, seen) for key, item in value.items()}
    return value
