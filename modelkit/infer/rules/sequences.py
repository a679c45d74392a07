"""Operators on sequences."""

from __future__ import annotations

from modelkit.infer.call import Call, rule, spell
from modelkit.infer.facts import BadIndex, Fact
from modelkit.infer.shapes import clash, merge
from modelkit.infer.upstream import ask_onnx
from modelkit.ops import dims
from modelkit.protos.types import SequenceType


@rule("SplitToSequence")
def split_to_sequence(call: Call) -> list[Fact]:
    if call.shape(1) == () and dims.at_most(call.number(1), 0):
        call.fail(f"cannot cut {call.type(0)} into parts of {call.number(1)}")
    call.need_rank(1, 0, 1)
    call.need_values(1, 0)
    if (shape := call.shape(0)) is not None:
        axis, sizes = call.axis(call.attribute("axis"), len(shape)), call.values(1)
        if call.shape(1) and sizes is not None and clash(dims.total(sizes), shape[axis]):
            call.fail(f"cannot cut axis {axis} of {call.type(0)} into {spell(sizes)}")
    return ask_onnx(call)


@rule("ConcatFromSequence SequenceAt SequenceErase")
def of_items(call: Call) -> list[Fact]:
    call.need_scalar(1)
    if call.values(0) == ():
        call.fail("cannot take an empty sequence", BadIndex)
    return ask_onnx(call)


@rule("SequenceEmpty")
def sequence_empty(call: Call) -> Fact:
    return Fact(ask_onnx(call)[0].type, ())


@rule("SequenceInsert")
def sequence_insert(call: Call) -> list[Fact]:
    call.need_scalar(2)
    facts = ask_onnx(call)
    if call.values(0) == () and (type := merge(facts[0].type, SequenceType(call.type(1)))):
        return [Fact(type)]
    return facts
