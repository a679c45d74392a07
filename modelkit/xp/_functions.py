"""How the namespace reaches NumPy's functions, and what it says for itself."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias, cast

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import modelkit.arrays  # noqa: F401  # It fills the table of functions.
from modelkit.arrays.core import as_dtype
from modelkit.arrays.creation import is_sequence
from modelkit.builder.handles import find_draft
from modelkit.builder.operators import EagerArray
from modelkit.builder.value import Device, Value, call_numpy
from modelkit.errors import (
    BuildAttributeError,
    BuildTypeError,
    BuildValueError,
    UnsupportedError,
    did_you_mean,
)
from modelkit.graph.draft import TRACING, Draft
from modelkit.protos.arrays import to_numpy
from modelkit.protos.elements import kind_of
from modelkit.protos.types import TensorType
from modelkit.tracing.lists import stacked

# How a function of the namespace reaches NumPy's function of the same meaning.

Array: TypeAlias = Value | NDArray[Any]
Operand: TypeAlias = Array | complex | np.generic
DType: TypeAlias = np.dtype[Any] | type | TensorType
Length: TypeAlias = int | Value
Shape: TypeAlias = Length | Sequence[Length]


def call(function: Any, /, *args: Any, device: Device | None = None, **kwargs: Any) -> Value:
    """Add a function to the graph of `device`, or of its arguments, or the one under way.

    With none of those it is computed now.
    """
    given = (*args, *kwargs.values())
    # `verify_trace` calls a function on eager arrays, and must get NumPy's own results.
    is_eager = any(isinstance(item, EagerArray) for item in given)
    draft = _draft_of(device) or find_draft(given) or (None if is_eager else TRACING.get())
    if draft is None:
        function = pkgutil.resolve_name(function) if isinstance(function, str) else function
        return cast(Value, function(*args, **kwargs))
    with draft.promoting():
        return cast(Value, _add(draft, function, args, kwargs))


def complete(namespace: dict[str, Any], source: Any, names: str) -> None:
    """Give a module the functions of `source`, its `__all__`, and a refusal of other names.

    `source` is a module or, if that may not be installed, its name.
    """
    for name in names.split():
        path = f"{getattr(source, '__name__', source)}.{name}"
        namespace[name] = _offered(getattr(source, name, path), path)
    offered = sorted(name for name in namespace if name[0] != "_" or name.startswith("__array"))

    def refuse(name: str) -> NoReturn:
        """Libraries ask `hasattr`, so this is an AttributeError."""
        title = namespace["__name__"].replace("modelkit", "mk")
        raise BuildAttributeError(f"{title} has no {name!r}{did_you_mean(name, offered)}")

    namespace.update(__all__=offered, __getattr__=refuse)


def _add(draft: Draft, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if function not in (np.stack, np.concatenate):  # Those take a sequence as it is.
        args = [stacked(item) if is_sequence(item) else item for item in args]
    if args and isinstance(args[0], np.ndarray) and function not in (np.asarray, np.array):
        args = [call_numpy(draft, np.asarray, args[:1], {}), *args[1:]]
    if args and isinstance(args[0], Value):  # A symbol beside numbers stays a symbol.
        return args[0]._numpy(function, *args, **kwargs)
    return call_numpy(draft, function, args, kwargs)


def _offered(function: Any, path: str) -> Callable[..., Value]:
    def apply(*args: Any, **kwargs: Any) -> Value:
        return call(function, *args, **kwargs)

    apply.__name__ = apply.__qualname__ = path.rpartition(".")[2]
    apply.__doc__ = f"As `{path}`."
    return apply


def _draft_of(device: object) -> Draft | None:
    if isinstance(device, Device):
        return device.draft
    if device is None or device == "cpu":
        return None
    error = BuildValueError if isinstance(device, str) else BuildTypeError
    raise error(f"a device is the `device` of a value, which stands for its graph, not {device!r}")


# Element types, and what the namespace says about itself.

_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}

STANDARD = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
STANDARD += ["float32", "float64", "complex64", "complex128"]

_Kind = DType | str | tuple[DType | str, ...]


class FloatLimits(NamedTuple):
    """What `finfo` gives. They are Python's numbers, which take the type of a value."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: np.dtype[Any]


class IntegerLimits(NamedTuple):
    """What `iinfo` gives."""

    bits: int
    max: int
    min: int
    dtype: np.dtype[Any]


class Info:
    """The capabilities, devices and element types of the namespace."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device | str:
        """The graph under way or, where NumPy computes, its own device."""
        draft = TRACING.get()
        return Device(draft) if draft else "cpu"

    def devices(self) -> tuple[Device | str, ...]:
        return (self.default_device(),)

    def default_dtypes(self, *, device: Device | None = None) -> dict[str, np.dtype[Any]]:
        names = {"real floating": float, "complex floating": complex}
        return {k: np.dtype(v) for k, v in (names | {"integral": int, "indexing": int}).items()}

    def dtypes(
        self, *, device: Device | None = None, kind: _Kind | None = None
    ) -> dict[str, np.dtype[Any]]:
        every = {name: np.dtype(name) for name in STANDARD}
        return {k: dtype for k, dtype in every.items() if kind is None or isdtype(dtype, kind)}


def can_cast(from_: DType | Array, to: DType, /) -> bool:
    """Whether one element type holds every value of another."""
    return np.can_cast(_dtype_in(from_), as_dtype(to))


def finfo(type: DType | Array, /) -> FloatLimits:
    """The limits of a floating-point type, or of the parts of a complex one."""
    info = ml_dtypes.finfo(_dtype_in(type))
    limits = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatLimits._make([info.bits, *limits, info.dtype])


def iinfo(type: DType | Array, /) -> IntegerLimits:
    """The limits of an integer type."""
    info = ml_dtypes.iinfo(_dtype_in(type))
    return IntegerLimits(info.bits, int(info.max), int(info.min), info.dtype)


def isdtype(dtype: DType, kind: _Kind) -> bool:
    """Whether an element type is of a kind such as `"real floating"`, or of one of several."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return as_dtype(dtype) == as_dtype(kind)
    if kind not in _KINDS:
        raise BuildValueError(f"a kind is one of {', '.join(map(repr, _KINDS))}, not {kind!r}")
    return kind_of(np.dtype(dtype)) in _KINDS[kind]


def _dtype_in(item: DType | Array) -> np.dtype[Any]:
    return item.dtype if isinstance(item, Value | np.ndarray | np.generic) else as_dtype(item)


# The functions whose parameters or meaning differ from NumPy's, or from NumPy 2.0's.


def asarray(
    obj: Any,
    /,
    *,
    dtype: DType | None = None,
    device: Device | None = None,
    copy: bool | None = None,
) -> Value:
    """A value for an array, a number or nested lists, which may hold values and symbols.

    Example:
        >>> model = mk.trace(lambda x: x @ mk.xp.asarray([1.0, 2.0]), mk.float64["N", 2])
        >>> model.outputs
        {'output': double[N]}
    """
    if isinstance(obj, Value) and isinstance(device, Device):
        obj.to_device(device)
    if isinstance(obj, Value) and copy is False and as_dtype(dtype or obj.dtype) != obj.dtype:
        raise BuildValueError(f"copy=False cannot convert {obj._described} to {as_dtype(dtype)}")
    return call(np.array if copy else np.asarray, obj, dtype, device=device)


def from_dlpack(x: Any, /, *, device: Device | None = None, copy: bool | None = None) -> Value:
    """A constant with the elements of another library's array."""
    return asarray(x if isinstance(x, Value) else to_numpy(x), device=device, copy=copy)


def reshape(x: Array, /, shape: Shape, *, copy: bool | None = None) -> Value:
    """Give an array another shape. The result is a view wherever NumPy's is."""
    result = call(np.reshape, x, shape, copy=copy) if copy is False else call(np.reshape, x, shape)
    if copy is False and isinstance(x, Value) and x.ndim and result._root is not x._root:
        raise UnsupportedError(
            f"whether {x._described} can be reshaped without a copy rests on its memory layout; "
            "leave out copy=False"
        )
    return result.copy() if copy else result


def expand_dims(x: Array, /, axis: int | tuple[int, ...] = 0) -> Value:
    """Add axes of size 1. The standard had this default until 2024.12."""
    return call(np.expand_dims, x, axis)


def take_along_axis(x: Array, indices: Array, /, *, axis: int = -1) -> Value:
    """For each row along an axis, the elements at its own positions."""
    return call(np.take_along_axis, x, indices, axis)


def clip(x: Array, /, min: Operand | None = None, max: Operand | None = None) -> Value:
    """Limit each element to a range."""
    return call(np.clip, x, min, max)


def diff(
    x: Array,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: Array | None = None,
    append: Array | None = None,
) -> Value:
    """The differences between neighbours."""
    edges = {"prepend": prepend, "append": append}
    given: dict[str, Any] = {key: edge for key, edge in edges.items() if edge is not None}
    return call(np.diff, x, n, axis, **given)


def sort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Value:
    """Sort along an axis."""
    result = call(np.sort, x, axis, stable=True)
    return call(np.flip, result, axis) if descending else result


def argsort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Value:
    """The positions that sort an axis. Equal elements always keep their order."""
    if not descending:
        return call(np.argsort, x, axis, stable=True)
    backwards = argsort(call(np.flip, x, axis), axis=axis)
    return call(np.subtract, x.shape[axis] - 1, call(np.flip, backwards, axis))


def unique_values(x: Array, /) -> Value:
    """The distinct elements, in order. Each NaN is distinct."""
    return call(np.unique, x, equal_nan=False)


def fftfreq(
    n: Length, /, *, d: float = 1.0, dtype: DType | None = None, device: Device | None = None
) -> Value:
    """The frequency of each bin of `fft`."""
    return asarray(call(np.fft.fftfreq, n, d, device=device), dtype=dtype)


def rfftfreq(
    n: Length, /, *, d: float = 1.0, dtype: DType | None = None, device: Device | None = None
) -> Value:
    """The frequency of each bin of `rfft`."""
    return asarray(call(np.fft.rfftfreq, n, d, device=device), dtype=dtype)


def pinv(x: Array, /, *, rtol: Operand | None = None) -> Value:
    """The pseudo-inverse of each matrix. By default `rtol` is its longer side times epsilon."""
    return call(np.linalg.pinv, x, rtol=rtol)
