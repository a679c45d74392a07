"""Call an operator on an element type that its schema, or onnxruntime, does not have."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from modelkit.arrays.core import (
    FLOAT32,
    FLOAT64,
    INT64,
    cast,
    draft,
    has_rank,
    known_values,
    node,
    operands,
    sizes,
    tensor,
)
from modelkit.builder.calls.append import DType, dtype_of, is_literal
from modelkit.builder.value import Value
from modelkit.ops.schemas import Operator
from modelkit.protos.elements import ELEMENT_NAMES, element_code, kind_of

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

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def compute(op_type: str, /, *data: Any, first: Any = None, **keywords: Any) -> Value:
    """An operator on operands of one type, through a wider type if need be.

    `first` is an input before them that keeps its type, as Where's condition does.
    """
    leading = () if first is None else (first,)
    # Where nothing can give way, the operator's own error is the clearest: it lists the operands.
    may_convert = draft().tracing.promotes or any(
        is_literal(x) or type(x) in (list, tuple) for x in data
    )
    if len(data) > 1 and may_convert and all(map(is_typed, data)):
        data = tuple(operands(*data))
    dtype = next(filter(None, map(dtype_of, data)), None)
    if op_type in _NEUTRAL and any(_looks_neutral(op_type, x) for x in data):
        return _never_dropped(op_type, *data)
    if dtype is None or dtype is FLOAT32 or (wide := working_dtype(op_type, dtype)) == dtype:
        return node(op_type, *leading, *data, **keywords)
    values = operands(*data)
    if op_type in _COMPARE and dtype == np.uint64:
        result = node(op_type, in_signed_order(values[0]), **keywords)
        return result if op_type in _GIVE_OTHER_TYPES else cast(result, dtype) + 2**63
    result = node(op_type, *leading, *(widen(value, wide) for value in values), **keywords)
    return result if op_type in _GIVE_OTHER_TYPES else cast(result, dtype)


def is_typed(operand: Any) -> bool:
    """False for a value whose element type is not known, which only an operator can judge."""
    return not isinstance(operand, Value) or operand._is_weak or dtype_of(operand) is not None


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


def _looks_neutral(op_type: str, x: Any) -> bool:
    """onnxruntime drops a step with a constant that is 0 or 1 once it is rounded to float32."""
    if dtype_of(x) is not FLOAT64 or not has_rank(x := tensor(x)):
        return False
    if any(size != 1 for size in sizes(x)) or (known := x.const_value) is None:
        return False
    number, neutral = known.item(), _NEUTRAL[op_type]
    return bool(0 < abs(number - neutral) < 1 and np.float32(number) == neutral)


def _never_dropped(op_type: str, a: Any, b: Any) -> Value:
    if op_type in ("Add", "Sub"):
        return node("Sum", a, b if op_type == "Add" else node("Neg", b))
    return node(op_type, node("Neg", a), node("Neg", b))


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
