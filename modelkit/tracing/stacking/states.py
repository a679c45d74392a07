"""What a Loop carries, how an iteration changes that, and stacking the changes in its place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeGuard

from modelkit.arrays.core import node, tensor
from modelkit.arrays.creation import full
from modelkit.builder.control import with_sizes
from modelkit.builder.symbols import measured
from modelkit.builder.value import Value
from modelkit.graph import edit
from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Block, Node, Output, Slot, in_order
from modelkit.graph.queries import known_values, operand, producer, result, shape_of
from modelkit.infer.facts import Fact
from modelkit.ops import dims
from modelkit.protos.types import Size, TensorType, Type

_SMALL_ITEM = 256
"""onnxruntime copies this many bytes of a tensor as fast as one item of a sequence."""

Use = Node | Output


class State(NamedTuple):
    """One value that a Loop carries."""

    loop: Node
    start: Slot
    input: Slot
    output: Output
    result: Slot


def states_of(loop: Node) -> list[State]:
    [body] = loop.bodies
    parts: Any = loop.inputs[2:], in_order(body.inputs)[2:], in_order(body.outputs)[1:]
    return [State(loop, *state) for state in zip(*parts, loop.outputs, strict=False)]


def count_of(loop: Node) -> Size:
    """The most iterations, if inference knows them."""
    values = loop.inputs[0] and known_values(operand(loop))
    return dims.maximum(values[0], 0) if values else None


class Changes(NamedTuple):
    """What an iteration does to a state."""

    chains: list[list[Node]]
    """For each path through its Ifs that changes the state, the nodes that do."""
    copies: list[Node]
    """The Identity nodes on the way."""
    may_skip: bool
    reads: list[tuple[Slot, Use]]
    """All other uses, each with the version of the state that it reads."""


def changes_of(state: State, *op_types: str) -> Changes | None:
    """None unless each path makes at most one chain of these operators, from the state's input."""
    chains, copies, may_skip = list[list[Node]](), list[Node](), False
    versions, passing, ends = [state.input], list[Use]([state.output]), [state.output.slot]
    for slot in ends:  # It grows on the way.
        if slot is state.input:
            may_skip = True
        elif slot in versions:
            return None
        elif copy := producer(slot, "Identity"):
            copies.append(copy)
            versions.append(slot)
            ends.append(operand(copy))
        elif choice := producer(slot, "If"):
            versions.append(slot)
            passing += (outputs := _outputs_for(choice, slot))
            ends += (output.slot for output in outputs)
        else:
            chains.append(chain := list[Node]())
            while step := producer(slot, *op_types):
                chain.insert(0, step)
                versions.append(slot)
                slot = operand(step)
            if slot is not state.input:
                return None
    steps = [step for chain in chains for step in chain]
    if not steps or any(slot in versions for step in steps for slot in step.inputs[1:]):
        return None
    own = {*passing, *copies, *steps}
    reads = [(slot, use) for slot in versions for use in uses_of(slot) if use not in own]
    return Changes(chains, copies, may_skip, reads)


def stack_instead(state: State, changes: Changes, items: Sequence[Sequence[Slot]]) -> list[Value]:
    """Have a loop stack the items of each chain that runs, and not carry a state.

    What else reads the state then sees its start.
    """
    loop, body = state.loop, state.input.block
    draft, position = body.draft, loop.outputs.index(state.result)
    made = {result(chain[-1]): own for chain, own in zip(changes.chains, items, strict=True)}
    found = _lifted(state.output.slot, made, body, changes.may_skip)
    edit.move_uses(state.input, state.start)
    draft.journal.remove(body.inputs, state.input)
    edit.link(loop, [*loop.inputs[: 2 + position], *loop.inputs[3 + position :]])
    trips = None if loop.inputs[1] else count_of(loop)
    facts = [stacked(item.fact.type, trips) for item in found]
    slots = _give_instead(loop, state.result, [(state.output, found)], facts)
    for step in (*changes.copies, *(step for chain in changes.chains for step in chain)):
        edit.retire(step)
    stacks = [Value(with_sizes(draft, slot)) for slot in slots]
    if changes.may_skip:
        chosen = node("NonZero", stacks.pop())[0]
        return [node("Gather", stack, chosen) for stack in stacks]
    return stacks


def _lifted(
    end: Slot, made: Mapping[Slot, Sequence[Slot]], block: Block, flags: bool
) -> list[Slot]:
    """The items of the chain that leads to a value and, with `flags`, whether there is one."""
    if copy := producer(end, "Identity"):
        return _lifted(operand(copy), made, block, flags)
    if choice := producer(end, "If"):
        outputs = _outputs_for(choice, end)
        sides = [(output, _lifted(output.slot, made, output.block, flags)) for output in outputs]
        return _give_instead(choice, end, sides, [Fact(slot.fact.type) for slot in sides[0][1]])
    with block.draft.inside(block):
        example = next(iter(made.values()))
        items = made.get(end) or [blank(item.fact.type, block.draft) for item in example]
        return [*items, *[tensor(end in made)._slot] * flags]


def _outputs_for(choice: Node, slot: Slot) -> list[Output]:
    return [in_order(body.outputs)[choice.outputs.index(slot)] for body in choice.bodies]


def _give_instead(
    owner: Node, old: Slot, sides: Sequence[tuple[Output, list[Slot]]], facts: Sequence[Fact]
) -> list[Slot]:
    """Give a node new outputs in place of one. Each side is a body's output, and its new values."""
    draft = owner.block.draft
    for output, values in sides:
        for slot in values:
            is_own = edit.can_be_output(slot, output.block)
            draft.add_output(output.block, slot if is_own else edit.identity(output.block, slot))
        edit.drop_output(output)
    slots = [Slot(owner.block, fact, owner) for fact in facts]
    for slot in slots:
        draft.names.generate(slot, owner.op_type)
    edit.set_outputs(owner, [*(slot for slot in owner.outputs if slot is not old), *slots])
    return slots


# What may be stacked.


def stacked(item: Any, length: Size = None) -> Fact:
    return Fact(TensorType(item.element, (length, *item.shape)))


def is_stackable(type: Type, draft: Draft) -> TypeGuard[TensorType]:
    """Whether a tensor has one shape all through a run. onnxruntime mishandles rows of strings."""
    if not isinstance(type, TensorType) or type.shape is None or None in type.shape:
        return False
    names = set[str]().union(*map(dims.names_in, type.shape))
    return not type.dtype.hasobject and all(draft.size_sources.get(name) for name in names)


def is_small(item: TensorType) -> bool:
    size = dims.product(item.shape or ())
    return isinstance(size, int) and size * item.dtype.itemsize <= _SMALL_ITEM


def fits_in_memory(state: State, item: Slot) -> bool:
    """Whether an item for every iteration is no more than an input, or the state, holds anyway.

    A simulation may keep one large state in a thousand.
    """
    total = dims.multiply(count_of(state.loop), dims.product(shape_of(item) or ()))
    shapes = map(shape_of, [state.start, *state.loop.block.draft.root.inputs])
    return any(shape and dims.at_most(total, dims.product(shape)) for shape in shapes)


def blank(type: Any, draft: Draft) -> Slot:
    return full([measured(draft, size) for size in type.shape], 0, type.dtype)._slot


def is_blank(slot: Slot) -> bool:
    """Whether a value is given, or repeats one. Other work may fail, and so cannot be skipped."""
    filled = producer(slot, "Expand")
    return (operand(filled) if filled else slot).node is None


# Editing.


def uses_of(slot: Slot) -> list[Use]:
    """In an order that undoing a build does not change."""
    return sorted(slot.uses, key=lambda x: x.serial if isinstance(x, Node) else x.block.outputs[x])


def is_call(use: Use, *op_types: str) -> TypeGuard[Node]:
    return isinstance(use, Node) and not use.domain and use.op_type in op_types


@contextmanager
def in_place_of(old: Node, beside: Node | None = None) -> Iterator[None]:
    """New nodes lead to the line of one, and go beside it or another."""
    block = (beside or old).block
    first = len(block.nodes)
    with block.draft.inside(block):
        yield
    for new in block.nodes[first:]:
        new.origin = old.origin


def define(slot: Slot, value: Value) -> None:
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
