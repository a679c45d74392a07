"""Variations of ordinary inputs, which show what a normal distribution at small sizes does not."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from modelkit.protos.elements import Array, kind_of
from modelkit.verification.inputs import (
    MAX_ELEMENTS,
    Attempt,
    Feeds,
    Reading,
    arrays_in,
    integer_limits,
)

PEAKS = (0.0003, 20.0, 400.0)
"""The largest magnitudes of inputs that are tiny, large, and as large as data usually gets."""


_IN_TURN = 4
_MOST_SIZES = 6
_MOST_ROUNDS = 32
_ELEMENTS_IN_ROUNDS = 2**20
_MOST_THRESHOLDS = 64
EXACT_INTEGERS = 2**53  # onnxruntime computes with larger ones as doubles.

_Change = Callable[[str, Array], Any]
"""Gives an input's new elements, from its name and its ordinary ones."""


class Probe(NamedTuple):
    description: str
    choices: Iterable[Feeds]
    """The first that the model takes is used."""
    is_ordinary: bool = False
    """Whether its floats are as those of a trial."""
    is_scaled: bool = False
    """Whether its values may be large enough to overflow."""
    is_filled: bool = False
    """Whether an input is all zeros, or all ones."""
    peak: float | None = None


class Prober:
    """Each method gives the probes of one kind. `others` are of the models it is compared with."""

    def __init__(self, attempt: Attempt, others: Collection[Reading] = ()) -> None:
        self._feeds, self._draw = attempt.feeds, attempt.draw
        self._maker = maker = attempt.draw.maker
        self._uses, self._readings = maker.reading.uses, [maker.reading, *others]
        self._chooser = maker.chooser(attempt.draw.trial)
        self._random = np.random.default_rng([maker.seed, attempt.draw.trial, 1])
        kinds = {
            name: kind_of(x.dtype)
            for name, v in self._feeds.items()
            for x in arrays_in(v)
            if x.size
        }
        free = {k: kind for k, kind in kinds.items() if k not in maker.ranges}
        self._floats = [k for k, kind in free.items() if kind == "f" and not self._uses[k].is_size]
        self._integers = [k for k, kind in free.items() if kind in "iu" and self._is_number(k)]
        self._indices = [
            k for k, kind in free.items() if kind in "iu" and self._draw.axis_length(k)
        ]
        self._strings = [k for k, kind in free.items() if kind == "O"]
        self._masks = [k for k in self._integers if self._uses[k].is_inverted]
        self._ranged = [k for k, kind in kinds.items() if k not in free and kind in "iuf"]

    def zeros(self) -> Iterator[Probe]:
        return filled(self._feeds, 0, self._maker.reading, self._maker.ranges)

    def scales(self, peaks: Iterable[float] = PEAKS, rounds: int = 1) -> Iterator[Probe]:
        integers = [name for name in self._integers if name not in self._masks]
        for peak in peaks:
            groups = [self._floats + integers] if integers and peak > 1 else []
            groups += [self._floats] if self._floats else []
            for _ in range(self._rounds(8, rounds) if groups else 0):
                change = partial(self._scaled, peak)
                choices = [self._changed(group, change) for group in groups]
                yield Probe(f"values up to {peak:g}", choices, is_scaled=True, peak=peak)

    def centres(self) -> Iterator[Probe]:
        """Data as a model that standardizes its inputs expects them."""
        names = [name for name in (*self._floats, *self._integers) if self._uses[name].centres]
        for _ in range(self._rounds(8) if names else 0):
            yield Probe(
                "values around the model's means",
                [self._changed(names, self._centred)],
                is_scaled=True,
            )

    def words(self) -> Iterator[Probe]:
        """Each that a model knows, phrases of them, and others."""
        known = [word for reading in self._readings for word in reading.words]
        phrases = [" ".join(known[start : start + 4]) for start in range(0, len(known), 2)]
        for pool in (known, [*known, *phrases, "", "unknown"]) if known else ():
            yield from self._covering(
                "known words", self._strings, partial(_fixed, np.array(pool, object))
            )

    def signs(self) -> Iterator[Probe]:
        """For outputs that are finite only where a whole input is in a function's domain."""
        for low, high in ((0.0, 1.0), (1.0, PEAKS[1]), (-1.0, 0.0)) if self._floats else ():
            change = partial(self._uniform, low, high)
            yield Probe(f"values from {low:g} to {high:g}", [self._changed(self._floats, change)])

    def thresholds(self) -> Iterator[Probe]:
        """The model's own, their negatives and the neighbours of each; ties; the ends of ranges."""
        own = sorted({abs(n) for reading in self._readings for n in reading.thresholds} - {0, 1})
        own = own[:: 1 + len(own) // _MOST_THRESHOLDS]
        names = [*self._floats, *self._ranged, *(k for k in self._integers if k not in self._masks)]
        yield from self._covering(
            "thresholds and ties", names, partial(self._near, [0, 0.5, 1, *own])
        )

    def indices(self) -> Iterator[Probe]:
        yield from self._covering("indices at the ends of their axes", self._indices, self._ends)

    def integers(self) -> Iterator[Probe]:
        """As large as the model takes."""
        bounds = [EXACT_INTEGERS, 2**26, 2**13, 2**6]
        for _ in range(self._rounds(8) if self._integers else 0):
            changes = (partial(self._spanning, bound) for bound in bounds)
            yield Probe(
                "large integers",
                (self._changed(self._integers, c) for c in changes),
                is_scaled=True,
            )

    def nonfinite(self) -> Iterator[Probe]:
        for number in (math.nan, math.inf, -math.inf):
            pool = partial(_fixed, np.array([number, 1.5, -0.75]))
            yield from self._covering(str(number), self._floats, pool)

    def sizes(self) -> Iterator[Probe]:
        limits = {length for reading in self._readings for length in reading.lengths}
        limits = {length for length in limits if length <= MAX_ELEMENTS}
        for choices in self._chooser.variations(self._draw.choice, limits):
            feeds = (replace(self._draw, choice=c).feeds() for c in islice(choices, _MOST_SIZES))
            yield Probe("other sizes", feeds, is_ordinary=True)

    def _is_number(self, name: str) -> bool:
        uses = self._uses[name]
        return not (self._draw.axis_length(name) or uses.counted or uses.is_mask or uses.is_size)

    def _rounds(self, elements: int, least: int = 1) -> int:
        """How many probes give the smallest input so many elements, as far as that is cheap."""
        smallest = min((x.size for x in arrays_in(self._feeds) if x.size), default=elements)
        affordable = _ELEMENTS_IN_ROUNDS // (
            1 + self._chooser.outlook(self._draw.choice.sizes).elements
        )
        return max(1, min(max(least, math.ceil(elements / smallest)), affordable, _MOST_ROUNDS))

    def _covering(self, description: str, names: list[str], pool_of: _Change) -> Iterator[Probe]:
        """Probes that together give each input all the numbers of its pool, in a random order."""
        firsts = {name: next(arrays_in(self._feeds[name])) for name in names}
        pools = {name: pool_of(name, first) for name, first in firsts.items()}
        queues = {name: pool[:0] for name, pool in pools.items()}

        def next_of(name: str, x: Array) -> Array:
            missing = math.ceil((x.size - len(queues[name])) / len(pools[name]))
            copies = np.tile(pools[name], (max(missing, 0), 1))
            queue = np.concatenate([queues[name], self._random.permuted(copies, axis=1).ravel()])
            taken, queues[name] = np.split(queue, [x.size])
            return taken.reshape(x.shape)

        for _ in range(self._rounds(len(names) * max(map(len, pools.values()))) if names else 0):
            yield Probe(description, [self._changed(names, next_of)])

    def _changed(self, names: Iterable[str], change: _Change) -> Feeds:
        def changed(name: str, x: Array) -> Array:
            return np.asarray(change(name, x)).astype(x.dtype) if x.size else x

        with np.errstate(all="ignore"):
            return self._feeds | {
                k: with_arrays(self._feeds[k], partial(changed, k)) for k in names
            }

    def _limits(self, name: str, dtype: np.dtype[Any]) -> tuple[float, float]:
        if name in self._maker.ranges:
            return self._maker.ranges[name]
        if kind_of(dtype) == "f":  # Beyond single precision's square root, any product overflows.
            limits = ml_dtypes.finfo(dtype)
            return max(float(limits.min), -(2.0**63)), min(float(limits.max), 2.0**63)
        least, most = integer_limits(dtype)
        least = 1 if self._uses[name].is_divisor else least
        return max(least, -EXACT_INTEGERS), min(most, EXACT_INTEGERS)

    def _scaled(self, peak: float, name: str, x: Array) -> Array:
        values = self._random.standard_normal(x.shape)
        low, high = self._limits(name, x.dtype)
        values = values if low < 0 else np.abs(values)
        return np.asarray(np.clip(values / np.abs(values).max() * min(peak, high), low, high))

    def _centred(self, name: str, x: Array) -> Array:
        options = self._uses[name].centres
        centre, spread = options[self._random.integers(len(options))]
        noise = self._random.standard_normal(x.shape)
        try:
            values = np.broadcast_to(centre + spread * noise, x.shape)
        except ValueError:  # The input is reshaped or split first.
            values = np.mean(centre) + np.mean(spread) * noise
        return np.asarray(np.clip(values, *self._limits(name, x.dtype)))

    def _uniform(self, low: float, high: float, _: str, x: Array) -> Array:
        return self._random.uniform(low, high, x.shape)

    def _spanning(self, bound: int, name: str, x: Array) -> Array:
        """Each number of bits is as likely as any other."""
        low, high = self._limits(name, x.dtype)
        values = 2 ** self._random.uniform(0, math.log2(min(bound, high)) + 1, x.shape)
        signs = self._random.choice([-1, 1] if low < 0 else [1], x.shape)
        return np.asarray(np.clip(signs * values, low, high))

    def _near(self, thresholds: list[float], name: str, x: Array) -> Array:
        low, high = self._limits(name, x.dtype)
        given = np.array([*thresholds, *np.negative(thresholds), *self._maker.ranges.get(name, ())])
        if kind_of(x.dtype) == "f":
            with np.errstate(all="ignore"):
                given = given.astype(x.dtype).astype(float)
            steps = np.ldexp(float(ml_dtypes.finfo(x.dtype).eps), np.frexp(given)[1] - 1)
            steps[given == 0] = 0  # Its neighbours are subnormal, and runtimes may flush those.
        else:
            given, steps = np.round(given), np.ones(given.shape)
        pool = np.unique([given - steps, given, given + steps]) + 0.0
        return np.asarray(pool[(low <= pool) & (pool <= high)])

    def _ends(self, name: str, x: Array) -> Array:
        length = self._draw.axis_length(name) or 1
        return np.clip([0, length - 1, -1, -length], *self._limits(name, x.dtype))


def _fixed(pool: Array, *_: object) -> Array:
    return pool


def filled(
    feeds: Feeds, number: int, reading: Reading, kept: Collection[str] = ()
) -> Iterator[Probe]:
    """All inputs as zeros or ones, then each in turn. An epsilon or a masked row shows there."""

    def may_be_filled(name: str) -> bool:
        uses, kinds = reading.uses[name], {kind_of(x.dtype) for x in arrays_in(feeds[name])}
        is_special = uses.indexed or uses.counted or uses.is_size or uses.is_mask
        is_number = kinds == {"f"} or (kinds and kinds <= set("biu") and not uses.is_divisor)
        return bool(is_number and not is_special and name not in kept)

    names, fill = list(filter(may_be_filled, feeds)), partial(np.full_like, fill_value=number)
    for group in filter(None, [names, *([name] for name in names[:_IN_TURN] if len(names) > 1)]):
        changed = feeds | {name: with_arrays(feeds[name], fill) for name in group}
        yield Probe("ones" if number else "zeros", [changed], is_filled=True)


def with_arrays(value: Any, change: Callable[[Array], Array]) -> Any:
    """A tensor, or a sequence or a map of them, with each array changed."""
    if isinstance(value, list):
        return [with_arrays(item, change) for item in value]
    if isinstance(value, dict):
        return {key: with_arrays(item, change) for key, item in value.items()}
    return change(value) if isinstance(value, np.ndarray) else value
