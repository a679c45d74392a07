"""A step whose result nothing reads. It would be dropped, and with it the Python's error.

An index that is out of range, or shapes that do not match, fail by themselves and need no guard.
Where such a result turns out to be unread, the call is traced again, and a guard then reads it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

from modelkit.builder.calls import guards
from modelkit.builder.handles import Stale, has_slot
from modelkit.builder.numpy.joining import is_sequence
from modelkit.builder.value import Value
from modelkit.graph.callers import is_library, is_ours
from modelkit.graph.nodes import Block, Node, is_in_graph
from modelkit.graph.write import needed
from modelkit.ops import dims
from modelkit.tracing.mirrors import parts
from modelkit.tracing.run import Restart, Run

_BY_POSITION = {"Gather", "GatherND", "ScatterND", "ScatterElements", "SequenceAt", "SequenceErase"}
_BY_SHAPE = {"Add", "Sub", "Mul", "Div", "Pow", "MatMul", "Reshape"}


def watched(run: Run, subscript: Callable[..., Any], /, *args: Any) -> Any:
    """Call what indexes for the user, and note the nodes of it that may fail."""
    nodes = run.draft.block.nodes
    first = len(nodes)
    result = subscript(*args)
    if len(nodes) > first:
        _note(run, [node for node in nodes[first:] if _may_fail(node)])
    return result


def shaped(run: Run, result: Any) -> Any:
    """Note the result of arithmetic or of a reshape, if the shapes that it takes may not match."""
    node = result._slot.node if has_slot(result) and not result._is_weak else None
    if node and node.block is run.draft.block and _may_mismatch(node):
        _note(run, [node])
    return result


def _note(run: Run, nodes: list[Node]) -> None:
    draft, frame = run.draft, sys._getframe(1)
    while nodes and is_ours(frame) and frame.f_back:
        frame = frame.f_back
    if (
        not nodes
        or not draft.tracing.has_guards
        or draft.parent
        or is_library(frame.f_code.co_filename)
    ):
        return
    site = frame.f_code, frame.f_lasti
    for node in nodes:
        if site in run.learnt and node.outputs[0]:
            holds = draft.lower(_always_true, Value(node.outputs[0]))
            guards.add_guard(draft, holds._slot, True, f"{node.op_type} must not fail")
        run.fallible.append((site, node))


def require_all_read(run: Run, values: Iterable[Value]) -> None:
    """Start again if a step that may fail is read by none of the values that the call leaves."""
    if not run.fallible:
        return
    slots = (part._slot for value in values for part in parts(value))
    ends = [slot.before if isinstance(slot, Stale) else slot for slot in slots]
    read = needed([*ends, guards.token(run.draft)])[0]
    _learn(run, {site for site, node in run.fallible if node not in read and is_in_graph(node)})


def require_none_in(run: Run, blocks: Collection[Block]) -> None:
    """Start again if such a step lies in a body that nothing reads, and so is dropped."""
    _learn(run, {site for site, node in run.fallible if node.is_alive and _is_in(node, blocks)})


def _is_in(node: Node, blocks: Collection[Block]) -> bool:
    return any(block in blocks for block in node.block.outward())


def _learn(run: Run, unread: set[object]) -> None:
    if unread - run.learnt:
        run.learnt |= unread
        raise Restart


def _may_fail(node: Any) -> bool:
    if node.op_type not in _BY_POSITION or node.name:
        return False
    data, *index = node.inputs[:2]
    is_fixed = all(
        isinstance(size, int) for size in getattr(data.fact.type, "shape", None) or [None]
    )
    is_size = data.node is not None and data.node.op_type == "Shape"
    return not is_size and not (is_fixed and index[0].tensor is not None)


def _may_mismatch(node: Any) -> bool:
    slots = (node.inputs[0], node.outputs[0]) if node.op_type == "Reshape" else node.inputs
    if node.op_type not in _BY_SHAPE or len(slots) != 2:
        return False
    a, b = (getattr(slot.fact.type, "shape", None) for slot in slots)
    if a is None or b is None:
        return True
    if node.op_type in ("Reshape", "MatMul"):
        is_product = node.op_type == "MatMul"
        m, n = (a[-1], b[-2:][0]) if is_product else (dims.product(a), dims.product(b))
        return m is None or m != n
    return any(
        1 not in pair and (None in pair or len({*pair}) > 1)
        for pair in zip(a[::-1], b[::-1], strict=False)
    )


def _always_true(value: Value) -> Any:
    """No optimizer knows that, so the value must be computed."""
    if is_sequence(value):
        return value.SequenceLength() >= 0
    return (value != value).sum() >= 0
