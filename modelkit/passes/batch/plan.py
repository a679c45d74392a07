"""What is found on one way through a graph: where the batch lies, and the edits that it needs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from modelkit.graph.evaluate import constant_data
from modelkit.graph.nodes import Block, Node, Output, Slot, in_order
from modelkit.graph.queries import shape_of
from modelkit.infer.call import spell
from modelkit.passes.batch.edits import Editor
from modelkit.passes.batch.example import Example
from modelkit.passes.batch.layouts import IN_FRONT, Layout, Sizes, samples_of
from modelkit.protos.types import TensorType

_T = TypeVar("_T")
Choice = Node | Slot
"""A node that could put the batch on several axes, or an input that could have it on several."""


class Refusal(Exception):
    def __init__(self, node: Node, reason: str) -> None:
        self.node, self.reason = node, reason


class Plan:
    """The layout of each value that has the batch, under one set of choices."""

    def __init__(self, example: Example, batch: int, taken: Mapping[Choice, int]) -> None:
        self.example, self.batch, self._taken = example, batch, taken
        self._last: dict[Hashable, int] = {}
        self.layouts: dict[Slot, Layout] = {}
        self.outputs: dict[Output, Layout] = {}
        self.options: dict[Choice, int] = {}
        """How many options each choice had, in the order in which they came up."""
        self.edits: dict[Node | Output, list[Callable[[Editor], None]]] = {}

    def choose(self, choice: Choice, options: Sequence[_T], kind: Hashable = None) -> _T:
        """Layers repeat, so the first guess is what the last choice of the same `kind` took."""
        if len(options) > 1:
            self.options[choice] = len(options)
        index = (self._last.get(kind or choice, 0) + self._taken.get(choice, 0)) % len(options)
        if kind:
            self._last[kind] = index
        return options[index]

    def edit(
        self, place: Node | Output, method: Callable[..., None], *args: Any, **more: Any
    ) -> None:
        self.edits.setdefault(place, []).append(lambda editor: method(editor, place, *args, **more))

    def shape(self, node: Node, slot: Slot | None) -> Sizes:
        shape = self.example.shape(slot) if slot else ()
        if shape is None:
            raise Refusal(node, "did not run on the inputs that were tried, and has unknown sizes")
        return shape

    def refuse_mixing(self, node: Node, slot: Slot) -> NoReturn:
        axis, shape = max(self.layouts[slot].axis, 0), spell(self.shape(node, slot))
        raise Refusal(
            node, f"mixes the samples, which lie along axis {axis} of '{slot.name}' {shape}"
        )

    def spread(
        self,
        node: Node,
        use: Node | Output,
        position: int,
        layout: Layout,
        broadcasts: bool = False,
    ) -> None:
        """Give the batch to a value that has none, where `node` needs it to."""
        slot = use.slot if isinstance(use, Output) else use.inputs[position]
        assert slot is not None
        if not isinstance(slot.fact.type, TensorType):
            return
        shape = self.shape(node, slot)
        if broadcasts and shape[layout.axis] == 1 and (self.batch > 1 or layout.each > 1):
            return
        is_fixed = isinstance((shape_of(slot) or shape)[layout.axis], int) if shape else False
        is_simple = layout.each == 1 or self.batch == layout.outer == 1
        if layout == IN_FRONT or shape[layout.axis] != self.batch * layout.each:
            raise Refusal(node, f"sets '{slot.name}' {spell(shape)} against the batch")
        if not is_fixed and not is_simple:
            raise Refusal(node, f"needs '{slot.name}' repeated along an axis of varying size")
        if not self.is_repeated(slot, layout, counts=True):
            raise Refusal(node, f"treats the samples differently, by the values in '{slot.name}'")
        data = constant_data(slot) if self.batch > 1 else None
        self.edit(use, Editor.spread, position, layout, len(shape), data, broadcasts=broadcasts)

    def is_repeated(self, slot: Slot, layout: Layout, *, counts: bool = False) -> bool:
        """Whether all samples have the same. With `counts`, integers may count the samples."""
        if self.batch == 1:
            return True
        data = self.example.data(slot)
        if data is None:
            return False
        first, *others = samples_of(data, layout, self.batch)
        step = others[0] - first if counts and data.dtype.kind == "i" else None
        return all(
            other.tobytes() == (first if step is None else first + number * step).tobytes()
            for number, other in enumerate(others, 1)
        )

    def finish(self, root: Block) -> None:
        """An output that is the same for each sample, such as zeros, has the batch all the same."""
        for output in in_order(root.outputs):
            slot, layout = output.slot, Layout(0)
            shape = self.example.shape(slot) if isinstance(slot.fact.type, TensorType) else None
            is_shared = slot not in self.layouts and slot.node and shape and len(shape) > 1
            if is_shared and shape and shape[0] == self.batch and self.is_repeated(slot, layout):
                self.edit(output, Editor.spread, 0, layout, len(shape), None)
                self.outputs[output] = layout
            elif slot in self.layouts:
                self.outputs[output] = self.layouts[slot]
                if self.batch == 1 and self.layouts[slot].outer > 1 and slot.node:
                    raise Refusal(slot.node, f"would interleave the samples in '{slot.name}'")
