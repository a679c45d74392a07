"""Compute once, at planning, the steps whose inputs are all constant."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from modelkit.engine.steps import Step, bind, run_checked
from modelkit.engine.values import SEQUENCES, frozen

FOLDED_BYTES = 2**28
"""The most that one plan keeps of folded values. What does not fit is computed in every run."""


def fold(steps: list[Step], constants: dict[str, Any], kept: Collection[str]) -> list[Step]:
    """The steps that are left to run. Folded values go into `constants`, and dead ones leave it.

    A plan is made for a run that needs all its steps, so nothing is computed here in vain.
    """
    readers = Counter(name for step in steps for name in step.inputs)
    readers.update(kept)
    sizes: dict[str, int] = {}
    room = FOLDED_BYTES
    remaining = []
    for step in steps:
        if not step.pure or not all(name in constants for name in step.inputs if name):
            remaining.append(step)
            continue
        inputs = [constants.get(name) for name in step.inputs]
        results = run_checked(step, bind(step, constants), inputs)
        # Each link of a chain of sequences would hold a copy of the one before.
        is_link = all(any(isinstance(v, SEQUENCES) for v in side) for side in (inputs, results))
        if is_link or sum(map(_new_bytes, results)) > room:
            remaining.append(step)
            continue
        for name, value in zip(step.outputs, results, strict=True):
            if name and readers[name]:
                constants[name], sizes[name] = frozen(value), _new_bytes(value)
                room -= sizes[name]
        # A view keeps its input alive, and with it the room that the input takes.
        is_view = not any(map(_new_bytes, results))
        for name in step.inputs:
            readers[name] -= 1
            if name and not readers[name]:
                del constants[name]
                room += 0 if is_view else sizes.get(name, 0)
    return remaining


def _new_bytes(value: Any) -> int:
    """Constants are read-only, so a read-only result is a view of one and takes no more room."""
    if isinstance(value, list):
        return sum(map(_new_bytes, value))
    return value.nbytes if isinstance(value, np.ndarray) and value.flags.writeable else 0
