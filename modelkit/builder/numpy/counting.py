"""Counting and scattering by position, and flat positions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from modelkit.builder.array_functions import implements
from modelkit.builder.calls.literals import literal_kind
from modelkit.builder.numpy.assignment import as_update
from modelkit.builder.numpy.core import (
    FLOAT64,
    INT64,
    cast,
    draft,
    kind,
    length,
    lengths,
    node,
    require,
    require_natural,
    require_rank,
    tensor,
)
from modelkit.builder.numpy.creation import asarray, full, positions
from modelkit.builder.numpy.indexing import take_along_axis
from modelkit.builder.numpy.keys import as_positions
from modelkit.builder.numpy.reductions import max_
from modelkit.builder.numpy.shapes import broadcast_to, ravel, reshape
from modelkit.builder.numpy.widening import in_full_precision
from modelkit.builder.numpy.writes import not_writable
from modelkit.builder.value import Value
from modelkit.errors import BuildValueError, UnsupportedError

_FIRST_OPSETS = {"add": 16, "mul": 16, "max": 18, "min": 18}


@implements(np.bincount)
def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Value:
    bins = _integers(x)
    require_rank(bins, 1, 1)
    require(bins >= 0, ValueError, "a bin cannot be negative")
    require_natural(minlength := length(minlength, "minlength"), "minlength")
    count = np.maximum(length(max_(bins, initial=-1) + 1, "a size"), minlength)
    amounts = asarray(1) if weights is None else asarray(weights, FLOAT64)
    if weights is not None:
        require_rank(amounts, 1, 1)
        require(amounts.shape[0] == bins.shape[0], ValueError, "each element needs one weight")
    return _scatter(full([count], 0, amounts.dtype), bins, amounts, "add")


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    places = take_along_axis(_flat_positions(arr), indices, axis)
    arr[...] = _scatter(arr, places, as_update(arr, values), None)


def _at(reduction: str, *, is_negated: bool = False) -> Callable[[Any, Any, Any], None]:
    def update(a: Any, indices: Any, b: Any, /) -> None:
        places = _flat_positions(a)[indices]
        if kind(a) != "f" and literal_kind(b) == "f":
            raise UnsupportedError(f"{a._described} cannot be updated by floats; use astype")
        amounts = as_update(a, b)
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
    _require_below(rest, math.prod(sizes))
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
        _require_below(index := _integers(index), size)
        flat = flat * size + index
    return flat


def _require_below(indices: Value, size: Any) -> None:
    require((indices >= 0) & (indices < size), ValueError, f"an index is out of range for {size}")


def _integers(x: Any) -> Value:
    return cast(tensor(as_positions(x)), INT64)


def _flat_positions(x: Any) -> Value:
    if not isinstance(x, Value):
        raise not_writable()
    return reshape(positions(x.size), x.shape)


def _scatter(x: Value, places: Value, update: Value, reduction: str | None) -> Value:
    """`x` with an update at flat positions. Unlike ScatterND, no runtime splits this by threads."""
    if reduction and draft().opset < _FIRST_OPSETS[reduction]:
        raise UnsupportedError(
            f"it needs opset {_FIRST_OPSETS[reduction]} or later, where ScatterElements can "
            f"combine updates, and the graph has opset {draft().opset}"
        )
    flat, updates = ravel(x), ravel(broadcast_to(update, places.shape))
    if reduction and kind(x) == "f":  # onnxruntime combines no half precision.
        flat, updates = in_full_precision(flat), in_full_precision(updates)
    result = node("ScatterElements", flat, ravel(places), updates, reduction=reduction)
    return reshape(cast(result, x.dtype), x.shape)
