"""What inference knows about a value, and putting together what two sources say."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Set
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from modelkit.errors import ModelkitError
from modelkit.ops import dims
from modelkit.protos.elements import DTYPES, Array, element_code
from modelkit.protos.metadata import Range, Ranges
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

# Putting together what two types, shapes or sizes say.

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


# What inference knows about a value.

MAX_KNOWN = 64
"""The contents of tensors up to this many elements are followed. That covers shapes and pads."""

_MAX_FLOATS = 8  # Enough for Resize's scales. More are weights, which would only spoil the caches.


ALIKE = (None,)
"""Marks a sequence in whose items a name stands for one size, the same as everywhere else.

That holds for what inference works out. The items of a declared `seq(float[N])` may all differ.
"""


class Fact(NamedTuple):
    """A value's type and, for a small tensor, its elements in row-major order.

    An element of an integer tensor may be a symbolic size, or None where it is not known.
    A sequence has `values` when it is known to be empty, and `ALIKE` when its names are proved.
    """

    type: Type
    values: tuple[Size | float, ...] | None = None


class Conflict(ModelkitError):
    """A node cannot take these inputs and attributes. The message starts with the operator."""


class BadIndex(Conflict):
    """An index is out of range. Runtimes object only if the node runs."""


def loose_names(fact: Fact) -> set[str]:
    """The names that may stand for another size in each item of a sequence."""
    return names_of(fact.type) if fact.values is None and has_items(fact.type) else set()


def proved(fact: Fact) -> Fact:
    """A fact without its loose names."""
    return Fact(without_names(fact.type)) if loose_names(fact) else fact


def trusted(fact: Fact) -> Fact:
    """A fact whose names are known not to be loose."""
    return Fact(fact.type, ALIKE) if loose_names(fact) else fact


def fact_of(array: Array) -> Fact:
    plain, is_followed = _array_fact(array.dtype, array.shape)
    return Fact(plain.type, tuple(array.ravel().tolist())) if is_followed else plain


@lru_cache(maxsize=1024)
def _array_fact(dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[Fact, bool]:
    return stored_fact(element_code(dtype), *shape)


@lru_cache(maxsize=1024)
def stored_fact(element: int, *shape: int) -> tuple[Fact, bool]:
    """A constant's fact without its values, and whether those are worth following."""
    kind = DTYPES[element].kind if element in DTYPES else ""
    limit = _MAX_FLOATS if kind == "f" else MAX_KNOWN if kind in ("b", "i", "u") else -1
    is_small = min(shape, default=0) >= 0 and math.prod(shape) <= limit
    return Fact(TensorType(element, shape)), is_small


# What follows about sizes from the ranges that are assumed for their names.

_MAX_TRIES = 16


def at_most(a: Size, b: Size, ranges: Ranges) -> bool:
    """Whether `a <= b` can be proved for names in these ranges. False says nothing."""
    if not ranges or (isinstance(a, int) and isinstance(b, int)):
        return dims.at_most(a, b)
    gap = dims.subtract(b, a)
    names = sorted(ranges.keys() & {*dims.names_in(gap), a, b})
    if not names:
        return dims.at_most(a, b)
    # A name in a range is its least value plus a natural number, and its greatest minus one.
    forms = itertools.product(*(_from_ends(name, ranges[name]) for name in names))
    for form in itertools.islice(forms, _MAX_TRIES):
        sizes = dict(zip(names, form, strict=True))
        if dims.at_most(0, dims.substitute(gap, sizes)):
            return True
    return _least(gap, ranges) >= 0


def is_within(size: Size, bounds: Range, ranges: Ranges) -> bool:
    is_below = bounds.high is None or at_most(size, bounds.high, ranges)
    return is_below and at_most(bounds.low, size, ranges)


def compare(a: Size, relation: str, b: Size, ranges: Ranges) -> bool | None:
    """The truth of `a < b` or another of Python's comparisons, or None if it is open."""
    may_be = {
        "<": not at_most(b, a, ranges),
        "=": not (at_most(dims.add(a, 1), b, ranges) or at_most(dims.add(b, 1), a, ranges)),
        ">": not at_most(a, b, ranges),
    }
    holds_in = "<>" if relation == "!=" else relation
    answers = {case in holds_in for case, is_possible in may_be.items() if is_possible}
    return answers.pop() if len(answers) == 1 else None


def deciding_ranges(a: Size, relation: str, b: Size, ranges: Ranges) -> dict[bool, Ranges]:
    """For each answer that a comparison may be given, the widest ranges found that give it."""
    names = sorted(dims.names_in(a) | dims.names_in(b))
    if not names or None in (a, b):
        return {}

    def narrowed(bounds: Range) -> Ranges:
        both = {name: ranges.get(name, Range()).overlap(bounds) for name in names}
        return {name: part for name, part in both.items() if part}

    def is_open(bounds: Range) -> bool:
        tried = narrowed(bounds)
        return len(tried) == len(names) and compare(a, relation, b, tried) is None

    low = _first(lambda low: not is_open(Range(low)))
    high = _first(lambda high: is_open(Range(0, high))) - 1
    found: dict[bool, Ranges] = {}
    for tried in map(narrowed, [Range(low), Range(0, high)] if high > 0 else [Range(low)]):
        if len(tried) == len(names) and (answer := compare(a, relation, b, tried)) is not None:
            found.setdefault(answer, tried)
    return found


def _first(holds: Callable[[int], bool]) -> int:
    """The least number from which a condition holds, or 0 if none is found."""
    limit = next(filter(holds, (16**power for power in range(9))), 0)
    return bisect.bisect(range(limit), False, key=holds)


def _from_ends(name: str, bounds: Range) -> list[Size]:
    if bounds.low == bounds.high:
        return [bounds.low]
    from_low = dims.add(name, bounds.low)
    return [from_low] if bounds.high is None else [from_low, dims.subtract(bounds.high, name)]


def _least(size: Size, ranges: Ranges) -> float:
    """A lower bound of a sum of products of names, taken term by term."""
    if not isinstance(size, dims.Expression) or any(a.kind for f in size.terms for a in f):
        return -math.inf
    total = 0
    for factors, coefficient in size.terms.items():
        bounds = [ranges.get(str(atom.operands[0]), Range()) for atom in factors]
        ends = [bound.low if coefficient > 0 else bound.high for bound in bounds]
        if None in ends:
            return -math.inf
        total += coefficient * math.prod(end or 0 for end in ends)
    return total
