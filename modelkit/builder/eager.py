"""Calls that may have no value among their operands. On arrays alone, the engine computes them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, SparseTensorProto, TensorProto

from modelkit.builder.calls.append import list_operands
from modelkit.builder.calls.attributes import encode_attributes, reference_to
from modelkit.builder.calls.bind import bind_outputs
from modelkit.builder.calls.dispatch import call_operator, is_body
from modelkit.builder.calls.literals import choose_dtypes, default_dtype, is_literal, literal_array
from modelkit.builder.calls.notes import NOTES, split_notes
from modelkit.builder.handles import find_draft
from modelkit.builder.methods import Chained
from modelkit.builder.value import Value
from modelkit.engine.session import run_node
from modelkit.errors import BuildError
from modelkit.graph.domains import Domains
from modelkit.graph.draft import TRACING, Draft
from modelkit.graph.journal import Journal
from modelkit.infer.facts import Conflict, Fact, fact_of
from modelkit.infer.node import infer_call
from modelkit.ops.schemas import Operator, Parameter
from modelkit.ops.traits import traits_of
from modelkit.protos.arrays import as_array
from modelkit.protos.containers import to_value
from modelkit.protos.types import UNKNOWN
from modelkit.protos.versions import DEFAULT_OPSET


class _Eager(Chained):
    __slots__ = ()

    def _operate(
        self, domain: str, name: str, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        return call(None, domain, name, (self, *args), keywords)


class EagerArray(_Eager, np.ndarray[Any, np.dtype[Any]]):
    """A NumPy array that also takes chained calls, so code written for values runs on data."""

    def named(self, name: str, **notes: Any) -> EagerArray:
        return self

    def __array_function__(
        self, func: Callable[..., Any], types: Any, args: Any, kwargs: Any
    ) -> Any:
        return as_eager(super().__array_function__(func, types, args, kwargs))

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))


class EagerSequence(_Eager, list[Any]):
    """Likewise, the list that an operator gives for a sequence."""


def as_eager(value: Any) -> Any:
    """`value` with its arrays, those in lists and tuples too, made to take chained calls."""
    if isinstance(value, np.ndarray):
        return value.view(EagerArray)
    return type(value)(map(as_eager, value)) if type(value) in (list, tuple) else value


def call(
    draft: Draft | None, domain: str, name: str, args: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    """Add a standard operator to the operands' graph, or compute it if they have none."""
    draft = draft or find_draft(args) or find_draft(keywords.values())
    if draft is None and (traits_of(domain, name).random or any(map(is_body, keywords.values()))):
        draft = TRACING.get()
        if draft is None:
            reason = (
                "draws new numbers on each run" if traits_of(domain, name).random else "has a body"
            )
            raise BuildError(f"{name} {reason}, so it needs a graph; call g.op.{name}(...)")
    if draft is None and (traced := TRACING.get()) and _needs_node(traced, name, keywords):
        draft = traced
    if draft is not None:
        return call_operator(draft, Value, domain, name, args, keywords)
    domains = eager_domains()
    operator = domains.operator(domain, name, keywords)
    return one_or_tuple(compute(operator, args, keywords, domains.current()))


def _needs_node(draft: Draft, name: str, keywords: Mapping[str, Any]) -> bool:
    """Whether computing a call now would lose an element type, a reference, a name or notes."""
    is_constant = name in ("Constant", "ConstantOfShape")
    has_reference = is_constant and any(reference_to(draft, x) for x in keywords.values())
    return name == "SequenceEmpty" or has_reference or not NOTES.isdisjoint(keywords)


def eager_domains() -> Domains:
    draft = TRACING.get()
    return Domains(draft.domains.pinned if draft else DEFAULT_OPSET, Journal())


def one_or_tuple(results: list[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def compute(
    operator: Operator, args: Sequence[Any], keywords: Mapping[str, Any], opsets: Mapping[str, int]
) -> list[Any]:
    """The results of an operator. It refuses what a graph would, in the same words."""
    inputs, attributes, positions = bind_outputs(operator, args, split_notes(keywords)[1])
    outputs = max(positions) + 1
    dtypes = choose_dtypes(operator, inputs)
    values = [
        operand if _is_container(operator.input_at(i), operand) else as_data(operand, dtypes[i])
        for i, operand in enumerate(inputs)
    ]
    encoded = encode_attributes(operator, attributes)
    protos = [AttributeProto.FromString(data) for data in encoded]
    if not any(proto.HasField("g") for proto in protos):
        try:
            infer_call(operator, tuple(map(_fact, values)), encoded, outputs)
        except Conflict as conflict:
            raise conflict.as_kind(
                BuildError, details=list_operands(operator, values, [])
            ) from None
    results = run(operator.domain, operator.name, values, protos, outputs, opsets)
    return [results[position] for position in positions]


def run(
    domain: str,
    op_type: str,
    values: Sequence[Any],
    attributes: Sequence[AttributeProto],
    outputs: int,
    opsets: Mapping[str, int],
) -> list[Any]:
    node = NodeProto(
        op_type=op_type,
        domain=domain,
        input=["" if value is None else f"input_{i}" for i, value in enumerate(values)],
        output=[f"output_{i}" for i in range(outputs)],
        attribute=attributes,
    )
    results = map(as_eager, run_node(node, list(values), dict(opsets)))
    return [EagerSequence(result) if isinstance(result, list) else result for result in results]


def as_data(operand: Any, dtype: np.dtype[Any] | None = None) -> Any:
    """The array for an operand. A literal takes `dtype`."""
    if operand is None:
        return None
    if isinstance(operand, TensorProto | SparseTensorProto):
        return to_value(operand)
    if is_literal(operand):
        return literal_array(operand, default_dtype(operand) if dtype is None else dtype)
    return as_array(operand)


def _is_container(parameter: Parameter, operand: Any) -> bool:
    if isinstance(operand, list) and any(kind.startswith("seq") for kind in parameter.allowed):
        return all(isinstance(item, np.ndarray | dict) for item in operand)
    return isinstance(operand, dict)


def _fact(value: Any) -> Fact | None:
    if value is None:
        return None
    return fact_of(value) if isinstance(value, np.ndarray) else Fact(UNKNOWN)
