"""Single nodes keep their results across the versions of their operators, or are refused."""

import numpy as np
import pytest

from modelkit.errors import BuildValueError
from modelkit.protos.versions import NEWEST_OPSETS
from tests.support.models import assert_computes_the_same, at_opset, op_types, typed

NEWEST = NEWEST_OPSETS[""]


def needs(opset):
    return pytest.mark.skipif(opset > NEWEST, reason=f"the installed onnx has no opset {opset}")


def ints(name, *values):
    return f"int64[{len(values)}] {name} = {{{', '.join(map(str, values))}}}"


def floats(name, *values):
    return ints(name, *values).replace("int64", "float")


def case(opset, targets, nodes, inputs="float[N,4,5,6] x", weights="", **options):
    """Nodes that compute `y`, and the opsets to take them to."""
    name = f"{opset}-{nodes.partition('= ')[2][:40]}"
    values = (opset, targets, nodes, inputs, weights, options)
    return pytest.param(*values, id=name, marks=needs(max(opset, *targets)))


QKV = "float[1,2,3,4] q, float[1,2,S,4] k, float[1,2,S,4] v"

KEPT = [
    *(case(11, [9, 13, 21], f"y = {op}(x)") for op in ("Softmax", "LogSoftmax", "Hardmax")),
    *(case(13, [9, 11], f"y = {op}<axis = 1>(x)") for op in ("Softmax", "LogSoftmax", "Hardmax")),
    case(13, [9], "y = Softmax(x)"),
    case(11, [14], "y = Softmax<axis = 2>(x)", "float[2,N,3,2] x", x=np.zeros((2, 0, 3, 2))),
    case(11, [7, 13, 18], "y = ReduceSum<axes = [-1, 1], keepdims = 0>(x)"),
    case(18, [9, 13], "y = ReduceL2(x, a)", weights=ints("a", -2)),
    case(18, [13], "y = ReduceSumSquare<noop_with_empty_axes = 1>(x)"),
    case(18, [11], "y = ReduceL1<noop_with_empty_axes = 1>(x)"),
    case(18, [11], "y = ReduceMean<noop_with_empty_axes = 1>(x)"),
    case(13, [7, 11], "t = Unsqueeze(x, a)\n y = Squeeze(t, a)", weights=ints("a", -1, 0)),
    case(11, [9, 18], "t, y = Split<axis = -1>(x)"),
    case(11, [18], "t, y = Split<axis = 1, split = [1, 3]>(x)"),
    case(18, [11], "t, y = Split<axis = 2, num_outputs = 2>(x)"),
    case(18, [13], "t, y = Split<num_outputs = 2>(x)"),
    case(9, [10, 13], "y = Slice<starts = [1], ends = [-1], axes = [2]>(x)"),
    case(13, [9], "y = Slice(x, a, b, b)", weights=f"{ints('a', 1)}, {ints('b', -1)}"),
    case(9, [11, 21], "y, i = TopK<k = 2>(x)"),
    case(11, [9], "y, i = TopK<sorted = 0>(x, k)", weights=ints("k", 1)),
    case(9, [11, 19], "y = Pad<pads = [0, 1, 0, 0, 0, 0, 2, 0], value = 1.5>(x)"),
    case(18, [9, 13], 'y = Pad(x, p, "", a)', weights=f"{ints('p', 1, 2)}, {ints('a', -2)}"),
    case(18, [13], 'y = Pad(x, p, "", a)', "float[2,3] x, int64[2] p", ints("a", 1), p=[1, 2]),
    case(9, [11, 13], "y = Clip<min = -1.0>(x)"),
    case(9, [13], "y = Clip<max = 0.5>(x)", "double[9] x"),
    case(13, [9], 'y = Clip(x, "", m)', weights="float m = {0.5}"),
    case(9, [10, 13], "y = Dropout<ratio = 0.2>(x)"),
    case(13, [9, 11], "t, y = Dropout(x)"),
    case(17, [20], "y = DFT(x)", "float[2,4,8,1] x"),
    case(20, [17], "y = DFT(x)", "float[2,4,8,1] x"),
    case(15, [9, 13], "y = Shape<start = -3, end = -1>(x)"),
    case(14, [13], "y = Reshape<allowzero = 1>(x, s)", "float[N,4] x, int64[2] s", s=[2, -1]),
    case(14, [13], "y = Reshape<allowzero = 1>(x, s)", "float[0,4] x, int64[3] s", s=[4, 0, 2]),
    case(13, [7, 9], "k = Constant<value_ints = [0, -1]>()\n y = Reshape(x, k)"),
    case(9, [11, 18], "y = Scatter(x, i, u)", "float[3] x, float[1] u", ints("i", 1)),
    case(13, [9], "y = ScatterElements(x, i, u)", "float[3] x, float[1] u", ints("i", 1)),
    case(11, [9], "y = OneHot(i, d, v)", "int64[9] i", f"int64 d = {{2}}, {floats('v', 0, 1)}"),
    case(9, [11], "y = OneHot(i, d, v)", "int64[9] i", f"int64 d = {{2}}, {floats('v', 0, 1)}"),
    case(7, [9, 10, 13], "y = Upsample<scales = [1.0, 1.0, 1.5, 2.7]>(x)"),
    case(9, [7, 19], 'y = Upsample<mode = "linear">(x, s)', weights=floats("s", 1, 1, 2, 3)),
    case(10, [11, 19], "y = Resize(x, s)", weights=floats("s", 1, 1, 0.6, 0.7)),
    case(10, [11, 19], "y = Resize(x, s)", weights=floats("s", 1, 1, 0.6, 1.7)),
    case(19, [11, 13], 'y = Resize<axes = [3, 2]>(x, "", "", s)', weights=ints("s", 7, 3)),
    case(19, [11], 'y = Resize<axes = [-1], mode = "linear">(x, "", s)', weights=floats("s", 2)),
    case(11, [13], "y = Resize(x, e, e, s)", weights=f"{floats('e')}, {ints('s', 3, 4, 2, 9)}"),
    case(
        13,
        [9, 10],
        'y = Resize<nearest_mode = "floor", '
        'coordinate_transformation_mode = "asymmetric">(x, "", s)',
        weights=floats("s", 1, 1, 2, 1.5),
    ),
    case(16, [20], 'y = GridSample<mode = "bicubic">(x, g)', "float[1,2,4,4] x, float[1,3,3,2] g"),
    case(20, [16], "y = GridSample(x, g)", "float[1,2,4,4] x, float[1,3,3,2] g"),
    case(
        10,
        [16],
        "y = RoiAlign<output_height = 2>(x, r, b)",
        weights=f"float[1,4] r = {{0, 1, 3, 4}}, {ints('b', 1)}",
    ),
    case(22, [12], "y = MaxPool<kernel_shape = [1, 1], strides = [1, 2], ceil_mode = 1>(x)"),
    case(12, [22], "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(x)"),
    case(19, [7], "y = AveragePool<kernel_shape = [2, 2], dilations = [1, 1]>(x)"),
    *(
        case(opset, [target], "t = Cast<to = 18>(x)\n y = Cast<to = 1>(t)", "float[3] x", x=x)
        for opset, target in ((21, 24), (24, 21))
        for x in [[np.inf, -np.inf, 1.3]]
    ),
    case(
        28,
        [11, 18],
        'y = BitShift<direction = "LEFT">(x, s)',
        "uint32[3] x, uint32[3] s",
        x=[1, 2, 3],
        s=[1, 32, 70],
    ),
    case(14, [13], "y = Mul(x, x)", "int8[2] x", x=[100, -3]),
    case(
        29,
        [13],
        "y = Gemm<alpha = 2.0, transB = 1>(x, w, c)",
        "float[2,3,4] x, float[5,4] w, float[5] c",
    ),
    case(13, [9], "y = Gemm(x, x)", "float[3,3] x"),
    case(17, [29], "y = HammingWindow(n)", "", "int64 n = {8}", onnxruntime=False),
    case(29, [17], "y = HammingWindow(n)", "", "int64 n = {8}"),
    case(23, [24], "y = Attention(q, k, v, m)", f"{QKV}, float[3,1] m"),
    case(24, [13, 23], "y = Attention(q, k, v, m)", f"{QKV}, float[3,2] m"),
    case(23, [13, 18], "y = Attention<is_causal = 1>(q, k, v)", QKV),
    case(20, [11, 13], 'y = Gelu<approximate = "tanh">(x)'),
    case(17, [9, 13], "y = LayerNormalization<axis = 2>(x, s, s)", "float[N,4,5,6] x, float[6] s"),
    case(
        17,
        [13],
        "y = LayerNormalization(x, s)",
        "float[1,4] x, float[4] s",
        x=[[1e4, 1e4 + 1, 1e4 + 2, 1e4 + 3]],
        atol=1e-3,
    ),
    case(23, [11, 18], "y = RMSNormalization<axis = -2>(x, s)", "float[N,5,6] x, float[5,6] s"),
    case(
        21,
        [13, 18],
        "y = GroupNormalization<num_groups = 2>(x, s, s)",
        "float[N,4,5] x, float[4] s",
    ),
    case(14, [11], "y = Trilu<upper = 0>(x, k)", "float[2,N,5] x", "int64 k = {1}"),
    case(
        14,
        [7],
        "y, h = GRU<layout = 1, hidden_size = 2>(x, w, r)",
        "float[3,4,5] x, float[1,6,5] w, float[1,6,2] r",
    ),
    case(13, [10], "y = QuantizeLinear<axis = 0>(x, s)", weights="float s = {0.1}"),
    case(21, [13], "y = QuantizeLinear<output_dtype = 3>(x, s)", weights=floats("s", 1, 2, 3, 4)),
    case(6, [7, 13], "y = Add<broadcast = 1, axis = 1>(x, b)", "float[2,4,5,6] x, float[4,5] b"),
    case(6, [7, 13], "y = PRelu(x, s)", "float[2,3,4] x, float[3] s"),
    case(6, [7], "y = PRelu(x, s)", "float[2,3,4] x, float[4] s"),
    case(
        6,
        [7, 15],
        "y = BatchNormalization<is_test = 1, spatial = 0>(x, p, p, p, p)",
        weights=floats("p", 1, 2, 3, 4),
    ),
    case(
        7,
        [9, 15],
        "y = BatchNormalization<spatial = 0>(x, p, p, p, p)",
        "float[N,2,2] x",
        "float[2,2] p = {1, 2, 3, 4}",
    ),
    *(
        case(11, [13, 14], f"y = {op}<axis = 0>(x)", "float[B,S,4] x", x=np.zeros(shape))
        for op in ("Softmax", "Hardmax")
        for shape in [(0, 2, 4), (2, 0, 4)]
    ),
    case(18, [13], "a, b, c, y = Split<num_outputs = 4>(x)", "float[N] x", x=range(7)),
    case(9, [10, 12], "t, y = Dropout(x)"),
    case(11, [12, 22], "t, y = Dropout(x)"),
    case(13, [7, 10, 12], "y = Clip(x, a, b)", weights="float a = {2}, float b = {1}"),
    case(13, [10, 12], "y = Clip(x, a, b)", "float[3] x, float a, float b", a=2, b=1),
    *(
        case(
            opset,
            [target],
            "y = Clip(x)",
            f"{type}[3] x",
            x=[np.inf, -np.inf, 1],
            onnxruntime=False,
        )
        for opset, target in ((6, 13), (13, 9))
        for type in ("float16", "float", "double")
    ),
    case(13, [7, 10], "y = Gather<axis = 1>(x, i)", weights=ints("i", -1, 0)),
    case(13, [9], "y = ScatterElements(x, i, u)", "float[N] x, float[1] u", ints("i", -1)),
    case(10, [11, 13], "y = Resize(x, s)", weights=floats("s", 1, 1, 1.1, 0.5)),
    *(
        case(10, [13], "y = Resize(x, s)", "float[2,4,5,6] x, float[4] s", s=[1, 1, *scales])
        for scales in [(1.1, 0.5), (2, 1.5), (0.5, 0.7)]
    ),
    case(
        23,
        [25],
        "y = Attention<q_num_heads = 2, kv_num_heads = 2>(q, k, v)",
        QKV,
        onnxruntime=False,
    ),
    *(
        case(
            opset,
            [target],
            f"y = QuantizeLinear{attributes}(x, s, z)",
            "float16[50,2,5] x",
            f"float16{shape} s = {{{bits}}}, int16{shape} z = {{{zeros}}}",
        )
        for opset, target, attributes in [(21, 23, ""), (23, 21, "<precision = 1>")]
        for shape, bits, zeros in [("", "4321", "0"), ("[2]", "4321, 5432", "0, 1")]
    ),
    case(
        23, [13], "y = QuantizeLinear(x, s)", "float16[9] x", "float s = {0.1}", onnxruntime=False
    ),
    case(
        23,
        [24],
        "t = QuantizeLinear<output_dtype = 18>(x, s)\n y = Cast<to = 1>(t)",
        "float[2] x",
        "float s = {1}",
        x=[np.inf, -np.inf],
        onnxruntime=False,
    ),
    case(27, [11], "y = Range<stash_type = 11>(a, b, a)", "int64 a, int64 b", a=2, b=9),
    case(1, [13], "y = Reshape<shape = [0, -1]>(x)", "float[2,3,4] x"),
]


@pytest.mark.parametrize(("opset", "targets", "nodes", "inputs", "weights", "options"), KEPT)
def test_results_are_kept(opset, targets, nodes, inputs, weights, options):
    model = typed(opset, nodes, inputs, weights)
    for target in targets:
        converted = model.with_opset(target)
        assert converted.opsets == {"": target}
        assert_computes_the_same(model, converted, **options)
        if inputs == "float[N,4,5,6] x" and not {"RoiAlign", "Resize"} & set(op_types(model)):
            empty = np.zeros((0, 4, 5, 6))
            assert_computes_the_same(model, converted, onnxruntime=False, x=empty)


@pytest.mark.parametrize(
    ("opset", "targets", "nodes", "inputs", "weights", "options"),
    [
        case(18, [17], "y = ReduceMax(x, a)", "float[2] x, int64[1] a", why="axes is not a const"),
        case(18, [17], "y = ReduceLogSumExp(x, a)", "float[2] x, int64[1] a", why="not a const"),
        case(
            9, [8], "y = BatchNormalization(x, p, p, p, p)", "float[3] x, float[1] p", why="rank 1"
        ),
        case(23, [21], "y = QuantizeLinear(x, x)", "float16 x", why="dividing in float16"),
        case(
            18,
            [17],
            "y = ReduceMax(x, a)",
            "float[2] x, int64[1] a",
            ints("a", 0),
            why="not a const",
        ),
        case(19, [18], 'y = Pad<mode = "wrap">(x, p)', "float[2] x", ints("p", 1, 1), why="wrap"),
        case(21, [18], "y = Cast<to = 17>(x)", why="cannot give float8e4m3fn"),
        case(13, [12], "y = Relu(x)", "bfloat16[2] x", why="does not take bfloat16"),
        case(18, [28], "y = ReduceLogSum(x)", "int32[2] x", why="does not take int32"),
        case(19, [18], "y = AveragePool<kernel_shape = [2, 2], dilations = [2, 2]>(x)", why="dila"),
        case(
            19,
            [22],
            "y = MaxPool<kernel_shape = [1, 1], strides = [1, 2], ceil_mode = 1>(x)",
            why="padding",
        ),
        case(
            16,
            [13],
            "y = RoiAlign(x, r, b)",
            "float[1,1,2,2] x, float[1,4] r, int64[1] b",
            why="half_pixel",
        ),
        case(13, [10], 'y = Resize(x, "", s)', weights=floats("s", 1, 1, 2, 2), why="asymmetric"),
        case(13, [11], "y = QuantizeLinear(x, s)", weights=floats("s", 1, 2, 3, 4), why="a scale"),
        case(
            13,
            [10],
            "y = If(c) <then_branch = t () => (a) { a = Neg(x) }, "
            "else_branch = e () => (b) { b = Concat<axis = 0>(x, x) }>",
            "float[2] x",
            "bool c = {1}",
            why="differ in shape",
        ),
        case(28, [13], "y = Mod(x, x)", why="fmod=0"),
        case(13, [11], 'y = Dropout(x, "", t)', weights="bool t = {1}", why="training"),
        case(13, [6], "y = Add(x, x)", why="below opset 7"),
        case(13, [7], "y = Max(x, z)", "float[2] x, float z", why="broadcasting"),
    ],
)
def test_refusals_say_why(opset, targets, nodes, inputs, weights, options):
    with pytest.raises(BuildValueError, match=f"node for 'y': .*{options['why']}"):
        typed(opset, nodes, inputs, weights).with_opset(*targets)


def test_no_axes_still_squeeze_every_axis():
    model = at_opset(11, "g (float[1,3] x) => (float[?] y) { y = Squeeze<axes: ints = []>(x) }")
    assert_computes_the_same(model, model.with_opset(13))
