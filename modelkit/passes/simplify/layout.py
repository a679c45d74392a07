"""Give a Reshape a constant target, merge nodes that only move elements, and undo sequences."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from modelkit.graph.edit import copy_node
from modelkit.graph.nodes import Node, Slot
from modelkit.graph.queries import call_of, operand, producer, result, shape_of
from modelkit.infer.call import all_numbers
from modelkit.ops import dims
from modelkit.passes.simplify.disputed import is_disputed
from modelkit.passes.simplify.no_ops import has_shape_of
from modelkit.passes.simplify.steps import add, step
from modelkit.protos.types import Shape, Size

_RESHAPING = ("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_END = 2**63 - 1
_MAX_PARTS = 64  # Merging a long run of Concats, or listing many parts, would take quadratic time.

_Cut = tuple[int, int, int]
"""The start, end and step of a Slice along one axis."""


@step("merge_layout", " ".join(_RESHAPING))
def two_reshapes(node: Node) -> Slot | None:
    first = producer(operand(node), *_RESHAPING)
    if first is None or not _keeps_order(first) or not _keeps_order(node):
        return None
    source = operand(first)
    old, new = shape_of(source), shape_of(result(node))
    if has_shape_of(source, result(node)):
        return source
    if old is not None and new is not None:
        if axes := _added_ones(old, new):
            return add("Unsqueeze", source, axes=axes)
        if axes := _added_ones(new, old):
            return add("Squeeze", source, axes=axes)
    if new is not None and (target := _target(old, new, [None] * len(new))) is not None:
        return _reshape(source, target)
    if node.op_type == "Reshape" and _copies_alike(node, old):
        return result(copy_node(node, [source, *node.inputs[1:]]))
    return None


@step("shape_folding", "Reshape")
def constant_target(node: Node) -> Slot | None:
    call, new = call_of(node), shape_of(result(node))
    stated = call.argument("shape")
    if stated is None or new is None or all_numbers(stated):
        return None
    if call.attribute("allowzero") and 0 in stated:
        return None
    target = _target(call.shape(0), new, stated)
    return None if target is None else _reshape(operand(node), target)


@step("spelling", "Reshape")
def idle_allowzero(node: Node) -> Slot | None:
    call = call_of(node)
    target = call.argument("shape")
    is_idle = call.attribute("allowzero") and all_numbers(target) and 0 not in target
    return add("Reshape", operand(node), operand(node, 1)) if is_idle else None


@step("merge_layout", "Slice")
def two_slices(node: Node) -> Slot | None:
    first = producer(operand(node), "Slice")
    cuts, later = (_cuts(first), _cuts(node)) if first else (None, None)
    if not first or not cuts or not later:
        return None
    shape = shape_of(operand(first))
    for axis, cut in later.items():
        both = _composed(cuts[axis], cut, shape[axis] if shape else None) if axis in cuts else cut
        if both is None:
            return None
        cuts[axis] = both
    starts, ends, steps = map(list, zip(*cuts.values(), strict=True))
    strides = None if set(steps) == {1} else steps
    return add("Slice", operand(first), starts=starts, ends=ends, axes=list(cuts), steps=strides)


@step("merge_layout", "Concat")
def fewer_parts(node: Node) -> Slot | None:
    """Leave out empty parts, and take in those of a Concat that only this one reads."""
    shape = shape_of(result(node))
    if not shape:
        return None
    axis = call_of(node).attribute("axis", 1) % len(shape)
    parts: list[Slot | None] = []
    for slot in filter(None, node.inputs):
        inner, sizes = producer(slot, "Concat"), shape_of(slot)
        is_few = inner and len(inner.inputs) + len(node.inputs) <= _MAX_PARTS
        is_own = is_few and len(slot.uses) == node.inputs.count(slot) == 1
        if inner and is_own and call_of(inner).attribute("axis", 1) % len(shape) == axis:
            parts += inner.inputs
        elif not sizes or sizes[axis] != 0:
            parts.append(slot)
    return result(copy_node(node, parts)) if parts and parts != node.inputs else None


def _keeps_order(node: Node) -> bool:
    """A Transpose does if it moves only axes of size 1."""
    if node.op_type != "Transpose":
        return True
    shape = shape_of(operand(node))
    if shape is None:
        return False
    order = call_of(node).attribute("perm") or range(len(shape))[::-1]
    moved = [axis for axis in order if shape[axis] != 1]
    return moved == sorted(moved)


def _added_ones(short: Shape, long: Shape) -> list[int] | None:
    """The axes at which sizes of 1 turn one shape into the other."""
    axes, left = [], list(short)
    for axis, size in enumerate(long):
        if left and size == left[0] and size is not None:
            del left[0]
        elif size == 1:
            axes.append(axis)
        else:
            return None
    return None if left else axes


def _target(old: Shape | None, new: Shape, stated: Sequence[Size]) -> list[int] | None:
    """Numbers that reshape `old` into `new` at every size, where 0 copies and -1 is the rest.

    Beside a size that may be 0, a -1 has no meaning, so it is there only if it was `stated`.
    """
    target = []
    for axis, (size, given) in enumerate(zip(new, stated, strict=True)):
        own = old[axis] if old and axis < len(old) else None
        if isinstance(size, int) and size > 0:
            target.append(size)
        elif given == 0 or (own is not None and own in (size, given)):
            target.append(0)
        else:
            target.append(-1)
    if -1 not in target:
        return target
    is_safe = 0 not in target or stated[target.index(-1)] == -1
    return target if target.count(-1) == 1 and is_safe else None


def _reshape(slot: Slot, target: list[int]) -> Slot:
    return add("Reshape", slot, shape=np.array(target, np.int64))


def _copies_alike(node: Node, other: Shape | None) -> bool:
    """Whether each entry of a target that may be 0 would copy the same size from another shape."""
    call = call_of(node)
    own, target = call.shape(0), call.argument("shape")
    if call.attribute("allowzero") or target is None:
        return bool(call.attribute("allowzero"))

    def is_alike(axis: int) -> bool:
        if own is None or other is None:
            return False
        return axis >= len(own) or (
            own[axis] is not None and other[axis : axis + 1] == (own[axis],)
        )

    return all(size == -1 or dims.at_most(1, size) or is_alike(i) for i, size in enumerate(target))


def _cuts(node: Node) -> dict[int, _Cut] | None:
    call = call_of(node)
    starts, ends, shape = call.argument("starts"), call.argument("ends"), call.shape(0)
    if not all_numbers(starts) or not all_numbers(ends):
        return None
    axes = call.argument("axes", range(len(starts)))
    steps = call.argument("steps", (1,) * len(starts))
    if not all_numbers(axes) or not all_numbers(steps) or (not shape and min(axes, default=0) < 0):
        return None
    counted = [axis % len(shape) for axis in axes] if shape else axes
    return dict(zip(counted, zip(starts, ends, steps, strict=True), strict=True))


def _composed(first: _Cut, second: _Cut, size: Size) -> _Cut | None:
    """One cut that takes what two do, whatever the size if that is not known."""
    (start, end, stride), (later_start, later_end, later_stride) = first, second
    if min(stride, later_stride) < 0:
        return None
    if isinstance(size, int):
        taken = range(size)[slice(*first)][slice(*second)]
        return (taken[0], taken[-1] + 1, min(taken.step, size)) if taken else (0, 0, 1)
    if stride != 1 or min(start, later_start) < 0:
        return None
    if min(end, later_end) >= 0:
        last = min(end, start + later_end)
    elif max(end, later_end) < 0:
        last = max(end + later_end, -_END)
    elif max(end, later_end) == _END:
        last = min(end, later_end)
    else:
        return None
    return min(start + later_start, _END), last, later_stride


# Sequences that are built only to be taken apart.

_TAKING_APART = ("ConcatFromSequence", "SequenceAt", "SequenceLength")


@step("sequences", " ".join(_TAKING_APART))
def from_items(node: Node) -> Slot | None:
    readers = {use.op_type if isinstance(use, Node) else None for use in operand(node).uses}
    if not readers <= {*_TAKING_APART, "SequenceInsert"}:  # It would stay, beside the new nodes.
        return None
    call, items = call_of(node), _items(operand(node))
    if items is None:
        return None
    if node.op_type == "SequenceLength":
        return node.block.draft.constant(np.array(len(items), np.int64))
    if node.op_type == "SequenceAt":
        position = call.number(1)
        return items[position] if position in range(-len(items), len(items)) else None
    axis = call.attribute("axis")
    if call.attribute("new_axis"):
        items = [add("Unsqueeze", item, axes=[axis]) for item in items]
    return add("Concat", *items, axis=axis) if items else None


def _items(sequence: Slot) -> list[Slot] | None:
    """The items of a sequence, if they are known. The driver drops the new nodes that go unused."""
    insertions = []
    while insertion := producer(sequence, "SequenceInsert"):
        insertions.append(insertion)
        sequence = operand(insertion)
    first = producer(sequence, "SequenceConstruct", "SequenceEmpty", "SplitToSequence")
    if first is None or is_disputed(first):
        return None
    items = _parts(first) if first.op_type == "SplitToSequence" else [*filter(None, first.inputs)]
    if items is None:
        return None
    for insertion in reversed(insertions):
        call = call_of(insertion)
        position = call.number(2) if call.has(2) else len(items)
        if position not in range(-len(items), len(items) + 1):
            return None
        items.insert(position, operand(insertion, 1))
    return items


def _parts(node: Node) -> list[Slot] | None:
    call, whole = call_of(node), operand(node)
    axis, shape, sizes = call.attribute("axis"), shape_of(whole), call.argument("split", (1,))
    if not all_numbers(sizes):
        return None
    if not call.shape(1):  # One size for all parts, of which the last may be shorter.
        length = shape[axis] if shape else None
        if not isinstance(length, int) or not 0 < length <= sizes[0] * _MAX_PARTS:
            return None
        sizes = tuple(min(sizes[0], length - start) for start in range(0, length, sizes[0]))
    if not call.has(1) and not call.attribute("keepdims"):
        return [add("Gather", whole, np.array(i, np.int64), axis=axis) for i in range(len(sizes))]
    split = add("Split", whole, split=[*sizes], axis=axis).node
    return [*filter(None, split.outputs)] if split else None
