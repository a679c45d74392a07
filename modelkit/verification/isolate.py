"""One node of a run, as a model of its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, helper

from modelkit.engine.watch import NodeEvent
from modelkit.infer.graph import infer_facts
from modelkit.model import Model, from_bundle
from modelkit.protos.elements import Array
from modelkit.protos.functions import called_functions, function_key, function_table
from modelkit.protos.schemas import NEWEST_OPSETS, canonical_domain
from modelkit.protos.types import OptionalType, type_of
from modelkit.protos.versions import required_ir_version
from modelkit.protos.walk import all_nodes, bodies, copy_of
from modelkit.protos.weights import Bundle, store, to_bundle


def values_read(event: NodeEvent) -> dict[str, Any]:
    """What a node and its subgraphs read, by name."""
    read = dict(zip(event.node.input, event.inputs, strict=True)) | event.captured
    return {name: value for name, value in read.items() if value is not None}


def values_made(event: NodeEvent) -> dict[str, Any]:
    return {name: v for name, v in zip(event.node.output, event.outputs, strict=True) if name}


def names_in_use(model: Model) -> set[str]:
    """The values that anything reads. A node's other outputs cannot be to blame."""
    names: set[str] = set()
    for body in bodies(model.bundle.proto):
        names.update(name for node in body.node for name in node.input)
        names.update(value if isinstance(value, str) else value.name for value in body.output)
    return names


def node_alone(model: Model, event: NodeEvent) -> Model:
    """A model of the node, to be fed `values_read(event)`. It claims no sizes or output types."""
    graph = _graph(event)
    for value in graph.input:
        for dimension in value.type.tensor_type.shape.dim:
            dimension.Clear()
    for value in graph.output:
        value.ClearField("type")
    return _model(model, event, graph, {})


def reproducer(model: Model, event: NodeEvent, output: str) -> Model:
    """A model of the node whose inputs have, as defaults, the values that it was given."""
    graph, weights = _graph(event), dict[str, Array]()
    for position in reversed(range(len(graph.output))):
        if graph.output[position].name != output:
            del graph.output[position]
    for position, (name, value) in reversed(list(enumerate(values_read(event).items()))):
        parts: Mapping[str, Any] = {name: value}
        if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
            # ONNX has no default for a sequence, so a second node has to build it.
            parts = {f"{name}[{index}]": item for index, item in enumerate(value)}
            del graph.input[position]
            graph.input.extend(helper.make_value_info(k, type_of(parts[k]).proto) for k in parts)
            graph.node.insert(0, helper.make_node("SequenceConstruct", list(parts), [name]))
        for key, part in parts.items():
            if isinstance(part, np.ndarray):
                graph.initializer.insert(0, store(np.require(part, None, "C"), key, weights))
    return _with_optional_output(_model(model, event, graph, weights))


def _with_optional_output(model: Model) -> Model:
    """No value shows that it is an optional, so that part of the type comes from inference."""
    proto, weights = model.bundle
    untyped = copy_of(proto)
    output = untyped.graph.output[0]
    output.ClearField("type")
    fact = infer_facts(untyped).get(output.name)
    if not (fact and isinstance(fact.type, OptionalType)):
        return model
    output.type.CopyFrom(fact.type.proto)
    return from_bundle(Bundle(untyped, weights))


def _graph(event: NodeEvent) -> GraphProto:
    graph = GraphProto(name="reproducer", node=[event.node])
    for position, value in enumerate(event.inputs):
        if value is None:  # In a function, a named input may have been omitted by the caller.
            graph.node[0].input[position] = ""
    for side, values in ((graph.input, values_read(event)), (graph.output, values_made(event))):
        for name, value in values.items():
            side.add(name=name, type=type_of(value).proto)
    return graph


def _model(model: Model, event: NodeEvent, graph: GraphProto, weights: dict[str, Array]) -> Model:
    whole = model.bundle
    functions = {function_key(function): function for function in whole.proto.functions}
    called = function_table(called_functions(functions, all_nodes(graph))).values()
    proto = ModelProto(graph=graph, producer_name="modelkit", functions=called)
    used = {"", *(canonical_domain(node.domain) for node in all_nodes(proto))}
    for domain, version in {**model.opsets, **event.opsets}.items():
        if domain in used:
            newest = NEWEST_OPSETS.get(domain, version)
            proto.opset_import.add(domain=domain, version=min(version, newest))
    # From IR version 4, an initializer that is also an input is a default.
    proto.ir_version = max(4, required_ir_version(proto)[0])
    return from_bundle(to_bundle(proto, {**whole.weights, **weights} if weights else whole.weights))
