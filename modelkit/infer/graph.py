"""Inference for whole models, and for any one node."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TypeProto

from modelkit.errors import CheckError, FieldPath, Problem, printable
from modelkit.infer.facts import Conflict, Fact
from modelkit.infer.flow import Fault, Findings, Flow
from modelkit.infer.shapes import is_complete, merge
from modelkit.protos.functions import Functions, function_key
from modelkit.protos.schemas import opsets_of
from modelkit.protos.types import from_proto
from modelkit.protos.walk import copy_of


def infer_facts(model: ModelProto) -> dict[str, Fact]:
    """What is known of each value of the main graph. A faulty node gives unknown values."""
    facts = model_flow(model).graph(model.graph, {}).facts
    return {name: fact for name, fact in facts.items() if fact}


def infer_types(model: ModelProto, strict: bool = True) -> ModelProto:
    """A copy of a model with `value_info` in all its graphs, and outputs made more exact.

    A conflict is a `CheckError` when `strict`. Otherwise the declarations that it touches stay.
    """
    found = model_flow(model).graph(model.graph, {})
    if strict and found.faults:
        raise CheckError(as_problems(model, found.faults))
    typed = copy_of(model)
    _annotate(typed.graph, found)
    return typed


def infer_node_facts(
    node: NodeProto, facts: Mapping[str, Fact], opsets: Mapping[str, int], functions: Functions
) -> tuple[Fact, ...]:
    """The outputs of any node, given the facts of its inputs and captures. Raises `Conflict`."""
    found = Flow(opsets, functions).node(node, facts)
    for fault in found.faults:
        is_own = len(fault.way) == 1 and len(fault.path) <= 2
        raise Conflict(fault.message if is_own else f"{printable(node.op_type)} fails at {fault}")
    return tuple(found.outputs)


def model_flow(model: ModelProto) -> Flow:
    functions = {function_key(function): function for function in model.functions}
    flow = Flow(opsets_of(model.opset_import), functions)
    flow.defaults_are_fixed = 0 < model.ir_version < 4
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


def _annotate(graph: GraphProto, found: Findings, *, is_inner: bool = False) -> None:
    described = [*graph.output, *graph.value_info]
    listed = {value.name for value in (*graph.input, *described)}
    if is_inner:
        described += (value for value in graph.input if not value.type.WhichOneof("value"))
    for value in described:
        fact = found.facts.get(value.name)
        merged = fact and merge(from_proto(value.type), fact.type)
        if merged and is_complete(merged):
            _fill(value.type, merged.proto)
    protos: dict[object, TypeProto] = {}
    for node in graph.node:
        for name in node.output:
            fact = found.facts.get(name)
            if fact and name not in listed and is_complete(fact.type):
                if fact.type not in protos:
                    protos[fact.type] = fact.type.proto
                graph.value_info.add(name=name, type=protos[fact.type])
    for path, inner in found.inner.items():
        place: Any = graph
        for step in path:
            place = place[step] if isinstance(step, int) else getattr(place, step)
        _annotate(place, inner, is_inner=True)


def _fill(target: TypeProto, source: TypeProto) -> None:
    """Write a more exact type over a declared one, around its denotations."""
    kind = source.WhichOneof("value")
    assert kind is not None
    old, new = getattr(target, kind), getattr(source, kind)
    if target.WhichOneof("value") != kind:
        old.CopyFrom(new)
    elif kind in ("sequence_type", "optional_type"):
        _fill(old.elem_type, new.elem_type)
    elif kind == "map_type":
        _fill(old.value_type, new.value_type)
    elif kind != "opaque_type" and not old.HasField("shape"):
        old.CopyFrom(new)
    elif kind != "opaque_type":
        old.elem_type = new.elem_type
        for dim, better in zip(old.shape.dim, new.shape.dim, strict=True):
            dim.MergeFrom(better)
