"""Changes to nodes and values. They keep uses right, can be undone, and infer nothing.

`revision.py` checks an edit as it is made. A pass that makes many ends with `infer_again`.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
)

from modelkit.errors import BuildError, BuildValueError, printable
from modelkit.graph.inference import infer_new, require_sound
from modelkit.graph.journal import Journal
from modelkit.graph.nodes import Block, Node, Output, Slot
from modelkit.graph.queries import attributes_of, decoded, is_output, result
from modelkit.graph.write import in_dependency_order, named
from modelkit.infer.check import write_type
from modelkit.infer.facts import Fact, sizes_in
from modelkit.infer.flow import NOTHING
from modelkit.ops.schemas import Operator
from modelkit.ops.signature import accepts
from modelkit.protos.damage import with_escapes
from modelkit.protos.metadata import Metadata, checked_text, has_notes, noted
from modelkit.protos.nodes import attribute
from modelkit.protos.types import UNKNOWN, Type, from_proto
from modelkit.protos.walk import all_tensors, bodies, copy_of


def link(node: Node, inputs: Sequence[Slot | None]) -> None:
    """Give a node other inputs."""
    journal = _changing(node)
    node.block.draft.edits.is_rewired = True
    for slot in filter(None, {*node.inputs}.difference(inputs)):
        journal.remove(slot.uses, node)
    for slot in filter(None, inputs):
        journal.put(slot.uses, node, None)
    journal.set(node, "inputs", list(inputs))
    journal.set(node, "is_settled", True)


def link_one(node: Node, position: int, slot: Slot | None) -> None:
    """Set one input of a node, or omit it."""
    inputs = [*node.inputs, *[None] * (position + 1 - len(node.inputs))]
    inputs[position] = slot
    while inputs and inputs[-1] is None:
        inputs.pop()
    link(node, inputs)


def write_attributes(node: Node, attributes: Iterable[bytes]) -> None:
    _changing(node).set(node, "attributes", tuple(attributes))


def set_attributes(node: Node, /, **values: Any) -> None:
    """Set some attributes of a node, in place of any references. None removes one."""
    given = (
        value if isinstance(value, AttributeProto) else attribute(name, value)
        for name, value in values.items()
        if value is not None
    )
    added = [proto.SerializeToString() for proto in given]

    def changed(old: Sequence[bytes]) -> tuple[bytes, ...]:
        return *(data for data in old if decoded(data).name not in values), *added

    write_attributes(node, changed(node.attributes))
    if node.references:
        node.block.draft.journal.set(node, "references", changed(node.references))


def set_operator(node: Node, op_type: str, operator: Operator | None = None) -> None:
    """Have a node call another operator or function, or another version."""
    journal = node.block.draft.journal if op_type == node.op_type else _changing(node)
    journal.set(node, "op_type", op_type)
    journal.set(
        node, "operator", operator or node.block.draft.domains.imported(node.domain, op_type)
    )


def become(node: Node, op_type: str, inputs: Sequence[Slot | None], /, **attributes: Any) -> None:
    """Make a node another call of a standard operator, with the same outputs."""
    node.block.draft.journal.set(node, "references", ())
    set_operator(node, op_type)
    write_attributes(node, ())
    set_attributes(node, **attributes)
    link(node, inputs)


def set_outputs(node: Node, outputs: Sequence[Slot | None]) -> None:
    _changing(node).set(node, "outputs", list(outputs))
    node.block.draft.edits.is_rewired = True
    node.block.draft.computed.pop(node, None)


def add(
    block: Block, op_type: str, inputs: Sequence[Slot], type: Type = UNKNOWN, **attributes: Any
) -> Slot:
    """The one output of a new node, which is taken to have this type."""
    node = Node(block, "", op_type, list(inputs))
    set_attributes(node, **attributes)
    return block.draft.add_node(node, [Fact(type)])[0]


def copy_node(node: Node, inputs: Sequence[Slot | None], operator: Operator | None = None) -> Node:
    """Add a node like one that has no bodies, on other inputs. Its outputs have the same facts."""
    draft = node.block.draft
    copy = Node(draft.block, node.domain, node.op_type, list(inputs), node.attributes)
    copy.references, copy.operator = node.references, operator or node.operator
    take_notes(copy, node)
    omitted = [position for position, slot in enumerate(node.outputs) if not slot]
    draft.add_node(copy, [slot.fact if slot else NOTHING for slot in node.outputs], omitted)
    return copy


def take_notes(new: Node, old: Node) -> None:
    """Give a new node the name, notes and comments of one that it stands for."""
    new.name, new.comments = new.name or old.name, new.comments or old.comments
    if old.source is not None and new.source is None and has_notes(old.source):
        new.source = copy_of(old.source)
        for field in ("name", "overload", "device_configurations", "attribute"):
            new.source.ClearField(field)


def redefine(old: Slot, new: Slot) -> None:
    """Have the node that makes `new` make `old` instead, which so keeps its name and its uses."""
    maker, journal = new.node, old.block.draft.journal
    assert maker is not None
    move_uses(new, old)
    set_outputs(maker, [old if slot is new else slot for slot in maker.outputs])
    if old.node in old.block.kept:
        journal.put(old.block.kept, maker, Slot(old.block, NOTHING, maker))
    journal.set(old, "node", maker)


def move_uses(old: Slot, new: Slot) -> None:
    """Have all that reads `old` read `new`."""
    for use in list(old.uses):
        if isinstance(use, Node):
            link(use, [new if slot is old else slot for slot in use.inputs])
        else:
            point(use, new)


def point(output: Output, slot: Slot) -> None:
    """Put a value in an output's place, as it is."""
    draft = output.block.draft
    draft.edits.is_edited = draft.edits.is_rewired = True
    draft.journal.remove(output.slot.uses, output)
    draft.journal.set(output, "slot", slot)
    draft.journal.put(slot.uses, output, None)


def set_output(output: Output, slot: Slot) -> None:
    """Put a value in an output's place, or a copy that can be one. A main graph keeps the name."""
    block, old = output.block, output.slot
    if slot is old:
        return
    if not can_be_output(slot, block):
        slot = add(block, "Identity", [slot], slot.fact.type)
    for other in list(block.outputs) if block.owner is None else [output]:
        if other.slot is old:
            point(other, slot)
    if block.owner is None:
        block.draft.names.hand_over(old, slot)


def can_be_output(slot: Slot, block: Block) -> bool:
    return slot.node is not None and slot.block is block and not is_output(slot)


def can_copy(slot: Slot) -> bool:
    """Whether an Identity takes a value. That of opset 13 takes no sequence."""
    return accepts(slot.block.draft.domains.operator("", "Identity").inputs[0], slot.fact.type)


def set_input_type(slot: Slot, type: Type | TypeProto) -> None:
    """Declare an input of the main graph anew."""
    draft, info = slot.block.draft, named(slot, slot.info)
    if isinstance(type, TypeProto):
        info.type.CopyFrom(type)
    else:
        write_type(info.type, type)
    for sources in draft.size_sources.values():
        draft.journal.remove(sources, slot)
    draft.journal.set(slot, "info", info)
    draft.journal.set(slot, "fact", Fact(from_proto(info.type)))
    draft.note_sizes(slot)
    draft.edits.is_edited = draft.edits.is_retyped = True


def set_tensor(slot: Slot, tensor: TensorProto | SparseTensorProto) -> None:
    """Give an initializer other data, and leave it its notes."""
    if isinstance(slot.tensor, TensorProto) and isinstance(tensor, TensorProto):
        copy_notes(slot.tensor, tensor)
    slot.block.draft.journal.set(slot, "tensor", tensor)


def store_as_node(slot: Slot) -> None:
    """Make a sparse initializer a Constant node."""
    draft, node = slot.block.draft, Node(slot.block, "", "Constant", [])
    set_attributes(node, sparse_value=slot.tensor)
    set_outputs(node, [slot])
    draft.append(node)
    draft.journal.set(slot, "node", node)
    draft.journal.set(slot, "tensor", None)


def store_as_initializer(node: Node) -> None:
    """Make a Constant node with a dense tensor an initializer."""
    slot, journal = result(node), node.block.draft.journal
    journal.set(slot, "tensor", attributes_of(node)["value"].t)
    journal.set(slot, "serial", node.serial)
    journal.set(slot, "node", None)
    retire(node)


def sweep(block: Block, *, again: bool = False) -> Iterator[Node]:
    """Each live node of a block. Those added meanwhile take its place, and with `again` follow."""
    pending = list(in_dependency_order(block) if block.draft.edits.is_rewired else block.nodes)
    pending.reverse()
    done = block.nodes = []
    with block.draft.inside(block):
        while pending:
            if (node := pending.pop()).is_alive:
                start = len(done)
                yield node
                if again:
                    pending += reversed(done[start:])
                    del done[start:]
                done.append(node)


def drop_unused(block: Block, kept: Iterable[Slot] = ()) -> int:
    """Remove what came with the model unused, and return how much that was."""
    remaining = {slot: slot for slot in kept}
    unused = [slot for slot in block.kept.values() if slot not in remaining]
    block.draft.journal.set(block, "kept", remaining)
    release(unused)
    return len(unused)


def set_name(node: Node, name: str) -> None:
    """Name a node. onnxruntime refuses two nodes of one name in one graph."""
    checked_text("a node's name", name)
    draft = node.block.draft
    if name and (holder := _other_holder(node, name)) and holder.name == name:
        raise BuildValueError(
            printable(f"another {holder.op_type} node is named '{name}'; choose another name")
        )
    draft.journal.set(node, "name", name)
    draft.journal.put(node.block.node_names, name, node)
    node.is_intact = False


def free_name(node: Node, wanted: str) -> None:
    """Give a node a name like this one that no node beside it has."""
    block, name = node.block, wanted
    while _other_holder(node, name):
        block.draft.journal.put(block.last_numbers, wanted, block.last_numbers.get(wanted, 1) + 1)
        name = f"{wanted}_{block.last_numbers[wanted]}"
    set_name(node, name)


def _other_holder(node: Node, name: str) -> Node | None:
    holder = node.block.node_names.get(name)
    return holder if holder and holder is not node and holder.is_alive else None


def under_name(slot: Slot, name: str) -> Slot:
    """The slot itself if it can take the name, and otherwise an Identity of it."""
    draft = slot.block.draft
    if slot.name != name and not (slot.is_generated and slot.node):
        slot = identity(draft.root, slot)
    draft.names.assign(slot, name)
    return slot


def identity(block: Block, slot: Slot) -> Slot:
    node = Node(block, "", "Identity", [slot])
    [copy] = block.draft.add_node(node, [NOTHING])
    require_sound(node, infer_new(node))
    return copy


def drop_output(output: Output) -> None:
    draft, slot = output.block.draft, output.slot
    draft.journal.remove(output.block.outputs, output)
    draft.journal.remove(slot.uses, output)
    draft.journal.remove(draft.edits.faults, output)
    draft.journal.set(slot, "is_generated", slot.node is not None)


def release(slots: Iterable[Slot]) -> None:
    """Take the nodes that have lost their last use out of the graph."""
    pending = list(slots)
    # A node is met once for each output, so each search goes on where the last one stopped.
    in_use: dict[Node, list[Slot | None]] = {}
    while pending:
        node = pending.pop().node
        if node and node.is_alive:
            outputs = in_use[node] = in_use.get(node) or node.outputs.copy()
            while outputs and not (outputs[-1] and outputs[-1].uses):
                outputs.pop()
            if not outputs:
                pending += node.reads()
                retire(node)


def _unneeded_readers(slot: Slot) -> list[Node]:
    """The nodes that follow from an input, none of which may be needed."""
    nodes: dict[Node, None] = {}
    pending = list(slot.uses)
    while pending:
        use = pending.pop()
        node = use if isinstance(use, Node) else use.block.owner
        if node is None or node in node.block.kept:
            raise BuildError(f"input {slot.name!r} is still in use; replace it before dropping it")
        if node not in nodes:
            nodes[node] = None
            pending += (other for output in node.outputs if output for other in output.uses)
    return list(nodes)


def retire(node: Node) -> None:
    draft = node.block.draft
    draft.journal.set(node, "is_alive", False)
    draft.journal.remove(node.block.kept, node)
    draft.journal.remove(draft.edits.faults, node)
    for use, slot in uses_within(node):
        draft.journal.remove(slot.uses, use)


def uses_within(node: Node) -> Iterator[tuple[Node | Output, Slot]]:
    """Each use in a node and in its bodies, with the value that it reads."""
    for member in (node, *(inner for body in node.bodies for inner in body.all_nodes())):
        yield from ((member, slot) for slot in member.inputs if slot)
        yield from ((output, output.slot) for body in member.bodies for output in body.outputs)


def drop_input(slot: Slot) -> None:
    """Remove an input of the main graph. One with a default becomes a constant."""
    draft = slot.block.draft
    if slot.tensor is None:
        for node in _unneeded_readers(slot):
            retire(node)
        draft.names.release(slot)
    draft.journal.remove(draft.root.inputs, slot)
    for size in sizes_in(slot.fact.type):
        draft.journal.remove(draft.size_sources.get(str(size), {}), slot)
    draft.shared.clear()
    draft.computed.clear()
    draft.journal.on_undo(draft.computed.clear)


def redeclare(output: Output, declared: ValueInfoProto | None) -> None:
    """Give an output of the main graph another type or, with None, the one that is inferred."""
    draft = output.block.draft
    if declared is not None:
        info = ValueInfoProto() if output.info is None else copy_of(output.info)
        info.type.CopyFrom(declared.type)
        draft.journal.set(output, "info", info)
        draft.journal.set(output, "is_stated", True)
        draft.edits.followed.clear()
    draft.journal.set(output, "follows_inference", declared is None)
    draft.journal.set(output, "type_before", None)
    draft.journal.remove(draft.edits.faults, output)


def take_over(old: Slot, new: Slot) -> None:
    """Give a new initializer the name, place and notes of one that it is about to replace."""
    block, journal = old.block, old.block.draft.journal
    new.block, new.serial = block, old.serial
    new.follows_inference = old.follows_inference or new.fact.type != old.fact.type
    if isinstance(old.tensor, TensorProto) and isinstance(new.tensor, TensorProto):
        copy_notes(old.tensor, new.tensor)
    if block.loaded.get(old.name) is old:
        journal.put(block.loaded, old.name, new)
    block.draft.names.hand_over(old, new)
    if old in block.kept:
        journal.remove(block.kept, old)
        journal.put(block.kept, new, new)
    if old in block.inputs:
        new.info = old.info
        journal.put(block.inputs, new, block.inputs[old])
        journal.remove(block.inputs, old)


def _changing(node: Node) -> Journal:
    edits = node.block.draft.edits
    node.is_intact = False
    edits.is_edited = True
    return node.block.draft.journal


def copy_notes(old: TensorProto, new: TensorProto) -> None:
    new.metadata_props.extend(old.metadata_props)
    if old.doc_string:
        new.doc_string = with_escapes(old.doc_string)


# The names, doc strings and metadata of nodes and values.


def note_node(
    node: Node, name: str | None = None, doc: str | None = None, metadata: Metadata | None = None
) -> None:
    if name is not None:
        set_name(node, name)
    if doc is not None or metadata is not None:
        rest = copy_of(node.source or NodeProto())
        if doc is not None:
            rest.ClearField("doc_string")
        if metadata is not None:
            rest.ClearField("metadata_props")
        node.block.draft.journal.set(node, "source", noted(rest, doc, metadata))
        node.is_intact = False


def note_value(place: Slot | Output, doc: str, metadata: Metadata | None) -> None:
    """Add to the declaration of a value or an output. A new one has the type that is inferred."""
    if doc == "" and metadata is None:
        return
    journal = place.block.draft.journal
    info = noted(ValueInfoProto() if place.info is None else copy_of(place.info), doc, metadata)
    if place.info is None:
        journal.set(place, "follows_inference", True)
    journal.set(place, "info", info)


def with_notes(declared: ValueInfoProto | None, slot: Slot) -> ValueInfoProto | None:
    """A value's own declaration, with another's type."""
    if declared is None or slot.info is None:
        return declared or slot.info
    info = copy_of(slot.info)
    info.type.CopyFrom(declared.type)
    return info


def without_notes(model: ModelProto, needs_type: Container[str]) -> ModelProto:
    """A copy with no notes but the model's metadata, and `value_info` only for these values."""
    model = copy_of(model)
    parts: list[Any] = [*all_tensors(model)]
    for body in bodies(model):
        for position in reversed(range(len(body.value_info))):
            if body.value_info[position].name not in needs_type:
                del body.value_info[position]
        parts += (body, *body.node, *body.value_info)
        parts += (
            (*body.input, *body.output) if isinstance(body, GraphProto) else body.attribute_proto
        )
        parts += (attribute for node in body.node for attribute in node.attribute)
    for part in parts:
        part.ClearField("doc_string")
        if not isinstance(part, AttributeProto):
            part.ClearField("metadata_props")
    model.ClearField("doc_string")
    return model
