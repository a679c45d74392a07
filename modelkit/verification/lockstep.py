"""The profile against another model. The two run side by side, so that only live values are held.

The other model runs twice: once freely, and once with each of its values replaced by ours as soon
as the two have been compared, so that its nodes get the same inputs as ours.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto

from modelkit.engine.watch import NodeEvent
from modelkit.errors import RunError
from modelkit.model import Session
from modelkit.protos.elements import kind_of
from modelkit.protos.walk import bodies, initializers
from modelkit.verification.compare import relative_error
from modelkit.verification.isolate import node_alone, values_made, values_read, varying_values
from modelkit.verification.pairing import CONVERSIONS, pair_values
from modelkit.verification.peers import OtherModel, Results
from modelkit.verification.profile import Profile
from modelkit.verification.quantization import Grid, grids_of
from modelkit.verification.report import Mismatch
from modelkit.verification.stepping import Stepper
from modelkit.verification.verdict import Case


def profile_on_model(case: Case, other: OtherModel) -> Profile:
    profile, their_grids = Profile(case), grids_of(other.model)
    pairs = profile.counterparts = pair_values(case, other)
    renamed, feeds = other.inputs | pairs, other.feeds(case.feeds)
    varying = varying_values(case.model)
    if varying >= case.model.outputs.keys():
        profile.parameters = pairs.keys() - varying
    free, forced = (Stepper(other.session, feeds, list(pairs.values())) for _ in range(2))

    def compare(event: NodeEvent, name: str, ours: Any, partner: str) -> None:
        theirs = free.take(partner)
        try:
            alone = forced.take(partner)
        except RunError:  # Its node cannot take what ours was given.
            forced.replace(partner, alone := theirs)
        grids = case.grids.get(name), their_grids.get(partner)
        if all(grids) and grids[0] != grids[1] and np.array_equal(ours, alone):
            grids = None, None  # The levels agree, so a wrong scale is its reader's.
        profile.add(event, name, *_comparable(ours, [theirs, alone], *grids))
        if (found := profile.alone.get(name)) and partner in forced.makers:
            node = forced.makers[partner].node
            reason = _reason(event, node, forced.stored, renamed)
            if reason and (found.cause == "fault" or node.op_type == event.node.op_type):
                found.cause, found.mismatch = "fault", found.mismatch.because(reason)
        if not case.chance(name) and name not in profile.parameters:
            forced.replace(partner, _as_theirs(ours, alone, *grids))

    def watch(event: NodeEvent) -> None:
        for name, value in () if event.path else values_made(event).items():
            if name in pairs:
                compare(event, name, value, pairs[name])

    case.watch(watch)
    return profile


class InnerNodes:
    """The other's nodes in the subgraphs or function that make `outer`. These match by name."""

    def __init__(self, case: Case, other: OtherModel, outer: str) -> None:
        self._other, self._max_trips = other.model, case.max_trips
        graphs = [body for body in bodies(other.model.bundle.proto) if isinstance(body, GraphProto)]
        self._stored = {name for graph in graphs for name in initializers(graph)}
        self._events: dict[object, NodeEvent] = {}
        self._sessions: dict[object, Session] = {}
        self._ours: Results = {}

        def note(event: NodeEvent) -> None:
            if event.path and outer in event.path[0].node.output:
                self._events.setdefault(_place(event), event)

        other.session.run([outer], other.feeds(case.feeds), watch=note)

    def __call__(self, event: NodeEvent) -> Results:
        """What the counterpart of our node makes of our values, if it has one that takes them."""
        self._ours |= values_read(event) | values_made(event)
        if (theirs := self._events.get(place := _place(event))) is None:
            return {}
        try:
            read = values_read(theirs).items()
            feeds = {k: value if k in self._stored else self._ours[k] for k, value in read}
            if place not in self._sessions:
                alone = node_alone(self._other, theirs)
                self._sessions[place] = Session(alone, max_trips=self._max_trips)
            results = self._sessions[place].run(None, feeds)
        except (KeyError, RunError):
            return {}
        return dict(zip(values_made(theirs), results, strict=True))

    def explained(self, event: NodeEvent, found: Mismatch) -> Mismatch:
        theirs = self._events[_place(event)]
        stored = {k: value for k, value in values_read(theirs).items() if k in self._stored}
        same = {name: name for name in self._ours if name not in self._stored}
        return found.because(_reason(event, theirs.node, stored.get, same))


def _reason(
    ours: NodeEvent, theirs: NodeProto, stored: Callable[[str], Any], renamed: Mapping[str, str]
) -> str:
    """What sets two nodes apart, or nothing. `stored` gives their initializer of a name."""
    node = ours.node
    if node.op_type != theirs.op_type:
        converts = {node.op_type, theirs.op_type} & set(CONVERSIONS) - {"Identity"}
        return "" if converts else f"the other model has {theirs.op_type} here"
    operands = list(zip(node.input, ours.inputs, theirs.input, strict=False))
    for name, value, other in operands:
        if (weight := stored(other)) is not None and _is_changed(value, weight):
            return f"the initializer '{other if name in renamed else name}' differs"
    if any(renamed.get(name, other) != other for name, _, other in operands):
        return f"the other model's node reads {', '.join(theirs.input)}"
    both = ((node, theirs), (theirs, node))
    changed = (x.name for a, b in both for x in a.attribute if x not in b.attribute)
    return next((f"the attribute {name} differs" for name in changed), "")


def _is_changed(value: Any, weight: Any) -> bool:
    """Rounding it to a narrower type is no change."""
    if _are_numbers(value, weight):
        narrower = min(value.dtype, weight.dtype, key=lambda dtype: dtype.itemsize)
        with np.errstate(all="ignore"):
            value, weight = value.astype(narrower), weight.astype(narrower)
    return relative_error(value, weight) > 0


def _place(event: NodeEvent) -> tuple[object, ...]:
    """The same in every iteration. A node is known by its first output."""
    nodes = [*(frame.node for frame in event.path[1:]), event.node]
    names = (next(filter(None, node.output), "") for node in nodes)
    return *names, *(frame.attribute for frame in event.path)


def _are_numbers(*values: Any) -> bool:
    return all(isinstance(v, np.ndarray) and kind_of(v.dtype) in "biuf" for v in values)


def _comparable(ours: Any, theirs: list[Any], grid: Grid | None, other: Grid | None) -> list[Any]:
    """Our value and then theirs, as the numbers that they stand for and in one type."""
    values = [ours, *theirs]
    if not _are_numbers(*values) or (grid == other and ours.dtype == theirs[0].dtype):
        return values
    grids = [grid, *(other for _ in theirs)]
    values = [g.reals(value) if g else value for g, value in zip(grids, values, strict=True)]
    is_float = any(kind_of(value.dtype) == "f" for value in values)
    is_long = any(value.dtype == np.float64 for value in values)
    common = (np.float64 if is_long else np.float32) if is_float else np.int64
    return [value.astype(common, copy=False) for value in values]


def _as_theirs(ours: Any, theirs: Any, grid: Grid | None, other: Grid | None) -> Any:
    """Our value in the form that theirs has, or theirs if ours cannot stand in for it."""
    if not _are_numbers(ours, theirs):
        return ours if type(ours) is type(theirs) else theirs
    if ours.shape != theirs.shape:
        return theirs
    with np.errstate(all="ignore"):
        if grid == other and ours.dtype == theirs.dtype:
            return ours
        reals = grid.reals(ours) if grid else ours
        return other.levels(reals, theirs.dtype) if other else reals.astype(theirs.dtype)
