"""Putting together what two types, shapes or sizes say."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Set
from dataclasses import replace

from modelkit.ops import dims
from modelkit.protos.types import (
    UNKNOWN,
    MapType,
    OptionalType,
    SequenceType,
    Shape,
    Size,
    SparseType,
    TensorType,
    Type,
)

_Container = SequenceType | OptionalType | MapType


def clash(a: Size, b: Size) -> bool:
    """Whether these are two different numbers."""
    return a != b and isinstance(a, int) and isinstance(b, int)


def either(a: Size, b: Size) -> Size:
    """The better of two descriptions of one size: a number, else the first name."""
    return b if a is None or (isinstance(b, int) and not isinstance(a, int)) else a


def broadcast_size(a: Size, b: Size) -> Size:
    """The size that two sizes broadcast to, given that they do."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    for size, other in ((a, b), (b, a)):
        # The result is `size` unless that is 1 while the other is not.
        if isinstance(size, int) or dims.at_most(2, size):
            return either(size, other)
        if dims.at_most(other, size) and dims.at_most(dims.minimum(size, 1), other):
            return size
    return None


def merge(first: Type, second: Type) -> Type | None:
    """All that two descriptions of one value say, or None if they contradict each other.

    Where both name a size, the first name stays.
    """
    if second is UNKNOWN or first == second:
        return first
    if first is UNKNOWN:
        return second
    if isinstance(first, TensorType) and isinstance(second, TensorType):
        return _merge_tensors(first, second)
    if isinstance(first, SparseType) and isinstance(second, SparseType):
        dense = _merge_tensors(first.dense, second.dense)
        return dense and SparseType(dense)
    if isinstance(first, _Container) and isinstance(second, type(first)):
        item = merge(first.item, second.item)
        if item is not None and replace(first, item=item) == replace(second, item=item):
            return replace(first, item=item)
    return None


def keeping_free(merged: Type, inferred: Type, free: Set[str]) -> Type:
    """A merged type, with the inferred size wherever a number has met one that inputs choose."""
    if merged is inferred or not isinstance(merged, TensorType) or not names_of(inferred) & free:
        return merged
    pairs = zip(sizes_in(merged), sizes_in(inferred), strict=True)
    kept = (n if isinstance(m, int) and dims.names_in(n) & free else m for m, n in pairs)
    return TensorType(merged.element, tuple(kept))


def map_shapes(type: Type, change: Callable[[Shape], Shape | None]) -> Type:
    """A type with each of the shapes inside it changed."""
    if isinstance(type, TensorType):
        return type if type.shape is None else TensorType(type.element, change(type.shape))
    if isinstance(type, SparseType) and type.dense.shape is not None:
        return SparseType(TensorType(type.dense.element, change(type.dense.shape)))
    if isinstance(type, _Container):
        return replace(type, item=map_shapes(type.item, change))
    return type


def map_sizes(type: Type, change: Callable[[Size], Size]) -> Type:
    return map_shapes(type, lambda shape: tuple(map(change, shape)))


def shapeless(type: Type) -> Type:
    return map_shapes(type, lambda _: None)


def unsized(type: Type) -> Type:
    """A type with its ranks, but none of its sizes."""
    return map_sizes(type, lambda _: None)


def names_of(type: Type) -> set[str]:
    """The plain names that a type's sizes are made of."""
    return {name for size in sizes_in(type) for name in dims.names_in(size)}


def without_names(type: Type, names: Set[str] | None = None) -> Type:
    """A type without the sizes that are made of any of these names, or else of any name at all."""

    def kept(size: Size) -> Size:
        used = dims.names_in(size)
        return None if (used if names is None else used & names) else size

    return map_sizes(type, kept)


def has_items(type: Type) -> bool:
    """Whether a value of this type may hold several tensors."""
    while isinstance(type, OptionalType):
        type = type.item
    return isinstance(type, SequenceType | MapType)


def sizes_in(type: Type) -> Iterator[Size]:
    tensor = tensor_in(type)
    return iter(tensor.shape or () if tensor else ())


def tensor_in(type: Type) -> TensorType | None:
    """The tensor type inside any containers."""
    inner = innermost(type)
    return inner if isinstance(inner, TensorType) else None


def innermost(type: Type) -> Type:
    """The type at the bottom of any containers."""
    while isinstance(type, _Container):
        type = type.item
    return type.dense if isinstance(type, SparseType) else type


def is_complete(type: Type) -> bool:
    """Whether everything but shapes is known, so that ONNX accepts it as a declaration."""
    inner = innermost(type)
    return inner.element != 0 if isinstance(inner, TensorType) else inner is not UNKNOWN


def _merge_tensors(a: TensorType, b: TensorType) -> TensorType | None:
    if a.element and b.element and a.element != b.element:
        return None
    element = a.element or b.element
    if a.shape is None or b.shape is None:
        return TensorType(element, b.shape if a.shape is None else a.shape)
    if len(a.shape) != len(b.shape) or any(map(clash, a.shape, b.shape)):
        return None
    return TensorType(element, tuple(map(either, a.shape, b.shape)))
