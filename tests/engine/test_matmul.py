import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from modelkit.errors import RunError
from tests.support.engine import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    ints,
    run_op,
    sample,
)

flags = st.integers(0, 1)
factors = st.sampled_from([1.0, 0.0, -0.5])


@given(
    mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=3),
    st.sampled_from([np.float32, np.float64, np.int32, np.uint64]),
)
def test_matmul(shapes, dtype):
    a, b = (sample(shape, dtype) for shape in shapes.input_shapes)
    assert_same(run_op("MatMul", 13, [a, b]), [np.asarray(a @ b)], atol=1e-5)


@given(flags, flags, factors, factors, st.sampled_from([None, (), (4,), (2, 1), (2, 4)]))
def test_gemm(trans_a, trans_b, alpha, beta, bias):
    a, b = sample((3, 2) if trans_a else (2, 3)), sample((4, 3) if trans_b else (3, 4))
    inputs = [a, b, None if bias is None else sample(bias)]
    attributes = {"transA": trans_a, "transB": trans_b, "alpha": alpha, "beta": beta}
    assert_matches_onnxruntime("Gemm", 13, inputs, atol=1e-5, **attributes)


def test_gemm_keeps_integers_exact():
    results = run_op("Gemm", 13, [ints([2**60 + 1]), ints([1]), ints(1)], alpha=2.0, beta=-1.0)
    assert_same(results, [ints([2**61 + 1])])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_is_accumulated_in_float32(dtype):
    ones = np.ones(4096, dtype)
    assert_same(run_op("MatMul", 13, [ones, ones]), [np.array(4096, dtype)])


@pytest.mark.parametrize(
    ("opset", "inputs", "message"),
    [
        (6, [floats([1]), floats([1]), floats(1)], "needs broadcast=1"),
        (13, [floats([1]), floats([1]), floats(1, 2)], "does not broadcast"),
        (13, [floats(1), floats([1])], "must be matrices"),
    ],
)
def test_gemm_refuses(opset, inputs, message):
    with pytest.raises(RunError, match=message):
        run_op("Gemm", opset, inputs)
