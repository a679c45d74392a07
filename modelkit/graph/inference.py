"""Infer a node of a graph by writing it and asking `infer/`, as for a model that is opened."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from modelkit.errors import BuildError
from modelkit.graph.changes import Change, lasting
from modelkit.graph.nodes import Block, Node, Slot
from modelkit.graph.write import Writer
from modelkit.infer.facts import Fact
from modelkit.infer.flow import Fault, Findings, Flow
from modelkit.ops.contrib import known_operator
from modelkit.ops.schemas import Operator
from modelkit.ort.loading import node_refusal
from modelkit.protos.nodes import describe_node
from modelkit.protos.types import UNKNOWN


def infer(node: Node) -> tuple[list[Fact], list[Fault]]:
    """The facts of a node's outputs, and its faults. The values in its bodies get theirs."""
    draft = node.block.draft
    proto = Writer.of_node(node).node(node)
    facts = {slot.name: slot.fact for slot in node.reads()}
    found = Flow(draft.domains.current(), draft.functions).node(proto, facts)
    _take_facts(node.bodies, list(found.inner.values()))
    return found.outputs, found.faults or target_faults(node)


def infer_new(node: Node) -> list[Fault]:
    """Give the outputs of a node that was just added their facts."""
    facts, faults = infer(node)
    for slot, fact in zip(node.outputs, facts, strict=True):
        if slot:
            slot.fact = fact
    return faults


def target_faults(node: Node) -> list[Fault]:
    """What the graph's target, if it has one, holds against a valid node."""
    draft = node.block.draft
    if draft.target is None:
        return []
    proto = Writer.of_node(node).node(node)
    facts = {slot.name: slot.fact for slot in node.reads()}
    opsets, weights = draft.domains.current(), draft.constants.weights
    refusal = node_refusal(proto, facts, opsets, draft.functions, weights)
    return [Fault(refusal, way=(describe_node(proto),))] if refusal else []


def require_sound(node: Node, faults: Sequence[Fault]) -> None:
    """Raise the first fault of a new node, in the words of the call that made it."""
    for fault in faults:
        raise BuildError(fault.of_call(node.op_type))


def operator_of(node: Node) -> Operator | None:
    opset = node.block.draft.domains.current().get(node.domain)
    return known_operator(node.domain, node.op_type, opset) if opset else None


def doubt(slot: Slot, change: Change) -> None:
    """Set aside what is declared of a value in a body, until the body is inferred again."""
    if slot.tensor is None and change > Change.DATA:
        journal = slot.block.draft.journal
        can_be_inferred = slot.node and (
            operator_of(slot.node) or slot.node.key in slot.block.draft.functions
        )
        type = UNKNOWN if can_be_inferred else lasting(slot.fact.type, change)
        journal.set(slot, "fact", Fact(type))
        journal.set(slot, "is_revised", True)


def own_slots(block: Block) -> Iterator[Slot]:
    """A block's inputs, and the outputs of its nodes."""
    yield from block.inputs
    yield from (slot for node in block.nodes if node.is_alive for slot in node.outputs if slot)


def findings_by_node(found: Findings) -> dict[int, list[Findings]]:
    """The findings in the bodies of each node, by the node's position."""
    inner = defaultdict(list)
    for path, findings in found.inner.items():
        inner[int(path[1])].append(findings)
    return inner


def _take_facts(blocks: Sequence[Block], findings: Sequence[Findings]) -> None:
    if len(blocks) != len(findings):  # An attribute is repeated or empty, which is a fault.
        return
    for block, found in zip(blocks, findings, strict=True):
        for slot in own_slots(block):
            if (fact := found.facts.get(slot.name)) and fact != slot.fact:
                block.draft.journal.set(slot, "fact", fact)
        nodes = [node for node in block.nodes if node.is_alive]
        for position, inner in findings_by_node(found).items():
            _take_facts(nodes[position].bodies, inner)
