"""`to_python`: builder source that makes a model."""

from __future__ import annotations

import builtins
import keyword
import os
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    ValueInfoProto,
)

from modelkit.errors import BuildError, printable
from modelkit.export.python_limits import TRACED, buildable, left_out_of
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
from modelkit.infer.flow import NOTHING, Facts, Findings, subgraph_places
from modelkit.infer.graph import model_flow
from modelkit.infer.shapes import shapeless
from modelkit.model import Model, ModelLike, as_model
from modelkit.protos.attributes import FIELDS, ITEM_KINDS, KIND_NAMES, attribute_value
from modelkit.protos.elements import Array
from modelkit.protos.functions import FunctionKey, callee_key, function_table
from modelkit.protos.names import Names
from modelkit.protos.schemas import canonical_domain, find_operator
from modelkit.protos.traits import Outputs, traits_of
from modelkit.protos.types import UNKNOWN, Type, from_proto
from modelkit.protos.walk import (
    Body,
    all_nodes,
    all_tensors,
    captured_names,
    copy_of,
    initializers,
    node_order,
    used_names,
)
from modelkit.protos.weights import embed
from modelkit.storage.atomic import writing
from modelkit.text import to_text

_RESERVED = {"np", "mk", "op", "onnx", "g", "weights", "build", "Path", "b64decode", "_"}
_LONGEST_NAME = 40
_CALL_KEYWORDS = {"domain", "types", "version", "name", "doc", "op_type", "inputs", "outputs"}

_Scope = ChainMap[str, str]
"""Python's name for each of the model's values."""


def to_python(model: ModelLike, *, weights: str | os.PathLike[str] | None = None) -> str:
    """Write a model as Python source that uses the builder.

    The source's `build()` returns a model with the same signature, metadata and results.
    Intermediate values become Python variables, so their names are not kept, and their types only
    where inference would not find them. Anything else that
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
    source, arrays = write_source(as_model(model), weights and Path(weights).name)
    if weights and arrays:
        write_arrays(Path(weights), arrays)
    return source


def write_source(model: Model, weights: str | None) -> tuple[str, dict[str, Array]]:
    """The source, and the arrays that it will look for in the file of this name."""
    writer = _Writer(buildable(model), weights is not None)
    body, arrays = "\n".join(writer.module()), writer.tensors.filed
    return _preamble(
        body, weights if arrays else None, left_out_of(model.bundle.proto)
    ) + body, arrays


def write_arrays(file: Path, arrays: dict[str, Any], like: Path | None = None) -> None:
    with writing(file, like) as stream:
        np.savez(stream, **arrays)


def _preamble(body: str, weights: str | None, left_out: list[str]) -> str:
    groups: list[dict[str, object]] = [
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
        self._model, self._graph = model, model.bundle.proto.graph
        self._flow = model_flow(model.bundle.proto)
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

    _declares = False

    def module(self) -> Iterator[str]:
        proto = self._model.bundle.proto
        for key, function in function_table(proto.functions).items():
            yield from self._function(key, function)
        graph, scope = self._graph, _Scope()
        opsets = self._model.opsets
        opset = plain_source(opsets[""] if list(opsets) == [""] else opsets)
        doc = [f"doc={quoted(graph.doc_string)}"] if graph.doc_string else []
        lines: list[str] = []
        stored = initializers(graph)
        declared = {value.name: value.type for value in graph.input}
        for name in self._model.inputs:
            default = [f"default={self.tensors.source(stored.pop(name))}"] if name in stored else []
            arguments = [quoted(name), declared_source(declared[name]), *default]
            lines += call_lines(f"{self._define(scope, name)} = g.input", arguments)
        for name, tensor in stored.items():
            arguments = [quoted(name), self.tensors.source(tensor)]
            lines += call_lines(f"{self._define(scope, name)} = g.initializer", arguments)
        lines += ["", *self._nodes(graph, scope, self._flow.graph(graph, {})), ""]
        for value in graph.output:
            type = [] if from_proto(value.type) is UNKNOWN else [declared_source(value.type)]
            lines += call_lines("g.output", [quoted(value.name), _use(scope, value.name), *type])
        header = {"doc": proto.doc_string, "metadata": self._model.metadata}
        lines += call_lines(
            "return g.build", [f"{k}={plain_source(v)}" for k, v in header.items() if v]
        )
        # The model has each node that it needs, so a declaration must add no guard.
        options = [f"opset={opset}", *doc, *["guards=False"] * self._declares]
        start = call_lines("g = mk.Graph", [quoted(graph.name or "main"), *options])
        yield from ["def build():", *indented([*start, *lines]), ""]

    def _function(self, key: FunctionKey, function: FunctionProto) -> Iterator[str]:
        scope, name = _Scope(), self._identifier(function.name, lower=False)
        inputs = [self._define(scope, value) for value in function.input]
        self._defaults = dict.fromkeys(_attributes(function), "None")
        self._defaults |= {a.name: self._value(a) for a in function.attribute_proto if a.name}
        keywords = [f"{self._parameters[k]}={default}" for k, default in self._defaults.items()]
        omitted = self._omitted.get(key, len(inputs))
        parameters = [*inputs[:omitted], *(f"{value}=None" for value in inputs[omitted:])]
        parameters += ["*", *keywords] if keywords else []
        first = inputs[0] if omitted else f"next(x for x in [{', '.join(inputs)}] if x is not None)"
        found = self._flow.function(key, function, dict.fromkeys(function.input, NOTHING))
        body = [
            f"g = {first}.graph",
            *self._nodes(function, scope, found),
            _return(scope, function.output),
        ]
        if not any("g." in line for line in body[1:]):
            del body[0]
        self._functions[key] = name, function, self._defaults
        yield f"@mk.function(domain={quoted(function.domain)}, name={quoted(function.name)})"
        yield from [*call_lines(f"def {name}", parameters, ":"), *indented(body), "", ""]

    def _nodes(self, body: Body, scope: _Scope, found: Findings) -> Iterator[str]:
        outputs = body.output if isinstance(body, GraphProto) else ()
        types = {value.name: from_proto(value.type) for value in (*body.value_info, *outputs)}
        nodes, declared = list(body.node), set(types)
        if body is self._graph:  # `g.output` is soon enough for an output that nothing reads.
            read = {name for node in nodes for name in used_names(node)}
            declared -= {value.name for value in outputs} - read
        for position in node_order(nodes):
            node, place = nodes[position], ("node", position)
            if any(node.output):
                inner = {
                    name: found.inner.get(place + path) for name, path, _ in subgraph_places(node)
                }
                yield from self._node(node, scope, types, found.facts, inner)
                if not declared.isdisjoint(node.output):
                    yield from self._declarations(node, scope, found.facts)

    def _declarations(self, node: NodeProto, scope: _Scope, facts: Facts) -> Iterator[str]:
        """The declared types of a node's outputs, where they say more than inference finds."""
        domain = canonical_domain(node.domain)
        if domain in NAMESPACES or callee_key(node) in self._functions:  # Others take `types=`.
            for name, own in zip(node.output, self._flow.node(node, facts).outputs, strict=False):
                if name and _type(facts, name) not in (own.type, UNKNOWN):
                    yield self._declaration(scope[name], _type(facts, name))

    def _declaration(self, variable: str, type: Type) -> str:
        self._declares = True
        return f"{variable}.typed({type_source(type)})"

    def _node(
        self,
        node: NodeProto,
        scope: _Scope,
        types: dict[str, Type],
        facts: Facts,
        inner: dict[str, Findings | None],
    ) -> Iterator[str]:
        domain, outputs = canonical_domain(node.domain), list(node.output)
        inputs = [_use(scope, name) if name else "None" for name in node.input]
        operator = find_operator(domain, node.op_type, self._model.opsets.get(domain, 1))
        local = self._functions.get(callee_key(node))
        is_traced = operator and operator.name in TRACED and str(operator) != "Scan-8"
        attributes = {}
        for attribute in node.attribute:
            if attribute.HasField("g") and is_traced:
                attributes[attribute.name] = self._identifier(attribute.name)
                found = inner.get(attribute.name) or Findings({})
                yield from self._subgraph(
                    attributes[attribute.name], attribute.g, scope, node, found
                )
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
            given = (types.get(name) or _type(facts, name) for name in outputs)
            listed = ", ".join(
                type_source(t) if name else "None" for name, t in zip(outputs, given, strict=True)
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
        self, name: str, graph: GraphProto, outer: _Scope, node: NodeProto, found: Findings
    ) -> Iterator[str]:
        scope, stored = outer.new_child(), initializers(graph)
        passed = {"If": 0, "Loop": max(len(node.input), 2)}.get(node.op_type, len(node.input))
        if len(graph.input) == passed:  # What the node passes in overrides any default.
            stored = {k: v for k, v in stored.items() if all(k != x.name for x in graph.input)}
        inputs = [
            self._define(scope, value.name) for value in graph.input if value.name not in stored
        ]
        lines = [
            self._declaration(scope[value.name], type)
            for value in graph.input
            if value.name not in stored and (type := _input_type(node, value, found.facts))
        ]
        for key, tensor in stored.items():
            lines += call_lines(
                f"{self._define(scope, key)} = g.constant", [self.tensors.source(tensor)]
            )
        lines += [
            *self._nodes(graph, scope, found),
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


def _type(facts: Facts, name: str) -> Type:
    return (facts.get(name) or NOTHING).type


def _input_type(node: NodeProto, value: ValueInfoProto, facts: Facts) -> Type | None:
    """What a body declares of an input, if the node passes in something of no known rank."""
    inferred, declared = _type(facts, value.name), from_proto(value.type)
    if inferred != shapeless(declared) or declared is UNKNOWN:
        return None
    return inferred if node.op_type == "Loop" else declared  # A Loop's state may change shape.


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
