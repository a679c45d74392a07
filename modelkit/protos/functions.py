"""Calls to functions: local ones, and the bodies that schemas give to operators."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from onnx import AttributeProto, FunctionProto, NodeProto

from modelkit.errors import CheckError, Problem, printable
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


def called_functions(functions: Functions, nodes: Iterable[NodeProto]) -> list[FunctionProto]:
    """The functions that these nodes call, directly or not, in their given order."""
    called = with_callees(functions, map(callee_key, nodes))
    return [function for key, function in functions.items() if key in called]


def with_callees(functions: Functions, keys: Iterable[FunctionKey]) -> set[FunctionKey]:
    """These operators and functions, and all that those call, directly or not."""
    calls = set(keys)
    pending = list(calls & functions.keys())
    while pending:
        inner = set(map(callee_key, all_nodes(functions[pending.pop()]))) - calls
        calls |= inner
        pending += inner & functions.keys()
    return calls
