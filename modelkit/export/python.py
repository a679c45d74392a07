"""`to_python`: builder source that makes a model."""

from __future__ import annotations

import builtins
import keyword
import os
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
)

from modelkit.builder.domains import NAMESPACES
from modelkit.errors import BuildError, printable
from modelkit.export.literals import TensorWriter, element_source, plain_source, quoted, type_source
from modelkit.model import Model, ModelLike, as_model
from modelkit.protos.attributes import FIELDS, ITEM_KINDS, KIND_NAMES, attribute_value
from modelkit.protos.functions import FunctionKey, callee_key, function_table
from modelkit.protos.names import Names
from modelkit.protos.schemas import NEWEST_OPSETS, canonical_domain, find_operator
from modelkit.protos.traits import Outputs, traits_of
from modelkit.protos.types import UNKNOWN, Type, from_proto
from modelkit.protos.walk import (
    Body,
    all_nodes,
    all_tensors,
    captured_names,
    copy_of,
    initializers,
    sorted_nodes,
)
from modelkit.protos.weights import embed
from modelkit.storage.atomic import writing
from modelkit.text import to_text

_WIDTH = 100
_RESERVED = {"np", "mk", "op", "onnx", "g", "weights", "build", "Path", "b64decode", "_"}
_CALL_KEYWORDS = {"domain", "types", "version", "name", "doc", "op_type", "inputs", "outputs"}

_Scope = ChainMap[str, str]
"""Python's name for each of the model's values."""


def to_python(model: ModelLike, *, weights: str | os.PathLike[str] | None = None) -> str:
    """Source whose `build()` returns a model with the same signature, metadata and results.

    Large tensors go to the `.npz` file `weights`, which the source looks for in its own folder.
    Without `weights` they are written into the source. Intermediate values become Python
    variables, so their names, and notes on single nodes, are not kept.
    """
    model = as_model(model)
    if model.bundle.proto.training_info:
        raise BuildError("to_python cannot write training information, which the builder lacks")
    if not all(map(_has_python_form, model.bundle.proto.functions)):
        model = model.inline_functions()
    writer = _Writer(model, weights is not None)
    body = "\n".join(writer.module())
    if weights is not None and writer.tensors.filed:
        with writing(weights) as file:
            np.savez(file, allow_pickle=False, **writer.tensors.filed)
    return _preamble(body, Path(weights).name if weights and writer.tensors.filed else None) + body


def _has_python_form(function: FunctionProto) -> bool:
    """Whether `@mk.function` can say it: it needs an input, and no graph as an attribute."""
    kinds = {a.type for node in all_nodes(function) for a in node.attribute if a.ref_attr_name}
    return (
        bool(function.input)
        and canonical_domain(function.domain) not in NEWEST_OPSETS
        and not kinds & {AttributeProto.GRAPH, AttributeProto.GRAPHS}
    )


def _preamble(body: str, weights: str | None) -> str:
    standard = ["from base64 import b64decode"] * ("b64decode(" in body)
    standard += ["from pathlib import Path"] * bool(weights)
    others = ["import numpy as np"] * ("np." in body or bool(weights))
    others += ["import onnx"] * ("onnx.TypeProto" in body)
    groups = [
        standard,
        others,
        ["import modelkit as mk", *["from modelkit import op"] * ("op." in body)],
    ]
    if weights:
        groups.append([f"weights = np.load(Path(__file__).with_name({quoted(weights)}))"])
    return "\n\n".join("\n".join(group) for group in groups if group) + "\n\n\n"


class _Writer:
    def __init__(self, model: Model, has_file: bool) -> None:
        self.tensors = TensorWriter(model.bundle.weights, has_file)
        self._model = model
        self._names = Names({*_RESERVED, *keyword.kwlist, *dir(builtins)})
        self._functions: dict[FunctionKey, tuple[str, FunctionProto, dict[str, str]]] = {}
        self._parameters: dict[str, str] = {}
        """Python's name for each attribute of the function being written."""
        self._omitted: dict[FunctionKey, int] = {}
        """The first input that some call of each function leaves out."""
        for node in all_nodes(model.bundle.proto) if model.bundle.proto.functions else ():
            first = [*node.input, ""].index("")
            self._omitted[callee_key(node)] = min(first, self._omitted.get(callee_key(node), first))

    def module(self) -> Iterator[str]:
        proto = self._model.bundle.proto
        for key, function in function_table(proto.functions).items():
            yield from self._function(key, function)
        graph, scope = proto.graph, _Scope()
        opsets = self._model.opsets
        opset = plain_source(opsets[""] if list(opsets) == [""] else opsets)
        doc = [f"doc={quoted(graph.doc_string)}"] * bool(graph.doc_string)
        lines = _call("g = mk.Graph", [quoted(graph.name or "main"), f"opset={opset}", *doc])
        stored = initializers(graph)
        for name, type in self._model.inputs.items():
            default = [f"default={self.tensors.source(stored.pop(name))}"] if name in stored else []
            arguments = [quoted(name), type_source(type), *default]
            lines += _call(f"{self._define(scope, name)} = g.input", arguments)
        for name, tensor in stored.items():
            arguments = [quoted(name), self.tensors.source(tensor)]
            lines += _call(f"{self._define(scope, name)} = g.initializer", arguments)
        lines += ["", *self._nodes(graph, scope), ""]
        for name, type in self._model.outputs.items():
            declared = [type_source(type)] * (type is not UNKNOWN)
            lines += _call("g.output", [quoted(name), _use(scope, name), *declared])
        header = {"doc": proto.doc_string, "metadata": self._model.metadata}
        lines += _call("return g.build", [f"{k}={plain_source(v)}" for k, v in header.items() if v])
        yield from ["def build():", *_indented(lines), ""]

    def _function(self, key: FunctionKey, function: FunctionProto) -> Iterator[str]:
        scope, name = _Scope(), self._identifier(function.name, lower=False)
        inputs = [self._define(scope, value) for value in function.input]
        defaults = {a.name: self._value(a) for a in function.attribute_proto}
        declared = dict.fromkeys(function.attribute, "None") | defaults
        self._parameters = {attribute: self._identifier(attribute) for attribute in declared}
        keywords = [f"{self._parameters[k]}={default}" for k, default in declared.items()]
        omitted = self._omitted.get(key, len(inputs))
        parameters = [*inputs[:omitted], *(f"{value}=None" for value in inputs[omitted:])]
        parameters += ["*", *keywords] if keywords else []
        first = inputs[0] if omitted else f"next(x for x in [{', '.join(inputs)}] if x is not None)"
        body = [
            f"g = {first}.graph",
            *self._nodes(function, scope),
            _return(scope, function.output),
        ]
        if not any("g." in line for line in body[1:]):
            del body[0]
        self._functions[key] = name, function, self._parameters
        self._parameters = {}
        yield f"@mk.function(domain={quoted(function.domain)}, name={quoted(function.name)})"
        yield from [*_call(f"def {name}", parameters, ":"), *_indented(body), "", ""]

    def _nodes(self, body: Body, scope: _Scope) -> Iterator[str]:
        described = [*body.value_info, *(body.output if isinstance(body, GraphProto) else ())]
        types = {value.name: from_proto(value.type) for value in described}
        for node in sorted_nodes(body.node):
            if any(node.output):
                yield from self._node(node, scope, types)

    def _node(self, node: NodeProto, scope: _Scope, types: dict[str, Type]) -> Iterator[str]:
        domain, outputs = canonical_domain(node.domain), list(node.output)
        inputs = [_use(scope, name) if name else "None" for name in node.input]
        operator = find_operator(domain, node.op_type, self._model.opsets.get(domain, 1))
        local = self._functions.get(callee_key(node))
        is_traced = bool(operator and not domain and (node.op_type, operator.since) != ("Scan", 8))
        attributes = {}
        for attribute in node.attribute:
            if attribute.HasField("g") and is_traced:
                attributes[attribute.name] = self._identifier(attribute.name)
                yield from self._subgraph(attributes[attribute.name], attribute.g, scope)
            else:
                for graph in [attribute.g] * attribute.HasField("g") + list(attribute.graphs):
                    for name in captured_names(graph):  # A graph proto finds them by name.
                        yield f"{_use(scope, name)}.named({quoted(name)})"
                attributes[attribute.name] = self._value(attribute, is_standard=bool(operator))
        if local:
            callee, function, parameters = local
            outputs += [""] * (len(function.output) - len(outputs))
            keywords = [f"{parameters[k]}={v}" for k, v in attributes.items() if k in parameters]
        elif operator and domain in NAMESPACES:
            callee = f"{'op' if any(node.input) else 'g.op'}.{NAMESPACES[domain]}{operator.name}"
            keywords = _keywords(attributes)
            has_parts = traits_of(domain, operator.name).outputs is Outputs.PARTS
            if has_parts or len(outputs) > max(1, operator.min_outputs):
                keywords.append(f"outputs={len(outputs)}")
            if operator.name == "Constant" and [a.HasField("t") for a in node.attribute] == [True]:
                callee, keywords = "g.constant", list(attributes.values())
        else:
            callee, inputs = "g.op.custom", [quoted(node.op_type), *inputs]
            listed = ", ".join(type_source(types.get(name, UNKNOWN)) for name in outputs)
            keywords = [f"domain={quoted(domain)}", f"types=[{listed}]"]
            keywords += _keywords(_clear_of_call_keywords(node.attribute, attributes))
        targets = ", ".join(self._define(scope, name) if name else "_" for name in outputs)
        yield from _call(f"{targets} = {callee}", inputs + keywords)

    def _subgraph(self, name: str, graph: GraphProto, outer: _Scope) -> Iterator[str]:
        scope, stored = outer.new_child(), initializers(graph)
        inputs = [
            self._define(scope, value.name) for value in graph.input if value.name not in stored
        ]
        lines = []
        for key, tensor in stored.items():
            lines += _call(
                f"{self._define(scope, key)} = g.constant", [self.tensors.source(tensor)]
            )
        lines += [
            *self._nodes(graph, scope),
            _return(scope, [value.name for value in graph.output]),
        ]
        yield from ["", *_call(f"def {name}", inputs, ":"), *_indented(lines), ""]

    def _value(self, attribute: AttributeProto, is_standard: bool = False) -> str:
        if attribute.ref_attr_name:
            return self._parameters.get(attribute.ref_attr_name, "None")
        if is_standard and attribute.name in ("to", "dtype") and attribute.HasField("i"):
            return element_source(attribute.i)
        kind = ITEM_KINDS.get(attribute.type, attribute.type)
        content = getattr(attribute, FIELDS[attribute.type])
        if attribute.type in ITEM_KINDS and not content and not is_standard:
            return f'mk.attribute({quoted(attribute.name)}, [], "{KIND_NAMES[attribute.type]}")'
        if kind in (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.STRING):
            return plain_source(attribute_value(attribute), is_float32=True)
        if attribute.type in ITEM_KINDS:
            return f"[{', '.join(map(self._part, content))}]"
        return self._part(content)

    def _part(self, part: object) -> str:
        if isinstance(part, TensorProto | SparseTensorProto):
            return self.tensors.source(part)
        if isinstance(part, GraphProto):
            whole = copy_of(part)
            for tensor in all_tensors(whole):
                embed(tensor, self._model.bundle.weights)
            return f"mk.text.parse_graph({quoted(to_text(whole))})"
        return type_source(from_proto(part))  # type: ignore[arg-type]

    def _define(self, scope: _Scope, name: str) -> str:
        scope[name] = self._identifier(name)
        return scope[name]

    def _identifier(self, name: str, lower: bool = True) -> str:
        words = re.findall(r"[A-Za-z0-9]+", re.sub(r"_output_\d+$", "", str(name)))
        while len(words) > 1 and len("_".join(words)) > 40:
            del words[0]
        spelt = "_".join(words)[:40].lower() if lower else "_".join(words)[:40]
        return self._names.fresh(spelt if spelt[:1].isalpha() else f"v{spelt}")


def _use(scope: _Scope, name: str) -> str:
    if name not in scope:
        raise BuildError(f"the model never defines '{printable(name)}'")
    return scope[name]


def _return(scope: _Scope, names: Iterable[str]) -> str:
    return f"return {', '.join(_use(scope, name) for name in names)}"


def _keywords(attributes: dict[str, str]) -> list[str]:
    return [
        f"{name}={value}"
        if re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) and not keyword.iskeyword(name)
        else f"**{{{quoted(name)}: {value}}}"
        for name, value in attributes.items()
    ]


def _clear_of_call_keywords(
    protos: Iterable[AttributeProto], attributes: dict[str, str]
) -> dict[str, str]:
    """Attributes named like the call's own keywords go as protos, which keep their names."""
    cleared = dict(attributes)
    for proto in protos:
        if proto.name in _CALL_KEYWORDS:
            value = cleared.pop(proto.name)
            wrapped = f"mk.attribute({quoted(proto.name)}, {value})"
            cleared[f"{proto.name}_"] = value if value.startswith("mk.attribute(") else wrapped
    return cleared


def _call(callee: str, arguments: Sequence[str], end: str = "") -> list[str]:
    line = f"{callee}({', '.join(arguments)}){end}"
    if len(line) <= _WIDTH - 4:
        return [line]
    if sum(len(argument) + 2 for argument in arguments) <= _WIDTH - 6:
        return [f"{callee}(", f"    {', '.join(arguments)}", f"){end}"]
    return [f"{callee}(", *(f"    {argument}," for argument in arguments), f"){end}"]


def _indented(lines: Iterable[str]) -> list[str]:
    return [line and f"    {line}" for line in lines]
