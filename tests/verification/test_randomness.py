import pytest

import modelkit as mk
from tests.support.verifying import FUNCTION, LOOP, failure

NOISY = """g (float[N,3] x) => (float[N,3] noisy, float[N,3] plain, int64[2] shape) {
    noise = RandomNormalLike(x)
    noisy = Add(x, noise)
    plain = Erf(x)
    shape = Shape(noisy)
}"""


def test_random_outputs_are_compared_by_type_and_shape():
    report = mk.verify(mk.parse(NOISY))
    assert report.random_outputs == ["noisy"]
    assert "'noisy' depends on a random operator, so it was compared by type and shape" in str(
        report
    )
    assert "shape differs" in str(failure(NOISY, lambda x: (x[:0], x.Erf(), x.Shape())))


def test_the_other_outputs_are_still_compared():
    assert failure(NOISY, mk.parse(NOISY.replace("Erf", "Tanh"))).first_divergence == "plain"


@pytest.mark.parametrize("text", [LOOP, FUNCTION], ids=["loop", "function"])
def test_randomness_is_followed_out_of_bodies(text):
    report = mk.verify(mk.parse(text.replace("Erf", "RandomUniformLike")))
    assert report.random_outputs == ["y"] and "by type and shape only" in str(report)


def test_a_random_shape_is_not_compared():
    text = "g (float[50] x) => (int64[1,?] y) { b = Bernoulli(x) y = NonZero(b) }"
    assert "type and rank only" in str(mk.verify(mk.parse(text), ranges={"x": (0.4, 0.6)}))


@pytest.mark.parametrize(
    ("ratio", "training", "random"), [(0.5, 1, ["y"]), (0.5, 0, []), (0, 1, [])]
)
def test_dropout_is_random_only_when_it_drops(ratio, training, random):
    text = f"""g (float[9] x) => (float[9] y) <float r = {{{ratio}}}, bool t = {{{training}}}> {{
        y = Dropout(x, r, t)
    }}"""
    assert mk.verify(mk.parse(text)).random_outputs == random
