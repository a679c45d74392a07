"""Arithmetic on sizes that inference and the kernels share. On ints it gives ints."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

from modelkit.ops import dims
from modelkit.protos.types import Size

_T = TypeVar("_T")


def reach(kernel: Size, dilation: int) -> Size:
    """The length that a window covers."""
    return dims.add(dims.multiply(dims.subtract(kernel, 1), dilation), 1)


def window_count(padded: Size, reach: Size, stride: int, *, rounds_up: bool = False) -> Size:
    """How many places a window takes along a padded axis."""
    divide = dims.ceil_divide if rounds_up else dims.floor_divide
    return dims.add(divide(dims.subtract(padded, reach), stride), 1)


def starts_inside(size: Size, before: int, stride: int) -> Size:
    """How many windows start before the padding at the end."""
    return dims.ceil_divide(dims.add(size, before), stride)


def extent(count: Size, reach: Size, stride: int) -> Size:
    """The length that a number of windows cover together."""
    return dims.add(dims.multiply(dims.subtract(count, 1), stride), reach)


def padding_fault(pads: Sequence[int] | None, auto_pad: str, *, is_pool: bool) -> str:
    """Exporters write pads of 0 beside a pool's auto_pad, and runtimes let them."""
    is_padded = any(pads or ()) if is_pool else bool(pads)
    is_both = is_padded and auto_pad not in ("", "NOTSET")
    return f"takes either pads or auto_pad={auto_pad}, not both" if is_both else ""


class Equation(NamedTuple):
    """Einsum's equation, with one letter for each axis and `*` for an ellipsis."""

    terms: list[str]
    result: str

    @classmethod
    def parse(cls, text: str) -> Equation:
        """Raises `ValueError`. A result that is left out has the letters that come once."""
        left, arrow, result = text.replace(" ", "").replace("...", "*").partition("->")
        terms = left.split(",")
        is_formed = all(re.fullmatch(r"[a-zA-Z]*(\*[a-zA-Z]*)?", t) for t in (*terms, result))
        if "*" in text or not is_formed:
            raise ValueError(f"cannot read the equation {text.replace(' ', '')!r}")
        if not arrow:
            once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
            result = "*" * ("*" in left) + "".join(once)
        return cls(terms, result)

    def __str__(self) -> str:
        return f"{','.join(self.terms)}->{self.result}".replace("*", "...")


def labelled(term: str, shape: Sequence[_T]) -> list[tuple[str, Sequence[_T]]] | None:
    """The axes that each letter of a term stands for, or None if it does not fit the shape."""
    hidden = len(shape) - len(term.replace("*", ""))
    if hidden < 0 or (hidden and "*" not in term):
        return None
    ends = [0, *accumulate(hidden if letter == "*" else 1 for letter in term)]
    return [(letter, shape[ends[i] : ends[i + 1]]) for i, letter in enumerate(term)]
