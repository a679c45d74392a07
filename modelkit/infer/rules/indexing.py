"""Operators that take parts of tensors, write them, or put them together."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from modelkit.errors import plural
from modelkit.infer.call import (
    Call,
    all_numbers,
    format_sizes,
    may_match,
    rule,
    small_count,
    unknown_sizes,
)
from modelkit.infer.facts import Fact, clash, either
from modelkit.infer.rules.elementwise import same_shape, stored
from modelkit.infer.rules.layout import as_grid, need_sizes
from modelkit.infer.upstream import ask_onnx
from modelkit.ops import dims
from modelkit.protos.types import Shape, Size

# Operators that take parts of tensors or put them together.

_ENDLESS = 2**31 - 1
"""Exporters write this or more for "to the end". A named size is taken to be smaller."""


@rule("Concat")
def concat(call: Call) -> Fact:
    positions = range(len(call.inputs))
    known = {i: shape for i in positions if (shape := call.shape(i)) is not None}
    if not known:
        return call.result(None)
    first, new = next(iter(known.items()))
    axis = call.axis(call.attribute("axis", 1), len(new))
    for position, shape in known.items():
        if shape == new:
            continue
        faults = [
            f"{m} is not {n} on axis {i}"
            for i, (m, n) in enumerate(zip(new, shape, strict=False))
            if i != axis and clash(m, n)
        ]
        if faults or len(shape) != len(new):
            reason = faults[0] if len(shape) == len(new) else "the ranks differ"
            operands = f"{call.type(first)} and {call.type(position)}"
            call.fail(f"cannot join {operands} along axis {axis}: {reason}")
        new = tuple(map(either, new, shape))
    new = _with(new, axis, dims.total(known[i][axis] if i in known else None for i in positions))
    parts: list[Any] = [call.elements(i) for i in positions] if small_count(new) else [None]
    if None in parts:
        return call.result(new)
    if axis == 0:
        return call.result(new, [value for part in parts for value in part])
    shapes: list[Any] = list(known.values())
    grids = [np.array(part, object).reshape(s) for part, s in zip(parts, shapes, strict=True)]
    return call.result(new, list(np.concatenate(grids, axis).flat))


@rule("Split")
def split(call: Call) -> list[Fact]:
    shape, count = call.shape(0), len(call.results)
    call.need_rank(1, 1)
    stated = call.attribute("num_outputs")
    if stated is not None and call.has(1):
        call.fail("takes either split or num_outputs, not both")
    if stated is None and call.operator.since >= 18 and not call.has(1):
        call.fail("needs either the input split or the attribute num_outputs")
    if stated not in (None, count):
        call.fail(f"has {plural(count, 'output')}, but num_outputs is {stated}")
    if shape is None:
        return [call.result(None)] * count
    axis = call.axis(call.attribute("axis", 0), len(shape))
    whole, sizes = shape[axis], call.argument("split", ())
    if sizes and call.operator.since == 1:  # They may be floats.
        sizes = tuple(stored(size, TensorProto.INT64) for size in sizes)
    if sizes is None:
        sizes = (None,) * count
    elif not sizes and not call.has(1):
        each = dims.ceil_divide(whole, count) if stated else dims.floor_divide(whole, count)
        last = dims.subtract(whole, dims.multiply(each, count - 1)) if stated else each
        if isinstance(whole, int) and (dims.at_most(last, -1) or (not stated and whole % count)):
            call.fail(f"cannot cut axis {axis} of {call.type(0)} into {count} equal parts")
        sizes = (*[each] * (count - 1), last)
    elif len(sizes) != count:
        call.fail(f"has {plural(count, 'output')}, but the sizes are {format_sizes(sizes)}")
    elif clash(dims.total(sizes), whole):
        reason = f"they add up to {dims.total(sizes)}, not {whole}"
        call.fail(f"cannot cut axis {axis} of {call.type(0)} into {format_sizes(sizes)}: {reason}")
    need_sizes(call, sizes)
    grid = as_grid(call, 0)
    if grid is None or not all_numbers(sizes):
        return [call.result(_with(shape, axis, size)) for size in sizes]
    parts = np.split(grid, np.cumsum(sizes)[:-1], axis)
    return [call.result(part.shape, list(part.flat)) for part in parts]


@rule("Slice")
def slice_of(call: Call) -> Fact:
    for position in range(1, len(call.inputs)):
        call.need_rank(position, 1)
    shape = call.shape(0)
    lists = [call.argument(name, "absent") for name in ("starts", "ends", "axes", "steps")]
    lengths = {len(items) for items in lists if isinstance(items, tuple)}
    if len(lengths) > 1:
        call.fail("needs starts, ends, axes and steps to be equally long")
    if shape is None or not lengths:
        return call.result(unknown_sizes(shape))
    count = lengths.pop()
    defaults = [(), (), tuple(range(count)), (1,) * count]
    starts, ends, axes, steps = (
        default if isinstance(items, str) else items or (None,) * count
        for items, default in zip(lists, defaults, strict=True)
    )
    if 0 in steps:
        call.fail("cannot take steps of 0")
    if not all_numbers(axes):
        return call.result(unknown_sizes(shape))
    new, grid = list(shape), as_grid(call, 0)
    for axis, *bounds in zip(call.axes(axes, len(shape)), starts, ends, steps, strict=True):
        new[axis] = _slice_length(shape[axis], *bounds)
        if grid is not None and all_numbers(bounds):
            grid = grid.take(np.array(_slice_range(grid.shape[axis], *bounds), np.intp), axis)
        else:
            grid = None
    return call.result(new, None if grid is None else list(grid.flat))


def _slice_range(size: int, start: int, end: int, step: int) -> range:
    # Going backwards from before the front, ONNX takes the first element and Python takes none.
    return range(size)[max(start, -size) : end : step]


def _slice_length(size: Size, start: Size, end: Size, step: Size) -> Size:
    if size is None or not isinstance(step, int):
        return 0 if size == 0 else None
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        return len(_slice_range(size, start, end, step))
    first, last = _position(start, size), _position(end, size)
    if step < 0:  # The same elements, as a forward slice.
        first, last = dims.add(last, 1), dims.add(dims.maximum(first, 0), 1)
    # This is min(last, size) - max(first, 0), in the form that simplifies best.
    spans = [dims.subtract(high, low) for high in (size, last) for low in (0, first)]
    span = reduce(dims.minimum, spans)
    return dims.ceil_divide(span if span == size else dims.maximum(span, 0), abs(step))


def _position(index: Size, size: Size) -> Size:
    """An index counted from the front. It may still lie beyond either end."""
    if isinstance(index, int) and isinstance(size, str) and abs(index) >= _ENDLESS:
        return size if index > 0 else -1
    if isinstance(index, int):
        return index if index >= 0 else dims.add(index, size)
    # The sign of an index does not matter while the axis is empty, so `S - 1` is from the front.
    if index == size or dims.at_most(dims.minimum(dims.subtract(size, 1), 0), index):
        return index
    is_negative = dims.at_most(dims.add(index, dims.minimum(size, 1)), 0)
    return dims.add(index, size) if is_negative else None


@rule("Gather")
def gather(call: Call) -> Fact:
    shape, index_shape, indices = call.shape(0), call.shape(1), call.values(1)
    if shape is None:
        return call.result(None)
    axis = call.axis(call.attribute("axis"), len(shape))
    call.need_indices(1, axis, shape[axis])
    if index_shape is None:
        return call.result(None)
    new, values = shape[:axis] + index_shape + shape[axis + 1 :], call.values(0)
    if values and len(shape) == 1 and all_numbers(indices):
        return call.result(new, [values[index] for index in indices])
    if not all_numbers(indices) or (grid := as_grid(call, 0)) is None:
        return call.result(new)
    return call.result(new, list(grid.take(np.array(indices, np.intp), axis).flat))


@rule("Pad")
def pad(call: Call) -> Fact:
    call.need_rank(1, 1)
    call.need_rank(3, 0, 1)
    if 0 not in (call.shape(2) or ()):  # Exporters write an empty tensor for no value.
        call.need_scalar(2)
    shape = call.shape(0)
    if shape is None:
        return call.result(None)
    pads = call.argument("paddings" if call.operator.since == 1 else "pads")
    axes = call.argument("axes", range(len(shape)))
    if not all_numbers(axes):
        return call.result(unknown_sizes(shape))
    if pads is None:
        pads = (None,) * (2 * len(axes))
    if len(pads) != 2 * len(axes):
        call.fail(
            f"needs {2 * len(axes)} pads for {call.type(0)}, two an axis, not {format_sizes(pads)}"
        )
    new, emptied = list(shape), []
    for i, axis in enumerate(call.axes(axes, len(shape))):
        new[axis] = dims.total((shape[axis], pads[i], pads[i + len(axes)]))
        if dims.at_most(new[axis], -1):
            call.fail(
                f"cannot use the pads {format_sizes(pads)}: "
                f"they remove more than {call.type(0)} has"
            )
        cuts = [dims.minimum(amount, 0) for amount in (pads[i], pads[i + len(axes)])]
        if dims.at_most(dims.total((shape[axis], *cuts)), 0) and dims.at_most(1, new[axis]):
            emptied.append(axis)
    if emptied and 0 not in new and (mode := call.attribute("mode")) != "constant":
        call.fail(f"has nothing to repeat by {mode} along axis {emptied[0]} of {call.type(0)}")
    return call.result(new)


@rule("CenterCropPad")
def center_crop_pad(call: Call) -> Fact:
    call.need_rank(1, 1)
    call.need_values(1, 0)
    shape, wanted = call.shape(0), call.elements(1)
    if shape is None:
        return call.result(None)
    axes = call.axes(call.attribute("axes") or range(len(shape)), len(shape))
    if wanted is not None and len(wanted) != len(axes):
        call.fail(
            f"needs one size for each of the axes {format_sizes(axes)}, not {format_sizes(wanted)}"
        )
    sizes = dict(zip(axes, wanted or [None] * len(axes), strict=True))
    return call.result([sizes.get(axis, size) for axis, size in enumerate(shape)])


@rule("TopK")
def top_k(call: Call) -> list[Fact]:
    call.need_scalar(1)
    call.need_rank(1, 1)
    shape = call.shape(0)
    if shape is not None:
        axis = call.axis(call.attribute("axis"), len(shape))
        k = call.attribute("k", (call.values(1) or (None,))[0])
        if dims.at_most(k, -1) or dims.at_most(dims.add(shape[axis], 1), k):
            call.fail(f"cannot take {k} elements from axis {axis} of {call.type(0)}")
        if k == 0 and shape[axis] != 0:
            call.fail("needs a positive K, not 0")
        shape = _with(shape, axis, k)
    return [call.result(shape), call.result(shape, output=1)]


def _with(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


# Operators that pick or write elements by index.


@rule("OneHot")
def one_hot(call: Call) -> list[Fact]:
    call.need_scalar(1)
    call.need_shape(2, [2], "off and on")
    call.need_values(1, 0)
    facts, shape = ask_onnx(call), call.shape(0)
    if shape is None:
        return facts
    depth = stored((call.values(1) or (None,))[0], TensorProto.INT64)
    if dims.at_most(depth, -1):
        call.fail(f"needs a depth that is not negative, not {depth}")
    axis = call.axis(call.attribute("axis"), len(shape) + 1)
    return [call.result((*shape[:axis], depth, *shape[axis:]))]


@rule("Compress")
def compress(call: Call) -> Fact:
    call.need_rank(1, 1)
    shape, axis, kept = call.shape(0), call.attribute("axis"), call.values(1)
    if axis is None:
        shape, axis = (None if shape is None else dims.product(shape),), 0
    if shape is None:
        return call.result(None)
    axis, count = call.axis(axis, len(shape)), None
    if all_numbers(kept):  # A condition that is longer than the axis is cut.
        length = shape[axis]
        count = sum(kept[:length]) if isinstance(length, int) else None if any(kept) else 0
    return call.result((*shape[:axis], count, *shape[axis + 1 :]))


@rule("GatherElements ScatterElements Scatter")
def by_elements(call: Call) -> Fact:
    data, indices = call.shape(0), call.shape(1)
    if data is not None:
        call.need_rank(1, len(data))
        axis = call.axis(call.attribute("axis"), len(data))
        call.need_indices(1, axis, data[axis])
        for other, (size, reach) in enumerate(zip(data, indices or (), strict=False)):
            if other != axis and clash(size, reach) and dims.at_most(size, reach):
                call.fail(f"cannot index {call.type(0)} by {call.type(1)}: axis {other} is longer")
    if call.operator.name == "GatherElements":
        values, places = call.values(0), call.values(1)
        is_known = values and len(data or ()) == 1 and all_numbers(places)
        picked = [values[place] for place in places] if is_known and values and places else None
        return call.result(unknown_sizes(data) if indices is None else indices, picked)
    if not may_match(indices, call.shape(2)):
        call.fail(f"needs one update for each index, not {call.type(2)} for {call.type(1)}")
    return call.result(data)


@rule("GatherND")
def gather_nd(call: Call) -> Fact:
    return call.result(_addressed(call, call.bounded("batch_dims", 0) or 0, least=1))


@rule("ScatterND")
def scatter_nd(call: Call) -> Fact:
    if (updates := _addressed(call, 0, least=0)) is not None:
        call.need_shape(2, updates, f"the part of {call.type(0)} that the indices address")
    return same_shape(call)


def _addressed(call: Call, batches: int, least: int) -> Shape | None:
    """The shape of what tuples of at least `least` coordinates pick, after some batch axes."""
    call.need_axes(0, batches + 1)
    call.need_axes(1, batches + 1)
    data, indices = call.shape(0), call.shape(1)
    if data is None or indices is None:
        return None
    if not may_match(data[:batches], indices[:batches]):
        call.fail(f"cannot index {call.type(0)} by {call.type(1)}: the batch axes differ")
    depth, most = indices[-1], len(data) - batches
    if not isinstance(depth, int):
        return None
    if not least <= depth <= most:
        call.fail(f"needs {least} to {most} coordinates in {call.type(0)}, not {call.type(1)}")
    for i, axis in enumerate(range(batches, batches + depth)):
        call.need_indices(1, axis, data[axis], slice(i, None, depth))
    return indices[:-1] + data[batches + depth :]


@rule("TensorScatter")
def tensor_scatter(call: Call) -> Fact:
    if (cache := call.shape(0)) is not None:
        axis = call.axis(call.attribute("axis"), len(cache))
        if axis == 0:
            call.fail("cannot write along the batch axis")
        call.need_shape(1, (*cache[:axis], None, *cache[axis + 1 :]), "that of the cache")
        call.need_shape(2, cache[:1], "one for each sample")
        room = dims.subtract(cache[axis], call.sizes(1, len(cache))[axis])
        if dims.at_most(room, -1):
            call.fail(f"cannot fit {call.type(1)} in {call.type(0)} along axis {axis}")
        if call.attribute("mode") == "linear":
            call.need_values(2, 0, room, "so that the update fits")
    return same_shape(call)


@rule("ReverseSequence")
def reverse_sequence(call: Call) -> Fact:
    call.need_axes(0, 2)
    batch, time = call.bounded("batch_axis", 0, 1), call.bounded("time_axis", 0, 1)
    if batch == time:
        call.fail(f"cannot use axis {batch} for both batch_axis and time_axis")
    x = call.shape(0) or (None, None)
    call.need_shape(1, [x[batch]], "one length for each sample")
    call.need_values(1, 0, x[time])
    return same_shape(call)


@rule("Trilu")
def triangle(call: Call) -> Fact:
    call.need_axes(0, 2)
    call.need_scalar(1)
    return same_shape(call)


@rule("Unique")
def unique(call: Call) -> list[Fact]:
    if (shape := call.shape(0)) is not None and "axis" in call.attributes:
        call.axis(call.attribute("axis"), len(shape))
    return ask_onnx(call)
