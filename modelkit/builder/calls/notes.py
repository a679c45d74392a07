"""The name, doc string and metadata that a call may give its node, and those of values."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from onnx import NodeProto, ValueInfoProto

from modelkit.graph import edit
from modelkit.graph.nodes import Node, Output, Slot
from modelkit.protos.metadata import Metadata, noted
from modelkit.protos.walk import copy_of

NOTES = frozenset({"name", "doc", "metadata"})


def split_notes(
    keywords: Mapping[str, Any], own: Collection[str] = ()
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords that describe the node, and the others. The callee has parameters `own`."""
    notes = {key: keywords[key] for key in NOTES.intersection(keywords).difference(own)}
    return notes, {key: value for key, value in keywords.items() if key not in notes}


def note_node(
    node: Node, name: str | None = None, doc: str | None = None, metadata: Metadata | None = None
) -> None:
    if name is not None:
        edit.set_name(node, name)
    if doc is not None or metadata is not None:
        rest = NodeProto.FromString(node.rest)
        if doc is not None:
            rest.ClearField("doc_string")
        if metadata is not None:
            rest.ClearField("metadata_props")
        node.block.draft.journal.set(node, "rest", noted(rest, doc, metadata).SerializeToString())


def note_value(place: Slot | Output, doc: str, metadata: Metadata | None) -> None:
    """Add to the declaration of a value or an output. A new one has the type that is inferred."""
    if doc == "" and metadata is None:
        return
    journal = place.block.draft.journal
    info = noted(ValueInfoProto() if place.info is None else copy_of(place.info), doc, metadata)
    if place.info is None:
        journal.set(place, "is_revised", True)
    journal.set(place, "info", info)


def with_notes(declared: ValueInfoProto | None, slot: Slot) -> ValueInfoProto | None:
    """A value's own declaration, with another's type."""
    if declared is None or slot.info is None:
        return declared or slot.info
    info = copy_of(slot.info)
    info.type.CopyFrom(declared.type)
    return info
