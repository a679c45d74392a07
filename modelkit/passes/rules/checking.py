"""Run a match before and after its rule, and raise if the results differ."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from modelkit.engine.binding import has_halves
from modelkit.engine.steps import TripLimitError
from modelkit.errors import ModelkitError, RunError, summary_of
from modelkit.graph.budget import Budget, stored_bytes
from modelkit.graph.evaluate import is_constant
from modelkit.graph.nodes import Node, Slot
from modelkit.graph.queries import node_is_random, producer, shape_of
from modelkit.graph.to_model import submodel
from modelkit.infer.facts import is_complete
from modelkit.model import Model, from_bundle, metered_session
from modelkit.protos.types import TensorType
from modelkit.verification.case import Case
from modelkit.verification.compare import Comparer
from modelkit.verification.inputs import Feeds, InputMaker, Reading, arrays_in
from modelkit.verification.peers import OtherModel
from modelkit.verification.probes import PEAKS, Probe, Prober
from modelkit.verification.report import CannotRunError, Mismatch, Report
from modelkit.verification.runs import (
    MAX_TRIPS,
    Trial,
    generated_trial,
    nodes_where,
    overflows,
    probe_trials,
)

_PEAKS = (*PEAKS, 3e3, 1e8)
_ADVICE = "If that is meant, give the rule exact=False."


class _Excerpt(NamedTuple):
    """The nodes that compute some values from others."""

    nodes: list[Node]
    sources: list[Slot]
    ends: Sequence[Slot]


class Checker:
    """Remembers the matches that have passed, since those of a model's layers are often alike."""

    def __init__(self) -> None:
        self._passed: set[Hashable] = set()

    def check(
        self, what: str, given: Collection[Slot], before: Sequence[Slot], after: Sequence[Slot]
    ) -> None:
        """`given` are the values that the match starts from, and `what` names the rule and node."""
        free = {slot for slot in given if not is_constant(slot) and slot.fact.values is None}
        sides = [_excerpt(ends, free) for ends in (before, after)]
        key = _outline(sides)
        if key in self._passed:
            return
        try:
            _Comparison(what, sides).run()
        except CannotRunError as error:
            # The types alone may not say which values the nodes take. What feeds them does.
            whole = [_excerpt(ends, None) for ends in (before, after)]
            if len(whole[0].nodes) == len(sides[0].nodes):
                raise
            try:
                _Comparison(what, whole).run()
            except CannotRunError:
                raise error from None
        self._passed.add(key)


class _Comparison:
    def __init__(self, what: str, sides: list[_Excerpt]) -> None:
        sources = list(dict.fromkeys(slot for side in sides for slot in side.sources))
        self._what = what
        self._models = [_as_model(side, sources) for side in sides]
        self._report = Report("the rule's replacement", self._models[0])
        self._is_random = any(node_is_random(node) for side in sides for node in side.nodes)

    def run(self) -> None:
        if self._is_random:
            raise self._cannot_run("it draws random numbers")
        (before, after), budget = self._models, Budget()
        stored = stored_bytes(before.bundle.proto) + stored_bytes(after.bundle.proto)

        def suits(_: Probe, feeds: Feeds) -> bool:
            """A fused operator need not overflow half precision where its pattern does."""
            budget.refill()
            return not (
                has_halves(arrays_in(feeds)) and nodes_where(self._before, feeds, overflows)
            )

        try:
            maker = InputMaker(before)
            fed = arrays_in(next(maker.attempts(0)).feeds)  # The model's own sizes may be large.
            budget.allow_for(stored + sum(array.nbytes for array in fed))
            self._before, self._after = (metered_session(model, budget) for model in self._models)
            first = generated_trial(before, self._before, maker, 0)
        except ModelkitError as error:
            raise self._cannot_run(error) from None
        assert first.attempt is not None
        prober = Prober(first.attempt, [Reading(after)])
        kinds = (
            prober.zeros(),
            prober.thresholds(),
            prober.scales(_PEAKS),
            prober.indices(),
            prober.integers(),
        )
        probes = chain(*kinds, prober.words(), prober.sizes(), prober.nonfinite())
        for trial in chain([first], probe_trials(before, self._before, probes, suits)):
            self._compare(trial)

    def _compare(self, trial: Trial) -> None:
        report, (before, after), feeds = self._report, self._models, trial.feeds
        report.trials += 1
        report.inputs = feeds
        try:
            results = self._after.run(None, feeds)
        except TripLimitError as error:
            raise self._cannot_run(error) from None
        except RunError as error:
            why = f"{self._what} gives nodes that fail{_example(feeds, None, ())}: {error}"
            raise report.failed(why) from None
        peer = OtherModel(before, after, MAX_TRIPS)
        case = Case(before, peer, feeds, None, None, MAX_TRIPS, report.note, allows_noise=True)
        theirs = dict(zip(before.outputs, results, strict=True))
        if mismatches := case.mismatches(trial.results, theirs, Comparer()):
            report.mismatches = mismatches
            raise report.failed(
                self._explain(feeds, mismatches[0], trial.results[mismatches[0].name])
            )

    def _explain(self, feeds: Feeds, mismatch: Mismatch, old: Any) -> str:
        example = _example(feeds, mismatch.index, getattr(old, "shape", ()))
        return f"{self._what} changes the result{example}. {_ADVICE}\nBefore against after:"

    def _cannot_run(self, error: object) -> Exception:
        cause = summary_of(error)
        why = (
            f"{self._what} cannot be checked; exact=False applies it unchecked. The cause: {cause}"
        )
        return self._report.failed(why, CannotRunError)


def _excerpt(ends: Sequence[Slot], free: Collection[Slot] | None) -> _Excerpt:
    """It goes back to the free values, and to those that only a shape is taken from."""
    nodes: dict[Node, None] = {}
    sources: dict[Slot, None] = {}
    pending: list[tuple[Slot, bool]] = [(slot, False) for slot in reversed(ends)]
    measured: list[Slot] = []
    while pending:
        slot, is_ready = pending.pop()
        if slot.node is None or (free is not None and slot in free):
            sources[slot] = None
        elif is_ready:
            nodes[slot.node] = None
        elif slot.node not in nodes:
            pending.append((slot, True))
            if free is not None and producer(slot, "Shape", "Size"):
                measured += slot.node.reads()
            else:
                pending += ((read, False) for read in reversed(slot.node.reads()))
    sources |= dict.fromkeys(slot for slot in measured if slot.node not in nodes)
    return _Excerpt(list(nodes), list(sources), ends)


def _as_model(side: _Excerpt, sources: list[Slot]) -> Model:
    draft = side.ends[0].block.draft
    inputs = [s for s in sources if s.node not in side.nodes and not draft.is_constant(s)]
    bundle = submodel(draft, side.nodes, inputs, side.ends)
    for slot, value in zip(inputs, bundle.proto.graph.input, strict=True):
        if not is_complete(slot.fact.type):
            value.type.CopyFrom(TensorType(TensorProto.FLOAT, shape_of(slot)).proto)
    return from_bundle(bundle)


def _outline(sides: list[_Excerpt]) -> Hashable:
    """All that a check depends on."""
    places: dict[Slot | None, int] = {None: 0}

    def numbered(slots: Sequence[Slot | None]) -> tuple[int, ...]:
        return tuple(places.setdefault(slot, len(places)) for slot in slots)

    def spelt(slot: Slot) -> Hashable:
        data = slot.tensor.SerializeToString() if slot.tensor is not None else None
        return numbered([slot]), slot.fact.type, is_constant(slot), data

    parts: list[Hashable] = []
    for side in sides:
        parts += map(spelt, side.sources)
        for node in side.nodes:
            parts += (node.key, *node.attributes, *node.bodies)
            parts += (numbered(node.inputs), numbered(node.outputs))
        parts.append(numbered(side.ends))
    return sides[0].ends[0].block.draft.opset, *parts


def _example(feeds: Feeds, index: tuple[int, ...] | None, shape: tuple[int, ...]) -> str:
    """The inputs: the element at the place that differs, of each that has the result's shape."""

    def spelt(name: str, data: Any) -> str:
        if index is not None and getattr(data, "shape", None) == shape:
            return f"{name}{list(index) if index else ''} = {data[index]!s}"
        with np.printoptions(threshold=8, edgeitems=2):
            return f"{name} = {' '.join(str(data).split())}"

    return f" where {', '.join(spelt(*feed) for feed in feeds.items())}" if feeds else ""
