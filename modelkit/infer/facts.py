"""What inference knows about a value."""

from __future__ import annotations

from typing import NamedTuple

from modelkit.errors import ModelkitError
from modelkit.protos.elements import Array, element_code
from modelkit.protos.types import Size, TensorType, Type

MAX_KNOWN = 64
"""The contents of tensors up to this many elements are followed. That covers shapes and pads."""


class Fact(NamedTuple):
    """A value's type and, for a small tensor, its elements in row-major order.

    An element of an integer tensor may be a symbolic size, or None where it is not known.
    """

    type: Type
    values: tuple[Size | float, ...] | None = None


class Conflict(ModelkitError):
    """A node cannot take these inputs and attributes. The message starts with the operator."""


def fact_of(array: Array) -> Fact:
    type = TensorType(element_code(array.dtype), array.shape)
    if array.size > MAX_KNOWN or array.dtype.kind not in "biuf":
        return Fact(type)
    return Fact(type, tuple(array.ravel().tolist()))
