import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given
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
from tests.support.windows import is_same, quick, skips_elements, sweeps, windows, with_extremes

FLAGS = st.integers(0, 1)


@st.composite
def pools(draw, opsets, dilated_since, ceil_since):
    """An opset, a shape and attributes on which onnxruntime follows the specification."""
    opset = draw(st.sampled_from(opsets))
    sizes, window = draw(windows(dilated=opset >= dilated_since))
    assume(not (is_same(window) and (window["dilations"] or skips_elements(window))))
    if opset >= ceil_since and window["auto_pad"] is None:
        window["ceil_mode"] = draw(FLAGS)
    return opset, (2, 2, *sizes), window


@quick
@given(pools([7, 8, 10, 11, 12, 22], 10, 10), st.sampled_from("fdbB"), FLAGS, FLAGS)
def test_max_pool_matches_onnxruntime(case, dtype, indexed, order):
    opset, shape, window = case
    if opset >= 8:
        window |= {"outputs": 1 + indexed, "storage_order": order}
    x = sample(shape, dtype if opset >= 12 else np.float32)
    assert_matches_onnxruntime("MaxPool", opset, [x], **window)


@quick
@given(pools([7, 10, 11, 19, 22], 19, 10), FLAGS)
def test_average_pool_matches_onnxruntime(case, with_padding):
    opset, shape, window = case
    window["count_include_pad"] = with_padding
    assert_matches_onnxruntime("AveragePool", opset, [sample(shape)], atol=1e-5, **window)


@quick
@given(pools([7, 11, 18, 22], 18, 18), st.integers(1, 4))
def test_lp_pool_matches_onnxruntime(case, p):
    opset, shape, window = case
    assert_matches_onnxruntime("LpPool", opset, [sample(shape)], p=p, **window)


@pytest.mark.parametrize(
    ("op_type", "dtype"),
    [("MaxPool", "f"), ("MaxPool", "b"), ("AveragePool", "d"), ("LpPool", "f")],
)
@quick
@given(windows(), FLAGS, sweeps(), st.data())
def test_a_sweep_pools_as_slices_do(op_type, dtype, case, ceil_mode, sweeping, data):
    sizes, window = case
    x = data.draw(with_extremes((1, 7, *sizes), dtype))
    expected = run_op(op_type, 22, [x], ceil_mode=ceil_mode, **window)
    with sweeping:
        assert_same(run_op(op_type, 22, [x], ceil_mode=ceil_mode, **window), expected)


@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 3, 4, 5), (1, 2, 3, 1, 2), (0, 2, 3, 3)])
def test_global_pools_match_onnxruntime(op_type, shape):
    assert_matches_onnxruntime(op_type, 13, [sample(shape)])


@pytest.mark.parametrize("output_shape", [[], [ints(2, 3, 5, 7)]])
def test_max_unpool_matches_onnxruntime(output_shape):
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    shape = output_shape[0] if output_shape else (2, 3, 4, 6)
    pooled = run_op("MaxPool", 12, [sample(shape)], outputs=2, **window)
    assert_matches_onnxruntime("MaxUnpool", 11, pooled + output_shape, **window)


@pytest.mark.parametrize(
    "values", [floats(-np.inf, -np.inf), np.array([-128, -128], np.int8), np.zeros(2, np.uint8)]
)
def test_indices_never_point_at_padding(values):
    x = values.reshape(1, 1, 2)
    y, indices = run_op("MaxPool", 12, [x], outputs=2, kernel_shape=[2], pads=[1, 1])
    assert_same([y, indices], [np.full((1, 1, 3), values[0]), ints(0, 0, 1).reshape(1, 1, 3)])


def test_nan_is_the_maximum():
    x = floats(1, np.nan, 3, 2).reshape(1, 1, 4)
    y, indices = run_op("MaxPool", 12, [x], outputs=2, kernel_shape=[2])
    assert_same([y[0, 0], indices[0, 0]], [floats(np.nan, np.nan, 3), ints(1, 1, 2)])


@pytest.mark.parametrize(("dilation", "last"), [(1, 6), (2, 3)])
def test_the_overhang_of_ceil_mode_is_not_padding(dilation, last):
    window = {"kernel_shape": [3], "strides": [2], "dilations": [dilation], "ceil_mode": 1}
    x = floats(0, 0, 0, 0, 6, 6).reshape(1, 1, 6)
    (y,) = run_op("AveragePool", 22, [x], count_include_pad=1, **window)
    assert y[0, 0, -1] == last


def test_ceil_mode_has_no_effect_on_valid():
    window = {"kernel_shape": [2], "strides": [2], "auto_pad": "VALID", "ceil_mode": 1}
    (y,) = run_op("MaxPool", 22, [floats(1, 2, 3, 4, 5).reshape(1, 1, 5)], **window)
    assert y.tolist() == [[[2, 4]]]


@pytest.mark.parametrize(("op_type", "expected"), [("LpPool", 25), ("GlobalLpPool", 25)])
def test_p_is_a_float_at_opset_1(op_type, expected):
    window = {"kernel_shape": [2]} if op_type == "LpPool" else {}
    (y,) = run_op(op_type, 1, [floats(4, -9).reshape(1, 1, 2)], p=0.5, **window)
    assert y.tolist() == [[[expected]]]


def test_lp_pool_does_not_overflow_on_the_way():
    (y,) = run_op("LpPool", 22, [floats(3e30, 4e30).reshape(1, 1, 2)], kernel_shape=[2])
    assert_same(y[0, 0], floats(5e30))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize("batch", [0, 2])
def test_types_and_empty_batches(op_type, dtype, batch):
    x, window = sample((batch, 2, 5), dtype), {"kernel_shape": [3], "pads": [1, 0]}
    (expected,) = run_op(op_type, 22, [x.astype(np.float32)], **window)
    assert expected.shape == (batch, 2, 4)
    assert_same(run_op(op_type, 22, [x], **window), [expected.astype(dtype)])


def test_max_unpool_refuses_an_index_outside_its_output():
    inputs = [floats(1).reshape(1, 1, 1), ints(-1).reshape(1, 1, 1)]
    with pytest.raises(RunError, match="index -1 is out of range"):
        run_op("MaxUnpool", 22, inputs, kernel_shape=[2])
