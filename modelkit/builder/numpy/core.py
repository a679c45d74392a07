"""What every NumPy function needs: its operands as values, its axes checked, and nodes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from modelkit.builder.calls import guards
from modelkit.builder.calls.append import apply, as_slot
from modelkit.builder.calls.literals import DType, default_dtype, dtype_of, is_literal, literal_kind
from modelkit.builder.handles import has_slot
from modelkit.builder.symbols import Symbol
from modelkit.builder.value import Value
from modelkit.errors import BuildIndexError, BuildTypeError, BuildValueError, UnsupportedError
from modelkit.graph.draft import TRACING, Draft
from modelkit.infer import ranges
from modelkit.infer.call import spell
from modelkit.infer.shapes import broadcast_size, clash, either
from modelkit.protos.elements import DTYPES, element_code, kind_of
from modelkit.protos.types import Shape, Size, TensorType, has_kind

BOOL, INT64 = np.dtype(np.bool_), np.dtype(np.int64)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def draft() -> Draft:
    """The graph of the value that NumPy dispatched on."""
    current = TRACING.get()
    assert current is not None
    return current


def node(op_type: str, /, *inputs: Any, **attributes: Any) -> Value:
    return Value(apply(draft(), op_type, *inputs, **attributes))


def require(holds: Any, error: type[Exception], reason: str) -> None:
    """Fail where NumPy raises `error`: now if that is certain, and else when the model runs.

    `holds` is a bool, a comparison of symbols, or bools that must all be true.
    """
    if isinstance(holds, Value) and not holds._is_weak:
        known = holds.const_value
        holds = (
            np.all(holds if known is None else known) if known is not None or holds.ndim else holds
        )
    guards.require(draft(), holds, error, reason)


def tensor(operand: Any, dtype: DType | None = None) -> Value:
    """An operand as a value. Only a literal or a symbol takes `dtype`."""
    if has_slot(operand) and not operand._is_weak:
        return operand  # type: ignore[return-value]
    if operand is None:
        raise BuildTypeError("expected a value, an array or a number, not None")
    if isinstance(operand, list | tuple) and _is_nested(operand):
        rows = [node("Unsqueeze", row, axes=[0]) for row in operands(*operand, default=dtype)]
        return node("Concat", *rows, axis=0)
    return Value(as_slot(draft(), operand, dtype))


def operands(*items: Any, default: DType | None = None) -> list[Value]:
    """Operands as values of one element type."""
    dtype = common_dtype(items, default)
    if draft().promotes:
        return [tensor(x, dtype) if is_literal(x) else cast(tensor(x), dtype) for x in items]
    return [tensor(item, dtype) for item in items]


def common_dtype(items: Sequence[Any], default: DType | None = None) -> DType:
    """The element type that operands share. Without `promote`, only literals give way."""
    if draft().promotes and (promoted := _promoted_dtype(items, default)) is not None:
        return promoted
    typed = [dtype_of(item) or tensor(item).dtype for item in items if not is_literal(item)]
    if not typed:
        return default or default_dtype(items)
    for other in typed:
        if other != typed[0]:
            raise BuildTypeError(
                f"the operands are {typed[0]} and {other}, and neither is promoted silently; "
                "convert one with astype"
            )
    if typed[0] == BOOL and any(is_literal(x) and literal_kind(x) in "if" for x in items):
        raise BuildTypeError(
            "a number cannot be used as bool; write True or False, "
            "or convert the other operand with astype"
        )
    return typed[0]


def for_promotion(item: Any) -> Any:
    """What `np.result_type` takes in place of an operand: a dtype, or a number that gives way."""
    if isinstance(item, Symbol):
        return np.zeros((), item.dtype).item()
    if isinstance(item, list | tuple | range) and is_literal(item):
        return np.dtype(
            {"b": bool, "i": int, "f": float, "c": complex}.get(literal_kind(item), "O")
        )
    return item.dtype if isinstance(item, Value | np.ndarray | np.generic) else item


def _promoted_dtype(items: Sequence[Any], default: DType | None) -> DType | None:
    """NumPy's result type, or None where it has none, as for strings beside numbers."""
    are_literals = list(map(is_literal, items))
    if default and all(are_literals):
        return default
    given = [
        for_promotion(item) if is_weak else dtype_of(item) or tensor(item).dtype
        for item, is_weak in zip(items, are_literals, strict=True)
    ]
    typed = {x for x in given if isinstance(x, np.dtype)}
    if any(isinstance(x, str | bytes) for x in given) or any(x.kind == "O" for x in typed):
        return None
    if len(typed) == 1 and kind_of(*typed) == "f":  # Also for the floats that NumPy lacks.
        return typed.pop()
    try:
        return np.result_type(*given)
    except TypeError:
        raise BuildTypeError(
            f"NumPy has no common type for {' and '.join(sorted(map(str, typed)))}; "
            "convert one with astype"
        ) from None


def kind(x: Value) -> str:
    return kind_of(x.dtype)


def as_dtype(spec: Any) -> DType:
    return DTYPES[element_code(spec)]


def cast(x: Value, dtype: DType) -> Value:
    is_done = getattr(x.type, "element", None) == element_code(dtype)
    return tensor(x, dtype) if is_done else node("Cast", x, to=dtype)


def truth(operand: Any) -> Value:
    """Whether each element is not zero."""
    return cast(tensor(operand), BOOL)


def known_values(x: Value) -> tuple[Any, ...] | None:
    """The elements of a small tensor, if they are all known numbers."""
    values = x._fact.values
    if values is None or not all(isinstance(value, int | float) for value in values):
        return None
    return values


def has_rank(x: Value) -> bool:
    return getattr(x.type, "shape", None) is not None


def sizes(x: Value) -> Shape:
    """The shape as inference has it, which can be compared without adding nodes."""
    return (x._tensor_type.shape or ()) if x.ndim else ()


def size_of(length: Any) -> Size:
    """What inference knows of an `int` or a symbol."""
    return length.as_size() if isinstance(length, Symbol) else int(length)


def is_positive(length: Any) -> bool:
    return ranges.at_most(1, size_of(length), guards.known_ranges(draft()))


def refine(x: Value, shape: Iterable[Size]) -> Value:
    """Record a shape that NumPy's rules make certain, where ONNX's cannot see it."""
    type = x._fact.type
    assert isinstance(type, TensorType)
    merged = tuple(shape)
    if type.shape is not None:
        merged = tuple(either(*pair) for pair in zip(merged, type.shape, strict=True))
    if merged != type.shape:
        x._draft.declare(x._slot, TensorType(type.element, merged))
    return x


def broadcast_sizes(*shapes: Shape) -> Shape:
    result: list[Size] = []
    for column in zip_longest(*map(reversed, shapes), fillvalue=1):
        size: Size = 1
        for other in column:
            if clash(size, other) and 1 not in (size, other):
                listed = " and ".join(map(spell, shapes))
                raise BuildValueError(f"the shapes {listed} cannot be broadcast together")
            size = broadcast_size(size, other)
        result.append(size)
    return tuple(reversed(result))


def integer(number: Any, name: str) -> int:
    """An argument that decides the form of the graph."""
    if isinstance(number, Value):
        raise BuildTypeError(f"{name} must be known now, not computed by the graph")
    if not isinstance(number, int | np.integer) and not (
        isinstance(number, np.ndarray) and number.shape == () and number.dtype.kind in "iu"
    ):
        raise BuildTypeError(f"{name} must be an integer, not {number!r}")
    return int(number)


def length(number: Any, name: str) -> Any:
    """An integer argument that the graph may compute, as an `int` or a symbol."""
    if not isinstance(number, Value):
        return integer(number, name)
    if not has_kind(number.type, "iu") or (has_rank(number) and number.ndim):
        raise BuildTypeError(f"{name} must be an integer, not {number._described}")
    if isinstance(number, Symbol):
        return number
    values = known_values(number)
    if values and number._slot.is_generated:  # What the user named stays in the graph.
        return values[0]
    return Symbol(cast(number, INT64)._slot)


def lengths(numbers: Any, name: str) -> list[Any]:
    """A shape argument: one integer, several, or a vector whose length is known."""
    return [length(number, name) for number in listed(numbers)]


def is_several(items: Any) -> bool:
    if isinstance(items, Value | np.ndarray):
        return items.ndim > 0
    return isinstance(items, list | tuple | range)


def listed(items: Any) -> list[Any]:
    """The items of an argument that may be one item or several."""
    return list(items) if is_several(items) else [items]


def vector(items: Sequence[Any]) -> Value:
    """Integers and symbols as one int64 tensor."""
    return Value(as_slot(draft(), list(items), INT64))


def axis_in(x: Value, axis: Any, added: int = 0) -> int:
    """An axis counted from the front, of `x` with `added` more. Any goes if the rank is unknown."""
    axis = integer(axis, "an axis")
    if not has_rank(x):
        return int(axis)
    rank = x.ndim + added
    if not -rank <= axis < rank:
        result = f", where the result has rank {rank}" if added else ""
        raise BuildIndexError(f"axis {axis} is out of range for {x._described}{result}")
    return int(axis % rank)


def axes_in(x: Value, axes: Any, added: int = 0) -> list[int]:
    found = [axis_in(x, axis, added) for axis in listed(axes)]
    if len(set(found)) < len(found):
        raise BuildValueError(f"an axis is repeated in {axes}")
    return found


def require_rank(x: Value, least: int, most: float = np.inf) -> None:
    if not least <= x.ndim <= most:
        wanted = (
            f"{least} or more" if most == np.inf else " or ".join(map(str, sorted({least, most})))
        )
        raise BuildValueError(f"the rank of {x._described} is {x.ndim}, and must be {wanted}")


def require_choice(name: str, choice: Any, options: Sequence[Any]) -> None:
    if isinstance(choice, Value | np.ndarray) or choice not in options:
        supported = ", ".join(map(repr, options))
        raise UnsupportedError(f"{name}={choice!r} is not supported; it may be {supported}")


def _is_nested(items: Sequence[Any]) -> bool:
    """Whether a list holds values in rows, and so is more than a vector of scalars."""
    return any(map(is_several, items)) and holds_values(items)


def holds_values(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return any(map(holds_values, item))
    return isinstance(item, Value)
