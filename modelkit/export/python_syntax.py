"""Which parts of a model `to_python` can write as Python, and how each is formatted.

Every name and string from the model goes through `quoted`, so it is always data and never code.
"""

from __future__ import annotations

import base64
import keyword
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TypeProto,
)

from modelkit.errors import BuildError, printable
from modelkit.infer.facts import merge, sizes_in
from modelkit.infer.flow import NOTHING, Facts, Findings
from modelkit.ops.schemas import find_operator
from modelkit.ops.traits import VECTORS
from modelkit.protos.damage import with_escapes
from modelkit.protos.elements import Array, is_numpy_own
from modelkit.protos.functions import callee_key, function_key
from modelkit.protos.metadata import has_notes, metadata_of
from modelkit.protos.tensors import from_array
from modelkit.protos.types import (
    SCALAR_TYPES,
    MapType,
    OptionalType,
    SequenceType,
    Shape,
    SparseType,
    TensorType,
    Type,
    from_proto,
)
from modelkit.protos.versions import NEWEST_OPSETS, canonical_domain, opsets_of
from modelkit.protos.walk import all_nodes, initializers, producers, subgraphs
from modelkit.protos.weights import Weights, read

MAX_LISTED = 64
"""Tensors of more elements than this are not written out number by number."""

_WIDTH = 100
_ELEMENTS = {type.element: f"mk.{name}" for name, type in SCALAR_TYPES.items()}


def quoted(text: str | bytes) -> str:
    spelt = ascii(text)
    has_no_quotes = spelt[0] == "'" and "'" not in spelt[1:-1] and '"' not in spelt
    return f'"{spelt[1:-1]}"' if has_no_quotes else spelt


def text_source(text: str) -> str:
    """A string of several lines, written so that it can be read."""
    lines = (
        ascii(line + "'\"")[1:-4].replace("\\'", "'") for line in text.rstrip("\n").split("\n")
    )
    return '"""\n' + "\n".join(lines).replace('""', '"\\"') + '\n"""'


def notes_source(proto: Any) -> list[str]:
    """The keywords for a doc string and metadata."""
    entries = {with_escapes(key): with_escapes(value) for key, value in metadata_of(proto).items()}
    notes = {"doc": with_escapes(proto.doc_string), "metadata": entries}
    return [f"{key}={plain_source(note)}" for key, note in notes.items() if note]


def element_source(code: int) -> str:
    return _ELEMENTS.get(code, str(code))


def type_source(type: Type) -> str:
    match type:
        case TensorType(element, shape) if element in _ELEMENTS:
            if shape is None:
                return f"{_ELEMENTS[element]}[...]"
            return _ELEMENTS[element] + (plain_source(list(shape)) if shape else "")
        case SequenceType(item):
            return f"mk.sequence_of({type_source(item)})"
        case OptionalType(item):
            return f"mk.optional_of({type_source(item)})"
        case SparseType(dense):
            return f"mk.sparse_of({type_source(dense)})"
        case MapType(key, item):
            return f"mk.map_of({element_source(key)}, {type_source(item)})"
    return _proto_source(type.proto)


def declared_source(proto: TypeProto) -> str:
    """A declared type. Only its proto can hold denotations."""
    return _proto_source(proto) if has_denotations(proto) else type_source(from_proto(proto))


def has_denotations(proto: TypeProto) -> bool:
    return bool(proto.denotation) or any(size.denotation for size in proto.tensor_type.shape.dim)


def _proto_source(proto: TypeProto) -> str:
    data = proto.SerializeToString()
    return f"onnx.TypeProto.FromString({data!r})" if data else "onnx.TypeProto()"


def plain_source(value: Any, is_float32: bool = False) -> str:
    """Numbers, strings and None, and lists and dicts of them."""
    if isinstance(value, list):
        return f"[{', '.join(plain_source(item, is_float32) for item in value)}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{quoted(k)}: {plain_source(v)}" for k, v in value.items()) + "}"
    if isinstance(value, str | bytes):
        return quoted(value)
    if isinstance(value, complex):
        return f"complex({plain_source(value.real)}, {plain_source(value.imag)})"
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value).replace("inf", "np.inf").replace("nan", "np.nan")
    if isinstance(value, float) and is_float32:
        short = float(str(np.float32(value)))
        return repr(short if np.float32(short) == value else value)
    return repr(value)


def keyword_arguments(attributes: dict[str, str]) -> list[str]:
    return [
        f"{name}={value}"
        if re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) and not keyword.iskeyword(name)
        else f"**{{{quoted(name)}: {value}}}"
        for name, value in attributes.items()
    ]


def call_lines(callee: str, arguments: Sequence[str], end: str = "") -> list[str]:
    line = f"{callee}({', '.join(arguments)}){end}"
    if len(line) <= _WIDTH - 4:
        return [line]
    if sum(len(argument) + 2 for argument in arguments) <= _WIDTH - 6:
        return [f"{callee}(", f"    {', '.join(arguments)}", f"){end}"]
    return [f"{callee}(", *(f"    {argument}," for argument in arguments), f"){end}"]


def indented(lines: Iterable[str]) -> list[str]:
    return [line and f"    {line}" for line in lines]


class TensorWriter:
    """Writes small tensors out, and collects large ones for a file if there is to be one."""

    def __init__(self, weights: Weights, has_file: bool) -> None:
        self.filed: dict[str, Array] = {}
        self._weights, self._has_file = weights, has_file

    def proto(self, tensor: TensorProto | SparseTensorProto) -> str:
        """Like `source`, with the name and the notes that an array cannot have."""
        if isinstance(tensor, SparseTensorProto) or not (tensor.name or has_notes(tensor)):
            return self.source(tensor)
        name = [f"name={quoted(tensor.name)}"] if tensor.name else []
        return f"mk.tensor({', '.join([self.source(tensor), *name, *notes_source(tensor)])})"

    def source(self, tensor: TensorProto | SparseTensorProto) -> str:
        if isinstance(tensor, SparseTensorProto):
            values, indices = self.source(tensor.values), self.source(tensor.indices)
            return f"mk.sparse_tensor({values}, {indices}, {list(tensor.dims)})"
        array = read(tensor, self._weights)
        element = _ELEMENTS[tensor.data_type]
        if array.dtype == object or (array.size <= MAX_LISTED and _survives_listing(array)):
            listed = plain_source(array.tolist() if array.size else [], array.dtype == np.float32)
            reshape = f".reshape({list(array.shape)})" if not array.size else ""
            return f"np.array({listed}, {element}){reshape}"
        if self._has_file:
            key = f"w{len(self.filed)}"
            is_native = is_numpy_own(array.dtype)
            self.filed[key] = array if is_native else array.view(f"u{array.itemsize}")
            return f'weights["{key}"]' + ("" if is_native else f".view({element}.dtype)")
        data = base64.b64encode(from_array(array).raw_data).decode()
        return f'mk.to_value(mk.tensor(b64decode("{data}"), {element}, shape={list(array.shape)}))'


def _survives_listing(array: Array) -> bool:
    """False where a NaN has a sign or payload that `np.nan` lacks."""
    with np.errstate(invalid="ignore"):
        plain = np.where(array != array, np.array(np.nan).astype(array.dtype), array)
    return bool(plain.tobytes() == array.tobytes())


# Which parts of a model `to_python` can write as Python. The others go into the source as text.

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
