"""`to_python`: builder source that makes a model."""

from __future__ import annotations

import builtins
import keyword
import os
import re
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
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
)

from modelkit.errors import BuildError, printable
from modelkit.export.python_syntax import (
    TensorWriter,
    call_lines,
    declared_source,
    element_source,
    indented,
    keyword_arguments,
    plain_source,
    quoted,
    type_source,
)
from modelkit.graph.domains import NAMESPACES
from modelkit.model import Model, ModelLike, as_model, from_bundle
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
    bodies,
    captured_names,
    copy_of,
    initializers,
    sorted_nodes,
)
from modelkit.protos.weights import embed, to_bundle
from modelkit.storage.atomic import writing
from modelkit.text import to_text
from modelkit.transform.functions import inline_functions, with_common_opsets

_RESERVED = {"np", "mk", "op", "onnx", "g", "weights", "build", "Path", "b64decode", "_"}
_TRACED = ("If", "Loop", "Scan", "SequenceMap")
_LONGEST_NAME = 40
_CALL_KEYWORDS = {"domain", "types", "version", "name", "doc", "op_type", "inputs", "outputs"}

_Scope = ChainMap[str, str]
"""Python's name for each of the model's values."""


def to_python(model: ModelLike, *, weights: str | os.PathLike[str] | None = None) -> str:
    """Write a model as Python source that uses the builder.

    The source's `build()` returns a model with the same signature, metadata and results.
    Intermediate values become Python variables, so their names are not kept. Anything else that
    the builder cannot say, such as notes on single nodes, is listed in a comment at the top.

    Args:
        model: A `Model`, an `onnx.ModelProto` or a path.
        weights: A `.npz` file to write, for tensors of more than 64 elements. The source looks
            for it in its own folder. By default they are written into the source.

    Returns:
        The source of a module.

    Raises:
        BuildError: The model has training information, lists an output twice, uses a value that
            it never defines, or has functions that cannot be brought to one opset.

    Example:
        >>> model = mk.parse("g (float[N] x) => (float[N] y) { y = Relu(x) }")
        >>> module = {}
        >>> exec(mk.to_python(model), module)
        >>> module["build"]()
        <Model 'g' ('x': float[N]) => ('y': float[N])>
    """
    model = as_model(model)
    writer = _Writer(_buildable(model), weights is not None)
    body = "\n".join(writer.module())
    if weights is not None and writer.tensors.filed:
        with writing(weights) as file:
            np.savez(file, allow_pickle=False, **writer.tensors.filed)
    filename = Path(weights).name if weights and writer.tensors.filed else None
    return _preamble(body, filename, _left_out(model.bundle.proto)) + body


def _buildable(model: Model) -> Model:
    """The model in a form that the builder can make: one opset, and plain functions."""
    proto = model.bundle.proto
    if proto.training_info:
        raise BuildError("to_python cannot write training information, which the builder lacks")
    for name, count in Counter(value.name for value in proto.graph.output).items():
        if count > 1:
            raise BuildError(
                f"to_python cannot write the output '{printable(name)}' more than once, since the "
                "builder names each output; give the others an Identity of their own"
            )
    if proto.functions:
        functions = function_table(proto.functions)
        has_inputs = (any(n.input) for n in all_nodes(proto) if callee_key(n) in functions)
        is_plain = all(has_inputs) and all(map(_has_python_form, functions.values()))
        proto = with_common_opsets(proto) if is_plain else inline_functions(proto)
    if proto is model.bundle.proto:
        return model
    return from_bundle(to_bundle(proto, model.bundle.weights))


def _has_python_form(function: FunctionProto) -> bool:
    """Whether `@mk.function` can say it: it needs an input, and bodies that are Python too."""
    for node in all_nodes(function):
        for attribute in node.attribute:
            is_graph = attribute.type in (AttributeProto.GRAPH, AttributeProto.GRAPHS)
            if is_graph and (attribute.ref_attr_name or node.op_type not in _TRACED):
                return False
    return bool(function.input) and canonical_domain(function.domain) not in NEWEST_OPSETS


def _left_out(model: ModelProto) -> list[str]:
    """What a model holds that the builder has no words for. None of it changes a result."""
    graphs = [body for body in bodies(model) if isinstance(body, GraphProto)]
    nodes = list(all_nodes(model))
    described: list[Any] = [*nodes, *model.functions, *graphs[1:]]
    for graph in graphs:
        described += [*graph.input, *graph.output, *graph.value_info, *graph.initializer]
    is_held = {
        "the names of nodes": any(node.name for node in nodes),
        "notes on nodes and values": model.graph.metadata_props
        or any(part.doc_string or part.metadata_props for part in described),
        "quantization annotations": any(graph.quantization_annotation for graph in graphs),
        "device configurations": model.configuration,
        "the model's domain and version": model.domain or model.model_version,
    }
    return [what for what, held in is_held.items() if held]


def _preamble(body: str, weights: str | None, left_out: list[str]) -> str:
    groups = [
        {f"# Left out: {'; '.join(left_out)}.": left_out},
        {"from base64 import b64decode": "b64decode(" in body, "from pathlib import Path": weights},
        {"import numpy as np": "np." in body or weights, "import onnx": "onnx.TypeProto" in body},
        {"import modelkit as mk": True, "from modelkit import op": "op." in body},
        {f"weights = np.load(Path(__file__).with_name({quoted(weights or '')}))": weights},
    ]
    paragraphs = ("\n".join(line for line, needed in group.items() if needed) for group in groups)
    return "\n\n".join(filter(None, paragraphs)) + "\n\n\n"


class _Writer:
    def __init__(self, model: Model, has_file: bool) -> None:
        self.tensors = TensorWriter(model.bundle.weights, has_file)
        self._model = model
        self._names = Names({*_RESERVED, *keyword.kwlist, *dir(builtins)})
        self._functions: dict[FunctionKey, tuple[str, FunctionProto, dict[str, str]]] = {}
        """Python's name for each function, its proto, and the default of each attribute."""
        self._defaults: dict[str, str] = {}
        """Those of the function being written."""
        attributes = (name for each in model.bundle.proto.functions for name in _attributes(each))
        self._parameters = {
            name: self._identifier(name, lower=False) for name in dict.fromkeys(attributes)
        }
        """Python's name for each attribute. They are taken first, so that most stay as they are."""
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
        doc = [f"doc={quoted(graph.doc_string)}"] if graph.doc_string else []
        lines = call_lines("g = mk.Graph", [quoted(graph.name or "main"), f"opset={opset}", *doc])
        stored = initializers(graph)
        declared = {value.name: value.type for value in graph.input}
        for name in self._model.inputs:
            default = [f"default={self.tensors.source(stored.pop(name))}"] if name in stored else []
            arguments = [quoted(name), declared_source(declared[name]), *default]
            lines += call_lines(f"{self._define(scope, name)} = g.input", arguments)
        for name, tensor in stored.items():
            arguments = [quoted(name), self.tensors.source(tensor)]
            lines += call_lines(f"{self._define(scope, name)} = g.initializer", arguments)
        lines += ["", *self._nodes(graph, scope), ""]
        for value in graph.output:
            type = [] if from_proto(value.type) is UNKNOWN else [declared_source(value.type)]
            lines += call_lines("g.output", [quoted(value.name), _use(scope, value.name), *type])
        header = {"doc": proto.doc_string, "metadata": self._model.metadata}
        lines += call_lines(
            "return g.build", [f"{k}={plain_source(v)}" for k, v in header.items() if v]
        )
        yield from ["def build():", *indented(lines), ""]

    def _function(self, key: FunctionKey, function: FunctionProto) -> Iterator[str]:
        scope, name = _Scope(), self._identifier(function.name, lower=False)
        inputs = [self._define(scope, value) for value in function.input]
        self._defaults = dict.fromkeys(_attributes(function), "None")
        self._defaults |= {a.name: self._value(a) for a in function.attribute_proto}
        keywords = [f"{self._parameters[k]}={default}" for k, default in self._defaults.items()]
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
        self._functions[key] = name, function, self._defaults
        yield f"@mk.function(domain={quoted(function.domain)}, name={quoted(function.name)})"
        yield from [*call_lines(f"def {name}", parameters, ":"), *indented(body), "", ""]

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
        is_traced = operator and operator.name in _TRACED and str(operator) != "Scan-8"
        attributes = {}
        for attribute in node.attribute:
            if attribute.HasField("g") and is_traced:
                attributes[attribute.name] = self._identifier(attribute.name)
                yield from self._subgraph(attributes[attribute.name], attribute.g, scope, node)
            else:
                for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    for name in captured_names(graph):  # A graph proto finds them by name.
                        yield f"{_use(scope, name)}.named({quoted(name)})"
                if not local:
                    attributes[attribute.name] = self._value(attribute, bool(operator))
        if local:
            callee, function, defaults = local
            outputs += [""] * (len(function.output) - len(outputs))
            keywords = [
                self._passed(a, defaults[a.name]) for a in node.attribute if a.name in defaults
            ]
        elif operator and domain in NAMESPACES:
            callee = f"{'op' if any(node.input) else 'g.op'}.{NAMESPACES[domain]}{operator.name}"
            keywords = keyword_arguments(attributes)
            has_parts = traits_of(domain, operator.name).outputs is Outputs.PARTS
            if has_parts or len(outputs) > max(1, operator.min_outputs):
                keywords.append(f"outputs={len(outputs)}")
            if operator.name == "Constant" and [a.HasField("t") for a in node.attribute] == [True]:
                callee, keywords = "g.constant", list(attributes.values())
        else:
            callee, inputs = "g.op.custom", [quoted(node.op_type), *inputs]
            listed = ", ".join(
                type_source(types.get(name, UNKNOWN)) if name else "None" for name in outputs
            )
            keywords = [f"domain={quoted(domain)}", f"types=[{listed}]"]
            keywords += keyword_arguments(_clear_of_call_keywords(node.attribute, attributes))
        targets = ", ".join(self._define(scope, name) if name else "_" for name in outputs)
        yield from call_lines(f"{targets} = {callee}", inputs + keywords)

    def _passed(self, attribute: AttributeProto, default: str) -> str:
        """A keyword for a local function. One passed on unset leaves the callee's default."""
        value = self._value(attribute)
        if self._defaults.get(attribute.ref_attr_name) == "None" != default:
            value = f"{default} if {value} is None else {value}"
        return f"{self._parameters[attribute.name]}={value}"

    def _subgraph(
        self, name: str, graph: GraphProto, outer: _Scope, node: NodeProto
    ) -> Iterator[str]:
        scope, stored = outer.new_child(), initializers(graph)
        passed = {"If": 0, "Loop": max(len(node.input), 2)}.get(node.op_type, len(node.input))
        if len(graph.input) == passed:  # What the node passes in overrides any default.
            stored = {k: v for k, v in stored.items() if all(k != x.name for x in graph.input)}
        inputs = [
            self._define(scope, value.name) for value in graph.input if value.name not in stored
        ]
        lines = []
        for key, tensor in stored.items():
            lines += call_lines(
                f"{self._define(scope, key)} = g.constant", [self.tensors.source(tensor)]
            )
        lines += [
            *self._nodes(graph, scope),
            _return(scope, [value.name for value in graph.output]),
        ]
        yield from ["", *call_lines(f"def {name}", inputs, ":"), *indented(lines), ""]

    def _value(self, attribute: AttributeProto, is_standard: bool = False) -> str:
        if attribute.ref_attr_name:
            return self._parameters.get(attribute.ref_attr_name, "None")
        if is_standard and attribute.name in ("to", "dtype") and attribute.HasField("i"):
            return element_source(attribute.i)
        if attribute.type not in FIELDS:
            raise BuildError(f"the attribute {attribute.name!r} does not say what kind it is")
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
        """The last whole words of a name that fit, since those say the most."""
        words = re.findall(r"[A-Za-z0-9]+", re.sub(r"_output_\d+$", "", str(name)))
        spelt = "_".join(words)
        if len(spelt) > _LONGEST_NAME:
            spelt = spelt[-_LONGEST_NAME - 1 :].partition("_")[2] or words[-1][:_LONGEST_NAME]
        spelt = spelt.lower() if lower else spelt
        return self._names.fresh(spelt if spelt[:1].isalpha() else f"v{spelt}")


def _attributes(function: FunctionProto) -> list[str]:
    """Those that a function declares, and any others that it refers to."""
    referred = [a.ref_attr_name for node in all_nodes(function) for a in node.attribute]
    names = [*function.attribute, *(a.name for a in function.attribute_proto), *referred]
    return list(filter(None, names))


def _use(scope: _Scope, name: str) -> str:
    if name not in scope:
        raise BuildError(f"the model never defines '{printable(name)}'")
    return scope[name]


def _return(scope: _Scope, names: Iterable[str]) -> str:
    return f"return {', '.join(_use(scope, name) for name in names)}"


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
