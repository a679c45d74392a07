"""One bound on work that nobody asked to run: folding, `const_value`, rule checks and examples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto

from modelkit.engine.checks import MEMORY_BYTES, SIZE_LIMIT
from modelkit.engine.registry import Run
from modelkit.engine.steps import Step, TripLimitError
from modelkit.infer.call import all_numbers
from modelkit.infer.facts import Conflict, fact_of, sizes_in
from modelkit.infer.node import infer_call
from modelkit.ops.geometry import Equation, labelled
from modelkit.ops.traits import traits_of
from modelkit.protos.nodes import attribute_value, describe_node
from modelkit.protos.walk import all_tensors, serialized
from modelkit.protos.weights import data_size

# Work is counted, and not timed, so that a result is the same on every machine. A unit is about a
# nanosecond.
_WORK = 2**31
_PLANNING, _INFERENCE, _NODE, _ITERATION = 100_000, 10_000, 2_000, 1_000
_PER_STORED_BYTE = 64
_BLAS_SPEEDUP = 32

MAX_BYTES = 2**26
"""No larger value is computed, unless the model stores one of about that size."""


class Budget:
    """A `Meter` for the engine. It pays for each node, iteration, byte and multiplication."""

    def __init__(self, scale: float = 1) -> None:
        self._total = self._left = scale * _WORK
        self._max_bytes = scale * MAX_BYTES

    def refill(self) -> None:
        """Start again, for another run of the same model."""
        self._left = self._total

    def allow_for(self, stored_bytes: int) -> None:
        """Allow one more small run, and work in proportion to the stored data that it reads."""
        self._left = max(self._left, 0) + 4 * _PLANNING + _PER_STORED_BYTE * stored_bytes
        self._total = max(self._total, self._left)
        self._max_bytes = max(self._max_bytes, 8 * stored_bytes)

    def iterate(self, node: NodeProto) -> None:
        self._spend(node, _ITERATION)

    def around(self, step: Step, run: Run) -> Run:
        self._spend(step.node, _PLANNING)
        traits = traits_of(step.node.domain, step.node.op_type)
        may_grow = bool(traits.sized_by) or traits.contracts

        def metered(*inputs: Any, **keywords: Any) -> Any:
            sizes = [x.size for x in inputs if isinstance(x, np.ndarray)]
            # A node cannot be stopped, so what may be large is paid for before it runs.
            if step.operator and not step.nested and (may_grow or math.prod(sizes) > MAX_BYTES):
                elements = _result_elements(step, inputs)
                terms = _terms(step, inputs, elements) if traits.contracts else 0
                self._spend(step.node, _INFERENCE + terms, elements)
            token = SIZE_LIMIT.set(min(MEMORY_BYTES, 2 * self._max_bytes))  # For scratch arrays.
            try:
                result = run(*inputs, **keywords)
            finally:
                SIZE_LIMIT.reset(token)
            made = _bytes(result)
            self._spend(step.node, _NODE + made + sum(sizes), made)
            return result

        return metered

    def _spend(self, node: NodeProto, work: float, size: int = 0) -> None:
        self._left -= work
        if self._left < 0 or size > self._max_bytes:
            what = "work" if self._left < 0 else "memory"
            raise TripLimitError(f"{describe_node(node)} takes more {what} than is allowed")


def stored_bytes(model: ModelProto) -> int:
    return sum(map(data_size, all_tensors(model)))


def _bytes(value: Any) -> int:
    """The items of a sequence were paid for when they were made."""
    if isinstance(value, tuple):
        return sum(map(_bytes, value))
    if isinstance(value, np.ndarray):
        has_strings = value.dtype.hasobject and value.nbytes <= MAX_BYTES
        return value.nbytes + (sum(map(len, value.flat)) if has_strings else 0)
    return len(value) if isinstance(value, str) else 0


def _result_elements(step: Step, inputs: Sequence[Any]) -> int:
    """Of the first output, or 0 where inference cannot tell."""
    assert step.operator is not None
    if all(x is None or isinstance(x, np.ndarray) for x in inputs):
        facts = tuple([None if x is None else fact_of(x) for x in inputs])
        attributes = tuple(map(serialized, step.node.attribute))
        with suppress(Conflict):
            found = infer_call(step.operator, facts, attributes, len(step.outputs))
            if all_numbers(shape := list(sizes_in(found[0].type))):
                return math.prod(shape)
    return 0


def _terms(step: Step, inputs: Sequence[Any], elements: int) -> float:
    """The work of the sums in a product, a convolution or a pool that gives so many elements."""
    settings = {proto.name: attribute_value(proto) for proto in step.node.attribute}
    if not elements:
        return 0
    first, *others = (x for x in inputs if x is not None)
    if "equation" in settings:
        terms = zip(Equation.parse(settings["equation"]).terms, inputs, strict=True)
        axes = {k: math.prod(n) for term, x in terms for k, n in labelled(term, x.shape) or ()}
        count = math.prod(axes.values())
    elif "Conv" in step.node.op_type:
        weights = next(x for x in others if x.ndim == first.ndim)
        count = elements * math.prod(weights.shape[1:])
    else:
        depth = first.shape[0 if settings.get("transA") else -1]
        count = elements * math.prod(settings.get("kernel_shape") or [depth])
    return count / _BLAS_SPEEDUP if others and first.dtype.kind == "f" else count
