"""Faults in the data of tensors."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache

from onnx import (
    AttributeProto,
    GraphProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    checker,
    helper,
    shape_inference,
)

from modelkit.errors import FieldPath, printable
from modelkit.infer.flow import Fault, subgraph_places
from modelkit.infer.upstream import plain_words
from modelkit.protos.elements import DTYPES, bit_width, byte_count, element_name
from modelkit.protos.nodes import describe_node
from modelkit.protos.tensors import TOO_MANY, element_count, tensor_type
from modelkit.protos.walk import PLAIN_KINDS, Body
from modelkit.protos.weights import Weights, held_key

_Stored = TensorProto | SparseTensorProto


def rich_nodes(body: Body) -> dict[int, NodeProto]:
    """The nodes, by position, whose attributes may hold tensors, types or graphs."""
    found = {}
    for position, node in enumerate(body.node):
        if attributes := node.attribute:
            for attribute in attributes[:]:
                if attribute.type not in PLAIN_KINDS:
                    found[position] = node
    return found


def data_faults(body: Body, nodes: dict[int, NodeProto], weights: Weights) -> Iterator[Fault]:
    """The tensors whose data is missing or does not fit, in a body and its `rich_nodes`."""
    if isinstance(body, GraphProto):
        for field in ("initializer", "sparse_initializer"):
            for position, tensor in enumerate(getattr(body, field)[:]):
                if fault := _fault(tensor, weights):
                    name = tensor.name if field == "initializer" else tensor.values.name
                    yield Fault(printable(f"the initializer '{name}' {fault}"), (field, position))
    for position, node in nodes.items():
        place: FieldPath = ("node", position)
        for i, attribute in enumerate(node.attribute):
            for tensor in _tensors(attribute):
                if fault := _fault(tensor, weights):
                    message = printable(f"the attribute {attribute.name} {fault}")
                    yield Fault(message, (*place, "attribute", i), (describe_node(node),))
        for name, path, graph in subgraph_places(node):
            for inner in data_faults(graph, rich_nodes(graph), weights):
                yield inner.within(place + path, f"in {printable(name)} of {describe_node(node)}")


def _tensors(attribute: AttributeProto) -> list[_Stored]:
    single = [getattr(attribute, f) for f in ("t", "sparse_tensor") if attribute.HasField(f)]
    return [*single, *attribute.tensors, *attribute.sparse_tensors]


@lru_cache(maxsize=1024)
def _raw_size(code: int, *shape: int) -> int | None:
    """The length of `raw_data` in a well-formed tensor that is not empty."""
    is_sound = code in DTYPES and code != TensorProto.STRING and min(shape, default=1) > 0
    return byte_count(code, math.prod(shape)) if is_sound else None


def _fault(tensor: _Stored, weights: Weights) -> str | None:
    if isinstance(tensor, SparseTensorProto):
        return _sparse_fault(tensor, weights)
    code, shape = tensor.data_type, tensor.dims[:]
    if len(tensor.raw_data) == _raw_size(code, *shape) and not tensor.data_location:
        return None
    if code not in DTYPES:
        return f"has no usable element type: it is {element_name(code)}"
    if shape and min(shape) < 0:
        return f"has a negative size in {shape}"
    if tensor.data_location == TensorProto.EXTERNAL:
        if held_key(tensor) in weights:
            return None
        location = next((e.value for e in tensor.external_data if e.key == "location"), "")
        return f"has its data in the file '{location}', which was not read; use mk.load(path)"
    if (count := element_count(tensor)) == TOO_MANY:
        return "has more elements than any tensor can hold"
    if tensor.HasField("raw_data") and code != TensorProto.STRING:
        unit, needed, found = "bytes", byte_count(code, count), len(tensor.raw_data)
    else:
        unit, found = "values", len(getattr(tensor, helper.tensor_dtype_to_field(code)))
        needed = count * 2 if DTYPES[code].kind == "c" else count
        if code != TensorProto.STRING and bit_width(code) in (2, 4):
            unit, needed = "packed bytes", byte_count(code, count)
    return (
        None if found == needed else f"is {tensor_type(tensor)}: {needed} {unit}, but has {found}"
    )


def _sparse_fault(sparse: SparseTensorProto, weights: Weights) -> str | None:
    parts = [sparse.values, *[sparse.indices] * sparse.HasField("indices")]
    for part in parts:
        if fault := _fault(part, weights):
            return f"has a part that {fault}"
    try:
        checker.check_sparse_tensor(sparse)
    except (checker.ValidationError, shape_inference.InferenceError) as error:
        return f"is malformed: {plain_words(error)}"
    return None
