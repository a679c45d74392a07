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
    IR_VERSION,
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
from modelkit.export.python_syntax import (
    TensorWriter,
    call_lines,
    can_be_traced,
    declared_source,
    element_source,
    has_denotations,
    has_lone_integer,
    has_python_bodies,
    has_python_functions,
    indented,
    keyword_arguments,
    notes_source,
    plain_source,
    quoted,
    require_buildable,
    text_source,
    type_source,
)
from modelkit.graph.domains import NAMESPACES
from modelkit.graph.functions import fits_opset
from modelkit.infer.check import model_flow
from modelkit.infer.flow import NOTHING, Facts, Findings, subgraph_places
from modelkit.model import Model, ModelLike, as_model
from modelkit.ops.schemas import find_operator
from modelkit.ops.traits import Outputs, traits_of
from modelkit.passes.inline import with_common_opsets
from modelkit.protos.damage import with_escapes
from modelkit.protos.elements import Array
from modelkit.protos.functions import (
    FunctionKey,
    called_functions,
    callee_key,
    function_key,
    function_table,
)
from modelkit.protos.metadata import has_notes
from modelkit.protos.nodes import FIELDS, ITEM_KINDS, KIND_NAMES, attribute_value
from modelkit.protos.origins import first_output
from modelkit.protos.types import UNKNOWN, Type, from_proto
from modelkit.protos.versions import DEFAULT_OPSET, canonical_domain, required_ir_version
from modelkit.protos.walk import (
    Body,
    Names,
    all_nodes,
    all_tensors,
    captured_names,
    copy_of,
    given_names,
    initializers,
    node_order,
    rename_captures,
    used_names,
)
from modelkit.protos.weights import embed
from modelkit.storage.atomic import writing
from modelkit.storage.files import as_path
from modelkit.text import to_text

_RESERVED = {"np", "mk", "op", "onnx", "g", "weights", "build", "Path", "b64decode", "_"}
_LONGEST_NAME = 40
_CALL_KEYWORDS = {"domain", "types", "version", "op_type", "inputs", "outputs"}
_CALL_KEYWORDS |= {"name", "doc", "metadata"}

_Stored = TensorProto | SparseTensorProto
_Scope = ChainMap[str, str]
"""Python's name for each of the model's values."""


def to_python(model: ModelLike, *, weights: str | os.PathLike[str] | None = None) -> str:
    """Write a model as Python source that uses the builder.

    The source's `build()` returns the same model, but for the names of inner values, which become
    Python variables, and for types that inference makes more exact. A body or a function that
    tracing would not give back as it is goes into the source as ONNX text.

    Args:
        model: A `Model`, an `onnx.ModelProto` or a path.
        weights: A `.npz` file to write, for tensors of more than 64 elements. The source looks
            for it in its own folder. By default they are written into the source.

    Returns:
        The source of a module.

    Raises:
        BuildError: The model has training information or device configurations, lists an output
            twice, or uses a value that it never defines.

    Example:
        >>> model = mk.parse("g (float[N] x) => (float[N] y) { y = Relu(x) }")
        >>> module = {}
        >>> exec(mk.to_python(model), module)
        >>> module["build"]()
        <Model 'g' ('x': float[N]) => ('y': float[N])>
    """
    file = None if weights is None else as_path(weights)
    source, arrays = write_source(as_model(model), file.name if file else None)
    if file and arrays:
        write_arrays(file, arrays)
    return source


def write_source(model: Model, weights: str | None) -> tuple[str, dict[str, Array]]:
    """The source, and the arrays that it will look for in the file of this name."""
    proto = model.bundle.proto
    require_buildable(proto)
    if not all(fits_opset(f, model.opsets.get("", DEFAULT_OPSET)) for f in proto.functions):
        model = with_common_opsets(model)
    writer = _Writer(model, weights is not None)
    body, arrays = "\n".join(writer.module()), writer.tensors.filed
    return _preamble(body, weights if arrays else None) + body, arrays


def write_arrays(file: Path, arrays: dict[str, Any], like: Path | None = None) -> None:
    with writing(file, like) as stream:
        np.savez(stream, **arrays)


def _preamble(body: str, weights: str | None) -> str:
    groups: list[dict[str, object]] = [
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
        self._model, self._proto = model, model.bundle.proto
        self._flow = model_flow(self._proto)
        self._flow.tries_dead_branches = True
        self._names = Names({*_RESERVED, *keyword.kwlist, *dir(builtins)})
        self._are_traced = has_python_functions(self._proto)
        self._functions: dict[FunctionKey, tuple[str, FunctionProto]] = {}
        """Python's name for each function, and its proto."""
        attributes = (name for each in self._proto.functions for name in _attributes(each))
        self._are_traced &= all(self._names.fresh(name) == name for name in set(attributes))
        graph = self._proto.graph
        given = [*given_names(graph), *(value.name for value in graph.output)]
        self._model_names = Names(given)
        """The names that the source gives to values, which are shared by all bodies."""
        self._named: dict[str, str] = {}
        """Those names, by Python's."""
        self._main = _Scope()
        self._declares = self._omits_types = False

    def module(self) -> Iterator[str]:
        proto, graph = self._proto, self._proto.graph
        lines: list[str] = []
        for key, function in function_table(proto.functions).items():
            write = self._function if self._are_traced else self._function_text
            yield from write(key, function)
        if not self._are_traced:
            names = (self._functions[function_key(f)][0] for f in proto.functions)
            lines += call_lines("g.keep", [f"{name}_proto" for name in names])
        scope, stored = self._main, initializers(graph)
        declared = {value.name: value for value in graph.input}
        for name in self._model.inputs:
            default = [f"default={self._default(stored.pop(name))}"] if name in stored else []
            value = declared[name]
            arguments = [quoted(name), declared_source(value.type), *default, *notes_source(value)]
            lines += call_lines(f"{self._define(scope, name)} = g.input", arguments)
        for name, tensor in stored.items():
            lines += self._initializer(scope, name, name, tensor)
        self._named = {variable: name for name, variable in scope.items()}
        lines += ["", *self._nodes(graph, scope, self._flow.graph(graph, {})), ""]
        for value in graph.output:
            type = [] if from_proto(value.type) is UNKNOWN else [declared_source(value.type)]
            arguments = [quoted(value.name), _use(scope, value.name), *type, *notes_source(value)]
            lines += call_lines("g.output", arguments)
        end = ".infer_types(strict=False)" if self._omits_types else ""
        if 0 < proto.ir_version < required_ir_version(proto, counts_unused=False)[0]:
            lines += call_lines("proto = g.build", _header(proto), f"{end}.proto")
            lines += [f"proto.ir_version = {proto.ir_version}", "return mk.Model(proto)"]
        else:
            lines += call_lines("return g.build", _header(proto), end)
        opsets = self._model.opsets
        is_implied = list(opsets) == [""] and any(not node.domain for node in all_nodes(proto))
        opset = plain_source(opsets[""] if is_implied else opsets)
        # The model has each node that it needs, so a declaration must add no guard.
        options = [f"opset={opset}", *notes_source(graph), *["guards=False"] * self._declares]
        start = call_lines("g = mk.Graph", [quoted(graph.name or "main"), *options])
        yield from ["def build():", *indented([*start, *lines]), ""]

    def _function(self, key: FunctionKey, function: FunctionProto) -> Iterator[str]:
        scope, name = _Scope(), self._identifier(function.name, lower=False)
        inputs = [self._define(scope, value) for value in function.input]
        keywords = [*function.attribute]
        keywords += (f"{a.name}={self._value(a)}" for a in function.attribute_proto)
        found = self._flow.function(key, function, dict.fromkeys(function.input, NOTHING))
        body = [*self._nodes(function, scope, found), _return(scope, function.output)]
        if any("g." in line for line in body):
            body.insert(0, f"g = {inputs[0]}.graph")
        self._functions[key] = name, function
        header = [f"domain={quoted(function.domain)}", f"name={quoted(function.name)}"]
        yield from call_lines("@mk.function", [*header, *notes_source(function)])
        parameters = [*inputs, "*", *keywords] if keywords else inputs
        yield from [*call_lines(f"def {name}", parameters, ":"), *indented(body), "", ""]

    def _function_text(self, key: FunctionKey, function: FunctionProto) -> Iterator[str]:
        name = self._identifier(function.name, lower=False)
        while self._names.fresh(f"{name}_proto") != f"{name}_proto":
            name = self._identifier(function.name, lower=False)
        called = called_functions(function_table(self._proto.functions), all_nodes(function))
        protos = [name, *(self._functions[function_key(other)][0] for other in called)]
        self._functions[key] = name, function
        yield f"{name}_proto = mk.text.parse_function({self._text(function)})"
        yield from [*call_lines(f"{name} = mk.function", [f"{p}_proto" for p in protos]), "", ""]

    def _default(self, tensor: _Stored) -> str:
        is_noted = isinstance(tensor, TensorProto) and has_notes(tensor)
        return self.tensors.proto(tensor) if is_noted else self.tensors.source(tensor)

    def _initializer(
        self, scope: _Scope, name: str, new_name: str, tensor: _Stored, *options: str
    ) -> list[str]:
        notes = notes_source(getattr(tensor, "values", tensor))
        arguments = [quoted(new_name), self.tensors.source(tensor), *options, *notes]
        return call_lines(f"{self._define(scope, name)} = g.initializer", arguments)

    def _nodes(self, body: Body, scope: _Scope, found: Findings) -> Iterator[str]:
        outputs = body.output if isinstance(body, GraphProto) else ()
        types = {value.name: from_proto(value.type) for value in (*body.value_info, *outputs)}
        nodes, declared = list(body.node), set(types)
        read = {name for node in nodes for name in used_names(node)}
        declared -= {value.name for value in outputs} - read  # These are declared as outputs.
        typed: set[str] = set()
        for position in node_order(nodes):
            node, place = nodes[position], ("node", position)
            inner = {name: found.inner.get(place + path) for name, path, _ in subgraph_places(node)}
            yield from self._node(node, scope, types, found.facts, inner)
            for name, type in self._declarations(node, found.facts, declared).items():
                typed.add(name)
                if type:
                    self._declares = True
                    yield f"{scope[name]}.typed({type_source(type)})"
        self._omits_types |= any(value.name not in typed for value in body.value_info)
        yield from self._remarks(body, scope, read)

    def _remarks(self, body: Body, scope: _Scope, read: set[str]) -> Iterator[str]:
        """What a body says of its values, and those that it has for nothing."""
        if isinstance(body, FunctionProto):
            read |= {*body.input, *body.output}
        else:
            ports = [] if body is self._proto.graph else [*body.input, *body.output]
            for value in filter(has_notes, (*ports, *body.value_info)):
                if value.name in scope:
                    yield from self._naming(scope, value.name, *notes_source(value))
            for value in body.value_info:
                if has_denotations(value.type) and value.name in scope:
                    self._declares = True
                    yield f"{scope[value.name]}.typed({declared_source(value.type)})"
            for note in body.quantization_annotation:
                roles = {e.key: _use(scope, e.value) for e in note.quant_parameter_tensor_names}
                arguments = [_use(scope, note.tensor_name), *keyword_arguments(roles)]
                yield from call_lines("g.annotate", arguments)
            read |= {value.name for value in (*body.input, *body.output)}
        unused = [name for name in given_names(body) if name not in read]
        unused += (first_output(node) for node in body.node if read.isdisjoint(node.output))
        if unused:
            yield from call_lines("g.keep", [scope[name] for name in unused])

    def _naming(self, scope: _Scope, name: str, *notes: str) -> Iterator[str]:
        """Give a value a name in the model, which is its own unless another body has taken that."""
        variable = _use(scope, name)
        if is_new := variable not in self._named:
            is_output = variable == self._main.get(name) and name in self._model.outputs
            self._named[variable] = name if is_output else self._model_names.fresh(name)
        if is_new or notes:
            yield from call_lines(f"{variable}.named", [quoted(self._named[variable]), *notes])

    def _declarations(
        self, node: NodeProto, facts: Facts, declared: set[str]
    ) -> dict[str, Type | None]:
        """The declared types that say more than inference finds. None where the call gives it."""
        if declared.isdisjoint(node.output):
            return {}
        if (
            canonical_domain(node.domain) not in NAMESPACES
            and callee_key(node) not in self._functions
        ):
            return dict.fromkeys(node.output)
        pairs = zip(node.output, self._flow.node(node, facts).outputs, strict=False)
        return {
            name: _type(facts, name)
            for name, own in pairs
            if name and _type(facts, name) not in (own.type, UNKNOWN)
        }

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
        opset = self._model.opsets.get("", 0)
        is_traced = has_python_bodies(node, opset) and can_be_traced(node, opset, facts, inner)
        attributes = {}
        for attribute in map(copy_of, node.attribute) if inner else node.attribute:
            if attribute.HasField("g") and is_traced:
                graph, function = attribute.g, self._identifier(attribute.name)
                found = inner.get(attribute.name) or Findings({})
                yield from self._subgraph(function, graph, scope, found)
                arguments = [function, quoted(graph.name), *_ports(graph), *notes_source(graph)]
                attributes[attribute.name] = f"mk.subgraph({', '.join(arguments)})"
                continue
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                captured = captured_names(graph)  # A graph proto finds them by name.
                for name in captured:
                    yield from self._naming(scope, name)
                rename_captures(graph, {name: self._named[scope[name]] for name in captured})
            attributes[attribute.name] = self._value(attribute, bool(operator and not local))
        notes = {"name": quoted(with_escapes(node.name))} if node.name else {}
        notes |= dict(note.split("=", 1) for note in notes_source(node))
        edits = {}
        if local:
            callee, function_proto = local
            outputs += [""] * (len(function_proto.output) - len(outputs))
            own = [*_attributes(function_proto), *function_proto.input]
            edits = {key: notes.pop(key) for key in own if key in notes}
            keywords = keyword_arguments({k: v for k, v in attributes.items() if k in own})
            if not any(node.input):  # With no value to find the graph by, it would simply run.
                callee, inputs = "g.op.custom", [quoted(node.op_type), f"domain={quoted(domain)}"]
        elif operator and domain in NAMESPACES:
            callee = f"{'op' if any(node.input) else 'g.op'}.{NAMESPACES[domain]}{operator.name}"
            keywords = keyword_arguments(attributes)
            has_parts = traits_of(domain, operator.name).outputs is Outputs.PARTS
            if not all(outputs) and not operator.outputs[-1].variadic:
                pairs = zip(operator.outputs, outputs, strict=False)
                keywords.append(f"outputs={plain_source([f.name for f, name in pairs if name])}")
                outputs = list(filter(None, outputs))
            elif has_parts or len(outputs) > max(1, operator.min_outputs):
                keywords.append(f"outputs={len(outputs)}")
        else:
            callee, inputs = "g.op.custom", [quoted(node.op_type), *inputs]
            given = (types.get(name) or _type(facts, name) for name in outputs)
            listed = ", ".join(
                type_source(t) if name else "None" for name, t in zip(outputs, given, strict=True)
            )
            keywords = [f"domain={quoted(domain)}", f"types=[{listed}]"]
            keywords += keyword_arguments(_clear_of_call_keywords(node.attribute, attributes))
        targets = ", ".join(self._define(scope, name) if name else "_" for name in outputs)
        yield from call_lines(f"{targets} = {callee}", inputs + keywords + keyword_arguments(notes))
        # A call drops the gaps at the end of its inputs, and makes vectors of some scalars.
        is_tidied = node.input[-1:] == [""] or has_lone_integer(node, opset, facts)
        if operator and is_tidied and scope is self._main:
            edits["inputs"] = f"[{', '.join(inputs)}]"
        for key, note in edits.items():
            yield f"{scope[first_output(node)]}.producer.{key} = {note}"

    def _subgraph(
        self, name: str, graph: GraphProto, outer: _Scope, found: Findings
    ) -> Iterator[str]:
        scope = outer.new_child()
        inputs = [self._define(scope, value.name) for value in graph.input]
        lines = []
        for key, tensor in initializers(graph).items():
            new_name = self._model_names.fresh(key)
            lines += self._initializer(scope, key, new_name, tensor, "local=True")
            self._named[scope[key]] = new_name
        lines += [
            *self._nodes(graph, scope, found),
            _return(scope, [value.name for value in graph.output]),
        ]
        yield from ["", *call_lines(f"def {name}", inputs, ":"), *indented(lines), ""]

    def _value(self, attribute: AttributeProto, is_standard: bool = False) -> str:
        if attribute.ref_attr_name:
            if not any(attribute.ref_attr_name in _attributes(f) for f in self._proto.functions):
                raise BuildError(f"the attribute {attribute.name!r} refers to that of no function")
            return attribute.ref_attr_name
        if attribute.type not in FIELDS:
            raise BuildError(f"the attribute {attribute.name!r} does not say what kind it is")
        kind = ITEM_KINDS.get(attribute.type, attribute.type)
        content = getattr(attribute, FIELDS[attribute.type])
        if is_standard and attribute.name in ("to", "dtype") and attribute.HasField("i"):
            value = element_source(attribute.i)
        elif kind in (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.STRING):
            value = plain_source(attribute_value(attribute), is_float32=True)
        elif attribute.type in ITEM_KINDS:
            value = f"[{', '.join(map(self._part, content))}]"
        else:
            value = self._part(content)
        if not attribute.doc_string and (is_standard or value != "[]"):
            return value
        value = str(attribute.i) if attribute.HasField("i") else value
        arguments = [quoted(attribute.name), value, quoted(KIND_NAMES[attribute.type])]
        doc = [f"doc={quoted(with_escapes(attribute.doc_string))}"] if attribute.doc_string else []
        return f"mk.attribute({', '.join(arguments + doc)})"

    def _part(self, part: TypeProto | GraphProto | _Stored) -> str:
        if isinstance(part, GraphProto):
            return f"mk.text.parse_graph({self._text(part)})"
        return declared_source(part) if isinstance(part, TypeProto) else self.tensors.proto(part)

    def _text(self, body: Body) -> str:
        whole = copy_of(body)
        for tensor in all_tensors(whole):
            embed(tensor, self._model.bundle.weights)
        return text_source(to_text(whole))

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


def _header(model: ModelProto) -> list[str]:
    """The arguments of `build`."""
    fields = {
        name: getattr(model, name) for name in ("producer_version", "domain", "model_version")
    }
    producer = {} if model.producer_name == "modelkit" else {"producer": model.producer_name}
    settings = producer | {name: value for name, value in fields.items() if value}
    lowest = required_ir_version(model, counts_unused=False)[0]
    if lowest < model.ir_version <= IR_VERSION or lowest == model.ir_version == 3:
        settings["ir_version"] = model.ir_version
    spelt = {
        k: plain_source(v if isinstance(v, int) else with_escapes(v)) for k, v in settings.items()
    }
    return [*notes_source(model), *keyword_arguments(spelt)]


def _attributes(function: FunctionProto) -> list[str]:
    """Those that a function declares, and any others that it refers to."""
    referred = [a.ref_attr_name for node in all_nodes(function) for a in node.attribute]
    names = [*function.attribute, *(a.name for a in function.attribute_proto), *referred]
    return list(filter(None, names))


def _type(facts: Facts, name: str) -> Type:
    return (facts.get(name) or NOTHING).type


def _ports(graph: GraphProto) -> Iterator[str]:
    """The arguments of `mk.subgraph` for the types that a body declares."""
    for role, values in (("inputs", graph.input), ("outputs", graph.output)):
        types = [
            "None" if from_proto(v.type) is UNKNOWN else declared_source(v.type) for v in values
        ]
        if set(types) - {"None"}:
            yield f"{role}=[{', '.join(types)}]"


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
