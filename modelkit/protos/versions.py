"""The lowest IR version that opsets and features need."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import onnx
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    TensorProto,
    TypeProto,
    defs,
    helper,
)

from modelkit.errors import BuildTypeError, BuildValueError
from modelkit.protos.elements import element_name
from modelkit.protos.walk import PLAIN_KINDS, Sample, all_nodes, sampled

DEFAULT_OPSET = 21
"""A constant, so that upgrading onnx never changes what a program builds."""

ML = "ai.onnx.ml"

NEWEST_OPSETS: dict[str, int] = {
    domain: newest for domain, (_, newest) in defs.C.schema_version_map().items()
}
"""The standard domains, each with the highest version that the installed onnx knows."""

Need = tuple[int, str]
"""An IR version, and the feature that needs it."""

_OLDEST = 3  # The first IR version with opset imports.

# The highest element type of each IR version, from the notes on `Version` in onnx.proto.
_LAST_ELEMENT = {3: 15, 4: 16, 9: 20, 10: 22, 11: 23, 12: 24, 13: 26, 14: 28}


def canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    """An `opset_import` field as a dict, with the default domain spelt `""`."""
    return {canonical_domain(entry.domain): entry.version for entry in imports}


def lists_weights(model: ModelProto) -> bool:
    """Before IR version 4, each initializer is listed as an input, and is still a constant."""
    return 0 < model.ir_version < 4


def min_ir_version(opsets: Mapping[str, int]) -> int:
    """The lowest IR version that serves all these opsets. Custom domains are ignored.

    Args:
        opsets: The version of each domain. The default domain is `""`.

    Raises:
        BuildError: The installed onnx does not know one of the versions.

    Example:
        >>> mk.min_ir_version({"": 18, "ai.onnx.ml": 4})
        9
    """
    if not isinstance(opsets, Mapping):
        raise BuildTypeError(f'min_ir_version takes opsets such as {{"": 18}}, not {opsets!r}')
    return max((version for version, _ in _opset_needs(opsets)), default=_OLDEST)


def required_ir_version(
    model: ModelProto, sample: Sample | None = None, *, counts_unused: bool = True
) -> Need:
    """The lowest IR version for a model's opsets and features, and what sets it."""
    opsets = opsets_of(model.opset_import)
    if not counts_unused and opsets.keys() - {""}:
        used = {"", *(node.domain for node in all_nodes(model))}
        opsets = {domain: version for domain, version in opsets.items() if domain in used}
    needs = [(_OLDEST, "opset imports"), *_opset_needs(opsets)]
    if model.training_info:
        needs.append((7, "training information"))
    if model.configuration:
        needs.append((11, "device configurations"))
    for body, (nodes, tensors) in sampled(model, sample):
        is_graph = isinstance(body, GraphProto)
        needs += _graph_needs(body, tensors) if is_graph else _function_needs(body)  # type: ignore[arg-type]
        needs += _body_needs(body, nodes)
    return max(needs, key=lambda need: need[0])


def _opset_needs(opsets: Mapping[str, int]) -> Iterator[Need]:
    for domain, version in opsets.items():
        newest = NEWEST_OPSETS.get(canonical_domain(domain))
        if newest is None:
            continue
        name = domain or "ai.onnx"
        if not isinstance(version, int) or not 1 <= version <= newest:
            raise BuildValueError(
                f"onnx {onnx.__version__} knows {name} opsets 1 to {newest}, not {version!r}"
            )
        yield _opset_need(name, version)


@cache
def _opset_need(name: str, version: int) -> Need:
    table = helper.OP_SET_ID_VERSION_MAP
    known = (table.get((name, earlier), _OLDEST) for earlier in range(1, version + 1))
    return max(known), f"{name} opset {version}"


def _graph_needs(graph: GraphProto, tensors: Sequence[TensorProto]) -> Iterator[Need]:
    inputs, tensors = {value.name for value in graph.input[:]}, tensors[:]
    if any(tensor.name not in inputs for tensor in graph.initializer):
        yield 4, "an initializer that is not an input"
    if graph.quantization_annotation:
        yield 5, "quantization annotations"
    for sparse in graph.sparse_initializer:
        yield 6, "a sparse initializer"
        yield _element_need(sparse.values.data_type)
    yield from map(_element_need, {tensor.data_type for tensor in tensors})
    parts: list[Any] = [*tensors, *graph.input, *graph.output]
    if any(part.metadata_props for part in parts):
        yield 10, "metadata on a value"
    for value in (*graph.input, *graph.output):
        yield from _type_needs(value.type)


def _function_needs(function: FunctionProto) -> Iterator[Need]:
    yield 8, "a local function"
    yield from _opset_needs(opsets_of(function.opset_import))
    if function.overload or function.value_info:
        yield 10, "a function overload" if function.overload else "value_info in a function"
    for default in function.attribute_proto:
        yield 9, "a default for a function's attribute"
        yield from _attribute_needs(default)


def _body_needs(body: GraphProto | FunctionProto, nodes: Iterable[NodeProto]) -> Iterator[Need]:
    if body.metadata_props:
        yield 10, "metadata on a graph or function"
    for value in body.value_info:
        if value.metadata_props:
            yield 10, "metadata on a value"
        yield from _type_needs(value.type)
    for node in nodes:
        if node.metadata_props or node.overload:
            yield 10, "a function overload" if node.overload else "node metadata"
        if node.device_configurations:
            yield 11, "device configurations"
        for attribute in node.attribute[:]:
            if attribute.type not in PLAIN_KINDS:
                yield from _attribute_needs(attribute)


def _attribute_needs(attribute: AttributeProto) -> Iterator[Need]:
    def items(single: Any, plural: str) -> list[Any]:
        return [getattr(attribute, single)] * attribute.HasField(single) + [
            *getattr(attribute, plural)
        ]

    for tensor in items("t", "tensors"):
        yield _element_need(tensor.data_type)
    for sparse in items("sparse_tensor", "sparse_tensors"):
        yield 6, "a sparse tensor attribute"
        yield _element_need(sparse.values.data_type)
    for type in items("tp", "type_protos"):
        yield from _type_needs(type)


def _type_needs(type: TypeProto) -> Iterator[Need]:
    match type.WhichOneof("value"):
        case "tensor_type":
            yield _element_need(type.tensor_type.elem_type)
        case "sparse_tensor_type":
            yield 8, "a sparse tensor type"
            yield _element_need(type.sparse_tensor_type.elem_type)
        case "optional_type":
            yield 8, "an optional type"
            yield from _type_needs(type.optional_type.elem_type)
        case "sequence_type":
            yield from _type_needs(type.sequence_type.elem_type)
        case "map_type":
            yield from _type_needs(type.map_type.value_type)


@cache
def _element_need(code: int) -> Need:
    versions = (version for version, last in _LAST_ELEMENT.items() if code <= last)
    return next(versions, onnx.IR_VERSION), f"the element type {element_name(code)}"
