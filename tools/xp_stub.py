"""Write the stubs of modelkit/xp, with the standard's signatures: `python tools/xp_stub.py`."""

import inspect
import re
from enum import Enum
from pathlib import Path
from types import ModuleType
from typing import Any

import array_api_strict as strict
import numpy as np
import scipy.special

from modelkit import xp

STANDARDS = {xp: strict, xp.fft: strict.fft, xp.linalg: strict.linalg, xp.special: scipy.special}

HEADER = f"""\
# Generated from array-api-strict {strict.__version__} by tools/xp_stub.py. Do not edit.
# ruff: noqa
# fmt: off
import builtins
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Union

import numpy as np

from modelkit.builder.value import Device, Value
from modelkit.xp._functions import DType, Length, Operand
"""

# In order. A size may be a symbol, and NumPy takes any sequence.
_PARAMETERS = {
    r"tuple\[Array, \.\.\.\] \| list\[Array\]": "Sequence[Array] | Value",
    r"tuple\[int, \.\.\.\]": "Sequence[int]",
    r"\bArray\b": "Operand",
    r"\bint\b": "Length",
    r"\b(float|complex)\b": r"\1 | Value",
    r"\bbool\b": "builtins.bool",
    r"Undef \| ": "",
    "NoneType": "None",
}
_RESULTS = {r"\bArray\b": "Value", r"\bint\b": "Any", "DType": "np.dtype[Any]"}


def spelled(annotation: Any, replacements: dict[str, str]) -> str:
    text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    text = re.sub(r"(\w+\.)+(?=\w)", "", text)
    for pattern, replacement in replacements.items():
        text = re.sub(pattern, replacement, text)
    return text


def declaration(name: str, standard: Any) -> str:
    if isinstance(standard, np.ufunc):
        operands = ["x"] if standard.nin == 1 else ["x1", "x2"]
        return f"def {name}({', '.join(f'{x}: Operand' for x in operands)}, /) -> Value: ..."
    signature = inspect.signature(standard)
    parameters = [
        p.replace(
            annotation=Text(spelled(p.annotation, _PARAMETERS)),
            default=None if isinstance(p.default, Enum) else p.default,
        )
        for p in signature.parameters.values()
    ]
    result = signature.return_annotation
    fields = "".join(f"    {field}: Value\n" for field in getattr(result, "_fields", ()))
    record = f"class {result.__name__}(NamedTuple):\n{fields}" if fields else ""
    return f"{record}def {name}{inspect.Signature(parameters)} -> {spelled(result, _RESULTS)}: ..."


class Text(str):
    """What a signature prints without quotes."""

    __repr__ = str.__str__


def line(module: ModuleType, name: str) -> str:
    item = getattr(module, name)
    if isinstance(item, ModuleType):
        return f"from modelkit.xp import {name} as {name}"
    if isinstance(item, np.dtype):
        return f"{name}: np.dtype[np.{name}]"
    if not callable(item):
        return f"{name}: {'None' if item is None else type(item).__name__}"
    if vars(xp._functions).get(item.__name__) is not item:  # It only passes the call on.
        return declaration(name, getattr(STANDARDS[module], name))
    if item.__name__ != name:
        return f"from {item.__module__} import {item.__name__}\n{name} = {item.__name__}"
    return f"from {item.__module__} import {name} as {name}"


def stubs() -> dict[Path, str]:
    return {
        Path(f"{module.__file__}i"): "\n".join(
            [HEADER, *(line(module, x) for x in module.__all__), ""]
        )
        for module in STANDARDS
    }


if __name__ == "__main__":
    for path, text in stubs().items():
        path.write_text(text, encoding="utf-8")
