"""One record for each operator, of what modelkit knows beyond its schema.

A test fails when onnx gains an operator that is in none of the `_FAMILIES`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from itertools import chain, repeat
from typing import Any, NamedTuple

from onnx import AttributeProto, GraphProto, NodeProto

from modelkit.ops.contrib import MICROSOFT
from modelkit.ops.schemas import Operator
from modelkit.protos.versions import ML, canonical_domain

REVIEWED_OPSET = 29
"""Traits, choices, rules of inference and opset adapters follow the standard up to here."""


class Family(Enum):
    """Which elements of its inputs each element of an operator's outputs depends on."""

    ELEMENTWISE = auto()
    """Those at the same place, once broadcast. (Before opset 7, `axis` may align them.)"""
    SAME_AXES = auto()
    """Those of its first input, along any axis whose size it keeps."""
    ALONG_AXIS = auto()
    """Those of its first input that lie along the attribute `axis`."""
    REDUCTION = auto()
    """Those along the axes that it reduces."""
    BATCH_FIRST = auto()
    """Those of one sample. Its `batched` inputs and its outputs have the samples along axis 0."""
    WHOLE = auto()
    """Any."""
    OWN = auto()
    """It follows from the call, in a way of the operator's own."""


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
    family: Family = Family.WHOLE
    outputs: Outputs = Outputs.ASKED
    random: bool = False
    """It always draws random numbers."""
    random_in_training: bool = False
    commutative: bool = False
    """Its inputs may come in any order. (Before opset 7, only the second was broadcast.)"""
    associative: bool = False
    orders_zeros: bool = False
    """The order of its inputs may decide between 0.0 and -0.0."""
    drops_sign_of_zero: bool = False
    rearranges: bool = False
    """Its elements are those of its first input, picked, repeated or moved."""
    reads_shape: bool = False
    """It reads nothing of its input but the shape."""
    recurrent: bool = False
    quantizes: bool = False
    """It rounds what it computes to a few levels, if only on the inside."""
    dequantizes: bool = False
    """It reads levels, and computes with what they stand for."""
    converts_levels: bool = False
    """It does nothing else. Runtimes look for it, to run the operators beside it on integers."""
    contracts: bool = False
    """Each element of its result is made of many: it is a product of matrices, or has a window."""
    selects: bool = False
    """It rounds nothing: it picks among its inputs, compares them or changes their signs."""
    has_thresholds: bool = False
    """Its result changes course where an input crosses or equals another, or an attribute."""
    jumps: bool = False
    """The least change in an input may change its result by much."""
    stays_wide: bool = False
    """It makes positions, or onnx or onnxruntime cannot have it in half precision."""
    bounded: bool = False
    """Its results are of an ordinary size, even for an input that is not."""
    near_one: bool = False
    """Runtimes compute it as a difference from 1, so that a tiny result is as inexact as 1 is."""
    rounds_once: bool = False
    """In half precision it rounds at the end. Step by step it could overflow on the way."""
    has_true_body: bool = False
    """Its function body in onnx agrees with its kernel, as a test shows. Many others overflow, lose
    digits, fail on empty tensors or are plainly wrong."""
    batched: tuple[int, ...] | None = (0,)
    """For `BATCH_FIRST`. With None, they are those that start as the first input does."""
    sized_by: tuple[int, ...] = ()
    """The inputs whose values, not only their shapes, decide the shapes of its outputs."""
    exact: tuple[int, ...] = ()
    """The inputs whose floats are sizes, scales, positions or angles."""
    sign_of_zero: int | None = None
    """The input in which the sign of a zero changes more than the sign of a zero."""
    indices: int | None = None
    """The input that holds indices into the first, along the attribute `axis`."""
    mask: int | None = None
    """The input that is a mask of ones and zeros, if it has integers."""

    @property
    def elementwise(self) -> bool:
        return self.family is Family.ELEMENTWISE

    @property
    def may_be_random(self) -> bool:
        return self.random or self.random_in_training


_REDUCTIONS = """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare"""

_FAMILIES: dict[str, dict[Family, str]] = {
    "": {
        Family.ELEMENTWISE: """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitCast BitShift
            BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Elu Equal
            Erf Exp Expm1 Floor GeGLU Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity
            IsInf IsNaN LeakyRelu Less LessOrEqual Log Log1p Max Mean Min Mish Mod Mul Neg Not Or
            PRelu Pow Reciprocal RegexFullMatch Relu Round Selu Shrink Sigmoid Sign Sin Sinh
            Softplus Softsign Sqrt StringConcat Sub Sum SwiGLU Swish Tan Tanh ThresholdedRelu Where
            Xor""",
        Family.SAME_AXES: """Bernoulli CastLike CenterCropPad DequantizeLinear Dropout Optional
            OptionalGetElement Pad QuantizeLinear RandomNormalLike RandomUniformLike Resize
            SequenceAt SequenceErase Slice Tile Upsample""",
        Family.ALONG_AXIS: "Hardmax LogSoftmax LpNormalization Softmax Split TopK",
        Family.REDUCTION: f"ArgMax ArgMin {_REDUCTIONS}",
        Family.BATCH_FIRST: """AffineGrid AveragePool CausalConvWithState Col2Im Conv ConvInteger
            ConvTranspose DFT DeformConv DepthToSpace DequantizePacked GlobalAveragePool
            GlobalLpPool GlobalMaxPool GridSample GroupNormalization GroupedMatMul ImageScaler
            InstanceNormalization LRN LinearAttention LpPool MaxPool MaxUnpool Multinomial
            NegativeLogLikelihoodLoss Pack QLinearConv STFT SoftmaxCrossEntropyLoss SpaceToDepth
            StringSplit TensorScatter TfIdfVectorizer Unpack""",
        Family.WHOLE: """BlackmanWindow Compress Constant ConstantOfShape DynamicQuantizeLinear
            EyeLike HammingWindow HannWindow ImageDecoder MaxRoiPool MelWeightMatrix
            NonMaxSuppression NonZero RandomNormal RandomUniform Range RoiAlign SequenceEmpty
            StringNormalizer Unique""",
        Family.OWN: """Attention BatchNormalization Concat ConcatFromSequence CumProd CumSum Det
            Einsum Expand Flatten GRU Gather GatherElements GatherND Gemm If LSTM
            LayerNormalization LogCumSumExp Loop MatMul MatMulInteger MeanVarianceNormalization
            OneHot OptionalHasElement QLinearMatMul RMSNormalization RNN Reshape ReverseSequence
            RotaryEmbedding Scan Scatter ScatterElements ScatterND SequenceConstruct SequenceInsert
            SequenceLength SequenceMap Shape SimplifiedLayerNormalization Size SplitToSequence
            Squeeze Transpose Trilu Unsqueeze""",
    },
    ML: {
        Family.ELEMENTWISE: "Binarizer CategoryMapper LabelEncoder",
        Family.BATCH_FIRST: """ArrayFeatureExtractor FeatureVectorizer Imputer LinearClassifier
            LinearRegressor Normalizer OneHotEncoder SVMClassifier SVMRegressor Scaler TreeEnsemble
            TreeEnsembleClassifier TreeEnsembleRegressor ZipMap""",
        Family.WHOLE: "CastMap DictVectorizer",
    },
    "ai.onnx.preview": {Family.BATCH_FIRST: "FlexAttention"},
    "ai.onnx.preview.training": {Family.WHOLE: "Adagrad Adam Gradient Momentum"},
    MICROSOFT: {
        Family.SAME_AXES: """BiasGelu DequantizeLinear FastGelu Gelu QLinearLeakyRelu QLinearSigmoid
            QuantizeLinear QuickGelu""",
        Family.BATCH_FIRST: """Attention EmbedLayerNormalization FusedConv FusedGemm FusedMatMul
            GatherBlockQuantized GroupQueryAttention MatMulIntegerToFloat MatMulNBits
            MultiHeadAttention NhwcMaxPool QAttention QEmbedLayerNormalization QGemm
            QLinearAveragePool QLinearConv QLinearGlobalAveragePool QLinearReduceMean QLinearSoftmax
            QLinearWhere RotaryEmbedding SkipLayerNormalization SkipSimplifiedLayerNormalization
            Tokenizer""",
        Family.WHOLE: "DynamicQuantizeLSTM DynamicQuantizeMatMul",
        Family.OWN: "QLinearAdd QLinearConcat QLinearMul",
    },
}
"""Each operator, once. In the tables below, a name stands for it in whichever domain."""

_FLAGS = {
    "random": "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
    "random_in_training": "Dropout",
    "commutative": "Add And BitwiseAnd BitwiseOr BitwiseXor Equal Max Mean Min Mul Or Sum Xor",
    "associative": "Add And Max Min Mul Or Sum Xor",
    "orders_zeros": "Max Min",
    "drops_sign_of_zero": "Abs Cos Exp Log LogSoftmax Sigmoid Softmax Softplus",
    "rearranges": """Compress DepthToSpace Expand Flatten Gather GatherElements GatherND Identity
        Reshape ReverseSequence Slice SpaceToDepth Split Squeeze Tile Transpose Unsqueeze""",
    "reads_shape": "Shape Size",
    "recurrent": "DynamicQuantizeLSTM GRU LSTM RNN",
    "quantizes": """DynamicQuantizeLSTM DynamicQuantizeLinear DynamicQuantizeMatMul QAttention QGemm
        QLinearAdd QLinearAveragePool QLinearConcat QLinearConv QLinearGlobalAveragePool
        QLinearLeakyRelu QLinearMatMul QLinearMul QLinearReduceMean QLinearSigmoid QLinearSoftmax
        QLinearWhere QuantizeLinear""",
    "dequantizes": """ConvInteger DequantizeLinear DequantizePacked GatherBlockQuantized
        MatMulInteger MatMulIntegerToFloat MatMulNBits QEmbedLayerNormalization""",
    "converts_levels": "DequantizeLinear DequantizePacked DynamicQuantizeLinear QuantizeLinear",
    "contracts": """Attention AveragePool Conv ConvInteger ConvTranspose DeformConv Det Einsum
        FusedConv FusedGemm FusedMatMul Gemm LpPool MatMul MatMulInteger MaxPool QLinearConv
        QLinearMatMul""",
    "selects": """Abs ArgMax ArgMin Binarizer Ceil Clip Concat Constant ConstantOfShape Equal Floor
        Greater GreaterOrEqual Hardmax Less LessOrEqual Max MaxPool Min Neg NonZero OneHot Pad
        ReduceMax ReduceMin Relu Round Sign ThresholdedRelu TopK Trilu Unique Where""",
    "has_thresholds": """Binarizer CategoryMapper Clip DictVectorizer Equal Greater GreaterOrEqual
        LabelEncoder Less LessOrEqual Max Min NonMaxSuppression OneHotEncoder Shrink TfIdfVectorizer
        ThresholdedRelu TreeEnsembleClassifier TreeEnsembleRegressor""",
    "jumps": """ArgMax ArgMin Binarizer Ceil Equal Floor Greater GreaterOrEqual Hardmax Less
        LessOrEqual Mod NonMaxSuppression NonZero QuantizeLinear Round Shrink Sign ThresholdedRelu
        TopK Unique""",
    "stays_wide": """BlackmanWindow EyeLike HammingWindow HannWindow MeanVarianceNormalization
        MelWeightMatrix Range""",
    "bounded": """Atan Attention BatchNormalization Cos Erf Exp EyeLike GRU GroupNormalization
        HardSigmoid Hardmax InstanceNormalization LSTM LayerNormalization Log LogSoftmax
        LpNormalization MeanVarianceNormalization MultiHeadAttention RMSNormalization RNN
        RandomNormalLike RandomUniformLike Sigmoid Sign Sin Softmax Softsign Tanh""",
    "near_one": """BiasGelu Celu Elu FastGelu GRU Gelu HardSigmoid HardSwish LSTM LogSoftmax Mish
        QuickGelu Selu Sigmoid Softplus Swish""",
    "rounds_once": """AffineGrid CausalConvWithState Celu Elu GeGLU Gelu Gemm GroupedMatMul
        HardSigmoid HardSwish LeakyRelu LogSoftmax MeanVarianceNormalization Mish
        NegativeLogLikelihoodLoss PRelu Range ReduceL1 ReduceL2 ReduceLogSum ReduceSumSquare
        RotaryEmbedding Selu Softmax SoftmaxCrossEntropyLoss Softplus Softsign SwiGLU Swish
        ThresholdedRelu""",
    "has_true_body": """CastLike CausalConvWithState CenterCropPad DepthToSpace FlexAttention GeGLU
        GreaterOrEqual GroupedMatMul LessOrEqual LinearAttention LogSoftmax Mish Pack Relu
        SequenceMap Softmax SpaceToDepth SwiGLU Swish ThresholdedRelu Unpack""",
}

_VALUES: dict[str, dict[Any, str]] = {
    "outputs": {
        Outputs.PARTS: "Split",
        Outputs.TRAINING: "BatchNormalization",
        Outputs.UPDATES: "Adagrad Adam Momentum",
        Outputs.BODY: "If Loop Scan SequenceMap",
    },
    "batched": {
        (0, 1): "GridSample MaxUnpool NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss",
        (0, 1, 2): "TensorScatter",
        (0, 2, 4): "DeformConv",
    },
    "sized_by": {
        (0,): """BlackmanWindow CastMap ConstantOfShape HammingWindow HannWindow If ImageDecoder
            NonZero StringNormalizer StringSplit Tokenizer Unique""",
        (1,): f"""AffineGrid CenterCropPad Compress Expand OneHot {_REDUCTIONS} Reshape SequenceAt
            SequenceErase Split SplitToSequence Squeeze Tile TopK Unpack Unsqueeze Upsample""",
        (2,): "MaxUnpool SequenceInsert",
        (6,): "GroupQueryAttention",
        (0, 1): "Loop MelWeightMatrix",
        (1, 2): "Col2Im DFT",
        (1, 3): "Pad STFT",
        (0, 1, 2): "Range",
        (1, 2, 3): "Resize",
        (1, 2, 3, 4): "Slice",
        (0, 1, 2, 3, 4): "NonMaxSuppression",
    },
    "exact": {
        (0,): "AffineGrid Cos Sin Tan",
        (1,): "GridSample MaxRoiPool RoiAlign Upsample",
        (2,): "DeformConv",
        (0, 1): "OneHot",
        (1, 2): "Resize",
        (0, 1, 2): "Range",
    },
    "mask": {3: "Attention", 4: "MultiHeadAttention", 7: "EmbedLayerNormalization"},
    "sign_of_zero": {0: "BitCast Pow Reciprocal", 1: "Div"},
    "indices": {1: "Gather GatherElements Scatter ScatterElements"},
}

_COORDINATES = "half_pixel pytorch_half_pixel align_corners asymmetric tf_crop_and_resize"

# By attribute, or by operator and attribute: the choices from each version on.
CHOICES: dict[str, dict[int, str]] = {
    "aggregate_function": {1: "AVERAGE SUM MIN MAX"},
    "approximate": {1: "none tanh"},
    "auto_pad": {1: "NOTSET SAME_UPPER SAME_LOWER VALID"},
    "case_change_action": {1: "LOWER UPPER NONE"},
    "cast_to": {1: "TO_FLOAT TO_STRING TO_INT64"},
    "direction": {1: "forward reverse bidirectional"},
    "keep_aspect_ratio_policy": {1: "stretch not_larger not_smaller"},
    "kernel_type": {1: "LINEAR POLY RBF SIGMOID"},
    "map_form": {1: "DENSE SPARSE"},
    "nearest_mode": {1: "round_prefer_floor round_prefer_ceil floor ceil"},
    "nodes_modes": {1: "BRANCH_LEQ BRANCH_LT BRANCH_GTE BRANCH_GT BRANCH_EQ BRANCH_NEQ LEAF"},
    "norm": {1: "MAX L1 L2"},
    "padding_mode": {1: "zeros border reflection"},
    "pixel_format": {1: "RGB BGR Grayscale"},
    "post_transform": {1: "NONE SOFTMAX LOGISTIC SOFTMAX_ZERO PROBIT"},
    "reduction": {1: "none add mul", 18: "none add mul max min", 29: "none add mul max min mean"},
    "round_mode": {1: "up down nearest"},
    "update_rule": {1: "linear gated delta gated_delta"},
    "BitShift.direction": {1: "LEFT RIGHT"},
    "CausalConvWithState.activation": {1: "none silu swish"},
    "DepthToSpace.mode": {1: "DCR CRD"},
    "GridSample.mode": {1: "bilinear nearest bicubic", 20: "linear nearest cubic"},
    "Momentum.mode": {1: "standard nesterov"},
    "NegativeLogLikelihoodLoss.reduction": {1: "none sum mean"},
    "Pad.mode": {1: "constant reflect edge", 19: "constant reflect edge wrap"},
    "Resize.coordinate_transformation_mode": {
        1: f"{_COORDINATES} tf_half_pixel_for_nn",
        13: _COORDINATES,
        19: f"{_COORDINATES} half_pixel_symmetric",
    },
    "Resize.mode": {1: "nearest linear", 11: "nearest linear cubic"},
    "RoiAlign.coordinate_transformation_mode": {1: "half_pixel output_half_pixel"},
    "RoiAlign.mode": {1: "avg max"},
    "SoftmaxCrossEntropyLoss.reduction": {1: "none sum mean"},
    "SpaceToDepth.mode": {1: "DCR CRD"},
    "TensorScatter.mode": {1: "linear circular"},
    "TfIdfVectorizer.mode": {1: "TF IDF TFIDF"},
    "Upsample.mode": {1: "nearest bilinear", 7: "nearest linear"},
}

VECTORS = frozenset({"K", "axes", "starts", "ends", "steps"})
"""The inputs and attributes that are lists of integers, and are often given as a lone one."""


def _records() -> dict[tuple[str, str], Traits]:
    fields: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for field, groups in (_VALUES | {flag: {True: n} for flag, n in _FLAGS.items()}).items():
        for value, names in groups.items():
            for name in names.split():
                fields[name][field] = value
    outside: dict[str, Any] = {"batched": None}
    return {
        (domain, name): Traits(family, **(outside if domain else {}) | fields[name])
        for domain, families in _FAMILIES.items()
        for family, names in families.items()
        for name in names.split()
    }


TRAITS = _records()
"""By domain and operator."""

_UNKNOWN = Traits()


def traits_of(domain: str, name: str) -> Traits:
    """An operator's traits. One that is not in `TRAITS` has none."""
    return TRAITS.get((canonical_domain(domain), name), _UNKNOWN)


def is_random(
    domain: str, name: str, opset: int, inputs: Sequence[Any], is_test: Callable[[], Any]
) -> bool:
    """Whether a call may draw random numbers.

    Each of `inputs` is None if it is omitted, a number if it is known to be one, or else anything.
    `is_test` gives that attribute, which a Dropout had before opset 7.
    """
    traits = traits_of(domain, name)
    if not traits.random_in_training:
        return traits.random
    if opset < 7:
        return not is_test()
    ratio, training = [*inputs[1:], None, None][:2]
    is_off = (isinstance(x, int | float) and not x for x in (ratio, training))
    return training is not None and not any(is_off)


def draws(node: NodeProto, opset: int, known: Sequence[Any] = ()) -> bool:
    """`is_random` for a proto, of whose first inputs something may be `known`."""
    pairs = zip(node.input, chain(known, repeat(...)), strict=False)
    inputs = [value if name else None for name, value in pairs]
    is_test = (a.name == "is_test" and a.i for a in node.attribute)
    return is_random(node.domain, node.op_type, opset, inputs, lambda: any(is_test))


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
