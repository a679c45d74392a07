"""Iterables as a Loop needs them: tensors, sequences, `range`, `enumerate`, `zip`, `reversed`."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any, NoReturn

import numpy as np

from modelkit.builder.calls import guards
from modelkit.builder.symbols import calculate
from modelkit.builder.value import Value, call_numpy
from modelkit.errors import BuildTypeError, DataDependenceError, UnsupportedError
from modelkit.protos.types import has_kind
from modelkit.tracing.items import item_of
from modelkit.tracing.joining import is_tensor
from modelkit.tracing.lists import length
from modelkit.tracing.numbers import as_number
from modelkit.tracing.run import current_run


class Steps:
    """A number of items, and the item for an iteration."""

    _is_followed = True

    def __init__(
        self, count: Any, item: Callable[[Any], Any], *parts: Steps, cell: CellType | None = None
    ) -> None:
        self.count, self.item = count, item
        self.parts = parts
        """What an iterator, such as `zip`, is made from."""
        self.cells: list[CellType] = [cell] if cell else [c for p in parts for c in p.cells]
        """They hold what the items are read from, which the loop's body may write to."""

    @property
    def has_values(self) -> bool:
        return any(isinstance(cell.cell_contents, Value) for cell in self.cells)

    def after(self, done: int) -> Steps:
        """The steps that remain."""
        rest = Steps(self.count - done, lambda i: self.item(i + done))
        rest.cells = self.cells
        return rest

    def use_up(self) -> None:
        if self.parts:
            current_run().use_up(self)
        for part in self.parts:
            part.use_up()

    def __getitem__(self, index: Any) -> NoReturn:
        raise UnsupportedError("a range that depends on the data cannot be indexed; use np.arange")

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.count, Value):
            raise DataDependenceError(
                "the number of items is not known until the model runs, so only a for statement "
                "or a list comprehension can go over them"
            )
        self.use_up()
        return map(self.item, range(self.count))


def as_steps(iterable: Any, takes_plain: bool = False) -> Steps | None:
    """The steps of an iterable on data or, if it `takes_plain`, of one that can be indexed."""
    if isinstance(iterable, Steps):
        return iterable
    if takes_plain and isinstance(iterable, range):
        return _counted(iterable.start, iterable.stop, iterable.step)
    is_list = takes_plain and isinstance(iterable, list | tuple) and all(map(is_tensor, iterable))
    is_indexed = is_list or isinstance(iterable, Value | np.ndarray if takes_plain else Value)
    return _indexed(iterable) if is_indexed else None


def followed(iterable: Any) -> Any:
    """An array as steps, which follow it if the loop writes data to it and so makes it a value."""
    return _indexed(iterable) if type(iterable) is np.ndarray and iterable.ndim else iterable


def range_(*bounds: Any) -> Any:
    for bound in bounds:
        if isinstance(bound, Value) and not has_kind(bound.type, "iub"):
            raise BuildTypeError(f"range takes integers, not {bound._described}")
    numbers = list(map(as_index, bounds))
    start, stop, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    is_plain = not any(isinstance(number, Value) for number in numbers)
    return range(*numbers) if is_plain else _counted(start, stop, step)


def enumerate_(iterable: Any, start: Any = 0) -> Any:
    steps = as_steps(iterable) if _needs_steps([iterable]) else None
    if steps is None and isinstance(start, Value):
        return ((start + i, item) for i, item in enumerate(iterable))
    if steps is None:
        return enumerate(iterable, start)
    first = as_index(start)
    return Steps(steps.count, lambda i: (i + first, steps.item(i)), steps)


def zip_(*iterables: Any, strict: bool = False) -> Any:
    wanted = _needs_steps(iterables)
    parts = [steps for iterable in iterables if wanted and (steps := as_steps(iterable, True))]
    if len(parts) < len(iterables) or not parts:
        return zip(*iterables, strict=strict)
    counts = [count_of(part) for part in parts]
    for count in counts[1:] if strict else ():
        reason = "zip() arguments have different lengths"
        guards.require(current_run().draft, count == counts[0], ValueError, reason)
    shortest = counts[0] if strict else functools.reduce(_smaller, counts)
    return Steps(shortest, lambda i: tuple(part.item(i) for part in parts), *parts)


def reversed_(iterable: Any) -> Any:
    if isinstance(iterable, range):
        return _used_once(as_steps(iterable[::-1], True))
    steps = as_steps(iterable)
    if steps is None:
        return reversed(iterable)
    return Steps(steps.count, lambda i: steps.item(steps.count - 1 - i), steps)


def mapped(function: Any, *iterables: Any) -> Any:
    """`map`, with a function that the tracer runs."""
    rows = zip_(*iterables) if _needs_steps(iterables) else None
    if not isinstance(rows, Steps) or not isinstance(rows.count, Value):
        return map(function, *iterables)
    return Steps(rows.count, lambda i: function(*rows.item(i)), rows)


def grid(function: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`np.ndindex`, or `itertools.product` of ranges, as steps. Any other function is called."""
    if function is np.ndindex and not kwargs:
        return call_numpy(current_run().draft, function, args, {})
    are_ranges = all(isinstance(x, range | Steps) and not getattr(x, "parts", ()) for x in args)
    if function is not itertools.product or not are_ranges or not kwargs.keys() <= {"repeat"}:
        return call(*args, **kwargs)
    axes: list[Any] = [as_steps(arg, True) for arg in args] * kwargs.get("repeat", 1)
    positions = grid(np.ndindex, call, tuple(map(count_of, axes)))
    return Steps(
        positions.count,
        lambda i: tuple(axis.item(at) for axis, at in zip(axes, positions.item(i), strict=True)),
    )


def count_of(steps: Steps) -> Any:
    """The number of items. That of a range may be negative until it is asked for."""
    is_symbol = isinstance(steps.count, Value)
    return calculate(np.maximum, steps.count, 0) if is_symbol else max(steps.count, 0)


def as_index(number: Any) -> Any:
    return as_number(number, np.int64) if isinstance(number, Value) else operator.index(number)


def _needs_steps(iterables: Any) -> bool:
    return any(isinstance(iterable, Steps | Value) for iterable in iterables)


def _used_once(steps: Any) -> Steps:
    return Steps(steps.count, steps.item, steps)


def _smaller(a: Any, b: Any) -> Any:
    return (
        calculate(np.minimum, a, b) if isinstance(a, Value) or isinstance(b, Value) else min(a, b)
    )


def _indexed(holder: Any) -> Steps:
    cell, run = CellType(holder), current_run()
    return Steps(
        length(holder), lambda i: item_of(run, run.operand(cell.cell_contents), i), cell=cell
    )


def _counted(start: Any, stop: Any, step: Any) -> Steps:
    guards.require(current_run().draft, step != 0, ValueError, "range() arg 3 must not be zero")
    is_downwards = type(step) is int and step < 0
    low, high, stride = (stop, start, -step) if is_downwards else (start, stop, step)
    span = high if type(low) is int and low == 0 else high - low
    count = span if type(stride) is int and stride == 1 else -(-span // stride)
    return Steps(count, lambda i: _item_of_range(start, step, i))


def _item_of_range(start: Any, step: Any, iteration: Any) -> Any:
    """It lies between two 64-bit bounds, so it needs no guard against overflow."""
    if not any(isinstance(number, Value) for number in (start, step, iteration)):
        return start + iteration * step
    return current_run().draft.lower(lambda: start + iteration * step)
