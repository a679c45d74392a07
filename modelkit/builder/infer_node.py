"""`mk.infer_node`: the output types of one operator, called as in `op`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, SparseTensorProto, TensorProto, TypeProto

from modelkit.builder.calls.attributes import read_type
from modelkit.builder.calls.bind import bind
from modelkit.builder.calls.literals import DType, choose_dtypes, literal_array
from modelkit.builder.handles import Handle
from modelkit.builder.value import Value
from modelkit.errors import BuildError, BuildTypeError, BuildValueError, did_you_mean
from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Slot
from modelkit.infer.facts import Conflict, Fact, fact_of
from modelkit.infer.graph import infer_node_facts
from modelkit.infer.rules.sources import tensor_fact
from modelkit.ops.schema_attributes import schema_attribute
from modelkit.ops.schemas import explain_missing, find_operator
from modelkit.protos.arrays import as_array
from modelkit.protos.tensors import tensor_type
from modelkit.protos.types import Type
from modelkit.protos.versions import DEFAULT_OPSET, NEWEST_OPSETS, canonical_domain, min_ir_version


def infer_node(
    op_type: str | NodeProto,
    inputs: Sequence[Any],
    /,
    *,
    opset: int = DEFAULT_OPSET,
    domain: str = "",
    outputs: int | None = None,
    **attributes: Any,
) -> list[Type]:
    """The output types of an operator, for these inputs and attributes.

    Args:
        op_type: The operator's name, or a node, which brings its domain, attributes and outputs.
        inputs: For each input a type (a `Type`, a `TypeProto`, or text such as `"float[N,3]"`),
            an array whose values are then known, or None to omit it.
        opset: The version of the operator's domain. In another than the default domain, the
            newest version is taken if this is higher.
        domain: The operator's domain.
        outputs: How many outputs to infer, where some are optional or variadic.
        **attributes: The operator's attributes.

    Returns:
        The type of each output.

    Raises:
        BuildError: There is no such operator, or it cannot take these inputs and attributes.

    Example:
        >>> mk.infer_node("Concat", ["float[N,3]", "float[M,3]"], axis=0)
        [float["M + N",3]]
    """
    if isinstance(op_type, NodeProto):
        attributes = {proto.name: proto for proto in op_type.attribute} | attributes
        domain, outputs = op_type.domain, outputs or len(op_type.output) or None
        op_type = op_type.op_type
    domain = canonical_domain(domain)
    if domain not in NEWEST_OPSETS:
        hint = did_you_mean(domain, NEWEST_OPSETS)
        raise BuildValueError(f"onnx defines no operators in the domain {domain!r}{hint}")
    if not isinstance(inputs, list | tuple):
        raise BuildTypeError(f"the inputs of {op_type} are a list of types, not {inputs!r}")
    draft = Draft(op_type, opset)
    min_ir_version(draft.domains.pinned)
    opsets = NEWEST_OPSETS | {"": DEFAULT_OPSET, domain: min(opset, NEWEST_OPSETS[domain])}
    operator = find_operator(domain, op_type, opsets[domain])
    if operator is None:
        raise BuildError(explain_missing(domain, op_type, opsets[domain]))
    named = {parameter.name for parameter in operator.inputs} - operator.attributes.keys()
    keywords = {k: _operand(draft, v) if k in named else v for k, v in attributes.items()}
    operands, attributes, count = bind(
        operator, [_operand(draft, item) for item in inputs], keywords | {"outputs": outputs}
    )
    pairs = enumerate(zip(operands, choose_dtypes(operator, operands), strict=True))
    facts = {f"#{i}": _fact(item, dtype) for i, (item, dtype) in pairs if item is not None}
    node = NodeProto(
        op_type=op_type,
        domain=domain,
        input=["" if item is None else f"#{i}" for i, item in enumerate(operands)],
        output=[""] * count,
        attribute=[schema_attribute(operator, *item) for item in attributes.items()],
    )
    try:
        return [fact.type for fact in infer_node_facts(node, facts, opsets, {})]
    except Conflict as conflict:
        raise BuildError(str(conflict)) from None


def _operand(draft: Draft, item: Any) -> Any:
    """A type or a proto as a value that stands for it."""
    if isinstance(item, Type | TypeProto | str | np.dtype | type):
        fact = Fact(read_type(item))
    elif isinstance(item, TensorProto):
        fact = tensor_fact(item)
    elif isinstance(item, SparseTensorProto):
        fact = Fact(tensor_type(item))
    else:
        return item
    return Value(Slot(draft.root, fact))


def _fact(operand: Any, dtype: DType | None) -> Fact:
    if isinstance(operand, Handle):
        return operand._fact
    return fact_of(as_array(operand) if dtype is None else literal_array(operand, dtype))
