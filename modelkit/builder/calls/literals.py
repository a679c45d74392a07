"""The element types of Python scalars, lists and symbols, from a schema's type variables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from modelkit.builder.handles import Handle
from modelkit.errors import MIXED_TYPES, BuildTypeError, ModelkitError
from modelkit.graph.nodes import Slot
from modelkit.ops.schemas import Operator, Parameter
from modelkit.protos.arrays import as_array
from modelkit.protos.elements import DTYPES, ELEMENT_NAMES, Array, element_code, kind_of
from modelkit.protos.types import TensorType

DType = np.dtype[Any]

_PYTHON = (int, float, complex, str, bytes, list, tuple, range)  # np.float64 is a float too.

# What a literal of each kind becomes when nothing else decides, best first.
_FLOATS = ["float32", "float64", "float16"]
_PREFERRED: dict[str, list[DType]] = {
    kind: [np.dtype(name) for name in names]
    for kind, names in {
        "b": ["bool", "int64", "float32"],
        "i": ["int64", "int32", "uint8", "int8", *_FLOATS],
        "f": _FLOATS,
        "c": ["complex64"],
        "O": ["object"],
    }.items()
}


def is_literal(operand: Any) -> bool:
    """Whether an operand takes its element type from the others."""
    if isinstance(operand, Handle):
        return operand._is_weak
    return isinstance(operand, _PYTHON) and dtype_of(operand) is None


def dtype_of(operand: Any) -> DType | None:
    """The element type that an operand insists on: None for literals and for other types."""
    if isinstance(operand, Handle):
        if operand._is_weak:
            return None
        operand = operand._slot
    if isinstance(operand, Slot):
        type = operand.fact.type
        return DTYPES.get(type.element) if isinstance(type, TensorType) else None
    if isinstance(operand, list | tuple):
        typed = (dtype_of(item) for item in operand if isinstance(item, Handle | np.ndarray))
        return next((dtype for dtype in typed if dtype is not None), None)
    if isinstance(operand, np.ndarray | np.generic) and not isinstance(operand, _PYTHON):
        return DTYPES[element_code(operand.dtype)]
    return None


def literal_kind(literal: Any) -> str:
    """The widest of NumPy's kinds (`bifcO`) among a literal's items. An empty list is `i`."""
    return max(_kinds(literal), key="bifcO".index, default="i")


def default_dtype(literal: Any) -> DType:
    return _preferred(literal)[0]


def choose_dtypes(operator: Operator, operands: Sequence[Any]) -> list[DType | None]:
    """For each literal among a call's inputs, its element type. None for the other inputs."""
    chosen: list[DType | None] = [None] * len(operands)
    for position, operand in enumerate(operands):
        if not is_literal(operand):
            continue
        parameter = operator.input_at(position)
        peers = [
            other
            for i, other in enumerate(operands)
            if i == position or (other is not None and _are_tied(operator, position, i))
        ]
        typed = [dtype for dtype in map(dtype_of, peers) if dtype is not None]
        if operator.name == "Pow" and position == 0:  # The result of `2 ** x` has the base's type.
            typed = [d for d in _float_dtypes(operands) if d in _allowed(parameter.allowed)]
        if typed:
            chosen[position] = typed[0]
        else:
            literals = [peer for peer in peers if is_literal(peer)]
            chosen[position] = _free_dtype(parameter, literals, operands)
    return chosen


def dtype_beside(operand: Any, peers: Sequence[Any]) -> DType | None:
    """With no schema to go by, a Python float takes the type of the first float operand."""
    floats = _float_dtypes(peers)
    return floats[0] if floats and is_literal(operand) and literal_kind(operand) == "f" else None


def require_kind(literal: Any, dtype: DType) -> None:
    """Refuse a literal that would have to change its kind, as 0.5 would beside integers."""
    kind = literal_kind(literal)
    if kind == "f" and kind_of(dtype) in "biu":
        shown = "a list of floats" if isinstance(literal, list | tuple) else f"the float {literal}"
        raise BuildTypeError(
            f"{shown} cannot be used as {ELEMENT_NAMES[element_code(dtype)]}",
            hint="write an integer, or convert the other operand with astype",
            code=MIXED_TYPES,
        )


def literal_array(literal: Any, dtype: DType) -> Array:
    require_kind(literal, dtype)
    return as_array(literal, dtype)


def _preferred(literal: Any) -> list[DType]:
    """An `np.float64` gives way to other operands, but alone it keeps its digits."""
    kind, items = literal_kind(literal), literal if isinstance(literal, list | tuple) else [literal]
    is_double = kind == "f" and any(type(item) is np.float64 for item in items)
    return [np.dtype(np.float64)] * is_double + _PREFERRED[kind]


def _kinds(literal: Any) -> Iterator[str]:
    if isinstance(literal, list | tuple):
        for item in literal:
            yield from _kinds(item)
    elif isinstance(literal, Handle):
        yield kind_of(literal._fact.type.dtype).replace("u", "i")  # type: ignore[attr-defined]
    elif isinstance(literal, np.ndarray | np.generic):
        yield kind_of(DTYPES[element_code(literal.dtype)]).replace("u", "i")
    else:
        kinds = ((bool, "b"), (int, "i"), (range, "i"), (float, "f"), (complex, "c"))
        yield next((kind for cls, kind in kinds if isinstance(literal, cls)), "O")


def _float_dtypes(operands: Sequence[Any]) -> list[DType]:
    return [
        dtype for dtype in map(dtype_of, operands) if dtype is not None and kind_of(dtype) == "f"
    ]


def _are_tied(operator: Operator, first: int, second: int) -> bool:
    a, b = operator.input_at(first), operator.input_at(second)
    return a.variable == b.variable and a.homogeneous and b.homogeneous and len(a.allowed) > 1


def _free_dtype(parameter: Parameter, literals: list[Any], operands: Sequence[Any]) -> DType:
    allowed, kind = _allowed(parameter.allowed), literal_kind(literals)
    if len(allowed) == 1:
        return allowed[0]
    candidates = _preferred(literals)
    # A float beside float64 data must not be rounded to float32: Pow's exponent, say.
    beside = _float_dtypes(operands)[:1]
    if kind == "f":
        candidates = [*beside, *candidates]
    elif kind == "i":
        candidates = [*candidates[: -len(_FLOATS)], *beside, *candidates[-len(_FLOATS) :]]
    usable = [dtype for dtype in candidates if dtype in allowed]
    if not usable:
        return _PREFERRED[kind][0]
    return next((d for d in usable if all(_fits(item, d) for item in literals)), usable[0])


def _fits(literal: Any, dtype: DType) -> bool:
    if dtype.itemsize >= 4:
        return True
    try:
        as_array(literal, dtype)
    except ModelkitError:
        return False
    return True


@cache
def _allowed(types: frozenset[str]) -> list[DType]:
    return [dtype for code, dtype in DTYPES.items() if f"tensor({ELEMENT_NAMES[code]})" in types]
