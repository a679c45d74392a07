import numpy as np
import onnx
import pytest

from benchmarks.opsets import Case, shipped_cases
from modelkit.errors import BuildTypeError, BuildValueError
from modelkit.export.diff import diff
from modelkit.model import Model, load, parse
from modelkit.protos.schemas import NEWEST_OPSETS, operator_history
from modelkit.protos.tensors import sparse_tensor
from modelkit.transform.opset import steps, with_opset
from modelkit.transform.opset.rewrite import DOWN, UP
from tests.support.engine import assert_same, run_onnxruntime
from tests.support.models import assert_computes_the_same, at_opset, op_types, weighted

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


def typed(opset, nodes, inputs="float[N,4,5,6] x", weights=""):
    return at_opset(opset, f"g ({inputs}) => (y) <{weights}> {{ {nodes} }}").infer_types()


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
    case(1, [13], "y = Reshape<shape = [0, -1]>(x)", "float[2,3,4] x"),
]


@pytest.mark.parametrize(("opset", "targets", "nodes", "inputs", "weights", "options"), KEPT)
def test_results_are_kept(opset, targets, nodes, inputs, weights, options):
    model = typed(opset, nodes, inputs, weights)
    for target in targets:
        converted = model.with_opset(target)
        assert converted.opsets == {"": target}
        assert_computes_the_same(model, converted, **options)


@pytest.mark.parametrize(
    ("opset", "targets", "nodes", "inputs", "weights", "options"),
    [
        case(18, [17], "y = ReduceMax(x, a)", "float[2] x, int64[1] a", why="axes is not a const"),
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
        case(28, [13], "y = Mod(x, x)", why="fmod=0"),
        case(13, [11], 'y = Dropout(x, "", t)', weights="bool t = {1}", why="training"),
        case(13, [6], "y = Add(x, x)", why="below opset 7"),
        case(13, [7], "y = Max(x, z)", "float[2] x, float z", why="broadcasting"),
    ],
)
def test_refusals_say_why(opset, targets, nodes, inputs, weights, options):
    with pytest.raises(BuildValueError, match=f"node for 'y': .*{options['why']}"):
        typed(opset, nodes, inputs, weights).with_opset(*targets)


@pytest.mark.parametrize(
    ("nodes", "why"),
    [
        ("y, z = Split<axis = 7, num_outputs = 2>(x)", "not valid"),
        ('y = Softmax<axis = "last">(x)', "not valid"),
        ("y = Frobnicate(x)", "no operator Frobnicate"),
        ("t = my.Custom(x)\n u = Cast<to = 1>(t)\n y = LayerNormalization<axis = 1>(u, x)", "rank"),
    ],
)
def test_invalid_and_unknown_nodes_are_refused(nodes, why):
    with pytest.raises(BuildValueError, match=why):
        at_opset(18, f"g (float[2,2] x) => (y) {{ {nodes} }}").with_opset(11)


def test_everything_that_cannot_be_converted_is_named_at_once():
    model = at_opset(
        18,
        """g (int32[2] x, bool c) => (int32[2] y) {
            a = BitwiseNot(x)
            b = BitwiseNot(a)
            y = If(c) <then_branch = t () => (int32[2] p) { p = BitwiseOr(a, b) },
                       else_branch = e () => (int32[2] q) { q = my.F(a) }>
        }
        <domain: "my", opset_import: ["" : 18]> F (i) => (o) { o = BitwiseAnd(i, i) }""",
    )
    with pytest.raises(BuildValueError) as caught:
        model.with_opset(13)
    assert [line.split(": ")[0] for line in str(caught.value).splitlines()] == [
        "cannot convert to opset 13:",
        "  BitwiseNot node for 'a', BitwiseNot node for 'b'",
        "  BitwiseOr node for 'p'",
        "  BitwiseAnd node for 'o' in function F",
    ]


@pytest.mark.parametrize(
    ("opset", "error"), [(0, BuildValueError), (999, BuildValueError), ("13", BuildTypeError)]
)
def test_the_target_must_be_an_opset(opset, error):
    with pytest.raises(error):
        Model(weighted()).with_opset(opset)


def test_only_the_versions_change_when_nothing_else_must():
    proto = weighted()
    proto.graph.node[0].name, proto.graph.node[0].doc_string = "scale", "why"
    proto.graph.sparse_initializer.append(sparse_tensor([1.0], [0], [2], name="s"))
    proto.graph.node.add(op_type="Relu", input=["x"], output=["unused"])
    model = Model(proto).with_metadata(author="me")
    older = model.with_opset(11)
    assert diff(model, older) == [
        "ir_version changed from 10 to 6",
        "opset: version changed from 21 to 11",
    ]
    assert older.bundle.weights.keys() == model.bundle.weights.keys()
    assert older.with_opset(21).proto == model.proto


def test_constants_that_became_attributes_go_and_names_stay():
    model = typed(20, "[act] t = Gelu(x)\n [mean] y = ReduceMean(t, a)", weights=ints("a", 1))
    graph = model.with_opset(13).proto.graph
    assert not graph.initializer
    assert [node.name for node in graph.node if node.name] == ["act", "mean"]


def test_weights_stop_being_inputs_after_ir_version_3():
    model = parse(
        '<ir_version: 3, opset_import: ["" : 8]> g (float x, float w) => (float y) '
        "<float w = {2}> { y = Mul(x, w) }"
    )
    assert list(model.with_opset(13).inputs) == list(model.inputs) == ["x"]


def test_subgraphs_use_outer_constants_and_types():
    model = typed(
        18,
        """y = Loop(n, "", x) <body = b (int64 i, bool c, float[N,4,5,6] s) => (bool d, t) {
            d = Identity(c)
            m = ReduceMean(s, a)
            u = Softmax<axis = 1>(s)
            t = Add(u, m)
        }>""",
        weights=f"int64 n = {{2}}, {ints('a', 2)}",
    )
    assert_computes_the_same(model, model.with_opset(11))


FUNCTIONS = """g (float[2,3] x, float[2,3,4] z) => (a, b, c, d) {{ {} }}
<domain: "my", opset_import: ["" : {opset}, "my" : 1]>
Outer <k> (i) => (o) {{ o = my.F<k: {kind} = @k>(i) }}
<domain: "my", opset_import: ["" : {opset}]> F <k> (i) => (o) {{ {body} }}"""


def calling(opset, kind, body, *values):
    calls = [
        f"{name} = my.Outer{f'<k = {value}>' * (value is not None)}({'xz'[name > 'b']})"
        for name, value in zip("abcd", values, strict=True)
    ]
    text = FUNCTIONS.format("\n".join(calls), opset=opset, kind=kind, body=body)
    return at_opset(opset, text).infer_types()


def test_a_reference_to_an_attribute_survives():
    model = calling(11, "ints", "o = ReduceMax<axes: ints = @k>(i)", [0], [1], [2], [0, 1])
    newer = model.with_opset(18)
    assert [function.name for function in newer.proto.functions] == ["Outer", "F"]
    assert newer.proto.functions[1].node[0].attribute[0].ref_attr_name == "k"
    assert_computes_the_same(model, newer)
    assert_computes_the_same(model, newer.with_opset(13))


@pytest.mark.parametrize(("opset", "target"), [(11, 13), (13, 11)])
def test_calls_that_need_different_bodies_get_their_own(opset, target):
    model = calling(opset, "int", "o = Softmax<axis: int = @k>(i)", 0, None, 1, None)
    converted = model.with_opset(target)
    assert op_types(converted)[0] == "Outer"
    assert len(converted.proto.functions) > 2
    assert_computes_the_same(model, converted)


def test_a_function_that_nothing_calls_is_converted_or_refused():
    text = """g (float x) => (float y) {{ y = my.Custom(x) }}
    <domain: "my", opset_import: ["" : 11]> F <k> (i) => (o) {{ o = {}(i) }}"""
    newer = at_opset(11, text.format("Squeeze<axes: ints = @k>")).with_opset(13)
    assert [node.op_type for node in newer.proto.functions[0].node] == ["Constant", "Squeeze"]
    with pytest.raises(BuildValueError, match="depends on @k"):
        at_opset(11, text.format("Softmax<axis: int = @k>")).with_opset(13)


def test_a_body_does_not_catch_the_names_that_a_subgraph_captures():
    model = typed(
        17,
        """s = SequenceConstruct(input_sequence, input_sequence)
        t = SequenceMap(s) <body = b (float[2] e) => (float[2] f) { f = Add(e, input_sequence) }>
        y = ConcatFromSequence<axis = 0>(t)""",
        "float[2] input_sequence",
    )
    assert_computes_the_same(model, model.with_opset(13))


def test_group_normalization_spreads_its_scale_over_the_channels():
    text = """g (float[3,4,5] x, float[2] s) => (float[3,4,5] y) {
        y = GroupNormalization<num_groups = 2>(x, s, s)
    }"""
    for target in (13, 21):
        assert_computes_the_same(at_opset(18, text), at_opset(18, text).with_opset(target))


def test_bernoulli_keeps_its_probabilities():
    model = typed(15, "y = Bernoulli(x)", "float[2] x").with_opset(13)
    assert model.run({"x": np.float32([0, 1])})["y"].tolist() == [0, 1]


def test_the_ml_domain_converts_too():
    model = parse(
        '<ir_version: 9, opset_import: ["" : 19, "ai.onnx.ml" : 4]> '
        "g (int64[2] x) => (int64[2] y) "
        "{ y = ai.onnx.ml.LabelEncoder<keys_int64s = [1], values_int64s = [5]>(x) }"
    )
    older = Model(with_opset(model.proto, 2, "ai.onnx.ml"))
    assert older.opsets == {"": 19, "ai.onnx.ml": 2}
    assert_computes_the_same(model, older, x=[1, 2])


def test_a_change_that_nobody_reviewed_is_refused(monkeypatch):
    monkeypatch.setattr(steps, "REVIEWED_OPSET", 18)
    typed(18, "y = Identity(x)").with_opset(19)
    with pytest.raises(BuildValueError, match="newer than this converter"):
        typed(18, "y = Cast<to = 6>(x)").with_opset(19)


def test_each_adapter_is_for_a_version_that_exists():
    for name, version in (*UP, *DOWN):
        assert version > NEWEST or version in operator_history()["", name], (name, version)


def test_node_cases_keep_their_results_or_are_refused():
    """A sample, for speed. benchmarks/opsets.py goes through them all."""
    cases = [Case(*parts) for parts in list(shipped_cases())[::13]]
    outcomes = {
        (case.name, opset): case.outcome("modelkit", opset)
        for case in cases
        for opset in (13, 18, NEWEST)
    }
    right = ("same results", "refused", "no runtime")
    assert {key: outcome for key, outcome in outcomes.items() if outcome not in right} == {}
    assert list(outcomes.values()).count("same results") > 0.7 * len(outcomes)


@pytest.mark.download
def test_minilm_goes_from_11_to_23_to_13(minilm_path):
    ids = np.random.default_rng(0).integers(1, 999, (2, 12))
    feeds = {"input_ids": ids, "attention_mask": ids % 5 // 4 ^ 1, "token_type_ids": ids * 0}
    model = load(minilm_path)
    expected = run_onnxruntime(model.proto, feeds)
    for opset in (23, 13):
        model = model.with_opset(opset)
        onnx.checker.check_model(model.proto, full_check=True)
        assert_same(run_onnxruntime(model.proto, feeds), expected)
        assert_same(list(model.run(feeds).values()), expected, atol=1e-4)


def test_calls_that_go_too_deep_are_refused():
    header = '<domain: "my", opset_import: ["" : 13, "my" : 1]>'
    chain = "".join(f"{header} F{i} (a) => (b) {{ b = my.F{i + 1}(a) }}" for i in range(300))
    with pytest.raises(BuildValueError, match="calls deep"):
        at_opset(13, f"g (float x) => (float y) {{ y = my.F0(x) }} {chain}").with_opset(14)
