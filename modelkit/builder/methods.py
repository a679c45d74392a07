"""The classes that have one method for each operator of the installed onnx.

A method is made at its first use, since listing onnx's schemas would slow the import. Editors and
type checkers read `methods.pyi`.
"""

import inspect
import keyword
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from onnx import defs

from modelkit.errors import BuildAttributeError, ModelkitError, did_you_mean
from modelkit.graph.domains import NAMESPACES
from modelkit.graph.journal import users_frames
from modelkit.ops.schemas import (
    Operator,
    explain_missing,
    operator_history,
    specification_url,
    versions_of,
)
from modelkit.protos.nodes import KIND_NAMES, attribute_value
from modelkit.protos.versions import DEFAULT_OPSET


class _Operating:
    __slots__ = ()

    def _operate(
        self, domain: str, name: str, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        """What a method does. `args` lacks the object that it was called on."""
        raise NotImplementedError


class Chained(_Operating):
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


class Namespace(_Operating):
    _domain = ""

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
            return self._operate(domain, name, args, keywords)
        except ModelkitError as error:
            error.__traceback__ = users_frames(error.__traceback__)
            raise

    operator.__name__ = operator.__qualname__ = name
    newest = versions_of(domain, name)[-1]
    operator.__doc__ = _summary(newest)
    operator.__signature__ = _signature(newest, is_chained=cls is Chained)  # type: ignore[attr-defined]
    setattr(cls, name, operator)
    return operator


def _signature(operator: Operator, *, is_chained: bool) -> inspect.Signature:
    """The inputs and attributes of an operator's newest version, for `help` and editors."""
    P = inspect.Parameter
    inputs = [
        P(_identifier(p.name), P.VAR_POSITIONAL)
        if p.variadic
        else P(
            _identifier(p.name), P.POSITIONAL_OR_KEYWORD, default=None if p.optional else P.empty
        )
        for p in operator.inputs
    ]
    if is_chained and inputs and not operator.inputs[0].variadic:
        del inputs[0]
    keywords = [
        P(name, P.KEYWORD_ONLY, default=P.empty if spec.required else None)
        for name, spec in sorted(operator.attributes.items())
    ]
    common = (
        P(name, P.KEYWORD_ONLY, default=None) for name in ("outputs", "name", "doc", "metadata")
    )
    parameters = [P("self", P.POSITIONAL_ONLY), *inputs, *keywords, *common]
    # A required input may follow an optional one, which Python's own functions cannot have.
    return inspect.Signature(parameters, __validate_parameters__=False)


def _summary(operator: Operator) -> str:
    """The first paragraph of the installed schema, then the inputs, attributes and outputs."""
    schema = operator.schema

    def entry(name: str, note: str, description: str) -> str:
        text = f"{name} ({note}): {' '.join(description.split())}".removesuffix(": ")
        return textwrap.fill(text, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)

    def values(parameters: Sequence[defs.OpSchema.FormalParameter]) -> list[str]:
        notes = {"Single": "", "Optional": ", optional", "Variadic": ", one or more"}
        return [entry(p.name, p.type_str + notes[p.option.name], p.description) for p in parameters]

    arguments = values(schema.inputs)
    for name, spec in sorted(operator.attributes.items()):
        default = "" if spec.default is None else f", default {attribute_value(spec.default)!r}"
        note = f"attribute, {KIND_NAMES[spec.kind].lower()}{default}"
        arguments.append(entry(name, note, schema.attributes[name].description))
    opsets = ", ".join(
        str(version.since) for version in versions_of(operator.domain, operator.name)
    )
    summary = " ".join(inspect.cleandoc(schema.doc or operator.name).split("\n\n")[0].split())
    sections = [
        textwrap.fill(summary, 96),
        f"This describes the newest of its versions, which date from opsets {opsets}.\n"
        + specification_url(operator),
        "\n".join(["Args:", *arguments]),
        "\n".join(["Returns:", *values(schema.outputs)]),
    ]
    return "\n\n".join(sections)


def _identifier(name: str) -> str:
    return name + "_" if keyword.iskeyword(name) else name


def _members(instance: object, domain: str) -> list[str]:
    operators = (name for other, name in operator_history() if other == domain)
    return sorted({*object.__dir__(instance), *operators})
