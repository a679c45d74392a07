"""Trace the pattern of a rule.

What the builder makes of a function depends on the types of its arguments, and those are known only
once it has matched. So a pattern is first traced on guessed types, into *sketches*, of which only
the operators count. A sketch that fits binds the parameters. The pattern is then traced on what it
has bound, and that trace must match in every constant and attribute.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice, product
from typing import Any

from onnx import TensorProto

from modelkit.builder.calls.append import input_slots
from modelkit.builder.calls.arguments import encode_attributes
from modelkit.builder.graph import Graph
from modelkit.builder.handles import Handle
from modelkit.builder.value import Value
from modelkit.errors import BuildError, BuildTypeError, BuildValueError, summary_of
from modelkit.graph.draft import Draft
from modelkit.graph.evaluate import constant_data
from modelkit.graph.nodes import Node, Slot
from modelkit.graph.queries import attributes_of, producer
from modelkit.graph.write import needed
from modelkit.infer.facts import Fact, unsized
from modelkit.ops.schemas import Operator
from modelkit.protos.elements import Array
from modelkit.protos.types import UNKNOWN, Shape, TensorType, Type
from modelkit.protos.versions import DEFAULT_OPSET, NEWEST_OPSETS

_FLOAT, _INT, _BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
_RANKS: list[Shape] = [(None,) * rank for rank in (3, 2, 4, 1, 5)]
_RANKS += [(4,) * rank for rank in (3, 2, 4, 1)]
_MAX_GUESSES = 256
_TRACES_KEPT = 4096


class Blank(int):
    """In a sketch, a keyword-only parameter. It is an `int` since that can meet any number."""

    name: str


class Trace:
    """A pattern as a graph."""

    def __init__(
        self,
        pattern: Pattern,
        opset: int,
        facts: Sequence[Fact | None],
        keywords: Mapping[str, Any],
    ) -> None:
        self.draft = draft = Draft("pattern", opset)
        Graph.over(draft)
        draft.tracing.intercept = self._add_with_blanks
        self.blank_inputs: dict[Slot, str] = {}
        self.blank_attributes: dict[Node, dict[str, str]] = {}
        pairs = zip(pattern.values, facts, strict=True)
        slots = [fact and draft.named_input(name, fact) for name, fact in pairs]
        self.parameters = {slot: slot.name for slot in slots if slot}
        returned = draft.trace(pattern.function, [slot and Value(slot) for slot in slots], keywords)
        values = returned if isinstance(returned, tuple | list) else [returned]
        if not values or not all(isinstance(v, Handle) and v._draft is draft for v in values):
            raise BuildTypeError(f"a pattern returns a value of its parameters, not {returned!r}")
        self.results: list[Slot] = [value._slot for value in values]
        root = self.results[0].node
        if root is None or any(slot.node is not root for slot in self.results):
            raise BuildValueError("a pattern returns the result, or the results, of one operator")
        self.root: Node = root

    @cached_property
    def constants(self) -> dict[Slot, Array]:
        nodes, sources = needed(self.results)
        slots = [*sources, *(slot for node in nodes for slot in node.outputs if slot)]
        return {slot: data for slot in slots if (data := constant_data(slot)) is not None}

    @cached_property
    def sizes(self) -> set[Slot]:
        """The values that are computed from shapes and constants alone."""
        found: set[Slot] = set()
        for node in self.draft.root.nodes:
            is_derived = all(slot in found or slot in self.constants for slot in node.reads())
            for slot in filter(None, node.outputs):
                if is_derived or producer(slot, "Shape", "Size"):
                    found.add(slot)
        return found

    def outline(self) -> Hashable:
        """What tells one sketch from another."""
        nodes = sorted(needed(self.results)[0], key=lambda node: node.serial)
        places = {slot: i for i, node in enumerate(nodes) for slot in node.outputs}
        names: dict[Any, object] = {**places, **self.parameters}
        return tuple((node.key, *map(names.get, node.inputs)) for node in nodes)

    def _add_with_blanks(
        self, operator: Operator, inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int
    ) -> list[Slot] | None:
        """Add a call that has blanks, which therefore cannot be checked or inferred."""
        blanks = {key: name for key, value in attributes.items() if (name := _blank(value))}
        if not blanks and not any(map(_blank, inputs)):
            return None
        draft, operands = self.draft, list(inputs)
        for position, name in enumerate(map(_blank, inputs)):
            if name:
                operands[position] = slot = Slot(draft.root, Fact(UNKNOWN))
                draft.names.generate(slot, name)
                self.blank_inputs[slot] = name
        slots = input_slots(draft, operator, operands)
        given = {key: value for key, value in attributes.items() if key not in blanks}
        encoded = encode_attributes(operator, given)
        node = Node(draft.block, operator.domain, operator.name, slots, encoded)
        self.blank_attributes[node] = blanks
        types = (slot.fact.type for slot in slots if slot and slot not in self.blank_inputs)
        is_bool = operator.outputs[0].allowed == {"tensor(bool)"}
        type = TensorType(_BOOL, None) if is_bool else unsized(next(types, UNKNOWN))
        return draft.add_node(node, [Fact(type)] * outputs)


class Pattern:
    """A function of values, with its traces."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        parameters = inspect.signature(function).parameters.values()
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            raise BuildTypeError("a pattern names each of its parameters, and takes no * or **")
        self.values = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        self.keywords = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.errors: dict[int, Exception] = {}
        """For each opset, why the first sketch that failed did."""
        self._sketches: dict[tuple[int, int], dict[Hashable, Trace]] = {}
        self._traces: dict[Hashable, Trace | str] = {}

    def sketches(self, opset: int, element: int) -> list[Trace]:
        """The forms that the pattern may have where its result has this element type."""
        if (opset, element) not in self._sketches:
            found = {}
            if element != _FLOAT:
                self.sketches(opset, _FLOAT)
                found = self._sketches[opset, _FLOAT]
            self._sketches[opset, element] = self._sketch(opset, element) | found
        return list(self._sketches[opset, element].values())

    def require_traceable(self, opset: int) -> None:
        """Raise the mistake in a pattern. One that only needs another opset has none."""
        opsets = (opset, DEFAULT_OPSET, NEWEST_OPSETS[""], 9)
        if not any(self.sketches(version, _FLOAT) for version in opsets):
            error = self.errors[DEFAULT_OPSET]
            if self.keywords:
                error.add_note(
                    "A pattern's keyword-only parameters are 1 until it has matched. "
                    "Hand any that is no number straight to an operator: x.Transpose(perm=perm)."
                )
            if 2 ** len(self.values) > _MAX_GUESSES:
                error.add_note(f"Only {_MAX_GUESSES} guesses at the parameters' types were tried.")
            raise error

    def trace(
        self, opset: int, facts: tuple[Fact | None, ...], keywords: Mapping[str, Any]
    ) -> Trace | str:
        """The pattern on these arguments, or why it cannot take them."""
        key = opset, facts, repr([getattr(v, "tolist", lambda v=v: v)() for v in keywords.values()])
        if key not in self._traces:
            if len(self._traces) > _TRACES_KEPT:
                self._traces.clear()
            try:
                self._traces[key] = Trace(self, opset, facts, keywords)
            except (BuildError, LookupError, ValueError, TypeError) as error:
                self._traces[key] = summary_of(error)
        return self._traces[key]

    def _sketch(self, opset: int, element: int) -> dict[Hashable, Trace]:
        found: dict[Hashable, Trace] = {}
        count = len(self.values)

        def attempt(guesses: Iterator[Sequence[int]], shape: Shape | None) -> bool:
            traces = [self._guess(opset, elements, shape) for elements in guesses]
            for trace in filter(None, traces):
                found.setdefault(trace.outline(), trace)
            return any(traces)

        def likely() -> Iterator[Sequence[int]]:
            """All parameters of one type, or all but one, which is an index or a condition."""
            yield [element] * count
            yield from ([other] * count for other in (_INT, 0) if element == _FLOAT)
            for position, other in product(range(count if count > 1 else 0), (_INT, _BOOL)):
                yield [other if i == position else element for i in range(count)]

        def others() -> Iterator[Sequence[int]]:
            return islice(product((0, element), repeat=count), _MAX_GUESSES)

        if attempt(likely(), None):
            attempt(iter([[element] * count]), _RANKS[0])
        elif not any(attempt(likely(), shape) for shape in _RANKS) and element == _FLOAT:
            any(attempt(others(), shape) for shape in (None, _RANKS[0]))
        return found

    def _guess(self, opset: int, elements: Sequence[int], shape: Shape | None) -> Trace | None:
        types: list[Type] = [TensorType(code, shape) if code else UNKNOWN for code in elements]
        blanks = {name: Blank(1) for name in self.keywords}
        for name, blank in blanks.items():
            blank.name = name
        try:
            trace = Trace(self, opset, list(map(Fact, types)), blanks)
            self._require_whole(trace)
        except Exception as error:  # A wrong guess can make a user's code fail in any way.
            if opset not in self.errors or (shape == _RANKS[0] and set(elements) == {_FLOAT}):
                self.errors[opset] = error
            return None
        return trace

    def _require_whole(self, trace: Trace) -> None:
        nodes, sources = needed(trace.results)
        if any(node.bodies for node in nodes):
            raise BuildValueError("a pattern cannot hold an If, a Loop or a Scan")
        used = {(trace.parameters | trace.blank_inputs).get(slot) for slot in sources}
        used.update(
            name for node in nodes for name in trace.blank_attributes.get(node, {}).values()
        )
        for name in (name for name in self.values if name not in used):
            raise BuildValueError(f"the pattern does not use {name}, so nothing can match it")
        # A function of NumPy's passes on the number that a blank is, but not the blank.
        numbers = [slot.fact.values for slot in sources]
        numbers += (tuple(a.ints or [a.i]) for n in nodes for a in attributes_of(n).values())
        for name in (name for name in self.keywords if name not in used and (1,) not in numbers):
            raise BuildValueError(
                f"the pattern must hand {name} straight to an operator, since it is keyword-only"
            )


def _blank(operand: Any) -> str | None:
    """The name of a blank. The builder makes a list of a lone axis."""
    item = operand[0] if isinstance(operand, list) and len(operand) == 1 else operand
    return item.name if isinstance(item, Blank) else None
