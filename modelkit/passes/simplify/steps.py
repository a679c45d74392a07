"""What the simplifier takes as true of each value, and the table of steps that use it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from modelkit.builder.calls.append import apply
from modelkit.graph.inference import infer
from modelkit.graph.nodes import Node, Slot
from modelkit.graph.queries import call_of, known_values
from modelkit.infer.facts import Conflict, Fact, is_complete, shapeless, unsized
from modelkit.infer.node import infer_call
from modelkit.infer.rules.layout import also_when_empty
from modelkit.passes.simplify import Name
from modelkit.passes.simplify.disputed import is_disputed
from modelkit.protos.types import TensorType

# What the simplifier takes as true of each value.
# It is what inference proves from the inputs, for empty tensors too. A size that nothing tells gets
# a name of its own, so that what is computed from it can be followed.


class Knowledge:
    def __init__(self, agreed: set[Hashable]) -> None:
        self._agreed = agreed
        self._numbers: dict[Slot, int] = {}
        self._inferred_from: dict[Node, list[Fact | None]] = {}
        self._doubted: set[Node] = set()

    def name_sizes(self, slot: Slot) -> None:
        type, values = slot.fact
        if isinstance(type, TensorType) and type.shape and None in type.shape:
            number = self._numbers.setdefault(slot, len(self._numbers))
            sizes = enumerate(type.shape)
            shape = tuple(f"?{number}.{axis}" if size is None else size for axis, size in sizes)
            slot.fact = Fact(TensorType(type.element, shape), values)

    def update(self, node: Node) -> bool:
        """Infer a node's outputs from what is now known. False if it, or an input, is in doubt."""
        given = [slot.fact if slot else None for slot in node.inputs]
        # Inferring a node overwrites what was known in its bodies.
        if node.bodies or node.block.parent or self._inferred_from.get(node) != given:
            self._inferred_from[node] = given
            (self._doubted.discard if self._infer(node, given) else self._doubted.add)(node)
        return not self._doubted or self._doubted.isdisjoint(
            (node, *(slot.node for slot in node.inputs if slot))
        )

    def _infer(self, node: Node, given: list[Fact | None]) -> bool:
        operator, is_sound = node.operator, True
        if node.bodies or node.key in node.block.draft.functions:
            facts, faults = infer(node)
            is_sound = not faults
        elif operator is None:
            facts = [slot.fact if slot else Fact(TensorType(0, None)) for slot in node.outputs]
        else:
            try:
                count = len(node.outputs)
                facts = list(infer_call(operator, tuple(given), tuple(node.attributes), count))
                if node.key == ("", "Reshape", ""):
                    facts = [also_when_empty(call_of(node), facts[0])]
            except Conflict:
                facts, is_sound = [Fact(TensorType(0, None))] * len(node.outputs), False
        for slot, fact in zip(node.outputs, facts, strict=True):
            if slot:
                slot.fact = fact if is_complete(fact.type) else Fact(shapeless(slot.fact.type))
                self.name_sizes(slot)
        return is_sound and not self._forget_if_disputed(node)

    def _forget_if_disputed(self, node: Node) -> bool:
        """Inference takes the engine's side, and what it knows would be folded into other nodes."""
        slots = [*filter(None, node.outputs)]
        if not is_disputed(node, in_sizes=not any(map(known_values, slots)), agreed=self._agreed):
            return False
        for slot in slots:
            type = slot.fact.type  # The rank of a sequence's items may be disputed too.
            slot.fact = Fact(unsized(type) if isinstance(type, TensorType) else shapeless(type))
            self.name_sizes(slot)
        return True


# The simplifications that depend on sizes or on data, which a pattern cannot say.

Step = Callable[[Node], Slot | Sequence[Slot | None] | None]
"""Gives what replaces a node's first output, or each of them, or None to leave the node."""

STEPS: defaultdict[str, list[tuple[Name, Step]]] = defaultdict(list)
"""By standard operator, in the order in which they are tried."""


def step(name: Name, op_types: str) -> Callable[[Step], Step]:
    def register(function: Step) -> Step:
        for op_type in op_types.split():
            STEPS[op_type].append((name, function))
        return function

    return register


def add(op_type: str, first: Slot, /, *args: Any, **keywords: Any) -> Slot:
    """Call an operator, with arguments that become attributes or inputs as the opset has them."""
    return apply(first.block.draft, op_type, first, *args, **keywords)
