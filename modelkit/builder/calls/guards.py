"""Guards: nodes that fail the run where the Python would raise, and what is known after them.

A guard is a Gather, named for its cause, whose index is out of range unless a condition holds. Its
result is a token, always 0. Each guard reads the token before it, bodies pass theirs out, and each
output of the model is gathered at the last. Guards thus run in order, and no optimizer drops one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from modelkit.builder.calls.append import apply
from modelkit.builder.handles import Handle, slot_of
from modelkit.errors import BuildIndexError, BuildValueError, UnsupportedError, printable
from modelkit.graph import edit
from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Block, Node, Slot
from modelkit.graph.queries import call_of
from modelkit.infer import facts
from modelkit.infer.rules.layout import axes_that_may_copy
from modelkit.ops import dims
from modelkit.protos.metadata import Range, Ranges
from modelkit.protos.origins import Origin, line_of
from modelkit.protos.types import Size, has_kind

_MAX_REASON = 200

_Question = tuple[Size, str, Size]
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}


class Handler(NamedTuple):
    """A `try` that recovers from some errors."""

    classes: Callable[[], Any]
    passes: Callable[[Block, Slot, bool], bool | None] | None
    """Settles whether a guard passes, where the tracer can follow both outcomes."""
    origin: Origin


def require(draft: Draft, holds: Handle | Slot | bool, error: type[Exception], reason: str) -> None:
    """Fail the run, as the Python raises `error`, unless a condition of one bool holds."""
    condition = slot_of(draft, holds) if isinstance(holds, Handle) else holds
    answer = decide(draft, condition) if isinstance(condition, Slot) else bool(condition)
    if answer is False and not is_caught(draft, error):
        raise (BuildIndexError if issubclass(error, IndexError) else BuildValueError)(reason)
    if isinstance(condition, Slot) and answer is None:
        answer = passes(draft, condition, True, error, reason)
    if not answer:
        raise error(reason)


def passes(
    draft: Draft, condition: Slot, wanted: bool, error: type[BaseException], reason: str
) -> bool:
    """Guard a condition. False on the path where it fails, if the tracer follows a `try` there."""
    handler = _handler(draft, error)
    if handler is None:
        add_guard(draft, condition, wanted, f"{error.__name__}: {reason}")
        return True
    outcome = handler.passes(draft.block, condition, wanted) if handler.passes else None
    if outcome is None:
        raise _uncatchable(handler, error, reason)
    learn(draft, condition, wanted == outcome)
    return outcome


def may_raise(draft: Draft, error: type[BaseException], reason: str) -> None:
    """Refuse an operator that fails on some data where the Python would catch that."""
    if handler := _handler(draft, error):
        raise _uncatchable(handler, error, reason)


def is_caught(draft: Draft, error: type[BaseException]) -> bool:
    return _handler(draft, error) is not None


def _handler(draft: Draft, error: type[BaseException]) -> Handler | None:
    return next(
        (h for h in reversed(draft.tracing.handlers) if issubclass(error, h.classes())), None
    )


def _uncatchable(handler: Handler, error: type[BaseException], reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"this `try` would catch the {error.__name__} that is raised on some data "
        f"({printable(reason)}), and a model cannot catch a failure; test for that case with `if`"
        f"\n  {line_of(handler.origin)}"
    )


def add_guard(draft: Draft, condition: Slot, wanted: bool, reason: str) -> None:
    """Fail the run unless a condition is as wanted. From here on it is known to be."""
    learn(draft, condition, wanted)
    if not draft.tracing.has_guards:
        return
    condition, wanted = _without_negation(condition, wanted)
    indices = _first(draft, token(draft)), draft.constant(np.array(1))
    index = apply(draft, "Where", condition, *(indices if wanted else indices[::-1]))
    passed = apply(draft, "Gather", np.zeros(1, np.int64), index)
    assert passed.node is not None
    name = draft.names.reserve(f"guard: {printable(reason[:_MAX_REASON])}".strip(": "))
    edit.set_name(passed.node, name)
    draft.names.generate(passed, "guard")
    draft.journal.set(passed.block, "token", passed)


def require_given_sizes(draft: Draft, slot: Slot) -> None:
    """Guard what a value's shape takes for granted: that no size beside a Reshape's -1 is 0."""
    measured, pending = draft.tracing.measured, [slot]
    for read in pending:  # It grows on the way.
        if (node := read.node) and node not in measured:
            draft.journal.put(measured, node, None)
            pending += node.reads()
            if node.key == ("", "Reshape", "") and -1 in (pending[-1].fact.values or ()):
                _guard_reshape(draft, node, pending[-1])


def _guard_reshape(draft: Draft, node: Node, target: Slot) -> None:
    sizes, known = target.fact.values or (), known_ranges(draft)
    for axis in axes_that_may_copy(call_of(node)) if node.block.is_open else ():
        if not facts.at_most(1, cast("Size", sizes[axis]), known):
            with draft.inside(node.block):
                is_given = apply(draft, "Greater", apply(draft, "Gather", target, axis), 0)
                reason = "a computed size of 0 makes Reshape copy another; pass allowzero=1"
                add_guard(draft, is_given, True, reason)


def token(draft: Draft) -> Slot:
    """A 0 that exists only once every guard so far has passed."""
    found = next((block.token for block in draft.block.outward() if block.token), None)
    return found or draft.constant(np.array(0))


def after(draft: Draft, tensor: Slot, passed: Slot) -> Slot:
    """A copy of a tensor that cannot be computed before a token is."""
    stacked = apply(draft, "Unsqueeze", tensor, axes=[0])
    passed = _first(draft, passed)
    if has_kind(tensor.fact.type, "O"):  # onnxruntime's Gather copies one string of each row.
        return apply(draft, "GatherND", stacked, apply(draft, "Unsqueeze", passed, axes=[0]))
    return apply(draft, "Gather", stacked, passed)


def _first(draft: Draft, passed: Slot) -> Slot:
    """Of a node's inputs, onnxruntime computes the latest first. The guards so far must be that."""
    return apply(draft, "Abs", passed) if passed.node else passed


def note_question(draft: Draft, condition: Slot, question: _Question) -> None:
    """Note that a condition is a comparison of sizes."""
    inner, is_plain = _without_negation(condition, True)
    draft.journal.put(draft.tracing.questions, inner, question if is_plain else _opposite(question))


def question_of(draft: Draft, condition: Slot) -> _Question | None:
    inner, is_plain = _without_negation(condition, True)
    question = draft.tracing.questions.get(inner)
    return question if is_plain or not question else _opposite(question)


def when_empty(draft: Draft, condition: Slot) -> bool | None:
    """The answer that a comparison of sizes has only if one of them is 0, if there is one."""
    question = question_of(draft, condition)
    if question is None or None in question:
        return None
    known, names = known_ranges(draft), dims.names_in(question[0]) | dims.names_in(question[2])
    filled = {name: known.get(name, Range()).overlap(Range(1)) for name in names}
    answer = facts.compare(*question, known | {k: v for k, v in filled.items() if v})
    return None if answer is None else not answer


def decide(draft: Draft, condition: Slot) -> bool | None:
    """The truth of a condition where inference, a guard or a branch around has settled it."""
    condition, is_plain = _without_negation(condition, True)
    values, answer = condition.fact.values, None
    if values and values[0] is not None:
        answer = bool(values[0])
    keys = condition, draft.tracing.questions.get(condition)
    for block in draft.block.outward() if answer is None else ():
        answer = next((block.known[key] for key in keys if key in block.known), answer)
    if answer is None and condition in draft.tracing.questions:
        answer = facts.compare(*draft.tracing.questions[condition], known_ranges(draft))
    return None if answer is None else answer == is_plain


def learn(draft: Draft, condition: Slot, answer: bool) -> None:
    """Note the truth of a condition, for the rest of the current body."""
    block = draft.block
    for part, is_true in _implied(condition, answer):
        draft.journal.put(block.known, part, is_true)
        question = draft.tracing.questions.get(part)
        if question and None not in question:
            draft.journal.put(block.known, question, is_true)
            for name, bounds in _narrowed(question, is_true, known_ranges(draft)).items():
                draft.journal.put(block.ranges, name, bounds)


def known_ranges(draft: Draft) -> Ranges:
    """The ranges of the sizes here: those assumed, narrowed by guards and by branches."""
    found = dict(draft.assumed)
    for block in reversed([*draft.block.outward()]):
        found |= block.ranges
    return found


def _without_negation(condition: Slot, answer: bool) -> tuple[Slot, bool]:
    while condition.node and condition.node.key == ("", "Not", "") and condition.node.inputs[0]:
        condition, answer = condition.node.inputs[0], not answer
    return condition, answer


def _opposite(question: _Question) -> _Question:
    return question[0], _OPPOSITES[question[1]], question[2]


def _implied(condition: Slot, answer: bool) -> Iterator[tuple[Slot, bool]]:
    pending = [(condition, answer)]
    while pending:
        condition, answer = _without_negation(*pending.pop())
        yield condition, answer
        if condition.node and condition.node.key == ("", "And" if answer else "Or", ""):
            pending += ((part, answer) for part in condition.node.inputs if part)


def _narrowed(question: _Question, answer: bool, known: Ranges) -> Ranges:
    """The ranges without the sizes for which a comparison would have the other answer."""
    gap, found = dims.subtract(question[0], question[2]), Ranges()
    for name in dims.names_in(gap):
        bounds = known.get(name, Range())
        # A comparison that is linear in the name changes its answer where the gap is 0.
        at_zero, at_one = (dims.substitute(gap, {name: size}) for size in (0, 1))
        edges = {bounds.low}
        if isinstance(at_zero, int) and isinstance(at_one, int) and at_zero != at_one:
            root = max(at_zero // (at_zero - at_one), 0)
            edges |= {max(root - 1, 0), root, root + 1}
        for edge in sorted(edges):
            for cut, rest in ((Range(0, edge), Range(edge + 1)), (Range(edge + 1), Range(0, edge))):
                part, kept = bounds.overlap(cut), bounds.overlap(rest)
                if part and kept and facts.compare(*question, known | {name: part}) is (not answer):
                    bounds = found[name] = kept
    return found
