"""Python's functions on values, and NumPy's on lists whose length depends on the data."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import numpy as np

from modelkit.arrays.creation import is_sequence
from modelkit.builder import memory
from modelkit.builder.array_functions import is_complex
from modelkit.builder.calls import guards
from modelkit.builder.calls.append import as_slot
from modelkit.builder.handles import Form
from modelkit.builder.symbols import Symbol, calculate, require_64_bits
from modelkit.builder.value import Value
from modelkit.errors import (
    BuildAttributeError,
    BuildTypeError,
    DataDependenceError,
    UnsupportedError,
)
from modelkit.graph.journal import is_ours
from modelkit.protos.types import TensorType, has_kind
from modelkit.tracing import conditions, joining, operators, steps, text
from modelkit.tracing.conditions import all_of, any_of, is_same, negate, truth
from modelkit.tracing.items import item_of, look_up, set_item
from modelkit.tracing.joining import Mismatch
from modelkit.tracing.lists import (
    ListValue,
    Packed,
    along_new_axis,
    as_tensor,
    collected,
    length,
    stacked,
)
from modelkit.tracing.numbers import NumberOrScalar, PossibleNumber, as_number, is_number
from modelkit.tracing.places import MISSING, Maybe
from modelkit.tracing.run import current_run
from modelkit.tracing.steps import Steps

# A value answers Python's questions about classes as the array or number it stands for.


def samples(item: Any) -> list[Any]:
    """An object of each class that an item may have in the Python."""
    if isinstance(item, Maybe):
        return [None, *samples(item.item)]
    if isinstance(item, Steps):
        return [iter(()) if item.parts else range(0)]
    if not isinstance(item, Value):
        return [item]
    if is_sequence(item):
        return [[]]
    if not isinstance(item.type, TensorType):
        return [item]
    zero = np.zeros((), item.dtype)
    if isinstance(item, Symbol):
        return [zero.item(), 0] if item._may_be_integer else [zero.item()]
    if isinstance(item, NumberOrScalar):
        return [zero[()], zero.item()]
    is_scalar = item.type.shape == () and item._form is Form.SCALAR
    return [("" if zero.dtype.hasobject else zero[()]) if is_scalar else zero]


def ask(question: Callable[..., Any], item: Any, *args: Any) -> Any:
    """The one answer for all that an item may stand for."""
    first, *others = (question(sample, *args) for sample in samples(item))
    if any(answer != first for answer in others):
        kinds = " or ".join(dict.fromkeys(type(sample).__name__ for sample in samples(item)))
        raise DataDependenceError(f"whether this is {kinds} depends on the data")
    return first


def is_instance(item: Any, classes: Any) -> Any:
    """A value is an instance of its own class, and of what it stands for."""
    if not isinstance(item, Value | Maybe | Steps):
        return isinstance(item, classes)
    return isinstance(item, classes) or ask(isinstance, item, classes)


def type_of(*args: Any, **kwargs: Any) -> Any:
    return ask(type, *args) if len(args) == 1 else type(*args, **kwargs)


def has_attribute(item: Any, name: str) -> Any:
    """A value has the attributes of what it stands for, and ONNX's operators."""
    is_operator = isinstance(item, Value) and name[:1].isupper() and hasattr(item, name)
    return is_operator or ask(hasattr, item, name)


def value_attribute(value: Value, name: str) -> Any:
    if name == "__class__":
        return ask(type, value)
    if name == "device":  # As an array's. For `mk.xp` it means the graph that is being traced.
        return "cpu"
    if name in _STAND_INS:
        return partial(_STAND_INS[name], value)
    try:
        return getattr(value, name)
    except BuildAttributeError as error:
        if not hasattr(type(value), name) and ask(hasattr, value, name):
            error.is_refusal = True
            error.args = (f"{name} is not supported on a graph's values, which have no memory",)
        raise


def _is_whole(number: Value) -> Any:
    tensor = Value(number._slot)
    return Symbol((np.isfinite(tensor) & (np.floor(tensor) == tensor))._slot)


_STAND_INS: dict[str, Callable[..., Any]] = {
    "is_integer": _is_whole,
    "__array_wrap__": lambda value, array, *_, **__: array,
    "setflags": lambda value, *_, **__: None,
    "view": lambda value, *kinds: value[...] if kinds in ((), (np.ndarray,)) else _no_bytes(value),
}
"""The methods of arrays and numbers that are about classes and memory."""


def _no_bytes(value: Value) -> NoReturn:
    raise UnsupportedError(f"view cannot read {value._described} as another type; use astype")


class _Impersonation:
    """Makes `isinstance` take values for what they stand for, in code that is not converted.

    It slows each attribute of every value, so it is on only while such code runs.
    """

    def __init__(self) -> None:
        self._depth, self._lock = 0, threading.Lock()

    @contextmanager
    def active(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._depth += change
            for name, method in _METHODS.items():
                if self._depth == 0:
                    delattr(Value, name)
                elif self._depth == change == 1:
                    setattr(Value, name, method)


def _is_asked_by_traced_code() -> bool:
    return memory.WATCHER.get() is not None and not is_ours(sys._getframe(2))


def _class_attribute(value: Value, name: str) -> Any:
    if name == "__class__" and _is_asked_by_traced_code():
        return ask(type, value)
    return object.__getattribute__(value, name)


class _UnknownText(str):
    """The text of a value. It can be printed, and not compared."""

    def _refuse(self, *_: Any) -> Any:
        raise DataDependenceError(f"the text of {self} is not known until the model runs")

    __eq__ = __ne__ = __lt__ = __gt__ = __hash__ = __len__ = __contains__ = __getitem__ = _refuse


def _text(value: Value, spec: str = "") -> str:
    return _UnknownText(repr(value)) if _is_asked_by_traced_code() else repr(value)


_METHODS = {"__getattribute__": _class_attribute, "__str__": _text, "__format__": _text}

impersonating = _Impersonation().active


def _length(item: Any) -> Any:
    run = current_run()
    if isinstance(item := run.operand(item), Steps):
        return steps.count_of(item)
    if isinstance(item, conditions.ValueSet):
        return item.count()
    text.require_known(run, item if isinstance(item, str) else "")
    method = operators.special_method(item, "len")
    return run.converted(method)(item) if method else length(item)


def _attribute(item: Any, name: str, default: Any = MISSING) -> Any:
    if not isinstance(item, Value):
        return getattr(item, name) if default is MISSING else getattr(item, name, default)
    is_absent = default is not MISSING and not has_attribute(item, name)
    return default if is_absent else value_attribute(item, name)


def _any(items: Any) -> Any:
    items = _as_tensor(items)
    return truth(np.any(items)) if isinstance(items, Value) else any_of(map(truth, items))


def _all(items: Any) -> Any:
    items = _as_tensor(items)
    return truth(np.all(items)) if isinstance(items, Value) else all_of(map(truth, items))


def _as_tensor(items: Any) -> Any:
    """Items whose number depends on the data as one tensor, and others as they are."""
    items = as_list(items) if isinstance(items, Steps) else items
    return as_tensor(items) if is_sequence(items) else items


def _extreme(builtin: Any, is_beyond: Any, *items: Any, key: Any = None, **default: Any) -> Any:
    """`max` or `min`. As in Python, a NaN wins only if it comes first."""
    run = current_run()
    given = tuple(map(run.operand, items)) if items[1:] else items[0]
    given = as_list(given) if isinstance(given, Steps) else given
    if isinstance(given, Value) and (key or default) and isinstance(length(given), Value):
        return _search("extreme", given, is_beyond, key, *default.values())
    if isinstance(given, Value) and not key and not default:
        numbers = _as_tensor(given)
        reason = f"{builtin.__name__}() arg is an empty sequence"
        guards.require(run.draft, length(numbers) > 0, ValueError, reason)
        first = numbers[0]
        best = getattr(np.where(is_beyond(numbers, first), numbers, first), builtin.__name__)(0)
        return as_number(best) if getattr(given, "holds_numbers", False) else best
    given, key = list(given), key and run.converted(key)
    if not given:
        return builtin(given, **default)
    best, *others = given
    score = key(best) if key else best
    for other in others:
        rival = key(other) if key else other
        pair = (best, other)
        if not key and any(isinstance(x, Value) for x in pair) and all(map(_is_integer, pair)):
            best = score = calculate(np.maximum if builtin is max else np.minimum, *pair)
        elif isinstance(wins := truth(is_beyond(rival, score)), Value):
            best = _where(wins, other, best)
            score = _where(wins, rival, score) if key else best
        elif wins:
            best, score = other, rival
    return best


def _search(name: str, *args: Any) -> Any:
    from modelkit.tracing.library import scalars  # Most traces need none of the library.

    return current_run().converted(getattr(scalars, name))(*args)


def _is_integer(item: Any) -> bool:
    return is_number(item) and np.dtype(getattr(item, "dtype", type(item))).kind == "i"


def _where(flag: Value, a: Any, b: Any) -> Any:
    run = current_run()

    def choose(x: Any, y: Any) -> Value:
        kind = joining.common_kind(x, y)
        chosen: Any = np.where(Value(flag._slot), *(Value(kind.slot(run.draft, z)) for z in (x, y)))
        joining.link(run, [(value := kind.wrap(chosen._slot), (x, y))])
        return value

    try:
        return joining.join(a, b, choose)
    except Mismatch as mismatch:
        raise BuildTypeError(f"the result of min or max {mismatch}") from None


def _float(number: Any) -> Any:
    return as_number(number, np.float64) if isinstance(number, Value) else float(number)


def _round(number: Any, ndigits: Any = None) -> Any:
    if ndigits is None:
        return to_integer(np.rint, number)
    if not number._is_weak:
        return np.round(number, ndigits)
    tensor = Value(number._slot)
    rounded = np.round(tensor, ndigits)
    if not has_kind(number.type, "f"):
        return as_number(rounded)
    # Python rounds the exact value, which scaling may have turned into a tie.
    scale = 10.0 ** abs(ndigits)
    scaled = tensor * scale if ndigits >= 0 else tensor / scale
    excess = _product_error(tensor, scale, scaled) if ndigits >= 0 else tensor - scaled * scale
    is_false_tie = (scaled - np.floor(scaled) == 0.5) & (excess != 0)
    whole = np.floor(scaled) + (excess > 0).astype(np.float64)
    rounded = np.where(is_false_tie, whole / scale if ndigits >= 0 else whole * scale, rounded)
    return as_number(np.where(abs(scaled) < 2.0**52, rounded, tensor))


def _product_error(a: Any, b: Any, product: Any) -> Any:
    """What rounding took from `a * b`, found by splitting each factor into two short halves."""
    a_high, b_high = (x * 134217729.0 - (x * 134217729.0 - x) for x in (a, b))
    a_low, b_low = a - a_high, b - b_high
    return a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def to_integer(function: Any, number: Value) -> Any:
    is_float = has_kind(number.type, "f")
    return as_number(function(Value(number._slot)) if is_float else number, np.int64)


def _sum(items: Any, start: Any = 0) -> Any:
    run = current_run()
    items = as_list(items) if isinstance(items, Steps) else items
    if not isinstance(items, Value):
        return functools.reduce(partial(operators.binary, run, "Add"), items, start)
    tensor = _as_tensor(items)
    total: Any = np.sum(tensor, axis=0, dtype=np.int64 if tensor.dtype == bool else tensor.dtype)
    if getattr(items, "holds_numbers", False):
        if tensor.dtype == np.int64:
            rounded: Any = np.sum(tensor, axis=0, dtype=np.float64)
            fits = abs(rounded - total.astype(np.float64)) < 2.0**62
            require_64_bits(fits)
        total = as_number(total)
    elif total.ndim == 0 and not guards.decide(run.draft, as_slot(run.draft, length(items) > 0)):
        total = PossibleNumber(total._slot)  # The sum of nothing is Python's 0.
    return (
        total if type(start) is int and start == 0 else operators.binary(run, "Add", start, total)
    )


def as_list(items: Any) -> Any:
    if isinstance(items, ListValue):
        return items.copy()
    found = steps.as_steps(items)
    if found is None or not isinstance(found.count, Value):
        return list(items)
    found.use_up()
    result = collected(current_run().draft, found.count, found.item)
    arrays = (cell.cell_contents for cell in found.cells)
    memory.hold(result, memory.buffers(x for x in arrays if getattr(x, "ndim", 0) > 1))
    return result


def to_list(value: Value) -> Any:
    """`ndarray.tolist`."""
    if (known := value.const_value) is not None:
        return known.tolist()
    if value.ndim == 0:
        return value if has_kind(value.type, "O") else as_number(value)
    if isinstance(value.shape[0], int):
        return [to_list(row) for row in value]
    if value.ndim > 1:
        raise UnsupportedError("a list of lists cannot have a length that depends on the data")
    return collected(value._draft, value.shape[0], lambda i: to_list(value[i]))


def _item(value: Value, *index: Any) -> Any:
    if index:
        value = (
            value.ravel()[index[0]] if len(index) == 1 and np.ndim(index[0]) == 0 else value[index]
        )
    return value.reshape(()).copy() if has_kind(value.type, "O") else as_number(value)


def _joined(function: Any, new_axis: int, items: Any, axis: Any = 0, **keywords: Any) -> Any:
    reason = "need at least one array to concatenate"
    guards.require(items._draft, length(items) > 0, ValueError, reason)
    if not new_axis:
        joined = items.ConcatFromSequence(axis=axis, new_axis=0)
    elif Packed.NUMBERS in getattr(items, "packed", Packed.NONE):
        joined = stacked(items)
    else:
        joined = along_new_axis(items, axis)
    return joined.astype(keywords["dtype"]) if keywords.get("dtype") else joined


def _side_by_side(function: Any, items: Any, **keywords: Any) -> Any:
    """`np.vstack`, `np.hstack` or `np.column_stack`."""
    rank = Value(items._slot)[0].ndim
    if function is np.vstack or not rank:
        rows = _joined(function, int(rank < 2), items, **keywords)
        return (
            rows
            if rank or function is np.hstack
            else rows[:, None]
            if function is np.vstack
            else rows[None]
        )
    is_new = rank == 1 and function is np.column_stack
    return _joined(function, int(is_new), items, int(rank > 1 or is_new), **keywords)


def _print(*items: Any, **keywords: Any) -> None:
    run = current_run()
    print(*(text.unmarked(run, x) if isinstance(x, str) else x for x in items), **keywords)


def _calling_back(function: Any, callback: Any, *args: Any, **kwargs: Any) -> Any:
    """A function whose first argument is one that it calls."""
    callback = current_run().converted(callback) if callable(callback) else callback
    return (steps.mapped if function is map and not kwargs else function)(callback, *args, **kwargs)


def _with_run(function: Any, *fixed: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(current_run(), *fixed, *args, **kwargs)


def _by_identity(pairs: list[tuple[Any, Any]]) -> dict[int, Callable[..., Any]]:
    return {id(function): twin for function, twin in pairs}


ALWAYS = _by_identity(
    [
        (len, _length),
        (isinstance, is_instance),
        (type, type_of),
        (hasattr, has_attribute),
        (getattr, _attribute),
        (np.isscalar, partial(ask, np.isscalar)),
        (bool, lambda item=False: truth(item)),
        (range, lambda *bounds: steps.range_(*map(current_run().operand, bounds))),
        (enumerate, steps.enumerate_),
        (zip, steps.zip_),
        (any, _any),
        (all, _all),
        (print, _print),
        *((kind, partial(conditions.as_set, kind)) for kind in (set, frozenset)),
        (operator.is_, is_same),
        (operator.is_not, lambda a, b: negate(is_same(a, b))),
        (operator.getitem, _with_run(item_of)),
        (operator.setitem, _with_run(set_item)),
        (max, partial(_extreme, max, operator.gt)),
        (min, partial(_extreme, min, operator.lt)),
        *((f, _with_run(text.made_by, f)) for f in (str, repr, format)),
        *(
            (f, partial(_calling_back, f))
            for f in (map, filter, functools.reduce, itertools.starmap)
        ),
    ]
)
"""What stands for a function in every call, since values may come of it that are not in sight."""

ON_VALUES = _by_identity(
    [
        (reversed, steps.reversed_),
        (int, lambda x: as_number(x, np.int64)),
        (float, _float),
        (
            complex,
            lambda real, imag=0.0: real if is_complex(real) else _float(real) + _float(imag) * 1j,
        ),
        (operator.index, steps.as_index),
        (sum, _sum),
        (list, as_list),
        (round, _round),
        (ListValue.index, partial(_search, "index")),
        (Value.item, _item),
        (Value.tolist, to_list),
        (dict.get, lambda table, key, default=None: look_up(current_run(), table, key, default)),
    ]
)
"""What stands for a function where the argument that it works on is a value."""

ON_SEQUENCES = _by_identity(
    [
        (np.stack, partial(_joined, np.stack, 1)),
        (np.concatenate, partial(_joined, np.concatenate, 0)),
        *((f, partial(_side_by_side, f)) for f in (np.vstack, np.hstack, np.column_stack)),
    ]
)
