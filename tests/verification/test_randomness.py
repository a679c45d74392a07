import numpy as np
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
    assert report.random_outputs == ["y"] and report.compared == 27


def test_a_random_shape_is_not_compared():
    text = "g (float[50] x) => (int64[1,?] y, float[50] x) { b = Bernoulli(x) y = NonZero(b) }"
    report = mk.verify(mk.parse(text), lambda x: (np.int64([[1]]), x), ranges={"x": (0.4, 0.6)})
    assert "type and rank only" in str(report)


DRAWS = {
    "normal": "n = RandomNormalLike(x) r = Add(x, n)",
    "uniform": "n = RandomUniform<shape = [9]>() r = Add(x, n)",
    "dropout": "r = Dropout(x, half, yes)",
    "bernoulli": "p = Sigmoid(x) b = Bernoulli(p) r = Mul(x, b)",
}


def drawing(draw, last="Erf"):
    head = "g (float[9] x) => (float[9] y) <float half = {0.5}, bool yes = {1}>"
    return mk.parse(f"{head} {{ {DRAWS.get(draw, draw)} y = {last}(r) }}")


@pytest.mark.parametrize("draw", DRAWS)
def test_two_models_get_the_same_draws(draw):
    assert mk.verify(drawing(draw), drawing(draw).rename({"r": "q"})).compared == 27
    assert failure(drawing(draw, "Tanh"), drawing(draw, "Exp")).first_divergence == "y"


@pytest.mark.parametrize("draw", DRAWS)
def test_a_runtime_gets_the_same_draws(draw, faulty_runtime):
    assert mk.verify(drawing(draw, "Exp"), trials=1).compared >= 9
    assert failure(drawing(draw)).first_divergence == "y"


def test_what_decides_a_draw_is_compared(faulty_runtime):
    wide = drawing(DRAWS["normal"].replace("Like", "Like<scale = 2.0>"))
    assert "the attribute scale differs" in str(failure(wide, drawing("normal")))
    odds = drawing("a = Abs(x) p = Erf(a) r = Bernoulli(p)", "Neg")
    assert failure(odds).first_divergence == "p"


def test_comparing_only_shapes_is_not_a_pass():
    assert "Nothing was compared: every output is random" in str(failure(drawing("normal"), np.exp))
    assert "Nothing was compared" in str(failure(drawing("normal"), drawing("uniform")))


@pytest.mark.parametrize(
    ("ratio", "training", "random"), [(0.5, 1, ["y"]), (0.5, 0, []), (0, 1, [])]
)
def test_dropout_is_random_only_when_it_drops(ratio, training, random):
    text = f"""g (float[9] x) => (float[9] y) <float r = {{{ratio}}}, bool t = {{{training}}}> {{
        y = Dropout(x, r, t)
    }}"""
    assert mk.verify(mk.parse(text)).random_outputs == random
