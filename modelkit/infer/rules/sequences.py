"""Operators on sequences."""

from __future__ import annotations

from modelkit.infer import dims
from modelkit.infer.call import Call, rule
from modelkit.infer.facts import Fact
from modelkit.infer.shapes import merge
from modelkit.infer.upstream import ask_onnx
from modelkit.protos.types import SequenceType


@rule("SplitToSequence")
def split_to_sequence(call: Call) -> list[Fact]:
    if call.shape(1) == () and dims.at_most(call.number(1), 0):
        call.fail(f"cannot cut {call.type(0)} into parts of {call.number(1)}")
    return ask_onnx(call)


@rule("SequenceEmpty")
def sequence_empty(call: Call) -> Fact:
    return Fact(ask_onnx(call)[0].type, ())


@rule("SequenceInsert")
def sequence_insert(call: Call) -> list[Fact]:
    facts = ask_onnx(call)
    if call.values(0) == () and (type := merge(facts[0].type, SequenceType(call.type(1)))):
        return [Fact(type)]
    return facts
