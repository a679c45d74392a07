"""Half precision is computed in float32. This is the one place that widens and narrows it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import ml_dtypes
import numpy as np

from modelkit.engine.checks import MEMORY_BYTES
from modelkit.engine.registry import Run
from modelkit.engine.values import frozen
from modelkit.ops.schemas import Operator
from modelkit.protos.elements import Array

HALVES = frozenset({np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)})

WIDENED_BYTES = MEMORY_BYTES // 8
"""The most that one plan keeps of widened constants. The rest are widened in every run."""


def widened(value: Any) -> Any:
    """A half-precision array as float32, and any other value as it is."""
    return value.astype(np.float32) if _is_half(value) else value


def has_halves(values: Iterable[Any]) -> bool:
    return any(map(_is_half, values))


class Widener:
    """`widened`, which remembers its results for some constants."""

    def __init__(self, constants: Iterable[Any]) -> None:
        self._results: dict[int, Array] = {}
        self._constants: dict[int, Array] = {}  # Holding them keeps their ids from being reused.
        room = WIDENED_BYTES
        for value in filter(_is_half, constants):
            if 2 * value.nbytes <= room:
                self._constants[id(value)] = value
                room -= 2 * value.nbytes

    def __call__(self, value: Any) -> Any:
        key = id(value)
        if key not in self._constants:
            return widened(value)
        if key not in self._results:
            self._results[key] = frozen(widened(value))
        return self._results[key]


def in_float32(run: Run, operator: Operator, widen: Callable[[Any], Any]) -> Run:
    """`run`, made to compute half-precision inputs in float32 and round its results once."""

    def run_widened(*inputs: Any) -> Any:
        result = run(*map(widen, inputs))
        results = result if isinstance(result, tuple) else (result,)
        return tuple(_narrowed(r, _origin(operator, i, inputs)) for i, r in enumerate(results))

    return run_widened


def _is_half(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in HALVES


def _origin(operator: Operator, output: int, inputs: tuple[Any, ...]) -> Any:
    """The input whose element type an output has."""
    variable = operator.output_at(output).variable
    for position, value in enumerate(inputs):
        if value is not None and operator.input_at(position).variable == variable:
            return value
    return None


def _narrowed(result: Any, origin: Any) -> Any:
    if result is None or not _is_half(origin) or result.dtype.kind != "f":
        return result
    return result.astype(origin.dtype)
