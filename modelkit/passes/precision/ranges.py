"""How large and how small values are: those of constants, and those that a run shows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from modelkit.engine.watch import NodeEvent
from modelkit.graph.nodes import Slot
from modelkit.graph.queries import attributes_of, producer
from modelkit.model import Model, Session
from modelkit.protos.attributes import attribute_value
from modelkit.protos.elements import Array, kind_of
from modelkit.protos.weights import read
from modelkit.verification.nonfinite import arrays_in
from modelkit.verification.trials import MAX_TRIPS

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
