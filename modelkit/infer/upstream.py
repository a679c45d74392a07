"""onnx's own inference, for the operators that have no rule here."""

from __future__ import annotations

import re

import numpy as np
from onnx import NodeProto, TensorProto, checker, defs, shape_inference

from modelkit.errors import printable
from modelkit.infer.call import Call, all_numbers
from modelkit.infer.facts import Fact, is_complete, map_sizes, merge, sizes_in
from modelkit.ops.signature import allowed_types
from modelkit.protos.tensors import from_array
from modelkit.protos.types import UNKNOWN, Shape, Size, TensorType, Type, from_proto

# The C++ code also lets the standard library's own errors through.
_ERRORS = (
    shape_inference.InferenceError,
    checker.ValidationError,
    defs.SchemaError,
    RuntimeError,
    ValueError,
    IndexError,
)


def ask_onnx(call: Call) -> list[Fact]:
    """The outputs as onnx infers them, and otherwise as far as the schema gives them."""
    operator = call.operator
    given = {f"input{i}": (i, fact) for i, fact in enumerate(call.inputs) if fact}
    types = {name: _stand_in(call, i, fact.type) for name, (i, fact) in given.items()}
    is_exact = all(is_complete(fact.type) for _, fact in given.values())
    can_ask = operator.schema.has_type_and_shape_inference_function
    if not can_ask or not all(map(is_complete, types.values())):
        return list(map(Fact, call.results))
    node = NodeProto(
        op_type=operator.name,
        domain=operator.domain,
        input=[f"input{i}" if fact else "" for i, fact in enumerate(call.inputs)],
        output=[f"output{i}" for i in range(len(call.results))],
        attribute=call.attributes.values(),
    )
    data = {
        name: _tensor(fact.type, fact.values)
        for name, (_, fact) in given.items()
        if isinstance(fact.type, TensorType) and all_numbers(fact.values)
    }
    try:
        found = shape_inference.infer_node_outputs(
            operator.schema, node, {name: type.proto for name, type in types.items()}, data
        )
    except _ERRORS as error:
        # Parts of onnx refuse an input for no other reason than that its rank is unknown.
        if not is_exact or any(
            isinstance(t, TensorType) and t.shape is None for t in types.values()
        ):
            return list(map(Fact, call.results))
        operands = ", ".join(map(str, types.values())) or "these attributes"
        call.fail(f"cannot take {operands}: {plain_words(error)}")
    # Names come back as plain text, and those that went in may have been expressions.
    sizes: dict[Size, Size] = {size: size for type in types.values() for size in sizes_in(type)}
    has_gaps = not all(isinstance(size, int) for size in sizes)

    def restored(size: Size) -> Size:
        # Parts of onnx read a size that they do not know as 0.
        return sizes.get(size) if isinstance(size, str) or (size == 0 and has_gaps) else size

    facts = []
    for name, implied in zip(node.output, call.results, strict=True):
        type = from_proto(found[name]) if name in found else UNKNOWN
        type = map_sizes(type, restored)
        if not is_exact:
            type = TensorType(0, type.shape) if isinstance(type, TensorType) else UNKNOWN
        facts.append(Fact(merge(type, implied) or type))
    return facts


def improve_on_onnx(call: Call, shapes: list[Shape | None]) -> list[Fact]:
    """onnx's answer, with what we know of the first outputs' shapes."""
    facts = ask_onnx(call)
    for position, (fact, shape) in enumerate(zip(facts, shapes, strict=False)):
        facts[position] = Fact(merge(fact.type, TensorType(0, shape)) or fact.type)
    return facts


def plain_words(error: Exception) -> str:
    """One of onnx's messages on one line, without its tags."""
    text = re.sub(r"\[\w+Error\]|\(op_type:[^)]*\):?|Inference error\(s\):", "", str(error))
    text = " ".join(text.split()).rstrip(".")
    return printable(text[:1].lower() + text[1:] if text[1:2].islower() else text)


def _stand_in(call: Call, position: int, type: Type) -> Type:
    """onnx needs element types, so one that is unknown borrows any that the schema allows."""
    if isinstance(type, TensorType) and not type.element:
        for allowed in allowed_types(call.operator.input_at(position)):
            if isinstance(allowed, TensorType):
                return TensorType(allowed.element, type.shape)
    return type


def _tensor(type: TensorType, values: object) -> TensorProto:
    tensor = from_array(np.array(values, type.dtype))
    tensor.dims[:] = type.shape  # type: ignore[assignment]
    return tensor
