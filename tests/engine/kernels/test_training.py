import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelkit.errors import RunError
from tests.support.engine import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    ints,
    run_op,
    sample,
)

TRAINING = "ai.onnx.preview.training"


@given(
    st.sampled_from(["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"]),
    st.lists(st.integers(2, 4), min_size=2, max_size=4),
    st.sampled_from(["none", "sum", "mean"]),
    st.sampled_from([None, -100, 1]),
    st.booleans(),
)
def test_losses_match_onnxruntime(op_type, shape, reduction, ignored, weighted):
    target = sample([shape[0], *shape[2:]], np.int64) % shape[1]
    target.flat[:2] = 0, ignored or 1
    inputs = [sample(shape), target] + [abs(sample(shape[1:2]))] * weighted
    options = {"reduction": reduction, "ignore_index": ignored, "atol": 1e-4}
    assert_matches_onnxruntime(op_type, 13, inputs, outputs=1 + ("Soft" in op_type), **options)


def test_an_ignored_infinity_does_not_count():
    x = floats([-np.inf, 0], [-2, -1])
    assert run_op("NegativeLogLikelihoodLoss", 12, [x, ints(0, 1)], ignore_index=0)[0] == 1


@pytest.mark.parametrize("label", [-1, 2])
def test_a_class_out_of_range(label):
    with pytest.raises(RunError, match=f"class {label} is out of range for 2 classes"):
        run_op("SoftmaxCrossEntropyLoss", 13, [sample([1, 2]), ints(label)])


def test_adam_corrects_its_bias_and_decays_afterwards():
    """From zero moments, the first corrected step has the length of the learning rate."""
    inputs = [np.array(0.5), np.array(1), floats(3, 3), floats(7, -0.5), floats(0, 0), floats(0, 0)]
    options = {"epsilon": 0.0, "norm_coefficient_post": 0.5, "alpha": 0.5, "beta": 0.75}
    ours = run_op("Adam", 1, inputs, domain=TRAINING, outputs=3, **options)
    assert_same(ours, [floats(1.25, 1.75), floats(3.5, -0.25), floats(12.25, 0.0625)])


def test_adagrad_decays_its_rate():
    inputs = [np.array(3.0), np.array(2), floats(1), floats(3), floats(16)]
    ours = run_op("Adagrad", 1, inputs, domain=TRAINING, outputs=2, decay_factor=1.0, epsilon=0.0)
    assert_same(ours, [floats(0.4), floats(25)])


@pytest.mark.parametrize(
    ("mode", "count", "expected"),
    [("standard", 0, [-4, 5]), ("standard", 1, [-1, 2]), ("nesterov", 1, [-4, 2])],
)
def test_momentum(mode, count, expected):
    inputs = [np.array(1.0), np.array(count), floats(1), floats(4), floats(2)]
    options = {"alpha": 0.5, "beta": 0.25, "norm_coefficient": 0.0, "mode": mode}
    ours = run_op("Momentum", 1, inputs, domain=TRAINING, outputs=2, **options)
    assert_same(ours, list(map(floats, expected)))
