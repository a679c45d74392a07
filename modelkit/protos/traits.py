"""What modelkit knows of each standard operator beyond its schema.

A test fails when onnx gains an operator that is not in the table.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from onnx import AttributeProto, GraphProto

from modelkit.protos.schemas import ML, Operator, canonical_domain

REVIEWED_OPSET = 29
"""Traits, choices, rules of inference and opset adapters follow the standard up to here."""


class Outputs(Enum):
    """What decides how many outputs a call has."""

    ASKED = auto()
    """The required ones, and as many optional ones as are asked for."""
    PARTS = auto()
    """One for each part, and there is no usual number."""
    TRAINING = auto()
    """All of them in training mode."""
    UPDATES = auto()
    """A new value for each tensor that is optimized, and for each of its states."""
    BODY = auto()
    """Those of its subgraph."""


class Traits(NamedTuple):
    random: bool = False
    """It always draws random numbers."""
    random_in_training: bool = False
    elementwise: bool = False
    """Each element of its one output follows from the elements at the same place in its inputs,
    once they are broadcast, whatever that place is. (Before opset 7, `axis` may align them.)"""
    commutative: bool = False
    """Its inputs may come in any order. (Before opset 7, only the second was broadcast.)"""
    rearranges: bool = False
    """Its elements are those of its first input, picked, repeated or moved."""
    sized_by: tuple[int, ...] = ()
    """The inputs whose values, not only their shapes, decide the shapes of its outputs."""
    indices: int | None = None
    """The input that holds indices into the first, along the attribute `axis`."""
    outputs: Outputs = Outputs.ASKED

    @property
    def may_be_random(self) -> bool:
        return self.random or self.random_in_training


_STANDARD: list[tuple[Traits, str]] = [
    (
        Traits(random=True),
        "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
    ),
    (Traits(random_in_training=True), "Dropout"),
    (
        Traits(elementwise=True),
        """Abs Acos Acosh Asin Asinh Atan Atanh BitCast BitShift BitwiseNot Cast Ceil Celu Clip Cos
        Cosh Div Elu Erf Exp Expm1 Floor GeGLU Gelu Greater GreaterOrEqual HardSigmoid HardSwish
        IsInf IsNaN LeakyRelu Less LessOrEqual Log Log1p Mish Mod Neg Not PRelu Pow Reciprocal
        RegexFullMatch Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
        StringConcat Sub SwiGLU Swish Tan Tanh ThresholdedRelu Where""",
    ),
    (
        Traits(elementwise=True, commutative=True),
        "Add And BitwiseAnd BitwiseOr BitwiseXor Equal Max Mean Min Mul Or Sum Xor",
    ),
    (Traits(rearranges=True, elementwise=True), "Identity"),
    (
        Traits(rearranges=True),
        "DepthToSpace Flatten GatherND ReverseSequence SpaceToDepth Transpose",
    ),
    (Traits(rearranges=True, sized_by=(1,)), "Compress Expand Reshape Squeeze Tile Unsqueeze"),
    (Traits(rearranges=True, sized_by=(1, 2, 3, 4)), "Slice"),
    (Traits(rearranges=True, sized_by=(1,), outputs=Outputs.PARTS), "Split"),
    (Traits(rearranges=True, indices=1), "Gather GatherElements"),
    (Traits(indices=1), "Scatter ScatterElements"),
    (
        Traits(sized_by=(0,)),
        """BlackmanWindow ConstantOfShape HammingWindow HannWindow ImageDecoder NonZero
        StringNormalizer StringSplit Unique""",
    ),
    (
        Traits(sized_by=(1,)),
        """AffineGrid CenterCropPad OneHot ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
        ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare SequenceAt SequenceErase
        SplitToSequence TopK Unpack Upsample""",
    ),
    (Traits(sized_by=(2,)), "MaxUnpool SequenceInsert"),
    (Traits(sized_by=(0, 1)), "MelWeightMatrix"),
    (Traits(sized_by=(1, 2)), "Col2Im DFT"),
    (Traits(sized_by=(1, 3)), "Pad STFT"),
    (Traits(sized_by=(0, 1, 2)), "Range"),
    (Traits(sized_by=(1, 2, 3)), "Resize"),
    (Traits(sized_by=(0, 1, 2, 3, 4)), "NonMaxSuppression"),
    (Traits(outputs=Outputs.TRAINING), "BatchNormalization"),
    (Traits(outputs=Outputs.BODY), "If Loop Scan SequenceMap"),
    (
        Traits(),
        """ArgMax ArgMin Attention AveragePool CastLike CausalConvWithState Concat
        ConcatFromSequence Constant Conv ConvInteger ConvTranspose CumProd CumSum DeformConv
        DequantizeLinear DequantizePacked Det DynamicQuantizeLinear Einsum EyeLike GRU Gemm
        GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample GroupNormalization GroupedMatMul
        Hardmax InstanceNormalization LRN LSTM LayerNormalization LinearAttention LogCumSumExp
        LogSoftmax LpNormalization LpPool MatMul MatMulInteger MaxPool MaxRoiPool
        MeanVarianceNormalization NegativeLogLikelihoodLoss Optional OptionalGetElement
        OptionalHasElement Pack QLinearConv QLinearMatMul QuantizeLinear RMSNormalization RNN
        RoiAlign RotaryEmbedding ScatterND SequenceConstruct SequenceEmpty SequenceLength Shape
        Size Softmax SoftmaxCrossEntropyLoss TensorScatter TfIdfVectorizer Trilu""",
    ),
]

_DOMAINS = {
    "": _STANDARD,
    ML: [
        (Traits(elementwise=True), "Binarizer CategoryMapper LabelEncoder"),
        (Traits(sized_by=(0,)), "CastMap"),
        (
            Traits(),
            """ArrayFeatureExtractor DictVectorizer FeatureVectorizer Imputer LinearClassifier
            LinearRegressor Normalizer OneHotEncoder SVMClassifier SVMRegressor Scaler TreeEnsemble
            TreeEnsembleClassifier TreeEnsembleRegressor ZipMap""",
        ),
    ],
    "ai.onnx.preview": [(Traits(), "FlexAttention")],
    "ai.onnx.preview.training": [
        (Traits(outputs=Outputs.UPDATES), "Adagrad Adam Momentum"),
        (Traits(), "Gradient"),
    ],
}

TRAITS: dict[tuple[str, str], Traits] = {
    (domain, name): traits
    for domain, groups in _DOMAINS.items()
    for traits, names in groups
    for name in names.split()
}
"""By domain and operator."""

VECTORS = frozenset({"K", "axes", "starts", "ends", "steps"})
"""The inputs and attributes that are lists of integers, and are often given as a lone one."""

RANDOM_OPERATORS = frozenset(name for (_, name), traits in TRAITS.items() if traits.random)

_NO_TRAITS = Traits()


def traits_of(domain: str, name: str) -> Traits:
    """An operator's traits. One that is not in `TRAITS` has none."""
    return TRAITS.get((canonical_domain(domain), name), _NO_TRAITS)


def implied_outputs(operator: Operator, inputs: int, attributes: Mapping[str, Any]) -> int | None:
    """How many outputs a call has, if its attributes and the number of its inputs decide that.

    The parts of a Split may be an input instead, which only the caller can count.
    """
    match traits_of(operator.domain, operator.name).outputs:
        case Outputs.PARTS:
            return (
                len(attributes["split"]) if "split" in attributes else attributes.get("num_outputs")
            )
        case Outputs.TRAINING if attributes.get("training_mode"):
            return operator.max_outputs
        case Outputs.UPDATES:  # After R and T: the tensors, their gradients, and their states.
            groups = 4 if operator.name == "Adam" else 3
            return (inputs - 2) // groups * (groups - 1)
        case Outputs.BODY:
            body = attributes.get("body", attributes.get("then_branch"))
            body = body.g if isinstance(body, AttributeProto) else body
            if isinstance(body, GraphProto):
                return len(body.output) - (operator.name == "Loop")
    return None
