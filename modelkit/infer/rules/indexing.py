"""Operators that pick or write elements by index."""

from __future__ import annotations

from onnx import TensorProto

from modelkit.infer import dims
from modelkit.infer.call import Call, rule, unknown_sizes
from modelkit.infer.facts import Fact
from modelkit.infer.rules.elementwise import stored
from modelkit.infer.shapes import merge
from modelkit.infer.upstream import ask_onnx
from modelkit.protos.types import TensorType


@rule("OneHot")
def one_hot(call: Call) -> list[Fact]:
    call.need_scalar(1)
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
    count = None if kept is None or None in kept else sum(kept)
    if axis is None or shape is None:
        return call.result((count,) if axis is None else None)
    axis = call.axis(axis, len(shape))
    return call.result((*shape[:axis], count, *shape[axis + 1 :]))


@rule("GatherElements ScatterElements Scatter")
def by_elements(call: Call) -> Fact:
    data, indices = call.shape(0), call.shape(1)
    if data is not None:
        call.need_rank(1, len(data))
        axis = call.axis(call.attribute("axis"), len(data))
        call.need_indices(1, axis, data[axis])
    if call.operator.name == "GatherElements":
        return call.result(unknown_sizes(data) if indices is None else indices)
    if merge(TensorType(0, indices), TensorType(0, call.shape(2))) is None:
        call.fail(f"needs one update for each index, not {call.type(2)} for {call.type(1)}")
    return call.result(data)


@rule("GatherND")
def gather_nd(call: Call) -> list[Fact]:
    if call.attribute("batch_dims", 0) < 0:
        call.fail(f"needs batch_dims of at least 0, not {call.attribute('batch_dims')}")
    return ask_onnx(call)
