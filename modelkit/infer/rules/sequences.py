"""Operators on sequences and on text."""

from __future__ import annotations

from modelkit.infer.call import Call, format_sizes, rehearse, rule
from modelkit.infer.facts import BadIndex, Fact, clash, merge
from modelkit.infer.rules.elementwise import same_shape
from modelkit.infer.upstream import ask_onnx
from modelkit.ops import dims
from modelkit.protos.types import SequenceType, has_kind


@rule("SplitToSequence")
def split_to_sequence(call: Call) -> list[Fact]:
    if call.shape(1) == () and dims.at_most(call.number(1), 0):
        call.fail(f"cannot cut {call.type(0)} into parts of {call.number(1)}")
    call.need_rank(1, 0, 1)
    call.need_values(1, 0)
    if (shape := call.shape(0)) is not None:
        axis, sizes = call.axis(call.attribute("axis"), len(shape)), call.values(1)
        if call.shape(1) and sizes is not None and clash(dims.total(sizes), shape[axis]):
            call.fail(f"cannot cut axis {axis} of {call.type(0)} into {format_sizes(sizes)}")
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


# Operators on text.


@rule("StringNormalizer")
def string_normalizer(call: Call) -> Fact:
    call.need_rank(0, 1, 2)
    shape = call.shape(0)
    if shape and len(shape) == 2 and clash(shape[0], 1):
        call.fail(f"takes one row of strings, not {call.type(0)}")
    return call.result(shape and (*[1] * (len(shape) - 1), None))


@rule("RegexFullMatch")
def regex_full_match(call: Call) -> Fact:
    rehearse(call)
    return same_shape(call)


@rule("TfIdfVectorizer")
def tf_idf_vectorizer(call: Call) -> list[Fact]:
    call.need_rank(0, 1, 2)
    need_keys_of_its_type(call, "pool_strings", "pool_int64s")
    rehearse(call)
    return ask_onnx(call)


def need_keys_of_its_type(call: Call, texts: str, numbers: str) -> None:
    """Of two attributes that list what an input may hold, only the fitting one may be given."""
    is_text = has_kind(call.type(0), "O")
    wanted, other = (texts, numbers) if is_text else (numbers, texts)
    if (is_text or has_kind(call.type(0), "fiu")) and call.attribute(other):
        call.fail(f"needs {wanted} for {call.type(0)}, not {other}")
