"""Half precision is computed in float32. This is the one place that widens and narrows it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

from modelkit.engine.registry import Run
from modelkit.protos.schemas import Operator

HALVES = frozenset({np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)})


def widened(value: Any) -> Any:
    """A half-precision array as float32, and any other value as it is."""
    is_half = isinstance(value, np.ndarray) and value.dtype in HALVES
    return value.astype(np.float32) if is_half else value


def has_halves(values: Iterable[Any]) -> bool:
    return any(isinstance(value, np.ndarray) and value.dtype in HALVES for value in values)


def in_float32(run: Run, operator: Operator) -> Run:
    """`run`, made to compute half-precision inputs in float32 and round its results once."""

    def run_widened(*inputs: Any) -> Any:
        result = run(*map(widened, inputs))
        results = result if isinstance(result, tuple) else (result,)
        return tuple(_narrowed(r, _origin(operator, i, inputs)) for i, r in enumerate(results))

    return run_widened


def _origin(operator: Operator, output: int, inputs: tuple[Any, ...]) -> Any:
    """The input whose element type an output has."""
    variable = operator.output_at(output).variable
    for position, value in enumerate(inputs):
        if value is not None and operator.input_at(position).variable == variable:
            return value
    return None


def _narrowed(result: Any, origin: Any) -> Any:
    if result is None or origin is None or origin.dtype not in HALVES or result.dtype.kind != "f":
        return result
    return result.astype(origin.dtype)
