import ml_dtypes
import numpy as np
import pytest

from modelkit.errors import RunError
from tests.support.engine import assert_same, node_model, run_op, sample, session

TRUE = np.array(True)


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
@pytest.mark.parametrize(
    ("opset", "is_test", "mask"),
    [(1, 1, "f"), (6, 1, "f"), (7, None, "f"), (10, None, "?"), (22, None, "?")],
)
def test_inference_keeps_everything(opset, is_test, mask, shape):
    x = sample(shape)
    outputs = run_op("Dropout", opset, [x], outputs=2, is_test=is_test)
    assert_same(outputs, [x, np.full(shape, opset >= 12, mask)])


@pytest.mark.parametrize("dtype", [np.float16, np.float64, ml_dtypes.float8_e4m3fn])
def test_training_scales_what_it_keeps(dtype):
    inputs = [np.ones(10_000, dtype), np.array(0.75, dtype), TRUE]
    y, mask = run_op("Dropout", 22, inputs, outputs=2, seed=-1)
    assert_same(y, (4 * mask).astype(dtype))
    assert abs(mask.mean() - 0.25) < 0.02


def test_opset_6_trains_by_default():
    (y,) = run_op("Dropout", 6, [np.ones(1000, np.float32)])
    assert set(y.tolist()) == {0, 2}


def test_each_run_draws_anew_without_a_seed():
    inputs = [np.ones(200, np.float32), None, TRUE]
    model, feeds = node_model("Dropout", 13, inputs, constant=(0, 2))
    prepared = session(model)
    assert not np.array_equal(prepared.run(None, feeds), prepared.run(None, feeds))


def test_a_ratio_of_one_is_refused():
    with pytest.raises(RunError, match="less than 1"):
        run_op("Dropout", 13, [sample(3), np.array(1, np.float32), TRUE])
