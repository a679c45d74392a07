"""Comparing inferred types with real values."""

import numpy as np
from onnx import TensorProto, numpy_helper

from modelkit.infer import dims
from modelkit.protos.elements import element_code
from modelkit.protos.types import UNKNOWN, MapType, OptionalType, SequenceType, TensorType


def as_value(value):
    """Node cases store some tensors as protos."""
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


def describes(type, value, sizes=None):
    """Whether a value has a type, when the type's names have these sizes."""
    value = as_value(value)
    if type is UNKNOWN:
        return True
    if isinstance(type, OptionalType):
        return value is None or describes(type.item, value, sizes)
    if isinstance(type, SequenceType):
        return isinstance(value, list) and all(describes(type.item, v, sizes) for v in value)
    if isinstance(type, MapType):
        return isinstance(value, dict)
    value = np.asarray(value)
    if not isinstance(type, TensorType) or type.element not in (0, element_code(value.dtype)):
        return False
    if type.shape is None:
        return True
    expected = [dims.substitute(size, sizes or {}) for size in type.shape]
    return len(expected) == value.ndim and all(
        size == real or not isinstance(size, int)
        for size, real in zip(expected, value.shape, strict=True)
    )


def holds(fact, value, sizes=None):
    """Whether a value has a fact's type and, where those are known, its elements."""
    if not describes(fact.type, value, sizes):
        return False
    if fact.values is None:
        return True
    real = np.asarray(as_value(value)).ravel().tolist()
    expected = [dims.substitute(item, sizes or {}) for item in fact.values]
    return all(
        item is None
        or isinstance(item, str)
        or item == actual
        or (item != item and actual != actual)
        for item, actual in zip(expected, real, strict=True)
    )
