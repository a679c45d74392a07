"""Remove the branches and loops that cannot run, and the results of an If that nothing reads."""

from __future__ import annotations

from onnx import ValueInfoProto

from modelkit.graph import edit
from modelkit.graph.inference import operator_of
from modelkit.graph.nodes import Node, Slot, in_order
from modelkit.infer.shapes import shapeless
from modelkit.ops import dims
from modelkit.rewriting.driver import copy_node, in_dependency_order
from modelkit.rewriting.reading import call_of, stored_data
from modelkit.rewriting.simplifier.steps import step


@step("If")
def taken_branch(node: Node) -> list[Slot | None] | None:
    draft, is_true = node.block.draft, call_of(node).number(0)
    if is_true is None:
        return None
    name = "then_branch" if is_true else "else_branch"
    [branch] = (body for body in node.bodies if body.attribute == name)
    declared: dict[str, ValueInfoProto] = {}
    if branch.rest:
        declared = {info.name: info for info in branch.rest.value_info}
    moved: dict[Slot, Slot] = {}
    for slot in branch.loaded.values():
        if slot.block is branch and slot.tensor is not None:
            if (data := stored_data(slot)) is not None:
                moved[slot] = draft.constant(data, slot.name)
            else:
                moved[slot] = draft.stored(slot.tensor, slot.fact)
                draft.names.suggest(moved[slot], slot.name)
    for inner in list(in_dependency_order(branch)):
        copy = copy_node(inner, [slot and moved.get(slot, slot) for slot in inner.inputs], moved)
        for old, new in zip(inner.outputs, copy.outputs, strict=True):
            if old and new:
                moved[old] = new
                new.info = None if operator_of(inner) else declared.get(old.name)
    return [moved.get(output.slot, output.slot) for output in in_order(branch.outputs)]


@step("Loop")
def no_iterations(node: Node) -> list[Slot | None] | None:
    call = call_of(node)
    if not dims.at_most(call.number(0), 0) and call.values(1) != (False,):
        return None
    pairs = zip(node.inputs[2:], node.outputs, strict=False)
    return [
        old if old and new and shapeless(old.fact.type) == shapeless(new.fact.type) else None
        for old, new in pairs
    ]


def drop_unread_results(node: Node) -> bool:
    """Says whether an If had any."""
    unread = [i for i, slot in enumerate(node.outputs) if not slot or not slot.uses]
    for body in node.bodies if unread else ():
        outputs = in_order(body.outputs)
        for position in unread:
            edit.drop_output(outputs[position])
            edit.release([outputs[position].slot])
    node.outputs = [slot for slot in node.outputs if slot and slot.uses]
    node.block.draft.computed.pop(node, None)
    return bool(unread)
