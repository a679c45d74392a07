"""The operators of the installed onnx, read once into plain Python."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from onnx import AttributeProto, FunctionProto, NodeProto, defs

from modelkit.errors import did_you_mean, printable
from modelkit.protos.functions import bind_attributes
from modelkit.protos.types import Type
from modelkit.protos.versions import canonical_domain

_Option = defs.OpSchema.FormalParameterOption


class Parameter(NamedTuple):
    """A formal input or output."""

    name: str
    variable: str
    """The type variable (`T`), or the type itself when there is only one (`tensor(int64)`)."""
    allowed: frozenset[str]
    optional: bool = False
    variadic: bool = False
    homogeneous: bool = True


class AttributeSpec(NamedTuple):
    kind: int
    required: bool = False
    default: AttributeProto | None = None


class Operator:
    """One version of an operator. There is one object for each, so identity is equality.

    One that onnx does not know is made without a schema, and has no body or inference of onnx's.
    """

    def __init__(
        self,
        domain: str,
        name: str,
        since: int,
        inputs: Sequence[Parameter],
        outputs: Sequence[Parameter],
        attributes: Mapping[str, AttributeSpec],
        schema: defs.OpSchema | None = None,
    ) -> None:
        self.domain, self.name, self.since = domain, name, since
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.attributes = dict(attributes)
        self.schema = schema or defs.OpSchema(name, domain, since)
        self.deprecated: bool = self.schema.deprecated
        self.min_inputs: int = schema.min_input if schema else _least(inputs)
        self.min_outputs: int = schema.min_output if schema else _least(outputs)
        self.max_outputs: int = 2**31 - 1 if outputs[-1].variadic else len(outputs)

    def input_at(self, position: int) -> Parameter:
        """The formal input at a position; a variadic one takes all that follow."""
        return self.inputs[min(position, len(self.inputs) - 1)]

    def output_at(self, position: int) -> Parameter:
        return self.outputs[min(position, len(self.outputs) - 1)]

    def __repr__(self) -> str:
        return f"{self.name}-{self.since}"


@cache
def find_operator(domain: str, name: str, opset: int) -> Operator | None:
    """The version of an operator that is in force at an opset, if there is one."""
    try:
        since = defs.get_schema(name, opset, canonical_domain(domain)).since_version
    except (defs.SchemaError, TypeError):  # TypeError: a version beyond 32 bits, or a stray byte
        return None
    return _operator(canonical_domain(domain), name, since)


@cache
def operator_history() -> dict[tuple[str, str], list[int]]:
    """The versions of every standard operator, oldest first, by domain and name."""
    history: dict[tuple[str, str], list[int]] = {}
    for schema in sorted(defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
        history.setdefault((schema.domain, schema.name), []).append(schema.since_version)
    return history


def versions_of(domain: str, name: str) -> list[Operator]:
    """Every version of an operator, oldest first."""
    return [_operator(domain, name, since) for since in operator_history().get((domain, name), [])]


def explain_missing(domain: str, name: str, opset: int) -> str:
    """Why `find_operator` found nothing, and what to do about it."""
    domain, history = canonical_domain(domain), operator_history()
    if (domain, name) in history:
        needed = f"{domain} opset {history[domain, name][0]}".strip()
        return f"{name} needs {needed}, but the opset is {opset}"
    for other_domain, other in history:
        if other == name:
            return f"{name} belongs to the domain {other_domain or 'ai.onnx'}"
    known = (other for other_domain, other in history if other_domain == domain)
    return f"there is no operator {printable(name)}{did_you_mean(name, known)}"


@cache
def _operator(domain: str, name: str, since: int) -> Operator:
    schema = defs.get_schema(name, since, domain)
    inputs, outputs = (list(map(_parameter, side)) for side in (schema.inputs, schema.outputs))
    attributes = {
        key: AttributeSpec(
            spec.type.value,  # type: ignore[attr-defined]
            spec.required,
            spec.default_value if spec.default_value.type else None,
        )
        for key, spec in schema.attributes.items()
    }
    return Operator(domain, name, since, inputs, outputs, attributes, schema)


def _least(parameters: Sequence[Parameter]) -> int:
    return max((i + 1 for i, p in enumerate(parameters) if not p.optional), default=0)


def _parameter(formal: defs.OpSchema.FormalParameter) -> Parameter:
    return Parameter(
        formal.name,
        formal.type_str,
        frozenset(formal.types),
        formal.option == _Option.Optional,
        formal.option == _Option.Variadic,
        formal.is_homogeneous,
    )


def specification_url(operator: Operator) -> str:
    """The page of onnx's documentation for a standard operator."""
    domain = operator.domain.replace(".", "")
    return f"https://onnx.ai/onnx/operators/onnx_{domain}_{operator.name}.html"


def has_body(operator: Operator) -> bool:
    schema = operator.schema
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def schema_body(
    operator: Operator, node: NodeProto, input_types: Sequence[Type], opset: int
) -> FunctionProto | None:
    """The function that a schema defines for this call, with its attributes bound.

    It is the newest body written for `opset` or below, else the oldest; its `opset_import` says
    which. An omitted input has the type UNKNOWN.
    """
    schema = operator.schema
    fixed: list[int] = schema.function_opset_versions  # type: ignore[attr-defined]
    dependent: list[int] = schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    if not fixed and not dependent:
        return None
    versions = sorted(fixed + dependent)
    version = max((v for v in versions if v <= opset), default=versions[0])
    if version in dependent:
        types = [type.proto.SerializeToString() for type in input_types]
        data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, node.SerializeToString(), types
        )
    else:
        data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    if not data:
        return None
    defaults = [spec.default for spec in operator.attributes.values() if spec.default is not None]
    return bind_attributes(FunctionProto.FromString(data), [*defaults, *node.attribute])
