"""How a function of the namespace reaches NumPy's function of the same meaning."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

import modelkit.builder.numpy  # noqa: F401  # It fills the table of functions.
from modelkit.builder.eager import EagerArray
from modelkit.builder.handles import find_draft
from modelkit.builder.numpy.joining import is_sequence
from modelkit.builder.value import Device, Value, call_numpy
from modelkit.errors import BuildAttributeError, BuildTypeError, BuildValueError, did_you_mean
from modelkit.graph.draft import TRACING, Draft
from modelkit.protos.types import TensorType
from modelkit.tracing.lists import stacked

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
