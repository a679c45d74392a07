"""Attributes that make up a small program, such as trees or a pattern, read by their kernel.

The kernel must check all of that before it can run, so the rules do not state it again.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto

from modelkit.engine import binding
from modelkit.engine.registry import find_kernel
from modelkit.errors import ModelkitError, printable
from modelkit.infer.call import Call
from modelkit.protos.tensors import tensor_type
from modelkit.protos.types import Size


def rehearse(call: Call, features: Size = None) -> None:
    """Prepare a call's kernel and, if the number of `features` is known, run it on no samples."""
    operator = call.operator
    given = {name: proto for name, proto in call.attributes.items() if name in operator.attributes}
    kernel = find_kernel(operator.domain, operator.name, operator.since)
    if kernel is None:
        return
    try:
        attributes = {name: _read(proto) for name, proto in given.items()}
        run = binding.bind_kernel(
            kernel, operator, attributes, len(call.results), operator.since, [None]
        )
        if isinstance(features, int):
            run(np.zeros((0, features), np.float32))
    except (ValueError, LookupError, ArithmeticError, MemoryError, ModelkitError) as error:
        call.fail(f"cannot take {call.type(0)} with these attributes: {printable(str(error))}")


def is_held(attribute: AttributeProto) -> bool:
    """Whether an attribute is a large tensor, whose data inference does not see."""
    return attribute.t.data_location == TensorProto.EXTERNAL


def _read(attribute: AttributeProto) -> Any:
    if is_held(attribute):
        return np.zeros(attribute.t.dims, tensor_type(attribute.t).dtype)
    return binding.decode(attribute, {})
