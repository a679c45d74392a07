"""Calls of what is given as a proto: a function, or a whole model in `mk.inline`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    ValueInfoProto,
    helper,
)

from modelkit.builder.calls.append import as_slot, dtype_beside
from modelkit.builder.calls.arguments import function_attribute, split_notes, written_attribute
from modelkit.builder.calls.dispatch import add_proto
from modelkit.builder.calls.guards import known_ranges
from modelkit.builder.handles import find_draft
from modelkit.builder.operators import as_data, as_eager, eager_domains, one_or_tuple
from modelkit.builder.value import Value
from modelkit.errors import BuildError, BuildTypeError, BuildValueError, did_you_mean, printable
from modelkit.graph import edit
from modelkit.graph.draft import TRACING, Draft
from modelkit.graph.edit import note_node
from modelkit.graph.functions import fits_opset, invalidate_within
from modelkit.graph.inference import infer, infer_new, require_sound, with_declared
from modelkit.graph.journal import users_origin
from modelkit.graph.nodes import Block, Change, Node, Output, Slot
from modelkit.graph.queries import shape_of
from modelkit.graph.read import Reader
from modelkit.infer import facts
from modelkit.infer.facts import Fact, clash, map_sizes, merge, sizes_in
from modelkit.model import Model, ModelLike, as_model, at_version, origins_of
from modelkit.ops.traits import traits_of
from modelkit.protos.damage import with_escapes
from modelkit.protos.elements import DTYPES
from modelkit.protos.functions import FunctionKey, callee_key, function_key, function_table
from modelkit.protos.metadata import Range, read_ranges
from modelkit.protos.nodes import describe_node
from modelkit.protos.tensors import tensor_type
from modelkit.protos.types import Size, TensorType, Type, type_of
from modelkit.protos.versions import ML, canonical_domain, opsets_of, required_ir_version
from modelkit.protos.walk import all_nodes, bodies, copy_of, initializers, sorted_nodes
from modelkit.protos.weights import read

# Calls of functions that are given as protos.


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
        if known is None or _is_written_as(known, definition, draft):
            break
        definition.name = f"{base}_{number}"
    return definition.name


def _is_written_as(known: FunctionProto, definition: FunctionProto, draft: Draft) -> bool:
    """A new definition gets the graph's opsets when it is written."""
    imports = {} if definition.opset_import else opsets_of(known.opset_import)
    if imports and imports.items() <= draft.domains.current().items():
        (known := copy_of(known)).ClearField("opset_import")
    return known.SerializeToString() == definition.SerializeToString()


# `mk.inline`: another model as part of a graph.


def inline(model: ModelLike | FunctionProto, /, *inputs: Any, **named_inputs: Any) -> Any:
    """Apply another model to values of a graph, and return its output, or a tuple of them.

    The model is converted to the graph's opset, and its names are prefixed by its graph's name.
    Inlining it twice stores its weights once. Given arrays alone, the model is simply run.

    Args:
        model: A `Model`, an `onnx.ModelProto` or a path. The ranges that it assumes for its sizes
            pass to the graph. Or a `FunctionProto`, whose attributes go by keyword.
        *inputs: Its inputs, in order. One that has a default may be left out, or be None.
        **named_inputs: Its inputs, by name.

    Returns:
        The model's output, or a tuple if it has several.

    Raises:
        BuildError: An input is missing or has the wrong type, the model has a fixed size where the
            operand has a free one, or it cannot be converted.

    Example:
        >>> relu = mk.parse("relu (float[N] x) => (float[N] y) { y = Relu(x) }")
        >>> mk.trace(lambda a: mk.inline(relu, a) + 1, mk.float32[3]).outputs
        {'output': float[3]}
    """
    if isinstance(model, FunctionProto):
        model, given = ProtoFunction(model).applied(inputs, named_inputs)
        model = model.inline_functions()
    else:
        model = as_model(model)
        given = _by_input_name(model, inputs, named_inputs)
    draft = find_draft(given.values())
    if draft is None and any(
        traits_of(n.domain, n.op_type).random for n in all_nodes(model.bundle.proto)
    ):
        draft = TRACING.get()  # Running it now would freeze one draw into the traced graph.
    if draft is None:
        results = [as_eager(result) for result in model.run(given).values()]
    else:
        results = list(map(Value, draft.journal.attempt(_inline, draft, model, given)))
    return results[0] if len(results) == 1 else tuple(results)


def _by_input_name(model: Model, inputs: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    names = model.inputs
    graph = model.bundle.proto.graph
    takes = printable(f"model '{graph.name}' takes ({', '.join(names)})")
    if len(inputs) > len(names):
        raise BuildTypeError(f"{takes}, not {len(inputs)} inputs")
    given = dict(zip(names, inputs, strict=False))
    for name in named:
        if name not in names or name in given:
            fault = "twice" if name in given else f"at all{did_you_mean(name, names)}"
            raise BuildTypeError(f"{takes}, so it cannot be given {printable(name)} {fault}")
    given = {name: value for name, value in (given | dict(named)).items() if value is not None}
    defaults = initializers(graph)
    missing = [name for name in names if name not in given and name not in defaults]
    if missing:
        raise BuildTypeError(f"{takes}, but {printable(', '.join(missing))} is missing")
    return given


def _inline(draft: Draft, model: Model, given: Mapping[str, Any]) -> list[Slot]:
    if model.opsets.get("", draft.opset) != draft.opset:
        model = model.with_opset(draft.opset)
    here, there = draft.domains.current().get(ML), model.opsets.get(ML)
    if here and there and (there < here or (there > here and ML in draft.domains.pinned)):
        model = at_version(model, ML, here)
    return _Inlining(draft, model.sort_nodes() if model.bundle.proto.functions else model).apply(
        given
    )


class _Inlining:
    def __init__(self, draft: Draft, model: Model) -> None:
        self._draft, self._model = draft, model
        self._proto = copy_of(model.bundle.proto)
        self._origins = origins_of(model).table
        self._prefix = f"{self._proto.graph.name}/"
        self._slots: dict[str, Slot | None] = {"": None}
        self._sizes: dict[str, Size] = {}
        """What each named dimension of the model's inputs is here."""

    def apply(self, given: Mapping[str, Any]) -> list[Slot]:
        draft, graph = self._draft, self._proto.graph
        draft.constants.weights.update(self._model.bundle.weights)
        draft.edits.is_retyped = draft.needs_checker = True
        types = self._model.inputs
        for name, operand in given.items():
            self._slots[name] = self._connect(name, types[name], operand)
        self._take_assumptions()
        self._take_functions()
        for name, tensor in initializers(graph).items():
            if name not in self._slots:
                self._slots[name] = self._constant(tensor, name)
        reader = Reader(draft.block, lambda _: None, self._name, self._origins, slots=self._slots)
        labels = {value.name: value for value in (*graph.value_info, *graph.output)}
        for proto in sorted_nodes(graph.node):
            is_constant = callee_key(proto) == ("", "Constant", "") and len(proto.output) == 1
            if is_constant and proto.attribute and proto.attribute[0].HasField("t"):
                self._slots[proto.output[0]] = self._constant(proto.attribute[0].t, proto.output[0])
            else:
                self._settle(reader.nodes([proto])[0], proto, labels)
        return [reader.require(value.name) for value in graph.output]

    def _connect(self, name: str, wanted: Type, operand: Any) -> Slot:
        dtype = DTYPES.get(wanted.element) if isinstance(wanted, TensorType) else None
        slot = as_slot(self._draft, operand, dtype)
        actual, known = slot.fact.type, known_ranges(self._draft)
        takes = printable(f"input {name} of model '{self._proto.graph.name}' is {wanted}")
        if merge(wanted, actual) is None:
            raise BuildTypeError(f"{takes}, so it cannot be given {actual}")
        for formal, size in zip(sizes_in(wanted), sizes_in(actual), strict=False):
            if isinstance(formal, str) and size is not None:
                earlier = self._sizes.setdefault(formal, size)
                if clash(earlier, size):
                    raise BuildTypeError(f"{takes}, but {formal} is both {earlier} and {size} here")
            elif (
                isinstance(size, str)
                and formal is not None
                and not facts.compare(size, "==", formal, known)
            ):
                raise BuildTypeError(
                    f"{takes}, so it cannot be given {actual}: {size} need not be {formal}",
                    hint="free the model's size first, by mk.with_batch or its with_inputs",
                )
        if not isinstance(wanted, TensorType):
            return slot
        # What is not known of the operand is guarded.
        fixed = map_sizes(wanted, lambda size: size if isinstance(size, int) else None)
        has_numbers = any(isinstance(size, int) for size in sizes_in(wanted))
        return (
            Value(slot).typed(fixed)._slot
            if has_numbers and None in (shape_of(slot) or [None])
            else slot
        )

    def _take_assumptions(self) -> None:
        """The graph assumes of its inputs' sizes what the model does. Its guards check the rest."""
        draft = self._draft
        for formal, bounds in read_ranges(self._proto).items():
            size = self._sizes.get(formal)
            if facts.is_within(size, bounds, draft.assumed):
                continue
            needs = printable(f"model '{self._proto.graph.name}' assumes that {formal} is {bounds}")
            both = bounds.overlap(draft.assumed.get(str(size), Range()))
            if isinstance(size, int) or both is None:
                raise BuildValueError(f"{needs}, which {size} is not")
            if size in draft.size_sources and draft.block is draft.root and not draft.parent:
                draft.journal.put(draft.assumed, size, both)

    def _take_functions(self) -> None:
        """Add the model's functions, under new names where the graph has others of theirs."""
        names: dict[FunctionKey, str] = {}
        for key, function in function_table(self._proto.functions).items():
            self._prepare(function, opsets_of(function.opset_import), names)
            function.ClearField("value_info")
            function.ClearField("opset_import")  # `build` writes the graph's own.
            names[key] = register(self._draft, function)
            own = (item for item in self._origins.items() if item[0][:1] == (key,))
            self._draft.add_origins({(function_key(function), *s[1:]): o for s, o in own})
        self._prepare(self._proto.graph, self._model.opsets, names)

    def _prepare(
        self,
        root: GraphProto | FunctionProto,
        opsets: Mapping[str, int],
        function_names: Mapping[FunctionKey, str],
    ) -> None:
        adopt_calls(self._draft, root, opsets, function_names)
        for node in all_nodes(root):
            node.ClearField("device_configurations")  # They name devices of the other model.
        for body in bodies(root):
            if body is not root and isinstance(body, GraphProto) and not body.name:
                body.name = "body"  # onnx wants one.

    def _share_weights(self, body: Block) -> None:
        """Turn a subgraph's large initializers into captures, so that they are stored once."""
        for name, slot in body.loaded.items():
            is_own = slot.block is body and slot not in body.inputs
            if is_own and isinstance(slot.tensor, TensorProto) and slot.tensor.external_data:
                shared = self._constant(slot.tensor, name)
                for output in [use for use in slot.uses if isinstance(use, Output)]:
                    edit.set_output(output, shared)
                edit.move_uses(slot, shared)

    def _name(self, slot: Slot, name: str) -> None:
        is_own = slot.block is self._draft.block
        self._draft.names.suggest(slot, self._prefix + name.lstrip("/") if is_own else name)

    def _settle(self, node: Node, proto: NodeProto, labels: Mapping[str, ValueInfoProto]) -> None:
        """Name and infer a node. What its model declares counts where inference knows nothing."""
        draft = self._draft
        node.origin, node.is_settled = node.origin or users_origin(), False
        if proto.name:  # onnxruntime refuses two nodes of one name.
            name = draft.names.prefix + self._prefix + with_escapes(proto.name).lstrip("/")
            edit.set_name(node, draft.names.reserve(name))
        for block in [block for body in node.bodies for block in body.all_blocks()]:
            self._share_weights(block)
        facts, faults = infer(node)
        for fault in faults:
            reason = fault.of_call(node.op_type)
            raise BuildError(f"{describe_node(proto)} of the inlined model: {reason}")
        invalidate_within(node, Change.SIZES)
        for name, slot, fact in zip(proto.output, node.outputs, facts, strict=True):
            if slot:
                slot.label = labels.get(name)
                slot.fact = with_declared(slot, fact, Change.NONE)
                if slot.fact != fact:
                    draft.declare(slot, slot.fact.type)

    def _constant(self, tensor: TensorProto | SparseTensorProto, name: str) -> Slot:
        draft, name = self._draft, self._prefix + name.lstrip("/")
        if isinstance(tensor, TensorProto):
            return draft.constant(read(tensor, self._model.bundle.weights), name)
        key = tensor.SerializeToString()
        if key not in draft.pooled:
            draft.journal.put(draft.pooled, key, draft.stored(tensor, Fact(tensor_type(tensor))))
            draft.names.suggest(draft.pooled[key], name)
        return draft.pooled[key]
