"""The classes that have one method for each operator of the installed onnx.

A method is made at its first use, since listing onnx's schemas would slow the import. Editors and
type checkers read `surface.pyi`.
"""

from collections.abc import Callable
from typing import Any, ClassVar

from modelkit.builder.domains import NAMESPACES
from modelkit.builder.journal import users_frames
from modelkit.errors import BuildAttributeError, ModelkitError, did_you_mean
from modelkit.protos.schemas import DEFAULT_OPSET, explain_missing, operator_history


class Chained:
    """`x.Relu()` is `op.Relu(x)`."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name[:1].isupper():
            return _add_method(Chained, "", name).__get__(self)
        if hasattr(type(self), name):  # A property that failed: let it say why.
            return object.__getattribute__(self, name)
        hint = "" if name.startswith("_") else did_you_mean(name, dir(self))
        raise BuildAttributeError(f"{type(self).__name__} has no attribute {name!r}{hint}")

    def __dir__(self) -> list[str]:
        return _members(self, "")


class Namespace:
    _domain = ""

    _call: ClassVar[Callable[..., Any]]
    """Set by `operators.py`, which is above the values that need this module."""

    def __init__(self, draft: Any) -> None:
        self._draft = draft

    def __getattr__(self, name: str) -> Any:
        return _add_method(type(self), self._domain, name).__get__(self)

    def __dir__(self) -> list[str]:
        return _members(self, self._domain)


class DefaultOperators(Namespace):
    """The operators of `ai.onnx`."""


class MlOperators(Namespace):
    """The operators of `ai.onnx.ml`."""

    _domain = "ai.onnx.ml"


class PreviewOperators(Namespace):
    """The operators of `ai.onnx.preview`."""

    _domain = "ai.onnx.preview"


class TrainingOperators(Namespace):
    """The operators of `ai.onnx.preview.training`."""

    _domain = "ai.onnx.preview.training"


def _add_method(cls: type, domain: str, name: str) -> Any:
    if (domain, name) not in operator_history():
        homes = (
            space for other, space in NAMESPACES.items() if (other, name) in operator_history()
        )
        hint = next((f"; call op.{space}{name}" for space in homes), "")
        raise BuildAttributeError(explain_missing(domain, name, DEFAULT_OPSET) + hint)

    def operator(self: Any, /, *args: Any, **keywords: Any) -> Any:
        try:
            if cls is Chained:
                return Namespace._call(None, domain, name, (self, *args), keywords)
            return Namespace._call(self._draft, domain, name, args, keywords)
        except ModelkitError as error:
            error.__traceback__ = users_frames(error.__traceback__)
            raise

    operator.__name__ = operator.__qualname__ = name
    setattr(cls, name, operator)
    return operator


def _members(instance: object, domain: str) -> list[str]:
    operators = (name for other, name in operator_history() if other == domain)
    return sorted({*object.__dir__(instance), *operators})
