"""The nodes and constants that make a graph follow its batch size.

What a graph computes from sizes keeps its old value, since `Shape` is made to give the old one.
So a size needs mending only where it meets the samples, however it was computed.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from onnx import TensorProto

from modelkit.graph.nodes import Node, Output, Slot
from modelkit.protos.attributes import attribute_value
from modelkit.protos.elements import Array
from modelkit.protos.weights import HOLD_ABOVE
from modelkit.rewriting.batch.layouts import Layout, Sizes
from modelkit.rewriting.reading import attributes_of, element_of, operand, producer, result
from modelkit.rewriting.surgery import add, set_attributes, set_output


class Editor:
    def __init__(self, source: Slot, axis: int, batch: int) -> None:
        """The new batch size is that of the input `source` along `axis`."""
        self._source, self._axis, self._batch = source, axis, batch
        self._root, self._draft = source.block, source.block.draft
        self._vectors: dict[tuple[int, int], Slot] = {}

    def set_list(self, node: Node, position: int, values: Sequence[int]) -> None:
        node.inputs[position] = self._integers(values)

    def reshape(self, node: Node, shape: Sequence[int], axis: int) -> None:
        """Turn a node that only changes the shape into a Reshape."""
        node.op_type, node.attributes = "Reshape", ()
        node.inputs = [node.inputs[0], self._target(shape, axis)]

    def transpose(self, node: Node, order: Sequence[int]) -> None:
        node.op_type, node.inputs, node.attributes = "Transpose", node.inputs[:1], ()
        set_attributes(node, perm=list(order))

    def move(self, node: Node, around: tuple[int, int], shape: Sequence[int], axis: int) -> None:
        """Reshape by way of the batch in front. `around` are the elements before and after it."""
        data, block = operand(node), node.block
        if around[0] != 1:
            parts = add(block, "Reshape", [data, self._target([around[0], 1, around[1]], 1)])
            data = add(block, "Transpose", [parts], perm=[1, 0, 2])
        if axis:
            order = [*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1)]
            parts = add(block, "Reshape", [data, self._target([1, *shape], 0)])
            data = add(block, "Transpose", [parts], perm=order)
        node.inputs[0] = data
        self.reshape(node, shape, axis)

    def squeeze(self, node: Node, axes: Sequence[int]) -> None:
        node.inputs, node.attributes = node.inputs[:1], ()
        if not axes:
            node.op_type = "Identity"
        elif self._draft.opset < 13:
            set_attributes(node, axes=list(axes))
        else:
            node.inputs.append(self._integers(axes))

    def set_axis(self, node: Node, axis: int) -> None:
        set_attributes(node, axis=axis)

    def set_ends(self, node: Node, ends: Sequence[int]) -> None:
        if self._draft.opset < 10:
            set_attributes(node, ends=list(ends))
        else:
            dtype = np.int64 if element_of(operand(node, 2)) == TensorProto.INT64 else np.int32
            bounded = np.minimum(ends, np.iinfo(dtype).max).astype(dtype)
            node.inputs[2] = self._draft.constant(bounded)

    def rescale(self, node: Node, position: int, length: int, index: int) -> None:
        """Make one of a list of sizes grow with the batch."""
        grown = add(node.block, "Mul", [operand(node, position), self._vector(length, index)])
        if self._batch > 1:
            grown = add(node.block, "Div", [grown, self._old_vector(length, index)])
        node.inputs[position] = grown

    def keep_sizes(self, node: Node, length: int, index: int) -> None:
        """Make a Shape, or with a `length` of 0 a Size, give what it gave for the old batch."""
        slot = result(node)
        values = slot.fact.values
        if values and all(isinstance(value, int) for value in values):
            constant = self._integers(np.reshape(np.array(values), (length,) if length else ()))
            for use in slot.uses:
                if isinstance(use, Node):
                    use.inputs = [constant if other is slot else other for other in use.inputs]
            node.op_type, node.inputs, node.attributes = "Identity", [constant], ()
            return
        sizes = add(node.block, node.op_type, [operand(node)])
        assert sizes.node is not None
        sizes.node.attributes = node.attributes
        if self._batch > 1:
            old = self._old_vector(length, index) if length else self._integers(self._batch)
            sizes = add(node.block, "Mul", [sizes, old])
        count = self._vector(length, index) if length else self._scalar
        node.op_type, node.inputs, node.attributes = "Div", [sizes, count], ()

    def draw_for_each(self, node: Node, layout: Layout, shape: Sizes) -> None:
        """Give each sample random numbers of its own."""
        if not node.inputs:
            dtype = attributes_of(node).get("dtype")
            one = tuple(1 if axis == layout.axis else size for axis, size in enumerate(shape))
            like = self._repeated(self._draft.constant(np.zeros(one, np.float32)), layout, len(one))
            node.op_type, node.inputs = node.op_type + "Like", [like]
            set_attributes(node, shape=None, dtype=attribute_value(dtype) if dtype else 1)
        else:
            self.spread(node, 0, layout, len(shape), None)

    def spread(
        self,
        use: Node | Output,
        position: int,
        layout: Layout,
        rank: int,
        data: Array | None,
        *,
        broadcasts: bool = False,
    ) -> None:
        """Repeat for each new sample a value that was the same for all the old ones."""
        slot = use.slot if isinstance(use, Output) else operand(use, position)
        first = np.arange(layout.outer)[:, None] * self._batch * layout.inner
        first = (first + np.arange(layout.inner)).ravel()
        is_stored = slot.tensor is not None or producer(slot, "Constant")
        if self._batch > 1 and data is not None and (is_stored or data.nbytes <= HOLD_ABOVE):
            slot = self._draft.constant(data.take(first, layout.axis), f"{slot.name}_sample")
        elif self._batch > 1:
            slot = add(slot.block, "Gather", [slot, self._integers(first)], axis=layout.axis)
        if layout.each > 1 or not broadcasts:
            slot = self._repeated(slot, layout, rank)
        if isinstance(use, Output):
            set_output(use, slot)
        else:
            use.inputs[position] = slot

    def offset(self, node: Node, axis: int, indices: Sizes, along: int) -> None:
        """Make the indices of each sample point into its own part of the data's `axis`."""
        block, given = node.block, operand(node, 1)
        if element_of(given) != TensorProto.INT64:
            given = add(block, "Cast", [given], to=TensorProto.INT64)
        each = indices[along] // self._batch
        stop = add(self._root, "Mul", [self._scalar, self._integers(each)])
        numbers = add(self._root, "Range", [self._integers(0), stop, self._integers(1)])
        numbers = add(self._root, "Div", [numbers, self._integers(each)])
        column = self._integers([-1] + [1] * (len(indices) - along - 1))
        numbers = add(self._root, "Reshape", [numbers, column])
        if node.op_type == "Gather":
            size = add(
                block, "Gather", [add(block, "Shape", [operand(node)]), self._integers(axis)]
            )
            step = add(block, "Div", [size, self._scalar])
            given = add(block, "Mod", [given, step])
        else:
            unit = np.arange(indices[-1]) == axis
            step, given = self._integers(unit), add(block, "Mul", [given, self._integers(~unit)])
        node.inputs[1] = add(block, "Add", [given, add(block, "Mul", [numbers, step])])

    def _target(self, shape: Sequence[int], axis: int) -> Slot:
        """An old shape, in which -1 is a size that varies, with the batch along `axis`."""
        if shape[axis] == -1 or -1 not in shape:
            return self._integers([*shape[:axis], -1, *shape[axis + 1 :]])
        each = self._integers([*shape[:axis], shape[axis] // self._batch, *shape[axis + 1 :]])
        return add(self._root, "Mul", [each, self._vector(len(shape), axis)])

    def _repeated(self, slot: Slot, layout: Layout, rank: int) -> Slot:
        if layout.outer == 1:
            op_type = "Expand" if layout.inner == 1 and self._draft.opset > 7 else "Tile"
            return add(slot.block, op_type, [slot, self._vector(rank, layout.axis)])
        places = self._integers(np.arange(layout.each).reshape(layout.outer, 1, layout.inner))
        places = add(self._root, "Tile", [places, self._vector(3, 1)])
        places = add(self._root, "Reshape", [places, self._integers([-1])])
        return add(slot.block, "Gather", [slot, places], axis=layout.axis)

    def _integers(self, values: Sequence[int] | Array | int) -> Slot:
        return self._draft.constant(np.array(values, np.int64))

    @cached_property
    def _shape(self) -> Slot:
        return add(self._root, "Shape", [self._source])

    @cached_property
    def _scalar(self) -> Slot:
        return add(self._root, "Gather", [self._shape, self._integers(self._axis)])

    def _vector(self, length: int, index: int) -> Slot:
        """Ones, with the batch size at `index`."""
        if (length, index) not in self._vectors:
            if length == 1:
                vector = add(self._root, "Gather", [self._shape, self._integers([self._axis])])
            else:
                before, after = (
                    [self._integers([1] * count)] if count else []
                    for count in (index, length - index - 1)
                )
                vector = add(self._root, "Concat", [*before, self._vector(1, 0), *after], axis=0)
            self._vectors[length, index] = vector
        return self._vectors[length, index]

    def _old_vector(self, length: int, index: int) -> Slot:
        return self._integers([self._batch if i == index else 1 for i in range(length)])
