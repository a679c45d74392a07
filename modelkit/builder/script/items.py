"""Indexing and writes in place, where an array or a list meets a value."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from modelkit.builder.calls.append import as_slot
from modelkit.builder.handles import find_draft
from modelkit.builder.numpy.joining import is_sequence
from modelkit.builder.script.joining import Mismatch, as_list_value, as_number, is_tensor
from modelkit.builder.script.lists import ListValue
from modelkit.builder.script.places import Place
from modelkit.builder.script.run import Run, here, refusal
from modelkit.builder.symbols import Symbol
from modelkit.builder.value import Value
from modelkit.builder.writes import WATCHER, share
from modelkit.errors import DataDependenceError
from modelkit.protos.types import has_kind

_OPERATORS = {name: name.lower() for name in ("Add", "Sub", "FloorDiv", "Mod", "Pow")}
_OPERATORS |= {"Mult": "mul", "Div": "truediv", "MatMult": "matmul", "LShift": "lshift"}
_OPERATORS |= {"RShift": "rshift", "BitAnd": "and", "BitOr": "or", "BitXor": "xor"}
"""The name of the special method for each class of `ast`."""


class Indexed:
    """An array, value, list, tuple or dict, as the subscript after it sees it."""

    def __init__(self, run: Run, holder: Any) -> None:
        self._run, self._holder = run, holder

    def __getitem__(self, index: Any) -> Any:
        return item_of(self._holder, index)

    def __setitem__(self, index: Any, item: Any) -> None:
        run, holder = self._run, self._holder
        if isinstance(holder, np.ndarray) and (run.construct or find_draft([index, item])):
            holder = run.as_value(holder, index, item)
            if isinstance(item, Value | np.ndarray | np.generic):
                item = item.astype(holder.dtype)
        elif isinstance(holder, np.ndarray):
            run.note_plain_write(holder)
        elif isinstance(holder, list) and isinstance(index, Value):
            try:
                holder = as_list_value(index._draft, holder, [item])
            except Mismatch as mismatch:
                raise refusal(f"a list is assigned to at a value, and {mismatch}", here()) from None
            run.substitute(self._holder, holder)
        elif isinstance(holder, dict) and find_draft([index]):
            raise refusal("a dict cannot be assigned to at a value; use an array", here())
        elif isinstance(holder, list | dict) and not isinstance(index, slice):
            run.lines[Place(holder, index)] = here()
        holder[index] = item

    def __delitem__(self, index: Any) -> None:
        del self._holder[index]


def indexed(run: Run, holder: Any) -> Any:
    is_special = isinstance(holder, np.ndarray | Value | list | tuple | dict)
    return Indexed(run, holder) if is_special else holder


def item_of(holder: Any, index: Any) -> Any:
    """`holder[index]`, where an array or a list may be indexed by a value."""
    item = _item_of(holder, index)
    is_array = isinstance(holder, np.ndarray | Value) and not is_sequence(holder)
    if is_array and isinstance(run := WATCHER.get(), Run):
        run.note_view(item, holder, index)
    return item


def calculate(operation: str, a: Any, b: Any) -> Any:
    """`a + b`, and the like."""
    return getattr(operator, f"__{_OPERATORS[operation]}__")(*_with_numbers(operation, a, b))


def update(run: Run, operation: str, old: Any, operand: Any) -> Any:
    """`old += operand`, and the like."""
    if isinstance(old, np.ndarray) and (run.construct or find_draft([operand])):
        old = run.as_value(old, operand)
    elif isinstance(old, np.ndarray):
        run.note_plain_write(old)
    elif isinstance(old, list) and isinstance(operand, ListValue) and operation == "Add":
        run.substitute(old, joined := old + operand)
        return joined
    if isinstance(old, Value) and not old._is_weak and not isinstance(old, ListValue):
        return old._update(calculate(operation, old, operand))
    in_place = getattr(operator, f"__i{_OPERATORS[operation]}__")
    return in_place(*_with_numbers(operation, old, operand))


def update_item(
    run: Run, operation: str, holder: Any, index: Any, operand: Callable[[], Any]
) -> None:
    """`holder[index] += operand()`, and the like."""
    old = item_of(holder, index)
    if isinstance(holder, Value | np.ndarray) and not isinstance(holder, ListValue):
        new = calculate(operation, old, operand())
    else:
        new = update(run, operation, old, operand())
    indexed(run, holder)[index] = new


def _item_of(holder: Any, index: Any) -> Any:
    keys = index if isinstance(index, tuple) else (index,)
    bounds = [b for key in keys if isinstance(key, slice) for b in (key.start, key.stop, key.step)]
    draft = None if isinstance(holder, Value) else find_draft([*keys, *bounds])
    if draft and isinstance(holder, np.ndarray):
        value = Value(as_slot(draft, np.asarray(holder)))
        share(value, holder)
        return value[index]
    if draft and isinstance(holder, list | tuple) and isinstance(index, Value) and holder:
        if all(type(item) in (int, float) for item in holder):
            return Symbol(_item_of(np.array(holder), index)._slot)
        try:
            return as_list_value(draft, list(holder), [])[index]
        except Mismatch as mismatch:
            message = f"a {type(holder).__name__} is indexed by a value, and {mismatch}"
            raise refusal(f"{message}; choose with if and elif", here()) from None
    if draft and isinstance(holder, dict) and (isinstance(index, Symbol) or index not in holder):
        raise DataDependenceError("a dict cannot be indexed by a value; use an array or a list")
    return holder[index]


def _with_numbers(operation: str, a: Any, b: Any) -> tuple[Any, Any]:
    """Operands in which a bool counts as 0 or 1, as in `count + (x > 0)`."""
    return (_counted(a, b), _counted(b, a)) if operation in ("Add", "Sub", "Mult") else (a, b)


def _counted(flag: Any, other: Any) -> Any:
    if not (isinstance(flag, Value) and has_kind(flag.type, "b") and is_tensor(other)):
        return flag
    if is_sequence(other) or (dtype := np.dtype(getattr(other, "dtype", type(other)))).kind == "b":
        return flag
    is_number = isinstance(other, Symbol) or type(other) in (int, float)
    is_one = getattr(flag.type, "shape", None) == ()
    return as_number(flag, np.int64) if is_number and is_one else flag.astype(dtype)
