"""Normalizations, Dropout, losses and optimizers."""

from __future__ import annotations

from functools import reduce

from modelkit.errors import plural
from modelkit.infer.call import Call, rule
from modelkit.infer.facts import Fact, shapeless
from modelkit.infer.rules.elementwise import same_shape
from modelkit.infer.upstream import ask_onnx, improve_on_onnx
from modelkit.ops import dims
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


# Losses, gradients and optimizers.

_TRAINING = "ai.onnx.preview.training"


@rule("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(call: Call) -> list[Fact]:
    call.need_axes(0, 2)
    x = call.shape(0)
    classes = x[1] if x else None
    if x is not None:
        call.need_shape(1, (x[0], *x[2:]), f"a class for each sample of {call.type(0)}")
    call.need_shape(2, [classes], "one value for each class")
    for label in set(call.values(1) or ()) - {call.attribute("ignore_index")}:
        if dims.at_most(label, -1) or dims.at_most(classes, label):
            call.fail(f"has no class {label} in {call.type(0)}")
    return ask_onnx(call)


@rule("Adagrad Adam Momentum", _TRAINING)
def optimizer(call: Call) -> list[Fact]:
    call.need_scalar(0, 1)
    if None in call.inputs:
        call.fail("cannot do without any of its inputs")
    count, outputs = len(call.inputs) - 2, len(call.results)
    each = 4 if call.operator.name == "Adam" else 3
    tensors, spare = divmod(count, each)
    if spare:
        call.fail(f"needs {each} inputs for each tensor after R and T, but has {count} in all")
    if outputs != count - tensors:
        call.fail(f"has {count - tensors} outputs for {plural(tensors, 'tensor')}, not {outputs}")
    groups = [[call.shape(2 + i) for i in range(first, count, tensors)] for first in range(tensors)]
    for shapes in groups:
        reduce(call.broadcast, shapes)
    # onnx overlooks that a tensor, its gradient and its states broadcast.
    are_alike = all(len(set(shapes)) == 1 for shapes in groups)
    return [fact if are_alike else Fact(shapeless(fact.type)) for fact in ask_onnx(call)]


@rule("Gradient", _TRAINING)
def gradient(call: Call) -> list[Fact]:
    """Each gradient is like the input that it is taken for."""
    types = [
        fact.type if fact else type for fact, type in zip(call.inputs, call.results, strict=False)
    ]
    return list(map(Fact, (*types, *call.results[len(types) :])))
