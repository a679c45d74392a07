"""Runs of a model on modelkit's engine, with given or generated inputs."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from modelkit.engine.feeds import checked_feeds
from modelkit.engine.steps import NodeError, TripLimitError, describe_value
from modelkit.engine.watch import NodeEvent
from modelkit.errors import RunError, printable
from modelkit.model import Model, Session
from modelkit.ort.process import PeerError, PeerTimeoutError
from modelkit.protos.types import (
    OptionalType,
    TensorType,
    Type,
    type_of,
)
from modelkit.verification.inputs import Feeds, InputMaker, refuse_undecodable_names
from modelkit.verification.nonfinite import arrays_in, is_finite
from modelkit.verification.peers import RuntimeSession
from modelkit.verification.sizes import size_of, sizes_of

MAX_TRIPS = 100_000
"""The default bound on a Loop, so that an endless one is an error."""

_STARVED = ("Conv", "Pool")


class Trial(NamedTuple):
    feeds: Feeds
    results: dict[str, Any]
    note: str = ""
    seconds: float = 0.0


class RefusedError(NodeError):
    """A model cannot be run on `feeds`."""

    def __init__(self, message: str, feeds: Feeds | None = None, details: str = "") -> None:
        super().__init__(message, details=details)
        self.feeds = feeds or {}


def given_trial(
    model: Model,
    session: Session | RuntimeSession,
    feeds: Mapping[str, Any],
    names: Sequence[str] | None = None,
) -> Trial:
    refuse_undecodable_names(model)
    start = time.perf_counter()
    try:
        results = dict(zip(names or _outputs(model), session.run(names, feeds), strict=True))
    except (NodeError, PeerError) as error:
        raise RefusedError(str(error), checked_feeds(feeds, model.inputs)) from error
    return Trial(checked_feeds(feeds, model.inputs), results, "", time.perf_counter() - start)


def generated_trial(
    model: Model,
    session: Session | RuntimeSession,
    maker: InputMaker,
    number: int,
    names: Sequence[str] | None = None,
) -> Trial:
    """A trial on the first inputs that the model takes. Types do not say what it will refuse."""
    refusal, starved = None, None
    for feeds, change in maker.attempts(number):
        try:
            trial = given_trial(model, session, feeds, names)
        except RefusedError as error:
            if isinstance(error.__cause__, TripLimitError | PeerTimeoutError):
                raise
            refusal = refusal or error
            continue
        if change:
            note = f"the first inputs that were made did not suit the model, so it ran on {change}"
            trial = trial._replace(note=note)
        if not _is_starved(session, trial):
            return trial
        starved = starved or trial
    if starved:
        return starved
    assert refusal
    cause, advice = str(refusal), ""
    if refusal.feeds:
        cause += f"\nThe inputs were generated: {describe_feeds(refusal.feeds)}."
        advice = "\nIf the model needs others, set their dimensions or ranges, or give inputs."
    raise RefusedError(cause, refusal.feeds, advice)


def _is_starved(session: Session | RuntimeSession, trial: Trial) -> bool:
    """Whether a window that did not fit, unknown to inference, has spoilt an output."""
    arrays = arrays_in(trial.results)
    if not isinstance(session, Session) or all(x.size and is_finite(x) for x in arrays):
        return False
    starved = []

    def watch(event: NodeEvent) -> None:
        if event.node.op_type.endswith(_STARVED) and not event.outputs[0].size:
            starved.append(event.node)

    session.run(list(trial.results), trial.feeds, watch=watch)
    return bool(starved)


def describe_feeds(feeds: Feeds) -> str:
    described = (f"{k}: {'empty' if v is None else type_of(v)}" for k, v in feeds.items())
    return printable(", ".join(described))


def false_declarations(model: Model, trial: Trial) -> Iterator[tuple[str, str]]:
    """Each output that is not of the type that the model declares, and how."""
    sizes = sizes_of(trial.feeds, model.inputs)
    for name, declared in model.outputs.items():
        value = trial.results[name]
        if not _fits(value, declared, sizes):
            bound = sizes_of({name: value}, {name: declared}).keys() & sizes.keys()
            given = "".join(f", where {size} is {sizes[size]}" for size in sorted(bound))
            yield name, printable(f"declared as {declared}{given}, but is {describe_value(value)}")


def _outputs(model: Model) -> list[str]:
    return [value.name for value in model.bundle.proto.graph.output]


def _fits(value: Any, declared: Type, sizes: Mapping[str, int]) -> bool:
    """By the check that an input of this type would get, with the inputs' sizes for its names."""
    if isinstance(declared, OptionalType) and value is not None:
        declared = declared.item
    if isinstance(declared, TensorType) and not isinstance(value, np.ndarray):
        return False  # As an input, a list would be converted.
    if isinstance(declared, TensorType) and declared.shape:
        shape = (size_of(s, sizes) if isinstance(s, str) else s for s in declared.shape)
        declared = TensorType(declared.element, tuple(shape))
    try:
        checked_feeds({"": value}, {"": declared})
    except RunError:
        return False
    return True
