"""Write out one call to a function as nodes of the caller."""

from __future__ import annotations

from collections.abc import Iterable

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, helper

from modelkit.errors import BuildValueError, printable
from modelkit.protos.functions import Functions, callee_key
from modelkit.protos.nodes import describe_node
from modelkit.protos.walk import all_nodes, copy_of
from modelkit.transform.rename import Names, rename_all


def expand_call(node: NodeProto, function: FunctionProto, names: Names) -> FunctionProto:
    """A copy of a function whose nodes and `value_info` use the names of this call."""
    for kind in ("input", "output"):
        given, formal = getattr(node, kind), getattr(function, kind)
        if any(given[len(formal) :]):
            raise BuildValueError(
                f"{describe_node(node)} has {len(given)} {kind}s, "
                f"but the function {printable(function.name)} has {len(formal)}"
            )
    outer = dict.fromkeys(function.input, "")
    outer.update(zip(function.input, node.input, strict=False))
    copies = []  # An output that is also an input, or another output, needs a node of its own.
    for formal, actual in zip(function.output, node.output, strict=False):
        if actual and formal in outer:
            copies.append((formal, actual))
        elif actual:
            outer[formal] = actual
    if any(not outer[formal] for formal, _ in copies):
        raise BuildValueError(f"{describe_node(node)} returns an input that it omits")

    prefix = node.name or next(filter(None, node.output), function.name)
    pending = dict(outer)

    def fresh(name: str) -> str:
        # The function's own names come first. Any later use of one is a subgraph's local.
        return pending.pop(name) if name in pending else names.fresh(f"{prefix}/{name}")

    body = copy_of(function)
    inner = [value for value in function.value_info if value.name not in outer]
    body.ClearField("value_info")
    body.value_info.extend(inner)
    rename_all(body, fresh, {})
    body.node.extend(helper.make_node("Identity", [outer[old]], [new]) for old, new in copies)
    return body


def called_functions(functions: Functions, nodes: Iterable[NodeProto]) -> list[FunctionProto]:
    """The functions that these nodes call, directly or not, in their given order."""
    called = set()
    pending = list(nodes)
    while pending:
        key = callee_key(pending.pop())
        if key in functions and key not in called:
            called.add(key)
            pending.extend(all_nodes(functions[key]))
    return [function for key, function in functions.items() if key in called]


def graphs_of(model: ModelProto) -> list[GraphProto]:
    """The main graph and those for training: the bodies that nothing calls or contains."""
    graphs = [model.graph]
    for info in model.training_info:
        parts = (("initialization", info.initialization), ("algorithm", info.algorithm))
        graphs += (graph for field, graph in parts if info.HasField(field))
    return graphs
