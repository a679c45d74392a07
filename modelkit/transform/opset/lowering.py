"""Write a node with simpler operators, when the target lacks its own or has too little of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx import TensorProto

from modelkit.transform.opset.adapter import Rewrite

Lowering = Callable[[Rewrite], str | Sequence[str]]

LOWERINGS: dict[str, Lowering] = {}
"""By operator. Each serves every version, and returns the values that stand for the node."""

TRUSTED_BODIES = frozenset(
    """CastLike CausalConvWithState CenterCropPad DepthToSpace FlexAttention GeGLU GreaterOrEqual
    GroupedMatMul LessOrEqual LinearAttention LogSoftmax Mish Pack Relu SequenceMap
    Softmax SpaceToDepth SwiGLU Swish ThresholdedRelu Unpack""".split()  # noqa: SIM905
)
"""The operators whose function bodies in onnx agree with their kernels, as a test shows for each.

Many others overflow, lose digits, fail on empty tensors or are plainly wrong.
"""

IN_FLOAT32 = frozenset(
    """AffineGrid CausalConvWithState Celu Elu GeGLU Gelu Gemm GroupedMatMul HardSigmoid HardSwish
    LeakyRelu LogSoftmax MeanVarianceNormalization Mish NegativeLogLikelihoodLoss PRelu Range
    ReduceL1 ReduceL2 ReduceLogSum ReduceSumSquare RotaryEmbedding Selu Softmax
    SoftmaxCrossEntropyLoss Softplus Softsign SwiGLU Swish ThresholdedRelu""".split()  # noqa: SIM905
)
"""These round half precision once, at the end. Step by step it could overflow on the way."""


def lowers(*names: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def find_lowering(call: Rewrite) -> Lowering | None:
    name = call.old.name
    is_half = call.has_element(0, TensorProto.FLOAT16, TensorProto.BFLOAT16)
    if is_half and name in IN_FLOAT32 and call.get("stash_type") in (None, TensorProto.FLOAT):
        return _in_float32
    return _by_its_body if name in TRUSTED_BODIES else LOWERINGS.get(name)


def _in_float32(call: Rewrite) -> list[str]:
    """All the floats that these operators take and give are of one type."""
    half = call.element(0)
    names = map(call.input, range(len(call.node.input)))
    wide = [
        x and (call.cast(x, TensorProto.FLOAT) if call.element(x) == half else x) for x in names
    ]
    return [y and call.cast(y, half) for y in call.emit_itself(*wide)]


def _by_its_body(call: Rewrite) -> Sequence[str]:
    call.site.write_body(call.node, call.old)
    return call.node.output
