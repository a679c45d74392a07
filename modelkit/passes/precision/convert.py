"""`mk.with_precision`: give values another float type, with Casts where types meet."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto

from modelkit.errors import BuildTypeError, BuildValueError, did_you_mean, printable
from modelkit.graph import edit
from modelkit.graph.declarations import retyped
from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Block, Node, Output, Slot
from modelkit.graph.queries import attributes_of, element_of, operand, producer, result
from modelkit.infer.check import write_type
from modelkit.infer.facts import Fact, is_complete
from modelkit.model import Model, ModelLike, as_model
from modelkit.ops.schemas import Parameter, operator_history
from modelkit.ops.signature import accepts
from modelkit.ops.traits import Outputs
from modelkit.passes.planning import flattened, listed_feeds, require_no_new_faults
from modelkit.passes.precision.needs import Needs, Span, is_quantization, literal, measure
from modelkit.passes.rules.driver import Driver, rewritten
from modelkit.protos.damage import with_escapes
from modelkit.protos.elements import DTYPES, Array, element_code
from modelkit.protos.metadata import noted
from modelkit.protos.nodes import attribute
from modelkit.protos.tensors import from_array
from modelkit.protos.types import OptionalType, SequenceType, TensorType, Type, from_proto, has_kind
from modelkit.protos.walk import all_nodes, copy_of, value_names
from modelkit.protos.weights import MAX_INLINE_BYTES, store

# Give the values of a graph another float type, with Casts where they meet those that stay.

_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "output_dtype")


class Retyping:
    """A node either changes all the `sources` among its types to `element`, or stays as it is."""

    def __init__(self, root: Block, sources: Collection[int], element: int) -> None:
        self._root, self._sources, self._element = root, sources, element
        self._nodes = list(root.all_nodes())
        self.staying = {node for node in self._nodes if not self._can_change(node)}
        self.fixed: set[Slot] = set()
        """The inputs and outputs of the main graph that keep their types."""
        self._casts: dict[tuple[Slot, int], Slot] = {}

    def keep_made(self, slot: Slot) -> None:
        """Have a value made in its old type. A constant has the types that its readers need."""
        if slot.tensor is None or not slot.block.draft.is_constant(slot):
            self.fixed.add(slot)
            self.staying.update(filter(None, [slot.node or self._passer(slot)]))

    def keep(self, slot: Slot) -> None:
        """Have a value keep its type, from where it is made to where it is read."""
        self.fixed.add(slot)
        self.keep_made(slot)
        for use in slot.uses:
            if isinstance(use, Output):
                self.staying.update(filter(None, [use.block.owner]))
            elif not self._is_apart(use, slot):
                self.staying.add(use)

    def apply(self) -> None:
        blocks = self._root.all_blocks()
        self._keep_containers(blocks)
        reads = {node: self._wanted(node) for node in self._nodes}
        ends = {out: self._wanted_at(out) for block in blocks for out in block.outputs}
        changing = [slot for slot in _slots(blocks) if self._changes(slot, reads, ends)]
        for slot in changing:
            self._change(slot)
        for node, elements in reads.items():
            pairs = zip(node.inputs, elements, strict=True)
            inputs = [read and self._as(read, element or _element(read)) for read, element in pairs]
            if inputs != node.inputs:
                edit.link(node, inputs)
        for output, element in ends.items():
            if output.slot not in self._root.inputs or output.block is not self._root:
                edit.set_output(output, self._as(output.slot, element))
        for slot in changing:
            if slot in slot.block.inputs and slot.info:  # A body's says what its own nodes take.
                slot.info = retyped(
                    copy_of(slot.info), _with_element(from_proto(slot.info.type), self._element)
                )

    def _is_source(self, slot: Slot | None) -> bool:
        return slot is not None and _element(slot) in self._sources

    def _takes(self, parameter: Parameter, slot: Slot) -> bool:
        return accepts(parameter, _with_element(slot.fact.type, self._element))

    def _can_change(self, node: Node) -> bool:
        operator = node.operator
        # One reads bits, and the other has attributes of its input's type.
        if operator is None or node.op_type in ("BitCast", "TreeEnsemble"):
            return False
        if node.bodies and node.traits.outputs is not Outputs.BODY:
            return False
        ports = [(operator.output_at(i), slot) for i, slot in enumerate(node.outputs[:1])]
        for position, slot in enumerate(node.inputs):
            if not (slot and self._is_apart(node, slot, position)):
                ports.append((operator.input_at(position), slot))
        return all(
            is_complete(slot.fact.type) and (not self._is_source(slot) or self._takes(port, slot))
            for port, slot in ports
            if slot
        )

    def _is_apart(self, node: Node, slot: Slot, position: int | None = None) -> bool:
        """Whether an input has a type of its own, whatever the node computes in."""
        position = node.inputs.index(slot) if position is None else position
        is_exact = position in node.traits.exact and node.op_type != "Range"
        return is_exact or (node.op_type, position) == ("Dropout", 1)

    def _passer(self, slot: Slot) -> Node | None:
        """The node that passes a value into its body."""
        return slot.block.owner if slot in slot.block.inputs else None

    def _keep_containers(self, blocks: list[Block]) -> None:
        """No Cast takes a sequence, so all the nodes around one change or stay together."""
        held = [s for s in _slots(blocks) if not isinstance(s.fact.type, TensorType)]
        held = [slot for slot in held if not is_complete(slot.fact.type) or self._is_source(slot)]
        count = -1
        while count != len(self.staying):
            count = len(self.staying)
            for slot in held:
                users = (use if isinstance(use, Node) else use.block.owner for use in slot.uses)
                around = {slot.node, self._passer(slot), *users}
                if slot in self.fixed or not self.staying.isdisjoint(around):
                    self.keep(slot)

    def _wanted(self, node: Node) -> list[int]:
        """The element type that a node will read at each input, or 0 if any will do."""
        if node.traits.reads_shape or node.key == ("", "Cast", ""):
            return [0] * len(node.inputs)
        changes = node not in self.staying
        return [
            self._element
            if slot and changes and self._is_source(slot) and not self._is_apart(node, slot, i)
            else (_element(slot) if slot else 0)
            for i, slot in enumerate(node.inputs)
        ]

    def _wanted_at(self, output: Output) -> int:
        slot, owner = output.slot, output.block.owner
        stays = owner in self.staying if owner else slot in self.fixed
        return self._element if self._is_source(slot) and not stays else _element(slot)

    def _changes(self, slot: Slot, reads: dict[Node, list[int]], ends: dict[Output, int]) -> bool:
        node = slot.node
        if not self._is_source(slot) or node in self.staying:
            return False
        if node is None and slot in slot.block.inputs and not slot.block.draft.is_constant(slot):
            owner = slot.block.owner
            return owner not in self.staying if owner else slot not in self.fixed
        if node is None or node.op_type == "Constant":
            # A weight that some node needs as it is must not be rounded for the others.
            wanted = {ends[use] for use in slot.uses if isinstance(use, Output)}
            for use in slot.uses:
                if isinstance(use, Node):
                    pairs = zip(use.inputs, reads[use], strict=True)
                    wanted.update(element for other, element in pairs if other is slot)
                    if use.op_type == "Cast" and (use in self.staying or self._ends(use)):
                        wanted.add(_element(slot))
            is_output = any(isinstance(use, Output) for use in slot.uses)
            return _element(slot) not in wanted and (is_output or slot not in self.fixed)
        operator, position = node.operator, node.outputs.index(slot)
        assert operator is not None
        if position == 0 or node.bodies:
            return True
        variables = {parameter.variable for parameter in (*operator.inputs, operator.outputs[0])}
        return operator.output_at(position).variable in variables

    def _ends(self, cast: Node) -> bool:
        """Whether a Cast leads away from the types that change."""
        return _element(result(cast)) not in (self._element, *self._sources)

    def _change(self, slot: Slot) -> None:
        node, element = slot.node, self._element
        data = literal(slot)
        slot.fact = Fact(_with_element(slot.fact.type, element))
        if isinstance(slot.tensor, SparseTensorProto) and data is not None:
            edit.set_tensor(slot, self._sparse(slot.tensor, data))
        elif slot.tensor is not None and data is not None:
            edit.set_tensor(slot, self._dense(data))
        elif node and data is not None:
            given = attributes_of(node)
            if "sparse_value" in given:
                sparse = given["sparse_value"].sparse_tensor
                edit.set_attributes(node, sparse_value=self._sparse(sparse, data))
            else:
                tensor = self._dense(data)
                if "value" in given:
                    edit.copy_notes(given["value"].t, tensor)
                doc = "".join(with_escapes(old.doc_string) for old in given.values())
                value = noted(attribute("value", tensor), doc, None)
                edit.set_attributes(node, value=value, value_float=None, value_floats=None)
        elif node and node.op_type == "Optional" and "type" in attributes_of(node):
            type = copy_of(attributes_of(node)["type"].tp)
            write_type(type, _with_element(from_proto(type), element))
            edit.set_attributes(node, type=type)
        elif node and (operator := node.operator):
            names = (name for name in _TYPE_ATTRIBUTES if name in operator.attributes)
            edit.set_attributes(node, **dict.fromkeys(names, element))

    def _dense(self, data: Array) -> TensorProto:
        return store(_rounded(data, self._element), "", self._root.draft.constants.weights)

    def _sparse(self, old: SparseTensorProto, data: Array) -> SparseTensorProto:
        sparse = copy_of(old)
        sparse.values.CopyFrom(from_array(_rounded(data, self._element), old.values.name))
        return sparse

    def _as(self, slot: Slot, element: int) -> Slot:
        """A value in an element type. It is never cast there and back."""
        source = slot
        while (cast := producer(source, "Cast")) and self._is_between_floats(cast):
            source = operand(cast)
            if _element(source) == element:
                return source
        if _element(slot) == element or not isinstance(slot.fact.type, TensorType):
            return slot
        if cast:  # From an integer, say, which can be cast to either type.
            source = (
                operand(cast) if _element(source) in (self._element, *self._sources) else source
            )
        if (source, element) not in self._casts:
            self._casts[source, element] = self._cast(source, element)
        return self._casts[source, element]

    def _is_between_floats(self, cast: Node) -> bool:
        kinds = (self._element, *self._sources, TensorProto.FLOAT)
        return element_of(operand(cast)) in kinds and element_of(result(cast)) in kinds

    def _cast(self, slot: Slot, element: int) -> Slot:
        draft = self._root.draft
        is_dense = isinstance(slot.tensor, TensorProto) and draft.is_constant(slot)
        is_node = (node := producer(slot, "Constant")) and "sparse_value" not in attributes_of(node)
        data = literal(slot) if is_dense or is_node else None
        if data is not None and data.nbytes <= MAX_INLINE_BYTES:
            return draft.constant(_rounded(data, element), f"{slot.name}_{DTYPES[element].name}")
        return edit.add(
            slot.block, "Cast", [slot], _with_element(slot.fact.type, element), to=element
        )


def _slots(blocks: list[Block]) -> Iterator[Slot]:
    for block in blocks:
        yield from (slot for slot in block.loaded.values() if slot.block is block)


def _rounded(data: Array, element: int) -> Array:
    with np.errstate(over="ignore"):
        array = np.asarray(data.astype(DTYPES[element]))
    array.flags.writeable = False  # So that it is stored without a copy.
    return array


def _element(slot: Slot) -> int:
    """The element type of a tensor, or of the tensors in a sequence or an optional."""
    type = slot.fact.type
    while isinstance(type, SequenceType | OptionalType):
        type = type.item
    return type.element if isinstance(type, TensorType) else 0


def _with_element(type: Type, element: int) -> Type:
    if isinstance(type, SequenceType | OptionalType):
        return replace(type, item=_with_element(type.item, element))
    return TensorType(element, type.shape) if isinstance(type, TensorType) else type


_FLOAT, _DOUBLE = TensorProto.FLOAT, TensorProto.DOUBLE
_TARGETS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, _FLOAT)
_BFLOAT16_OPSET = 13
_LISTED = 5
_TABLES = ("Range", "EyeLike", "HannWindow", "HammingWindow", "BlackmanWindow", "MelWeightMatrix")
"""Positions must be exact, and onnxruntime makes none of the others in a narrow type."""


def with_precision(
    model: ModelLike,
    dtype: Any,
    *,
    keep: str | Iterable[str] = (),
    inputs: Iterable[Mapping[str, Any]] | Mapping[str, Any] | None = None,
    keep_io: bool = True,
) -> Model:
    """Store the weights and compute in another float type, wherever that is safe.

    Nodes keep their type if their operator needs it, if they compute sizes or scales, or if they
    depend on a constant that the new type cannot hold, which a warning names. Functions are
    inlined.

    Args:
        model: A `Model`, an `onnx.ModelProto` or a path.
        dtype: `mk.float16`, `mk.bfloat16` or `mk.float32`.
        keep: Names of values, nodes or operators that keep their type.
        inputs: A list of typical feed dicts. The model is run on them, and the values that would
            overflow or vanish keep their type too.
        keep_io: Whether the model's inputs and outputs keep their types.

    Returns:
        A new model.

    Raises:
        BuildValueError: The type is none of the three or needs a later opset, or nothing has a
            name in `keep`.
        RunError: The model cannot be run on `inputs`.

    Example:
        >>> model = mk.trace(lambda x: x @ np.ones((4, 2), np.float32), mk.float32["N", 4])
        >>> [str(w.dtype) for w in mk.with_precision(model, mk.float16).weights.values()]
        ['float16']
    """
    original, element = as_model(model), element_code(dtype)
    if element not in _TARGETS:
        raise BuildValueError(
            f"the precision is float16, bfloat16 or float32, not {DTYPES[element]}"
        )
    if element == TensorProto.BFLOAT16 and original.opsets.get("", 99) < _BFLOAT16_OPSET:
        raise BuildValueError(f"bfloat16 needs opset {_BFLOAT16_OPSET}; use with_opset first")
    flat = flattened(original, "with_precision")
    kept = _kept_names(original, flat, [keep] if isinstance(keep, str) else list(keep))
    measured = {} if inputs is None else measure(flat, listed_feeds(inputs))
    result, drivers = rewritten(flat, lambda d: _Converter(d, element, kept, measured, keep_io))
    for driver in drivers:
        for note in driver.notes:
            warnings.warn(printable(note), stacklevel=2)
    return result


class _Converter(Driver):
    """Types are decided for the whole graph at once, so no node is offered by itself."""

    def __init__(
        self, draft: Draft, element: int, kept: set[str], measured: dict[str, Span], keep_io: bool
    ) -> None:
        super().__init__(draft)
        self._element, self._kept, self._measured, self._keep_io = element, kept, measured, keep_io
        self.notes: list[str] = []

    def run(self) -> None:
        root, element = self.draft.root, self._element
        nodes = list(root.all_nodes())
        for node in nodes:
            _to_plain_cast(node)
        slots = [slot for block in root.all_blocks() for slot in block.loaded.values()]
        sources = set(_TARGETS) - {element}
        # Among narrower floats, doubles are there on purpose.
        if not any(element_of(slot) in _TARGETS for slot in slots if slot.node is None):
            sources |= {_DOUBLE} if any(element_of(s) == _DOUBLE for s in root.inputs) else set()
        retyping = Retyping(root, sources, element)
        if element != _FLOAT or _DOUBLE in sources:
            needs = Needs(root, element, self._measured)
            for slot in needs.precise:
                retyping.keep(slot)
            for slot in needs.exact:
                retyping.keep_made(slot)
            retyping.staying.update(needs.readers, filter(_is_always_wide, nodes))
            self._report({s: n for s, n in needs.unfit.items() if element_of(s) in sources})
        self._keep_named(retyping, nodes, slots)
        free = [slot for slot in root.inputs if not self.draft.is_constant(slot)]
        if self._keep_io:
            retyping.fixed.update(free, (output.slot for output in root.outputs))
            if names := [s.name for s in free if s.tensor is not None and element_of(s) in sources]:
                self.notes.append(
                    f"inputs keep their types, and so do their defaults: {_listing(names)}"
                )
        else:
            ports = {s.name for s in retyping.fixed if _is_port(s) and element_of(s) in sources}
            if names := sorted(ports - self._kept):
                self.notes.append(f"these inputs and outputs need their types: {_listing(names)}")
        retyping.apply()
        require_no_new_faults(self.draft)

    def _keep_named(self, retyping: Retyping, nodes: list[Node], slots: list[Slot]) -> None:
        for node in nodes:
            if node.name in self._kept or node.op_type in self._kept:
                inner = (other for body in node.bodies for other in body.all_nodes())
                retyping.staying.update([node], inner)
        for slot in slots:
            if slot.name in self._kept:
                if slot.node and slot.node.op_type != "Constant":
                    retyping.keep_made(slot)
                else:
                    retyping.keep(slot)

    def _report(self, unfit: dict[Slot, float]) -> None:
        if unfit:
            by_size = sorted(unfit, key=unfit.__getitem__, reverse=True)
            listed = _listing([f"{slot.name} (magnitude {unfit[slot]:.3g})" for slot in by_size])
            self.notes.append(
                f"these constants do not fit {DTYPES[self._element]}, so they keep their type, "
                f"as do the nodes that depend on their size: {listed}"
            )


def _is_always_wide(node: Node) -> bool:
    """A narrow uniform draw can round up to its bound, and a narrow scale moves every level."""
    is_random = node.traits.random
    if node.op_type.startswith("Scatter") and "reduction" in attributes_of(node):
        return attributes_of(node)["reduction"].s != b"none"  # onnxruntime has no narrow kernel.
    return is_random or is_quantization(node) or node.op_type in _TABLES or _is_quantized(node)


def _is_quantized(node: Node) -> bool:
    """Runtimes compute in integers what lies between DequantizeLinear and QuantizeLinear."""
    uses = [use for slot in node.outputs if slot for use in slot.uses]
    is_read = all(isinstance(use, Node) and use.op_type == "QuantizeLinear" for use in uses)
    return is_read and any(slot and producer(slot, "DequantizeLinear") for slot in node.inputs)


def _is_port(slot: Slot) -> bool:
    root = slot.block.draft.root
    is_input = slot in root.inputs and not root.draft.is_constant(slot)
    return is_input or any(output.slot is slot for output in root.outputs)


def _to_plain_cast(node: Node) -> None:
    """A CastLike would follow its second input, whose type may change when its own must not."""
    if node.key == ("", "CastLike", "") and has_kind((like := operand(node, 1)).fact.type, "f"):
        edit.become(node, "Cast", node.inputs[:1], to=element_of(like), **attributes_of(node))


def _kept_names(original: Model, flat: Model, keep: list[str]) -> set[str]:
    """The names to keep. A call of a function stands for all the values that it computes."""
    proto = original.bundle.proto
    outer, inlined = value_names(proto.graph), list(all_nodes(flat.bundle.proto))
    known = {name for _, name in operator_history()} | value_names(flat.bundle.proto)
    for node in (*all_nodes(proto.graph), *inlined):
        known |= {node.name, node.op_type}
    known -= {""}
    for name in keep:
        if not isinstance(name, str):
            raise BuildTypeError(f"keep is a list of names, not of {type(name).__name__}")
        if name not in known:
            problem = f"no value, node or operator is named '{printable(name)}'"
            raise BuildValueError(problem + did_you_mean(name, map(str, known)))
    kept, functions = set(keep), {function.name for function in proto.functions}
    calls = (node for node in all_nodes(proto.graph) if node.op_type in functions)
    pending = [
        name
        for call in calls
        if kept & {call.name, call.op_type, *call.output}
        for name in call.output
    ]
    sources = {name: node.input for node in inlined for name in node.output} if pending else {}
    while pending:
        kept.add(name := pending.pop())
        pending += set(sources.get(name, ())) - outer - kept
    return kept - {""}


def _listing(items: list[str]) -> str:
    rest = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(items[:_LISTED]) + rest
