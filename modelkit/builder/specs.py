"""Types as the builder accepts them."""

from __future__ import annotations

from typing import Any

from onnx import TypeProto, ValueInfoProto

from modelkit.protos.types import Type, as_type
from modelkit.text import parse_type

TypeLike = Type | TypeProto | str


def read_type(spec: Any) -> Type:
    return as_type(parse_type(spec) if isinstance(spec, str) else spec)


def declaration(spec: Any) -> ValueInfoProto:
    """An unnamed `value_info` for a type. A `TypeProto` is kept as it is, denotations and all."""
    return ValueInfoProto(type=spec if isinstance(spec, TypeProto) else read_type(spec).proto)
