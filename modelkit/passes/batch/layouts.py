"""Where the batch lies in a value, and where it may lie after a change of shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from modelkit.protos.elements import Array

Sizes = tuple[int, ...]


class Layout(NamedTuple):
    """An axis of `outer * batch * inner` elements, as when the batch is merged with heads."""

    axis: int
    outer: int = 1
    inner: int = 1

    @property
    def each(self) -> int:
        """The elements of the axis that belong to one sample."""
        return self.outer * self.inner

    def at(self, axis: int) -> Layout:
        return self._replace(axis=axis)


IN_FRONT = Layout(-1)
"""A batch of 1 that was squeezed away. The value gains a first axis for it."""


def elements_before(layout: Layout, shape: Sizes) -> int:
    """How many runs of elements each sample has, in row-major order."""
    return math.prod(shape[: max(layout.axis, 0)]) * layout.outer


def after_reshape(layout: Layout, old: Sizes, new: Sizes, batch: int) -> list[Layout]:
    """The layouts that a change of shape may mean, likeliest first.

    A batch of 1 fits several: [5,1,8] to [5,8] may be tokens times batch, or batch times features.
    It may even have moved, since optimizers write a Transpose of an axis of 1 as a Reshape.
    """
    before = elements_before(layout, old)
    found, prefix = [], 1
    for axis, size in enumerate(new if math.prod(new) else ()):
        if before % prefix == 0 and (prefix * size) % (before * batch) == 0:
            found.append(Layout(axis, before // prefix, prefix * size // (before * batch)))
        prefix *= size
    if alone := [option for option in found if option.each == 1]:
        return alone
    if batch == 1 and 0 not in new:
        found += [IN_FRONT] if before == 1 else []
        found += (option for a, n in enumerate(new) if (option := Layout(a, 1, n)) not in found)

    has_lost_unit = new.count(1) < old.count(1)

    def doubt(option: Layout) -> tuple[bool, ...]:
        is_moved = elements_before(option, new) != before
        is_last = option.axis == len(new) - 1 and (option.each > 1 or is_moved)
        is_merged = option.each > 1 or option == IN_FRONT or (is_moved and has_lost_unit)
        return is_last, is_merged, is_moved, option == IN_FRONT, option.outer > 1

    return sorted(found, key=doubt)


def samples_of(array: Array, layout: Layout, batch: int) -> list[Array]:
    """The samples, each with the axes `outer` and `inner` in the place of the layout's."""
    if layout == IN_FRONT:
        return [array[None, None]]
    before, after = array.shape[: layout.axis], array.shape[layout.axis + 1 :]
    inner = array.shape[layout.axis] // (layout.outer * batch)
    parts = array.reshape(*before, layout.outer, batch, inner, *after)
    return list(np.moveaxis(parts, layout.axis + 1, 0))


def batch_of(samples: Sequence[Array], layout: Layout) -> Array:
    axis = max(layout.axis, 0)
    parts = np.stack(samples, axis + 1)
    shape = parts.shape
    return parts.reshape(*shape[:axis], math.prod(shape[axis : axis + 3]), *shape[axis + 3 :])
