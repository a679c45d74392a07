"""The sizes that symbolic dimensions take in generated inputs."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import combinations, filterfalse
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto

from modelkit.infer.check import model_flow
from modelkit.infer.facts import Fact, sizes_in
from modelkit.infer.flow import Facts, Findings
from modelkit.infer.rules.sources import tensor_fact
from modelkit.model import Model
from modelkit.ops import dims
from modelkit.ops.traits import traits_of
from modelkit.protos.metadata import read_ranges
from modelkit.protos.types import Size, TensorType, Type, from_proto
from modelkit.protos.walk import copy_of, graphs_of

Sizes = dict[str, int]
Formulas = Mapping[str, int | str]
"""Sizes that are fixed, or follow from others."""

UNNAMED = "?"
"""Stands for every unnamed first axis, since sizes without names are often meant to be equal."""

_UNNAMED_INNER = ""
_SMALL = range(2, 9)
_STRIDE = 32  # Convolutional networks commonly halve an image five times.
_FACTORS = [2**power for power in range(1, 15)]
_MOST_STRIDED, _MOST_GROWN = 2**21, 2**26  # Elements in one input.
_MOST_PROBED = 2**24  # Elements that all nodes make, at a size that only a probe asks for.
_NODE_COST = 256  # A node takes about as long to start as to make so many elements.
_MOST_RELATIONS = 64


class Choice(NamedTuple):
    sizes: Sizes
    fixed: Formulas
    change: str
    """How they differ from the usual sizes."""


class Outlook(NamedTuple):
    """What inference finds at some sizes."""

    faults: frozenset[object]
    """The places of the nodes that cannot run."""
    blocked: int
    """The nodes of the main graph from the first of those on."""
    empty: frozenset[str]
    """The values that may have no elements."""
    elements: int
    """How many the inputs and the nodes' results have together, as a measure of a run's cost."""
    lengths: tuple[int, ...]
    """The sizes of the weights of the products and convolutions that cannot run."""

    @property
    def flaws(self) -> frozenset[object]:
        return self.faults | self.empty


class SizeChooser:
    """Chooses a size for each dimension of the inputs `types`, but for those that are `fixed`."""

    def __init__(self, model: Model, types: Mapping[str, Type], fixed: Formulas) -> None:
        self._proto, self._types = copy_of(model.bundle.proto), types
        self._assumed = read_ranges(self._proto)
        # An exporter's names for sizes would hide that inference finds none.
        for graph in graphs_of(self._proto):
            graph.ClearField("value_info")
        for output in self._proto.graph.output:
            output.ClearField("type")
        self._given = {**fixed, _UNNAMED_INNER: fixed[UNNAMED]} if UNNAMED in fixed else fixed
        axes = [entry for type in model.inputs.values() for entry in named_axes(type)]
        self._names = list(dict.fromkeys(name for _, size in axes for name in names_in(size)))
        self._inner = {name for axis, size in axes if axis for name in names_in(size)}
        formulas = dict.fromkeys(size for _, size in axes if names_in(size) != [size])
        self._labels = [size for size in formulas if not dims.is_formula(size)]
        """Those that look like a formula, but bind nothing."""
        self._has_formulas = len(formulas) > len(self._labels)
        self._outlooks: dict[object, Outlook] = {}

    def choices(self, turn: int, *, with_batch_of_one: bool) -> Iterator[Choice]:
        """Sizes to try in turn until the model takes them."""
        small = self._small(turn)
        if with_batch_of_one:
            small |= {name: 1 for name in self._names if name not in self._inner}
        for relations in self._relations():
            fixed = {**self._given, **relations}
            related = [f"{name} = {formula}" for name, formula in relations.items()]
            for sizes, change in self._scales(self._settled(small, fixed), fixed):
                yield Choice(sizes, fixed, " and ".join(filter(None, [*related, change])))

    def variations(self, choice: Choice, limits: Collection[int]) -> Iterator[Iterator[Choice]]:
        """The sizes all equal, and each in turn as 1 and past the limits, the greatest first."""
        sizes, usual = choice.sizes, self.outlook(choice.sizes)
        seen = [self._shapes(sizes)]

        def sound(changes: Iterable[Sizes]) -> Iterator[Choice]:
            for change in changes:
                # A size that is tied to another may still be 1, and be broadcast.
                is_lone = list(change.values()) == [1]
                varied = self._settled(sizes | change, self._given if is_lone else choice.fixed)
                if (shapes := self._shapes(varied)) in seen:
                    continue
                outlook = self.outlook(varied)
                if outlook.faults <= usual.faults and outlook.elements <= _MOST_PROBED:
                    seen.append(shapes)
                    yield choice._replace(sizes=varied)

        yield sound([dict.fromkeys(sizes, max(sizes.values()))])
        beyond = sorted({2 * limit + 1 for limit in limits} | {limit + 2 for limit in limits})
        for name in sizes:
            yield sound([{name: 1}])
            yield sound([{name: size} for size in reversed(beyond) if size > sizes[name]])

    def outlook(self, sizes: Sizes) -> Outlook:
        proto, shapes = self._proto, self._shapes(sizes)
        if (key := tuple(shapes.values())) not in self._outlooks:
            known = {tensor.name: tensor_fact(tensor) for tensor in proto.graph.initializer}
            stored = known.keys() - self._types.keys()
            for name, type in self._types.items():
                if isinstance(type, TensorType) and type.shape is not None:
                    type = TensorType(type.element, shapes[name])
                known[name] = Fact(type)
            inputs = [known.get(v.name) or Fact(from_proto(v.type)) for v in proto.graph.input]
            found = model_flow(proto).graph(proto.graph, {}, inputs)
            faults: set[object] = {(fault.function, fault.path) for fault in found.faults}
            places = (
                f.path[1] if f.path[:1] == ("node",) and not f.function else 0 for f in found.faults
            )
            blocked = len(proto.graph.node) - min(map(int, places), default=len(proto.graph.node))
            faults.update(n.output[0] for n in proto.graph.node if _overreflects(n, found.facts))
            made = {name: shape for name, shape in _shapes_in(found) if name not in stored}
            # Inference gives no size to a pool whose window does not fit.
            empty = frozenset(name for name, shape in made.items() if not all(shape))
            elements = sum(
                _NODE_COST + math.prod(n for n in s if isinstance(n, int)) for s in made.values()
            )
            self._outlooks[key] = Outlook(
                frozenset(faults), blocked, empty, elements, _weight_sizes(proto.graph, found)
            )
        return self._outlooks[key]

    def _small(self, turn: int) -> Sizes:
        """Each name has a size of its own, so that mixing two up shows."""
        names = enumerate([*self._names, UNNAMED])
        small = {name: _SMALL[(turn + position) % len(_SMALL)] for position, name in names}
        return small | {_UNNAMED_INNER: small[UNNAMED]}

    def _settled(self, sizes: Sizes, fixed: Formulas) -> Sizes:
        """The sizes within what the model assumes, and with those that are fixed."""
        settled = dict(sizes)
        for name in self._assumed.keys() & sizes.keys():
            low, high = self._assumed[name]
            size = sizes[name] + (low - 1 if sizes[name] < low else 0)
            settled[name] = size if high is None else min(size, high)
        for name, formula in [*fixed.items()] * len(fixed):  # One may depend on another.
            settled[name] = size_of(str(formula), settled) or 0
        return settled

    def _relations(self) -> Iterator[Formulas]:
        """None, then sizes that nodes may tie to others, as a mask is as long as `past + S`."""
        yield {}
        relations: Formulas = {}
        while options := sorted(self._extended(relations), key=self._blocked):
            # Inference misses some faults, so each option that it does not object to gets a run.
            yield from filterfalse(self._blocked, options)
            if not 0 < self._blocked(options[0]) < self._blocked(relations):
                return
            yield (relations := options[0])  # Larger sizes may cure what is left.

    def _blocked(self, relations: Formulas) -> int:
        """How many nodes lie beyond the first that cannot run, which may hide their faults."""
        return sum(outlook.blocked for outlook in self._samples(relations))

    def _samples(self, relations: Formulas) -> Iterator[Outlook]:
        """At several sizes, since a sum may fit by chance, and a window only when large."""
        fixed, strided = {**self._given, **relations}, dict.fromkeys(self._inner, _STRIDE)
        for turn, factors in ((0, {}), (3, {}), (0, strided)):
            yield self.outlook(self._scaled(self._small(turn), factors, fixed))

    def _extended(self, relations: Formulas) -> list[Formulas]:
        """With one more size that is the sum of two others, equal to one, or that of a weight."""
        fixed = {**self._given, **relations}
        # An exporter that saw one new token declares a mask of `past + S` as `past + 1`.
        free = [name for name in (*self._labels, *reversed(self._names)) if name not in fixed]
        inner = [name for name in free if name in self._inner or name in self._labels]
        pairs = combinations([name for name in reversed(self._names) if name in self._inner], 2)
        lengths = {n: None for outlook in self._samples(relations) for n in outlook.lengths}
        more: list[tuple[str, int | str]] = [
            *(
                (name, str(dims.total(pair)))
                for pair in pairs
                for name in inner
                if name not in pair
            ),
            *((name, length) for length in lengths for name in inner),
            *((name, other) for other in reversed(self._names) for name in free if name != other),
            *((name, 1) for name in free if self._has_formulas),
        ]
        return [{**relations, name: size} for name, size in more[:_MOST_RELATIONS]]

    def _scales(self, small: Sizes, fixed: Formulas) -> Iterator[tuple[Sizes, str]]:
        def flaws(factors: Mapping[str, int]) -> frozenset[object]:
            return self.outlook(self._scaled(small, factors, fixed)).flaws

        by_stride = dict.fromkeys([*self._inner, _UNNAMED_INNER], _STRIDE)
        strided = self._scaled(small, by_stride, fixed), f"sizes that {_STRIDE} divides"
        lasting = flaws({}) and flaws(dict.fromkeys(small, _FACTORS[-1]))
        if flaws({}) <= lasting:
            yield small, ""
            yield from [strided] if self._shapes(strided[0]) != self._shapes(small) else ()
            return
        # The engine would run a pool that is left with nothing, so small sizes come last.
        if self._largest(strided[0]) <= _MOST_STRIDED and flaws(by_stride) <= lasting:
            yield strided
        growths = (dict.fromkeys(small, factor) for factor in _FACTORS)
        factors = next(growth for growth in growths if flaws(growth) <= lasting)
        for name in small:
            if flaws(factors | {name: 1}) <= lasting:
                factors[name] = 1
        if self._largest(grown := self._scaled(small, factors, fixed)) <= _MOST_GROWN:
            yield grown, "larger sizes, which leave no node short of elements"
        yield small, ""

    def _scaled(self, sizes: Sizes, factors: Mapping[str, int], fixed: Formulas) -> Sizes:
        return self._settled({name: n * factors.get(name, 1) for name, n in sizes.items()}, fixed)

    def _largest(self, sizes: Sizes) -> int:
        return max(map(math.prod, self._shapes(sizes).values()))

    def _shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return {name: shape_of(list(sizes_in(type)), sizes) for name, type in self._types.items()}


def _shapes_in(found: Findings) -> Iterator[tuple[str, list[Size]]]:
    yield from ((name, [*sizes_in(fact.type)]) for name, fact in found.facts.items() if fact)
    for inner in found.inner.values():
        yield from _shapes_in(inner)


def _weight_sizes(graph: GraphProto, found: Findings) -> tuple[int, ...]:
    failing = {fault.path[:2] for fault in found.faults if not fault.function}
    nodes = (node for place, node in enumerate(graph.node) if ("node", place) in failing)
    read = {
        name for n in nodes if traits_of(n.domain, n.op_type).contracts for name in n.input[1:2]
    }
    return tuple({size: None for t in graph.initializer if t.name in read for size in t.dims})


def _overreflects(node: NodeProto, facts: Facts) -> bool:
    """Whether a Pad may reflect more than an axis holds, which onnxruntime refuses."""
    if node.op_type != "Pad" or all(attribute.s != b"reflect" for attribute in node.attribute):
        return False
    before, after = (facts.get(name) for name in (node.input[0], node.output[0]))
    pairs = (
        zip(sizes_in(before.type), sizes_in(after.type), strict=False) if before and after else ()
    )
    return any(dims.at_most(dims.multiply(old, 2), new) for old, new in pairs)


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
