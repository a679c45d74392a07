"""Truth, and the comparisons and sets that Python would decide by asking a value."""

from __future__ import annotations

import enum
import operator
from collections.abc import Iterable, Iterator
from functools import reduce
from types import FunctionType
from typing import Any, NoReturn

import numpy as np

from modelkit.arrays.creation import is_sequence
from modelkit.builder import memory
from modelkit.builder.calls import guards
from modelkit.builder.calls.append import apply
from modelkit.builder.calls.bodies import as_condition
from modelkit.builder.handles import has_slot
from modelkit.builder.symbols import Symbol
from modelkit.builder.value import Value
from modelkit.errors import DataDependenceError, UnsupportedError
from modelkit.protos.types import OptionalType, has_kind
from modelkit.tracing import text
from modelkit.tracing.items import is_comparable
from modelkit.tracing.lists import as_tensor, length
from modelkit.tracing.places import Maybe, find, reaches
from modelkit.tracing.run import current_run
from modelkit.tracing.steps import Steps, count_of


def truth(item: Any) -> Any:
    """A bool, or a symbol of one bool if the data decides."""
    if type(item) is bool:
        return item
    if isinstance(item, Maybe):
        return all_of([item.is_set, truth(item.item)])
    if isinstance(item, Steps):
        return bool(item.parts) or truth(count_of(item))
    if not isinstance(item, Value):
        return bool(item)
    if is_sequence(item):
        return truth(length(item))
    if not has_kind(item.type, "b"):
        return truth(item != ("" if has_kind(item.type, "O") else 0))
    if (known := item.const_value) is not None:
        return bool(known)
    draft = item._draft
    condition = draft.journal.attempt(as_condition, draft, item, "a condition")
    answer = guards.decide(draft, condition)
    return Symbol(condition) if answer is None else answer


def negate(flag: Any) -> Any:
    if not isinstance(flag, Value):
        return not flag
    node = flag._slot.node
    is_negation = node and node.op_type == "Not"
    return Symbol(node.inputs[0] if is_negation else apply(flag._draft, "Not", flag._slot))  # type: ignore[union-attr, arg-type]


def any_of(flags: Iterable[Any]) -> Any:
    """Whether any of these bools and symbols is true. Only a bool ends the search."""
    values = []
    for flag in flags:
        if flag is True:
            return True
        if flag is not False:
            values.append(Value(flag._slot))
    return Symbol(reduce(operator.or_, values)._slot) if values else False


def all_of(flags: Iterable[Any]) -> Any:
    return negate(any_of(map(negate, flags)))


def is_equal(a: Any, b: Any) -> Any:
    """`a == b`. Python would compare the items of two tuples or lists by their truth."""
    for maybe, other in ((a, b), (b, a)):
        if isinstance(maybe, Maybe):
            if other is None:
                return negate(maybe.is_set)
            if np.ndim(maybe.item) == 0 and not isinstance(other, Maybe) and np.ndim(other) == 0:
                return all_of([maybe.is_set, truth(maybe.item == other)])
            return is_equal(current_run().operand(maybe), other)
        if is_sequence(maybe) and not isinstance(other, np.ndarray):
            raise UnsupportedError(
                "a list whose length depends on the data cannot be compared; use len or np.array"
            )
    if not _are_lists_of_values(a, b):
        return a == b
    pairs = zip(a, b, strict=False)
    return len(a) == len(b) and all_of(x is y or truth(is_equal(x, y)) for x, y in pairs)


def is_unequal(a: Any, b: Any) -> Any:
    is_special = isinstance(a, Maybe) or isinstance(b, Maybe) or is_sequence(a) or is_sequence(b)
    if not is_special and not _are_lists_of_values(a, b):
        return a != b
    equal = is_equal(a, b)
    return ~equal if getattr(equal, "ndim", 0) else negate(equal)


def _are_lists_of_values(a: Any, b: Any) -> bool:
    are_alike = any(isinstance(a, kind) and isinstance(b, kind) for kind in (tuple, list))
    return are_alike and _holds_values(a, b)


def _holds_values(*items: Any) -> bool:
    return reaches(Value | Maybe, items, in_objects=False)


def contains(item: Any, container: Any) -> Any:
    if isinstance(container, Steps):
        if container.parts:
            raise UnsupportedError("`in` cannot search an iterator over data; use a for statement")
        draft = current_run().draft
        positions = Value(apply(draft, "Range", 0, container.count, 1))
        container = draft.lower(container.item, positions)
    if is_sequence(container):
        container = as_tensor(container)
    if isinstance(container, Value) or (isinstance(container, np.ndarray) and _holds_values(item)):
        return truth(np.any(np.equal(container, item)))
    is_searched = isinstance(container, list | tuple) and _holds_values(container)
    if not is_searched and not _holds_values(item):
        return item in container
    if type(method := getattr(type(container), "__contains__", None)) is FunctionType:
        return truth(current_run().converted(method)(container, item))
    if isinstance(container, str | bytes):
        raise UnsupportedError("`in` cannot search a string for a value; compare it with ==")
    if isinstance(item, Value) and item.ndim == 0 and not is_searched:
        if isinstance(container, range) and container.step == 1 and has_kind(item.type, "iu"):
            return all_of([truth(item >= container.start), truth(item < container.stop)])
        container = [other for other in container if is_comparable(item, other)]
        if len(container) > 2:
            return truth(np.isin(np.asarray(item, like=item), np.array(container)))
    return any_of(other is item or truth(is_equal(item, other)) for other in container)


def is_same(a: Any, b: Any) -> Any:
    """`a is b`."""
    if a is b:
        return True
    for item, other in ((a, b), (b, a)):
        if isinstance(item, Maybe):
            return (
                negate(item.is_set)
                if other is None
                else is_same(current_run().operand(item), other)
            )
        if isinstance(item, Symbol) and type(other) is bool and item.dtype == bool:
            return truth(item if other else negate(item))
        if isinstance(item, Symbol) and isinstance(other, Symbol | enum.IntEnum | enum.IntFlag):
            raise DataDependenceError("`is` cannot compare numbers that the data gives; use ==")
        if other is None and isinstance(item, Value) and isinstance(item.type, OptionalType):
            has_element = apply(item._draft, "OptionalHasElement", item)
            return negate(truth(Value(has_element)))
    are_roots = all(has_slot(x) and x._root is x and x._sharing for x in (a, b))
    if are_roots and memory.may_share(a, b):
        raise DataDependenceError("whether these two are the same array depends on the data")
    return False


# Sets of sizes and scalars, as in `len({x.shape for x in arrays}) == 1`.


class ValueSet:
    """It has a length, and can be searched. Its members are known only if no two may be equal."""

    _is_followed = True

    def __init__(self, candidates: list[Any]) -> None:
        self.members: list[tuple[Any, Any]] = []
        """Each with whether it differs from all before it."""
        for item in candidates:
            if (is_new := negate(self.has(item))) is not False:
                self.members.append((item, is_new))

    def has(self, item: Any) -> Any:
        return any_of(item is other or truth(is_equal(item, other)) for other, _ in self.members)

    def count(self) -> Any:
        return sum(is_new for _, is_new in self.members)

    def pop(self) -> Any:
        return self.members.pop()[0] if truth(self.count() == 1) is True else self._refuse()

    def __bool__(self) -> bool:
        return bool(self.members)

    def __iter__(self) -> Iterator[Any]:
        return iter([self.members[0][0]]) if truth(self.count() == 1) is True else self._refuse()

    def _refuse(self, *_: Any) -> NoReturn:
        raise DataDependenceError(
            "the members of this set are not known until the model runs, so only `len` and `in` "
            "work on it; use np.unique"
        )

    add = update = remove = discard = union = intersection = difference = issubset = _refuse
    __eq__ = __hash__ = __or__ = __and__ = __sub__ = __le__ = __ge__ = _refuse
    __ror__ = __rand__ = __rsub__ = __len__ = __contains__ = _refuse


def as_set(kind: Any, items: Iterable[Any] = ()) -> Any:
    """`set(items)` or `frozenset(items)`."""
    listed = list(items)
    text.require_known(current_run(), *listed)
    values = list(find(Value, listed, in_objects=False))
    return ValueSet(listed) if values and not any(value.ndim for value in values) else kind(listed)
