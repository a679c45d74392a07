"""What a node or a value says, in the same words at every opset."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from functools import lru_cache
from typing import Any

from onnx import AttributeProto, NodeProto

from modelkit.graph.nodes import Block, Node, Output, Slot, in_order
from modelkit.infer.call import Call
from modelkit.infer.facts import Fact
from modelkit.ops.traits import draws, is_random
from modelkit.protos.functions import with_callees
from modelkit.protos.nodes import describe_node
from modelkit.protos.types import Shape, TensorType
from modelkit.protos.walk import all_nodes
from modelkit.protos.weights import MAX_INLINE_BYTES


def call_of(node: Node) -> Call:
    """For the attributes and arguments of a node whose operator is known."""
    operator = node.operator
    assert operator is not None
    return Call(operator, input_facts(node), attributes_of(node), ())


def input_facts(node: Node) -> tuple[Fact | None, ...]:
    """What is known of each input, or None for one that is omitted."""
    return tuple([slot.fact if slot else None for slot in node.inputs])


def node_is_random(node: Node) -> bool:
    """Whether a node may draw random numbers, in its bodies or in the functions that it calls."""
    draft = node.block.draft
    if node.key in draft.functions:
        called = map(draft.functions.get, with_callees(draft.functions, [node.key]))
        return any(draws(inner, draft.opset) for f in called if f for inner in all_nodes(f))
    if node.bodies:
        return any(node_is_random(n) for body in node.bodies for n in body.nodes if n.is_alive)
    if not node.traits.may_be_random:
        return False
    known = [slot and (slot.fact.values or [slot])[0] for slot in node.inputs]
    is_test = attributes_of(node).get("is_test")
    return is_random(node.domain, node.op_type, draft.opset, known, lambda: is_test and is_test.i)


def attributes_of(node: Node) -> dict[str, AttributeProto]:
    return {proto.name: proto for proto in map(decoded, node.attributes)}


def operand(node: Node, position: int = 0) -> Slot:
    """An input that the operator requires."""
    slot = node.inputs[position]
    assert slot is not None
    return slot


def result(node: Node) -> Slot:
    """The first output that is not omitted."""
    return next(filter(None, node.outputs))


def producer(slot: Slot, *op_types: str) -> Node | None:
    """The node that makes a value, if it is of one of these standard operators."""
    node = slot.node
    return node if node and node.op_type in op_types and not node.domain else None


def is_output(slot: Slot) -> bool:
    """Whether a value is an output of the main graph or of a body."""
    return Output in map(type, slot.uses)


def shape_of(slot: Slot) -> Shape | None:
    type = slot.fact.type
    return type.shape if isinstance(type, TensorType) else None


def element_of(slot: Slot) -> int:
    """A tensor's element type. It is 0 where that is not known, and for any other value."""
    type = slot.fact.type
    return type.element if isinstance(type, TensorType) else 0


def known_values(slot: Slot) -> tuple[Any, ...] | None:
    """The elements of a small tensor, if inference knows each as a number or a size."""
    values = slot.fact.values
    return values if values is not None and None not in values and element_of(slot) else None


def annotation_parameters(block: Block, values: Container[str] | None = None) -> list[Slot]:
    """The initializers that the quantization annotations of these values name, or of any."""
    notes = block.rest.quantization_annotation if block.rest else ()
    own = (note for note in notes if values is None or note.tensor_name in values)
    names = (entry.value for note in own for entry in note.quant_parameter_tensor_names)
    return [slot for slot in map(block.loaded.get, names) if slot and not slot.node]


def label(node: Node) -> str:
    """A node, as messages name it."""
    outputs = [slot.name for slot in node.outputs if slot]
    return describe_node(NodeProto(op_type=node.op_type, name=node.name, output=outputs))


def decoded(data: bytes) -> AttributeProto:
    """An attribute, which must not be changed."""
    return _decoded(data) if len(data) <= 2 * MAX_INLINE_BYTES else AttributeProto.FromString(data)


_decoded = lru_cache(maxsize=1024)(AttributeProto.FromString)


def passed_in(node: Node, body: Block) -> list[tuple[Slot, Slot]]:
    """Each input of a node with the input of its body that it becomes."""
    pairs = zip(reversed(node.inputs), reversed(in_order(body.inputs)), strict=False)
    return [(outer, inner) for outer, inner in pairs if outer][::-1]


def passed_out(node: Node, body: Block) -> list[tuple[Slot, Slot]]:
    """Each output of a body with the output of its node that it becomes."""
    results = in_order(body.outputs)[1 if node.op_type == "Loop" else 0 :]
    pairs = zip(results, node.outputs, strict=False)
    return [(inner.slot, outer) for inner, outer in pairs if outer]


def upstream(slots: Iterable[Slot], through: Callable[[Node], Iterable[Slot | None]]) -> set[Slot]:
    """These values and those that they come from, into and out of bodies.

    `through` gives the inputs to follow of a node that has no body.
    """
    pending: list[Slot | None] = list(slots)
    found: set[Slot] = set()
    while pending:
        if (slot := pending.pop()) is None or slot in found:
            continue
        found.add(slot)
        if node := slot.node:
            pairs = (pair for body in node.bodies for pair in passed_out(node, body))
            pending += (a for a, b in pairs if b is slot) if node.bodies else through(node)
        elif owner := slot.block.owner:
            pending += (outer for outer, inner in passed_in(owner, slot.block) if inner is slot)
    return found
