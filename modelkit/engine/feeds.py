"""Check feeds against the declared input types, converting Python values when nothing is lost."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from onnx import GraphProto

from modelkit.engine.values import frozen
from modelkit.errors import ModelkitError, RunError, printable
from modelkit.ops import dims
from modelkit.protos.arrays import as_array
from modelkit.protos.assumptions import Ranges
from modelkit.protos.elements import DTYPES, Array, element_code, element_name, kind_of
from modelkit.protos.foreign import is_array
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
