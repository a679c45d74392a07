"""The ranges that a model assumes for its named sizes, kept in its metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto

from modelkit.errors import BuildTypeError, BuildValueError, ModelkitError
from modelkit.protos.metadata import set_metadata

KEY = "modelkit.assume"


class Range(NamedTuple):
    """The least and the greatest value of a size, both included."""

    low: int = 0
    high: int | None = None

    def holds(self, size: int) -> bool:
        return self.low <= size and (self.high is None or size <= self.high)

    def overlap(self, other: Range) -> Range | None:
        highs = [high for high in (self.high, other.high) if high is not None]
        both = Range(max(self.low, other.low), min(highs, default=None))
        return both if both.holds(both.low) else None

    def __str__(self) -> str:
        return f"at least {self.low}" if self.high is None else f"from {self.low} to {self.high}"


Ranges = dict[str, Range]


def as_ranges(given: Any) -> Ranges:
    """The argument `assume`, checked."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise BuildTypeError(
            f"assume maps the names of sizes to ranges, as {{'N': (1, None)}} does, not {given!r}"
        )
    return {name: _as_range(name, pair) for name, pair in given.items()}


def read_ranges(model: ModelProto) -> Ranges:
    text = next((entry.value for entry in model.metadata_props if entry.key == KEY), "{}")
    try:
        return as_ranges(json.loads(text))
    except (ValueError, RecursionError, ModelkitError) as error:
        raise BuildValueError(f"the metadata entry {KEY!r} cannot be read: {error}") from None


def write_ranges(model: ModelProto, ranges: Ranges) -> None:
    if ranges != read_ranges(model):
        set_metadata(model, {KEY: json.dumps(ranges) if ranges else None})


def _as_range(name: str, pair: Any) -> Range:
    is_pair = isinstance(pair, list | tuple) and len(pair) == 2
    if not is_pair or not all(isinstance(end, int | np.integer | None) for end in pair):
        raise BuildTypeError(
            f"the range of {name!r} is (least, greatest), each an integer or None, not {pair!r}"
        )
    found = Range(int(pair[0] or 0), None if pair[1] is None else int(pair[1]))
    if not 0 <= found.low < 2**63 or not found.holds(found.low):
        raise BuildValueError(f"the size {name!r} cannot be {found}")
    return found
