"""Changes to a graph that infer nothing, for rewrites that are valid only once they are whole.

The type of a loop's state cannot change one node at a time. These leave the uses and the facts of
values as they were, so all is planned first. The model is checked when it is built.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from onnx import AttributeProto, ValueInfoProto

from modelkit.errors import BuildTypeError, BuildValueError
from modelkit.graph.nodes import Block, Node, Output, Slot, in_order
from modelkit.infer.facts import Fact
from modelkit.model import Model, ModelLike, as_model
from modelkit.protos.attributes import attribute
from modelkit.protos.types import UNKNOWN, Type

LOWEST_OPSET = 7


def flattened(model: ModelLike, action: str) -> Model:
    """A model without functions, since each call may need its own types and sizes."""
    model = as_model(model)
    if model.opsets.get("", LOWEST_OPSET) < LOWEST_OPSET:
        raise BuildValueError(f"{action} needs opset {LOWEST_OPSET} or later; use with_opset first")
    if model.bundle.proto.training_info:
        raise BuildValueError(f"{action} cannot change a model that has training information")
    return model.inline_functions() if model.bundle.proto.functions else model


def listed_feeds(
    inputs: Iterable[Mapping[str, Any]] | Mapping[str, Any],
) -> list[Mapping[str, Any]]:
    is_list = isinstance(inputs, Iterable) and not isinstance(inputs, Mapping)
    listed: list[Any] = list(inputs) if is_list else [inputs]
    if not all(isinstance(feeds, Mapping) for feeds in listed):
        raise BuildTypeError("inputs is a list of feed dicts, from input names to values")
    return listed


def add(
    block: Block, op_type: str, inputs: Sequence[Slot], type: Type = UNKNOWN, **attributes: Any
) -> Slot:
    """The one output of a new node."""
    node = Node(block, "", op_type, list(inputs))
    set_attributes(node, **attributes)
    block.draft.is_rewired = True
    return block.draft.add_node(node, [Fact(type)])[0]


def set_attributes(node: Node, **values: Any) -> None:
    """None removes an attribute."""
    kept = [data for data in node.attributes if AttributeProto.FromString(data).name not in values]
    given = (attribute(name, value) for name, value in values.items() if value is not None)
    node.attributes = (*kept, *(proto.SerializeToString() for proto in given))


def set_output(output: Output, slot: Slot) -> None:
    """Put a value in an output's place. In the main graph it takes the name."""
    block, old = output.block, output.slot
    if slot is old:
        return
    is_taken = any(other.slot is slot for other in block.outputs)
    if is_taken or slot.node is None or slot.block is not block:
        slot = add(block, "Identity", [slot], slot.fact.type)
    for other in block.outputs if block.owner is None else [output]:
        if other.slot is old:
            other.slot = slot
    if block.owner is None:
        block.draft.names.hand_over(old, slot)


def blocks_in(root: Block) -> list[Block]:
    return [root, *(body for node in root.all_nodes() for body in node.bodies)]


def declarations(block: Block) -> Iterator[tuple[Slot, ValueInfoProto]]:
    """All that a block declares, each with its value."""
    yield from ((slot, slot.info) for slot in block.inputs if slot.info)
    yield from ((output.slot, output.info) for output in block.outputs if output.info)
    for info in block.rest.value_info if block.rest else ():
        if info.name in block.loaded:
            yield block.loaded[info.name], info


def passed_in(node: Node, body: Block) -> list[tuple[Slot, Slot]]:
    """Each input of a node with the input of its body that it becomes."""
    pairs = zip(reversed(node.inputs), reversed(in_order(body.inputs)), strict=False)
    return [(outer, inner) for outer, inner in pairs if outer][::-1]


def passed_out(node: Node, body: Block) -> list[tuple[Slot, Slot]]:
    """Each output of a body with the output of its node that it becomes."""
    results = in_order(body.outputs)[1 if node.op_type == "Loop" else 0 :]
    pairs = zip(results, node.outputs, strict=False)
    return [(inner.slot, outer) for inner, outer in pairs if outer]
