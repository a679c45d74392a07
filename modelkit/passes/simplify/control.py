"""Remove the branches and loops that cannot run, and the results of an If that nothing reads."""

from __future__ import annotations

from modelkit.graph import edit
from modelkit.graph.inlining import take_branch
from modelkit.graph.nodes import Node, Slot, in_order
from modelkit.graph.queries import call_of, is_output
from modelkit.infer.shapes import shapeless
from modelkit.ops import dims
from modelkit.passes.simplify.steps import step


@step("If")
def taken_branch(node: Node) -> list[Slot | None] | None:
    is_true = call_of(node).number(0)
    if is_true is None:
        return None
    name = "then_branch" if is_true else "else_branch"
    [branch] = (body for body in node.bodies if body.attribute == name)
    pairs = zip(node.outputs, in_order(branch.outputs), strict=True)
    if any(old and is_output(old) and not edit.can_copy(new.slot) for old, new in pairs):
        return None
    return [*take_branch(node, branch)]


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
    if unread:
        edit.set_outputs(node, [slot for slot in node.outputs if slot and slot.uses])
    return bool(unread)
