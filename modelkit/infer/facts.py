"""What inference knows about a value."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from modelkit.errors import ModelkitError
from modelkit.infer.shapes import has_items, names_of, without_names
from modelkit.protos.elements import DTYPES, Array, element_code
from modelkit.protos.types import Size, TensorType, Type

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
