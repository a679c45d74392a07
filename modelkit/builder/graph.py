"""`Graph`: the builder."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from onnx import GraphProto, ModelProto, SparseTensorProto, TensorProto

from modelkit.builder.adopt import by_name
from modelkit.builder.calls import apply, as_slot
from modelkit.builder.draft import Draft
from modelkit.builder.edit import Editor, NodeView
from modelkit.builder.emit import Emitter, dependency_order, value_info
from modelkit.builder.header import write_imports, write_ir_version
from modelkit.builder.literals import dtype_of
from modelkit.builder.loaded import Loaded, Output
from modelkit.builder.operators import Operators
from modelkit.builder.records import Handle, Slot
from modelkit.builder.specs import TypeLike, declaration, read_type
from modelkit.builder.value import Value
from modelkit.errors import BuildError, BuildTypeError, BuildValueError, did_you_mean, printable
from modelkit.infer.check import onnx_objection
from modelkit.infer.facts import Fact, fact_of
from modelkit.infer.shapes import merge
from modelkit.model import Model, ModelLike, as_model, from_bundle
from modelkit.protos.arrays import as_array
from modelkit.protos.elements import DTYPES, element_code
from modelkit.protos.metadata import set_metadata
from modelkit.protos.schemas import DEFAULT_OPSET
from modelkit.protos.tensors import sparse_tensor, tensor_type, to_array
from modelkit.protos.types import UNKNOWN, OptionalType, TensorType
from modelkit.protos.walk import copy_of
from modelkit.protos.weights import store, to_bundle


class Graph:
    """A model under construction. A call that fails leaves it unchanged.

    `opset` is the version of the default domain, or a dict that pins other domains too.
    """

    _outputs: list[Output]

    def __init__(
        self, name: str, *, opset: int | Mapping[str, int] = DEFAULT_OPSET, doc: str = ""
    ) -> None:
        if not isinstance(name, str) or not name:
            raise BuildValueError(f"a graph needs a name, not {name!r}")
        self._open(Draft(name, opset), _text("doc", doc))

    @classmethod
    def from_model(cls, model: ModelLike) -> Graph:
        """Go on building on an existing model. Whatever is not edited is kept exactly."""
        model = as_model(model)
        graph = cls.over(Draft(model.bundle.proto.graph.name, model.opsets))
        graph._loaded = Loaded(model.bundle, graph._draft)
        graph._outputs = list(graph._loaded.outputs)
        return graph

    @classmethod
    def over(cls, draft: Draft) -> Graph:
        """The face of a draft. Private to modelkit."""
        graph = cls.__new__(cls)
        graph._open(draft, "")
        return graph

    @property
    def name(self) -> str:
        return self._draft.root.name

    @property
    def opset(self) -> int:
        return self._draft.opset

    @property
    def inputs(self) -> dict[str, Value]:
        return {slot.name: Value(slot) for slot in self._draft.root.inputs}

    @property
    def outputs(self) -> dict[str, Value]:
        return {slot.name: Value(slot) for slot, _ in self._outputs}

    def input(self, name: str, type: TypeLike, *, default: Any = None) -> Value:
        """Add an input. With a `default`, a run may leave it out."""
        self._require_main_graph("an input")
        fact, stored = Fact(read_type(type)), None
        if default is not None:
            dtype = fact.type.dtype if isinstance(fact.type, TensorType) else None
            stored = self._stored(default, None if hasattr(default, "dtype") else dtype)
            if merge(fact.type, stored.fact.type) is None:
                raise BuildTypeError(
                    f"the default of input {name!r} is {stored.fact.type}, not {fact.type}"
                )
        slot = self._draft.add_input(name, fact)
        slot.info, slot.tensor = declaration(type), stored.tensor if stored else None
        return Value(slot)

    def initializer(self, name: str, value: Any) -> Value:
        """Add a named constant, from an array, a tensor proto, or a sparse proto or array.

        A writeable array is copied; a read-only array or a memory map is not.
        """
        slot = self._stored(value, None)
        self._draft.names.assign(slot, name)
        return Value(slot)

    def constant(self, value: Any, dtype: Any = None) -> Value:
        """A constant. Those that are equal bit for bit are stored once."""
        if isinstance(value, TensorProto):
            value = to_array(value)
        if dtype is not None and not isinstance(value, Handle):
            value = as_array(value, dtype)
        target = None if dtype is None else DTYPES[element_code(dtype)]
        return Value(self._draft.journal.attempt(as_slot, self._draft, value, target))

    def output(self, name: str, value: Any, type: TypeLike | None = None) -> Graph:
        """Make `value` an output. `type` adds to the inferred type, and must agree with it."""
        self._require_main_graph("an output")
        self._draft.journal.attempt(self._add_output, name, value, type)
        return self

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Prefix the names generated inside a `with` block by `name/`."""
        names, outer = self._draft.names, self._draft.names.prefix
        names.prefix = f"{outer}{name}/"
        try:
            yield
        finally:
            names.prefix = outer

    def value(self, name: str) -> Value:
        """Any value by name."""
        return Value(by_name(self._draft, name))

    def nodes(self, op_type: str | None = None) -> list[NodeView]:
        """The nodes of the main graph, or those of one operator. Replaced nodes are left out."""
        nodes = self._draft.root.nodes
        if self._editor.has_edited:
            live = self._emitter().live
            nodes = [node for node in nodes if node in live or not node.is_attached]
        return [NodeView(node) for node in nodes if op_type in (None, node.op_type)]

    def replace(self, old: Value | str, new: Any) -> Graph:
        """Make everything that reads `old` read `new`, which may itself be computed from `old`.

        If `old` is an output, `new` takes over its name. The type must stay the same.
        """
        self._require_main_graph("a replacement")
        self._draft.journal.attempt(self._replace, self._slot(old), new)
        return self

    def drop_input(self, value: Value | str) -> Graph:
        """Remove an input. One with a default becomes a constant; any other must be unused."""
        slot, inputs = self._slot(value), self._draft.root.inputs
        if slot not in inputs:
            raise BuildValueError(_explain_absent(slot, "an input", self.inputs))
        if slot.tensor is None and self._is_needed(slot):
            raise BuildError(f"input {slot.name!r} is still in use; replace it before dropping it")
        inputs.remove(slot)
        sources = self._draft.size_sources
        self._draft.size_sources = {k: v for k, v in sources.items() if v[0] is not slot}
        if slot.tensor is None:
            del self._draft.names.slots[slot.name]
        return self

    def drop_output(self, value: Value | str) -> Graph:
        """Remove an output. Its name is then free for another."""
        slot = self._slot(value)
        if slot.name not in self.outputs:
            raise BuildValueError(_explain_absent(slot, "an output", self.outputs))
        self._outputs = [output for output in self._outputs if output[0] is not slot]
        slot.is_generated = slot.node is not None
        return self

    def build(
        self,
        *,
        doc: str = "",
        metadata: Mapping[str, str] | None = None,
        producer: str | None = None,
        ir_version: int | None = None,
    ) -> Model:
        """The checked model, without dead nodes, at the lowest IR version that serves it.

        `producer` is `modelkit` for a new model. The graph can be built again after more work.
        """
        self._require_main_graph("build")
        if not self._outputs and not self._loaded:
            raise BuildError(
                f"graph {self.name!r} has no outputs; add one with g.output(name, value)"
            )
        loaded = self._loaded
        proto = loaded.shell() if loaded else self._new_shell()
        emitter = self._write_graph(proto.graph)
        if loaded:
            loaded.restore_notes(proto)
        if doc:
            proto.doc_string = _text("doc", doc)
        if producer is not None:
            proto.producer_name = _text("producer", producer)
        set_metadata(proto, metadata or {})
        write_imports(proto, self._draft, emitter)
        write_ir_version(proto, ir_version, loaded.needed_ir_version if loaded else 0)
        model = from_bundle(to_bundle(proto, self._draft.constants.weights))
        # Each call was checked as it was made, so only edits call for inferring it all again.
        if loaded or self._editor.has_edited or onnx_objection(model.bundle.proto):
            model.check()
        return model

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {len(self._draft.root.nodes)} nodes at opset {self.opset}>"

    def _open(self, draft: Draft, doc: str) -> None:
        draft.owner = self
        self._draft, self._doc = draft, doc
        self._outputs = []
        self._editor = Editor(draft)
        self._loaded: Loaded | None = None
        self.op = Operators(draft)
        """`op` for this graph, for calls that have no `Value` operand."""

    def _require_main_graph(self, what: str) -> None:
        if self._draft.parent or self._draft.block is not self._draft.root:
            raise BuildError(f"{what} belongs to the main graph, not inside a body or a function")

    def _slot(self, value: Value | str) -> Slot:
        if isinstance(value, Handle):
            return self._draft.slot_of(value)
        if not isinstance(value, str):
            raise BuildTypeError(f"expected a Value or a value's name, not {value!r}")
        return by_name(self._draft, value)

    def _stored(self, value: Any, dtype: Any) -> Slot:
        if hasattr(value, "tocoo"):
            value = sparse_tensor(value)
        if isinstance(value, SparseTensorProto):
            return self._draft.stored(copy_of(value), Fact(tensor_type(value)))
        if isinstance(value, TensorProto):
            return self._draft.stored(copy_of(value), fact_of(to_array(value)))
        array = as_array(value, dtype)
        return self._draft.stored(store(array, "", self._draft.constants.weights), fact_of(array))

    def _add_output(self, name: str, value: Any, type: TypeLike | None) -> None:
        if isinstance(value, tuple):
            raise BuildTypeError(f"output {name!r} must be one value, not a tuple of {len(value)}")
        declared = UNKNOWN if type is None else read_type(type)
        dtype = DTYPES.get(declared.element) if isinstance(declared, TensorType) else None
        slot = as_slot(self._draft, value, dtype)
        if isinstance(declared, OptionalType) and isinstance(slot.fact.type, TensorType):
            raise BuildTypeError(f"output {name!r} is {slot.fact.type}; wrap it in op.Optional")
        merged = merge(declared, slot.fact.type)
        if merged is None:
            raise BuildTypeError(f"output {name!r} is declared {declared}, but is {slot.fact.type}")
        if merged is UNKNOWN:
            raise BuildTypeError(f"the type of output {name!r} cannot be inferred; pass type=")
        holder = self._draft.names.find(name) if isinstance(name, str) else None
        if holder is not None and any(holder is other for other, _ in self._outputs):
            raise BuildValueError(f"the name {name!r} is already used by an output; choose another")
        self._draft.names.require_free(name, slot)
        slot = self._under_name(slot, name)
        info = None if type is None else declaration(type if merged == declared else merged)
        self._outputs.append((slot, info))
        self._editor.attach(slot)

    def _under_name(self, slot: Slot, name: str) -> Slot:
        """The slot itself if it can take the name, and otherwise an Identity of it."""
        if slot.name != name and not (slot.is_generated and slot.node):
            slot = apply(self._draft, "Identity", slot)
        self._draft.names.assign(slot, name)
        return slot

    def _replace(self, old: Slot, value: Any) -> None:
        new = as_slot(self._draft, value, dtype_of(old))
        if new is old:
            return
        positions = [i for i, (slot, _) in enumerate(self._outputs) if slot is old]
        if positions and old in self._draft.root.inputs:
            raise BuildError(f"{old.name!r} is an input and an output; drop the output first")
        self._editor.replace(old, new)
        if positions:
            name = old.name
            self._draft.names.move_aside(old)
            heir = self._under_name(new, name)
            self._editor.attach(heir)
            for position in positions:
                self._outputs[position] = heir, self._outputs[position][1]
        self._editor.retire(old, {slot for slot, _ in self._outputs})

    def _is_needed(self, slot: Slot) -> bool:
        live = self._emitter().live
        return slot.name in self.outputs or not live.isdisjoint(self._editor.readers(slot))

    def _emitter(self) -> Emitter:
        slots = [slot for slot, _ in self._outputs] + self._draft.root.inputs
        if self._loaded is None:
            return Emitter(slots)
        return Emitter(slots + self._loaded.idle_constants, self._loaded.idle_nodes)

    def _new_shell(self) -> ModelProto:
        graph = GraphProto(name=self.name, doc_string=self._doc or None)
        return ModelProto(producer_name="modelkit", graph=graph)

    def _write_graph(self, graph: GraphProto) -> Emitter:
        root, emitter = self._draft.root, self._emitter()
        graph.input.extend(value_info(slot, slot.info) for slot in root.inputs)
        graph.output.extend(value_info(*output) for output in self._outputs)
        emitter.write_initializers(graph)
        nodes = dependency_order(root, emitter.live) if self._editor.has_edited else root.nodes
        emitter.write_nodes(nodes, graph)
        return emitter


def _explain_absent(slot: Slot, role: str, present: Mapping[str, Value]) -> str:
    return f"{printable(slot.name)} is not {role}{did_you_mean(slot.name, present)}"


def _text(role: str, value: Any) -> str:
    if not isinstance(value, str):
        raise BuildTypeError(f"{role} is a string, not {type(value).__name__}")
    return value
