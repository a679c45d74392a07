"""Find the ways in which a pattern fits the nodes that end at a given one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx import TensorProto

from modelkit.graph.evaluate import constant_data, is_constant
from modelkit.graph.nodes import Node, Slot, describe
from modelkit.graph.queries import (
    attributes_of,
    element_of,
    known_values,
    label,
    operand,
    producer,
    result,
    shape_of,
)
from modelkit.ops import dims
from modelkit.ops.traits import Outputs
from modelkit.passes.rules.patterns import Pattern, Trace
from modelkit.protos.elements import Array, kind_of
from modelkit.protos.nodes import attribute_value
from modelkit.protos.types import Shape

# When the constants and attributes of a model mean the same as those of a pattern.

_NEUTRAL = {"dilations": 1, "strides": 1, "pads": 0, "output_padding": 0}


def settings_of(node: Node) -> dict[str, Any]:
    """A node's attributes, with the defaults of its schema."""
    operator = node.operator
    specs = operator.attributes.items() if operator else ()
    protos = {name: spec.default for name, spec in specs if spec.default} | attributes_of(node)
    return {name: attribute_value(proto) for name, proto in protos.items()}


def canonical(own: Node, name: str, value: Any) -> Any:
    """One spelling for what means the same, given the types in the pattern."""
    shape = shape_of(own.inputs[0]) if own.inputs and own.inputs[0] else None
    if own.op_type == "Unsqueeze":
        shape = shape_of(result(own))
    if name in _NEUTRAL and isinstance(value, list) and set(value) <= {_NEUTRAL[name]}:
        return None
    if name == "kernel_shape" and own.op_type in ("Conv", "ConvTranspose"):
        return None  # It is that of the weights.
    if shape and name == "perm" and value is None:
        return list(range(len(shape)))[::-1]
    if shape and name == "axis" and isinstance(value, int) and value < 0:
        return value + len(shape)
    if shape and name == "axes" and isinstance(value, list):
        axes = [axis + len(shape) * (axis < 0) for axis in value]
        return sorted(axes) if own.op_type.startswith(("Reduce", "Squeeze", "Unsqueeze")) else axes
    return value


def are_alike(a: Any, b: Any) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return is_close(np.array(a, np.float32), np.array(b, np.float32))
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return np.shape(a) == np.shape(b) and is_close(np.asarray(a), np.asarray(b))
    return bool(a == b)


def numbers_of(slot: Slot) -> Array | None:
    """The data of a constant, or of sizes that are all fixed."""
    values, shape = known_values(slot), shape_of(slot)
    if is_constant(slot) or values is None or any(isinstance(value, str) for value in values):
        return constant_data(slot)
    return np.array(values, slot.fact.type.dtype).reshape(shape)  # type: ignore[attr-defined,arg-type]


def are_equal_constants(a: Slot, b: Slot) -> bool:
    if (
        a.fact != b.fact
        or (first := constant_data(a)) is None
        or (second := constant_data(b)) is None
    ):
        return False
    return bool(np.array_equal(first, second))


def broadcasts_alike(given: Array, wanted: Array, shape: Shape | None) -> bool:
    """Whether two constants broadcast alike in a call that, with the wanted one, has this shape."""
    if given.shape == wanted.shape:
        return True
    if shape is None or wanted.size != 1 or wanted.ndim > given.ndim or given.ndim > len(shape):
        return False
    return all(own in (1, size) for own, size in zip(given.shape[::-1], shape[::-1], strict=False))


def is_close(given: Array, wanted: Array) -> bool:
    """Equal or, where the wanted number is no whole one, its neighbour in the given type."""
    if kind_of(given.dtype) != "f" or kind_of(wanted.dtype) not in "fiu":
        return bool(np.all(given == wanted))
    a, b = given.astype(np.float64), wanted.astype(np.float64)
    with np.errstate(all="ignore"):
        step = np.ldexp(float(ml_dtypes.finfo(given.dtype).eps), np.frexp(b)[1] - 1)
        is_near = (np.abs(a - b) <= step) & (b != np.round(b))
    return bool(np.all((a == b) | is_near | (np.isnan(a) & np.isnan(b))))


MAX_SPARE_TERMS = 4
"""How many more terms than the pattern a sum or a product may have."""

_TWINS = {"Div": "Reciprocal", "Reciprocal": "Div", "Mul": "Pow", "Pow": "Mul"}
_MAX_STEPS = 50_000  # For one node. The orders of a long sum are too many to try.
_MAX_GUESSES = 256
_MAX_REPEATS = 2**20  # A larger tensor is not read to see whether it repeats one number.


_Bound = dict[Any, Any]
"""The model's value for each parameter and its node for each node of the pattern, and more."""

_SPARE = object()


class Match(NamedTuple):
    values: list[Slot | None]
    keywords: dict[str, Any]
    nodes: list[Node]
    outputs: list[int]
    """The outputs of the last node that the pattern returns."""
    spare: Sequence[Slot]
    """The terms of a sum or a product that the pattern leaves over."""


class Miss:
    """Keeps the reason of the attempt that came furthest."""

    def __init__(self) -> None:
        self.reason: Callable[[], str] = str
        self.progress: tuple[bool, float] = (False, -1)
        self.limit = ""
        """Why the search left out some ways, if it did. One of them may be a match."""

    def note(self, progress: tuple[bool, float], reason: Callable[[], str]) -> None:
        if progress > self.progress:
            self.progress, self.reason = progress, reason


class _TooManyStepsError(Exception):
    pass


def family(node: Node) -> tuple[str, str]:
    """A node's operator, with Sum counted as Add."""
    return node.domain, "Add" if node.op_type == "Sum" else node.op_type


def may_match(own: Node, node: Node) -> bool:
    """Whether a node of a pattern can stand for some node with the operator of this one."""
    is_twin = _TWINS.get(own.op_type) == node.op_type and _sole_operand(own) is not None
    return is_twin or family(own) == family(node)


def _sole_operand(node: Node) -> Slot | None:
    """The x of `1 / x` or `x * x`, in either spelling."""

    def is_number(slot: Slot, number: int, x: Slot) -> bool:
        return slot.fact.values == (number,) and len(shape_of(slot) or ()) <= len(shape_of(x) or ())

    match node.domain, node.op_type, *node.inputs:
        case "", "Reciprocal", Slot() as x:
            return x
        case "", "Div", Slot() as one, Slot() as x if is_number(one, 1, x):
            return x
        case "", "Mul", Slot() as x, other if other is x:
            return x
        case "", "Pow", Slot() as x, Slot() as two if is_number(two, 2, x):
            return x
    return None


def sketches_at(pattern: Pattern, node: Node) -> list[Trace]:
    element = element_of(result(node)) or TensorProto.FLOAT
    return pattern.sketches(node.block.draft.opset, element)


def matches(pattern: Pattern, node: Node, miss: Miss, *, takes_part: bool) -> Iterator[Match]:
    """With `takes_part`, the pattern may also be some of the terms of a sum or a product."""
    tried = set()
    for sketch in sketches_at(pattern, node):
        ways = _Matcher(pattern, sketch, False, miss).root(node, {}, takes_part)
        for rough in (filled for way in ways for filled in _with_all_keywords(pattern, way, miss)):
            values = [rough.get(name) for name in pattern.values]
            keywords = {name: rough.get(name) for name in pattern.keywords}
            key = (*values, repr(keywords))
            if key in tried or not all(name in rough for name in pattern.values):
                continue
            tried.add(key)
            facts = tuple([slot.fact if slot else None for slot in values])
            trace = pattern.trace(node.block.draft.opset, facts, keywords)
            if isinstance(trace, str):
                miss.note((True, 0), f"the pattern cannot take these values: {trace}".__str__)
                continue
            given = dict(zip(pattern.values, values, strict=True))
            for bound in _Matcher(pattern, trace, True, miss).root(node, given, takes_part):
                nodes = [item for item in bound.values() if isinstance(item, Node)]
                outputs = [trace.root.outputs.index(slot) for slot in trace.results]
                yield Match(values, keywords, nodes, outputs, bound.get(_SPARE, ()))
                break


def _with_all_keywords(pattern: Pattern, rough: _Bound, miss: Miss) -> Iterator[_Bound]:
    """A keyword that went through a function of NumPy's may be any number that the nodes have."""
    lost = [name for name in pattern.keywords if name not in rough]
    found: list[Any] = []
    for node in (item for item in rough.values() if lost and isinstance(item, Node)):
        constants = (slot for slot in node.inputs if slot and is_constant(slot))
        lists: list[Any] = [*settings_of(node).values(), *(slot.fact.values for slot in constants)]
        for value in lists:
            if isinstance(value, list | tuple):
                value = value[0] if len(value) == 1 else tuple(value)
            if isinstance(value, int | float | tuple) and value not in found:
                found.append(value)
    if len(found) ** len(lost) > _MAX_GUESSES:
        miss.limit = f"the search reached its limit of {_MAX_GUESSES} guesses at {', '.join(lost)}"
    for values in islice(product(found, repeat=len(lost)), _MAX_GUESSES):
        yield rough | dict(zip(lost, values, strict=True))


class _Matcher:
    """Each method yields the bindings, extended, for every way in which its part fits."""

    def __init__(self, pattern: Pattern, trace: Trace, is_exact: bool, miss: Miss) -> None:
        self._pattern, self._trace, self._is_exact, self._miss = pattern, trace, is_exact, miss
        self._steps = 0

    def root(self, node: Node, bound: _Bound, takes_part: bool) -> Iterator[_Bound]:
        try:
            yield from self._root(self._trace.root, node, bound, takes_part)
        except _TooManyStepsError:
            self._miss.limit = f"the search reached its limit of {_MAX_STEPS:,} steps"
        except RecursionError:
            self._miss.limit = "the pattern is too long for Python's limit on recursion"

    def _root(self, own: Node, node: Node, bound: _Bound, takes_part: bool) -> Iterator[_Bound]:
        yield from self._node(own, node, bound)
        if takes_part and family(own) == family(node) and _is_associative(node):
            terms = self._terms(own)
            if len(terms) == 2 and terms[0] in self._trace.parameters:
                return  # Any two terms would do, and the node's own have been tried.
            for count in range(len(terms) + 1, len(terms) + MAX_SPARE_TERMS + 1):
                for leaves, inner in _cuts(node, count, may_be_shared=False):
                    yield from self._assign(own, terms, leaves, bound | {n: n for n in inner})

    def _fail(self, bound: _Bound, reason: Callable[[], str]) -> None:
        self._miss.note((self._is_exact, len(bound)), reason)

    def _count_step(self) -> None:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise _TooManyStepsError

    def _node(self, own: Node, node: Node, bound: _Bound) -> Iterator[_Bound]:
        self._count_step()
        is_twin = _TWINS.get(own.op_type) == node.op_type
        if is_twin and (ours := _sole_operand(own)) and (theirs := _sole_operand(node)):
            yield from self._value(ours, theirs, bound | {own: node}, own)
            return
        if family(own) != family(node) or own.overload != node.overload:
            self._fail(bound, lambda: f"the pattern has {own.op_type} where {label(node)} is")
            return
        bound = bound | {own: node}
        if _is_associative(node):
            terms = self._terms(own)
            self._fail(bound, lambda: f"{label(node)} does not join {len(terms)} terms")
            for leaves, inner in _cuts(node, len(terms), may_be_shared=True):
                yield from self._assign(own, terms, leaves, bound | {n: n for n in inner})
            return
        traits = node.traits
        has_same_outputs = len(own.outputs) == len(node.outputs) or (
            traits.outputs is Outputs.ASKED and len(own.outputs) < len(node.outputs)
        )
        if not has_same_outputs or node.bodies:
            self._fail(bound, lambda: f"{label(node)} has {len(node.outputs)} outputs")
            return
        with_attributes = self._attributes(own, node, bound)
        if with_attributes is None:
            return
        count = max(len(own.inputs), len(node.inputs))
        wanted, given = ([*n.inputs, *[None] * (count - len(n.inputs))] for n in (own, node))
        yield from self._inputs(own, node, list(zip(wanted, given, strict=True)), with_attributes)
        if traits.commutative and count == 2 and node.block.draft.opset >= 7:
            pairs = list(zip(wanted, given[::-1], strict=True))
            yield from self._inputs(own, node, pairs, with_attributes)

    def _inputs(
        self, own: Node, node: Node, pairs: list[tuple[Slot | None, Slot | None]], bound: _Bound
    ) -> Iterator[_Bound]:
        if not pairs:
            yield bound
            return
        wanted, given = pairs[0]
        if wanted and given:
            ways = self._value(wanted, given, bound, own)
        else:
            ways = self._omitted(wanted, given, bound, node)
        for extended in ways:
            yield from self._inputs(own, node, pairs[1:], extended)

    def _omitted(
        self, wanted: Slot | None, given: Slot | None, bound: _Bound, node: Node
    ) -> Iterator[_Bound]:
        trace, defaults = self._trace, self._pattern.defaults
        name = wanted and (trace.parameters.get(wanted) or trace.blank_inputs.get(wanted))
        if wanted is given:
            yield bound
        elif name and (wanted in trace.blank_inputs or defaults.get(name, ...) is None):
            yield from _bind(bound, name, None)
        else:
            self._fail(bound, lambda: f"{label(node)} has other inputs than the pattern gives it")

    def _terms(self, own: Node) -> list[Slot]:
        """The terms of a sum or a product in the pattern. Parameters fit anything, so come last."""
        terms: list[Slot] = []
        for slot in filter(None, own.inputs):
            inner = slot.node
            is_open = inner and family(inner) == family(own) and slot not in self._trace.sizes
            terms += self._terms(inner) if inner and is_open else [slot]
        return sorted(terms, key=self._trace.parameters.__contains__)

    def _assign(
        self, own: Node, terms: list[Slot], leaves: list[Slot], bound: _Bound
    ) -> Iterator[_Bound]:
        self._count_step()
        if not terms:
            yield bound | {_SPARE: leaves} if leaves else bound
        for i, leaf in enumerate(leaves) if terms else ():
            for extended in self._value(terms[0], leaf, bound, own):
                yield from self._assign(own, terms[1:], leaves[:i] + leaves[i + 1 :], extended)

    def _value(self, own: Slot, slot: Slot, bound: _Bound, reader: Node) -> Iterator[_Bound]:
        trace = self._trace
        if name := trace.parameters.get(own):
            earlier = bound.get(name, slot)
            if earlier is slot or (earlier and are_equal_constants(earlier, slot)):
                yield bound | {name: earlier}
            else:
                both = f"{earlier.name if earlier else 'omitted'} and {slot.name}"
                self._fail(bound, lambda: f"{name} would be both {both}")
        elif name := trace.blank_inputs.get(own):
            if (data := constant_data(slot)) is None:
                self._fail(bound, lambda: f"{name} is keyword-only, but {slot.name} is no constant")
            else:
                is_number = data.size == 1 and reader.traits.elementwise
                yield from _bind(bound, name, data.item() if is_number else data.tolist())
        elif own in trace.constants:
            yield from self._constant(own, slot, bound, reader)
        elif self._is_exact and own in trace.sizes and known_values(own) and own.fact == slot.fact:
            yield bound
        else:
            yield from self._computed(own, slot, bound)
            if not self._is_exact and own in trace.sizes and known_values(slot):
                yield bound

    def _computed(self, own: Slot, slot: Slot, bound: _Bound) -> Iterator[_Bound]:
        assert own.node is not None
        while (copy := producer(slot, "Identity")) and own.node.op_type != "Identity":
            slot = operand(copy)
        if slot.node is None:
            wanted = own.node.op_type
            self._fail(bound, lambda: f"the pattern has {wanted} where {describe(slot)} is given")
        elif own.node.outputs.index(own) != slot.node.outputs.index(slot):
            self._fail(bound, lambda: f"{slot.name} is another output than the pattern takes")
        elif bound.get(own.node) is slot.node:
            yield bound
        else:
            yield from self._node(own.node, slot.node, bound)

    def _constant(self, own: Slot, slot: Slot, bound: _Bound, reader: Node) -> Iterator[_Bound]:
        if not is_constant(slot) and known_values(slot) is None:
            self._fail(bound, lambda: f"the pattern has a constant where {describe(slot)} is")
            return
        if not self._is_exact:
            yield bound
            return
        wanted = self._trace.constants[own]
        count = dims.product(shape_of(slot) or ())
        given = None if dims.at_most(wanted.size + _MAX_REPEATS, count) else numbers_of(slot)
        operator = reader.operator
        if given is None:
            is_same = False
        elif reader.traits.elementwise:
            is_same = broadcasts_alike(given, wanted, shape_of(result(reader))) and is_close(
                given, wanted
            )
        elif own in reader.inputs and operator:
            name = operator.input_at(reader.inputs.index(own)).name
            ours, theirs = (canonical(reader, name, data.tolist()) for data in (wanted, given))
            is_same = ours == theirs or (given.shape == wanted.shape and is_close(given, wanted))
        else:
            is_same = given.shape == wanted.shape and is_close(given, wanted)
        if is_same:
            yield bound
        else:
            shown = slot.fact.type if given is None else given
            bound = bound | {own: slot}  # This came further than finding no constant at all.
            self._fail(bound, lambda: f"{slot.name} is {_format(shown)}, not {_format(wanted)}")

    def _attributes(self, own: Node, node: Node, bound: _Bound) -> _Bound | None:
        blanks = self._trace.blank_attributes.get(own, {})
        if not blanks and (not self._is_exact or own.attributes == node.attributes):
            return bound
        given = settings_of(node)
        if not self._is_exact:
            for key, name in blanks.items():
                value = given.get(key, self._pattern.defaults.get(name))
                if not (ways := list(_bind(bound, name, value))):
                    self._fail(bound, f"{name} would have two values".__str__)
                    return None
                bound = ways[0]
            return bound
        wanted = settings_of(own)
        for key in sorted(wanted.keys() | given.keys()):
            ours, theirs = (canonical(own, key, side.get(key)) for side in (wanted, given))
            if not are_alike(ours, theirs):
                told = f"{label(node)} has {key}={given.get(key)}, not {wanted.get(key)}"
                self._fail(bound, told.__str__)
                return None
        return bound


def _bind(bound: _Bound, name: str, value: Any) -> Iterator[_Bound]:
    if name not in bound or are_alike(bound[name], value):
        yield bound | {name: value}


def _is_associative(node: Node) -> bool:
    """Before opset 7, only the second operand was broadcast."""
    return node.traits.associative and node.block.draft.opset >= 7


def _cuts(
    root: Node, count: int, *, may_be_shared: bool
) -> Iterator[tuple[list[Slot], list[Node]]]:
    """The ways to see a sum or a product as one of `count` terms, with the nodes that it takes."""
    pending: list[tuple[list[Slot], list[Slot], list[Node]]]
    pending = [([], [*filter(None, root.inputs)], [root])]
    while pending:
        closed, open, nodes = pending.pop()
        if len(closed) + len(open) == count:
            yield closed + open, nodes
        elif open and len(closed) + len(open) < count:
            first, inner = open[0], open[0].node
            pending.append(([*closed, first], open[1:], nodes))
            if inner and family(inner) == family(root) and (may_be_shared or len(first.uses) == 1):
                pending.append((closed, [*filter(None, inner.inputs), *open[1:]], [*nodes, inner]))


def _format(data: object) -> str:
    with np.printoptions(threshold=8, floatmode="unique"):
        return " ".join(str(data).split())
