"""Each lowering, and each of onnx's bodies that `with_opset` trusts, agrees with the kernel.

Every row is tried in each float type that the operator takes, with named and with fixed sizes, on
ordinary, large, offset and special values, and on empty tensors.
"""

import contextlib
import itertools
import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from modelkit.ops.schemas import find_operator
from modelkit.ops.traits import TRAITS
from modelkit.passes.opset.adapter import LOWERINGS
from modelkit.protos.versions import NEWEST_OPSETS
from modelkit.protos.walk import all_nodes
from tests.support.engine import assert_same, run_onnxruntime
from tests.support.models import at_opset

FLOATS = ("float", "double", "float16", "bfloat16")
SPECIAL = [np.inf, -np.inf, np.nan, 0.0, -0.0, 1e-20, -1e-20, 6e4, -6e4]
ROWS = []


def row(opset, target, call, inputs="T[N,6] x", *, types=FLOATS, attributes=("",), **fed):
    """`T` is each of `types`. `fed` gives an input's value, or a function of its shape.

    The first of `attributes` is tried in every type, and the others in the first.
    """
    for position, each in enumerate(attributes):
        types = types[:1] if position else types
        text = call.replace("(", f"<{each}>(", 1) if each else call
        ROWS.append(
            (opset, target, text if call.startswith("y,") else f"y = {text}", inputs, types, fed)
        )


def below(count):
    return lambda shape: np.arange(np.prod(shape, dtype=int)).reshape(shape) * 7 % count


ALPHAS = ("", "alpha = 0.1", "alpha = -2.0", "alpha = 0.0")
PAIR = "T[N,6] a, T[N,6] b"
for opset, name in [(14, "HardSwish"), (22, "HardSwish"), (18, "Mish"), (22, "Mish")]:
    row(opset, 13, f"{name}(x)")
row(20, 13, "Gelu(x)", attributes=("", 'approximate = "tanh"'))
row(24, 13, "Swish(x)", attributes=ALPHAS)
row(12, 11, "Celu(x)", attributes=ALPHAS)
row(12, 7, "Celu(x)", "T x")
row(28, 11, "Celu(x)", types=FLOATS[1:3], attributes=ALPHAS)
row(28, 13, "Celu(x)", types=["bfloat16"])
row(10, 9, "ThresholdedRelu(x)", attributes=ALPHAS)
row(28, 13, "SwiGLU(a, b)", PAIR, attributes=ALPHAS[:2])
row(29, 13, "GeGLU(a, b)", PAIR, attributes=("", 'approximate = "tanh"'))
for name in ("Elu", "Selu", "HardSigmoid", "Softplus", "Softsign", "ThresholdedRelu", "LeakyRelu"):
    row(22, 13, f"{name}(x)", types=["bfloat16"])
row(16, 13, "PRelu(a, b)", PAIR, types=["bfloat16"])
row(14, 13, "Relu(x)", types=["int8", "int32", "int64"])
for name in ("LessOrEqual", "GreaterOrEqual"):
    row(16, 11, f"{name}(a, b)", PAIR, types=[*FLOATS[:3], "int64"])
row(15, 13, "CastLike(x, b)", "T[N,6] x, float16 b", types=[*FLOATS, "int32", "bool"])
row(19, 13, "CastLike(x, b)", "T[N,6] x, bool[N] b")
for bounds in ("a, b", "a", '"", b'):
    row(13, 9, f"Clip(x, {bounds})", "T[N,6] x, T a, T b", types=[*FLOATS[:3], "int64"])
row(13, 9, "Clip(x)", types=["double"])

for name in ("Softmax", "LogSoftmax"):
    row(13, 11, f"{name}(x)", "T[] x", types=FLOATS[:3], attributes=["axis = 0"])
for name, axes in itertools.product(("L1", "L2", "LogSum", "SumSquare"), ([-1], [])):
    options = ["keepdims = 0"] if axes else ["", "noop_with_empty_axes = 1"]
    x = {"x": lambda shape: 1 + below(5)(shape) / 3} if name == "LogSum" else {}
    row(18, 13, f"Reduce{name}(x, a)", "T[N,6] x, int64[A] a", attributes=options, a=axes, **x)
LOSSES = ("", 'reduction = "none", ignore_index = 1', 'reduction = "sum"', "ignore_index = 2")
SCORES = "T[N,3,2] x, int32[N,2] t, T[3] w"
row(
    22,
    11,
    "NegativeLogLikelihoodLoss(x, t)",
    SCORES,
    types=FLOATS[:3],
    attributes=LOSSES,
    t=below(3),
)
row(
    13,
    11,
    "y, p = SoftmaxCrossEntropyLoss(x, t, w)",
    SCORES,
    types=FLOATS[:3],
    attributes=LOSSES,
    t=below(3),
    w=[1, 2, 0.5],
)

IMAGE = "T[N,4,2,3] x, T[3] s, T[4] c"
row(
    17,
    13,
    "y, m, d = LayerNormalization(x, s, s)",
    IMAGE,
    attributes=("", "axis = 1, epsilon = 0.5"),
)
row(23, 13, "RMSNormalization(x, s)", IMAGE, attributes=("", "axis = 2, stash_type = 11"))
row(21, 13, "GroupNormalization<num_groups = 2>(x, c, c)", IMAGE)
row(21, 18, "GroupNormalization<num_groups = 4>(x, c, c)", "T[N,4,M] x, T[4] c", types=["float"])
row(13, 8, "MeanVarianceNormalization(x)", IMAGE, types=FLOATS[:3], attributes=("", "axes = [1]"))
row(29, 13, "MeanVarianceNormalization(x)", IMAGE, attributes=("epsilon = 0.5", "axes: ints = []"))

QKV = "T[N,4,M,2] q, T[N,2,3,2] k, T[N,2,3,5] v"
PAST = f"{QKV}, T[N,2,P,2] pk, T[N,2,P,5] pv"
PACKED = "T[N,M,8] q, T[N,3,4] k, T[N,3,6] v"
ONE = {"types": ["float"]}
row(23, 13, "Attention(q, k, v)", QKV, attributes=("", "is_causal = 1, softcap = 2.0"))
row(
    23,
    11,
    "Attention(q, k, v)",
    QKV,
    attributes=("scale = -0.5, q_num_heads = 4, kv_num_heads = 2", "softmax_precision = 11"),
    **ONE,
)
row(23, 18, "Attention(q, k, v)", "T[N,H,2,M] q, T[N,H,3,M] k, T[N,H,3,2] v", **ONE)
row(23, 16, "Attention<q_num_heads = 4, kv_num_heads = 2>(q, k, v, m)", f"{PACKED}, bool[M,3] m")
row(23, 13, "Attention(q, k, v, m)", f"{QKV}, T m", **ONE)
row(23, 13, "Attention(q, k, v, m)", f"{QKV}, int32[M,1] m", **ONE)
row(24, 13, "Attention(q, k, v, m)", f"{QKV}, int32[M,2] m", **ONE)
row(
    24,
    13,
    "y, a, b, s = Attention(q, k, v, m, pk, pv)",
    f"{PAST}, T[M,2] m",
    attributes=[
        f"is_causal = 1, softcap = 3.0, qk_matmul_output_mode = {mode}" for mode in range(4)
    ],
    **ONE,
)
row(
    24,
    23,
    'Attention(q, k, v, "", "", "", n)',
    f"{QKV}, int64[N] n",
    attributes=("", "is_causal = 1"),
    n=below(4),
    **ONE,
)
row(
    25,
    24,
    'y, a, b = Attention(q, k, v, "", pk, pv)',
    PAST,
    attributes=("left_window_size = 0", "left_window_size = 1, right_window_size = 0"),
    **ONE,
)
ROTATIONS = ("", "interleaved = 1")
row(
    23, 13, "RotaryEmbedding(x, c, s)", "T[N,3,M,4] x, T[N,M,2] c, T[N,M,2] s", attributes=ROTATIONS
)
row(
    23,
    13,
    "RotaryEmbedding(x, c, s, p)",
    "T[N,M,12] x, T[5,2] c, T[5,2] s, int64[N,M] p",
    attributes=[f"num_heads = 2, rotary_embedding_dim = 4, interleaved = {i}" for i in (0, 1)],
    p=below(5),
    **ONE,
)
row(
    27,
    13,
    "y, s = CausalConvWithState(x, w, b)",
    "T[N,3,M] x, T[3,1,2] w, T[3] b",
    attributes=("", 'activation = "silu"'),
)
row(
    29,
    27,
    "y, s = CausalConvWithState(x, w, b, p)",
    "T[N,3,M] x, T[3,1,2] w, T[3] b, T[N,3,2] p",
    attributes=["dilation = 2"],
)
row(
    29,
    13,
    "Gemm(x, w, c)",
    "T[N,3,3] x, T[3,3] w, T[3] c",
    attributes=("transA = 1, beta = 0.0", "transB = 1, alpha = 0.001, beta = 2.0"),
)
row(
    29,
    13,
    "GroupedMatMul(x, w, g, b)",
    "T[N,3] x, T[4,3,3] w, int64[N,M] g, T[4,3] b",
    attributes=("", "transB = 1"),
    g=below(4),
)

GRIDS = ("", "align_corners = 1")
row(20, 13, "AffineGrid(t, s)", "T[2,2,3] t, int64[4] s", attributes=GRIDS, s=[2, 1, 1, 49])
row(
    20, 11, "AffineGrid(t, s)", "T[1,3,4] t, int64[5] s", attributes=GRIDS, s=[1, 1, 2, 4, 3], **ONE
)
row(20, 13, "AffineGrid(t, s)", "T[1,2,3] t, int64[4] s", s=[1, 1, 0, 3], **ONE)
row(
    14,
    9,
    "Trilu(x, k)",
    "T[2,N,M] x, int64 k",
    types=["float", "int64", "bool"],
    attributes=("", "upper = 0"),
    k=-1,
)
STEPS = "T a, T b, T d"
for a, b, d in [(0, 10, 3), (10, -2, -4), (3, 1, 1), (3, 2, 5)]:
    row(11, 9, "Range(a, b, d)", STEPS, types=["float", "int16", "int64"], a=a, b=b, d=d)
row(11, 9, "Range(a, b, d)", STEPS, types=["int64"], a=2**60, b=2**60 + 5, d=2)
row(11, 9, "Range(a, b, d)", STEPS, types=FLOATS[:2], a=0, b=1000, d=0.1)
row(27, 13, "Range(a, b, d)", STEPS, types=FLOATS[2:], a=2000, b=2100, d=0.5)
WINDOWS = ("", "periodic = 0, output_datatype = 11", "output_datatype = 10")
for name, size in [("Hann", 9), ("Hamming", 400), ("Blackman", 10), ("Hann", 0)]:
    row(17, 13, f"{name}Window(n)", "T n", types=["int32"], attributes=WINDOWS, n=size)
row(29, 17, "HammingWindow(n)", "T n", types=["int64"], attributes=("", "alpha = 0.0"), n=8)
for shape in ([1, 9], [4, 0]):
    row(
        18,
        13,
        "CenterCropPad(x, s)",
        "T[N,6] x, int64[2] s",
        types=["float", "int64"],
        attributes=("", "axes = [-1, 0]"),
        s=shape,
    )
row(
    28, 13, 'SpaceToDepth<blocksize = 2, mode = "CRD">(x)', "T[N,M,4,2] x", types=["float", "int64"]
)
row(28, 9, 'DepthToSpace<blocksize = 2, mode = "CRD">(x)', "T[N,8,M,2] x", **ONE)
CODES = ("bits = 3", "bits = 2, axis = 0", "radix = 3, group_size = 5, output_type = 12")
row(29, 18, "Pack(x)", "T[N,6] x", types=["uint8"], attributes=CODES, x=below(3))
row(
    29,
    18,
    "Unpack(x, n)",
    "T[N,2] x, int64 n",
    types=["uint8"],
    attributes=("bits = 3", "radix = 5, group_size = 3"),
    x=below(50),
    n=5,
)

ELSEWHERE = {
    "Bernoulli": "test_opset.py: its results are random",
    "SequenceMap": "test_opset.py, and the generated models of test_laws.py",
    "LinearAttention": "it has no kernel, so the engine runs this same body",
    "FlexAttention": "it has no kernel, so the engine runs this same body",
}


def operator_of(call):
    return re.search(r"= (\w+)", call)[1]


def test_every_lowering_and_trusted_body_is_tried():
    tried = {operator_of(call) for _, _, call, *_ in ROWS} | ELSEWHERE.keys()
    assert tried == LOWERINGS.keys() | {
        name for (_, name), t in TRAITS.items() if t.has_true_body or t.rounds_once
    }


def feeds_for(model, fed, sizes, regime):
    random = np.random.default_rng(0)
    feeds = {}
    for name, type in model.inputs.items():
        shape = [sizes.get(size, size) for size in (("N", 6) if type.shape is None else type.shape)]
        if name in fed:
            values = fed[name](shape) if callable(fed[name]) else fed[name]
        elif "float" not in type.dtype.name:
            values = (
                random.integers(-4, 5, shape) if type.dtype != bool else random.random(shape) < 0.4
            )
        else:
            values = np.asarray(random.normal(size=shape) * (300 if regime == "large" else 2))
            if not feeds and regime == "offset":
                values += 1000
            if not feeds and regime == "special":
                values.flat[: len(SPECIAL)] = SPECIAL[: values.size]
        feeds[name] = np.asarray(values).astype(type.dtype)
    return feeds


def assert_close(actual, expected, regime, label):
    """Within a few roundings of the largest result. An offset of 1000 costs any method digits."""
    for ours, theirs in zip(actual, expected, strict=True):
        if "float" in theirs.dtype.name:
            wide = np.abs(theirs.astype(np.float64))
            steps = 2 if theirs.itemsize == 2 else 10_000 if regime == "offset" else 32
            tolerance = steps * float(ml_dtypes.finfo(theirs.dtype).eps)
            scale = 1 if regime == "special" else wide[np.isfinite(wide)].max(initial=1)
            tolerances = {"rtol": tolerance, "atol": tolerance * scale}
        else:
            tolerances = {}
        try:
            assert_same(ours, theirs, **tolerances)
        except AssertionError as error:
            raise AssertionError(f"{label}, {regime}: {error}") from None


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("opset", "target", "call", "inputs", "types", "fed"),
    [each for each in ROWS if each[0] <= NEWEST_OPSETS[""]],
    ids=lambda value: str(value) if isinstance(value, int) or " = " in str(value) else "",
)
def test_it_agrees_with_the_kernel(opset, target, call, inputs, types, fed):
    operator = find_operator("", operator_of(call), opset)
    taken = [type for type in types if f"tensor({type})" in operator.inputs[0].allowed]
    assert taken
    for type in taken:
        declared = re.sub(r"\bT\b", type, inputs)
        text = f"g ({declared}) => ({call.partition(' = ')[0]}) {{ {call} }}"
        model = at_opset(opset, text).infer_types()
        converted = model.with_opset(target)
        if type != "bfloat16":
            kept = [node for node in all_nodes(converted.proto) if node.op_type == operator.name]
            assert not kept or operator.name in ("Relu", "Range")
        full = {"N": 3, "M": 2, "P": 2, "H": 2}
        trials = [(full, regime) for regime in ("ordinary", "large", "offset", "special")]
        trials += [(full | {"N": 0}, "ordinary"), (full | {"N": 1, "M": 0, "P": 0}, "ordinary")]
        for sizes, regime in trials:
            feeds = feeds_for(model, fed, sizes, regime)
            expected = list(model.run(feeds).values())
            assert_close(list(converted.run(feeds).values()), expected, regime, (type, sizes))
        if type == taken[0] and type != "bfloat16":
            check_elsewhere(model, converted, fed, target, full)


def check_elsewhere(model, converted, fed, target, sizes):
    """The result is valid, runs on onnxruntime, and is as right when the sizes are fixed."""
    if all(type.shape is not None for type in (*model.inputs.values(), *model.outputs.values())):
        onnx.checker.check_model(converted.proto, full_check=True)
    for each in (sizes | {"N": 0}, sizes):
        feeds = feeds_for(model, fed, each, "ordinary")
        expected = list(model.run(feeds).values())
        with contextlib.suppress(runtime.NotImplemented):  # No kernel for this version and type.
            assert_close(run_onnxruntime(converted.proto, feeds), expected, "ordinary", each)
    if named := {size for type in model.inputs.values() for size in type.shape or ()} & {*sizes}:
        fixed = model.with_dims({name: sizes[name] for name in named}).with_opset(target)
        assert_close(list(fixed.run(feeds).values()), expected, "ordinary", "fixed sizes")
