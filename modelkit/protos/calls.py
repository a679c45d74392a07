"""The attributes of a call to a standard operator, given their kinds by its schema."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cache
from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto

from modelkit.errors import BuildTypeError, BuildValueError, ModelkitError, did_you_mean
from modelkit.protos.arrays import as_array
from modelkit.protos.attributes import KIND_NAMES, attribute
from modelkit.protos.elements import element_code
from modelkit.protos.schemas import Operator, versions_of
from modelkit.protos.tensors import sparse_tensor
from modelkit.protos.types import TensorType

_ELEMENT_ATTRIBUTES = frozenset(
    {"to", "dtype", "output_dtype", "output_datatype", "stash_type", "precision"}
    | {"softmax_precision"}
)

_CHOICE_ATTRIBUTES = frozenset(
    {"approximate", "auto_pad", "coordinate_transformation_mode", "direction", "mode"}
    | {"keep_aspect_ratio_policy", "nearest_mode", "padding_mode", "reduction", "round_mode"}
    | {"case_change_action", "kernel_type", "norm", "post_transform", "aggregate_function"}
)


def schema_attribute(operator: Operator, name: str, value: Any) -> AttributeProto:
    """The attribute `name` of a call, with the kind that the schema gives it."""
    spec = operator.attributes.get(name)
    if spec is None:
        raise BuildTypeError(explain_unknown(operator, name))
    if isinstance(value, AttributeProto):
        if value.type != spec.kind:
            kinds = f"{KIND_NAMES[spec.kind]}, not {KIND_NAMES.get(value.type)}"
            raise BuildTypeError(f"{operator.name}: attribute {name} must be {kinds}")
        named = AttributeProto.FromString(value.SerializeToString())
        named.name = name
        return named
    try:
        return attribute(name, _convert(operator, name, value), spec.kind)
    except ModelkitError as error:
        raise type(error)(f"{operator.name}: {error}") from None


def check_required(operator: Operator, names: Collection[str]) -> None:
    """Refuse a call whose attributes, `names`, lack one that the schema requires."""
    for name, spec in operator.attributes.items():
        if spec.required and name not in names:
            raise BuildTypeError(
                f"{operator.name} is missing the required attribute {name} "
                f"({KIND_NAMES[spec.kind]}); pass {name}=..."
            )


def explain_unknown(operator: Operator, name: str) -> str:
    """Why a keyword is not one of an operator's, and what to do about it."""
    for other in versions_of(operator.domain, operator.name):
        if other.since > operator.since and name in _keywords(other):
            return f"{operator.name} has no {name} before opset {other.since}"
    if any(name in _keywords(other) for other in versions_of(operator.domain, operator.name)):
        return f"{operator.name} no longer has {name} at opset {operator.since} and above"
    hint = did_you_mean(name, _keywords(operator))
    listed = f"; it has {', '.join(sorted(operator.attributes)) or 'none'}"
    return f"{operator.name} has no attribute {name}{hint or listed}"


def _keywords(operator: Operator) -> list[str]:
    return [*operator.attributes, *(parameter.name for parameter in operator.inputs)]


def _convert(operator: Operator, name: str, value: Any) -> Any:
    kind = operator.attributes[name].kind
    if isinstance(value, TensorType | np.dtype | type) and kind != AttributeProto.TYPE_PROTO:
        if kind == AttributeProto.INT:
            return element_code(value)
        if name == "to":  # Cast-1 takes the name of the type.
            return TensorProto.DataType.Name(element_code(value))
    if kind == AttributeProto.INT and name in _ELEMENT_ATTRIBUTES and isinstance(value, str):
        return element_code(value)
    if kind == AttributeProto.TENSOR and not isinstance(value, TensorProto):
        array = as_array(value)
        return np.atleast_1d(array) if operator.name == "ConstantOfShape" else array
    if kind == AttributeProto.SPARSE_TENSOR and hasattr(value, "shape"):
        return sparse_tensor(value)
    if name in _CHOICE_ATTRIBUTES and isinstance(value, str):
        words = _described_words(operator, name)
        if words and value not in words:
            raise BuildValueError(f"{name} cannot be {value!r}{did_you_mean(value, words)}")
    return value


@cache
def _described_words(operator: Operator, name: str) -> frozenset[str]:
    """Schemas list an attribute's choices only in prose, so a choice must be a word of it."""
    description = operator.schema.attributes[name].description
    return frozenset(re.findall(r"\w+", f"{description} {operator.schema.doc or ''}"))
