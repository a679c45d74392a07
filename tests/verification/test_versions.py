"""Comparing two versions of one model."""

import re

import numpy as np
import pytest

import modelkit as mk
from tests.support.verifying import CHAIN, failure, layers

FLOAT = "g (float[4] x) => (float[4] y) { n = Neg(x)  r = Relu(n)  y = Sqrt(r) }"
QUANTIZED = """g (float[4] x) => (float[4] y) <float a = {0.02}, float b = {%s}, uint8 zero = {0}> {
    r = Neg(x)
    rq = QuantizeLinear(r, a, zero)  rd = DequantizeLinear(rq, a, zero)
    s = Sqrt(rd)
    sq = QuantizeLinear(s, b, zero)  y = DequantizeLinear(sq, b, zero)
}"""
SIGNED = {"x": [-4.0, -1.0, 1.0, 2.0]}
FULL = "g (float[2] x) => (float[2] y) { a = Abs(x)  square = Mul(a, a)  y = Div(a, square) }"
HALF = """g (float[2] x) => (float[2] y) {
    h = Cast<to = 10>(x)  a = Abs(h)  square = Mul(a, a)  z = Div(a, square)  y = Cast<to = 1>(z)
}"""


def inner_names(model):
    return [node.output[0] for node in model.proto.graph.node][:-1]


def test_a_node_whose_input_was_renamed_is_innocent():
    ours = "g (float[4] x) => (float[4] y) { first = Tanh(x)  y = Neg(first) }"
    report = failure(ours, mk.parse(ours.replace("first", "other").replace("Tanh", "Erf")))
    assert report.first_divergence == "first" and "the other model has Erf here" in str(report)


@pytest.mark.parametrize("renaming", ["fresh", "shifted"])
def test_a_fault_is_found_whatever_the_values_are_called(renaming):
    sound, faulty = layers(), layers(lambda at, w: w * (1.5 if at == 2 else 1))
    names = inner_names(sound)
    new = [f"v{i}" for i in range(len(names))] if renaming == "fresh" else [*names[1:], "last"]
    report = failure(faulty, sound.rename(dict(zip(names, new, strict=True))))
    assert (report.first_divergence, report.divergence.cause) == ("product2", "fault")
    assert [row.name for row in report.profile if row.own_error] == ["product2"]
    assert [row.name for row in report.profile] == [*names, "y"]


def test_half_precision_agrees_with_its_original_in_either_order():
    half, full = mk.parse(HALF), mk.parse(FULL)
    report = mk.verify(half, full)
    assert [row.name for row in report.profile] == ["h", "a", "square", "z", "y"]
    assert all(row.error < 2e-3 for row in report.profile)
    assert mk.verify(full, half).passed


def test_inputs_and_outputs_may_be_of_half_precision():
    half, full = mk.parse(FULL.replace("float", "float16")), mk.parse(FULL)
    assert "'y' is float16 against float32" in str(mk.verify(half, full))
    assert mk.verify(full, half).passed
    assert failure(FULL.replace("Mul", "Add"), half).first_divergence == "square"


@pytest.mark.parametrize(
    ("ours", "theirs", "x", "name", "words"),
    [
        (HALF, FULL, 300, "square", "90000 overflows float16, which ends at 65504"),
        (HALF, FULL, 1e5, "h", "100000 overflows float16"),
        (FULL, HALF, 300, "square", "the other side overflows"),
    ],
)
def test_an_overflow_is_named(ours, theirs, x, name, words):
    report = failure(ours, mk.parse(theirs), inputs={"x": [2, x]})
    assert (report.first_divergence, report.divergence.cause) == (name, "overflow")
    assert words in str(report)


def test_a_mask_of_another_size_is_no_fault():
    text = """g (float[4] x) => (float[4] y) <float[4] mask = {0, 0, 0, %s}> {
        masked = Add(x, mask)  p = Softmax(masked)  y = %s(p)
    }"""
    report = failure(text % (-1e4, "Tanh"), mk.parse(text % (-3e38, "Erf")))
    assert report.first_divergence == report.amplifier == "y"


def test_a_quantized_model_is_compared_through_its_scales():
    quantized, full = mk.parse(QUANTIZED % 0.013), mk.parse(FLOAT)
    report = mk.verify(quantized, full, inputs=SIGNED)
    assert "'y' comes through quantization" in str(report)
    assert [row.name for row in report.profile] == ["r", "rq", "rd", "s", "sq", "y"]
    assert all(row.error < 0.01 for row in report.profile)
    assert all(row.error < 0.01 for row in mk.verify(full, quantized, inputs=SIGNED).profile)


@pytest.mark.parametrize("options", [{}, {"atol": 0.05}])
def test_a_ruined_scale_is_blamed_and_not_a_dropped_relu(options):
    ruined, full = mk.parse(QUANTIZED % 0.001), mk.parse(FLOAT)
    assert failure(ruined, full, inputs=SIGNED, **options).first_divergence == "sq"
    assert failure(full, ruined, inputs=SIGNED, **options).first_divergence == "y"


def test_two_models_are_compared_on_onnxruntime(faulty_runtime):
    erf, tanh = mk.parse(CHAIN), mk.parse(CHAIN.replace("Erf", "Tanh"))
    assert mk.verify(erf, tanh, on="onnxruntime").largest_difference == 0
    report = failure(CHAIN.replace("Erf", "Exp"), tanh, on=mk.Onnxruntime())
    assert report.first_divergence == "b" and "looked for on modelkit's engine" in str(report)
    with pytest.raises(mk.BuildError, match="on is"):
        mk.verify(erf, tanh, on="engine")


def test_on_onnxruntime_the_engine_need_not_know_the_operators():
    text = """<ir_version: 8, opset_import: ["" : 17, "com.microsoft" : 1]>
    g (float[2,2] x) => (float[2,2] y) { y = com.microsoft.Inverse(x) }"""
    assert mk.verify(mk.parse(text), np.linalg.inv, on="onnxruntime").passed
    assert failure(text, mk.parse(text.replace("com.microsoft.Inverse", "Neg")), on="onnxruntime")


def test_a_constant_is_blamed_only_for_what_it_does():
    text = """g (float[9] x) => (float[9] y) {
        epsilon = Constant<value_float = %s>()  gain = Constant<value_float = %s>()
        safe = Add(x, epsilon)  y = Mul(safe, gain)
    }"""
    report = failure(text % (6e-8, 2.5), mk.parse(text % (1e-12, 2.0)))
    assert (report.first_divergence, report.amplifier) == ("gain", "y")


def test_levels_keep_their_scale_through_a_reshape():
    quantized = """g (float[4] x) => (float[4,1] y)
    <float s = {0.02}, int8 z = {0}, int64[2] to = {4, 1}> {
        q = QuantizeLinear(x, s, z)  n = Reshape(q, to)  t = Transpose<perm = [0, 1]>(n)
        y = DequantizeLinear(t, s, z)
    }"""
    full = """g (float[4] x) => (float[4,1] y) <int64[2] to = {4, 1}> {
        n = Reshape(x, to)  y = Transpose<perm = [0, 1]>(n)
    }"""
    rows = mk.verify(mk.parse(quantized), mk.parse(full)).profile
    assert "n" in [row.name for row in rows] and all(row.error < 0.02 for row in rows)


@pytest.mark.parametrize("suffix", ["_quantized", "q"])
def test_a_fault_is_found_among_quantized_operators_of_any_name(suffix):
    ours = """<ir_version: 8, opset_import: ["" : 17, "com.microsoft" : 1]>
    g (float[9] x) => (float[9] y) <float s = {0.03}, uint8 z = {128}> {
        x_ = QuantizeLinear(x, s, z)
        a_ = com.microsoft.QLinearMul(x_, s, z, x_, s, z, s, z)
        b_ = com.microsoft.QLinearLeakyRelu<alpha = 0.5>(a_, s, z, s, z)
        y_ = com.microsoft.QLinearSigmoid(b_, s, z, s, z)
        y = DequantizeLinear(y_, s, z)
    }"""
    ours = re.sub(r"\b(\w)_\b", rf"\1{suffix}", ours)
    theirs = mk.parse("""g (float[9] x) => (float[9] y) {
        a = Add(x, x)  b = LeakyRelu<alpha = 0.5>(a)  y = Sigmoid(b)
    }""")
    feeds = {"x": np.linspace(-1.5, 1.5, 9, dtype=np.float32)}
    assert failure(ours, theirs, inputs=feeds).first_divergence == f"a{suffix}"


def test_a_value_that_agrees_only_once_it_is_clipped_has_no_row():
    clipped = """g (float[4] x) => (float[4] y) <float nil = {0}> {
        low = Min(x, nil)  size = Abs(low)  y = Sqrt(size)
    }"""
    rows = mk.verify(mk.parse(QUANTIZED % 0.013), mk.parse(clipped), inputs=SIGNED).profile
    assert [row.name for row in rows] == ["rq", "rd", "s", "sq", "y"]
