"""Running a model's examples, and comparing the results with what they expect."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from modelkit.engine.feeds import checked_feeds
from modelkit.engine.steps import NodeError, TripLimitError
from modelkit.errors import Problem, RunError, did_you_mean, printable
from modelkit.model import Model, Session, from_bundle, origins_of
from modelkit.ort.process import PeerCrashError, PeerError, PeerTimeoutError
from modelkit.protos.origins import without_lines
from modelkit.protos.types import OptionalType
from modelkit.protos.walk import copy_of, defined_names
from modelkit.protos.weights import Bundle
from modelkit.text.examples import Example, Statement, read_examples, spell_value
from modelkit.text.excerpts import Document
from modelkit.verification.compare import Comparer
from modelkit.verification.peers import Runtime
from modelkit.verification.report import Mismatch
from modelkit.verification.runtime import Loaded
from modelkit.verification.trials import MAX_TRIPS
from modelkit.verification.verdict import Case

_Values = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    on_onnxruntime: bool = False
    rtol: float | None = None
    atol: float | None = None
    max_trips: int = MAX_TRIPS


@dataclass
class Outcome:
    """What became of one example. With neither `values` nor an `error`, it could not be run."""

    example: Example
    document: Document
    values: _Values | None = None
    error: str | None = None
    """The message of a node's failure. It is empty if the wording was not our engine's."""
    wrong: list[Statement] = field(default_factory=list)
    """The expected values that did not come."""
    problems: list[Problem] = field(default_factory=list)

    def fail(self, offset: int, message: str) -> None:
        self.problems.append(self.document.problem(offset, message))


def run_examples(
    model: Model, document: Document, settings: Settings, *, must_expect: bool = True
) -> list[Outcome]:
    """Run the examples in a text on a model. Raises `ParseError` if any is malformed."""
    runner = _Runner(model, settings)
    outcomes = [Outcome(example, document) for example in read_examples(document)]
    for outcome in outcomes:
        for offset, message in runner.faults_of_names(outcome.example):
            outcome.fail(offset, printable(message))
        if not outcome.problems:
            runner.run(outcome)
        example = outcome.example
        if must_expect and not (outcome.problems or example.expected or example.error):
            message = "this example expects nothing; modelkit test --update writes its results"
            outcome.fail(example.start, message)
    return outcomes


class _Runner:
    def __init__(self, model: Model, settings: Settings) -> None:
        self._model = model
        self._settings = settings
        self._comparer = Comparer(settings.rtol, settings.atol)
        self._session = cache(lambda: Session(model, max_trips=settings.max_trips))
        self._peer = cache(self._load_peer)

    def faults_of_names(self, example: Example) -> Iterator[tuple[int, str]]:
        graph, inputs = self._model.bundle.proto.graph, self._model.inputs
        sides = ("input", example.inputs, inputs), ("value", example.expected, defined_names(graph))
        for role, statements, known in sides:
            for name, statement in statements.items():
                if name not in known:
                    hint = did_you_mean(name, known)
                    yield statement.start, f"the model has no {role} {name!r}{hint}"
        if example.inputs.keys() <= inputs.keys():
            for name, type in inputs.items():
                is_needed = name not in self._model.weights and not isinstance(type, OptionalType)
                if is_needed and name not in example.inputs:
                    yield example.start, f"this example does not give the input {name!r}"

    def run(self, outcome: Outcome) -> None:
        example = outcome.example
        names = list(example.expected or self._model.outputs)
        feeds: _Values = {}
        place = example.start
        try:
            for name, statement in example.inputs.items():  # One more each time, to know the line.
                place = statement.start
                feeds = checked_feeds(feeds | {name: statement.value}, self._model.inputs)
            place = example.start
            outcome.values = self._prepared(names)(feeds)
        except RunError as error:
            self._judge_error(outcome, error, place)
        else:
            self._judge_values(outcome, feeds, outcome.values)

    def _prepared(self, names: list[str]) -> Callable[[_Values], _Values]:
        if not self._settings.on_onnxruntime:
            return lambda feeds: dict(zip(names, self._session().run(names, feeds), strict=True))
        peer = self._peer(tuple(name for name in names if name not in self._model.outputs))
        return lambda feeds: {name: value for name, value in peer(feeds).items() if name in names}

    def _load_peer(self, inner_values: tuple[str, ...]) -> Loaded:
        proto, weights = copy_of(self._model.bundle.proto), self._model.bundle.weights
        for name in inner_values:
            proto.graph.output.add(name=name)
        try:
            return Loaded(from_bundle(Bundle(proto, weights), origins=origins_of(self._model)))
        except PeerError as error:  # No example expects this.
            raise RunError(f"onnxruntime cannot load the model: {error}") from None

    def _judge_error(self, outcome: Outcome, error: RunError, place: int) -> None:
        example, message = outcome.example, str(error)
        is_theirs = isinstance(error, PeerError)
        is_cut_off = isinstance(error, TripLimitError | PeerCrashError | PeerTimeoutError)
        is_of_node = isinstance(error, NodeError | PeerError) and not is_cut_off
        if is_of_node:
            outcome.error = "" if is_theirs else message
        if example.error:
            wanted = example.error.value
            # Each runtime has its own wording. A fault in the example itself has to be named.
            has_words = _has_words(without_lines(message), wanted)
            if is_of_node if is_theirs or not wanted else has_words:
                return
        found = f"onnxruntime failed: {message}" if is_theirs else message
        if is_of_node and example.error:
            summary = f"the error is another one\n  expected: {printable(example.error.value)}"
            outcome.fail(example.error.start, f"{summary}\n  got:      {found}")
        elif is_of_node and example.expected:
            first = next(iter(example.expected.values()))
            summary = f"the run failed\n  expected: {_shown(first.value)}"
            outcome.fail(first.start, f"{summary}\n  got:      {found}")
        else:
            outcome.fail(place, found)

    def _judge_values(self, outcome: Outcome, feeds: _Values, values: _Values) -> None:
        example = outcome.example
        if example.error:
            results = "".join(f"\n  got: {printable(k)} = {_shown(v)}" for k, v in values.items())
            outcome.fail(example.error.start, f"expected an error, but the model ran{results}")
        for mismatch in self._mismatches(feeds, values, example):
            statement = example.expected[name := mismatch.name]
            outcome.wrong.append(statement)
            outcome.fail(
                statement.start,
                f"{name!r} is not as expected: {mismatch.message}\n"
                f"  expected: {_shown(statement.value)}\n  got:      {_shown(values[name])}",
            )

    def _mismatches(self, feeds: _Values, values: _Values, example: Example) -> list[Mismatch]:
        """As `verify` would judge a runtime that gave the expected values."""
        expected = {name: statement.value for name, statement in example.expected.items()}
        peer = Runtime("the example", lambda *_: lambda _: expected)
        rtol, atol, max_trips = self._settings.rtol, self._settings.atol, self._settings.max_trips
        case = Case(self._model, peer, feeds, rtol, atol, max_trips, note=lambda _: None)
        return case.mismatches({name: values[name] for name in expected}, expected, self._comparer)


def _has_words(message: str, words: str) -> bool:
    return " ".join(words.split()) in " ".join(message.split())


def _shown(value: Any) -> str:
    return printable(spell_value(value, shorten=True))
