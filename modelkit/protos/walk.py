"""Walking graphs, subgraphs and functions, and renaming values, by ONNX's rules of scope.

Hot loops here and elsewhere go over a short field as `field[:]`, since protobuf is slow to end an
iteration. They iterate over a long one, since it is also slow to keep many messages at hand.
"""

from __future__ import annotations

import heapq
from collections import ChainMap
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from operator import methodcaller
from typing import NamedTuple, TypeVar

from google.protobuf.message import Message
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    ValueInfoProto,
)

from modelkit.errors import CheckError
from modelkit.protos.nodes import describe_node

Body = GraphProto | FunctionProto

Needs = Sequence[Sequence[int]]
"""For each item, the positions of those that must come before it."""

_Reads = Iterable[Iterable[str]]
_M = TypeVar("_M", bound=Message)
_GRAPH, _GRAPHS = AttributeProto.GRAPH, AttributeProto.GRAPHS


PLAIN_KINDS = frozenset(
    {AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.STRING}
)
"""The attributes that hold no tensor, type or graph."""

serialized = methodcaller("SerializeToString")


class Sample(NamedTuple):
    """Nodes and initializers that stand for all those of a main graph, in a search for features."""

    nodes: Sequence[NodeProto]
    initializers: Sequence[TensorProto]


def sampled(model: ModelProto, sample: Sample | None) -> Iterator[tuple[Body, Sample]]:
    """`bodies`, each with its nodes and initializers, or for the main graph a sample of them."""
    sample = sample or Sample(model.graph.node, model.graph.initializer)
    yield model.graph, sample
    inner = [graph for node in sample.nodes if node.attribute for graph in subgraphs(node)]
    roots: list[GraphProto | FunctionProto] = [*inner, *model.functions, *graphs_of(model)[1:]]
    for root in roots:
        for body in bodies(root):
            yield body, Sample(body.node, getattr(body, "initializer", ()))


def copy_of(proto: _M) -> _M:
    copy = type(proto)()
    copy.CopyFrom(proto)
    return copy


def subgraphs(node: NodeProto) -> list[GraphProto]:
    """The graphs in a node's own attributes."""
    found = []
    for attribute in node.attribute[:]:
        if attribute.type == _GRAPH and attribute.HasField("g"):
            found.append(attribute.g)
        elif attribute.type == _GRAPHS:
            found.extend(attribute.graphs)
    return found


def graphs_of(model: ModelProto) -> list[GraphProto]:
    """The main graph and those for training: the bodies that nothing calls or contains."""
    graphs = [model.graph]
    for info in model.training_info:
        parts = (("initialization", info.initialization), ("algorithm", info.algorithm))
        graphs += (graph for field, graph in parts if info.HasField(field))
    return graphs


def bodies(root: ModelProto | Body) -> Iterator[Body]:
    """Every graph and function in `root`, itself included, each before those inside it."""
    pending: list[Body]
    if isinstance(root, ModelProto):
        main, *training = graphs_of(root)
        pending = [*reversed(training), *reversed(root.functions), main]
    else:
        pending = [root]
    while pending:
        body = pending.pop()
        yield body
        inner = [graph for node in body.node if node.attribute for graph in subgraphs(node)]
        pending.extend(reversed(inner))


def all_nodes(root: ModelProto | Body) -> Iterator[NodeProto]:
    for body in bodies(root):
        yield from body.node


def all_tensors(root: ModelProto | Body) -> Iterator[TensorProto]:
    """Every `TensorProto`: initializers, attribute values, and the parts of sparse tensors."""
    for body in bodies(root):
        attributes = [attribute for node in body.node for attribute in node.attribute]
        if isinstance(body, GraphProto):
            yield from body.initializer
            sparse = list(body.sparse_initializer)
        else:
            attributes += body.attribute_proto
            sparse = []
        for attribute in attributes:
            if attribute.HasField("t"):
                yield attribute.t
            elif attribute.HasField("sparse_tensor"):
                sparse.append(attribute.sparse_tensor)
            elif attribute.type in (AttributeProto.TENSORS, AttributeProto.SPARSE_TENSORS):
                yield from attribute.tensors
                sparse += attribute.sparse_tensors
        for item in sparse:
            yield item.values
            yield item.indices


def initializers(graph: GraphProto) -> dict[str, TensorProto | SparseTensorProto]:
    """A graph's dense and then its sparse initializers, by name."""
    dense: dict[str, TensorProto | SparseTensorProto] = {t.name: t for t in graph.initializer}
    return dense | {sparse.values.name: sparse for sparse in graph.sparse_initializer}


def inner_declarations(root: Body) -> Iterator[ValueInfoProto]:
    """What is declared in and below a body, but for its own inputs, which cannot be inferred."""
    for body in bodies(root):
        yield from body.value_info
        if isinstance(body, GraphProto):
            yield from body.output
            yield from body.input if body is not root else ()


def given_names(body: Body) -> list[str]:
    """The names that exist before a body's first node: inputs and initializers."""
    if isinstance(body, FunctionProto):
        return list(body.input)
    return [
        *(value.name for value in body.input),
        *(tensor.name for tensor in body.initializer),
        *(sparse.values.name for sparse in body.sparse_initializer),
    ]


def defined_names(body: Body) -> set[str]:
    """The names that a body defines in its own scope."""
    return {*given_names(body), *(name for node in body.node for name in node.output)} - {""}


def captured_names(graph: GraphProto) -> list[str]:
    """The names that a subgraph, or one inside it, takes from outer scopes, in order of use."""
    local = defined_names(graph)
    used = [name for node in graph.node for name in used_names(node)]
    used += (value.name for value in graph.output)
    return [name for name in dict.fromkeys(used) if name and name not in local]


def used_names(node: NodeProto) -> list[str]:
    """The values that a node reads: its inputs, then what its subgraphs capture."""
    names = [name for name in node.input[:] if name]
    if node.attribute:
        for graph in subgraphs(node):
            names += captured_names(graph)
    return names


def sorted_nodes(nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    """The nodes with each after those that it reads from, and otherwise in their given order."""
    return map(nodes.__getitem__, node_order(nodes))


def node_order(nodes: Sequence[NodeProto], reads: _Reads | None = None) -> list[int]:
    """The positions of `sorted_nodes`. A cycle is a `CheckError`."""
    needs = node_needs(nodes, reads=reads)
    order = topological_order(needs)
    if len(order) < len(nodes):
        cycle = " -> ".join(describe_node(nodes[i]) for i in find_cycle(needs, order)[:8])
        raise CheckError(f"the graph has a cycle: {cycle}")
    return order


def producers(nodes: Iterable[NodeProto], given: Container[str] = ()) -> dict[str, int]:
    """The position of the first node that gives each value, but for those already `given`."""
    found: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in node.output[:]:
            if name and name not in given:
                found.setdefault(name, position)
    return found


def node_needs(
    nodes: Sequence[NodeProto], given: Container[str] = (), reads: _Reads | None = None
) -> list[tuple[int, ...]]:
    """For each node, the positions of those that it reads from.

    `reads` are the `used_names` of each node, for a caller that has them at hand.
    """
    producer = producers(nodes, given)
    reads = map(used_names, nodes) if reads is None else reads
    return [tuple([producer[name] for name in names if name in producer]) for names in reads]


def needed_for(
    targets: Iterable[str], nodes: Sequence[NodeProto], given: Container[str] = ()
) -> tuple[list[int], set[str]]:
    """The positions of the nodes, and the names of the values, that lead from `given` to these."""
    producer = producers(nodes)
    positions: set[int] = set()
    names: set[str] = set()
    pending = list(targets)
    while pending:
        name = pending.pop()
        if name not in names and name not in given:
            names.add(name)
            if name in producer and producer[name] not in positions:
                positions.add(producer[name])
                pending += used_names(nodes[producer[name]])
    return sorted(positions), names


def topological_order(needs: Needs) -> list[int]:
    """A stable order in which item `i` follows all of `needs[i]`. A cycle leaves items out."""
    if all(need < item for item, needed in enumerate(needs) for need in needed):
        return list(range(len(needs)))
    waiting = [len(needed) for needed in needs]
    users: list[list[int]] = [[] for _ in needs]
    for item, needed in enumerate(needs):
        for need in needed:
            users[need].append(item)
    ready = [item for item, count in enumerate(waiting) if not count]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for user in users[order[-1]]:
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, user)
    return order


def find_cycle(needs: Needs, ordered: Iterable[int]) -> list[int]:
    """One cycle among the items that `topological_order` left out, in the direction of flow."""
    stuck = set(range(len(needs))).difference(ordered)
    trail: dict[int, int] = {}
    item = min(stuck)
    while item not in trail:
        trail[item] = len(trail)
        item = next(need for need in needs[item] if need in stuck)
    return list(trail)[trail[item] :][::-1]


# Fresh names, and the one walker that renames values, with ONNX's rules of scope.

Scope = ChainMap[str, str]
"""New names by old ones, innermost graph first."""


class Names:
    """Gives out names that are not yet taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._counts[wanted] = self._counts.get(wanted, 1) + 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name


def value_names(root: ModelProto | Body) -> set[str]:
    """Every name that is defined, used or described anywhere in `root`."""
    names: set[str] = set()
    for body in bodies(root):
        names.update(given_names(body), (value.name for value in body.value_info))
        for node in body.node:
            names.update(node.input, node.output)
    return names


def rename_all(body: Body, fresh: Callable[[str], str], outer: Mapping[str, str]) -> None:
    """In place: names defined in `body` or below become `fresh(name)`; `outer` maps the rest."""
    rename_scoped(body, lambda _, names, __: {name: fresh(name) for name in names}, _scope(outer))


def rename_captures(graph: GraphProto, mapping: Mapping[str, str]) -> None:
    """In place: rename the uses of outer values. A local that would hide a new name gives way."""
    targets = {mapping[name] for name in captured_names(graph) if name in mapping}
    names = Names(value_names(graph) | targets)
    rename_all(graph, lambda name: names.fresh(name) if name in targets else name, mapping)


def rename_in_node(node: NodeProto, mapping: Mapping[str, str]) -> None:
    """In place: rename what a node reads and gives, and what its subgraphs capture."""
    _rename_node_parts(node, lambda name: mapping.get(name, name))
    for graph in subgraphs(node):
        rename_captures(graph, mapping)


def _scope(outer: Mapping[str, str]) -> Scope:
    return ChainMap(outer)  # type: ignore[arg-type]  # Nothing is written to it.


def rename_scoped(
    body: Body, choose: Callable[[Body, list[str], Scope], dict[str, str]], outer: Scope
) -> Scope:
    """Rename a body and those below it. `choose` gives new names for what one body defines."""
    defined = (*given_names(body), *(name for node in body.node for name in node.output))
    local = choose(body, [name for name in dict.fromkeys(defined) if name], outer)
    scope = outer.new_child(local)

    def new(name: str) -> str:
        return local[name] if name in local else outer.get(name, name)

    for node in body.node:
        _rename_node_parts(node, new)
        for graph in subgraphs(node):
            rename_scoped(graph, choose, scope)
    for value in body.value_info:
        value.name = new(value.name)
    if isinstance(body, FunctionProto):
        body.input[:] = map(new, list(body.input))
        body.output[:] = map(new, list(body.output))
    else:
        _rename_graph_parts(body, new)
    return scope


def _rename_node_parts(node: NodeProto, new: Callable[[str], str]) -> None:
    node.input[:] = map(new, list(node.input))
    node.output[:] = map(new, list(node.output))
    for configuration in node.device_configurations:
        for spec in configuration.sharding_spec:
            spec.tensor_name = new(spec.tensor_name)


def _rename_graph_parts(graph: GraphProto, new: Callable[[str], str]) -> None:
    for value in (*graph.input, *graph.output):
        value.name = new(value.name)
    for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)):
        tensor.name = new(tensor.name)
    for annotation in graph.quantization_annotation:
        annotation.tensor_name = new(annotation.tensor_name)
        for entry in annotation.quant_parameter_tensor_names:
            entry.value = new(entry.value)
