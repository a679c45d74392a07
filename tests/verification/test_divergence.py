import threading
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import modelkit as mk
from tests.support.verifying import CHAIN, FUNCTION, LOOP, SQUEEZENET, failure

AMPLIFIED = """g (float[200] x) => (float[200] y) <float big = {1000000}, float one = {1}> {
    near = Tanh(x)
    large = Mul(near, big)
    fraction = Mod<fmod = 1>(large, one)
    y = Neg(fraction)
}"""


PLACES = [
    pytest.param(CHAIN, "b", (), id="graph"),
    pytest.param(LOOP, "bent", ("body of Loop node for 'last', trip 0",), id="loop"),
    pytest.param(FUNCTION, "bent", ("function Act, called by Act node for 'first'",), id="call"),
]


@pytest.mark.parametrize(("text", "name", "path"), PLACES)
def test_a_fault_is_found_against_another_model(text, name, path):
    report = failure(text.replace("Erf", "Tanh"), mk.parse(text))
    found = report.divergence
    assert report.first_divergence == name
    assert (found.path, found.operator, found.cause) == (path, "Tanh", "fault")
    assert "the other model has Erf here" in str(report)
    alone = mk.parse(report.reproducer.to_text())
    alone.check()
    assert alone.run()[name][found.mismatch.index] == found.mismatch.ours != found.mismatch.theirs


@pytest.mark.parametrize(("text", "name", "path"), PLACES)
def test_a_fault_is_found_against_a_runtime(text, name, path, faulty_runtime):
    report = failure(text)
    assert (report.first_divergence, report.divergence.path) == (name, path)
    assert report.divergence.cause == "fault" and not report.only_when_optimized
    assert [node.op_type for node in report.reproducer.proto.graph.node] == ["Erf"]
    assert failure(mk.parse(report.reproducer.to_text())).first_divergence == name


@pytest.mark.parametrize(
    ("old", "new", "name", "words"),
    [
        ("{1, 2, 3}", "{1, 5, 3}", "a", "the initializer 'w' differs"),
        ("0.1", "0.5", "c", "the attribute alpha differs"),
        ("Add(c, x)", "Add(c, a)", "y", "the other model's node reads c, x"),
    ],
)
def test_the_cause_of_a_fault_is_named(old, new, name, words):
    report = failure(CHAIN.replace(old, new), mk.parse(CHAIN))
    assert report.first_divergence == name and report.divergence.cause == "fault"
    assert words in str(report)


def test_a_fault_in_a_late_trip_is_found():
    text = LOOP.replace("bent = Erf(s)", "t = Cast<to = 1>(i) u = Min(t, cap) bent = Mul(s, u)")
    ours, theirs = (text.replace("{4}>", f"{{4}}, float cap = {{{cap}}}>") for cap in (2, 9))
    report = failure(ours, mk.parse(theirs))
    assert report.first_divergence == "u" and "trip 3" in report.divergence.path[0]


def test_values_match_by_name_whatever_the_order_and_the_other_names():
    ours = "g (float[3] x) => (float[3] y) { a = Neg(x) m = Abs(x) b = Tanh(m) y = Add(a, b) }"
    theirs = "g (float[3] x) => (float[3] z) { k = Abs(x) b = Erf(k) a = Neg(x) z = Add(a, b) }"
    assert failure(ours, mk.parse(theirs)).first_divergence == "b"
    inlined = mk.parse(FUNCTION).inline_functions()
    assert failure(FUNCTION.replace("Erf", "Tanh"), inlined).first_divergence == "first"


def test_an_unused_output_is_not_blamed(faulty_runtime):
    text = """<ir_version: 4, opset_import: ["" : 9]>
    g (float[9] x) => (float[9] y) { kept, mask = Dropout(x) y = Erf(kept) }"""
    assert failure(text).first_divergence == "y"


def test_drift_is_told_from_a_fault_against_a_runtime():
    report = failure(AMPLIFIED)
    assert (report.first_divergence, report.divergence.cause) == ("fraction", "drift")
    assert "by an error that grows most at 'fraction'" in str(report).splitlines()[0]
    assert mk.verify(report.divergence.reproducer).passed
    assert failure(report.reproducer).first_divergence == "fraction"


def test_drift_is_told_from_a_fault_against_a_model():
    nudged = AMPLIFIED.replace("{1000000}", "{1000001}")
    report = failure(nudged, mk.parse(AMPLIFIED))
    assert (report.first_divergence, report.divergence.cause) == ("fraction", "drift")
    assert "within tolerance, is 'large'" in str(report)
    assert failure(nudged.replace("Neg", "Exp"), mk.parse(AMPLIFIED)).first_divergence == "y"


def test_a_difference_that_only_optimizations_make():
    # onnxruntime rewrites 1 / x * z as z / x, which does not overflow.
    text = """g (float[1] x, float[1] z) => (float[1] y) <float one = {1}> {
        inverse = Div(one, x)
        product = Mul(inverse, z)
        y = Neg(product)
    }"""
    report = failure(text, inputs=[{"x": [1e-39], "z": [1e-39]}])
    assert report.only_when_optimized and "only with its optimizations on" in str(report)
    assert report.first_divergence == "product"
    assert [node.op_type for node in report.reproducer.proto.graph.node] == ["Div", "Mul"]
    assert failure(mk.parse(report.reproducer.to_text())).only_when_optimized


def test_a_reproducer_carries_sequences_and_captured_values():
    text = """g (seq(float[2]) s, float[2] x, bool flag) => (float[] y) {
        y = If(flag) <
            then_branch = a () => (float[] p) { p = ConcatFromSequence<axis = 0>(s) },
            else_branch = b () => (float[] q) { q = Neg(x) }
        >
    }"""
    theirs = mk.parse(text.replace("y = If(flag)", "not = Not(flag) y = If(not)"))
    report = failure(text, theirs)
    alone = mk.parse(report.reproducer.to_text())
    np.testing.assert_array_equal(alone.run()["y"], np.concatenate(report.inputs["s"]))


def test_the_search_holds_few_values_and_leaves_no_thread():
    def chain(last):
        nodes = "".join(f"v{i + 1} = Neg(v{i}) " for i in range(100))
        return mk.parse(f"g (float[50000] v0) => (float[50000] y) {{ {nodes} y = {last}(v100) }}")

    ours, theirs, before = chain("Tanh"), chain("Erf"), set(threading.enumerate())
    tracemalloc.start()
    try:
        assert failure(ours, theirs).first_divergence == "y"
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10e6  # Each model makes 20 MB of values.
    assert set(threading.enumerate()) <= before


def _reference_ignores_softmax_version():
    text = """<ir_version: 4, opset_import: ["" : 9]>
    g (float[1,2,1] x) => (float[1,2,1] y) { y = Softmax(x) }"""
    [y] = ReferenceEvaluator(mk.parse(text).proto).run(None, {"x": np.ones((1, 2, 1), np.float32)})
    return y.sum() != 1


@pytest.mark.skipif(
    not _reference_ignores_softmax_version(),
    reason=f"onnx.reference {onnx.__version__} runs Softmax-1 correctly",
)
def test_the_softmax_that_the_reference_gets_wrong():
    report = failure(mk.load(SQUEEZENET), "reference")
    assert (report.first_divergence, report.divergence.operator) == ("softmaxout_1", "Softmax")
    alone = mk.parse(report.reproducer.to_text())
    assert failure(alone, "reference").first_divergence == "softmaxout_1"
    assert mk.verify(alone).passed


@pytest.mark.download
def test_minilm(minilm_path):
    original = mk.load(minilm_path)
    ids = np.array([[101, 7592, 2088, 102]])
    given = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    assert mk.verify(original).passed and mk.verify(original, inputs=[given]).passed
    changed = original.proto
    node = [node for node in changed.graph.node if node.op_type == "Erf"][3]
    node.op_type = "Tanh"
    assert failure(changed, original).first_divergence == node.output[0]


@pytest.mark.parametrize(
    ("type", "x", "ours", "theirs"),
    [("int64", [1, 2**62], "0, 1", "0, 2"), ("float", [1, -2e5], "0, 0", "0, -1e5")],
)
def test_a_fault_is_found_among_large_numbers(type, x, ours, theirs):
    text = "g (T[2] x) => (T[2] y) <T[2] k = {%s}> { a = Add(x, k) y = Identity(a) }"
    text = text.replace("T", type)
    assert failure(text % ours, mk.parse(text % theirs), inputs={"x": x}).first_divergence == "a"


def test_an_output_of_another_type_is_its_makers_fault():
    ours = "g (float[3] x) => (double[3] y) { a = Neg(x) y = Cast<to = 11>(a) }"
    report = failure(ours, mk.parse("g (float[3] x) => (float[3] y) { y = Neg(x) }"))
    assert report.first_divergence == "y" and "the dtype differs" in report.divergence.detail


def test_of_two_faults_the_first_is_named():
    faulty = CHAIN.replace("Erf", "Tanh").replace("Add", "Sub")
    assert failure(faulty, mk.parse(CHAIN)).first_divergence == "b"


def test_a_fault_is_found_behind_a_value_too_small_for_atol():
    text = """g (float[9] x) => (float[9] y) <float k = {1000}> {
        bent = %s(x)  small = Div(bent, k)  y = Mul(small, k)
    }"""
    report = failure(text % "Sin", mk.parse(text % "Cos"), atol=0.01)
    assert (report.first_divergence, report.divergence.cause) == ("bent", "fault")
