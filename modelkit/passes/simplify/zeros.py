"""Remove `x + 0`. It turns -0.0 into 0.0, so it goes only where nothing can tell those apart."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from modelkit.graph.draft import Draft
from modelkit.graph.evaluate import stored_data
from modelkit.graph.nodes import Node, Output, Slot
from modelkit.graph.queries import is_output, operand, result
from modelkit.graph.write import in_dependency_order
from modelkit.passes.simplify.no_ops import has_shape_of
from modelkit.protos.types import has_kind
from modelkit.protos.versions import NEWEST_OPSETS


class Zeros:
    """For one pass. A value gains readers only once the pass has come to it."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft

    def plus_zero(self, node: Node) -> Slot | None:
        for position in (1, 0) if node.op_type == "Add" else (1,):
            zero, other = stored_data(node.inputs[position]), operand(node, 1 - position)
            if zero is None or zero.any() or (zero.ndim and not has_shape_of(other, result(node))):
                continue
            if has_kind(other.fact.type, "iu"):
                return other
            is_exact = np.all(np.signbit(zero.astype(np.float32)) == (node.op_type == "Add"))
            if is_exact or (result(node) in self._unsigned and not is_output(result(node))):
                return other
        return None

    @cached_property
    def _unsigned(self) -> set[Slot]:
        """The values for which the sign of a zero can change only the sign of a zero."""
        found: set[Slot] = set()
        blocks = [self._draft.root]
        for block in blocks:
            for node in reversed(list(in_dependency_order(block))):
                blocks += node.bodies
                for slot in filter(None, node.outputs):
                    if not any(self._shows_sign(use, slot, found) for use in slot.uses):
                        found.add(slot)
        return found

    def _shows_sign(self, use: Node | Output, slot: Slot, unsigned: set[Slot]) -> bool:
        if isinstance(use, Output):
            return use.block.owner is not None or self._draft.is_function
        if use.bodies or use.domain not in NEWEST_OPSETS or use.operator is None:
            return True
        if (position := use.traits.sign_of_zero) is not None and use.inputs[position] is slot:
            return True
        made = [*filter(None, use.outputs)]
        if any(has_kind(other.fact.type, "O") for other in made):  # A string shows the sign.
            return True
        carriers = (other for other in made if not has_kind(other.fact.type, "biu"))
        return not use.traits.drops_sign_of_zero and not unsigned.issuperset(carriers)
