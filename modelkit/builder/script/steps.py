"""Iterables as a Loop needs them: tensors, sequences, `range`, `enumerate`, `zip`, `reversed`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any

import numpy as np

from modelkit.builder.handles import find_draft
from modelkit.builder.script.items import item_of
from modelkit.builder.script.joining import as_number, is_tensor
from modelkit.builder.script.lists import length
from modelkit.builder.script.run import Run, usable
from modelkit.builder.value import Value
from modelkit.builder.writes import WATCHER
from modelkit.errors import BuildTypeError, DataDependenceError
from modelkit.graph.draft import Draft
from modelkit.protos.types import has_kind


class Steps:
    """A number of items, and the item for an iteration."""

    def __init__(
        self,
        count: Any,
        item: Callable[[Any], Any],
        draft: Draft | None,
        *parts: Steps,
        cell: CellType | None = None,
    ) -> None:
        self.count, self.item = count, item
        self.draft = draft
        """None if no value is involved, so that a loop over them is plain Python."""
        self.parts = parts
        """What an iterator, such as `zip`, is made from."""
        self.cells: list[CellType] = [cell] if cell else [c for p in parts for c in p.cells]
        """They hold what the items are read from, which the loop's body may write to."""

    def use_up(self) -> None:
        if self.parts and isinstance(run := WATCHER.get(), Run):
            run.use_up(self)
        for part in self.parts:
            part.use_up()

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.count, Value):
            raise DataDependenceError(
                "the number of items is not known until the model runs, so only a for statement "
                "or a list comprehension can go over them"
            )
        self.use_up()
        return map(self.item, range(self.count))


def as_steps(iterable: Any, draft: Draft | None = None) -> Steps | None:
    """The steps of an iterable on data or, given a `draft`, of a plain one that can be indexed."""
    if isinstance(iterable, Steps):
        return iterable
    if isinstance(iterable, Value):
        return _indexed(iterable, iterable._draft)
    if draft and isinstance(iterable, range):
        return _counted(iterable.start, iterable.stop, iterable.step, draft)
    is_list = isinstance(iterable, list | tuple) and all(map(is_tensor, iterable))
    if draft and (is_list or isinstance(iterable, np.ndarray)):
        return _indexed(iterable, draft)
    return None


def followed(iterable: Any) -> Any:
    """An array as steps, which follow it if the loop writes data to it and so makes it a value."""
    return _indexed(iterable, None) if type(iterable) is np.ndarray and iterable.ndim else iterable


def unrolled(iterable: Any) -> Any:
    """A plain iterator if the number of items is known, so that a comprehension gives a list."""
    steps = as_steps(iterable)
    if steps is None:
        return iterable
    return steps if isinstance(steps.count, Value) else iter(steps)


def range_(*bounds: Any) -> Steps:
    for bound in bounds:
        if isinstance(bound, Value) and not has_kind(bound.type, "iu"):
            raise BuildTypeError(f"range takes integers, not {bound._described}")
    numbers = list(map(_integer, bounds))
    start, stop, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    return _counted(start, stop, step, find_draft(bounds))


def enumerate_(iterable: Any, start: Any = 0) -> Any:
    steps = as_steps(iterable, find_draft([start]))
    if steps is None:
        return enumerate(iterable, start)
    first = _integer(start)
    number = _counted(first, first, 1, None).item
    return Steps(steps.count, lambda i: (number(i), steps.item(i)), steps.draft, steps)


def zip_(*iterables: Any, strict: bool = False) -> Any:
    draft = next((s.draft for s in map(as_steps, iterables) if s and s.draft), None)
    parts = [steps for iterable in iterables if (steps := as_steps(iterable, draft))]
    if len(parts) < len(iterables):
        return zip(*iterables, strict=strict)
    counts = [part.count for part in parts]
    if strict and len({count for count in counts if isinstance(count, int)}) > 1:
        raise ValueError("zip() arguments have different lengths")
    count = functools.reduce(np.minimum, counts) if find_draft(counts) else min(counts)
    return Steps(count, lambda i: tuple(part.item(i) for part in parts), draft, *parts)


def reversed_(iterable: Any) -> Any:
    steps = as_steps(iterable)
    if steps is None:
        return reversed(iterable)
    return Steps(steps.count, lambda i: steps.item(steps.count - 1 - i), steps.draft, steps)


def _indexed(holder: Any, draft: Draft | None) -> Steps:
    cell = CellType(holder)
    return Steps(length(holder), lambda i: item_of(usable(cell.cell_contents), i), draft, cell=cell)


def _counted(start: Any, stop: Any, step: Any, draft: Draft | None) -> Steps:
    is_from_zero, is_by_one = type(start) is int and start == 0, type(step) is int and step == 1
    if type(step) is int and step == 0:
        raise ValueError("range() arg 3 must not be zero")
    span = stop if is_from_zero else stop - start

    def item(iteration: Any) -> Any:
        offset = iteration if is_by_one else iteration * step
        return offset if is_from_zero else offset + start

    return Steps(span if is_by_one else -(-span // step), item, draft)


def _integer(number: Any) -> Any:
    return as_number(number, np.int64) if isinstance(number, Value) else operator.index(number)
