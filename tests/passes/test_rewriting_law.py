"""Simplifying or rewriting a generated model keeps its interface and its results."""

import numpy as np
import onnx
import pytest

import modelkit as mk
from tests.support.generated import assert_same_results, generate, seeds
from tests.support.rewriting import generate_redundant


def with_special_values(feeds, seed):
    random = np.random.default_rng(seed)

    def special(data):
        if getattr(data, "dtype", None) != np.float32:
            return data
        values = random.choice([np.nan, np.inf, -np.inf, -0.0, 0.0], data.shape)
        return np.where(random.random(data.shape) < 0.3, values, data).astype(np.float32)

    return {name: special(data) for name, data in feeds.items()}


def passes_onnx(model):
    try:
        onnx.checker.check_model(model.proto, full_check=True)
    except onnx.shape_inference.InferenceError:  # It refuses some empty tensors that run.
        return False
    return True


def assert_law(model, all_feeds, seed):
    small = mk.simplify(model)
    assert passes_onnx(small) or not passes_onnx(model)
    assert (small.inputs, small.outputs) == (model.inputs, model.outputs)
    assert mk.simplify(small).to_bytes() == small.to_bytes()
    before, after = mk.Session(model), mk.Session(small)
    for feeds in (*all_feeds, with_special_values(all_feeds[0], seed)):
        try:
            expected = before.run(None, feeds)
        except mk.RunError:
            assert feeds is not all_feeds[0]
            continue
        assert_same_results(after.run(None, feeds), expected, seed)
    return small


@pytest.mark.parametrize("seed", seeds(15))
def test_a_generated_model(seed):
    case = generate(seed, steps=8)
    assert_law(mk.Model(case.proto), case.feeds, seed)


@pytest.mark.parametrize("seed", seeds(20))
def test_a_run_of_nodes_that_invite_merging(seed):
    assert_law(*generate_redundant(seed), seed)


TRUE_RULES = [
    mk.Rule(lambda a, b: a.Add(b), lambda a, b: b.Sub(a.Neg())),
    mk.Rule(lambda a, b: a.Mul(b), lambda a, b: b.Mul(a)),
    mk.Rule(lambda x: x.Neg(), lambda x: x.Mul(-1)),
    mk.Rule(lambda x: x.Identity(), lambda x: x),
    mk.Rule(lambda x, s: x.Reshape(s), lambda x, s: x.Identity().Reshape(s)),
    mk.Rule(
        lambda x, i, *, axis: x.Gather(i, axis=axis), lambda x, i, axis: x.Gather(i, axis=axis)
    ),
]


@pytest.mark.parametrize("seed", seeds(6))
def test_true_rules_pass_their_checks_and_keep_the_results(seed):
    case = generate(seed)
    model = mk.Model(case.proto)
    result = mk.rewrite(model, TRUE_RULES)
    assert passes_onnx(result)
    assert (result.inputs, result.outputs) == (model.inputs, model.outputs)
    for feeds in case.feeds:
        assert_same_results(*(mk.Session(each).run(None, feeds) for each in (result, model)), seed)
