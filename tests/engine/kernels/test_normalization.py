import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelkit.errors import RunError
from modelkit.protos.versions import NEWEST_OPSETS
from tests.support.engine import assert_matches_onnxruntime, assert_same, floats, run_op, sample
from tests.support.windows import quick

EPSILONS = st.sampled_from([None, 1e-3, 0.5])
TOLERANCE = {"rtol": 1e-3, "atol": 1e-3}


def shapes(low, high):
    return st.lists(st.integers(2, 4), min_size=low, max_size=high).map(tuple)


def statistics(shape, dtype=np.float32):
    """Scale, bias, mean and variance."""
    return [*[sample(shape, dtype, seed) for seed in (1, 2, 3)], abs(sample(shape, dtype, 4))]


@quick
@given(
    shapes(2, 5), st.sampled_from([7, 9, 14, 15]), st.sampled_from("fd"), EPSILONS, st.booleans()
)
def test_batch_normalization_matches_onnxruntime(shape, opset, dtype, epsilon, unusual):
    options, per = {}, shape[1:2]
    if unusual and opset == 7:
        options, per = {"spatial": 0}, shape[1:]
    if unusual and opset >= 14:
        options = {"training_mode": 1, "momentum": 0.75, "outputs": 3}
    inputs = [sample(shape, dtype), *statistics(per, dtype)]
    assert_matches_onnxruntime(
        "BatchNormalization", opset, inputs, epsilon=epsilon, **options, **TOLERANCE
    )


@quick
@given(shapes(3, 5), st.sampled_from([7, 22]), EPSILONS)
def test_instance_normalization_matches_onnxruntime(shape, opset, epsilon):
    inputs = [sample(shape), *statistics(shape[1])[:2]]
    assert_matches_onnxruntime("InstanceNormalization", opset, inputs, epsilon=epsilon, **TOLERANCE)


@quick
@given(shapes(3, 4), st.integers(1, 3), EPSILONS)
def test_group_normalization_matches_onnxruntime(shape, groups, epsilon):
    x = sample((shape[0], shape[1] * groups, *shape[2:]))
    inputs, options = [x, *statistics(x.shape[1])[:2]], {"num_groups": groups, "epsilon": epsilon}
    assert_matches_onnxruntime("GroupNormalization", 21, inputs, **options, **TOLERANCE)


@quick
@given(shapes(1, 4), st.sampled_from("efd"), EPSILONS, st.booleans(), st.data())
def test_layer_and_rms_normalization_match_onnxruntime(shape, dtype, epsilon, biased, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    x, (scale, bias, *_) = sample(shape, dtype), statistics(shape[axis:], dtype)
    options = {"axis": axis, "epsilon": epsilon, "rtol": 2e-3, "atol": 2e-3}
    inputs = [x, scale, bias if biased else None]
    assert_matches_onnxruntime("LayerNormalization", 17, inputs, outputs=3, **options)
    assert_matches_onnxruntime("RMSNormalization", 23, [x, scale], **options)


@quick
@given(shapes(1, 4), st.integers(1, 2), st.sampled_from("fd"), st.data())
def test_lp_and_mean_variance_normalization_match_onnxruntime(shape, p, dtype, data):
    axis = st.integers(-len(shape), len(shape) - 1)
    x = sample(shape, dtype)
    assert_matches_onnxruntime("LpNormalization", 13, [x], p=p, axis=data.draw(axis))
    axes = data.draw(st.lists(axis, min_size=1, unique_by=lambda a: a % len(shape)))
    x = sample(shape)
    assert_matches_onnxruntime("MeanVarianceNormalization", 13, [x], axes=axes, **TOLERANCE)


@quick
@given(shapes(4, 4), st.sampled_from([1, 3, 5, 11]), st.sampled_from([0.5, 0.75, 2.0]))
def test_lrn_matches_onnxruntime(shape, size, beta):
    options = {"size": size, "alpha": 0.1, "beta": beta, "bias": 2.0}
    assert_matches_onnxruntime("LRN", 13, [sample(shape)], **options, **TOLERANCE)


def test_lrn_of_even_size_reaches_further_up():
    outputs = run_op("LRN", 13, [floats(1, 2, 3)[None]], size=2, alpha=2.0, beta=1.0, bias=0.0)
    assert_same(outputs, [floats(1 / 5, 2 / 13, 3 / 9)[None]])


@pytest.mark.parametrize("opset", [1, 6, 7, 9])
def test_old_batch_normalization_trains_when_it_has_five_outputs(opset):
    inputs = [floats(1, 5).reshape(2, 1, 1, 1), floats(2), floats(1), floats(7), floats(8)]
    outputs = run_op("BatchNormalization", opset, inputs, outputs=5, epsilon=0.0, momentum=0.75)
    y = floats(-1, 3).reshape(2, 1, 1, 1)
    assert_same(outputs, [y, floats(6), floats(7), floats(3), floats(4)])


def test_batch_normalization_of_a_vector_with_mixed_types():
    half, double = np.array([2], np.float16), np.array([4], np.float64)
    inputs = [floats(1, 5).astype(ml_dtypes.bfloat16), half, half, double, double]
    options = {"training_mode": 1, "outputs": 3, "epsilon": 0.0, "momentum": 0.5}
    expected = [floats(0, 4).astype(ml_dtypes.bfloat16), np.array([3.5]), np.array([4.0])]
    assert_same(run_op("BatchNormalization", 15, inputs, **options), expected)


def test_group_normalization_18_has_parameters_for_each_group():
    x, scale, bias = sample((2, 6, 3)), floats(2, 3), floats(5, 7)
    expected = run_op("GroupNormalization", 21, [x, scale.repeat(3), bias.repeat(3)], num_groups=2)
    assert_same(run_op("GroupNormalization", 18, [x, scale, bias], num_groups=2), expected)


@pytest.mark.parametrize(
    ("op_type", "parameters", "attributes"),
    [
        ("LayerNormalization", [floats(1, 1)], {"epsilon": 0.0}),
        ("InstanceNormalization", [floats(1), floats(0)], {"epsilon": 0.0}),
        ("GroupNormalization", [floats(1), floats(0)], {"epsilon": 0.0, "num_groups": 1}),
        ("MeanVarianceNormalization", [], {"axes": [2]}),
    ],
)
def test_a_large_mean_does_not_swamp_the_variance(op_type, parameters, attributes):
    x = floats(100_000, 100_002).reshape(1, 1, 2)
    (y,) = run_op(op_type, NEWEST_OPSETS[""], [x, *parameters], **attributes)
    assert_same(y[0, 0], floats(-1, 1))


def test_statistics_have_the_stash_type():
    inputs = [np.array([[300, 500]], np.float16), np.ones(1, np.float16)]
    y, mean, inverse = run_op("LayerNormalization", 17, inputs, outputs=3, stash_type=16)
    assert_same(y, np.array([[-1, 1]], np.float16))
    assert_same([mean, inverse], list(floats(400, 0.01).astype("bfloat16").reshape(2, 1, 1)))


def test_rms_normalization_has_the_type_of_its_scale():
    outputs = run_op("RMSNormalization", 23, [floats(3, -3), np.array([2], np.float16)])
    assert_same(outputs, [np.array([2, -2], np.float16)])


def test_lp_normalization_of_zeros_and_extremes():
    x = np.array([[0, 0], [3e30, 4e30], [3e-30, 4e-30]], np.float32)
    expected = np.array([[0, 0], [0.6, 0.8], [0.6, 0.8]], np.float32)
    assert_same(run_op("LpNormalization", 22, [x]), [expected])


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 2, 0), (2, 0, 3)])
@pytest.mark.parametrize(
    ("op_type", "count", "attributes"),
    [
        ("BatchNormalization", 4, {}),
        ("InstanceNormalization", 2, {}),
        ("GroupNormalization", 2, {"num_groups": 2}),
        ("MeanVarianceNormalization", 0, {"axes": [0, 2]}),
        ("LpNormalization", 0, {}),
        ("LRN", 0, {"size": 3}),
    ],
)
def test_empty_tensors(op_type, count, attributes, shape):
    inputs = [sample(shape), *statistics(shape[1])[:count]]
    assert_same(run_op(op_type, 22, inputs, **attributes), inputs[:1])


@pytest.mark.parametrize(
    ("op_type", "shapes", "attributes", "message"),
    [
        ("BatchNormalization", [(1, 2, 3), 2, 2, 1, 2], {}, r"mean must have shape \[2\]"),
        ("BatchNormalization", [(1, 2), 2, 2, 2, 2], {"outputs": 3}, "only in training mode"),
        ("GroupNormalization", [(1, 3, 2), 3, 3], {"num_groups": 2}, "into 2 groups"),
        ("LayerNormalization", [(2, 3), 2], {}, "does not broadcast"),
        ("LayerNormalization", [(2, 3), 3], {"axis": 2}, "axis 2 is out of range"),
        ("LayerNormalization", [(2, 3), 3], {"stash_type": 7}, "not int64"),
        ("LpNormalization", [3], {"p": 3}, "p must be 1 or 2"),
        ("LRN", [(1, 3, 2)], {"size": 0}, "size must be at least 1"),
    ],
)
def test_bad_input_is_refused(op_type, shapes, attributes, message):
    with pytest.raises(RunError, match=message):
        run_op(op_type, 22, list(map(sample, shapes)), **attributes)
