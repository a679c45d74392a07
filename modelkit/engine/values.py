"""Run-time values, who may write to them, and feeds checked against declared types."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np
from onnx import GraphProto

from modelkit.errors import ModelkitError, RunError, printable
from modelkit.ops import dims
from modelkit.protos.arrays import as_array, is_array
from modelkit.protos.elements import DTYPES, Array, element_code, element_name, kind_of
from modelkit.protos.metadata import Ranges
from modelkit.protos.tensors import decode_text
from modelkit.protos.types import (
    UNKNOWN,
    MapType,
    OptionalType,
    SequenceType,
    SparseType,
    TensorType,
    Type,
    from_proto,
    type_of,
)
from modelkit.protos.walk import initializers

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


# Check feeds against the declared input types, converting Python values when nothing is lost.

_Sizes = dict[str, tuple[int, str]]
"""For each named dimension, its size and the input that set it."""


def default_sizes(graph: GraphProto) -> dict[str, _Sizes]:
    """For each input with a default, the sizes that this gives to the names in its type."""
    stored = initializers(graph)
    found: dict[str, _Sizes] = {}
    for value in graph.input:
        if value.name in stored and isinstance(type := from_proto(value.type), TensorType):
            for name, size in zip(type.shape or (), stored[value.name].dims, strict=False):
                if isinstance(name, str):
                    source = f"the default of '{value.name}'"
                    found.setdefault(value.name, {})[name] = size, source
    return found


def checked_feeds(
    feeds: Mapping[str, Any],
    types: Mapping[str, Type],
    defaults: Mapping[str, _Sizes] | None = None,
    assumed: Ranges | None = None,
) -> dict[str, Any]:
    """The feeds as read-only values of their inputs' types. A name stands for one size in all."""
    sizes: _Sizes = {}
    for name, given in (defaults or {}).items():
        if name not in feeds:
            sizes |= given
    values = {}
    for name, value in feeds.items():
        try:
            values[name] = frozen(_convert(value, types[name], name, sizes))
        except (ValueError, ModelkitError) as error:
            raise RunError(printable(f"input '{name}' must be {types[name]}: {error}")) from None
    _check_formulas(sizes)
    for name, bounds in (assumed or {}).items():
        if name in sizes and not bounds.holds(sizes[name][0]):
            size, source = sizes[name]
            message = f"{name} is {size} in {source}, but the model assumes that it is {bounds}"
            raise RunError(printable(message))
    return values


def _check_formulas(sizes: _Sizes) -> None:
    """Passes rely on a formula such as `past + S` in an input's type, so feeds must keep to it."""
    numbers = {name: size for name, (size, _) in sizes.items() if not dims.is_formula(name)}
    for formula in sizes.keys() - numbers.keys():
        size, source = sizes[formula]
        if isinstance(wanted := dims.substitute(formula, numbers), int) and wanted != size:
            message = f"{formula} is {size} in {source}, but the other sizes make it {wanted}"
            raise RunError(printable(message))


def _convert(value: Any, type: Type, name: str, sizes: _Sizes) -> Any:
    if isinstance(type, OptionalType):
        return None if value is None else _convert(value, type.item, name, sizes)
    if isinstance(type, SequenceType):
        if not isinstance(value, list | tuple):
            raise ValueError(f"expected a list, not {value.__class__.__name__}")
        # The items of a sequence may differ in a named dimension.
        return [_convert(item, type.item, name, {}) for item in value]
    if isinstance(type, MapType):
        if not isinstance(value, Mapping):
            raise ValueError(f"expected a dict, not {value.__class__.__name__}")
        keys = _tensor(list(value), type.key).tolist()
        items = (_convert(item, type.item, name, {}) for item in value.values())
        return dict(zip(keys, items, strict=True))
    if isinstance(type, SparseType):
        dense = value.toarray() if hasattr(value, "toarray") else value
        return _convert(dense, type.dense, name, sizes)
    if isinstance(type, TensorType):
        array = _tensor(value, type.element)
        _check_shape(array, type, name, sizes)
        return array
    is_container = value is None or isinstance(value, dict) or _is_sequence(value)
    return value if is_container or type != UNKNOWN else _tensor(value, 0)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, np.ndarray | dict) for item in value)


def _tensor(value: Any, element: int) -> Array:
    dtype = DTYPES.get(element)
    if is_array(value):
        array = as_array(value)
        if dtype is not None and array.dtype != dtype:
            found = element_name(element_code(array.dtype))
            raise ValueError(f"it has {found} ({array.dtype}) elements; convert it with astype")
    else:
        array = as_array(value, dtype)
        if kind_of(array.dtype) == "f":
            _refuse_rounding(value, array)
    if array.dtype == object and any(isinstance(item, bytes) for item in array.flat):
        texts = [decode_text(item) if isinstance(item, bytes) else item for item in array.flat]
        return np.array(texts, dtype=object).reshape(array.shape)
    return array


def _refuse_rounding(value: Any, array: Array) -> None:
    """A Python float stands for the nearest value in the type's range, an integer for itself."""
    limit = float(ml_dtypes.finfo(array.dtype).max) if array.itemsize == 1 else math.inf
    exact = np.array(value, dtype=object).ravel().tolist()
    for given, held in zip(exact, array.astype(np.float64).ravel().tolist(), strict=True):
        if (isinstance(given, int | np.integer) and int(given) != held) or abs(given) > limit:
            raise ValueError(f"{given} does not fit in {array.dtype}")


def _check_shape(array: Array, type: TensorType, name: str, sizes: _Sizes) -> None:
    if type.shape is None:
        return
    if array.ndim != len(type.shape):
        raise ValueError(f"it is {type_of(array)}, of rank {array.ndim}, not {len(type.shape)}")
    for axis, (size, declared) in enumerate(zip(array.shape, type.shape, strict=True)):
        if isinstance(declared, int) and size != declared:
            raise ValueError(
                f"it is {type_of(array)}, and dimension {axis} is {size}, not {declared}"
            )
        if isinstance(declared, str):
            first, source = sizes.setdefault(declared, (size, f"input '{name}'"))
            if size != first:
                raise ValueError(
                    f"it is {type_of(array)}, so {declared} is {size}, "
                    f"but {declared} is {first} in {source}"
                )
