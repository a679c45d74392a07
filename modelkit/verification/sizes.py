"""The sizes that symbolic dimensions take in one run."""

from __future__ import annotations

import ast
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from modelkit.protos.types import MapType, OptionalType, SequenceType, SparseType, TensorType, Type

_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_LONGEST_FORMULA = 200


def tensor_in(type: Type) -> TensorType | None:
    """The tensor type inside any containers."""
    while isinstance(type, SequenceType | OptionalType | MapType):
        type = type.item
    type = type.dense if isinstance(type, SparseType) else type
    return type if isinstance(type, TensorType) else None


def named_axes(type: Type) -> Iterator[tuple[int, str]]:
    tensor = tensor_in(type)
    for axis, size in enumerate(tensor.shape or () if tensor else ()):
        if isinstance(size, str) and size != "?":  # Some exporters call every unknown size "?".
            yield axis, size


def sizes_of(values: Mapping[str, Any], types: Mapping[str, Type]) -> dict[str, int]:
    """The sizes that these tensors give to the names in their types."""
    return {
        dimension: value.shape[axis]
        for name, value in values.items()
        if name in types and isinstance(value, np.ndarray)
        for axis, dimension in named_axes(types[name])
        if axis < value.ndim
    }


def names_in(dimension: str) -> list[str]:
    """The names in a formula such as `past + 1`. Any other text is itself a name."""
    formula = _formula(dimension)
    if formula is None:
        return [dimension]
    return [part.id for part in ast.walk(formula) if isinstance(part, ast.Name)]


def size_of(dimension: str, sizes: Mapping[str, int]) -> int | None:
    """The size that a name or a formula stands for, if it is known."""

    def evaluate(part: Any) -> int:
        if isinstance(part, ast.BinOp):
            return int(_ARITHMETIC[type(part.op)](evaluate(part.left), evaluate(part.right)))
        return sizes[part.id] if isinstance(part, ast.Name) else int(part.value)

    formula = None if dimension in sizes else _formula(dimension)
    try:
        return sizes.get(dimension) if formula is None else max(0, evaluate(formula))
    except (KeyError, ZeroDivisionError):
        return None


def _formula(text: str) -> ast.expr | None:
    if len(text) > _LONGEST_FORMULA or text.isidentifier():
        return None
    try:
        formula = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        return None
    is_arithmetic = all(
        isinstance(part, (ast.BinOp, ast.Name, ast.Load, *_ARITHMETIC))
        or (isinstance(part, ast.Constant) and isinstance(part.value, int))
        for part in ast.walk(formula)
    )
    return formula if is_arithmetic else None
