"""If, Loop, Scan and SequenceMap nodes whose bodies are traced from Python functions.

These have ONNX's semantics and flat lists of values; `control.py` is their Python form. Nothing
here works out a type: the finished node is inferred as it would be in a model that is opened.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, TensorProto, ValueInfoProto

from modelkit.builder.calls import guards
from modelkit.builder.calls.append import DType, apply, as_slot, default_dtype, dtype_of, is_literal
from modelkit.builder.calls.arguments import TypeLike, declaration, encode_attributes
from modelkit.builder.handles import Wrap, leaves
from modelkit.errors import BAD_AXIS, BuildError, BuildIndexError, BuildTypeError, BuildValueError
from modelkit.graph import edit
from modelkit.graph.draft import Draft
from modelkit.graph.edit import with_notes
from modelkit.graph.inference import infer_new, require_sound
from modelkit.graph.nodes import Block, Node, Slot
from modelkit.infer.facts import Fact, clash, merge
from modelkit.infer.flow import NOTHING, Flow
from modelkit.protos import nodes
from modelkit.protos.metadata import Metadata, checked_text, noted
from modelkit.protos.types import (
    UNKNOWN,
    SequenceType,
    TensorType,
    Type,
    common_type,
    from_proto,
    has_kind,
)
from modelkit.protos.versions import DEFAULT_OPSET

# `mk.subgraph`: what a traced body's graph says of itself.

Declarations = list[ValueInfoProto | None]


@dataclass(frozen=True)
class Subgraph:
    function: Callable[..., Any]
    header: GraphProto | None = None
    inputs: Declarations | None = None
    outputs: Declarations | None = None


def subgraph(
    function: Callable[..., Any],
    name: str,
    *,
    inputs: Sequence[TypeLike | None] | None = None,
    outputs: Sequence[TypeLike | None] | None = None,
    doc: str = "",
    metadata: Metadata | None = None,
) -> Subgraph:
    """Name and describe the graph of a body for `op.If`, `op.Loop`, `op.Scan` or `op.SequenceMap`.

    Args:
        function: The body, as those operators take it.
        name: The graph's name.
        inputs: The type to declare for each input, or None for the one that is inferred.
        outputs: Likewise, for each output.
        doc: The graph's doc string.
        metadata: Its metadata entries.

    Example:
        >>> g = mk.Graph("g")
        >>> x = g.input("x", mk.float32)
        >>> y = op.If(x > 0, then_branch=mk.subgraph(x.Relu, "up"), else_branch=x.Neg)
        >>> y.producer.attributes["then_branch"].name
        'up'
    """
    if not checked_text("a graph's name", name):
        raise BuildValueError("a graph needs a name")
    header = noted(GraphProto(name=name), doc, metadata)
    return Subgraph(function, header, _declarations(inputs), _declarations(outputs))


def as_subgraph(body: Any) -> Subgraph:
    return body if isinstance(body, Subgraph) else Subgraph(body)


def one_for_each(declared: Declarations | None, count: int, role: str) -> Declarations:
    if declared is not None and len(declared) != count:
        raise BuildValueError(f"the body has {count} {role}, and types for {len(declared)}")
    return [None] * count if declared is None else list(declared)


def _declarations(types: Sequence[TypeLike | None] | None) -> Declarations | None:
    return None if types is None else [None if t is None else declaration(t) for t in types]


Body = Callable[..., Any]

MAX_NESTING = 31
"""Protobuf cannot read a model whose bodies lie deeper."""

_BOOL, _INT64 = TensorType(TensorProto.BOOL), TensorType(TensorProto.INT64)


class StateChanges(BuildError):
    """The state of a Scan would change its shape, which only a Loop allows."""


class Tracer:
    """Adds nodes with bodies to a graph. Call it inside `Journal.attempt`."""

    def __init__(self, draft: Draft, wrap: Wrap) -> None:
        self._draft, self._wrap = draft, wrap
        self._declared: defaultdict[Block, Declarations] = defaultdict(list)
        """What a user has declared of the outputs that each body is yet to get."""

    def add_if(self, flag: Any, then_branch: Body, else_branch: Body) -> list[Slot]:
        condition = _one_bool(self._draft, flag, "the condition of If")
        then_block, first = self._trace("then_branch", then_branch, [], (condition, True))
        else_block, second = self._trace("else_branch", else_branch, [], (condition, False))
        if len(first) != len(second) or not first:
            raise BuildError(
                "the branches must return the same number of values, at least one, "
                f"not {len(first)} and {len(second)}"
            )
        return self.close_if(condition, [then_block, else_block], first, second)

    def close_if(
        self, condition: Slot, blocks: Sequence[Block], first: Sequence[Any], second: Sequence[Any]
    ) -> list[Slot]:
        """Add the If of two blocks that have been traced, and that give these results."""
        self._close(blocks[0], first, list(map(_literal_dtype, first, second)))
        self._close(blocks[1], second, [dtype_of(output.slot) for output in blocks[0].outputs])
        is_guarded = any(block.token for block in blocks)
        if is_guarded:
            for block in blocks:
                self._close(block, [block.token or guards.token(self._draft)], [])
        bodies = {block.name: block for block in blocks}
        node, slots = self._add("If", [condition], bodies, {}, len(first) + is_guarded)
        require_sound(node, infer_new(node))
        if is_guarded:
            self._draft.journal.set(node.block, "token", slots.pop())
        return slots

    def tie_outputs(self, block: Block) -> None:
        """Make the outputs of a block wait for its guards. They keep their names."""
        draft, passed = self._draft, block.token
        if passed is None:
            return
        with draft.inside(block):
            for old in dict.fromkeys(output.slot for output in block.outputs if output.slot.node):
                try:
                    new = draft.journal.attempt(guards.after, draft, old, passed)
                except BuildError:  # Gather takes no sequence, nor every element type.
                    is_zero, same = apply(draft, "Equal", passed, 0), partial(self._wrap, old)
                    [new] = self.add_if(is_zero, same, same)
                new.fact = Fact(old.fact.type)
                draft.names.hand_over(old, new)
                for output in block.outputs:
                    if output.slot is old:
                        edit.point(output, new)

    def open_block(self, name: str) -> Block:
        if len([*self._draft.block.outward()]) > MAX_NESTING:
            raise BuildError(
                f"bodies can lie at most {MAX_NESTING} deep, since protobuf reads no deeper; "
                "choose among many cases with np.where or Gather, and write recursion as a loop"
            )
        return Block(self._draft, name, self._draft.block)

    def add_if_or_taken(self, flag: Any, then_branch: Body, else_branch: Body) -> list[Slot]:
        """An If or, when its condition is known and the other branch cannot be built, one branch.

        Exporters write such nodes: a Squeeze for when a size is 1, on a tensor where it is not.
        """
        draft = self._draft
        condition = _one_bool(draft, flag, "the condition of If")
        try:
            return draft.journal.attempt(self.add_if, condition, then_branch, else_branch)
        except BuildError:
            known = condition.fact.values
            if not known or known[0] is None:
                raise
        taken = as_subgraph(then_branch if known[0] else else_branch)
        results = draft.trace(taken.function, [], {})
        return [as_slot(draft, result) for result in leaves(results)]

    def add_loop(
        self,
        trips: Any,
        flag: Any,
        state: Sequence[Any],
        body: Body,
        known: Sequence[Fact | None] = (),
    ) -> list[Slot]:
        """`body(iteration, condition, *state)` returns the next condition and state, then items.

        What is `known` to hold of a state in every iteration saves a trace.
        """
        draft = self._draft
        count = None if trips is None else _as_count(draft, trips)
        condition = None if flag is None else as_condition(draft, flag, "the condition of Loop")
        initial = [as_slot(draft, item) for item in state]
        passed = guards.token(draft)
        if count is None and condition and passed.node:  # Bad data might keep it from ending.
            condition = guards.after(draft, condition, passed)
        inputs = [count, condition, *initial]

        def close(block: Block, results: list[Any]) -> int:
            del inputs[2 + len(initial) :]
            if len(results) <= max(len(initial), block.token is None):
                raise BuildError(
                    f"the body must return a condition, then {len(initial)} state values and any "
                    f"items to stack, at least one of either; it returned {len(results)} values"
                )
            with draft.inside(block):
                results[0] = as_condition(draft, results[0], "the condition that the body returns")
            dtypes = [None, *map(dtype_of, initial)]
            if block.token:  # It is carried as the last of the state.
                inputs.append(passed)
                self._add_input(block, Fact(_INT64), "guard")
                results.insert(len(dtypes), block.token)
                self._declared[block].insert(len(dtypes), None)
            self._close(block, results, dtypes)
            return len(results) - 1

        facts = [Fact(_INT64), Fact(_BOOL)]
        facts += (fact or _entering(slot.fact) for slot, fact in zip_longest(initial, known))
        if len(declared := as_subgraph(body).inputs or ()) == len(facts):
            facts = list(map(_as_declared, facts, declared))
        slots = self._settle("Loop", inputs, {}, body, facts, close)
        if len(inputs) > 2 + len(initial):
            passed = slots.pop(len(initial))
            draft.journal.set(passed.block, "token", passed)
        return slots

    def add_scan(
        self,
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
        slots = [as_slot(self._draft, operand) for operand in operands]
        split = len(slots) - attributes["num_scan_inputs"]
        if self._draft.opset < 9 or not 0 <= split < len(slots):
            raise BuildError(
                "a traced Scan needs opset 9 or above, and from 1 to all of its inputs scanned"
            )
        types = [slot.fact.type for slot in slots]
        axes = attributes.get("scan_input_axes") or [0] * len(slots[split:])

        def close(block: Block, results: list[Any]) -> int:
            if len(results) < max(split, 1):
                raise BuildError(
                    f"the body must return {split} state values, then any items to stack"
                )
            self._close(block, results, list(map(dtype_of, slots[:split])))
            after = [output.slot.fact.type for output in block.outputs]
            if must_prove and after[:split] != types[:split]:
                raise StateChanges
            self.tie_outputs(block)
            return len(results)

        facts = list(map(Fact, types[:split] + scanned_types(types[split:], axes)))
        return self._settle("Scan", [*slots], attributes, body, facts, close)

    def add_sequence_map(self, operands: Sequence[Any], body: Body) -> list[Slot]:
        slots = [as_slot(self._draft, operand) for operand in operands]
        types = [slot.fact.type for slot in slots]
        if not isinstance(types[0], SequenceType):
            raise BuildTypeError(f"SequenceMap needs a sequence as its first input, not {types[0]}")

        def close(block: Block, results: list[Any]) -> int:
            self._close(block, results, [])
            self.tie_outputs(block)
            return len(results)

        facts = [Fact(type.item if isinstance(type, SequenceType) else type) for type in types]
        return self._settle("SequenceMap", [*slots], {}, body, facts, close)

    def _settle(
        self,
        op_type: str,
        inputs: list[Slot | None],
        attributes: Mapping[str, Any],
        body: Body,
        facts: list[Fact],
        close: Callable[[Block, list[Any]], int],
    ) -> list[Slot]:
        """Add a node whose body repeats. The body must hold for every iteration, so it is traced
        again until inference gives its inputs the types that it was traced with."""
        journal = self._draft.journal
        name = {"Loop": "loop_body", "Scan": "scan_body"}.get(op_type, "map_body")
        while True:
            mark = journal.mark()
            block, results = self._trace(name, body, facts)
            count = close(block, results)
            node, slots = self._add(op_type, list(inputs), {"body": block}, attributes, count)
            faults = infer_new(node)
            wider = [
                _covering(fact, slot.fact) for fact, slot in zip(facts, block.inputs, strict=False)
            ]
            if wider == facts:
                require_sound(node, faults)
                return slots
            facts = wider
            journal.undo(mark)

    def _trace(
        self, name: str, body: Body, facts: Sequence[Fact], *known: tuple[Slot, bool]
    ) -> tuple[Block, list[Any]]:
        draft, block = self._draft, self.open_block(name)
        given = as_subgraph(body)
        require_function(name, given.function, *(f"value_{i}" for i in range(len(facts))))
        for position, fact in enumerate(facts):
            is_control = name == "loop_body" and position < 2
            self._add_input(block, fact, ("trip", "going")[position] if is_control else "item")
        with draft.inside(block):
            for condition, answer in known:
                guards.learn(draft, condition, answer)
            results = leaves(draft.trace(given.function, list(map(self._wrap, block.inputs)), {}))
        if given.header:
            block.header = given.header
            infos = one_for_each(given.inputs, len(facts), "inputs")
            for slot, info in zip(block.inputs, infos, strict=True):
                if info and merge(declared := from_proto(info.type), slot.fact.type) is None:
                    raise BuildTypeError(
                        f"an input is declared {declared}, but is {slot.fact.type}"
                    )
                slot.info = with_notes(info, slot)
            self._declared[block] = one_for_each(given.outputs, len(results), "outputs")
        return block, results

    def _add_input(self, block: Block, fact: Fact, stem: str) -> None:
        slot = Slot(block, fact)
        self._draft.names.generate(slot, stem)
        self._draft.add_input(slot)

    def _close(self, block: Block, results: Sequence[Any], dtypes: Sequence[DType | None]) -> None:
        """Set a body's outputs. ONNX wants each to be a value of its own, made inside the body."""
        draft = self._draft
        given: set[Slot] = set()
        with draft.inside(block):
            for position, result in enumerate(results):
                slot = as_slot(draft, result, dtypes[position] if position < len(dtypes) else None)
                is_own = slot.block is block and slot not in given
                if not is_own or (slot.node is None and isinstance(slot.fact.type, TensorType)):
                    slot = apply(draft, "Identity", slot)
                given.add(slot)
                info = self._declared[block].pop(0) if self._declared[block] else None
                draft.add_output(block, slot, info and with_notes(info, slot))

    def _add(
        self,
        op_type: str,
        inputs: list[Slot | None],
        bodies: Mapping[str, Block],
        attributes: Mapping[str, Any],
        outputs: int,
    ) -> tuple[Node, list[Slot]]:
        draft = self._draft
        encoded = encode_attributes(draft.domains.operator("", op_type), attributes)
        for name, block in bodies.items():
            block.attribute = name
            encoded += (AttributeProto(name=name, type=AttributeProto.GRAPH).SerializeToString(),)
        node = Node(draft.block, "", op_type, inputs, encoded)
        node.bodies = list(bodies.values())
        return node, draft.add_node(node, [NOTHING] * outputs)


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
        hint = "; a state of several values arrives as one tuple" if "state" in parameters else ""
        raise BuildTypeError(f"{wanted}, not one of {signature}{hint}") from None


def as_condition(draft: Draft, flag: Any, role: str) -> Slot:
    slot = _one_bool(draft, flag, role)
    has_axes = isinstance(slot.fact.type, TensorType) and slot.fact.type.shape
    return apply(draft, "Reshape", slot, np.zeros(0, np.int64)) if has_axes else slot


def _one_bool(draft: Draft, flag: Any, role: str) -> Slot:
    slot = as_slot(draft, flag)
    type = slot.fact.type
    shape = type.shape if isinstance(type, TensorType) else None
    if type is not UNKNOWN and (not has_kind(type, "b") or any(clash(n, 1) for n in shape or ())):
        fix = "reduce it with any() or all()" if has_kind(type, "b") else "write a comparison"
        raise BuildTypeError(f"{role} must be one bool, not {type}; {fix}")
    return slot


def scanned_types(types: Sequence[Type], axes: Sequence[int]) -> list[Type]:
    """The types of the elements that each iteration of a scan sees."""
    facts = {f"scanned_{i}": Fact(type) for i, type in enumerate(types)}
    items = [ValueInfoProto(name=name) for name in facts]
    body = GraphProto(input=items, output=items)
    scan = nodes.node(
        "Scan", facts, facts, num_scan_inputs=len(items), scan_input_axes=list(axes), body=body
    )
    found = Flow({"": DEFAULT_OPSET}, {}).node(scan, facts)
    for fault in found.faults:
        raise (BuildIndexError if fault.code == BAD_AXIS else BuildError)(fault.message)
    [inner] = found.inner.values()
    return [fact.type for fact in inner.outputs]


def _entering(fact: Fact) -> Fact:
    """Only of a sequence does the first iteration know more than the type: that it is empty."""
    return fact if isinstance(fact.type, SequenceType) else Fact(fact.type)


def _as_declared(first: Fact, info: ValueInfoProto | None) -> Fact:
    """A size that is declared unknown need not be that of the first iteration."""
    declared, own = info and from_proto(info.type), first.type
    if not (isinstance(declared, TensorType) and isinstance(own, TensorType) and own.shape):
        return first
    if len(declared.shape or ()) != len(own.shape):
        return first
    sizes = zip(own.shape, declared.shape or (), strict=True)
    return Fact(TensorType(own.element, tuple(None if b is None else a for a, b in sizes)))


def _covering(traced: Fact, inferred: Fact) -> Fact:
    """A body's input for the next trace. It only ever gets less exact, so the tracing ends."""
    is_filled = traced.values == () and isinstance(traced.type, SequenceType)
    return Fact(inferred.type if is_filled else common_type(traced.type, inferred.type))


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
