"""Calls of functions that are given as protos."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, helper

from modelkit.builder.calls.append import as_slot
from modelkit.builder.calls.attributes import function_attribute, written_attribute
from modelkit.builder.calls.dispatch import add_proto
from modelkit.builder.calls.literals import dtype_beside
from modelkit.builder.calls.notes import split_notes
from modelkit.builder.eager import as_data, as_eager, eager_domains, one_or_tuple
from modelkit.builder.handles import find_draft
from modelkit.builder.value import Value
from modelkit.errors import BuildTypeError, did_you_mean, printable
from modelkit.graph.draft import TRACING, Draft
from modelkit.graph.functions import fits_opset
from modelkit.graph.inference import infer_new, require_sound
from modelkit.graph.nodes import Slot
from modelkit.graph.notes import note_node
from modelkit.model import Model
from modelkit.protos.functions import FunctionKey, callee_key, function_key, function_table
from modelkit.protos.types import Type, type_of
from modelkit.protos.versions import canonical_domain, opsets_of, required_ir_version
from modelkit.protos.walk import all_nodes, copy_of


class ProtoFunction:
    """A function, with those that it calls. A call adds one node or, on arrays alone, runs it."""

    def __init__(self, proto: FunctionProto, called: Sequence[FunctionProto] = ()) -> None:
        for other in called:
            if not isinstance(other, FunctionProto):
                raise BuildTypeError(f"expected a FunctionProto, not {type(other).__name__}")
        self._proto = copy_of(proto)
        self._functions = [*map(copy_of, called), self._proto]
        self.__name__, self.__doc__ = proto.name, proto.doc_string
        referring = (a for node in all_nodes(proto) for a in node.attribute if a.ref_attr_name)
        self._kinds: dict[str, int | None] = dict.fromkeys(proto.attribute)
        self._kinds |= {a.name: a.type for a in proto.attribute_proto}
        self._kinds |= {a.ref_attr_name: a.type or None for a in referring}

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        notes, keywords = split_notes(keywords, {*self._kinds, *self._proto.input})
        operands, attributes = self._bind(args, keywords)
        draft = find_draft(operands) or (None if operands else TRACING.get())
        if draft is None:
            model, feeds = self.applied(args, keywords)
            return one_or_tuple(as_eager(list(model.run(feeds).values())))
        slots = draft.journal.attempt(self._add, draft, operands, attributes, notes)
        return one_or_tuple(list(map(Value, slots)))

    def applied(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Model, dict[str, Any]]:
        """A model of one call with these arguments, and its operands by the names of its inputs."""
        operands, attributes = self._bind(args, keywords)
        feeds = {
            name: x if find_draft([x]) else as_data(x, dtype_beside(x, operands))
            for name, x in zip(self._proto.input, operands, strict=False)
            if x is not None
        }
        types = {name: x.type if isinstance(x, Value) else type_of(x) for name, x in feeds.items()}
        draft = find_draft(operands)
        opsets = (draft.domains if draft else eager_domains()).pinned
        return Model(self._model(self._node(attributes), types, opsets)), feeds

    def _add(
        self, draft: Draft, operands: list[Any], attributes: dict[str, Any], notes: dict[str, Any]
    ) -> list[Slot]:
        inputs = [
            x if x is None else as_slot(draft, x, dtype_beside(x, operands)) for x in operands
        ]
        call, functions = self._node(attributes), self._functions
        references = [
            written_attribute(draft, attributes[proto.name], proto) for proto in call.attribute
        ]
        if not all(fits_opset(function, draft.opset) for function in functions):
            pairs = zip(self._proto.input, inputs, strict=False)
            types = {name: slot.fact.type for name, slot in pairs if slot}
            model = (
                Model(self._model(call, types, draft.domains.pinned)).with_opset(draft.opset).proto
            )
            [call], functions = model.graph.node, list(model.functions)
            references = []  # The new body may hold for these values alone.
        call.op_type = define(draft, functions)[callee_key(call)]
        node = add_proto(draft, Value, call, inputs, len(self._proto.output))
        require_sound(node, infer_new(node))
        if references and references != list(node.attributes):
            node.references = references
        note_node(node, **notes)
        return list(filter(None, node.outputs))

    def _bind(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The inputs in order, and the attributes."""
        names = list(self._proto.input)
        takes = printable(f"function {self._proto.name} takes ({', '.join(names)})")
        if len(args) > len(names):
            raise BuildTypeError(f"{takes}, not {len(args)} inputs; attributes go by keyword")
        operands, attributes = list(args), {}
        for key, value in keywords.items():
            if key in self._kinds:
                attributes[key] = value
            elif key in names[len(args) :]:
                operands += [None] * (names.index(key) + 1 - len(operands))
                operands[names.index(key)] = value
            else:
                hint = did_you_mean(key, [*self._kinds, *names[len(args) :]])
                raise BuildTypeError(f"{takes}, and has no attribute {key!r}{hint}")
        return operands, {key: value for key, value in attributes.items() if value is not None}

    def _node(self, attributes: Mapping[str, Any]) -> NodeProto:
        proto = self._proto
        node = NodeProto(op_type=proto.name, domain=proto.domain, overload=proto.overload or None)
        node.attribute.extend(
            function_attribute(k, v, self._kinds[k]) for k, v in attributes.items()
        )
        return node

    def _model(
        self, call: NodeProto, types: Mapping[str, Type], opsets: Mapping[str, int]
    ) -> ModelProto:
        """It has the functions' own opsets, and these where they have none."""
        proto, model = self._proto, ModelProto(functions=self._functions)
        imports = {f.domain: 1 for f in self._functions} | dict(opsets)
        for function in model.functions:
            imports |= opsets_of(function.opset_import)
        model.opset_import.extend(helper.make_opsetid(*entry) for entry in imports.items())
        for function in model.functions:
            if not function.opset_import:
                function.opset_import.extend(model.opset_import)
        model.graph.name = proto.name
        model.graph.input.extend(helper.make_value_info(k, v.proto) for k, v in types.items())
        model.graph.node.append(call)
        [node] = model.graph.node
        node.input.extend(name if name in types else "" for name in proto.input)
        for position, name in enumerate(proto.output):
            is_taken = name in proto.input or name in node.output
            node.output.append(f"{name}#{position}" if is_taken else name)
            model.graph.output.add(name=node.output[-1])
        model.ir_version = required_ir_version(model)[0]
        return model


def define(draft: Draft, functions: Sequence[FunctionProto]) -> dict[FunctionKey, str]:
    """Add functions to a graph, and give their names there: new ones where it has others."""
    names: dict[FunctionKey, str] = {}
    for key, function in function_table(map(copy_of, functions)).items():
        adopt_calls(draft, function, draft.domains.pinned | opsets_of(function.opset_import), names)
        draft.domains.require(key[0], key[1], draft.domains.pinned.get(key[0], 1))
        names[key] = register(draft, function)
    return names


def adopt_calls(
    draft: Draft,
    root: GraphProto | FunctionProto,
    opsets: Mapping[str, int],
    names: Mapping[FunctionKey, str],
) -> None:
    """Have nodes call functions by their `names` in a graph, and the graph import their domains."""
    for node in all_nodes(root):
        node.op_type = names.get(callee_key(node), node.op_type)
        if domain := canonical_domain(node.domain):
            draft.domains.require(domain, node.op_type, opsets.get(domain, 1))


def register(draft: Draft, definition: FunctionProto) -> str:
    """The name under which the graph has this very definition, adding it if it is new."""
    base = definition.name
    for number in count(1):
        known = draft.functions.get(function_key(definition))
        if known is None:
            draft.journal.put(draft.functions, function_key(definition), definition)
        if known is None or known.SerializeToString() == definition.SerializeToString():
            break
        definition.name = f"{base}_{number}"
    return definition.name
