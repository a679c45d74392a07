"""One node of a run, as a model of its own with an example."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, ValueInfoProto, helper

from modelkit.engine.steps import NodeError, NodeEvent, TripLimitError
from modelkit.errors import ModelkitError
from modelkit.graph.to_model import model_of
from modelkit.infer.check import infer_facts
from modelkit.model import Model, Session, from_bundle
from modelkit.protos.elements import Array
from modelkit.protos.functions import function_key
from modelkit.protos.types import OptionalType, type_of
from modelkit.protos.walk import bodies, copy_of, node_needs, topological_order, used_names
from modelkit.protos.weights import Bundle, store
from modelkit.text.comments import Around, ByPath, Comments
from modelkit.text.examples import EXPECTED, GIVEN, format_error, format_statement
from modelkit.text.layout import BLANK, Comment

# The example that a reproducer has when it is written as text.

_MAX_TRIPS = 100_000
_REPEATED_UP_TO = 64
"""A default of more elements than this is not written a second time."""


def with_example(model: Model, feeds: Mapping[str, Any]) -> Model:
    """The model, expecting what the engine gives. `feeds` serve the inputs without a default."""

    def find() -> ByPath:
        lines = _lines(model, feeds)
        return {(): Around([], [BLANK, *map(Comment, lines)])} if lines else {}

    return from_bundle(model.bundle, comments=Comments(model.bundle.proto, find))


def _lines(model: Model, feeds: Mapping[str, Any]) -> list[str]:
    given: dict[str, Any] = {}
    for name in model.inputs:
        if name not in model.weights:
            given |= {name: feeds[name]} if name in feeds else {}
        elif model.weights[name].size <= _REPEATED_UP_TO:
            given[name] = model.weights[name]
    try:
        results = Session(model, max_trips=_MAX_TRIPS).run(None, given)
        pairs = zip(model.outputs, results, strict=False)
        expected = [format_statement(EXPECTED, name, value) for name, value in pairs]
    except ModelkitError as error:
        if not isinstance(error, NodeError) or isinstance(error, TripLimitError):
            return []  # The engine has no opinion.
        expected = [format_error(str(error))]
    return [*(format_statement(GIVEN, name, value) for name, value in given.items()), *expected]


# One node of a run, as a model of its own.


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


def varying_values(model: Model) -> set[str]:
    """The inputs, and the values of the main graph that depend on one."""
    varying, nodes = set(model.inputs), model.bundle.proto.graph.node
    for node in map(nodes.__getitem__, topological_order(node_needs(nodes))):
        if not varying.isdisjoint(used_names(node)):
            varying.update(node.output)
    return varying - {""}


def loose_input(name: str, value: Any) -> ValueInfoProto:
    """An input that takes a value, and claims no sizes."""
    described = ValueInfoProto(name=name, type=type_of(value).proto)
    for dimension in described.type.tensor_type.shape.dim:
        dimension.Clear()
    return described


def node_alone(model: Model, event: NodeEvent) -> Model:
    """A model of the node, to be fed `values_read(event)`. It claims no sizes or output types."""
    graph = _graph(event)
    del graph.input[:]
    graph.input.extend(loose_input(name, value) for name, value in values_read(event).items())
    for value in graph.output:
        value.ClearField("type")
    return part_of(model, graph, event.opsets, {})


def reproducer(model: Model, event: NodeEvent, output: str) -> Model:
    """A model of the node whose inputs have, as defaults, the values that it was given."""
    graph, weights = _graph(event), dict[str, Array]()
    for position in reversed(range(len(graph.output))):
        if graph.output[position].name != output:
            del graph.output[position]
    del graph.input[:]
    for name, value in values_read(event).items():
        add_input(graph, name, value, weights)
    alone = _with_optional_output(part_of(model, graph, event.opsets, weights))
    return with_example(alone, values_read(event))


def add_input(graph: GraphProto, name: str, value: Any, weights: dict[str, Array]) -> None:
    """Give a graph an input, with the value as its default where ONNX allows one."""
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        # ONNX has no default for a sequence, so another node has to build it.
        items = {f"{name}[{index}]": item for index, item in enumerate(value)}
        graph.node.insert(0, helper.make_node("SequenceConstruct", list(items), [name]))
        for key, item in items.items():
            add_input(graph, key, item, weights)
        return
    graph.input.add(name=name, type=type_of(value).proto)
    if isinstance(value, np.ndarray):
        graph.initializer.append(store(np.require(value, None, "C"), name, weights))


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


def part_of(
    model: Model, graph: GraphProto, opsets: Mapping[str, int], weights: dict[str, Array]
) -> Model:
    """A graph of some of a model's nodes, as a model."""
    proto, own = model.bundle
    functions = {function_key(function): function for function in proto.functions}
    return from_bundle(
        model_of(
            graph, functions, {**model.opsets, **opsets}, {**own, **weights} if weights else own
        )
    )
