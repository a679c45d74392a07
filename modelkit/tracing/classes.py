"""A value answers Python's questions about classes as the array or number it stands for."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import numpy as np

from modelkit.builder import memory
from modelkit.builder.handles import Form
from modelkit.builder.numpy.joining import is_sequence
from modelkit.builder.symbols import Symbol
from modelkit.builder.value import Value
from modelkit.errors import BuildAttributeError, DataDependenceError, UnsupportedError
from modelkit.graph.callers import is_ours
from modelkit.protos.types import TensorType
from modelkit.tracing.numbers import NumberOrScalar
from modelkit.tracing.steps import Steps
from modelkit.tracing.variables import Maybe


def samples(item: Any) -> list[Any]:
    """An object of each class that an item may have in the Python."""
    if isinstance(item, Maybe):
        return [None, *samples(item.item)]
    if isinstance(item, Steps):
        return [iter(()) if item.parts else range(0)]
    if not isinstance(item, Value):
        return [item]
    if is_sequence(item):
        return [[]]
    if not isinstance(item.type, TensorType):
        return [item]
    zero = np.zeros((), item.dtype)
    if isinstance(item, Symbol):
        return [zero.item(), 0] if item._may_be_integer else [zero.item()]
    if isinstance(item, NumberOrScalar):
        return [zero[()], zero.item()]
    is_scalar = item.type.shape == () and item._form is Form.SCALAR
    return [("" if zero.dtype.hasobject else zero[()]) if is_scalar else zero]


def ask(question: Callable[..., Any], item: Any, *args: Any) -> Any:
    """The one answer for all that an item may stand for."""
    first, *others = (question(sample, *args) for sample in samples(item))
    if any(answer != first for answer in others):
        kinds = " or ".join(dict.fromkeys(type(sample).__name__ for sample in samples(item)))
        raise DataDependenceError(f"whether this is {kinds} depends on the data")
    return first


def is_instance(item: Any, classes: Any) -> Any:
    """A value is an instance of its own class, and of what it stands for."""
    if not isinstance(item, Value | Maybe | Steps):
        return isinstance(item, classes)
    return isinstance(item, classes) or ask(isinstance, item, classes)


def type_of(*args: Any, **kwargs: Any) -> Any:
    return ask(type, *args) if len(args) == 1 else type(*args, **kwargs)


def has_attribute(item: Any, name: str) -> Any:
    """A value has the attributes of what it stands for, and ONNX's operators."""
    is_operator = isinstance(item, Value) and name[:1].isupper() and hasattr(item, name)
    return is_operator or ask(hasattr, item, name)


def value_attribute(value: Value, name: str) -> Any:
    if name == "__class__":
        return ask(type, value)
    if name == "device":  # As an array's. For `mk.xp` it means the graph that is being traced.
        return "cpu"
    if name in _STAND_INS:
        return partial(_STAND_INS[name], value)
    try:
        return getattr(value, name)
    except BuildAttributeError as error:
        if not hasattr(type(value), name) and ask(hasattr, value, name):
            error.is_refusal = True
            error.args = (f"{name} is not supported on a graph's values, which have no memory",)
        raise


def _is_integer(number: Value) -> Any:
    tensor = Value(number._slot)
    return Symbol((np.isfinite(tensor) & (np.floor(tensor) == tensor))._slot)


_STAND_INS: dict[str, Callable[..., Any]] = {
    "is_integer": _is_integer,
    "__array_wrap__": lambda value, array, *_, **__: array,
    "setflags": lambda value, *_, **__: None,
    "view": lambda value, *kinds: value[...] if kinds in ((), (np.ndarray,)) else _no_bytes(value),
}
"""The methods of arrays and numbers that are about classes and memory."""


def _no_bytes(value: Value) -> NoReturn:
    raise UnsupportedError(f"view cannot read {value._described} as another type; use astype")


class _Impersonation:
    """Makes `isinstance` take values for what they stand for, in code that is not converted.

    It slows each attribute of every value, so it is on only while such code runs.
    """

    def __init__(self) -> None:
        self._depth, self._lock = 0, threading.Lock()

    @contextmanager
    def active(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._depth += change
            for name, method in _METHODS.items():
                if self._depth == 0:
                    delattr(Value, name)
                elif self._depth == change == 1:
                    setattr(Value, name, method)


def _is_asked_by_traced_code() -> bool:
    return memory.WATCHER.get() is not None and not is_ours(sys._getframe(2))


def _attribute(value: Value, name: str) -> Any:
    if name == "__class__" and _is_asked_by_traced_code():
        return ask(type, value)
    return object.__getattribute__(value, name)


class _UnknownText(str):
    """The text of a value. It can be printed, and not compared."""

    def _refuse(self, *_: Any) -> Any:
        raise DataDependenceError(f"the text of {self} is not known until the model runs")

    __eq__ = __ne__ = __lt__ = __gt__ = __hash__ = __len__ = __contains__ = __getitem__ = _refuse


def _text(value: Value, spec: str = "") -> str:
    return _UnknownText(repr(value)) if _is_asked_by_traced_code() else repr(value)


_METHODS = {"__getattribute__": _attribute, "__str__": _text, "__format__": _text}

impersonating = _Impersonation().active
