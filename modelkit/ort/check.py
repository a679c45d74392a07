"""The nodes of a valid model that keep the installed onnxruntime from loading it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple, TypeVar

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper

from modelkit.errors import BuildValueError, Problem, did_you_mean, printable
from modelkit.extras import import_extra
from modelkit.infer.check import as_problems, model_flow
from modelkit.infer.facts import Fact, is_complete
from modelkit.infer.flow import Fault, Findings, Flow, subgraph_places
from modelkit.ops.contrib import known_operator
from modelkit.ops.schemas import Operator
from modelkit.ort.process import PeerCrashError, PeerError, PeerTimeoutError, shared_process
from modelkit.protos.elements import ELEMENT_NAMES
from modelkit.protos.functions import Functions, bind_attributes, called_functions, callee_key
from modelkit.protos.nodes import describe_node
from modelkit.protos.tensors import from_array, tensor_type
from modelkit.protos.types import TensorType
from modelkit.protos.versions import NEWEST_OPSETS, canonical_domain, opsets_of, required_ir_version
from modelkit.protos.walk import Body, all_nodes, copy_of, subgraphs, used_names
from modelkit.protos.weights import Bundle, Weights, to_proto

# Whether the installed onnxruntime loads a node, found by giving it a model of that node alone.
# Its table of kernels would not tell. It also runs operators through their function bodies, and
# half precision through casts, and a kernel may refuse its attributes.

TARGET = "onnxruntime"

_T = TypeVar("_T")

_PATIENCE = 600
_OLDEST_OPSET = 7  # onnxruntime promises nothing below it.
_OPTIONS = {"log_severity_level": 4, "intra_op_num_threads": 1}
_KEY = -1  # Sessions that stay loaded count from 0.

# Its status code, and the place and signature of the C++ function that failed.
_NOISE = re.compile(
    r"^\w+: |\[ONNXRuntimeError\] : \d+ : \w+ : |Exception during \w+: | node with name ''"
    r"|\S+\.(cc|h):\d+ ((\S+ ){0,2}\S*::[^(]*\(([^()]|\([^()]*\))*\)( const)?( \[with .*?\])? )?"
)


class _Call(NamedTuple):
    """All that decides whether a node loads."""

    graph: bytes
    """A graph of the node, without inputs."""
    inputs: tuple[tuple[str, Fact], ...]
    functions: tuple[bytes, ...]
    opsets: tuple[tuple[str, int], ...]


def require_target(target: object) -> None:
    """Refuse a runtime that we cannot ask, or that is not installed."""
    if target != TARGET:
        hint = did_you_mean(str(target), [TARGET])
        raise BuildValueError(f'target is "{TARGET}" or None, not {target!r}{hint}')
    _runtime_name()


def model_refusal(model: ModelProto) -> str | None:
    """Why onnxruntime does not load a model, or None if it does."""
    reason = _reason_or_crash(_reason, model)
    return reason and f"{_runtime_name()} cannot load the model: {reason}"


def node_refusal(
    node: NodeProto,
    facts: Mapping[str, Fact | None],
    opsets: Mapping[str, int],
    functions: Functions,
    weights: Weights,
) -> str | None:
    """Why onnxruntime does not load a node, and what would work. None if it does, or may."""
    read = {name: fact for name in used_names(node) if (fact := facts.get(name))}
    if not all(is_complete(fact.type) for fact in read.values()):
        return None
    called = called_functions(functions, all_nodes(GraphProto(node=[node]))) if functions else []
    is_plain = not called and not subgraphs(node)
    model = ModelProto(functions=called)
    model.graph.node.append(node)
    if node.attribute or called:
        model = to_proto(Bundle(model, weights))
    alone = model.graph.node[0]
    alone.input[:] = [name if name in read else "" for name in node.input]
    if not subgraphs(node):  # Without their names, calls that are alike are equal.
        names = {name: f"input_{i}" for i, name in enumerate(read)}
        read = {names[name]: fact for name, fact in read.items()}
        alone.input[:] = [names.get(name, "") for name in node.input]
        alone.output[:] = [name and f"output_{i}" for i, name in enumerate(node.output)]
        for field in ("name", "doc_string", "metadata_props"):
            alone.ClearField(field)
    domains = {"", *(canonical_domain(inner.domain) for inner in all_nodes(model))}
    call = _Call(
        model.graph.SerializeToString(),
        tuple(read.items()),
        tuple(function.SerializeToString() for function in model.functions),
        tuple((domain, opsets[domain]) for domain in sorted(domains) if domain in opsets),
    )
    if (reason := _reason_or_crash(_call_reason, call)) is None:
        return None
    types = ", ".join(str(read[name].type) for name in alone.input if name)
    lines = [f"{_runtime_name()} cannot load {node.op_type}({types}): {reason}"]
    domain = canonical_domain(node.domain)
    if is_plain and (operator := known_operator(domain, node.op_type, opsets.get(domain, 0))):
        lines += (*_other_types(call, operator), *_other_opsets(call, operator))
    return "\n  ".join(map(printable, lines))


def _other_types(call: _Call, operator: Operator) -> Iterator[str]:
    def retyped(old: int, new: int) -> _Call:
        inputs = dict(call.inputs)
        for name, (type, _) in call.inputs:
            if isinstance(type, TensorType) and type.element == old:
                inputs[name] = Fact(TensorType(new, type.shape))
        return call._replace(inputs=tuple(inputs.items()))

    allowed = {type for parameter in operator.inputs for type in parameter.allowed}
    types = (fact.type for _, fact in call.inputs)
    for old in dict.fromkeys(type.element for type in types if isinstance(type, TensorType)):
        others = (c for c, name in ELEMENT_NAMES.items() if f"tensor({name})" in allowed)
        if fitting := [ELEMENT_NAMES[new] for new in others if _loads(retyped(old, new))]:
            yield f"In place of {ELEMENT_NAMES[old]}, it takes {', '.join(fitting)}."


def _other_opsets(call: _Call, operator: Operator) -> Iterator[str]:
    def loads(version: int) -> bool:
        opsets = dict(call.opsets) | {domain: version}
        exists = known_operator(domain, operator.name, version) is not None
        return exists and _loads(call._replace(opsets=tuple(opsets.items())))

    domain = operator.domain
    versions = range(1 if domain else _OLDEST_OPSET, NEWEST_OPSETS.get(domain, 0) + 1)
    runs = [list(run) for is_loaded, run in groupby(versions, loads) if is_loaded]
    spans = [f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs]
    if spans:
        yield f"It takes this call at {f'{domain} opset'.strip()} {', '.join(spans)}."


def _loads(call: _Call) -> bool:
    return _reason_or_crash(_call_reason, call) is None


def _reason_or_crash(find: Callable[[_T], str | None], subject: _T) -> str | None:
    """A crash may come from outside, so it counts only if it repeats, and is never remembered."""
    with suppress(PeerCrashError):
        return find(subject)
    try:
        return find(subject)
    except PeerCrashError as error:
        return printable(str(error))


@lru_cache(maxsize=16384)
def _call_reason(call: _Call) -> str | None:
    imports = [helper.make_opsetid(*entry) for entry in call.opsets]
    model = ModelProto(opset_import=imports)
    graph = model.graph
    graph.ParseFromString(call.graph)
    graph.name = "call"
    for name, (type, values) in call.inputs:
        if isinstance(type, TensorType) and _are_numbers(values) and _is_fixed(type):
            array = np.array(values, type.dtype).reshape(type.shape)  # type: ignore[arg-type]
            graph.initializer.append(from_array(array, name))
        else:
            graph.input.add(name=name, type=type.proto)
    for name in filter(None, graph.node[0].output):
        graph.output.add(name=name)
    for data in call.functions:
        function = model.functions.add()
        function.ParseFromString(data)
        if not function.opset_import:  # That of a graph under way gets them when it is built.
            function.opset_import.extend(imports)
    model.ir_version = max(4, required_ir_version(model)[0])
    return _reason(model)


def _are_numbers(values: tuple[object, ...] | None) -> bool:
    return values is not None and not any(isinstance(value, str | None) for value in values)


def _is_fixed(type: TensorType) -> bool:
    return type.shape is not None and all(isinstance(size, int) for size in type.shape)


def _reason(model: ModelProto) -> str | None:
    process, data = shared_process(), model.SerializeToString()
    try:
        process.ask("load", _KEY, data, ["CPUExecutionProvider"], _OPTIONS, timeout=_PATIENCE)
    except (PeerTimeoutError, PeerCrashError):
        raise
    except PeerError as error:
        return printable(_NOISE.sub("", " ".join(str(error).split()))[:500] or str(error))
    process.drop(_KEY)
    return None


def _runtime_name() -> str:
    return f"{TARGET} {import_extra(TARGET, 'checking against a target').__version__}"


# The nodes of a valid model that keep onnxruntime from loading it.


def find_refusals(bundle: Bundle) -> list[Problem]:
    """Nothing if the model loads. Otherwise the nodes at fault, or else what onnxruntime said."""
    model = bundle.proto
    refusal = model_refusal(_without_weights(bundle))
    if refusal is None:
        return []
    flow = model_flow(model)
    faults = _faults(flow, model.graph, flow.graph(model.graph, {}), flow.opsets, bundle.weights)
    return as_problems(model, faults) or [Problem(refusal)]


def _faults(
    flow: Flow, body: Body, found: Findings, opsets: Mapping[str, int], weights: Weights
) -> Iterator[Fault]:
    """A node with subgraphs, or a call, is at fault only if no node inside it is."""
    for position, node in enumerate(body.node):
        refusal = node_refusal(node, found.facts, opsets, flow.functions, weights)
        if refusal is None:
            continue
        place, name = ("node", position), describe_node(node)
        inside: list[Fault] = []
        for attribute, path, graph in subgraph_places(node):
            if inner := found.inner.get(place + path):
                faults = _faults(flow, graph, inner, opsets, weights)
                inside += (f.within(path, f"in {printable(attribute)} of {name}") for f in faults)
        if function := flow.functions.get(key := callee_key(node)):
            given = zip(function.input, map(found.facts.get, node.input), strict=False)
            bound = bind_attributes(function, node.attribute)
            inner = flow.function(key, bound, dict.fromkeys(function.input) | dict(given))
            own = {**opsets, **opsets_of(function.opset_import)}
            way = f"in function {printable(function.name)} called by {name}"
            for fault in _faults(flow, bound, inner, own, weights):
                inside.append(fault._replace(function=fault.function or key).within((), way))
        yield from (fault.within(place) for fault in inside or [Fault(refusal, (), (name,))])


def _without_weights(bundle: Bundle) -> ModelProto:
    """Large weights become inputs, so that they need not be copied."""
    model = copy_of(bundle.proto)
    graph = model.graph
    inputs = {value.name for value in graph.input}
    for position, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.external_data:
            if tensor.name not in inputs:
                graph.input.add(name=tensor.name, type=tensor_type(tensor).proto)
            del graph.initializer[position]
    return to_proto(Bundle(model, bundle.weights))
