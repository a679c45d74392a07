"""Checks of axes and sizes that kernels of every family share."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from modelkit.protos.elements import Array

MEMORY_BYTES = (
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**40
)
"""No one array may be larger. The system might grant it, then kill the process that fills it."""


SIZE_LIMIT: ContextVar[float] = ContextVar("size_limit", default=MEMORY_BYTES)
"""A meter lowers it while a kernel runs."""


def check_size(shape: Sequence[int], dtype: Any) -> None:
    """Refuse a shape that is negative, or too large for this machine's memory."""
    sizes = [int(size) for size in shape]
    if min(sizes, default=0) < 0:
        raise ValueError(f"the shape {sizes} has a negative size")
    needed = math.prod(sizes) * np.dtype(dtype).itemsize
    if needed > SIZE_LIMIT.get():
        raise ValueError(
            f"a tensor of shape {sizes} is too large for memory: it takes {needed / 2**30:,.1f} GiB"
        )


def check_channels(x: Array) -> None:
    if x.ndim < 2:
        raise ValueError(f"the input needs a batch and a channel axis, not rank {x.ndim}")


def normal_axis(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normal_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """Distinct axes, counted from the front."""
    normal = tuple([normal_axis(axis, rank) for axis in axes])
    if len(set(normal)) < len(normal):
        raise ValueError(f"the axes {list(normal)} repeat")
    return normal


def as_ints(values: Array | Sequence[int]) -> list[int]:
    """A list of sizes, axes or the like, whether it came as an input or as an attribute."""
    if not isinstance(values, np.ndarray):
        return list(values)
    if values.ndim > 1:
        raise ValueError(f"expected a list of integers, not a tensor of rank {values.ndim}")
    return values.tolist() if values.ndim else [values.item()]


def as_scalar(value: Array, name: str) -> Any:
    """The one element of a tensor, as a Python value."""
    if value.size != 1:
        raise ValueError(f"{name} must have one element, not {value.size}")
    return value.item()


def check_broadcasts_to(x: Array, shape: tuple[int, ...], name: str) -> None:
    """Refuse an operand that would enlarge `shape`: ONNX's unidirectional broadcasting."""
    if not broadcasts_to(x.shape, shape):
        raise ValueError(f"{name} of shape {list(x.shape)} does not broadcast to {list(shape)}")


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    if shape == target[len(target) - len(shape) :]:
        return True
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def as_matrix(x: Array, axis: int) -> Array:
    """`x` with the axes before `axis` as rows, and the rest as columns."""
    if not -x.ndim <= axis <= x.ndim:
        raise ValueError(f"axis {axis} is out of range for rank {x.ndim}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
