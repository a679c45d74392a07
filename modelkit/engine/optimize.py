"""What planning saves: steps that are not needed, constant or fused, and memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from modelkit.engine.steps import Step, bind, run_checked
from modelkit.engine.values import SEQUENCES, frozen
from modelkit.protos.elements import Array

# Which steps a plan needs, when each value dies, and whose memory may be used again.


def needed_steps(steps: list[Step], outputs: Iterable[str]) -> tuple[list[Step], set[str]]:
    """The steps that lead to `outputs`, and the names of all the values on the way."""
    needed = set(outputs)
    kept = []
    for step in reversed(steps):
        needed.discard("")
        if not needed.isdisjoint(step.outputs):
            kept.append(step)
            needed.update(step.inputs)
    return kept[::-1], needed - {""}


def last_uses(steps: list[Step], outputs: Sequence[str]) -> list[tuple[str, ...]]:
    """For each step, the values that it is the last to read."""
    later = {"", *outputs}
    dying = []
    for step in reversed(steps):
        dying.append(tuple([name for name in step.inputs if name not in later]))
        later.update(step.inputs)
    return dying[::-1]


def unshared_values(steps: list[Step]) -> set[str]:
    """The values that no other shares memory with: made fresh, and read only by fresh steps."""
    made = {name for step in steps if step.fresh for name in step.outputs}
    return made.difference(name for step in steps if not step.fresh for name in step.inputs)


# Compute once, at planning, the steps whose inputs are all constant.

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


# Fold a BatchNormalization into the weights of the Conv before it.


def fuse(steps: list[Step], constants: dict[str, Any], kept: Collection[str]) -> list[Step]:
    """The steps, with each such pair as one. The new weights go into `constants`.

    A pair stays as it is if anything else reads the Conv's own output.
    """
    convs = {step.outputs[0]: i for i, step in enumerate(steps) if _is(step, "Conv")}
    if not convs:
        return steps
    readers = Counter(name for step in steps for name in step.inputs)
    readers.update(kept)
    fused: list[Step | None] = list(steps)
    for position, norm in enumerate(steps):
        if not _is(norm, "BatchNormalization") or norm.inputs[0] not in convs:
            continue
        conv = steps[convs[norm.inputs[0]]]
        parameters = _parameters(conv, norm, constants) if readers[norm.inputs[0]] == 1 else None
        if parameters is None:
            continue
        names = [f"{part} of {norm.outputs[0]}, fused" for part in ("weights", "bias")]
        constants.update(zip(names, map(frozen, parameters), strict=True))
        fused[position] = conv._replace(inputs=(conv.inputs[0], *names), outputs=norm.outputs)
        fused[convs[norm.inputs[0]]] = None
        readers[conv.inputs[1]] -= 1
        if not readers[conv.inputs[1]]:
            del constants[conv.inputs[1]]
    return [step for step in fused if step is not None]


def _is(step: Step, name: str) -> bool:
    return step.builtin == name and len(step.outputs) == 1


def _parameters(conv: Step, norm: Step, constants: dict[str, Any]) -> tuple[Array, Array] | None:
    """The fused weights and bias, unless something is not constant, usual and within range."""
    assert norm.operator is not None
    attributes = {name: spec.default for name, spec in norm.operator.attributes.items()}
    attributes.update((attribute.name, attribute) for attribute in norm.node.attribute)
    training, epsilon = attributes.get("training_mode"), attributes["epsilon"]
    names = [name for name in (*conv.inputs[1:], *norm.inputs[1:]) if name]
    if norm.operator.since < 9 or (training and training.i) or not epsilon:
        return None
    if not all(name in constants for name in names):
        return None
    weights, *vectors = (constants[name] for name in names)
    if weights.dtype not in (np.float32, np.float64) or weights.ndim < 3:
        return None
    if any((v.shape, v.dtype) != (weights.shape[:1], weights.dtype) for v in vectors):
        return None
    *bias, scale, shift, mean, variance = (vector.astype(np.float64) for vector in vectors)
    try:
        with np.errstate(all="raise"):  # The nodes as written may well stay within range.
            factor = (scale / np.sqrt(variance + epsilon.f)).astype(weights.dtype)
            offset = (((bias[0] if bias else 0) - mean) * factor + shift).astype(weights.dtype)
            fused = weights * factor.reshape(-1, *[1] * (weights.ndim - 1))
    except FloatingPointError:
        return None
    return (fused, offset) if np.isfinite(factor).all() else None
