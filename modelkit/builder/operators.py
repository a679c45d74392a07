"""`op`: every standard operator as a function of values, of arrays or of types."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, SparseTensorProto, TensorProto, TypeProto

from modelkit.builder import methods
from modelkit.builder.calls.append import (
    DType,
    choose_dtypes,
    default_dtype,
    dtype_beside,
    is_literal,
    list_operands,
    literal_array,
)
from modelkit.builder.calls.arguments import (
    NOTES,
    bind,
    bind_outputs,
    encode_attributes,
    read_type,
    reference_to,
    split_notes,
)
from modelkit.builder.calls.dispatch import add_contrib, add_declared, call_operator, is_body
from modelkit.builder.handles import Handle, find_draft
from modelkit.builder.methods import Chained
from modelkit.builder.value import Value
from modelkit.engine.session import run_node
from modelkit.errors import (
    BuildAttributeError,
    BuildError,
    BuildTypeError,
    BuildValueError,
    did_you_mean,
    printable,
)
from modelkit.graph.domains import Domains
from modelkit.graph.draft import TRACING, Draft
from modelkit.graph.journal import Journal
from modelkit.graph.nodes import Slot
from modelkit.infer.check import infer_node_facts
from modelkit.infer.facts import Conflict, Fact, fact_of
from modelkit.infer.node import infer_call
from modelkit.infer.rules.sources import tensor_fact
from modelkit.ops.contrib import contrib_hint, find_contrib
from modelkit.ops.schemas import Operator, Parameter, explain_missing, find_operator, versions_of
from modelkit.ops.signature import schema_attribute
from modelkit.ops.traits import traits_of
from modelkit.protos import nodes
from modelkit.protos.arrays import as_array
from modelkit.protos.containers import to_value
from modelkit.protos.tensors import tensor_type
from modelkit.protos.types import UNKNOWN, Type
from modelkit.protos.versions import DEFAULT_OPSET, NEWEST_OPSETS, canonical_domain, min_ir_version

# Calls that may have no value among their operands. On arrays alone, the engine computes them.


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


# `op`: every standard operator as a function, and as a method of values.


class _InGraph(methods.Namespace):
    def __init__(self, draft: Draft | None) -> None:
        self._draft = draft

    def _operate(
        self, domain: str, name: str, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        return call(self._draft, domain, name, args, keywords)


class MlOperators(methods.MlOperators, _InGraph):
    """The operators of `ai.onnx.ml`."""


class PreviewOperators(methods.PreviewOperators, _InGraph):
    """The operators of `ai.onnx.preview`."""


class TrainingOperators(methods.TrainingOperators, _InGraph):
    """The operators of `ai.onnx.preview.training`."""


class Operators(methods.DefaultOperators, _InGraph):
    """The operators of ONNX, with its semantics and defaults: `op.Conv(x, w, pads=[1] * 4)`.

    Inputs go by position or by name, and attributes by keyword. `outputs` asks for optional or
    variadic outputs, by number or by a list of names. `name`, `doc` and `metadata` describe the
    node. The graph comes from the operands; with arrays alone the result is computed
    at once. `op.ml`, `op.preview` and `op.training` hold the other standard domains.

    An input is a value, an array, a list or a Python number, which takes the element type of the
    inputs beside it. `None` omits an optional one. `help(op.Conv)` describes an operator.

    Raises:
        BuildError: The operator does not exist at the graph's opset, or cannot take the arguments.

    Example:
        >>> x = mk.Graph("g").input("x", mk.float32["N", 4])
        >>> print(*(part.type for part in op.Split(x, [1, 3], axis=1)))
        float[N,1] float[N,3]
        >>> op.Relu(np.array([-1, 2], np.float32)).tolist()
        [0.0, 2.0]
    """

    def __init__(self, draft: Draft | None = None) -> None:
        super().__init__(draft)
        self.ml = MlOperators(draft)
        self.preview = PreviewOperators(draft)
        self.training = TrainingOperators(draft)

    def custom(
        self,
        op_type: str,
        /,
        *inputs: Any,
        domain: str = "",
        types: Any = None,
        version: int | None = None,
        **attributes: Any,
    ) -> Any:
        """Call an operator of any domain.

        onnxruntime's own operators, as far as the engine runs them, are checked and inferred like
        standard ones. Any other needs `types`.

        Args:
            op_type: The operator's name.
            *inputs: Its inputs. `None` omits one.
            domain: Its domain, such as `"com.microsoft"`.
            types: The type of its output, or a list with one for each, where `None` omits one.
                With it, a node of another domain is taken as written.
            version: The version of the domain to import, which is 1 unless given.
            **attributes: Its attributes, and the node's `name`, `doc` and `metadata`. For
                onnxruntime's operators, also inputs by name, and `outputs`: how many to return, or
                a list of their names.

        Returns:
            The output, or a tuple of them. On arrays alone, the engine computes them at once.

        Raises:
            BuildError: The operator cannot take the arguments, or is unknown and has no `types`.

        Example:
            >>> x = mk.Graph("g").input("x", mk.float16["N", 8])
            >>> print(op.custom("QuickGelu", x, domain="com.microsoft", alpha=1).type)
            float16[N,8]
        """
        domain = canonical_domain(domain)
        specs = list(types) if isinstance(types, list | tuple) else [types] * (types is not None)
        draft = self._draft or find_draft(inputs) or find_draft(attributes.values())
        pinned = (draft.domains if draft else eager_domains()).pinned
        opsets = {domain: 1} | pinned | ({domain: version} if version and domain else {})
        contrib = find_contrib(domain, op_type, opsets[domain])
        if contrib and not specs and not (draft and (domain, op_type, "") in draft.functions):
            return one_or_tuple(_call(draft, contrib, inputs, attributes, opsets, version))
        if domain in NEWEST_OPSETS and not contrib:
            hint = "" if versions_of(domain, op_type) else contrib_hint(domain, op_type)
            if hint:
                raise BuildAttributeError(f"there is no operator {printable(op_type)} here; {hint}")
            counted = {"outputs": len(specs)} if specs else {}
            return call(self._draft, domain, op_type, inputs, counted | attributes)
        if attributes.pop("outputs", len(specs)) != len(specs):
            raise BuildValueError(
                f"{op_type} has one output for each of types=; leave out outputs="
            )
        proto = nodes.node(op_type, [], [], domain=domain, **attributes)
        dtypes = [dtype_beside(operand, inputs) for operand in inputs]
        if draft is None:
            values = [as_data(*pair) for pair in zip(inputs, dtypes, strict=True)]
            results = run(domain, op_type, values, proto.attribute, len(specs) or 1, opsets)
            return one_or_tuple(results)
        arguments = draft, Value, proto, inputs, dtypes, specs, version
        slots = draft.journal.attempt(add_declared, *arguments)
        return one_or_tuple([slot and Value(slot) for slot in slots])


def _call(
    draft: Draft | None,
    operator: Operator,
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    opsets: Mapping[str, int],
    version: int | None,
) -> list[Any]:
    """Add one of onnxruntime's operators to a graph, or compute it if there is none."""
    if draft is not None:
        slots = draft.journal.attempt(add_contrib, draft, operator, args, keywords, version)
        return list(map(Value, slots))
    return compute(operator, args, keywords, opsets)


op = Operators()


# `mk.infer_node`: the output types of one operator, called as in `op`.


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
    facts = {
        f"#{i}": _fact_of_argument(item, dtype) for i, (item, dtype) in pairs if item is not None
    }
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


def _fact_of_argument(operand: Any, dtype: DType | None) -> Fact:
    if isinstance(operand, Handle):
        return operand._fact
    return fact_of(as_array(operand) if dtype is None else literal_array(operand, dtype))
