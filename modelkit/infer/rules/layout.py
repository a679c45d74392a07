"""Operators that give the same elements another shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from modelkit.infer.call import Call, all_numbers, format_sizes, rule, small_count, unknown_sizes
from modelkit.infer.facts import Fact, clash
from modelkit.infer.rules.elementwise import spread
from modelkit.ops import dims
from modelkit.protos.types import Shape, Size, TensorType


@rule("Reshape")
def reshape(call: Call) -> Fact:
    call.need_rank(1, 1)
    old, target = call.shape(0), call.argument("shape", ())
    if target is None:
        return call.result(None)

    def refuse(reason: str) -> None:
        call.fail(f"cannot turn {call.type(0)} into {format_sizes(target)}: {reason}")

    copies_zero = not call.attribute("allowzero")
    if target.count(-1) > 1:
        refuse("only one size may be -1")
    if any(isinstance(size, int) and size < -1 for size in target):
        refuse("a size is negative")
    if copies_zero and old is not None and 0 in target[len(old) :]:
        refuse("a 0 copies the input's size, and there is no such axis")
    if not copies_zero and 0 in target and -1 in target:
        refuse("-1 could be anything beside a size of 0")
    new = [_reshaped_size(size, axis, old, copies_zero) for axis, size in enumerate(target)]
    if old is None:
        return call.result(new)
    if copies_zero and -1 not in target:
        new = [None if _may_copy(axis, target, old) else size for axis, size in enumerate(new)]
    # Copied axes cancel, even those whose size is unknown. So do named sizes that stay.
    copied = {
        axis
        for axis, (size, own) in enumerate(zip(target, old, strict=False))
        if (copies_zero and size == 0) or (size == own and isinstance(size, str))
    }
    free = target.index(-1) if -1 in target else None
    have = [size for axis, size in enumerate(old) if axis not in copied]
    want = [size for axis, size in enumerate(new) if axis not in copied and axis != free]
    (named, count), (other_named, other_count) = _factors(have), _factors(want)
    # Counts that are a fixed multiple of each other could agree only for an empty tensor.
    is_comparable = named is not None and named == other_named and 0 not in old
    if free is not None:
        if is_comparable and other_count and count % other_count:
            others = dims.product(new[:free] + new[free + 1 :])
            refuse(f"{_count(dims.product(old))} elements do not divide by {_count(others)}")
        new[free] = dims.floor_divide(dims.product(have), dims.product(want))
    elif is_comparable and other_count == count:
        pass
    elif (is_comparable and other_count) or clash(dims.product(old), dims.product(new)):
        refuse(f"{_count(dims.product(old))} elements do not make {_count(dims.product(new))}")
    elif new.count(None) == 1:
        others = dims.product(size for size in new if size is not None)
        if dims.at_most(1, others):
            new[new.index(None)] = dims.floor_divide(dims.product(old), others)
    return call.result(new, call.values(0))


def axes_that_may_copy(call: Call) -> list[int]:
    """Where `reshape` takes a computed size as given, though a run on an empty tensor may not.

    A size of 0 copies the input's, and the run succeeds if another is -1, or is 0 as well.
    """
    old, target = call.shape(0), call.argument("shape") or ()
    open_axes = [axis for axis, size in enumerate(target) if not dims.at_most(1, size)]
    if len(open_axes) < 2 or call.attribute("allowzero") or not old:
        return []
    return [
        axis
        for axis, (size, own) in enumerate(zip(target, old, strict=False))
        if axis in open_axes and isinstance(size, str) and dims.exact_quotient(own, size) is None
    ]


def also_when_empty(call: Call, fact: Fact) -> Fact:
    """A Reshape's output, without the sizes that hold only if no size is copied by chance."""
    unsure = axes_that_may_copy(call)
    if not unsure or not isinstance(fact.type, TensorType) or not fact.type.shape:
        return fact
    unsure += (axis for axis, size in enumerate(call.argument("shape") or ()) if size in (-1, None))
    sizes = (None if axis in unsure else size for axis, size in enumerate(fact.type.shape))
    return Fact(TensorType(fact.type.element, tuple(sizes)))


def _factors(sizes: list[Size]) -> tuple[Size, int]:
    """A product as its named part and its fixed part."""
    named = dims.product(size for size in sizes if not isinstance(size, int))
    return named, math.prod(size for size in sizes if isinstance(size, int))


def _count(size: Size) -> str:
    return format_sizes([size])[1:-1]


def _reshaped_size(size: Size, axis: int, old: Shape | None, copies_zero: bool) -> Size:
    """What one entry of a target means. A computed one may turn out to be -1 or 0."""
    if size == 0 and copies_zero:
        return None if old is None else old[axis]
    if not isinstance(size, str):
        return None if size == -1 else size
    if (old and old[axis : axis + 1] == (size,)) or dims.at_most(int(copies_zero), size):
        return size
    if old is None:
        return None
    rest: Size = size
    for own in old:  # An input's size is not negative, however it is spelt.
        if isinstance(own, str):
            rest = dims.exact_quotient(rest, own) or rest
    if not dims.at_most(0, rest):
        return None
    if not copies_zero or axis >= len(old):
        return size
    # A size that is 0 only for an empty input copies another, and then the counts disagree.
    return size if _vanishes_only_with(rest, old) else None


def _may_copy(axis: int, target: Shape, old: Shape) -> bool:
    """Whether a computed size may be 0 and copy another, while a second axis keeps all empty."""
    size = target[axis]
    if not isinstance(size, str) or axis >= len(old) or size == old[axis]:
        return False
    if _vanishes_only_with(size, (old[axis],)):
        return False

    def vanishes_too(other: Size) -> bool:
        is_related = not dims.names_in(other).isdisjoint(dims.names_in(size))
        return other == 0 or (is_related and not dims.at_most(1, other))

    others = (pair for i, pair in enumerate(zip(target, old, strict=False)) if i != axis)
    return any(vanishes_too(wanted) and vanishes_too(own) for wanted, own in others)


def _vanishes_only_with(size: Size, shape: Shape) -> bool:
    count = dims.product(own for own in shape if own is not None)
    return (
        dims.at_most(1, size)
        or dims.exact_quotient(dims.multiply(count, _coefficient(size)), size) is not None
        or any(dims.at_most(dims.minimum(own, 1), size) for own in shape if isinstance(own, str))
    )


def _coefficient(size: Size) -> Size:
    return dims.substitute(size, dict.fromkeys(dims.names_in(size), 1)) or 1


@rule("Flatten")
def flatten(call: Call) -> Fact:
    shape, axis = call.shape(0), call.attribute("axis")
    _need_axes_from_the_front(call, [axis])
    if shape is None:
        return call.result((1 if axis == 0 else None, None))
    if axis != len(shape):
        axis = call.axis(axis, len(shape))
    return call.result((dims.product(shape[:axis]), dims.product(shape[axis:])), call.values(0))


@rule("Squeeze")
def squeeze(call: Call) -> Fact:
    call.need_rank(1, 1)
    shape, axes = call.shape(0), call.argument("axes", "all")
    _need_axes_from_the_front(call, call.attribute("axes", ()))
    if shape is None or axes is None:
        return call.result(None)
    if isinstance(axes, str):
        if not all(size == 1 or dims.differ(size, 1) for size in shape):
            return call.result(None)
        return call.result([size for size in shape if size != 1], call.values(0))
    if not all_numbers(axes):
        return call.result(unknown_sizes(shape[len(axes) :]))
    if not axes and not all(dims.differ(size, 1) for size in shape):
        return call.result(None)  # Runtimes disagree on whether no axes means all of them.
    dropped = call.axes(axes, len(shape))
    for axis in dropped:
        if clash(shape[axis], 1):
            call.fail(f"cannot remove axis {axis} of {call.type(0)}: {shape[axis]} is not 1")
    return call.result([n for axis, n in enumerate(shape) if axis not in dropped], call.values(0))


@rule("Unsqueeze")
def unsqueeze(call: Call) -> Fact:
    call.need_rank(1, 0, 1)
    shape, axes = call.shape(0), call.argument("axes")
    _need_axes_from_the_front(call, call.attribute("axes", ()))
    if shape is None or axes is None:
        return call.result(None)
    if not all_numbers(axes):
        return call.result(unknown_sizes(shape + axes))
    new = list(shape)
    for axis in sorted(call.axes(axes, len(shape) + len(axes))):
        new.insert(axis, 1)
    return call.result(new, call.values(0))


@rule("Transpose")
def transpose(call: Call) -> Fact:
    shape, order = call.shape(0), call.attribute("perm")
    if shape is None:
        shape = unknown_sizes(order)
    if shape is None:
        return call.result(None)
    if order is None:
        order = range(len(shape))[::-1]
    if sorted(order) != list(range(len(shape))):
        call.fail(
            f"cannot order the axes of {call.type(0)} as {format_sizes(order)}: each is needed once"
        )
    grid = as_grid(call, 0)
    values = None if grid is None else list(grid.transpose(order).flat)
    return call.result([shape[axis] for axis in order], values)


@rule("Expand")
def expand(call: Call) -> Fact:
    call.need_rank(1, 1)
    old, target, values = call.shape(0), call.elements(1), call.values(0)
    if target is None or old is None:
        return call.result(None)
    need_sizes(call, target)
    for m, n in zip(reversed(old), reversed(target), strict=False):
        if clash(m, n) and 1 not in (m, n):
            call.fail(
                f"cannot broadcast {call.type(0)} to {format_sizes(target)}: {m} is not {n} or 1"
            )
    new = call.broadcast(old, target)
    if values is None or small_count(new) is None:
        return call.result(new)
    return call.result(new, spread(values, old, new))


@rule("Tile")
def tile(call: Call) -> Fact:
    shape = call.shape(0)
    if call.operator.since < 6:
        return call.result(unknown_sizes(shape))
    call.need_rank(1, 1)
    repeats = call.elements(1)
    if shape is None or repeats is None:
        return call.result(unknown_sizes(repeats if shape is None else shape))
    if len(repeats) != len(shape):
        call.fail(f"needs one count for each axis of {call.type(0)}, not {format_sizes(repeats)}")
    need_sizes(call, repeats)
    new, grid = tuple(map(dims.multiply, shape, repeats)), as_grid(call, 0)
    if grid is None or not small_count(new):
        return call.result(new)
    return call.result(new, list(np.tile(grid, repeats).flat))


@rule("DepthToSpace SpaceToDepth")
def move_blocks(call: Call) -> Fact:
    call.need_rank(0, 4)
    block = call.attribute("blocksize")
    if block < 1:
        call.fail(f"needs a positive blocksize, not {block}")
    batch, *sizes = call.shape(0) or (None,) * 4
    new = [batch]
    for axis, (size, factor) in enumerate(zip(sizes, (block**2, block, block), strict=True)):
        shrinks = (axis == 0) == (call.operator.name == "DepthToSpace")
        if shrinks and isinstance(size, int) and size % factor:
            call.fail(f"cannot cut {call.type(0)} into blocks: {size} does not divide by {factor}")
        new.append((dims.floor_divide if shrinks else dims.multiply)(size, factor))
    return call.result(new)


def _need_axes_from_the_front(call: Call, axes: Sequence[int]) -> None:
    if call.operator.since < 11 and min(axes, default=0) < 0:
        call.fail(f"cannot use axis {min(axes)}: axes count from the back only from opset 11")


def as_grid(call: Call, position: int) -> Any:
    """The known values of an input as an array of objects, or None."""
    values = call.values(position)
    shape: Any = call.shape(position)
    return (
        None
        if values is None or small_count(shape) is None
        else np.array(values, object).reshape(shape)
    )


def need_sizes(call: Call, sizes: Shape) -> None:
    if any(isinstance(size, int) and size < 0 for size in sizes):
        call.fail(f"cannot use {format_sizes(sizes)}: a size is negative")
