"""Runs of a model on modelkit's engine, with given or generated inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from modelkit.engine.feeds import checked_feeds
from modelkit.engine.steps import NodeError, TripLimitError, describe_value
from modelkit.errors import printable
from modelkit.model import Model, Session
from modelkit.protos.types import (
    MapType,
    OptionalType,
    SequenceType,
    SparseType,
    TensorType,
    Type,
    type_of,
)
from modelkit.verification.inputs import Feeds, InputMaker, refuse_undecodable_names
from modelkit.verification.sizes import size_of, sizes_of

MAX_TRIPS = 100_000
"""The default bound on a Loop, so that an endless one is an error."""


class Trial(NamedTuple):
    feeds: Feeds
    results: dict[str, Any]
    note: str = ""


def given_trial(
    model: Model, session: Session, feeds: Mapping[str, Any], names: Sequence[str] | None = None
) -> Trial:
    refuse_undecodable_names(model)
    results = session.run(names, feeds)
    types = model.inputs
    return Trial(
        checked_feeds(feeds, types), dict(zip(names or _outputs(model), results, strict=True))
    )


def generated_trial(
    model: Model,
    session: Session,
    maker: InputMaker,
    number: int,
    names: Sequence[str] | None = None,
) -> Trial:
    """A trial on the first inputs that the model takes. Types do not say what it will refuse."""
    refusals = []
    for feeds, change in maker.attempts(number):
        try:
            trial = given_trial(model, session, feeds, names)
        except TripLimitError:
            raise
        except NodeError as error:
            refusals.append((feeds, str(error)))
        else:
            note = f"the first inputs that were made did not suit the model, so it ran on {change}"
            return trial._replace(note=note if change else "")
    feeds, cause = refusals[0]
    if feeds:
        cause += f"\nThe inputs were generated: {describe_feeds(feeds)}."
        cause += "\nIf the model needs others, set their dimensions or ranges, or give inputs."
    raise NodeError(cause)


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
    match declared:
        case OptionalType(item):
            return value is None or _fits(value, item, sizes)
        case SequenceType(item):  # Its items may differ in a named dimension.
            return isinstance(value, list) and all(_fits(x, item, {}) for x in value)
        case MapType(_, item):
            return isinstance(value, dict) and all(
                _fits(x, item, {}) for x in value.values() if isinstance(x, np.ndarray)
            )
        case SparseType(dense):
            return _fits(value, dense, sizes)
        case TensorType(element, shape):
            actual = describe_value(value)
            if not isinstance(actual, TensorType) or element not in (0, actual.element):
                return False
            wanted = [size_of(s, sizes) if isinstance(s, str) else s for s in shape or ()]
            return shape is None or (
                len(wanted) == value.ndim
                and all(m in (None, n) for m, n in zip(wanted, value.shape, strict=True))
            )
    return True
