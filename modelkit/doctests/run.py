"""Run a model's examples, and compare or update what they expect."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import Any

from modelkit.engine.steps import NodeError, TripLimitError
from modelkit.engine.values import checked_feeds
from modelkit.errors import Problem, RunError, did_you_mean, printable
from modelkit.graph.budget import Budget, stored_bytes
from modelkit.model import Model, from_bundle, metered_session, origins_of
from modelkit.ort.process import PeerCrashError, PeerError, PeerTimeoutError
from modelkit.protos.origins import without_lines
from modelkit.protos.types import OptionalType
from modelkit.protos.walk import copy_of, defined_names
from modelkit.protos.weights import Bundle
from modelkit.text.examples import (
    EXPECTED,
    Example,
    Statement,
    format_error,
    format_statement,
    format_value,
    name_in,
    read_examples,
)
from modelkit.text.layout import Comment
from modelkit.text.scanner import Document, line_ending
from modelkit.verification.case import Case
from modelkit.verification.compare import Comparer
from modelkit.verification.peers import Loaded, Runtime
from modelkit.verification.report import Mismatch
from modelkit.verification.runs import MAX_TRIPS

_Values = dict[str, Any]

_HINTS = 20  # Each takes a search through all the names of the model.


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
        self._budget = Budget(max(1, settings.max_trips / MAX_TRIPS))
        self._budget.allow_for(stored_bytes(model.bundle.proto))
        self._session = cache(lambda: metered_session(model, self._budget, settings.max_trips))
        self._peer = cache(self._load_peer)
        self._inputs, self._outputs = model.inputs, model.outputs
        self._values = defined_names(model.bundle.proto.graph)
        required = (n for n, type in self._inputs.items() if not isinstance(type, OptionalType))
        self._needed = [name for name in required if name not in model.weights]
        self._unknown_names = count()

    def faults_of_names(self, example: Example) -> Iterator[tuple[int, str]]:
        sides = ("input", example.inputs, self._inputs), ("value", example.expected, self._values)
        for role, statements, known in sides:
            for name, statement in statements.items():
                if name not in known:
                    hint = did_you_mean(name, known) if next(self._unknown_names) < _HINTS else ""
                    yield statement.start, f"the model has no {role} {name!r}{hint}"
        if example.inputs.keys() <= self._inputs.keys():
            for name in self._needed:
                if name not in example.inputs:
                    yield example.start, f"this example does not give the input {name!r}"

    def run(self, outcome: Outcome) -> None:
        example = outcome.example
        given = list(example.inputs.values())
        feeds = self._feeds(given)
        if isinstance(feeds, RunError):
            self._judge_error(outcome, *self._first_fault(given))
            return
        try:
            outcome.values = self._results(list(example.expected or self._outputs), feeds)
        except RunError as error:
            self._judge_error(outcome, error, example.start)
        else:
            self._judge_values(outcome, feeds, outcome.values)

    def _feeds(self, given: list[Statement]) -> _Values | RunError:
        try:
            return checked_feeds({each.name: each.value for each in given}, self._inputs)
        except RunError as error:
            return error

    def _first_fault(self, given: list[Statement]) -> tuple[Any, int]:
        """The error and the offset of the first input that does not go with those above it."""
        sizes = range(len(given))
        size = bisect_left(sizes, True, key=lambda n: isinstance(self._feeds(given[:n]), RunError))
        return self._feeds(given[:size]), given[size - 1].start

    def _results(self, names: list[str], feeds: _Values) -> _Values:
        if not self._settings.on_onnxruntime:
            self._budget.refill()
            return dict(zip(names, self._session().run(names, feeds), strict=True))
        peer, wanted = self._peer(tuple(n for n in names if n not in self._outputs)), set(names)
        return {name: value for name, value in peer(feeds).items() if name in wanted}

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
        if isinstance(error, TripLimitError) and not error.hint:
            found += "\n  A larger --max-trips allows an example more."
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
    return printable(format_value(value, shorten=True))


# Writing what examples gave into their file, as their expectations.


def can_update(outcome: Outcome) -> bool:
    """Whether the example failed only by what it expects."""
    return bool(outcome.problems) and (outcome.values is not None or outcome.error is not None)


def updated(text: str, outcomes: Sequence[Outcome]) -> str:
    """A file's text with new expectations for these examples of it, which come in order."""
    separator = line_ending(text)[-1]
    # With an ending like the others, the last line needs no care of its own.
    missing = "" if text.endswith(separator) else "\r\n" if "\r\n" in text else separator
    lines = (text + missing).split(separator)
    for outcome in reversed(outcomes):
        for old, new in reversed(list(_changes(outcome))):
            _replace(lines, outcome.document, old, new)
    return separator.join(lines).removesuffix(missing)


def _changes(outcome: Outcome) -> Iterator[tuple[Statement | int, list[str]]]:
    """Each statement with those to put in its place, or an offset with those to put below it."""
    example, values = outcome.example, outcome.values
    if values is not None and example.expected:
        for statement in outcome.wrong:
            yield statement, [format_statement(EXPECTED, statement.name, values[statement.name])]
        return
    if values is None:
        new = [format_error(outcome.error or "")]
    else:
        new = [format_statement(EXPECTED, name, value) for name, value in values.items()]
    old = list(example.expected.values()) or list(filter(None, [example.error or example.blank]))
    yield old[0] if old else example.stop, new
    yield from ((statement, []) for statement in old[1:])


def _replace(lines: list[str], document: Document, old: Statement | int, new: list[str]) -> None:
    """Each line starts with a margin that has no `#`, in the file as in the document."""
    stop = old if isinstance(old, int) else old.stop
    last = document.position(stop)[0] - 1
    ending = "\r" if lines[last].endswith("\r") else ""
    mark = lines[last].index("#")
    margin = lines[last][:mark].lstrip("\ufeff")
    if isinstance(old, int):
        lines[last + 1 : last + 1] = [margin + line + ending for line in new]
        return
    length = stop - document.text.index("#", document.text.rfind("\n", 0, stop) + 1)
    rest = lines[last][mark + length :].removesuffix("\r")
    if new and name_in(Comment(new[-1])) is not None:
        new = [*new[:-1], new[-1] + rest]
    elif rest.strip():  # A comment after an error would become a part of its message.
        new = [*new, rest.strip()]
    first = document.position(old.start)[0] - 1
    margins = [lines[first].partition("#")[0], *[margin] * len(new)]
    lines[first : last + 1] = [a + b + ending for a, b in zip(margins, new, strict=False)]
