"""Windows and Fourier transforms."""

from __future__ import annotations

from modelkit.infer import dims
from modelkit.infer.call import Call, rule
from modelkit.infer.facts import Fact
from modelkit.infer.shapes import clash
from modelkit.infer.upstream import improve_on_onnx
from modelkit.protos.types import Size


@rule("BlackmanWindow HammingWindow HannWindow")
def window(call: Call) -> list[Fact]:
    return improve_on_onnx(call, [(call.number(0),)])


@rule("MelWeightMatrix")
def mel_weight_matrix(call: Call) -> list[Fact]:
    return improve_on_onnx(call, [(_one_sided(call.number(1)), call.number(0))])


@rule("STFT")
def stft(call: Call) -> Fact:
    call.need_rank(0, 3)
    call.need_rank(2, 1)
    batch, length, _ = call.shape(0) or (None,) * 3
    step, stated, (taps,) = call.number(1), call.number(3), call.shape(2) or (None,)
    if clash(stated, taps):
        call.fail(f"has a frame_length of {stated}, but its window is {call.type(2)}")
    frame = taps if stated is None else stated
    if dims.at_most(step, 0) or dims.at_most(frame, 0):
        call.fail("needs a positive frame_step and frame_length")
    frames = dims.add(dims.floor_divide(dims.subtract(length, frame), step), 1)
    bins = _one_sided(frame) if call.attribute("onesided") else frame
    return call.result((batch, None if dims.at_most(frames, 0) else frames, bins, 2))


def _one_sided(length: Size) -> Size:
    return dims.add(dims.floor_divide(length, 2), 1)
