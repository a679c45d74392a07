"""The profile against a runtime, which runs the main graph a segment at a time.

A segment holds each node twice: once among the others, and once alone on our values. So one load
gives both errors, and memory holds one segment's values.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
from onnx import GraphProto

from modelkit.engine.watch import NodeEvent
from modelkit.ort.process import PeerError, PeerTimeoutError
from modelkit.protos.elements import Array, kind_of
from modelkit.protos.names import Names, rename_in_node, value_names
from modelkit.protos.walk import used_names
from modelkit.protos.weights import HOLD_ABOVE, store
from modelkit.verification.isolate import loose_input, part_of, values_made, values_read
from modelkit.verification.nonfinite import arrays_in
from modelkit.verification.peers import Results, Runtime
from modelkit.verification.profile import Profile
from modelkit.verification.verdict import Case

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
        graph, feeds, weights = GraphProto(name="segment"), Results(), dict[str, Array]()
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
                        graph.initializer.append(store(value, renamed[name], weights))
                    continue
                if name not in self._constants:
                    if name not in ours:
                        ours[name] = self._names.fresh(f"{name} (ours)")
                        feeds[ours[name]] = value
                    apart[name] = ours[name]
                if name not in defined and name in self._constants and not _is_cheaper_fed(value):
                    graph.initializer.append(store(value, name, weights))
                elif name not in defined:
                    feeds[name] = self._theirs.get(name, value)
                defined.add(name)
            defined.update(made)
            for renamed in (among, apart):
                graph.node.append(event.node)
                graph.node[-1].name = ""
                rename_in_node(graph.node[-1], renamed)
            alone |= {name: copy for name, copy in made.items() if name in self._case.in_use}
        if not alone:
            return {}, {}
        graph.input.extend(loose_input(name, value) for name, value in feeds.items())
        for name in (*alone, *alone.values()):
            graph.output.add(name=name)
        model = part_of(self._case.model, graph, events[0].opsets, weights)
        return runtime.load(model)(feeds), alone


def _is_int8(constant: Any) -> bool:
    return isinstance(constant, np.ndarray) and constant.dtype == np.int8


def _is_cheaper_fed(constant: Any) -> bool:
    """Weights are copied less often as feeds than inside a proto."""
    is_float = isinstance(constant, np.ndarray) and kind_of(constant.dtype) == "f"
    return is_float and constant.nbytes > HOLD_ABOVE
