"""Inference for one call of a standard operator that has no subgraph."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from onnx import AttributeProto

from modelkit.errors import printable
from modelkit.infer import rules  # noqa: F401  # It fills RULES.
from modelkit.infer.call import RULES, Call, Protos, Rule, bind_facts
from modelkit.infer.facts import Conflict, Fact, has_items, loose_names, trusted, without_names
from modelkit.infer.upstream import ask_onnx
from modelkit.ops.schemas import Operator
from modelkit.ops.signature import ANY_TENSOR, attribute_faults
from modelkit.ops.traits import REVIEWED_OPSET
from modelkit.protos.types import UNKNOWN, TensorType, Type

_CACHED_BYTES = 2048
"""A call whose attributes are larger is not remembered."""

Inputs = tuple[Fact | None, ...]


def infer_call(
    operator: Operator, inputs: Inputs, attributes: tuple[bytes, ...], outputs: int
) -> tuple[Fact, ...]:
    """What is known of a call's outputs. Raises `Conflict` if the call cannot be right.

    `attributes` are serialized `AttributeProto`s, and None is an omitted input.
    """
    if attributes and not is_remembered(attributes):
        return _infer(operator, inputs, attributes, outputs, _decode.__wrapped__)
    return recall(operator, inputs, attributes, outputs)


def is_remembered(attributes: tuple[bytes, ...]) -> bool:
    """Whether `recall`, which is `infer_call` in one step, may be given these."""
    return len(b"".join(attributes)) <= _CACHED_BYTES


@lru_cache(maxsize=1024)
def _decode(operator: Operator, attributes: tuple[bytes, ...]) -> tuple[Protos, dict[str, Any]]:
    """The checked attributes, and a place for their values."""
    protos = [AttributeProto.FromString(data) for data in attributes]
    for proto in protos:
        if proto.ref_attr_name:
            raise Conflict(
                f"{operator.name} refers to @{printable(proto.ref_attr_name)} outside a function"
            )
    for _, message in attribute_faults(operator, protos):
        raise Conflict(message)
    return {proto.name: proto for proto in protos}, {}


def _infer(
    operator: Operator,
    inputs: Inputs,
    attributes: tuple[bytes, ...],
    outputs: int,
    decode: Callable[..., tuple[Protos, dict[str, Any]]] = _decode,
) -> tuple[Fact, ...]:
    protos, values = decode(operator, attributes)
    elements = tuple([fact and getattr(fact.type, "element", 0) for fact in inputs])
    results = _results_on_tensors(operator, elements, outputs)
    is_plain = results is not None
    if results is None:
        inputs, results = bind_facts(operator, inputs, outputs)
    found = _rule_of(operator)(Call(operator, inputs, protos, results, values))
    if is_plain and isinstance(found, Fact) and getattr(found.type, "element", None):
        return (found,)
    facts = [found] if isinstance(found, Fact) else found[:outputs]
    facts = [Fact(UNKNOWN) if fact.type is ANY_TENSOR else fact for fact in facts]
    if loose := [name for fact in inputs if fact for name in loose_names(fact)]:
        # A sequence may keep such names, but an item that leaves it has sizes of its own.
        types = [f.type if has_items(f.type) else without_names(f.type, set(loose)) for f in facts]
        return tuple(map(Fact, types))
    return tuple(map(trusted, facts))


recall = lru_cache(maxsize=4096)(_infer)


@lru_cache(maxsize=1024)
def _results_on_tensors(
    operator: Operator, elements: tuple[int | None, ...], outputs: int
) -> tuple[Type, ...] | None:
    """The output types without shapes, for a sound call on tensors of known element types."""
    if 0 in elements:
        return None
    inputs = [None if code is None else Fact(TensorType(code, None)) for code in elements]
    try:
        return bind_facts(operator, inputs, outputs)[1]
    except Conflict:  # It is told again, with the shapes.
        return None


@cache
def _rule_of(operator: Operator) -> Rule:
    own = RULES.get((operator.domain, str(operator))) or RULES.get((operator.domain, operator.name))
    return own if own and operator.since <= REVIEWED_OPSET else ask_onnx
