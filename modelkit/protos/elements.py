"""The element types of the installed onnx, and their NumPy counterparts."""

from __future__ import annotations

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from modelkit.errors import BuildTypeError

Array = NDArray[Any]

ELEMENT_NAMES: dict[int, str] = {code: name.lower() for name, code in TensorProto.DataType.items()}
"""How ONNX text spells each element type, `undefined` included."""

DTYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(helper.tensor_dtype_to_np_dtype(code)) for code in ELEMENT_NAMES if code
}

_CODES = {dtype: code for code, dtype in DTYPES.items()}


def element_code(spec: Any) -> int:
    """The `TensorProto` constant for a modelkit type, a NumPy dtype, or such a constant."""
    if isinstance(spec, np.dtype) and spec in _CODES:
        return _CODES[spec]
    if isinstance(spec, int | np.integer) and not isinstance(spec, bool):
        if int(spec) in DTYPES:
            return int(spec)
        raise BuildTypeError(f"{spec} is not an element type of the installed onnx")
    try:
        dtype = None if spec is None else np.dtype(spec)
    except (TypeError, ValueError):
        dtype = None
    if dtype is None:
        raise BuildTypeError(f"expected an element type such as mk.float32, not {spec!r}")
    if dtype.kind in "UST":
        return TensorProto.STRING
    if dtype.newbyteorder("=") not in _CODES:
        raise BuildTypeError(f"ONNX has no element type for NumPy's {dtype}")
    return _CODES[dtype.newbyteorder("=")]


def element_name(code: int) -> str:
    return ELEMENT_NAMES.get(code, f"element type {code}")


@cache
def kind_of(dtype: np.dtype[Any]) -> str:
    """NumPy's `dtype.kind` (one of `biufcO`), made to hold for the ml_dtypes types too."""
    for prefix, kind in (("int", "i"), ("uint", "u"), ("float", "f"), ("bfloat", "f")):
        if dtype.name.startswith(prefix):
            return kind
    return dtype.kind


def is_numpy_own(dtype: np.dtype[Any]) -> bool:
    """False for the types of ml_dtypes. `isbuiltin` is no guide: a copy of a dtype loses it."""
    return dtype.type.__module__ == "numpy"


@cache
def bit_width(code: int) -> int:
    """The bits that one element takes in `raw_data`."""
    dtype = DTYPES[code]
    if kind_of(dtype) == "f":
        return int(ml_dtypes.finfo(dtype).bits)
    if kind_of(dtype) in "iu":
        return int(ml_dtypes.iinfo(dtype).bits)
    return 8 * dtype.itemsize


def byte_count(code: int, count: int) -> int:
    """The bytes that `count` elements take in `raw_data`."""
    return -(-count * bit_width(code) // 8)
