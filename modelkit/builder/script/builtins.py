"""Python's own functions on values: `range`, `zip`, `len`, `in`, truth, and indexing by a value."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from modelkit.builder.calls.append import as_slot
from modelkit.builder.calls.bodies import as_condition
from modelkit.builder.handles import find_draft
from modelkit.builder.script.joining import ListValue, is_tensor
from modelkit.builder.symbols import Symbol
from modelkit.builder.value import Value
from modelkit.builder.writes import bases
from modelkit.errors import BuildTypeError, DataDependenceError
from modelkit.protos.types import SequenceType, has_kind


class Steps:
    """An iterable as a Loop needs it: a number of items, and the item for an iteration."""

    def __init__(self, count: Any, item: Callable[[Any], Any], source: Value) -> None:
        self.count, self.item, self.source = count, item, source

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.count, Value):
            raise DataDependenceError(
                "the number of items is not known until the model runs, so only a for statement "
                "can go over them"
            )
        return map(self.item, range(self.count))


def truth(item: Any) -> Any:
    """A bool, or a value of one bool if the data decides."""
    if not isinstance(item, Value):
        return bool(item)
    if _is_sequence(item):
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
    return Symbol(Value(flag._slot).Not()._slot) if isinstance(flag, Value) else not flag


def any_of(flags: Any) -> Any:
    """Whether any of these bools and values of one bool is true. All have been computed."""
    flags = [flag for flag in flags if flag is not False]
    if not flags or any(flag is True for flag in flags):
        return bool(flags)
    return Symbol(functools.reduce(operator.or_, (Value(flag._slot) for flag in flags))._slot)


def contains(item: Any, container: Any) -> Any:
    if isinstance(container, Steps):
        raise BuildTypeError("`in` cannot search a range on data; compare with its bounds")
    if isinstance(container, Value) or (isinstance(container, np.ndarray) and find_draft([item])):
        return truth(np.any(container == item))
    if not find_draft([item, container]):
        return item in container
    if isinstance(container, range) and container.step == 1 and has_kind(item.type, "iu"):
        return negate(any_of([truth(item < container.start), truth(item >= container.stop)]))
    return any_of(other is item or truth(item == other) for other in container)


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
    if isinstance(item, Symbol):
        raise DataDependenceError(
            "this number is not known until the model runs, so it cannot be made into text or a key"
        )
    return item


def length(item: Any) -> Any:
    if isinstance(item, Steps):
        return np.maximum(item.count, 0)
    if _is_sequence(item):
        return Symbol(item.SequenceLength()._slot)
    return item.shape[0] if isinstance(item, Value) and item.ndim else len(item)


def item_of(holder: Any, index: Any) -> Any:
    """`holder[index]`, where an array or a list may be indexed by a value."""
    keys = index if isinstance(index, tuple) else (index,)
    bounds = [b for key in keys if isinstance(key, slice) for b in (key.start, key.stop, key.step)]
    draft = None if isinstance(holder, Value) else find_draft([*keys, *bounds])
    if draft and isinstance(holder, np.ndarray):
        return Value(as_slot(draft, np.asarray(holder)))[index]
    if draft and isinstance(holder, list | tuple) and isinstance(index, Value) and holder:
        if all(type(item) in (int, float) for item in holder):
            return Symbol(item_of(np.array(holder), index)._slot)
        if all(map(is_tensor, holder)):
            items = [Value(as_slot(draft, item)) for item in holder]
            return items[0].SequenceConstruct(*items[1:])[index]
    if draft and isinstance(holder, dict) and (isinstance(index, Symbol) or index not in holder):
        raise DataDependenceError("a dict cannot be indexed by a value; use an array or a list")
    return holder[index]


def as_steps(iterable: Any, source: Value | None = None) -> Steps | None:
    """The steps of an iterable on data or, given a `source`, of a plain one that can be indexed."""
    if isinstance(iterable, Steps):
        return iterable
    if isinstance(iterable, Value):
        return Steps(length(iterable), iterable.__getitem__, iterable)
    if source is not None and isinstance(iterable, range):
        return _counted(iterable.start, iterable.stop, iterable.step, source)
    is_list = isinstance(iterable, list | tuple) and all(map(is_tensor, iterable))
    if source is not None and (is_list or isinstance(iterable, np.ndarray)):
        return Steps(len(iterable), functools.partial(item_of, iterable), source)
    return None


def _counted(start: Any, stop: Any, step: Any, source: Value) -> Steps:
    is_from_zero, is_by_one = type(start) is int and start == 0, type(step) is int and step == 1
    if type(step) is int and step == 0:
        raise ValueError("range() arg 3 must not be zero")
    span = stop if is_from_zero else stop - start

    def item(iteration: Any) -> Any:
        offset = iteration if is_by_one else iteration * step
        return offset if is_from_zero else offset + start

    return Steps(span if is_by_one else -(-span // step), item, source)


def _range(*bounds: Any) -> Any:
    source = next(bound for bound in bounds if isinstance(bound, Value))
    for bound in bounds:
        if isinstance(bound, Value) and not has_kind(bound.type, "iu"):
            raise BuildTypeError(f"range takes integers, not {bound._described}")
    numbers = [_number(b, np.int64) if isinstance(b, Value) else operator.index(b) for b in bounds]
    start, stop, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    return _counted(start, stop, step, source)


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    steps = as_steps(iterable, start if isinstance(start, Value) else None)
    if steps is None:
        return enumerate(iterable, start)
    first = _number(start, np.int64) if isinstance(start, Value) else start
    numbers = _counted(first, first, 1, steps.source)
    return Steps(steps.count, lambda i: (numbers.item(i), steps.item(i)), steps.source)


def _zip(*iterables: Any, strict: bool = False) -> Any:
    source = next(filter(None, map(as_steps, iterables)), None)
    parts = [source and as_steps(iterable, source.source) for iterable in iterables]
    if source is None or None in parts:
        return zip(*iterables, strict=strict)
    steps: list[Any] = parts
    count = functools.reduce(_least, (part.count for part in steps))
    return Steps(count, lambda i: tuple(part.item(i) for part in steps), source.source)


def _reversed(iterable: Any) -> Any:
    steps = as_steps(iterable)
    if steps is None:
        return reversed(iterable)
    return Steps(steps.count, lambda i: steps.item(steps.count - 1 - i), steps.source)


def _least(a: Any, b: Any) -> Any:
    return np.minimum(a, b) if find_draft([a, b]) else min(a, b)


def _extreme(builtin: Any, is_beyond: Any, *items: Any, **keywords: Any) -> Any:
    if keywords or (len(items) == 1 and isinstance(items[0], Value | Steps)):
        return builtin(*items, **keywords)
    best, *others = items if items[1:] else items[0]
    for other in others:  # As in Python, a NaN wins only if it comes first.
        if not find_draft([best, other]):
            best = builtin(best, other)
        elif all(isinstance(x, Symbol | int | float) for x in (best, other)):
            best = (np.maximum if builtin is max else np.minimum)(best, other)
        else:
            best = np.where(is_beyond(other, best), other, best)
    return best


def _number(value: Any, dtype: Any = None) -> Symbol:
    """A value of one element as a Python number would be: with no type of its own."""
    draft, kind = value._draft, value.dtype.kind
    dtype = dtype or {"b": np.bool_, "i": np.int64, "u": np.int64}.get(kind, np.float64)
    if value._is_weak and value.dtype == dtype:
        return value  # type: ignore[no-any-return]
    tensor = Value(as_slot(draft, value, value.dtype))
    return Symbol((tensor.reshape(()) if tensor.ndim else tensor).astype(dtype)._slot)


def _joined(function: Any, new_axis: int, items: Any, axis: Any = 0, **keywords: Any) -> Any:
    if not _is_sequence(items):
        return function(items, axis, **keywords)
    joined = items.ConcatFromSequence(axis=axis, new_axis=new_axis)
    return joined.astype(keywords["dtype"]) if keywords.get("dtype") else joined


def _as_array(function: Any, items: Any, dtype: Any = None, **keywords: Any) -> Any:
    if isinstance(items, list | tuple) or _is_sequence(items):
        items = _joined(np.stack, 1, items)
    elif function is np.array:
        items = items.copy()
    return items if dtype is None else items.astype(dtype)


def _made(function: Any, *args: Any, **kwargs: Any) -> Any:
    """NumPy reads a shape before it dispatches, so these cannot take a symbol by themselves."""
    draft = find_draft([*args, *kwargs.values()])
    assert draft is not None
    return Value(draft.constant(np.array(0)))._numpy(function, *args, **kwargs)


def _is_instance(item: Any, classes: Any) -> bool:
    if not isinstance(item, Symbol):
        return isinstance(item, classes)
    # A float may stand for an int on some paths.
    samples: Any = {"b": [True], "i": [0]}.get(item.dtype.kind, [0, 0.0])
    answers = {isinstance(item, classes) or isinstance(sample, classes) for sample in samples}
    if len(answers) > 1:
        raise DataDependenceError("whether this number is an int or a float depends on the data")
    return answers.pop()


def _on_text(function: Any, *args: Any, **kwargs: Any) -> Any:
    """A call that would make a number into text or a key."""
    is_keyed = isinstance(getattr(function, "__self__", None), dict | set | frozenset)
    for item in args[:1] if is_keyed else (*args, *kwargs.values()):
        as_text(item)
    return function(*args, **kwargs)


def _sum(items: Any, start: Any = 0) -> Any:
    if not isinstance(items, Value):
        return sum(items, start)
    return (_joined(np.stack, 1, items) if _is_sequence(items) else items).sum(axis=0) + start


def _is_sequence(item: Any) -> bool:
    return isinstance(item, ListValue) or (
        isinstance(item, Value) and isinstance(item.type, SequenceType)
    )


_ON_VALUES: dict[int, Any] = {
    id(function): twin
    for function, twin in [
        (range, _range),
        (enumerate, _enumerate),
        (zip, _zip),
        (reversed, _reversed),
        (len, length),
        (bool, truth),
        (int, lambda x: _number(x, np.int64)),
        (float, lambda x: _number(x, np.float64)),
        (sum, _sum),
        (isinstance, _is_instance),
        *((f, functools.partial(_on_text, f)) for f in (str, repr, format, hash)),
        (any, lambda x: truth(x.any()) if isinstance(x, Value) else any_of(map(truth, x))),
        (
            all,
            lambda x: (
                truth(x.all())
                if isinstance(x, Value)
                else negate(any_of(negate(truth(i)) for i in x))
            ),
        ),
        (max, functools.partial(_extreme, max, operator.gt)),
        (min, functools.partial(_extreme, min, operator.lt)),
        (np.stack, functools.partial(_joined, np.stack, 1)),
        (np.concatenate, functools.partial(_joined, np.concatenate, 0)),
        *((f, functools.partial(_as_array, f)) for f in (np.array, np.asarray)),
        *(
            (f, functools.partial(_made, f))
            for f in (np.zeros, np.ones, np.full, np.arange, np.eye)
        ),
    ]
}


def on_values(function: Any) -> Any:
    """The function itself, or one that also takes values where Python's or NumPy's cannot."""
    if getattr(function, "__func__", None) is Value.item and function.__self__.const_value is None:
        return functools.partial(_number, function.__self__)
    if isinstance(getattr(function, "__self__", None), dict | set | frozenset | str):
        return functools.partial(_on_text, function)
    twin = _ON_VALUES.get(id(function))
    if twin is None:
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        is_on_data = find_draft(given) or any(isinstance(item, Steps) for item in given)
        return (twin if is_on_data else function)(*args, **kwargs)

    return call
