"""Faults that need no inference: in the data of tensors, and in names and wiring."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping
from functools import lru_cache
from operator import attrgetter

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    checker,
    helper,
    shape_inference,
)

from modelkit.errors import FieldPath, did_you_mean, printable
from modelkit.infer.flow import Fault, quoted, subgraph_places
from modelkit.infer.upstream import plain_words
from modelkit.ops.schemas import find_operator
from modelkit.protos.elements import DTYPES, bit_width, byte_count, element_name
from modelkit.protos.nodes import describe_node
from modelkit.protos.tensors import TOO_MANY, element_count, tensor_type
from modelkit.protos.versions import canonical_domain
from modelkit.protos.walk import PLAIN_KINDS, Body, find_cycle, node_needs, topological_order
from modelkit.protos.weights import Weights, external_key

# Faults in the data of tensors.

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
        if external_key(tensor) in weights:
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


# Faults in how a model's names and nodes fit together.

_TOO_EARLY = "used before its node"
_MAX_SUGGESTIONS = 20  # Each one reads every name in scope.

_Scope = ChainMap[str, str]
"""The names that can be read, each with the words for what defines it."""


class Wiring:
    """Finds names that are undefined or defined twice, nodes out of order, and cycles."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = opsets
        self._suggestions = _MAX_SUGGESTIONS

    def faults(self, body: Body) -> list[Fault]:
        return list(self._body(body, ChainMap(), ChainMap()))

    def _body(self, body: Body, outer: _Scope, outer_later: _Scope) -> Iterator[Fault]:
        scope = outer.new_child()
        yield from _define_given(body, scope.maps[0])  # type: ignore[arg-type]
        nodes = list(body.node)
        own = {name: describe_node(node) for node in reversed(nodes) for name in node.output}
        later = outer_later.new_child(own)
        cycles, in_cycles = _cycles(nodes, scope)
        yield from cycles
        for position, node in enumerate(nodes):
            place, way = ("node", position), describe_node(node)
            for fault in self._node(node, scope, later, position in in_cycles):
                yield fault.within(place)
            for i, name in enumerate(node.output):
                if name in scope:
                    message = f"{quoted(name)} is already defined, by {scope[name]}"
                    yield Fault(message, (*place, "output", i), (way,))
                elif name:
                    scope[name] = way
        outputs = body.output if isinstance(body, FunctionProto) else [v.name for v in body.output]
        for position, name in enumerate(outputs):
            if name not in scope and name not in later:
                message = f"the output {quoted(name)} is not defined{self._hint(name, scope)}"
                yield Fault(message, ("output", position))
            elif name not in scope.maps[0] and name not in own:
                message = f"the output {quoted(name)} is an outer value; pass it through Identity"
                yield Fault(message, ("output", position))

    def _node(
        self, node: NodeProto, scope: _Scope, later: _Scope, in_cycle: bool
    ) -> Iterator[Fault]:
        way, domain = describe_node(node), canonical_domain(node.domain)
        operator = find_operator(domain, node.op_type, self._opsets.get(domain, 0))
        if operator and operator.deprecated:
            yield Fault(f"{operator.name} is deprecated from opset {operator.since}", (), (way,))
        for position, name in enumerate(node.input):
            if not name or name in scope or (in_cycle and name in later):
                continue
            if name in later:
                message = f"is used before {later[name]} defines it; move that node up"
            else:
                message = f"is not defined{self._hint(name, scope)}"
            code = _TOO_EARLY if name in later else ""
            yield Fault(f"{quoted(name)} {message}", ("input", position), (way,), code=code)
        for name, path, graph in subgraph_places(node):
            for fault in self._body(graph, scope, later):
                if not (in_cycle and fault.code == _TOO_EARLY):
                    yield fault.within(path, f"in {printable(name)} of {way}")

    def _hint(self, name: str, scope: _Scope) -> str:
        self._suggestions -= 1
        return did_you_mean(name, scope) if self._suggestions >= 0 else ""


def repeated_names(graph: GraphProto, rich: Mapping[int, NodeProto]) -> Iterator[Fault]:
    """Nodes that have the name of an earlier one, in a graph and below its `rich_nodes`."""
    first: dict[str, int] = {}
    for position, name in enumerate(map(attrgetter("name"), graph.node)):
        if name and first.setdefault(name, position) != position:
            message = (
                f"the name {quoted(name)} is taken, by {describe_node(graph.node[first[name]])}"
            )
            yield Fault(message, ("node", position), (describe_node(graph.node[position]),))
    for position, node in rich.items():
        for name, path, inner in subgraph_places(node):
            way = f"in {printable(name)} of {describe_node(node)}"
            for fault in repeated_names(inner, rich_nodes(inner)):
                yield fault.within(("node", position, *path), way)


def _define_given(body: Body, names: dict[str, str]) -> Iterator[Fault]:
    """Define inputs and initializers. A name may be one of each: an input with a default."""
    groups: list[tuple[str, list[tuple[FieldPath, str]]]]
    inputs = body.input if isinstance(body, FunctionProto) else [v.name for v in body.input]
    groups = [("an input", [(("input", i), name) for i, name in enumerate(inputs)])]
    if isinstance(body, GraphProto):
        dense = [(("initializer", i), t.name) for i, t in enumerate(body.initializer)]
        sparse = [
            (("sparse_initializer", i), s.values.name)
            for i, s in enumerate(body.sparse_initializer)
        ]
        groups.append(("an initializer", [*dense, *sparse]))
    for kind, entries in groups:
        seen = set()
        for path, name in entries:
            if not name:
                yield Fault(f"{kind} has no name", path)
                continue
            if name in seen:
                yield Fault(f"{quoted(name)} is already defined, by {kind}", path)
            seen.add(name)
            names.setdefault(name, kind)


def _cycles(nodes: list[NodeProto], given: _Scope) -> tuple[list[Fault], set[int]]:
    """A fault for each separate cycle, and the positions of the nodes in them."""
    needs = node_needs(nodes, given)
    faults: list[Fault] = []
    members: set[int] = set()
    while len(order := topological_order(needs)) < len(nodes) and len(faults) < _MAX_SUGGESTIONS:
        cycle = find_cycle(needs, order)
        start = cycle.index(min(cycle))
        cycle = cycle[start:] + cycle[:start]
        steps = [describe_node(nodes[i]) for i in cycle[:8]] + ["..."] * (len(cycle) > 8)
        faults.append(
            Fault(f"there is a cycle: {' -> '.join([*steps, steps[0]])}", ("node", cycle[0]))
        )
        members.update(cycle)
        for position in cycle:
            needs[position] = ()
    return faults, members
