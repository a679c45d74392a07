"""Counting and scattering by position, and flat positions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from modelkit.builder.array_functions import implements
from modelkit.builder.numpy.core import (
    FLOAT64,
    INT64,
    cast,
    draft,
    kind,
    length,
    lengths,
    node,
    operands,
    require_rank,
    tensor,
)
from modelkit.builder.numpy.creation import asarray, full, positions
from modelkit.builder.numpy.indexing import take_along_axis
from modelkit.builder.numpy.keys import as_positions
from modelkit.builder.numpy.logic import where
from modelkit.builder.numpy.reductions import max_
from modelkit.builder.numpy.shapes import broadcast_to, ravel, reshape
from modelkit.builder.numpy.widening import in_full_precision
from modelkit.builder.numpy.writes import not_writable
from modelkit.builder.value import Value
from modelkit.errors import BuildValueError

_FIRST_OPSETS = {"add": 16, "mul": 16, "max": 18, "min": 18}


@implements(np.bincount)
def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Value:
    bins = _integers(x)
    require_rank(bins, 1, 1)
    count = np.maximum(length(max_(bins, initial=-1) + 1, "a size"), length(minlength, "minlength"))
    amounts = asarray(1) if weights is None else asarray(weights, FLOAT64)
    # A negative bin is an error in NumPy, and would count from the end here.
    bins = where(bins < 0, count, bins)
    return _scatter(full([count], 0, amounts.dtype), bins, amounts, "add")


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    places = take_along_axis(_flat_positions(arr), indices, axis)
    arr[...] = _scatter(arr, places, _as_update(arr, values), None)


def _at(reduction: str, *, is_negated: bool = False) -> Callable[[Any, Any, Any], None]:
    def update(a: Any, indices: Any, b: Any, /) -> None:
        places, amounts = _flat_positions(a)[indices], _as_update(a, b)
        a[...] = _scatter(a, places, -amounts if is_negated else amounts, reduction)

    return update


implements((np.add, "at"))(_at("add"))
implements((np.subtract, "at"))(_at("add", is_negated=True))
implements((np.multiply, "at"))(_at("mul"))
implements((np.maximum, "at"))(_at("max"))
implements((np.minimum, "at"))(_at("min"))


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any) -> tuple[Value, ...]:
    rest, sizes = _integers(indices), lengths(shape, "a size")
    known, total = rest.const_value, math.prod(sizes)
    if known is not None and isinstance(total, int) and np.any((known < 0) | (known >= total)):
        raise BuildValueError(f"an index is out of range for {total} elements")
    found = []
    for size in reversed(sizes[1:]):
        found.append(rest % size)
        rest = rest // size
    return (rest, *reversed(found))[: len(sizes)]


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any) -> Value:
    sizes = lengths(dims, "a size")
    if len(multi_index) != len(sizes):
        raise BuildValueError(f"{len(multi_index)} indices do not match {len(sizes)} sizes")
    flat = tensor(0)
    for index, size in zip(multi_index, sizes, strict=True):
        flat = flat * size + _integers(index)
    return flat


def _integers(x: Any) -> Value:
    return cast(tensor(as_positions(x)), INT64)


def _flat_positions(x: Any) -> Value:
    if not isinstance(x, Value):
        raise not_writable()
    return reshape(positions(x.size), x.shape)


def _as_update(target: Value, update: Any) -> Value:
    return asarray(update, target.dtype) if draft().promotes else operands(target, update)[1]


def _scatter(x: Value, places: Value, update: Value, reduction: str | None) -> Value:
    """`x` with an update at flat positions. Unlike ScatterND, no runtime splits this by threads."""
    if reduction and draft().opset < _FIRST_OPSETS[reduction]:
        raise BuildValueError(
            f"it needs opset {_FIRST_OPSETS[reduction]} or later, where ScatterElements can "
            f"combine updates, and the graph has opset {draft().opset}"
        )
    flat, updates = ravel(x), ravel(broadcast_to(update, places.shape))
    if reduction and kind(x) == "f":  # onnxruntime combines no half precision.
        flat, updates = in_full_precision(flat), in_full_precision(updates)
    result = node("ScatterElements", flat, ravel(places), updates, reduction=reduction)
    return reshape(cast(result, x.dtype), x.shape)
