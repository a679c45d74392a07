"""Inference for one call of a standard operator that has no subgraph."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

from onnx import AttributeProto

from modelkit.errors import printable
from modelkit.infer import rules  # noqa: F401  (importing them fills RULES)
from modelkit.infer.call import RULES, Call, bind_facts
from modelkit.infer.facts import Conflict, Fact, loose_names, trusted
from modelkit.infer.shapes import has_items, without_names
from modelkit.infer.upstream import ask_onnx
from modelkit.protos.schemas import Operator
from modelkit.protos.signature import ANY_TENSOR, attribute_faults
from modelkit.protos.traits import REVIEWED_OPSET
from modelkit.protos.types import UNKNOWN

_CACHED_BYTES = 2048
"""A call whose attributes are larger is not remembered."""

_Inputs = tuple[Fact | None, ...]


def infer_call(
    operator: Operator, inputs: _Inputs, attributes: tuple[bytes, ...], outputs: int
) -> tuple[Fact, ...]:
    """What is known of a call's outputs. Raises `Conflict` if the call cannot be right.

    `attributes` are serialized `AttributeProto`s, and None is an omitted input.
    """
    if attributes and sum(map(len, attributes)) > _CACHED_BYTES:
        return _infer(operator, inputs, _decode.__wrapped__(operator, attributes), outputs)
    return _recall(operator, inputs, attributes, outputs)


@lru_cache(maxsize=4096)
def _recall(
    operator: Operator, inputs: _Inputs, attributes: tuple[bytes, ...], outputs: int
) -> tuple[Fact, ...]:
    return _infer(operator, inputs, _decode(operator, attributes), outputs)


@lru_cache(maxsize=1024)
def _decode(operator: Operator, attributes: tuple[bytes, ...]) -> Mapping[str, AttributeProto]:
    protos = [AttributeProto.FromString(data) for data in attributes]
    for proto in protos:
        if proto.ref_attr_name:
            raise Conflict(
                f"{operator.name} refers to @{printable(proto.ref_attr_name)} outside a function"
            )
    for _, message in attribute_faults(operator, protos):
        raise Conflict(message)
    return {proto.name: proto for proto in protos}


def _infer(
    operator: Operator, inputs: _Inputs, attributes: Mapping[str, AttributeProto], outputs: int
) -> tuple[Fact, ...]:
    inputs, results = bind_facts(operator, inputs, outputs)
    call = Call(operator, inputs, attributes, results)
    own = RULES.get((operator.domain, str(operator))) or RULES.get((operator.domain, operator.name))
    found = own(call) if own and operator.since <= REVIEWED_OPSET else ask_onnx(call)
    facts = [found] if isinstance(found, Fact) else found[:outputs]
    facts = [Fact(UNKNOWN) if fact.type == ANY_TENSOR else fact for fact in facts]
    if loose := [name for fact in inputs if fact for name in loose_names(fact)]:
        # A sequence may keep such names, but an item that leaves it has sizes of its own.
        types = [f.type if has_items(f.type) else without_names(f.type, set(loose)) for f in facts]
        return tuple(map(Fact, types))
    return tuple(map(trusted, facts))
