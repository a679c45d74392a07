"""Remove what does nothing: nodes that give what they are given, and dead branches."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from modelkit.builder.value import Value
from modelkit.graph import edit
from modelkit.graph.draft import Draft
from modelkit.graph.edit import copy_node
from modelkit.graph.evaluate import is_constant, stored_data
from modelkit.graph.functions import take_branch
from modelkit.graph.nodes import Node, Output, Slot, in_order
from modelkit.graph.queries import (
    attributes_of,
    call_of,
    element_of,
    is_output,
    known_values,
    operand,
    producer,
    result,
    shape_of,
)
from modelkit.graph.write import in_dependency_order
from modelkit.infer.call import all_numbers
from modelkit.infer.facts import shapeless
from modelkit.ops import dims
from modelkit.passes.rules.rules import Rule
from modelkit.passes.simplify import Name
from modelkit.passes.simplify.disputed import is_disputed
from modelkit.passes.simplify.steps import add, step
from modelkit.protos.elements import DTYPES, bit_width, kind_of
from modelkit.protos.types import TensorType, has_kind
from modelkit.protos.versions import NEWEST_OPSETS


def has_shape_of(slot: Slot, other: Slot) -> bool:
    shape = shape_of(slot)
    return shape is not None and None not in shape and shape == shape_of(other)


@step("no_ops", "Expand Flatten Reshape Squeeze Tile")
def same_shape(node: Node) -> Slot | None:
    return operand(node) if has_shape_of(operand(node), result(node)) else None


@step("no_ops", "Slice")
def whole_slice(node: Node) -> Slot | None:
    steps = call_of(node).argument("steps", ())
    return same_shape(node) if steps is not None and set(steps) <= {1} else None  # type: ignore[return-value]


@step("no_ops", "Concat Max Mean Min Sum")
def lone_input(node: Node) -> Slot | None:
    return operand(node) if len(node.inputs) == 1 else None


@step("no_ops", "Split")
def lone_part(node: Node) -> Slot | None:
    return operand(node) if len(node.outputs) == 1 else None


@step("no_ops", "Pad")
def no_padding(node: Node) -> Slot | None:
    pads = call_of(node).argument("pads")
    return operand(node) if pads is not None and set(pads) <= {0} else None


@step("no_ops", "Transpose")
def same_order(node: Node) -> Slot | None:
    order, shape = call_of(node).attribute("perm"), shape_of(operand(node))
    is_same = order == sorted(order) if order else shape is not None and len(shape) < 2
    return operand(node) if is_same else None


@step("no_ops", "Cast")
def same_type(node: Node) -> Slot | None:
    element = element_of(operand(node))
    if element not in DTYPES or element != element_of(result(node)):
        return None
    saturates = has_kind(result(node).fact.type, "f") and bit_width(element) <= 8
    return None if saturates else operand(node)


@step("spelling", "CastLike")
def known_type(node: Node) -> Slot | None:
    element, call = element_of(operand(node, 1)), call_of(node)
    settings = {name: call.attribute(name) for name in attributes_of(node)}
    return add("Cast", operand(node), to=element, **settings) if element else None


@step("spelling", "Reciprocal")
def one_over(node: Node) -> Slot | None:
    """Runtimes fuse normalizations that divide. In a function the 1 would take a node."""
    draft, element = node.block.draft, element_of(operand(node))
    if draft.function or draft.opset < 7 or element not in DTYPES:
        return None
    return add("Div", draft.constant(np.ones((), DTYPES[element])), operand(node))


@step("no_ops", "Dropout")
def not_training(node: Node) -> Slot | None:
    call = call_of(node)
    if call.operator.since < 7:
        return operand(node) if call.attribute("is_test") else None
    return operand(node) if not call.has(2) or call.values(2) == (False,) else None


@step("no_ops", "Where")
def known_choice(node: Node) -> Slot | None:
    condition = stored_data(node.inputs[0])
    if condition is None or (condition.any() and not condition.all()):
        return None
    chosen = operand(node, 1 if condition.all() else 2)
    return chosen if has_shape_of(chosen, result(node)) else None


@step("no_ops", "GRU LSTM RNN")
def zero_states(node: Node) -> list[Slot | None] | None:
    """A first state that is left out is zero, and exporters take several nodes to say so."""
    inputs = [
        None if position in (5, 6) and slot and _is_zeros(slot) else slot
        for position, slot in enumerate(node.inputs)
    ]
    return copy_node(node, inputs).outputs if inputs != node.inputs else None


def _is_zeros(slot: Slot) -> bool:
    while slot.node and slot.node.traits.rearranges:
        slot = operand(slot.node)
    filler = producer(slot, "ConstantOfShape")
    data = call_of(filler).attribute("value", 0) if filler else stored_data(slot)
    return data is not None and not np.any(data)


# Remove `x + 0`, and merge bounds into a Clip. Either may change the sign of a zero, so is done
# only where nothing can tell 0.0 from -0.0.

BOUNDING = ("Clip", "Max", "Min", "Relu")
_CLIPPED = {"float16", "float32", "float64", "int8", "int32", "int64", "uint8", "uint32", "uint64"}
"""The types for which onnxruntime has a Clip. Before opset 12 it has only float32."""


def _bounds(node: Node, dtype: np.dtype[Any]) -> tuple[Slot, Any, Any] | None:
    """The x, low and high for which a node is `min(max(x, low), high)`."""
    call, is_float = call_of(node), kind_of(dtype) == "f"
    limits: Any = np.finfo(dtype) if is_float else np.iinfo(dtype)
    low, high = (-np.inf, np.inf) if is_float else (limits.min, limits.max)
    if node.op_type == "Relu":
        return operand(node), 0, high
    if node.op_type == "Clip":  # With a bound left out, it still makes infinities finite.
        lows, highs = call.argument("min", [limits.min]), call.argument("max", [limits.max])
        if not all_numbers(lows) or not all_numbers(highs) or is_disputed(node):
            return None
        return operand(node), lows[0], highs[0]
    for position in (0, 1) if len(node.inputs) == 2 else ():
        x, bound = operand(node, 1 - position), stored_data(node.inputs[position])
        rank = len(shape_of(x) or ())
        if bound is not None and bound.size == 1 and bound.ndim <= rank and not np.isnan(bound):
            return (x, bound.item(), high) if node.op_type == "Max" else (x, low, bound.item())
    return None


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

    def one_clip(self, node: Node) -> Slot | None:
        dtype, opset = DTYPES.get(element_of(result(node))), self._draft.opset
        if dtype is None or dtype.name not in (_CLIPPED if opset >= 12 else ["float32"]):
            return None
        outer = _bounds(node, dtype)
        first = producer(outer[0], *BOUNDING) if outer and len(outer[0].uses) == 1 else None
        inner = _bounds(first, dtype) if first else None
        if not outer or not inner:
            return None
        (x, low, high), (_, floor, ceiling) = inner, outer
        may_flip = kind_of(dtype) == "f" and 0 in (low, high, floor, ceiling)
        if may_flip and result(node) not in self._unsigned:
            return None
        # The ends of the first range, through the second. Where bounds cross, the upper one wins.
        low, high = (min(max(end, floor), ceiling) for end in (min(low, high), high))
        return add("Clip", x, min=dtype.type(low), max=dtype.type(high))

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
            return use.block.owner is not None or self._draft.function is not None
        if use.bodies or use.domain not in NEWEST_OPSETS or use.operator is None:
            return True
        if (position := use.traits.sign_of_zero) is not None and use.inputs[position] is slot:
            return True
        made = [*filter(None, use.outputs)]
        if any(has_kind(other.fact.type, "O") for other in made):  # A string shows the sign.
            return True
        carriers = (other for other in made if not has_kind(other.fact.type, "biu"))
        return not use.traits.drops_sign_of_zero and not unsigned.issuperset(carriers)


# The simplifications that are ordinary rules. They hold for NaN, infinities and -0.0 too.


def _two_transposes(x: Value, *, first: list[int], second: list[int]) -> Value:
    return x.Transpose(perm=first).Transpose(perm=second)


def _one_transpose(x: Value, *, first: list[int] | None, second: list[int] | None) -> Value:
    if first is None and second is None:
        return x
    backwards = list(range(len(first or second or ())))[::-1]
    return x.Transpose(perm=[(first or backwards)[axis] for axis in second or backwards])


def _loses_nothing(x: Value, *, first: int, second: int) -> bool:
    """Whether the first of two casts keeps every value, and the second then does what it would."""
    if not isinstance(x.type, TensorType) or not {x.type.element, first, second} <= DTYPES.keys():
        return False
    source, middle, target = x.dtype, DTYPES[first], DTYPES[second]
    # A float that an integer type cannot hold does not wrap around, as an integer does.
    may_wrap = kind_of(source) != "f" and kind_of(middle) == "f" and kind_of(target) in "iu"
    is_plain = kind_of(target) in "biuf" and (not may_wrap or _holds(target, source))
    return is_plain and _holds(middle, source)


def _holds(wide: np.dtype[Any], narrow: np.dtype[Any]) -> bool:
    kinds = kind_of(wide) + kind_of(narrow)
    if kinds == "ff":
        return wide.itemsize > narrow.itemsize > 1
    if kinds in ("fi", "fu"):
        return wide.itemsize > 1 and ml_dtypes.iinfo(narrow).bits <= ml_dtypes.finfo(wide).nmant + 1
    if set(kinds) <= set("iu"):
        outer, inner = ml_dtypes.iinfo(wide), ml_dtypes.iinfo(narrow)
        return bool(outer.min <= inner.min and inner.max <= outer.max)
    return kinds in ("ib", "ub") or (kinds == "fb" and wide.itemsize > 1)


def _same(x: Value) -> Value:
    return x


def changes_scale(node: Node) -> bool:
    """Whether a node is a Mul, Div or Pow with no 1 in it, which the rules are slow to find."""
    if node.op_type not in ("Div", "Mul", "Pow"):
        return False
    known = ((slot, known_values(slot)) for slot in node.reads())
    return not any(values[0] == 1 if values else is_constant(slot) for slot, values in known)


RULES: dict[Name, list[Rule]] = {
    "no_ops": [
        Rule(lambda x: x.Mul(1), _same),
        Rule(lambda x: x.Div(1), _same),
        Rule(lambda x: x.Pow(1), _same, where=lambda x: has_kind(x.type, "f")),
        Rule(lambda x: x.And(True), _same),
        Rule(lambda x: x.Or(False), _same),
        Rule(lambda x: x.Neg().Neg(), _same),
        Rule(lambda x: x.Not().Not(), _same),
    ],
    "spelling": [Rule(lambda c, a, b: c.Not().Where(a, b), lambda c, a, b: c.Where(b, a))],
    "merge_clips": [Rule(lambda x: x.Relu().Relu(), lambda x: x.Relu())],
    "merge_layout": [Rule(_two_transposes, _one_transpose)],
    "merge_casts": [
        Rule(
            lambda x, *, first, second: x.Cast(to=first).Cast(to=second),
            lambda x, *, first, second: x.Cast(to=second),
            where=_loses_nothing,
        )
    ],
}


# Remove the branches and loops that cannot run, and the results of an If that nothing reads.


@step("dead_code", "If")
def taken_branch(node: Node) -> list[Slot | None] | None:
    is_true = call_of(node).number(0)
    if is_true is None:
        return None
    name = "then_branch" if is_true else "else_branch"
    [branch] = (body for body in node.bodies if body.attribute == name)
    pairs = zip(node.outputs, in_order(branch.outputs), strict=True)
    if any(old and is_output(old) and not edit.can_copy(new.slot) for old, new in pairs):
        return None
    return [*take_branch(node, branch)]


@step("dead_code", "Loop")
def no_iterations(node: Node) -> list[Slot | None] | None:
    call = call_of(node)
    if not dims.at_most(call.number(0), 0) and call.values(1) != (False,):
        return None
    pairs = zip(node.inputs[2:], node.outputs, strict=False)
    return [
        old if old and new and shapeless(old.fact.type) == shapeless(new.fact.type) else None
        for old, new in pairs
    ]


def drop_unread_results(node: Node) -> bool:
    """Says whether an If had any."""
    unread = [i for i, slot in enumerate(node.outputs) if not slot or not slot.uses]
    for body in node.bodies if unread else ():
        outputs = in_order(body.outputs)
        for position in unread:
            edit.drop_output(outputs[position])
            edit.release([outputs[position].slot])
    if unread:
        edit.set_outputs(node, [slot for slot in node.outputs if slot and slot.uses])
    return bool(unread)
