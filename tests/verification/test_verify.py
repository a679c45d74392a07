import sys

import numpy as np
import pytest

import modelkit as mk
from modelkit.verification import peers
from tests.support.verifying import CHAIN, ENDLESS, FUNCTION, LOOP, failure

RELU = "g (float[N,3] x) => (float[N,3] y) { y = Relu(x) }"
ONES = {"x": np.ones((2, 3), np.float32)}


def identity(type):
    return mk.parse(f"g ({type} x) => ({type} y) {{ y = Identity(x) }}")


@pytest.mark.parametrize("against", ["onnxruntime", "reference"])
@pytest.mark.parametrize("text", [CHAIN, FUNCTION, LOOP.replace('"", x', "yes, x")], ids=len)
def test_a_sound_model_passes(text, against):
    model = mk.parse(text.replace("{4}>", "{4}, bool yes = {1}>"))
    report = mk.verify(model, against)
    assert report.passed and report.trials == 3 and report.compared > 0
    assert report.first_divergence is None and report.reproducer is None


def test_models_come_as_protos_and_paths(tmp_path):
    model = mk.parse(CHAIN)
    model.save(tmp_path / "m.onnx")
    assert mk.verify(tmp_path / "m.onnx", model.proto).passed
    assert mk.verify(model.proto, str(tmp_path / "m.onnx"), inputs=[ONES, ONES]).trials == 2


def test_another_model_may_name_its_inputs_and_outputs_differently():
    model = mk.parse(CHAIN)
    assert mk.verify(model, model.rename({"x": "p", "y": "q"})).passed
    other = mk.parse("g (float[N,3] x) => (float[N,3] a, float[N,3] b) { a = Neg(x) b = Neg(x) }")
    assert "the outputs are 'y' against 'a', 'b'" in str(failure(model, other))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a - b, a * b),
        lambda a, b: [a - b, a.Mul(b)],
        lambda a, b: {"q": a * b, "p": a - b},
    ],
)
def test_a_function_takes_inputs_in_order(function):
    text = "g (float[2] b, float[2] a) => (float[2] p, float[2] q) { p = Sub(b, a) q = Mul(a, b) }"
    assert mk.verify(mk.parse(text), function).passed


def test_a_function_cannot_change_the_inputs():
    feeds = {"x": -np.ones((2, 3), np.float32)}
    assert mk.verify(mk.parse(RELU), lambda x: np.maximum(x, 0, out=x), inputs=[feeds]).passed
    assert (feeds["x"] == -1).all()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.astype(np.float64), "the dtype differs: float[2,3] against double[2,3]"),
        (lambda x: x[:1], "the shape differs: float[2,3] against float[1,3]"),
        (lambda x: (x, x), "the number of outputs is 1 against 2"),
        (lambda x: None, "the number of outputs is 1 against 0"),
        (lambda x: {"z": x}, "the outputs are 'y' against 'z'"),
        (lambda x: x * np.float32("nan"), "NaNs and infinities must match"),
        (lambda x: x * np.float32("inf"), "NaNs and infinities must match"),
        (lambda x: x + np.float32([0, 1e-3, 2]), "4 of 6 elements differ, at worst 1.0 against 3"),
    ],
)
def test_each_kind_of_mismatch(function, words):
    assert words in str(failure(RELU, function, inputs=[ONES]))


@pytest.mark.parametrize(
    ("type", "within", "beyond"),
    [("float16", 2e-3, 0.1), ("float", 1e-6, 1e-3), ("double", 1e-12, 1e-6), ("int64", 0, 1)],
)
def test_default_tolerances_fit_the_dtype(type, within, beyond):
    model = identity(f"{type}[8]")
    assert mk.verify(model, lambda x: x + within).passed
    assert failure(model, lambda x: x + beyond).mismatches
    assert mk.verify(model, lambda x: x + beyond, atol=2 * beyond).passed


def test_a_fill_value_does_not_loosen_the_tolerance():
    feeds = {"x": np.float32([-3e38] * 7 + [1])}
    assert failure(identity("float[8]"), lambda x: x + 0.01, inputs=[feeds]).mismatches


def test_large_integers_are_compared_exactly():
    report = failure(identity("int64[1]"), lambda x: x - 1, inputs=[{"x": [2**62 + 1]}], rtol=0.1)
    assert (report.mismatches[0].ours, report.mismatches[0].theirs) == (2**62 + 1, 2**62)


def test_containers_are_compared_item_by_item():
    model = identity("seq(float[2])")
    assert mk.verify(model, lambda x: x).passed
    assert "the length is 3 against 2" in str(failure(model, lambda x: x[1:]))
    assert "in item 1" in str(failure(model, lambda x: [x[0], x[1] + 1, x[2]]))


@pytest.mark.parametrize(
    "type",
    ["string[N]", "bool[2]", "bfloat16[3]", "float8e4m3fn[3]", "seq(int64[?])", "float[]", "float"],
)
def test_every_kind_of_value_reaches_onnxruntime(type):
    assert mk.verify(identity(type)).compared > 0


def test_packed_types_reach_onnxruntime():
    text = "g (int4[3,3] x) => (float[3,3] y) <float s = {0.5}> { y = DequantizeLinear(x, s) }"
    assert mk.verify(mk.parse(text)).compared == 27


@pytest.mark.parametrize("against", ["onnxruntime", "reference"])
def test_optionals_reach_the_peers(against):
    text = """g (optional(float[2]) x, float[2] v) => (bool has, optional(float[2]) y) {
        has = OptionalHasElement(x)
        y = Optional(v)
    }"""
    assert mk.verify(mk.parse(text), against).compared == 9


def test_maps_reach_onnxruntime():
    text = """<ir_version: 8, opset_import: ["" : 18, "ai.onnx.ml" : 3]>
    g (map(string, float) x) => (seq(map(int64, float)) y) {
        v = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5]>(v)
    }"""
    assert mk.verify(mk.parse(text)).compared == 6


@pytest.mark.parametrize("declared", ["float[N,4]", "double[N,3]", "float[3,N]", "seq(float[N,3])"])
def test_declared_output_types_are_checked(declared):
    text = f"g (float[N,3] x) => ({declared} y) {{ y = Relu(x) }}"
    assert f"declared as {declared}" in str(failure(text, lambda x: np.maximum(x, 0)))


def test_comparing_nothing_is_not_a_pass():
    assert "Nothing was compared" in str(failure(RELU, inputs=[]))
    assert "Nothing was compared" in str(failure(RELU, trials=0))
    assert "every output was empty" in str(failure(RELU, dims={"N": 0}))


def test_comparing_only_nans_is_not_a_pass():
    text = "g (float[4] x) => (float[4] y) { r = Sqrt(x) y = Neg(r) }"
    report = failure(text, ranges={"x": (-2, -1)})
    assert "Only NaNs" in str(report) and report.first_nonfinite == "r"
    assert np.isnan(report.reproducer.run()["r"]).all()


def test_a_meant_infinity_does_not_hide_the_first_nan():
    text = """g (float[2] x) => (float[2] y) {
        mask = Constant<value = float[2] {0, -inf}>()
        masked = Add(x, mask)
        zero = Sub(x, x)
        bad = Mul(masked, zero)
        y = Neg(bad)
    }"""
    report = mk.verify(mk.parse(text))
    assert report.first_nonfinite == "bad"
    assert "nan at [1] (1 of 2 elements), where masked is -inf and zero is 0.0" in str(report)


def test_a_nan_is_traced_into_a_loop():
    model = mk.parse(LOOP.replace("Erf", "Log"))
    report = mk.verify(model, model, inputs=[{"x": np.float32([[0.5, 2, 2]])}])
    assert report.first_nonfinite == "bent" and "trip 1" in report.nonfinite.path[0]


def test_a_peer_that_cannot_load_or_run_is_an_error():
    report = failure("g (complex64[2] x) => (complex64[2] y) { y = Identity(x) }")
    assert "onnxruntime cannot load the model" in str(report)
    with pytest.raises(mk.RunError, match="failed: ZeroDivisionError") as caught:
        mk.verify(mk.parse(RELU), lambda x: 1 // 0)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_an_ir_version_that_onnxruntime_refuses_is_lowered():
    proto = mk.parse(RELU).proto
    proto.ir_version = 99
    assert "does not know IR version 99" in str(mk.verify(proto))


@pytest.mark.parametrize("against", ["onnxruntime", "reference"])
def test_large_weights_reach_a_peer_outside_the_proto(monkeypatch, against):
    monkeypatch.setattr(peers, "LARGE_ABOVE", 0)
    monkeypatch.delattr(mk.Model, "proto")
    model = mk.trace(lambda x: x.MatMul(np.eye(40, dtype=np.float32)), mk.float32["N", 40])
    assert mk.verify(model, against).passed


def test_an_endless_loop_meets_a_limit_that_can_be_raised():
    assert "did not end within 50 trips" in str(failure(ENDLESS, max_trips=50))
    assert "raise max_trips" in str(failure(LOOP, max_trips=3))
    assert mk.verify(mk.parse(LOOP), max_trips=4).passed


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(mk.ModelkitError, match=r'pip install "\.\[onnxruntime\]"'):
        mk.verify(mk.parse(RELU))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"against": "onnxrutime"}, "did you mean onnxruntime"),
        ({"against": 3}, "against is"),
        ({"dims": {"n": 1}}, "did you mean N"),
        ({"dims": {"N": -1}}, "needs a size"),
        ({"ranges": {"z": (0, 1)}}, "no input 'z'"),
        ({"ranges": {"x": (1, 0)}}, "lowest, highest"),
        ({"rtol": float("nan")}, "rtol is a finite"),
        ({"seed": -1}, "the seed"),
        ({"inputs": [ONES], "dims": {"N": 1}}, "inputs were given"),
        ({"inputs": ONES["x"]}, "list of feed dicts"),
        ({"inputs": [{}]}, "missing input 'x'"),
    ],
)
def test_misuse_is_not_a_mismatch(options, words):
    with pytest.raises(mk.ModelkitError, match=words) as caught:
        mk.verify(mk.parse(RELU), **options)
    assert not isinstance(caught.value, mk.VerificationError)


def test_names_stay_text_in_a_report():
    names = {"b": "<script>\x1b[2J\n"}
    model, changed = (mk.parse(t).rename(names) for t in (CHAIN, CHAIN.replace("Erf", "Tanh")))
    report = failure(changed, model)
    assert "<script>\\x1b[2J\\n" in str(report) and "\x1b" not in str(report)
    assert "&lt;script&gt;" in report._repr_html_() and "<script" not in report._repr_html_()


def test_a_refused_trial_is_the_one_in_the_report():
    text = "g (float[N] x) => (float[2] y) <int64[1] s = {2}> { y = Reshape(x, s) }"
    report = failure(text, inputs=[{"x": [1, 2]}, {"x": [1, 2, 3]}])
    assert report.trials == 2 and report.inputs["x"].shape == (3,)
    assert report.profile == []
