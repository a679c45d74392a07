import ml_dtypes
import numpy as np
import pytest
from scipy import special

from modelkit.errors import RunError
from tests.support.engine import assert_matches_onnxruntime, assert_same, floats, run_op, sample

SPREAD = np.concatenate([np.linspace(0, 12, 50_001), np.geomspace(1e-30, 3e38, 2000), [np.inf]])
SPREAD = np.concatenate([SPREAD, -SPREAD, [np.nan]]).astype(np.float32)


def in_float64(function, x):
    with np.errstate(all="ignore"):
        return [function(x.astype(np.float64)).astype(x.dtype)]


def test_the_fast_erf_is_as_good_as_float32():
    assert_same(run_op("Erf", 13, [SPREAD]), in_float64(special.erf, SPREAD), rtol=4e-7, atol=0)
    assert_same(run_op("Erf", 13, [floats(-6, np.inf)]), [floats(-1, 1)], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "attributes", "naive"),
    [
        ("Gelu", {}, lambda x: x * special.ndtr(x)),
        (
            "Gelu",
            {"approximate": "tanh"},
            lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
        ),
        ("Relu", {}, lambda x: np.where(x < 0, 0, x)),
        ("LeakyRelu", {"alpha": 0.25}, lambda x: np.where(x < 0, x / 4, x)),
        ("LeakyRelu", {"alpha": -1.0}, abs),
        ("Sigmoid", {}, special.expit),
        ("Softplus", {}, lambda x: np.logaddexp(x, 0)),
        ("Elu", {}, lambda x: np.where(x < 0, np.exp(x) - 1, x)),
    ],
)
def test_over_the_whole_range(name, attributes, naive):
    results = run_op(name, 21, [SPREAD], **attributes)
    assert_same(results, in_float64(naive, SPREAD), rtol=1e-6, atol=2e-7)


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [7, 11, 13])
@pytest.mark.parametrize("axis", [None, 0, 2, -2])
def test_the_softmax_family(name, opset, axis):
    assert_matches_onnxruntime(name, opset, [sample((2, 3, 4)).round()], axis=axis)
    assert_same(run_op(name, opset, [sample((2, 0, 4))], axis=axis), [sample((2, 0, 4))])


def test_gelu_keeps_its_digits_in_the_negative_tail():
    x = np.linspace(-5, -1, 1000, dtype=np.float32)
    expected = in_float64(lambda x: x * special.ndtr(x), x)
    assert_same(run_op("Gelu", 20, [x]), expected, rtol=1e-3, atol=0)


def test_log_softmax_keeps_small_logarithms():
    expected = floats(-np.exp(-30), -30, -np.inf)
    assert_same(run_op("LogSoftmax", 13, [floats(0, -30, -np.inf)]), [expected], atol=0)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("size", [4096, 2**17])
def test_softmax_sums_half_precision_in_float32(dtype, size):
    expected = np.full(size, 1 / size, dtype)
    assert_same(run_op("Softmax", 13, [np.zeros(size, dtype)]), [expected], atol=0)


def test_prelu_slopes():
    x, slope = -np.ones((1, 2, 2), np.float32), floats(1, 2)
    assert_same(run_op("PRelu", 6, [x, slope]), [floats([[-1, -1], [-2, -2]])])
    assert_same(run_op("PRelu", 7, [x, slope]), [floats([[-1, -2], [-1, -2]])])
    with pytest.raises(RunError, match="does not broadcast"):
        run_op("PRelu", 16, [slope, x])


@pytest.mark.parametrize("opset", [11, 13])
def test_half_softmax_is_rounded_once(opset):
    x = sample((200, 50), np.float16)
    (y,) = run_op("Softmax", opset, [x], axis=1)
    assert (y != special.softmax(x.astype(np.float64), 1).astype(np.float16)).mean() < 0.01


@pytest.mark.parametrize("name", ["Relu", "LeakyRelu", "Elu", "Softsign", "HardSwish"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_sign_of_zero_does_not_depend_on_the_size(name, dtype):
    results = [run_op(name, 21, [-np.zeros(shape, dtype)])[0] for shape in ((), 3, 5000)]
    assert len({sign for y in results for sign in np.signbit(y).flat}) == 1


def test_relu_of_every_float16():
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(run_op("Relu", 21, [x])[0], np.where(x < 0, 0, x))


@pytest.mark.parametrize("name", ["Erf", "Gelu"])
def test_a_large_tensor_gives_what_its_rows_do(name):
    x = sample((20_000, 3)).T
    rows = [run_op(name, 21, [row])[0] for row in x]
    assert_same(run_op(name, 21, [x]), [np.stack(rows)], rtol=1e-6, atol=0)
