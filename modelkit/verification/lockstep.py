"""Where two models part ways. They run side by side, so that only live values are held."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Hashable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from queue import SimpleQueue

from onnx import GraphProto

from modelkit.engine.watch import NodeEvent, Watch
from modelkit.errors import RunError
from modelkit.model import Model, Session
from modelkit.protos.walk import Body, bodies, initializers
from modelkit.verification.compare import Comparer
from modelkit.verification.isolate import node_alone, values_made, values_read
from modelkit.verification.peers import OtherModel, Results
from modelkit.verification.report import Cause, Culprit, Found, Mismatch
from modelkit.verification.search import Failure

_WatchedRun = Callable[[Watch], object]


def find_difference(failure: Failure, other: OtherModel) -> Culprit | None:
    """The first faulty node, or else the first value that differs. Values match by name."""
    session, feeds = other.session(), other.feeds(failure.feeds)
    outputs = [other.outputs[name] for name in failure.outputs]
    aliases = {theirs: ours for ours, theirs in other.outputs.items()}

    def run_theirs(watch: Watch) -> None:
        session.run(outputs, feeds, watch=watch)

    shared = _places(failure.watch, {}) & _places(run_theirs, aliases)
    stored = _stored_names(other.model)
    computed = {name for body in bodies(other.model.bundle.proto) for name in _made_in(body)}
    waiting: dict[int, tuple[NodeEvent, str]] = {}
    culprit, first_inexact = None, ""

    def counterpart(place: int) -> tuple[NodeEvent, str] | None:
        while place not in waiting and (event := next(events, None)):
            for name in values_made(event):
                if (key := _place(event, name, aliases)) in shared:
                    waiting[key] = event, name
        return waiting.pop(place, None)

    def watch(event: NodeEvent) -> None:
        nonlocal culprit, first_inexact
        for name, value in values_made(event).items():
            place = _place(event, name, {})
            match = counterpart(place) if place in shared else None
            if match is None:
                continue
            theirs, alias = match
            differ = partial(failure.differ, {name: value}, is_nested=bool(event.path))
            found = differ({name: values_made(theirs)[alias]})
            if found is None:
                if not first_inexact and not failure.randomness.of(
                    name, is_nested=bool(event.path)
                ):
                    is_inexact = Comparer(0, 0).compare(name, value, values_made(theirs)[alias])
                    first_inexact = name if is_inexact else ""
                continue
            ours, their_inputs = values_read(event), values_read(theirs)
            # An input that we do not have may hold the earlier drift, and get this node blamed.
            if culprit and not computed.isdisjoint(their_inputs.keys() - ours.keys()):
                continue
            same = {k: v if k in stored else ours.get(k, v) for k, v in their_inputs.items()}
            alone = _run_alone(other, theirs, same)
            cause: Cause = "drift" if alone and not differ({name: alone[alias]}) else "fault"
            if cause == "fault" or culprit is None:
                found = _explained(found, event, theirs, stored)
                culprit = Culprit.at(failure.model, event, name, cause, found)
            if cause == "fault":
                raise Found

    with closing(_events(run_theirs)) as events:
        failure.watch(watch)
    if culprit and culprit.cause == "drift" and first_inexact:
        failure.note(f"the first value to differ at all, within tolerance, is '{first_inexact}'")
    return culprit


def _run_alone(other: OtherModel, event: NodeEvent, feeds: Results) -> Results | None:
    """None if the other's node does not even take our inputs."""
    alone = node_alone(other.model, event)
    try:
        results = Session(alone, max_trips=other.max_trips).run(None, feeds)
    except RunError:
        return None
    return dict(zip(alone.outputs, results, strict=True))


def _explained(found: Mismatch, ours: NodeEvent, theirs: NodeEvent, stored: set[str]) -> Mismatch:
    """The mismatch, with what sets the two nodes apart."""
    a, b = ours.node, theirs.node
    read, their_read = values_read(ours), values_read(theirs)
    weights = [
        name
        for name in read
        if name in stored
        and name in their_read
        and Comparer(0, 0).compare(name, read[name], their_read[name])
    ]
    attributes = [x.name for p, q in ((a, b), (b, a)) for x in p.attribute if x not in q.attribute]
    if a.op_type != b.op_type:
        reason = f"the other model has {b.op_type} here"
    elif weights:
        reason = f"the initializer '{weights[0]}' differs"
    elif a.input != b.input:
        reason = f"the other model's node reads {', '.join(b.input)}"
    elif attributes:
        reason = f"the attribute {attributes[0]} differs"
    else:
        return found
    return replace(found, message=f"{found.message}; {reason}")


def _stored_names(model: Model) -> set[str]:
    graphs = [body for body in bodies(model.bundle.proto) if isinstance(body, GraphProto)]
    return {name for graph in graphs for name in initializers(graph)}


def _made_in(body: Body) -> list[str]:
    return [name for node in body.node for name in node.output]


def _place(event: NodeEvent, name: str, aliases: dict[str, str]) -> int:
    """A number for one value in one trip or call. A frame is known by its node's first output."""
    names = [*(next(filter(None, frame.node.output), "") for frame in event.path), name]
    names[0] = aliases.get(names[0], names[0])
    frames: list[Hashable] = [(frame.attribute, frame.trip) for frame in event.path]
    return hash((*names, *frames))


def _places(run: _WatchedRun, aliases: dict[str, str]) -> set[int]:
    places: set[int] = set()
    run(lambda event: places.update(_place(event, name, aliases) for name in values_made(event)))
    return places


def _events(run: _WatchedRun) -> Generator[NodeEvent]:
    """The events of a run, which waits on a thread until the next is asked for."""
    events: SimpleQueue[NodeEvent | None] = SimpleQueue()
    wanted: SimpleQueue[bool] = SimpleQueue()

    def hand_over(event: NodeEvent) -> None:
        events.put(event)
        if not wanted.get():
            raise Found

    def work() -> None:
        try:
            with suppress(Found):
                run(hand_over)
        finally:
            events.put(None)

    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    try:
        while event := events.get():
            yield event
            wanted.put(True)
    finally:
        wanted.put(False)
        worker.join()
