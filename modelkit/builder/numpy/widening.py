"""Call an operator on an element type that its schema, or onnxruntime, does not have."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from modelkit.builder.calls.literals import DType, dtype_of
from modelkit.builder.numpy.core import (
    FLOAT32,
    INT64,
    cast,
    draft,
    known_values,
    node,
    operands,
    tensor,
)
from modelkit.builder.value import Value
from modelkit.protos.elements import ELEMENT_NAMES, element_code, kind_of
from modelkit.protos.schemas import Operator

# The integer and bool types that onnxruntime has kernels for, where it lacks some of the schema's.
_KERNELS = {
    op_type: {np.dtype(name) for name in names.split()}
    for op_types, names in {
        "ReduceSum ReduceProd CumSum MatMul Einsum Pow": "int32 int64",
        "ReduceMax ReduceMin ArgMax ArgMin": "int8 uint8 int32 int64",
        "Max Min Clip": "int8 uint8 int32 uint32 int64 uint64",
        "Pad": "bool int8 uint8 int32 uint32 int64 uint64",
        "Where": "uint8 int32 int64",
        "TopK": "int32 int64",
        "Trilu": "bool int32 int64",
        "Unique": "int8 int64",
    }.items()
    for op_type in op_types.split()
}

_WIDER = [np.dtype(name) for name in ("uint8", "int32", "int64", "float32", "float64")]

_GIVE_OTHER_TYPES = {"Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"}
_GIVE_OTHER_TYPES |= {"ArgMax", "ArgMin", "IsNaN", "IsInf"}

_COMPARE = {"ReduceMax", "ReduceMin", "ArgMax", "ArgMin"}


def compute(op_type: str, /, *data: Any, first: Any = None, **keywords: Any) -> Value:
    """An operator on operands of one type, through a wider type if need be.

    `first` is an input before them that keeps its type, as Where's condition does.
    """
    leading = () if first is None else (first,)
    if len(data) > 1 and draft().promotes:
        data = tuple(operands(*data))
    dtype = next(filter(None, map(dtype_of, data)), None)
    if dtype is None or dtype is FLOAT32 or (wide := working_dtype(op_type, dtype)) == dtype:
        return node(op_type, *leading, *data, **keywords)
    values = operands(*data)
    if op_type in _COMPARE and dtype == np.uint64:
        result = node(op_type, in_signed_order(values[0]), **keywords)
        return result if op_type in _GIVE_OTHER_TYPES else cast(result, dtype) + 2**63
    result = node(op_type, *leading, *(widen(value, wide) for value in values), **keywords)
    return result if op_type in _GIVE_OTHER_TYPES else cast(result, dtype)


def working_dtype(op_type: str, dtype: DType) -> DType:
    """The type in which an operator can work on `dtype` here. If there is none, `dtype`."""
    return _working_dtype(draft().domains.operator("", op_type), dtype)


def widen(x: Value, dtype: DType) -> Value:
    """A cast that makes no node for a constant scalar."""
    slot, values = x._slot, known_values(x)
    if slot.tensor is not None and slot.is_generated and values and x.ndim == 0:
        return tensor(np.array(values[0], x.dtype).astype(dtype))
    return cast(x, dtype)


def in_signed_order(x: Value) -> Value:
    """uint64 as int64 values that compare the same way."""
    return cast(x + 2**63, INT64)


def in_full_precision(x: Value) -> Value:
    """Half precision as float32, for a formula of several steps, which should round only once."""
    return widen(x, FLOAT32) if x.dtype.itemsize < 4 and kind_of(x.dtype) == "f" else x


@cache
def _working_dtype(operator: Operator, dtype: DType) -> DType:
    allowed = operator.inputs[operator.name == "Where"].allowed

    def works(candidate: DType) -> bool:
        has_kernel = kind_of(candidate) not in "biu" or candidate in _KERNELS.get(
            operator.name, [candidate]
        )
        return has_kernel and f"tensor({ELEMENT_NAMES[element_code(candidate)]})" in allowed

    if works(dtype):
        return dtype
    if dtype.itemsize == 8:
        # uint64 wraps round to int64 and back, and no float holds either.
        return INT64 if dtype == np.uint64 and works(INT64) else dtype
    is_number = kind_of(dtype) in "biu" or dtype.name in ("float16", "bfloat16")
    wider = (other for other in _WIDER if is_number and np.can_cast(dtype, other))
    return next(filter(works, wider), dtype)
