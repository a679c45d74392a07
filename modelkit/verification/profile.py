"""Measure the error of every value, against a runtime or against another model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto

from modelkit.engine.steps import NodeEvent
from modelkit.errors import RunError
from modelkit.model import Session
from modelkit.ort.process import PeerError, PeerTimeoutError
from modelkit.protos.elements import kind_of
from modelkit.protos.walk import (
    Names,
    bodies,
    copy_of,
    initializers,
    needed_for,
    rename_in_node,
    sorted_nodes,
    used_names,
    value_names,
)
from modelkit.protos.weights import MAX_INLINE_BYTES
from modelkit.verification.case import Case
from modelkit.verification.compare import TOLERANCES, relative_error
from modelkit.verification.inputs import arrays_in
from modelkit.verification.isolate import (
    model_from,
    node_alone,
    values_made,
    values_read,
    varying_values,
)
from modelkit.verification.pairing import CONVERSIONS, pair_values
from modelkit.verification.peers import OtherModel, Results, Runtime
from modelkit.verification.precision import Grid, grids_of, is_one_step_off, quantizes, step_of
from modelkit.verification.report import Amplifier, Cause, Mismatch, ProfileRow
from modelkit.verification.runs import Stepper

# The error of every value, and which of it reaches the outputs.


@dataclass
class Difference:
    """How a value is out of tolerance."""

    mismatch: Mismatch
    cause: Cause
    is_slight: bool = False
    """A few elements are out, while the value as a whole is as exact as its type allows."""


class Profile:
    """Takes each value of the main graph with its counterparts, and keeps only figures.

    If the case has outputs that differ, it also keeps how each value is out of tolerance.
    """

    def __init__(self, case: Case) -> None:
        self._case = case
        self.rows: dict[str, ProfileRow] = {}
        self.built_up: dict[str, Difference] = {}
        self.alone: dict[str, Difference] = {}
        self.counterparts: dict[str, str] = {}
        self.parameters: set[str] = set()
        """Constants whose error counts as their readers' own, since only there does it show how
        much it matters: half precision makes an epsilon thousands of times larger, to no effect."""

    def add(self, event: NodeEvent, name: str, ours: Any, theirs: Any, alone: Any) -> None:
        """`alone` is what the peer makes of our inputs to the node."""
        if self._case.chance(name):
            return
        values = ours, theirs, alone
        grid = self._case.grids.get(name)
        is_levels = grid and _are_numbers(*values) and kind_of(ours.dtype) in "iu"
        real, *others = map(grid.reals, values) if grid and is_levels else values
        errors = [relative_error(real, other) for other in others]
        self.rows[name] = ProfileRow(name, event.node.op_type, *errors)
        if not self._case.outputs:
            return
        for found, other, error in zip(
            (self.built_up, self.alone), (theirs, alone), errors, strict=True
        ):
            if error and (difference := self._judge(event.node, name, ours, other, error)):
                found[name] = difference

    def harmful(self) -> list[str]:
        """The values on a path to an output that differs, on which none is within tolerance."""
        nodes = self._case.model.bundle.proto.graph.node
        agreeing = self.rows.keys() - self.built_up.keys()
        upstream = needed_for(self._case.outputs, nodes, agreeing)[1]
        return [name for name in self.rows if name in upstream and name not in self.parameters]

    def amplifier(self) -> Amplifier | None:
        """The node that adds most error, of that which lasts all the way to an output."""
        nodes = list(sorted_nodes(self._case.model.bundle.proto.graph.node))
        outputs = self._case.outputs or list(self._case.model.outputs)
        final = max((self._error(name, 0.0) for name in outputs), default=0.0)
        lasting = dict.fromkeys(outputs, final)
        # A mean near zero is all error, but adds only what shows in the values that read it.
        shown = dict.fromkeys(outputs, final)
        for node in reversed(nodes):
            for name in node.output:
                lasting[name] = min(lasting.get(name, 0.0), self._error(name, 1.0))
            passed = max((lasting[name] for name in node.output), default=0.0)
            error = max((self._error(name, 1.0) for name in node.output), default=0.0)
            for name in used_names(node):
                lasting[name] = max(lasting.get(name, 0.0), passed)
                shown[name] = max(shown.get(name, 0.0), error)
        carried: dict[str, float] = {}
        found, most = None, 0.0
        for node in nodes:
            before = max((carried.get(name, 0.0) for name in used_names(node)), default=0.0)
            for name in filterfalse(self.parameters.__contains__, node.output):
                error = min(self._error(name, 0.0), shown.get(name, 0.0))
                carried[name] = max(before, min(error, lasting[name]))
                added = min(error - before, lasting[name])
                if added > most and carried[name] > before:
                    found, most = Amplifier.at(node, self.rows[name], before, final), added
        return found

    def _error(self, name: str, unknown: float) -> float:
        """Beyond 100%, one error is as bad as another."""
        return min(self.rows[name].error, 1.0) if name in self.rows else unknown

    def _judge(
        self, node: NodeProto, name: str, ours: Any, theirs: Any, error: float
    ) -> Difference | None:
        case = self._case
        precision = case.precision(name, self.counterparts.get(name))
        found = case.differ(name, ours, theirs, precision)
        if found is None or not isinstance(ours, np.ndarray):
            return Difference(found, "fault") if found else None
        if is_one_step_off(ours, theirs, step_of(node, ours, case.grids)):
            return Difference(found, "rounding")
        coarse = precision._replace(is_quantized=True)
        if quantizes(node) and not case.differ(name, ours, theirs, coarse):
            return Difference(found, "rounding")
        types = (precision.narrowest, ours.dtype.name) if kind_of(ours.dtype) in "fc" else ()
        rtol = max((TOLERANCES[type][0] for type in types if type in TOLERANCES), default=0.0)
        return Difference(found, "fault", error < rtol)


# The profile against a runtime, which runs the main graph a segment at a time.
# A segment holds each node twice: once among the others, and once alone on our values. So one load
# gives both errors, and memory holds one segment's values.

SEGMENT_BYTES = 2**24
_SEGMENT_NODES = 256


def profile_on_runtime(case: Case, runtime: Runtime) -> Profile:
    segments = _Segments(case, runtime)
    case.watch(segments.watch)
    segments.finish()
    if segments.refused:
        case.note(f"{runtime.name} could not run alone: {', '.join(sorted(segments.refused))}")
    return segments.profile


class _Segments:
    def __init__(self, case: Case, runtime: Runtime) -> None:
        graph = case.model.bundle.proto.graph
        self._case, self._runtime = case, runtime
        self.profile = Profile(case)
        self.refused: set[str] = set()
        self._names = Names(value_names(graph))
        self._constants = {tensor.name for tensor in graph.initializer} - case.model.inputs.keys()
        self._constants.update(n.output[0] for n in graph.node if n.op_type == "Constant")
        self._uses = Counter(name for node in graph.node for name in used_names(node))
        self._theirs: Results = {}
        """The runtime's own values, until their last use."""
        self._events: list[NodeEvent] = []
        self._bytes = 0

    def watch(self, event: NodeEvent) -> None:
        if not event.path:
            self._events.append(event)
            weights = [v for k, v in values_read(event).items() if k in self._constants]
            self._bytes += sum(array.nbytes for array in arrays_in([event.outputs, weights]))
            if self._bytes > SEGMENT_BYTES or len(self._events) >= _SEGMENT_NODES:
                self.finish()

    def finish(self) -> None:
        events, self._events, self._bytes = self._events, [], 0
        if events:
            self._measure(events, self._runtime)

    def _measure(self, events: list[NodeEvent], runtime: Runtime) -> None:
        """A segment that is refused is halved, so that only the node to blame goes unmeasured."""
        try:
            results, alone = self._run(events, runtime)
        except PeerTimeoutError:
            raise
        except PeerError:
            if middle := len(events) // 2:
                self._measure(events[:middle], runtime)
                return self._measure(events[middle:], runtime)
            if runtime.unoptimized:
                return self._measure(events, runtime.unoptimized)
            self.refused.add(events[0].node.op_type)
            results, alone = {}, {}
        for event in events:
            for name, value in values_made(event).items():
                if name in results:
                    self.profile.add(event, name, value, results[name], results[alone[name]])
                    self._theirs[name] = results[name]
            for name in used_names(event.node):
                self._uses[name] -= 1
        self._theirs = {name: value for name, value in self._theirs.items() if self._uses[name] > 0}
        return None

    def _run(self, events: list[NodeEvent], runtime: Runtime) -> tuple[Results, dict[str, str]]:
        """The runtime's results, and the name among them of each value as computed alone."""
        nodes, feeds, constants = list[NodeProto](), Results(), Results()
        defined: set[str] = set()
        ours: dict[str, str] = {}
        alone: dict[str, str] = {}
        for event in events:
            if event.node.op_type == "Optional":  # It changes a type, which no value shows.
                continue
            made = {name: self._names.fresh(f"{name} (alone)") for name in values_made(event)}
            among, apart = dict[str, str](), dict(made)
            for name, value in values_read(event).items():
                if name in self._constants and _is_int8(value):
                    # onnxruntime avoids saturation only for weights that no other node reads.
                    for renamed in (among, apart):
                        renamed[name] = self._names.fresh(name)
                        constants[renamed[name]] = value
                    continue
                if name not in self._constants:
                    if name not in ours:
                        ours[name] = self._names.fresh(f"{name} (ours)")
                        feeds[ours[name]] = value
                    apart[name] = ours[name]
                if name not in defined:
                    is_stored = name in self._constants and not _is_cheaper_fed(value)
                    (constants if is_stored else feeds)[name] = self._theirs.get(name, value)
                defined.add(name)
            defined.update(made)
            for renamed in (among, apart):
                nodes.append(node := copy_of(event.node))
                node.name = ""
                rename_in_node(node, renamed)
            alone |= {name: copy for name, copy in made.items() if name in self._case.in_use}
        if not alone:
            return {}, {}
        outputs = [*alone, *alone.values()]
        model = model_from(self._case.model, nodes, outputs, inputs=feeds, constants=constants)
        return runtime.load(model)(feeds), alone


def _is_int8(constant: Any) -> bool:
    return isinstance(constant, np.ndarray) and constant.dtype == np.int8


def _is_cheaper_fed(constant: Any) -> bool:
    """Weights are copied less often as feeds than inside a proto."""
    is_float = isinstance(constant, np.ndarray) and kind_of(constant.dtype) == "f"
    return is_float and constant.nbytes > MAX_INLINE_BYTES


# The profile against another model. The two run side by side, so that only live values are held.
# The other model runs twice: once freely, and once with each of its values replaced by ours as soon
# as the two have been compared, so that its nodes get the same inputs as ours.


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
