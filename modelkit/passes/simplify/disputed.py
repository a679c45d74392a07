"""The nodes on which the engine and onnxruntime disagree, which docs/differences.md lists.

To fold one would settle the matter the engine's way. Where a precise test would be long, a row
takes in more nodes than it must.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from modelkit.graph.evaluate import constant_data
from modelkit.graph.functions import Signature, open_function
from modelkit.graph.nodes import Node, in_order
from modelkit.graph.queries import call_of, element_of, operand, producer, result, shape_of
from modelkit.infer.call import all_numbers
from modelkit.ops import dims
from modelkit.ops.contrib import MICROSOFT
from modelkit.protos.elements import DTYPES, Array
from modelkit.protos.types import has_kind
from modelkit.protos.versions import ML

_Test = Callable[[Node], bool | None]
"""It gives None where the attributes allow the case, and the data that would tell is not known."""


def is_disputed(node: Node, *, in_sizes: bool = False, agreed: set[Hashable] | None = None) -> bool:
    """Whether runtimes are known to differ on a node's results or, with `in_sizes`, their sizes.

    `agreed` gathers the calls that are not disputed, so that no caller opens them again.
    """
    return any(_verdicts(node, in_sizes, set() if agreed is None else agreed))


def may_be_disputed(node: Node) -> bool:
    return any(verdict is not False for verdict in _verdicts(node, False, set()))


def _verdicts(outer: Node, in_sizes: bool, agreed: set[Hashable]) -> Iterator[bool | None]:
    """For a node in which inference found no fault, and those in its bodies and functions."""
    draft, nodes, calls, opened = outer.block.draft, [outer], set(), set()
    for node in nodes:  # It grows on the way.
        nodes += (inner for body in node.bodies for inner in body.nodes if inner.is_alive)
        if function := draft.functions.get(node.key):
            call = Signature.of(node)
            if (node.key, call, in_sizes) in agreed:
                continue
            calls.add((node.key, call, in_sizes))
            # Calls that differ only in their data are one, or a tree of calls would take for ever.
            types = tuple(slot and slot.fact.type for slot in node.inputs)
            if (key := (node.key, types, call.attributes)) not in opened:
                opened.add(key)
                nodes += open_function(draft, function, call).root.nodes
        elif node.operator:
            rows = _BY_OPERATOR.get(node.domain or node.op_type, ())
            yield from (test(node) for test, of_sizes in rows if of_sizes or not in_sizes)
    if len(calls) == len(opened):  # Each was opened, and no verdict has ended the search.
        agreed |= calls


def _any(node: Node, test: Callable[[Array], Any], *positions: int) -> bool | None:
    """Whether a test holds for an element of one of these inputs, or else of any input."""
    slots = (slot for i, slot in enumerate(node.inputs) if slot and i in (positions or [i]))
    arrays = [constant_data(slot) for slot in slots]
    if any(np.any(test(data)) for data in arrays if data is not None):
        return True
    return None if any(data is None for data in arrays) else False


def _is(node: Node, kinds: str) -> bool:
    return has_kind(operand(node).fact.type, kinds)


def _get(node: Node, attribute: str, default: Any = None) -> Any:
    return call_of(node).attribute(attribute, default)


def _may_stop_itself(loop: Node) -> bool:
    """Whether the body's condition is neither the one that it was given, nor always true."""
    body = loop.bodies[0]
    condition = in_order(body.outputs)[0].slot
    while copy := producer(condition, "Identity"):
        condition = operand(copy)
    return condition is not in_order(body.inputs)[1] and condition.fact.values != (True,)


def _may_stack_nothing(loop: Node) -> bool:
    """Whether it may have no iteration to show the sizes of its items."""
    call = call_of(loop)
    count, starts = (call.values(i) or (None,) if call.has(i) else (1,) for i in (0, 1))
    stacks = (shape_of(slot) for slot in loop.outputs[len(loop.inputs[2:]) :] if slot)
    is_open = any(shape and not all_numbers(shape[1:]) for shape in stacks)
    return is_open and not (dims.at_most(1, count[0]) and starts[0])


def _goes_back_to_the_largest_end(node: Node) -> bool | None:
    call = call_of(node)
    pairs = zip(call.argument("ends") or (), call.argument("steps") or (), strict=False)
    ends = {end for end, step in pairs if not dims.at_most(1, step)}
    return bool(ends & {2**31 - 1, 2**63 - 1}) or (None if None in ends else False)


def _infers_beside_an_empty_axis(node: Node) -> bool:
    is_empty = 0 in (shape_of(operand(node)) or ())
    return is_empty and {0, -1} <= set(call_of(node).argument("shape") or ())


def _is_undefined_cast(node: Node) -> bool | None:
    """Runtimes each read text in their own way, and a float that the integer type cannot hold."""
    if not has_kind(result(node).fact.type, "iu") or not _is(node, "fO"):
        return False
    limits = ml_dtypes.iinfo(DTYPES[element_of(result(node))])

    def is_outside(data: Array) -> Any:
        whole = np.trunc(data.astype(float))
        return ~((whole >= limits.min) & (whole < float(limits.max + 1)))

    return _is(node, "O") or _any(node, is_outside, 0)


def _may_be_large(node: Node) -> bool | None:
    """Whether integers may overflow, or pass 2**53, beyond which onnxruntime rounds them."""
    arrays = [constant_data(slot) for slot in node.inputs if slot]
    sizes = [np.abs(data.astype(float)).clip(1) for data in arrays if data is not None]
    if len(sizes) < len(arrays):
        return None
    with np.errstate(over="ignore"):
        if node.op_type == "Pow":
            most = sizes[0].max(initial=1) ** sizes[1].max(initial=1)
        elif node.op_type == "ReduceProd":
            most = sizes[0].prod()
        else:
            power = 2 if node.op_type in ("ReduceL2", "ReduceSumSquare") else 1
            most = math.prod(np.sum(size**power) for size in sizes)
    return bool(most >= min(2**53, np.iinfo(DTYPES[element_of(operand(node))]).max))


def _is_same_padded(node: Node) -> bool:
    return _get(node, "auto_pad") in ("SAME_LOWER", "SAME_UPPER")


def _is_dilated(node: Node) -> bool:
    return set(_get(node, "dilations", [1])) != {1}


def _skips_elements(node: Node) -> bool:
    kernel = _get(node, "kernel_shape") or (call_of(node).shape(1) or ())[2:] or [1]
    return not all(map(dims.at_most, _get(node, "strides", ()), kernel))


def _crops(node: Node) -> bool:
    return bool(_get(node, "coordinate_transformation_mode") == "tf_crop_and_resize")


def _may_take_a_neighbour(node: Node) -> bool | None:
    """That does not matter where all elements are equal, as in a mask that hides nothing."""
    is_by_sizes = _get(node, "mode") == "nearest" and call_of(node).has(3)
    return is_by_sizes and _any(node, lambda x: x.ravel() != x.ravel()[:1], 0)


def _keeps_its_size(node: Node) -> bool | None:
    old, new = shape_of(operand(node)), shape_of(result(node))
    return None if old is None or new is None or None in new else old == new


_POOLS = "AveragePool LpPool MaxPool"
_WINDOWS = f"Conv ConvTranspose {_POOLS}"
_EXTREMES = "ArgMax ArgMin GlobalMaxPool Hardmax MaxPool ReduceMax ReduceMin"
_ARITHMETIC = """Einsum Pow ReduceL1 ReduceL2 ReduceLogSum ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare"""
_SAMPLERS = "DeformConv GridSample Resize RoiAlign Upsample"
_ALWAYS = f"""Attention Col2Im LogSoftmax MatMulInteger NonMaxSuppression StringNormalizer
    StringSplit TfIdfVectorizer {ML} {MICROSOFT}"""
_SIZES, _VALUES = True, False

_TABLE: list[tuple[str, bool, _Test]] = [
    ("Loop", _SIZES, lambda n: not call_of(n).has(1) and _may_stop_itself(n)),
    ("Loop", _SIZES, _may_stack_nothing),
    ("Slice", _SIZES, _goes_back_to_the_largest_end),
    ("Reshape", _SIZES, _infers_beside_an_empty_axis),
    ("NonZero", _SIZES, lambda n: call_of(n).shape(0) == ()),
    ("SplitToSequence", _SIZES, lambda n: call_of(n).shape(1) == () and not _get(n, "keepdims")),
    (_POOLS, _SIZES, lambda n: _is_same_padded(n) and _is_dilated(n)),
    ("Resize", _SIZES, lambda n: _crops(n) and not call_of(n).has(3)),
    # Inference itself leaves open the other sizes of windows on which runtimes differ.
    (_WINDOWS, _VALUES, lambda n: not all_numbers(shape_of(result(n)))),
    (_WINDOWS, _VALUES, lambda n: _is_same_padded(n) and (_is_dilated(n) or _skips_elements(n))),
    ("Resize", _VALUES, lambda n: _crops(n) or _keeps_its_size(n)),
    ("Resize", _VALUES, _may_take_a_neighbour),
    ("Resize Upsample", _VALUES, lambda n: _get(n, "mode") != "nearest" and _is(n, "iu")),
    (_SAMPLERS, _VALUES, lambda n: _is(n, "f") and _any(n, lambda x: ~np.isfinite(x))),
    (_EXTREMES, _VALUES, lambda n: _is(n, "f") and _any(n, np.isnan, 0)),
    (_ARITHMETIC, _VALUES, lambda n: _is(n, "iu") and _may_be_large(n)),
    ("ReduceLogSumExp", _VALUES, lambda n: _is(n, "iu")),
    ("Cast CastLike", _VALUES, _is_undefined_cast),
    ("Clip", _VALUES, lambda n: _is(n, "f") and _any(n, np.isnan, 1, 2)),
    ("Gather", _VALUES, lambda n: _is(n, "O") and len(call_of(n).shape(0) or ()) != 1),
    ("Pad", _VALUES, lambda n: _get(n, "mode") == "reflect"),
    ("BatchNormalization", _VALUES, lambda n: any(n.outputs[4:])),
    ("Celu", _VALUES, lambda n: _get(n, "alpha") == 0),
    ("GRU LSTM RNN", _VALUES, lambda n: "ThresholdedRelu" in _get(n, "activations", ())),
    ("OneHot", _VALUES, lambda n: n.block.draft.opset < 11 and _any(n, lambda x: x < 0, 0)),
    ("Einsum", _VALUES, lambda n: "..." in _get(n, "equation").partition("->")[0]),
    (_ALWAYS, _VALUES, lambda n: True),
]
"""Operators or whole domains, whether only values are disputed or sizes too, and in which case."""

_BY_OPERATOR = {
    name: [(test, of_sizes) for names, of_sizes, test in _TABLE if name in names.split()]
    for row in _TABLE
    for name in row[0].split()
}
