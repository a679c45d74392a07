"""The words that a text attribute may be. Schemas list them only in prose."""

from __future__ import annotations

from functools import cache

from onnx import AttributeProto

from modelkit.errors import BuildValueError, did_you_mean, printable
from modelkit.ops.schemas import Operator, versions_of
from modelkit.ops.traits import CHOICES, REVIEWED_OPSET
from modelkit.protos.tensors import decode_text
from modelkit.protos.versions import NEWEST_OPSETS

_TEXT_KINDS = (AttributeProto.STRING, AttributeProto.STRINGS)


# Exporters write the first for auto_pad, and the second is the default of GRU-1.
_SPELLINGS = {"": "NOTSET", "foward": "forward"}


@cache
def choices(operator: Operator, name: str) -> tuple[str, ...]:
    """The words that an attribute may be at this version. There are none if it is free text."""
    spec = operator.attributes.get(name)
    is_text = spec and spec.kind in _TEXT_KINDS
    if not is_text or operator.domain not in NEWEST_OPSETS or operator.since > REVIEWED_OPSET:
        return ()
    history = CHOICES.get(f"{operator.name}.{name}") or CHOICES.get(name) or {1: ""}
    return tuple(history[max(since for since in history if since <= operator.since)].split())


def check_choice(operator: Operator, attribute: AttributeProto, *, exact: bool = True) -> None:
    """Refuse text that is not one of the choices at this version or, unless `exact`, at any."""
    if fault := choice_fault(operator, attribute, exact=exact):
        raise BuildValueError(f"{operator.name}: {fault}")


def choice_fault(operator: Operator, attribute: AttributeProto, *, exact: bool = True) -> str:
    name = attribute.name
    if attribute.ref_attr_name or attribute.type not in _TEXT_KINDS:
        return ""
    versions = versions_of(operator.domain, operator.name)
    lists = [choices(other, name) for other in ([operator] if exact else versions)]
    words = list(dict.fromkeys(word for words in lists for word in words))
    given = attribute.strings if attribute.type == AttributeProto.STRINGS else [attribute.s]
    for word in map(decode_text, dict.fromkeys(given)) if words else ():
        if _SPELLINGS.get(word, word) in words:
            continue
        having = [other.since for other in versions if word in choices(other, name)]
        later = [since for since in having if since > operator.since]
        when = ""
        if having:
            when = f" before opset {later[0]}" if later else " at this opset"
        hint = did_you_mean(word, words) or f"; it may be {', '.join(words[:-1])} or {words[-1]}"
        return f"{name} cannot be '{printable(word)}'{when}{hint}"
    return ""
