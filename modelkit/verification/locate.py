"""Where a model and its peer part ways, and why."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from modelkit.engine.steps import NodeEvent
from modelkit.model import Model, parse
from modelkit.ort.process import PeerError
from modelkit.protos.functions import callee_key, function_key
from modelkit.protos.walk import needed_for, subgraphs, used_names
from modelkit.verification.case import Case
from modelkit.verification.isolate import model_from, node_alone, values_made, values_read
from modelkit.verification.peers import OtherModel, Results, Run, Runtime
from modelkit.verification.precision import ONE_STEP, is_one_step_off, step_of
from modelkit.verification.profile import (
    Difference,
    InnerNodes,
    Profile,
    profile_on_model,
    profile_on_runtime,
)
from modelkit.verification.report import Culprit, Found, Mismatch
from modelkit.verification.runs import overflow_in, steps_to

_FEW_FAULTS = 4
"""More are taken for rounded weights, of which the worst is wanted and not the first."""
_LOADED_NODES = 256
_SATURATING = """<ir_version: 8, opset_import: ["" : 13]>
g (uint8[1,2] a, int8[2,1] b) => (int32[1,1] y) { y = MatMulInteger(a, b) }"""
_PRODUCTS = ("MatMul", "Conv", "Gemm", "Attention", "LSTM")


def profile_of(case: Case) -> Profile:
    """It is empty against a function, which has no named values."""
    if isinstance(case.peer, OtherModel):
        return profile_on_model(case, case.peer)
    return profile_on_runtime(case, case.peer) if isinstance(case.peer, Runtime) else Profile(case)


def find_divergence(case: Case, profile: Profile) -> Culprit | None:
    """The first node at fault for the outputs that differ, or else where their error sets in."""
    harmful, amplifier = profile.harmful(), profile.amplifier()
    # A slight difference, or one that dips within tolerance, counts if it adds most of the error.
    suspects = {k for k in harmful if k in profile.alone and not profile.alone[k].is_slight}
    suspects |= {amplifier.row.name} if amplifier else set()
    faults = [k for k, found in profile.alone.items() if k in suspects and found.cause == "fault"]
    if faults:
        worst = max(faults, key=lambda name: min(profile.rows[name].own_error, 1.0))
        name = faults[0] if len(faults) <= _FEW_FAULTS else worst
        name = _changed_parameter(case, profile, name) or name
        return _inner_fault(case, profile, name) or _culprit(case, name, profile.alone[name])
    if not harmful:
        return None
    name, found = harmful[0], profile.built_up[harmful[0]]
    if found.cause == "rounding":
        return _culprit(case, name, found)
    if isinstance(case.peer, OtherModel):
        upstream = needed_for([name], case.model.bundle.proto.graph.node)[1]
        inexact = next(k for k, row in profile.rows.items() if row.error and k in upstream)
        if inexact not in profile.built_up:
            case.note(f"the first value to differ at all, within tolerance, is '{inexact}'")
    return _culprit(case, name, replace(found, cause="drift"))


def find_optimization(case: Case, runtime: Runtime) -> Culprit | None:
    """The node of the main graph at which a difference sets in that only the optimizer makes.

    It is found by cutting the model short and comparing only the values that cross the cut.
    Asking for every value would stop the optimizer from fusing nodes.
    """
    nodes = [step.node for step in steps_to(case.session, case.outputs)]
    last_use = {name: i for i, node in enumerate(nodes) for name in used_names(node)}
    last_use |= dict.fromkeys(case.outputs, len(nodes))
    declared = {value.name: value for value in case.model.bundle.proto.graph.value_info}
    mismatches: dict[int, Mismatch] = {}

    def differs_after(end: int) -> bool:
        made = [(node, name) for node in reversed(nodes[: end + 1]) for name in node.output]
        crossing = {name: node for node, name in made if last_use.get(name, -1) > end}
        ours = dict(zip(crossing, case.session.run(list(crossing), case.feeds), strict=True))
        cut = model_from(case.model, nodes[: end + 1], ours, declared=declared, keeps_header=True)
        theirs = runtime.load(cut)({k: v for k, v in case.feeds.items() if k in cut.inputs})
        for name, value in ours.items():
            if found := case.differ(name, value, theirs[name], case.precision(name)):
                if is_one_step_off(value, theirs[name], step_of(crossing[name], value, case.grids)):
                    found = found.because(ONE_STEP)
                mismatches[end] = found
                return True
        return False

    found = mismatches.get(bisect_left(range(len(nodes)), True, key=differs_after))
    return _culprit(case, found.name, Difference(found, "optimization")) if found else None


def find_maker(case: Case, found: Mismatch) -> Culprit | None:
    """The node that gives an output of the wrong type, though its numbers may be right."""
    is_made = any(found.name in node.output for node in case.model.bundle.proto.graph.node)
    return _culprit(case, found.name, Difference(found, "fault")) if is_made else None


def _changed_parameter(case: Case, profile: Profile, name: str) -> str | None:
    """The first constant that differs, among those that go straight into this value."""
    nodes = case.model.bundle.proto.graph.node
    upstream = needed_for([name], nodes, profile.rows.keys() - profile.parameters - {name})[1]
    return next((k for k in profile.alone if k in upstream and k in profile.parameters), None)


def _culprit(case: Case, name: str, found: Difference) -> Culprit:
    events: list[NodeEvent] = []

    def watch(event: NodeEvent) -> None:
        if not event.path and name in event.node.output:
            events.append(event)

    case.watch(watch, [name])
    return _explained(case, events[0], found)


def _explained(case: Case, event: NodeEvent, found: Difference) -> Culprit:
    mismatch, cause = found.mismatch, found.cause
    if cause == "fault" and (overflow := _overflow(event, mismatch)):
        mismatch, cause = mismatch.because(overflow), "overflow"
    elif cause == "fault" and isinstance(case.peer, Runtime) and _saturates(case.peer, event):
        cause = "saturation"
    return Culprit.at(case.model, event, mismatch.name, cause, mismatch)


def _overflow(event: NodeEvent, found: Mismatch) -> str:
    """On our side, or on that of a peer with a narrower type."""
    ours, theirs = found.ours, found.theirs
    if not (isinstance(ours, float) and isinstance(theirs, float)):
        return ""
    if np.isinf(theirs) and float(np.finfo(np.float16).max) < abs(ours) < np.inf:
        return f"the other side overflows, where this one has {ours:.6g}"
    return overflow_in(event, found.name) if np.isinf(ours) and np.isfinite(theirs) else ""


def _saturates(runtime: Runtime, event: NodeEvent) -> bool:
    """Whether this is a product with large int8 factors, on a runtime that clips sums of two."""
    factors = [x for x in event.inputs[1:] if getattr(x, "dtype", None) == np.int8 and x.ndim > 1]
    is_product = any(word in event.node.op_type for word in _PRODUCTS)
    if not is_product or not any(((x > 64) | (x < -64)).any() for x in factors):
        return False
    feeds = {"a": np.full((1, 2), 255, np.uint8), "b": np.full((2, 1), 127, np.int8)}
    return bool(runtime.load(parse(_SATURATING))(feeds)["y"] != 2 * 255 * 127)


def _inner_fault(case: Case, profile: Profile, outer: str) -> Culprit | None:
    """The first node inside the maker of `outer`, at any depth, that differs when run alone."""
    proto = case.model.bundle.proto
    node = next(node for node in proto.graph.node if outer in node.output)
    if not subgraphs(node) and callee_key(node) not in map(function_key, proto.functions):
        return None
    run_alone: Callable[[NodeEvent], Results]
    if isinstance(case.peer, OtherModel):
        run_alone = InnerNodes(case, case.peer, profile.counterparts[outer])
    else:
        assert isinstance(case.peer, Runtime)
        run_alone = _runner_on(case.peer, case.model)
    precision = case.precision(outer, profile.counterparts.get(outer))
    culprits = []

    def watch(event: NodeEvent) -> None:
        if not event.path or outer not in event.path[0].node.output:
            return
        theirs = run_alone(event)
        for name, value in values_made(event).items():
            if name in theirs and name in case.in_use:
                found = case.differ(name, value, theirs[name], precision, is_nested=True)
                if found and isinstance(run_alone, InnerNodes):
                    found = run_alone.explained(event, found)
                if found:
                    culprits.append(_explained(case, event, Difference(found, "fault")))
                    raise Found

    case.watch(watch, [outer])
    return culprits[0] if culprits else None


def _runner_on(runtime: Runtime, model: Model) -> Callable[[NodeEvent], Results]:
    """Runs a node alone, which stays loaded for the next iteration."""
    loaded: dict[object, Run | None] = {}

    def run_alone(event: NodeEvent) -> Results:
        if event.node.op_type == "Optional":  # It changes a type, which no value shows.
            return {}
        feeds = values_read(event)
        kinds = [(getattr(v, "dtype", None), getattr(v, "ndim", None)) for v in feeds.values()]
        key = event.node.SerializeToString(), *feeds, *kinds
        try:
            if key not in loaded:
                if len(loaded) >= _LOADED_NODES:
                    loaded.clear()
                loaded[key] = None
                loaded[key] = runtime.load(node_alone(model, event))
            run = loaded[key]
            return run(feeds) if run else {}
        except PeerError:
            return {}

    return run_alone
