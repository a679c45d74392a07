"""How far the search for a rule's matches goes, and what it says."""

import functools
import operator

import numpy as np
import pytest

import modelkit as mk
from tests.support.rewriting import operators, parse

X = mk.float32["N"]
GELU = mk.Rule(lambda x: x * 0.5 * (1 + (x / 2**0.5).Erf()), lambda x: x.Gelu(), name="gelu")


def total(*terms):
    return functools.reduce(operator.add, terms)


def assert_gives_up(rule, model, limit):
    said = rule.explain(model, "output")
    assert f"gave up at {model.proto.graph.node[-1].op_type} node for 'output'" in said
    assert limit in said
    assert "gave up" in rule.explain(model)
    with pytest.raises(mk.BuildError, match=f"rule {rule.name} gave up at .* node for .*{limit}"):
        mk.rewrite(model, rule)


def test_too_many_orders_of_a_sum_are_reported():
    def nine(a, b, c, d, e, f, g, h, i):
        return total(a, b, c, d, e, f, g, h, i)

    rule = mk.Rule(nine, mk.op.Sum, where=lambda *terms: False)
    assert_gives_up(rule, mk.trace(total, *[X] * 9), "limit of 50,000 steps")


def test_too_many_guesses_at_keywords_are_reported():
    def sums(x, *, a, b, c, d):
        return np.cumsum(np.cumsum(np.cumsum(np.cumsum(x, a), b), c), d).Add(1).Mul(3).Div(7)

    rule = mk.Rule(sums, sums, where=lambda x, **axes: False)
    model = mk.trace(lambda x: sums(x, a=2, b=3, c=4, d=5), mk.float32[(2,) * 6])
    assert_gives_up(rule, model, "limit of 256 guesses")


def chain(length):
    return lambda x: functools.reduce(lambda value, _: value.Relu(), range(length), x)


def test_a_long_pattern_matches_and_a_longer_one_is_refused():
    rule = mk.Rule(chain(100), lambda x: x.Relu())
    assert operators(mk.rewrite(mk.trace(chain(100), X), rule)) == "Relu"
    rule = mk.Rule(chain(1200), lambda x: x.Relu(), name="long")
    model = mk.trace(chain(1200), X)
    assert "too long" in rule.explain(model, "output")
    with pytest.raises(mk.BuildError, match=r"rule long gave up at Relu node .* too long"):
        mk.rewrite(model, rule)


def test_another_order_is_tried_where_the_replacement_cannot_be_built():
    model = parse("""(float[3] x) => (float[3] y) <float low = {0}, float high = {1}> {
      t = Min(high, x) y = Max(low, t) }""")
    rule, counts = mk.Rule(lambda x, a, b: x.Min(b).Max(a), lambda x, a, b: x.Clip(a, b)), {}
    assert operators(mk.rewrite(model, rule, counts=counts)) == "Clip"
    assert counts == {rule: 1}


def test_another_order_is_tried_where_the_check_fails():
    rule = mk.Rule(lambda two, x: two * x, lambda two, x: x + x)
    for product in (lambda x: x * 2, lambda x: 2 * x):
        assert operators(mk.rewrite(mk.trace(product, X), rule)) == "Add"


def test_the_first_error_is_raised_when_no_order_serves():
    tried = []

    def refuse(*terms):
        tried.append(terms)
        raise mk.BuildError(f"attempt {len(tried)} failed")

    rule = mk.Rule(lambda a, b, c, d, e, f: total(a, b, c, d, e, f), refuse)
    with pytest.raises(mk.BuildError, match="attempt 1 failed"):
        mk.rewrite(mk.trace(total, *[X] * 6), rule)
    assert len(tried) == 120


@pytest.mark.parametrize(
    "spellings",
    [(lambda v: 1 / v, lambda v: v.Reciprocal()), (lambda v: v * v, lambda v: v.Pow(2))],
    ids=["reciprocal", "square"],
)
@pytest.mark.parametrize("outer", [lambda v: v, lambda v: v.Tanh()], ids=["last", "inner"])
def test_either_spelling_matches_the_other(spellings, outer):
    for ours, theirs in (spellings, spellings[::-1]):
        rule = mk.Rule(composed(ours, outer), lambda x: x.Abs(), exact=False)
        model = mk.trace(composed(theirs, outer), X)
        assert operators(mk.rewrite(model, rule)) == "Abs"
        assert operators(mk.rewrite(mk.simplify(model), rule)) == "Abs"


def composed(middle, outer):
    return lambda x: outer(middle(x.Exp()))


@pytest.mark.parametrize(
    ("pattern", "other"),
    [
        (lambda x: x.Reciprocal(), lambda x: 2 / x),
        (lambda x: x.Reciprocal(), lambda x: np.ones((1, 1), np.float32) / x),
        (lambda x: 2 / x, lambda x: x.Reciprocal()),
        (lambda x: x * x, lambda x: x.Pow(3)),
        (lambda x: x.Pow(2), lambda x: x * x.Exp()),
    ],
)
def test_what_only_looks_like_another_spelling_does_not_match(pattern, other):
    model = mk.trace(other, X)
    rule = mk.Rule(pattern, lambda x: x.Abs(), exact=False)
    assert operators(mk.rewrite(model, rule)) == operators(model)


def test_without_a_node_the_matches_and_the_nearest_misses_are_explained():
    def layers(x):
        for root in (2**0.5, 1.5, 2**0.5):
            x = x * 0.5 * (1 + (x / root).Erf())
        return ((x * 3 * 4).Exp() * 5).Exp() * 6

    first, nearest, *others = GELU.explain(mk.trace(layers, X)).splitlines()
    assert first.startswith("The rule gelu matches at Mul node") and first.count("Mul node") == 2
    assert nearest.endswith("is 1.5, not 1.4142135.")
    assert len(others) == 2


def test_many_matches_are_counted():
    rule = mk.Rule(lambda x: x.Relu(), lambda x: x.Relu())
    assert rule.explain(mk.trace(chain(10), X)).endswith(" and 7 more.")


def test_a_model_without_the_last_operator_is_explained():
    said = GELU.explain(mk.trace(lambda x: x.Relu(), X))
    assert said == "The rule gelu does not match: the model has no Mul node."
    rule = mk.Rule(lambda x: x.Gelu(), lambda x: x)
    assert "opset" in rule.explain(mk.trace(lambda x: x.Relu(), X, opset=13))
