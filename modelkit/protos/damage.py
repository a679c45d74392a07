"""What protobuf lets into a model although nothing can work with it.

It hands over `bytes` for a name that is not UTF-8, and it writes messages that are nested too
deeply for it to read. A model is searched for both once, so that no other code need expect them.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, EncodeError, Message
from onnx import ModelProto

from modelkit.errors import FieldPath, Problem
from modelkit.protos.walk import copy_of

_DEEPEST = 100  # Protobuf's limit on messages within messages.
_Field = descriptor_pb2.FieldDescriptorProto

# Nothing refers to these, so any bytes will do. Old exporters wrote them in the locale's encoding.
_NOTES = (
    "doc_string",
    "denotation",
    "ModelProto.producer_name",
    "ModelProto.producer_version",
    "ModelProto.domain",
    "NodeProto.name",
    "GraphProto.name",
    "metadata_props",
    "external_data",
)

TOO_DEEP = (
    f"the model nests over {_DEEPEST} messages deep, which protobuf cannot read; "
    "that allows about 30 levels of subgraphs"
)


def find_damage(model: ModelProto) -> Problem | None:
    """The first such fault of a model, if it has any."""
    try:
        _strict_model().FromString(model.SerializeToString())
    except (DecodeError, EncodeError, ValueError):  # It may only be too large, so look closely.
        for _, _, path, depth, name in _places(model):
            if depth > _DEEPEST:
                return Problem(TOO_DEEP)
            if name:
                place = ".".join(map(str, path))
                message = f"the name {name[:80]!r} at {place} is not UTF-8, as ONNX requires"
                return Problem(message, path)
    return None


def is_too_deep(model: ModelProto) -> bool:
    return bool(find_damage(model)) and any(place[3] > _DEEPEST for place in _places(model))


def with_escapes(text: str | bytes) -> str:
    """A string field in a form that another can be set to, with any stray bytes as escapes."""
    return text if isinstance(text, str) else text.decode("utf-8", "backslashreplace")


def with_escaped_names(model: ModelProto) -> ModelProto:
    """A copy in which the stray bytes of names are escapes, such as `\\xe9`."""
    copy = copy_of(model)
    for message, key, _, _, name in _places(copy):
        if name and isinstance(key, str):
            setattr(message, key, with_escapes(name))
        elif name:
            message[key] = with_escapes(name)
    return copy


def _places(model: ModelProto) -> Iterator[tuple[Any, str | int, FieldPath, int, bytes]]:
    """Each message and each damaged name: its holder, its key there, its path, depth and bytes."""
    pending: list[tuple[Message, FieldPath, int, bool]] = [(model, (), 0, False)]
    while pending:
        message, path, depth, is_in_note = pending.pop()
        yield message, "", path, depth, b""
        for field, value in message.ListFields():
            is_note = is_in_note or field.full_name.endswith(_NOTES)
            if not (field.message_type or (field.type == _Field.TYPE_STRING and not is_note)):
                continue
            is_single = isinstance(value, str | bytes | Message)
            for key, item in [(field.name, value)] if is_single else enumerate(value):
                place = (*path, key) if is_single else (*path, field.name, key)
                if isinstance(item, Message):
                    pending.append((item, place, depth + 1, is_note))
                elif isinstance(item, bytes):
                    yield message if is_single else value, key, place, depth, item


@cache
def _strict_model() -> type[Message]:
    """`ModelProto` under the rules of proto3, whose parser refuses a name that is not UTF-8."""
    file = descriptor_pb2.FileDescriptorProto.FromString(ModelProto.DESCRIPTOR.file.serialized_pb)
    file.syntax = "proto3"
    messages = list(file.message_type)
    for message in messages:
        messages += message.nested_type
        for field in message.field:
            if f"{message.name}.{field.name}".endswith(_NOTES):
                if field.type_name:
                    field.type_name = ".onnx.Unread"
                else:
                    field.type = _Field.TYPE_BYTES
    file.message_type.add(name="Unread")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("onnx.ModelProto"))
