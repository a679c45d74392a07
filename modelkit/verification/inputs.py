"""The one generator of inputs. It reads their types and how the graph uses them, never a name."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from numbers import Integral, Real
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from modelkit.errors import BuildValueError, ModelkitError, did_you_mean, printable
from modelkit.graph.evaluate import constant_data
from modelkit.graph.nodes import Node, Slot
from modelkit.graph.queries import attributes_of, operand, result, upstream
from modelkit.graph.queries import shape_of as inferred_shape
from modelkit.infer.call import all_numbers
from modelkit.infer.facts import MAX_KNOWN, tensor_in
from modelkit.model import Model, open_graph
from modelkit.protos.elements import DTYPES, Array, kind_of
from modelkit.protos.nodes import attribute_value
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
    has_kind,
)
from modelkit.protos.weights import read
from modelkit.verification.sizes import (
    UNNAMED,
    Choice,
    SizeChooser,
    named_axes,
    names_in,
    shape_of,
    size_of,
    sizes_of,
)

Feeds = dict[str, Any]
Dims = Mapping[str, int | str | Sequence[int | str]]
Ranges = Mapping[str, tuple[float, float]]

MAX_ELEMENTS = 2**28
"""No larger input is generated."""

_DEEPEST = 6  # Each level of sequences or maps multiplies the values to draw.
_INTEGERS = ((0, 7), (0, 1), (1, 1), (0, 0))
_COMPARED = (
    *("alpha", "lambd", "threshold", "min", "max", "starts", "ends"),
    *("cats_", "keys_", "pool_", "nodes_values", "string_vocabulary", "int64_vocabulary"),
)
"""How the names of the attributes start that an operator compares its input with."""
_WORDS = ("a", "b", "cat", "Dog", "two words", "1", "42", "café")


@dataclass
class Uses:
    """What the uses of an input say about the values that suit it."""

    indexed: list[Size] = field(default_factory=list)
    """The lengths of the axes that it is an index into."""
    counted: list[Size] = field(default_factory=list)
    """The lengths of the axes of which it says how much is in use."""
    is_divisor: bool = False
    is_mask: bool = False
    """An operator takes it as ones and zeros."""
    is_inverted: bool = False
    """It is subtracted from 1.0, as a mask is where attention is written out."""
    is_size: bool = False
    """It decides sizes or iterations, so a large value would take memory or time."""
    centres: list[tuple[Array, Array | float]] = field(default_factory=list)
    """The constants that are subtracted from it, each with what the difference is divided by."""


class Reading:
    """What a model's graph says about its inputs."""

    def __init__(self, model: Model) -> None:
        self.uses: defaultdict[str, Uses] = defaultdict(Uses)
        self.thresholds: set[float] = set()
        """The numbers at which a result changes course."""
        self.words: dict[str, None] = {}
        """The strings that a model knows."""
        self.lengths: set[int] = set()
        """The sizes past which a model may do something else."""
        for _, size in (axis for type in model.inputs.values() for axis in named_axes(type)):
            self.lengths.update(map(int, re.findall(r"\b\d{1,9}\b", size)))  # As in min(N, 64).
        with suppress(ModelkitError):  # A model that is at fault still gets inputs.
            flat = model.inline_functions() if model.bundle.proto.functions else model
            self._root = open_graph(flat).root
            nodes = [node for node in self._root.all_nodes() if node.inputs and node.inputs[0]]
            for node in nodes:
                self._read_uses(node)
                self._read_constants(node)
                self._read_centre(node)
            ports = (
                (n, slot) for n in nodes for i in n.traits.sized_by for slot in n.inputs[i:][:1]
            )
            # The floats that NonZero or NonMaxSuppression reads cannot make its result large.
            sizes = (
                s for n, s in ports if s and not (n.traits.jumps and has_kind(s.fact.type, "f"))
            )
            for uses in self._uses_of(sizes, _numbers_read):
                uses.is_size = True

    def _uses_of(
        self, slots: Iterable[Slot | None], through: Callable[[Node], Sequence[Slot | None]]
    ) -> list[Uses]:
        sources = upstream(filter(None, slots), through)
        return [self.uses[slot.name] for slot in sources if slot in self._root.inputs]

    def _read_uses(self, node: Node) -> None:
        def at(position: int | None) -> list[Uses]:
            return self._uses_of([] if position is None else node.inputs[position:][:1], _copied)

        traits = node.traits
        for uses in at(traits.indices):
            uses.indexed += (lengths := _axis_length(node, "axis"))
            self.lengths.update(length for length in lengths if isinstance(length, int))
        for uses in at(4 if traits.recurrent else None):
            uses.counted += _axis_length(node, "layout")
        for uses in at(traits.mask):
            uses.is_mask = True
        for uses in at(1 if node.op_type in ("Div", "Mod") else None):
            uses.is_divisor = True
        for uses in at(1 if node.op_type == "Sub" else None):
            one = operand(node).fact
            uses.is_inverted |= one.values == (1,) and has_kind(one.type, "f")

    def _read_constants(self, node: Node) -> None:
        # An input is shifted to where a function bends, and a position by the length of a window.
        is_shift = node.op_type in ("Add", "Sub") and (
            has_kind(operand(node).fact.type, "iu") or self._uses_of(node.inputs, _copied)
        )
        if not (node.traits.has_thresholds or is_shift or node.op_type == "Slice"):
            return
        few = (s for s in node.inputs if s and _count(inferred_shape(s)) <= MAX_KNOWN)
        settings = (a for name, a in attributes_of(node).items() if name.startswith(_COMPARED))
        for array in map(np.asarray, [*map(constant_data, few), *map(attribute_value, settings)]):
            values = array.ravel().tolist()
            self.words |= {word: None for word in values if isinstance(word, str)}
            if kind_of(array.dtype) in "iu":
                self.lengths.update(map(abs, values))
            if kind_of(array.dtype) in "iuf" and node.op_type != "Slice":
                self.thresholds.update(filter(math.isfinite, values))
        self.lengths.add(len(self.words))  # Enough rows for each word to have one.

    def _read_centre(self, node: Node) -> None:
        """A model that standardizes an input says where its data lie."""
        if (
            node.op_type not in ("Add", "Sub")
            or (shift := _constant_floats(node.inputs[1])) is None
        ):
            return
        spread: Array | float = 1.0
        for use in (use for use in result(node).uses if isinstance(use, Node)):
            factor = _constant_floats(use.inputs[1]) if use.op_type in ("Div", "Mul") else None
            if factor is not None and factor.all():
                spread = factor if use.op_type == "Div" else 1 / factor.astype(float)
        for uses in self._uses_of(node.inputs[:1], _copied):
            uses.centres.append((shift if node.op_type == "Sub" else -shift.astype(float), spread))


def _constant_floats(slot: Slot | None) -> Array | None:
    return constant_data(slot) if slot and has_kind(slot.fact.type, "f") else None


def _count(shape: Sequence[Size] | None) -> float:
    return math.prod(shape) if all_numbers(shape) else math.inf


def _copied(node: Node) -> Sequence[Slot | None]:
    """The inputs whose elements a node hands on."""
    if node.op_type == "Concat":
        return node.inputs
    return node.inputs[:1] if node.traits.rearranges or node.op_type == "Cast" else ()


def _numbers_read(node: Node) -> Sequence[Slot | None]:
    """The inputs whose size a node's result may grow with, short of a layer of a network."""
    traits = node.traits
    is_flag = any(slot and has_kind(slot.fact.type, "b") for slot in node.outputs)
    gives_places = traits.reads_shape or (traits.jumps and not traits.elementwise)
    return () if is_flag or gives_places or traits.contracts else node.inputs


def _axis_length(node: Node, attribute: str) -> list[Size]:
    shape, given = inferred_shape(operand(node)) or (), attributes_of(node).get(attribute)
    axis = given.i if given else 0
    return [shape[axis]] if -len(shape) <= axis < len(shape) and shape[axis] else []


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


class Attempt(NamedTuple):
    """Feeds, with what was changed from the usual ones and the means to draw their like."""

    feeds: Feeds
    change: str
    draw: Draw


class InputMaker:
    """Makes the feeds of each trial. An input with a default keeps it, unless it has a range."""

    def __init__(
        self, model: Model, dims: Dims | None = None, ranges: Ranges | None = None, seed: int = 0
    ) -> None:
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise OptionError(f"the seed is an integer from 0 up, not {seed!r}")
        refuse_undecodable_names(model)
        declared = model.inputs
        self.seed = int(seed)
        self.ranges = _checked_ranges(ranges or {}, declared)
        kept = {k: value for k, value in defaults_of(model).items() if k not in self.ranges}
        self.types = {name: type for name, type in declared.items() if name not in kept}
        named = {size for type in declared.values() for _, size in named_axes(type)}
        known = {*named, *(name for size in named for name in names_in(size)), UNNAMED}
        self._dims = _checked_dims(dims or {}, known)
        self._pinned = sizes_of(kept, declared)
        self.accepted: list[Choice] = []
        """The sizes of earlier trials, for a model that takes no others."""
        self._choosers: dict[object, SizeChooser] = {}
        self._model, self.reading = model, Reading(model)

    def attempts(self, trial: int) -> Iterator[Attempt]:
        """Feeds for one trial, then more cautious ones."""
        tensors = [t for t in map(tensor_in, self.types.values()) if t and t.element in DTYPES]
        has_integers = any(kind_of(tensor.dtype) in "iu" for tensor in tensors)
        choices = self.chooser(trial).choices(self.seed + 2 * trial, with_batch_of_one=trial == 1)
        for choice in chain(choices, [] if self._dims else self.accepted[:1]):
            for integers in [None, *_INTEGERS] if has_integers else [None]:
                draw = Draw(self, trial, choice, integers)
                bounds = integers and "integers from {} to {}".format(*integers)
                yield Attempt(
                    draw.feeds(), " and ".join(filter(None, (choice.change, bounds))), draw
                )

    def chooser(self, trial: int) -> SizeChooser:
        given = {name: listed[trial % len(listed)] for name, listed in self._dims.items()}
        if (key := tuple(given.values())) not in self._choosers:
            self._choosers[key] = SizeChooser(self._model, self.types, {**self._pinned, **given})
        return self._choosers[key]


@dataclass
class Draw:
    """Draws ordinary values for the inputs of one trial."""

    maker: InputMaker
    trial: int
    choice: Choice
    integers: tuple[int, int] | None
    """Bounds for all integers, where the model has refused those that their uses suggest."""

    def feeds(self) -> Feeds:
        self._random = np.random.default_rng([self.maker.seed, self.trial])
        feeds = {}
        for name, type in self.maker.types.items():
            try:
                feeds[name] = self._value(name, type)
            except ValueError as error:
                message = f"input '{name}' cannot be generated: {error}"
                raise BuildValueError(printable(message)) from None
        return feeds

    def axis_length(self, name: str) -> int | None:
        """The shortest that an input is an index into."""
        return min(self._numbers(self.maker.reading.uses[name].indexed), default=None)

    @property
    def _words(self) -> Sequence[str]:
        return list(self.maker.reading.words) or _WORDS

    def _numbers(self, lengths: list[Size]) -> list[int]:
        return [
            n for length in lengths if (n := size_of(str(length), self.choice.sizes)) is not None
        ]

    def _value(self, name: str, type: Type, depth: int = 0) -> Any:
        count = (2, 1, 3)[self.trial % 3]
        if depth > _DEEPEST:
            raise ValueError(f"its containers nest over {_DEEPEST} deep, so give it a value")
        if isinstance(type, OptionalType):
            return None if self.trial % 3 == 1 else self._value(name, type.item, depth)
        if isinstance(type, SequenceType):
            return [self._value(name, type.item, depth + 1) for _ in range(count + 1)]
        if isinstance(type, MapType):
            keys = self._words if DTYPES.get(type.key) == np.dtype(object) else range(8)
            return {key: self._value(name, type.item, depth + 1) for key in keys[: count + 2]}
        tensor = type.dense if isinstance(type, SparseType) else type
        if not isinstance(tensor, TensorType) or tensor.element not in DTYPES:
            raise ValueError(f"its type is {type}, so give it a value")
        shape = shape_of((None, None) if tensor.shape is None else tensor.shape, self.choice.sizes)
        if math.prod(shape) > MAX_ELEMENTS:
            raise ValueError(f"{tensor[shape]} has more than {MAX_ELEMENTS:,} elements")
        return np.asarray(self._elements(name, tensor.dtype, shape)).astype(tensor.dtype)

    def _elements(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
        kind, limits = kind_of(dtype), self.maker.ranges.get(name)
        if kind == "O":
            return self._random.choice(np.array(self._words, object), shape)
        if kind in "fc":
            real = self._reals(dtype, shape, limits)
            return real + 1j * self._reals(dtype, shape, limits) if kind == "c" else real
        least, most = (0, 1) if kind == "b" else integer_limits(dtype)
        if limits:
            low, high = math.ceil(limits[0]), math.floor(limits[1])
            if not least <= low <= high <= most:
                raise ValueError(f"the range {limits} does not fit {dtype}")
            return self._random.integers(low, high, shape, endpoint=True)
        if kind == "b" and math.prod(shape) == 1 and self.trial < 2:
            return np.full(shape, self.trial == 0)  # Both branches of an If get a turn.
        return self._integers(name, shape, most)

    def _integers(self, name: str, shape: tuple[int, ...], most: int) -> Array:
        uses, length = self.maker.reading.uses[name], self.axis_length(name)
        is_number = uses.indexed or uses.counted or uses.is_divisor
        if (uses.is_mask or uses.is_inverted) and not is_number and shape and shape[-1]:
            # Each row starts with a one. Attention to nothing at all has no agreed result.
            lengths = self._random.integers(1, shape[-1], (*shape[:-1], 1), endpoint=True)
            return (np.arange(shape[-1]) < lengths).astype(np.uint8)
        low, high = self.integers or _INTEGERS[0]
        if length is not None:
            high = min(high, length - 1) if self.integers or uses.is_size else length - 1
        high = max(0, min(high, most, *self._numbers(uses.counted)))
        low = 1 if uses.is_divisor or uses.counted else min(low, high)
        count, span = math.prod(shape), max(low, high) - low + 1
        if not uses.indexed:
            return self._random.integers(low, low + span, shape)
        # No index comes twice before each has come once.
        return low + np.resize(self._random.choice(span, min(count, span), replace=False), shape)

    def _reals(
        self, dtype: np.dtype[Any], shape: tuple[int, ...], limits: tuple[float, float] | None
    ) -> Array:
        if limits:
            low, high = limits
            if max(-low, high) > float(ml_dtypes.finfo(dtype).max):
                raise ValueError(f"the range {limits} does not fit {dtype}")
            # Halved, since the width of the widest range is no finite number.
            return np.asarray(2 * self._random.uniform(low / 2, high / 2, shape))
        values = np.asarray(self._random.standard_normal(shape))
        return values if ml_dtypes.finfo(dtype).min < 0 else np.asarray(np.exp(values))


def arrays_in(value: Any) -> Iterator[Array]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from arrays_in(item)


def integer_limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    limits = ml_dtypes.iinfo(dtype)
    return int(limits.min), int(limits.max)


def _checked_dims(dims: Dims, known: Collection[str]) -> dict[str, list[int | str]]:
    checked: dict[str, list[int | str]] = {}
    for name, given in dims.items():
        name = UNNAMED if name in NO_NAMES else name
        _refuse_unknown(name, known, "no input has the dimension")
        listed = (
            list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]
        )
        if not listed or not all(
            isinstance(n, str) or (isinstance(n, Integral) and n >= 0) for n in listed
        ):
            raise OptionError(
                f"dimension {name!r} needs a size, a formula or a list of those: {given!r}"
            )
        for other in (other for formula in listed for other in names_in(str(formula))):
            _refuse_unknown(
                other, set(known) - {name}, f"{name!r} cannot follow from the dimension"
            )
        checked[name] = [size if isinstance(size, str) else int(size) for size in listed]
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
