"""`op.custom`: a call of one of onnxruntime's operators, or of one that has no signature."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import NodeProto

from modelkit.builder.calls.append import add_call, as_slot
from modelkit.builder.calls.attributes import declaration
from modelkit.builder.calls.bind import bind
from modelkit.builder.calls.dispatch import add_proto, with_operands
from modelkit.builder.handles import Wrap
from modelkit.errors import BuildError, BuildValueError, did_you_mean, printable
from modelkit.graph.draft import Draft
from modelkit.graph.inference import infer_new, require_sound
from modelkit.graph.nodes import Slot
from modelkit.infer.facts import Fact
from modelkit.infer.shapes import is_complete
from modelkit.protos.contrib import MICROSOFT, contrib_hint
from modelkit.protos.schemas import Operator
from modelkit.protos.types import from_proto


def bind_contrib(
    operator: Operator, args: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any], list[int]]:
    """Like `bind`, with the positions of the outputs to return. `outputs` may list their names."""
    asked = keywords.get("outputs")
    if not isinstance(asked, list | tuple):
        inputs, attributes, count = bind(operator, args, keywords)
        return inputs, attributes, list(range(count))
    names = [formal.name for formal in operator.outputs]
    for name in asked:
        if name not in names:
            hint = did_you_mean(str(name), names) or f"; it has {', '.join(names)}"
            raise BuildValueError(f"{operator.name} has no output {printable(str(name))}{hint}")
    for formal in operator.outputs:
        if not formal.optional and formal.name not in asked:
            raise BuildValueError(f"{operator.name} cannot leave out its output {formal.name}")
    positions = list(map(names.index, asked))
    counted = {**keywords, "outputs": max(positions, default=-1) + 1}
    return *bind(operator, args, counted)[:2], positions


def add_contrib(
    draft: Draft,
    operator: Operator,
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    version: int | None,
) -> list[Slot]:
    """Add one of onnxruntime's operators, checked and inferred like a standard one."""
    try:
        inputs, attributes, positions = bind_contrib(operator, args, keywords)
    except BuildError as error:
        raise with_operands(error, args, keywords) from None
    if operator.domain and (version is not None or operator.domain not in draft.domains.pinned):
        draft.domains.require(operator.domain, operator.name, version or 1)
    omitted = set(range(max(positions))).difference(positions)
    slots = add_call(draft, operator, inputs, attributes, max(positions) + 1, omitted=omitted)
    made = dict(zip(sorted(set(positions)), slots, strict=True))
    return [made[position] for position in positions]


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
    faults = infer_new(node)
    if function is not None or proto.domain != MICROSOFT:  # It may be for a later onnxruntime.
        require_sound(node, faults)
    for slot, spec in zip(node.outputs, specs, strict=False):
        if slot:
            info = declaration(spec)
            slot.fact = Fact(from_proto(info.type))
            slot.info = info if is_complete(slot.fact.type) else None
    draft.doubts.clear()
    return list(node.outputs)
