"""Turn the values of Python, NumPy and other libraries into arrays, losing nothing."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto, numpy_helper

from modelkit.errors import BuildTypeError, BuildValueError, ModelkitError
from modelkit.protos.elements import DTYPES, Array, bit_width, element_code, is_numpy_own, kind_of

# The arrays and models of other libraries, read without importing them.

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


# Turn Python and NumPy values into arrays of an element type, refusing what would be lost.

_DEFAULT_CODES = {
    "b": TensorProto.BOOL,
    "i": TensorProto.INT64,
    "f": TensorProto.FLOAT,
    "c": TensorProto.COMPLEX64,
}

NUMERIC = frozenset(DTYPES.values()) - {np.dtype(object)}


def as_array(values: Any, dtype: Any = None) -> Array:
    """`values` as an array of `dtype`, which may be the very array that was passed in.

    Without `dtype`, NumPy values keep theirs, Python floats are float32 and Python ints int64.
    Floats round to the nearest. Anything else that does not fit is an error.
    """
    if dtype is None and type(values) is np.ndarray and values.dtype in NUMERIC:
        return values
    array, natural = _gather(values)
    code = natural if dtype is None else element_code(dtype)
    target = DTYPES[code]
    if code == TensorProto.STRING:
        if natural != code and array.size:
            raise BuildTypeError(f"expected strings, not {DTYPES[natural]} values")
        return array.astype(object, copy=False)
    if natural == TensorProto.STRING and array.size:
        raise BuildTypeError(f"expected {target} values, not strings such as {array.flat[0]!r}")
    if array.dtype == target or not array.size:
        return array.astype(target, copy=False)
    if kind_of(DTYPES[natural]) == "c" and kind_of(target) != "c":
        array = array.astype(np.complex128)
        _refuse(array, array.imag != 0, target)
        array = array.real
    with np.errstate(all="ignore"):
        return _to_integers(array, target) if kind_of(target) in "biu" else _to_floats(array, code)


def _gather(values: Any) -> tuple[Array, int]:
    """An array that holds `values` exactly, and the element type that they have by default."""
    if hasattr(values, "mask") and np.ma.is_masked(values):
        raise BuildValueError("ONNX has no masked arrays; fill in the masked values first")
    if is_array(values):
        values = array = to_numpy(values)
        if array.dtype != object:
            return array, element_code(array.dtype)
    elif hasattr(_first_item(values), "__dlpack__"):
        values = _with_numpy_rows(values)
    try:
        items = np.array(values, dtype=object)
    except ValueError as error:
        raise BuildValueError(f"the rows of a tensor must be equally long: {error}") from None
    except RuntimeError as error:  # As torch raises for a trainable tensor among numbers.
        raise BuildTypeError(f"cannot read an item of the list: {error}") from None
    classes = set(map(type, items.flat))
    if any(issubclass(cls, np.ndarray) for cls in classes) and not any(map(np.ndim, items.flat)):
        classes = {np.asarray(item).dtype.type for item in items.flat}
    if any(issubclass(cls, list | tuple | np.ndarray) for cls in classes):
        raise BuildValueError("the rows of a tensor must be equally long")
    if all(issubclass(cls, str | bytes) for cls in classes):
        is_text = bool(classes) or isinstance(values, np.ndarray)
        return items, TensorProto.STRING if is_text else TensorProto.FLOAT
    kinds = {_kind_of_class(cls) for cls in classes}
    if isinstance(first := _first_item(values), np.ndarray | np.generic) and first.dtype != object:
        array = np.array(values)
        if array.dtype != object:
            return array, element_code(array.dtype)
    return items, _DEFAULT_CODES[max(kinds, key="bifc".index)]


def _kind_of_class(cls: type) -> str:
    if issubclass(cls, str | bytes):
        raise BuildTypeError("a tensor cannot mix strings and numbers")
    for base, kind in ((bool, "b"), (int, "i"), (float, "f"), (complex, "c")):
        if issubclass(cls, base):
            return kind
    if issubclass(cls, np.generic):
        return kind_of(DTYPES[element_code(cls)]).replace("u", "i")
    raise BuildTypeError(f"a tensor holds numbers or strings, not {cls.__name__}")


def _first_item(values: Any) -> Any:
    while isinstance(values, list | tuple) and values:
        values = values[0]
    return values


def _with_numpy_rows(values: Any) -> Any:
    if isinstance(values, list | tuple):
        return list(map(_with_numpy_rows, values))
    return to_numpy(values) if is_array(values) else values


def _to_integers(array: Array, target: np.dtype[Any]) -> Array:
    if array.dtype.kind not in "iuO":
        array = array.astype(np.float64)
    info = None if target.kind == "b" else ml_dtypes.iinfo(target)
    low, high = (0, 1) if info is None else (int(info.min), int(info.max))
    # `high + 1` is a power of two, so it compares exactly with floats, where `high` may not.
    _refuse(array, np.logical_not((array >= low) & (array < high + 1)), target)
    if array.dtype.kind in "fO":
        _refuse(array, array % 1 != 0, target)
    return array.astype(np.uint64 if high >= 2**63 else np.int64).astype(target)


def _to_floats(array: Array, code: int) -> Array:
    target = DTYPES[code]
    try:
        wide = array.astype(np.complex128 if target.kind == "c" else np.float64)
    except OverflowError:
        raise BuildValueError(f"an integer is too large for {target}") from None
    if code == TensorProto.FLOAT8E8M0:
        _refuse(wide, wide < 0, target)
        return np.asarray(numpy_helper.to_float8e8m0(wide.ravel())).reshape(wide.shape)
    if bit_width(code) <= 8:
        if bit_width(code) < 8:
            _refuse(wide, np.isnan(wide), target)
        limit = float(ml_dtypes.finfo(target).max)
        wide = np.asarray(np.clip(wide, -limit, limit))
    result = round_floats(wide, target)
    _refuse(wide, np.isfinite(wide) & ~np.isfinite(result), target)
    return result


def round_floats(wide: Array, target: np.dtype[Any]) -> Array:
    """Round float64 values to `target`, to the nearest and ties to even, in one step.

    ml_dtypes goes through float32, and so rounds twice. Rounding to an odd float32 first leaves
    the second step enough to decide rightly.
    """
    if is_numpy_own(target):
        return wide.astype(target)
    single = wide.astype(np.float32)
    towards = np.where(single < wide, np.float32(np.inf), np.float32(-np.inf))
    needs_odd = (single != wide) & np.isfinite(single) & (single.view(np.uint32) & 1 == 0)
    return np.where(needs_odd, np.nextafter(single, towards), single).astype(target)


def _refuse(array: Array, wrong: Any, target: np.dtype[Any]) -> None:
    if np.any(wrong):
        first = array.flat[int(np.argmax(wrong))]
        raise BuildValueError(f"{first} does not fit in {target}")
