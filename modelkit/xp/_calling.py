"""How a function of the namespace reaches NumPy's function of the same meaning."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

import modelkit.builder.numpy  # noqa: F401  # It fills the table of functions.
from modelkit.builder.array_functions import numpy_name
from modelkit.builder.eager import EagerArray
from modelkit.builder.handles import find_draft
from modelkit.builder.value import Device, Value, call_numpy
from modelkit.errors import BuildAttributeError, BuildTypeError, BuildValueError, did_you_mean
from modelkit.graph.draft import TRACING, Draft
from modelkit.protos.types import TensorType

_F = TypeVar("_F", bound=Callable[..., Any])

Array: TypeAlias = Value | NDArray[Any]
Operand: TypeAlias = Array | complex | np.generic
DType: TypeAlias = np.dtype[Any] | type | TensorType
Length: TypeAlias = int | Value
Shape: TypeAlias = Length | Sequence[Length]
Axes: TypeAlias = int | Sequence[int]


class Unary(Protocol):
    def __call__(self, x: Operand, /) -> Value: ...


class Binary(Protocol):
    def __call__(self, x1: Operand, x2: Operand, /) -> Value: ...


def call(function: Any, /, *args: Any, **kwargs: Any) -> Value:
    """A function of arrays, in their graph or the one under way. With neither, NumPy runs it."""
    result: Value = call_any(function, *args, **kwargs)
    return result


def call_any(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    # `verify_trace` calls a function on eager arrays, and must get NumPy's own results.
    is_eager = any(isinstance(arg, EagerArray) for arg in args)
    draft = find_draft(args) or (None if is_eager else TRACING.get())
    if draft is None:
        return _on_data(function)(*args, **kwargs)
    first, *rest = args
    is_lone_number = isinstance(first, int | float | complex | np.generic) and not rest
    if isinstance(first, np.ndarray) or is_lone_number:
        first = call_numpy(draft, np.asarray, [first], {})
    if isinstance(first, Value):  # A symbol beside numbers stays a symbol.
        return first._numpy(function, first, *rest, **kwargs)
    return call_numpy(draft, function, args, kwargs)


def create(function: Any, device: Device | None, /, *args: Any, **kwargs: Any) -> Value:
    """A new array: on a device, or beside its arguments, or in the graph under way."""
    draft = _draft_of(device) or find_draft((*args, *kwargs.values())) or TRACING.get()
    result: Value = (
        call_numpy(draft, function, args, kwargs) if draft else function(*args, **kwargs)
    )
    return result


def unary(function: Any) -> Unary:
    def apply(x: Operand, /) -> Value:
        return call(function, x)

    return described(apply, function)


def binary(function: Any) -> Binary:
    def apply(x1: Operand, x2: Operand, /) -> Value:
        return call(function, x1, x2)

    return described(apply, function)


def described(apply: _F, function: Any) -> _F:
    apply.__name__ = apply.__qualname__ = numpy_name(function).rpartition(".")[2]
    apply.__doc__ = f"As `{numpy_name(function)}`."
    return apply


def refusing(
    namespace: str, offered: Sequence[str], left_out: Mapping[str, str]
) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`. Libraries ask `hasattr`, so it raises an AttributeError."""

    def refuse(name: str) -> NoReturn:
        hint = f": {left_out[name]}" if name in left_out else did_you_mean(name, offered)
        raise BuildAttributeError(f"{namespace} has no {name!r}{hint}")

    return refuse


def _on_data(function: Any) -> Any:
    return pkgutil.resolve_name(function) if isinstance(function, str) else function


def _draft_of(device: object) -> Draft | None:
    if isinstance(device, Device):
        return device.draft
    if device is None or device == "cpu":
        return None
    error = BuildValueError if isinstance(device, str) else BuildTypeError
    raise error(f"a device is the `device` of a value, which stands for its graph, not {device!r}")
