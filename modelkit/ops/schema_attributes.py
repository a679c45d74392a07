"""The attributes of a call to a standard operator, given their kinds by its schema."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto

from modelkit.errors import BuildTypeError, ModelkitError
from modelkit.ops.choices import check_choice
from modelkit.ops.schemas import Operator
from modelkit.ops.signature import check_attribute, explain_unknown
from modelkit.protos.arrays import as_array
from modelkit.protos.attributes import attribute
from modelkit.protos.elements import element_code
from modelkit.protos.tensors import sparse_tensor, to_array
from modelkit.protos.types import TensorType

_ELEMENT_ATTRIBUTES = frozenset(
    {"to", "dtype", "output_dtype", "output_datatype", "stash_type", "precision"}
    | {"softmax_precision"}
)


def schema_attribute(operator: Operator, name: str, value: Any) -> AttributeProto:
    """The attribute `name` of a call, with the kind that the schema gives it."""
    spec = operator.attributes.get(name)
    if spec is None:
        raise BuildTypeError(explain_unknown(operator, name))
    if isinstance(value, AttributeProto):
        check_attribute(operator, name, value.type)
        proto = AttributeProto.FromString(value.SerializeToString())
        proto.name = name
    else:
        try:
            proto = attribute(name, _convert(operator, name, value), spec.kind)
        except ModelkitError as error:
            raise type(error)(f"{operator.name}: {error}") from None
    check_choice(operator, proto)
    return proto


def _convert(operator: Operator, name: str, value: Any) -> Any:
    kind = operator.attributes[name].kind
    if isinstance(value, TensorType | np.dtype | type) and kind != AttributeProto.TYPE_PROTO:
        if kind == AttributeProto.INT:
            return element_code(value)
        if name == "to":  # Cast-1 takes the name of the type.
            return TensorProto.DataType.Name(element_code(value))
    if kind == AttributeProto.INT and name in _ELEMENT_ATTRIBUTES and isinstance(value, str):
        return element_code(value)
    if kind == AttributeProto.TENSOR and operator.name == "ConstantOfShape":  # It takes a vector.
        is_proto = isinstance(value, TensorProto)
        if is_proto and value.dims == [1]:
            return value
        return (to_array(value) if is_proto else as_array(value)).ravel()
    if kind == AttributeProto.TENSOR and not isinstance(value, TensorProto):
        return as_array(value)
    if kind == AttributeProto.SPARSE_TENSOR and hasattr(value, "shape"):
        return sparse_tensor(value)
    return value
