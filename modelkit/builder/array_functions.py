"""The table of NumPy's functions on values, and a call through it with its errors explained.

NumPy's dispatch, `mk.xp` and the methods of `Value` all come here.
"""

from __future__ import annotations

import enum
import importlib
import inspect
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from modelkit.builder.calls.append import dtype_of
from modelkit.builder.handles import Handle, has_slot
from modelkit.errors import MIXED_TYPES, BuildError, BuildTypeError, UnsupportedError
from modelkit.graph.draft import Draft
from modelkit.protos.types import TensorType

_F = TypeVar("_F", bound=Callable[..., Any])


class Registration(NamedTuple):
    """How one of NumPy's functions works on values."""

    implementation: Callable[..., Any]
    view: bool = False
    """Whether a result may be an argument or a view of one. Any other result is a new array."""
    order: Literal["C", "K"] | None = None
    """Whether a new array is in C order, or in that of the operands. That of a ufunc is `K`."""
    zero_d: bool = False
    """Whether a result of rank 0 is an array, and not a scalar."""
    traced: bool = False
    """Whether the implementation is ordinary Python, which the tracer converts."""


IMPLEMENTATIONS: dict[Any, Registration] = {}
"""By function, by `(ufunc, method)`, or by full name for what may not be installed or imported."""

ON_COMPLEX: dict[Any, Registration] = {}
"""Likewise, for calls that have a complex argument."""

_MODULES: defaultdict[str, set[str]] = defaultdict(set)
"""For the last part of each full name in the tables, the modules that go before it."""

# Mostly written as Python's operators, so their errors are clearer without a function's name.
_SYNTAX = {operator.getitem, operator.setitem, np.add, np.subtract, np.multiply, np.divide}
_SYNTAX |= {np.matmul, np.shape}

_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "out": (None, ...),
    "dtype": (None,),
    "where": (True,),
    "order": (None,),
    "subok": (True, False),
    "device": (None, "cpu"),
    "like": (None,),
    "overwrite_input": (False, True),
}

_NO_VALUE = vars(np)["_NoValue"]
_COMPLEX_CLASSES = (complex, np.complexfloating)


def implements(
    *functions: Any, table: dict[Any, Registration] = IMPLEMENTATIONS, **fields: Any
) -> Callable[[_F], _F]:
    """Register an implementation. `fields` are those of `Registration`."""

    def register(implementation: _F) -> _F:
        for function in functions:
            order: Any = {"order": "K"} if isinstance(function, np.ufunc) else {}
            table[function] = Registration(implementation, **order | fields)
            if isinstance(function, str):
                module, _, name = function.rpartition(".")
                _MODULES[name].add(module)
        return implementation

    return register


def key_of(function: Any) -> Any:
    """What the tables list a function under."""
    if function in IMPLEMENTATIONS:
        return function
    importlib.import_module("modelkit.tracing.library")  # It lies above, and fills the table too.
    name = getattr(function, "__name__", "")
    for module in _MODULES.get(name, ()):
        public = getattr(sys.modules.get(module), name, None)
        if function is public or function is getattr(public, "__wrapped__", None):
            return f"{module}.{name}"
    return function


def registration(function: Any, arguments: Sequence[Any]) -> Registration:
    """How to make a call. A function that has no implementation is traced through its source."""
    key = key_of(function)
    found = IMPLEMENTATIONS.get(key)
    if not (found and found.traced) and _is_complex_call(arguments):
        if found and key not in ON_COMPLEX:
            raise UnsupportedError(
                f"{numpy_name(function)} is not supported on complex values; "
                "use their .real and .imag, or abs"
            )
        found = ON_COMPLEX.get(key)
    if found:
        return found
    if not inspect.isfunction(source := getattr(function, "_implementation", function)):
        raise compiled_refusal(function)
    return Registration(source, view=True, traced=True)


def call_function(
    draft: Draft, function: Any, how: Registration, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Run an implementation, and explain its errors in terms of the function."""
    try:
        if how.traced:
            tracer = importlib.import_module("modelkit.tracing.entry")  # It lies above the builder.
            return tracer.call_as_numpy(draft, how.implementation, args, kwargs)
        return draft.lower(how.implementation, *args, **kwargs)
    except BuildError as error:
        _explain(error, function, could_promote=not draft.tracing.promotes)
        raise
    except TypeError:
        _check_arguments(function, how.implementation, args, kwargs)
        raise


def by_keyword(
    function: Any, how: Registration, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """A call with names for the arguments that its implementation does not take by position.

    The keywords that ask for nothing are left out.
    """
    named = dict(kwargs)
    if isinstance(function, np.ufunc):
        if len(args) > function.nin:
            args, named["out"] = args[: function.nin], tuple(args[function.nin :])
    elif len(args) > (count := _positional_count(how.implementation)):
        try:
            names = list(inspect.signature(function).parameters)
        except (TypeError, ValueError):  # Older versions of NumPy give none for compiled code.
            names = []
        if len(args) <= len(names):
            named |= zip(names[count:], args[count:], strict=False)
            args = args[:count]
    if isinstance(mode := named.get("copy"), enum.Enum):
        named["copy"] = {"ALWAYS": True, "NEVER": False}.get(mode.name)
    if named and function is not np.can_cast:  # Its `casting` is the question.
        named = {key: value for key, value in named.items() if not _is_default(key, value)}
    return args, named


def compiled_refusal(function: Any) -> BuildError:
    return UnsupportedError(
        f"{numpy_name(function)} is compiled code, and is not supported on a graph's values; "
        "write it in Python or with modelkit.op, and register that with mk.implements"
    )


def numpy_name(function: Any) -> str:
    """How users spell a function, or a `(ufunc, method)` pair."""
    return _full_name(function).replace("numpy", "np", 1).removeprefix("_")


def is_complex(item: Any) -> bool:
    """Whether an argument is a complex number, array or element type, or a value of two parts."""
    if isinstance(item, Handle):
        return item._has_parts
    if type(item) in (int, float):
        return False
    if isinstance(item, str):
        return item in ("complex", "complex64", "complex128", "c8", "c16")
    if isinstance(item, np.ndarray | TensorType):
        return item.dtype.kind == "c"
    if isinstance(item, np.dtype):
        return item.kind == "c"
    if isinstance(item, list | tuple):
        return any(map(is_complex, item))
    return issubclass(item if isinstance(item, type) else type(item), _COMPLEX_CLASSES)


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
    name = getattr(function, "__name__", type(function).__name__)
    module = getattr(function, "__module__", None)
    if isinstance(function, np.ufunc) and module is None:
        is_scipys = hasattr(sys.modules.get("scipy.special"), name)
        module = "scipy.special" if is_scipys and not hasattr(np, name) else "numpy"
    elif module is None or inspect.ismethod(function):
        module = type(getattr(function, "__self__", function)).__module__
    # A public function is imported from above the private modules that define it.
    public = module.partition("._")[0]
    if getattr(sys.modules.get(public), name, None) is function:
        return f"{public}.{name}".removeprefix("builtins.")
    owner = getattr(function, "__self__", None)
    qualified = getattr(function, "__qualname__", name)
    is_method = owner is not None and hasattr(type(owner), name)
    return f"{type(owner).__name__}.{name}" if is_method else f"{public}.{qualified}"


def _positional_count(implementation: Any) -> int:
    code = getattr(getattr(implementation, "__wrapped__", implementation), "__code__", None)
    is_open = code is None or code.co_flags & inspect.CO_VARARGS
    return sys.maxsize if code is None or is_open else int(code.co_argcount)


def _is_default(keyword: str, value: Any) -> bool:
    is_simple = value is None or value is ... or isinstance(value, str | bool)
    return value is _NO_VALUE or (is_simple and value in _DEFAULTS.get(keyword, ()))


def _explain(error: BuildError, function: Any, could_promote: bool) -> None:
    """Name the function that the user called, and none of those that it called in turn."""
    if function is np.ufunc:  # It stands for the keywords of a call, which names itself.
        return
    if could_promote and error.code == MIXED_TYPES:
        error.code = ""
        error.advise(f"{error.hint}, or pass promote=True")
    cause = error.__dict__.setdefault("_cause", str(error))
    is_syntax = function in _SYNTAX or _full_name(function).startswith("modelkit.")
    error.args = (cause if is_syntax else f"{numpy_name(function)}: {cause}",)


def _check_arguments(function: Any, implementation: Any, args: Any, kwargs: Any) -> None:
    signature = inspect.signature(implementation)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        unknown = [key for key in kwargs if key not in signature.parameters]
        cause = f"{unknown[0]}= is not supported on a graph's values" if unknown else str(error)
        takes = ", ".join(signature.parameters)
        raise BuildTypeError(f"{numpy_name(function)}: {cause}; it takes {takes}") from None
