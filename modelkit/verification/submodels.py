"""Smaller models cut from one, and the search for the smallest that still fails a test."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, ValueInfoProto

from modelkit.engine.steps import NodeEvent
from modelkit.errors import ModelkitError
from modelkit.graph import edit
from modelkit.graph.read import keep_unused
from modelkit.graph.to_model import Written, keep_imports
from modelkit.infer.check import find_problems, infer_facts
from modelkit.model import Model, Session, as_written, from_bundle, open_graph
from modelkit.protos.elements import DTYPES, Array
from modelkit.protos.types import UNKNOWN, TensorType, Type, from_proto, type_of
from modelkit.protos.versions import canonical_domain
from modelkit.protos.walk import (
    all_nodes,
    captured_names,
    copy_of,
    initializers,
    producers,
    subgraphs,
    used_names,
    value_names,
)
from modelkit.protos.weights import MAX_RANK, read, store, to_bundle
from modelkit.verification.inputs import MAX_ELEMENTS
from modelkit.verification.isolate import (
    add_input,
    model_from,
    names_in_use,
    values_made,
    values_read,
    varying_values,
    with_example,
)

# Smaller models, cut from one that has its inputs as defaults.

_MAX_TRIPS = 10_000


def with_defaults(model: Model, feeds: Mapping[str, Any]) -> Model:
    """The whole model with these feeds as its defaults. What is unused stays, as it may fail."""
    proto, weights = copy_of(model.bundle.proto), dict(model.bundle.weights)
    graph, inputs = proto.graph, model.inputs
    fed = {name: value for name, value in feeds.items() if value is not None}
    whole = model.bundle.proto.graph
    del graph.input[:], graph.initializer[:]
    graph.initializer.extend(tensor for tensor in whole.initializer if tensor.name not in fed)
    graph.input.extend(v for v in whole.input if v.name in inputs and v.name not in fed)
    for name, value in fed.items():
        add_input(graph, name, value, weights)
        if isinstance(inputs[name], TensorType):
            graph.input[-1].type.CopyFrom(inputs[name].proto)
    proto.ir_version = max(4, proto.ir_version)  # Before that, there were no defaults.
    return from_bundle(to_bundle(proto, weights))


def outputs_of(model: Model) -> dict[str, Any] | None:
    """None if the engine cannot run it."""
    try:
        results = Session(model, max_trips=_MAX_TRIPS).run(None, {})
    except ModelkitError:
        return None
    return dict(
        zip((value.name for value in model.bundle.proto.graph.output), results, strict=True)
    )


class Recording:
    """A model and all the values of a run, from which any of its nodes make a model."""

    def __init__(self, model: Model) -> None:
        self._model = model
        graph = model.bundle.proto.graph
        self.nodes = list(graph.node)
        self._declared = {value.name: value for value in (*graph.value_info, *graph.output)}
        self._in_use = names_in_use(model)
        self._varying = varying_values(model)
        self._values: dict[str, Any] = {}
        self._iterations: dict[object, list[dict[str, Any]]] = {}
        """What each subgraph read in its first and its last iteration."""
        with suppress(ModelkitError):
            Session(model, max_trips=_MAX_TRIPS).run(None, {}, watch=self._note)
        if missed := [n for n in self.nodes if not self._values.keys() >= set(n.output) - {""}]:
            self._fill_in(missed)

    def part(self, nodes: Sequence[NodeProto]) -> Model:
        """What these nodes read from others becomes a default, and what they leave an output."""
        reads, results = set[str]().union(*map(used_names, nodes)), self._model.outputs
        outputs: list[str] = []
        for node in nodes:
            named = [name for name in node.output if name]
            needed = [name for name in named if name in self._in_use] or named[:1]
            outputs += (name for name in needed if name not in reads or name in results)
        graph = GraphProto(node=nodes, output=map(self._described, outputs))
        return self._alone(graph, {}, self._declared)

    def subgraphs_alone(self) -> Iterator[Model]:
        """Each subgraph as a model, on the values of its first and last iteration."""
        for node in self.nodes:
            for attribute in (a for a in node.attribute if a.HasField("g")):
                body = attribute.g
                for seen in self._iterations.get((*node.output, attribute.name), [{}]):
                    given = {
                        v.name: seen[v.name] if v.name in seen else _guess(from_proto(v.type))
                        for v in body.input
                    }
                    yield self._alone(body, given, {value.name: value for value in body.value_info})

    def _alone(
        self, graph: GraphProto, given: dict[str, Any], declared: dict[str, ValueInfoProto]
    ) -> Model:
        """Constants stay constants, since an optimizer treats them differently."""
        defaults = dict(given)
        constants: dict[str, Any] = {k: t for k, t in initializers(graph).items() if k not in given}
        for name in captured_names(graph):
            if (value := self._values.get(name)) is not None:
                is_constant = isinstance(value, np.ndarray) and name not in self._varying
                (constants if is_constant else defaults)[name] = value
        outputs = {value.name: value for value in graph.output}
        return model_from(
            self._model,
            graph.node,
            outputs,
            defaults=defaults,
            constants=constants,
            declared=declared | outputs,
            title="shrunk",
            keeps_header=True,
        )

    def _note(self, event: NodeEvent) -> None:
        if not event.path:
            self._values |= values_made(event)
        elif len(event.path) == 1:
            key = *event.path[0].node.output, event.path[0].attribute
            first, last = self._iterations.setdefault(key, [{}, {}])
            (last if event.path[0].trip else first).update(values_read(event))

    def _fill_in(self, nodes: list[NodeProto]) -> None:
        """Where the engine cannot run a node, a guess will do: the test has the last word."""
        facts = infer_facts(self._model.bundle.proto)
        for node in nodes:
            self._values |= outputs_of(self.part([node])) or {}
            for name in filter(None, node.output):
                if name not in self._values:
                    self._values[name] = _guess(facts[name].type if name in facts else UNKNOWN)
                    if name in facts and facts[name].type is not UNKNOWN:
                        described = ValueInfoProto(name=name, type=facts[name].type.proto)
                        self._declared.setdefault(name, described)

    def _described(self, name: str) -> ValueInfoProto:
        if name in self._declared:
            return self._declared[name]
        value = self._values.get(name)
        return ValueInfoProto(name=name, type=None if value is None else type_of(value).proto)


def bypassed(model: Model, place: int) -> Iterator[Model]:
    """The model without the node at this place among all, whose readers get one of its inputs."""
    with suppress(ModelkitError):  # A graph with a cycle cannot be opened.
        for choice in count():
            draft = open_graph(model)
            node = list(draft.root.all_nodes())[place]
            sources = list(dict.fromkeys(node.reads()))
            if choice >= max(1, len(sources)):
                return
            for slot in filter(None, node.outputs if sources else ()):
                edit.move_uses(slot, sources[choice])
            edit.retire(node)
            keep_unused(node.block, node.block.nodes)  # The failure may need its other inputs.
            yield as_written(Written(draft), model)


def sizes_in_tensors(model: Model) -> list[int]:
    """The lengths of axes, longest first."""
    tensors = model.bundle.proto.graph.initializer
    return sorted({size for tensor in tensors for size in tensor.dims if size > 1}, reverse=True)


def halved(model: Model, size: int) -> Iterator[Model]:
    """The model with the first or the second half of every axis that has this length."""
    half = size // 2
    for start, wraps in ((0, False), (size - half, False), (0, True)):
        proto, weights = copy_of(model.bundle.proto), dict(model.bundle.weights)
        inputs = {value.name: value for value in proto.graph.input}
        for tensor in proto.graph.initializer:
            is_integers = DTYPES.get(tensor.data_type) in (np.int32, np.int64)
            if size not in tensor.dims and not is_integers:
                continue
            cut = [slice(start, start + half) if n == size else slice(None) for n in tensor.dims]
            array = np.array(read(tensor, weights)[(*cut, ...)])
            if is_integers:  # They may be a shape that has the length, or indices into it.
                array[array == size] = half
                array[(half <= array) & (array < size) & wraps] %= half
            tensor.CopyFrom(store(array, tensor.name, weights))
            if tensor.name in inputs:
                inputs[tensor.name].type.CopyFrom(type_of(array).proto)
        del proto.graph.value_info[:]  # The old declarations are false.
        for value in proto.graph.output:
            for dimension in value.type.tensor_type.shape.dim:
                dimension.Clear()
        yield from_bundle(to_bundle(proto, weights))


def without_trimmings(model: Model) -> Model:
    """The model without the metadata, documentation and imports that its nodes do not need."""
    proto = edit.without_notes(model.bundle.proto, value_names(model.bundle.proto))
    proto.ClearField("metadata_props")
    domains = {"", *(canonical_domain(node.domain) for node in all_nodes(proto))}
    keep_imports(proto, domains.__contains__)
    return from_bundle(to_bundle(proto, model.bundle.weights))


def size_of_model(model: Model) -> tuple[int, int, int]:
    """What shrinking lessens: the nodes, then those that hold others, then the stored elements."""
    proto = model.bundle.proto
    nodes = list(all_nodes(proto))
    holders = len(proto.functions) + sum(len(subgraphs(node)) for node in nodes)
    return len(nodes), holders, sum(int(np.prod(t.dims)) for t in proto.graph.initializer)


def _guess(type: Type) -> Array:
    if not isinstance(type, TensorType) or type.element not in DTYPES:
        return np.zeros(1, np.float32)
    declared = (None,) if type.shape is None else type.shape
    shape = [size if isinstance(size, int) and size >= 0 else 1 for size in declared]
    if len(shape) > MAX_RANK or math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
        return np.zeros(1, np.float32)
    return np.full(shape, "" if type.dtype == object else 0, type.dtype)


# The search for the smallest model that still fails a test.

_FEW_ELEMENTS = 16


class Shrinker:
    """Holds the smallest failing model so far. `progress` is told of each that is smaller."""

    def __init__(
        self, fails: Callable[[Model], object], progress: Callable[[Model], object] | None = None
    ) -> None:
        self._fails, self._progress = fails, progress or (lambda _: None)

    def start(self, model: Model, feeds: Mapping[str, Any]) -> bool:
        """Whether the whole model fails on these feeds. An error in the test is the caller's."""
        self.best = with_defaults(model, feeds)
        return bool(self._fails(self.best))

    def shrink(self, suspect: str | None = None) -> Model:
        """`suspect` names a value near the failure, which saves trying the model's large parts."""
        if suspect:
            self._close_in(Recording(self.best), suspect)
        before = None
        while before != (before := size_of_model(self.best)):
            recording = self._drop_nodes()
            if self._open_up(recording):
                before = None
                continue
            self._bypass_nodes()
            self._halve_tensors()
        self._take(without_trimmings(self.best))
        return with_example(self.best, {})

    def _take(self, candidate: Model) -> bool:
        try:
            if not self._fails(candidate):
                return False
        except Exception:  # The test may read a value that is gone, for one.
            return False
        self.best = candidate
        self._progress(candidate)
        return True

    def _take_smaller(self, candidates: Iterable[Model], *, sound_only: bool = False) -> bool:
        """A candidate that a change has broken would fail for another reason."""
        size = size_of_model(self.best)
        problems, runs = _health(self.best) if sound_only else (0, False)
        for candidate in candidates:
            if size_of_model(candidate) >= size:
                continue
            if sound_only and ((health := _health(candidate))[0] > problems or health[1] < runs):
                continue
            if self._take(candidate):
                return True
        return False

    def _close_in(self, recording: Recording, suspect: str) -> None:
        """Try ever more of the nodes that lead to the suspect, nearest first."""
        makers = producers(recording.nodes)
        order = [makers[suspect]] if suspect in makers else []
        seen = set(order)
        for place in order:
            found = {makers[k] for k in used_names(recording.nodes[place]) if k in makers} - seen
            order += sorted(found)
            seen |= found
        sizes = (2**power for power in range(1, len(order).bit_length() + 1))
        parts = ([recording.nodes[place] for place in sorted(order[:size])] for size in sizes)
        self._take_smaller(map(recording.part, parts))

    def _drop_nodes(self) -> Recording:
        """Drop runs of nodes, first long ones and then ever shorter."""
        recording = Recording(self.best)
        nodes: list[NodeProto] = recording.nodes
        length = len(nodes)
        while length > 1:
            length = (min(length, len(nodes)) + 1) // 2
            for start in reversed(range(0, len(nodes), length)):
                rest = nodes[:start] + nodes[start + length :]
                if rest and self._take_smaller([recording.part(rest)]):
                    nodes = rest
        recording.nodes = nodes
        self._take_smaller([recording.part(nodes)])  # It may have had weights that nothing reads.
        return recording

    def _open_up(self, recording: Recording) -> bool:
        """Bring the nodes of a function or a subgraph into the main graph."""
        if self.best.bundle.proto.functions:
            with suppress(ModelkitError):
                inlined = self.best.inline_functions()
                if not inlined.bundle.proto.functions and self._take(inlined):
                    return True
        return self._take_smaller(recording.subgraphs_alone())

    def _bypass_nodes(self) -> None:
        """Join what lies on either side of a node, for failures that need the two connected."""
        for place in reversed(range(_count(self.best))):
            if place < _count(self.best) > 1:
                self._take_smaller(bypassed(self.best, place), sound_only=True)

    def _halve_tensors(self) -> None:
        stuck: set[int] = set()
        while size_of_model(self.best)[2] > _FEW_ELEMENTS:
            size = next((n for n in sizes_in_tensors(self.best) if n not in stuck), None)
            if size is None:
                return
            if not self._take_smaller(halved(self.best, size), sound_only=True):
                stuck.add(size)


def same_words(first: str, second: str) -> bool:
    """Whether the second error says nothing that the first did not, but for names and numbers."""

    def words(message: str) -> set[str]:
        plain = re.sub(r"""'[^']*'|"[^"]*"|tensor\(\w+\)""", " ", message.partition("\n")[0])
        return set(re.findall(r"[A-Za-z_]{2,}", plain))

    return bool(second) and words(second) <= words(first)


def _count(model: Model) -> int:
    return sum(1 for _ in all_nodes(model.bundle.proto.graph))


def _health(model: Model) -> tuple[int, bool]:
    return len(find_problems(model.bundle)), outputs_of(model) is not None
