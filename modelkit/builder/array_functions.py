"""The table of NumPy's functions on values, and a call through it with its errors explained.

NumPy's dispatch, `mk.xp` and the methods of `Value` all come here.
"""

from __future__ import annotations

import inspect
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from modelkit.builder.calls.literals import dtype_of
from modelkit.builder.handles import Handle, has_slot
from modelkit.errors import BuildError, BuildTypeError
from modelkit.graph.draft import Draft
from modelkit.protos.types import TensorType

_F = TypeVar("_F", bound=Callable[..., Any])

IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}
"""By function, by `(ufunc, method)`, or by full name for what may not be installed or imported."""

ON_COMPLEX: dict[Any, Callable[..., Any]] = {}
"""Likewise, for calls that have a complex argument."""

# Mostly written as Python's operators, so their errors are clearer without a function's name.
_SYNTAX = {operator.getitem, operator.setitem, np.add, np.subtract, np.multiply, np.divide}
_SYNTAX |= {np.matmul, np.shape}

_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "out": (None,),
    "dtype": (None,),
    "where": (True,),
    "order": (None, "C", "K"),
    "subok": (True, False),
    "device": (None, "cpu"),
    "casting": ("same_kind", "unsafe"),
}

_INSTEAD = {
    name: advice
    for names, advice in {
        "histogram histogram2d histogramdd": "use np.digitize and np.bincount",
        "apply_along_axis apply_over_axes": "use mk.scan, or the function's own axis argument",
        "copyto place put putmask fill_diagonal": "assign by index, as in x[mask] = y",
        "delete insert": "use indexing and np.concatenate",
        "piecewise choose": "use np.select or np.where",
        "lexsort": "use np.argsort, which is stable, once for each key",
        "gradient ediff1d": "use np.diff",
        "polyval": "write Horner's rule as a Python loop",
        "resize": "use np.tile and a slice, or op.Resize for an image",
        "packbits unpackbits": "use <<, >> and &",
        "intersect1d setdiff1d union1d": "use np.unique and np.isin",
        "svd svdvals eig eigh eigvals eigvalsh qr pinv lstsq cholesky matrix_rank cond": (
            "ONNX has no operator for it, so compute it beforehand, on arrays"
        ),
    }.items()
    for name in names.split()
}

_FILLS = {np.zeros, np.ones, np.full, np.empty}
_FILLS |= {np.zeros_like, np.ones_like, np.full_like, np.empty_like}

_COMPLEX_CLASSES = (complex, np.complexfloating)


def implements(*functions: Any, table: dict[Any, Any] = IMPLEMENTATIONS) -> Callable[[_F], _F]:
    def register(implementation: _F) -> _F:
        table.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def call_function(
    draft: Draft, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], whole: bool = False
) -> Any:
    if kwargs and function is not np.can_cast:  # Its `casting` is the question.
        kwargs = {key: value for key, value in kwargs.items() if not _is_default(key, value)}
    in_parts = not whole and _is_complex_call((*args, *kwargs.values()))
    table = ON_COMPLEX if in_parts else IMPLEMENTATIONS
    implementation = table.get(function) or table.get(_full_name(function))
    if implementation is None:
        raise _refusal(function)
    try:
        return draft.journal.attempt(draft.trace, implementation, args, kwargs)
    except BuildError as error:
        _explain(error, function, could_promote=not draft.promotes)
        raise
    except TypeError:
        _check_arguments(function, implementation, args, kwargs)
        raise


def numpy_name(function: Any) -> str:
    """How users spell a function, or a `(ufunc, method)` pair."""
    return _full_name(function).replace("numpy", "np", 1).removeprefix("_")


def is_complex(item: Any) -> bool:
    """Whether an argument is a complex number, array or element type, or a value of two parts."""
    if isinstance(item, Handle):
        return item._has_parts
    if isinstance(item, np.ndarray | TensorType):
        return item.dtype.kind == "c"
    if isinstance(item, np.dtype):
        return item.kind == "c"
    if isinstance(item, list | tuple):
        return any(map(is_complex, item))
    return issubclass(item if isinstance(item, type) else type(item), _COMPLEX_CLASSES)


def fills_whole(function: Any, args: Sequence[Any]) -> bool:
    """Whether NumPy is asked for a new tensor of ONNX's own complex type, not for two parts."""
    return (
        function in _FILLS
        and any(map(is_complex, args))
        and not any(isinstance(arg, Handle) and arg._has_parts for arg in args)
    )


def _is_complex_call(args: Sequence[Any]) -> bool:
    """A tensor of ONNX's own complex types can be moved about, and so is left as it is."""
    return any(map(is_complex, args)) and not any(
        dtype.kind == "c" for dtype in map(dtype_of, _whole_values(args)) if dtype
    )


def _whole_values(items: Sequence[Any]) -> Iterator[Handle]:
    for item in items:
        if isinstance(item, list | tuple):
            yield from _whole_values(item)
        elif has_slot(item):
            yield item


def _full_name(function: Any) -> str:
    if isinstance(function, str):
        return function
    if isinstance(function, tuple):
        return f"{_full_name(function[0])}.{function[1]}"
    name = function.__name__
    special = getattr(sys.modules.get("scipy.special"), name, None)
    if function is getattr(special, "__wrapped__", special):
        return f"scipy.special.{name}"
    return f"{getattr(function, '__module__', None) or 'numpy'}.{name}"


def _refusal(function: Any) -> BuildError:
    name = numpy_name(function)
    if function in IMPLEMENTATIONS or _full_name(function) in IMPLEMENTATIONS:
        return BuildTypeError(
            f"{name} is not supported on complex values; use their .real and .imag, or abs"
        )
    advice = _INSTEAD.get(name.rpartition(".")[2], "write it with the operators in modelkit.op")
    return BuildTypeError(f"{name} is not supported on a graph's values; {advice}")


def _is_default(keyword: str, value: Any) -> bool:
    """Whether a keyword of NumPy's asks for nothing. A graph has no memory layout to choose."""
    is_simple = value is None or isinstance(value, str | bool)
    return is_simple and value in _DEFAULTS.get(keyword, ())


def _explain(error: BuildError, function: Any, could_promote: bool) -> None:
    """Name the function that the user called, and none of those that it called in turn."""
    cause = error.__dict__.setdefault("_cause", str(error))
    summary, newline, operands = cause.partition("\n")
    is_about_mixing = "astype" in summary and (operands or "operand" in summary)
    if could_promote and is_about_mixing:
        cause = f"{summary}, or pass promote=True to mk.Graph or mk.trace{newline}{operands}"
    error.args = (cause if function in _SYNTAX else f"{numpy_name(function)}: {cause}",)


def _check_arguments(function: Any, implementation: Any, args: Any, kwargs: Any) -> None:
    signature = inspect.signature(implementation)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        unknown = [key for key in kwargs if key not in signature.parameters]
        cause = f"{unknown[0]}= is not supported on a graph's values" if unknown else str(error)
        takes = ", ".join(signature.parameters)
        raise BuildTypeError(f"{numpy_name(function)}: {cause}; it takes {takes}") from None
