"""Attributes and types as the builder takes them, and a function's attribute parameters."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import Message
from onnx import AttributeProto, TypeProto, ValueInfoProto

from modelkit.graph.draft import Draft
from modelkit.ops.schema_attributes import schema_attribute
from modelkit.ops.schemas import Operator
from modelkit.protos.attributes import attribute, attribute_value
from modelkit.protos.elements import element_code
from modelkit.protos.types import TensorType, Type, as_type
from modelkit.protos.walk import copy_of
from modelkit.text import parse_type

TypeLike = Type | TypeProto | str


def read_type(spec: Any) -> Type:
    return as_type(parse_type(spec) if isinstance(spec, str) else spec)


def declaration(spec: Any) -> ValueInfoProto:
    """An unnamed `value_info` for a type. A `TypeProto` is kept as it is, denotations and all."""
    return ValueInfoProto(type=spec if isinstance(spec, TypeProto) else read_type(spec).proto)


def encode_attributes(operator: Operator, attributes: Mapping[str, Any]) -> tuple[bytes, ...]:
    return tuple([_encode(operator, name, value) for name, value in attributes.items()])


class Reference(NamedTuple):
    """An attribute parameter of a function, and the object that its Python body sees for it.

    That is the value given to this call, which is known by its identity. Handed straight to an
    operator, it is written as a reference, so one definition serves every value. Anything that
    Python computes from it is another object, which is written into a definition of its own.
    """

    value: Any
    attribute: AttributeProto


class _Int(int): ...


class _Float(float): ...


class _Str(str): ...


_DISTINCT: dict[type, Any] = {int: _Int, float: _Float, str: _Str}
_LARGEST_REFERENCE = 2**20  # A larger array is a weight, which must be able to go to a data file.


def refer(draft: Draft, value: Any, proto: AttributeProto) -> Any:
    """What the body `draft` sees for an attribute of its function."""
    is_large = isinstance(value, np.ndarray) and value.nbytes > _LARGEST_REFERENCE
    if is_large or isinstance(value, bool | bytes):
        return value
    if isinstance(value, Real | str):  # Python shares these, so they need an identity.
        value = _DISTINCT[type(attribute_value(proto))](value)
    draft.tracing.references[id(value)] = Reference(value, proto)
    return value


def reference_to(draft: Draft, value: Any) -> AttributeProto | None:
    """The attribute that a value stands for in a function's body, unless it has been changed."""
    if id(value) not in draft.tracing.references or (
        draft.tracing.is_lowering and _is_element(value)
    ):
        return None  # Our own code may name the same element type for a reason of its own.
    proto: AttributeProto = draft.tracing.references[id(value)].attribute
    is_mutable = isinstance(value, list | np.ndarray | Message)
    is_changed = is_mutable and function_attribute(proto.name, value, proto.type) != proto
    return None if is_changed else proto


def written_attribute(draft: Draft, value: Any, proto: AttributeProto) -> bytes:
    """`proto`, which was made from `value`, serialized; or a reference that gives the same."""
    source = reference_to(draft, value)
    if source and source.type == proto.type and source.t.dims == proto.t.dims:
        proto = AttributeProto(name=proto.name, type=proto.type, ref_attr_name=source.name)
    return proto.SerializeToString()


def function_attribute(name: str, value: Any, kind: int | None) -> AttributeProto:
    """The attribute of a call of a function. An element type is its number."""
    if isinstance(value, AttributeProto):
        proto = copy_of(value)
        proto.name = name
        return proto
    if _is_element(value) and kind in (None, AttributeProto.INT):
        value = element_code(value)
    return attribute(name, value, kind)


def _is_element(value: Any) -> bool:
    is_scalar_type = isinstance(value, TensorType) and value.shape == ()
    return is_scalar_type or isinstance(value, np.dtype | type)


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
