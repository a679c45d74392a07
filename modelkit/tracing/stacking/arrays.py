"""An array to which each iteration assigns: one ScatterND after the loop makes all the writes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from modelkit.arrays.assignment import last_updates
from modelkit.arrays.core import node, sizes
from modelkit.arrays.logic import where
from modelkit.arrays.shapes import reshape
from modelkit.builder.symbols import COUNTED
from modelkit.builder.value import Value
from modelkit.graph import edit
from modelkit.graph.nodes import Node, Slot, in_order, is_in_graph
from modelkit.graph.queries import attributes_of, known_values, operand, producer, result, shape_of
from modelkit.infer.facts import Fact
from modelkit.ops import dims
from modelkit.tracing.stacking.states import (
    Changes,
    State,
    blank,
    changes_of,
    count_of,
    define,
    fits_in_memory,
    in_place_of,
    is_blank,
    is_call,
    is_small,
    is_stackable,
    stack_instead,
    states_of,
)


def assign_after_loops(loops: Sequence[Node]) -> None:
    # Those whose positions may repeat. They are mended last, as an outer loop may take one over.
    scatters: list[Node] = []
    for loop in filter(_is_bounded, loops):
        for state in reversed(states_of(loop)):
            # An index that is out of range must fail the run even if nothing reads the array.
            if state.result.uses and (changes := changes_of(state, "ScatterND", "Transpose")):
                _assign_after(state, changes, scatters)
    for scatter in filter(is_in_graph, scatters):
        with in_place_of(scatter):
            last = last_updates(*(Value(operand(scatter, i)) for i in range(3)))
        edit.link_one(scatter, 2, last._slot)


def _is_bounded(loop: Node) -> bool:
    """Otherwise an index that is out of range may be all that ends it."""
    count = count_of(loop)
    return loop.inputs[0] is not None and not (isinstance(count, int) and count > COUNTED)


def _assign_after(state: State, changes: Changes, scatters: list[Node]) -> None:
    loop, [chain, *others] = state.loop, changes.chains
    order = _order_of(chain)
    if order is None or any(_order_of(other) != order for other in others):
        return
    writes = [[step for step in each if step.op_type == "ScatterND"] for each in changes.chains]
    items = list(map(_as_one, writes))
    if len({tuple(slot.fact.type for slot in own) for own in items}) > 1 or not items[0]:
        return
    scatter, [_, update] = writes[0][-1], items[0]
    is_lone = len(writes[0]) == 1 and not (others or changes.may_skip)
    rows = _rows_of(state, scatter, order) if is_lone else None
    is_modest = rows or is_small(Value(update)._tensor_type) or fits_in_memory(state, update)
    if not is_modest or not _redirect_reads(state, changes, rows, update):
        return
    first = rows.first if rows and rows.step == 1 else None
    with in_place_of(loop):
        *places, updates = stack_instead(state, changes, items if first is None else [[update]])
    with in_place_of(scatter, loop):
        y = node("Transpose", state.start, perm=order) if order else Value(state.start)
        is_whole = first == 0 and updates.type == y.type and sizes(y)[0] is not None
        if is_whole and is_blank(state.start):
            y = updates
        else:
            places = places or [node("Range", first, updates.shape[0] + first, 1)[:, None]]
            y = node("ScatterND", y, *places, updates)
            if not (rows and rows.are_distinct) and y._slot.node:
                scatters.append(y._slot.node)
        define(state.result, node("Transpose", y, perm=np.argsort(order).tolist()) if order else y)


def _order_of(chain: list[Node]) -> list[int] | None:
    """How the axes are turned for some plain writes and then back, or [] if they are not."""
    is_turned = len(chain) > 2 and chain[0].op_type == chain[-1].op_type == "Transpose"
    writes = chain[1:-1] if is_turned else chain
    if any(step.op_type != "ScatterND" or step.attributes for step in writes):
        return None
    if not is_turned:
        return []
    there, back = (attributes_of(step).get("perm") for step in (chain[0], chain[-1]))
    is_undone = there and back and np.argsort(there.ints).tolist() == back.ints
    return list(there.ints) if there and is_undone else None


def _as_one(writes: list[Node]) -> list[Slot]:
    """The positions and the updates of some writes in a row, or [] if they cannot be stacked."""
    pairs = [[operand(write, 1), operand(write, 2)] for write in writes]
    if not all(is_stackable(x.fact.type, x.block.draft) for pair in pairs for x in pair):
        return []
    if len(writes) == 1:
        return pairs[0]
    if len({sizes(Value(places))[-1] for places, _ in pairs}) > 1:
        return []
    with in_place_of(writes[-1]):
        flat = []
        for places, updates in ([*map(Value, pair)] for pair in pairs):
            count, lead = math.prod(places.shape[:-1]), places.ndim - 1
            flat.append([reshape(x, [count, *x.shape[lead:]]) for x in (places, updates)])
        joined = [node("Concat", *parts, axis=0)._slot for parts in zip(*flat, strict=True)]
    return joined if all(is_stackable(x.fact.type, x.block.draft) for x in joined) else []


# A loop that goes from row to row may also read rows. A row is one place along any axis.

_Sum = Counter[Slot | None]
"""A number as the factors of some values. None stands for 1."""


class _Rows(NamedTuple):
    """Those that a loop writes, one in each iteration."""

    axis: int
    position: _Sum
    step: int
    first: int | None
    """The first position, if it is known, and they all count up from the front."""
    are_distinct: bool


def _rows_of(state: State, scatter: Node, order: list[int]) -> _Rows | None:
    row, body = producer(operand(scatter, 1), "Unsqueeze"), state.input.block
    if not row or shape_of(operand(row)) != () or order[1:] != sorted(order[1:]):
        return None
    position, trip = _sum_of(operand(row)), in_order(body.inputs)[0]
    terms = [slot for slot in position if slot and slot is not trip]
    if not (step := position[trip]) or not all(state.loop.block.sees(slot) for slot in terms):
        return None
    first, axis = position[None], order[0] if order else 0
    counts_up = step > 0 and first >= 0 and not terms
    # A negative position means a later one, which only a loop longer than the axis could reach.
    length = (shape_of(state.start) or [None] * (axis + 1))[axis]
    is_short = abs(step) == 1 and dims.at_most(count_of(state.loop), length)
    return _Rows(axis, position, step, first if counts_up else None, counts_up or is_short)


def _sum_of(number: Slot) -> _Sum:
    known, step = known_values(number), producer(number, "Add", "Sub", "Mul")
    if shape_of(number) == () and known and type(known[0]) is int:
        return _Sum({None: known[0]})
    if shape_of(number) == () and step:
        a, b = (_sum_of(operand(step, i)) for i in (0, 1))
        if step.op_type != "Mul":
            (a.update if step.op_type == "Add" else a.subtract)(b)
            return a
        for factor, other in ((a, b), (b, a)):
            if [*factor] == [None]:
                return _Sum({slot: times * factor[None] for slot, times in other.items()})
    return _Sum({number: 1})


def _redirect_reads(state: State, changes: Changes, rows: _Rows | None, update: Slot) -> bool:
    """Have what reads the array in the loop do without it. If any needs it, change nothing."""
    previous, current = list[Node](), list[Node]()
    for version, use in changes.reads:
        if version is state.input and is_call(use, "Shape", "Size"):
            continue
        if not rows or not is_call(use, "Gather") or (gap := _gap(use, rows)) is None:
            return False
        if version is state.output.slot and gap == 0:
            current.append(use)
        elif version is not state.input:
            return False
        elif gap == -rows.step:
            previous.append(use)
        elif not (rows.are_distinct if gap == 0 else gap > 0 and rows.first is not None):
            return False  # An earlier iteration may have written that row.
    for reader in current:
        edit.become(reader, "Identity", [update])
    if previous:
        _carry_row(state, update, previous)
    return True


def _gap(gather: Node, rows: _Rows) -> int | None:
    """How far the row that a node reads is after the one that its iteration writes."""
    axis, gap = attributes_of(gather).get("axis"), _sum_of(operand(gather, 1))
    gap.subtract(rows.position)
    is_fixed = not any(times for slot, times in gap.items() if slot)
    return gap[None] if is_fixed and (axis.i if axis else 0) == rows.axis else None


def _carry_row(state: State, row: Slot, readers: Sequence[Node]) -> None:
    """Have a loop carry the row that it wrote last, just after the array that it stands in for."""
    loop, body = state.loop, state.input.block
    draft, position = body.draft, loop.outputs.index(state.result)
    previous, last = Slot(body, Fact(row.fact.type)), Slot(loop.block, Fact(row.fact.type), loop)
    draft.names.generate(previous, "previous")
    draft.names.generate(last, "last")
    draft.journal.put(body.inputs, previous, body.inputs[state.input])
    output = draft.add_output(body, edit.identity(body, row))
    draft.journal.put(body.outputs, output, body.outputs[state.output])
    with in_place_of(loop):
        start = blank(row.fact.type, draft)
    edit.link(loop, [*loop.inputs[: 3 + position], start, *loop.inputs[3 + position :]])
    edit.set_outputs(loop, [*loop.outputs[: position + 1], last, *loop.outputs[position + 1 :]])
    for reader in readers:  # Each still reads the start, and so fails for a row that it lacks.
        with in_place_of(reader):
            is_first = Value(in_order(body.inputs)[0]) == 0
            at_start = Value(result(edit.copy_node(reader, reader.inputs)))
            define(result(reader), where(is_first, at_start, Value(previous)))
