"""`mk.verify`: run a model on modelkit's engine and on a peer, and compare."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from onnx import NodeProto

from modelkit.errors import (
    BuildTypeError,
    BuildValueError,
    ModelkitError,
    RunError,
    VerificationError,
)
from modelkit.model import Model, ModelLike, Session, as_model
from modelkit.ort.process import PeerError, PeerTimeoutError
from modelkit.verification.case import Case
from modelkit.verification.compare import Chance, Comparer, Randomness
from modelkit.verification.inputs import Dims, Feeds, InputMaker, Ranges
from modelkit.verification.locate import find_divergence, find_maker, find_optimization, profile_of
from modelkit.verification.peers import (
    Function,
    Onnxruntime,
    OtherOutputs,
    Peer,
    Results,
    Run,
    Runtime,
    find_peer,
    find_runtime,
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
    generated_trial,
    given_trial,
    is_finite,
    with_same_draws,
)
from modelkit.verification.submodels import Shrinker, same_words


def verify(
    model: ModelLike,
    against: str | Onnxruntime | Callable[..., Any] | ModelLike = "onnxruntime",
    *,
    inputs: Iterable[Mapping[str, Any]] | Mapping[str, Any] | None = None,
    trials: int = 3,
    dims: Dims | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    ranges: Ranges | None = None,
    max_trips: int | None = MAX_TRIPS,
    progress: Callable[[str], object] | None = None,
    on: str | Onnxruntime | None = None,
) -> Report:
    """Run a model and a peer on the same inputs, and compare their outputs.

    Args:
        model: A model, a proto or a path.
        against: `"onnxruntime"`, an `Onnxruntime` with settings, `"reference"`, a Python function
            or another model.
        inputs: A list of feed dicts. Without it, they are generated.
        trials: How many sets of inputs to generate.
        dims: A size, or sizes to take in turn, for named dimensions of generated inputs.
        rtol: The relative tolerance. The default follows the narrowest type on the way.
        atol: The absolute tolerance. The default also follows the size of the values.
        seed: The seed for generated inputs.
        ranges: The lowest and highest value of generated inputs, by name.
        max_trips: The most iterations of any Loop; None for no limit.
        progress: A function that is told each stage as it starts.
        on: `"onnxruntime"` or an `Onnxruntime`, to run the model there and not on modelkit's
            engine. If the peer is another model, that runs there too.

    Returns:
        The report of a pass.

    Raises:
        VerificationError: The two differ, or nothing was compared. It has the report as `report`,
            and is also a `RunError` if one side cannot run the model.

    Example:
        >>> model = mk.parse("g (float[N] x) => (float[N] y) { y = Tanh(x) }")
        >>> mk.verify(model, against=np.tanh).passed
        True
    """
    model = as_model(model)
    comparer = Comparer(rtol, atol)
    if not isinstance(trials, int) or trials < 0:
        raise BuildValueError(f"trials is a count, not {trials!r}")
    if inputs is not None and (dims or ranges):
        raise BuildValueError("dims and ranges are for generated inputs, but inputs were given")
    if (runtime := find_runtime(on)) is None and on is not None:
        raise BuildValueError(f'on is "onnxruntime" or an mk.Onnxruntime, not {on!r}')
    maker = InputMaker(model, dims, ranges, seed) if inputs is None else None
    peer = find_peer(against, model, max_trips, runtime)
    verification = Verification(model, peer, comparer, max_trips, progress, on=runtime)
    if maker is None:
        return verification.run(verification.given(_listed(inputs)))
    return verification.run(verification.generated(maker, trials))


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
        self._model, self._peer, self._comparer = model, peer, comparer
        self._max_trips, self._on = max_trips, on
        self._progress = progress or (lambda _: None)
        self._run_peer: Run | None = None
        self.report = report or Report(f"{peer.name} (on {on.name})" if on else peer.name, model)
        try:
            self._session = open_session(model, on, max_trips)
        except RunError as error:
            why = str(error) if on else f"modelkit's engine cannot load the model: {error}"
            raise self.report.failed(why, CannotRunError) from None

    def given(self, inputs: Iterable[Mapping[str, Any]]) -> Iterator[Trial]:
        for number, feeds in enumerate(inputs):
            self._progress(f"Trial {number + 1}")
            yield given_trial(self._model, self._session, feeds)

    def generated(self, maker: InputMaker, count: int) -> Iterator[Trial]:
        count = count if maker.types else min(count, 1)  # With nothing to vary, one will do.
        for number in range(count):
            self._progress(f"Trial {number + 1} of {count}")
            yield generated_trial(self._model, self._session, maker, number)

    def run(self, trials: Iterable[Trial]) -> Report:
        report, comparer = self.report, self._comparer
        try:
            for trial in trials:
                self._try(trial)
        except RefusedError as error:
            report.trials, report.inputs, report._measure = report.trials + 1, error.feeds, None
            why = str(error) if self._on else f"modelkit's engine cannot run the model: {error}"
            raise report.failed(why, CannotRunError) from None
        except PeerError as error:
            if isinstance(self._peer, Runtime) and not isinstance(error, PeerTimeoutError):
                report._reproduce = partial(self._shrunk, self._model, report.inputs)
            raise report.failed(str(error), CannotRunError) from error.__cause__
        except OtherOutputs as error:
            report._differs = True
            raise report.failed(f"The model differs from {report.against}: {error}.") from None
        if comparer.elements or (comparer.random_elements and not self.needs_values):
            return report
        if comparer.random_elements:
            cause = "every output is random, and the two sides cannot be given the same draws"
        elif comparer.nans:
            raise report.failed(
                "Only NaNs were compared, which shows nothing. Give other inputs, or set ranges."
            )
        else:
            cause = "every output was empty" if report.trials else "no inputs were tried"
        raise report.failed(f"Nothing was compared: {cause}.")

    def fails_alike(self, candidate: Model) -> bool:
        """Whether a model that has its inputs as defaults fails as this one has."""
        comparer = Comparer(self._comparer.rtol, self._comparer.atol)
        try:
            again = Verification(candidate, self._peer, comparer, self._max_trips, on=self._on)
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
        report, comparer = self.report, self._comparer
        report.trials += 1
        report.inputs, report._measure = trial.feeds, None
        report.note(trial.note)
        report.mismatches = [Mismatch(*fault) for fault in false_declarations(self._model, trial)]
        if report.mismatches:
            why = f"The model's outputs are not of their declared types {self._occasion()}:"
            raise report.failed(why)
        randomness = Randomness(self._model, trial.feeds)
        case = Case(
            self._model,
            self._peer,
            trial.feeds,
            comparer.rtol,
            comparer.atol,
            self._max_trips,
            report.note,
            randomness,
        )
        if isinstance(self._session, Session):
            case.session = self._session
            nonfinite = [name for name, value in trial.results.items() if not is_finite(value)]
            if nonfinite and report.nonfinite is None:
                report.nonfinite = first_nonfinite(case.model, case.session, case.feeds, nonfinite)
        self._run_peer = self._run_peer or self._load(case, trial.seconds)
        random = [name for name in trial.results if randomness.of(name)]
        report.random_outputs += (name for name in random if name not in report.random_outputs)
        self._judge(case, trial.results, self._run_peer(trial.feeds))
        if random:
            self._try_same_draws(case, trial, random)

    def _try_same_draws(self, case: Case, trial: Trial, random: list[str]) -> None:
        try:
            sides = with_same_draws(case.model, case.peer, case.feeds, self._max_trips)
            if sides:
                alike = replace(case, model=sides[0], peer=sides[1], randomness=None)
                session = open_session(alike.model, self._on, self._max_trips)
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
        report, comparer = self.report, self._comparer
        mismatches = case.mismatches(ours, theirs, comparer)
        report.compared, report.largest_difference = comparer.elements, comparer.largest
        report._measure = partial(_measure, case)
        if not mismatches:
            return
        self._progress("Looking for the first divergence")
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
        why = f"The model differs from {report.against} {self._occasion()}"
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
        if self._on:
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

    def _occasion(self) -> str:
        feeds = f" ({describe_feeds(self.report.inputs)})" if self.report.inputs else ""
        return f"in trial {self.report.trials}{feeds}"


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


def _listed(inputs: Any) -> Iterable[Mapping[str, Any]]:
    if isinstance(inputs, Mapping):
        return [inputs]
    if isinstance(inputs, str) or hasattr(inputs, "shape") or not isinstance(inputs, Iterable):
        raise BuildTypeError(f"inputs is a list of feed dicts, not {type(inputs).__name__}")
    return inputs
