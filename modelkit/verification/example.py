"""The example that a reproducer has when it is written as text."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from modelkit.engine.steps import NodeError, TripLimitError
from modelkit.errors import ModelkitError
from modelkit.model import Model, Session, from_bundle
from modelkit.text.comments import Around, ByPath, Comments
from modelkit.text.examples import EXPECTED, GIVEN, spell_error, spell_statement
from modelkit.text.layout import BLANK, Comment

_MAX_TRIPS = 100_000
_REPEATED_UP_TO = 64
"""A default of more elements than this is not written a second time."""


def with_example(model: Model, feeds: Mapping[str, Any]) -> Model:
    """The model, expecting what the engine gives. `feeds` serve the inputs without a default."""

    def find() -> ByPath:
        lines = _lines(model, feeds)
        return {(): Around([], [BLANK, *map(Comment, lines)])} if lines else {}

    return from_bundle(model.bundle, comments=Comments(model.bundle.proto, find))


def _lines(model: Model, feeds: Mapping[str, Any]) -> list[str]:
    given: dict[str, Any] = {}
    for name in model.inputs:
        if name not in model.weights:
            given |= {name: feeds[name]} if name in feeds else {}
        elif model.weights[name].size <= _REPEATED_UP_TO:
            given[name] = model.weights[name]
    try:
        results = Session(model, max_trips=_MAX_TRIPS).run(None, given)
        pairs = zip(model.outputs, results, strict=False)
        expected = [spell_statement(EXPECTED, name, value) for name, value in pairs]
    except ModelkitError as error:
        if not isinstance(error, NodeError) or isinstance(error, TripLimitError):
            return []  # The engine has no opinion.
        expected = [spell_error(str(error))]
    return [*(spell_statement(GIVEN, name, value) for name, value in given.items()), *expected]
