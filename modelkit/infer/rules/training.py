"""Losses, gradients and optimizers."""

from __future__ import annotations

from modelkit.infer.call import Call, rule
from modelkit.infer.facts import Fact


@rule("Gradient", "ai.onnx.preview.training")
def gradient(call: Call) -> list[Fact]:
    """Each gradient is like the input that it is taken for."""
    types = [
        fact.type if fact else type for fact, type in zip(call.inputs, call.results, strict=False)
    ]
    return list(map(Fact, (*types, *call.results[len(types) :])))
