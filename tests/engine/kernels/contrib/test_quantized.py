import numpy as np
import pytest

from tests.support.engine import assert_same
from tests.support.engine_contrib import assert_refused, codes, compare, int32, normal, run

BYTES = pytest.mark.parametrize("dtype", [np.uint8, np.int8])


def grid(dtype, scale=0.037, zero=11):
    return [np.array(scale, np.float32), None if zero is None else np.array(zero, dtype)]


def operand(shape, dtype, scale=0.023, zero=40):
    return [codes(shape, dtype, seed=len(shape)), *grid(dtype, scale, zero)]


@BYTES
@pytest.mark.parametrize("op_type", ["QLinearAdd", "QLinearMul"])
def test_arithmetic(op_type, dtype):
    inputs = [*operand([4, 5, 6], dtype), *operand([5, 1], dtype, 0.0171, 0)]
    expected = compare(op_type, [*inputs, *grid(dtype, 0.0113, 0)], steps=1)
    assert_same(run(op_type, [*inputs[:5], None, *grid(dtype, 0.0113, None)]), expected)


@BYTES
@pytest.mark.parametrize(
    ("op_type", "options"),
    [
        ("QLinearSigmoid", {}),
        ("QLinearLeakyRelu", {"alpha": 0.3}),
        ("QLinearGlobalAveragePool", {}),
        ("QLinearGlobalAveragePool", {"channels_last": 1}),
        ("QLinearAveragePool", {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "ceil_mode": 1}),
        ("QLinearAveragePool", {"kernel_shape": [2, 2], "strides": [2, 1], "channels_last": 1}),
        ("QLinearAveragePool", {"kernel_shape": [3, 3], "pads": [1] * 4, "count_include_pad": 1}),
    ],
)
def test_one_operand(op_type, options, dtype):
    compare(op_type, [*operand([2, 3, 5, 6], dtype), *grid(dtype, 0.00713)], steps=1, **options)


@BYTES
@pytest.mark.parametrize("opset", [11, 13])
def test_softmax(dtype, opset):
    inputs = [*operand([4, 5, 6], dtype), *grid(dtype, 1 / 256, np.iinfo(dtype).min)]
    compare("QLinearSoftmax", inputs, steps=1, axis=1, attributes={"opset": opset})


def test_reduce_mean():
    x = np.uint8([[10, 20], [30, 50]])
    inputs = [x, *grid(np.uint8, 1, 10), *grid(np.uint8, 0.5, 1)]
    assert_same(run("QLinearReduceMean", inputs, axes=[-1], keepdims=0), [np.uint8([11, 61])])


@BYTES
def test_concat_and_where(dtype):
    a, b = operand([4, 30], dtype), operand([4, 30], dtype, 0.05, 3)
    compare("QLinearConcat", [*grid(dtype), *a, *b], axis=-1)
    compare("QLinearWhere", [np.arange(30) % 3 == 0, *a, *b, *grid(dtype)])


@BYTES
def test_channels_last(dtype):
    compare("NhwcMaxPool", [codes([1, 5, 6, 3], dtype)], kernel_shape=[2, 3], strides=[2, 1])
    weights = [codes([4, 3, 2, 2], np.int8), *grid(np.int8, 0.01, 0)]
    inputs = [*operand([1, 5, 6, 3], dtype), *weights, *grid(dtype), int32([1, 200, -300, 4])]
    compare("QLinearConv", inputs, steps=1, channels_last=1, pads=[1] * 4, constant=[3, 5])


@pytest.mark.parametrize("flips", [(0, 0), (1, 0), (0, 1)])
@pytest.mark.parametrize("columns", [(), (7,)])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_gemm(flips, columns, is_quantized):
    a, b = (
        operand([6, 5][:: 1 - 2 * flips[0]], np.uint8),
        codes([5, 7][:: 1 - 2 * flips[1]], np.int8),
    )
    scale = np.array(abs(normal(columns)[0]) / 90)
    inputs = [*a, b, scale, codes(columns, np.int8), 50 * np.arange(7, dtype=np.int32)]
    options = {
        "transA": flips[0],
        "transB": flips[1],
        "alpha": 0.5,
        "constant": [3, 5] if columns else [],
    }
    compare(
        "QGemm", inputs + (grid(np.uint8) if is_quantized else []), steps=is_quantized, **options
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16])
def test_quantize_and_dequantize(dtype):
    x, scale = normal([4, 3], [3])
    parameters = [abs(scale) / 100, np.array([1, 50, 100], dtype)]
    compare(
        "DequantizeLinear",
        [*compare("QuantizeLinear", [x, *parameters], axis=1), *parameters],
        axis=1,
    )


U = np.uint8


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "message"),
    [
        ("QLinearAdd", [*operand([2], U), *operand([3], U), *grid(U)], {}, "cannot broadcast"),
        ("QLinearAdd", [*operand([2], U), *operand([2], np.int8), *grid(U)], {}, "types differ"),
        ("QLinearSigmoid", [*operand([2], U), *grid(U, [1, 2])], {}, "Y_scale to hold one element"),
        ("QLinearConcat", [*grid(U), *operand([2], U)[:2]], {"axis": 0}, "for each part"),
        ("QLinearConcat", [*grid(U), *operand([2], np.int8)], {"axis": 0}, "cannot take int8"),
        ("QGemm", [*operand([2, 3], U), *operand([4, 5], U)], {}, "3 is not 4"),
    ],
)
def test_bad_input(op_type, inputs, options, message):
    assert_refused(op_type, inputs, message, **options)


@BYTES
def test_arithmetic_of_large_tensors(dtype):
    inputs = [*operand([8, 2**14], dtype), *operand([2**14], dtype, 0.0171, 0), *grid(dtype)]
    compare("QLinearAdd", inputs, steps=1)


@pytest.mark.parametrize("channels_last", [0, 1])
def test_an_average_with_padding_counts_what_ceil_mode_adds(channels_last):
    grid = [np.array(0.5, np.float32), np.array(3, np.uint8)]
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1}
    inputs = [codes([1, 4, 4, 4]), *grid, *grid]
    compare(
        "QLinearAveragePool", inputs, count_include_pad=1, channels_last=channels_last, **window
    )
