"""Lists and arrays that a loop fills, written so that the model takes linear time.

A runtime copies a loop's state in each iteration, with all that the earlier ones put in it. So once
every reader is known, a list of like items becomes a tensor, and what an iteration appends or
assigns becomes a scan output.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from modelkit.arrays.assignment import last_updates
from modelkit.arrays.core import node
from modelkit.arrays.creation import full, positions
from modelkit.arrays.indexing import along
from modelkit.arrays.shapes import moveaxis, reshape
from modelkit.builder.calls.bodies import Tracer
from modelkit.builder.control import with_sizes
from modelkit.builder.symbols import COUNTED, Symbol, measured
from modelkit.builder.value import Value
from modelkit.graph import edit
from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Node, Output, Slot, in_order, is_in_graph
from modelkit.graph.queries import (
    attributes_of,
    known_values,
    operand,
    passed_out,
    producer,
    result,
    shape_of,
)
from modelkit.graph.write import needed
from modelkit.infer.facts import Fact
from modelkit.ops import dims
from modelkit.protos.types import SequenceType, Size, TensorType, Type

_SMALL_ITEM = 256
"""onnxruntime copies this many bytes of a tensor as fast as one item of a sequence."""

_SPLIT_TYPES = ("bool", "int32", "int64", "float16", "float32", "float64")
"""Those for which onnxruntime has SplitToSequence."""


def add_loop(draft: Draft, *args: Any) -> list[Slot]:
    """`Tracer.add_loop`, for a Loop that may be rewritten."""
    slots = Tracer(draft, Value).add_loop(*args)
    if slots and slots[0].node:
        draft.journal.put(draft.tracing.loops, slots[0].node, None)
        draft.tracing.rewrite_loops = _rewrite_loops
    return slots


def _rewrite_loops(draft: Draft, loops: Collection[Node]) -> None:
    """Rewrite these loops, of which the inner ones come first, and the lists that they carry."""
    _drop_unread(draft)
    draft.journal.set(draft.tracing, "has_guards", False)
    loops = list(filter(is_in_graph, loops))
    carried = {state.result for loop in loops for state in _states(loop)}
    for slots in _lists(draft):
        if not carried.isdisjoint(slots):
            draft.lower(_hold_as_tensor, slots)
    gathered: list[Node] = []
    for loop in loops:
        for state in reversed(_states(loop)):
            draft.lower(_assign_afterwards, state, gathered)
    for scatter in filter(is_in_graph, gathered):
        with _in_place_of(scatter):
            last = draft.lower(last_updates, *(Value(operand(scatter, i)) for i in range(3)))
        edit.link_one(scatter, 2, last._slot)


def _drop_unread(draft: Draft) -> None:
    read = needed(draft.root.ends())[0]
    for unread in [other for other in draft.root.all_nodes() if other not in read]:
        edit.retire(unread)
    shared = {key: slot for key, slot in draft.shared.items() if slot.node in read}
    draft.journal.set(draft, "shared", shared)
    draft.journal.set(draft, "computed", {})


class _State(NamedTuple):
    """One value that a Loop carries."""

    loop: Node
    start: Slot
    input: Slot
    output: Output
    result: Slot


def _states(loop: Node) -> list[_State]:
    [body] = loop.bodies
    parts: Any = loop.inputs[2:], in_order(body.inputs)[2:], in_order(body.outputs)[1:]
    return [_State(loop, *state) for state in zip(*parts, loop.outputs, strict=False)]


def _stack_instead(state: _State, steps: Sequence[Node], items: Sequence[Slot]) -> list[Value]:
    """Have a loop stack some values, in place of a state and the steps that change it.

    What else reads the state then sees its start.
    """
    loop, body = state.loop, state.input.block
    draft, position = body.draft, loop.outputs.index(state.result)
    edit.move_uses(state.input, state.start)
    draft.journal.remove(body.inputs, state.input)
    edit.link(loop, [*loop.inputs[: 2 + position], *loop.inputs[3 + position :]])
    stacks = []
    for item in items:
        own = item if edit.can_be_output(item, body) else edit.identity(body, item)
        draft.add_output(body, own)
        stacks.append(Slot(loop.block, _stacked(item.fact.type, _trips(loop)), loop))
        draft.names.generate(stacks[-1], "Loop")
    edit.set_outputs(loop, [*loop.outputs[:position], *loop.outputs[position + 1 :], *stacks])
    edit.drop_output(state.output)
    for step in steps:
        edit.retire(step)
    return [Value(with_sizes(draft, stack)) for stack in stacks]


def _stacked(item: Any, length: Size = None) -> Fact:
    return Fact(TensorType(item.element, (length, *item.shape)))


def _trips(loop: Node) -> Size:
    count, condition = loop.inputs[:2]
    values = count and not condition and known_values(count)
    return dims.maximum(values[0], 0) if values else None


def _is_stackable(type: Type, draft: Draft) -> TypeGuard[TensorType]:
    """Whether a tensor has one shape all through a run. onnxruntime mishandles rows of strings."""
    if not isinstance(type, TensorType) or type.shape is None or None in type.shape:
        return False
    names = set[str]().union(*map(dims.names_in, type.shape))
    return not type.dtype.hasobject and all(draft.size_sources.get(name) for name in names)


@contextmanager
def _in_place_of(old: Node, beside: Node | None = None) -> Iterator[None]:
    """New nodes lead to the line of one, and go beside it or another."""
    block = (beside or old).block
    first = len(block.nodes)
    with block.draft.inside(block):
        yield
    for new in block.nodes[first:]:
        new.origin = old.origin


def _define(slot: Slot, value: Value) -> None:
    """Give a value another definition. It keeps its readers, and any name that says what it is."""
    old, new, draft = slot.node, value._slot, slot.block.draft
    if new.uses or not (new.is_generated and edit.can_be_output(new, slot.block)):
        new = node("Identity", value)._slot
    assert old is not None
    if slot.is_generated and slot.name.rpartition("/")[2].startswith(old.op_type):
        draft.names.hand_over(new, slot)
    edit.redefine(slot, new)
    if not old.bodies:
        edit.retire(old)


def _is_blank(slot: Slot) -> bool:
    """Whether a value is given, or repeats one. Other work may fail, and so cannot be skipped."""
    filled = producer(slot, "Expand")
    return (operand(filled) if filled else slot).node is None


def _is_call(use: Node | Output, *op_types: str) -> TypeGuard[Node]:
    return isinstance(use, Node) and not use.domain and use.op_type in op_types


# Lists. One is all the slots that its sequence goes through.

_CARRIERS = ("Identity", "If", "Loop")
_MAKERS = ("SequenceEmpty", "SequenceConstruct", "SequenceInsert", "SequenceErase")
_READERS = ("ConcatFromSequence", "SequenceAt", "SequenceLength")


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
    if _is_call(through, "Loop"):
        states = _states(through)
        return ((s.result, slot) for s in states for slot in (s.start, s.input, s.output.slot))
    if _is_call(through, "If"):
        return (pair for body in through.bodies for pair in passed_out(through, body))
    is_link = _is_call(through, "Identity", "SequenceInsert", "SequenceErase")
    return [(operand(through), result(through))] if is_link else ()


def _hold_as_tensor(slots: list[Slot]) -> None:
    draft, own = slots[0].block.draft, set(slots)
    makers = [slot.node or slot.block.owner for slot in slots]
    if not all(maker and _is_call(maker, *_MAKERS, *_CARRIERS) for maker in makers):
        return
    steps = [maker for maker in makers if maker and maker.op_type in _MAKERS]
    types = {item.fact.type for step in steps for item in _items_in(step)}
    if len(types) != 1 or not _is_stackable(item := types.pop(), draft):
        return
    loops = dict.fromkeys(maker for maker in makers if maker and maker.op_type == "Loop")
    states = (state for loop in loops for state in _states(loop) if state.result in own)
    appended = {append: state for state in states if (append := _lone_append(state))}
    is_copied = any(step.block.owner and _items_in(step) for step in steps if step not in appended)
    others = [(slot, use) for slot in slots for use in slot.uses if not _takes_tensor(use)]
    if (is_copied and not _is_small(item)) or (others and item.dtype.name not in _SPLIT_TYPES):
        return
    for slot in slots:
        draft.journal.set(slot, "fact", _stacked(item))
    for slot, use in others:
        _read_as_sequence(slot, use)
    for append, state in appended.items():
        state = next(now for now in _states(state.loop) if now.result is state.result)
        with _in_place_of(state.loop):
            [new] = _stack_instead(state, [append], [operand(append, 1)])
            is_whole = producer(state.start, "SequenceEmpty")
            _define(state.result, new if is_whole else node("Concat", state.start, new, axis=0))
    for step in [*(use for slot in slots for use in slot.uses if _is_call(use, *_READERS)), *steps]:
        if step.is_alive:
            with _in_place_of(step):
                _join(step) if step.op_type == "ConcatFromSequence" else _rewrite(step, item)


def _items_in(step: Node) -> list[Slot]:
    given = {"SequenceInsert": step.inputs[1:2], "SequenceConstruct": step.inputs}
    return [*filter(None, given.get(step.op_type, ()))]


def _is_small(item: TensorType) -> bool:
    sizes = (size if isinstance(size, int) else math.inf for size in item.shape or ())
    return math.prod(sizes) * item.dtype.itemsize <= _SMALL_ITEM


def _lone_append(state: _State) -> Node | None:
    """The node that appends to a list, if an iteration does nothing else with that."""
    end = state.output.slot
    append = producer(end, "SequenceInsert")
    is_lone = append and [*state.input.uses] == [append] and [*end.uses] == [state.output]
    return append if append and is_lone and len(append.inputs) == 2 else None


def _takes_tensor(use: Node | Output) -> bool:
    reader = use.block.owner if isinstance(use, Output) else use
    return reader is not None and _is_call(reader, *_CARRIERS, *_MAKERS, *_READERS)


def _read_as_sequence(slot: Slot, use: Node | Output) -> None:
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
            sizes = [measured(step.block.draft, size) for size in item.shape or ()]
            new = full([0, *sizes], 0, item.dtype)
    _define(result(step), new)


def _join(step: Node) -> None:
    """Rewrite a ConcatFromSequence."""
    joined, items = result(step), Value(operand(step))
    attributes = {name: proto.i for name, proto in attributes_of(step).items()}
    is_new = attributes.get("new_axis", 0)
    axis = attributes["axis"] % (items.ndim - (not is_new))
    if is_new and not axis and (path := _padded_join(step)):
        for each in path:
            edit.retire(each)
        with _in_place_of(path[-1]):
            _define(result(path[-1]), Value(operand(path[0])))
        return
    # Like the operator, this fails if there is no item.
    items = moveaxis(node("Gather", items, positions(np.maximum(items.shape[0], 1))), 0, axis)
    shape = items.shape
    merged = [*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :]]
    _define(joined, items if is_new else reshape(items, merged))


def _padded_join(step: Node) -> list[Node]:
    """The nodes that join a list which may be empty, by appending an item and cutting it off."""
    padding, cut = producer(operand(step), "SequenceInsert"), next(iter(result(step).uses))
    if not padding or len(padding.inputs) > 2 or not _is_call(cut, "Slice"):
        return []
    bounds = [slot and known_values(slot) for slot in cut.inputs[1:]]
    is_alone = len(result(padding).uses) == len(result(step).uses) == 1
    is_cut = bounds == [(0,), (-1,), (0,)] and _is_blank(operand(padding, 1))
    return [padding, step, cut] if is_alone and is_cut else []


# Arrays.


def _assign_afterwards(state: _State, gathered: list[Node]) -> None:
    """If an iteration assigns to one part of an array, assign to all the parts after the loop.

    A ScatterND whose positions may repeat is added to `gathered`.
    """
    loop, path = state.loop, _path_of_write(state)
    # An index that is out of range must still fail the run, and may be all that ends the loop.
    if not (path and state.result.uses and _is_bounded(loop)):
        return
    scatter = path[len(path) // 2]
    where, update = operand(scatter, 1), operand(scatter, 2)
    if not all(_is_stackable(slot.fact.type, loop.block.draft) for slot in (where, update)):
        return
    row = producer(where, "Unsqueeze") if shape_of(where) == (1,) else None
    first = _ahead(operand(row), loop) if row else None
    first = None if first is None or first < 0 else first
    reads = _reads_of_rows(state, path, first)
    if reads is None:
        return
    previous, current = reads
    for reader in current:
        edit.become(reader, "Identity", [update])
    with _in_place_of(loop):
        if previous and first is not None:
            _carry_row(state, update, first - 1, previous)
        items = [where, update] if first is None else [update]
        *places, updates = _stack_instead(state, path, items)
    with _in_place_of(scatter, loop):
        y = _turned(Value(state.start), path[0])
        is_whole = first == 0 and _trips(loop) is not None and updates.type == y.type
        if is_whole and _is_blank(state.start):
            y = updates
        else:
            places = places or [node("Range", first, first + updates.shape[0], 1)[:, None]]
            y = node("ScatterND", y, *places, updates)
            if first is None or scatter in gathered:
                gathered += filter(None, [y._slot.node])
        _define(state.result, _turned(y, path[-1]))


def _is_bounded(loop: Node) -> bool:
    most = loop.inputs[0] and (known_values(operand(loop)) or (0,))[0]
    return most is not None and not (isinstance(most, int) and most > COUNTED)


def _path_of_write(state: _State) -> list[Node]:
    """The nodes from a state's input to its output, if they assign by index and do no more."""
    path, slot = list[Node](), state.output.slot
    while step := producer(slot, "ScatterND", "Transpose"):
        path.insert(0, step)
        slot = operand(step)
    orders = [list(attributes_of(step)["perm"].ints) for step in path[::2] if step.attributes]
    kinds = [(step.op_type, bool(step.attributes)) for step in path]
    is_plain = kinds == [("ScatterND", False)]
    is_turned = kinds == [("Transpose", True), ("ScatterND", False), ("Transpose", True)]
    is_undone = is_turned and np.argsort(orders[0]).tolist() == orders[1]
    return path if slot is state.input and (is_plain or is_undone) else []


def _turned(x: Value, step: Node) -> Value:
    order = attributes_of(step).get("perm")
    return node("Transpose", x, perm=list(order.ints)) if order else x


def _reads_of_rows(
    state: _State, path: list[Node], first: int | None
) -> tuple[list[Node], list[Node]] | None:
    """Those that read the row of the last iteration, and of this one, which writes row `first + i`.

    A later row, like the shape, is still that of the start. None if anything else is read.
    """
    previous, current = list[Node](), list[Node]()
    versions = [state.input, *map(result, path)]
    if any(slot in versions for step in path for slot in step.inputs[1:]):
        return None
    for version, following in zip(versions, [*path, state.output], strict=True):
        for use in version.uses.keys() - {following}:
            if version is state.input and _is_call(use, "Shape", "Size"):
                continue
            if first is None or len(path) > 1 or not _is_call(use, "Gather"):
                return None
            axis, read = attributes_of(use).get("axis"), _ahead(operand(use, 1), state.loop)
            if read is None or read < first - 1 or (axis and axis.i):
                return None
            if version is not state.input and read != first:
                return None
            if read < first or version is not state.input:
                (previous if read < first else current).append(use)
    return previous, current


def _ahead(number: Slot, loop: Node) -> int | None:
    """By how much a number is ahead of that of the iteration, if that never changes."""
    if not (step := producer(number, "Add", "Sub")):
        return 0 if number is in_order(loop.bodies[0].inputs)[0] else None
    a, b = operand(step, 0), operand(step, 1)
    a, b = (b, a) if step.op_type == "Add" and known_values(a) else (a, b)
    known, rest = known_values(b), _ahead(a, loop)
    if not known or type(known[0]) is not int or shape_of(b) != () or rest is None:
        return None
    return rest + (known[0] if step.op_type == "Add" else -known[0])


def _carry_row(state: _State, row: Slot, before: int, readers: Sequence[Node]) -> None:
    """Have a loop carry the row that it wrote last, for those who read that from the array."""
    loop, body, array = state.loop, state.input.block, Value(state.start)
    draft = body.draft
    # If there is no such row, the loop has no iteration or its first write fails.
    spare = full([1, *array.shape[1:]], 0, array.dtype)
    start = node("Concat", along(array, 0, before), spare, axis=0)[0]
    previous, last = Slot(body, Fact(row.fact.type)), Slot(loop.block, Fact(row.fact.type), loop)
    draft.names.generate(previous, "previous")
    draft.names.generate(last, "last")
    for reader in readers:
        edit.become(reader, "Identity", [previous])
    # It goes just after the state that it stands in for.
    position = loop.outputs.index(state.result)
    draft.journal.put(body.inputs, previous, body.inputs[state.input])
    output = draft.add_output(body, edit.identity(body, row))
    draft.journal.put(body.outputs, output, body.outputs[state.output])
    edit.link(loop, [*loop.inputs[: 3 + position], start._slot, *loop.inputs[3 + position :]])
    edit.set_outputs(loop, [*loop.outputs[: position + 1], last, *loop.outputs[position + 1 :]])
