"""The short way for most calls: values and arrays in, plain attributes, and one output.

It changes nothing until the call is known to be right, so it needs no attempt. Any other call,
and any mistake, is left to the general way, which also works out once what is remembered here.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from modelkit.builder.calls.attributes import encode_attributes
from modelkit.builder.calls.bind import bind
from modelkit.errors import BuildError, unheard
from modelkit.graph.callers import users_origin
from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Node, Slot
from modelkit.infer.facts import Conflict
from modelkit.infer.node import is_remembered, recall
from modelkit.ops.schemas import Operator, find_operator
from modelkit.ops.traits import VECTORS
from modelkit.protos.arrays import NUMERIC

_PLAIN = frozenset({int, float, str})
_LONGEST_LIST = 16
_ARRAY = np.ndarray


def add_plain(
    draft: Draft,
    value_type: object,
    domain: str,
    name: str,
    args: Sequence[Any],
    keywords: Mapping[str, Any],
) -> Slot | None:
    """The output of the new node, or None if the call is not plain."""
    tracing = draft.tracing
    if tracing.references or tracing.intercept or draft.target:
        return None
    key: tuple[Any, ...] = domain, name, draft.domains.pinned.get(domain), len(args)
    for keyword, value in keywords.items():
        kind = type(value)
        if kind not in _PLAIN and not _is_short_list(value):
            return None
        # Python holds 1 equal to 1.0, and 0.0 to -0.0.
        key += keyword, kind, value if value and kind in _PLAIN else repr(value)
    form = _FORMS.get(key) or _remember(key, keywords)
    operator, attributes, vectors = form
    if operator is None:
        return None
    slots: list[Any] = []
    facts, block, has_arrays = [], draft.block, False
    for operand in args:
        if type(operand) is value_type:
            slot = operand._slot
            if slot.block is not block and not (slot.block.is_open and slot.block.draft is draft):
                return None
            if not (slot.node.is_alive if slot.node else draft.names.holds(slot)):
                return None
            facts.append(slot.fact)
        elif type(operand) is _ARRAY and operand.dtype in NUMERIC:
            tensor, fact = draft.constants.entry(operand)
            if (slot := draft.pooled.get(id(tensor))) is None:
                slot, has_arrays = (tensor, fact), True
            facts.append(fact)
        else:
            return None
        slots.append(slot)
    try:
        [fact] = recall(operator, tuple(facts), attributes, 1)
    except Conflict:
        return None
    if vectors and any(getattr(facts[i].type, "shape", None) == () for i in vectors):
        return None  # A lone integer is made a list.
    if has_arrays:
        slots = [draft.pool(*slot) if type(slot) is tuple else slot for slot in slots]
    node = Node(block, domain, name, slots, attributes)
    node.operator, node.origin = operator, users_origin(tracing.skips_libraries)
    node.outputs.append(slot := Slot(block, fact, node))
    draft.names.generate(slot, name)
    draft.append(node)
    return slot


class _Form(NamedTuple):
    """What binding gives for any plain operands. There is no operator if that depends on them."""

    operator: Operator | None = None
    attributes: tuple[bytes, ...] = ()
    vectors: tuple[int, ...] = ()


_FORMS: dict[tuple[Any, ...], _Form] = {}
_MOST_FORMS = 4096


def _remember(key: tuple[Any, ...], keywords: Mapping[str, Any]) -> _Form:
    domain, name, version, count = key[:4]
    operator, form = find_operator(domain, name, version) if version else None, _Form()
    if operator and not (operator.deprecated or operator.outputs[-1].variadic):
        with suppress(BuildError), unheard():
            inputs, attributes, outputs = bind(operator, [...] * count, keywords)
            encoded = encode_attributes(operator, attributes)
            if inputs == [...] * count and outputs == 1 and is_remembered(encoded):
                vectors = (i for i in range(count) if operator.input_at(i).name in VECTORS)
                form = _Form(operator, encoded, tuple(vectors))
    if len(_FORMS) >= _MOST_FORMS:
        _FORMS.clear()
    _FORMS[key] = form
    return form


def _is_short_list(value: Any) -> bool:
    is_short = type(value) in (list, tuple) and len(value) <= _LONGEST_LIST
    return is_short and _PLAIN.issuperset(map(type, value))
