"""What remains true of a declared type after an edit."""

from __future__ import annotations

from collections.abc import Container
from enum import IntEnum

from onnx import ValueInfoProto

from modelkit.infer.graph import write_type
from modelkit.infer.shapes import (
    is_complete,
    map_shapes,
    merge,
    shapeless,
    tensor_in,
    unsized,
)
from modelkit.ops import dims
from modelkit.protos.types import UNKNOWN, Shape, Size, TensorType, Type, from_proto


class Change(IntEnum):
    """The most that an edit may have changed in a value."""

    NONE = 0
    DATA = 1
    SIZES = 2
    RANK = 3
    TYPE = 4


def change_between(old: Type, new: Type) -> Change:
    """How a value of one type may differ from a value of another."""
    if merge(shapeless(old), shapeless(new)) is None:
        return Change.TYPE
    before, after = _shape(old), _shape(new)
    if before is None or after is None:
        return Change.SIZES if before is after else Change.RANK
    if len(before) != len(after):
        return Change.RANK
    is_certain = before == after and None not in before and isinstance(old, TensorType)
    return Change.DATA if is_certain else Change.SIZES


def lasting(type: Type, change: Change) -> Type:
    """What is still known of a type after a change."""
    match change:
        case Change.SIZES:
            return unsized(type)
        case Change.RANK:
            return shapeless(type)
        case Change.TYPE:
            return UNKNOWN
    return type


def still_true(
    declared: Type, before: Type, now: Type, input_sizes: Container[str], labels: Container[Size]
) -> Type | None:
    """An output's declared type without what has become uncertain, or None if it is now false.

    Exporters make up names for sizes, so only those of the inputs are held against it.
    `labels` are names that no other size has, which claim nothing.
    """

    def is_exact(size: Size) -> bool:
        return size is not None and all(name in input_sizes for name in dims.names_in(size))

    if merge(declared, now) is None:
        return None
    stated, old, new = _shape(declared), _shape(before), _shape(now)
    if stated is None or (new is None and old is not None):
        return shapeless(declared)
    unknown = (None,) * len(stated)
    sizes = []
    for size, was, found in zip(stated, old or unknown, new or unknown, strict=False):
        is_vouched = size is None or (found is not None and found in (size, was))
        if not is_vouched and is_exact(size) and is_exact(found):
            return None
        sizes.append(size if is_vouched or (size in labels and not is_exact(size)) else None)
    return map_shapes(declared, lambda _: tuple(sizes))


def retyped(info: ValueInfoProto, type: Type) -> ValueInfoProto:
    """`info`, changed to declare a type. Denotations stay where the rank does."""
    if not is_complete(type):
        info.ClearField("type")
    elif from_proto(info.type) != type:
        write_type(info.type, type)
    return info


def _shape(type: Type) -> Shape | None:
    tensor = tensor_in(type)
    return tensor.shape if tensor else None
