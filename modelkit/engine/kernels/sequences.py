"""Sequences, which are lists of arrays or `Prefix`es, and optionals, which are a value or None."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from modelkit.engine.checks import as_ints, as_scalar, normal_axis
from modelkit.engine.registry import kernel
from modelkit.engine.values import Prefix, part_of
from modelkit.protos.elements import Array, element_code, element_name
from modelkit.protos.types import Type


@kernel("SequenceEmpty", since=11)
def sequence_empty(*, dtype: int | None) -> list[Array]:
    return []


@kernel("SequenceConstruct", since=11)
def sequence_construct(*items: Array) -> list[Array]:
    return list(items)


@kernel("SequenceLength", since=11)
def sequence_length(items: Sequence[Array]) -> Array:
    return np.array(len(items), np.int64)


@kernel("SequenceAt", since=11)
def sequence_at(items: Sequence[Array], position: Array) -> Array:
    return items[_index(items, position)]


@kernel("SequenceInsert", since=11)
def sequence_insert(
    items: Sequence[Array], item: Array, position: Array | None = None
) -> Sequence[Array]:
    if items and items[0].dtype != item.dtype:
        new, held = (element_name(element_code(array.dtype)) for array in (item, items[0]))
        raise ValueError(f"a tensor of {new} cannot join a sequence of {held}")
    index = len(items) if position is None else _index(items, position, past_end=True)
    if index == len(items):
        return Prefix.appended(items, item)
    return [*items[:index], item, *items[index:]]


@kernel("SequenceErase", since=11)
def sequence_erase(items: Sequence[Array], position: Array | None = None) -> list[Array]:
    index = _index(items, np.array(-1) if position is None else position)
    return [*items[:index], *items[index + 1 :]]


def _index(items: Sequence[Array], position: Array, *, past_end: bool = False) -> int:
    index: int = as_scalar(position, "position")
    if not -len(items) <= index < len(items) + past_end:
        raise ValueError(f"position {index} is out of range for a sequence of {len(items)}")
    return index + len(items) if index < 0 else index


@kernel("SplitToSequence", since=11)
def split_to_sequence(
    x: Array, split: Array | None = None, *, axis: int, keepdims: int
) -> list[Array]:
    axis = normal_axis(axis, x.ndim)
    length, before = x.shape[axis], (slice(None),) * axis
    if split is None and not keepdims:
        return [part.squeeze(axis) for part in split_to_sequence(x, axis=axis, keepdims=1)]
    if split is None or split.ndim == 0:
        size = 1 if split is None else split.item()
        if size < 1:
            raise ValueError(f"a scalar split must be positive, not {size}")
        edges = [*range(0, length, size), length]
    else:
        sizes = as_ints(split)
        if sum(sizes) != length or min(sizes, default=0) < 0:
            raise ValueError(f"the sizes {sizes} do not split an axis of {length}")
        edges = [0, *accumulate(sizes)]
    return [part_of(x, (*before, slice(*ends))) for ends in pairwise(edges)]


@kernel("ConcatFromSequence", since=11, fresh=True)
def concat_from_sequence(items: Sequence[Array], *, axis: int, new_axis: int) -> Array:
    if not items:
        raise ValueError("the sequence is empty")
    if new_axis:
        return np.stack(items[:], normal_axis(axis, items[0].ndim + 1))
    return np.concatenate(items[:], normal_axis(axis, items[0].ndim))


@kernel("Optional", since=15)
def optional(element: Any = None, *, type: Type | None) -> Any:
    if element is None and type is None:
        raise ValueError("either an input or the attribute type is needed")
    return element


@kernel("OptionalHasElement", since=15)
def optional_has_element(element: Any = None) -> Array:
    return np.array(element is not None)


@kernel("OptionalGetElement", since=15)
def optional_get_element(element: Any) -> Any:
    if element is None:
        raise ValueError("the optional is empty")
    return element
