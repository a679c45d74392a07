"""`mk.infer_node`: the output types of one operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, SparseTensorProto, TensorProto, TypeProto

from modelkit.errors import BuildError, BuildTypeError, BuildValueError, did_you_mean
from modelkit.infer.facts import Conflict, Fact, fact_of
from modelkit.infer.graph import infer_node_facts
from modelkit.infer.rules.sources import tensor_fact
from modelkit.infer.signature import allowed_types
from modelkit.protos.arrays import as_array
from modelkit.protos.calls import check_required, schema_attribute
from modelkit.protos.schemas import (
    DEFAULT_OPSET,
    NEWEST_OPSETS,
    Operator,
    canonical_domain,
    explain_missing,
    find_operator,
)
from modelkit.protos.tensors import tensor_type
from modelkit.protos.types import TensorType, Type, as_type
from modelkit.protos.versions import min_ir_version
from modelkit.text import parse_type


def infer_node(
    op_type: str,
    inputs: Sequence[Any],
    /,
    *,
    opset: int = DEFAULT_OPSET,
    domain: str = "",
    outputs: int | None = None,
    **attributes: Any,
) -> list[Type]:
    """The output types of an operator, for these inputs and attributes.

    An input is a type (a `Type`, a `TypeProto`, or text such as `"float[N,3]"`), an array whose
    values are then known, or None to omit it. `outputs` asks for optional or variadic outputs.
    In another `domain`, `opset` is that domain's version, and at most its newest.
    """
    domain = canonical_domain(domain)
    if domain not in NEWEST_OPSETS:
        hint = did_you_mean(domain, NEWEST_OPSETS)
        raise BuildValueError(f"onnx defines no operators in the domain {domain!r}{hint}")
    if not isinstance(inputs, list | tuple):
        raise BuildTypeError(f"the inputs of {op_type} are a list of types, not {inputs!r}")
    if outputs is not None and (not isinstance(outputs, int) or outputs < 1):
        raise BuildValueError(f"outputs is the number of outputs, not {outputs!r}")
    min_ir_version({"": opset})  # Refuses an opset that onnx does not know.
    opsets = NEWEST_OPSETS | {"": DEFAULT_OPSET, domain: min(opset, NEWEST_OPSETS[domain])}
    operator = find_operator(domain, op_type, opsets[domain])
    if operator is None:
        raise BuildError(explain_missing(domain, op_type, opsets[domain]))
    attributes = {name: value for name, value in attributes.items() if value is not None}
    given = list(inputs)
    for position, parameter in enumerate(operator.inputs):  # `axes=` works at either opset.
        if parameter.name in attributes and parameter.name not in operator.attributes:
            given += [None] * (position + 1 - len(given))
            if given[position] is not None:
                raise BuildTypeError(f"{op_type} was given {parameter.name} twice")
            given[position] = attributes.pop(parameter.name)
    node = NodeProto(op_type=op_type, domain=domain)
    node.attribute.extend(schema_attribute(operator, *item) for item in attributes.items())
    check_required(operator, attributes)
    facts = {f"#{i}": _fact(operator, given, i) for i, item in enumerate(given) if item is not None}
    node.input.extend("" if item is None else f"#{i}" for i, item in enumerate(given))
    count = outputs or _output_count(operator, node, list(facts.values()))
    node.output.extend([""] * count)
    try:
        return [fact.type for fact in infer_node_facts(node, facts, opsets, {})]
    except Conflict as conflict:
        raise BuildError(str(conflict)) from None


def _fact(operator: Operator, given: list[Any], position: int) -> Fact:
    item = given[position]
    if isinstance(item, str):
        return Fact(as_type(parse_type(item)))
    if isinstance(item, Type | TypeProto | np.dtype | type):
        return Fact(as_type(item))
    if isinstance(item, TensorProto):
        return tensor_fact(item)
    if isinstance(item, SparseTensorProto):
        return Fact(tensor_type(item))
    if _is_literal(item) and operator.inputs:
        return fact_of(as_array(item, _literal_element(operator, given, position)))
    return fact_of(as_array(item))


def _is_literal(item: Any) -> bool:
    return isinstance(item, int | float | list | tuple) and not isinstance(item, np.generic)


def _literal_element(operator: Operator, given: list[Any], position: int) -> int | None:
    """Python numbers take the element type that the schema and the other inputs give them."""
    parameter = operator.input_at(position)
    types = list(allowed_types(parameter))
    for i, other in enumerate(given):
        is_peer = parameter.homogeneous and operator.input_at(i).variable == parameter.variable
        if is_peer and other is not None and not _is_literal(other):
            types = [_fact(operator, given, i).type]
    return (
        types[0].element or None if len(types) == 1 and isinstance(types[0], TensorType) else None
    )


def _output_count(operator: Operator, node: NodeProto, inputs: list[Fact]) -> int:
    """The required outputs, or as many as a subgraph or the parts of a Split call for."""
    attributes = {attribute.name: attribute for attribute in node.attribute}
    count = 0
    if operator.name == "Split":
        if "num_outputs" in attributes:
            count = attributes["num_outputs"].i
        elif "split" in attributes:
            count = len(attributes["split"].ints)
        elif len(inputs) > 1 and isinstance(sizes := inputs[1].type, TensorType):
            count = sum(size for size in sizes.shape or () if isinstance(size, int))
    elif graph := attributes.get("body") or attributes.get("then_branch"):
        count = len(graph.g.output) - (operator.name == "Loop")
    return max(count, operator.min_outputs, 1)
