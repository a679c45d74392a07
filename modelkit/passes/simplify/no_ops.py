"""Nodes that give what they are given."""

from __future__ import annotations

import numpy as np

from modelkit.graph.edit import copy_node
from modelkit.graph.evaluate import stored_data
from modelkit.graph.nodes import Node, Slot
from modelkit.graph.queries import (
    attributes_of,
    call_of,
    element_of,
    operand,
    producer,
    result,
    shape_of,
)
from modelkit.passes.simplify.steps import add, step
from modelkit.protos.elements import DTYPES, bit_width
from modelkit.protos.types import has_kind


def has_shape_of(slot: Slot, other: Slot) -> bool:
    shape = shape_of(slot)
    return shape is not None and None not in shape and shape == shape_of(other)


@step("Expand Flatten Reshape Squeeze Tile")
def same_shape(node: Node) -> Slot | None:
    return operand(node) if has_shape_of(operand(node), result(node)) else None


@step("Slice")
def whole_slice(node: Node) -> Slot | None:
    steps = call_of(node).argument("steps", ())
    return same_shape(node) if steps is not None and set(steps) <= {1} else None  # type: ignore[return-value]


@step("Concat Max Mean Min Sum")
def lone_input(node: Node) -> Slot | None:
    return operand(node) if len(node.inputs) == 1 else None


@step("Split")
def lone_part(node: Node) -> Slot | None:
    return operand(node) if len(node.outputs) == 1 else None


@step("Pad")
def no_padding(node: Node) -> Slot | None:
    pads = call_of(node).argument("pads")
    return operand(node) if pads is not None and set(pads) <= {0} else None


@step("Transpose")
def same_order(node: Node) -> Slot | None:
    order, shape = call_of(node).attribute("perm"), shape_of(operand(node))
    is_same = order == sorted(order) if order else shape is not None and len(shape) < 2
    return operand(node) if is_same else None


@step("Cast")
def same_type(node: Node) -> Slot | None:
    element = element_of(operand(node))
    if element not in DTYPES or element != element_of(result(node)):
        return None
    saturates = has_kind(result(node).fact.type, "f") and bit_width(element) <= 8
    return None if saturates else operand(node)


@step("CastLike")
def known_type(node: Node) -> Slot | None:
    element, call = element_of(operand(node, 1)), call_of(node)
    settings = {name: call.attribute(name) for name in attributes_of(node)}
    return add("Cast", operand(node), to=element, **settings) if element else None


@step("Dropout")
def not_training(node: Node) -> Slot | None:
    call = call_of(node)
    if call.operator.since < 7:
        return operand(node) if call.attribute("is_test") else None
    return operand(node) if not call.has(2) or call.values(2) == (False,) else None


@step("Where")
def known_choice(node: Node) -> Slot | None:
    condition = stored_data(node.inputs[0])
    if condition is None or (condition.any() and not condition.all()):
        return None
    chosen = operand(node, 1 if condition.all() else 2)
    return chosen if has_shape_of(chosen, result(node)) else None


@step("GRU LSTM RNN")
def zero_states(node: Node) -> list[Slot | None] | None:
    """A first state that is left out is zero, and exporters take several nodes to say so."""
    inputs = [
        None if position in (5, 6) and slot and _is_zeros(slot) else slot
        for position, slot in enumerate(node.inputs)
    ]
    return copy_node(node, inputs).outputs if inputs != node.inputs else None


def _is_zeros(slot: Slot) -> bool:
    while slot.node and slot.node.traits.rearranges:
        slot = operand(slot.node)
    filler = producer(slot, "ConstantOfShape")
    data = call_of(filler).attribute("value", 0) if filler else stored_data(slot)
    return data is not None and not np.any(data)
