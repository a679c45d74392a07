"""Run a match before and after its rule, and raise if the results differ."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx import TensorProto

from modelkit.errors import ModelkitError, RunError, summary_of
from modelkit.graph.evaluate import is_constant
from modelkit.graph.nodes import Node, Slot
from modelkit.graph.queries import element_of, node_is_random, producer, shape_of
from modelkit.graph.to_model import submodel
from modelkit.infer.facts import is_complete, names_of
from modelkit.model import Model, Session, from_bundle
from modelkit.protos.elements import DTYPES, Array, kind_of
from modelkit.protos.types import TensorType
from modelkit.verification.compare import TOLERANCES, Comparer
from modelkit.verification.inputs import UNNAMED, Feeds, InputMaker
from modelkit.verification.report import CannotRunError, Mismatch, Report
from modelkit.verification.runs import MAX_TRIPS, generated_trial

_SCALES = (30.0, 1e3, 1e8)
_FEW = 64  # Fewer elements than this do not show every sign in one draw.
_SIZES_VARIED = 4
_ADVICE = "If that is meant, give the rule exact=False."


class _Excerpt(NamedTuple):
    """The nodes that compute some values from others."""

    nodes: list[Node]
    sources: list[Slot]
    ends: Sequence[Slot]


class Checker:
    """Remembers the matches that have passed, since those of a model's layers are often alike."""

    def __init__(self) -> None:
        self._passed: set[Hashable] = set()

    def check(
        self, what: str, given: Collection[Slot], before: Sequence[Slot], after: Sequence[Slot]
    ) -> None:
        """`given` are the values that the match starts from, and `what` names the rule and node."""
        free = {slot for slot in given if not is_constant(slot) and slot.fact.values is None}
        sides = [_excerpt(ends, free) for ends in (before, after)]
        key = _outline(sides)
        if key in self._passed:
            return
        try:
            _Comparison(what, sides).run()
        except CannotRunError as error:
            # The types alone may not say which values the nodes take. What feeds them does.
            whole = [_excerpt(ends, None) for ends in (before, after)]
            if len(whole[0].nodes) == len(sides[0].nodes):
                raise
            try:
                _Comparison(what, whole).run()
            except CannotRunError:
                raise error from None
        self._passed.add(key)


class _Comparison:
    def __init__(self, what: str, sides: list[_Excerpt]) -> None:
        sources = list(dict.fromkeys(slot for side in sides for slot in side.sources))
        self._what, self._name = what, sides[0].ends[0].name
        self._models = [_as_model(side, sources) for side in sides]
        self._report = Report("the rule's replacement", self._models[0])
        self._sizes_by_data = any(map(_is_sized_by_data, sides[0].nodes))
        nodes = (node for side in sides for node in side.nodes)
        self._is_random = any(map(node_is_random, nodes))
        elements = {element_of(slot) for node in sides[0].nodes for slot in node.reads()}
        self._dtypes = [DTYPES[element].name for element in elements if element in DTYPES]

    def run(self) -> None:
        if self._is_random:
            raise self._cannot_run("it draws random numbers")
        try:
            self._before, self._after = (Session(m, max_trips=MAX_TRIPS) for m in self._models)
        except RunError as error:
            raise self._cannot_run(error) from None
        refusal: ModelkitError | None = None
        for dims in _size_choices(self._models[0]):
            try:
                maker = InputMaker(self._models[0], dims)
                feeds = generated_trial(self._models[0], self._before, maker, 0).feeds
            except ModelkitError as error:
                refusal = refusal or error
                continue
            is_first = not self._report.trials
            self._compare(feeds)
            for varied in _variations(feeds, not self._sizes_by_data) if is_first else ():
                self._compare(varied)
        if not self._report.trials:
            raise self._cannot_run(refusal)

    def _compare(self, feeds: Feeds) -> None:
        report = self._report
        try:
            expected = self._before.run(None, feeds)
        except RunError:
            return  # The model takes no such values.
        report.trials += 1
        report.inputs = feeds
        try:
            results = self._after.run(None, feeds)
        except RunError as error:
            why = f"{self._what} gives nodes that fail{_example(feeds, None, ())}: {error}"
            raise report.failed(why) from None
        is_zero = not any(np.any(data) for data in feeds.values() if isinstance(data, np.ndarray))
        for position, (old, new) in enumerate(zip(expected, results, strict=True)):
            # An epsilon shows only where it is all that there is.
            comparer = self._comparer(old, floor=0 if is_zero else 1)
            if comparer.compare(self._name, old, new):
                settled = self._without_rounding(feeds, position, old, new)
                if mismatch := comparer.compare(self._name, old, settled):
                    report.mismatches = [mismatch]
                    raise report.failed(self._explain(feeds, mismatch, old))

    def _comparer(self, old: Any, floor: float) -> Comparer:
        """One whose absolute tolerance follows the size of the result, from `floor` up."""
        if not _is_float(old) or old.dtype.name not in TOLERANCES:
            return Comparer()
        rtol, atol = max(TOLERANCES.get(name, (0, 0)) for name in (old.dtype.name, *self._dtypes))
        sizes = np.abs(old.astype(float))
        sizes = sizes[np.isfinite(sizes)]
        return Comparer(rtol, atol * max(floor, np.quantile(sizes, 0.75) if sizes.size else 0))

    def _without_rounding(self, feeds: Feeds, position: int, old: Any, new: Any) -> Any:
        """`new`, but `old` wherever that moves as much when the inputs are rounded otherwise."""
        if not _is_float(old) or not _is_float(new) or old.shape != new.shape:
            return new
        random, noise = np.random.default_rng(0), np.zeros(old.shape)

        def nudged(data: Array) -> Array:
            steps = random.choice([-2.0, 2.0], data.shape) * float(ml_dtypes.finfo(data.dtype).eps)
            return np.asarray(data * (1 + steps)).astype(data.dtype)

        with np.errstate(all="ignore"):
            for _ in range(4):
                near = {name: nudged(x) if _is_float(x) else x for name, x in feeds.items()}
                try:
                    moved = self._before.run(None, near)[position].reshape(old.shape)
                except (RunError, ValueError):
                    return new
                noise = np.fmax(noise, np.abs(moved.astype(float) - old.astype(float)))
            is_near = np.abs(new.astype(float) - old.astype(float)) <= 8 * noise
        return np.where(is_near & np.isfinite(noise), old, new).astype(new.dtype)

    def _explain(self, feeds: Feeds, mismatch: Mismatch, old: Any) -> str:
        example = _example(feeds, mismatch.index, getattr(old, "shape", ()))
        return f"{self._what} changes the result{example}. {_ADVICE}\nBefore against after:"

    def _cannot_run(self, error: object) -> Exception:
        cause = summary_of(error)
        why = (
            f"{self._what} cannot be checked; exact=False applies it unchecked. The cause: {cause}"
        )
        return self._report.failed(why, CannotRunError)


def _excerpt(ends: Sequence[Slot], free: Collection[Slot] | None) -> _Excerpt:
    """It goes back to the free values, and to those that only a shape is taken from."""
    nodes: dict[Node, None] = {}
    sources: dict[Slot, None] = {}
    pending: list[tuple[Slot, bool]] = [(slot, False) for slot in reversed(ends)]
    measured: list[Slot] = []
    while pending:
        slot, is_ready = pending.pop()
        if slot.node is None or (free is not None and slot in free):
            sources[slot] = None
        elif is_ready:
            nodes[slot.node] = None
        elif slot.node not in nodes:
            pending.append((slot, True))
            if free is not None and producer(slot, "Shape", "Size"):
                measured += slot.node.reads()
            else:
                pending += ((read, False) for read in reversed(slot.node.reads()))
    sources |= dict.fromkeys(slot for slot in measured if slot.node not in nodes)
    return _Excerpt(list(nodes), list(sources), ends)


def _as_model(side: _Excerpt, sources: list[Slot]) -> Model:
    draft = side.ends[0].block.draft
    inputs = [s for s in sources if s.node not in side.nodes and not draft.is_constant(s)]
    bundle = submodel(draft, side.nodes, inputs, side.ends)
    for slot, value in zip(inputs, bundle.proto.graph.input, strict=True):
        if not is_complete(slot.fact.type):
            value.type.CopyFrom(TensorType(TensorProto.FLOAT, shape_of(slot)).proto)
    return from_bundle(bundle)


def _outline(sides: list[_Excerpt]) -> Hashable:
    """All that a check depends on."""
    places: dict[Slot | None, int] = {None: 0}

    def numbered(slots: Sequence[Slot | None]) -> tuple[int, ...]:
        return tuple(places.setdefault(slot, len(places)) for slot in slots)

    def spelt(slot: Slot) -> Hashable:
        data = slot.tensor.SerializeToString() if slot.tensor is not None else None
        return numbered([slot]), slot.fact.type, is_constant(slot), data

    parts: list[Hashable] = []
    for side in sides:
        parts += map(spelt, side.sources)
        for node in side.nodes:
            parts += (node.key, *node.attributes, *node.bodies)
            parts += (numbered(node.inputs), numbered(node.outputs))
        parts.append(numbered(side.ends))
    return sides[0].ends[0].block.draft.opset, *parts


def _is_sized_by_data(node: Node) -> bool:
    positions = node.traits.sized_by
    slots = [slot for i in positions for slot in node.inputs[i : i + 1] if slot]
    return any(slot.fact.values is None and not is_constant(slot) for slot in slots)


def _size_choices(model: Model) -> Iterator[dict[str, int]]:
    """Sizes that all differ, that are all equal, and each as 1, which broadcasts."""
    names = sorted({name for type in model.inputs.values() for name in names_of(type)})
    equal = dict.fromkeys([*names, UNNAMED], 3)
    yield {}
    if len(names) > 1:
        yield equal
    for name in names[:_SIZES_VARIED]:
        yield equal | {name: 1}


def _variations(feeds: Feeds, may_be_large: bool) -> Iterator[Feeds]:
    """Feeds of the same shapes with zeros, other signs and large values.

    Floats and integers take turns, since the nodes may refuse integers that are indices.
    """
    random = np.random.default_rng(0)
    arrays = {name: data for name, data in feeds.items() if isinstance(data, np.ndarray)}
    is_small = any(data.size < _FEW for data in arrays.values())
    for kinds in ("f", "iub"):
        own = {name: data for name, data in arrays.items() if kind_of(data.dtype) in kinds}
        if not own:
            continue
        yield feeds | {name: np.zeros_like(data) for name, data in own.items()}
        for name in own if len(own) > 1 else ():
            yield feeds | {name: np.zeros_like(own[name])}
        for scale in (1.0, *_SCALES) if may_be_large else (1.0,):
            for _ in range(2 if is_small else 1):
                drawn = {name: random.standard_normal(data.shape) for name, data in own.items()}
                for sign in (1, -1) if is_small else (1,):
                    yield feeds | {k: _scaled(sign * drawn[k], scale, own[k].dtype) for k in own}


def _scaled(values: Any, scale: float, dtype: np.dtype[Any]) -> Array:
    if kind_of(dtype) == "b":
        return np.asarray(values > 0)
    if kind_of(dtype) == "f":  # The square of a large value stays finite.
        scale = min(scale, float(ml_dtypes.finfo(dtype).max) ** 0.5 / 16)
        return np.asarray(values * scale).astype(dtype)
    limits = ml_dtypes.iinfo(dtype)
    # The largest scale takes integers to where they overflow.
    values = values * (limits.max / 2 if scale == _SCALES[-1] else 4 * scale)
    values = np.abs(values) if limits.min == 0 else values
    return np.asarray(np.clip(values, 0.99 * limits.min, 0.99 * limits.max)).astype(dtype)


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and kind_of(value.dtype) == "f"


def _example(feeds: Feeds, index: tuple[int, ...] | None, shape: tuple[int, ...]) -> str:
    """The inputs: the element at the place that differs, of each that has the result's shape."""

    def spelt(name: str, data: Any) -> str:
        if index is not None and getattr(data, "shape", None) == shape:
            return f"{name}{list(index) if index else ''} = {data[index]!s}"
        with np.printoptions(threshold=8, edgeitems=2):
            return f"{name} = {' '.join(str(data).split())}"

    return f" where {', '.join(spelt(*feed) for feed in feeds.items())}" if feeds else ""
