"""`op`: every standard operator as a function, and as a method of values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onnx import AttributeProto, GraphProto, NodeProto

from modelkit.builder import bodies, eager, surface
from modelkit.builder.adopt import adopt_node, by_name
from modelkit.builder.arguments import bind
from modelkit.builder.calls import add_call, as_slot, input_slots
from modelkit.builder.domains import Domains
from modelkit.builder.draft import TRACING, Draft
from modelkit.builder.journal import Journal
from modelkit.builder.literals import dtype_beside
from modelkit.builder.records import Handle, Node, Slot
from modelkit.builder.specs import declaration
from modelkit.builder.value import Value
from modelkit.errors import BuildError, BuildTypeError, BuildValueError
from modelkit.infer.facts import Fact
from modelkit.infer.shapes import is_complete
from modelkit.protos import nodes
from modelkit.protos.schema_attributes import schema_attribute
from modelkit.protos.schemas import (
    DEFAULT_OPSET,
    NEWEST_OPSETS,
    Operator,
    canonical_domain,
)
from modelkit.protos.traits import RANDOM_OPERATORS
from modelkit.protos.types import from_proto
from modelkit.protos.walk import all_nodes


class Operators(surface.DefaultOperators):
    """The operators of ONNX, with its semantics and defaults: `op.Conv(x, w, pads=[1] * 4)`.

    Inputs go by position or by name, and attributes by keyword. `outputs=n` asks for optional or
    variadic outputs. The graph comes from the operands; with arrays alone the result is computed
    at once. `op.ml`, `op.preview` and `op.training` hold the other standard domains.
    """

    def __init__(self, draft: Draft | None = None) -> None:
        super().__init__(draft)
        self.ml = surface.MlOperators(draft)
        self.preview = surface.PreviewOperators(draft)
        self.training = surface.TrainingOperators(draft)

    def custom(
        self,
        op_type: str,
        /,
        *inputs: Any,
        domain: str = "",
        types: Any = None,
        version: int | None = None,
        **attributes: Any,
    ) -> Any:
        """Call an operator of any domain. `types` is its output's type, or a list of them.

        `version` is the domain's version to import, which is 1 unless given.
        """
        domain = canonical_domain(domain)
        specs = list(types) if isinstance(types, list | tuple) else [types] * (types is not None)
        if domain in NEWEST_OPSETS:
            counted = {"outputs": len(specs)} if specs else {}
            return call(self._draft, domain, op_type, inputs, counted | attributes)
        if attributes.pop("outputs", len(specs)) != len(specs):
            raise BuildValueError(
                f"{op_type} has one output for each of types=; leave out outputs="
            )
        draft = self._draft or find_draft(inputs)
        proto = nodes.node(op_type, [], [], domain=domain, **attributes)
        dtypes = [dtype_beside(operand, inputs) for operand in inputs]
        if draft is None:
            values = [eager.as_data(*pair) for pair in zip(inputs, dtypes, strict=True)]
            opsets = _eager_domains().pinned | {domain: version or 1}
            results = eager.run(domain, op_type, values, proto.attribute, len(specs) or 1, opsets)
            return _one_or_tuple(results)
        slots = draft.journal.attempt(_add_custom, draft, proto, inputs, dtypes, specs, version)
        return _one_or_tuple([Value(slot) for slot in slots])


def call(
    draft: Draft | None, domain: str, name: str, args: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    """Add a standard operator to the operands' graph, or compute it if they have none."""
    draft = draft or find_draft(args) or find_draft(keywords.values())
    if draft is None and (name in RANDOM_OPERATORS or any(map(_is_body, keywords.values()))):
        draft = TRACING.get()
        if draft is None:
            reason = "draws new numbers on each run" if name in RANDOM_OPERATORS else "has a body"
            raise BuildError(f"{name} {reason}, so it needs a graph; call g.op.{name}(...)")
    if draft is None and name == "SequenceEmpty":  # An empty list would forget its element type.
        draft = TRACING.get()
    if draft is None:
        domains = _eager_domains()
        operator = domains.operator(domain, name, keywords)
        opsets = domains.current()
        return _one_or_tuple(eager.compute(operator, *bind(operator, args, keywords), opsets))
    slots = draft.journal.attempt(_add_standard, draft, domain, name, args, keywords)
    return Value(slots[0]) if len(slots) == 1 else tuple(map(Value, slots))


def find_draft(operands: Iterable[Any]) -> Draft | None:
    """The graph of the first value among operands, or in a list among them."""
    for operand in operands:
        if isinstance(operand, Handle):
            return operand._draft
        if isinstance(operand, list | tuple) and (draft := find_draft(operand)):
            return draft
    return None


def _add_standard(
    draft: Draft, domain: str, name: str, args: Sequence[Any], keywords: Mapping[str, Any]
) -> list[Slot]:
    try:
        operator = draft.domains.operator(domain, name, keywords)
        inputs, attributes, outputs = bind(operator, args, keywords)
    except BuildError as error:
        values = (x for x in (*args, *keywords.values()) if isinstance(x, Value))
        operands = dict.fromkeys(f"\n  on {value._described}" for value in values)
        raise type(error)(str(error) + "".join(operands)) from None
    if attributes and any(map(_is_body, attributes.values())):
        return _add_traced(draft, operator, inputs, attributes)
    if attributes and any(
        operator.attributes[key].kind == AttributeProto.GRAPH for key in attributes
    ):
        return _add_with_protos(draft, operator, inputs, attributes, outputs)
    return add_call(draft, operator, inputs, attributes, outputs)


def _is_body(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def _add_traced(
    draft: Draft, operator: Operator, inputs: list[Any], attributes: dict[str, Any]
) -> list[Slot]:
    match operator.name:
        case "If":
            return bodies.add_if_or_taken(
                draft, inputs[0], attributes["then_branch"], attributes["else_branch"]
            )
        case "Loop":
            return bodies.add_loop(draft, inputs[0], inputs[1], inputs[2:], attributes["body"])
        case "Scan":
            return bodies.add_scan(draft, inputs, attributes.pop("body"), attributes)
        case "SequenceMap":
            return bodies.add_sequence_map(draft, inputs, attributes["body"])
    raise BuildTypeError(f"{operator.name} takes no Python function; a subgraph is a GraphProto")


def _add_with_protos(
    draft: Draft, operator: Operator, inputs: list[Any], attributes: dict[str, Any], outputs: int
) -> list[Slot]:
    proto = NodeProto(
        op_type=operator.name,
        domain=operator.domain or None,
        output=[f"output_{i}" for i in range(outputs)],
        attribute=[schema_attribute(operator, *item) for item in attributes.items()],
    )
    return draft.add_node(*_adopt(draft, proto, input_slots(draft, operator, inputs)))


def _adopt(
    draft: Draft, proto: NodeProto, inputs: list[Slot | None]
) -> tuple[Node, tuple[Fact, ...]]:
    for inner in all_nodes(GraphProto(node=[proto])):
        domain = canonical_domain(inner.domain)
        if domain in NEWEST_OPSETS:
            draft.domains.operator(domain, inner.op_type, [a.name for a in inner.attribute])
        elif domain not in draft.domains.pinned:
            draft.domains.require(domain, inner.op_type, 1)
    return adopt_node(draft, proto, inputs, lambda name: by_name(draft, name))


def _add_custom(
    draft: Draft,
    proto: NodeProto,
    inputs: Sequence[Any],
    dtypes: Sequence[Any],
    specs: Sequence[Any],
    version: int | None,
) -> list[Slot]:
    function = draft.functions.get((proto.domain, proto.op_type, ""))
    if not specs and function is None:
        raise BuildValueError(
            f"the output type of {proto.domain}.{proto.op_type} cannot be inferred; "
            "pass types=x.type, or a list with one type for each output"
        )
    if version is not None:
        draft.domains.require(proto.domain, proto.op_type, version)
    count = len(specs) if specs or function is None else len(function.output)
    proto.output.extend(f"output_{i}" for i in range(count))
    pairs = zip(inputs, dtypes, strict=True)
    node, facts = _adopt(
        draft, proto, [None if x is None else as_slot(draft, x, d) for x, d in pairs]
    )
    infos = [declaration(spec) for spec in specs]
    slots = draft.add_node(node, [Fact(from_proto(info.type)) for info in infos] or facts)
    for slot, info in zip(slots, infos, strict=False):
        slot.info = info if is_complete(slot.fact.type) else None
    return slots


def _eager_domains() -> Domains:
    draft = TRACING.get()
    return Domains(draft.domains.pinned if draft else DEFAULT_OPSET, Journal())


def _one_or_tuple(results: list[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


surface.Namespace._call = call

op = Operators()
