"""The operators of the installed onnx, read once into plain Python."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from onnx import AttributeProto, OperatorSetIdProto, defs

from modelkit.errors import did_you_mean, printable

DEFAULT_OPSET = 21
"""A constant, so that upgrading onnx never changes what a program builds."""

ML = "ai.onnx.ml"

NEWEST_OPSETS: dict[str, int] = {
    domain: newest for domain, (_, newest) in defs.C.schema_version_map().items()
}
"""The standard domains, each with the highest version that the installed onnx knows."""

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


def canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    """An `opset_import` field as a dict, with the default domain spelt `""`."""
    return {canonical_domain(entry.domain): entry.version for entry in imports}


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
