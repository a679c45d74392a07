import numpy as np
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
