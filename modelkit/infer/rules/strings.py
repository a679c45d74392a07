"""Operators on text."""

from __future__ import annotations

from modelkit.infer.call import Call, rule
from modelkit.infer.facts import Fact
from modelkit.infer.rehearsal import rehearse
from modelkit.infer.rules.elementwise import same_shape
from modelkit.infer.shapes import clash
from modelkit.infer.upstream import ask_onnx
from modelkit.protos.types import has_kind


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
