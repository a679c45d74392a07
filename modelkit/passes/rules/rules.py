"""`mk.Rule` and `mk.rewrite`."""

from __future__ import annotations

import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any

from onnx import TensorProto

from modelkit.builder.calls.append import apply, as_slot, dtype_of
from modelkit.builder.handles import Handle
from modelkit.builder.value import Value
from modelkit.errors import (
    BuildError,
    BuildTypeError,
    VerificationError,
    did_you_mean,
    plural,
    printable,
    summary_of,
)
from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Node, Slot
from modelkit.graph.queries import element_of, label, result
from modelkit.model import Model, ModelLike, as_model, open_graph
from modelkit.passes.rules.checking import Checker
from modelkit.passes.rules.driver import Driver, Proposal, rewritten
from modelkit.passes.rules.matching import Match, Miss, family, matches, may_match, sketches_at
from modelkit.passes.rules.patterns import Pattern
from modelkit.protos.functions import with_callees

_SHOWN = 3
_MAX_FAILURES = 120  # At one node: the orders of five terms. Each takes a check, which is slow.


class Rule:
    """A pattern of nodes and what replaces it, for `mk.rewrite`. Both are functions of values.

    Sums and products match in any order and grouping, and a constant matches within the rounding
    of its type. Keyword-only parameters stand for attributes. A parameter whose default is None
    also matches an input that is omitted.

    Args:
        pattern: Computes what to look for. Each parameter stands for any value.
        replacement: Takes the same arguments, and computes what to put in its place.
        where: Takes the same arguments, and says whether to replace this match.
        exact: Whether the rule keeps the result, which is then checked for each distinct match.
        name: What messages call the rule. By default it is the pattern's name or its line.

    Raises:
        BuildError: `replacement` or `where` cannot take the pattern's arguments.

    Example:
        >>> rule = mk.Rule(lambda x: 1 / (1 + (-x).Exp()), lambda x: x.Sigmoid())
        >>> model = mk.trace(lambda x: 1 / (np.exp(-x) + 1), mk.float32["N"])
        >>> [node.op_type for node in mk.rewrite(model, [rule]).proto.graph.node]
        ['Sigmoid']
    """

    def __init__(
        self,
        pattern: Callable[..., Any],
        replacement: Callable[..., Any],
        *,
        where: Callable[..., Any] | None = None,
        exact: bool = True,
        name: str | None = None,
    ) -> None:
        functions = {"pattern": pattern, "replacement": replacement, "where": where or pattern}
        for role, function in functions.items():
            if not callable(function):
                raise BuildTypeError(f"a rule's {role} is a function of values, not {function!r}")
        self._pattern = own = Pattern(pattern)
        for role, function in functions.items():
            try:
                inspect.signature(function).bind(*own.values, **dict.fromkeys(own.keywords))
            except TypeError as error:
                takes = inspect.signature(pattern)
                raise BuildTypeError(f"a rule's {role} must take {takes} too: {error}") from None
        self._replacement, self._where = replacement, where
        self.exact = exact
        self.name = name or _name_of(pattern)

    def explain(self, model: ModelLike, node: str | None = None) -> str:
        """Say where the rule matches, and why it does not at a node or where it comes nearest.

        Args:
            model: A `Model`, an `onnx.ModelProto` or a path. For the nodes in functions, pass
                `model.inline_functions()`.
            node: The name of the node at which the pattern should end, or of its output. By
                default all nodes are tried, and the three nearest misses are explained.

        Returns:
            A line for the matches, if there are any, and one for each miss.

        Raises:
            BuildError: The model has no such node.

        Example:
            >>> model = mk.parse("g (float x) => (float y) <float c = {3}> { y = Mul(x, c) }")
            >>> print(mk.Rule(lambda x: x * 2, lambda x: x + x, name="double").explain(model))
            The rule double does not match at Mul node for 'y': c is 3.0, not 2.0.
        """
        driver = RuleDriver(open_graph(as_model(model)), [self])
        draft, start = driver.draft, f"The rule {self.name}"
        if node is None:
            roots = [n for n in draft.root.all_nodes() if any(n.outputs) and driver._rules_at(n)]
        else:
            roots = [_find(draft, node)]
        misses = {root: Miss() for root in roots}
        found = {root: match for root in roots if (match := self._first(root, misses[root]))}
        lines = []
        # A sum that holds a match and further terms is that match again.
        ends = [n for n, m in found.items() if not m.spare or found.keys() & m.nodes == {n}]
        if ends:
            more = f" and {len(ends) - _SHOWN} more" if len(ends) > _SHOWN else ""
            lines.append(f"{start} matches at {', '.join(map(label, ends[:_SHOWN]))}{more}.")
        for match in found.values():
            for inner in match.nodes:
                misses.pop(inner, None)
        nearest = sorted(misses, key=lambda n: (misses[n].limit, misses[n].progress), reverse=True)
        lines += (f"{self._missed(root, misses[root])}." for root in nearest[:_SHOWN])
        if not lines:
            sketches = self._pattern.sketches(draft.opset, TensorProto.FLOAT)
            absent = sketches and f"the model has no {sketches[0].root.op_type} node"
            reason = absent or summary_of(self._pattern.errors[draft.opset])
            lines.append(f"{start} does not match: {reason}.")
        return "\n".join(map(printable, lines))

    def __repr__(self) -> str:
        return f"<Rule {self.name}>"

    def _first(self, node: Node, miss: Miss) -> Match | None:
        with node.block.draft.inside(node.block):
            for match in matches(self._pattern, node, miss, takes_part=self.exact):
                if self._accepts(match):
                    return match
                miss.note((True, math.inf), lambda: "the pattern fits, but `where` returns False")
        return None

    def _missed(self, node: Node, miss: Miss) -> str:
        if miss.limit:
            return f"The rule {self.name} gave up at {label(node)}: {miss.limit}"
        reason = miss.reason()
        if not sketches_at(self._pattern, node):
            reason = summary_of(self._pattern.errors[node.block.draft.opset])
        return f"The rule {self.name} does not match at {label(node)}: {reason}"

    def _accepts(self, match: Match) -> bool:
        if self._where is None:
            return True
        answer = self._where(*_arguments(match), **match.keywords)
        return answer is not None and bool(answer)

    def _replace(self, match: Match, node: Node) -> list[Slot | None]:
        """Trace the replacement, and return what takes the place of each output."""
        draft = node.block.draft
        returned = draft.trace(self._replacement, _arguments(match), match.keywords)
        values = returned if isinstance(returned, tuple) else (returned,)
        if isinstance(returned, list) and len(match.outputs) > 1:
            values = tuple(returned)
        if len(values) != len(match.outputs) or any(value is None for value in values):
            wanted = plural(len(match.outputs), "value")
            raise BuildTypeError(f"the replacement must return {wanted}, not {returned!r}")
        slots: list[Slot | None] = [None] * len(node.outputs)
        for position, value in zip(match.outputs, values, strict=True):
            is_typed = isinstance(value, Handle) and not value._is_weak
            slot = as_slot(draft, value, None if is_typed else dtype_of(node.outputs[position]))
            for term in match.spare:
                slot = apply(draft, family(node)[1], slot, term)
            slots[position] = slot
        return slots


class _CallsItself(Exception):
    """The match is in the body of a function that the replacement calls."""


class RuleDriver(Driver):
    """Applies the first rule that matches at each node.

    Without a `checker` the rules are trusted to keep the results, and to come to an end.
    """

    def __init__(self, draft: Draft, rules: Sequence[Rule], checker: Checker | None = None) -> None:
        super().__init__(draft)
        for rule in rules:
            rule._pattern.require_traceable(draft.opset)
        self.counts: Counter[Rule] = Counter()
        self._rules, self._checker = rules, checker
        self._candidates: dict[tuple[tuple[str, str], int], list[Rule]] = {}
        self._makers: dict[Node, frozenset[Rule]] = {}
        """The rules that have led to each new node."""

    def propose(self, node: Node) -> Proposal | None:
        for rule in self._rules_at(node):
            if slots := self._by_first_match(rule, node):
                self.counts[rule] += 1
                return Proposal(slots, rule.exact)
        return None

    def _by_first_match(self, rule: Rule, node: Node) -> list[Slot | None] | None:
        """A match whose replacement fails is undone, since another order of operands may serve."""
        miss, takes_part = Miss(), rule.exact and self._checker is not None
        errors: list[Exception] = []
        for match in matches(rule._pattern, node, miss, takes_part=takes_part):
            makers = [self._makers.get(other, frozenset()) for other in match.nodes]
            is_used = any(slot and slot.uses for slot in _replaced(match, node))
            # A rule that matched only its own work could go on for ever.
            if not is_used or all(rule in own for own in makers) or not rule._accepts(match):
                continue
            try:
                slots = self.draft.journal.attempt(self._apply, rule, match, node)
            except _CallsItself:
                continue
            except (BuildError, VerificationError) as error:
                errors.append(error)
                if len(errors) == _MAX_FAILURES:
                    break
            else:
                if self._checker:
                    self._makers |= dict.fromkeys(self.made(), frozenset({rule}).union(*makers))
                return slots
        if errors:
            raise errors[0]
        if miss.limit:
            raise BuildError(printable(rule._missed(node, miss)), hint="make its pattern smaller")
        return None

    def _rules_at(self, node: Node) -> list[Rule]:
        key = family(node), element_of(result(node))
        if key not in self._candidates:
            self._candidates[key] = [
                rule
                for rule in self._rules
                if any(may_match(trace.root, node) for trace in sketches_at(rule._pattern, node))
            ]
        return self._candidates[key]

    def _apply(self, rule: Rule, match: Match, node: Node) -> list[Slot | None]:
        what = printable(f"The rule {rule.name}, at {label(node)},")
        try:
            slots = rule._replace(match, node)
        except BuildError as error:
            error.args = (f"{what} cannot be applied: {error}",)
            raise
        own = self.draft.function
        if own and own in with_callees(self.draft.functions, (new.key for new in self.made())):
            raise _CallsItself
        if rule.exact and self._checker:
            pairs = [
                (old, new) for old, new in zip(node.outputs, slots, strict=True) if old and new
            ]
            given = [*filter(None, match.values), *match.spare]
            self._checker.check(what, given, *map(list, zip(*pairs, strict=True)))
        return slots


def rewrite(
    model: ModelLike,
    rules: Rule | Iterable[Rule],
    *,
    counts: MutableMapping[Rule, int] | None = None,
) -> Model:
    """Replace each match of the rules, in bodies and functions too, until none is left.

    Where several rules match at a node, the first is applied. A value inside a match that something
    else reads stays. A function is changed only in the ways that hold for every call of it.

    Args:
        model: A `Model`, an `onnx.ModelProto` or a path.
        rules: One rule, or several.
        counts: A dict that is given the number of times that each rule was applied.

    Returns:
        A new model.

    Raises:
        VerificationError: A rule changes a result, or cannot be run, and does not say
            `exact=False`. The inputs that show it are in `report.inputs`.
        BuildError: A pattern or a replacement has a mistake or needs a later opset, or the
            search for a match reached one of its limits.
        CheckError: The model has a cycle.

    Example:
        >>> rule, counts = mk.Rule(lambda x: -(-x), lambda x: x), {}
        >>> model = mk.trace(lambda x: (-(-x)).Relu(), mk.float32[2])
        >>> len(mk.rewrite(model, [rule], counts=counts).proto.graph.node), counts[rule]
        (1, 1)
    """
    listed = list(rules) if isinstance(rules, Iterable) else [rules]
    for rule in listed:
        if not isinstance(rule, Rule):
            raise BuildTypeError(f"expected an mk.Rule(pattern, replacement), not {rule!r}")
    checker = Checker()
    result, drivers = rewritten(as_model(model), lambda draft: RuleDriver(draft, listed, checker))
    if counts is not None:
        for rule in listed:
            counts[rule] = sum(driver.counts[rule] for driver in drivers)
    return result


def _arguments(match: Match) -> list[Value | None]:
    return [Value(slot) if slot else None for slot in match.values]


def _replaced(match: Match, node: Node) -> Iterator[Slot | None]:
    return (node.outputs[position] for position in match.outputs)


def _find(draft: Draft, name: str) -> Node:
    nodes = [node for node in draft.root.all_nodes() if any(node.outputs)]
    known = {slot.name: node for node in nodes for slot in node.outputs if slot}
    known |= {node.name: node for node in nodes if node.name}
    if name not in known:
        hint = did_you_mean(str(name), known)
        raise BuildError(f"no node is named, or gives, '{printable(str(name))}'{hint}")
    return known[name]


def _name_of(pattern: Callable[..., Any]) -> str:
    name, code = getattr(pattern, "__name__", "<lambda>"), getattr(pattern, "__code__", None)
    if name != "<lambda>":
        return name
    return f"of line {code.co_firstlineno}" if code else type(pattern).__name__
