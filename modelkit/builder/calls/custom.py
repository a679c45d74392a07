"""`op.custom`: a call of one of onnxruntime's operators, or of one that has no signature."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import NodeProto

from modelkit.builder.calls.append import as_slot
from modelkit.builder.calls.attributes import declaration
from modelkit.builder.calls.dispatch import add_proto, add_with_outputs
from modelkit.builder.calls.notes import split_notes
from modelkit.builder.handles import Wrap
from modelkit.errors import BuildValueError
from modelkit.graph.draft import Draft
from modelkit.graph.inference import infer_new, require_sound
from modelkit.graph.nodes import Slot
from modelkit.graph.notes import note_node
from modelkit.infer.facts import Fact
from modelkit.infer.shapes import is_complete
from modelkit.ops.contrib import MICROSOFT, contrib_hint
from modelkit.ops.schemas import Operator
from modelkit.protos.types import from_proto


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
