"""Write modelkit/builder/methods.pyi from the installed onnx: `python tools/operator_stub.py`."""

import re
from pathlib import Path

import onnx
from onnx import AttributeProto as A

from modelkit.builder import methods
from modelkit.ops.schemas import Operator, operator_history, specification_url, versions_of

PATH = Path(methods.__file__).with_suffix(".pyi")

HEADER = f"""\
# Generated from onnx {onnx.__version__} by tools/operator_stub.py. Do not edit.
# ruff: noqa: E501
# fmt: off
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, overload

from numpy.typing import NDArray

from modelkit.builder.value import Value

_In: TypeAlias = Any
_Ints: TypeAlias = Sequence[Any] | int | Value | NDArray[Any]
_Floats: TypeAlias = Sequence[float] | Any
_Strings: TypeAlias = Sequence[str] | Any
_Metadata: TypeAlias = Mapping[str, str]
_Values: TypeAlias = tuple[Value, ...]
"""

NOTES = "name: str = ..., doc: str = ..., metadata: _Metadata = ..."
OPERATE = "def _operate(self, domain: str, name: str, args: Any, keywords: Any) -> Any: ..."

ANNOTATIONS = {A.INT: "int", A.FLOAT: "float", A.STRING: "str"}
ANNOTATIONS |= {A.INTS: "_Ints", A.FLOATS: "_Floats", A.STRINGS: "_Strings"}
ELEMENT_TYPES = re.compile(r"to|.*dtype|.*datatype|stash_type|.*precision")
# Their number of outputs follows from their other arguments.
COUNTED = {"If", "Loop", "Scan", "SequenceMap", "BatchNormalization", "Gradient"}


def parameters(versions: list[Operator]) -> list[str]:
    """The newest version's inputs, then every keyword that any version takes."""
    newest = versions[-1]
    positional = [
        f"*{p.name}: _In" if p.variadic else f"{p.name}: _In" + " = ..." * (i > 0 or p.optional)
        for i, p in enumerate(newest.inputs)
    ]
    keywords = {p.name: "_In" for old in versions for p in old.inputs if not p.variadic}
    for version in versions:
        for name, spec in version.attributes.items():
            is_element = ELEMENT_TYPES.fullmatch(name)
            keywords[name] = "Any" if is_element else ANNOTATIONS.get(spec.kind, "Any")
    for name in ("consumed_inputs", *(p.name for p in newest.inputs)):
        keywords.pop(name, None)
    star = [] if newest.inputs and newest.inputs[-1].variadic else ["*"]
    return [*positional, *star, *(f"{k}: {v} = ..." for k, v in sorted(keywords.items()))]


def signatures(versions: list[Operator]) -> list[str]:
    newest = versions[-1]
    start = f"def _{newest.name}({', '.join(parameters(versions))}, {NOTES}, outputs: "
    link = f'\n    """{specification_url(newest)}"""'
    if newest.name in COUNTED:
        return [f"{start}int | list[str] = ...) -> Any:{link}"]
    if newest.min_outputs > 1 or newest.outputs[-1].variadic:
        return [f"{start}int = ...) -> _Values:{link}"]
    single = f"{start}Literal[1] = ...) -> Value:{link}"
    if max(version.max_outputs for version in versions) == 1:
        return [single]
    counts = ", ".join(map(str, range(2, newest.max_outputs + 1)))
    several = f"{start}Literal[{counts}]) -> _Values:{link}"
    named = f"{start}list[str]) -> Any:{link}"
    return ["@overload", single, "@overload", several, "@overload", named]


def static_method(name: str, lines: list[str]) -> list[str]:
    """`staticmethod(f)` keeps only the first of several overloads, so those are written out."""
    if len(lines) == 1:
        return [f"    {name} = staticmethod(_{name})"]
    text = "\n".join(lines).replace(f"def _{name}(", f"@staticmethod\ndef {name}(")
    return [f"    {line}" for line in text.splitlines()]


def stub() -> str:
    operators = {key: versions_of(*key) for key in sorted(operator_history())}
    lines = [HEADER, *(line for versions in operators.values() for line in signatures(versions))]
    lines += ["", "class Chained:", f"    {OPERATE}"]
    lines += [
        f"    {name} = _{name}" for (d, name), v in operators.items() if not d and v[-1].inputs
    ]
    lines += ["", "class Namespace:", "    _domain: str", f"    {OPERATE}"]
    for cls in (cls for cls in methods.Namespace.__subclasses__() if cls.__name__ in vars(methods)):
        lines += ["", f"class {cls.__name__}(Namespace):"]
        for (domain, name), versions in operators.items():
            if domain == cls._domain:
                lines += static_method(name, signatures(versions))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PATH.write_text(stub(), encoding="utf-8")
