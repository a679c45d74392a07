"""One run of a model beside a peer, and what counts as a difference in it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from modelkit.engine.steps import NodeEvent
from modelkit.errors import RunError
from modelkit.model import Model, Session
from modelkit.protos.elements import kind_of
from modelkit.protos.walk import all_nodes
from modelkit.verification.compare import (
    TOLERANCES,
    Chance,
    Comparer,
    Precision,
    Randomness,
)
from modelkit.verification.inputs import Feeds
from modelkit.verification.isolate import names_in_use
from modelkit.verification.peers import OtherModel, Peer, Results, Runtime
from modelkit.verification.precision import (
    ONE_STEP,
    QUANTIZED,
    Grid,
    Narrowing,
    grids_of,
    is_one_step_off,
    narrowings,
    quantizes,
    rounding_noise,
    step_of,
)
from modelkit.verification.report import Found, Mismatch

_NOISE_MARGIN = 3


@dataclass
class Case:
    """A model, a peer and one set of feeds. What is slow to find out waits until it decides."""

    model: Model
    peer: Peer
    feeds: Feeds
    rtol: float | None
    atol: float | None
    max_trips: int | None
    note: Callable[[str], None]
    randomness: Randomness | None = None
    """None when both sides draw alike."""
    outputs: list[str] = field(default_factory=list)
    """Those that differ, once that is known."""

    @cached_property
    def session(self) -> Session:
        return Session(self.model, max_trips=self.max_trips)

    @cached_property
    def grids(self) -> dict[str, Grid]:
        return grids_of(self.model)

    @cached_property
    def in_use(self) -> set[str]:
        return names_in_use(self.model)

    @cached_property
    def _narrowings(self) -> tuple[dict[str, Narrowing], dict[str, Narrowing]]:
        ours = narrowings(self.model)
        if isinstance(self.peer, OtherModel):
            return ours, narrowings(self.peer.model)
        return ours, ours

    @cached_property
    def _quantizes_alike(self) -> bool:
        if not isinstance(self.peer, OtherModel):
            return isinstance(self.peer, Runtime)
        ours, theirs = (
            Counter(node.op_type for node in all_nodes(model.bundle.proto) if quantizes(node))
            for model in (self.model, self.peer.model)
        )
        return ours == theirs

    def watch(self, watcher: Callable[[NodeEvent], object], names: Iterable[str] = ()) -> None:
        """Run the nodes that lead to these values, or to all outputs, or until `Found`."""
        with suppress(Found):
            self.session.run(list(names), self.feeds, watch=watcher)

    def chance(self, name: str, *, is_nested: bool = False) -> Chance:
        return self.randomness.of(name, is_nested=is_nested) if self.randomness else Chance.NONE

    def narrow_types(self) -> set[str]:
        """All that are in either model."""
        sides = self._narrowings
        return {
            name for side in sides for both in set(side.values()) for name in set().union(*both)
        }

    def precision(self, name: str, counterpart: str | None = None) -> Precision:
        """Of a value of the main graph. Where both sides quantize alike, they should agree."""
        ours, theirs = self._narrowing(name, counterpart)
        types = ours.computed | theirs.computed | (ours.stored ^ theirs.stored)
        narrowest = max(types - {QUANTIZED}, key=TOLERANCES.__getitem__, default="")
        is_alike = QUANTIZED in ours.computed & theirs.computed and self._quantizes_alike
        return Precision(narrowest, QUANTIZED in types and not is_alike)

    def differ(
        self, name: str, ours: Any, theirs: Any, precision: Precision, *, is_nested: bool = False
    ) -> Mismatch | None:
        chance = self.chance(name, is_nested=is_nested)
        return Comparer(self.rtol, self.atol).compare(name, ours, theirs, chance, precision)

    def mismatches(self, ours: Results, theirs: Results, tally: Comparer) -> list[Mismatch]:
        """How the outputs differ. `tally` counts what is compared."""
        found = []
        for name in ours:
            a, b = self._in_one_type(name, ours[name], theirs[name])
            is_same = not tally.compare(name, a, b, self.chance(name))
            if not is_same and (mismatch := self._mismatch(name, a, b, self.precision(name))):
                found.append(self._with_steps(mismatch, a, b))
        return found

    def could_be_rounding(self, name: str, ours: Any, theirs: Any) -> bool:
        """Whether an output that both sides quantize is no further off than steps would put it."""
        if QUANTIZED not in self._narrowing(name)[0].computed:
            return False
        precision = self.precision(name)._replace(is_quantized=True)
        return not self.differ(name, *self._in_one_type(name, ours, theirs), precision)

    def _narrowing(self, name: str, counterpart: str | None = None) -> tuple[Narrowing, Narrowing]:
        if counterpart is None and isinstance(self.peer, OtherModel):
            counterpart = self.peer.outputs.get(name)
        ours, theirs = self._narrowings
        return ours.get(name, Narrowing()), theirs.get(counterpart or name, Narrowing())

    def _mismatch(self, name: str, ours: Any, theirs: Any, precision: Precision) -> Mismatch | None:
        found = self.differ(name, ours, theirs, precision)
        if found is None:
            way = "quantization" if precision.is_quantized else precision.narrowest
            self.note(f"'{name}' comes through {way}, and was compared at that precision")
        elif not self.differ(name, ours, theirs, precision._replace(noise=math.inf)):
            noisy = precision._replace(noise=_NOISE_MARGIN * self._noise(name))
            if not self.differ(name, ours, theirs, noisy):
                self.note(f"'{name}' is so small that its difference is the noise of rounding")
                return None
        return found

    def _noise(self, name: str) -> float:
        try:
            noise = rounding_noise(self.session, self.feeds, name)
            if isinstance(peer := self.peer, OtherModel):
                feeds = peer.feeds(self.feeds)
                noise += rounding_noise(peer.session, feeds, peer.outputs[name])
        except RunError:  # Only onnxruntime can run it.
            return math.inf
        return noise

    def _in_one_type(self, name: str, ours: Any, theirs: Any) -> tuple[Any, Any]:
        """Another version of a model may give its outputs in half precision."""
        if not isinstance(self.peer, OtherModel) or not _are_floats(ours, theirs):
            return ours, theirs
        widths = ours.itemsize, theirs.itemsize
        if ours.dtype == theirs.dtype or (min(widths) > 2 and not self.peer.conversions):
            return ours, theirs
        self.note(f"'{name}' is {ours.dtype} against {theirs.dtype}, and was compared by value")
        wide = np.float64 if max(widths) > 4 else np.float32
        return ours.astype(wide), theirs.astype(wide)

    def _with_steps(self, found: Mismatch, ours: Any, theirs: Any) -> Mismatch:
        for node in self.model.bundle.proto.graph.node:
            is_maker = found.index is not None and found.name in node.output
            if is_maker and is_one_step_off(ours, theirs, step_of(node, ours, self.grids)):
                return found.because(ONE_STEP)
        return found


def _are_floats(*values: Any) -> bool:
    return all(isinstance(value, np.ndarray) and kind_of(value.dtype) == "f" for value in values)
