"""Where the batch lies in a value, and the sizes that one run gives every value."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from modelkit.engine.steps import NodeEvent
from modelkit.graph.evaluate import constant_data
from modelkit.graph.nodes import Node, Slot
from modelkit.graph.queries import attributes_of, element_of, result
from modelkit.infer.call import Call, all_numbers
from modelkit.infer.facts import MAX_KNOWN, Fact, tensor_in
from modelkit.model import Model, Session
from modelkit.ops import dims
from modelkit.ops.traits import traits_of
from modelkit.protos.elements import Array
from modelkit.protos.types import TensorType
from modelkit.protos.walk import graphs_of
from modelkit.verification.runs import MAX_TRIPS
from modelkit.verification.sizes import sizes_of

Sizes = tuple[int, ...]


class Layout(NamedTuple):
    """An axis of `outer * batch * inner` elements, as when the batch is merged with heads."""

    axis: int
    outer: int = 1
    inner: int = 1

    @property
    def each(self) -> int:
        """The elements of the axis that belong to one sample."""
        return self.outer * self.inner

    def at(self, axis: int) -> Layout:
        return self._replace(axis=axis)


IN_FRONT = Layout(-1)
"""A batch of 1 that was squeezed away. The value gains a first axis for it."""


def elements_before(layout: Layout, shape: Sizes) -> int:
    """How many runs of elements each sample has, in row-major order."""
    return math.prod(shape[: max(layout.axis, 0)]) * layout.outer


def after_reshape(layout: Layout, old: Sizes, new: Sizes, batch: int) -> list[Layout]:
    """The layouts that a change of shape may mean, likeliest first.

    A batch of 1 fits several: [5,1,8] to [5,8] may be tokens times batch, or batch times features.
    It may even have moved, since optimizers write a Transpose of an axis of 1 as a Reshape.
    """
    before = elements_before(layout, old)
    found, prefix = [], 1
    for axis, size in enumerate(new if math.prod(new) else ()):
        if before % prefix == 0 and (prefix * size) % (before * batch) == 0:
            found.append(Layout(axis, before // prefix, prefix * size // (before * batch)))
        prefix *= size
    if alone := [option for option in found if option.each == 1]:
        return alone
    if batch == 1 and 0 not in new:
        found += [IN_FRONT] if before == 1 else []
        found += (option for a, n in enumerate(new) if (option := Layout(a, 1, n)) not in found)

    has_lost_unit = new.count(1) < old.count(1)

    def doubt(option: Layout) -> tuple[bool, ...]:
        is_moved = elements_before(option, new) != before
        is_last = option.axis == len(new) - 1 and (option.each > 1 or is_moved)
        is_merged = option.each > 1 or option == IN_FRONT or (is_moved and has_lost_unit)
        return is_last, is_merged, is_moved, option == IN_FRONT, option.outer > 1

    return sorted(found, key=doubt)


def samples_of(arrays: Sequence[Array], layout: Layout, batch: int) -> list[Array]:
    """The samples of all, each with the axes `outer` and `inner` in the place of the layout's."""
    if layout == IN_FRONT:
        return [array[None, None] for array in arrays]
    shape, axis = arrays[0].shape, layout.axis
    parts = *shape[:axis], layout.outer, batch, shape[axis] // (layout.outer * batch)
    joined = np.concatenate([x.reshape(*parts, *shape[axis + 1 :]) for x in arrays], axis + 1)
    return list(np.moveaxis(joined, axis + 1, 0))


def batch_of(arrays: Sequence[Array], layout: Layout, batch: int, picks: Sequence[int]) -> Array:
    """A batch of the samples with these numbers."""
    samples, axis = samples_of(arrays, layout, batch), max(layout.axis, 0)
    parts = np.stack([samples[pick] for pick in picks], axis + 1)
    shape = parts.shape
    return parts.reshape(*shape[:axis], math.prod(shape[axis : axis + 3]), *shape[axis + 3 :])


_Key = tuple[str | None, ...]
"""A value's name, then the first output and the attribute of each node that it lies in."""


class Example:
    """One run of the model at its old batch size, which gives every value a definite shape."""

    def __init__(self, model: Model, feeds: Mapping[str, Any]) -> None:
        self._sizes = sizes_of(feeds, model.inputs)
        self._shapes: dict[_Key, Sizes] = {}
        self._arrays: dict[_Key, Array] = {}
        self._varying = set(feeds)
        self.fed = {info.name for graph in graphs_of(model.bundle.proto) for info in graph.input}
        """The values that depend on the data of an input, a default or the state of a loop."""
        self.shape, self.call = cache(self._shape), cache(self._call)  # Each plan asks again.
        Session(model, max_trips=MAX_TRIPS).run(None, feeds, watch=self._watch)

    def _shape(self, slot: Slot) -> Sizes | None:
        """That of a tensor, or of the first in a sequence. Inference serves where nothing ran."""
        shape: Any = self._shapes.get(_key(slot))
        if shape is None and (tensor := tensor_in(slot.fact.type)) and tensor.shape is not None:
            shape = tuple(dims.substitute(size, self._sizes) for size in tensor.shape)
        return tuple(shape) if all_numbers(shape) else None

    def data(self, slot: Slot) -> Array | None:
        """The elements of what depends on the inputs' sizes and defaults at most."""
        array = None if slot.name in self._varying else self._arrays.get(_key(slot))
        return constant_data(slot) if array is None else array

    def _call(self, node: Node) -> Call:
        assert node.operator is not None
        facts = tuple(self._fact(slot) if slot else None for slot in node.inputs)
        return Call(node.operator, facts, attributes_of(node), ())

    def _fact(self, slot: Slot) -> Fact:
        array = self._arrays.get(_key(slot))
        is_small = array is not None and array.size <= MAX_KNOWN
        values = tuple(array.ravel().tolist()) if array is not None and is_small else None
        return Fact(TensorType(element_of(slot), self.shape(slot)), values or slot.fact.values)

    def _watch(self, event: NodeEvent) -> None:
        node = event.node
        place = [p for f in event.path for p in (next(filter(None, f.node.output)), f.attribute)]
        reads, traits = (*node.input, *event.captured), traits_of(node.domain, node.op_type)
        for found in () if traits.reads_shape else (self._varying, self.fed):
            if traits.random or not found.isdisjoint(reads):
                found.update(filter(None, node.output))
        names = (*reads, *node.output)
        values = (*event.inputs, *event.captured.values(), *event.outputs)
        for name, value in zip(names, values, strict=True):
            first = value[0] if isinstance(value, list) and value else value
            if isinstance(first, np.ndarray):
                self._shapes.setdefault((name, *place), first.shape)
                if value is first and (first.dtype.kind == "i" or name not in self._varying):
                    self._arrays.setdefault((name, *place), first)


def _key(slot: Slot) -> _Key:
    bodies = [*slot.block.outward()][::-1]
    return slot.name, *(p for b in bodies if b.owner for p in (result(b.owner).name, b.attribute))
