"""One run of a model beside a peer, and what counts as a difference in it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from onnx import NodeProto

from modelkit.engine.steps import NodeEvent
from modelkit.errors import RunError
from modelkit.model import Model, Session
from modelkit.protos.elements import Array, kind_of
from modelkit.protos.walk import all_nodes
from modelkit.verification.compare import (
    TOLERANCES,
    Chance,
    Comparer,
    Precision,
    Randomness,
    relative_error,
)
from modelkit.verification.inputs import Feeds
from modelkit.verification.isolate import names_in_use
from modelkit.verification.peers import OtherModel, Peer, Results, Runtime
from modelkit.verification.precision import (
    ONE_STEP,
    QUANTIZED,
    Grid,
    Narrowing,
    disturbed_runs,
    grids_of,
    is_one_step_off,
    narrowings,
    quantizes,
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
    allows_noise: bool = False
    """Whether an element may differ by whatever rounding can make of it, however much that is."""
    leeway: Mapping[str, Precision] = field(default_factory=dict)
    """With `allows_noise`, how much less exact than its type each output may be."""
    unsettled: set[str] = field(default_factory=set)
    """The outputs that agree only because of `allows_noise`, which shows nothing."""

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
        elif self.allows_noise:
            precision = self.leeway.get(name, precision)
            if not self.differ(name, ours, theirs, precision):
                return None
            self.unsettled.add(name)
            settled = _settled(ours, theirs, self._disturbed[name]) if self._disturbed else ours
            return self.differ(name, ours, settled, precision)
        elif not self.differ(name, ours, theirs, precision._replace(noise=math.inf)):
            noisy = precision._replace(noise=_NOISE_MARGIN * self._noise(name))
            if not self.differ(name, ours, theirs, noisy):
                self.note(f"'{name}' is so small that its difference is the noise of rounding")
                return None
        elif self._is_slight(ours, theirs, precision) and self._disturbed:
            settled = _settled(ours, theirs, self._disturbed[name])
            if not self.differ(name, ours, settled, precision):
                self.note(f"a few elements of '{name}' are out by no more than rounding's noise")
                return None
        return found

    def _is_slight(self, ours: Any, theirs: Any, precision: Precision) -> bool:
        """Whether a value as a whole is well within the default tolerance."""
        rtol, _ = TOLERANCES.get(precision.narrowest, (0.0, 0.0))
        return self.rtol is None and self.atol is None and relative_error(ours, theirs) < rtol / 2

    @cached_property
    def _disturbed(self) -> dict[str, list[tuple[Any, Any]]]:
        """For each output, pairs of a side's result and what it becomes when rounding differs."""
        pairs: dict[str, list[tuple[Any, Any]]] = {name: [] for name in self.model.outputs}
        try:
            sides = [(self.session, self.feeds, {name: name for name in pairs})]
            if isinstance(peer := self.peer, OtherModel):
                sides.append((peer.session, peer.feeds(self.feeds), peer.outputs))
            for session, feeds, names in sides:
                places = {port.name: i for i, port in enumerate(session.get_outputs())}
                exact = session.run(None, feeds)
                for run, (ours, own) in product(disturbed_runs(session, feeds), names.items()):
                    pairs[ours].append((exact[places[own]], run[places[own]]))
        except RunError:  # Only onnxruntime can run it, or rounding decides whether it runs.
            return {}
        return pairs

    def _noise(self, name: str) -> float:
        gaps = [_gap(*pair) for pair in self._disturbed.get(name, [])]
        if not gaps or any(gap is None for gap in gaps):
            return math.inf
        return max(
            float(gap.max(where=np.isfinite(gap), initial=0)) for gap in gaps if gap is not None
        )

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
        node = None if found.index is None else self._makers.get(found.name)
        if node and is_one_step_off(ours, theirs, step_of(node, ours, self.grids)):
            return found.because(ONE_STEP)
        return found

    @cached_property
    def _makers(self) -> dict[str, NodeProto]:
        return {name: node for node in self.model.bundle.proto.graph.node for name in node.output}


def _are_floats(*values: Any) -> bool:
    return all(isinstance(value, np.ndarray) and kind_of(value.dtype) == "f" for value in values)


def _gap(a: Any, b: Any) -> Array | None:
    """How far apart each two elements are. None for what are no numbers of one shape."""
    if not all(isinstance(x, np.ndarray) and not x.dtype.hasobject for x in (a, b)):
        return None
    if a.shape != b.shape:
        return None
    a, b = a.astype(np.complex128), b.astype(np.complex128)
    with np.errstate(all="ignore"):
        gap = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, gap)


def _settled(ours: Any, theirs: Any, disturbed: list[tuple[Any, Any]]) -> Any:
    """`theirs`, but `ours` wherever rounding moves an element about as far as the two are apart."""
    if any(_outline(a) != _outline(b) for a, b in disturbed):
        return ours  # Rounding decides its shape.
    if isinstance(ours, list) and _outline(ours) == _outline(theirs):
        items = ([(a[i], b[i]) for a, b in disturbed] for i in range(len(ours)))
        return list(map(_settled, ours, theirs, items))
    if isinstance(theirs, np.generic | int | float):
        theirs = np.asarray(theirs, getattr(ours, "dtype", None))
    gap, moves = _gap(ours, theirs), [_gap(*pair) for pair in disturbed]
    if gap is None or ours.dtype != theirs.dtype:
        return theirs
    noise = np.max([move for move in moves if move is not None], axis=0)
    return np.where(gap <= _NOISE_MARGIN * noise, ours, theirs)


def _outline(value: Any) -> Any:
    return list(map(_outline, value)) if isinstance(value, list) else getattr(value, "shape", None)
