"""The tensors of a graph's constants. Those that are equal bit for bit are stored once."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
from onnx import TensorProto

from modelkit.infer.facts import Fact, fact_of
from modelkit.protos.elements import Array
from modelkit.protos.tensors import from_array
from modelkit.protos.weights import HOLD_ABOVE, read, store

_SAMPLES = 64
_CANDIDATES = 8  # Bounds the comparisons among large arrays that agree wherever they are sampled.
_CHUNK = 1 << 20


class Constants:
    def __init__(self) -> None:
        self.weights: dict[str, Array] = {}
        self._small: dict[Hashable, tuple[TensorProto, Fact]] = {}
        self._large: dict[Hashable, list[TensorProto]] = {}

    def entry(self, array: Array) -> tuple[TensorProto, Fact]:
        """The one unnamed tensor with this array's type, shape and bits, and its fact."""
        dtype = array.dtype
        if array.nbytes <= HOLD_ABOVE or dtype.hasobject:
            key = dtype, array.shape, tuple(array.flat) if dtype.hasobject else array.tobytes()
            entry = self._small.get(key)
            if entry is None:
                entry = self._small[key] = from_array(array), fact_of(array)
            return entry
        sample = array.flat[:: array.size // _SAMPLES | 1].tobytes()
        candidates = self._large.setdefault((dtype, array.shape, sample), [])
        for candidate in candidates[-_CANDIDATES:]:
            if _same_bits(array, read(candidate, self.weights)):
                return candidate, fact_of(array)
        candidates.append(store(array, "", self.weights))
        return candidates[-1], fact_of(array)

    def tensor(self, array: Array) -> TensorProto:
        return self.entry(array)[0]


def _same_bits(a: Array, b: Array) -> bool:
    if a.__array_interface__ == b.__array_interface__:
        return True
    # Buffered, so that comparing two large arrays needs no third.
    chunks = np.nditer([a, b], ["external_loop", "buffered"], buffersize=_CHUNK)
    return all(left.tobytes() == right.tobytes() for left, right in chunks)
