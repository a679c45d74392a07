"""Calls to functions: local ones, and the bodies that schemas give to operators."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from onnx import AttributeProto, FunctionProto, NodeProto, helper

from modelkit.errors import BuildValueError, CheckError, Problem, printable
from modelkit.protos.names import Names, rename_all
from modelkit.protos.nodes import describe_node
from modelkit.protos.versions import canonical_domain
from modelkit.protos.walk import all_nodes, copy_of, find_cycle, topological_order

FunctionKey = tuple[str, str, str]
"""Domain, name and overload."""

Functions = Mapping[FunctionKey, FunctionProto]


def function_key(function: FunctionProto) -> FunctionKey:
    return canonical_domain(function.domain), function.name, function.overload


def callee_key(node: NodeProto) -> FunctionKey:
    return canonical_domain(node.domain), node.op_type, node.overload


def function_table(functions: Iterable[FunctionProto]) -> dict[FunctionKey, FunctionProto]:
    """Functions by key, each after those that it calls. Recursion is a `CheckError`."""
    listed = list(functions)
    index = {function_key(function): i for i, function in enumerate(listed)}
    calls = [
        [index[key] for key in map(callee_key, all_nodes(function)) if key in index]
        for function in listed
    ]
    order = topological_order(calls)
    if len(order) < len(listed):
        cycle = find_cycle(calls, order)[::-1]
        way = " -> ".join(printable(listed[i].name) for i in (*cycle, cycle[0]))
        reason = f"function {printable(listed[cycle[0]].name)} is recursive: {way}"
        raise CheckError([Problem(reason, ("functions", cycle[0]))])
    return {function_key(listed[i]): listed[i] for i in order}


def bind_attributes(function: FunctionProto, given: Iterable[AttributeProto]) -> FunctionProto:
    """A copy of a function with each attribute reference replaced by a call's value.

    A reference to an attribute that is neither given nor has a default is left out.
    """
    values = {attribute.name: attribute for attribute in (*function.attribute_proto, *given)}
    bound = copy_of(function)
    for node in list(all_nodes(bound)):
        for position in reversed(range(len(node.attribute))):
            attribute = node.attribute[position]
            if not attribute.ref_attr_name:
                continue
            if attribute.ref_attr_name in values:
                name = attribute.name
                attribute.CopyFrom(values[attribute.ref_attr_name])
                attribute.name = name
            else:
                del node.attribute[position]
    return bound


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
