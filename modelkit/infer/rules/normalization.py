"""Normalizations and Dropout."""

from __future__ import annotations

from modelkit.infer.call import Call, rule
from modelkit.infer.facts import Fact
from modelkit.infer.rules.elementwise import same_shape
from modelkit.infer.upstream import ask_onnx, improve_on_onnx
from modelkit.protos.types import Size


@rule("BatchNormalization")
def batch_normalization(call: Call) -> list[Fact]:
    call.need_axes(0, 1 if call.operator.since >= 9 else 2)
    x = call.shape(0)
    is_inference = call.attribute("is_test") or call.attribute("training_mode") == 0
    if is_inference and len(call.results) > 1:
        call.fail("has the statistics as outputs only in training mode")
    # Before opset 7 the parameters may have one value for each channel, whatever `spatial` says.
    if call.attribute("spatial", 1) or (call.operator.since < 7 and len(call.shape(3) or ()) < 2):
        _need_one_for_each_channel(call)
    elif x is not None:
        for position in range(1, 5):
            call.need_shape(position, x[1:], f"with spatial=0, one sample of {call.type(0)}")
    return improve_on_onnx(call, [x])


@rule("InstanceNormalization")
def instance_normalization(call: Call) -> Fact:
    call.need_axes(0, 3)
    _need_one_for_each_channel(call)
    return same_shape(call)


@rule("GroupNormalization")
def group_normalization(call: Call) -> Fact:
    call.need_axes(0, 2)
    call.need_float_type("stash_type")
    groups = call.bounded("num_groups", 1)
    call.need_multiple(_channels(call), groups, "channel", "groups")
    if call.operator.since >= 21:
        _need_one_for_each_channel(call)
    else:
        for position in (1, 2):
            call.need_shape(position, [groups], "before opset 21, one value for each group")
    return same_shape(call)


@rule("LayerNormalization RMSNormalization")
def layer_normalization(call: Call) -> list[Fact]:
    call.need_float_type("stash_type")
    x = call.shape(0)
    if x is not None:
        call.axis(call.attribute("axis"), len(x))
        for position in range(1, len(call.inputs)):
            call.need_broadcast(position, x)
    return ask_onnx(call)


@rule("MeanVarianceNormalization")
def mean_variance_normalization(call: Call) -> Fact:
    if (x := call.shape(0)) is not None:
        call.axes(call.attribute("axes"), len(x))
    return same_shape(call)


@rule("LRN")
def local_response_normalization(call: Call) -> Fact:
    call.need_axes(0, 2)
    call.bounded("size", 1)
    return same_shape(call)


@rule("Dropout")
def dropout(call: Call) -> list[Fact]:
    call.need_scalar(1, 2)
    ratio = call.attribute("ratio", call.number(1))
    is_training = call.number(2) or call.attribute("is_test") == 0
    if is_training and ratio is not None and not 0 <= ratio < 1:
        call.fail(f"needs a ratio of at least 0 and less than 1, not {ratio}")
    return improve_on_onnx(call, [call.shape(0)] * 2)


def _channels(call: Call) -> Size:
    """A vector is one channel."""
    x = call.shape(0)
    return None if x is None else x[1] if len(x) > 1 else 1


def _need_one_for_each_channel(call: Call) -> None:
    meaning = f"one value for each channel of {call.type(0)}"
    for position in range(1, len(call.inputs)):
        call.need_shape(position, [_channels(call)], meaning)
