"""Symbols: the dimensions in `x.shape` that are known only when the model runs."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np
from onnx import TensorProto

from modelkit.builder.array_functions import implements
from modelkit.builder.calls.append import apply, as_slot
from modelkit.builder.calls.literals import literal_kind
from modelkit.builder.handles import slot_of
from modelkit.builder.value import COMPARISONS, Value
from modelkit.errors import BuildIndexError, DataDependenceError
from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Slot
from modelkit.infer import dims, ranges
from modelkit.infer.facts import Fact
from modelkit.protos.elements import Array
from modelkit.protos.types import Size, TensorType, has_kind

_INT64 = TensorType(TensorProto.INT64)

_ARITHMETIC: dict[Any, Any] = {
    np.add: ("Add", dims.add),
    np.subtract: ("Sub", dims.subtract),
    np.multiply: ("Mul", dims.multiply),
    np.floor_divide: ("Div", dims.floor_divide),
    np.minimum: ("Min", dims.minimum),
    np.maximum: ("Max", dims.maximum),
}

_KEEP_INTEGERS = {np.remainder, np.absolute, np.square, np.positive, np.sign, np.floor, np.ceil}
_KEEP_INTEGERS |= set(COMPARISONS)
_KEEP_INTEGERS |= {np.bitwise_and, np.bitwise_or, np.left_shift, np.right_shift, np.divmod}


class Symbol(Value):
    """A number computed from sizes. Like a Python number, it takes the type of what it meets."""

    __slots__ = ()
    _is_weak = True

    def __new__(cls, slot: Any, *_: Any) -> Symbol:
        is_whole = cls is Symbol and has_kind(slot.fact.type, "biu")
        return object.__new__(_Integer if is_whole else cls)

    def as_size(self) -> Size:
        """The symbol as a dimension of a type."""
        values = self._fact.values
        return values[0] if values and not isinstance(values[0], float) else None

    @property
    def const_value(self) -> None:
        return None

    def copy(self) -> Symbol:
        return self

    def __eq__(self, other: Any) -> Any:
        """True where that is certain, and otherwise a value for `mk.cond`."""
        if isinstance(other, str):
            return self.as_size() == other
        return True if self._is_certainly(other) else super().__eq__(other)

    def __ne__(self, other: Any) -> Any:
        if isinstance(other, str):
            return self.as_size() != other
        return False if self._is_certainly(other) else super().__ne__(other)

    def __hash__(self) -> int:
        key = self.as_size() or self._identity
        # A library may cache by shapes, as einops does, and must not mix the symbols of two graphs.
        return hash((self._draft, key) if self._draft.serves_libraries else key)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        result = super().__array_ufunc__(ufunc, method, *args, **kwargs)
        # NumPy makes a float64 of `np.sqrt(n)`, and that does not give way as Python's floats do.
        return Value(result._slot) if self._draft.promotes and type(result) is Symbol else result

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        """An array of objects, so that `np.prod(x.shape)` multiplies symbols."""
        if dtype is not None and dtype != np.dtype(object):
            self._data()
        array = np.empty((), object)
        array[()] = self
        return array

    def __repr__(self) -> str:
        return str(self.as_size() or "?")

    @property
    def _described(self) -> str:
        return f"the size {self}"

    @property
    def _identity(self) -> object:
        """What tells it from other symbols whose size is not known."""
        return self._slot

    def _is_certainly(self, other: Any) -> bool:
        if not isinstance(other, Symbol):
            return False
        if self.as_size() is None:
            return self._identity == other._identity
        return repr(self) == repr(other)

    def _numpy(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        are_numbers = all(isinstance(arg, Symbol | int | float | np.integer) for arg in args)
        if not isinstance(function, np.ufunc) or kwargs or not are_numbers:
            return super()._numpy(function, *args, **kwargs)
        plain = [int(arg) if isinstance(arg, np.integer) else arg for arg in args]
        return self._draft.journal.attempt(_calculate, self._draft, function, plain)


class _Integer(Symbol):
    """A symbol that `isinstance(n, numbers.Integral)` accepts."""

    __slots__ = ()


numbers.Real.register(Symbol)
numbers.Integral.register(_Integer)


class _Dimension(_Integer):
    """One axis of a value. It is measured, by Shape and Gather, only when it is first used."""

    __slots__ = ("_axis", "_size", "_source")

    def __init__(self, source: Value, axis: int, size: Size) -> None:
        self._source, self._axis, self._size = source.copy(), axis, size
        self._home = source._home

    @property
    def _draft(self) -> Draft:
        return self._source._draft

    @property
    def _fact(self) -> Fact:
        return Fact(_INT64, (self._size,))

    @property
    def _slot(self) -> Slot:  # type: ignore[override]
        draft = self._draft
        inputs = draft.size_sources.get(str(self._size or ""), {})
        source, axis = next(iter(inputs.items()), None) or (
            slot_of(draft, self._source),
            self._axis,
        )
        shape = apply(draft, "Shape", source, once=True)
        return apply(draft, "Gather", shape, axis, once=True)

    @property
    def _identity(self) -> object:
        return self._source._slot, self._axis


class _Comparison(Value):
    """Of symbols. NumPy and `max` branch on these where the user wrote no `if`."""

    __slots__ = ("_question",)

    def __init__(self, slot: Slot, a: Any, relation: str, b: Any) -> None:
        super().__init__(slot)
        self._question = a, relation, b

    def __bool__(self) -> bool:
        (a, relation, b), assumed = self._question, self._draft.assumed
        question = _between_sizes(a, relation, b)
        if (answer := ranges.compare(*question, assumed)) is not None:
            return answer
        options = [
            f"assume={ {name: tuple(bounds) for name, bounds in found.items()} } makes it {answer}"
            for answer, found in ranges.deciding_ranges(*question, assumed).items()
            if found.keys() <= self._draft.size_sources.keys()
        ]
        advice = f" In mk.trace or mk.Graph, {', and '.join(options)}." if options else ""
        raise DataDependenceError(
            f"Python cannot compare a size that is not known until the model runs: {a!r} "
            f"{relation} {b!r}.{advice} To make a tensor of that size, pass like=x to np.arange or "
            "np.tri; for max and min, use np.maximum and np.minimum; to branch on it, use "
            "@mk.script or mk.cond"
        )


def _between_sizes(a: Any, relation: str, b: Any) -> tuple[Size, str, Size]:
    """A comparison of whole sizes that has the same answer as one of symbols and numbers."""
    if not isinstance(a, Symbol):
        a, relation, b = b, relation.translate(str.maketrans("<>", "><")), a
    if isinstance(b, float) and isinstance(a, _Integer) and not math.isnan(b):
        if math.isinf(b) or (b % 1 and relation in ("==", "!=")):
            return 0, relation, 1 if b > 0 else -1
        b = math.ceil(b) if relation in ("<", ">=") else math.floor(b)

    def size(number: Any, stand_in: str) -> Size:
        if isinstance(number, _Dimension):
            return number.as_size() or stand_in
        if isinstance(number, _Integer):
            return number.as_size()
        return int(number) if isinstance(number, int) else None

    return size(a, "unnamed_left"), relation, size(b, "unnamed_right")


@implements(np.shape)
def shape(a: Value) -> tuple[Any, ...]:
    sizes = a._tensor_type.shape if a.ndim else ()
    return tuple(
        size if isinstance(size, int) else _Dimension(a, axis, size)
        for axis, size in enumerate(sizes or ())
    )


@implements(np.ndim)
def ndim(a: Value) -> int:
    return a.ndim


@implements(np.size)
def size(a: Value, axis: int | None = None) -> Any:
    if axis is not None:
        if axis not in range(-a.ndim, a.ndim):
            raise BuildIndexError(f"axis {axis} is out of range for {a._described}")
        return a.shape[axis]
    sizes = a._tensor_type.shape
    count = None if sizes is None else dims.product(sizes)
    if isinstance(count, int):
        return count
    return _sized(apply(a._draft, "Size", a, once=True), count)


def _calculate(draft: Draft, ufunc: np.ufunc, args: list[Any]) -> Any:
    """What Python would compute from these numbers: in int64 if that is an int, else float64."""
    is_integer = literal_kind(args) in "bi"
    if is_integer and ufunc is np.negative:
        ufunc, args = np.subtract, [0, *args]
    if is_integer and ufunc in _ARITHMETIC:
        return _arithmetic(draft, ufunc, *args)
    is_natural_power = ufunc is np.power and isinstance(args[1], int) and args[1] >= 0
    stays_integer = is_integer and (ufunc in _KEEP_INTEGERS or is_natural_power)
    dtype = np.dtype(np.int64 if stays_integer else np.float64)
    results = ufunc(*(Value(as_slot(draft, arg, dtype)) for arg in args))
    if isinstance(results, tuple):
        return tuple(Symbol(result._slot) for result in results)
    if ufunc in COMPARISONS:
        return _Comparison(results._slot, args[0], COMPARISONS[ufunc], args[1])
    return Value(results._slot) if has_kind(results.type, "b") else Symbol(results._slot)


def _arithmetic(draft: Draft, ufunc: np.ufunc, a: Any, b: Any) -> Any:
    op_type, combine = _ARITHMETIC[ufunc]
    sizes = [x.as_size() if isinstance(x, Symbol) else int(x) for x in (a, b)]
    if op_type == "Div" and sizes[1] == 0:
        raise ZeroDivisionError("a size cannot be divided by zero")
    result = combine(*sizes)
    if isinstance(result, int):
        return result
    for operand, operand_size in zip((a, b), sizes, strict=True):
        if result is not None and result == operand_size:
            return operand
    if op_type in ("Min", "Max") and draft.opset < 12:  # They took no integers.
        return _sized(ufunc(*(Value(as_slot(draft, x)) for x in (a, b)))._slot, result)
    if op_type == "Div" and not (_is_natural(a) and _is_natural(b)):
        # Div rounds towards zero, so take away the remainder first.
        a = apply(draft, "Sub", a, apply(draft, "Mod", a, b, once=True), once=True)
    return _sized(apply(draft, op_type, a, b, once=True), result)


def _is_natural(number: Any) -> bool:
    if isinstance(number, Symbol):
        return isinstance(number, _Dimension) or dims.at_most(0, number.as_size())
    return bool(number >= 0)


def _sized(slot: Slot, size: Size) -> Symbol:
    if size is not None:
        slot.block.draft.journal.set(slot, "fact", Fact(_INT64, (size,)))
    return Symbol(slot)
