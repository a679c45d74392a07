"""`mk.verify`, and its search for evidence on each output and each branch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

from modelkit.engine.steps import NodeEvent
from modelkit.errors import BuildTypeError, BuildValueError, RunError, printable
from modelkit.model import Model, ModelLike, Session, as_model
from modelkit.ops.traits import traits_of
from modelkit.verification.branches import Coverage, Place
from modelkit.verification.compare import Comparer
from modelkit.verification.inputs import Dims, Feeds, InputMaker, Ranges, Reading, arrays_in
from modelkit.verification.isolate import outputs_with_data
from modelkit.verification.peers import (
    Function,
    Onnxruntime,
    OtherModel,
    Peer,
    Runtime,
    find_peer,
    find_runtime,
)
from modelkit.verification.precision import QUANTIZED, narrowings
from modelkit.verification.probes import Probe, Prober
from modelkit.verification.report import CannotRunError, Report
from modelkit.verification.runs import (
    MAX_TRIPS,
    Trial,
    generated_trial,
    has_finite,
    is_finite,
    is_undefined,
    nodes_where,
    overflows,
    probe_trials,
)
from modelkit.verification.trials import ADVICE, Verification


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
        inputs: A list of feed dicts. Without it, they are generated, and each output and each
            branch must be reached.
        trials: How many sets of ordinary inputs to generate. Probes then vary the first.
        dims: For named dimensions of generated inputs: a size, a formula such as `"past + S"`, or
            a list of those to take in turn.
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
        VerificationError: The two differ, or too little was compared. It has the report as
            `report`, and is also a `RunError` if one side cannot run the model.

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
    given = _listed(inputs) if inputs is not None else ()
    is_widened = runtime and runtime.widens_halves and _computes_halves(model, peer)
    given = list(given) if is_widened else given  # They are run twice.

    def outcome(verification: Verification) -> Report:
        if maker is None:
            return verification.run(verification.given(given))
        return _Search(verification, maker).run(trials)

    report = outcome(Verification(model, peer, comparer, max_trips, progress, on=runtime))
    if is_widened:
        # The engine rounds after each node, as a GPU does.
        widened = "onnxruntime computes float16 in float32 on a CPU"
        again = Report(f"{peer.name} (on modelkit's engine, since {widened})", model)
        peer, comparer = find_peer(against, model, max_trips), Comparer(rtol, atol)
        try:
            outcome(Verification(model, peer, comparer, max_trips, progress, again))
        except CannotRunError:
            why = f"{widened}, and modelkit's engine cannot run the models"
            raise report.failed(f"Nothing shows that float16 is enough: {why}.") from None
        report.note(f"{widened}, so modelkit's engine has compared the two as well")
    return report


def _computes_halves(model: Model, peer: Peer) -> bool:
    models = [model, *([peer.model] if isinstance(peer, OtherModel) else [])]
    found = (way for each in models for way in narrowings(each).values())
    return not isinstance(peer, Runtime) and any("float16" in way.computed for way in found)


def _listed(inputs: Any) -> Iterable[Mapping[str, Any]]:
    if isinstance(inputs, Mapping):
        return [inputs]
    if isinstance(inputs, str) or hasattr(inputs, "shape") or not isinstance(inputs, Iterable):
        raise BuildTypeError(f"inputs is a list of feed dicts, not {type(inputs).__name__}")
    return inputs


class _Search:
    """Compares on generated inputs until each output and each branch has been, or fails."""

    def __init__(self, verification: Verification, maker: InputMaker) -> None:
        self._verification, self._maker = verification, maker
        self._model, self._peer = model, peer = verification.model, verification.peer
        self._others = [peer.model] if isinstance(peer, OtherModel) else []
        self._sides = [Coverage(each) for each in (model, *self._others)]
        self._required = outputs_with_data(model)
        self._engine = verification.session
        if not isinstance(self._engine, Session):
            with suppress(RunError):
                self._engine = Session(model, max_trips=verification.max_trips)

    def run(self, count: int) -> Report:
        verification = self._verification
        trials = self._compare(self._ordinary(count if self._maker.types else min(count, 1)))
        if trials and (attempt := trials[0].attempt):
            self._usually_out_of_range = self._out_of_range(attempt.feeds, with_floats=True)
            prober = Prober(attempt, [*map(Reading, self._others)])
            probes = [prober.indices(), prober.words(), prober.sizes()]
            if self._is_calibrated():
                verification.report.note(
                    "narrow types suit a range of values, so only ordinary ones were tried"
                )
            else:
                probes += (
                    prober.zeros(),
                    prober.thresholds(),
                    prober.scales(),
                    prober.centres(),
                    prober.integers(),
                )
            self._probe(chain(*probes))
            if self._unreached():
                self._probe(prober.signs())
            for side in self._sides:
                for subgraph in list(side.missing):
                    self._force(side, subgraph, trials)
        verification.require_values()
        if unreached := self._unreached():
            lines = "".join(f"\n  {printable(line)}" for line in unreached[:20])
            raise verification.report.failed(
                f"The model agrees with {verification.report.against} as far as generated inputs "
                f"reach, but that is not all of it. {ADVICE}{lines}"
            )
        return verification.report

    def _ordinary(self, count: int) -> Iterator[Trial]:
        for number in range(count):
            self._verification.progress(f"Trial {number + 1} of {count}")
            yield generated_trial(self._model, self._verification.session, self._maker, number)

    def _probe(self, probes: Iterable[Probe]) -> None:
        self._verification.progress("Probing")
        self._compare(probe_trials(self._model, self._verification.session, probes, self._suits))

    def _compare(self, trials: Iterable[Trial]) -> list[Trial]:
        """Returns the ordinary ones, without their results."""
        ordinary = []
        for trial in self._verification.compared(trials):
            results = arrays_in([trial.results[name] for name in self._required])
            if all(has_finite(x) for x in results if x.size):
                self._cover([side.model for side in self._sides], trial.feeds)
            ordinary += [] if trial.probe else [trial._replace(results={})]
        return ordinary

    def _cover(self, models: list[Model], feeds: Feeds) -> None:
        both = [feeds, self._peer.feeds(feeds)] if isinstance(self._peer, OtherModel) else [feeds]
        for side, model, own in zip(self._sides, models, both, strict=True):
            with suppress(RunError):  # Only onnxruntime can run it.
                side.cover(model, own, self._verification.max_trips)

    def _force(self, side: Coverage, subgraph: Place, trials: list[Trial]) -> None:
        """Compare on a branch that no inputs took, by taking it whatever its condition says."""
        peer, main = self._peer, self._verification
        if subgraph not in side.missing or isinstance(peer, Function):
            return
        models = [side.forced(subgraph, alone=isinstance(peer, Runtime))]
        if isinstance(peer, OtherModel):
            [other] = (each for each in self._sides if each is not side)
            if (counterpart := side.counterpart(subgraph, other)) is None:
                return
            models.insert(self._sides.index(other), other.forced(counterpart))
            peer = OtherModel(models[0], models[1], main.max_trips, main.on)
        description = f"being made to take {side.describe(subgraph)}"
        probes = [Probe(description, [trial.feeds], is_ordinary=True) for trial in trials]
        with suppress(CannotRunError):
            report = Report(main.report.against, models[0], main.report.trials)
            forced = Verification(
                models[0], peer, main.comparer, main.max_trips, None, report, main.on
            )
            for trial in forced.compared(probe_trials(models[0], forced.session, probes)):
                if forced.shown:
                    self._cover(models, trial.feeds)
            main.shown |= forced.shown

    def _unreached(self) -> list[str]:
        main = self._verification
        outputs = (k for k in self._required if k not in {*main.shown, *main.report.random_outputs})
        lines = [f"'{name}' was always empty, NaN or infinite" for name in outputs]
        for side, owner in zip(self._sides, ("", ", in the other model,"), strict=False):
            lines += (f"{side.describe(subgraph)}{owner} never ran" for subgraph in side.missing)
        return lines

    def _is_calibrated(self) -> bool:
        """Whether a side is quantized, or has a narrow type that the other has not."""
        models = (self._model, *self._others)
        types = [{t for way in narrowings(m).values() for t in way.computed} for m in models]
        narrow = [own - {"float32", "float64"} for own in types]
        return narrow[0] != narrow[-1] or QUANTIZED in narrow[0]

    def _suits(self, probe: Probe, feeds: Feeds) -> bool:
        """Whether a probe takes no node out of range that ordinary inputs leave within it."""
        return self._out_of_range(feeds, probe.is_scaled) <= self._usually_out_of_range

    def _out_of_range(self, feeds: Feeds, with_floats: bool) -> set[str]:
        def holds(event: NodeEvent) -> bool:
            traits = traits_of(event.node.domain, event.node.op_type)
            # Runtimes differ in what they pick among NaNs, and at a position that is not finite.
            picks = traits.selects and event.node.op_type != "Where"
            is_lost = (picks and any((x != x).any() for x in arrays_in(event.inputs))) or (
                traits.exact and not traits.elementwise and not is_finite(event.inputs)
            )
            is_disputed = bool(is_lost) and isinstance(peer, Runtime)
            return is_disputed or is_undefined(event) or (with_floats and overflows(event))

        peer, engine = self._peer, self._engine
        found = nodes_where(engine, feeds, holds) if isinstance(engine, Session) else set()
        if isinstance(peer, OtherModel) and not peer.on:
            found |= nodes_where(peer.session, peer.feeds(feeds), holds)
        return found
