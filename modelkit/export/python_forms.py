"""Which parts of a model `to_python` can write as Python. The others go into the source as text."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

from modelkit.errors import BuildError, printable
from modelkit.infer.flow import NOTHING, Facts, Findings
from modelkit.infer.shapes import merge, sizes_in
from modelkit.ops.schemas import find_operator
from modelkit.ops.traits import VECTORS
from modelkit.protos.functions import callee_key, function_key
from modelkit.protos.types import Shape, from_proto
from modelkit.protos.versions import NEWEST_OPSETS, canonical_domain, opsets_of
from modelkit.protos.walk import all_nodes, initializers, producers, subgraphs

_TRACED = ("If", "Loop", "Scan", "SequenceMap")
"""The operators whose bodies the builder takes as Python functions."""

_A = AttributeProto
_REFERABLE = (_A.INT, _A.FLOAT, _A.STRING, _A.INTS, _A.FLOATS, _A.STRINGS)


def require_buildable(model: ModelProto) -> None:
    """Refuse what the builder has no words for."""
    nodes = list(all_nodes(model))
    lacking = {
        "training information": model.training_info,
        "device configurations": model.configuration or any(n.device_configurations for n in nodes),
        "a node that has no output": not all(any(node.output) for node in nodes),
    }
    for what in filter(lacking.get, lacking):
        raise BuildError(
            f"to_python cannot write {what}, which the builder lacks; keep the model as text"
        )
    for name, count in Counter(value.name for value in model.graph.output).items():
        if count > 1:
            raise BuildError(
                f"to_python cannot write the output '{printable(name)}' more than once, since the "
                "builder names each output; give the others an Identity of their own"
            )


def has_python_bodies(node: NodeProto, opset: int) -> bool:
    """Whether tracing Python functions would give a node just the bodies that it has."""
    if canonical_domain(node.domain) or node.op_type not in _TRACED:
        return False
    if any(a.doc_string or (a.ref_attr_name and a.type == a.GRAPH) for a in node.attribute):
        return False
    passed = {"If": 0, "Loop": max(len(node.input), 2)}.get(node.op_type, len(node.input))
    return (
        all(node.output)
        and (node.op_type != "Scan" or opset >= 9)
        and all(_is_plain_body(graph, node.op_type, passed) for graph in subgraphs(node))
    )


def can_be_traced(
    node: NodeProto, opset: int, facts: Facts, inner: Mapping[str, Findings | None]
) -> bool:
    """Whether tracing would drop no branch, reshape nothing and refuse nothing."""
    conditions = node.input[1:2] if node.op_type == "Loop" else []
    found = [(a.g, findings) for a in node.attribute if (findings := inner.get(a.name))]
    if any(_shape(facts, name) for name in conditions):
        return False
    state = zip(node.input[2:], found[0][0].input[2:], strict=False) if conditions and found else ()
    if any(merge(from_proto(v.type), (facts.get(n) or NOTHING).type) is None for n, v in state):
        return False
    return not any(
        findings.is_impossible
        or any(has_lone_integer(n, opset, findings.facts) for n in graph.node)
        for graph, findings in found
    )


def has_lone_integer(node: NodeProto, opset: int, facts: Facts) -> bool:
    """Whether a scalar stands for a list of integers."""
    operator = None if node.domain else find_operator("", node.op_type, opset)
    pairs = zip(operator.inputs if operator else (), node.input, strict=False)
    return any(formal.name in VECTORS and _shape(facts, name) == () for formal, name in pairs)


def has_python_functions(model: ModelProto) -> bool:
    """Whether `@mk.function` would give a model just the functions that it has."""
    calls = defaultdict(list)
    for node in all_nodes(model) if model.functions else ():
        calls[callee_key(node)].append(node)
    opsets = opsets_of(model.opset_import)
    return all(
        _is_plain_function(function, opsets) and _are_plain(calls[function_key(function)], function)
        for function in model.functions
    )


def _shape(facts: Facts, name: str) -> Shape | None:
    return getattr((facts.get(name) or NOTHING).type, "shape", None)


def _is_plain_body(graph: GraphProto, op_type: str, passed: int) -> bool:
    inputs = [value.name for value in graph.input]
    # The builder's counter and condition are scalars, and models also declare vectors of one.
    controls = [*graph.input[:2], *graph.output[:1]] if op_type == "Loop" else []
    return (
        bool(graph.name)
        and len(inputs) == passed
        and initializers(graph).keys().isdisjoint(inputs)
        and not any(list(sizes_in(from_proto(value.type))) for value in controls)
        and _makes_each([value.name for value in graph.output], graph)
    )


def _is_plain_function(function: FunctionProto, opsets: dict[str, int]) -> bool:
    nodes = list(all_nodes(function))
    domains = {canonical_domain(node.domain) for node in nodes}
    references = [(node, a) for node in nodes for a in node.attribute if a.ref_attr_name]
    declared = {*function.attribute, *(a.name for a in function.attribute_proto)}
    return (
        canonical_domain(function.domain) not in NEWEST_OPSETS
        and not (function.overload or function.value_info)
        and opsets_of(function.opset_import) == {domain: opsets.get(domain) for domain in domains}
        and _makes_each(list(function.output), function)
        and all(has_python_bodies(node, opsets.get("", 0)) for node in nodes if subgraphs(node))
        and declared == {attribute.ref_attr_name for _, attribute in references}
        and all(name.isascii() and name.isidentifier() for name in declared)
        and all(_is_plain_reference(node, attribute) for node, attribute in references)
        and all(map(_is_plain_value, function.attribute_proto))
    )


def _are_plain(calls: list[NodeProto], function: FunctionProto) -> bool:
    """Whether there are calls, and each gives the function all that it takes."""
    allowed = {*function.attribute, *(a.name for a in function.attribute_proto)}
    return bool(calls and function.input) and all(
        sum(map(bool, call.input)) == len(function.input)
        and sum(map(bool, call.output)) == len(function.output)
        and set(function.attribute) <= {a.name for a in call.attribute} <= allowed
        and all(a.ref_attr_name or _is_plain_value(a) for a in call.attribute)
        for call in calls
    )


def _is_plain_reference(node: NodeProto, attribute: AttributeProto) -> bool:
    return attribute.type in _REFERABLE and not (attribute.doc_string or subgraphs(node))


def _is_plain_value(attribute: AttributeProto) -> bool:
    is_list = attribute.type in (_A.INTS, _A.FLOATS, _A.STRINGS)
    is_empty = is_list and not (attribute.ints or attribute.floats or attribute.strings)
    return attribute.type in _REFERABLE and not (attribute.doc_string or is_empty)


def _makes_each(outputs: list[str], body: GraphProto | FunctionProto) -> bool:
    """Tracing would add an Identity for a result that no node of the body makes for it alone."""
    return 0 < len(outputs) == len(producers(body.node).keys() & set(outputs))
