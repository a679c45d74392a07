import numpy as np
import pytest

import modelkit as mk
from tests.support.verifying import failure

SCALED = "g (float[50] x) => (float[50] y) <float s = {%s}> { y = Mul(x, s) }"
HEAD = '<ir_version: 8, opset_import: ["" : 17]>\n'
ROUNDED = """g (float[4] x) => (%s[4] %s) <float c = {%s}, float s = {1}, uint8 z = {0}> {
    moved = Add(x, c)
    q = QuantizeLinear(moved, s, z)
    y = DequantizeLinear(q, s, z)
}"""


def test_zeros_do_not_pass_for_small_probabilities():
    text = "g (float16[2,4000] x) => (float16[2,4000] y) { y = Softmax(x) }"
    assert failure(text, np.zeros_like, ranges={"x": (-2, 2)}).mismatches
    assert mk.verify(mk.parse(text), trials=1).passed


@pytest.mark.parametrize("size", [1e-30, 1e-8, 1, 1e30])
def test_the_tolerance_follows_the_magnitude(size):
    model = mk.parse(SCALED % size)
    assert mk.verify(model, lambda x: x * np.float32(size * 1.00001)).passed
    assert failure(model, lambda x: x * np.float32(size * 1.001)).mismatches
    assert failure(model, mk.parse(SCALED % (size * 1.001))).divergence.cause == "fault"


def test_many_small_errors_count_beside_one_large_element():
    feeds = {"x": np.float16([1] + [0.003] * 999)}
    text = "g (float16[1000] x) => (float16[1000] y) { y = Identity(x) }"
    assert "as a whole" in str(failure(text, lambda x: x * (x == 1), inputs=[feeds]))


def test_what_is_left_when_terms_cancel_is_noise():
    text = """g (float[9,9] x) => (float y) {
        mean = ReduceMean(x)
        centred = Sub(x, mean)
        y = ReduceMean<keepdims = 0>(centred)
    }"""
    assert "noise of rounding" in str(mk.verify(mk.parse(text), lambda x: np.float32(0)))
    assert failure(text, lambda x: np.float32(5e-6)).mismatches


def test_a_saturated_sigmoid_is_as_exact_as_runtimes_make_it():
    model = mk.parse("g (float[1] x) => (float[1] y) { y = Sigmoid(x) }")
    assert mk.verify(model, ranges={"x": (-19, -12)}).passed


@pytest.mark.parametrize(
    "inner",
    [
        "h = Cast<to = 10>(x) t = Tanh(h) y = Cast<to = 1>(t)",
        """y = If(yes) <
            then_branch = a () => (float[50] p) {
                h = Cast<to = 10>(x) t = Tanh(h) p = Cast<to = 1>(t)
            },
            else_branch = b () => (float[50] q) { q = Neg(x) }
        >""",
    ],
    ids=["graph", "branch"],
)
def test_the_narrowest_type_on_the_way_sets_the_tolerance(inner):
    head = "g (float[50] x) => (float[50] y, float[50] z) <bool yes = {1}>"
    model = mk.parse(f"{head} {{ {inner} z = Tanh(x) }}")
    assert "'y' comes through float16" in str(mk.verify(model, lambda x: [np.tanh(x)] * 2))
    wrong = failure(model, lambda x: (np.tanh(x) * 1.05, np.tanh(x) * 1.001))
    assert [mismatch.name for mismatch in wrong.mismatches] == ["y", "z"]
    assert failure(model, lambda x: [np.tanh(x)] * 2, rtol=1e-5, atol=1e-6).mismatches


def test_weights_that_are_only_stored_narrow_loosen_nothing():
    text = """g (float[2] x) => (float[2] y) <int8[2] q = {3, 5}, float s = {0.5}> {
        w = DequantizeLinear(q, s)
        y = Mul(x, w)
    }"""
    assert failure(text, mk.parse(text.replace("0.5", "0.505"))).first_divergence == "w"


def test_one_step_at_a_rounding_boundary_is_said_to_be_that():
    below, above = (mk.parse(ROUNDED % ("float", "y", c)) for c in (0.499999, 0.500001))
    report = failure(below, above, inputs={"x": [1, 2.2, 3.2, 4.2]})
    assert (report.first_divergence, report.divergence.cause) == ("q", "rounding")
    assert "one quantization step" in report.mismatches[0].message
    beside_large = mk.verify(below, above, inputs={"x": [1, 2.2, 3.2, 99.2]})
    assert "from a rounding step at 'q'" in str(beside_large)
    levels = failure(
        ROUNDED % ("uint8", "q", 0), lambda x: np.uint8(x + 0.6), inputs={"x": [1.45] * 4}
    )
    assert "one quantization step" not in str(levels)


def test_a_small_fault_does_not_hide_behind_quantization():
    sound, faulty = (mk.parse(ROUNDED % ("float", "y", c)) for c in (0, 1))
    report = failure(faulty, sound, inputs={"x": [1, 2, 3, 200]})
    assert (report.first_divergence, report.divergence.cause) == ("moved", "fault")


def test_saturation_is_avoided_or_named():
    product = "(int32[1,1] y) <int8[2,1] b = {127, 127}> { y = MatMulInteger(a, b) %s }"
    feeds = {"a": np.full((1, 2), 255, np.uint8)}
    assert mk.verify(mk.parse(f"{HEAD}g (uint8[1,2] a) => {product % ''}"), inputs=feeds).passed
    fed = mk.parse(f"{HEAD}g (uint8[1,2] a, int8[2,1] b) => {product % ''}")
    try:
        assert mk.verify(fed, inputs=feeds).largest_difference == 0  # This processor has VNNI.
    except mk.VerificationError as error:
        assert error.report.divergence.cause == "saturation"


def test_avoiding_saturation_does_not_refuse_shared_weights():
    text = """g (uint8[1,2] a, uint8[1,2] c) => (int32[1,1] y, int32[1,1] z)
    <int8[2,1] b = {1, 2}> { y = MatMulInteger(a, b) z = MatMulInteger(c, b) }"""
    assert mk.verify(mk.parse(HEAD + text)).passed
