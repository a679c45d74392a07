"""Fold a BatchNormalization into the weights of the Conv before it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from modelkit.engine.steps import Step
from modelkit.engine.values import frozen
from modelkit.protos.elements import Array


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
