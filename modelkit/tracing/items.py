"""Indexing, where an array, a list or a dict meets a value."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from modelkit.builder.calls import guards
from modelkit.builder.symbols import Symbol
from modelkit.builder.value import Value
from modelkit.errors import UnsupportedError
from modelkit.graph.journal import users_line
from modelkit.protos.types import has_kind
from modelkit.tracing import text
from modelkit.tracing.joining import Mismatch, as_list_value, is_tensor
from modelkit.tracing.lists import ListValue, is_row, stacked
from modelkit.tracing.numbers import as_number, is_number
from modelkit.tracing.places import MISSING, Maybe, Place, find, refusal
from modelkit.tracing.run import Run, base_of, watched

INDEXED = (np.ndarray, Value, list, tuple, dict, str)


class Indexed:
    """An array, value, list, tuple, dict or string, as the subscript after it sees it."""

    __slots__ = ("_holder", "_run")

    def __init__(self, run: Run, holder: Any) -> None:
        self._run, self._holder = run, holder

    def __getitem__(self, index: Any) -> Any:
        return watched(self._run, item_of, self._run, self._holder, index)

    def __setitem__(self, index: Any, item: Any) -> None:
        watched(self._run, set_item, self._run, self._holder, index, item)

    def __delitem__(self, index: Any) -> None:
        watched(self._run, operator.delitem, self._holder, index)


def holds_values(run: Run, *items: Any) -> bool:
    """Whether items, or the containers among them, are or stand for values."""
    wanted = Value | Maybe | np.ndarray if run.mirrors.promoted else Value | Maybe
    found = find(wanted, items, in_objects=False)
    return any(not isinstance(run.mirrors.current(item), np.ndarray) for item in found)


def as_operand(run: Run, item: Any) -> Any:
    """An argument for NumPy, with each list whose length depends on the data stacked."""
    if isinstance(item, ListValue):
        return stacked(item)
    if type(item) in (list, tuple) and holds_values(run, item):
        return type(item)(as_operand(run, part) for part in item)
    if type(item) is slice:
        bounds = [run.usable(bound) for bound in (item.start, item.stop, item.step)]
        if any(isinstance(bound, Maybe) for bound in bounds):
            raise UnsupportedError("whether a bound is None depends on the data; branch with `if`")
        return slice(*bounds)
    return run.operand(item)


def item_of(run: Run, holder: Any, index: Any) -> Any:
    """`holder[index]`, where an array, a list or a dict may be indexed by a value."""
    if run.texts:
        text.require_known(run, holder, index)
    if isinstance(holder, Value):
        return holder[as_operand(run, index)]
    if type(index) in (int, str) or not holds_values(run, index):
        return run.usable(holder[index])
    index = as_operand(run, index)
    if isinstance(holder, np.ndarray):
        return run.mirror(run.draft, holder)[index]
    if isinstance(holder, dict):
        return look_up(run, holder, index)
    if isinstance(holder, str):
        raise UnsupportedError("a string cannot be indexed by a value; index an array of strings")
    if isinstance(index, Value) and index.const_value is not None:
        return holder[index]
    if isinstance(index, Value) and all(type(item) in (int, float, bool) for item in holder):
        return as_number(item_of(run, np.array(holder), index))
    if isinstance(index, Value) and _are_records(holder):
        return tuple(item_of(run, field, index) for field in zip(*holder, strict=True))
    if isinstance(index, Value) and all(type(item) is str for item in holder):
        return item_of(run, np.array(holder), index)
    return _as_sequence(run, holder, [])[index]


def _are_records(items: Any) -> bool:
    return all(type(x) is tuple and len(x) == len(items[0]) > 0 for x in items)


def set_item(run: Run, holder: Any, index: Any, item: Any) -> None:
    if run.texts:
        text.require_known(run, index)
    if isinstance(holder, np.ndarray):
        if not holds_values(run, index, item) and not is_written_in_body(run, holder):
            holder[index] = item
            run.mirrors.follow(holder)
            return
        holder = run.promote(holder)
    elif isinstance(holder, list) and holds_values(run, index):
        run.substitute(holder, holder := _as_sequence(run, holder, [item]))
    elif isinstance(holder, list | dict) and run.bodies and not isinstance(index, slice):
        run.lines[Place(holder, index)] = users_line()
    if isinstance(holder, Value):
        index = as_operand(run, index)
        item = run.operand(item) if isinstance(holder, ListValue) else as_operand(run, item)
    holder[index] = item


def is_written_in_body(run: Run, array: np.ndarray[Any, Any]) -> bool:
    """Whether the data decides if a write to an array happens, or how often."""
    return run.predates_body(base_of(array))


def look_up(run: Run, table: dict[Any, Any], key: Any, default: Any = MISSING) -> Any:
    """`table[key]` or `table.get(key, default)`, for a scalar that is known when the model runs."""
    if not isinstance(key, Value) or key.ndim or hasattr(table, "__missing__"):
        raise UnsupportedError(
            "only a scalar can be looked up in a plain dict, since a value has no data until the "
            "model runs and so cannot be part of a key; index an array"
        )
    entries = {known: item for known, item in table.items() if is_comparable(key, known)}
    if not entries:
        return table[object()] if default is MISSING else default
    matches = np.equal(key, np.array(list(entries)))
    is_found, choices = matches.any(), list(entries.values())
    position = matches.argmax()
    if default is MISSING:
        guards.require(run.draft, is_found, KeyError, "a key is not in the dict")
    elif default is not None:
        position = np.where(is_found, position, len(choices))
        choices.append(default)
    if not all(is_tensor(x) for x in choices) and not all(type(x) is str for x in choices):
        raise UnsupportedError(
            "a dict is indexed by a value, and holds something other than tensors, numbers or "
            "strings alone; choose with if and elif"
        )
    found = item_of(run, choices, Symbol(position._slot, len(choices)))
    return Maybe(Symbol(is_found._slot), found) if default is None else found


def is_comparable(scalar: Value, constant: Any) -> bool:
    """Whether the two could be equal."""
    is_text = has_kind(scalar.type, "O")
    return isinstance(constant, str if is_text else int | float | np.number | np.bool_)


def _as_sequence(run: Run, items: Any, examples: list[Any]) -> ListValue:
    kind = type(items).__name__
    if run.optional_loops and not all(is_number(x) or np.ndim(x) == 0 for x in items):
        raise UnsupportedError(f"a {kind} of arrays, such as layers' weights, is better unrolled")
    try:
        if not items:
            raise Mismatch("is empty")
        if any(map(is_row, items)):
            raise Mismatch("holds lists")
        return as_list_value(run, items, examples)
    except Mismatch as mismatch:
        message = f"a {kind} is indexed by a value, and {mismatch}; choose with if and elif"
        raise refusal(message) from None
