"""Choose the operator that a call means, and the way in which it is added."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto

from modelkit.builder.calls import bodies
from modelkit.builder.calls.append import add_call, as_slot, input_slots
from modelkit.builder.calls.arguments import (
    NOTES,
    bind,
    bind_outputs,
    declaration,
    encode_attributes,
    split_notes,
)
from modelkit.builder.calls.bodies import Subgraph
from modelkit.builder.handles import Handle, Wrap, has_slot, slot_of
from modelkit.errors import BuildError, BuildTypeError, BuildValueError, unheard
from modelkit.graph.draft import Draft
from modelkit.graph.edit import note_node
from modelkit.graph.inference import infer_new, require_sound
from modelkit.graph.journal import users_origin
from modelkit.graph.nodes import Node, Slot
from modelkit.graph.read import read_node
from modelkit.infer.facts import Conflict, Fact, is_complete
from modelkit.infer.flow import NOTHING
from modelkit.infer.node import is_remembered, recall
from modelkit.ops.contrib import MICROSOFT, contrib_hint, find_contrib
from modelkit.ops.schemas import Operator, find_operator
from modelkit.ops.signature import schema_attribute
from modelkit.ops.traits import VECTORS
from modelkit.protos.arrays import NUMERIC
from modelkit.protos.elements import Array
from modelkit.protos.functions import callee_key
from modelkit.protos.types import from_proto
from modelkit.protos.versions import NEWEST_OPSETS, canonical_domain
from modelkit.protos.walk import all_nodes

# The short way for most calls: values and arrays in, plain attributes, and one output.
# It changes nothing until the call is known to be right, so it needs no attempt. Any other call,
# and any mistake, is left to the general way, which also works out once what is remembered here.

_PLAIN = frozenset({int, float, str})
_LONGEST_LIST = 16
_ARRAY = np.ndarray


def add_plain(
    draft: Draft,
    value_type: object,
    domain: str,
    name: str,
    args: Sequence[Any],
    keywords: Mapping[str, Any],
) -> Slot | None:
    """The output of the new node, or None if the call is not plain."""
    tracing = draft.tracing
    if tracing.references or tracing.intercept or draft.target:
        return None
    key: tuple[Any, ...] = domain, name, draft.domains.pinned.get(domain), len(args)
    for keyword, value in keywords.items():
        kind = type(value)
        if kind not in _PLAIN and value is not None and not _is_short_list(value):
            return None
        # Python holds 1 equal to 1.0, and 0.0 to -0.0.
        key += keyword, kind, value if value and kind in _PLAIN else repr(value)
    form = _FORMS.get(key) or _remember(key, keywords)
    operator, attributes, vectors, constants = form
    if operator is None:
        return None
    slots: list[Any] = []
    facts, block, has_arrays = [], draft.block, False
    operand: Any
    for operand in (*args, *constants) if constants else args:
        if type(operand) is value_type or (has_slot(operand) and not operand._is_weak):
            slot = operand._slot
            if slot.block is not block and not (slot.block.is_open and slot.block.draft is draft):
                return None
            if not (slot.node.is_alive if slot.node else draft.names.holds(slot)):
                return None
            facts.append(slot.fact)
        elif type(operand) is _ARRAY and operand.dtype in NUMERIC:
            tensor, fact = draft.constants.entry(operand)
            if (slot := draft.pooled.get(id(tensor))) is None:
                slot, has_arrays = (tensor, fact), True
            facts.append(fact)
        else:
            return None
        slots.append(slot)
    try:
        [fact] = recall(operator, tuple(facts), attributes, 1)
    except Conflict:
        return None
    if vectors and any(getattr(facts[i].type, "shape", None) == () for i in vectors):
        return None  # A lone integer is made a list.
    if has_arrays:
        slots = [draft.pool(*slot) if type(slot) is tuple else slot for slot in slots]
    node = Node(block, domain, name, slots, attributes)
    node.operator, node.origin = operator, users_origin(tracing.skips_libraries)
    node.outputs.append(slot := Slot(block, fact, node))
    draft.names.generate(slot, name)
    draft.append(node)
    return slot


class _Form(NamedTuple):
    """What binding gives for any plain operands. There is no operator if that depends on them."""

    operator: Operator | None = None
    attributes: tuple[bytes, ...] = ()
    vectors: tuple[int, ...] = ()
    constants: tuple[Array, ...] = ()
    """The inputs that keywords give, as `axes=[0]` does."""


_FORMS: dict[tuple[Any, ...], _Form] = {}
_MOST_FORMS = 4096


def _remember(key: tuple[Any, ...], keywords: Mapping[str, Any]) -> _Form:
    domain, name, version, count = key[:4]
    operator, form = find_operator(domain, name, version) if version else None, _Form()
    if operator and not (operator.deprecated or operator.outputs[-1].variadic):
        with suppress(BuildError), unheard():
            inputs, attributes, outputs = bind(operator, [...] * count, keywords)
            encoded = encode_attributes(operator, attributes)
            constants = [_as_vector(operator, *given) for given in enumerate(inputs[count:], count)]
            is_plain = inputs[:count] == [...] * count and all(x is not None for x in constants)
            if is_plain and outputs == 1 and is_remembered(encoded):
                vectors = (i for i in range(count) if operator.input_at(i).name in VECTORS)
                form = _Form(operator, encoded, tuple(vectors), tuple(constants))
    if len(_FORMS) >= _MOST_FORMS:
        _FORMS.clear()
    _FORMS[key] = form
    return form


def _as_vector(operator: Operator, position: int, given: Any) -> Any:
    """A list of small integers as an array, if the input takes only int64. Otherwise None."""
    is_int64 = operator.input_at(position).allowed == {"tensor(int64)"} and type(given) is list
    is_small = is_int64 and all(type(x) is int and abs(x) < 2**63 for x in given)
    return np.array(given, np.int64) if is_small else None


def _is_short_list(value: Any) -> bool:
    is_short = type(value) in (list, tuple) and len(value) <= _LONGEST_LIST
    return is_short and _PLAIN.issuperset(map(type, value))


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


# `op.custom`: a call of one of onnxruntime's operators, or of one that has no signature.


def add_contrib(
    draft: Draft,
    operator: Operator,
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    version: int | None,
) -> list[Slot]:
    """Add one of onnxruntime's operators, checked and inferred like a standard one."""
    if operator.domain and (version is not None or operator.domain not in draft.domains.pinned):
        draft.domains.require(operator.domain, operator.name, version or 1)
    notes, keywords = split_notes(keywords)
    slots = add_with_outputs(draft, operator, args, keywords)
    assert slots[0].node
    note_node(slots[0].node, **notes)
    return slots


def add_declared(
    draft: Draft,
    wrap: Wrap,
    proto: NodeProto,
    inputs: Sequence[Any],
    dtypes: Sequence[Any],
    specs: Sequence[Any],
    version: int | None,
) -> list[Slot | None]:
    """Add a node whose outputs have the types `specs`, or that calls a function of the graph."""
    function = draft.functions.get((proto.domain, proto.op_type, ""))
    if not specs and function is None:
        advice = "pass types=x.type, or a list with one type for each output"
        if hint := contrib_hint(proto.domain, proto.op_type):
            advice = f"{hint} If not, {advice}"
        raise BuildValueError(
            f"the output type of {proto.domain}.{proto.op_type} cannot be inferred; {advice}"
        )
    if version is not None and proto.domain:
        draft.domains.require(proto.domain, proto.op_type, version)
    count = len(specs) if specs or function is None else len(function.output)
    omitted = {position for position, spec in enumerate(specs) if spec is None}
    pairs = zip(inputs, dtypes, strict=True)
    operands = [None if x is None else as_slot(draft, x, dtype) for x, dtype in pairs]
    node = add_proto(draft, wrap, proto, operands, count, omitted)
    note_node(node, node.name or None)
    faults = infer_new(node)
    if function is not None or proto.domain != MICROSOFT:  # It may be for a later onnxruntime.
        require_sound(node, faults)
    for slot, spec in zip(node.outputs, specs, strict=False):
        if slot:
            info = declaration(spec)
            slot.declared = from_proto(info.type)
            slot.fact = Fact(slot.declared)
            slot.info = info if is_complete(slot.fact.type) else None
    draft.edits.followed.clear()
    return list(node.outputs)
