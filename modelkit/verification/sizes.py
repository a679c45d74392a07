"""The sizes that symbolic dimensions take in one run, and the one place that chooses them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from modelkit.infer.facts import Fact
from modelkit.infer.flow import Findings
from modelkit.infer.graph import model_flow
from modelkit.infer.rules.sources import tensor_fact
from modelkit.infer.shapes import sizes_in
from modelkit.model import Model
from modelkit.ops import dims
from modelkit.protos.assumptions import Range, read_ranges
from modelkit.protos.types import Size, TensorType, Type, from_proto
from modelkit.protos.walk import copy_of, graphs_of

Sizes = dict[str, int]

UNNAMED = "?"
"""Stands for every unnamed first axis, since sizes without names are often meant to be equal."""

_UNNAMED_INNER = ""
_SMALL = range(2, 9)
_STRIDE = 32  # Convolutional networks commonly halve an image five times.
_FACTORS = [2**power for power in range(1, 15)]
_MOST_STRIDED, _MOST_GROWN = 2**21, 2**26  # Elements in one input.


class SizeChooser:
    """Chooses a size for each dimension of the inputs `types`, but for those that are `fixed`."""

    def __init__(self, model: Model, types: Mapping[str, Type], fixed: Sizes) -> None:
        self._proto, self._types = copy_of(model.bundle.proto), types
        self._assumed = read_ranges(self._proto)
        # An exporter's names for sizes would hide that inference finds none.
        for graph in graphs_of(self._proto):
            graph.ClearField("value_info")
        for output in self._proto.graph.output:
            output.ClearField("type")
        self._fixed = {**fixed, _UNNAMED_INNER: fixed[UNNAMED]} if UNNAMED in fixed else fixed
        axes = [entry for type in model.inputs.values() for entry in named_axes(type)]
        self._names = list(dict.fromkeys(name for _, size in axes for name in names_in(size)))
        self._inner = {name for axis, size in axes if axis for name in names_in(size)}

    def choices(self, turn: int, *, with_batch_of_one: bool) -> Iterator[tuple[Sizes, str]]:
        """Sizes to try in turn until the model takes them, each with a note of what changed."""
        # Each name has a size of its own, so that mixing two up shows.
        small = {
            name: _SMALL[(turn + position) % len(_SMALL)]
            for position, name in enumerate([*self._names, UNNAMED])
        }
        small[_UNNAMED_INNER] = small[UNNAMED]
        if with_batch_of_one:
            small |= {name: 1 for name in self._names if name not in self._inner}
        for name, bounds in self._assumed.items():
            if name in small and small[name] < bounds.low:
                small[name] += bounds.low - 1
        small = self._scaled(small | self._fixed, {})
        strided = self._scaled(small, dict.fromkeys([*self._inner, _UNNAMED_INNER], _STRIDE))
        by_stride = [(strided, f"sizes that {_STRIDE} divides")]
        huge = self._scaled(small, dict.fromkeys(small, _FACTORS[-1]))
        flaws = self._flaws(small) if self._shapes(small) != self._shapes(huge) else set()
        lasting = flaws and self._flaws(huge)
        if flaws <= lasting:
            yield small, ""
            yield from by_stride if self._shapes(strided) != self._shapes(small) else ()
            return
        # The engine would run a pool that is left with nothing, so small sizes come last.
        if self._largest(strided) <= _MOST_STRIDED and self._flaws(strided) <= lasting:
            yield from by_stride
        if (grown := self._grown(small, lasting)) and self._largest(grown) <= _MOST_GROWN:
            yield grown, "larger sizes, which leave no node short of elements"
        yield small, ""

    def _scaled(self, sizes: Sizes, factors: Mapping[str, int]) -> Sizes:
        def scaled(name: str, size: int) -> int:
            size, most = size * factors.get(name, 1), self._assumed.get(name, Range()).high
            return size if most is None else min(size, most)

        return {name: n if name in self._fixed else scaled(name, n) for name, n in sizes.items()}

    def _grown(self, small: Sizes, lasting: set[object]) -> Sizes | None:
        """The least multiples of the small sizes at which only the `lasting` flaws are left."""

        def fits(factors: Mapping[str, int]) -> bool:
            return self._flaws(self._scaled(small, factors)) <= lasting

        factors = next(filter(fits, (dict.fromkeys(small, factor) for factor in _FACTORS)), None)
        if factors is None:
            return None
        for name in small:
            if fits(factors | {name: 1}):
                factors[name] = 1
        return self._scaled(small, factors)

    def _largest(self, sizes: Sizes) -> int:
        return max(map(math.prod, self._shapes(sizes).values()))

    def _shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return {name: shape_of(list(sizes_in(type)), sizes) for name, type in self._types.items()}

    def _flaws(self, sizes: Sizes) -> set[object]:
        """What inference finds at these sizes: the places of faults, and names of empty values."""
        proto, shapes = self._proto, self._shapes(sizes)
        known = {tensor.name: tensor_fact(tensor) for tensor in proto.graph.initializer}
        for name, type in self._types.items():
            if isinstance(type, TensorType) and type.shape is not None:
                type = TensorType(type.element, shapes[name])
            known[name] = Fact(type)
        inputs = [known.get(v.name) or Fact(from_proto(v.type)) for v in proto.graph.input]
        found = model_flow(proto).graph(proto.graph, {}, inputs)
        return {*((fault.function, fault.path) for fault in found.faults), *_empty_values(found)}


def _empty_values(found: Findings) -> Iterator[str]:
    """Those that may be empty too: inference gives no size to a pool whose window does not fit."""
    for name, fact in found.facts.items():
        if fact and not all(sizes_in(fact.type)):
            yield name
    for inner in found.inner.values():
        yield from _empty_values(inner)


def shape_of(declared: Sequence[Size], sizes: Sizes) -> tuple[int, ...]:
    """A declared shape, with the chosen sizes in it."""

    def chosen(axis: int, size: Size) -> int:
        if size is None:
            return sizes[_UNNAMED_INNER if axis else UNNAMED]
        return size if isinstance(size, int) else size_of(size, sizes) or 0

    return tuple(chosen(axis, size) for axis, size in enumerate(declared))


def named_axes(type: Type) -> Iterator[tuple[int, str]]:
    for axis, size in enumerate(sizes_in(type)):
        if isinstance(size, str):
            yield axis, size


def sizes_of(values: Mapping[str, Any], types: Mapping[str, Type]) -> dict[str, int]:
    """The sizes that these tensors give to the names in their types."""
    return {
        dimension: value.shape[axis]
        for name, value in values.items()
        if name in types and isinstance(value, np.ndarray)
        for axis, dimension in named_axes(types[name])
        if axis < value.ndim
    }


def names_in(dimension: str) -> list[str]:
    """The names in a formula such as `past + 1`. Any other text is itself a name."""
    return [] if _is_number(dimension) else sorted(dims.names_in(dimension), key=dimension.find)


def _is_number(dimension: str) -> bool:
    return dimension.isdecimal() and len(dimension) < 20


def size_of(dimension: str, sizes: Mapping[str, int]) -> int | None:
    """The size that a name or a formula stands for, if it is known."""
    if _is_number(dimension):
        return sizes.get(dimension, int(dimension))
    size = dims.substitute(dimension, sizes)
    return max(0, size) if isinstance(size, int) else None
