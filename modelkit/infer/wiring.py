"""Faults in how a model's names and nodes fit together."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping
from operator import attrgetter

from onnx import FunctionProto, GraphProto, NodeProto

from modelkit.errors import FieldPath, did_you_mean, printable
from modelkit.infer.flow import Fault, quoted, subgraph_places
from modelkit.infer.tensor_data import rich_nodes
from modelkit.ops.schemas import find_operator
from modelkit.protos.nodes import describe_node
from modelkit.protos.versions import canonical_domain
from modelkit.protos.walk import Body, find_cycle, node_needs, topological_order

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
