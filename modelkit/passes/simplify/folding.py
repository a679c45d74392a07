"""Compute ahead what depends on constants alone, and each constant and size once."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np
from onnx import AttributeProto, TensorProto

from modelkit.graph import revision
from modelkit.graph.draft import Draft
from modelkit.graph.evaluate import constant_data, varies_itself
from modelkit.graph.nodes import Block, Node, Slot
from modelkit.graph.queries import (
    attributes_of,
    element_of,
    is_output,
    known_values,
    operand,
    producer,
    result,
    shape_of,
)
from modelkit.infer.call import all_numbers
from modelkit.infer.facts import Fact, shapeless
from modelkit.ops.contrib import known_operator
from modelkit.ops.signature import allowed_types
from modelkit.ops.traits import traits_of
from modelkit.passes.simplify.disputed import may_be_disputed
from modelkit.passes.simplify.steps import add, step
from modelkit.protos.elements import DTYPES, Array, bit_width, byte_count
from modelkit.protos.functions import FunctionKey, with_callees
from modelkit.protos.types import TensorType, has_kind
from modelkit.protos.weights import MAX_INLINE_BYTES, data_size, external_array, external_key, read

MAX_WORK = 2**26
"""No larger value, in bytes, is computed only to fold something smaller that follows from it."""


class Folder:
    def __init__(self, draft: Draft, max_growth: int) -> None:
        self._draft, self._max_growth = draft, max_growth
        self._unfolded: set[Node] = set()
        """Nodes that are constant, but whose results are too large to store."""
        self._pooled: set[Block] = set()
        self._literals: dict[Sequence[bytes], Slot] = {}

    def pool(self, block: Block) -> int:
        """Make equal initializers one, in the main graph. Returns how many were replaced."""
        if block in self._pooled:
            return 0
        self._pooled.add(block)
        count = 0
        for slot in list(block.loaded.values()):
            is_own = slot.block is block and not (block.parent and slot in block.inputs)
            if is_own and slot.uses and _is_stored(slot):
                first = self._first_like(slot)
                if first is not slot and not is_output(slot):
                    slot.fact = first.fact
                    revision.replace(slot, first, is_equal=True)
                    count += 1
        return count

    def literal(self, node: Node) -> Slot | None:
        """The initializer for a Constant node. One that makes an output stays a node."""
        slot, attribute = result(node), next(iter(attributes_of(node).values()))
        if node.references or attribute.type == AttributeProto.SPARSE_TENSOR:
            return None
        if is_output(slot):
            self._unfolded.add(node)
            return None
        if node.attributes not in self._literals:
            weights = self._draft.constants.weights
            is_tensor = attribute.type == AttributeProto.TENSOR
            data = read(attribute.t, weights) if is_tensor else constant_data(slot)
            if data is None:
                return None
            self._literals[node.attributes] = self._draft.constant(data)
        return self._literals[node.attributes]

    def fold(self, node: Node) -> list[Slot | None] | None:
        draft = self._draft
        self._unfolded.discard(node)
        if not self._can_compute(node) or may_be_disputed(node):
            return None
        used = [slot for slot in node.outputs if slot and slot.uses]
        room = self._max_growth + _freed(node)
        if (size := sum(_stated_size(slot) or 0 for slot in used)) > room:
            if size <= MAX_WORK:
                self._unfolded.add(node)
            return None
        arrays = {slot: data for slot in used if (data := constant_data(slot)) is not None}
        if len(arrays) < len(used) or sum(map(_size_of, arrays.values())) > room:
            self._unfolded.add(node)
            return None
        draft.computed.pop(node, None)
        return [draft.constant(arrays[slot]) if slot in arrays else None for slot in node.outputs]

    def _first_like(self, slot: Slot) -> Slot:
        assert isinstance(slot.tensor, TensorProto)
        draft, constants = self._draft, self._draft.constants
        if slot.block.parent:
            return draft.constant(read(slot.tensor, constants.weights), slot.name)
        key = external_key(slot.tensor)
        if key and bit_width(slot.tensor.data_type) < 8:  # Compared as they are, still packed.
            packed = constants.tensor(external_array(key, constants.weights))
            return draft.pooled.setdefault((id(packed), slot.fact.type), slot)
        tensor = constants.tensor(read(slot.tensor, constants.weights))
        return draft.pooled.setdefault(id(tensor), slot)

    def _can_compute(self, node: Node) -> bool:
        for slot in node.reads():
            if slot.node not in self._unfolded and not _is_stored(slot):
                return False
        return _may_fold(node)


def as_node(slot: Slot, block: Block) -> Slot | None:
    """A Constant node for an initializer, which can be an output as it stands."""
    if not _is_stored(slot) or len(slot.uses) > 1 or slot in slot.block.kept:
        return None
    [made_type] = block.draft.domains.operator("", "Constant").outputs
    if shapeless(slot.fact.type) not in allowed_types(made_type):
        return None
    attribute = AttributeProto(name="value", type=AttributeProto.TENSOR, t=slot.tensor)  # type: ignore[arg-type]
    attribute.t.ClearField("name")
    node = Node(block, "", "Constant", [], (attribute.SerializeToString(),))
    return block.draft.add_node(node, [slot.fact])[0]


def known_constant(slot: Slot) -> Slot | None:
    """The constant for integers that inference knows, and for a tensor that is always empty."""
    values, shape = known_values(slot), shape_of(slot)
    # Inference does not tell 0.0 from -0.0, so floats are left to the engine.
    is_known = 0 in (shape or ()) or (all_numbers(values) and has_kind(slot.fact.type, "biu"))
    if not is_known or not all_numbers(shape) or (dtype := DTYPES.get(element_of(slot))) is None:
        return None
    return slot.block.draft.constant(np.array(values or (), dtype).reshape(shape))


def is_pure(node: Node) -> bool:
    """Whether a node is known to give the same results whenever its inputs are the same."""
    if not node.bodies and node.key not in node.block.draft.functions:
        return node.operator is not None and not varies_itself(node)
    opsets = node.block.draft.domains.current()
    known = (
        known_operator(domain, name, opsets.get(domain, 1)) for domain, name, _ in _calls(node)
    )
    return all(known) and not varies_itself(node)


def _calls(node: Node) -> Iterable[FunctionKey]:
    """The operators that a node runs, in its bodies and in the functions that it calls."""
    functions = node.block.draft.functions
    keys = {node.key, *(inner.key for body in node.bodies for inner in body.all_nodes())}
    return (key for key in with_callees(functions, keys) if key not in functions)


def _may_fold(node: Node) -> bool:
    return is_pure(node) and not any(traits_of(*key[:2]).converts_levels for key in _calls(node))


def _is_stored(slot: Slot) -> bool:
    return isinstance(slot.tensor, TensorProto) and slot.block.draft.is_constant(slot)


def _freed(node: Node) -> int:
    """The bytes of the constants that folding a node makes needless."""
    total, pending = 0, [node]
    while pending:
        reader = pending.pop()
        for slot in set(reader.reads()):
            if isinstance(slot.tensor, TensorProto):
                total += _share(slot, reader, data_size(slot.tensor))
            elif slot.node and len(slot.uses) == len(slot.node.outputs) == 1:
                pending.append(slot.node)
    return total


def _share(slot: Slot, reader: Node, size: int) -> int:
    """What is left of a weight's size once its other readers have folded, as slices of it do."""
    if size <= MAX_INLINE_BYTES and len(slot.uses) > 1:
        return 0
    for other in slot.uses.keys() - {reader}:
        if not isinstance(other, Node) or not all(map(_is_stored, other.reads())):
            return 0
        sizes = [_stated_size(made) for made in other.outputs if made]
        if not all_numbers(sizes) or not _may_fold(other):
            return 0
        size -= sum(sizes)
    return max(size, 0)


def _stated_size(slot: Slot) -> int | None:
    shape, element = shape_of(slot), element_of(slot)
    is_known = all_numbers(shape) and element in DTYPES
    return byte_count(element, math.prod(shape)) if is_known else None  # type: ignore[arg-type]


def _size_of(data: Array) -> int:
    return sum(len(text) + 2 for text in data.flat) if data.dtype.hasobject else data.nbytes


# Compute each size once, and in few nodes.

_ONE_SIZE = TensorType(TensorProto.INT64, (1,))


class Sizes:
    """The first value of a pass that holds each list of sizes."""

    def __init__(self) -> None:
        self._first: dict[Fact, Slot] = {}

    def known(self, node: Node) -> list[Slot | None]:
        """For each output, a constant or an earlier value that inference proves equal to it."""
        return [slot and (known_constant(slot) or self._earlier(slot)) for slot in node.outputs]

    def note(self, node: Node) -> None:
        for slot in node.outputs if not node.bodies else ():
            if slot and known_values(slot):
                self._first[slot.fact] = slot

    def gathered(self, node: Node) -> Slot | None:
        """A list of sizes as one Concat of those that are at hand, however it was shuffled."""
        slot, source = result(node), node.inputs[-1 if node.op_type == "Where" else 0]
        values = known_values(slot) or ()
        if slot.fact.type != TensorType(TensorProto.INT64, (len(values),)) or len(values) < 2:
            return None
        if source is None or producer(source, "Shape"):
            return None
        parts: list[Slot | None] = []
        for is_number, run in groupby(values, lambda size: isinstance(size, int)):
            if is_number:
                parts.append(node.block.draft.constant(np.array([*run], np.int64)))
            else:
                parts += (self._find(Fact(_ONE_SIZE, (size,)), node) for size in run)
        return add("Concat", *filter(None, parts), axis=0) if all(parts) else None

    def _earlier(self, slot: Slot) -> Slot | None:
        is_sizes = slot.node and known_values(slot) and has_kind(slot.fact.type, "i")
        return self._find(slot.fact, slot.node) if slot.node and is_sizes else None

    def _find(self, fact: Fact, reader: Node) -> Slot | None:
        slot = self._first.get(fact)
        return (
            slot if slot and slot.node and slot.node.is_alive and reader.block.sees(slot) else None
        )


@step("shape_folding", "Gather Slice Unsqueeze Reshape Concat")
def part_of_a_shape(node: Node) -> Slot | None:
    """Sizes that are picked from a shape, and that lie side by side there, need one node."""
    slot, source = result(node), operand(node)
    values = known_values(slot)
    if not values or shape_of(slot) != (len(values),):
        return None
    steps = 0
    while picker := producer(source, "Gather", "Slice", "Unsqueeze", "Squeeze"):
        source, steps = operand(picker), steps + 1
    measure = producer(source, "Shape")
    if measure is None:
        return None
    can_cut = node.block.draft.opset >= 15
    sizes = (shape_of(operand(measure)) if can_cut else known_values(source)) or ()
    for start in range(len(sizes)):
        end = start + len(values)
        if sizes[start:end] == values and can_cut:
            return add("Shape", operand(measure), start=start, end=end)
        if sizes[start:end] == values and steps:
            return add("Gather", source, np.arange(start, end, dtype=np.int64))
    return None
