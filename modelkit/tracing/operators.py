"""Python's operators, where Python would not hand them to a value, or would misread one."""

from __future__ import annotations

import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from modelkit.builder.symbols import Symbol
from modelkit.builder.value import Value
from modelkit.builder.views import View
from modelkit.errors import UnsupportedError
from modelkit.protos.types import has_kind
from modelkit.tracing import conditions, text
from modelkit.tracing.conditions import ValueSet, negate
from modelkit.tracing.items import as_operand, holds_values, is_written_in_body, item_of, set_item
from modelkit.tracing.joining import Mismatch, as_list_value, is_tensor
from modelkit.tracing.lists import ListValue
from modelkit.tracing.numbers import NumberOrScalar, combine, is_number, require_divisor
from modelkit.tracing.places import is_users
from modelkit.tracing.run import Run

_NAMES = {name: name.lower() for name in ("Add", "Sub", "FloorDiv", "Mod", "Pow", "Lt", "Gt")}
_NAMES |= {"Mult": "mul", "Div": "truediv", "MatMult": "matmul", "LShift": "lshift"}
_NAMES |= {"RShift": "rshift", "BitAnd": "and", "BitOr": "or", "BitXor": "xor"}
_NAMES |= {"LtE": "le", "GtE": "ge", "USub": "neg", "UAdd": "pos", "Invert": "invert"}
"""The name of the special method for each class of `ast`."""

_FUNCTIONS = {operation: getattr(operator, f"__{name}__") for operation, name in _NAMES.items()}

_DECIDED_BY_PYTHON: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": conditions.is_equal,
    "NotEq": conditions.is_unequal,
    "Is": conditions.is_same,
    "IsNot": lambda a, b: negate(conditions.is_same(a, b)),
    "In": lambda item, container: _contains(item, container),
    "NotIn": lambda item, container: negate(_contains(item, container)),
}

_ORDINARY = {int, float, bool, Value, View}


def binary(run: Run, operation: str, a: Any, b: Any) -> Any:
    """`a + b`, and the like."""
    function = _FUNCTIONS[operation]
    if type(a) in _ORDINARY and type(b) in _ORDINARY and run.draft.tracing.promotes:
        return function(a, b)
    a, b = run.operand(a), run.operand(b)
    if operation == "Mod" and isinstance(a, str):
        return text.made_by(run, operator.mod, a, b)
    for own, other, name in ((a, b, _NAMES[operation]), (b, a, f"r{_NAMES[operation]}")):
        if operation == "Mult" and isinstance(own, list | tuple | str) and _is_count(other):
            return _repeated(run, own, other)
        if (own is a or is_number(a)) and (method := special_method(own, name)):
            result = run.converted(method)(own, other)
            if result is not NotImplemented:
                return result
    if operation in ("Div", "FloorDiv", "Mod"):
        require_divisor(a, b)
    if isinstance(a, NumberOrScalar) or isinstance(b, NumberOrScalar):
        return combine(function, a, b)
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):  # It would make a list an array.
        a, b = (_as_array(run, x) if isinstance(x, list | tuple) else x for x in (a, b))
    return function(*_with_numbers(operation, a, b))


def unary(run: Run, operation: str, item: Any) -> Any:
    item = run.operand(item)
    if operation == "Invert" and isinstance(item, Symbol) and item.dtype == bool:
        raise UnsupportedError("~ of a Python bool is -1 or -2, and both are true; write `not`")
    if operation == "USub" and isinstance(item, NumberOrScalar):
        return combine(operator.sub, 0, item)
    method = special_method(item, _NAMES[operation])
    return run.converted(method)(item) if method else _FUNCTIONS[operation](item)


def compare(run: Run, operation: str, a: Any, b: Any) -> Any:
    if run.texts and operation not in ("Is", "IsNot"):
        text.require_known(run, a, b)
    if operation in _NAMES and {type(a), type(b)} in ({ListValue}, {ListValue, list}):
        raise UnsupportedError("a list whose length depends on the data cannot be ordered")
    if operation in ("Eq", "NotEq") and NumberOrScalar in (type(a), type(b)):
        return combine(_DECIDED_BY_PYTHON[operation], a, b)
    if operation in _DECIDED_BY_PYTHON:
        return _DECIDED_BY_PYTHON[operation](run.usable(a), run.usable(b))
    return binary(run, operation, a, b)


def update(run: Run, operation: str, old: Any, operand: Any) -> Any:
    """`old += operand`, and the like."""
    old, operand, name = run.operand(old), run.operand(operand), _NAMES[operation]
    if isinstance(old, np.ndarray) and (holds_values(run, operand) or is_written_in_body(run, old)):
        old = run.promote(old)
    if isinstance(old, Value) and not isinstance(old, ListValue):
        return old._update(binary(run, operation, old, as_operand(run, operand)))
    if isinstance(old, list) and (isinstance(operand, ListValue) or _is_count(operand)):
        run.substitute(old, longer := binary(run, operation, old, operand))
        return longer
    if not hasattr(old, f"__i{name}__"):
        return binary(run, operation, old, operand)
    if method := special_method(old, f"i{name}"):
        return run.converted(method)(old, operand)
    new = getattr(operator, f"__i{name}__")(old, operand)
    if isinstance(old, np.ndarray):
        run.mirrors.follow(old)
    return new


def update_item(
    run: Run, operation: str, holder: Any, index: Any, operand: Callable[[], Any]
) -> None:
    """`holder[index] += operand()`, and the like."""
    old, right = item_of(run, holder, index), operand()
    holder = run.operand(holder)
    is_array = isinstance(holder, Value | np.ndarray) and not isinstance(holder, ListValue)
    if is_array and (holds_values(run, old, right) or is_written_in_body(run, holder)):
        old = run.operand(old)  # The assignment makes the write, so it is made on a copy.
        old = run.mirror(run.draft, old) if isinstance(old, np.ndarray) else old
        old = old.copy()
    set_item(run, holder, index, update(run, operation, old, right))


def special_method(item: Any, name: str) -> FunctionType | None:
    """The method that Python would call for an operator, if it is a user's."""
    method = getattr(type(item), f"__{name}__", None)
    return method if type(method) is FunctionType and is_users(method) else None


def _contains(item: Any, container: Any) -> Any:
    is_set = isinstance(container, ValueSet)
    return container.has(item) if is_set else conditions.contains(item, container)


def _is_count(item: Any) -> bool:
    """Whether Python would repeat a list by it."""
    is_integer = isinstance(item, Value) and has_kind(item.type, "iub")
    return is_integer and item.ndim == 0 and not (item._form.value and not item._is_weak)


def _repeated(run: Run, items: Any, count: Value) -> Any:
    if count.const_value is not None:
        return items * int(count)
    try:
        if not isinstance(items, list) or not items:
            raise Mismatch(f"is a {type(items).__name__}" if items else "is empty")
        return as_list_value(run, items, []) * count
    except Mismatch as mismatch:
        raise UnsupportedError(
            f"what is repeated a number of times that depends on the data {mismatch}; use np.full"
        ) from None


def _as_array(run: Run, items: Any) -> Any:
    found = as_operand(run, items)
    return (
        Value(run.draft.constant(np.array(0)))._numpy(np.array, found)
        if holds_values(run, found)
        else items
    )


def _with_numbers(operation: str, a: Any, b: Any) -> tuple[Any, Any]:
    """Without promotion, operands in which a bool counts as 0 or 1, as in `count + (x > 0)`."""
    return (_counted(a, b), _counted(b, a)) if operation in ("Add", "Sub", "Mult") else (a, b)


def _counted(flag: Any, other: Any) -> Any:
    is_flag = isinstance(flag, Value) and not flag._is_weak and has_kind(flag.type, "b")
    if (
        not is_flag
        or flag._draft.tracing.promotes
        or not is_tensor(other)
        or isinstance(other, ListValue)
    ):
        return flag
    dtype = np.dtype(getattr(other, "dtype", type(other)))
    if dtype.kind == "b":
        return flag
    return (
        Symbol(flag.astype(np.int64)._slot, 1)
        if is_number(other) and not flag.ndim
        else flag.astype(dtype)
    )
