"""Replace an If whose condition is known by the branch that it takes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator

from onnx import GraphProto, ModelProto, NodeProto, helper

from modelkit.infer.flow import Findings, subgraph_places
from modelkit.infer.graph import model_flow, subgraph_findings
from modelkit.protos.damage import spelt_out
from modelkit.protos.names import Names, rename_all, value_names
from modelkit.protos.walk import bodies, copy_of, defined_names, producers
from modelkit.transform.functions import inline_functions
from modelkit.transform.order import set_nodes

_CONTENTS = ("initializer", "sparse_initializer", "value_info", "quantization_annotation")


def drop_impossible_branches(model: ModelProto) -> Findings:
    """In place: replace each If by its live branch, where the other cannot take the shapes.

    PyTorch guards a Squeeze with such an If. Once the size is fixed, the Squeeze never runs, but
    runtimes still infer it and refuse the model. One in a function can only be dropped call by
    call, so then the functions are inlined. Returns what inference finds in the result.
    """
    while True:
        flow = model_flow(model)
        flow.tries_dead_branches = True
        found = flow.graph(model.graph, {})
        if choices := list(_choices(model.graph, found)):
            _take_branches(model, choices)
        elif flow.has_impossible_call:
            model.CopyFrom(inline_functions(model))
        else:
            return found


_Choice = tuple[GraphProto, dict[int, GraphProto]]
"""A graph, and the branch to take for some of its nodes, by their positions."""


def _choices(graph: GraphProto, found: Findings) -> Iterator[_Choice]:
    """Inner graphs come first, and each hides the graphs around it until it is mended."""
    inner = [choice for pair in subgraph_findings(graph, found) for choice in _choices(*pair)]
    taken = {
        int(path[1]): branch
        for path, findings in found.inner.items()
        if findings.is_impossible
        for _, place, branch in subgraph_places(graph.node[int(path[1])])
        if place != path[2:]
    }
    return iter(inner or ([(graph, taken)] if taken else []))


def _take_branches(model: ModelProto, choices: list[_Choice]) -> None:
    names = Names(value_names(model))
    definers = Counter(name for body in bodies(model.graph) for name in defined_names(body))
    for graph, taken in choices:
        node_names = Names(node.name for node in graph.node)
        nodes: list[NodeProto] = []
        for position, node in enumerate(graph.node):
            if position not in taken:
                nodes.append(node)
                continue
            branch = copy_of(taken[position])
            _move_out(branch, node, lambda name: names.fresh(name) if definers[name] > 1 else name)
            for part in branch.node:
                if part.name:
                    part.name = node_names.fresh(spelt_out(part.name))
            nodes += branch.node
            for field in _CONTENTS:
                getattr(graph, field).extend(getattr(branch, field))
        set_nodes(graph, nodes)


def _move_out(branch: GraphProto, node: NodeProto, fresh: Callable[[str], str]) -> None:
    """Give a branch names that can stand beside its If, with the If's own for its outputs."""
    computed = producers(branch.node)
    results = zip(branch.output, node.output, strict=False)
    direct = {value.name: name for value, name in results if name and value.name in computed}
    rename_all(branch, lambda name: direct.pop(name, None) or fresh(name), {})
    for value, name in zip(branch.output, node.output, strict=False):
        if name and value.name != name:
            branch.node.append(helper.make_node("Identity", [value.name], [name]))
    inner = [copy_of(value) for value in branch.value_info if value.name not in node.output]
    branch.ClearField("value_info")
    branch.value_info.extend(inner)
