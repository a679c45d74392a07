"""Compute each size once, and in few nodes."""

from __future__ import annotations

from itertools import groupby

import numpy as np
from onnx import TensorProto

from modelkit.graph.nodes import Node, Slot
from modelkit.graph.queries import known_values, operand, producer, result, shape_of
from modelkit.infer.facts import Fact
from modelkit.passes.simplify.folding import known_constant
from modelkit.passes.simplify.steps import add, step
from modelkit.protos.types import TensorType, has_kind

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


@step("Gather Slice Unsqueeze Reshape Concat")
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
