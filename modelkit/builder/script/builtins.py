"""Python's functions on values, and those of `math` and NumPy that cannot dispatch to one."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

from modelkit.builder.calls.append import as_slot
from modelkit.builder.calls.bodies import as_condition
from modelkit.builder.handles import find_draft
from modelkit.builder.numpy.joining import is_sequence
from modelkit.builder.script import steps
from modelkit.builder.script.joining import Mismatch, as_number, common_kind, join
from modelkit.builder.script.lists import ListValue, length, stacked
from modelkit.builder.script.steps import Steps
from modelkit.builder.symbols import Symbol
from modelkit.builder.value import Value
from modelkit.builder.writes import bases
from modelkit.errors import BuildTypeError, DataDependenceError
from modelkit.protos.types import has_kind

_UNKNOWN = "this number is not known until the model runs, so it cannot be made into text or a key"


def truth(item: Any) -> Any:
    """A bool, or a value of one bool if the data decides."""
    if not isinstance(item, Value):
        return bool(item)
    if is_sequence(item):
        return truth(length(item))
    draft = item._draft
    if has_kind(item.type, "b"):
        try:
            return bool(item) if item._is_weak or type(item) is not Value else _as_flag(item)
        except DataDependenceError:
            return _as_flag(item)
    zero = "" if has_kind(item.type, "O") else 0
    return truth(draft.journal.attempt(operator.ne, item, zero))


def _as_flag(item: Value) -> Symbol:
    draft = item._draft
    return Symbol(draft.journal.attempt(as_condition, draft, item, "a condition"))


def negate(flag: Any) -> Any:
    if not isinstance(flag, Value):
        return not flag
    value = Value(flag._slot)
    node = value.producer
    return Symbol((node.inputs[0] if node and node.op_type == "Not" else value.Not())._slot)


def any_of(flags: Any) -> Any:
    """Whether any of these bools and values of one bool is true. Only a bool ends the search."""
    values = []
    for flag in flags:
        if flag is True:
            return True
        if flag is not False:
            values.append(Value(flag._slot))
    return Symbol(reduce(operator.or_, values)._slot) if values else False


def is_equal(a: Any, b: Any) -> Any:
    """`a == b`. Python would compare the items of two tuples or lists by their truth."""
    if not _are_lists_of_values(a, b):
        return a == b
    return len(a) == len(b) and _all(x is y or is_equal(x, y) for x, y in zip(a, b, strict=True))


def is_unequal(a: Any, b: Any) -> Any:
    return negate(is_equal(a, b)) if _are_lists_of_values(a, b) else a != b


def _are_lists_of_values(a: Any, b: Any) -> bool:
    are_alike = any(isinstance(a, kind) and isinstance(b, kind) for kind in (tuple, list))
    return are_alike and find_draft([a, b]) is not None


def contains(item: Any, container: Any) -> Any:
    if isinstance(container, Steps):
        if container.parts:
            raise BuildTypeError("`in` cannot search an iterator over data; use a for statement")
        item = as_number(item) if isinstance(item, Value) else item
        container = container.item(on_values(np.arange)(container.count))
    if isinstance(container, Value) or (isinstance(container, np.ndarray) and find_draft([item])):
        return truth(np.any(np.equal(container, item)))
    if not find_draft([item, container]):
        return item in container
    if isinstance(container, range) and container.step == 1 and has_kind(item.type, "iu"):
        return negate(any_of([truth(item < container.start), truth(item >= container.stop)]))
    return any_of(other is item or truth(is_equal(item, other)) for other in container)


def is_same(a: Any, b: Any) -> Any:
    """`a is b`."""
    for flag, other in ((a, b), (b, a)):
        if isinstance(flag, Symbol) and type(other) is bool and flag.dtype == bool:
            return flag if other else negate(flag)
    is_value = isinstance(a, Value) or isinstance(b, Value)
    if is_value and a is not b and any(x is y for x in bases(a) for y in bases(b)):
        raise DataDependenceError("whether these two are the same array depends on the data")
    return a is b


def as_text(item: Any) -> Any:
    """What is about to be formatted. A tensor may be, for a log, but no Python number."""
    if any(isinstance(part, Symbol) for part in _members(item)):
        raise DataDependenceError(_UNKNOWN)
    return item


def as_key(item: Any) -> Any:
    """What is about to be hashed. Equal numbers would be different keys."""
    if any(isinstance(x, Value) and getattr(x.type, "shape", 0) == () for x in _members(item)):
        raise DataDependenceError(_UNKNOWN)
    return item


def _members(item: Any) -> list[Any]:
    return [x for part in item for x in _members(part)] if isinstance(item, tuple) else [item]


def _as_set(kind: Any, items: Any) -> Any:
    return kind(map(as_key, items))


def _length(item: Any) -> Any:
    return np.maximum(item.count, 0) if isinstance(item, Steps) else length(item)


def _any(items: Any) -> Any:
    return truth(np.any(items)) if isinstance(items, Value) else any_of(map(truth, items))


def _all(items: Any) -> Any:
    if isinstance(items, Value):
        return truth(np.all(items))
    return negate(any_of(negate(truth(item)) for item in items))


def _extreme(builtin: Any, is_beyond: Any, *items: Any, key: Any = None, **default: Any) -> Any:
    """`max` or `min`. As in Python, a NaN wins only if it comes first."""
    given = items if items[1:] else items[0]
    if isinstance(given, Value) and not key and not default:
        numbers = stacked(given) if is_sequence(given) else given
        first = numbers[0]
        return getattr(np.where(is_beyond(numbers, first), numbers, first), builtin.__name__)(0)
    given = list(given)
    if not given:
        return builtin(given, **default)
    best, *others = given
    score = key(best) if key else best
    for other in others:
        rival = key(other) if key else other
        if not key and find_draft([best, other]) and all(map(_is_number, (best, other))):
            best = score = (np.maximum if builtin is max else np.minimum)(best, other)
        elif isinstance(wins := is_beyond(rival, score), Value):
            best = _where(wins, other, best)
            score = _where(wins, rival, score) if key else best
        elif wins:
            best, score = other, rival
    return best


def _where(flag: Value, a: Any, b: Any) -> Any:
    def choose(x: Any, y: Any) -> Value:
        kind = common_kind(x, y)
        sides = (Value(as_slot(flag._draft, side, kind.dtype)) for side in (x, y))
        chosen: Any = np.where(flag, *sides)
        return kind.wrap(chosen._slot, *(side for side in (x, y) if getattr(side, "ndim", 0)))

    try:
        return join(a, b, choose)
    except Mismatch as mismatch:
        raise BuildTypeError(f"the result of min or max {mismatch}") from None


def _is_number(item: Any) -> bool:
    return isinstance(item, Symbol) or type(item) in (bool, int, float)


def _round(number: Any, ndigits: Any = None) -> Any:
    if ndigits is None:
        return _to_integer(np.rint, number)
    rounded = np.round(number, ndigits)
    return as_number(rounded) if number._is_weak else rounded


def _to_integer(function: Any, number: Any) -> Any:
    return as_number(function(number) if has_kind(number.type, "f") else number, np.int64)


def _on_floats(function: Any, *numbers: Any) -> Any:
    """One of `math`'s functions."""
    return function(*(as_number(x, np.float64) if isinstance(x, Value) else x for x in numbers))


def _log(number: Any, *base: Any) -> Any:
    logarithm = _on_floats(np.log, number)
    return logarithm / _on_floats(np.log, *base) if base else logarithm


def _joined(function: Any, new_axis: int, items: Any, axis: Any = 0, **keywords: Any) -> Any:
    if not is_sequence(items):
        return function(items, axis, **keywords)
    joined = items.ConcatFromSequence(axis=axis, new_axis=new_axis)
    return joined.astype(keywords["dtype"]) if keywords.get("dtype") else joined


def _side_by_side(function: Any, items: Any, **keywords: Any) -> Any:
    """`np.vstack` or `np.hstack`."""
    if not is_sequence(items):
        return function(items, **keywords)
    rank = items[0].ndim
    if function is np.hstack:
        return _joined(function, int(rank == 0), items, int(rank > 1), **keywords)
    rows = _joined(function, int(rank < 2), items, **keywords)
    return rows if rank else rows[:, None]


def _as_array(function: Any, items: Any, dtype: Any = None, **keywords: Any) -> Any:
    if is_sequence(items):
        items = stacked(items)
    elif isinstance(items, list | tuple):
        nested = (isinstance(x, list | tuple | ListValue) and find_draft([x]) for x in items)
        parts = zip(items, nested, strict=True)
        items = np.stack([_as_array(np.array, x) if is_nested else x for x, is_nested in parts])
    elif items._is_weak:
        items = Value(as_slot(items._draft, items, items.dtype))
    elif function is np.array:
        items = items.copy()
    if dtype is None or (function is np.asarray and items.dtype == dtype):
        return items
    return items.astype(dtype)


def _as_scalar(dtype: Any, items: Any) -> Any:
    return _as_array(np.array, items, dtype)


def _as_list(items: Any) -> Any:
    return items.copy() if isinstance(items, ListValue) else list(items)


def _made(function: Any, *args: Any, **kwargs: Any) -> Any:
    """NumPy reads a shape before it dispatches, so these cannot take a symbol by themselves."""
    draft = find_draft([*args, *kwargs.values()])
    assert draft is not None
    return Value(draft.constant(np.array(0)))._numpy(function, *args, **kwargs)


def _is_instance(item: Any, classes: Any) -> Any:
    """A value is also an instance of what it stands for."""
    return isinstance(item, classes) or _about_class(isinstance, item, classes)


def _about_class(question: Any, item: Any, *args: Any) -> Any:
    """Ask it of all that a value may stand for in the Python."""
    if not isinstance(item, Value):
        return question(item, *args)
    samples: list[Any] = [[]] if is_sequence(item) else [np.empty(0)]
    doubt = "value of rank 0 is an array or a number"
    if isinstance(item, Symbol):  # A float may stand for an int on some paths.
        samples = [True] if item.dtype == bool else [0] if item.dtype.kind == "i" else [0, 0.0]
        doubt = "number is an int or a float"
    elif getattr(item.type, "shape", None) == ():
        samples.append(np.zeros((), item.dtype)[()])
    answers = {question(sample, *args) for sample in samples}
    if len(answers) > 1:
        raise DataDependenceError(f"whether this {doubt} depends on the data")
    return answers.pop()


def _on_text(function: Any, *args: Any, **kwargs: Any) -> Any:
    """A call that would make a number into text or a key."""
    is_keyed = isinstance(getattr(function, "__self__", None), dict | set | frozenset)
    for item in args[:1] if is_keyed else (*args, *kwargs.values()):
        (as_key if is_keyed else as_text)(item)
    return function(*args, **kwargs)


def _sum(items: Any, start: Any = 0) -> Any:
    if not isinstance(items, Value):
        return sum(items, start)
    return np.sum(items, axis=0) + start


_MATH = ["sqrt", "exp", "log2", "log10", "log1p", "pow", "fabs", "hypot", "sin", "cos", "tan"]
_MATH += ["tanh", "isnan", "isinf", "isfinite"]

_SCALARS = [np.float16, np.float32, np.float64, np.int32, np.int64, np.uint8, np.bool_]

_ON_VALUES: dict[int, Any] = {
    id(function): twin
    for function, twin in [
        (range, steps.range_),
        (enumerate, steps.enumerate_),
        (zip, steps.zip_),
        (reversed, steps.reversed_),
        (len, _length),
        (bool, truth),
        (int, lambda x: as_number(x, np.int64)),
        (float, lambda x: as_number(x, np.float64)),
        (sum, _sum),
        (isinstance, _is_instance),
        *((f, partial(_on_text, f)) for f in (str, repr, format, hash)),
        *((f, partial(_as_set, f)) for f in (set, frozenset)),
        *((f, partial(_about_class, f)) for f in (type, np.isscalar)),
        *((f, partial(_as_scalar, f)) for f in _SCALARS),
        (any, _any),
        (all, _all),
        (list, _as_list),
        (round, _round),
        (math.log, _log),
        *((getattr(math, n), partial(_on_floats, getattr(np, n))) for n in _MATH),
        *((getattr(math, n), partial(_to_integer, getattr(np, n))) for n in ("floor", "ceil")),
        *((f, partial(_side_by_side, f)) for f in (np.vstack, np.hstack)),
        (max, partial(_extreme, max, operator.gt)),
        (min, partial(_extreme, min, operator.lt)),
        (np.stack, partial(_joined, np.stack, 1)),
        (np.concatenate, partial(_joined, np.concatenate, 0)),
        *((f, partial(_as_array, f)) for f in (np.array, np.asarray)),
        *((f, partial(_made, f)) for f in (np.zeros, np.ones, np.full, np.arange, np.eye)),
    ]
}


def on_values(function: Any) -> Any:
    """The function itself, or one that also takes values where Python's or NumPy's cannot."""
    if getattr(function, "__func__", None) is Value.item and function.__self__.const_value is None:
        return partial(as_number, function.__self__)
    if isinstance(getattr(function, "__self__", None), dict | set | frozenset | str):
        return partial(_on_text, function)
    twin = _ON_VALUES.get(id(function))
    if twin is None:
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        is_on_data = find_draft(given) or any(isinstance(item, Steps) for item in given)
        if function in (min, max, any, all):  # An iterator or a key may give values.
            is_on_data = is_on_data or any(isinstance(x, Iterator) or callable(x) for x in given)
        return (twin if is_on_data else function)(*args, **kwargs)

    return call
