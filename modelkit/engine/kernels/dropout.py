"""Dropout, which passes its input through unless it is training."""

from __future__ import annotations

import numpy as np

from modelkit.engine.checks import as_scalar
from modelkit.engine.registry import kernel
from modelkit.engine.streams import Stream
from modelkit.protos.elements import Array


@kernel("Dropout", since=12)
def dropout(
    x: Array,
    ratio: Array | None = None,
    training_mode: Array | None = None,
    *,
    seed: int | None,
    outputs: int,
    stream: Stream,
) -> Array | tuple[Array, Array]:
    if training_mode is not None and as_scalar(training_mode, "training_mode"):
        return _drop(x, 0.5 if ratio is None else float(as_scalar(ratio, "ratio")), seed, stream)
    return x if outputs == 1 else (x, np.ones(x.shape, bool))


@kernel("Dropout", since=1)
def dropout_by_attribute(
    x: Array, *, is_test: int = 1, ratio: float, opset: int, outputs: int, stream: Stream
) -> Array | tuple[Array, Array]:
    """Opsets 7 to 11 cannot ask for training. Before opset 10 the mask has the type of `x`.

    These versions do not say what the mask holds in inference. In onnxruntime it is all zeros.
    """
    if is_test and outputs == 1:
        return x
    y, mask = (x, np.zeros(x.shape, bool)) if is_test else _drop(x, ratio, None, stream)
    return y, mask if opset >= 10 else mask.astype(x.dtype)


def _drop(x: Array, ratio: float, seed: int | None, stream: Stream) -> tuple[Array, Array]:
    if not 0 <= ratio < 1:
        raise ValueError(f"ratio must be at least 0 and less than 1, not {ratio}")
    # The conformance suite expects the draws of this generator.
    generator = stream.generator(np.random.RandomState, None if seed is None else seed % 2**32)
    mask = np.asarray(generator.random_sample(x.shape) >= ratio)
    return np.asarray(x.astype(np.float64) * mask / (1 - ratio)).astype(x.dtype), mask
