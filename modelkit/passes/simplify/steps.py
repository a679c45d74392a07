"""The simplifications that depend on sizes or on data, which a pattern cannot say."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from modelkit.builder.calls.append import apply
from modelkit.graph.nodes import Node, Slot

Step = Callable[[Node], Slot | Sequence[Slot | None] | None]
"""Gives what replaces a node's first output, or each of them, or None to leave the node."""

STEPS: defaultdict[str, list[Step]] = defaultdict(list)
"""By standard operator, in the order in which they are tried."""


def step(op_types: str) -> Callable[[Step], Step]:
    def register(function: Step) -> Step:
        for op_type in op_types.split():
            STEPS[op_type].append(function)
        return function

    return register


def add(op_type: str, first: Slot, /, *args: Any, **keywords: Any) -> Slot:
    """Call an operator, with arguments that become attributes or inputs as the opset has them."""
    return apply(first.block.draft, op_type, first, *args, **keywords)
