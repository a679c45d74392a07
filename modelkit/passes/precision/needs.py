"""Which nodes must stay wide, judged by how large and how small their values are."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx import TensorProto

from modelkit.engine.steps import NodeEvent
from modelkit.graph.evaluate import is_constant
from modelkit.graph.nodes import Block, Node, Slot
from modelkit.graph.queries import (
    attributes_of,
    element_of,
    operand,
    passed_in,
    passed_out,
    producer,
    shape_of,
)
from modelkit.infer.call import all_numbers
from modelkit.model import Model, Session
from modelkit.protos.elements import DTYPES, Array, kind_of
from modelkit.protos.nodes import attribute_value
from modelkit.protos.types import has_kind
from modelkit.protos.weights import read
from modelkit.verification.inputs import arrays_in
from modelkit.verification.runs import MAX_TRIPS

# How large and how small values are: those of constants, and those that a run shows.

_CHUNK = 1 << 20


class Span(NamedTuple):
    """The magnitudes of the elements that are finite and not zero."""

    least: float = math.inf
    peak: float = 0.0
    lowest_peak: float = math.inf
    """The peak of the run or iteration in which it was lowest."""

    def joined(self, other: Span) -> Span:
        lowest_peak = min(self.lowest_peak, other.lowest_peak)
        return Span(min(self.least, other.least), max(self.peak, other.peak), lowest_peak)


def span_of(array: Array) -> Span:
    least, peak, flat = math.inf, 0.0, array.reshape(-1)
    for start in range(0, flat.size, _CHUNK):
        part = flat[start : start + _CHUNK]
        part = np.abs(part if part.dtype == np.float32 else part.astype(np.float64))
        low, high = part.min(), part.max()
        if not 0 < low <= high < np.inf:
            part = part[np.isfinite(part) & (part > 0)]
            low, high = part.min(initial=np.inf), part.max(initial=0)
        least, peak = min(least, float(low)), max(peak, float(high))
    return Span(least, peak, peak or math.inf)


def literal(slot: Slot) -> Array | None:
    """The numbers that are written for an initializer, a Constant or a ConstantOfShape."""
    weights = slot.block.draft.constants.weights
    if slot.tensor is not None:
        tensor = slot.tensor
        data = read(tensor if isinstance(tensor, TensorProto) else tensor.values, weights)
    elif node := producer(slot, "Constant", "ConstantOfShape"):
        proto = next(iter(attributes_of(node).values()), None)
        if proto is None:
            data = np.zeros(1, np.float32)
        elif proto.HasField("t") or proto.HasField("sparse_tensor"):
            data = read(proto.t if proto.HasField("t") else proto.sparse_tensor.values, weights)
        else:
            data = np.array(attribute_value(proto), np.float32 if "float" in proto.name else None)
    else:
        return None
    return data if kind_of(data.dtype) in "fiu" else None


def measure(model: Model, inputs: Iterable[Mapping[str, Any]]) -> dict[str, Span]:
    """The span of each float input and result by name, in bodies too, over some runs."""
    spans: dict[str, Span] = {}

    def note(name: str, value: Any) -> None:
        for array in arrays_in(value):
            if kind_of(array.dtype) == "f":
                spans[name] = spans.get(name, Span()).joined(span_of(array))

    def watch(event: NodeEvent) -> None:
        for name, value in zip(event.node.input, event.inputs, strict=True):
            if name not in made and name not in stored:  # An input of the model or of a body.
                note(name, value)
        for name, value in zip(event.node.output, event.outputs, strict=True):
            made.add(name)
            note(name, value)

    session = Session(model, max_trips=MAX_TRIPS)
    made: set[str] = set()
    for feeds in inputs:
        stored = model.weights.keys() - (feeds.keys() if isinstance(feeds, Mapping) else ())
        session.run(None, feeds, watch=watch)
    return spans


# Which nodes must stay wide, since their values would overflow, vanish or have to be exact.

_HEADROOM = 2.0
"""Other inputs than the measured ones may give values this many times as large."""
_MASK = 1e9
"""A constant from here up is a mask, which the measured inputs may never have switched on."""
_TABLE = 256
"""A constant with more elements is a weight, and no part of a formula."""

_PRODUCTS = ("Mul", "MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")
_SENSITIVE = {"Div": 1, "Reciprocal": 0, "Log": 0, "Sqrt": 0, "Pow": 0, "BatchNormalization": 4}
"""The input for which a small number is very different from zero."""
_BY_DIFFERENCE = ("Softmax", "LogSoftmax", "Sin", "Cos")
_COARSE = 0.25
"""A rounding of this size spoils those operators, however large their input is."""
_COUNTS = (TensorProto.INT32, TensorProto.INT64, TensorProto.UINT32, TensorProto.UINT64)


class Needs:
    """Finds the `precise` values. The nodes that make or read one stay wide."""

    def __init__(self, root: Block, element: int, measured: Mapping[str, Span]) -> None:
        limits = ml_dtypes.finfo(DTYPES[element])
        self._largest, self._smallest = float(limits.max), float(limits.smallest_normal)
        self._step = float(limits.eps)
        self._element, self._measured = element, measured
        self.precise: set[Slot] = set()
        self.exact: set[Slot] = set()
        """The values that are made wide for the sake of one reader. Others may round them."""
        self.readers: set[Node] = set()
        self.unfit: dict[Slot, float] = {}
        """The constants that the type cannot hold, each with the magnitude at fault."""
        self._extreme: dict[Slot, float] = {}
        """A guess at the magnitude of each value that such a constant takes out of range."""
        self._guarded: set[Slot] = set()
        """The values that an epsilon keeps from zero."""
        self._counted: set[Slot] = set()
        """The floats that are computed from integers and small constants alone."""
        self._span = cache(_literal_span)
        self._visit(root)
        self.precise.update(self.unfit, self._extreme, self._guarded, self._counted)

    def _visit(self, block: Block) -> None:
        for node in block.nodes:
            for position, slot in enumerate(node.inputs):
                if slot:
                    self._check_input(node, position, slot)
            for body in node.bodies:
                self._pass(passed_in(node, body))
                self._visit(body)
                self._pass(passed_out(node, body))
            results = [slot for slot in node.outputs if slot and _may_be_float(slot)]
            self.precise.update(filter(self._was_out_of_range, results))
            if results and not node.bodies and any(node.inputs):
                self._follow_extremes(node, results)
                self._follow_epsilon(node, results[0])
                self._follow_counts(node, results)
        for output in block.outputs:
            self._check_constant(output.slot)

    def _pass(self, pairs: Iterable[tuple[Slot, Slot]]) -> None:
        for source, target in pairs:
            self._check_constant(source)
            if source in self._extreme:
                self._extreme[target] = self._extreme[source]
            for marked in (self._guarded, self._counted):
                if source in marked:
                    marked.add(target)

    def _check_input(self, node: Node, position: int, slot: Slot) -> None:
        if not _may_be_float(slot) and node.op_type != "Cast":
            return
        self._check_constant(slot)
        if self._was_out_of_range(slot):
            self.precise.add(slot)
        if _SENSITIVE.get(node.op_type) == position:
            if (span := self._span(slot)) and span.least < self._smallest:
                self.unfit.setdefault(slot, span.least)
            if self._had_small_elements(slot):
                self.readers.add(node)
                self._trace_back(slot, self._had_small_elements)
        if node.op_type in _BY_DIFFERENCE and self._was_coarse(slot):
            self.readers.add(node)
            self._trace_back(slot, self._was_coarse)
        if node.op_type in ("Sin", "Cos") and producer(slot, "Mul", "Div", "Concat", "Slice"):
            self.readers.add(node)  # An angle, such as a time step times a frequency, may be large.
            self._trace_back(slot, lambda other: not producer(other, "Add"))
        if has_kind(slot.fact.type, "f") and _must_be_exact(node, position):
            self._trace_back(slot, lambda _: True)

    def _check_constant(self, slot: Slot) -> None:
        span = self._span(slot) if _may_be_float(slot) or _is_cast(slot) else None
        if span and span.peak and not self._fits(span.peak) and element_of(slot) != self._element:
            self.unfit[slot] = self._extreme[slot] = span.peak

    def _fits(self, magnitude: float) -> bool:
        return self._smallest <= magnitude <= self._largest

    def _was_out_of_range(self, slot: Slot) -> bool:
        span = self._measured.get(slot.name, Span())
        is_large = span.peak * _HEADROOM > self._largest
        return (is_large or span.lowest_peak < self._smallest) and not self._span(slot)

    def _was_coarse(self, slot: Slot) -> bool:
        return self._measured.get(slot.name, Span()).peak * self._step > _COARSE

    def _had_small_elements(self, slot: Slot) -> bool:
        return self._measured.get(slot.name, Span()).least < self._smallest

    def _trace_back(self, slot: Slot, holds: Callable[[Slot], bool]) -> None:
        """Mark a value and the arithmetic that leads to it, as far as `holds` is true."""
        pending, seen = [slot], set()
        while pending:
            slot = pending.pop()
            if slot in seen or not has_kind(slot.fact.type, "f") or not holds(slot):
                continue
            seen.add(slot)
            node = slot.node
            if node and node.bodies:
                pairs = (pair for body in node.bodies for pair in passed_out(node, body))
                pending += (inner for inner, outer in pairs if outer is slot)
            elif node and _is_arithmetic(node):
                pending += (other for other in node.inputs if other and not _is_weight(other))
            elif not node and (owner := slot.block.owner):
                pending += (outer for outer, inner in passed_in(owner, slot.block) if inner is slot)
        self.exact |= seen

    def _follow_extremes(self, node: Node, results: list[Slot]) -> None:
        if node.traits.bounded or self._extreme.keys().isdisjoint(node.inputs):
            return
        guess = self._guess(node)
        for slot in results if guess and not self._fits(guess) else ():
            if guess >= _MASK or slot.name not in self._measured:
                self._extreme[slot] = guess

    def _guess(self, node: Node) -> float:
        """The magnitude of a node's results, if all that nothing is known of is about 1."""
        inputs = [slot for slot in node.inputs if slot and _may_be_float(slot)] or [operand(node)]
        if node.op_type in ("Clip", "Min", "Max"):  # A far bound is seldom reached.
            inputs = [slot for slot in inputs if not _is_far_bound(node, slot)] or inputs
        spans = [self._span(slot) or Span(1.0, 1.0) for slot in inputs]
        sizes = [self._extreme.get(s, span.peak) for s, span in zip(inputs, spans, strict=True)]
        if node.op_type in _PRODUCTS:
            return max([math.prod(sizes[:2]), *sizes[2:]])
        match node.op_type:
            case "Div":
                return sizes[0] / (sizes[-1] or 1.0)
            case "Reciprocal":
                return 1 / sizes[0]
            case "Sqrt":
                return math.sqrt(sizes[0])
        return max(sizes)

    def _follow_epsilon(self, node: Node, result: Slot) -> None:
        """An epsilon matters up to the division or logarithm that it protects."""
        inputs = [*filter(None, node.inputs)]
        if node.op_type in ("Add", "Sum", "Max", "Clip", "Where"):
            if any(self._extreme.get(slot, 1.0) < self._smallest for slot in inputs):
                self._guarded.add(result)
                for slot in inputs:
                    self._keep_statistic(slot)
        elif node.op_type == "Div":
            if inputs[1] in self._guarded and self._span(inputs[0]):
                self._guarded.add(result)
        elif inputs[0] in self._guarded and (
            node.op_type in ("Sqrt", "Reciprocal", "Pow", "Cast") or node.traits.rearranges
        ):
            self._guarded.add(result)

    def _keep_statistic(self, slot: Slot) -> None:
        """A variance can be as small as its epsilon, and so can the squares that it sums."""
        reducers = ("ReduceMean", "ReduceSum", "ReduceSumSquare", "ReduceL2", "Sqrt")
        while node := producer(slot, *reducers, "Pow", "Mul"):
            if node.op_type == "Mul" and node.inputs[0] is not node.inputs[1]:
                return
            self.precise.add(slot)
            slot = operand(node)

    def _follow_counts(self, node: Node, results: list[Slot]) -> None:
        """Sizes and positions: float16 has no odd number above 2,048."""
        floats = [slot for slot in node.inputs if slot and has_kind(slot.fact.type, "f")]
        if node.op_type == "Cast" and not floats:
            is_count = element_of(operand(node)) in _COUNTS and not self._span(operand(node))
        else:
            is_count = node.op_type == "Range" or (
                (_is_arithmetic(node) or node.op_type in ("MatMul", "Einsum"))
                and not node.traits.bounded
                and not self._counted.isdisjoint(floats)
                and all(slot in self._counted or self._is_term(slot) for slot in floats)
            )
            if is_count:
                for slot in floats:
                    self._trace_back(slot, lambda other: other not in self._counted)
        if is_count:
            self._counted.update(results)

    def _is_term(self, slot: Slot) -> bool:
        """Whether a value is a small constant, perhaps computed or rearranged."""
        while (node := slot.node) and (node.op_type == "Cast" or node.traits.rearranges):
            slot = operand(node)
        if self._span(slot) is not None:
            return not _is_weight(slot)
        shape = shape_of(slot)
        return all_numbers(shape) and math.prod(shape) <= _TABLE and is_constant(slot)


def _literal_span(slot: Slot) -> Span | None:
    data = literal(slot)
    return None if data is None else span_of(data)


def _may_be_float(slot: Slot) -> bool:
    return not element_of(slot) or has_kind(slot.fact.type, "f")


def _is_cast(slot: Slot) -> bool:
    """Whether a value is cast to a float."""
    casts = (use for use in slot.uses if isinstance(use, Node) and use.op_type == "Cast")
    return any(result and _may_be_float(result) for use in casts for result in use.outputs)


def _is_weight(slot: Slot) -> bool:
    data = literal(slot)
    return data is not None and data.size > _TABLE


def _is_arithmetic(node: Node) -> bool:
    traits = node.traits
    is_sum = node.op_type.startswith(("Reduce", "Cum"))
    return traits.elementwise or traits.rearranges or is_sum or node.op_type == "Concat"


def _is_far_bound(node: Node, slot: Slot) -> bool:
    data = literal(slot)
    if data is None or not data.size:
        return False
    is_lower = node.op_type == "Max" or (node.op_type == "Clip" and node.inputs[1:2] == [slot])
    return bool(data.max() < 0 if is_lower else data.min() > 1)


def _must_be_exact(node: Node, position: int) -> bool:
    """Whether an input decides a size, becomes an index, or is a scale of quantization."""
    if node.op_type == "Cast":
        return any(slot and has_kind(slot.fact.type, "iu") for slot in node.outputs)
    if is_quantization(node) and (operator := node.operator):
        return "scale" in operator.input_at(position).name.lower()
    return position in node.traits.exact


def is_quantization(node: Node) -> bool:
    return node.traits.quantizes or node.traits.dequantizes
