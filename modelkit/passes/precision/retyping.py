"""Give the values of a graph another float type, with Casts where they meet those that stay."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
from onnx import SparseTensorProto, TensorProto

from modelkit.graph import edit
from modelkit.graph.declarations import retyped
from modelkit.graph.nodes import Block, Node, Output, Slot
from modelkit.graph.queries import attributes_of, element_of, operand, producer, result
from modelkit.infer.check import write_type
from modelkit.infer.facts import Fact, is_complete
from modelkit.ops.schemas import Parameter
from modelkit.ops.signature import accepts
from modelkit.ops.traits import Outputs
from modelkit.passes.precision.needs import is_apart, is_weight, literal
from modelkit.protos.damage import with_escapes
from modelkit.protos.elements import DTYPES, Array
from modelkit.protos.metadata import noted
from modelkit.protos.nodes import attribute
from modelkit.protos.tensors import from_array
from modelkit.protos.types import OptionalType, SequenceType, TensorType, Type, from_proto
from modelkit.protos.walk import copy_of
from modelkit.protos.weights import MAX_INLINE_BYTES, store

_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "output_dtype")


class Rounder:
    """Rounds arrays to a type, and each weight only once however often it is asked for."""

    def __init__(self, element: int) -> None:
        self.element = element
        self._weights: dict[int, tuple[Array, Array]] = {}

    def __call__(self, data: Array) -> Array:
        if id(data) not in self._weights:  # Holding the original keeps its id from being reused.
            self._weights[id(data)] = data, rounded(data, self.element)
        return self._weights[id(data)][1]


class Retyping:
    """A node either changes all the `sources` among its types to `element`, or stays as it is."""

    def __init__(self, root: Block, sources: Collection[int], rounder: Rounder) -> None:
        self._root, self._sources, self._round = root, sources, rounder
        self._element = rounder.element
        self._nodes = list(root.all_nodes())
        self.staying = {node for node in self._nodes if not self._can_change(node)}
        self.fixed: set[Slot] = set()
        """The inputs and outputs of the main graph that keep their types."""
        self.unrounded: set[Slot] = set()
        """The weights that wide nodes need as they are. Others are stored narrow, and cast."""
        self._changed: set[Slot] = set()
        self._casts: dict[tuple[Slot, int], Slot] = {}

    def keep_made(self, slot: Slot) -> None:
        """Have a value made in its old type. A constant has the types that its readers need."""
        self.unrounded.add(slot)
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
            elif not is_apart(use, use.inputs.index(slot)):
                self.staying.add(use)

    def apply(self) -> set[Slot]:
        """Returns the values that are now made or read in the new type."""
        blocks = self._root.all_blocks()
        self._keep_containers(blocks)
        reads = {node: self._wanted(node) for node in self._nodes}
        ends = {out: self._wanted_at(out) for block in blocks for out in block.outputs}
        changing = [slot for slot in _slots(blocks) if self._changes(slot, reads, ends)]
        narrowed = {
            s for n in reads if n not in self.staying for s in n.inputs if s and self._is_source(s)
        }
        narrowed.update(changing, (out.slot for out in ends if ends[out] != _element(out.slot)))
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
        return narrowed

    def _is_source(self, slot: Slot | None) -> bool:
        return slot is not None and _element(slot) in self._sources

    def _takes(self, parameter: Parameter, slot: Slot) -> bool:
        return accepts(parameter, _with_element(slot.fact.type, self._element))

    def _can_change(self, node: Node) -> bool:
        operator = node.operator
        # One reads bits, and the other has attributes of its input's type.
        if operator is None or node.op_type in ("BitCast", "TreeEnsemble"):
            return False
        if node.inputs and not operator.inputs:  # A model may come with such a fault.
            return False
        if node.bodies and node.traits.outputs is not Outputs.BODY:
            return False
        ports = [(operator.output_at(i), slot) for i, slot in enumerate(node.outputs[:1])]
        for position, slot in enumerate(node.inputs):
            if not is_apart(node, position):
                ports.append((operator.input_at(position), slot))
        return all(
            is_complete(slot.fact.type) and (not self._is_source(slot) or self._takes(port, slot))
            for port, slot in ports
            if slot
        )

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
            if slot and changes and self._is_source(slot) and not is_apart(node, i)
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
            is_output = any(isinstance(use, Output) for use in slot.uses)
            if is_weight(slot) and not is_output and slot not in self.unrounded:
                return True
            # A constant that some node needs as it is must not be rounded for the others.
            wanted = {ends[use] for use in slot.uses if isinstance(use, Output)}
            for use in slot.uses:
                if isinstance(use, Node):
                    pairs = zip(use.inputs, reads[use], strict=True)
                    wanted.update(element for other, element in pairs if other is slot)
                    if use.op_type == "Cast" and (use in self.staying or self._ends(use)):
                        wanted.add(_element(slot))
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
        self._changed.add(slot)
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
        return store(self._round(data), "", self._root.draft.constants.weights)

    def _sparse(self, old: SparseTensorProto, data: Array) -> SparseTensorProto:
        sparse = copy_of(old)
        sparse.values.CopyFrom(from_array(rounded(data, self._element), old.values.name))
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
        if data is not None and data.nbytes <= MAX_INLINE_BYTES and slot not in self._changed:
            return draft.constant(rounded(data, element), f"{slot.name}_{DTYPES[element].name}")
        return edit.add(
            slot.block, "Cast", [slot], _with_element(slot.fact.type, element), to=element
        )


def _slots(blocks: list[Block]) -> Iterator[Slot]:
    for block in blocks:
        yield from (slot for slot in block.loaded.values() if slot.block is block)


def rounded(data: Array, element: int) -> Array:
    with np.errstate(all="ignore"):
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
