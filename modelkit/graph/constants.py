"""The tensors of a graph's constants. Those that are equal bit for bit are stored once."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
from onnx import TensorProto

from modelkit.protos.elements import Array
from modelkit.protos.tensors import from_array
from modelkit.protos.weights import HOLD_ABOVE, read, store

_SAMPLES = 64
_CANDIDATES = 8  # Bounds the comparisons among large arrays that agree wherever they are sampled.
_CHUNK = 1 << 20


class Constants:
    def __init__(self) -> None:
        self.weights: dict[str, Array] = {}
        self._small: dict[Hashable, TensorProto] = {}
        self._large: dict[Hashable, list[TensorProto]] = {}

    def tensor(self, array: Array) -> TensorProto:
        """The one unnamed tensor with this array's type, shape and bits."""
        is_text = array.dtype.hasobject
        if is_text or array.nbytes <= HOLD_ABOVE:
            content = tuple(array.flat) if is_text else array.tobytes()
            key = (array.dtype, array.shape, content)
            tensor = self._small.get(key)
            if tensor is None:
                tensor = self._small[key] = from_array(array)
            return tensor
        sample = array.flat[:: array.size // _SAMPLES | 1].tobytes()
        candidates = self._large.setdefault((array.dtype, array.shape, sample), [])
        for candidate in candidates[-_CANDIDATES:]:
            if _same_bits(array, read(candidate, self.weights)):
                return candidate
        candidates.append(store(array, "", self.weights))
        return candidates[-1]


def _same_bits(a: Array, b: Array) -> bool:
    if a.__array_interface__ == b.__array_interface__:
        return True
    # Buffered, so that comparing two large arrays needs no third.
    chunks = np.nditer([a, b], ["external_loop", "buffered"], buffersize=_CHUNK)
    return all(left.tobytes() == right.tobytes() for left, right in chunks)
