"""Single nodes of every family of operators, at sizes that real models have."""

import numpy as np
from onnx import TensorProto

RANDOM = np.random.default_rng(0)


class Weight:
    """An input that is an initializer. So are lists and numbers."""

    def __init__(self, array):
        self.array = array


def f(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape, np.float32).astype(dtype, copy=False)


def h(*shape):
    return f(*shape, dtype=np.float16)


def w(*shape, dtype=np.float32):
    return Weight(f(*shape, dtype=dtype) / 16)


def unit(*shape):
    return RANDOM.random(shape, np.float32)


def below(limit, *shape, dtype=np.int64):
    return RANDOM.integers(0, limit, shape).astype(dtype)


def u8(*shape):
    return below(256, *shape, dtype=np.uint8)


def s8(*shape):
    return Weight(below(128, *shape, dtype=np.int8) - 64)


def words(count):
    return np.array([f"word{n} of text" for n in below(500, count)], object)


def boxes(count):
    corners = unit(1, count, 2) * 600
    return np.concatenate([corners, corners + 10 + unit(1, count, 2) * 90], 2)


def node(op_type, *inputs, **attributes):
    """`outputs`, `opset` and `target` are not attributes."""
    return op_type, inputs, attributes


def forest(trees=100, depth=8, features=30):
    """The attributes of full binary trees."""
    ids = np.tile(np.arange(2 ** (depth + 1) - 1), trees)
    tree_ids, is_leaf = np.repeat(np.arange(trees), len(ids) // trees), ids >= 2**depth - 1
    attributes = {
        "nodes_treeids": tree_ids,
        "nodes_nodeids": ids,
        "nodes_featureids": below(features, len(ids)),
        "nodes_values": f(len(ids)),
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_truenodeids": np.where(is_leaf, 0, 2 * ids + 1),
        "nodes_falsenodeids": np.where(is_leaf, 0, 2 * ids + 2),
        "target_treeids": tree_ids[is_leaf],
        "target_nodeids": ids[is_leaf],
        "target_ids": 0 * ids[is_leaf],
        "target_weights": f(is_leaf.sum()),
    }
    return {name: values.tolist() for name, values in attributes.items()} | {"n_targets": 1}


IMAGE, TOKENS, SCORES = (1, 64, 112, 112), (1, 512, 768), (1, 12, 256, 256)
U8, S8 = [0.02, np.uint8(128)], [0.01, np.int8(0)]
SAME = {"pads": [1] * 4}
POOL = {"kernel_shape": [3, 3], "strides": [2, 2], **SAME}
MS, ML = "com.microsoft.", "ai.onnx.ml."

# fmt: off
FAMILIES = {
    "Elementwise": lambda: {
        "Add, with a bias": node("Add", f(*TOKENS), w(768)),
        "Mul, by channel": node("Mul", f(*IMAGE), w(64, 1, 1)),
        "Add, float16": node("Add", h(*TOKENS), h(*TOKENS)),
        "Div, int64": node("Div", below(9999, *TOKENS), 7),
        "Mod, int64": node("Mod", below(9999, *TOKENS), 7),
        "Pow": node("Pow", unit(*TOKENS), 1.5),
        "Exp": node("Exp", f(*TOKENS)),
        "Sin": node("Sin", f(*TOKENS)),
        "Less": node("Less", f(*TOKENS), f(*TOKENS)),
        "Where": node("Where", f(*SCORES) > 0, f(*SCORES), -1e9),
        "Clip": node("Clip", f(*IMAGE), 0.0, 6.0),
        "Cast, to float16": node("Cast", f(*TOKENS), to=TensorProto.FLOAT16),
        "Cast, from float16": node("Cast", h(*TOKENS), to=TensorProto.FLOAT),
        "Cast, from uint8": node("Cast", u8(*IMAGE), to=TensorProto.FLOAT),
    },
    "Activations": lambda: {
        name: node(name, f(*IMAGE))
        for name in ("Relu", "LeakyRelu", "Elu", "Sigmoid", "Tanh", "HardSwish", "Softplus", "Erf",
                     "Gelu")
    } | {
        "Relu, float16": node("Relu", h(*IMAGE)),
        "PRelu": node("PRelu", f(*IMAGE), w(64, 1, 1)),
        "Softmax": node("Softmax", f(*SCORES)),
        "LogSoftmax": node("LogSoftmax", f(32, 32000)),
    },
    "Reductions": lambda: {
        "ReduceMean, last axis": node("ReduceMean", f(*TOKENS), [-1]),
        "ReduceSum, channels": node("ReduceSum", f(*IMAGE), [1]),
        "ReduceMax, 80 classes": node("ReduceMax", f(8400, 80), [1]),
        "ReduceL2": node("ReduceL2", f(*TOKENS), [-1]),
        "ArgMax, channels": node("ArgMax", f(1, 21, 256, 256), axis=1),
        "CumSum": node("CumSum", f(*TOKENS), 1),
    },
    "Products": lambda: {
        "MatMul": node("MatMul", f(1, 128, 768), w(768, 768)),
        "MatMul, by heads": node("MatMul", f(1, 12, 256, 64), f(1, 12, 64, 256)),
        "MatMul, a vector": node("MatMul", f(1, 2048), w(2048, 2048)),
        "MatMul, a float16 vector": node(
            "MatMul", h(1, 2048), w(2048, 2048, dtype=np.float16), target=3),
        "Gemm, a float16 vector": node(
            "Gemm", h(1, 2048), w(1000, 2048, dtype=np.float16), transB=1, target=3),
        "Einsum": node("Einsum", f(12, 256, 64), f(12, 256, 64), equation="hqd,hkd->hqk"),
        "Det": node("Det", f(2000, 8, 8)),
    },
    "Convolution and pooling": lambda: {
        "Conv, 3 x 3": node("Conv", f(1, 64, 56, 56), w(64, 64, 3, 3), **SAME),
        "Conv, 1 x 1": node("Conv", f(1, 256, 28, 28), w(128, 256, 1, 1)),
        "Conv, depthwise": node(
            "Conv", f(1, 144, 56, 56), w(144, 1, 3, 3), group=144, **SAME, target=3.5),
        "Conv, of audio": node("Conv", f(1, 64, 4000), w(64, 64, 7), dilations=[3]),
        "ConvTranspose": node("ConvTranspose", f(1, 64, 56, 56), w(64, 32, 4, 4), strides=[2, 2]),
        "DeformConv": node(
            "DeformConv", f(1, 64, 40, 40), w(64, 64, 3, 3), f(1, 18, 40, 40), **SAME),
        "Col2Im": node("Col2Im", f(1, 576, 3136), [56, 56], [3, 3], **SAME),
        "MaxPool": node("MaxPool", f(*IMAGE), **POOL, target=3.5),
        "MaxPool, with indices": node("MaxPool", f(*IMAGE), **POOL, outputs=2),
        "AveragePool": node("AveragePool", f(*IMAGE), **POOL),
        "AveragePool, stride 1": node(
            "AveragePool", f(1, 192, 35, 35), kernel_shape=[3, 3], **SAME, target=3.5),
        "GlobalAveragePool": node("GlobalAveragePool", f(8, 2048, 7, 7)),
    },
    "Normalization": lambda: {
        "BatchNormalization": node("BatchNormalization", f(*IMAGE), *[Weight(unit(64))] * 4),
        "InstanceNormalization": node("InstanceNormalization", f(*IMAGE), w(64), w(64)),
        "GroupNormalization": node("GroupNormalization", f(*IMAGE), w(64), w(64), num_groups=8),
        "LayerNormalization": node("LayerNormalization", f(*TOKENS), w(768), w(768)),
        "RMSNormalization": node("RMSNormalization", f(*TOKENS), w(768)),
        "LpNormalization": node("LpNormalization", f(*TOKENS)),
        "LRN": node("LRN", f(1, 96, 55, 55), size=5),
    },
    "Attention and recurrence": lambda: {
        "Attention, causal": node("Attention", *[f(1, 12, 256, 64)] * 3, is_causal=1),
        "RotaryEmbedding": node(
            "RotaryEmbedding", f(1, 12, 512, 64), w(512, 32), w(512, 32), below(512, 1, 512)),
        "LSTM": node("LSTM", f(100, 1, 256), w(1, 1024, 256), w(1, 1024, 256), hidden_size=256),
        "GRU": node("GRU", f(100, 16, 128), w(1, 384, 128), w(1, 384, 128), hidden_size=128),
    },
    "Layout": lambda: {
        "Transpose, heads": node("Transpose", f(1, 512, 12, 64), perm=[0, 2, 1, 3]),
        "Transpose, to channels last": node("Transpose", f(*IMAGE), perm=[0, 2, 3, 1]),
        "Concat": node("Concat", f(*IMAGE), f(*IMAGE), axis=1),
        "Split": node("Split", f(*TOKENS), axis=2, num_outputs=3, outputs=3),
        "Slice": node("Slice", f(*IMAGE), [0, 0], [112, 112], [2, 3], [2, 2]),
        "Pad, reflect": node("Pad", f(*IMAGE), [0, 0, 3, 3] * 2, mode="reflect"),
        "Tile": node("Tile", f(1, 512, 64), [4, 1, 4]),
        "DepthToSpace": node("DepthToSpace", f(*IMAGE), blocksize=2),
        "Trilu": node("Trilu", f(*SCORES)),
        "SplitToSequence": node("SplitToSequence", f(512, 768)),
    },
    "Indexing": lambda: {
        "Gather": node("Gather", w(10000, 768), below(10000, 1, 512)),
        "GatherElements": node("GatherElements", f(512, 768), below(768, 512, 768), axis=1),
        "GatherND": node("GatherND", f(256, 256, 16), below(256, 50000, 2)),
        "ScatterND": node("ScatterND", f(20000, 64), below(20000, 10000, 1), f(10000, 64)),
        "ScatterND, add": node(
            "ScatterND", f(10000, 64), below(10000, 50000, 1), f(50000, 64), reduction="add",
            target=6),
        "ScatterND, add to elements": node(
            "ScatterND", f(512, 512), below(512, 200000, 2), f(200000), reduction="add", target=6),
        "ScatterElements, add": node(
            "ScatterElements", f(2000, 64), below(2000, 10000, 1).repeat(64, 1), f(10000, 64),
            reduction="add"),
        "OneHot": node("OneHot", below(1000, 512), 1000, [0.0, 1.0]),
    },
    "Selection": lambda: {
        "TopK, of a vocabulary": node("TopK", f(8, 50000), [50], outputs=2),
        "TopK, of experts": node("TopK", f(4096, 64), [2], outputs=2),
        "NonZero": node("NonZero", f(512, 768) > 1),
        "Compress": node("Compress", f(8400, 84), f(8400) > 0, axis=0),
        "Unique": node("Unique", below(5000, 100000), outputs=4),
        "NonMaxSuppression, 8,400 boxes of 80 classes": node(
            "NonMaxSuppression", boxes(8400), unit(1, 80, 8400), [100], [0.5], [0.25], target=10),
        "NonMaxSuppression, few of them likely": node(
            "NonMaxSuppression", boxes(8400), unit(1, 80, 8400) ** 200, [100], [0.5], [0.25],
            target=10),
    },
    "Resampling": lambda: {
        "Resize, nearest": node("Resize", f(1, 64, 56, 56), None, [1.0, 1, 2, 2]),
        "Resize, linear": node("Resize", f(1, 64, 56, 56), None, [1.0, 1, 2, 2], mode="linear"),
        "Resize, cubic": node("Resize", f(1, 3, 480, 640), None, [1, 1, 0.5, 0.5], mode="cubic"),
        "GridSample": node(
            "GridSample", f(1, 32, 128, 128), unit(1, 128, 128, 2) * 2 - 1, target=6),
        "GridSample, of an image": node(
            "GridSample", f(1, 3, 256, 256), unit(1, 256, 256, 2) * 2 - 1, target=6),
        "AffineGrid": node("AffineGrid", f(4, 2, 3), [4, 3, 256, 256]),
        "RoiAlign": node(
            "RoiAlign", f(1, 256, 50, 50), boxes(100)[0] / 14, below(1, 100), output_height=7,
            output_width=7, sampling_ratio=2, opset=16),
    },
    "Quantization": lambda: {
        "QuantizeLinear": node("QuantizeLinear", f(*IMAGE), *U8),
        "DequantizeLinear": node("DequantizeLinear", u8(*IMAGE), *U8),
        "DynamicQuantizeLinear": node("DynamicQuantizeLinear", f(*TOKENS), outputs=3),
        "MatMulInteger": node("MatMulInteger", u8(128, 768), s8(768, 768), U8[1]),
        "QLinearConv": node("QLinearConv", u8(1, 64, 56, 56), *U8, s8(64, 64, 3, 3), *S8, *U8),
    },
    "Signals, losses and randomness": lambda: {
        "DFT": node("DFT", f(200, 512, 1)),
        "STFT": node("STFT", f(1, 48000, 1), 160, w(512)),
        "SoftmaxCrossEntropyLoss": node("SoftmaxCrossEntropyLoss", f(256, 1000), below(1000, 256)),
        "RandomNormalLike": node("RandomNormalLike", f(*TOKENS), opset=21),
        "Multinomial": node("Multinomial", f(8, 32000), opset=21),
    },
    "Text": lambda: {
        "StringConcat": node("StringConcat", words(10000), words(10000)),
        "StringSplit": node("StringSplit", words(10000), outputs=2),
        "RegexFullMatch": node("RegexFullMatch", words(10000), pattern=r"\w+\d of .*"),
        "Tokenizer": node(
            MS + "Tokenizer", words(3000), tokenexp=r"\w+", mark=0, mincharnum=1, pad_value=""),
        "TfIdfVectorizer": node(
            "TfIdfVectorizer", below(5000, 100, 200), mode="TF", min_gram_length=1,
            max_gram_length=1, max_skip_count=0, ngram_counts=[0],
            ngram_indexes=list(range(5000)), pool_int64s=list(range(5000))),
    },
    "ai.onnx.ml": lambda: {
        "TreeEnsembleRegressor": node(ML + "TreeEnsembleRegressor", f(1000, 30), **forest()),
        "LinearClassifier": node(
            ML + "LinearClassifier", f(10000, 100), coefficients=f(1000).tolist(),
            intercepts=[0.0] * 10, classlabels_ints=list(range(10)), post_transform="SOFTMAX",
            outputs=2),
        "SVMRegressor": node(
            ML + "SVMRegressor", f(1000, 30), kernel_type="RBF", kernel_params=[0.1, 0.0, 3.0],
            n_supports=500, support_vectors=f(15000).tolist(), coefficients=f(500).tolist(),
            rho=[0.0]),
        "Scaler": node(ML + "Scaler", f(10000, 100), offset=[1.0] * 100, scale=[2.0] * 100),
        "LabelEncoder": node(
            ML + "LabelEncoder", below(500, 100000), keys_int64s=list(range(500)),
            values_floats=f(500).tolist()),
        "OneHotEncoder": node(ML + "OneHotEncoder", below(50, 10000), cats_int64s=list(range(50))),
    },
    "com.microsoft": lambda: {
        "BiasGelu": node(MS + "BiasGelu", f(*TOKENS), w(768)),
        "SkipLayerNormalization": node(
            MS + "SkipLayerNormalization", f(*TOKENS), f(*TOKENS), w(768)),
        "Attention, with its projection": node(
            MS + "Attention", f(1, 128, 768), w(768, 2304), w(2304), num_heads=12),
        "GroupQueryAttention, one token": node(
            MS + "GroupQueryAttention", f(1, 1, 2048), f(1, 1, 512), f(1, 1, 512),
            f(1, 8, 511, 64), f(1, 8, 511, 64), np.int32([511]), np.int32(512), num_heads=32,
            kv_num_heads=8, outputs=3),
        "MatMulNBits, a vector": node(
            MS + "MatMulNBits", f(1, 2048), Weight(u8(2048, 64, 16)), w(2048, 64), K=2048, N=2048,
            block_size=32),
        "QLinearAdd": node(MS + "QLinearAdd", u8(*IMAGE), *U8, u8(*IMAGE), *U8, *U8),
        "QLinearSigmoid": node(MS + "QLinearSigmoid", u8(*IMAGE), *U8, *U8),
        "QLinearConcat": node(MS + "QLinearConcat", *U8, u8(*IMAGE), 0.03, U8[1], axis=1),
        "QLinearGlobalAveragePool": node(MS + "QLinearGlobalAveragePool", u8(*IMAGE), *U8, *U8),
    },
}
# fmt: on
