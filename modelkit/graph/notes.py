"""The names, doc strings and metadata of nodes and values."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, ValueInfoProto

from modelkit.graph import edit
from modelkit.graph.nodes import Node, Output, Slot
from modelkit.protos.metadata import Metadata, noted
from modelkit.protos.walk import all_tensors, bodies, copy_of


def note_node(
    node: Node, name: str | None = None, doc: str | None = None, metadata: Metadata | None = None
) -> None:
    if name is not None:
        edit.set_name(node, name)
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
