"""Check that a batch gives what its samples give in the model as it was."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from modelkit.errors import RunError
from modelkit.infer.shapes import tensor_in
from modelkit.model import Model, Session
from modelkit.passes.batch.layouts import Layout, batch_of, samples_of
from modelkit.protos.types import TensorType
from modelkit.verification.compare import relative_error
from modelkit.verification.inputs import Feeds, InputMaker
from modelkit.verification.sizes import UNNAMED, sizes_of
from modelkit.verification.trials import MAX_TRIPS, generated_trial

SAMPLES = 3
_ATTEMPTS = 8


def old_batches(model: Model, batch: int) -> list[Feeds]:
    """Generated feeds of one shape, with more samples among them than one batch has."""
    session, types = Session(model, max_trips=MAX_TRIPS), model.inputs
    found = [generated_trial(model, session, InputMaker(model), 0).feeds]
    sizes = sizes_of(found[0], types)
    for name, value in found[0].items():
        if isinstance(type := types[name], TensorType):
            pairs = zip(type.shape or (), np.shape(value), strict=False)
            sizes.update((UNNAMED, size) for declared, size in pairs if declared is None)
    for seed in range(1, _ATTEMPTS):
        if len(found) > 1 and len(found) * batch >= SAMPLES:
            break
        feeds = generated_trial(model, session, InputMaker(model, sizes, seed=seed), 0).feeds
        if all(np.shape(feeds[n]) == np.shape(found[0][n]) for n in feeds if tensor_in(types[n])):
            found.append(feeds)
    return found


class Comparison:
    """Runs the old model on its batches, and a new one on other selections of their samples."""

    def __init__(
        self,
        old: Model,
        batches: Sequence[Mapping[str, Any]],
        inputs: Mapping[str, Layout],
        batch: int,
        tolerance: float | None,
    ) -> None:
        """Without a `tolerance`, as for a model that draws numbers, only shapes are compared."""
        self._old, self._inputs, self._batch = Session(old, max_trips=MAX_TRIPS), inputs, batch
        self._tolerance = tolerance
        self._batches = [{**batches[0], **{n: feeds[n] for n in inputs}} for feeds in batches]

    def fault(self, new: Model, values: Mapping[str, Layout | None]) -> tuple[str, str] | None:
        """The first of these values that is wrong, and how. It has no name if the run fails."""
        session, names = Session(new, max_trips=MAX_TRIPS), list(values)
        results = [self._old.run(names, feeds) for feeds in self._batches]
        last = len(self._batches) * self._batch - 1
        # Backwards, so that each sample has another place and other neighbours than it had.
        many = [(last - i) % (last + 1) for i in range(SAMPLES + (self._batch == SAMPLES))]
        for picks in (many, [last]):
            feeds = dict(self._batches[0])
            for name, layout in self._inputs.items():
                feeds[name] = self._picked([old[name] for old in self._batches], layout, picks)
            try:
                found = session.run(names, feeds)
            except RunError as error:
                return "", f"a batch of {len(picks)} fails: {error}"
            for name, value, *olds in zip(names, found, *results, strict=True):
                if problem := self._difference(value, olds, values[name], picks):
                    return name, f"in a batch of {len(picks)}, {problem}"
        return None

    def _picked(self, arrays: Sequence[Any], layout: Layout, picks: Sequence[int]) -> Any:
        samples = [sample for array in arrays for sample in samples_of(array, layout, self._batch)]
        return batch_of([samples[pick] for pick in picks], layout)

    def _difference(
        self, value: Any, olds: Sequence[Any], layout: Layout | None, picks: Sequence[int]
    ) -> str | None:
        if isinstance(value, list) and layout:
            items = zip(value, *olds, strict=False)
            problems = (self._difference(item, parts, layout, picks) for item, *parts in items)
            return next(filter(None, problems), None)
        if not isinstance(value, np.ndarray):
            return None
        is_ragged = layout and layout.axis >= 0 and olds[0].shape[layout.axis] % self._batch
        if is_ragged or len({old.shape for old in olds}) > 1:
            return "its shape depends on the sample"
        wanted = self._picked(olds, layout, picks) if layout else olds[0]
        if value.shape != wanted.shape:
            return f"it has the shape {list(value.shape)} in place of {list(wanted.shape)}"
        if self._tolerance is None:
            return None
        if value.dtype.hasobject:
            return None if np.array_equal(value, wanted) else "it has other strings"
        error = relative_error(value, wanted)
        return None if error <= self._tolerance else f"it has a relative error of {error:.2g}"
