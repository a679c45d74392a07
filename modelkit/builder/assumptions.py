"""The guards for what a user states about sizes: `assume` and `typed`."""

from __future__ import annotations

import math
import operator
from functools import reduce
from typing import Any

import numpy as np

from modelkit.builder.array_functions import implements
from modelkit.builder.calls import guards
from modelkit.builder.symbols import Symbol
from modelkit.builder.value import Value
from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Output
from modelkit.ops import dims
from modelkit.protos.types import Shape, Size

_OPERATIONS: dict[str, Any] = {"//": operator.floordiv, "min": np.minimum, "max": np.maximum}


def require_assumed(value: Value) -> None:
    """Guard the assumed sizes of which a new input is the first source."""
    draft = value._draft
    for name, bounds in draft.assumed.items():
        sources = draft.size_sources.get(name, {})
        if list(sources) == [value._slot]:
            size = value.shape[sources[value._slot]]
            reason = f"the model assumes that {name} is {bounds}"
            if bounds.low:
                guards.add_guard(draft, (size >= bounds.low)._slot, True, reason)
            if bounds.high is not None:
                guards.add_guard(draft, (size <= bounds.high)._slot, True, reason)


@implements(Value.typed)
def with_checked_shape(value: Value, shape: Shape) -> Value:
    """The value, behind guards for each size that inference does not know it to have."""
    draft, known = value._draft, getattr(value.type, "shape", None)
    reason = f"{value.name} was declared to have the shape [{', '.join(map(str, shape))}]"
    before, actual = guards.token(draft), value.Shape()
    if known is None:
        guards.add_guard(draft, (actual.Size() == len(shape))._slot, True, reason)
    for axis, size in enumerate(shape):
        if size is not None and (known is None or known[axis] != size):
            if (wanted := measured(draft, size)) is not None:
                guards.add_guard(draft, (actual[axis] == wanted)._slot, True, reason)
            elif isinstance(size, str):  # This is where the name gets its meaning.
                draft.journal.put(draft.tracing.labels, size, (actual._slot, axis))
    # The declaration goes on a copy, or an optimizer would use it to answer the guards.
    passed, slot = guards.token(draft), value._slot
    if passed is before:
        return value
    copy = guards.after(draft, slot, passed)
    if slot.node and not slot.is_generated and not any(isinstance(x, Output) for x in slot.uses):
        draft.names.hand_over(slot, copy)
    return Value(copy)


def measured(draft: Draft, size: Size) -> Any:
    """A size as an int or a symbol, or None if it has a name that nothing here gives."""
    size = dims.parse(size) if isinstance(size, str) else size
    if isinstance(size, dims.Expression):
        atoms = {atom for factors in size.terms for atom in factors}
        parts = {atom: [measured(draft, operand) for operand in atom.operands] for atom in atoms}
        if any(part is None for operands in parts.values() for part in operands):
            return None
        found = {a: reduce(_OPERATIONS[a.kind], x) if a.kind else x[0] for a, x in parts.items()}
        return sum(n * math.prod(map(found.__getitem__, f)) for f, n in size.terms.items())
    if not isinstance(size, str):
        return size
    for source, axis in draft.size_sources.get(size, {}).items():
        return Value(source).shape[axis]
    if size in draft.tracing.labels and draft.block.sees(draft.tracing.labels[size][0]):
        shape, axis = draft.tracing.labels[size]
        return Symbol(Value(shape)[axis]._slot)
    return None
