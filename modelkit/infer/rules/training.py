"""Losses, gradients and optimizers."""

from __future__ import annotations

from functools import reduce

from modelkit.errors import plural
from modelkit.infer.call import Call, rule
from modelkit.infer.facts import Fact
from modelkit.infer.shapes import shapeless
from modelkit.infer.upstream import ask_onnx
from modelkit.ops import dims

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
