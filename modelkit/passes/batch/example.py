"""One run of the model at its old batch size, which gives every value a definite shape."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from modelkit.engine.watch import NodeEvent
from modelkit.graph.evaluate import constant_data
from modelkit.graph.nodes import Node, Slot
from modelkit.graph.queries import attributes_of, element_of, result
from modelkit.infer.call import Call
from modelkit.infer.facts import MAX_KNOWN, Fact
from modelkit.infer.shapes import tensor_in
from modelkit.model import Model, Session
from modelkit.ops import dims
from modelkit.ops.traits import traits_of
from modelkit.passes.batch.layouts import Sizes
from modelkit.protos.elements import Array
from modelkit.protos.types import TensorType
from modelkit.verification.sizes import sizes_of
from modelkit.verification.trials import MAX_TRIPS

_Key = tuple[str | None, ...]
"""A value's name, then the first output and the attribute of each node that it lies in."""


class Example:
    def __init__(self, model: Model, feeds: Mapping[str, Any]) -> None:
        self._sizes = sizes_of(feeds, model.inputs)
        self._shapes: dict[_Key, Sizes] = {}
        self._arrays: dict[_Key, Array] = {}
        self._varying = set(feeds)
        self._known: dict[Slot, Sizes | None] = {}
        self._calls: dict[Node, Call] = {}
        Session(model, max_trips=MAX_TRIPS).run(None, feeds, watch=self._watch)

    def shape(self, slot: Slot) -> Sizes | None:
        """That of a tensor, or of the first in a sequence. Inference serves where nothing ran."""
        if slot not in self._known:
            shape: Any = self._shapes.get(_key(slot))
            if shape is None and (tensor := tensor_in(slot.fact.type)) and tensor.shape is not None:
                shape = tuple(dims.substitute(size, self._sizes) for size in tensor.shape)
            is_definite = shape is not None and all(isinstance(size, int) for size in shape)
            self._known[slot] = shape if is_definite else None
        return self._known[slot]

    def data(self, slot: Slot) -> Array | None:
        """The elements of integers, and of what depends on the inputs' sizes at most."""
        array = self._arrays.get(_key(slot))
        return constant_data(slot) if array is None else array

    def call(self, node: Node) -> Call:
        if node not in self._calls:
            operator = node.operator
            assert operator is not None
            facts = tuple(self._fact(slot) if slot else None for slot in node.inputs)
            self._calls[node] = Call(operator, facts, attributes_of(node), ())
        return self._calls[node]

    def _fact(self, slot: Slot) -> Fact:
        array = self._arrays.get(_key(slot))
        is_small = array is not None and array.size <= MAX_KNOWN
        values = tuple(array.ravel().tolist()) if array is not None and is_small else None
        return Fact(TensorType(element_of(slot), self.shape(slot)), values or slot.fact.values)

    def _watch(self, event: NodeEvent) -> None:
        node = event.node
        place = [p for f in event.path for p in (next(filter(None, f.node.output)), f.attribute)]
        reads = (*node.input, *event.captured)
        if not traits_of(node.domain, node.op_type).reads_shape and not self._varying.isdisjoint(
            reads
        ):
            self._varying.update(filter(None, node.output))
        names, values = (
            (*reads, *node.output),
            (*event.inputs, *event.captured.values(), *event.outputs),
        )
        for name, value in zip(names, values, strict=True):
            first = value[0] if isinstance(value, list) and value else value
            if isinstance(first, np.ndarray):
                self._shapes.setdefault((name, *place), first.shape)
                if value is first and (first.dtype.kind == "i" or name not in self._varying):
                    self._arrays.setdefault((name, *place), first)


def _key(slot: Slot) -> _Key:
    bodies = [*slot.block.outward()][::-1]
    return slot.name, *(p for b in bodies if b.owner for p in (result(b.owner).name, b.attribute))
