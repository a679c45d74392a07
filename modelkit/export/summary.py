"""The facts about a model that fit on one screen."""

from __future__ import annotations

from collections import Counter
from typing import Any

from onnx import GraphProto, NodeProto, SparseTensorProto, TensorProto

from modelkit.model import Model, legible
from modelkit.protos.tensors import element_count
from modelkit.protos.versions import canonical_domain
from modelkit.protos.walk import all_nodes, bodies
from modelkit.protos.weights import data_size


def summarize(model: Model) -> dict[str, Any]:
    """Plain data. Nodes in subgraphs and functions count once, and parameters as stored."""
    model = legible(model)
    proto = model.bundle.proto
    operators = Counter(map(_operator, all_nodes(proto)))
    tensors = _parameters(model)
    return {
        "name": str(proto.graph.name),
        "producer": f"{proto.producer_name} {proto.producer_version}".strip(),
        "ir_version": model.ir_version,
        "opsets": {str(domain): version for domain, version in model.opsets.items()},
        "inputs": {str(name): str(type) for name, type in model.inputs.items()},
        "outputs": {str(name): str(type) for name, type in model.outputs.items()},
        "functions": [f"{function.domain}.{function.name}" for function in proto.functions],
        "nodes": operators.total(),
        "operators": dict(sorted(operators.items(), key=lambda item: (-item[1], item[0]))),
        "parameters": sum(map(element_count, tensors)),
        "parameter_bytes": sum(map(data_size, tensors)),
        "metadata": {str(key): str(value) for key, value in model.metadata.items()},
    }


def _operator(node: NodeProto) -> str:
    domain = canonical_domain(node.domain)
    return f"{domain}.{node.op_type}" if domain else str(node.op_type)


def _parameters(model: Model) -> list[TensorProto]:
    """The initializers, and the constants of the exporters that keep their weights in nodes."""
    dense: list[TensorProto] = []
    sparse: list[SparseTensorProto] = []
    for body in bodies(model.bundle.proto):
        if isinstance(body, GraphProto):
            dense += body.initializer
            sparse += body.sparse_initializer
        values = [a for node in body.node if node.op_type == "Constant" for a in node.attribute]
        dense += (value.t for value in values if value.HasField("t"))
        sparse += (value.sparse_tensor for value in values if value.HasField("sparse_tensor"))
    return [*dense, *(tensor.values for tensor in sparse)]
