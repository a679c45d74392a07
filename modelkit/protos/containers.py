"""Sequence, optional and map protos, and the way back from any proto to a plain value."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from onnx import (
    AttributeProto,
    MapProto,
    OptionalProto,
    SequenceProto,
    SparseTensorProto,
    TensorProto,
)

from modelkit.errors import BuildTypeError, BuildValueError, require_utf8
from modelkit.protos.arrays import as_array, is_array
from modelkit.protos.elements import element_name
from modelkit.protos.nodes import attribute_value
from modelkit.protos.tensors import decode_text, encode_text, tensor, to_array, to_dense

_Part = TensorProto | SparseTensorProto | SequenceProto | MapProto | OptionalProto

# SequenceProto and OptionalProto number their kinds alike, and name their fields after them.
_KINDS: dict[type, str] = {
    TensorProto: "tensor",
    SparseTensorProto: "sparse_tensor",
    SequenceProto: "sequence",
    MapProto: "map",
    OptionalProto: "optional",
}


def sequence(items: Iterable[Any], *, name: str = "") -> SequenceProto:
    """Make a `SequenceProto`.

    Args:
        items: Protos, tensor values, dicts or None, all of one kind and element type.
        name: The sequence's name.

    Raises:
        BuildError: The items are not alike.

    Example:
        >>> mk.to_value(mk.sequence([[1, 2], [3]]))
        [array([1, 2]), array([3])]
    """
    require_utf8(name)
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise BuildTypeError(f"a sequence is made from a list, not {type(items).__name__}")
    listed = list(items)
    parts = [optional(item) for item in listed] if _has_gaps(listed) else list(map(_part, listed))
    kinds = sorted({_describe(part) for part in parts})
    if len(kinds) > 1:
        raise BuildTypeError(f"the items of a sequence must be alike, not {' and '.join(kinds)}")
    kind = _KINDS[type(parts[0])] if parts else "tensor"
    proto = SequenceProto(name=name, elem_type=SequenceProto.DataType.Value(kind.upper()))
    getattr(proto, f"{kind}_values").extend(parts)
    return proto


def optional(item: Any, *, name: str = "") -> OptionalProto:
    """Make an `OptionalProto`, which is empty when `item` is None.

    Args:
        item: A proto, a tensor value, a list of arrays, a dict, or None.
        name: The optional's name.

    Example:
        >>> mk.to_value(mk.optional([1, 2])), mk.to_value(mk.optional(None))
        (array([1, 2]), None)
    """
    require_utf8(name)
    if item is None:
        return OptionalProto(name=name, elem_type=OptionalProto.UNDEFINED)
    part = _part(item)
    kind = _KINDS[type(part)]
    proto = OptionalProto(name=name, elem_type=OptionalProto.DataType.Value(kind.upper()))
    getattr(proto, f"{kind}_value").CopyFrom(part)
    return proto


def mapping(entries: Mapping[Any, Any], *, name: str = "") -> MapProto:
    """Make a `MapProto`.

    Args:
        entries: A dict whose keys are all integers or all strings, and whose values are alike.
        name: The map's name.

    Raises:
        BuildError: The keys or the values are of several kinds.

    Example:
        >>> mk.to_value(mk.mapping({"a": [1, 2]}))
        {'a': array([1, 2])}
    """
    require_utf8(name)
    if not isinstance(entries, Mapping):
        raise BuildTypeError(f"a map is made from a dict, not {type(entries).__name__}")
    proto = MapProto(name=name, values=sequence(list(entries.values())))
    if all(isinstance(key, int | np.integer) and not isinstance(key, bool) for key in entries):
        proto.key_type = TensorProto.INT64
        proto.keys.extend(as_array([int(key) for key in entries], np.int64).tolist())
    elif all(isinstance(key, str | bytes) for key in entries):
        proto.key_type = TensorProto.STRING
        proto.string_keys.extend(map(encode_text, entries))
    else:
        found = " and ".join(sorted({type(key).__name__ for key in entries}))
        raise BuildTypeError(f"a map's keys are all integers or all strings, not {found}")
    return proto


def to_value(proto: _Part | AttributeProto) -> Any:
    """The array, dense array, list, dict, None or attribute value that a proto holds.

    This is the inverse of `tensor`, `sparse_tensor`, `sequence`, `mapping`, `optional` and
    `attribute`. Strings come as object arrays of `str`.

    Args:
        proto: A tensor, sparse tensor, sequence, map, optional or attribute proto.

    Raises:
        BuildError: The proto's data is malformed, or is in a file that was not loaded.

    Example:
        >>> mk.to_value(mk.tensor([1, 2], mk.uint8))
        array([1, 2], dtype=uint8)
    """
    match proto:
        case TensorProto():
            return np.require(to_array(proto), requirements="W")
        case SparseTensorProto():
            return to_dense(proto)
        case SequenceProto():
            parts = (getattr(proto, f"{kind}_values") for kind in _KINDS.values())
            return [to_value(item) for items in parts for item in items]
        case OptionalProto():
            held = [kind for kind in _KINDS.values() if proto.HasField(f"{kind}_value")]
            return to_value(getattr(proto, f"{held[0]}_value")) if held else None
        case MapProto():
            keys = [*proto.keys, *map(decode_text, proto.string_keys)]
            items = to_value(proto.values)
            if len(keys) != len(items):
                raise BuildValueError(f"a map has {len(keys)} keys and {len(items)} values")
            return dict(zip(keys, items, strict=True))
        case AttributeProto():
            return attribute_value(proto)
    raise BuildTypeError(f"{type(proto).__name__} does not hold a value")


def _has_gaps(items: list[Any]) -> bool:
    return any(item is None for item in items) and not any(
        isinstance(item, OptionalProto) for item in items
    )


def _part(item: Any) -> _Part:
    """A list of numbers is a tensor; a list of arrays or protos is a nested sequence."""
    if isinstance(item, _Part):
        return item
    if item is None:
        return optional(None)
    if isinstance(item, Mapping):
        return mapping(item)
    return sequence(item) if _holds_parts(item) else tensor(item)


def _holds_parts(item: Any) -> bool:
    return isinstance(item, list | tuple) and any(
        inner is None
        or isinstance(inner, _Part | Mapping)
        or (is_array(inner) and not isinstance(inner, np.generic))
        or _holds_parts(inner)
        for inner in item
    )


def _describe(part: _Part) -> str:
    return element_name(part.data_type) if isinstance(part, TensorProto) else _KINDS[type(part)]
