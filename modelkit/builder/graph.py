"""`Graph`: the builder."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import filterfalse
from typing import Any

from onnx import FunctionProto, GraphProto, ModelProto, SparseTensorProto, TensorProto

from modelkit.builder.calls.append import as_slot, dtype_of, is_literal, literal_array
from modelkit.builder.calls.arguments import TypeLike, declaration, read_type
from modelkit.builder.finishing import check_built, finish, write_header
from modelkit.builder.handles import Handle, find_draft, slot_of
from modelkit.builder.inline import define
from modelkit.builder.node_view import FixedDict, NodeView
from modelkit.builder.operators import Operators
from modelkit.builder.symbols import require_assumed
from modelkit.builder.value import Value
from modelkit.errors import (
    BuildError,
    BuildTypeError,
    BuildValueError,
    did_you_mean,
    printable,
)
from modelkit.graph import edit, revision
from modelkit.graph.draft import Draft
from modelkit.graph.edit import note_value
from modelkit.graph.inference import infer_until
from modelkit.graph.nodes import Node, Output, Slot, describe, in_order
from modelkit.graph.to_model import write_imports
from modelkit.graph.write import Writer
from modelkit.infer.facts import Fact, fact_of, merge
from modelkit.model import (
    Model,
    ModelLike,
    as_model,
    as_written,
    from_bundle,
    open_graph,
)
from modelkit.ort.check import require_target
from modelkit.protos.arrays import as_array
from modelkit.protos.damage import with_escapes
from modelkit.protos.elements import DTYPES, element_code
from modelkit.protos.metadata import Metadata, as_ranges, metadata_of, noted
from modelkit.protos.tensors import sparse_tensor, tensor_type, to_array
from modelkit.protos.types import UNKNOWN, OptionalType, TensorType
from modelkit.protos.versions import DEFAULT_OPSET, min_ir_version
from modelkit.protos.walk import copy_of
from modelkit.protos.weights import store, to_bundle


class Graph:
    """A model under construction, or one that is being edited. A call that fails changes nothing.

    Args:
        name: The graph's name.
        opset: The version of the default domain, or a dict of the domains to import.
        doc: The graph's doc string.
        metadata: The graph's metadata entries. `build` takes the model's.
        promote: Whether Python's operators and NumPy's functions promote operands of different
            types as NumPy 2 does, by Cast nodes. ONNX's own operators never do.
        assume: The least and greatest value of named sizes, as in `{"N": (1, None)}`. Python may
            branch on a comparison that they decide. The model records them, and a guard fails
            the run outside them.
        guards: Whether the run fails where the Python would raise. With False the model has no
            guard nodes, and such a run is undefined.
        target: With `"onnxruntime"`, a call or an edit that the installed onnxruntime cannot load
            is an error at its line.

    Raises:
        BuildError: The name is empty, or the installed onnx does not know the opset.

    Example:
        >>> g = mk.Graph("double")
        >>> x = g.input("x", mk.float32["N"])
        >>> g.output("y", x * 2).build()
        <Model 'double' ('x': float[N]) => ('y': float[N])>
    """

    def __init__(
        self,
        name: str,
        *,
        opset: int | Mapping[str, int] = DEFAULT_OPSET,
        doc: str = "",
        metadata: Metadata | None = None,
        promote: bool = False,
        assume: Mapping[str, tuple[int | None, int | None]] | None = None,
        guards: bool = True,
        target: str | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise BuildValueError(f"a graph needs a name, not {name!r}")
        draft = Draft(name, opset)
        min_ir_version(draft.domains.pinned)
        draft.tracing.promotes, draft.tracing.has_guards = bool(promote), bool(guards)
        if assume is not None:
            draft.assumed.update(as_ranges(assume))
        if doc != "" or metadata is not None:
            draft.root.header = noted(GraphProto(), doc, metadata)
        self._open(draft)
        self._aim_at(target)

    @classmethod
    def from_model(cls, model: ModelLike, *, target: str | None = None) -> Graph:
        """Open a model to edit it, or to build on it. Whatever is not edited is kept exactly.

        Args:
            model: A `Model`, an `onnx.ModelProto` or a path.
            target: As for a new graph. The nodes that came with the model are checked by `build`,
                so that edits can mend them first.

        Raises:
            ModelkitError: The model has a cycle.

        Example:
            >>> g = mk.Graph.from_model(mk.parse("g (float x) => (float y) { y = Relu(x) }"))
            >>> g.nodes()
            [<Node y = Relu(x)>]
        """
        original = as_model(model)
        graph = cls.over(open_graph(original))
        graph._original, graph._draft.tracing.has_guards = original, True
        graph._aim_at(target)
        return graph

    @classmethod
    def over(cls, draft: Draft) -> Graph:
        """The `Graph` of a draft. Private to modelkit."""
        graph = cls.__new__(cls)
        graph._open(draft)
        return graph

    @property
    def name(self) -> str:
        """The graph's name."""
        return self._draft.root.name

    @property
    def opset(self) -> int:
        """The version of the default domain."""
        return self._draft.opset

    @property
    def inputs(self) -> dict[str, Value]:
        """The inputs by name, in order. The dict is read-only."""
        slots = filterfalse(self._draft.is_constant, in_order(self._draft.root.inputs))
        return FixedDict({slot.name: Value(slot) for slot in slots})

    @property
    def outputs(self) -> dict[str, Value]:
        """The outputs by name, in order. The dict is read-only."""
        slots = [output.slot for output in in_order(self._draft.root.outputs)]
        return FixedDict({slot.name: Value(slot) for slot in slots})

    def input(
        self,
        name: str,
        type: TypeLike,
        *,
        default: Any = None,
        doc: str = "",
        metadata: Metadata | None = None,
    ) -> Value:
        """Add an input, and return its value.

        Args:
            name: A name that no other value has.
            type: A type such as `mk.float32["N", 3]`, a `TypeProto`, or text: `"float[N,3]"`.
            default: An array that a run uses when it leaves the input out.
            doc: Its doc string.
            metadata: Its metadata entries.

        Raises:
            BuildError: The name is taken, or the default has another type.

        Example:
            >>> mk.Graph("g").input("x", mk.float32["N", 3])
            <Value x: float[N,3]>
        """
        self._draft.require_main_graph("an input")
        fact, stored = Fact(read_type(type)), None
        if default is not None:
            dtype = fact.type.dtype if isinstance(fact.type, TensorType) else None
            stored = self._stored(default, None if hasattr(default, "dtype") else dtype)
            if merge(fact.type, stored.fact.type) is None:
                raise BuildTypeError(
                    f"the default of input {name!r} is {stored.fact.type}, not {fact.type}"
                )
        info = noted(declaration(type), doc, metadata)
        slot = self._draft.named_input(name, fact)
        slot.info, slot.tensor = info, stored.tensor if stored else None
        require_assumed(value := Value(slot))
        return value

    def initializer(
        self,
        name: str,
        value: Any,
        *,
        local: bool = False,
        doc: str = "",
        metadata: Metadata | None = None,
    ) -> Value:
        """Add a named constant, and return its value. Changing the array later has no effect.

        Args:
            name: A name that no other value has.
            value: An array, a tensor proto, or a sparse proto or array.
            local: Store it in the body that is being traced, and not in the main graph.
            doc: Its doc string.
            metadata: Its metadata entries.

        Raises:
            BuildError: The name is taken, or ONNX has no such element type.

        Example:
            >>> mk.Graph("g").initializer("w", np.ones((2, 3), np.float32))
            <Value w: float[2,3]>
        """
        slot = self._stored(value, None)
        noted(getattr(slot.tensor, "values", slot.tensor), doc, metadata)
        if local:
            slot.block = self._draft.block
        self._draft.names.assign(slot, name)
        return Value(slot)

    def constant(self, value: Any, dtype: Any = None) -> Value:
        """A value for a constant. Those that are equal bit for bit are stored once.

        Args:
            value: An array, a number, a list or a tensor proto.
            dtype: The element type. Python's floats become float32 without it.

        Raises:
            BuildError: The value does not fit the element type.

        Example:
            >>> mk.Graph("g").constant([1, 2], np.int8).type
            int8[2]
        """
        if isinstance(value, TensorProto):
            value = to_array(value)
        if dtype is not None and not isinstance(value, Handle):
            value = as_array(value, dtype)
        target = None if dtype is None else DTYPES[element_code(dtype)]
        return Value(self._draft.journal.attempt(as_slot, self._draft, value, target))

    def output(
        self,
        name: str,
        value: Any,
        type: TypeLike | None = None,
        *,
        doc: str = "",
        metadata: Metadata | None = None,
    ) -> Graph:
        """Make a value an output, and return the graph.

        Given the name and the value of an output that has a declared type, it declares that
        output anew: as `type` or, without one, as whatever is inferred after later edits.

        Args:
            name: The output's name. A value that has a name of its own gets an Identity.
            value: A value, or anything that can be a constant.
            type: What is known beyond the inferred type. It must agree with that.
            doc: Its doc string.
            metadata: Its metadata entries.

        Raises:
            BuildError: The name is taken, or the type is contradicted or not known.

        Example:
            >>> g = mk.Graph("g")
            >>> list(g.output("y", g.input("x", mk.float32).Relu()).outputs)
            ['y']
        """
        self._draft.require_main_graph("an output")

        def add() -> None:
            self._add_output(name, value, type)
            for output in _as_outputs(self._draft.names.look_up(name)):
                if (own := output.slot.info) and output.slot.node:  # What `named` gave the value.
                    note_value(output, with_escapes(own.doc_string), metadata_of(own) or None)
                note_value(output, doc, metadata)

        self._draft.journal.attempt(add)
        return self

    def keep(self, *parts: Value | FunctionProto) -> Graph:
        """Have `build` write values and functions that no output needs, and return the graph.

        Args:
            *parts: Values, and functions. Those can then also be called by other protos.

        Example:
            >>> g = mk.Graph("g")
            >>> list(g.keep(g.initializer("labels", [1, 2])).output("y", 1).build().weights)
            ['labels', 'const_0']
        """
        draft = self._draft
        with draft.journal.attempting():
            protos = [part for part in parts if isinstance(part, FunctionProto)]
            for key, name in define(draft, protos).items():
                if name != key[1]:
                    raise BuildValueError(f"the graph has another function {printable(key[1])}")
                draft.journal.put(draft.kept_functions, key, None)
            for slot in (self._slot(part) for part in parts if not isinstance(part, FunctionProto)):
                draft.journal.put(slot.block.kept, slot, slot)
        return self

    def annotate(self, value: Value | str, /, **parameters: Value | str) -> Graph:
        """Record a value's quantization parameters, and return the graph.

        Args:
            value: A value or its name.
            **parameters: Values or names by role. ONNX defines `SCALE_TENSOR` and
                `ZERO_POINT_TENSOR`.

        Example:
            >>> g = mk.Graph("g")
            >>> x = g.input("x", mk.uint8)
            >>> model = g.annotate(x, SCALE_TENSOR=g.initializer("s", 0.5)).output("y", x).build()
            >>> model.proto.graph.quantization_annotation[0].tensor_name
            'x'
        """
        slot, roles = self._slot(value), {k: self._slot(v) for k, v in parameters.items()}
        for parameter in roles.values():
            self._draft.require_seen(slot.block, parameter)
        annotations = slot.block.annotations
        self._draft.journal.put(annotations, slot, annotations.get(slot, {}) | roles)
        return self

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Prefix the names generated inside a `with` block.

        Args:
            name: The prefix, which gets a `/`. Scopes nest.

        Example:
            >>> g = mk.Graph("g")
            >>> with g.scope("encoder"):
            ...     g.input("x", mk.float32).Relu().name
            'encoder/Relu_0'
        """
        names, outer = self._draft.names, self._draft.names.prefix
        names.prefix = f"{outer}{name}/"
        try:
            yield
        finally:
            names.prefix = outer

    def value(self, name: str) -> Value:
        """Find a value, in the main graph or else in a body.

        Args:
            name: The value's name.

        Raises:
            BuildError: No value has the name, or those of several bodies do.

        Example:
            >>> g = mk.Graph.from_model(mk.parse("g (float x) => (float y) { y = Relu(x) }"))
            >>> g.value("y").producer
            <Node y = Relu(x)>
        """
        return Value(self._draft.names.look_up(name))

    def nodes(self, op_type: str | None = None, *, nested: bool = False) -> list[NodeView]:
        """List the nodes, in the order in which they were added. Replaced ones are left out.

        Args:
            op_type: Only the nodes of this operator.
            nested: Also those in the bodies of If, Loop, Scan and SequenceMap, at any depth.

        Example:
            >>> g = mk.Graph("g")
            >>> x = g.input("x", mk.float32)
            >>> y = mk.cond(x > 0, x.Relu, x.Neg)
            >>> g.nodes("Relu"), g.nodes("Relu", nested=True)
            ([], [<Node Relu_0 = Relu(x)>])
        """
        root = self._draft.root
        nodes = root.all_nodes() if nested else (node for node in root.nodes if node.is_alive)
        return [NodeView(node) for node in nodes if op_type in (None, node.op_type)]

    def replace(self, old: Value | str, new: Any) -> Graph:
        """Make everything that reads `old` read `new`, which may itself be computed from `old`.

        All that follows is inferred again. An output keeps its name, and so does an initializer
        that is replaced by an array. Returns the graph.

        Args:
            old: A value or its name, in the main graph or in a body.
            new: A value, or anything that can be a constant. It may have another type.

        Raises:
            BuildError: A reader cannot take the new type, an output's declared type would be
                false, or the edit would make a cycle. The graph is then as it was.

        Example:
            >>> g = mk.Graph.from_model(mk.parse("g (float x) => (float y) { y = Relu(x) }"))
            >>> g.replace("y", g.value("x").Tanh()).nodes()
            [<Node y = Tanh(x)>]
        """
        self._draft.require_main_graph("a replacement")
        self._draft.journal.attempt(self._replace, self._slot(old), new)
        return self

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Make the edits in a `with` block as one, for changes that are valid only together.

        Raises:
            BuildError: At the end of the block, a node cannot take its inputs or an output's
                declared type is false. All that the block did is then undone.

        Example:
            >>> g = mk.Graph("g")
            >>> a, b = g.initializer("a", np.ones(2)), g.initializer("b", np.ones(2))
            >>> total = a + b
            >>> with g.editing():
            ...     _ = g.replace(a, np.ones(3)).replace(b, np.ones(3))
            >>> total.shape
            (3,)
        """
        draft = self._draft
        draft.require_main_graph("an edit")
        with draft.journal.attempting(), revision.as_one(draft, "these edits do not fit together"):
            yield

    def drop_input(self, value: Value | str) -> Graph:
        """Remove an input, and return the graph. One with a default becomes a constant.

        Args:
            value: The input or its name.

        Raises:
            BuildError: It is no input, or it has no default and an output needs it.

        Example:
            >>> g = mk.Graph("g")
            >>> g.drop_input(g.input("x", mk.float32)).inputs
            {}
        """
        slot = self._slot(value)
        if slot not in self._draft.root.inputs:
            raise BuildValueError(_explain_absent(slot, "an input", self.inputs))
        self._draft.journal.attempt(edit.drop_input, slot)
        return self

    def drop_output(self, value: Value | str) -> Graph:
        """Remove an output, and return the graph. Its name is then free for another.

        Args:
            value: The output or its name.

        Raises:
            BuildError: It is no output.

        Example:
            >>> g = mk.Graph("g")
            >>> g.output("y", 1).drop_output("y").outputs
            {}
        """
        slot = self._slot(value)
        if not (outputs := _as_outputs(slot)):
            raise BuildValueError(_explain_absent(slot, "an output", self.outputs))
        for output in outputs:
            edit.drop_output(output)
        return self

    def build(
        self,
        *,
        doc: str = "",
        metadata: Metadata | None = None,
        producer: str | None = None,
        producer_version: str | None = None,
        domain: str | None = None,
        model_version: int | None = None,
        ir_version: int | None = None,
        debug: bool = False,
    ) -> Model:
        """The checked model, without dead nodes, at the lowest IR version that serves it.

        The graph can be built again after more work.

        Args:
            doc: The model's doc string.
            metadata: Entries to add to the model's metadata.
            producer: The producer's name, which for a new model is `modelkit` otherwise.
            producer_version: Its version. Another producer drops that of an opened model.
            domain: The model's namespace, such as `"com.example"`.
            model_version: The version of the model itself.
            ir_version: Another IR version than the lowest. At 3, weights are listed as inputs.
            debug: Write a name and its line of source into each node, so that the errors of other
                runtimes, and of the model once it is saved, lead back too. No folder is written.

        Raises:
            BuildError: There is no output, or the IR version is too low.
            CheckError: The target cannot load the model. A fault that an opened model came with is
                only a warning, since a runtime may tolerate it.

        Example:
            >>> mk.Graph("g").output("y", 1).build(metadata={"k": "v"}).metadata
            {'k': 'v'}
        """
        self._draft.require_main_graph("build")
        draft = self._draft
        if not draft.root.outputs and not draft.opened:
            raise BuildError(
                f"graph {self.name!r} has no outputs; add one with g.output(name, value)"
            )
        written = finish(draft)
        noted(written.proto, doc, metadata)
        write_header(written.proto, producer, producer_version, domain, model_version)
        if debug:
            written.origins().write_into(written.proto)
        written.set_ir_version(ir_version)
        model = as_written(written, self._original)
        check_built(draft, model)
        return model

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {len(self._draft.root.nodes)} nodes at opset {self.opset}>"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        """A picture for a notebook, of the nodes that no output needs yet too."""
        from modelkit.export.draw import notebook_pictures

        draft, model = self._draft, ModelProto()
        writer = Writer.of_all(draft.root)
        writer.graph(draft.root, model.graph)
        write_imports(model, draft, writer.calls)
        return notebook_pictures(from_bundle(to_bundle(model, draft.constants.weights)))

    def _open(self, draft: Draft) -> None:
        draft.tracing.owner = self
        self._draft = draft
        self._original: Model | None = None

    @cached_property
    def op(self) -> Operators:
        """`op` for this graph, for calls that have no `Value` operand."""
        return Operators(self._draft)

    def _aim_at(self, target: str | None) -> None:
        if target is not None:
            require_target(target)
            draft = self._draft
            draft.target = target
            infer_until(draft)

    def _view(self, node: Node) -> NodeView:
        return NodeView(node)

    def _slot(self, value: Value | str) -> Slot:
        if isinstance(value, Handle):
            return slot_of(self._draft, value)
        if not isinstance(value, str):
            raise BuildTypeError(f"expected a Value or a value's name, not {value!r}")
        return slot_of(self._draft, self.value(value))

    def _stored(self, value: Any, dtype: Any) -> Slot:
        if hasattr(value, "tocoo"):
            value = sparse_tensor(value)
        if isinstance(value, SparseTensorProto | TensorProto):
            self._draft.needs_checker = True
            fact = (
                fact_of(to_array(value))
                if isinstance(value, TensorProto)
                else Fact(tensor_type(value))
            )
            return self._draft.stored(copy_of(value), fact)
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
        info = None if type is None else declaration(type if merged == declared else merged)
        holder = self._draft.names.find(name) if isinstance(name, str) else None
        if outputs := _as_outputs(holder) if holder else []:
            if holder is not slot or (info is None and outputs[0].info is None):
                raise BuildValueError(
                    f"the name {name!r} is already used by an output; choose another"
                )
            for output in outputs:
                edit.redeclare(output, info)
        else:
            self._draft.require_seen(self._draft.root, slot)
            self._draft.names.require_free(name, slot)
            output = self._draft.add_output(self._draft.root, edit.under_name(slot, name), info)
            output.is_stated = True

    def _replace(self, old: Slot, value: Any) -> None:
        draft = self._draft
        if draft.is_constant(old) and not old.is_generated and not find_draft([value]):
            if (dtype := dtype_of(old)) is not None and is_literal(value):
                value = literal_array(value, dtype)
            new = self._stored(value, None)
            edit.take_over(old, new)
            action = f"{printable(new.name)} ({old.fact.type}) cannot become {new.fact.type}"
        elif (new := as_slot(draft, value, dtype_of(old))) is old:
            return
        else:
            action = f"{describe(old)} cannot be replaced by {describe(new)}"
        with revision.as_one(draft, action):
            revision.replace(old, new)


def _as_outputs(slot: Slot) -> list[Output]:
    """The places of a slot among the outputs of the main graph."""
    return [use for use in slot.uses if isinstance(use, Output) and use.block.owner is None]


def _explain_absent(slot: Slot, role: str, present: Mapping[str, Value]) -> str:
    return f"{printable(slot.name)} is not {role}{did_you_mean(slot.name, present)}"
