"""Which value of another version of a model stands for each of ours.

Names may have been changed, or kept for another value, so a sample of the data has the last word.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto

from modelkit.engine.steps import NodeEvent
from modelkit.model import Model, Session
from modelkit.protos.elements import Array
from modelkit.protos.walk import used_names
from modelkit.verification.case import Case
from modelkit.verification.compare import relative_error
from modelkit.verification.inputs import Feeds
from modelkit.verification.isolate import values_made, varying_values
from modelkit.verification.peers import OtherModel
from modelkit.verification.precision import QUANTIZED, Grid, grids_of
from modelkit.verification.runs import steps_to

CONVERSIONS = ("Cast", "DequantizeLinear", "Identity", "QuantizeLinear")
"""The operators that give their first input again, at another precision."""

_NEAR = {QUANTIZED: 0.1, "bfloat16": 0.05, "float16": 0.02}
_NEAR_OTHERWISE = 1e-3
_SAMPLED = 127
_CANDIDATES = 32


def pair_values(case: Case, other: OtherModel) -> dict[str, str]:
    """Their name for each of our values in the main graph that has a counterpart."""
    ours = _Side(case.model, case.session, case.feeds)
    theirs = _Side(other.model, other.session, other.feeds(case.feeds))
    if all(_is_twin(node, theirs.makers.get(name)) for name, node in ours.makers.items()):
        pairs = {name: name for name in ours.makers} | other.outputs
    else:
        near = max(_NEAR.get(type, _NEAR_OTHERWISE) for type in {"", *case.narrow_types()})
        pairs = _Pairing(ours.sampled(), theirs.sampled(), other, near).pairs
    return {name: pairs[name] for name in ours.makers if name in pairs and name in case.in_use}


def _is_twin(ours: NodeProto, theirs: NodeProto | None) -> bool:
    return theirs is not None and (ours.op_type, ours.input) == (theirs.op_type, theirs.input)


class _Sample(NamedTuple):
    shape: tuple[int, ...] | None
    """None for what is no tensor of numbers."""
    elements: Array | None = None


class _Side:
    """The values of one model that its outputs need."""

    def __init__(self, model: Model, session: Session, feeds: Feeds) -> None:
        self._model, self._session, self._feeds = model, session, feeds
        self.makers: dict[str, NodeProto] = {}
        self.varying = varying_values(model)
        for step in steps_to(session, model.outputs):
            self.makers |= {name: step.node for name in step.outputs if name}
        self.samples: dict[str, _Sample] = {}
        """In the order of a run."""

    def sampled(self) -> _Side:
        grids = grids_of(self._model)

        def watch(event: NodeEvent) -> None:
            for name, value in () if event.path else values_made(event).items():
                self.samples[name] = _sample(value, grids.get(name))

        self.samples = {
            name: _sample(value, grids.get(name)) for name, value in self._feeds.items()
        }
        self._session.run(None, self._feeds, watch=watch)
        return self

    def operator(self, name: str) -> str:
        return self.makers[name].op_type if name in self.makers else ""

    def operands(self, name: str) -> list[str]:
        """What the maker of a value reads, but for constants, which versions store differently."""
        reads = self.makers[name].input if name in self.makers else ()
        return [read for read in reads if read in self.varying and read in self.samples]

    def source(self, name: str) -> str:
        """The value that this one is a conversion of, or itself."""
        while self.operator(name) in CONVERSIONS:
            name = self.makers[name].input[0]
        return name


def _sample(value: Any, grid: Grid | None) -> _Sample:
    if not isinstance(value, np.ndarray) or value.dtype.kind in "Oc":
        return _Sample(None)
    # Steps of the golden ratio fall in with the length of no axis.
    spread = (np.arange(_SAMPLED) * 0.6180339887 % 1 * value.size).astype(np.intp)
    elements = np.asarray(value.flat[spread if value.size > _SAMPLED else slice(None)])
    with np.errstate(all="ignore"):
        return _Sample(value.shape, grid.reals(elements) if grid else elements.astype(np.float32))


class _Pairing:
    def __init__(self, ours: _Side, theirs: _Side, other: OtherModel, near: float) -> None:
        self._ours, self._theirs, self._near = ours, theirs, near
        self._places = {name: place for place, name in enumerate(theirs.samples)}
        self._by_shape: dict[object, list[str]] = defaultdict(list)
        for name in filter(theirs.varying.__contains__, theirs.samples):
            self._by_shape[theirs.samples[name].shape].append(name)
        self._fixed = {k: v for k, v in (other.inputs | other.outputs).items() if v in self._places}
        self.pairs = dict(self._fixed)
        self._pair_forwards()
        self._keep_nearest()
        self._pair_backwards()
        taken = set(self.pairs.values())
        for name in ours.makers:  # Even a name that may mislead is better than nothing.
            if name not in taken and self._distance(name, name) < math.inf:
                self.pairs.setdefault(name, name)

    def _distance(self, ours: str, theirs: str) -> float:
        a, b = self._ours.samples.get(ours), self._theirs.samples.get(theirs)
        is_comparable = a and b and a.shape == b.shape
        return relative_error(a.elements, b.elements) if a and b and is_comparable else math.inf

    def _pair_forwards(self) -> None:
        """By name, or with the nearest value that comes after the counterparts of the inputs."""
        reached = {name: self._places[theirs] for name, theirs in self._fixed.items()}
        for name, node in self._ours.makers.items():
            start = max((reached.get(read, 0) for read in used_names(node)), default=0)
            if self._is_alike(name) or self._distance(name, name) <= self._near:
                self.pairs.setdefault(name, name)
            elif name in self._ours.varying and (found := self._nearest(name, start)):
                self.pairs.setdefault(name, found)
            reached[name] = self._places[self.pairs[name]] if name in self.pairs else start

    def _is_alike(self, name: str) -> bool:
        """Whether both make this name by one operator, and from a value that they share."""
        if self._ours.operator(name) != self._theirs.operator(name):
            return False
        ours, theirs = (
            {side.source(read) for read in side.makers[name].input if read}
            for side in (self._ours, self._theirs)
        )
        return not ours or not ours.isdisjoint(theirs)

    def _nearest(self, name: str, start: int) -> str | None:
        shape = self._ours.samples[name].shape
        listed = [] if shape is None else self._by_shape[shape]
        first = bisect_left(listed, start, key=self._places.__getitem__)
        operator = self._ours.operator(name)
        ranked = [
            # Among equals: the same operator, then the earliest.
            (distance, self._theirs.operator(found) != operator, self._places[found], found)
            for found in listed[first : first + _CANDIDATES]
            if (distance := self._distance(name, found)) <= self._near
        ]
        return min(ranked)[-1] if ranked else None

    def _keep_nearest(self) -> None:
        """Several of ours share a counterpart only if they are conversions of one value."""

        def claim(pair: tuple[str, str]) -> tuple[bool, bool, float]:
            return pair[0] not in self._fixed, pair[0] != pair[1], self._distance(*pair)

        owners: dict[str, str] = {}
        for ours, theirs in sorted(self.pairs.items(), key=claim):
            source = self._ours.source(ours)
            if owners.setdefault(theirs, source) != source and ours not in self._fixed:
                del self.pairs[ours]

    def _pair_backwards(self) -> None:
        """After a fault nothing is near. But the inputs of a pair that differs are pairs too."""
        ours, theirs = self._ours, self._theirs
        taken = set(self.pairs.values())
        for name, node in reversed(ours.makers.items()):
            if (partner := self.pairs.get(name)) is None:
                continue
            source = theirs.source(partner)
            is_like = node.op_type == theirs.operator(source)
            if not is_like and self._distance(name, partner) <= self._near:
                continue  # No fault hides here, so what has no counterpart was fused away.
            if node.op_type in CONVERSIONS:
                self.pairs |= {a: partner for a in ours.operands(name)[:1] if a not in self.pairs}
                continue
            for a, b in zip(ours.operands(name), theirs.operands(source), strict=False):
                is_free = b not in taken or ours.operator(a) in CONVERSIONS
                if a not in self.pairs and is_free and (is_like or self._distance(a, b) < math.inf):
                    self.pairs[a] = b
                    taken.add(b)
