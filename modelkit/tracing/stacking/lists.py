"""A list of like items as a tensor. One list is all the slots that its sequence goes through."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from modelkit.arrays.core import node
from modelkit.arrays.creation import positions
from modelkit.arrays.shapes import moveaxis, reshape
from modelkit.builder.symbols import COUNTED, Symbol
from modelkit.builder.value import Value
from modelkit.graph import edit
from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Node, Output, Slot
from modelkit.graph.queries import (
    attributes_of,
    known_values,
    operand,
    passed_out,
    producer,
    result,
)
from modelkit.protos.types import SequenceType, TensorType
from modelkit.tracing.stacking.states import (
    Changes,
    State,
    Use,
    blank,
    changes_of,
    define,
    fits_in_memory,
    in_place_of,
    is_blank,
    is_call,
    is_small,
    is_stackable,
    stack_instead,
    stacked,
    states_of,
    uses_of,
)

_SPLIT_TYPES = ("bool", "int32", "int64", "float16", "float32", "float64")
"""Those for which onnxruntime has SplitToSequence."""

_CARRIERS = ("Identity", "If", "Loop")
_MAKERS = ("SequenceEmpty", "SequenceConstruct", "SequenceInsert", "SequenceErase")
_READERS = ("ConcatFromSequence", "SequenceAt", "SequenceLength")


def hold_as_tensors(draft: Draft, loops: Sequence[Node]) -> None:
    carried = {state.result for loop in loops for state in states_of(loop)}
    for slots in _lists(draft):
        if not carried.isdisjoint(slots):
            _hold_as_tensor(slots)


def _lists(draft: Draft) -> Iterator[list[Slot]]:
    links: defaultdict[Slot, list[Slot]] = defaultdict(list)
    for a, b in (pair for each in draft.root.all_nodes() for pair in _passed(each)):
        if isinstance(a.fact.type, SequenceType) and isinstance(b.fact.type, SequenceType):
            links[a].append(b)
            links[b].append(a)
    while links:
        found = [next(iter(links))]
        for slot in found:  # It grows on the way.
            found += links.pop(slot, ())
        yield list(dict.fromkeys(found))


def _passed(through: Node) -> Iterable[tuple[Slot, Slot]]:
    if is_call(through, "Loop"):
        states = states_of(through)
        return ((s.result, slot) for s in states for slot in (s.start, s.input, s.output.slot))
    if is_call(through, "If"):
        return (pair for body in through.bodies for pair in passed_out(through, body))
    is_link = is_call(through, "Identity", "SequenceInsert", "SequenceErase")
    return [(operand(through), result(through))] if is_link else ()


def _hold_as_tensor(slots: list[Slot]) -> None:
    draft, own = slots[0].block.draft, set(slots)
    makers = [slot.node or slot.block.owner for slot in slots]
    if not all(maker and is_call(maker, *_MAKERS, *_CARRIERS) for maker in makers):
        return
    bodies = {slot.block for slot in slots} - {draft.root}
    if any(slot.label for slot in slots) or any(body.header or body.rest for body in bodies):
        return  # A user or an opened model may have declared it a sequence.
    steps = [maker for maker in makers if maker and maker.op_type in _MAKERS]
    types = {item.fact.type for step in steps for item in _items_in(step)}
    if len(types) != 1 or not is_stackable(item := types.pop(), draft):
        return
    loops = dict.fromkeys(maker for maker in makers if maker and maker.op_type == "Loop")
    states = (state for loop in loops for state in states_of(loop) if state.result in own)
    appends = [(state, found) for state in states if (found := _appends_of(state))]
    stacking = {step for _, changes in appends for [step] in changes.chains}
    is_copied = any(step.block.owner and _items_in(step) for step in steps if step not in stacking)
    others = [(slot, use) for slot in slots for use in uses_of(slot) if not _takes_tensor(use)]
    if (is_copied and not is_small(item)) or (others and item.dtype.name not in _SPLIT_TYPES):
        return
    for slot in slots:
        draft.journal.set(slot, "fact", stacked(item))
    for slot, use in others:
        _read_as_sequence(slot, use)
    for earlier, changes in appends:  # Another may have given it a new start.
        [state] = [now for now in states_of(earlier.loop) if now.result is earlier.result]
        with in_place_of(state.loop):
            [new] = stack_instead(state, changes, [_items_in(step) for [step] in changes.chains])
            is_whole = producer(state.start, "SequenceEmpty")
            define(state.result, new if is_whole else node("Concat", state.start, new, axis=0))
    readers = [use for slot in slots for use in uses_of(slot) if is_call(use, *_READERS)]
    for step in (*readers, *steps):
        if step.is_alive:
            with in_place_of(step):
                _join(step) if step.op_type == "ConcatFromSequence" else _rewrite(step, item)


def _items_in(step: Node) -> list[Slot]:
    given = {"SequenceInsert": step.inputs[1:2], "SequenceConstruct": step.inputs}
    return [*filter(None, given.get(step.op_type, ()))]


def _appends_of(state: State) -> Changes | None:
    """What an iteration does with a list, if that is to append at most once."""
    changes = changes_of(state, "SequenceInsert")
    if not changes or changes.reads or any(c[1:] or c[0].inputs[2:] for c in changes.chains):
        return None
    item = operand(changes.chains[0][0], 1)
    return changes if not changes.may_skip or fits_in_memory(state, item) else None


def _takes_tensor(use: Use) -> bool:
    reader = use.block.owner if isinstance(use, Output) else use
    return reader is not None and is_call(reader, *_CARRIERS, *_MAKERS, *_READERS)


def _read_as_sequence(slot: Slot, use: Use) -> None:
    with use.block.draft.inside(use.block):
        sequence = node("SplitToSequence", slot, keepdims=0)._slot
    if isinstance(use, Node):
        edit.link(use, [sequence if given is slot else given for given in use.inputs])
    else:
        edit.set_output(use, sequence)


def _rewrite(step: Node, item: TensorType) -> None:
    """Do to a tensor what a node does to a sequence."""
    call: list[Any] = [step.op_type, *(Value(slot) for slot in step.inputs if slot)]
    match call:
        case ["SequenceConstruct", *items]:
            new = node("Concat", *(each[None] for each in items), axis=0)
        case "SequenceInsert", items, last:
            new = node("Concat", items, last[None], axis=0)
        case "SequenceInsert", items, middle, position:
            at = Symbol(position._slot)
            new = node("Concat", items[:at], middle[None], items[at:], axis=0)
        case "SequenceErase", items, *position:
            at = Symbol(positions(items.shape[0])[position[0] if position else -1]._slot, COUNTED)
            new = node("Concat", items[:at], items[at + 1 :], axis=0)
        case "SequenceAt", items, position:
            new = node("Gather", items, position)
        case "SequenceLength", items:
            new = node("Gather", node("Shape", items), 0)
        case _:
            new = Value(blank(stacked(item, 0).type, step.block.draft))
    define(result(step), new)


def _join(step: Node) -> None:
    """Rewrite a ConcatFromSequence."""
    joined, items = result(step), Value(operand(step))
    attributes = {name: proto.i for name, proto in attributes_of(step).items()}
    is_new = attributes.get("new_axis", 0)
    axis = attributes["axis"] % (items.ndim - (not is_new))
    if is_new and not axis and (path := _padded_join(step)):
        for each in path:
            edit.retire(each)
        with in_place_of(path[-1]):
            define(result(path[-1]), Value(operand(path[0])))
        return
    # Like the operator, this fails if there is no item.
    items = moveaxis(node("Gather", items, positions(np.maximum(items.shape[0], 1))), 0, axis)
    shape = items.shape
    merged = [*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :]]
    define(joined, items if is_new else reshape(items, merged))


def _padded_join(step: Node) -> list[Node]:
    """The nodes that join a list which may be empty, by appending an item and cutting it off."""
    padding, cut = producer(operand(step), "SequenceInsert"), next(iter(result(step).uses))
    if not padding or len(padding.inputs) > 2 or not is_call(cut, "Slice"):
        return []
    bounds = [slot and known_values(slot) for slot in cut.inputs[1:]]
    is_alone = len(result(padding).uses) == len(result(step).uses) == 1
    is_cut = bounds == [(0,), (-1,), (0,)] and is_blank(operand(padding, 1))
    return [padding, step, cut] if is_alone and is_cut else []
