"""The same elements in another arrangement."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from modelkit.builder.numpy.core import broadcast_sizes, size_of
from modelkit.builder.value import Value
from modelkit.xp._calling import (
    Array,
    Axes,
    Length,
    Shape,
    call,
    call_any,
)


def broadcast_arrays(*arrays: Array) -> tuple[Value, ...]:
    """Stretch arrays to one shape."""
    return tuple(call_any(np.broadcast_arrays, *arrays)) if arrays else ()


def broadcast_shapes(*shapes: Sequence[Length]) -> tuple[Any, ...]:
    """The shape that these broadcast to. Sizes may be symbols."""
    known = broadcast_sizes(*(tuple(map(size_of, shape)) for shape in shapes))
    result: list[Any] = [1] * len(known)
    for shape in shapes:
        for axis, size in enumerate(shape, len(known) - len(shape)):
            own: Any = result[axis]
            if known[axis] is not None:
                result[axis] = size if size_of(size) == known[axis] else own
            else:  # The larger of the two, unless one is 0.
                result[axis] = np.maximum(own, size) * np.minimum(np.minimum(own, size), 1)
    return tuple(result)


def broadcast_to(x: Array, /, shape: Shape) -> Value:
    """Stretch an array to a shape."""
    return call(np.broadcast_to, x, shape)


def concat(arrays: Sequence[Array], /, *, axis: int | None = 0) -> Value:
    """Join arrays along an axis that they have."""
    return call(np.concatenate, arrays, axis)


def stack(arrays: Sequence[Array], /, *, axis: int = 0) -> Value:
    """Join arrays along a new axis."""
    return call(np.stack, arrays, axis)


def unstack(x: Array, /, *, axis: int = 0) -> tuple[Value, ...]:
    """The parts along an axis, whose size must be known."""
    return tuple(moveaxis(x, axis, 0))


def expand_dims(x: Array, /, axis: Axes = 0) -> Value:
    """Add axes of size 1."""
    return call(np.expand_dims, x, axis)


def squeeze(x: Array, /, axis: Axes) -> Value:
    """Remove axes of size 1."""
    return call(np.squeeze, x, axis)


def flip(x: Array, /, *, axis: Axes | None = None) -> Value:
    """Reverse axes."""
    return call(np.flip, x, axis)


def moveaxis(x: Array, source: Axes, destination: Axes, /) -> Value:
    """Move axes, and keep the order of the others."""
    return call(np.moveaxis, x, source, destination)


def permute_dims(x: Array, /, axes: Sequence[int]) -> Value:
    """Put the axes in another order."""
    return call(np.transpose, x, axes)


def repeat(x: Array, repeats: int | Array, /, *, axis: int | None = None) -> Value:
    """Repeat each element."""
    return call(np.repeat, x, repeats, axis)


def reshape(x: Array, /, shape: Shape, *, copy: bool | None = None) -> Value:
    """Give an array another shape."""
    result = call(np.reshape, x, shape)
    return result.copy() if copy else result


def roll(x: Array, /, shift: Shape, *, axis: Axes | None = None) -> Value:
    """Shift elements round."""
    return call(np.roll, x, shift, axis)


def tile(x: Array, repetitions: Sequence[Length], /) -> Value:
    """Repeat a whole array."""
    return call(np.tile, x, repetitions)


def take(x: Array, indices: Array, /, *, axis: int | None = None) -> Value:
    """The elements at some positions of an axis."""
    return call(np.take, x, indices, axis)


def take_along_axis(x: Array, indices: Array, /, *, axis: int = -1) -> Value:
    """For each row along an axis, the elements at its own positions."""
    return call(np.take_along_axis, x, indices, axis)
