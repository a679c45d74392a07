import warnings

import numpy as np
import onnx
import onnxruntime
import pytest

import modelkit as mk
from modelkit.protos.walk import all_nodes
from modelkit.verification.compare import relative_error
from tests.support.rewriting import floats, operators, parse

X = floats([0.5, -1.25, 2.0], [3.0, 0.25, -0.75])


def on_runtime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.to_bytes(), options).run(None, feeds)


def halved(model, feeds=None, **options):
    """The model in float16, once it is found valid and within 1% on both runtimes."""
    feeds = feeds or {"x": X}
    with warnings.catch_warnings(action="ignore"):
        half = mk.with_precision(model, mk.float16, **options)
    half.check()
    onnx.checker.check_model(half.proto, full_check=True)
    assert (half.inputs, half.outputs) == (model.inputs, model.outputs)
    wanted = list(model.run(feeds).values())
    for found in (list(half.run(feeds).values()), on_runtime(half, feeds)):
        assert max(map(relative_error, found, wanted)) < 0.01
    return half


def narrow(model, feeds=None):
    """The operators that give float16 in a run, but for Casts and constants."""
    found = {}

    def watch(event):
        value = event.outputs[0]
        value = value[0] if isinstance(value, list) and value else value
        if getattr(value, "dtype", None) == np.float16:
            found[event.node.op_type] = None

    mk.Session(model).run(None, feeds or {"x": X}, watch=watch)
    return " ".join(name for name in found if name not in ("Cast", "Constant"))


def of_x(body, opset=18, results="float[2,3] y", functions=""):
    return parse(f"(float[2,3] x) => ({results}) {body} {functions}", opset)


LOOP = """<int64 n = {3}> { y, all = Loop(n, "", x) <body = b (int64 i, bool c, float[2,3] s)
    => (bool d, float[2,3] t, float[2,3] u) <float k = {0.5}> {
    d = Identity(c) h = Mul(s, k) t = Add(h, x) u = Tanh(t) }> }"""
BRANCH = """<float z = {0}> { m = ReduceSum <keepdims = 0> (x) c = Greater(m, z) y = If(c) <
    then_branch = t () => (float[2,3] a) { a = Relu(x) },
    else_branch = e () => (float[2,3] b) { b = Cast <to = 1> (x) }> }"""
SCAN = """<float[3] z = {0, 0, 0}> { last, y = Scan(z, x) <num_scan_inputs = 1, body = b
    (float[3] s, float[3] r) => (float[3] t, float[3] u) { t = Add(s, r) u = Neg(t) }> }"""


@pytest.mark.parametrize(
    ("body", "opset", "expected"),
    [
        ("<float[3] w = {1, 2, 3}, float[2,3] t> { t = Mul(x, w) y = Relu(t) }", 18, "Mul Relu"),
        ("{ k = Constant <value_float = 1.5> () y = Mul(x, k) }", 18, "Mul"),
        ("{ k = Constant <value_floats = [1.0, 2.0, 3.0]> () y = Mul(x, k) }", 18, "Mul"),
        ("{ s = Shape(x) z = ConstantOfShape(s) y = Add(x, z) }", 18, "ConstantOfShape Add"),
        ("<int64 k = {3}> { c = CastLike(k, x) y = Mul(x, c) }", 18, "Mul"),
        ("{ b = Cast <to = 9> (x) c = Cast <to = 1> (b) y = Mul(x, c) }", 18, "Mul"),
        ("{ e = EyeLike <dtype = 1> (x) y = Add(x, e) }", 18, "Add"),
        ("{ a = Relu(x) b = Celu(a) y = Neg(b) }", 18, "Relu Neg"),
        ("<float[3] w = {1, 2, 3}> { y, m = LayerNormalization(x, w) }", 18, "LayerNormalization"),
        (
            """<int64[1,3] i = {0, 0, 0}, float[1,3] u = {1, 2, 3}> { a = Relu(x)
            y = ScatterElements <reduction = "add"> (a, i, u) }""",
            18,
            "Relu",
        ),
        (LOOP, 18, "Mul Add Tanh Loop"),
        (BRANCH, 18, "Relu If"),
        (SCAN, 18, "Add Neg Scan"),
        (
            """{ e = SequenceEmpty() s = SequenceInsert(e, x)
            y = ConcatFromSequence <axis = 0> (s) }""",
            18,
            "SequenceInsert ConcatFromSequence",
        ),
        ("<float[2] s = {1, 1}> { a = Relu(x) y = Resize(a, , s) }", 18, "Relu Resize"),
        ("<float[2] s = {1, 1}> { t = Abs(s) y = Upsample(x, t) }", 9, "Upsample"),
        (
            "<float a = {0}, float b = {3}, float c = {1}> { r = Range(a, b, c) y = Add(x, r) }",
            18,
            "",
        ),
        (
            """<float s = {0.0251}, int8 z = {0}> { a = Neg(x) q = QuantizeLinear(a, s, z)
            d = DequantizeLinear(q, s, z) r = Relu(d) p = QuantizeLinear(r, s, z)
            y = DequantizeLinear(p, s, z) }""",
            19,
            "",
        ),
    ],
)
def test_which_nodes_become_narrow(body, opset, expected):
    half = halved(of_x(body.replace(", ,", ', "",'), opset), inputs=[{"x": X}, {"x": -X}])
    assert narrow(half) == expected
    back = mk.with_precision(half, mk.float32)
    back.check()
    assert "float16" not in back.to_text()
    assert "to = 10" not in back.to_text()


def test_functions_are_converted_for_each_call():
    functions = "FUNCTION Twice (a) => (b) { k = Constant <value = float {2}> () b = Mul(a, k) }"
    model = of_x("{ t = local.Twice(x) y = local.Twice(t) }", functions=functions)
    assert narrow(halved(model)) == "Mul"
    assert narrow(halved(model, keep="Twice")) == ""


def test_a_sequence_that_is_an_output_keeps_its_type():
    model = of_x("{ a = Relu(x) y = SequenceConstruct(a, x) }", results="seq(float[2,3]) y")
    assert narrow(halved(model)) == "Relu"


def test_sizes_that_are_computed_in_floats_stay_exact():
    model = parse(
        """(float[N] x) => (float[M] y) <float k = {0.5}, int64[1] z = {0}> {
        s = Shape(x) f = Cast <to = 1> (s) h = Mul(f, k) c = Ceil(h) n = Cast <to = 7> (c)
        r = Relu(x) y = Slice(r, z, n) }"""
    )
    feeds = {"x": np.ones(70_001, np.float32)}
    assert narrow(halved(model, feeds), feeds) == "Relu Slice"


def test_a_constant_that_a_size_needs_does_not_hold_its_other_readers():
    body = """<float k = {2}> { s = Size(x) f = Cast <to = 1> (s) h = Mul(f, k)
        n = Cast <to = 7> (h) y = Pow(x, k) }"""
    assert narrow(halved(of_x(body, results="float[2,3] y, int64 n"), inputs={"x": X})) == "Pow"


def test_a_constant_that_becomes_an_integer_is_not_rounded():
    body = "<float k = {4097}> { n = Cast <to = 7> (k) y = Pow(x, n) }"
    half = mk.with_precision(of_x(body, results="float[2,3] y, int64 n"), mk.float16)
    assert half.run({"x": X})["n"] == 4097


@pytest.mark.parametrize("kind", ["float", "int64"])
def test_angles_stay_wide(kind):
    model = parse(
        f"""({kind}[1] x) => (float[3] y) <float base = {{1.37}}, float[3] p = {{0, -1, -2}}> {{
        t = Cast <to = 1> (x) f = Pow(base, p) a = Mul(t, f) s = Sin(a) y = Neg(s) }}"""
    )
    feeds = {"x": np.array([2999], "float32" if kind == "float" else kind)}
    assert narrow(halved(model, feeds), feeds) == "Neg"


def test_random_draws_stay_wide_and_come_back():
    model = of_x("{ r = RandomUniformLike <seed = 1.0> (x) y = Add(x, r) }")
    half = mk.with_precision(model, mk.float16)
    assert narrow(half) == "Add"
    assert relative_error(half.run({"x": X})["y"], model.run({"x": X})["y"]) < 0.01
    drawn = parse("() => (float16[2] y) { y = RandomNormal <shape = [2], dtype = 10> () }")
    assert mk.with_precision(drawn, mk.float32, keep_io=False).run()["y"].dtype == np.float32


@pytest.mark.parametrize("dtype", [mk.float16, mk.bfloat16])
def test_a_row_that_a_mask_covers_stays_finite(dtype):
    model = parse(
        """(float[2,3] x, float[2,3] off) => (float[2,3] y) <float low = {-3.4028e38}> {
        a = Neg(x) m = Mul(off, low) s = Add(a, m) p = Softmax(s) y = Relu(p) }"""
    )
    feeds = {"x": 20 * X, "off": floats([0, 0, 1], [1, 1, 1])}
    with warnings.catch_warnings(action="error"):
        half = mk.with_precision(model, dtype, inputs={"x": X, "off": 0 * X})
    assert relative_error(half.run(feeds)["y"], model.run(feeds)["y"]) < 0.01
    assert operators(half).count("Cast") == 4


@pytest.mark.parametrize(
    "tail",
    [
        "e = Add(v, eps) r = Sqrt(e) n = Div(x, r)",
        "k = CastLike(eps, v) e = Max(v, k) r = Sqrt(e) i = Reciprocal(r) n = Mul(x, i)",
    ],
)
def test_an_epsilon_still_protects_its_division(tail):
    head = "<float eps = {1e-12}> { q = Mul(x, x) v = ReduceMean <axes = [1]> (q)"
    model = of_x(f"{head} {tail} y = Relu(n) }}", 17)
    half = halved(model, {"x": floats([0, 0, 0], [1e-4, 2e-4, 3e-4])})
    assert narrow(half) in ("Relu", "Div Relu")


@pytest.mark.parametrize(
    "body",
    [
        "<float k = {1e6}> { a = Mul(x, k) b = Neg(a) c = Div(b, k) y = Relu(c) }",
        "<float k = {1e-9}> { a = Mul(x, k) b = Neg(a) c = Div(b, k) y = Relu(c) }",
        "<float lo = {-3e38}, float hi = {3e38}> { c = Clip(x, lo, hi) y = Relu(c) }",
        "<int64 k = {100000}> { f = Cast <to = 1> (k) a = Mul(x, f) c = Div(a, f) y = Relu(c) }",
    ],
)
def test_values_stay_wide_until_they_are_back_in_range(body):
    assert narrow(halved(of_x(body))) == "Relu"


@pytest.mark.parametrize(
    ("body", "scale"),
    [
        ("{ a = Abs(x) q = Mul(a, a) r = Sqrt(q) y = Neg(r) }", 100),
        ("{ a = Abs(x) q = Mul(a, a) r = Sqrt(q) y = Neg(r) }", 3e-4),
        ("{ a = Abs(x) q = Softmax(a) r = Log(q) y = Neg(r) }", 12),
        ("<float k = {9e3}> { a = Abs(x) q = Add(a, k) r = Softmax(q) y = Neg(r) }", 1),
    ],
)
def test_inputs_show_what_overflows_or_vanishes(body, scale):
    model, feeds = of_x(body), {"x": X * np.float32(scale)}
    with np.errstate(all="ignore"):
        blind = mk.with_precision(model, mk.float16, tolerance=None).run(feeds)["y"]
    assert relative_error(blind, model.run(feeds)["y"]) > 0.01
    assert narrow(halved(model, feeds, inputs=[feeds]), feeds) == "Abs Neg"


def test_a_state_that_overflows_in_a_late_iteration_stays_wide():
    model = of_x(LOOP.replace("{0.5}", "{50}"))
    assert "Loop" not in narrow(halved(model, inputs={"x": X}))


@pytest.mark.parametrize("name", ["b", "middle", "Tanh"])
def test_keep_takes_a_value_a_node_or_an_operator(name):
    model = of_x("{ a = Relu(x) [middle] b = Tanh(a) y = Neg(b) }")
    assert narrow(halved(model, keep=[name])) == "Relu Neg"


def test_a_weight_is_stored_narrow_for_a_wide_reader_unless_it_is_kept():
    weight = np.random.default_rng(0).normal(size=(3, 100)).astype(np.float32)
    stated = f"<float[3,100] w = {{{','.join(map(str, weight.ravel()))}}}>"
    results = "float[2,100] y, float[2,100] z"
    model = of_x(stated + "{ y = MatMul(x, w) z = Gemm(x, w) }", results=results)
    half = halved(model, keep="y")
    assert [w.dtype for w in half.weights.values()] == [np.float16] and narrow(half) == "Gemm"
    [stored] = halved(model, keep="w").weights.values()
    assert np.array_equal(stored, weight)


def test_no_cast_is_left_next_to_its_inverse():
    model = of_x("{ a = Relu(x) h = Cast <to = 10> (a) f = Cast <to = 1> (h) y = Neg(f) }")
    half = halved(model)
    assert operators(half) == "Cast Relu Neg Cast"
    assert operators(halved(half)) == "Cast Relu Neg Cast"
    assert operators(mk.with_precision(half, mk.float32)) == "Relu Neg"


def test_inputs_and_outputs_change_when_asked():
    model = parse(
        "(float[3] x, float[3] w = {1, 2, 3}) => (float[3] y, float[3] x) { y = Mul(x, w) }"
    )
    with pytest.warns(UserWarning, match="so do their defaults: w"):
        assert mk.with_precision(model, mk.float16).weights["w"].dtype == np.float32
    half = mk.with_precision(model, mk.float16, keep_io=False)
    assert {*half.inputs.values(), *half.outputs.values()} == {mk.float16[3]}
    assert half.run({"x": [1, 1, 2]})["y"].tolist() == [1, 2, 6]
    assert operators(half) == "Mul"


def test_weights_that_an_old_file_lists_as_inputs_are_converted():
    model = parse(
        "(float[2,3] x, float[3] w = {1, 2, 3}) => (float[2,3] y) { y = Mul(x, w) }", 8, 3
    )
    assert halved(model).weights["w"].dtype == np.float16


def test_an_output_that_is_a_constant_or_is_read_again():
    body = "<float[2] w = {1, 2}> { y = Relu(x) z = Neg(y) k = Constant <value_float = 0.1> () }"
    half = halved(of_x(body, results="float[2,3] y, float[2,3] z, float[2] w, float k"))
    assert operators(half).count("Cast") == 3


def test_an_unknown_operator_keeps_its_types():
    model = of_x("{ a = Relu(x) b = local.Mystery(a) c = Add(b, a) y = Neg(c) }")
    with pytest.raises(mk.RunError, match="tolerance=None"):
        mk.with_precision(model, mk.float16)
    half = mk.with_precision(model, mk.float16, tolerance=None)
    seen = []
    kernels = {("local", "Mystery"): lambda a: seen.append(a.dtype) or a}
    [y] = mk.Session(half, kernels=kernels).run(None, {"x": X})
    assert seen == [np.float32]
    assert np.array_equal(y, -2 * np.maximum(X, 0))


def test_bfloat16_goes_by_the_opset():
    model = parse("(float[1,1,3] x) => (float[1,1,3] y) <float[1,1,1] w = {2}> { y = Conv(x, w) }")
    assert mk.with_precision(model, mk.bfloat16).weights["w"].dtype == np.float32
    assert mk.with_precision(model.with_opset(22), mk.bfloat16).weights["w"].dtype == "bfloat16"


def test_doubles_change_unless_a_cast_made_them_on_purpose():
    island = of_x("{ d = Cast <to = 11> (x) e = Exp(d) f = Cast <to = 1> (e) y = Neg(f) }")
    assert narrow(halved(island, inputs={"x": X})) == "Neg"
    doubles = parse("(double[2,3] x) => (double[2,3] y) { y = Exp(x) }")
    feeds = {"x": X.astype(np.float64)}
    assert narrow(halved(doubles, feeds, inputs=feeds), feeds) == "Exp"


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (mk.int8, {}, "float16, bfloat16 or float32, not int8"),
        (mk.bfloat16, {}, "needs opset 13"),
        (mk.float16, {"keep": ["Relo"]}, "named 'Relo'.*Relu"),
        (mk.float16, {"tolerance": 0}, "above 0"),
        (mk.float16, {"inputs": [X]}, "list of feed dicts"),
        (mk.float16, {"inputs": [{}]}, "missing input 'x'"),
    ],
)
def test_mistakes(dtype, options, message):
    with pytest.raises(mk.ModelkitError, match=message):
        mk.with_precision(of_x("{ y = Relu(x) }", 12), dtype, **options)


@pytest.mark.download
@pytest.mark.parametrize("is_fed", [False, True])
def test_minilm(minilm_path, is_fed):
    model = mk.load(minilm_path)
    ids = np.random.default_rng(0).integers(1000, 20_000, (3, 12))
    mask = (np.arange(12) < np.array([[12], [7], [3]])).astype(np.int64)
    feeds = {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": 0 * ids}
    half = halved(model, feeds, inputs=feeds if is_fed else None)
    assert len(half.to_bytes()) < 0.505 * len(model.to_bytes())
    casts = {n.output[0]: n.input[0] for n in all_nodes(half.bundle.proto) if n.op_type == "Cast"}
    assert casts.keys().isdisjoint(casts.values())


def test_values_that_come_near_the_limit_stay_wide():
    model = of_x("{ large = Exp(x)  y = Tanh(large) }")
    near, far = ({"x": np.full((2, 3), np.log(peak), np.float32)} for peak in (50_000, 500))
    assert "Exp" in narrow(halved(model, far, inputs=far), far)
    assert "Exp" not in narrow(halved(model, near, inputs=near), near)


def test_a_constant_keeps_its_notes():
    value = mk.attribute("value", mk.tensor(np.float32([2]), doc="of the tensor"))
    value.doc_string = "of the attribute"
    proto = of_x("{ k = Constant<value_float = 2.0>()  y = Mul(x, k) }").proto
    proto.graph.node[0].attribute[0].CopyFrom(value)
    [kept] = halved(mk.Model(proto)).proto.graph.node[0].attribute
    assert (kept.doc_string, kept.t.doc_string) == ("of the attribute", "of the tensor")
    assert kept.t.data_type == onnx.TensorProto.FLOAT16


def test_a_weight_keeps_its_metadata_once():
    proto = of_x("<float[1] w = {2}> { y = Mul(x, w) }").proto
    proto.graph.initializer[0].metadata_props.add(key="origin", value="layer 1")
    [weight] = mk.with_precision(proto, mk.float16).proto.graph.initializer
    assert weight.data_type == onnx.TensorProto.FLOAT16
    assert [(entry.key, entry.value) for entry in weight.metadata_props] == [("origin", "layer 1")]


def test_the_tolerance_decides_how_much_is_wide():
    model = of_x("<float k = {40}> { a = Add(x, k) b = Sub(a, k) y = Tanh(b) }")
    feeds = {"x": X + np.float32(0.013)}
    loose, tight = (
        mk.with_precision(model, mk.float16, inputs=feeds, tolerance=t) for t in (0.1, 2e-3)
    )
    assert (narrow(loose), narrow(tight)) == ("Add Sub Tanh", "Tanh")
    assert relative_error(tight.run(feeds)["y"], model.run(feeds)["y"]) < 2e-3


def test_a_weight_whose_rounding_is_the_error_stays_wide():
    weight = np.random.default_rng(0).normal(1000, 1, 500).astype(np.float32)
    model = mk.trace(lambda x: x - weight, mk.float32[500])
    feeds = {"x": weight + np.float32(0.1)}
    assert [w.dtype for w in halved(model, feeds, inputs=feeds).weights.values()] == [np.float32]


def test_an_output_that_cannot_be_narrow_is_refused():
    with pytest.raises(mk.VerificationError, match=r"'y', made by Mul node.* leave keep_io on"):
        mk.with_precision(
            of_x("{ y = Mul(x, x) }"), mk.float16, inputs={"x": 300 * X}, keep_io=False
        )


def test_a_branch_that_did_not_run_stays_wide():
    assert "Relu" in narrow(halved(of_x(BRANCH), inputs={"x": X}))
    assert "Relu" not in narrow(halved(of_x(BRANCH), inputs={"x": -X}))


def test_a_deliberate_upcast_stays():
    model = parse(
        """(float16[2,3] x) => (float16[2,3] y) { w = Cast <to = 1> (x) e = Exp(w)
        n = Cast <to = 10> (e) y = Neg(n) }"""
    )
    feeds = {"x": X.astype(np.float16)}
    assert narrow(halved(model, feeds, inputs=feeds), feeds) == "Neg"


def test_float32_narrows_what_promotion_made_float64():
    model = mk.trace(lambda x: (np.tanh(x / np.sqrt(3)) @ np.eye(3)).astype(np.float32), X)
    single = mk.with_precision(model, mk.float32)
    assert "double" in model.to_text() and "double" not in single.to_text()
    assert "Cast" not in operators(single)


def test_keep_takes_patterns_and_progress_is_told():
    model, stages = of_x("{ a = Relu(x) [norm_1] b = Tanh(a) y = Neg(b) }"), []
    assert narrow(halved(model, keep="norm_*", progress=stages.append)) == "Relu Neg"
    assert stages[-1] == "Measuring, round 1"


@pytest.mark.parametrize(("mean", "spread"), [(-122.42, 0.05), (2015, 3), (30_000, 20_000)])
def test_data_are_expected_around_the_mean_that_a_model_subtracts(mean, spread):
    model = mk.trace(lambda x: ((x - mean) / spread).Tanh(), X)
    feeds = {"x": X * np.float32(spread) + np.float32(mean)}
    assert "Tanh" in narrow(halved(model, feeds), feeds)
