"""Fresh names, and the one walker that renames values, with ONNX's rules of scope."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto

from modelkit.protos.walk import Body, bodies, captured_names, given_names, subgraphs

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
