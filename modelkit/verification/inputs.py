"""Seeded inputs, made from a model's declared types."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import ml_dtypes
import numpy as np

from modelkit.errors import BuildValueError, did_you_mean, printable
from modelkit.infer.shapes import tensor_in
from modelkit.model import Model
from modelkit.protos.elements import DTYPES, Array, kind_of
from modelkit.protos.tensors import to_dense
from modelkit.protos.types import (
    NO_NAMES,
    MapType,
    OptionalType,
    SequenceType,
    SparseType,
    TensorType,
    Type,
)
from modelkit.protos.weights import read
from modelkit.verification.hints import Hints, find_hints
from modelkit.verification.sizes import (
    UNNAMED,
    SizeChooser,
    Sizes,
    named_axes,
    names_in,
    shape_of,
    sizes_of,
)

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
