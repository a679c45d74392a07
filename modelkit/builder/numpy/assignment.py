"""`x[index] = update`, which makes a new tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from modelkit.builder.array_functions import implements
from modelkit.builder.calls.literals import dtype_of
from modelkit.builder.numpy.core import draft, known_values, node, refine, sizes, tensor
from modelkit.builder.numpy.creation import LISTED_POSITIONS, asarray, full, positions
from modelkit.builder.numpy.indexing import coordinates, sliced
from modelkit.builder.numpy.keys import Part, array_place, array_sizes, parse, without_masks
from modelkit.builder.numpy.logic import where
from modelkit.builder.numpy.shapes import (
    broadcast_to,
    expand_dims,
    moveaxis,
    permute,
    ravel,
    require_broadcast,
    reshape,
    squeeze,
    with_rank,
)
from modelkit.builder.value import Value
from modelkit.errors import MIXED_TYPES, BuildTypeError, UnsupportedError
from modelkit.graph.nodes import Slot
from modelkit.infer.shapes import clash


@implements(operator.setitem)
def setitem(x: Any, index: Any, update: Any) -> Value:
    if x._is_weak:
        raise BuildTypeError(f"{x._described} is a number, and cannot be assigned to")
    update, parts = as_update(x, update), parse(x, index)
    chosen = [part for part in parts if not part.is_whole and part.kind != "gap"]
    if len(chosen) == 1 and chosen[0].kind == "mask":
        mask, axis = chosen[0].key, chosen[0].axis
        after = x.ndim - axis - mask.ndim
        if all(size == 1 for size in sizes(update)[: max(0, update.ndim - after)]):
            # Every chosen place gets the same, so their number is not needed.
            update = _fitted(update, x.shape[x.ndim - after :])
            mask = expand_dims(mask, range(mask.ndim, mask.ndim + after))
            return refine(where(mask, update, x), sizes(x))
    own_axes = [part.axis for part in parts if part.kind == "mask" and part.key.ndim == 0]
    has_arrays = any(part.kind == "array" for part in parts)  # A mask repeats no position.
    result = _scatter(*without_masks(x, parts), update, has_arrays)
    return squeeze(result, [axis + i for i, axis in enumerate(own_axes)])


def as_update(x: Value, update: Any) -> Value:
    """What is assigned takes its target's type. Without `promote`, only a literal does."""
    value = asarray(update, x.dtype) if draft().tracing.promotes else tensor(update, x.dtype)
    if dtype_of(value) != x.dtype:
        raise UnsupportedError(
            f"cannot assign {value.type} to part of {x._described}",
            hint="convert the operand with astype",
            code=MIXED_TYPES,
        )
    return value


def _scatter(x: Value, parts: list[Part], update: Value, has_arrays: bool) -> Value:
    """ScatterND indexes leading axes, so the axes that are not taken whole go to the front."""
    array_rank = len(array_sizes(parts))
    chosen = [p for p in parts if p.kind not in ("new", "gap") and not p.is_whole]
    cuts = [part for part in chosen if part.kind == "slice"]
    whole = [part for part in parts if part.is_whole]
    # The positions form a grid: the axes of the arrays, then one axis for each slice.
    keys = []
    for part in chosen:
        key, after = part.key, len(cuts) * (part.kind == "array")
        if part.kind == "slice":
            key, after = _positions(x, part), sum(cut.axis > part.axis for cut in cuts)
        keys.append(key[(..., *[None] * after)] if after else key)
    grid = coordinates(keys) if keys else None
    measured = [*(() if grid is None else grid.shape[:-1]), *(x.shape[part.axis] for part in whole)]

    # For each axis of `x[index]`, its place in `measured`, or None if the index made it.
    places = {part.axis: array_rank + i for i, part in enumerate(cuts + whole)}
    basic = [part for part in parts if part.kind in ("slice", "new")]
    layout = [places[part.axis] if part.kind == "slice" else None for part in basic]
    layout[array_place(parts) : array_place(parts)] = range(array_rank)
    update = _fitted(update, [1 if i is None else measured[i] for i in layout])
    update = _rearranged(update, layout)
    varies = any(size != 1 for size in sizes(with_rank(update, len(measured)))[:array_rank])
    update = broadcast_to(update, measured)
    if grid is None:
        return update
    front = [part.axis for part in chosen]
    may_repeat = has_arrays and varies and not _are_distinct(x, parts)
    x = moveaxis(x, front, range(len(front)))
    result = node("ScatterND", x, grid, _last_updates(x, grid, update) if may_repeat else update)
    return moveaxis(result, range(len(front)), front)


def _are_distinct(x: Value, parts: list[Part]) -> bool:
    """Whether the arrays of an index are known to name no position twice."""
    arrays, shape = [part for part in parts if part.kind == "array"], array_sizes(parts)
    keys = []
    for part in arrays:
        key, size = tensor(part.key), sizes(x)[part.axis]
        if _counts_up(key._slot) and sizes(key) == shape and None not in shape:
            return True
        known = key.const_value
        if known is not None and (isinstance(size, int) or np.all(known >= 0) or np.all(known < 0)):
            keys.append(known % size if isinstance(size, int) and size else known)
    if not keys or (rows := np.stack(np.broadcast_arrays(*keys), -1)).shape[:-1] != shape:
        return False
    return len(np.unique(rows.reshape(-1, len(keys)), axis=0)) == math.prod(rows.shape[:-1])


def _counts_up(slot: Slot) -> bool:
    """Whether it is a Range of natural numbers."""
    if not slot.node or slot.node.key != ("", "Range", ""):
        return False
    start, _, step = (known_values(Value(bound)) for bound in filter(None, slot.node.inputs))
    return bool(start and step and start[0] >= 0 and step[0] > 0)


def _last_updates(x: Value, grid: Value, update: Value) -> Value:
    """Each update as the last one for its position, since ScatterND writes them in any order."""
    *shape, depth = grid.shape
    count, total = math.prod(shape), math.prod(x.shape[:depth])
    places = node("GatherND", reshape(positions(total), x.shape[:depth]), grid)
    # Before ScatterElements could take the largest, runtimes took its updates in order.
    keywords = {"reduction": "max"} if draft().opset >= 18 else {}
    last = node("ScatterElements", full([total], 0), ravel(places), positions(count), **keywords)
    rows = reshape(update, [count, *x.shape[depth:]])
    return node("Gather", rows, node("Gather", last, places))


def _positions(x: Value, part: Part) -> Any:
    size, key = x.shape[part.axis], part.key
    if any(isinstance(number, Value) for number in (size, key.start, key.stop, key.step)):
        return sliced(node("Range", 0, size, 1), {0: key})
    taken = range(size)[key]
    if len(taken) <= LISTED_POSITIONS:
        return np.array(taken, np.int64)
    return node("Range", taken.start, taken.stop, taken.step)


def _fitted(update: Value, shape: Sequence[Any]) -> Value:
    """An update that broadcasts to a shape. NumPy lets it have more axes, if their size is 1."""
    surplus = range(update.ndim - len(shape))
    if not any(clash(sizes(update)[axis], 1) for axis in surplus):
        update = squeeze(update, surplus)
    require_broadcast(update, shape)
    return update


def _rearranged(update: Value, layout: list[int | None]) -> Value:
    """An update for axes in NumPy's order, made to broadcast over the same in ScatterND's."""
    own = layout[len(layout) - update.ndim :]
    update = squeeze(update, [axis for axis, place in enumerate(own) if place is None])
    kept = [place for place in own if place is not None]
    if not kept:
        return update
    update = permute(update, np.argsort(kept).tolist())
    first, count = min(kept), sum(place is not None for place in layout)
    return expand_dims(update, [i - first for i in range(first, count) if i not in kept])
