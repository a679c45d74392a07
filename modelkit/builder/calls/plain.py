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
from modelkit.infer.node import infer_call
from modelkit.ops.schemas import Operator, find_operator
from modelkit.ops.traits import VECTORS
from modelkit.protos.arrays import NUMERIC

_PLAIN = frozenset({int, float, str})
_LONGEST_LIST = 16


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
    for value in keywords.values():
        if type(value) not in _PLAIN and not _is_short_list(value):
            return None
    key = (
        domain,
        name,
        draft.domains.pinned.get(domain),
        len(args),
        repr(keywords) if keywords else "",
    )
    form = _FORMS.get(key) or _remember(key, keywords)
    if not form.operator:
        return None
    slots: list[Slot | None] = []
    facts, arrays = [], []
    for operand in args:
        if type(operand) is value_type:
            slot = operand._slot
            block, node = slot.block, slot.node
            is_usable = node.is_alive if node else draft.names.holds(slot)
            if not (is_usable and block.is_open and block.draft is draft):
                return None
            fact = slot.fact
        elif type(operand) is np.ndarray and operand.dtype in NUMERIC:
            tensor, fact = draft.constants.entry(operand)
            if (slot := draft.pooled.get(id(tensor))) is None:
                arrays.append((len(slots), tensor, fact))
        else:
            return None
        slots.append(slot)
        facts.append(fact)
    try:
        [fact] = infer_call(form.operator, tuple(facts), form.attributes, 1)
    except Conflict:
        return None
    if form.vectors and any(getattr(facts[i].type, "shape", None) == () for i in form.vectors):
        return None  # A lone integer is made a list.
    for position, tensor, stored in arrays:
        slots[position] = draft.pool(tensor, stored)
    node = Node(draft.block, domain, name, slots, form.attributes)
    node.operator, node.origin = form.operator, users_origin(tracing.skips_libraries)
    node.outputs.append(slot := Slot(draft.block, fact, node))
    draft.names.generate(slot, name)
    draft.append(node)
    return slot


class _Form(NamedTuple):
    """What binding gives for any plain operands. There is no operator if that depends on them."""

    operator: Operator | None = None
    attributes: tuple[bytes, ...] = ()
    vectors: tuple[int, ...] = ()


_FORMS: dict[tuple[str, str, int | None, int, str], _Form] = {}
_MOST_FORMS = 4096


def _remember(key: tuple[str, str, int | None, int, str], keywords: Mapping[str, Any]) -> _Form:
    domain, name, version, count, _ = key
    operator, form = find_operator(domain, name, version) if version else None, _Form()
    if operator and not (operator.deprecated or operator.outputs[-1].variadic):
        with suppress(BuildError), unheard():
            inputs, attributes, outputs = bind(operator, [...] * count, keywords)
            if inputs == [...] * count and outputs == 1:
                vectors = (i for i in range(count) if operator.input_at(i).name in VECTORS)
                form = _Form(operator, encode_attributes(operator, attributes), tuple(vectors))
    if len(_FORMS) >= _MOST_FORMS:
        _FORMS.clear()
    _FORMS[key] = form
    return form


def _is_short_list(value: Any) -> bool:
    is_short = type(value) in (list, tuple) and len(value) <= _LONGEST_LIST
    return is_short and _PLAIN.issuperset(map(type, value))
