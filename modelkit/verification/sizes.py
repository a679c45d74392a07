"""The sizes that symbolic dimensions take in one run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from modelkit.infer import dims
from modelkit.infer.shapes import sizes_in
from modelkit.protos.types import Type


def named_axes(type: Type) -> Iterator[tuple[int, str]]:
    for axis, size in enumerate(sizes_in(type)):
        if isinstance(size, str) and size != "?":  # Some exporters call every unknown size "?".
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
    return [] if dimension.isdecimal() else sorted(dims.names_in(dimension), key=dimension.find)


def size_of(dimension: str, sizes: Mapping[str, int]) -> int | None:
    """The size that a name or a formula stands for, if it is known."""
    if dimension.isdecimal():
        return sizes.get(dimension, int(dimension))
    size = dims.substitute(dimension, sizes)
    return max(0, size) if isinstance(size, int) else None
