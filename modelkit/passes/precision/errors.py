"""Measure a converted model against the original, and find the nodes that cause its error."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, product
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from modelkit.engine.session import run_node
from modelkit.engine.steps import NodeEvent, Watch
from modelkit.errors import RunError, VerificationError, printable
from modelkit.infer.facts import tensor_in
from modelkit.model import Model, Session
from modelkit.ops.traits import traits_of
from modelkit.passes.precision.needs import peak_of
from modelkit.passes.precision.retyping import Rounder, rounded
from modelkit.protos.elements import DTYPES, Array, kind_of
from modelkit.protos.types import Type, has_kind
from modelkit.protos.walk import all_nodes, subgraphs
from modelkit.verification.compare import relative_error
from modelkit.verification.inputs import InputMaker, Reading, arrays_in
from modelkit.verification.isolate import outputs_with_data, values_made
from modelkit.verification.probes import PEAKS, Probe, Prober, filled, with_arrays
from modelkit.verification.runs import (
    MAX_TRIPS,
    Trial,
    generated_trial,
    given_trial,
    has_finite,
    probe_trials,
)

_ORDINARY_TRIALS = 2
_PEAKS = sorted([*PEAKS, 0.1, 3.0])
_ROUNDS = 8  # For a small model, whose outputs may be single numbers.
_ZEROS_SLACK = 10
"""A layer that normalizes a constant gives mostly noise, so zeros get this much more tolerance."""
_HEADROOM = 2
"""Other inputs than those that are run may give values so many times as large."""


class _Surveyor(Session):
    """A session that notes which values its runs compute, and which come near a type's limit."""

    def __init__(self, model: Model, element: int) -> None:
        super().__init__(model, max_trips=MAX_TRIPS)
        self._limit = float(ml_dtypes.finfo(DTYPES[element]).max) / _HEADROOM
        self.is_watching = True
        self.computed: set[str] = set()
        self.large: set[str] = set()
        self.near_large: set[str] = set()
        """Those, and the values that are computed from one."""

    def run(self, output_names: Any, feeds: Any, *, watch: Watch | None = None) -> list[Any]:
        if self.is_watching:
            self._note_large(feeds)
        return super().run(
            output_names, feeds, watch=watch or (self._note if self.is_watching else None)
        )

    def _note(self, event: NodeEvent) -> None:
        self.computed.update(event.node.output)
        self._note_large(values_made(event))
        if not self.large.isdisjoint((*event.node.input, *event.node.output)):
            self.near_large.update(event.node.output)

    def _note_large(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if any(kind_of(x.dtype) == "f" and peak_of(x) > self._limit for x in arrays_in(value)):
                self.large.add(name)


class Excess(NamedTuple):
    """The outputs that are out of tolerance in one trial, each with its error."""

    trial: Trial
    errors: dict[str, float]


class Reference:
    """The original model, and what it gives for the inputs that a conversion is held to."""

    def __init__(
        self, model: Model, given: list[Mapping[str, Any]] | None, element: int, keep_io: bool
    ) -> None:
        self._model, self._is_given = model, given is not None
        self._element, self._keep_io = element, keep_io
        self._session = _Surveyor(model, element)
        trials = self._generated() if given is None else self._given(given)
        self._trials = list(map(self._with_ports, trials))
        for name in outputs_with_data(model):
            if not any(has_finite(trial.results[name]) for trial in self._trials):
                problem = f"'{name}' was always empty, NaN or infinite, so its error is unknown"
                raise VerificationError(printable(f"{problem}; give other inputs"))

    def excess(self, model: Model, tolerance: float, limit: float) -> Excess | None:
        """In the first trial that has any. `limit` is the tolerance, less a margin."""
        session, types = Session(model, max_trips=MAX_TRIPS), model.inputs
        for place, trial in enumerate(self._trials):
            feeds = {name: _as_declared(value, types[name]) for name, value in trial.feeds.items()}
            try:
                results = dict(zip(trial.results, session.run(None, feeds), strict=False))
                errors = {name: self._error(trial, name, results[name]) for name in results}
            except RunError:  # Rounding has changed an index or a size.
                errors = dict.fromkeys(trial.results, math.inf)
            if errors := {
                k: e for k, e in errors.items() if e > self._allowed(trial, tolerance, limit)
            }:
                self._trials.insert(0, self._trials.pop(place))  # It is likeliest to fail again.
                return Excess(trial, errors)
        return None

    def unfit(self) -> set[str]:
        """The values near an overflow, and those that no trial has computed, as in a branch."""
        names = {name for node in all_nodes(self._model.bundle.proto) for name in node.output}
        return names - self._session.computed | self._session.near_large

    def own_errors(
        self, trial: Trial, narrow: Collection[str], rounder: Rounder, level: float
    ) -> dict[str, float]:
        """By value, the error of its node alone when that rounds the `narrow` values around it.

        A weight has an entry if its rounding alone takes a reader's error above `level`.
        """
        errors: defaultdict[str, float] = defaultdict(float)
        weights = self._model.weights

        def through(name: str, value: Any) -> Any:
            def there_and_back(x: Array) -> Array:
                return (rounder(x) if name in weights else rounded(x, rounder.element)).astype(
                    x.dtype
                )

            return with_arrays(value, there_and_back) if name in narrow else value

        def error_with(event: NodeEvent, names: Collection[str]) -> float:
            node, made = event.node, event.outputs
            traits = traits_of(node.domain, node.op_type)
            if not (event.captured or subgraphs(node) or traits.rearranges or traits.may_be_random):
                pairs = zip(node.input, event.inputs, strict=True)
                inputs = [through(k, value) if k in names else value for k, value in pairs]
                try:
                    made = run_node(node, inputs, event.opsets)
                except RunError:
                    return math.inf
            found = [
                through(k, v) if k in names else v for k, v in zip(node.output, made, strict=True)
            ]
            return relative_error(found, event.outputs)

        def watch(event: NodeEvent) -> None:
            # Of a long loop, ever fewer iterations are looked at.
            if any(frame.trip and frame.trip.bit_count() > 2 for frame in event.path):
                return
            node = event.node
            if narrow_here := {name for name in (*node.input, *node.output) if name in narrow}:
                error = error_with(event, narrow_here)
                for name in values_made(event):
                    errors[name] = max(errors[name], error)
                for name in weights.keys() & narrow_here if error > level else ():
                    errors[name] = max(errors[name], error_with(event, [name]))

        self._session.run(None, trial.feeds, watch=watch)
        return errors

    def _error(self, trial: Trial, name: str, found: Any) -> float:
        wanted = trial.results[name]
        if trial.probe and isinstance(found, np.ndarray):
            # What an output's new type cannot hold of made-up extremes is no node's fault.
            with np.errstate(all="ignore"):
                wanted = wanted.astype(found.dtype)
        return relative_error(found, wanted)

    def _allowed(self, trial: Trial, tolerance: float, limit: float) -> float:
        if trial.probe and trial.probe.is_filled:
            return sys.float_info.max if self._is_given else _ZEROS_SLACK * limit
        # The largest values are the end of the range, so no margin is left for larger ones.
        return tolerance if trial.probe and trial.probe.peak == _PEAKS[-1] else limit

    def _generated(self) -> list[Trial]:
        model, maker = self._model, InputMaker(self._model)
        numbers = range(_ORDINARY_TRIALS if maker.types else 1)
        trials = [generated_trial(model, self._session, maker, 2 * number) for number in numbers]
        assert trials[0].attempt is not None
        prober = Prober(trials[0].attempt)
        trials += self._probed(chain(prober.scales(_PEAKS[-1:], _ROUNDS), prober.centres()))
        self._session.is_watching = False  # That is slow, and the rest are smaller.
        trials += self._probed(chain(prober.scales(_PEAKS[:-1], _ROUNDS), prober.zeros()))
        if not all(map(has_finite, trials[0].results.values())):
            trials += self._probed(prober.signs())
        return trials

    def _given(self, inputs: list[Mapping[str, Any]]) -> list[Trial]:
        """Typical inputs seldom reach an epsilon or mask a whole row. Zeros and ones do."""
        trials = [given_trial(self._model, self._session, feeds) for feeds in inputs]
        computed, reading = set(self._session.computed), Reading(self._model)
        for trial, number in product(trials[:1], (0, 1)):
            trials += self._probed(filled(trial.feeds, number, reading))
        self._session.computed = computed  # These show only that a branch stays finite.
        return trials

    def _probed(self, probes: Iterable[Probe]) -> Iterator[Trial]:
        return probe_trials(self._model, self._session, probes)

    def _with_ports(self, trial: Trial) -> Trial:
        """Callers will round the inputs themselves, so that is no part of the error."""
        if self._keep_io:
            return trial

        def as_fed(x: Array) -> Array:
            fed = rounded(x, self._element) if kind_of(x.dtype) == "f" else x
            return np.where(np.isfinite(fed), fed.astype(x.dtype), x) if fed is not x else x

        again = given_trial(self._model, self._session, with_arrays(trial.feeds, as_fed))
        return again._replace(probe=trial.probe)


def _as_declared(value: Any, type: Type) -> Any:
    tensor = tensor_in(type)
    if tensor is None or not has_kind(tensor, "f"):
        return value
    return with_arrays(
        value, lambda x: x if x.dtype == tensor.dtype else rounded(x, tensor.element)
    )
