"""A list whose length depends on the data."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from modelkit.arrays.creation import is_sequence
from modelkit.builder import memory
from modelkit.builder.calls import guards
from modelkit.builder.calls.append import apply, as_slot
from modelkit.builder.handles import has_slot
from modelkit.builder.symbols import COUNTED, Symbol
from modelkit.builder.value import Value, call_numpy
from modelkit.errors import BuildTypeError, DataDependenceError, UnsupportedError
from modelkit.graph.draft import Draft
from modelkit.graph.journal import users_line
from modelkit.graph.nodes import Slot
from modelkit.infer.facts import Fact
from modelkit.protos.types import TensorType
from modelkit.tracing.places import Snapshot
from modelkit.tracing.run import current_run
from modelkit.tracing.stacking import add_loop


class Packed(enum.Flag):
    """The items that a sequence cannot hold as the Python's list does."""

    NONE = 0
    NUMBERS = enum.auto()
    """Python's numbers among scalars, so that NumPy would widen them all."""
    ROWS = enum.auto()
    """Lists or tuples of scalars. Each is held as the vector that NumPy would make of it."""


class ListValue(Value):
    """A sequence with a list's methods. NumPy's functions see it stacked, as they do a list."""

    __slots__ = ("holds_numbers", "packed")

    def __init__(
        self, slot: Slot, holds_numbers: bool = False, packed: Packed = Packed.NONE
    ) -> None:
        super().__init__(slot)
        self.holds_numbers = holds_numbers
        """Whether its items are Python's numbers."""
        self.packed = packed
        memory.hold(self, [memory.Buffer(is_list=True)])

    def append(self, item: Any) -> None:
        self._insert(item)

    def insert(self, position: Any, item: Any) -> None:
        size = length(self)
        is_first = type(position) is int and position == 0
        self._insert(item, 0 if is_first else np.clip(position, -size, size))

    def extend(self, items: Any) -> None:
        if isinstance(items, Value):
            self._become(_extended(self, length(items), _items_of(items)))
            memory.hold(self, _item_buffers(items))
            if isinstance(items, ListValue) and not self.holds_numbers:
                self.packed |= Packed.NUMBERS if items.holds_numbers else items.packed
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
        copy = ListValue(self._slot, self.holds_numbers, self.packed)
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
        _require_no_rows(self)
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
        given = as_vector(item) if is_row(item) else item
        tensor = Value(as_slot(self._draft, given, item_type(self).dtype))
        self._become(self.SequenceInsert(tensor, *position))
        if not self.holds_numbers:
            self.packed |= packing(item)
        if isinstance(item, np.ndarray) and (watcher := memory.WATCHER.get()):
            item = watcher.mirror(self._draft, item)
        memory.hold(self, memory.buffers([item] if isinstance(item, Value) else []))

    def _empty(self) -> ListValue:
        empty = apply(self._draft, "SequenceEmpty", dtype=item_type(self).dtype)
        return ListValue(empty, self.holds_numbers, self.packed)


def item_type(sequence: Any) -> TensorType:
    return sequence.type.item  # type: ignore[no-any-return]


def packing(item: Any) -> Packed:
    is_number = type(item) in (int, float) or (isinstance(item, Symbol) and item.dtype != bool)
    return Packed.NUMBERS if is_number else Packed.ROWS if is_row(item) else Packed.NONE


def is_row(item: Any) -> bool:
    return type(item) in (list, tuple) and bool(item) and all(map(_is_scalar, item))


def _is_scalar(item: Any) -> bool:
    if has_slot(item):
        return getattr(item._fact.type, "shape", None) == () and not memory.is_mutable(item)
    return isinstance(item, int | float | np.floating | np.integer | np.bool_)


def as_vector(row: Any) -> Value:
    """A row as a sequence holds it. A later change to the row would be lost, so it is refused."""
    run = current_run()
    reason = "a list is changed after it was put in one whose length depends on the data"
    run.frozen.append((Snapshot([("row", row)]), f"{reason}; append a copy", users_line()))
    with run.draft.promoting():
        return call_numpy(run.draft, np.array, [row], {})  # type: ignore[no-any-return]


def _require_no_rows(sequence: Value) -> None:
    if Packed.ROWS in getattr(sequence, "packed", Packed.NONE):
        raise UnsupportedError(
            "a list of lists or tuples whose length depends on the data cannot be read; make it "
            "an array with np.array, or append arrays"
        )


def length(item: Any) -> Any:
    if is_sequence(item) and item._fact.values == ():
        return 0
    if is_sequence(item):
        return Symbol(apply(item._draft, "SequenceLength", item), COUNTED // 2**16)
    return item.shape[0] if isinstance(item, Value) and item.ndim else len(item)


def stacked(sequence: Value) -> Value:
    """`np.array` of a list."""
    items = _joined(sequence)
    has_numbers = Packed.NUMBERS in getattr(sequence, "packed", Packed.NONE)
    if has_numbers and (items._draft.tracing.promotes or items.dtype.kind in "iu"):
        return items.astype(np.result_type(items.dtype, np.int64))
    return items


def as_tensor(sequence: Value) -> Value:
    """The items of a list, as Python's own functions see them."""
    _require_no_rows(sequence)
    return _joined(sequence)


def _joined(sequence: Value) -> Value:
    """It may be empty, though ConcatFromSequence needs an item."""
    draft, item = sequence._draft, item_type(sequence)
    if item.shape is None or not all(
        isinstance(size, int) or size in draft.size_sources for size in item.shape
    ):
        return along_new_axis(sequence, 0)
    padded = sequence.SequenceInsert(Value(zeros(draft, item.dtype, item.shape)))
    return padded.ConcatFromSequence(axis=0, new_axis=1)[:-1].copy()


def along_new_axis(sequence: Value, axis: Any) -> Value:
    """onnxruntime passes over an empty item whatever its shape, and leaves its place unset."""
    result, shape = sequence.ConcatFromSequence(axis=axis, new_axis=1), item_type(sequence).shape
    if shape and None in shape:
        is_full = result.Size() == sequence.ConcatFromSequence(axis=shape.index(None)).Size()
        guards.require(sequence._draft, is_full, ValueError, "the items must have one shape")
    return result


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


def _items_of(items: Value) -> Callable[[Any], Any]:
    return (Value(items._slot) if is_sequence(items) else items.copy()).__getitem__


def _item_buffers(items: Value) -> list[memory.Buffer]:
    return [buffer for buffer in memory.buffers([items]) if not buffer.is_list]


def _extended(start: ListValue, count: Any, item: Callable[[Any], Value]) -> ListValue:
    def body(iteration: Value, going: Value, items: Value) -> list[Value]:
        made = as_slot(draft, item(Symbol(iteration._slot, COUNTED)), item_type(start).dtype)
        return [going, items.SequenceInsert(Value(made))]

    draft = start._draft
    [slot] = draft.journal.attempt(add_loop, draft, count, None, [start], body)
    return ListValue(slot, start.holds_numbers, start.packed)


def _one_position(index: Any) -> Any:
    if isinstance(index, slice):
        raise BuildTypeError(
            "a slice of a list whose length depends on the data cannot be changed; make a new list"
        )
    return index
