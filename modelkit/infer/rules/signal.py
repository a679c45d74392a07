"""Windows and Fourier transforms."""

from __future__ import annotations

from typing import Any

from modelkit.infer.call import Call, all_numbers, rule, spell
from modelkit.infer.facts import Fact
from modelkit.infer.shapes import clash
from modelkit.infer.upstream import ask_onnx, improve_on_onnx
from modelkit.ops import dims
from modelkit.protos.types import Size


@rule("BlackmanWindow HammingWindow HannWindow")
def window(call: Call) -> list[Fact]:
    call.need_scalar(0)
    call.need_values(0, 0)
    return improve_on_onnx(call, [(call.number(0),)])


@rule("MelWeightMatrix")
def mel_weight_matrix(call: Call) -> list[Fact]:
    call.need_scalar(*range(5))
    for position, least in enumerate((0, 1, 1, 0, call.number(3))):
        call.need_values(position, least)
    _, length, rate, _, high = numbers = [call.number(position) for position in range(5)]
    if all_numbers(numbers[1:]) and not high * (length + 1) // rate <= _one_sided(length):
        call.fail(f"cannot reach {high:g} Hz at a sample_rate of {rate}")
    return improve_on_onnx(call, [(_one_sided(length), numbers[0])])


@rule("DFT")
def dft(call: Call) -> list[Fact]:
    call.need_axes(0, 2)
    call.need_scalar(1, 2)
    call.need_values(1, 1)
    x, axis = call.shape(0), call.number(2) if call.has(2) else call.attribute("axis", -2)
    is_half, is_inverse = call.attribute("onesided"), call.attribute("inverse")
    if x is not None:
        _need_parts(call, x[-1], *([2 if is_inverse else 1] if is_half else [1, 2]))
    if x is not None and isinstance(axis, int):
        if call.axis(axis, len(x)) == len(x) - 1:
            call.fail(f"cannot use axis {axis} of {call.type(0)}: it holds the parts of numbers")
        if not call.has(1) and dims.at_most(x[axis], 1 if is_half and is_inverse else 0):
            call.fail(f"has too few samples along axis {axis} of {call.type(0)}")
    return ask_onnx(call)


@rule("STFT")
def stft(call: Call) -> Fact:
    call.need_scalar(1)
    call.need_rank(3, 0)
    (batch, length, parts), (taps,) = call.sizes(0, 3), call.sizes(2, 1)
    _need_parts(call, parts, *([1] if call.bounded("onesided", 0, 1) else [1, 2]))
    step, stated = call.number(1), call.number(3)
    if clash(stated, taps):
        call.fail(f"has a frame_length of {stated}, but its window is {call.type(2)}")
    frame = taps if stated is None else stated
    if dims.at_most(step, 0) or dims.at_most(frame, 0):
        call.fail("needs a positive frame_step and frame_length")
    if dims.at_most(dims.add(length, 1), frame) or length == 0:
        call.fail(f"cannot fit a frame of {spell([frame])} in {call.type(0)}")
    frames = dims.add(dims.floor_divide(dims.subtract(length, frame), step), 1)
    bins = _one_sided(frame) if call.attribute("onesided") else frame
    return call.result((batch, frames, bins, 2))


def _need_parts(call: Call, size: Size, *allowed: int) -> None:
    """The last axis holds a real number, or the two parts of a complex one."""
    if all(clash(size, count) for count in allowed):
        kinds = " or ".join({1: "1 (real)", 2: "2 (complex)"}[count] for count in allowed)
        why = " for a one-sided transform" if len(allowed) == 1 else ""
        call.fail(f"needs a last axis of {kinds}{why}, not {call.type(0)}")


def _one_sided(length: Size) -> Any:
    return dims.add(dims.floor_divide(length, 2), 1)
