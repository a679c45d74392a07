"""Attribute, node and value-info protos, unchecked against schemas."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from onnx import (
    AttributeProto,
    GraphProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    helper,
)

from modelkit.errors import (
    BuildTypeError,
    BuildValueError,
    ModelkitError,
    did_you_mean,
    printable,
    require_utf8,
)
from modelkit.protos.arrays import as_array, to_numpy
from modelkit.protos.elements import kind_of
from modelkit.protos.metadata import Metadata, noted, set_metadata
from modelkit.protos.tensors import decode_text, encode_text, tensor, to_array, to_dense
from modelkit.protos.types import Type, as_type, from_proto

# Attribute protos of all kinds, to and from plain values.

_A = AttributeProto

KIND_NAMES: dict[int, str] = {code: name for name, code in _A.AttributeType.items() if code}

FIELDS: dict[int, str] = {
    _A.FLOAT: "f",
    _A.INT: "i",
    _A.STRING: "s",
    _A.TENSOR: "t",
    _A.GRAPH: "g",
    _A.SPARSE_TENSOR: "sparse_tensor",
    _A.TYPE_PROTO: "tp",
    _A.FLOATS: "floats",
    _A.INTS: "ints",
    _A.STRINGS: "strings",
    _A.TENSORS: "tensors",
    _A.GRAPHS: "graphs",
    _A.SPARSE_TENSORS: "sparse_tensors",
    _A.TYPE_PROTOS: "type_protos",
}
"""The field that holds each kind of attribute."""

_CODES = {name: code for code, name in KIND_NAMES.items()}

LIST_KINDS: dict[int, int] = {
    code: _CODES[name + "S"] for code, name in KIND_NAMES.items() if name + "S" in _CODES
}
"""The kind of a list, by the kind of its items."""

ITEM_KINDS: dict[int, int] = {plural: single for single, plural in LIST_KINDS.items()}

_CLASSES: list[tuple[Any, int]] = [
    (int, _A.INT),
    (float, _A.FLOAT),
    (str | bytes, _A.STRING),
    (TensorProto | np.ndarray, _A.TENSOR),
    (GraphProto, _A.GRAPH),
    (SparseTensorProto, _A.SPARSE_TENSOR),
    (TypeProto | Type, _A.TYPE_PROTO),
]

_ENCODERS: dict[int, Callable[[Any], Any]] = {
    _A.STRING: encode_text,
    _A.TENSOR: lambda item: item if isinstance(item, TensorProto) else tensor(item),
    _A.TYPE_PROTO: lambda item: item if isinstance(item, TypeProto) else as_type(item).proto,
}

_DECODERS: dict[int, Callable[[Any], Any]] = {
    _A.STRING: decode_text,
    _A.TENSOR: to_array,
    _A.SPARSE_TENSOR: to_dense,
    _A.TYPE_PROTO: from_proto,
}


def attribute(name: str, value: Any, kind: Any = None, *, doc: str = "") -> AttributeProto:
    """Make an `AttributeProto` of any of the 14 kinds.

    Args:
        name: The attribute's name.
        value: A number, string, array, type or proto, or a list of one of those.
        kind: An `AttributeProto` constant or its name. By default it is inferred: ints mixed
            with floats are FLOATS, and an empty list needs a kind.
        doc: The attribute's doc string.

    Raises:
        BuildError: The value is not of the kind, or does not fit in int64 or float32.

    Example:
        >>> mk.to_value(mk.attribute("scales", [1, 2], "FLOATS"))
        [1.0, 2.0]
    """
    require_utf8(name, doc)
    if not isinstance(name, str) or not name:
        raise BuildValueError(f"an attribute needs a name, not {name!r}")
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray | np.generic):
        value = to_numpy(value)
    code = _infer_kind(name, value) if kind is None else kind_code(kind)
    item_kind = ITEM_KINDS.get(code, code)
    if isinstance(value, np.ndarray) and item_kind != _A.TENSOR and value.ndim <= 1:
        value = value.tolist()
    is_list = isinstance(value, list | tuple | range)
    items = list(value) if is_list and code in ITEM_KINDS else [value]
    if (code in ITEM_KINDS and not is_list) or not all(_fits(item, item_kind) for item in items):
        found = KIND_NAMES[_infer_kind(name, value)] if not is_list or value else "an empty list"
        raise BuildTypeError(f"attribute {name} must be {KIND_NAMES[code]}, not {found}")
    try:
        encoded = _encode(items, item_kind)
    except ModelkitError as error:
        raise type(error)(f"attribute {name}: {error}") from None
    fields: dict[str, Any] = {FIELDS[code]: encoded if code in ITEM_KINDS else encoded[0]}
    return AttributeProto(name=name, type=KIND_NAMES[code], doc_string=doc or None, **fields)


def attribute_value(proto: AttributeProto) -> Any:
    """Numbers, `str`, arrays, types and graph protos, or a list of one of those."""
    if proto.ref_attr_name or proto.type not in FIELDS:
        raise BuildValueError(f"attribute {proto.name!r} has no value of its own")
    content = getattr(proto, FIELDS[proto.type])
    decode = _DECODERS.get(ITEM_KINDS.get(proto.type, proto.type))
    if proto.type in ITEM_KINDS:
        return list(map(decode, content) if decode else content)
    return decode(content) if decode else content


def kind_code(kind: Any) -> int:
    """The `AttributeProto` constant for a kind or its name."""
    code = _CODES.get(kind.upper()) if isinstance(kind, str) else int(kind)
    if code is None or code not in KIND_NAMES:
        raise BuildValueError(f"{kind!r} is no kind of attribute{did_you_mean(str(kind), _CODES)}")
    return code


def _item_kind(item: Any) -> int | None:
    for classes, kind in _CLASSES:
        if isinstance(item, classes):
            return kind
    if isinstance(item, np.generic) and kind_of(item.dtype) in "biuf":
        return _A.FLOAT if kind_of(item.dtype) == "f" else _A.INT
    return None


def _infer_kind(name: str, value: Any) -> int:
    is_list = isinstance(value, list | tuple | range)
    items = value if is_list else [value]
    if not items:
        raise BuildValueError(f"attribute {name} is an empty list, so it needs a kind")
    kinds = {_item_kind(item) for item in items}
    if kinds == {_A.INT, _A.FLOAT}:
        return _A.FLOATS
    kind = kinds.pop()
    if kinds or kind is None:
        found = " and ".join(sorted({type(item).__name__ for item in items}))
        held = f"a list of {found}" if is_list else found
        raise BuildTypeError(f"attribute {name} cannot hold {held}")
    return LIST_KINDS[kind] if is_list else kind


def _fits(item: Any, kind: int) -> bool:
    found = _item_kind(item)
    return found == kind or (found == _A.INT and kind == _A.FLOAT)


def _encode(items: list[Any], kind: int) -> list[Any]:
    if kind == _A.INT:
        numbers = [int(item) for item in items]
        if numbers and not -(2**63) <= min(numbers) <= max(numbers) < 2**63:
            raise BuildValueError(f"{max(numbers, key=abs)} does not fit in int64")
        return numbers
    if kind == _A.FLOAT:
        return list(as_array(items, np.float32).tolist())
    return list(map(_ENCODERS[kind], items)) if kind in _ENCODERS else items


# Node and value-info protos, unchecked against schemas.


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
