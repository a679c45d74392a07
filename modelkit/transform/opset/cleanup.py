"""Tidy a body after its nodes were converted."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx import GraphProto, NodeProto, TensorProto

from modelkit.protos.walk import Body, needed_for, producers, used_names

_FLOATS = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)


def remove_leftovers(body: Body, once_used: set[str], kept: set[str]) -> None:
    """Remove what the conversion left without a use, such as a constant that is now an attribute.

    `kept` names the values that stay all the same, like those that never had a use.
    """
    nodes = list(body.node)
    needed = set(kept)
    if isinstance(body, GraphProto):
        needed.update(value.name for value in (*body.input, *body.output))
        for note in body.quantization_annotation:
            needed.update([note.tensor_name], (e.value for e in note.quant_parameter_tensor_names))
    else:
        needed.update(body.output)
    needed.update(name for node in nodes if not any(node.output) for name in used_names(node))
    positions, needed = needed_for(needed, nodes)
    gone = producers(nodes).keys() - producers(nodes[i] for i in positions).keys()
    _remove(body.node, lambda node: not gone.isdisjoint(node.output))
    if isinstance(body, GraphProto):
        gone |= (once_used - needed).intersection(tensor.name for tensor in body.initializer)
        _remove(body.initializer, lambda tensor: tensor.name in gone)
    _remove(body.value_info, lambda value: value.name in gone)


def store_constants(body: Body) -> list[NodeProto]:
    """Before opset 9 a Constant holds only floats, so make the others initializers.

    Returns those that remain, since a function has no initializers.
    """

    def is_misfit(node: NodeProto) -> bool:
        if node.op_type != "Constant" or node.domain not in ("", "ai.onnx"):
            return False
        return any(
            item.HasField("t") and item.t.data_type not in _FLOATS for item in node.attribute
        )

    misfits = list(filter(is_misfit, body.node))
    if not isinstance(body, GraphProto):
        return misfits
    for node in misfits:
        body.initializer.append(node.attribute[0].t)
        body.initializer[-1].name = node.output[0]
    _remove(body.node, is_misfit)
    return []


def _remove(field: Any, is_unwanted: Callable[[Any], bool]) -> None:
    wanted = [item for item in field if not is_unwanted(item)]
    if (count := len(field)) > len(wanted):
        field.extend(wanted)
        del field[:count]
