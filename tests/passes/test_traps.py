import numpy as np
import onnx
import onnxruntime
import pytest

import modelkit as mk
from tests.support.rewriting import operators, parse
from tests.support.simplifier_traps import TRAPS


def on_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.to_bytes(), options).run(None, feeds)


@pytest.mark.parametrize("name", TRAPS)
def test_a_trap_keeps_its_results(name):
    text, feeds = TRAPS[name]
    model = parse(text)
    small = mk.simplify(model)
    small.check()
    assert (small.inputs, small.outputs) == (model.inputs, model.outputs)
    assert mk.simplify(small).to_bytes() == small.to_bytes()
    runs = [on_onnxruntime, lambda model, feeds: mk.Session(model).run(None, feeds)]
    for run in runs[name == "a_declaration_is_stale" :]:  # onnxruntime believes it.
        for ours, theirs in zip(run(small, feeds), run(model, feeds), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    ("text", "opset"),
    [
        (
            """(float[2] x) => (float[2] y) <int8[2] q = {1,2}, float s = {0.5}> {
              w = DequantizeLinear(q, s) v = Neg(w) y = Mul(x, v) }""",
            18,
        ),
        (
            """(float[2] x) => (float[2] y) <float[2] w = {1,2}> {
              a = local.Noise(w) b = local.Noise(w) y = Sum(x, a, b) }""",
            18,
        ),
        ("(float[2] x) => (float[2] y) { a = Dropout(x) y = Relu(a) }", 6),
        ("() => (int32 y) <float w = {1e20}> { y = Cast<to=6>(w) }", 18),
        (
            """(float[2] x) => (float[2] y) <int64[1] i = {5}, float[2] w = {1,2}, float z = {0}> {
              d = Div(x, z) y = Mul(d, w) }""",
            18,
        ),
    ],
    ids=["quantized", "unknown", "old_dropout", "undefined_cast", "by_zero"],
)
def test_what_must_stay_stays(text, opset):
    model = parse(text, opset)
    assert operators(mk.simplify(model)) == operators(model)


def test_a_sparse_weight_stays_sparse():
    g = mk.Graph("g")
    weight = g.initializer("w", mk.sparse_tensor(np.eye(100, dtype=np.float32)))
    small = mk.simplify(g.output("y", g.input("x", mk.float32[100]) @ weight.Transpose()).build())
    assert len(small.to_bytes()) < 2000 and operators(small) == "Transpose MatMul"


def test_a_model_that_is_trained_is_left_with_a_warning():
    proto = parse("(float x) => (float y) <float w = {1}> { y = Mul(x, w) }").proto
    training = proto.training_info.add()
    training.algorithm.CopyFrom(mk.text.parse_graph("step () => (float v) { v = Neg(w) }"))
    training.update_binding.add(key="w", value="v")
    with pytest.warns(UserWarning, match="left as it is"):
        assert mk.simplify(proto).proto == proto


def f(*values):
    return np.array(values, np.float32)


def i(*values):
    return np.array(values, np.int64)


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def of_constants(nodes, opset=18, functions="", **constants):
    """A model of the value `v` and of its shape, which inference could fold. Neither has a type."""
    text = f"() => (float y, int64 z) {{ {nodes} y = Identity(v) u = Identity(v) z = Shape(u) }}"
    proto = parse(text + functions, opset).proto
    proto.opset_import.add(domain="ai.onnx.ml", version=4)
    proto.opset_import.add(domain="com.microsoft", version=1)
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(data), name) for name, data in constants.items()
    )
    for output in proto.graph.output:
        output.ClearField("type")
    return mk.Model(proto)


NAN, END, LARGE = np.nan, 2**63 - 1, 2**53 + 1
BACKWARDS = {"a": ramp(3), "s": i(-1), "e": i(END), "x": i(0)}
STOPPING = """last, steps = Loop(n, "", a) <body = b (int64 i, bool go, float[1] old)
  => (bool again, float[1] new, float[1] step) {
    new = Sub(old, one) step = Neg(new)
    sum = ReduceSum<keepdims=0>(new) again = Cast<to=9>(sum) }>"""
COUNTDOWN = {"n": np.int64(5), "a": f(3), "one": f(1)}
SAME = 'auto_pad="SAME_UPPER"'

DISPUTED = {
    "loop": of_constants(f"{STOPPING} v = Neg(steps)", **COUNTDOWN),
    "slice": of_constants("v = Slice(a, s, e, x, s)", **BACKWARDS),
    "reshape": of_constants("v = Reshape(a, s)", a=ramp(0, 2), s=i(0, -1)),
    "gather": of_constants("v = Gather(a, k)", a=np.array([["a", "b"], ["c", "d"]]), k=i(1)),
    "pow": of_constants("v = Pow(a, b)", a=i(3), b=i(39)),
    "sum": of_constants("v = ReduceSum(a)", a=i(LARGE, 2)),
    "product": of_constants("v = ReduceProd(a)", a=np.full(70, 3)),
    "einsum": of_constants('v = Einsum<equation="i,i->">(a, b)', a=i(LARGE), b=i(1)),
    "log_sum_exp": of_constants("v = ReduceLogSumExp(a)", a=i(-3, -3)),
    "cast_of_text": of_constants("v = Cast<to=7>(a)", a=np.array(["1e2"])),
    "cast_like": of_constants("v = CastLike(a, b)", a=f(1e20), b=np.int32(0)),
    "clip": of_constants("v = Clip(a, b)", a=f(1), b=np.float32(NAN)),
    "reduce_max": of_constants("v = ReduceMax(a)", a=f(1, NAN, 2)),
    "arg_max": of_constants("v = ArgMax(a)", a=f(1, NAN, 2)),
    "hardmax": of_constants("v = Hardmax(a)", a=f(1, NAN, 2)),
    "log_softmax": of_constants("v = LogSoftmax(a)", a=f(0, -30)),
    "mod": of_constants("v = Mod(a, a)", a=f(3)),
    "dilated_pool": of_constants(
        f"v = MaxPool<{SAME}, kernel_shape=[2], dilations=[2]>(a)", a=ramp(1, 1, 6)
    ),
    "long_stride": of_constants(
        f"v = Conv<{SAME}, strides=[4]>(a, w)", a=ramp(1, 1, 8), w=f(1).reshape(1, 1, 1)
    ),
    "large_window": of_constants("v = MaxPool<kernel_shape=[3], strides=[2]>(a)", a=ramp(1, 1, 2)),
    "ceil_mode": of_constants(
        'v = MaxPool<auto_pad="VALID", ceil_mode=1, kernel_shape=[2], strides=[2]>(a)',
        a=ramp(1, 1, 5),
    ),
    "pool_of_nan": of_constants(
        "v = MaxPool<kernel_shape=[3]>(a)", a=f(1, NAN, 2).reshape(1, 1, 3)
    ),
    "conv_transpose": of_constants(
        f"v = ConvTranspose<{SAME}, strides=[3]>(a, w)", a=ramp(1, 1, 3), w=f(1).reshape(1, 1, 1)
    ),
    "col2im": of_constants(
        "v = Col2Im<dilations=[2,1,2]>(a, s, b)", a=ramp(1, 8, 8), s=i(4, 3, 4), b=i(2, 2, 2)
    ),
    "same_size": of_constants('v = Resize<mode="linear">(a, "", s)', a=ramp(1, 4), s=f(1, 1.2)),
    "crop": of_constants(
        'v = Resize<coordinate_transformation_mode="tf_crop_and_resize">(a, r, s)',
        a=ramp(1, 4),
        r=f(0, 0, 1, 0.5),
        s=f(1, 2),
    ),
    "tie": of_constants('v = Resize<nearest_mode="floor">(a, "", "", s)', a=ramp(14), s=i(2)),
    "linear_integers": of_constants(
        'v = Resize<mode="linear">(a, "", s)', a=np.uint8([[0, 10, 255]]), s=f(1, 3)
    ),
    "beside_infinity": of_constants(
        'v = Upsample<mode="linear">(a, s)', 9, a=f([1, np.inf]), s=f(1, 2)
    ),
    "grid_sample": of_constants(
        "v = GridSample<align_corners=1>(a, g)", a=f([[[1, NAN], [2, 3]]]), g=f([[[-1, -1]]])
    ),
    "reflect": of_constants('v = Pad<mode="reflect">(a, p)', a=ramp(2), p=i(3, 0)),
    "saved_var": of_constants(
        "r, m, n, k, v = BatchNormalization(a, s, s, s, s)", 13, a=ramp(3, 1, 2), s=f(1)
    ),
    "celu": of_constants("v = Celu<alpha=0.0>(a)", a=f(0, 1)),
    "thresholded": of_constants(
        'v = RNN<hidden_size=1, activations=["ThresholdedRelu"]>(a, a, a)', a=f([[0.7]])
    ),
    "attention": of_constants(
        "r, k, p, v = Attention<is_causal=1, qk_matmul_output_mode=2>(a, a, a)",
        23,
        a=ramp(1, 1, 2, 2),
    ),
    "non_zero": of_constants("v = NonZero(a)", a=np.float32(1)),
    "one_hot": of_constants("v = OneHot(a, d, b)", 9, a=i(-1), d=np.int64(3), b=f(0, 1)),
    "suppression": of_constants(
        "v = NonMaxSuppression(b, s, n, t, t)", b=f([[0, 0, 1, 1]]), s=f([[0.5]]), n=i(1), t=f(0.5)
    ),
    "split_to_sequence": of_constants(
        "p = SplitToSequence<keepdims=0>(a, n) q = SequenceInsert(p, b) v = SequenceAt(q, n)",
        a=ramp(2, 3),
        b=ramp(1, 3),
        n=np.int64(1),
    ),
    "ellipsis": of_constants('v = Einsum<equation="...i->i">(a)', a=ramp(2, 3)),
    "row_zero_points": of_constants(
        "v = MatMulInteger(a, a, p)", a=np.eye(2, dtype=np.uint8), p=np.uint8([0, 1])
    ),
    "string_split": of_constants("v, n = StringSplit(a)", 20, a=np.array(["a\tb"])),
    "string_normalizer": of_constants("v = StringNormalizer(a)", a=np.array(["a"])),
    "tf_idf": of_constants(
        """v = TfIdfVectorizer<mode="TFIDF", min_gram_length=1, max_gram_length=1, max_skip_count=0,
          ngram_counts=[0], ngram_indexes=[1,0], pool_int64s=[5,6], weights=[2.0,3.0]>(a)""",
        a=i(5),
    ),
    "ml": of_constants(
        "v = ai.onnx.ml.LabelEncoder<keys_int64s=[1,1], values_int64s=[2,3]>(a)", a=i(1)
    ),
    "microsoft": of_constants(
        "v = com.microsoft.QLinearSoftmax<opset=13>(a, s, p, s, p)",
        a=np.uint8([[1, 2]]),
        s=np.float32(0.0069),
        p=np.uint8(0),
    ),
    "in_a_body": of_constants(
        """v = Scan<num_scan_inputs=1, body = b (float[3] r) => (int64[1] m) {
          m = ArgMax(r) }>(a)""",
        a=f([1, NAN, 2]),
    ),
    "in_a_function": of_constants(
        "v = local.Outer<k=0.0>(a)",
        functions="""FUNCTION Outer<k>(p) => (q) { q = local.Inner<k: float = @k>(p) }
          FUNCTION Inner<k>(p) => (q) { q = Celu<alpha: float = @k>(p) }""",
        a=f(0, 1),
    ),
    "sizes_in_a_function": of_constants(
        "v = local.Cut(a, s, e, x)",
        functions="FUNCTION Cut(a, s, e, x) => (q) { q = Slice(a, s, e, x, s) }",
        **BACKWARDS,
    ),
    "sizes_in_a_body": of_constants(
        """r = RandomUniform<shape=[1]>() c = IsNaN(r) v = If(c) <
          then_branch = t () => (int64[1] k) { k = Neg(s) },
          else_branch = e () => (int64[1] n) {
            p = Slice(a, s, e, x, s) q = Relu(p) w = Exp(q) n = Shape(w) }>""",
        **BACKWARDS,
    ),
    "taken_for_one": of_constants(
        "k = ArgMax<keepdims=0>(a) b = NonZero(a) v = Mul(b, k)", a=f(1, NAN, 2)
    ),
}


@pytest.mark.filterwarnings("ignore:the model came with this")
@pytest.mark.parametrize("name", DISPUTED)
def test_what_runtimes_dispute_is_left_to_them(name):
    def outcome(model):
        try:
            return on_onnxruntime(model, {})
        except Exception as error:
            assert "onnxruntime" in type(error).__module__
            return ["it fails"]

    model = DISPUTED[name]
    small = mk.simplify(model)
    assert mk.simplify(small).to_bytes() == small.to_bytes()
    for ours, theirs in zip(outcome(small), outcome(model), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert set(operators(small).split()) - {"Identity"}


@pytest.mark.filterwarnings("ignore:the model came with this")
@pytest.mark.parametrize(
    "model",
    [
        of_constants("v = ReduceMax(a)", a=f(1, -np.inf)),
        of_constants("v = ReduceProd(a)", a=i(512, 512, 64)),
        of_constants("v = Pow(a, b)", a=i(2), b=i(20)),
        of_constants("v = Cast<to=7>(a)", a=f(2.5)),
        of_constants('v = Resize<mode="cubic">(a, "", s)', a=ramp(4, 4), s=f(1.5, 1.5)),
        of_constants(f"v = Conv<{SAME}>(a, a)", a=ramp(1, 1, 3)),
        of_constants(
            """v = Loop(n, "", a) <body = b (int64 i, bool go, float[1] old)
              => (bool again, float[1] new) { new = Sub(old, one) again = Identity(go) }>""",
            **COUNTDOWN,
        ),
        of_constants(
            "v = local.Soft<k=2.0>(a)",
            functions="FUNCTION Soft<k>(p) => (q) { q = Celu<alpha: float = @k>(p) }",
            a=f(0, 1),
        ),
    ],
    ids=operators,
)
def test_the_same_operators_are_folded_where_runtimes_agree(model):
    assert operators(mk.simplify(model)) == ""


@pytest.mark.filterwarnings("ignore:the model came with this")
@pytest.mark.parametrize(
    "node", ["k = Einsum(a)", "k = Cast<to=7>()", "k = Resize(a)", "k = Loop(n)", "k = Conv(a)"]
)
def test_a_faulty_node_stays_and_raises_nothing(node):
    in_a_dead_branch = f"""v = If(c) <then_branch = t () => (float[1] p) {{ p = Neg(a) }},
      else_branch = e () => (float[1] k) {{ {node} }}>"""
    in_a_function = f"FUNCTION F(a, n) => (k) {{ {node} }}"
    for nodes, functions in (
        (in_a_dead_branch, ""),
        (f"{node} p = CastLike(k, a) q = Neg(p) v = Neg(q)", ""),
        ("v = local.F(a, n)", in_a_function),
    ):
        model = of_constants(nodes, 18, functions, a=f(1), n=np.int64(1), c=np.array(True))
        assert node[4:8] in operators(mk.simplify(model))
