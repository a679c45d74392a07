"""Compare a model with its peer, trial by trial, and explain the first difference."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx import NodeProto

from modelkit.errors import ModelkitError, RunError, VerificationError
from modelkit.model import Model, Session
from modelkit.ort.process import PeerError, PeerTimeoutError
from modelkit.protos.elements import kind_of
from modelkit.verification.case import Case
from modelkit.verification.compare import Chance, Comparer, Precision, Randomness
from modelkit.verification.inputs import Feeds
from modelkit.verification.locate import find_divergence, find_maker, find_optimization, profile_of
from modelkit.verification.peers import (
    Function,
    OtherModel,
    OtherOutputs,
    Peer,
    Results,
    Run,
    Runtime,
    open_session,
)
from modelkit.verification.precision import quantizes
from modelkit.verification.profile import Profile
from modelkit.verification.report import CannotRunError, Culprit, Measurement, Mismatch, Report
from modelkit.verification.runs import (
    MAX_TRIPS,
    RefusedError,
    Trial,
    describe_feeds,
    false_declarations,
    first_nonfinite,
    given_trial,
    has_finite,
    is_finite,
    with_same_draws,
)
from modelkit.verification.submodels import Shrinker, same_words

ADVICE = "Give other inputs, or set ranges."

_NARROWER = {"float64": "float32", "float32": "float16"}


class Verification:
    """One model against one peer. Our engine runs first, so a peer never meets an endless Loop."""

    needs_values = True
    """Whether it is a failure to compare nothing but types and shapes."""
    locates = True
    """Whether to look for the cause of a failure."""

    def __init__(
        self,
        model: Model,
        peer: Peer,
        comparer: Comparer,
        max_trips: int | None = MAX_TRIPS,
        progress: Callable[[str], object] | None = None,
        report: Report | None = None,
        on: Runtime | None = None,
    ) -> None:
        self.model, self.peer, self.comparer = model, peer, comparer
        self.max_trips, self.on = max_trips, on
        self.progress = progress or (lambda _: None)
        self._run_peer: Run | None = None
        self._occasion = ""
        self.shown: set[str] = set()
        """The outputs of which finite elements have been compared."""
        self.report = report or Report(f"{peer.name} (on {on.name})" if on else peer.name, model)
        try:
            self.session = open_session(model, on, max_trips)
        except RunError as error:
            why = str(error) if on else f"modelkit's engine cannot load the model: {error}"
            raise self.report.failed(why, CannotRunError) from None

    def given(self, inputs: Iterable[Mapping[str, Any]]) -> Iterator[Trial]:
        for number, feeds in enumerate(inputs):
            self.progress(f"Trial {number + 1}")
            yield given_trial(self.model, self.session, feeds)

    def run(self, trials: Iterable[Trial]) -> Report:
        for _ in self.compared(trials):
            pass
        self.require_values()
        return self.report

    def compared(self, trials: Iterable[Trial]) -> Iterator[Trial]:
        """The trials, as each is found to agree."""
        report = self.report
        try:
            for trial in trials:
                if trial.probe is None:
                    self._try(trial)
                if trial.probe is None or self._try_probe(trial):
                    yield trial
        except RefusedError as error:
            report.trials, report.inputs, report._measure = report.trials + 1, error.feeds, None
            why = str(error) if self.on else f"modelkit's engine cannot run the model: {error}"
            raise report.failed(why, CannotRunError) from None
        except PeerError as error:
            if isinstance(self.peer, Runtime) and not isinstance(error, PeerTimeoutError):
                report._reproduce = partial(self._shrunk, self.model, report.inputs)
            raise report.failed(str(error), CannotRunError) from error.__cause__
        except OtherOutputs as error:
            report._differs = True
            raise report.failed(f"The model differs from {report.against}: {error}.") from None

    def require_values(self) -> None:
        report, comparer = self.report, self.comparer
        if self.shown or (
            not self.needs_values and (comparer.elements or comparer.random_elements)
        ):
            return
        if comparer.random_elements:
            cause = "every output is random, and the two sides cannot be given the same draws"
        elif comparer.nans or comparer.elements:
            what = "infinities" if comparer.elements else "NaNs"
            raise report.failed(f"Only {what} were compared, which shows nothing. {ADVICE}")
        else:
            cause = "every output was empty" if report.trials else "no inputs were tried"
        raise report.failed(f"Nothing was compared: {cause}.")

    def fails_alike(self, candidate: Model) -> bool:
        """Whether a model that has its inputs as defaults fails as this one has."""
        comparer = Comparer(self.comparer.rtol, self.comparer.atol)
        try:
            again = Verification(candidate, self.peer, comparer, self.max_trips, on=self.on)
            again.locates = False
            again.run(again.given([{}]))
        except VerificationError as error:
            first, report = self.report, error.report
            if not first._differs:
                return same_words(first.failure, report.failure)
            is_alike = report.only_when_optimized == first.only_when_optimized
            return bool(is_alike and report.mismatches and report._differs)
        return False

    def _try(self, trial: Trial) -> None:
        report = self.report
        report.trials += 1
        report.inputs, report._measure = trial.feeds, None
        report.note(trial.note)
        self._occasion = f"in trial {report.trials}"
        report.mismatches = [Mismatch(*fault) for fault in false_declarations(self.model, trial)]
        if report.mismatches:
            why = f"The model's outputs are not of their declared types {self._when()}:"
            raise report.failed(why)
        self._compare(trial)

    def _try_probe(self, trial: Trial) -> bool:
        """False if the peer refuses it. One that agrees leaves only its count in the report."""
        assert trial.probe is not None
        report = self.report
        before = vars(report) | {"notes": [*report.notes]}
        report.inputs, self._occasion = trial.feeds, f"on {trial.probe.description}"
        is_compared, tally = False, self.comparer
        self.comparer = copy.deepcopy(tally)
        with (
            suppress(PeerError),
            np.errstate(all="ignore"),
            warnings.catch_warnings(action="ignore"),
        ):
            self._compare(trial)
            is_compared = True
        self.comparer = tally
        vars(report).update(before, probes=report.probes + is_compared)
        return is_compared

    def _compare(self, trial: Trial) -> None:
        report, comparer = self.report, self.comparer
        randomness = Randomness(self.model, trial.feeds)
        case = Case(
            self.model,
            self.peer,
            trial.feeds,
            comparer.rtol,
            comparer.atol,
            self.max_trips,
            report.note,
            randomness,
            allows_noise=trial.probe is not None and not trial.probe.is_ordinary,
        )
        if case.allows_noise:
            case.leeway = {name: self._leeway(case, name) for name in trial.results}
        if isinstance(self.session, Session):
            case.session = self.session
            nonfinite = [name for name, value in trial.results.items() if not is_finite(value)]
            if nonfinite and report.nonfinite is None and trial.probe is None:
                report.nonfinite = first_nonfinite(case.model, case.session, case.feeds, nonfinite)
        self._run_peer = self._run_peer or self._load(case, trial.seconds)
        random = [name for name in trial.results if randomness.of(name)]
        report.random_outputs += (name for name in random if name not in report.random_outputs)
        theirs = self._run_peer(trial.feeds)
        if trial.probe and trial.probe.is_scaled and isinstance(self.peer, Function):
            # A formula that is written to be read may overflow where the model does not.
            theirs = {k: _where_finite(value, trial.results[k]) for k, value in theirs.items()}
        self._judge(case, trial.results, theirs)
        if random:
            self._try_same_draws(case, trial, random)

    def _leeway(self, case: Case, name: str) -> Precision:
        """A probe may err as much as a trial.

        On unusual floats, as when a layer normalizes a constant, the order of another
        implementation's sums costs digits. So those are compared as the next narrower type is.
        """
        precision = case.precision(name)._replace(noise=self.comparer.atols.get(name, 0.0))
        if isinstance(self.peer, OtherModel) and not self.on:
            return precision
        own = precision.narrowest or "float32"
        return precision._replace(narrowest=_NARROWER.get(own, "bfloat16"))

    def _try_same_draws(self, case: Case, trial: Trial, random: list[str]) -> None:
        try:
            sides = with_same_draws(case.model, case.peer, case.feeds, self.max_trips)
            if sides:
                alike = replace(case, model=sides[0], peer=sides[1], randomness=None)
                session = open_session(alike.model, self.on, self.max_trips)
                ours = given_trial(alike.model, session, case.feeds).results
                theirs = self._load(alike, trial.seconds)(case.feeds)
        except ModelkitError:  # As when a Loop draws until it is content.
            sides = None
        for name in random:
            extent = "rank" if case.chance(name) == Chance.SHAPE else "shape"
            more = ", and then by value with the same draws on both sides" if sides else " only"
            self.report.note(
                f"'{name}' depends on a random operator, "
                f"so it was compared by type and {extent}{more}"
            )
        if sides:
            left = {k: v for k, v in ours.items() if k in random or k not in trial.results}
            self._judge(alike, left, theirs)

    def _load(self, case: Case, seconds: float) -> Run:
        if isinstance(case.peer, Runtime):
            return case.peer.load(case.model, self.report.note, seconds)
        return case.peer.load(case.model)

    def _judge(self, case: Case, ours: Results, theirs: Results) -> None:
        """Raises unless the outputs agree."""
        report, comparer = self.report, self.comparer
        mismatches = case.mismatches(ours, theirs, comparer)
        shown = (name for name in ours if name not in case.unsettled and not case.chance(name))
        self.shown.update(name for name in shown if has_finite(ours[name]))
        report.compared, report.largest_difference = comparer.elements, comparer.largest
        report._measure = partial(_measure, case)
        if not mismatches:
            return
        self.progress("Looking for the first divergence")
        case.outputs = [mismatch.name for mismatch in mismatches]
        is_mild = all(case.could_be_rounding(k, ours[k], theirs[k]) for k in case.outputs)
        is_optimized, culprit = False, None
        try:
            is_optimized = _agrees_unoptimized(case, ours)
            if self.locates or is_mild:
                culprit = self._locate(case, mismatches[0], is_optimized)
        except RunError as error:
            report.note(f"the first divergence was not found, because {error}")
        if is_mild and culprit and (source := _harmless_source(culprit)):
            report.note(
                f"'{case.outputs[0]}' differs by no more than quantization allows, "
                f"from {source} at '{culprit.value}'"
            )
            return
        self._run_peer = None
        report.mismatches, report.divergence = mismatches, culprit
        report.only_when_optimized = is_optimized
        if isinstance(case.peer, Runtime):
            report._reproduce = partial(self._shrunk, case.model, case.feeds)
        report._differs = True
        why = f"The model differs from {report.against} {self._when()}"
        if is_optimized:
            why += ", but only with its optimizations on"
        elif report._leading_amplifier:
            why += f", by an error that grows most at '{report.amplifier}'"
        raise report.failed(f"{why}:")

    def _locate(self, case: Case, first: Mismatch, is_optimized: bool) -> Culprit | None:
        if isinstance(case.peer, Function):
            return None
        if is_optimized and isinstance(case.peer, Runtime):
            return find_optimization(case, case.peer)
        profile = profile_of(case)
        measurement = _summary(profile)
        self.report._measure = lambda: measurement
        culprit = find_divergence(case, profile)
        if self.on:
            outcome = "" if culprit else ", where there is none"
            self.report.note(f"the divergence was looked for on modelkit's engine{outcome}")
        elif not culprit and first.index is None:
            culprit = find_maker(case, first)
        elif culprit and culprit.cause == "drift" and not self.report.nonfinite:
            # A runtime may compute half precision in float32, and not overflow where we do.
            found = first_nonfinite(case.model, case.session, case.feeds, case.outputs)
            self.report.nonfinite = found if found and "overflows" in found.detail else None
        return culprit

    def _shrunk(self, model: Model, feeds: Feeds) -> Model | None:
        """The culprit alone if that fails too, or else the least of the model that does."""
        culprit = self.report.divergence
        if culprit and self.fails_alike(culprit.reproducer):
            return culprit.reproducer
        shrinker = Shrinker(self.fails_alike)
        if shrinker.start(model, feeds):
            return shrinker.shrink(culprit.outer_value if culprit else None)
        return None

    def _when(self) -> str:
        feeds = f" ({describe_feeds(self.report.inputs)})" if self.report.inputs else ""
        return self._occasion + feeds


def _where_finite(value: Any, other: Any) -> Any:
    """The value, with the other's elements in the place of its NaNs and infinities."""
    is_alike = isinstance(other, np.ndarray) and getattr(value, "shape", None) == other.shape
    if not is_alike or kind_of(other.dtype) != "f" or getattr(value, "dtype", None) != other.dtype:
        return value
    return np.where(np.isfinite(np.asarray(value)), value, other)


def _harmless_source(culprit: Culprit) -> str:
    """Why two sides that quantize alike differ, if neither is wrong."""
    if culprit.cause == "optimization" and quantizes(NodeProto(op_type=culprit.operator)):
        return "a rounding step that onnxruntime's optimization takes"
    return {"rounding": "a rounding step", "drift": "drift"}.get(culprit.cause, "")


def _agrees_unoptimized(case: Case, ours: Results) -> bool:
    if isinstance(case.peer, Runtime) and case.peer.unoptimized:
        with suppress(PeerError):
            plain = case.peer.unoptimized.load(case.model)(case.feeds)
            quiet = replace(case, note=lambda _: None)
            return not quiet.mismatches(ours, plain, Comparer(case.rtol, case.atol))
    return False


def _measure(case: Case) -> Measurement:
    return _summary(profile_of(case))


def _summary(profile: Profile) -> Measurement:
    return list(profile.rows.values()), profile.amplifier()
