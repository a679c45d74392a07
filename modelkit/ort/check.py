"""The nodes of a valid model that keep onnxruntime from loading it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from onnx import ModelProto

from modelkit.errors import Problem, printable
from modelkit.infer.flow import Fault, Findings, Flow, subgraph_places
from modelkit.infer.graph import as_problems, model_flow
from modelkit.ort.loading import model_refusal, node_refusal
from modelkit.protos.functions import bind_attributes, callee_key
from modelkit.protos.nodes import describe_node
from modelkit.protos.tensors import tensor_type
from modelkit.protos.versions import opsets_of
from modelkit.protos.walk import Body, copy_of
from modelkit.protos.weights import Bundle, Weights, to_proto


def find_refusals(bundle: Bundle) -> list[Problem]:
    """Nothing if the model loads. Otherwise the nodes at fault, or else what onnxruntime said."""
    model = bundle.proto
    refusal = model_refusal(_without_weights(bundle))
    if refusal is None:
        return []
    flow = model_flow(model)
    faults = _faults(flow, model.graph, flow.graph(model.graph, {}), flow.opsets, bundle.weights)
    return as_problems(model, faults) or [Problem(refusal)]


def _faults(
    flow: Flow, body: Body, found: Findings, opsets: Mapping[str, int], weights: Weights
) -> Iterator[Fault]:
    """A node with subgraphs, or a call, is at fault only if no node inside it is."""
    for position, node in enumerate(body.node):
        refusal = node_refusal(node, found.facts, opsets, flow.functions, weights)
        if refusal is None:
            continue
        place, name = ("node", position), describe_node(node)
        inside: list[Fault] = []
        for attribute, path, graph in subgraph_places(node):
            if inner := found.inner.get(place + path):
                faults = _faults(flow, graph, inner, opsets, weights)
                inside += (f.within(path, f"in {printable(attribute)} of {name}") for f in faults)
        if function := flow.functions.get(key := callee_key(node)):
            given = zip(function.input, map(found.facts.get, node.input), strict=False)
            bound = bind_attributes(function, node.attribute)
            inner = flow.function(key, bound, dict.fromkeys(function.input) | dict(given))
            own = {**opsets, **opsets_of(function.opset_import)}
            way = f"in function {printable(function.name)} called by {name}"
            for fault in _faults(flow, bound, inner, own, weights):
                inside.append(fault._replace(function=fault.function or key).within((), way))
        yield from (fault.within(place) for fault in inside or [Fault(refusal, (), (name,))])


def _without_weights(bundle: Bundle) -> ModelProto:
    """Large weights become inputs, so that they need not be copied."""
    model = copy_of(bundle.proto)
    graph = model.graph
    inputs = {value.name for value in graph.input}
    for position, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.external_data:
            if tensor.name not in inputs:
                graph.input.add(name=tensor.name, type=tensor_type(tensor).proto)
            del graph.initializer[position]
    return to_proto(Bundle(model, bundle.weights))
