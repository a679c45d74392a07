"""Symbols: Python's numbers that are known only at run time, and what is assumed of them."""

from __future__ import annotations

import math
import numbers
import operator
from functools import reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from modelkit.builder.array_functions import implements, registration
from modelkit.builder.calls import guards
from modelkit.builder.calls.append import DType, apply, as_slot, cast_slot, literal_kind
from modelkit.builder.handles import Form, Stale, leaves, slot_of
from modelkit.builder.value import COMPARISONS, Value, call_numpy, no_data
from modelkit.errors import BuildIndexError
from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Output, Slot
from modelkit.infer import facts
from modelkit.infer.facts import Fact
from modelkit.ops import dims
from modelkit.protos.elements import Array
from modelkit.protos.metadata import Range
from modelkit.protos.types import Shape, Size, TensorType, has_kind

ANY_INT64 = 2**63
COUNTED = 2**48
"""What no count of iterations reaches. Small steps from here cannot overflow in a lifetime."""

_MAX_STEP = 1024
_MAX_SIZE, _MAX_ELEMENTS = 2**31, 2**40
"""An axis and a tensor are taken to be below these, so arithmetic on sizes needs few guards."""

_INT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)
_INT64_TYPE = TensorType(TensorProto.INT64)

_ARITHMETIC: dict[Any, Any] = {
    np.add: ("Add", dims.add),
    np.subtract: ("Sub", dims.subtract),
    np.multiply: ("Mul", dims.multiply),
    np.floor_divide: ("Div", dims.floor_divide),
    np.minimum: ("Min", dims.minimum),
    np.maximum: ("Max", dims.maximum),
}

_LOGICAL = {np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert}
_DIVISIONS = {np.divide, np.floor_divide, np.remainder, np.divmod}
_SHIFTS = {np.left_shift, np.right_shift}
_KEEP_INTEGERS = {np.remainder, np.absolute, np.square, np.positive, np.sign, np.floor, np.ceil}
_KEEP_INTEGERS |= {np.divmod, *COMPARISONS, *_LOGICAL, *_SHIFTS}


class Symbol(Value):
    """A number that the model computes. Like Python's, it takes the type of what it meets."""

    __slots__ = ("_limit", "_may_be_integer")
    _is_weak = True

    def __new__(cls, slot: Any, *_: Any) -> Symbol:
        is_whole = cls is Symbol and has_kind(slot.fact.type, "biu")
        return object.__new__(_Integer if is_whole else cls)

    def __init__(self, slot: Slot, limit: int = ANY_INT64, may_be_integer: bool = False) -> None:
        super().__init__(slot)
        self._limit = limit
        """For an integer, a bound on its absolute value."""
        self._may_be_integer = may_be_integer
        """For a float, whether Python would have an int on some paths."""

    def as_size(self) -> Size:
        """The symbol as a dimension of a type."""
        values = self._fact.values
        return values[0] if values and not isinstance(values[0], float) else None

    @property
    def const_value(self) -> None:
        return None

    def copy(self, order: str = "C") -> Symbol:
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

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, list | tuple | str):
            raise no_data(f"Python cannot repeat a {type(other).__name__} by {self._described}")
        return super().__mul__(other)

    def __rmul__(self, other: Any) -> Any:
        return self * other if isinstance(other, list | tuple | str) else super().__rmul__(other)

    __hash__ = Value.__hash__

    def _hash(self) -> int:
        # A library may cache by shapes, as einops does, and must not mix the symbols of two graphs.
        return hash((self._draft, self.as_size() or self._identity))

    def __bool__(self) -> bool:
        if self.dtype != bool:
            return bool(self != 0)
        draft, slot = self._draft, self._slot
        if (answer := guards.decide(draft, slot)) is not None:
            return answer
        question = guards.question_of(draft, slot)
        found = facts.deciding_ranges(*question, draft.assumed) if question else {}
        options = [
            f"assume={ {name: tuple(ends) for name, ends in deciding.items()} } makes it {answer}"
            for answer, deciding in found.items()
            if deciding.keys() <= draft.size_sources.keys()
        ]
        asked = " ".join(map(str, question)) if options and question else "a comparison"
        message = f"Python cannot branch on {asked}, which is not known until the model runs"
        raise no_data(message, ", and ".join(options))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        args = tuple(arg[()] if type(arg) is np.ndarray and not arg.ndim else arg for arg in args)
        if method != "__call__" or kwargs or not _are_numbers(args):
            return super().__array_ufunc__(ufunc, method, *args, **kwargs)
        if registration(ufunc, args).traced:  # Such as `np.gcd`, which knows its own types.
            tensors = (Value(arg._slot) if isinstance(arg, Symbol) else arg for arg in args)
            return call_numpy(self._draft, ufunc, list(tensors), {})
        return self._with_numbers(ufunc, args, is_numpy=True)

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
        return f"the size {self!r}" if self.as_size() else "this number"

    @property
    def _identity(self) -> object:
        """What tells it from other symbols whose size is not known."""
        return self._slot

    def _is_certainly(self, other: Any) -> bool:
        if not isinstance(other, _Integer) or not isinstance(self, _Integer):
            return False
        if self.as_size() is None:
            return self._identity == other._identity
        return repr(self) == repr(other)

    def _as_slot(self, draft: Draft, dtype: DType) -> Slot:
        if not symbol_fits(self, dtype):
            info = np.iinfo(dtype)
            reason = f"a Python integer is out of bounds for {dtype}"
            guards.require(draft, self >= int(info.min), OverflowError, reason)
            guards.require(draft, self <= min(int(info.max), ANY_INT64 - 1), OverflowError, reason)
        return cast_slot(draft, slot_of(draft, self), dtype)

    def _numpy(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(function, np.ufunc) or kwargs or not _are_numbers(args):
            return super()._numpy(function, *args, **kwargs)
        is_numpy = any(isinstance(arg, np.generic) for arg in args)
        return self._with_numbers(function, args, is_numpy)

    def _with_numbers(self, ufunc: np.ufunc, args: tuple[Any, ...], is_numpy: bool) -> Any:
        draft = self._draft
        is_users = not draft.tracing.is_lowering
        typed = [arg for arg in args if isinstance(arg, np.generic)]
        if (
            draft.tracing.promotes
            and is_users
            and any(x.dtype not in (_INT64, _FLOAT64) for x in typed)
        ):
            return super()._numpy(ufunc, *args)
        plain = [arg.item() if isinstance(arg, np.generic) else arg for arg in args]
        result = draft.lower(_as_python if is_users and not is_numpy else calculate, ufunc, *plain)
        # NumPy makes a float64 of `np.sqrt(n)`, and that does not give way as Python's floats do.
        is_typed = is_numpy and is_users and draft.tracing.promotes and ufunc not in COMPARISONS
        return Value(result._slot) if is_typed and isinstance(result, Symbol) else result


class _Integer(Symbol):
    """A symbol that `isinstance(n, numbers.Integral)` accepts."""

    __slots__ = ()


numbers.Real.register(Symbol)
numbers.Integral.register(_Integer)


class _Dimension(_Integer):
    """One axis of a value. It is measured, by Shape and Gather, only when it is first used."""

    __slots__ = ("_axis", "_size", "_source")

    def __init__(self, source: Value, axis: int, size: Size) -> None:
        slot = source._slot
        self._source = Value(slot.before if isinstance(slot, Stale) else slot)
        self._source._home = source._home
        self._axis, self._size, self._limit = axis, size, _MAX_SIZE
        self._home, self._layout = source._home, self._source._layout
        self._form, self._sharing, self._may_be_integer = Form.SCALAR, None, False

    @property
    def _fact(self) -> Fact:
        return Fact(_INT64_TYPE, (self._size,))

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


@implements(np.shape)
def shape(a: Any) -> tuple[Any, ...]:
    if not isinstance(a, Value):
        a = np.asarray(a, like=next(x for x in leaves(a) if isinstance(x, Value)))
    sizes = a._tensor_type.shape if a.ndim else ()
    if sizes and a._draft.tracing.has_guards and not a._has_parts:
        guards.require_given_sizes(a._draft, a._root._slot)
    return tuple(
        size if isinstance(size, int) else _Dimension(a, axis, size)
        for axis, size in enumerate(sizes or ())
    )


@implements(np.ndim)
def ndim(a: Any) -> int:
    return len(shape(a))


@implements(np.size)
def size(a: Any, axis: int | None = None) -> Any:
    if axis is not None:
        if axis not in range(-ndim(a), ndim(a)):
            raise BuildIndexError(f"axis {axis} is out of range for {a._described}")
        return shape(a)[axis]
    sizes = a._tensor_type.shape if isinstance(a, Value) else ()
    if sizes is not None and len(sizes) < 2:
        return math.prod(shape(a))
    count = None if sizes is None else dims.product(sizes)
    if isinstance(count, int):
        return count
    return _sized(apply(a._draft, "Size", a, once=True), count, _MAX_ELEMENTS)


def is_measured_later(value: object) -> bool:
    """Whether asking for its slot would add nodes."""
    return isinstance(value, _Dimension)


def symbol_fits(symbol: Value, dtype: DType) -> bool:
    """Whether a symbol is certain not to wrap round in an element type."""
    if dtype.kind not in "iu" or dtype == np.int64 or literal_kind(symbol) != "i":
        return True
    size = next((x for x in symbol._fact.values or () if not isinstance(x, float)), None)
    limits = Range(int(np.iinfo(dtype).min), min(int(np.iinfo(dtype).max), 2**62))
    return facts.is_within(size, limits, guards.known_ranges(symbol._draft))


def limit_of(number: Any) -> int:
    """A bound on the absolute value of an integer or a symbol."""
    if not isinstance(number, Symbol):
        return abs(int(number))
    size = number.as_size()
    return abs(size) if isinstance(size, int) else 1 if number.dtype == bool else number._limit


def calculate(ufunc: np.ufunc, *args: Any) -> Any:
    """What NumPy computes from Python's numbers: in int64 if that is an int, else in float64."""
    draft = next(arg._draft for arg in args if isinstance(arg, Symbol))
    kind = literal_kind(args)
    if kind == "b" and ufunc in _LOGICAL:
        return Symbol(ufunc(*(Value(as_slot(draft, arg)) for arg in args))._slot)
    if kind in "bi" and ufunc is np.negative:
        ufunc, args = np.subtract, (0, *args)
    if kind in "bi" and ufunc in _ARITHMETIC:
        return _arithmetic(draft, ufunc, *(_counted(arg) for arg in args))
    is_whole_power = ufunc is np.power and not _is_negated(args[1])
    dtype = _INT64 if kind in "bi" and (ufunc in _KEEP_INTEGERS or is_whole_power) else _FLOAT64
    results = ufunc(*(Value(as_slot(draft, arg, dtype)) for arg in args))
    if ufunc in COMPARISONS:
        question = _between_sizes(args[0], COMPARISONS[ufunc], args[1])
        guards.note_question(draft, results._slot, question)
    limit = _limit(ufunc, *map(limit_of, args)) if dtype == _INT64 else 0
    if ufunc is np.bitwise_and and type(args[1]) is int and args[1] >= 0:
        limit = args[1]
    if isinstance(results, tuple):
        return tuple(Symbol(result._slot) for result in results)
    return Symbol(results._slot, limit)


def _as_python(ufunc: np.ufunc, *args: Any) -> Any:
    """One of Python's operators on its numbers, which raise where NumPy's give some result."""
    draft = next(arg._draft for arg in args if isinstance(arg, Symbol))
    is_integer = literal_kind(args) in "bi"
    if ufunc in _DIVISIONS and isinstance(args[1], Symbol):
        guards.require(draft, args[1] != 0, ZeroDivisionError, "division by zero")
    elif ufunc in _DIVISIONS and args[1] == 0:
        raise ZeroDivisionError("division by zero")
    elif ufunc in _SHIFTS:
        guards.require(draft, args[1] >= 0, ValueError, "negative shift count")
    result = calculate(ufunc, *args)
    if not isinstance(result, Symbol):
        return result
    if ufunc is np.power and result.dtype == _FLOAT64:
        _require_real_power(result, args)
    elif is_integer and result.dtype == _INT64 and result._limit > ANY_INT64:
        result._limit = ANY_INT64
        wide = [Value(as_slot(draft, arg, _FLOAT64)) for arg in (result, *args)]
        true = wide[1] * 2.0 ** wide[2] if ufunc is np.left_shift else ufunc(*wide[1:])
        # Wrapping round changes a result by 2**64 or more, which no rounding does.
        fits = (abs(wide[0] - true) < 2.0**62) | np.isnan(true)
        require_64_bits(fits)
    return result


def require_64_bits(fits: Any) -> None:
    """Python would go on, so this is no error that it could catch."""
    if guards.decide(fits._draft, fits._slot) is not True:
        guards.add_guard(fits._draft, fits._slot, True, "a Python integer outgrows 64 bits")


def _require_real_power(result: Value, args: Any) -> None:
    """Where NumPy makes NaN or infinity of finite numbers, Python raises or gives a complex."""
    draft = result._draft
    holds: Any = np.isfinite(Value(result._slot))
    for arg in args:
        if isinstance(arg, Value) and arg.dtype.kind == "f":
            holds = holds | ~np.isfinite(Value(arg._slot))
        elif not isinstance(arg, Value) and not math.isfinite(arg):
            return
    reason = "a power of Python's numbers is not a finite real number"
    guards.may_raise(draft, OverflowError, reason)
    guards.may_raise(draft, ZeroDivisionError, reason)
    guards.add_guard(draft, holds._slot, True, reason)


def _are_numbers(args: Any) -> bool:
    return all(isinstance(arg, Symbol | int | float | np.integer) for arg in args)


def _counted(number: Any) -> Any:
    """A bool as 0 or 1."""
    if isinstance(number, Symbol) and number.dtype == bool:
        return Symbol(as_slot(number._draft, number, _INT64), 1)
    return number if isinstance(number, Symbol) else int(number)


def _is_negated(number: Any) -> bool:
    """Whether an exponent is written as a negative number, so that Python gives a float."""
    if not isinstance(number, Symbol):
        return bool(number < 0)
    node = number._slot.node
    first = node.inputs[0] if node and node.op_type == "Sub" else None
    return dims.at_most(number.as_size(), -1) or (first is not None and first.fact.values == (0,))


def _limit(ufunc: np.ufunc, a: int, b: int = 0) -> int:
    """A bound on the absolute value of a result, from those of its operands."""
    if ufunc in (np.add, np.subtract):
        is_step = min(a, b) <= _MAX_STEP and COUNTED <= max(a, b) < ANY_INT64 // 2
        return max(a, b) if is_step else a + b + (max(a, b) == ANY_INT64)
    if ufunc in (np.multiply, np.power, np.left_shift):
        grow: Any = {np.multiply: operator.mul, np.power: pow, np.left_shift: operator.lshift}
        limit: int = grow[ufunc](a, b if ufunc is np.multiply else min(b, 64))
        return limit + (limit == ANY_INT64 and max(a, b) < limit)
    if ufunc is np.remainder:
        return b
    return min(2 * max(a, b) + 1, ANY_INT64) if ufunc in _LOGICAL else max(a, b)


def _between_sizes(a: Any, relation: str, b: Any) -> tuple[Size, str, Size]:
    """A comparison of whole sizes that has the same answer as one of symbols and numbers."""
    if not isinstance(a, Symbol):
        a, relation, b = b, relation.translate(str.maketrans("<>", "><")), a
    if isinstance(b, float) and isinstance(a, _Integer) and not math.isnan(b):
        if math.isinf(b) or (b % 1 and relation in ("==", "!=")):
            return 0, relation, 1 if b > 0 else -1
        b = math.ceil(b) if relation in ("<", ">=") else math.floor(b)

    def size(number: Any) -> Size:
        if isinstance(number, _Dimension):
            return number.as_size() or f"size_{id(number._source._slot)}_{number._axis}"
        if isinstance(number, _Integer):
            return number.as_size()
        return int(number) if isinstance(number, int) else None

    return size(a), relation, size(b)


def _arithmetic(draft: Draft, ufunc: np.ufunc, a: Any, b: Any) -> Any:
    op_type, combine = _ARITHMETIC[ufunc]
    sizes = [x.as_size() if isinstance(x, Symbol) else x for x in (a, b)]
    if op_type == "Div" and sizes[1] == 0:
        raise ZeroDivisionError("a size cannot be divided by zero")
    result = combine(*sizes)
    if isinstance(result, int):
        return result
    neutral = {"Add": 0, "Mul": 1}.get(op_type, ...)
    for operand, own, other in zip((a, b), sizes, sizes[::-1], strict=True):
        if (result is not None and result == own) or other == neutral:
            return operand
    limit = min(_limit(ufunc, limit_of(a), limit_of(b)), _limit_by_inputs(draft, result))
    if op_type in ("Min", "Max") and draft.opset < 12:  # They took no integers.
        return _sized(ufunc(*(Value(as_slot(draft, x)) for x in (a, b)))._slot, result, limit)
    if op_type == "Div" and not (isinstance(b, int) and b > 0 and _is_natural(a)):
        dividend, divisor = (Value(as_slot(draft, x, _INT64)) for x in (a, b))
        return _sized((dividend // divisor)._slot, result, limit)
    return _sized(apply(draft, op_type, a, b, once=True), result, limit)


def _limit_by_inputs(draft: Draft, size: Size) -> int:
    """A product of the sizes of one input is no more than the number of its elements."""
    terms, sources = getattr(size, "terms", None), draft.size_sources
    for factors in filter(None, terms or ()):
        names = [atom.text for atom in factors]
        inputs = (set(sources.get(name, ())) for name in names)
        if len(set(names)) < len(names) or not set.intersection(*inputs):
            return 2 * ANY_INT64
    return sum(map(abs, terms.values())) * _MAX_ELEMENTS if terms else 2 * ANY_INT64


def _is_natural(number: Any) -> bool:
    if isinstance(number, Symbol):
        return isinstance(number, _Dimension) or dims.at_most(0, number.as_size())
    return bool(number >= 0)


def _sized(slot: Slot, size: Size, limit: int) -> Symbol:
    if size is not None:
        slot.block.draft.journal.set(slot, "fact", Fact(_INT64_TYPE, (size,)))
    return Symbol(slot, limit)


# The guards for what a user states about sizes: `assume` and `typed`.

_OPERATIONS: dict[str, Any] = {"//": operator.floordiv, "min": np.minimum, "max": np.maximum}


def require_assumed(value: Value) -> None:
    """Guard the assumed sizes of which a new input is the first source."""
    draft = value._draft
    for name, bounds in draft.assumed.items():
        sources = draft.size_sources.get(name, {})
        if list(sources) == [value._slot]:
            size = value.shape[sources[value._slot]]
            reason = f"the model assumes that {name} is {bounds}"
            if bounds.low:
                guards.add_guard(draft, (size >= bounds.low)._slot, True, reason)
            if bounds.high is not None:
                guards.add_guard(draft, (size <= bounds.high)._slot, True, reason)


@implements(Value.typed)
def with_checked_shape(value: Value, shape: Shape) -> Value:
    """The value, behind guards for each size that inference does not know it to have."""
    draft, known = value._draft, getattr(value.type, "shape", None)
    reason = f"{value.name} was declared to have the shape [{', '.join(map(str, shape))}]"
    before, actual = guards.token(draft), value.Shape()
    if known is None:
        guards.add_guard(draft, (actual.Size() == len(shape))._slot, True, reason)
    for axis, size in enumerate(shape):
        if size is not None and (known is None or known[axis] != size):
            if (wanted := measured(draft, size)) is not None:
                guards.add_guard(draft, (actual[axis] == wanted)._slot, True, reason)
            elif isinstance(size, str):  # This is where the name gets its meaning.
                draft.journal.put(draft.tracing.labels, size, (actual._slot, axis))
    # The declaration goes on a copy, or an optimizer would use it to answer the guards.
    passed, slot = guards.token(draft), value._slot
    if passed is before:
        return value
    copy = guards.after(draft, slot, passed)
    if slot.node and not slot.is_generated and not any(isinstance(x, Output) for x in slot.uses):
        draft.names.hand_over(slot, copy)
    return Value(copy)


def measured(draft: Draft, size: Size) -> Any:
    """A size as an int or a symbol, or None if it has a name that nothing here gives."""
    size = dims.parse(size) if isinstance(size, str) else size
    if isinstance(size, dims.Expression):
        atoms = {atom for factors in size.terms for atom in factors}
        parts = {atom: [measured(draft, operand) for operand in atom.operands] for atom in atoms}
        if any(part is None for operands in parts.values() for part in operands):
            return None
        found = {a: reduce(_OPERATIONS[a.kind], x) if a.kind else x[0] for a, x in parts.items()}
        return sum(n * math.prod(map(found.__getitem__, f)) for f, n in size.terms.items())
    if not isinstance(size, str):
        return size
    for source, axis in draft.size_sources.get(size, {}).items():
        return Value(source).shape[axis]
    if size in draft.tracing.labels and draft.block.sees(draft.tracing.labels[size][0]):
        shape, axis = draft.tracing.labels[size]
        return Symbol(Value(shape)[axis]._slot)
    return None
