"""A list whose length depends on the data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from modelkit.builder import memory
from modelkit.builder.calls import guards
from modelkit.builder.calls.append import apply, as_slot
from modelkit.builder.calls.bodies import Tracer
from modelkit.builder.numpy.joining import is_sequence
from modelkit.builder.symbols import COUNTED, Symbol
from modelkit.builder.value import Value
from modelkit.errors import BuildTypeError, DataDependenceError, UnsupportedError
from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Slot
from modelkit.infer.facts import Fact
from modelkit.protos.types import TensorType


class ListValue(Value):
    """A sequence with a list's methods. NumPy's functions see it stacked, as they do a list."""

    __slots__ = ("holds_numbers", "is_mixed")

    def __init__(self, slot: Slot, holds_numbers: bool = False, is_mixed: bool = False) -> None:
        super().__init__(slot)
        self.holds_numbers = holds_numbers
        """Whether its items are Python's numbers."""
        self.is_mixed = is_mixed
        """Whether it has such numbers among scalars, so that NumPy would widen them all."""
        memory.hold(self, [memory.Buffer(is_list=True)])

    def append(self, item: Any) -> None:
        self._insert(item)

    def insert(self, position: Any, item: Any) -> None:
        size = length(self)
        is_first = type(position) is int and position == 0
        self._insert(item, 0 if is_first else np.clip(position, -size, size))

    def extend(self, items: Any) -> None:
        if isinstance(items, Value):
            self._become(_extended(self, length(items), items.copy().__getitem__))
            memory.hold(self, _item_buffers(items))
            has_numbers = isinstance(items, ListValue) and (items.holds_numbers or items.is_mixed)
            self.is_mixed |= has_numbers and not self.holds_numbers
        else:
            for item in items:
                self.append(item)

    def pop(self, position: Any = -1) -> Value:
        guards.require(self._draft, length(self) > 0, IndexError, "pop from empty list")
        item: Value = self[position]
        del self[position]
        return item

    def clear(self) -> None:
        self._become(self._empty())

    def reverse(self) -> None:
        self._become(self[::-1])

    def copy(self, order: str = "C") -> ListValue:
        copy = ListValue(self._slot, self.holds_numbers, self.is_mixed)
        memory.hold(copy, _item_buffers(self))
        return copy

    def sort(self, *args: Any, **keywords: Any) -> None:
        raise BuildTypeError(
            "a list whose length depends on the data has no sort, count or remove; "
            "make it an array with np.array"
        )

    count = remove = sort

    def index(self, item: Any) -> Any:
        raise BuildTypeError("only traced code can search a list whose length depends on the data")

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            item = Value(self._slot)[index]
            if memory.is_mutable(item):
                memory.hold(item, _item_buffers(self))
            return Symbol(item._slot) if self.holds_numbers else item
        positions = self._numpy(np.arange, length(self))[index]
        part = _extended(self._empty(), length(positions), lambda i: self[positions[i]])
        memory.hold(part, _item_buffers(self))
        return part

    def __setitem__(self, position: Any, item: Any) -> None:
        size = length(self)
        del self[position]
        self._insert(item, position % size)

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
        size, count = length(self), Symbol(as_slot(self._draft, times, np.dtype(np.int64)))
        result = _extended(self._empty(), size * count, lambda i: self[i % size])
        if buffers := _item_buffers(self) if item_type(self).shape != () else ():
            memory.hold(result, buffers)
        return result

    __rmul__ = __mul__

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
        memory.overwrite(self, sequence._slot, is_list=True)

    def _insert(self, item: Any, *position: Any) -> None:
        tensor = Value(as_slot(self._draft, item, item_type(self).dtype))
        self._become(self.SequenceInsert(tensor, *position))
        self.is_mixed |= not self.holds_numbers and widens(item)
        if isinstance(item, np.ndarray) and (watcher := memory.WATCHER.get()):
            item = watcher.mirror(self._draft, item)
        memory.hold(self, memory.buffers([item] if isinstance(item, Value) else []))

    def _empty(self) -> ListValue:
        empty = apply(self._draft, "SequenceEmpty", dtype=item_type(self).dtype)
        return ListValue(empty, self.holds_numbers, self.is_mixed)


def item_type(sequence: Any) -> TensorType:
    return sequence.type.item  # type: ignore[no-any-return]


def widens(item: Any) -> bool:
    """Whether it is a number that makes 64 bits of a list of scalars."""
    return type(item) in (int, float) or (isinstance(item, Symbol) and item.dtype != bool)


def length(item: Any) -> Any:
    if is_sequence(item) and item._fact.values == ():
        return 0
    if is_sequence(item):
        return Symbol(apply(item._draft, "SequenceLength", item), COUNTED // 2**16)
    return item.shape[0] if isinstance(item, Value) and item.ndim else len(item)


def stacked(sequence: Value) -> Value:
    """`np.array` of a list."""
    items = as_tensor(sequence)
    if getattr(sequence, "is_mixed", False) and (items._draft.promotes or items.dtype.kind in "iu"):
        return items.astype(np.result_type(items.dtype, np.int64))
    return items


def as_tensor(sequence: Value) -> Value:
    """The items of a list, which may be empty, though ConcatFromSequence needs one."""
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


def collected(draft: Draft, count: Any, item: Callable[[Any], Any]) -> ListValue:
    """The list of `item(i)` for each `i` below a count."""
    with draft.journal.attempting():  # The first item is made only to learn its type.
        mark = draft.journal.mark()
        unknown = apply(draft, "Abs", count)
        unknown.fact = Fact(unknown.fact.type)
        first = item(Symbol(unknown, COUNTED))
        if not isinstance(first, Value) or first._has_parts or is_sequence(first):
            raise UnsupportedError(
                "a list whose length depends on the data holds tensors or numbers; use one list "
                "for each field"
            )
        dtype, is_number = first.dtype, first._is_weak
        draft.journal.undo(mark)
    return _extended(ListValue(apply(draft, "SequenceEmpty", dtype=dtype), is_number), count, item)


def _item_buffers(items: Value) -> list[memory.Buffer]:
    return [buffer for buffer in memory.buffers([items]) if not buffer.is_list]


def _extended(start: ListValue, count: Any, item: Callable[[Any], Value]) -> ListValue:
    def body(iteration: Value, going: Value, items: Value) -> list[Value]:
        made = as_slot(draft, item(Symbol(iteration._slot, COUNTED)), item_type(start).dtype)
        return [going, items.SequenceInsert(Value(made))]

    draft = start._draft
    [slot] = draft.journal.attempt(Tracer(draft, Value).add_loop, count, None, [start], body)
    return ListValue(slot, start.holds_numbers, start.is_mixed)


def _one_position(index: Any) -> Any:
    if isinstance(index, slice):
        raise BuildTypeError(
            "a slice of a list whose length depends on the data cannot be changed; make a new list"
        )
    return index
