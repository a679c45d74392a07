"""Attributes and types as the builder takes them, and a function's attribute parameters."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from onnx import AttributeProto, TypeProto, ValueInfoProto

from modelkit.protos.attributes import attribute_value
from modelkit.protos.schema_attributes import schema_attribute
from modelkit.protos.schemas import Operator
from modelkit.protos.types import Type, as_type
from modelkit.text import parse_type

TypeLike = Type | TypeProto | str


def read_type(spec: Any) -> Type:
    return as_type(parse_type(spec) if isinstance(spec, str) else spec)


def declaration(spec: Any) -> ValueInfoProto:
    """An unnamed `value_info` for a type. A `TypeProto` is kept as it is, denotations and all."""
    return ValueInfoProto(type=spec if isinstance(spec, TypeProto) else read_type(spec).proto)


def encode_attributes(operator: Operator, attributes: Mapping[str, Any]) -> tuple[bytes, ...]:
    return tuple([_encode(operator, name, value) for name, value in attributes.items()])


class Reference:
    """An attribute parameter of a function, as its Python body sees it.

    It is the value given to this call, and also knows the parameter's name. Handed straight to an
    operator, it is written as a reference, so one definition serves every value. Anything that
    Python computes from it is a plain value, which is written into a definition of its own.
    """

    attribute: AttributeProto
    owner: object

    def written_as(self, name: str) -> bytes:
        """A serialized attribute called `name` that refers to the parameter."""
        source = self.attribute
        proto = AttributeProto(name=name, type=source.type, ref_attr_name=source.name)
        return proto.SerializeToString()


class _Int(Reference, int): ...


class _Float(Reference, float): ...


class _Str(Reference, str): ...


class _List(Reference, list[Any]): ...


class _Tuple(Reference, tuple[Any, ...]): ...


_CLASSES: dict[type, Any] = {int: _Int, float: _Float, str: _Str, list: _List}


def refer(value: Any, attribute: AttributeProto, owner: object) -> Any:
    """`value` as a reference to `attribute`, or as it is if Python cannot subclass it."""
    cls = _CLASSES.get(type(attribute_value(attribute)))
    if cls is None or isinstance(value, bool | bytes):
        return value
    reference = (_Tuple if isinstance(value, tuple) else cls)(value)
    reference.attribute, reference.owner = attribute, owner
    return reference


def is_reference(value: Any, owner: object, kind: int | None = None) -> bool:
    """Whether `value` can be written as a reference in the function `owner`, for this kind."""
    return (
        isinstance(value, Reference)
        and value.owner is owner
        and kind in (None, value.attribute.type)
    )


def _encode(operator: Operator, name: str, value: Any) -> bytes:
    if type(value) in (int, float, str):
        return _encode_simple(operator, name, value, repr(value))
    if type(value) in (list, tuple) and len(value) <= 16 and set(map(type, value)) == {int}:
        return _encode_simple(operator, name, tuple(value), "")
    return schema_attribute(operator, name, value).SerializeToString()


@lru_cache(maxsize=4096)
def _encode_simple(operator: Operator, name: str, value: Any, spelling: str) -> bytes:
    """`spelling` keeps apart what Python holds equal: 0, 0.0 and -0.0."""
    if isinstance(value, str) and operator.attributes[name].kind == AttributeProto.TYPE_PROTO:
        value = read_type(value)
    return schema_attribute(operator, name, value).SerializeToString()


def with_references(
    owner: object, operator: Operator, attributes: Mapping[str, Any], encoded: tuple[bytes, ...]
) -> tuple[bytes, ...]:
    return tuple(
        value.written_as(name)
        if is_reference(value, owner, operator.attributes[name].kind)
        else data
        for (name, value), data in zip(attributes.items(), encoded, strict=True)
    )
