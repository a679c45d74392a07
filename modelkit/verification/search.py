"""Where a model and another runtime part ways."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from onnx import NodeProto

from modelkit.engine.watch import NodeEvent
from modelkit.model import Model, Session, from_bundle
from modelkit.protos.walk import copy_of, used_names
from modelkit.protos.weights import Bundle
from modelkit.verification.compare import Comparer
from modelkit.verification.inputs import Feeds
from modelkit.verification.isolate import node_alone, values_made, values_read
from modelkit.verification.peers import Results, Run, Runtime
from modelkit.verification.process import PeerError
from modelkit.verification.randomness import Randomness
from modelkit.verification.report import Cause, Culprit, Found, Mismatch

_LOADED_NODES = 256


class Failure(NamedTuple):
    """A run whose `outputs` differ from a peer's."""

    model: Model
    session: Session
    feeds: Feeds
    outputs: list[str]
    comparer: Comparer
    randomness: Randomness
    note: Callable[[str], None]
    in_use: set[str]

    def watch(self, watcher: Callable[[NodeEvent], object]) -> None:
        """Run again the nodes that lead to those outputs, until the watcher raises `Found`."""
        with suppress(Found):
            self.session.run(self.outputs, self.feeds, watch=watcher)

    def differ(self, ours: Results, theirs: Results, is_nested: bool = False) -> Mismatch | None:
        """The first difference among the values that both sides have."""
        for name, value in ours.items():
            if name in theirs and name in self.in_use:
                chance = self.randomness.of(name, is_nested=is_nested)
                if found := self.comparer.compare(name, value, theirs[name], chance):
                    return found
        return None


def find_fault(failure: Failure, runtime: Runtime) -> Culprit | None:
    """The first node, at any depth, that the runtime computes differently from the same inputs."""
    culprit = None
    loaded: dict[object, Run | None] = {}
    refused: set[str] = set()

    def run_alone(event: NodeEvent) -> Results:
        if event.node.op_type == "Optional":  # It changes a type, which no value shows.
            return {}
        feeds = values_read(event)
        kinds = [(getattr(v, "dtype", None), getattr(v, "ndim", None)) for v in feeds.values()]
        key = event.node.SerializeToString(), *feeds, *kinds
        try:
            if key not in loaded:
                if len(loaded) >= _LOADED_NODES or not event.path:  # Only bodies run again.
                    loaded.clear()
                loaded[key] = None
                loaded[key] = runtime.load(node_alone(failure.model, event))
            run = loaded[key]
            return run(feeds) if run else {}
        except PeerError:
            refused.add(event.node.op_type)
            return {}

    def watch(event: NodeEvent) -> None:
        nonlocal culprit
        if found := failure.differ(values_made(event), run_alone(event), bool(event.path)):
            culprit = Culprit.at(failure.model, event, found.name, "fault", found)
            raise Found

    failure.watch(watch)
    if refused:
        failure.note(f"{runtime.name} could not run alone: {', '.join(sorted(refused))}")
    return culprit


def find_onset(failure: Failure, runtime: Runtime, cause: Cause) -> Culprit | None:
    """The node of the main graph at which a difference sets in, when no node differs alone.

    It is found by cutting the model short and comparing only the values that cross the cut.
    Asking for every value would cost memory, and would stop the optimizer from fusing nodes.
    """
    nodes: list[NodeProto] = []
    failure.watch(lambda event: nodes.extend([] if event.path else [event.node]))
    last_use = {name: i for i, node in enumerate(nodes) for name in used_names(node)}
    last_use |= dict.fromkeys(failure.outputs, len(nodes))
    mismatches: dict[int, Mismatch | None] = {}

    def differs_after(end: int) -> bool:
        made = (name for node in reversed(nodes[: end + 1]) for name in node.output)
        crossing = [name for name in made if last_use.get(name, -1) > end]
        ours = dict(zip(crossing, failure.session.run(crossing, failure.feeds), strict=True))
        theirs = runtime.load(_cut(failure.model, nodes[: end + 1], ours))(failure.feeds)
        mismatches[end] = failure.differ(ours, theirs)
        return mismatches[end] is not None

    found = mismatches.get(bisect_left(range(len(nodes)), True, key=differs_after))
    culprits = []

    def watch(event: NodeEvent) -> None:
        if found and not event.path and found.name in event.node.output:
            culprits.append(Culprit.at(failure.model, event, found.name, cause, found))
            raise Found

    failure.watch(watch)
    return culprits[0] if culprits else None


def _cut(model: Model, nodes: list[NodeProto], outputs: Results) -> Model:
    proto = copy_of(model.bundle.proto)
    for field in ("node", "output"):
        proto.graph.ClearField(field)
    proto.graph.node.extend(nodes)
    for name in outputs:
        proto.graph.output.add(name=name)
    return from_bundle(Bundle(proto, model.bundle.weights))
