"""Operators that pick or write elements by index."""

from __future__ import annotations

from onnx import TensorProto

from modelkit.infer.call import Call, all_numbers, may_match, rule, unknown_sizes
from modelkit.infer.facts import Fact
from modelkit.infer.rules.elementwise import same_shape, stored
from modelkit.infer.shapes import clash
from modelkit.infer.upstream import ask_onnx
from modelkit.ops import dims
from modelkit.protos.types import Shape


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
