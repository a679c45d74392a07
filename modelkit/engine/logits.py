"""Accumulate in float64 the Conv that makes a Softmax's logits.

BLAS rounds each filter's sums in a way that depends on its row and on the number of threads.
Softmax turns that absolute error into a relative one: at the logits of 1e10 in the SqueezeNet that
onnx ships, one last digit moves all the probability from one class to its exact twin.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from modelkit.engine.registry import Constants, Run
from modelkit.engine.steps import Step

_KEEP_SCALE = {"Relu", "AveragePool", "GlobalAveragePool", "Flatten", "Reshape", "Squeeze"}


def with_exact_logits(steps: list[Step]) -> list[Step]:
    logits: set[str] = set()
    changed = []
    for step in reversed(steps):
        name = step.builtin
        makes_logits = not logits.isdisjoint(step.outputs)
        if name in ("Softmax", "LogSoftmax") or (makes_logits and name in _KEEP_SCALE):
            logits.add(step.inputs[0])
        elif makes_logits and name == "Conv":
            step = step._replace(bind=partial(_bind_in_float64, step.bind))
        changed.append(step)
    return changed[::-1]


def _bind_in_float64(bind: Callable[[Constants], Run], constants: Constants) -> Run:
    run = bind([None] * len(constants))

    def run_in_float64(*inputs: Any) -> Any:
        wide = (None if value is None else value.astype(np.float64) for value in inputs)
        return run(*wide).astype(inputs[0].dtype, copy=False)

    return run_in_float64
