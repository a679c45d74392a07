"""What the passes that plan for a whole graph at once have in common."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from modelkit.engine.steps import TripLimitError
from modelkit.errors import BuildError, BuildTypeError, BuildValueError, RunError
from modelkit.graph.draft import Draft
from modelkit.graph.inference import infer_again
from modelkit.model import Model, ModelLike, as_model

LOWEST_OPSET = 7


def flattened(model: ModelLike, action: str) -> Model:
    """A model without functions, since each call may need its own types and sizes."""
    model = as_model(model)
    if model.opsets.get("", LOWEST_OPSET) < LOWEST_OPSET:
        raise BuildValueError(f"{action} needs opset {LOWEST_OPSET} or later; use with_opset first")
    if model.bundle.proto.training_info:
        raise BuildValueError(f"{action} cannot change a model that has training information")
    return model.inline_functions() if model.bundle.proto.functions else model


def listed_feeds(
    inputs: Iterable[Mapping[str, Any]] | Mapping[str, Any],
) -> list[Mapping[str, Any]]:
    is_list = isinstance(inputs, Iterable) and not isinstance(inputs, Mapping)
    listed: list[Any] = list(inputs) if is_list else [inputs]
    if not all(isinstance(feeds, Mapping) for feeds in listed):
        raise BuildTypeError("inputs is a list of feed dicts, from input names to values")
    return listed


def require_no_new_faults(draft: Draft) -> None:
    """End edits that are valid only once they are whole."""
    for node, fault in infer_again(draft).items():
        if node not in draft.edits.inherited:
            raise BuildError(str(fault))


@contextmanager
def running(action: str, hint: str) -> Iterator[None]:
    """Say why a pass runs the model, if that fails, and advise only what the pass takes."""
    try:
        yield
    except RunError as error:
        causes = (error, error.__cause__)
        cause = next((e.summary for e in causes if isinstance(e, TripLimitError)), error)
        raise RunError(
            f"{action} must run the model to check its result, but {cause}\nTo go on, {hint}."
        ) from None
