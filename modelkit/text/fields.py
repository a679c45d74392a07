"""Protobuf fields by name: what carries everything that the grammar has no place for.

An annotation (`#@ doc_string: "..."`) adds a field that does not change the computation. A literal
(`TensorProto {dims: [2]}`) gives a whole message that is too irregular for the grammar. Both are
driven by the descriptors, so a field that ONNX adds later needs no new code.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from onnx import AttributeProto, FunctionProto, ModelProto, TensorProto

from modelkit.errors import BuildValueError
from modelkit.protos.elements import Array
from modelkit.protos.nodes import FIELDS
from modelkit.protos.walk import copy_of
from modelkit.protos.weights import Weights, embed, external_key
from modelkit.text import syntax
from modelkit.text.floats import BadNumber, DType, format_floats, read_floats
from modelkit.text.scanner import ANNOTATION, END, NAME, Scanner, brief

# The fields that the grammar spells. Those after a bar hold items with annotations of their own.
_SPELT = {
    "ModelProto": " ".join(syntax.MODEL_KEYS) + " | graph functions training_info",
    "TrainingInfoProto": " ".join(syntax.TRAINING_KEYS),
    "FunctionProto": " ".join(syntax.FUNCTION_KEYS)
    + " name input output attribute | attribute_proto value_info node",
    "GraphProto": "name | input output value_info initializer sparse_initializer node",
    "NodeProto": "name input output domain op_type overload | attribute",
    "AttributeProto": "name type ref_attr_name " + " ".join(FIELDS.values()),
    "ValueInfoProto": "name type",
    "TensorProto": "name data_type dims segment data_location external_data raw_data float_data "
    "int32_data int64_data uint64_data double_data string_data",
    "SparseTensorProto": "values indices dims",
    "TypeProto": "tensor_type sparse_tensor_type sequence_type optional_type map_type opaque_type",
    "Tensor": "elem_type shape",
    "SparseTensor": "elem_type shape",
    "Sequence": "elem_type",
    "Optional": "elem_type",
    "Map": "key_type value_type",
    "Opaque": "domain name",
    "TensorShapeProto": "dim",
    "Dimension": "dim_value dim_param",
    "OperatorSetIdProto": "domain version",
    "StringStringEntryProto": "key value",
}

PROSE_KEYS = ("doc_string", "metadata_props")
"""The keys of a header that an annotation may give instead, since its strings have escapes."""

_TENSOR: Any = TensorProto.DESCRIPTOR
_UNKNOWN = "unknown_fields"  # Stands for the fields that the installed onnx has no name for.
_MAX_DEPTH = syntax.MAX_DEPTH + 5
_FLOATS: dict[int, DType] = {
    Field.TYPE_FLOAT: np.dtype(np.float32),
    Field.TYPE_DOUBLE: np.dtype(np.float64),
}
_RANGES = {
    Field.CPPTYPE_INT32: (-(2**31), 2**31 - 1),
    Field.CPPTYPE_INT64: (-(2**63), 2**63 - 1),
    Field.CPPTYPE_UINT32: (0, 2**32 - 1),
    Field.CPPTYPE_UINT64: (0, 2**64 - 1),
    Field.CPPTYPE_BOOL: (0, 1),
}


@cache
def leftover_fields(descriptor: Any) -> tuple[str, ...]:
    """The fields of a message that only an annotation can give."""
    spelt = _SPELT.get(descriptor.name, "").split()
    return tuple(field.name for field in descriptor.fields if field.name not in spelt)


@cache
def _inner_fields(descriptor: Any) -> tuple[str, ...]:
    """The messages that are spelt as part of this one, and that an annotation reaches by path."""
    spelt = _SPELT.get(descriptor.name, "").partition("|")[0].split()
    return tuple(f.name for f in descriptor.fields if f.name in spelt and f.message_type)


def _is_repeated(value: Any) -> bool:
    return hasattr(value, "extend")


# Float fields. These go by way of the wire format, since Python would quieten a signalling NaN.


def float_field(message: Any, name: str) -> Array:
    """The values of a float field, bit for bit."""
    field, value = message.DESCRIPTOR.fields_by_name[name], getattr(message, name)
    dtype = _FLOATS[field.type]
    values = np.array(value, dtype, ndmin=1)
    if dtype.itemsize == 8 or not np.isnan(values).any():
        return values
    alone = copy_of(message)
    alone.DiscardUnknownFields()
    for other, _ in message.ListFields():
        if other.name != name:
            alone.ClearField(other.name)
    wire = np.frombuffer(alone.SerializeToString(), np.uint8)
    if field.GetOptions().packed:
        return wire[-values.nbytes :].view("<f4").astype(dtype)
    return wire.reshape(len(values), -1)[:, -4:].copy().view("<f4").ravel().astype(dtype)


def merge_floats(message: Any, name: str, values: Array) -> None:
    """Append to a float field, or set it to the one value."""
    data = values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()
    key = message.DESCRIPTOR.fields_by_name[name].number << 3  # One byte, for all of ONNX's.
    if _is_repeated(getattr(message, name)):
        # Packed floats are on the wire what raw_data is, but for the key.
        sized = TensorProto(raw_data=data).SerializeToString()[1:]
        message.MergeFromString(bytes([key | 2]) + sized)
    else:
        message.MergeFromString(bytes([key | 5]) + data)


# Writing


def has_unknown_fields(message: Any) -> bool:
    """Whether a message, or any inside it, has fields that the installed onnx does not know."""
    known = copy_of(message)
    known.DiscardUnknownFields()
    return bool(known != message)


def annotation_lines(message: Any, unknown: bool, path: str = "") -> list[str]:
    """The `#@` lines for a message. Looking for `unknown` fields is slow, so it is optional."""
    kind, lines = message.DESCRIPTOR, []
    leftover, inner = leftover_fields(kind), _inner_fields(kind)
    # Listing a tensor's fields would copy its data.
    for field, value in _set_fields(message) if kind is _TENSOR else message.ListFields():
        name = field.name
        if name in leftover:
            if value != "":
                lines += field_lines(message, name, path)
        elif name in inner and _is_repeated(value):
            for index, item in enumerate(value[:]):
                lines += annotation_lines(item, unknown, f"{path}{name}[{index}].")
        elif name in inner:
            if name in ("g", "t") and syntax.inner_name(value) != value.name:
                lines += field_lines(value, "name", f"{path}{name}.")
            lines += annotation_lines(value, unknown, f"{path}{name}.")
    if unknown:
        lines += [f"#@ {path}{entry}" for entry in _unknown_entries(message)]
    return lines


def field_lines(message: Any, name: str, path: str = "") -> list[str]:
    field = message.DESCRIPTOR.fields_by_name[name]
    return [f"#@ {path}{entry}" for entry in _entries(message, field, {}, 0)]


def _set_fields(tensor: Any) -> Iterator[tuple[Any, Any]]:
    for name in (*leftover_fields(_TENSOR), "external_data"):
        value = getattr(tensor, name)
        if value and (_is_repeated(value) or tensor.HasField(name)):
            yield _TENSOR.fields_by_name[name], value


def literal(message: Any, weights: Weights, depth: int) -> str:
    return f"{message.DESCRIPTOR.name} {_braces(message, weights, depth)}"


def _braces(message: Any, weights: Weights, depth: int) -> str:
    if depth >= _MAX_DEPTH:
        raise BuildValueError(f"cannot write this as text: {syntax.TOO_DEEP}")
    if isinstance(message, TensorProto) and external_key(message) in weights:
        message = copy_of(message)
        embed(message, weights)
    entries: list[str] = []
    for field, _ in message.ListFields():
        entries += _entries(message, field, weights, depth + 1)
    return "{" + ", ".join([*entries, *_unknown_entries(message)]) + "}"


def _entries(message: Any, field: Any, weights: Weights, depth: int) -> list[str]:
    value = getattr(message, field.name)
    items = list(value) if _is_repeated(value) else [value]
    if field.message_type:
        return [f"{field.name} {_braces(item, weights, depth)}" for item in items]
    if field.type in _FLOATS:
        words = format_floats(float_field(message, field.name))
    elif field.type == Field.TYPE_STRING:
        words = [syntax.escape(syntax.checked_text(item)) for item in items]
    elif field.type == Field.TYPE_BYTES:
        words = [syntax.escape(item) for item in items]
    elif field.enum_type:
        words = [field.enum_type.values_by_number[item].name for item in items]
    else:
        words = [str(int(item)) for item in items]
    return [f"{field.name}: " + (f"[{', '.join(words)}]" if _is_repeated(value) else words[0])]


def _unknown_entries(message: Any) -> list[str]:
    if not len(UnknownFieldSet(message)):
        return []
    rest = copy_of(message)
    for field, _ in message.ListFields():
        rest.ClearField(field.name)
    return [f"{_UNKNOWN}: {syntax.escape(rest.SerializeToString())}"]


# Reading


def take_annotations(scanner: Scanner) -> list[tuple[int, int]]:
    """Pass the annotations before an item. They are applied once the item has been read."""
    spans = []
    while scanner.kind == ANNOTATION:
        line_start = scanner.text.rfind("\n", 0, scanner.start) + 1
        if scanner.text[line_start : scanner.start].strip():
            raise scanner.error("an annotation takes a line of its own, before what it describes")
        spans.append((scanner.start + 2, scanner.end))
        scanner.advance()
    if spans and scanner.token in ("", ")", "]", ">", "}"):
        raise scanner.error("nothing follows this annotation for it to describe", spans[-1][0] - 2)
    return spans


def annotate(message: Any, spans: list[tuple[int, int]], outer: Scanner) -> None:
    for start, stop in spans:
        scanner = Scanner(outer.document, start, stop)
        scanner.depth = outer.depth
        while scanner.kind != END:
            target = _follow_path(scanner, message)
            allowed = leftover_fields(target.DESCRIPTOR)
            if isinstance(target, ModelProto | FunctionProto):
                allowed += PROSE_KEYS
            elif scanner.token == "name" and _is_value_of(message, target):
                target.ClearField("name")  # What the grammar gave was a stand-in.
                allowed += ("name",)
            _read_entry(scanner, target, allowed)
            scanner.accept(",")


def _is_value_of(message: Any, part: Any) -> bool:
    return isinstance(message, AttributeProto) and (part is message.g or part is message.t)


def at_literal(scanner: Scanner, kind: Any) -> bool:
    return scanner.token == kind.DESCRIPTOR.name and scanner.peek() == "{"


def read_literal(scanner: Scanner, message: Any) -> bool:
    """Fill `message` from a literal, if one comes next."""
    if not at_literal(scanner, message):
        return False
    scanner.advance()
    _read_braces(scanner, message)
    return True


def _follow_path(scanner: Scanner, message: Any) -> Any:
    while scanner.kind == NAME and scanner.peek() in (".", "["):
        start, kind = scanner.start, message.DESCRIPTOR
        name = scanner.word(_inner_fields(kind), f"a part of this {kind.name}")
        part = getattr(message, name)
        if _is_repeated(part) and part:
            scanner.open("[")
            part = part[scanner.integer("an index", 0, len(part) - 1)]
            scanner.close()
        elif _is_repeated(part) or not message.HasField(name):
            raise scanner.error(f"this {kind.name} has no {name}", start)
        scanner.expect(".")
        message = part
    return message


def _read_braces(scanner: Scanner, message: Any) -> None:
    scanner.descend(1, _MAX_DEPTH)
    scanner.open("{")
    message.SetInParent()
    while scanner.kind == NAME:
        _read_entry(scanner, message, tuple(message.DESCRIPTOR.fields_by_name))
        scanner.accept(",")
    scanner.close("a field")
    scanner.depth -= 1


def _read_entry(scanner: Scanner, message: Any, allowed: tuple[str, ...]) -> None:
    kind, start = message.DESCRIPTOR, scanner.start
    if scanner.token in kind.fields_by_name and scanner.token not in allowed:
        raise scanner.error(f"an annotation cannot give {scanner.token}: it has its own syntax")
    name = scanner.word((*allowed, _UNKNOWN), f"a field of {kind.name}")
    if name == _UNKNOWN:
        _read_unknown(scanner, message)
        return
    field, value = kind.fields_by_name[name], getattr(message, name)
    if not _is_repeated(value) and message.HasField(name):
        raise scanner.error(f"{name} is given twice", start)
    if field.message_type:
        scanner.accept(":")
        _read_braces(scanner, value.add() if _is_repeated(value) else value)
        return
    scanner.expect(":")
    is_list = _is_repeated(value) and scanner.token == "["
    items = [_read_scalar(scanner, field) for _ in (scanner.items("[") if is_list else [0])]
    if field.type in _FLOATS:
        merge_floats(message, name, np.array(items, _FLOATS[field.type]))
    elif _is_repeated(value):
        value.extend(items)
    else:
        setattr(message, name, items[0])


def _read_scalar(scanner: Scanner, field: Any) -> Any:
    if field.type == Field.TYPE_STRING:
        return scanner.string(escapes=True)
    if field.type == Field.TYPE_BYTES:
        return scanner.data(escapes=True)
    if field.enum_type:
        options = field.enum_type.values_by_name
        return options[scanner.word(list(options), f"a {field.enum_type.name}")].number
    if field.type not in _FLOATS:
        return scanner.integer("an integer", *_RANGES[field.cpp_type])
    if not scanner.at_number():
        raise scanner.expected("a number")
    try:
        value = read_floats([scanner.token], _FLOATS[field.type])[0]
    except BadNumber as bad:
        raise scanner.error(f"{brief(scanner.token)} {bad.reason}") from None
    scanner.advance()
    return value


def _read_unknown(scanner: Scanner, message: Any) -> None:
    scanner.expect(":")
    start, data = scanner.start, scanner.data(escapes=True)
    try:
        decoded = type(message).FromString(data)
    except DecodeError:
        raise scanner.error("these bytes are not protobuf fields", start) from None
    # A newer onnx may know them by now, but they must not overrule what the text says.
    for field, _ in decoded.ListFields():
        if field.name not in leftover_fields(message.DESCRIPTOR):
            raise scanner.error(f"these bytes hold {field.name}, which has its own syntax", start)
    message.MergeFrom(decoded)
