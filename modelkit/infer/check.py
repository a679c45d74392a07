"""Inference for whole models, and every problem that is found without running them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Set
from functools import cache
from typing import Any

import onnx
from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    checker,
    shape_inference,
)

from modelkit.errors import CheckError, FieldPath, Problem, did_you_mean, printable
from modelkit.infer.facts import Conflict, Fact, is_complete, keeping_free, merge, sizes_in
from modelkit.infer.flow import NOTHING, Fault, Findings, Flow
from modelkit.infer.structure import Wiring, data_faults, repeated_names, rich_nodes
from modelkit.infer.upstream import plain_words
from modelkit.ops.contrib import MICROSOFT, find_contrib
from modelkit.protos.functions import Functions, function_key, function_table
from modelkit.protos.nodes import describe_node
from modelkit.protos.types import MapType, OptionalType, SequenceType, Type, from_proto
from modelkit.protos.versions import (
    NEWEST_OPSETS,
    Need,
    canonical_domain,
    lists_weights,
    opsets_of,
    required_ir_version,
)
from modelkit.protos.walk import Sample, all_nodes, bodies, captured_names, copy_of, initializers
from modelkit.protos.weights import Bundle

# Inference for whole models, and for any one node.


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


# Every problem of a model, found without running it.


def find_problems(bundle: Bundle) -> list[Problem]:
    """The problems of a model, in the order of its text. None means that it is valid."""
    model = bundle.proto
    if not model.HasField("graph"):
        return [Problem("the model has no graph")]
    rich = rich_nodes(model.graph)
    problems = [*_header_problems(model, rich.values()), *_function_problems(model)]
    faults = [*_interface_faults(model), *data_faults(model.graph, rich, bundle.weights)]
    faults += repeated_names(model.graph, rich)
    flow = model_flow(model)
    faults += flow.graph(model.graph, {}).faults
    for function in model.functions:  # Some faults show without a call, and there may be none.
        key = function_key(function)
        told = {fault.path for fault in faults if fault.function == key}
        found = flow.function(key, function, dict.fromkeys(function.input, NOTHING))
        faults += (f for f in found.faults if f.function == key and f.path not in told)
        faults += _in_function(
            function, data_faults(function, rich_nodes(function), bundle.weights)
        )
    # onnx's checker is quick but stops at one problem, so names are traced only if it objects.
    objection = None if faults or problems else onnx_objection(model)
    if faults or problems or objection:
        faults += Wiring(flow.opsets).faults(model.graph)
        for function in model.functions:
            wiring = Wiring(opsets_of(function.opset_import))
            faults += _in_function(function, wiring.faults(function))
    problems += sorted(as_problems(model, faults), key=_text_order)
    return problems or ([Problem(objection)] if objection else [])


def _in_function(function: FunctionProto, faults: Iterable[Fault]) -> Iterator[Fault]:
    way = f"in function {printable(function.name)}"
    return (f.within((), way)._replace(function=function_key(function)) for f in faults)


def _text_order(problem: Problem) -> list[int]:
    fields = ["graph", "functions", "input", "output", "initializer", "value_info", "attribute"]
    return [
        step if isinstance(step, int) else fields.index(step) if step in fields else len(fields)
        for step in problem.path
    ]


def _header_problems(model: ModelProto, rich: Iterable[NodeProto]) -> Iterator[Problem]:
    versions: dict[str, int] = {}
    for position, entry in enumerate(model.opset_import):
        domain, path = canonical_domain(entry.domain), ("opset_import", position)
        name, newest = printable(domain or "ai.onnx"), NEWEST_OPSETS.get(domain)
        if versions.setdefault(domain, entry.version) != entry.version:
            yield Problem(f"{name} is imported at {versions[domain]} and at {entry.version}", path)
        elif newest is not None and not 1 <= entry.version <= newest:
            known = f"onnx {onnx.__version__} knows {name} opsets 1 to {newest}"
            yield Problem(f"{known}, not {entry.version}", path)
    stated = model.ir_version
    if not 0 < stated <= onnx.IR_VERSION:
        known = f"onnx {onnx.__version__} knows IR versions 1 to {onnx.IR_VERSION}"
        yield Problem(f"{known}, not {stated}", ("ir_version",))
    elif need := _unmet_need(model, rich):
        message = f"{need[1]} needs IR version {need[0]}, but the model has {stated}"
        yield Problem(message, ("ir_version",))


def _unmet_need(model: ModelProto, rich: Iterable[NodeProto]) -> Need | None:
    """A feature that is newer than the IR version, looked for in a model cut down to features.

    Opsets do not count, since onnx's own models pair them with older IR versions. Nor does
    metadata, which older readers skip.
    """
    tensors = {tensor.data_type: tensor for tensor in model.graph.initializer}
    sample = Sample(list(rich), list(tensors.values()))
    if required_ir_version(model, sample)[0] <= model.ir_version:
        return None
    bare = copy_of(model)
    for field in ("node", "initializer"):
        bare.graph.ClearField(field)
    bare.graph.node.extend(sample.nodes)
    if not lists_weights(model):
        bare.graph.initializer.extend(TensorProto(data_type=code) for code in tensors)
    for holder in (bare, *bare.functions):
        holder.ClearField("opset_import")
    for body in bodies(bare):
        parts: list[Any] = [body, *body.node, *body.value_info]
        if isinstance(body, GraphProto):
            parts += (*body.input, *body.output, *body.initializer)
        for part in parts:
            part.ClearField("metadata_props")
    need = required_ir_version(bare)
    return need if need[0] > max(model.ir_version, 3) else None


def _function_problems(model: ModelProto) -> Iterator[Problem]:
    seen = set()
    for position, function in enumerate(model.functions):
        name, path = printable(function.name), ("functions", position)
        if function_key(function) in seen:
            yield Problem(f"function {name} is defined twice", path)
        seen.add(function_key(function))
        known = {*function.attribute, *(default.name for default in function.attribute_proto)}
        used = (a.ref_attr_name for node in all_nodes(function) for a in node.attribute)
        for missing in sorted(set(used) - known - {""}):
            message = f"function {name} refers to the attribute {printable(missing)}, but has none"
            yield Problem(f"{message} of that name{did_you_mean(missing, known)}", path)
    try:
        function_table(model.functions)
    except CheckError as error:
        yield from error.problems


def _interface_faults(model: ModelProto) -> Iterator[Fault]:
    for field in ("input", "output"):
        for position, value in enumerate(getattr(model.graph, field)):
            if not is_complete(from_proto(value.type)):
                yield Fault(
                    printable(f"the {field} '{value.name}' needs a type"), (field, position)
                )


def onnx_objection(model: ModelProto) -> str | None:
    """What onnx's checker holds against a model, but for inputs and outputs of unknown rank."""
    values = [*model.graph.input, *model.graph.output]
    if any(map(_unranked, values)):
        model = copy_of(model)
        for tensor in filter(None, map(_unranked, (*model.graph.input, *model.graph.output))):
            tensor.shape.SetInParent()
    data = model.SerializeToString()
    try:
        checker.check_model(data)
    except (checker.ValidationError, shape_inference.InferenceError) as error:
        disguised = _with_contrib_set_apart(model)
        return onnx_objection(disguised) if disguised else plain_words(error)
    return _objection_to_pools(model) if b"ceil_mode" in data else None


def _objection_to_pools(model: ModelProto) -> str | None:
    """Before opset 22, onnx counts a last window that starts in the padding, and runtimes do not.

    Inference leaves such a size open. A model that relies on the runtimes' will not load in them.
    """
    pools = [
        node
        for node in all_nodes(model.graph)
        if any(attribute.name == "ceil_mode" and attribute.i for attribute in node.attribute)
    ]
    if not pools or opsets_of(model.opset_import).get("", 0) >= 22:
        return None
    bare = copy_of(model)  # Models declare either size.
    for body in bodies(bare):
        body.ClearField("value_info")
    bare.graph.ClearField("output")
    try:
        shape_inference.infer_shapes(bare, strict_mode=True)
    except shape_inference.InferenceError as error:
        facts = infer_facts(bare)
        for pool in pools:
            ends = (*pool.input[:1], *pool.output[:1])
            sizes = zip(*(sizes_in(facts.get(name, NOTHING).type) for name in ends), strict=False)
            if any(isinstance(pair[0], int) and pair[-1] is None for pair in sizes):
                return (
                    f"{describe_node(pool)}: its last window starts in the padding. onnx counts "
                    f"it before opset 22, so {plain_words(error)}; use opset 22, or ceil_mode=0"
                )
    return None


def _with_contrib_set_apart(model: ModelProto) -> ModelProto | None:
    """A copy with onnxruntime's operators out of the default domain, if there are any in it."""
    model, is_changed = copy_of(model), False
    for body, imports in [(model.graph, model.opset_import)] + [
        (function, function.opset_import) for function in model.functions
    ]:
        opset = opsets_of(imports).get("", 0)
        for node in all_nodes(body):
            if not canonical_domain(node.domain) and find_contrib("", node.op_type, opset):
                node.domain, is_changed = MICROSOFT, True
        if MICROSOFT not in opsets_of(imports):
            imports.add(domain=MICROSOFT, version=1)
    return model if is_changed else None


def _unranked(value: ValueInfoProto) -> Any:
    kind = value.type.WhichOneof("value")
    if kind not in ("tensor_type", "sparse_tensor_type"):
        return None
    tensor = getattr(value.type, kind)
    return None if tensor.HasField("shape") else tensor
