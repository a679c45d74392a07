"""If, Loop, Scan and SequenceMap nodes whose bodies are traced from Python functions.

These have ONNX's semantics and flat lists of values. `control.py` gives them a Python face.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from modelkit.builder.calls import apply, as_slot, encode_attributes
from modelkit.builder.draft import Draft
from modelkit.builder.literals import DType, default_dtype, dtype_of, is_literal
from modelkit.builder.records import Block, Node, Slot
from modelkit.builder.structure import leaves
from modelkit.builder.value import Value
from modelkit.errors import BuildError, BuildIndexError, BuildTypeError
from modelkit.infer import dims
from modelkit.infer.facts import Fact
from modelkit.infer.shapes import clash, merge, shapeless
from modelkit.protos.types import (
    UNKNOWN,
    OptionalType,
    SequenceType,
    Size,
    TensorType,
    Type,
    common_type,
    has_kind,
)

Body = Callable[..., Any]

_BOOL, _INT64 = TensorType(TensorProto.BOOL), TensorType(TensorProto.INT64)


def add_if(draft: Draft, flag: Any, then_branch: Body, else_branch: Body) -> list[Slot]:
    condition = as_condition(draft, flag, "the condition of If")
    then_block, first = _trace(draft, "then_branch", then_branch, [])
    else_block, second = _trace(draft, "else_branch", else_branch, [])
    if len(first) != len(second) or not first:
        raise BuildError(
            "the branches must return the same number of values, at least one, "
            f"not {len(first)} and {len(second)}"
        )
    _close(then_block, first, list(map(_literal_dtype, first, second)))
    _close(else_block, second, [dtype_of(slot) for slot in then_block.outputs])
    types = []
    for position, (a, b) in enumerate(zip(then_block.outputs, else_block.outputs, strict=True)):
        if not _are_alike(a.fact.type, b.fact.type):
            which = f" of result {position}" * (len(first) > 1)
            raise BuildError(
                f"the branches disagree on the type{which}: the first gives {a.fact.type} "
                f"and the second {b.fact.type}; convert one with astype"
            )
        types.append(common_type(a.fact.type, b.fact.type))
    return _add(
        draft, "If", [condition], {"then_branch": then_block, "else_branch": else_block}, types
    )


def add_if_or_taken(draft: Draft, flag: Any, then_branch: Body, else_branch: Body) -> list[Slot]:
    """An If or, when its condition is known and the other branch cannot be built, one branch.

    Exporters write such nodes: a Squeeze for when a size is 1, on a tensor where it is not.
    """
    condition = as_condition(draft, flag, "the condition of If")
    try:
        return draft.journal.attempt(add_if, draft, condition, then_branch, else_branch)
    except BuildError:
        known = condition.fact.values
        if not known or known[0] is None:
            raise
    results = draft.trace(then_branch if known[0] else else_branch, [], {})
    return [as_slot(draft, result) for result in leaves(results)]


def add_loop(draft: Draft, trips: Any, flag: Any, state: Sequence[Any], body: Body) -> list[Slot]:
    """`body(trip, condition, *state)` returns the next condition, the next state, then items."""
    count = None if trips is None else _as_count(draft, trips)
    condition = None if flag is None else as_condition(draft, flag, "the condition of Loop")
    initial = [as_slot(draft, item) for item in state]
    types = [slot.fact.type for slot in initial]
    # A sequence that starts empty has the items that the first trip puts in it.
    empty = {
        i
        for i, t in enumerate(types)
        if isinstance(t, SequenceType) and initial[i].fact.values == ()
    }
    while True:
        # The body must hold for every trip, so it is traced again until its state's type settles.
        mark = draft.journal.mark()
        facts = [Fact(type, () if i in empty else None) for i, type in enumerate(types)]
        block, results = _trace(draft, "loop_body", body, [Fact(_INT64), Fact(_BOOL), *facts])
        if len(results) <= max(len(initial), 1):
            raise BuildError(
                f"the body must return a condition, then {len(initial)} state values and any "
                f"items to stack, at least one of either; it returned {len(results)} values"
            )
        with draft.inside(block):
            results[0] = as_condition(draft, results[0], "the condition that the body returns")
        _close(block, results, [None, *map(dtype_of, initial)])
        final = [slot.fact.type for slot in block.outputs[1 : 1 + len(initial)]]
        widened = [_widen(i, *pair) for i, pair in enumerate(zip(types, final, strict=True))]
        if widened == types and not empty:
            break
        types = [merge(t, final[i]) or t if i in empty else t for i, t in enumerate(widened)]
        empty = set()
        draft.journal.undo(mark)
    runs_to_end = condition is None and results[0] is block.inputs[1]
    length = dims.maximum(_size_of(count), 0) if runs_to_end else None
    # As in onnx's own inference, state that starts as an optional ends as what the body returns.
    types = [b if isinstance(a, OptionalType) else a for a, b in zip(types, final, strict=True)]
    stacked = [_stacked(slot, length, 0) for slot in block.outputs[1 + len(initial) :]]
    return _add(draft, "Loop", [count, condition, *initial], {"body": block}, types + stacked)


def add_scan(
    draft: Draft,
    operands: Sequence[Any],
    body: Body,
    attributes: Mapping[str, Any],
    *,
    must_prove: bool = False,
) -> list[Slot]:
    """`body(*state, *elements)` returns the next state, then items.

    State must keep its shape. That is taken on trust where inference cannot tell, unless
    `must_prove`.
    """
    slots = [as_slot(draft, operand) for operand in operands]
    split = len(slots) - attributes["num_scan_inputs"]
    if draft.opset < 9 or not 0 <= split < len(slots):
        raise BuildError(
            "a traced Scan needs opset 9 or above, and from 1 to all of its inputs scanned"
        )
    initial, scanned = slots[:split], slots[split:]
    axes = attributes.get("scan_input_axes") or [0] * len(scanned)
    length, elements = scanned_types([slot.fact.type for slot in scanned], axes)
    types = [slot.fact.type for slot in initial]
    block, results = _trace(draft, "scan_body", body, list(map(Fact, types + elements)))
    if len(results) < max(split, 1):
        raise BuildError(f"the body must return {split} state values, then any items to stack")
    _close(block, results, list(map(dtype_of, initial)))
    for position, (type, slot) in enumerate(zip(types, block.outputs, strict=False)):
        may_change = _widen(position, type, slot.fact.type) != type
        if may_change and (must_prove or merge(type, slot.fact.type) is None):
            raise StateChanges(
                f"Scan cannot change the shape of its state, from {type} to {slot.fact.type}; "
                "use mk.scan or a Loop"
            )
    items = block.outputs[split:]
    axes = attributes.get("scan_output_axes") or [0] * len(items)
    stacked = [_stacked(slot, length, axis) for slot, axis in zip(items, axes, strict=True)]
    return _add(draft, "Scan", [*slots], {"body": block}, types + stacked, attributes)


def add_sequence_map(draft: Draft, operands: Sequence[Any], body: Body) -> list[Slot]:
    slots = [as_slot(draft, operand) for operand in operands]
    types = [slot.fact.type for slot in slots]
    if not isinstance(types[0], SequenceType):
        raise BuildTypeError(f"SequenceMap needs a sequence as its first input, not {types[0]}")
    items = [type.item if isinstance(type, SequenceType) else type for type in types]
    block, results = _trace(draft, "map_body", body, list(map(Fact, items)))
    _close(block, results, [])
    outputs: list[Type] = [SequenceType(slot.fact.type) for slot in block.outputs]
    return _add(draft, "SequenceMap", [*slots], {"body": block}, outputs)


class StateChanges(BuildError):
    """The state of a Scan would change its shape, which only a Loop allows."""


def require_function(role: str, function: Any, *parameters: str) -> None:
    form = f"lambda {', '.join(parameters)}".rstrip()
    wanted = f"{role} must be a function such as {form}: ..."
    if not callable(function):
        raise BuildTypeError(f"{wanted}, not {function!r}")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # A compiled function, such as a ufunc.
        return
    try:
        signature.bind(*parameters)
    except TypeError:
        hint = "; a state of several values arrives as one tuple" * ("state" in parameters)
        raise BuildTypeError(f"{wanted}, not one of {signature}{hint}") from None


def as_condition(draft: Draft, flag: Any, role: str) -> Slot:
    slot = as_slot(draft, flag)
    type = slot.fact.type
    shape = type.shape if isinstance(type, TensorType) else None
    if type is not UNKNOWN and (not has_kind(type, "b") or any(clash(n, 1) for n in shape or ())):
        fix = "reduce it with any() or all()" if has_kind(type, "b") else "write a comparison"
        raise BuildTypeError(f"{role} must be one bool, not {type}; {fix}")
    return apply(draft, "Reshape", slot, np.zeros(0, np.int64)) if shape else slot


def scanned_types(types: Sequence[Type], axes: Sequence[int]) -> tuple[Size, list[Type]]:
    """The number of steps in a scan, and the types of the elements that each step sees."""
    length: Size = None
    elements: list[Type] = []
    for type, axis in zip(types, axes, strict=True):
        if not isinstance(type, TensorType) or type.shape is None:
            elements.append(type)
            continue
        if not -len(type.shape) <= axis < len(type.shape):
            raise BuildIndexError(f"{type} has no axis {axis} to scan along")
        sizes = list(type.shape)
        steps = sizes.pop(axis)
        if clash(length, steps):
            raise BuildError(f"the scanned values must be equally long, not {length} and {steps}")
        length = steps if length is None else length
        elements.append(TensorType(type.element, tuple(sizes)))
    return length, elements


def _trace(draft: Draft, name: str, body: Body, facts: Sequence[Fact]) -> tuple[Block, list[Any]]:
    require_function(name, body, *(f"value_{i}" for i in range(len(facts))))
    block = Block(draft, name, draft.block.depth + 1)
    block.inputs = [Slot(block, fact) for fact in facts]
    for position, slot in enumerate(block.inputs):
        is_control = name == "loop_body" and position < 2
        draft.names.generate(slot, ("trip", "going")[position] if is_control else "item")
    with draft.inside(block):
        return block, leaves(draft.trace(body, [Value(slot) for slot in block.inputs], {}))


def _close(block: Block, results: Sequence[Any], dtypes: Sequence[DType | None]) -> None:
    """Set a body's outputs. ONNX wants each to be a value of its own, made inside the body."""
    draft = block.draft
    with draft.inside(block):
        for position, result in enumerate(results):
            slot = as_slot(draft, result, dtypes[position] if position < len(dtypes) else None)
            is_own = slot.block is block and slot not in block.outputs
            if not is_own or (slot.node is None and isinstance(slot.fact.type, TensorType)):
                slot = apply(draft, "Identity", slot)
            block.outputs.append(slot)


def _add(
    draft: Draft,
    op_type: str,
    inputs: list[Slot | None],
    bodies: Mapping[str, Block],
    types: Sequence[Type],
    attributes: Mapping[str, Any] | None = None,
) -> list[Slot]:
    encoded = encode_attributes(draft.domains.operator("", op_type), attributes or {})
    node = Node(draft.block, "", op_type, inputs, encoded)
    node.bodies = bodies
    return draft.add_node(node, [Fact(type) for type in types])


def _literal_dtype(result: Any, other: Any) -> DType | None:
    """The element type for a branch's result if that is a literal, given the other branch's."""
    are_literals = is_literal(result) and is_literal(other)
    return default_dtype([result, other]) if are_literals else dtype_of(other)


def _as_count(draft: Draft, trips: Any) -> Slot:
    slot = as_slot(draft, trips, np.dtype(np.int64))
    type = slot.fact.type
    if isinstance(type, TensorType):
        if not has_kind(type, "iu") or any(clash(size, 1) for size in type.shape or ()):
            raise BuildTypeError(f"the number of trips must be one integer, not {type}")
        if type.element != TensorProto.INT64:
            return apply(draft, "Cast", slot, to=np.int64)
    return slot


def _size_of(count: Slot | None) -> Size:
    value = count.fact.values[0] if count and count.fact.values else None
    return None if isinstance(value, float) else value


def _are_alike(a: Type, b: Type) -> bool:
    return merge(shapeless(a), shapeless(b)) is not None


def _widen(position: int, before: Type, after: Type) -> Type:
    """A type for state that is `before` on one trip and `after` on the next."""
    if isinstance(before, OptionalType) and not isinstance(after, OptionalType):
        after = OptionalType(after)
    if not _are_alike(before, after):
        raise BuildError(
            f"state {position} changes its type in the body, from {before} to {after}; "
            "convert it with astype, or start it with the type that it should keep"
        )
    return shapeless(before) if after is UNKNOWN else common_type(before, after)


def _stacked(item: Slot, length: Size, axis: int) -> Type:
    type = item.fact.type
    if type is not UNKNOWN and not isinstance(type, TensorType):
        raise BuildTypeError(f"only tensors can be stacked, not {type}; carry it in the state")
    if not isinstance(type, TensorType) or type.shape is None:
        return type
    axis %= len(type.shape) + 1
    return TensorType(type.element, (*type.shape[:axis], length, *type.shape[axis:]))
