"""`mk.verify`: run a model on modelkit's engine and on a peer, and compare."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from modelkit.engine.steps import NodeError
from modelkit.errors import BuildTypeError, BuildValueError, RunError
from modelkit.model import Model, ModelLike, Session, as_model
from modelkit.verification.compare import Comparer
from modelkit.verification.inputs import Dims, InputMaker, Ranges
from modelkit.verification.isolate import names_in_use
from modelkit.verification.lockstep import find_difference
from modelkit.verification.nonfinite import first_nonfinite, is_finite
from modelkit.verification.peers import (
    OtherModel,
    OtherOutputs,
    Peer,
    Results,
    Run,
    Runtime,
    find_peer,
)
from modelkit.verification.process import PeerError
from modelkit.verification.randomness import Chance, Randomness
from modelkit.verification.report import CannotRunError, Culprit, Mismatch, Report
from modelkit.verification.search import Failure, find_fault, find_onset
from modelkit.verification.trials import (
    MAX_TRIPS,
    Trial,
    describe_feeds,
    false_declarations,
    generated_trial,
    given_trial,
)


def verify(
    model: ModelLike,
    against: str | Callable[..., Any] | ModelLike = "onnxruntime",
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
) -> Report:
    """Compare a model with `"onnxruntime"`, `"reference"`, a Python function or another model.

    `inputs` is a list of feed dicts. Without it, `trials` sets are generated from `seed`: `dims`
    gives a dimension a size or a list of sizes, and `ranges` gives an input its lowest and highest
    value. `max_trips` bounds every Loop, and `progress` is told each stage as it starts.

    Returns a report, or raises a `VerificationError` that has it as `report`.
    """
    model = as_model(model)
    comparer = Comparer(rtol, atol)
    if not isinstance(trials, int) or trials < 0:
        raise BuildValueError(f"trials is a count, not {trials!r}")
    if inputs is not None and (dims or ranges):
        raise BuildValueError("dims and ranges are for generated inputs, but inputs were given")
    maker = InputMaker(model, dims, ranges, seed) if inputs is None else None
    peer = find_peer(against, model, max_trips)
    verification = Verification(model, peer, comparer, max_trips, progress)
    if maker is None:
        return verification.run(verification.given(_listed(inputs)))
    return verification.run(verification.generated(maker, trials))


class Verification:
    """One model against one peer. Our engine runs first, so a peer never meets an endless Loop."""

    def __init__(
        self,
        model: Model,
        peer: Peer,
        comparer: Comparer,
        max_trips: int | None = MAX_TRIPS,
        progress: Callable[[str], object] | None = None,
        report: Report | None = None,
    ) -> None:
        self._model, self._peer, self._comparer = model, peer, comparer
        self._progress = progress or (lambda _: None)
        self._run_peer: Run | None = None
        self.report = report or Report(peer.name, model)
        try:
            self._session = Session(model, max_trips=max_trips)
        except RunError as error:
            why = f"modelkit's engine cannot load the model: {error}"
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
        except NodeError as error:
            why = f"modelkit's engine cannot run the model: {error}"
            raise report.failed(why, CannotRunError) from None
        except PeerError as refusal:
            raise report.failed(str(refusal), CannotRunError) from refusal.__cause__
        except OtherOutputs as error:
            raise report.failed(f"The model differs from {report.against}: {error}.") from None
        if comparer.elements or comparer.random_elements:
            return report
        if comparer.nans:
            raise report.failed(
                "Only NaNs were compared, which shows nothing. Give other inputs, or set ranges."
            )
        cause = "every output was empty" if report.trials else "no inputs were tried"
        raise report.failed(f"Nothing was compared: {cause}.")

    def _try(self, trial: Trial) -> None:
        report, comparer = self.report, self._comparer
        report.trials += 1
        report.inputs = trial.feeds
        report.note(trial.note)
        occasion = f"in trial {report.trials}"
        occasion += f" ({describe_feeds(trial.feeds)})" if trial.feeds else ""
        report.mismatches = [Mismatch(*fault) for fault in false_declarations(self._model, trial)]
        if report.mismatches:
            raise report.failed(f"The model's outputs are not of their declared types {occasion}:")
        nonfinite = [name for name, value in trial.results.items() if not is_finite(value)]
        if nonfinite and report.nonfinite is None:
            report.nonfinite = first_nonfinite(self._model, self._session, trial.feeds, nonfinite)
        randomness = Randomness(self._model, trial.feeds)
        self._note_random(trial.results, randomness)
        if self._run_peer is None:
            peer, model = self._peer, self._model
            self._run_peer = (
                peer.load(model, report.note) if isinstance(peer, Runtime) else peer.load(model)
            )
        report.mismatches = _compare(trial, self._run_peer(trial.feeds), comparer, randomness)
        report.compared, report.largest_difference = comparer.elements, comparer.largest
        if not report.mismatches:
            return
        self._progress("Looking for the first divergence")
        self._run_peer = None  # The search loads models of its own.
        names = [mismatch.name for mismatch in report.mismatches]
        in_use = names_in_use(self._model)
        failure = Failure(
            self._model,
            self._session,
            trial.feeds,
            names,
            comparer,
            randomness,
            report.note,
            in_use,
        )
        try:
            report.divergence = self._locate(failure, trial)
        except RunError as error:
            report.note(f"the first divergence was not found, because {error}")
        only = ", but only with its optimizations on" * report.only_when_optimized
        raise report.failed(f"The model differs from {report.against} {occasion}{only}:")

    def _locate(self, failure: Failure, trial: Trial) -> Culprit | None:
        peer = self._peer
        if isinstance(peer, OtherModel):
            return find_difference(failure, peer)
        if not isinstance(peer, Runtime):
            return None
        if peer.unoptimized:
            plain = peer.unoptimized.load(self._model)(trial.feeds)
            left = _compare(trial, plain, failure.comparer, failure.randomness)
            if not left:
                self.report.only_when_optimized = True
                return find_onset(failure, peer, "optimization")
            peer, failure = peer.unoptimized, failure._replace(outputs=[m.name for m in left])
        return find_fault(failure, peer) or find_onset(failure, peer, "drift")

    def _note_random(self, results: Results, randomness: Randomness) -> None:
        for name in results:
            if (chance := randomness.of(name)) and name not in self.report.random_outputs:
                self.report.random_outputs.append(name)
                extent = "rank" if chance == Chance.SHAPE else "shape"
                self.report.note(
                    f"'{name}' depends on a random operator, "
                    f"so it was compared by type and {extent} only"
                )


def _compare(
    trial: Trial, theirs: Results, comparer: Comparer, randomness: Randomness
) -> list[Mismatch]:
    found = (comparer.compare(k, v, theirs[k], randomness.of(k)) for k, v in trial.results.items())
    return [mismatch for mismatch in found if mismatch]


def _listed(inputs: Any) -> Iterable[Mapping[str, Any]]:
    if isinstance(inputs, Mapping):
        return [inputs]
    if isinstance(inputs, str) or hasattr(inputs, "shape") or not isinstance(inputs, Iterable):
        raise BuildTypeError(f"inputs is a list of feed dicts, not {type(inputs).__name__}")
    return inputs
