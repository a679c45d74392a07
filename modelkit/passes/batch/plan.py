"""What is found on one way through a graph: where the batch lies, and the edits it needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any, NoReturn, TypeVar

import ml_dtypes
import numpy as np
from onnx import TensorProto

from modelkit.graph import edit
from modelkit.graph.evaluate import constant_data
from modelkit.graph.nodes import Block, Node, Output, Slot, in_order
from modelkit.graph.queries import attributes_of, element_of, operand, producer, result, shape_of
from modelkit.infer.call import all_numbers, format_sizes
from modelkit.passes.batch.layouts import IN_FRONT, Example, Layout, Sizes, samples_of
from modelkit.protos.elements import Array, kind_of
from modelkit.protos.nodes import attribute_value
from modelkit.protos.types import TensorType
from modelkit.protos.weights import MAX_INLINE_BYTES
from modelkit.verification.compare import relative_error

# The nodes and constants that make a graph follow its batch size.
# What a graph computes from sizes keeps its old value, since `Shape` is made to give the old one.
# So a size needs mending only where it meets the samples, however it was computed.


class Editor:
    def __init__(self, source: Slot, axis: int, batch: int) -> None:
        """The new batch size is that of the input `source` along `axis`."""
        self._source, self._axis, self._batch = source, axis, batch
        self._root, self._draft = source.block, source.block.draft

    def reshape(self, node: Node, shape: Sequence[int], axis: int) -> None:
        """Turn a node that only changes the shape into a Reshape."""
        edit.become(node, "Reshape", [node.inputs[0], self._target(shape, axis)])

    def transpose(self, node: Node, order: Sequence[int]) -> None:
        edit.become(node, "Transpose", node.inputs[:1], perm=list(order))

    def move(self, node: Node, around: tuple[int, int], shape: Sequence[int], axis: int) -> None:
        """Reshape by way of the batch in front. `around` are the elements before and after it."""
        data, block = operand(node), node.block
        if around[0] != 1:
            parts = edit.add(block, "Reshape", [data, self._target([around[0], 1, around[1]], 1)])
            data = edit.add(block, "Transpose", [parts], perm=[1, 0, 2])
        if axis:
            order = [*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1)]
            parts = edit.add(block, "Reshape", [data, self._target([1, *shape], 0)])
            data = edit.add(block, "Transpose", [parts], perm=order)
        edit.link_one(node, 0, data)
        self.reshape(node, shape, axis)

    def squeeze(self, node: Node, axes: Sequence[int]) -> None:
        if not axes:
            edit.become(node, "Identity", node.inputs[:1])
        elif self._draft.opset < 13:
            edit.become(node, node.op_type, node.inputs[:1], axes=list(axes))
        else:
            edit.become(node, node.op_type, [node.inputs[0], self._integers(axes)])

    def set_axis(self, node: Node, axis: int) -> None:
        edit.set_attributes(node, axis=axis)

    def set_ends(self, node: Node, ends: Sequence[int]) -> None:
        if self._draft.opset < 10:
            edit.set_attributes(node, ends=list(ends))
        else:
            dtype = np.int64 if element_of(operand(node, 2)) == TensorProto.INT64 else np.int32
            bounded = np.minimum(ends, np.iinfo(dtype).max).astype(dtype)
            edit.link_one(node, 2, self._draft.constant(bounded))

    def rescale(self, node: Node, position: int, length: int, index: int) -> None:
        """Make one of a list of sizes grow with the batch."""
        where = np.arange(length) == index
        grown = edit.add(node.block, "Mul", [operand(node, position), self._size(where)])
        if self._batch > 1:
            grown = edit.add(node.block, "Div", [grown, self._integers(self._batch**where)])
        edit.link_one(node, position, grown)

    def keep_sizes(self, node: Node, where: Array) -> None:
        """Make a Shape or a Size give what it gave for the old batch, at the marked places."""
        slot = result(node)
        if all_numbers(values := slot.fact.values):
            constant = self._integers(np.reshape(np.array(values), where.shape))
            for use in [use for use in slot.uses if isinstance(use, Node)]:
                edit.link(use, [constant if other is slot else other for other in use.inputs])
            edit.become(node, "Identity", [constant])
        else:
            attributes: dict[str, Any] = attributes_of(node)
            sizes = edit.add(node.block, node.op_type, [operand(node)], **attributes)
            sizes = edit.add(node.block, "Mul", [sizes, self._integers(self._batch**where)])
            edit.become(node, "Div", [sizes, self._size(where)])

    def measure_anew(self, output: Output, nodes: Sequence[Node]) -> None:
        """Compute an output from the true sizes, by copies of nodes that are not yet edited."""
        copies: dict[Slot | None, Slot | None] = {}
        for node in nodes:
            copy = edit.copy_node(node, [copies.get(slot, slot) for slot in node.inputs])
            copy.name = ""
            copies.update(zip(node.outputs, copy.outputs, strict=True))
        edit.set_output(output, copies.get(output.slot) or output.slot)

    def draw_for_each(self, node: Node, layout: Layout, shape: Sizes) -> None:
        """Give each sample random numbers of its own."""
        if not node.inputs:
            dtype = attributes_of(node).get("dtype")
            one = tuple(1 if axis == layout.axis else size for axis, size in enumerate(shape))
            like = self._repeated(self._draft.constant(np.zeros(one, np.float32)), layout, len(one))
            edit.set_operator(node, node.op_type + "Like")
            edit.link(node, [like])
            edit.set_attributes(node, shape=None, dtype=attribute_value(dtype) if dtype else 1)
        else:
            self.spread(node, 0, layout, len(shape))

    def spread(
        self, use: Node | Output, position: int, layout: Layout, rank: int, broadcasts: bool = False
    ) -> None:
        """Repeat for each new sample a value that was the same for all the old ones."""
        slot = use.slot if isinstance(use, Output) else operand(use, position)
        if self._batch > 1:
            rows = np.arange(self._batch * layout.each).reshape(layout.outer, self._batch, -1)
            first, data = rows[:, 0].ravel(), constant_data(slot)
            is_stored = slot.tensor is not None or producer(slot, "Constant")
            if data is not None and (is_stored or data.nbytes <= MAX_INLINE_BYTES):
                slot = self._draft.constant(data.take(first, layout.axis), f"{slot.name}_sample")
            else:
                places = self._integers(first)
                slot = edit.add(slot.block, "Gather", [slot, places], axis=layout.axis)
        if layout.each > 1 or not broadcasts:
            slot = self._repeated(slot, layout, rank)
        if isinstance(use, Output):
            edit.set_output(use, slot)
        else:
            edit.link_one(use, position, slot)

    def offset(self, node: Node, axis: int, indices: Sizes, along: int) -> None:
        """Make the indices of each sample point into its own part of the data's `axis`."""
        add, given, count = partial(edit.add, node.block), operand(node, 1), self._size()
        if element_of(given) != TensorProto.INT64:
            given = add("Cast", [given], to=TensorProto.INT64)
        each = self._integers(indices[along] // self._batch)
        numbers = add("Range", [self._integers(0), add("Mul", [count, each]), self._integers(1)])
        column = self._integers([-1] + [1] * (len(indices) - along - 1))
        numbers = add("Reshape", [add("Div", [numbers, each]), column])
        if node.op_type == "Gather":
            size = add("Gather", [add("Shape", [operand(node)]), self._integers(axis)])
            step = add("Div", [size, count])
            given = add("Mod", [given, step])
        else:
            unit = np.arange(indices[-1]) == axis
            step, given = self._integers(unit), add("Mul", [given, self._integers(~unit)])
        edit.link_one(node, 1, add("Add", [given, add("Mul", [numbers, step])]))

    def _target(self, shape: Sequence[int], axis: int) -> Slot:
        """An old shape, in which -1 is a size that varies, with the batch along `axis`."""
        if shape[axis] == -1 or -1 not in shape:
            return self._integers([*shape[:axis], -1, *shape[axis + 1 :]])
        each = self._integers([*shape[:axis], shape[axis] // self._batch, *shape[axis + 1 :]])
        return edit.add(self._root, "Mul", [each, self._size(np.arange(len(shape)) == axis)])

    def _repeated(self, slot: Slot, layout: Layout, rank: int) -> Slot:
        if layout.outer == 1:
            op_type = "Expand" if layout.inner == 1 and self._draft.opset > 7 else "Tile"
            return edit.add(slot.block, op_type, [slot, self._size(np.arange(rank) == layout.axis)])
        places = self._integers(np.arange(layout.each).reshape(layout.outer, 1, layout.inner))
        places = edit.add(self._root, "Tile", [places, self._size([False, True, False])])
        places = edit.add(self._root, "Reshape", [places, self._integers([-1])])
        return edit.add(slot.block, "Gather", [slot, places], axis=layout.axis)

    def _integers(self, values: Sequence[int] | Array | int) -> Slot:
        return self._draft.constant(np.array(values, np.int64))

    @cached_property
    def _one_and_size(self) -> Slot:
        shape = edit.add(self._root, "Shape", [self._source])
        size = edit.add(self._root, "Gather", [shape, self._integers([self._axis])])
        return edit.add(self._root, "Concat", [self._integers([1]), size], axis=0)

    def _size(self, where: Sequence[bool] | Array | bool = True) -> Slot:
        """The new batch size at the marked places, and 1 at the others."""
        return edit.add(self._root, "Gather", [self._one_and_size, self._integers(where)])


_ROUNDINGS = 32
"""By how many steps of their type the rows of a folded constant may differ."""
_T = TypeVar("_T", bound=Hashable)
Choices = frozenset[tuple[Slot, Hashable]]
"""Values that had several options, each with the one that it took."""
DeadEnds = dict[tuple[Slot, Hashable], list[Choices]]
"""For an option of a value, each set of earlier choices with which it has failed."""


class Refusal(Exception):
    def __init__(self, node: Node, reason: str) -> None:
        self.node, self.reason = node, reason


class NoOption(Exception):
    """Every option of a value has failed, given the choices that are its argument."""


class Plan:
    """The layout of each value that has the batch, under choices that avoid the dead ends."""

    def __init__(self, example: Example, batch: int, dead_ends: DeadEnds) -> None:
        self.example, self.batch, self._dead_ends = example, batch, dead_ends
        self.layouts: dict[Slot, Layout] = {}
        self.outputs: dict[Output, Layout] = {}
        self.edits: dict[Node | Output, list[Callable[[Editor], None]]] = {}
        self.repeated: Choices = frozenset()
        """The causes of all that is spread. `(input, False)` is the choice to share an input."""
        self.measured: dict[Slot, list[Node]] = {}
        """The values that are computed from the batch size, each with the nodes that do so."""
        self.taken: dict[tuple[Slot, Hashable], int] = {}
        """The choices, numbered in the order in which they came up."""
        self.causes: defaultdict[Slot | None, Choices] = defaultdict(frozenset)
        """The nearest choices that settle a value's layout, or that it has none."""

    def choose(self, slot: Slot, options: Sequence[_T]) -> _T:
        """The first option that is no dead end."""
        if len(options) == 1:
            return options[0]
        blamed = self.blame(slot.node) if slot.node else self.causes[slot]
        for option in options:
            ends = self._dead_ends.get((slot, option), ())
            if (end := next((end for end in ends if end <= self.taken.keys()), None)) is None:
                self.taken.setdefault((slot, option), len(self.taken))
                self.causes[slot] = frozenset([(slot, option)])
                return option
            blamed |= end
        raise NoOption(blamed)

    def blame(self, node: Node) -> Choices:
        """The choices that decide what becomes of a node."""
        return frozenset().union(*(self.causes[s] for s in (*node.needs(), *node.outputs)))

    def latest(self, choices: Choices) -> int:
        return max((self.taken[choice] for choice in choices), default=-1)

    def edit(self, place: Node | Output, method: Callable[..., None], *args: Any) -> None:
        self.edits.setdefault(place, []).append(lambda editor: method(editor, place, *args))

    def shape(self, node: Node, slot: Slot | None) -> Sizes:
        shape = self.example.shape(slot) if slot else ()
        if shape is None:
            raise Refusal(node, "did not run on the inputs that were tried, and has unknown sizes")
        return shape

    def refuse_mixing(self, node: Node, slot: Slot) -> NoReturn:
        axis, shape = max(self.layouts[slot].axis, 0), format_sizes(self.shape(node, slot))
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
            raise Refusal(node, f"sets '{slot.name}' {format_sizes(shape)} against the batch")
        if not is_fixed and not is_simple:
            raise Refusal(node, f"needs '{slot.name}' repeated along an axis of varying size")
        if not self.is_repeated(slot, layout, counts=True):
            raise Refusal(node, f"treats the samples differently, by the values in '{slot.name}'")
        self.repeated |= self.causes[slot]
        self.edit(use, Editor.spread, position, layout, len(shape), broadcasts)

    def is_repeated(self, slot: Slot, layout: Layout, *, counts: bool = False) -> bool:
        """Whether all samples have the same. With `counts`, integers may count the samples."""
        if self.batch == 1:
            return True
        data = self.example.data(slot)
        if data is None:
            return False
        first, *others = samples_of([data], layout, self.batch)
        if kind_of(data.dtype) in "fc":
            # Narrow types are computed wide, and rounded once.
            steps = _ROUNDINGS if data.itemsize > 2 else 1
            limit = steps * float(ml_dtypes.finfo(data.dtype).eps)
            return all(relative_error(other, first) <= limit for other in others)
        if counts and data.dtype.kind == "i":
            others = [other - n * (others[0] - first) for n, other in enumerate(others, 1)]
        return all(np.array_equal(other, first) for other in others)

    def finish(self, root: Block) -> None:
        """An output that is the same for each sample, such as zeros, has the batch all the same."""
        for output in in_order(root.outputs):
            slot, layout = output.slot, Layout(0)
            shape = self.example.shape(slot) if isinstance(slot.fact.type, TensorType) else None
            has_rows = slot.node and shape and len(shape) > 1 and shape[0] == self.batch
            if slot in self.layouts:
                self.outputs[output] = self.layouts[slot]
                if self.batch == 1 and self.layouts[slot].outer > 1 and slot.node:
                    raise Refusal(slot.node, f"would interleave the samples in '{slot.name}'")
            elif has_rows and shape and self.is_repeated(slot, layout):
                self.edit(output, Editor.spread, 0, layout, len(shape))
                self.outputs[output] = layout
            elif nodes := self.measured.get(slot):
                for node in nodes:
                    if node.bodies or self.layouts.get(operand(node)) == IN_FRONT:
                        raise Refusal(node, f"would give the old batch size to '{slot.name}'")
                self.edit(output, Editor.measure_anew, nodes)
