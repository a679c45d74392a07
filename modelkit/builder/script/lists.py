"""A list whose length depends on the data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from modelkit.builder.calls.append import apply, as_slot
from modelkit.builder.calls.bodies import Tracer
from modelkit.builder.numpy.joining import is_sequence
from modelkit.builder.symbols import Symbol
from modelkit.builder.value import Value
from modelkit.builder.writes import WATCHER, bases, share
from modelkit.errors import BuildTypeError, DataDependenceError
from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Slot
from modelkit.protos.types import TensorType


class ListValue(Value):
    """A sequence with a list's methods. NumPy's functions see it stacked, as they do a list."""

    __slots__ = ()

    def __init__(self, slot: Slot) -> None:
        super().__init__(slot)
        self._bases = self, object()  # The list itself, and the memory of its items.

    def append(self, item: Any) -> None:
        self._insert(item)

    def insert(self, position: Any, item: Any) -> None:
        size = length(self)
        is_first = type(position) is int and position == 0
        self._insert(item, 0 if is_first else np.maximum(np.minimum(size, position), -size))

    def extend(self, items: Any) -> None:
        if isinstance(items, Value):
            self._become(_extended(self, length(items), items.copy().__getitem__))
            share(self, self, *_memory(items))
        else:
            for item in items:
                self.append(item)

    def pop(self, position: Any = -1) -> Value:
        item: Value = self[position]
        del self[position]
        return item

    def clear(self) -> None:
        self._become(self._empty())

    def reverse(self) -> None:
        self._become(self[::-1])

    def copy(self) -> ListValue:
        copy = ListValue(self._slot)
        share(copy, copy, *_memory(self))
        return copy

    def sort(self, *args: Any, **keywords: Any) -> None:
        raise BuildTypeError(
            "a list whose length depends on the data has no sort, index, count or remove; "
            "make it an array with np.array"
        )

    index = count = remove = sort

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            item = Value(self._slot)[index]
            if getattr(item.type, "shape", None) != ():
                share(item, *_memory(self))
            return item
        positions = self._numpy(np.arange, length(self))[index]
        part = _extended(self._empty(), length(positions), lambda i: self[positions[i]])
        share(part, part, *_memory(self))
        return part

    def __setitem__(self, position: Any, item: Any) -> None:
        position = _one_position(position) % length(self)
        del self[position]
        self._insert(item, position)

    def __delitem__(self, position: Any) -> None:
        self._become(self.SequenceErase(_one_position(position)))

    def __iadd__(self, items: Any) -> Value:
        self.extend(items)
        return self

    def __add__(self, items: Any) -> Any:
        if not isinstance(items, list | ListValue):
            return stacked(self) + items
        return self.copy().__iadd__(items)

    def __radd__(self, items: Any) -> Any:
        if not isinstance(items, list):
            return items + stacked(self)
        joined = self.copy()
        for item in reversed(items):
            joined.insert(0, item)
        return joined

    def __mul__(self, times: Any) -> Any:
        raise BuildTypeError("a list whose length depends on the data cannot be repeated with *")

    def __iter__(self) -> Iterator[Value]:
        raise DataDependenceError(
            "the length of this list depends on the data, so it cannot be unpacked or passed to "
            "plain Python; use a for statement, an index, np.array or np.stack"
        )

    def __len__(self) -> int:
        return len([*self.__iter__()])

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return func(*(stacked(x) if isinstance(x, ListValue) else x for x in args), **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(getattr(ufunc, method), (), args, kwargs)

    def _become(self, sequence: Value) -> None:
        if watcher := WATCHER.get():
            lists = [base for base in self._bases if isinstance(base, ListValue)]
            watcher.forbid_aliases(lists, spared=[self])
        self._slot = sequence._slot

    def _insert(self, item: Any, *position: Any) -> None:
        tensor = Value(as_slot(self._draft, item, item_type(self).dtype))
        self._become(self.SequenceInsert(tensor, *position))
        share(self, self, *([item] if getattr(item, "ndim", 0) else []))

    def _empty(self) -> ListValue:
        return ListValue(apply(self._draft, "SequenceEmpty", dtype=item_type(self).dtype))


def item_type(sequence: Any) -> TensorType:
    return sequence.type.item  # type: ignore[no-any-return]


def length(item: Any) -> Any:
    if is_sequence(item):
        return Symbol(item.SequenceLength()._slot)
    return item.shape[0] if isinstance(item, Value) and item.ndim else len(item)


def stacked(sequence: Value) -> Value:
    """`np.array` of a list, which may be empty, though ConcatFromSequence needs an item."""
    draft, item = sequence._draft, item_type(sequence)
    if item.shape is None or not all(
        isinstance(size, int) or size in draft.size_sources for size in item.shape
    ):
        return sequence.ConcatFromSequence(axis=0, new_axis=1)
    padded = sequence.SequenceInsert(Value(zeros(draft, item.dtype, item.shape)))
    return padded.ConcatFromSequence(axis=0, new_axis=1)[:-1].copy()


def zeros(draft: Draft, dtype: Any, shape: Any) -> Slot:
    """A tensor of this type. An axis whose size no input gives is empty."""

    def measured(size: Any) -> Any:
        for source, axis in draft.size_sources.get(size, {}).items():
            return Value(source).shape[axis]
        return size if isinstance(size, int) else 0

    zero = draft.constant(np.full((), "" if dtype.hasobject else 0, dtype))
    return apply(draft, "Expand", zero, list(map(measured, shape))) if shape else zero


def _memory(items: Value) -> list[object]:
    return [base for base in bases(items) if not isinstance(base, ListValue)]


def _extended(start: Value, count: Any, item: Callable[[Any], Value]) -> ListValue:
    def body(iteration: Value, going: Value, items: Value) -> list[Value]:
        return [going, items.SequenceInsert(item(iteration))]

    draft = start._draft
    [slot] = draft.journal.attempt(Tracer(draft, Value).add_loop, count, None, [start], body)
    return ListValue(slot)


def _one_position(index: Any) -> Any:
    if isinstance(index, slice):
        raise BuildTypeError(
            "a slice of a list whose length depends on the data cannot be changed; make a new list"
        )
    return index
