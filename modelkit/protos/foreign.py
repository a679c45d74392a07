"""The arrays and models of other libraries, read without importing them."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import ml_dtypes
import numpy as np

from modelkit.errors import BuildTypeError, ModelkitError
from modelkit.protos.elements import Array

# The members of dlpack.h's `DLDataTypeCode` that ONNX has and NumPy lacks.
_NARROW_FLOATS = {
    4: ml_dtypes.bfloat16,
    10: ml_dtypes.float8_e4m3fn,
    11: ml_dtypes.float8_e4m3fnuz,
    12: ml_dtypes.float8_e5m2,
    13: ml_dtypes.float8_e5m2fnuz,
    14: ml_dtypes.float8_e8m0fnu,
}
_UNSIGNED = 1
_REFUSALS = (TypeError, ValueError, RuntimeError, BufferError)


def is_array(value: Any) -> bool:
    """Whether a value offers its elements as an array, and so has an element type of its own."""
    return hasattr(value, "__array__") or hasattr(value, "__dlpack__")


def as_ir_model(value: Any) -> Any:
    """The `onnx_ir.Model` that a value is or, as PyTorch's `ONNXProgram`, holds. Otherwise None."""
    ir, model = sys.modules.get("onnx_ir"), getattr(value, "model", value)
    return model if ir and isinstance(model, ir.Model) else None


def to_numpy(value: Any) -> Array:
    """The elements of such a value, without a copy where its library allows."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    try:
        if hasattr(value, "resolve_neg"):  # torch keeps gradients, and signs, outside the data.
            value = value.detach().resolve_conj().resolve_neg().cpu()
        if hasattr(value, "__array__"):
            try:
                return np.asarray(value)
            except _REFUSALS as error:
                if isinstance(error, ModelkitError) or not hasattr(value, "__dlpack__"):
                    raise
        export = _Export(value.detach() if hasattr(value, "detach") else value)
        array = np.from_dlpack(export)
    except ModelkitError:
        raise
    except _REFUSALS as error:
        raise BuildTypeError(f"cannot read a {type(value).__name__} as an array: {error}") from None
    return array.view(export.dtype) if export.dtype else array


class _Tensor(ctypes.Structure):
    """dlpack.h's `DLTensor`, as far as its element type."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


_API = ctypes.PYFUNCTYPE
_name_of = _API(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_address_in = _API(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
# In a versioned capsule, the tensor follows a version, two pointers and the flags.
_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 16 + 2 * ctypes.sizeof(ctypes.c_void_p)}


class _Export:
    """An array's DLPack export, in which a float that NumPy lacks is labelled as plain bits."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self.dtype: Any = None

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._value.__dlpack__(**options)
        if (name := _name_of(capsule)) in _OFFSETS:
            tensor = _Tensor.from_address(_address_in(capsule, name) + _OFFSETS[name])
            self.dtype = _NARROW_FLOATS.get(tensor.code)
            if self.dtype:
                tensor.code = _UNSIGNED
        return capsule
