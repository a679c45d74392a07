"""What `to_python` does about the parts of a model that the builder cannot say."""

from __future__ import annotations

from collections import Counter
from typing import Any

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
)

from modelkit.errors import BuildError, printable
from modelkit.model import Model, from_bundle
from modelkit.protos.functions import callee_key, function_table
from modelkit.protos.schemas import NEWEST_OPSETS, canonical_domain
from modelkit.protos.walk import (
    all_nodes,
    bodies,
)
from modelkit.protos.weights import to_bundle
from modelkit.transform.functions import inline_functions, with_common_opsets

TRACED = ("If", "Loop", "Scan", "SequenceMap")
"""The operators whose bodies the builder takes as Python functions."""


def buildable(model: Model) -> Model:
    """The model in a form that the builder can make: one opset, and plain functions."""
    proto = model.bundle.proto
    if proto.training_info:
        raise BuildError("to_python cannot write training information, which the builder lacks")
    for name, count in Counter(value.name for value in proto.graph.output).items():
        if count > 1:
            raise BuildError(
                f"to_python cannot write the output '{printable(name)}' more than once, since the "
                "builder names each output; give the others an Identity of their own"
            )
    if proto.functions:
        functions = function_table(proto.functions)
        has_inputs = (any(n.input) for n in all_nodes(proto) if callee_key(n) in functions)
        is_plain = all(has_inputs) and all(map(_has_python_form, functions.values()))
        proto = with_common_opsets(proto) if is_plain else inline_functions(proto)
    if proto is model.bundle.proto:
        return model
    return from_bundle(to_bundle(proto, model.bundle.weights))


def _has_python_form(function: FunctionProto) -> bool:
    """Whether `@mk.function` can say it: it needs an input, and bodies that are Python too."""
    for node in all_nodes(function):
        for attribute in node.attribute:
            is_graph = attribute.type in (AttributeProto.GRAPH, AttributeProto.GRAPHS)
            if is_graph and (attribute.ref_attr_name or node.op_type not in TRACED):
                return False
    return bool(function.input) and canonical_domain(function.domain) not in NEWEST_OPSETS


def left_out_of(model: ModelProto) -> list[str]:
    """What a model holds that the builder has no words for. None of it changes a result."""
    graphs = [body for body in bodies(model) if isinstance(body, GraphProto)]
    nodes = list(all_nodes(model))
    described: list[Any] = [*nodes, *model.functions, *graphs[1:]]
    for graph in graphs:
        described += [*graph.input, *graph.output, *graph.value_info, *graph.initializer]
    is_held = {
        "the names of nodes": any(node.name for node in nodes),
        "notes on nodes and values": model.graph.metadata_props
        or any(part.doc_string or part.metadata_props for part in described),
        "quantization annotations": any(graph.quantization_annotation for graph in graphs),
        "device configurations": model.configuration,
        "the model's domain and version": model.domain or model.model_version,
    }
    return [what for what, held in is_held.items() if held]
