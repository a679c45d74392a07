"""Node and value-info protos, unchecked against schemas."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from onnx import AttributeProto, NodeProto, TypeProto, ValueInfoProto, helper

from modelkit.errors import BuildTypeError, printable, require_utf8
from modelkit.protos.attributes import attribute
from modelkit.protos.metadata import Metadata, noted, set_metadata
from modelkit.protos.types import Type, as_type


def node(
    op_type: str,
    inputs: Iterable[Any],
    outputs: Iterable[Any],
    *,
    name: str = "",
    domain: str = "",
    doc: str = "",
    metadata: Any = None,
    **attributes: Any,
) -> NodeProto:
    """Make a `NodeProto`, which is not checked against the operator's schema.

    Args:
        op_type: The operator.
        inputs: Names, or protos that have one. None omits an input.
        outputs: The same.
        name: The node's name.
        domain: The operator's domain.
        doc: The node's doc string.
        metadata: Its metadata entries, as a dict.
        **attributes: Values as `mk.attribute` takes them; None omits one. An `AttributeProto`
            keeps its own name, so it can be one such as `domain`.

    Example:
        >>> print(mk.text.to_text(mk.node("Elu", ["x"], ["y"], alpha=0.5)))
        y = Elu(x) <alpha = 0.5>
    """
    for key, text in (("name", name), ("doc", doc)):
        if not isinstance(text, str | None):
            raise BuildTypeError(f"{key} is a string; pass an attribute of that name as {key}_=")
    require_utf8(op_type, name, domain, doc, *attributes)
    proto = helper.make_node(
        op_type, _names(inputs), _names(outputs), name or None, doc or None, domain or None
    )
    if isinstance(metadata, Mapping):
        set_metadata(proto, metadata)
    else:  # No attribute is a dict, so anything else is one.
        attributes["metadata"] = metadata
    for key, value in attributes.items():
        if isinstance(value, AttributeProto):
            proto.attribute.append(value)
            proto.attribute[-1].name = value.name or key
        elif value is not None:
            proto.attribute.append(attribute(key, value))
    return proto


def value_info(
    name: str, type: Type | TypeProto, *, doc: str = "", metadata: Metadata | None = None
) -> ValueInfoProto:
    """Make a `ValueInfoProto`, which declares the type of the value `name`.

    Args:
        name: The value's name.
        type: Its type.
        doc: Its doc string.
        metadata: Its metadata entries.

    Example:
        >>> mk.value_info("x", mk.float32["N"]).type == mk.float32["N"].proto
        True
    """
    require_utf8(name)
    proto = type if isinstance(type, TypeProto) else as_type(type).proto
    return noted(helper.make_value_info(name, proto), doc, metadata)


def describe_node(proto: NodeProto) -> str:
    """How messages name a node: by its own name, or else by its first output."""
    if proto.name:
        return printable(f"{proto.op_type} node '{proto.name}'")
    output = next(filter(None, proto.output), None)
    return printable(f"{proto.op_type} node" + (f" for '{output}'" if output else ""))


def _names(values: Iterable[Any]) -> list[str]:
    listed = [values] if isinstance(values, str) else values
    names = ["" if value is None else getattr(value, "name", value) for value in listed]
    for name in names:
        if not isinstance(name, str):
            raise BuildTypeError(f"a node's inputs and outputs are names, not {name!r}")
    require_utf8(*names)
    return names
