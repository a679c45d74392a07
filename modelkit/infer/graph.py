"""Inference for whole models, and for any one node."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Set
from functools import cache
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TypeProto, ValueInfoProto

from modelkit.errors import CheckError, FieldPath, Problem
from modelkit.infer.facts import Conflict, Fact
from modelkit.infer.flow import Fault, Findings, Flow
from modelkit.infer.shapes import is_complete, keeping_free, merge, sizes_in
from modelkit.protos.functions import Functions, function_key
from modelkit.protos.types import MapType, OptionalType, SequenceType, Type, from_proto
from modelkit.protos.versions import lists_weights, opsets_of
from modelkit.protos.walk import captured_names, copy_of, initializers


def infer_facts(model: ModelProto) -> dict[str, Fact]:
    """What is known of each value of the main graph. A faulty node gives unknown values."""
    facts = model_flow(model).graph(model.graph, {}).facts
    return {name: fact for name, fact in facts.items() if fact}


def infer_types(model: ModelProto, strict: bool = True) -> ModelProto:
    """A copy of a model with `value_info` in all its graphs, and outputs made more exact.

    A conflict is a `CheckError` when `strict`. Otherwise the declarations that it touches stay.
    """
    found = (flow := model_flow(model)).graph(model.graph, {})
    if strict and found.faults:
        raise CheckError(as_problems(model, found.faults))
    typed = copy_of(model)
    _annotate(typed.graph, found, flow.free)
    return typed


def infer_node_facts(
    node: NodeProto, facts: Mapping[str, Fact], opsets: Mapping[str, int], functions: Functions
) -> tuple[Fact, ...]:
    """The outputs of any node, given the facts of its inputs and captures. Raises `Conflict`."""
    found = Flow(opsets, functions).node(node, facts)
    for fault in found.faults:
        raise Conflict(fault.of_call(node.op_type))
    return tuple(found.outputs)


def model_flow(model: ModelProto) -> Flow:
    functions = {function_key(function): function for function in model.functions}
    flow = Flow(opsets_of(model.opset_import), functions)
    flow.defaults_are_fixed = lists_weights(model)
    return flow


def as_problems(model: ModelProto, faults: Iterable[Fault]) -> list[Problem]:
    """Faults with paths from the model. One in a function is told once, however often called."""
    positions = {function_key(function): i for i, function in enumerate(model.functions)}
    problems: dict[tuple[FieldPath, str], Problem] = {}
    for fault in faults:
        start = ("functions", positions[fault.function]) if fault.function else ("graph",)
        path: FieldPath = start + fault.path
        problems.setdefault(
            (() if fault.is_shared else path, fault.message), Problem(str(fault), path)
        )
    return list(problems.values())


def _annotate(
    graph: GraphProto, found: Findings, free: Set[str], *, is_inner: bool = False
) -> None:
    described = [*graph.output, *graph.value_info]
    listed = {value.name for value in (*graph.input, *described)}
    if is_inner:
        described += (value for value in graph.input if not value.type.WhichOneof("value"))
    for value in described:
        fact = found.facts.get(value.name)
        merged = fact and merge(from_proto(value.type), fact.type)
        if fact and merged and is_complete(merged):
            write_type(value.type, keeping_free(merged, fact.type, free))
    encoded, add = cache(_as_value_info), graph.value_info.add
    listed.update(initializers(graph), captured_names(graph) if is_inner else ())
    for name, fact in found.facts.items():
        if fact and name not in listed and (data := encoded(fact.type)):
            add(name=name).MergeFromString(data)
    for inner_graph, inner in subgraph_findings(graph, found):
        _annotate(inner_graph, inner, free, is_inner=True)


def _as_value_info(type: Type) -> bytes:
    return ValueInfoProto(type=type.proto).SerializeToString() if is_complete(type) else b""


def subgraph_findings(graph: GraphProto, found: Findings) -> Iterator[tuple[GraphProto, Findings]]:
    """The subgraphs of a graph's own nodes, each with what was found in it."""
    return ((follow_path(graph, path), inner) for path, inner in found.inner.items())


def follow_path(proto: Any, path: FieldPath) -> Any:
    for step in path:
        proto = proto[step] if isinstance(step, int) else getattr(proto, step)
    return proto


def write_type(target: TypeProto, type: Type) -> None:
    """Write a type over a declared one, around its denotations and the sizes that stay."""
    source, declared = type.proto, from_proto(target)
    kind = source.WhichOneof("value")
    if kind is None:
        target.ClearField("value")
        return
    old, new = getattr(target, kind), getattr(source, kind)
    if target.WhichOneof("value") != kind or kind == "opaque_type":
        old.CopyFrom(new)
    elif isinstance(type, SequenceType | OptionalType):
        write_type(old.elem_type, type.item)
    elif isinstance(type, MapType):
        old.key_type = type.key
        write_type(old.value_type, type.item)
    elif not old.shape.dim or len(old.shape.dim) != len(new.shape.dim):
        old.CopyFrom(new)
    else:
        old.elem_type = new.elem_type
        sizes = zip(sizes_in(declared), sizes_in(type), strict=True)
        for dim, better, (was, size) in zip(old.shape.dim, new.shape.dim, sizes, strict=True):
            if was != size:
                dim.ClearField("value")
                dim.MergeFrom(better)
