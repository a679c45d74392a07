"""Run-time values: arrays, lists, dicts and None, and who may write to them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from modelkit.protos.elements import Array

_BLOCK = 2**15


class Prefix(Sequence[Array]):
    """A sequence that is the front of a list which only grows, so that appending copies nothing.

    Its items are read-only. Outside the kernels, as in a result or a callback, it becomes a list.
    """

    def __init__(self, items: list[Array], length: int) -> None:
        self._items, self._length = items, length

    @classmethod
    def appended(cls, sequence: Sequence[Array], item: Array) -> Prefix:
        items = sequence._items if isinstance(sequence, Prefix) else list(map(frozen, sequence))
        length, item = len(sequence), frozen(item)
        if len(items) == length:
            items.append(item)
        if items[length] is not item:  # Something else was appended to this sequence before.
            items = [*items[:length], item]
        return cls(items, length + 1)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        places = range(self._length)[index]
        if isinstance(places, int):
            return self._items[places]
        return self._items[places.start : places.stop : places.step]

    def __iter__(self) -> Iterator[Array]:
        return iter(self._items[: self._length])


SEQUENCES = (list, Prefix)


def as_value(result: Any) -> Any:
    """A kernel's result as a value. NumPy gives scalars where ONNX has 0-d tensors."""
    if result is None or isinstance(result, (*SEQUENCES, dict)):
        return result
    return np.array(result, dtype=object) if isinstance(result, str) else np.asarray(result)


def frozen(value: Any) -> Any:
    """A read-only view of a value. Views of it are read-only too, which is how `owned` knows."""
    if isinstance(value, np.ndarray):
        if value.flags.writeable:
            value = value.view()
            value.flags.writeable = False
        return value
    if isinstance(value, Prefix):
        return value[:]
    if isinstance(value, list):
        return [frozen(item) for item in value]
    if isinstance(value, dict):
        return {key: frozen(item) for key, item in value.items()}
    return value


@lru_cache(256)
def typed(number: float, dtype: np.dtype[Any]) -> Array:
    """On small arrays, NumPy spends longer converting a Python number than computing."""
    return np.array(number, dtype)


def in_blocks(function: Callable[..., Any], dtype: Any, *arrays: Array) -> Array:
    """An elementwise function of several steps, on pieces small enough to stay in the cache."""
    if all(x.size <= _BLOCK for x in arrays):
        return np.asarray(function(*arrays))
    types = [*(x.dtype for x in arrays), dtype]
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    with np.nditer([*arrays, None], flags, None, types, "C", buffersize=_BLOCK) as pieces:
        for *parts, result in pieces:
            result[...] = function(*parts)
        return pieces.operands[-1]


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
    if isinstance(value, SEQUENCES):
        return [owned(item, seen) for item in value]
    if isinstance(value, dict):
        return {key: owned(item, seen) for key, item in value.items()}
    return value
