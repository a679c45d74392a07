"""Doc strings and metadata entries, and the assumed sizes that are kept in them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
from onnx import ModelProto

from modelkit.errors import BuildTypeError, BuildValueError, ModelkitError, require_utf8

Metadata = Mapping[str, str]

_P = TypeVar("_P")


def set_metadata(proto: Any, changes: Mapping[str, str | None]) -> None:
    """Add, change or (with None) remove entries, keeping the order of the rest."""
    if not isinstance(changes, Mapping):
        raise BuildTypeError(f"metadata is a dict of strings, not {type(changes).__name__}")
    entries = {entry.key: entry for entry in proto.metadata_props}
    for key, value in changes.items():
        if not isinstance(key, str) or not isinstance(value, str | None):
            raise BuildTypeError(f"metadata holds strings, not {key!r}: {value!r}; use str()")
        require_utf8(key, value)
        if value is None:
            if key in entries:
                proto.metadata_props.remove(entries[key])
        elif key in entries:
            entries[key].value = value
        else:
            proto.metadata_props.add(key=key, value=value)


def metadata_of(proto: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in proto.metadata_props}


def noted(proto: _P, doc: str | None, metadata: Metadata | None) -> _P:
    """The same proto, given any doc string and entries."""
    if doc is not None and checked_text("doc", doc):
        proto.doc_string = doc  # type: ignore[attr-defined]
    if metadata is not None:
        set_metadata(proto, metadata)
    return proto


def has_notes(proto: Any) -> bool:
    return bool(proto.doc_string or proto.metadata_props)


def checked_text(role: str, value: Any) -> str:
    if not isinstance(value, str):
        raise BuildTypeError(f"{role} is a string, not {type(value).__name__}")
    require_utf8(value)
    return value


# The ranges that a model assumes for its named sizes, kept in its metadata.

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
