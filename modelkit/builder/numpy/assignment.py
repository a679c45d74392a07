"""`x[index] = update`, which makes a new tensor."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from modelkit.builder.array_functions import implements
from modelkit.builder.calls.literals import dtype_of
from modelkit.builder.numpy.core import draft, node, refine, size_of, sizes, tensor
from modelkit.builder.numpy.creation import asarray
from modelkit.builder.numpy.indexing import coordinates, sliced
from modelkit.builder.numpy.keys import Part, array_place, array_sizes, parse, without_masks
from modelkit.builder.numpy.logic import where
from modelkit.builder.numpy.shapes import (
    broadcast_to,
    expand_dims,
    moveaxis,
    permute,
    require_broadcast,
    squeeze,
)
from modelkit.builder.value import Value
from modelkit.errors import BuildTypeError
from modelkit.infer.shapes import clash

_LISTED_POSITIONS = 1024
"""A slice of more positions is computed by the graph, not stored in it."""


@implements(operator.setitem)
def setitem(x: Value, index: Any, update: Any) -> Value:
    if x._is_weak:
        raise BuildTypeError(f"{x._described} is a number, and cannot be assigned to")
    update = asarray(update, x.dtype) if draft().promotes else tensor(update, x.dtype)
    if dtype_of(update) != x.dtype:
        raise BuildTypeError(
            f"cannot assign {update.type} to part of {x._described}; "
            "convert the operand with astype"
        )
    parts = parse(x, index)
    chosen = [part for part in parts if not part.is_whole and part.kind != "gap"]
    if len(chosen) == 1 and chosen[0].kind == "mask":
        mask, axis = chosen[0].key, chosen[0].axis
        after = x.ndim - axis - mask.ndim
        if all(size == 1 for size in sizes(update)[: max(0, update.ndim - after)]):
            # Every chosen place gets the same, so their number is not needed.
            update = _fitted(update, sizes(x)[x.ndim - after :])
            mask = expand_dims(mask, range(mask.ndim, mask.ndim + after))
            return refine(where(mask, update, x), sizes(x))
    own_axes = [part.axis for part in parts if part.kind == "mask" and part.key.ndim == 0]
    result = _scatter(*without_masks(x, parts), update)
    return squeeze(result, [axis + i for i, axis in enumerate(own_axes)])


def _scatter(x: Value, parts: list[Part], update: Value) -> Value:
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
    update = _fitted(update, tuple(1 if i is None else size_of(measured[i]) for i in layout))
    update = broadcast_to(_rearranged(update, layout), measured)
    if grid is None:
        return update
    front = [part.axis for part in chosen]
    result = node("ScatterND", moveaxis(x, front, range(len(front))), grid, update)
    return moveaxis(result, range(len(front)), front)


def _positions(x: Value, part: Part) -> Any:
    size, key = x.shape[part.axis], part.key
    if any(isinstance(number, Value) for number in (size, key.start, key.stop, key.step)):
        return sliced(node("Range", 0, size, 1), {0: key})
    taken = range(size)[key]
    if len(taken) <= _LISTED_POSITIONS:
        return np.array(taken, np.int64)
    return node("Range", taken.start, taken.stop, taken.step)


def _fitted(update: Value, shape: tuple[Any, ...]) -> Value:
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
