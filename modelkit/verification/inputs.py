"""Seeded inputs, made from a model's declared types and from how it uses them."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import ml_dtypes
import numpy as np
from onnx import NodeProto

from modelkit.errors import BuildValueError, did_you_mean, printable
from modelkit.infer.check import infer_facts, model_flow
from modelkit.infer.facts import Fact, sizes_in, tensor_in
from modelkit.infer.flow import Findings
from modelkit.infer.rules.sources import tensor_fact
from modelkit.model import Model
from modelkit.ops import dims
from modelkit.ops.traits import traits_of
from modelkit.protos.elements import DTYPES, Array, kind_of
from modelkit.protos.functions import callee_key, function_key
from modelkit.protos.metadata import Range, read_ranges
from modelkit.protos.tensors import to_dense
from modelkit.protos.types import (
    NO_NAMES,
    MapType,
    OptionalType,
    SequenceType,
    Size,
    SparseType,
    TensorType,
    Type,
    from_proto,
    has_kind,
)
from modelkit.protos.walk import all_nodes, copy_of, graphs_of
from modelkit.protos.weights import read

# What the uses of an input say about the values that suit it.

_MASK_INPUTS = {"Attention": 3, "EmbedLayerNormalization": 7, "MultiHeadAttention": 4}


@dataclass
class Hints:
    indexed: list[Size] = field(default_factory=list)
    """The lengths of the axes that the input is an index into."""
    counted: list[Size] = field(default_factory=list)
    """The lengths of the axes of which it says how much is in use."""
    is_divisor: bool = False
    is_mask: bool = False


def find_hints(model: Model, types: Mapping[str, Type]) -> dict[str, Hints]:
    proto = model.bundle.proto
    hints = {name: Hints() for name in types}
    integers = {name: hints[name] for name, type in types.items() if has_kind(type, "iu")}
    if not integers:
        return hints
    origins, facts = dict(integers), infer_facts(proto)
    dividing = {function_key(f) for f in proto.functions if any(map(_divides, all_nodes(f)))}
    for node in all_nodes(proto.graph):
        traits = traits_of(node.domain, node.op_type)
        for position, name in enumerate(node.input):
            if (found := origins.get(name)) is None:
                continue
            if callee_key(node) in dividing or (position == 1 and _divides(node)):
                found.is_divisor = True
            elif position == traits.indices:
                found.indexed += _axis_length(node, "axis", facts)
            elif position == 4 and traits_of(node.domain, node.op_type).recurrent:
                found.counted += _axis_length(node, "layout", facts)
            elif _reads_as_mask(node, position, facts):
                found.is_mask = True
            if position == 0 and (traits.rearranges or node.op_type == "Cast"):
                origins.update(dict.fromkeys(node.output, found))
    for name, found in integers.items():
        # Uses come first. A name still tells of one that they hide, as inside a function.
        is_number = found.indexed or found.counted or found.is_divisor
        found.is_mask = not is_number and (found.is_mask or "mask" in name.lower())
    return hints


def _divides(node: NodeProto) -> bool:
    return node.op_type in ("Div", "Mod")


def _reads_as_mask(node: NodeProto, position: int, facts: Mapping[str, Fact]) -> bool:
    """As attention does, also where it is written out as `1.0 - mask`."""
    if node.op_type == "Sub" and position == 1 and (one := facts.get(node.input[0])):
        return one.values == (1,) and has_kind(one.type, "f")
    return _MASK_INPUTS.get(node.op_type) == position


def _axis_length(node: NodeProto, attribute: str, facts: Mapping[str, Fact]) -> list[Size]:
    data = facts.get(node.input[0])
    shape = data.type.shape or () if data and isinstance(data.type, TensorType) else ()
    axis = next((given.i for given in node.attribute if given.name == attribute), 0)
    return [shape[axis]] if -len(shape) <= axis < len(shape) else []


# The sizes that symbolic dimensions take in one run, and the one place that chooses them.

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


# Seeded inputs, made from a model's declared types.

Feeds = dict[str, Any]
Dims = Mapping[str, int | Sequence[int]]
Ranges = Mapping[str, tuple[float, float]]

MAX_ELEMENTS = 2**28
"""No larger input is generated."""

_DEEPEST = 6  # Each level of sequences or maps multiplies the values to draw.
_INTEGERS = ((0, 7), (0, 1), (1, 1), (0, 0))
_WORDS = ("a", "b", "cat", "Dog", "two words", "1", "42", "café")


class OptionError(BuildValueError):
    """A dimension, range or seed is not one that these inputs can take."""


def defaults_of(model: Model) -> Feeds:
    """The value of each input that has a default."""
    graph, inputs = model.bundle.proto.graph, model.inputs
    dense = {t.name: read(t, model.bundle.weights) for t in graph.initializer if t.name in inputs}
    sparse = (s for s in graph.sparse_initializer if s.values.name in inputs)
    return dense | {s.values.name: to_dense(s) for s in sparse}


def refuse_undecodable_names(model: Model) -> None:
    """Protobuf hands over bytes for a name that is not UTF-8, which no feed or report can use."""
    graph = model.bundle.proto.graph
    for value in (*graph.input, *graph.output):
        if not isinstance(value.name, str):
            raise BuildValueError(f"the name {value.name!r} is not UTF-8, as ONNX requires")


class InputMaker:
    """Makes the feeds of each trial. An input with a default keeps it, unless it has a range."""

    def __init__(
        self, model: Model, dims: Dims | None = None, ranges: Ranges | None = None, seed: int = 0
    ) -> None:
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise OptionError(f"the seed is an integer from 0 up, not {seed!r}")
        refuse_undecodable_names(model)
        declared = model.inputs
        self._seed = int(seed)
        self._ranges = _checked_ranges(ranges or {}, declared)
        kept = {k: value for k, value in defaults_of(model).items() if k not in self._ranges}
        self.types = {name: type for name, type in declared.items() if name not in kept}
        named = {size for type in declared.values() for _, size in named_axes(type)}
        known = {*named, *(name for size in named for name in names_in(size)), UNNAMED}
        self._dims = _checked_dims(dims or {}, known)
        self._pinned = sizes_of(kept, declared)
        self._hints = find_hints(model, self.types)
        self._model = model

    def attempts(self, trial: int) -> Iterator[tuple[Feeds, str]]:
        """Feeds for one trial, then more cautious ones, each with a note of what was changed."""
        tensors = [t for t in map(tensor_in, self.types.values()) if t and t.element in DTYPES]
        has_integers = any(kind_of(tensor.dtype) in "iu" for tensor in tensors)
        fixed = self._pinned | {k: listed[trial % len(listed)] for k, listed in self._dims.items()}
        chooser = SizeChooser(self._model, self.types, fixed)
        for sizes, change in chooser.choices(self._seed + 2 * trial, with_batch_of_one=trial == 1):
            yield self._feeds(trial, sizes, _INTEGERS[0]), change
            for low, high in _INTEGERS[1:] if has_integers else ():
                changes = filter(None, (change, f"integers from {low} to {high}"))
                yield self._feeds(trial, sizes, (low, high)), " and ".join(changes)

    def _feeds(self, trial: int, sizes: Sizes, integers: tuple[int, int]) -> Feeds:
        random = np.random.default_rng([self._seed, trial])
        feeds = {}
        for name, type in self.types.items():
            hints, limits = self._hints[name], self._ranges.get(name)
            draw = _Draw(random, trial, sizes, integers, hints, limits)
            try:
                feeds[name] = draw.value(type)
            except ValueError as error:
                message = f"input '{name}' cannot be generated: {error}"
                raise BuildValueError(printable(message)) from None
        return feeds


class _Draw:
    """Draws the value of one input in one trial."""

    def __init__(
        self,
        random: np.random.Generator,
        trial: int,
        sizes: Sizes,
        integers: tuple[int, int],
        hints: Hints,
        limits: tuple[float, float] | None,
    ) -> None:
        self._random, self._trial, self._sizes = random, trial, sizes
        self._integers, self._hints, self._limits = integers, hints, limits

    def value(self, type: Type, depth: int = 0) -> Any:
        count = (2, 1, 3)[self._trial % 3]
        if depth > _DEEPEST:
            raise ValueError(f"its containers nest over {_DEEPEST} deep, so give it a value")
        if isinstance(type, OptionalType):
            return None if self._trial % 3 == 1 else self.value(type.item, depth)
        if isinstance(type, SequenceType):
            return [self.value(type.item, depth + 1) for _ in range(count + 1)]
        if isinstance(type, MapType):
            keys = _WORDS if DTYPES.get(type.key) == np.dtype(object) else range(8)
            return {key: self.value(type.item, depth + 1) for key in keys[: count + 2]}
        tensor = type.dense if isinstance(type, SparseType) else type
        if not isinstance(tensor, TensorType) or tensor.element not in DTYPES:
            raise ValueError(f"its type is {type}, so give it a value")
        shape = shape_of((None, None) if tensor.shape is None else tensor.shape, self._sizes)
        if math.prod(shape) > MAX_ELEMENTS:
            raise ValueError(f"{tensor[shape]} has more than {MAX_ELEMENTS:,} elements")
        return np.asarray(self._elements(tensor.dtype, shape), tensor.dtype)

    def _elements(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
        kind = kind_of(dtype)
        if kind == "O":
            return self._random.choice(np.array(_WORDS, object), shape)
        if self._hints.is_mask and not self._limits and shape and shape[-1]:
            # Each row starts with a one. Attention to nothing at all has no agreed result.
            lengths = self._random.integers(1, shape[-1], (*shape[:-1], 1), endpoint=True)
            return (np.arange(shape[-1]) < lengths).astype(np.uint8).astype(dtype)
        if kind == "b" and math.prod(shape) == 1 and not self._limits and self._trial < 2:
            return np.full(shape, self._trial == 0)  # Both branches of an If get a turn.
        if kind in "biu":
            return self._random.integers(*self._bounds(dtype), shape, endpoint=True).astype(dtype)
        if kind == "c":
            return self._reals(dtype, shape) + 1j * self._reals(dtype, shape)
        return self._reals(dtype, shape).astype(dtype)

    def _bounds(self, dtype: np.dtype[Any]) -> tuple[int, int]:
        least, most = 0, 1
        if dtype.kind != "b":
            least, most = int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)
        if self._limits:
            low, high = math.ceil(self._limits[0]), math.floor(self._limits[1])
            if not least <= low <= high <= most:
                raise ValueError(f"the range {self._limits} does not fit {dtype}")
            return low, high
        hints = self._hints
        ends = [shape_of([size], self._sizes)[0] - 1 for size in hints.indexed]
        ends += (shape_of([size], self._sizes)[0] for size in hints.counted)
        high = max(0, min(self._integers[1], most, *ends))
        low = 1 if hints.is_divisor or hints.counted else min(self._integers[0], high)
        return low, max(low, high)

    def _reals(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        if self._limits:
            low, high = self._limits
            if max(-low, high) > float(ml_dtypes.finfo(dtype).max):
                raise ValueError(f"the range {self._limits} does not fit {dtype}")
            # Halved, since the width of the widest range is no finite number.
            return np.asarray(2 * self._random.uniform(low / 2, high / 2, shape))
        values = np.asarray(self._random.standard_normal(shape))
        return values if ml_dtypes.finfo(dtype).min < 0 else np.asarray(np.exp(values))


def _checked_dims(dims: Dims, known: Collection[str]) -> dict[str, list[int]]:
    checked = {}
    for name, given in dims.items():
        name = UNNAMED if name in NO_NAMES else name
        _refuse_unknown(name, known, "no input has the dimension")
        listed = list(given) if isinstance(given, Sequence) else [given]
        if not listed or not all(isinstance(size, Integral) and size >= 0 for size in listed):
            raise OptionError(f"dimension {name!r} needs a size or a list of sizes: {given!r}")
        checked[name] = list(map(int, listed))
    return checked


def _checked_ranges(ranges: Ranges, known: Collection[str]) -> Ranges:
    for name, given in ranges.items():
        _refuse_unknown(name, known, "the model has no input")
        ends = list(given) if isinstance(given, tuple | list) else []
        is_pair = len(ends) == 2 and all(isinstance(x, Real) and math.isfinite(x) for x in ends)
        if not is_pair or ends[0] > ends[1]:
            raise OptionError(f"the range of {name!r} is (lowest, highest), not {given!r}")
    return ranges


def _refuse_unknown(name: str, known: Collection[str], problem: str) -> None:
    if name not in known:
        raise OptionError(f"{problem} {name!r}{did_you_mean(str(name), set(known) - {UNNAMED})}")
