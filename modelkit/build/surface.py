"""The classes that carry one method for each operator.

`operators.py` fills them in from the installed onnx. Editors and type checkers read `surface.pyi`.
"""

from typing import Any, NoReturn

from modelkit.errors import BuildAttributeError, did_you_mean
from modelkit.protos.schemas import DEFAULT_OPSET, explain_missing


class Chained:
    """`x.Relu()` is `op.Relu(x)`."""

    __slots__ = ()

    def __getattr__(self, name: str) -> NoReturn:
        if name[:1].isupper():
            raise BuildAttributeError(explain_missing("", name, DEFAULT_OPSET))
        members = [member for member in dir(type(self)) if not member.startswith("_")]
        hint = "" if name.startswith("_") else did_you_mean(name, members)
        raise BuildAttributeError(f"{type(self).__name__} has no attribute {name!r}{hint}")


class Namespace:
    _domain = ""

    def __init__(self, draft: Any) -> None:
        self._draft = draft

    def __getattr__(self, name: str) -> NoReturn:
        raise BuildAttributeError(explain_missing(self._domain, name, DEFAULT_OPSET))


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
