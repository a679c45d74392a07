"""Some nodes of a model and the values of a run, as a model of their own."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, SparseTensorProto, ValueInfoProto, helper

from modelkit.engine.steps import NodeError, NodeEvent, TripLimitError
from modelkit.errors import ModelkitError
from modelkit.graph.to_model import model_of
from modelkit.infer.check import infer_facts
from modelkit.infer.facts import sizes_in, unsized
from modelkit.model import Model, Session, from_bundle
from modelkit.protos.elements import Array
from modelkit.protos.functions import function_key
from modelkit.protos.types import OptionalType, type_of
from modelkit.protos.walk import (
    bodies,
    captured_names,
    copy_of,
    initializers,
    node_needs,
    topological_order,
    used_names,
)
from modelkit.protos.weights import store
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


# What nodes read and make.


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


def outputs_with_data(model: Model) -> list[str]:
    """Those that depend on an input, and are not known to be empty."""
    varying, facts = varying_values(model), infer_facts(model.bundle.proto)
    empty = {name for name, fact in facts.items() if 0 in sizes_in(fact.type)}
    return [name for name in model.outputs if name in varying and name not in empty]


# Models of some nodes.

_NONE: Mapping[str, Any] = {}


def model_from(
    model: Model,
    nodes: Iterable[NodeProto],
    outputs: Collection[str],
    *,
    inputs: Mapping[str, Any] = _NONE,
    defaults: Mapping[str, Any] = _NONE,
    constants: Mapping[str, Any] = _NONE,
    declared: Mapping[str, ValueInfoProto] = _NONE,
    opsets: Mapping[str, int] = _NONE,
    title: str = "part",
    keeps_header: bool = False,
) -> Model:
    """A model of these nodes. What else they read is an input or initializer, as in `model`.

    Args:
        model: The model that the nodes are from.
        nodes: The nodes, from any one depth.
        outputs: The names of the outputs.
        inputs: Values that will be fed. Their inputs claim no sizes.
        defaults: Values for inputs that need no feed.
        constants: Arrays or tensors to store.
        declared: The types of the outputs, and of other values that the nodes make.
        opsets: Those of the nodes, if they are a function's.
        title: The name of the graph.
        keeps_header: Whether to have the model's IR version, imports and metadata, on which a
            failure may depend, and not the least that the nodes need.
    """
    proto, weights = model.bundle.proto, dict(model.bundle.weights)
    graph = GraphProto(name=title, node=nodes)
    made = dict.fromkeys(name for node in graph.node for name in node.output)
    graph.output.extend(declared.get(name, ValueInfoProto(name=name)) for name in outputs)
    graph.value_info.extend(declared[k] for k in made if k in declared and k not in outputs)
    if rest := set(captured_names(graph)).difference(inputs, defaults, constants):
        graph.input.extend(value for value in proto.graph.input if value.name in rest)
        stored = {k: tensor for k, tensor in initializers(proto.graph).items() if k in rest}
        constants = {**stored, **constants}
    for name, value in inputs.items():
        graph.input.add(name=name, type=unsized(type_of(value)).proto)
    for name, value in defaults.items():
        add_input(graph, name, value, weights)
    for name, value in constants.items():
        if isinstance(value, np.ndarray):
            value = store(np.require(value, None, "C"), name, weights)
        is_sparse = isinstance(value, SparseTensorProto)
        (graph.sparse_initializer if is_sparse else graph.initializer).append(value)
    functions = {function_key(function): function for function in proto.functions}
    header = proto if keeps_header else None
    return from_bundle(model_of(graph, functions, {**model.opsets, **opsets}, weights, header))


def node_alone(model: Model, event: NodeEvent) -> Model:
    """A model of the node, to be fed `values_read(event)`. It claims no sizes or output types."""
    return model_from(
        model, [_as_run(event)], values_made(event), inputs=values_read(event), opsets=event.opsets
    )


def reproducer(model: Model, event: NodeEvent, output: str) -> Model:
    """A model of the node whose inputs have, as defaults, the values that it was given."""
    read = values_read(event)
    alone = partial(
        model_from, model, [_as_run(event)], [output], defaults=read, opsets=event.opsets
    )
    # No value shows that it is an optional, so that part of the type comes from inference.
    fact = infer_facts(alone().bundle.proto).get(output)
    is_optional = fact and isinstance(fact.type, OptionalType)
    type = fact.type if fact and is_optional else type_of(values_made(event)[output])
    declared = {output: ValueInfoProto(name=output, type=type.proto)}
    return with_example(alone(declared=declared, title="reproducer"), read)


def _as_run(event: NodeEvent) -> NodeProto:
    """In a function, a named input may have been omitted by the caller."""
    node = copy_of(event.node)
    for position, value in enumerate(event.inputs):
        if value is None:
            node.input[position] = ""
    return node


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
