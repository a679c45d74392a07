"""Operators on text."""

from __future__ import annotations

from modelkit.infer.call import Call, rule
from modelkit.infer.facts import Fact
from modelkit.infer.shapes import clash


@rule("StringNormalizer")
def string_normalizer(call: Call) -> Fact:
    call.need_rank(0, 1, 2)
    shape = call.shape(0)
    if shape and len(shape) == 2 and clash(shape[0], 1):
        call.fail(f"takes one row of strings, not {call.type(0)}")
    return call.result(shape and (*[1] * (len(shape) - 1), None))
