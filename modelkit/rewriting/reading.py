"""What a node or a value says, in the same words at every opset."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from onnx import AttributeProto, NodeProto, TensorProto

from modelkit.graph.evaluate import constant_data
from modelkit.graph.inference import operator_of
from modelkit.graph.nodes import Node, Output, Slot
from modelkit.infer.call import Call
from modelkit.protos.elements import Array
from modelkit.protos.nodes import describe_node
from modelkit.protos.types import Shape, TensorType


def call_of(node: Node) -> Call:
    """For the attributes and arguments of a node whose operator is known."""
    operator = operator_of(node)
    assert operator is not None
    facts = tuple([slot.fact if slot else None for slot in node.inputs])
    return Call(operator, facts, attributes_of(node), ())


def attributes_of(node: Node) -> dict[str, AttributeProto]:
    return {proto.name: proto for proto in map(_decoded, node.attributes)}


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


def stored_data(slot: Slot | None) -> Array | None:
    """The data of a dense initializer that no feed can replace."""
    return constant_data(slot) if slot and isinstance(slot.tensor, TensorProto) else None


def known_values(slot: Slot) -> tuple[Any, ...] | None:
    """The elements of a small tensor, if inference knows each as a number or a size."""
    values = slot.fact.values
    return values if values is not None and None not in values and element_of(slot) else None


def label(node: Node) -> str:
    """A node, as messages name it."""
    outputs = [slot.name for slot in node.outputs if slot]
    return describe_node(NodeProto(op_type=node.op_type, name=node.name, output=outputs))


@lru_cache(maxsize=1024)
def _decoded(data: bytes) -> AttributeProto:
    return AttributeProto.FromString(data)
