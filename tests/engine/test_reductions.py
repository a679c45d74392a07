import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from tests.support.engine import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    ints,
    run_op,
    sample,
)

KINDS = ["Sum", "Prod", "Max", "Min", "Mean", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]
shapes = array_shapes(max_dims=3, max_side=3)
flags = st.integers(0, 1)
dtypes = st.sampled_from([np.float32, np.float64, np.int32])


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40)
@given(array_shapes(min_dims=0, max_dims=3, max_side=3), dtypes, flags, st.data())
def test_reductions(kind, shape, dtype, keepdims, data):
    x = sample(shape, np.float32 if "Log" in kind else dtype)
    x = np.asarray(x % 3 if kind == "Prod" else abs(x) if kind == "LogSum" else x)
    opset = data.draw(st.sampled_from([11, 13, 18, 20]))
    axes = [axis - x.ndim * data.draw(flags) for axis in range(x.ndim) if data.draw(flags)]
    if opset >= (13 if kind == "Sum" else 18):
        inputs, attributes = [x, ints(*axes)], {"noop_with_empty_axes": data.draw(flags)}
    else:
        inputs, attributes = [x], {"axes": axes or None}
    assert_matches_onnxruntime(f"Reduce{kind}", opset, inputs, keepdims=keepdims, **attributes)


@given(st.sampled_from(["ArgMax", "ArgMin"]), shapes, dtypes, flags, flags, st.data())
def test_positions_of_extremes(name, shape, dtype, keepdims, last, data):
    x, axis = sample(shape, dtype) // 3, data.draw(st.integers(-len(shape), len(shape) - 1))
    assert_matches_onnxruntime(name, 13, [x], axis=axis, keepdims=keepdims, select_last_index=last)


@given(array_shapes(max_dims=3, min_side=0, max_side=3), dtypes, flags, flags, st.data())
def test_cumsum(shape, dtype, exclusive, reverse, data):
    inputs = [sample(shape, dtype), np.array(data.draw(st.integers(-len(shape), len(shape) - 1)))]
    assert_matches_onnxruntime("CumSum", 14, inputs, exclusive=exclusive, reverse=reverse)


BIG = 2**62 + 1


@pytest.mark.parametrize(
    ("kind", "x", "expected"),
    [
        ("Mean", ints(BIG, BIG, BIG + 3), BIG + 1),
        ("Mean", ints(-7, 0), -3),
        ("Mean", np.array([2**64 - 1] * 2, np.uint64), 2**64 - 1),
        ("Mean", floats(), 0),
        ("Sum", ints(BIG, 1), BIG + 1),
        ("Sum", np.ones(4096, np.float16), 4096),
        ("Sum", np.ones(512, ml_dtypes.bfloat16), 512),
        ("L2", np.float16([300, 400]), 500),
        ("L2", ints(BIG, 0), BIG),
        ("L2", np.array(-BIG), BIG),
        ("L2", ints(3 * (2**55 + 1), -4 * (2**55 + 1)), 5 * (2**55 + 1)),
        ("LogSumExp", ints(BIG, BIG, BIG, -BIG), BIG + 1),
        ("LogSumExp", ints(-5, -5, -4), -3),
        ("Max", ints(), -(2**63)),
        ("Max", floats(1, np.nan, 2), np.nan),
        ("Min", np.zeros(0, bool), True),
        ("Min", np.zeros(0, np.float16), np.inf),
        ("LogSumExp", floats(1000, -np.inf), 1000),
        ("LogSumExp", floats(-np.inf), -np.inf),
        ("LogSumExp", floats(np.inf, 1), np.inf),
        ("LogSumExp", floats(), -np.inf),
    ],
)
def test_exact_results(kind, x, expected):
    results = run_op(f"Reduce{kind}", 20, [x], keepdims=0)
    assert_same(results, [np.array(expected, x.dtype)], rtol=0, atol=0)


@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
@pytest.mark.parametrize("length", [1, 4])
def test_cumulative_sums_of_long_rows(length, exclusive, reverse):
    inputs = [sample((2, length, 300)), np.array(1)]
    assert_matches_onnxruntime("CumSum", 14, inputs, exclusive=exclusive, reverse=reverse)
