"""The types of a graph's values. They follow from its inputs, and are inferred on demand."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, cast

from modelkit.errors import BuildError
from modelkit.graph.declarations import lasting
from modelkit.graph.nodes import Block, Change, Node, Slot
from modelkit.graph.queries import call_of, input_facts
from modelkit.graph.write import Writer, in_dependency_order, proto_of, sorted_within
from modelkit.infer.facts import Conflict, Fact, is_complete, merge, unsized
from modelkit.infer.flow import NOTHING, Fault, Findings, Flow
from modelkit.infer.node import infer_call
from modelkit.infer.rules.layout import also_when_empty
from modelkit.infer.rules.sources import stored_fact_of
from modelkit.ort.check import node_refusal
from modelkit.protos.nodes import describe_node
from modelkit.protos.types import UNKNOWN, from_proto

if TYPE_CHECKING:
    from modelkit.graph.draft import Draft


def infer_on_demand(slot: Slot) -> Fact:
    """A slot's fact, found by inferring the main graph's nodes in order as far as its own."""
    block = slot.block
    if slot.tensor is not None and slot not in block.inputs:
        return stored_fact_of(slot.tensor)
    tops = [outer.owner for outer in block.outward() if outer.owner]
    infer_until(block.draft, tops[-1] if tops else slot.node)
    return cast(Fact, vars(slot).get("fact", NOTHING))  # It has none if its owner is at fault.


def infer_until(draft: Draft, last: Node | None = None) -> None:
    """Infer the nodes that came with a model, and note the faults that they came with."""
    for node in draft.uninferred:
        facts, faults = infer(node)
        if faults:
            draft.edits.inherited[node] = {fault.message for fault in faults}
        take_facts(node, facts)
        if node is last:
            break


def infer_again(draft: Draft) -> dict[Node, Fault]:
    """End edits that inferred nothing. Returns the first fault of each node that now has one."""
    root, found = draft.root, {}
    draft.uninferred, root.nodes = iter(()), list(in_dependency_order(root))
    draft.shared.clear()
    draft.computed.clear()
    for node in draft.top_nodes():
        facts, faults = infer(node)
        take_facts(node, facts)
        if faults:
            found[node] = faults[0]
    return found


def infer(node: Node, *, is_new: bool = False) -> tuple[Sequence[Fact], Sequence[Fault]]:
    """The facts of a node's outputs, and its faults. The values in its bodies get theirs.

    What the bodies of a new node declare is the user's word. In any other it is a label.
    """
    draft, operator = node.block.draft, node.operator
    if operator and not node.bodies:
        try:
            facts = infer_call(operator, input_facts(node), node.attributes, len(node.outputs))
        except Conflict:
            pass  # The flow tells all that is wrong, and what is known nevertheless.
        else:
            if node.op_type == "Reshape" and draft.allows_for_empty:
                call = call_of(node)
                if -1 in (call.argument("shape") or ()):
                    facts = (also_when_empty(call, facts[0]),)
            return facts, target_faults(node) if draft.target else ()
    found = follow(node, is_new=is_new)
    _take_inner_facts(node.bodies, list(found.inner.values()))
    return found.outputs, found.faults or target_faults(node)


def follow(node: Node, *, is_new: bool = False, flow: Flow | None = None) -> Findings:
    """What `infer/` finds in a node, as it would in a model."""
    draft, writer = node.block.draft, Writer.of_nodes([node])
    flow = flow or Flow(draft.domains.current(), draft.functions)
    if not is_new:
        slots = slots_within(node)
        flow.known = {slot.name: slot.declared for slot in slots if slot.declared is not UNKNOWN}
    return flow.node(writer.node(node), {slot.name: slot.fact for slot in node.reads()})


def infer_new(node: Node) -> Sequence[Fault]:
    """Give the outputs of a node that was just added their facts."""
    facts, faults = infer(node, is_new=True)
    take_facts(node, facts)
    return faults


def take_facts(node: Node, facts: Sequence[Fact]) -> None:
    for slot, fact in zip(node.outputs, facts):  # noqa: B905  # The keyword is slow.
        if slot:
            is_declared = slot.label is not None or slot.declared is not UNKNOWN
            slot.fact = with_declared(slot, fact, slot.invalidated) if is_declared else fact


def with_declared(slot: Slot, fact: Fact, change: Change) -> Fact:
    """An inferred fact, with what the builder knows. A label gives an element type and a rank."""
    type = merge(fact.type, slot.declared) or fact.type
    if slot.label is not None and not is_complete(type):
        type = merge(type, lasting(unsized(from_proto(slot.label.type)), change)) or type
    return fact if type is fact.type else Fact(type, fact.values)


def target_faults(node: Node) -> list[Fault]:
    """What the graph's target, if it has one, holds against a valid node."""
    draft = node.block.draft
    if draft.target is None:
        return []
    proto = proto_of(node)
    facts = {slot.name: slot.fact for slot in node.reads()}
    opsets, weights = draft.domains.current(), draft.constants.weights
    refusal = node_refusal(proto, facts, opsets, draft.functions, weights)
    return [Fault(refusal, way=(describe_node(proto),))] if refusal else []


def require_sound(node: Node, faults: Sequence[Fault]) -> None:
    """Raise the first fault of a new node, in the words of the call that made it."""
    for fault in faults:
        raise BuildError(fault.of_call(node.op_type))


def slots_within(node: Node) -> Iterator[Slot]:
    """The values that a node's bodies take and make, at any depth."""
    for body in node.bodies:
        for block in body.all_blocks():
            yield from own_slots(block)


def own_slots(block: Block) -> Iterator[Slot]:
    """A block's inputs, and the outputs of its nodes."""
    yield from block.inputs
    yield from (slot for node in block.nodes if node.is_alive for slot in node.outputs if slot)


def _take_inner_facts(blocks: Sequence[Block], findings: Sequence[Findings]) -> None:
    if len(blocks) != len(findings):  # An attribute is repeated or empty, which is a fault.
        return
    for block, found in zip(blocks, findings, strict=True):
        for slot in own_slots(block):
            fact = found.facts.get(slot.name) or NOTHING
            if "fact" not in vars(slot):
                slot.fact = fact
            elif fact != slot.fact:
                block.draft.journal.set(slot, "fact", fact)
        inner = defaultdict(list)
        for path, within in found.inner.items():
            inner[int(path[1])].append(within)
        nodes = [node for node in sorted_within(block) if node.block is block] if inner else []
        for position, within_node in inner.items():
            _take_inner_facts(nodes[position].bodies, within_node)
