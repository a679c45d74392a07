"""Choose the operator that a call means, and the way in which it is added."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import AttributeProto, GraphProto, NodeProto

from modelkit.builder.calls import bodies
from modelkit.builder.calls.append import add_call, as_slot, input_slots
from modelkit.builder.calls.attributes import declaration
from modelkit.builder.calls.bind import bind
from modelkit.builder.handles import Handle, Wrap, slot_of
from modelkit.errors import BuildError, BuildTypeError, BuildValueError
from modelkit.graph.draft import Draft
from modelkit.graph.inference import infer_new, require_sound
from modelkit.graph.nodes import Slot
from modelkit.graph.read import read_node
from modelkit.infer.facts import Fact
from modelkit.infer.flow import NOTHING
from modelkit.infer.shapes import is_complete
from modelkit.protos.schema_attributes import schema_attribute
from modelkit.protos.schemas import NEWEST_OPSETS, Operator, canonical_domain
from modelkit.protos.types import from_proto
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
    slots = draft.journal.attempt(_add_standard, draft, wrap, domain, name, args, keywords)
    return wrap(slots[0]) if len(slots) == 1 else tuple(map(wrap, slots))


def add_custom(
    draft: Draft,
    wrap: Wrap,
    proto: NodeProto,
    inputs: Sequence[Any],
    dtypes: Sequence[Any],
    specs: Sequence[Any],
    version: int | None,
) -> list[Slot]:
    """Add a node of another domain. `specs` are the types of its outputs, if they are given."""
    function = draft.functions.get((proto.domain, proto.op_type, ""))
    if not specs and function is None:
        raise BuildValueError(
            f"the output type of {proto.domain}.{proto.op_type} cannot be inferred; "
            "pass types=x.type, or a list with one type for each output"
        )
    if version is not None:
        draft.domains.require(proto.domain, proto.op_type, version)
    count = len(specs) if specs or function is None else len(function.output)
    pairs = zip(inputs, dtypes, strict=True)
    operands = [None if x is None else as_slot(draft, x, dtype) for x, dtype in pairs]
    slots = _add_proto(draft, wrap, proto, operands, count)
    for slot, info in zip(slots, map(declaration, specs), strict=False):
        slot.fact = Fact(from_proto(info.type))
        slot.info = info if is_complete(slot.fact.type) else None
    draft.doubts.clear()
    return slots


def is_body(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def _add_standard(
    draft: Draft,
    wrap: Wrap,
    domain: str,
    name: str,
    args: Sequence[Any],
    keywords: Mapping[str, Any],
) -> list[Slot]:
    try:
        operator = draft.domains.operator(domain, name, keywords)
        inputs, attributes, outputs = bind(operator, args, keywords)
    except BuildError as error:
        values = (x for x in (*args, *keywords.values()) if isinstance(x, Handle))
        operands = dict.fromkeys(f"\n  on {value._described}" for value in values)
        raise type(error)(str(error) + "".join(operands)) from None
    if attributes and any(map(is_body, attributes.values())):
        return _add_traced(bodies.Tracer(draft, wrap), operator, inputs, attributes)
    if attributes and any(
        operator.attributes[key].kind == AttributeProto.GRAPH for key in attributes
    ):
        proto = NodeProto(op_type=operator.name, domain=operator.domain or None)
        proto.attribute.extend(schema_attribute(operator, *item) for item in attributes.items())
        return _add_proto(draft, wrap, proto, input_slots(draft, operator, inputs), outputs)
    return add_call(draft, operator, inputs, attributes, outputs)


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


def _add_proto(
    draft: Draft, wrap: Wrap, proto: NodeProto, inputs: list[Slot | None], outputs: int
) -> list[Slot]:
    """Add a node that may have subgraph protos, which capture the graph's values by name."""
    for inner in all_nodes(GraphProto(node=[proto])):
        domain = canonical_domain(inner.domain)
        if domain in NEWEST_OPSETS:
            draft.domains.operator(domain, inner.op_type, [a.name for a in inner.attribute])
        elif domain not in draft.domains.pinned:
            draft.domains.require(domain, inner.op_type, 1)

    def find(name: str) -> Slot:
        slot = draft.names.look_up(name)
        draft.require_seen(draft.block, slot)
        return slot_of(draft, wrap(slot))

    node = read_node(draft, proto, inputs, find)
    slots = draft.add_node(node, [NOTHING] * outputs)
    require_sound(node, infer_new(node))
    return slots
