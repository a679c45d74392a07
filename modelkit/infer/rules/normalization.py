"""Normalizations and Dropout."""

from __future__ import annotations

from modelkit.infer.call import Call, rule
from modelkit.infer.facts import Fact
from modelkit.infer.rules.elementwise import same_shape
from modelkit.infer.shapes import clash
from modelkit.infer.upstream import ask_onnx, improve_on_onnx

rule("GroupNormalization MeanVarianceNormalization")(same_shape)


@rule("BatchNormalization Dropout InstanceNormalization")
def like_first_input(call: Call) -> list[Fact]:
    x = call.shape(0)
    if call.operator.name != "Dropout" and x and len(x) > 1 and call.attribute("spatial", 1):
        for position in range(1, len(call.inputs)):
            shape = call.shape(position)
            if shape is not None and (len(shape) != 1 or clash(shape[0], x[1])):
                name = call.operator.inputs[position].name
                wanted = f"one value for each channel of {call.type(0)}"
                call.fail(f"needs {name} to have {wanted}, not to be {call.type(position)}")
    return improve_on_onnx(call, [x, x] if call.operator.name == "Dropout" else [x])


@rule("LayerNormalization RMSNormalization")
def layer_normalization(call: Call) -> list[Fact]:
    x = call.shape(0)
    if x is not None:
        call.axis(call.attribute("axis"), len(x))
        for position in range(1, len(call.inputs)):
            call.need_broadcast(position, x)
    return ask_onnx(call)
