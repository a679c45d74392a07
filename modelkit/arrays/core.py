"""What every NumPy function needs: its operands as values, and its axes checked."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import wraps
from itertools import zip_longest
from typing import Any

import numpy as np

from modelkit.builder.array_functions import IMPLEMENTATIONS
from modelkit.builder.calls import guards
from modelkit.builder.calls.append import (
    DType,
    apply,
    as_slot,
    default_dtype,
    dtype_of,
    is_literal,
    literal_kind,
)
from modelkit.builder.calls.dispatch import add_plain
from modelkit.builder.handles import has_slot
from modelkit.builder.symbols import Symbol
from modelkit.builder.value import Value
from modelkit.errors import (
    MIXED_TYPES,
    BuildIndexError,
    BuildTypeError,
    BuildValueError,
    UnsupportedError,
)
from modelkit.graph.draft import TRACING, Draft
from modelkit.infer import facts
from modelkit.infer.call import format_sizes
from modelkit.infer.facts import broadcast_size, clash, either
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
    if op_type == "Gather" and _has_rows_of_text(inputs[0]):
        return _gather_text(*inputs, **attributes)
    into = draft()
    plain = add_plain(into, Value, "", op_type, inputs, attributes)
    return Value(plain or apply(into, op_type, *inputs, **attributes))


def _has_rows_of_text(x: Any) -> bool:
    return isinstance(x, Value) and has_kind(x.type, "O") and has_rank(x) and x.ndim > 1


def _gather_text(x: Any, indices: Any, axis: int | None = None) -> Value:
    """onnxruntime's Gather copies one string of each row, so gather the strings one by one."""
    places = node("Range", 0, x.size, 1).reshape(x.shape)
    return node("Gather", x.ravel(), node("Gather", places, indices, axis=axis))


def require(holds: Any, error: type[Exception], reason: str, *, unless: Any = False) -> None:
    """Fail where NumPy raises `error`: now if that is certain, and else when the model runs.

    `holds` is a bool, a comparison of symbols, or bools that must all be true.
    """
    if unless is not False and answer(unless) is not False:
        holds = answer(holds) or answer(unless) or holds | unless
    if isinstance(holds, Value) and not holds._is_weak:
        known = holds.const_value
        is_single = known is None and has_rank(holds) and not holds.ndim
        holds = holds if is_single else np.all(holds if known is None else known)
    guards.require(draft(), holds, error, reason)


def answer(condition: Any) -> bool | None:
    """A bool, or a comparison of symbols, if its truth is certain here."""
    return guards.decide(draft(), condition._slot) if isinstance(condition, Value) else condition


def require_natural(number: Any, name: str) -> None:
    if not is_at_most(0, number):
        require(number >= 0, ValueError, f"{name} cannot be negative")


def tensor(operand: Any, dtype: DType | None = None) -> Value:
    """An operand as a value. Only a literal or a symbol takes `dtype`."""
    if has_slot(operand) and not operand._is_weak:
        return operand  # type: ignore[return-value]
    if operand is None:
        raise BuildTypeError("expected a value, an array or a number, not None")
    if isinstance(operand, list | tuple) and holds_values(operand):
        dtype = common_dtype([operand], dtype)
        if any(map(is_several, operand)):
            rows = [node("Unsqueeze", _in_dtype(row, dtype), axes=[0]) for row in operand]
            return joined(rows, 0)
        operand = [x if is_literal(x) else _in_dtype(x, dtype) for x in operand]
    elif dtype is None and is_literal(operand):
        dtype = common_dtype([operand])
    return Value(as_slot(draft(), operand, dtype))


def joined(parts: Sequence[Value], axis: int) -> Value:
    """Concat. onnxruntime passes over an empty part, whatever its other sizes are."""
    shapes = [part.shape for part in parts if has_rank(part)]
    for shape in shapes[1:]:
        for i, (a, b) in enumerate(zip(shapes[0], shape, strict=False)):
            if axis not in (i, i - len(shape)) and not clash(size_of(a), size_of(b)):
                require(a == b, ValueError, "joined arrays must have matching shapes")
    return node("Concat", *parts, axis=axis)


def operands(*items: Any, default: DType | None = None) -> list[Value]:
    """Operands as values of one element type. Python's numbers give way, as in a ufunc."""
    dtype = common_dtype(items, default)
    return [_in_dtype(item, dtype) for item in items]


def array_operands(*items: Any) -> list[Value]:
    """Likewise, for a function that first makes an array of each, so that an `int` is int64."""
    dtype = common_dtype([[item] if is_literal(item) else item for item in items])
    return [_in_dtype(item, dtype) for item in items]


def compared(*items: Any) -> list[Value]:
    """Likewise, for a function that only compares them, and so may widen integers unasked."""
    is_whole = any(map(is_literal, items)) and literal_kind(items) == "i"
    with draft().promoting() if is_whole else nullcontext():
        return array_operands(*items)


def common_dtype(items: Sequence[Any], default: DType | None = None) -> DType:
    """The element type that operands share, which is `default` if they are all literals.

    Without `promote` only literals give way, and only where no integer could then wrap round.
    """
    leaves = list(_leaves(items))
    typed = [dtype_of(leaf) or tensor(leaf).dtype for leaf in leaves if not is_literal(leaf)]
    if len(typed) == len(leaves) and len(set(typed)) == 1:
        return typed[0]
    if default is not None and not typed:
        return default
    if draft().tracing.promotes and (promoted := _promoted_dtype(leaves)) is not None:
        return promoted
    if not typed:
        return default_dtype(items)
    kinds = {literal_kind(leaf) for leaf in leaves if is_literal(leaf)}
    if typed[0] == BOOL and kinds & {"i", "f"}:
        raise UnsupportedError(
            "a number cannot be used as bool",
            hint="write True or False, or convert the other operand with astype",
            code=MIXED_TYPES,
        )
    if typed[0].kind in "iu" and kinds == {"i"} and _promoted_dtype(leaves) != typed[0]:
        typed.append(INT64)
    for other in typed:
        if other != typed[0]:
            raise UnsupportedError(
                f"the operands are {typed[0]} and {other}, and neither is promoted silently",
                hint="convert one with astype",
                code=MIXED_TYPES,
            )
    return typed[0]


def for_promotion(item: Any) -> Any:
    """What `np.result_type` takes in place of an operand: a dtype, or a number that gives way."""
    if isinstance(item, Symbol):
        return np.zeros((), item.dtype).item()
    if isinstance(item, list | tuple) and holds_values(item):
        return np.result_type(*(np.result_type(for_promotion(part)) for part in item))
    if isinstance(item, list | tuple | range):
        return np.dtype(object) if literal_kind(item) == "O" else np.asarray(item).dtype
    return item.dtype if isinstance(item, Value | np.ndarray | np.generic) else item


def _leaves(items: Sequence[Any], is_listed: bool = False) -> Iterator[Any]:
    """The operands, with lists of values opened. A number from one stays in a list of its own."""
    for item in items:
        if isinstance(item, list | tuple) and (holds_values(item) or not is_literal(item)):
            yield from _leaves(item, is_listed=True)
        else:
            yield [item] if is_listed and is_literal(item) else item


def _promoted_dtype(leaves: Sequence[Any]) -> DType | None:
    """NumPy's result type, or None where it has none, as for strings beside numbers."""
    given = [for_promotion(x) if is_literal(x) else dtype_of(x) or tensor(x).dtype for x in leaves]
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


def _in_dtype(item: Any, dtype: DType) -> Value:
    return cast(tensor(item, dtype), dtype)


def kind(x: Value) -> str:
    return kind_of(x.dtype)


def as_dtype(spec: Any) -> DType:
    dtype = DTYPES[element_code(spec)]
    named = np.dtype(spec) if isinstance(spec, str | np.dtype) else dtype
    if named.kind in "US" and named.itemsize:
        raise UnsupportedError(f"ONNX cannot cut strings to the length of {spec}; use str")
    return dtype


def cast(x: Value, dtype: DType) -> Value:
    if getattr(x.type, "element", None) == element_code(dtype):
        return tensor(x, dtype)
    # ONNX's default turns what overflows a float8 into its largest number.
    is_float8 = dtype.itemsize == 1 and dtype.name.startswith("float8")
    return node("Cast", x, to=dtype, **{"saturate": 0} if is_float8 else {})


def convert(x: Value, spec: Any, casting: Any = "unsafe") -> Value:
    """`cast` to a type that the user names. Runtimes have their own ways to spell and to parse."""
    dtype, own = as_dtype(spec), dtype_of(x)
    if own is None or own == dtype:
        return cast(x, dtype)
    if casting != "unsafe" and not np.can_cast(own, dtype, casting):
        raise BuildTypeError(f"casting={casting!r} cannot convert {x._described} to {dtype}")
    is_text = dtype.kind == "O" and (isinstance(spec, TensorType) or np.dtype(spec).kind in "UT")
    if is_text and own == BOOL:
        return node("Where", x, "True", "False")
    if "O" in (own.kind, dtype.kind) and not (is_text and own.kind in "iu"):
        raise UnsupportedError(
            f"ONNX does not convert {x._described} to {np.dtype(spec).name} as NumPy does; "
            "x.Cast converts in the runtime's own way"
        )
    return cast(x, dtype)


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


def is_at_most(a: Any, b: Any) -> bool:
    """Whether that is certain here of two integers or symbols."""
    if type(a) is type(b) is int:
        return a <= b
    return facts.at_most(size_of(a), size_of(b), guards.known_ranges(draft()))


def is_positive(length: Any) -> bool:
    return is_at_most(1, length)


def length_at(x: Value, axis: int) -> Any:
    """`x.shape[axis]`, also where the rank is not known."""
    return x.shape[axis] if has_rank(x) else length(node("Shape", x)[axis], "a size")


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
                listed = " and ".join(map(format_sizes, shapes))
                raise BuildValueError(f"the shapes {listed} cannot be broadcast together")
            size = broadcast_size(size, other)
        result.append(size)
    return tuple(reversed(result))


def integer(number: Any, name: str) -> int:
    """An argument that decides the form of the graph."""
    if isinstance(number, Value) and number.const_value is None:
        raise UnsupportedError(f"{name} must be known now, not computed by the graph")
    try:
        return operator.index(number)
    except TypeError:
        raise BuildTypeError(f"{name} must be an integer, not {number!r}") from None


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


def holds_values(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return any(map(holds_values, item))
    return isinstance(item, Value)


# A parameter that is annotated as `Value` gets one, even for an array, a list or a number.


def accept_arrays() -> None:
    """Make that true of each implementation that is registered so far."""
    for function, how in IMPLEMENTATIONS.items():
        if not how.traced and inspect.isfunction(how.implementation):
            IMPLEMENTATIONS[function] = how._replace(implementation=_converting(how.implementation))


def _converting(implementation: Callable[..., Any]) -> Callable[..., Any]:
    code = implementation.__code__
    positional = code.co_varnames[: code.co_argcount]
    names = {name for name, hint in implementation.__annotations__.items() if hint == "Value"}
    places = {place for place, name in enumerate(positional) if name in names}

    @wraps(implementation)
    def call(*args: Any, **kwargs: Any) -> Any:
        return implementation(
            *[tensor(arg) if place in places else arg for place, arg in enumerate(args)],
            **{name: tensor(arg) if name in names else arg for name, arg in kwargs.items()},
        )

    return call if places else implementation
