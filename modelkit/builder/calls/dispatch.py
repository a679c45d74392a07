"""Choose the operator that a call means, and the way in which it is added."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

from onnx import AttributeProto, GraphProto, NodeProto

from modelkit.builder.calls import bodies
from modelkit.builder.calls.append import add_call, input_slots
from modelkit.builder.calls.bind import bind, bind_outputs
from modelkit.builder.calls.notes import NOTES, split_notes
from modelkit.builder.calls.plain import add_plain
from modelkit.builder.calls.subgraphs import Subgraph
from modelkit.builder.handles import Handle, Wrap, slot_of
from modelkit.errors import BuildError, BuildTypeError
from modelkit.graph.draft import Draft
from modelkit.graph.inference import infer_new, require_sound
from modelkit.graph.nodes import Node, Slot
from modelkit.graph.notes import note_node
from modelkit.graph.read import read_node
from modelkit.infer.flow import NOTHING
from modelkit.ops.contrib import find_contrib
from modelkit.ops.schema_attributes import schema_attribute
from modelkit.ops.schemas import Operator
from modelkit.protos.functions import callee_key
from modelkit.protos.versions import NEWEST_OPSETS, canonical_domain
from modelkit.protos.walk import all_nodes


def call_operator(
    draft: Draft,
    wrap: Wrap,
    domain: str,
    name: str,
    args: Sequence[Any],
    keywords: Mapping[str, Any],
) -> Any:
    """Add a standard operator, and return its one result or a tuple of them."""
    if slot := add_plain(draft, wrap, domain, name, args, keywords):
        return wrap(slot)
    slots = draft.journal.attempt(_add_standard, draft, wrap, domain, name, args, keywords)
    return wrap(slots[0]) if len(slots) == 1 else tuple(map(wrap, slots))


def with_operands(
    error: BuildError, args: Sequence[Any], keywords: Mapping[str, Any]
) -> BuildError:
    """The same error, with a line for each value that the call was given."""
    values = (x for x in (*args, *keywords.values()) if isinstance(x, Handle))
    operands = dict.fromkeys(f"\n  on {value._described}" for value in values)
    return error.as_kind(type(error), details="".join(operands))


def is_body(value: Any) -> bool:
    return isinstance(value, Subgraph) or (callable(value) and not isinstance(value, type))


def _add_standard(
    draft: Draft,
    wrap: Wrap,
    domain: str,
    name: str,
    args: Sequence[Any],
    keywords: Mapping[str, Any],
) -> list[Slot]:
    if keywords and not NOTES.isdisjoint(keywords):
        notes, keywords = split_notes(keywords)
        slots = _add_standard(draft, wrap, domain, name, args, keywords)
        if (node := slots[0].node) and node.op_type == name:  # An If may give way to a branch.
            note_node(node, **notes)
        return slots
    if keywords and isinstance(keywords.get("outputs"), list | tuple):
        operator = draft.domains.operator(domain, name, keywords)
        return add_with_outputs(draft, operator, args, keywords)
    try:
        operator = draft.domains.operator(domain, name, keywords)
        inputs, attributes, outputs = bind(operator, args, keywords)
    except BuildError as error:
        raise with_operands(error, args, keywords) from None
    if attributes and any(map(is_body, attributes.values())):
        return _add_traced(bodies.Tracer(draft, wrap), operator, inputs, attributes)
    if attributes and any(
        operator.attributes[key].kind == AttributeProto.GRAPH for key in attributes
    ):
        proto = NodeProto(op_type=operator.name, domain=operator.domain or None)
        proto.attribute.extend(schema_attribute(operator, *item) for item in attributes.items())
        node = add_proto(draft, wrap, proto, input_slots(draft, operator, inputs), outputs)
        require_sound(node, infer_new(node))
        return [slot for slot in node.outputs if slot]
    return add_call(draft, operator, inputs, attributes, outputs)


def add_with_outputs(
    draft: Draft, operator: Operator, args: Sequence[Any], keywords: Mapping[str, Any]
) -> list[Slot]:
    """Add a call whose `outputs` may list the names of those to return."""
    try:
        inputs, attributes, positions = bind_outputs(operator, args, keywords)
    except BuildError as error:
        raise with_operands(error, args, keywords) from None
    omitted = set(range(max(positions))).difference(positions)
    slots = add_call(draft, operator, inputs, attributes, max(positions) + 1, omitted=omitted)
    made = dict(zip(sorted(set(positions)), slots, strict=True))
    return [made[position] for position in positions]


def _add_traced(
    tracer: bodies.Tracer, operator: Operator, inputs: list[Any], attributes: dict[str, Any]
) -> list[Slot]:
    match operator.name:
        case "If":
            branches = attributes["then_branch"], attributes["else_branch"]
            return tracer.add_if_or_taken(inputs[0], *branches)
        case "Loop":
            return tracer.add_loop(inputs[0], inputs[1], inputs[2:], attributes["body"])
        case "Scan":
            return tracer.add_scan(inputs, attributes.pop("body"), attributes)
        case "SequenceMap":
            return tracer.add_sequence_map(inputs, attributes["body"])
    raise BuildTypeError(f"{operator.name} takes no Python function; a subgraph is a GraphProto")


def add_proto(
    draft: Draft,
    wrap: Wrap,
    proto: NodeProto,
    inputs: list[Slot | None],
    outputs: int,
    omitted: Container[int] = (),
) -> Node:
    """Add a node that may have subgraph protos, which capture the graph's values by name."""
    for inner in all_nodes(GraphProto(node=[proto])):
        domain = canonical_domain(inner.domain)
        if callee_key(inner) in draft.functions:
            continue
        if domain in NEWEST_OPSETS and not find_contrib(domain, inner.op_type, draft.opset):
            draft.domains.operator(domain, inner.op_type, [a.name for a in inner.attribute])
        elif domain not in draft.domains.pinned:
            draft.domains.require(domain, inner.op_type, 1)

    def find(name: str) -> Slot:
        slot = draft.names.look_up(name)
        draft.require_seen(draft.block, slot)
        return slot_of(draft, wrap(slot))

    node, draft.needs_checker = read_node(draft, proto, inputs, find), True
    draft.add_node(node, [NOTHING] * outputs, omitted)
    return node
