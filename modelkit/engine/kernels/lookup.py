"""Looking the elements of a tensor up in a table of keys and values."""

from __future__ import annotations

from collections.abc import Callable
from itertools import repeat
from typing import Any

import numpy as np

from modelkit.protos.elements import Array, element_code, element_name

Mapper = Callable[[Array], Array]


def mapper(keys: Array, values: Array, default: Any, *, by_bits: bool = False) -> Mapper:
    """A function that looks elements up. Of repeated keys the last counts."""
    if len(keys) != len(values):
        raise ValueError(f"there are {len(keys)} keys, but {len(values)} values")
    find = _finder(_comparable(keys, by_bits))
    table = np.append(values, np.array([default], values.dtype))

    def look_up(x: Array) -> Array:
        if x.dtype != keys.dtype:
            raise ValueError(f"the keys are of {element_name(element_code(keys.dtype))}")
        return table.take(find(_comparable(x.ravel(), by_bits))).reshape(x.shape)

    return look_up


def _comparable(x: Array, by_bits: bool) -> Array:
    """Floats as their bits, so that NaN finds NaN. Unless `by_bits`, any NaN or zero will do."""
    if x.dtype.kind == "f":
        x = (x if by_bits else np.where(np.isnan(x), np.nan, x + 0)).view(f"i{x.itemsize}")
    return x if x.dtype == object else x.astype(np.int64, copy=False)


def _finder(keys: Array) -> Mapper:
    """A function that gives the position of each element among the keys, or -1."""
    if keys.dtype == object or not len(keys):
        positions = {key: position for position, key in enumerate(keys.tolist())}
        return lambda x: np.fromiter(map(positions.get, x.tolist(), repeat(-1)), np.intp, len(x))
    ordered, from_back = np.unique(keys[::-1], return_index=True)
    places, low, high = len(keys) - 1 - from_back, ordered[0], ordered[-1]
    if int(high) - int(low) < max(8 * len(keys), 2**16):  # Few enough to have an entry each.
        dense = np.full(high - low + 1, -1)
        dense[ordered - low] = places
        return lambda x: np.where((x >= low) & (x <= high), dense.take(x - low, mode="clip"), -1)

    def search(x: Array) -> Array:
        nearest = ordered[:-1].searchsorted(x)
        return np.where(ordered[nearest] == x, places[nearest], -1)

    return search
