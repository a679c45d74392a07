import pickle
import tracemalloc

import numpy as np
import pytest

import modelkit as mk
from modelkit.verification import profile as profiling
from tests.support.verifying import CHAIN, LOOP, failure, layers


def rounded(weights, bits):
    step = np.abs(weights).max() / 2 ** (bits - 1)
    return np.round(weights / step) * step


@pytest.mark.parametrize("against", ["onnxruntime", "reference", "model"])
def test_the_errors_are_those_that_numpy_gives(against, faulty_runtime):
    model, x = mk.parse(CHAIN), np.float32([[0.5, -0.25, 0.125]])
    other = mk.parse(CHAIN if against == "reference" else CHAIN.replace("Erf", "Tanh"))
    report = mk.verify(model, other if against == "model" else against, inputs={"x": x}, atol=1)
    assert [row.operator for row in report.profile] == ["Mul", "Erf", "LeakyRelu", "Add"]
    ours, theirs = (side.run({"x": x}, ["a", "b", "c", "y"]) for side in (model, other))
    for name, _, error, own_error in report.profile:
        exact = np.linalg.norm(ours[name] - theirs[name]) / np.linalg.norm(theirs[name])
        assert error == pytest.approx(exact, abs=1e-6)
        assert own_error == pytest.approx(exact if name == "b" else 0, abs=1e-6)
    assert against == "reference" or report.amplifier == "b"


def test_errors_build_up_across_segments(monkeypatch, faulty_runtime):
    whole = failure(CHAIN).profile
    monkeypatch.setattr(profiling, "SEGMENT_BYTES", 0)
    assert failure(CHAIN).profile == whole and whole[-1].error > 0.01


def test_a_node_that_cannot_run_alone_costs_only_its_row():
    text = """g (float[2] x) => (float[2] y) {
        a = Neg(x)  o = Optional(a)  b = OptionalGetElement(o)  y = Exp(b)
    }"""
    assert [row.name for row in mk.verify(mk.parse(text)).profile] == ["a", "b", "y"]


def test_the_coarsest_weights_come_first():
    report = failure(layers(lambda at, w: rounded(w, 4 if at == 3 else 10)), layers())
    assert max(report.profile, key=lambda row: row.own_error).name == "product3"
    assert report.amplifier == report.first_divergence == "product3"


def test_a_harmless_difference_is_not_blamed_for_a_large_one():
    text = """g (float[999] x) => (float[999] y) <float big = {1e6}, float one = {1}> {
        bent = LeakyRelu<alpha = %s>(x)
        large = Mul(bent, big)
        fraction = Mod<fmod = 1>(large, one)
        y = Neg(fraction)
    }"""
    feeds = {"x": np.linspace(-0.5, 3, 999, dtype=np.float32)}
    ours, theirs = (mk.parse(text % alpha) for alpha in (0.5, 0.5004))
    assert failure(ours.extract("x", "bent"), theirs.extract("x", "bent"), inputs=feeds)
    report = failure(ours, theirs, inputs=feeds)
    assert (report.amplifier, report.divergence.cause) == ("fraction", "drift")


def test_an_error_that_dies_out_is_not_the_amplifier():
    text = """g (float[9] x) => (float[9] y) <float zero = {0}> {
        lost = %s(x)  none = Mul(lost, zero)  kept = LeakyRelu<alpha = %s>(x)  y = Add(none, kept)
    }"""
    report = failure(text % ("Exp", 0.1), mk.parse(text % ("Sin", 0.11)))
    assert report.first_divergence == report.amplifier == "kept"


def test_there_is_no_amplifier_without_an_error():
    model = mk.parse(LOOP)
    report = mk.verify(model, model)
    assert report.amplifier is None and [row.name for row in report.profile] == ["last", "y"]
    against_function = mk.verify(model, lambda x: model.run({"x": x}))
    assert against_function.profile == [] and against_function.amplifier is None


def test_the_profile_holds_few_values(monkeypatch):
    monkeypatch.setattr(profiling, "SEGMENT_BYTES", 2**20)
    nodes = "".join(f"v{i + 1} = Neg(v{i}) " for i in range(100))
    model = mk.parse(f"g (float[50000] v0) => (float[50000] v100) {{ {nodes} }}")
    report = mk.verify(model, trials=1)
    tracemalloc.start()
    try:
        assert len(report.profile) == 100
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10e6  # Each side makes 20 MB of values.


def test_a_report_can_be_pickled():
    report = failure(CHAIN.replace("Erf", "Tanh"), mk.parse(CHAIN))
    rows = report.profile
    copy = pickle.loads(pickle.dumps(report))
    assert (copy.profile, str(copy)) == (rows, str(report))


@pytest.mark.download
def test_minilm_with_one_coarse_weight(minilm_path):
    from onnx import numpy_helper

    original = mk.load(minilm_path)
    proto = original.proto
    matrices = [t for t in proto.graph.initializer if len(t.dims) == 2 and t.data_type == t.FLOAT]
    for tensor in matrices:
        weights = rounded(numpy_helper.to_array(tensor), 4 if tensor is matrices[20] else 12)
        tensor.CopyFrom(numpy_helper.from_array(weights, tensor.name))
    [reader] = [node for node in proto.graph.node if matrices[20].name in node.input]
    report = failure(proto, original)
    worst = max(report.profile, key=lambda row: row.own_error)
    assert worst.name == report.first_divergence == reader.output[0]


def test_a_mean_near_zero_is_not_the_amplifier():
    text = """g (float[4] x) => (float[4] y)
    <float[4] v = {%s, 1, 1, 1}, float[4] w = {1, 1, 1, %s}> {
        first = Mul(x, v)  scaled = Mul(first, w)  mean = ReduceMean(scaled)  y = Sub(scaled, mean)
    }"""
    ours, theirs = mk.parse(text % (1.01, 1.02)), mk.parse(text % (1, 1))
    report = failure(ours, theirs, inputs={"x": [1, -1, -1, 1.001]})
    assert max(report.profile, key=lambda row: row.error).name == "mean"
    assert report.amplifier == "scaled"


def test_an_error_that_is_diluted_for_good_is_not_the_amplifier():
    text = """g (float[9] x) => (float[9] y) <float small = {0.002}, float one = {1}> {
        lost = %s(x)  little = Mul(lost, small)  faint = Add(little, one)
        kept = LeakyRelu<alpha = %s>(x)  y = Mul(faint, kept)
    }"""
    feeds = {"x": np.linspace(-1, 1, 9, dtype=np.float32)}
    assert (
        failure(text % ("Exp", 0.1), mk.parse(text % ("Sin", 0.4)), inputs=feeds).amplifier
        == "kept"
    )


def test_a_zero_point_does_not_hide_an_error():
    text = """g (float[9] x) => (float[9] y) <float s = {0.02}, uint8 z = {128}> {
        bent = %s(x)  q = QuantizeLinear(bent, s, z)  y = DequantizeLinear(q, s, z)
    }"""
    report = failure(text % "Tanh", mk.parse(text % "Softsign"))
    assert report.profile[1].error == pytest.approx(report.profile[2].error)
    assert report.amplifier == "bent"


def test_a_mean_near_zero_adds_only_what_its_reader_shows():
    text = """g (float[4] x) => (float[4] y) <float[4] w = {%s, 1, 1, 1}> {
        scaled = Mul(x, w)  mean = ReduceMean(scaled)  y = Add(scaled, mean)
    }"""
    report = failure(text % 1.01, mk.parse(text % 1), inputs={"x": [1, -1, -1, 1.001]})
    assert report.amplifier == "scaled"
