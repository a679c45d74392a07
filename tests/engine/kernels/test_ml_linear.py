from functools import partial
from statistics import NormalDist

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelkit.errors import RunError
from tests.support.engine import assert_matches_onnxruntime, assert_same, floats, run_op, sample

compare = partial(assert_matches_onnxruntime, domain="ai.onnx.ml", rtol=1e-4, atol=1e-4)
run = partial(run_op, domain="ai.onnx.ml")

KERNELS = st.sampled_from(["LINEAR", "POLY", "RBF", "SIGMOID"])
SEEDS = st.integers(0, 999)


def numbers(count, seed):
    return (sample([count], seed=seed) / 4).tolist()


@pytest.mark.parametrize("dtype", "fdqi")
@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
def test_linear_models_match_onnxruntime(dtype, transform):
    options = {"coefficients": numbers(12, 1), "intercepts": numbers(3, 2)}
    options["post_transform"] = transform
    x = sample([5, 4], dtype)
    compare("LinearClassifier", 1, [x], outputs=2, classlabels_strings=[*"abc"], **options)
    compare("LinearRegressor", 1, [x.astype(np.float32)], targets=3, **options)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
def test_one_score_for_two_classes(transform):
    options = {"coefficients": numbers(4, 1), "intercepts": [0.1], "post_transform": transform}
    compare("LinearClassifier", 1, [sample([5, 4])], outputs=2, classlabels_ints=[7, 5], **options)


@pytest.mark.parametrize(
    ("transform", "x", "expected"),
    [
        ("PROBIT", [0.1, 0.5, 1], [NormalDist().inv_cdf(0.1), 0, np.inf]),
        ("SOFTMAX_ZERO", [0, -900, -900], [0, 0.5, 0.5]),
        ("SOFTMAX_ZERO", [0, 0], [0, 0]),
        ("LOGISTIC", [0], [0.5]),
    ],
)
def test_post_transforms(transform, x, expected):
    options = {"coefficients": np.eye(len(x)).ravel().tolist(), "targets": len(x)}
    ours = run("LinearRegressor", 1, [floats(*x)], post_transform=transform, **options)
    assert_same(ours, [floats(expected)])


@given(st.lists(st.integers(1, 3), min_size=2, max_size=5), KERNELS, st.booleans(), SEEDS)
def test_svm_classifier_matches_onnxruntime(counts, kernel, has_probabilities, seed):
    classes, vectors = len(counts), sum(counts)
    pairs = classes * (classes - 1) // 2
    compare(
        "SVMClassifier",
        1,
        [sample([6, 3], seed=seed) / 4],
        outputs=2,
        classlabels_ints=list(range(10, 10 + classes)),
        vectors_per_class=counts,
        support_vectors=numbers(3 * vectors, seed + 1),
        coefficients=numbers((classes - 1) * vectors, seed + 2),
        rho=numbers(pairs, seed + 3),
        kernel_type=kernel,
        kernel_params=[0.3, 0.5, 3],
        prob_a=numbers(pairs, seed + 4) if has_probabilities else None,
        prob_b=numbers(pairs, seed + 5) if has_probabilities else None,
    )


def test_svm_classifier_without_vectors_is_linear():
    options = {"coefficients": numbers(12, 1), "rho": [0.5], "kernel_params": [0.0] * 3}
    compare("SVMClassifier", 1, [sample([5, 4])], outputs=2, classlabels_ints=[4, 5, 6], **options)


@given(st.integers(0, 4), KERNELS, st.booleans(), SEEDS)
def test_svm_regressor_matches_onnxruntime(vectors, kernel, one_class, seed):
    compare(
        "SVMRegressor",
        1,
        [sample([6, 3], seed=seed) / 4],
        n_supports=vectors,
        support_vectors=numbers(3 * vectors, seed + 1) or None,
        coefficients=numbers(vectors or 3, seed + 2),
        rho=[0.1],
        kernel_type=kernel,
        kernel_params=[0.3, 0.5, 2],
        one_class=one_class,
    )


def test_rbf_far_from_the_origin():
    options = {"n_supports": 1, "support_vectors": [2.0**40, 0], "coefficients": [1.0]}
    options |= {"kernel_type": "RBF", "kernel_params": [1.0, 0, 0]}
    ours = run("SVMRegressor", 1, [floats([2**40, 1], [np.inf, 0])], **options)
    assert_same(ours, [floats([np.exp(-1)], [0])])


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"coefficients": [1.0] * 3}, "must have 3 columns, not 2"),
        ({"coefficients": [1.0] * 3, "targets": 2}, "do not make 2 rows"),
        ({"coefficients": [1.0] * 2, "post_transform": "TANH"}, "cannot be .TANH"),
    ],
)
def test_bad_input(attributes, message):
    with pytest.raises(RunError, match=message):
        run("LinearRegressor", 1, [floats([1, 2])], **attributes)
