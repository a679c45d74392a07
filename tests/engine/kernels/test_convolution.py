import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from modelkit.engine.kernels import convolution
from modelkit.errors import RunError
from tests.support.engine import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    ints,
    run_op,
    sample,
)
from tests.support.windows import (
    is_same,
    lists_of,
    quick,
    skips_elements,
    sweeps,
    windows,
    with_extremes,
)

OPSETS = st.sampled_from([7, 11, 22])
COUNTS = st.integers(1, 3)


def naive_conv(x, w, *, group=1, strides, dilations, pads):
    rank = x.ndim - 2
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    spans = (np.array(w.shape[2:]) - 1) * dilations + 1
    y = np.zeros((len(x), len(w), *((x.shape[2:] - spans) // strides + 1)))
    for place in np.ndindex(y.shape[2:]):
        starts = np.multiply(place, strides)
        window = x[(..., *map(slice, starts, starts + spans, dilations))]
        products = window.reshape(len(x), group, 1, -1) * w.reshape(group, len(w) // group, -1)
        y[(..., *place)] = products.sum(-1).reshape(len(x), -1)
    return y


@quick
@given(windows(), OPSETS, COUNTS, COUNTS, COUNTS, COUNTS, st.booleans(), st.booleans())
def test_conv_matches_onnxruntime(case, opset, batch, group, depth, maps, biased, constant):
    sizes, window = case
    assume(not (is_same(window) and (window["dilations"] or skips_elements(window))))
    x = sample((batch, group * depth, *sizes))
    w = sample((group * maps, depth, *window["kernel_shape"]), seed=1)
    inputs = [x, w, sample(len(w)) if biased else None]
    options = {"group": group, "constant": (1, 2) * constant, "atol": 1e-3}
    assert_matches_onnxruntime("Conv", opset, inputs, **window, **options)


@quick
@given(windows(), OPSETS, COUNTS, COUNTS, COUNTS, st.booleans(), st.data())
def test_conv_transpose_matches_onnxruntime(case, opset, group, depth, maps, biased, data):
    sizes, window = case
    assume(not (is_same(window) and skips_elements(window)))
    strides = window["strides"] or [1] * len(sizes)
    extra = data.draw(st.none() | st.tuples(*[st.integers(0, s - 1) for s in strides]))
    x = sample((2, group * depth, *sizes))
    w = sample((group * depth, maps, *window["kernel_shape"]), seed=1)
    inputs = [x, w, sample(group * maps) if biased else None]
    options = {"group": group, "output_padding": extra, **window}
    (y,) = assert_matches_onnxruntime("ConvTranspose", opset, inputs, atol=1e-3, **options)
    if not is_same(window):
        shape = [max(size - data.draw(st.integers(0, 1)), 1) for size in y.shape[2:]]
        options |= {"output_shape": shape, "pads": None, "auto_pad": None}
        assert_matches_onnxruntime("ConvTranspose", opset, inputs, atol=1e-3, **options)


@quick
@given(windows(auto_pads=()), COUNTS)
def test_col2im(case, channels):
    """It is the adjoint of cutting an image into blocks. onnxruntime agrees at rank 2."""
    sizes, window = case
    block = window.pop("kernel_shape")
    (steps,) = run_op("Conv", 11, [sample((1, 1, *sizes)), sample((1, 1, *block))], **window)
    columns = sample((2, channels * np.prod(block), steps.size))
    inputs = [columns, ints(*sizes), ints(*block)]
    (y,) = run_op("Col2Im", 18, inputs, **window)
    x = sample((2, channels, *sizes), seed=1)
    picks = np.tile(np.eye(np.prod(block), dtype=np.float32), (channels, 1)).reshape(-1, 1, *block)
    (rows,) = run_op("Conv", 11, [x, picks], group=channels, **window)
    assert np.vdot(y, x) == pytest.approx(np.vdot(columns, rows), rel=1e-4, abs=0.01)
    if len(sizes) == 2:
        assert_matches_onnxruntime("Col2Im", 18, inputs, atol=1e-4, **window)


@quick
@given(st.integers(1, 2), st.sampled_from([1, 2, 24]), COUNTS, COUNTS, st.data())
def test_conv_in_double_matches_the_definition(rank, depth, group, maps, data):
    """Pads may be wider than the kernel here, which onnxruntime does not always take."""
    kernel = data.draw(lists_of(rank, 1, 3))
    window = {
        "strides": data.draw(st.just([1] * rank) | lists_of(rank, 1, 3)),
        "dilations": data.draw(lists_of(rank, 1, 2)),
        "pads": data.draw(lists_of(2 * rank, 0, 4)),
        "group": group,
    }
    x = sample((2, group * depth, *data.draw(lists_of(rank, 5, 9))), np.float64)
    w = sample((group * maps, depth, *kernel), np.float64)
    assert_same(run_op("Conv", 1, [x, w], **window), [naive_conv(x, w, **window)], rtol=1e-12)


@pytest.mark.parametrize("columns", [1, 11, 30, 70, 200])
def test_blocks_of_any_size_give_the_same(columns, monkeypatch):
    monkeypatch.setattr(convolution, "BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(convolution, "BLOCK_COLUMNS", columns)
    x, w = sample((3, 6, 7, 5), np.float64), sample((9, 2, 3, 2), np.float64)
    window = {"strides": [1, 2], "dilations": [1, 2], "pads": [1, 1, 1, 2], "group": 3}
    assert_same(run_op("Conv", 22, [x, w], **window), [naive_conv(x, w, **window)])


@quick
@given(windows(), COUNTS, COUNTS, sweeps(), st.data())
def test_a_sweep_convolves_as_columns_do(case, batch, group, sweeping, data):
    sizes, window = case
    x = data.draw(with_extremes((batch, group, *sizes), np.float64))
    w = sample((group, 1, *window["kernel_shape"]), np.float64).round()  # Some are zero.
    expected = run_op("Conv", 22, [x, w], group=group, **window)
    with sweeping:
        assert_same(run_op("Conv", 22, [x, w], group=group, **window), expected)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    "shape", [(2, 37, 29, 30), (1, 5, 9, 20, 21), (1, 9, 1000), (0, 2, 99, 99)]
)
def test_large_depthwise_conv_matches_onnxruntime(shape, stride):
    channels, rank = shape[1], len(shape) - 2
    inputs = [sample(shape), sample((channels, 1, *[3] * rank)), sample((channels,))]
    window = {"group": channels, "pads": [1, 1] * rank, "strides": [stride] * rank}
    assert_matches_onnxruntime("Conv", 22, inputs, atol=1e-4, **window)


@pytest.mark.parametrize(("auto_pad", "pads"), [("SAME_UPPER", [1, 2]), ("SAME_LOWER", [2, 1])])
def test_same_padding_allows_for_dilation(auto_pad, pads):
    inputs = [sample((1, 1, 6)), sample((1, 1, 2))]
    expected = run_op("Conv", 11, inputs, dilations=[3], pads=pads)
    assert_same(run_op("Conv", 11, inputs, dilations=[3], auto_pad=auto_pad), expected)


def test_same_padding_is_never_negative():
    inputs = [floats(1, 2, 3, 4, 5, 6).reshape(1, 1, 6), np.ones((1, 1, 1), np.float32)]
    (y,) = run_op("Conv", 11, inputs, strides=[3], auto_pad="SAME_UPPER")
    assert y.tolist() == [[[1, 4]]]


def test_same_transposed_output_is_the_input_times_the_stride():
    inputs = [floats(1, 2).reshape(1, 1, 2), np.ones((1, 1, 1), np.float32)]
    (y,) = run_op("ConvTranspose", 11, inputs, strides=[3], auto_pad="SAME_LOWER")
    assert y.tolist() == [[[1, 0, 0, 2, 0, 0]]]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("op_type", "w"), [("Conv", (1, 4096, 1)), ("ConvTranspose", (4096, 1, 1))]
)
def test_halves_accumulate_in_float32(op_type, w, dtype):
    outputs = run_op(op_type, 22, [np.ones((1, 4096, 1), dtype), np.ones(w, dtype)])
    assert_same(outputs, [np.full((1, 1, 1), 4096, dtype)])


@pytest.mark.parametrize("group", [1, 2])
def test_nan_reaches_only_the_windows_that_hold_it(group):
    x = np.ones((1, 2, 4, 5), np.float32)
    x[0, :, 1, 4] = np.nan
    w = np.ones((2, 2 // group, 3, 3), np.float32)
    (y,) = run_op("Conv", 22, [x, w], pads=[1, 1, 1, 1], group=group)
    expected = np.zeros(y.shape, bool)
    expected[..., :3, 3:] = True
    np.testing.assert_array_equal(np.isnan(y), expected)


@pytest.mark.parametrize(
    ("op_type", "x", "w", "y"),
    [
        ("Conv", (0, 2, 5), (3, 2, 2), (0, 3, 4)),
        ("Conv", (1, 0, 5), (3, 0, 2), (1, 3, 4)),
        ("Conv", (1, 2, 5), (0, 2, 2), (1, 0, 4)),
        ("Conv", (1, 2, 0), (3, 2, 1), (1, 3, 0)),
        ("ConvTranspose", (0, 2, 5), (2, 3, 2), (0, 3, 6)),
        ("ConvTranspose", (1, 0, 5), (0, 3, 2), (1, 3, 6)),
        ("ConvTranspose", (1, 2, 0), (2, 3, 2), (1, 3, 1)),
    ],
)
def test_empty_tensors(op_type, x, w, y):
    assert_same(run_op(op_type, 22, [sample(x), sample(w)]), [np.zeros(y, np.float32)])


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (ints(2**62, 1, 2, 3), [2**62, 3, 3]),
        (np.array([False, True, True, False]), [False, True, False]),
        (np.array(["a", "b", "", "c"], object), ["a", "b", "c"]),
    ],
)
def test_col2im_keeps_its_type(columns, expected):
    outputs = run_op("Col2Im", 18, [columns.reshape(1, 2, 2), ints(1, 3), ints(1, 2)])
    assert_same(outputs, [np.array([[[expected]]], columns.dtype)])


@pytest.mark.parametrize(
    ("op_type", "shapes", "attributes", "message"),
    [
        ("Conv", [(1, 3, 5), (2, 2, 3)], {}, "3 channels, but the weights take 2"),
        ("Conv", [(1, 2, 5), (3, 1, 3)], {"group": 2}, "cannot be divided into 2 groups"),
        ("Conv", [(1, 2, 5), (2, 2, 3)], {"group": 0}, "into 0 groups"),
        ("Conv", [(1, 2, 5), (2, 2, 3), (3,)], {}, "bias must have shape"),
        ("Conv", [(1, 2, 5), (2, 2, 3, 3)], {}, "weights have rank 4"),
        ("Conv", [(1, 2), (2, 2)], {}, "spatial axis"),
        ("Conv", [(1, 2, 5), (2, 2, 3)], {"kernel_shape": [2]}, "kernel_shape is"),
        ("Conv", [(1, 2, 5), (2, 2, 9)], {}, "window of 9 does not fit"),
        ("Conv", [(1, 2, 5), (2, 2, 3)], {"strides": [0]}, "strides must be at least 1"),
        ("Conv", [(1, 2, 5), (2, 2, 3)], {"pads": [1]}, "pads must have 2 values"),
        ("Conv", [(1, 2, 5), (2, 2, 3)], {"auto_pad": "SAME"}, "auto_pad cannot be"),
        ("Conv", [(1, 2, 5), (2, 2, 3)], {"auto_pad": "VALID", "pads": [1, 1]}, "not both"),
        ("Conv", [(1, 2, 5), (2, 2, 3)], {"pads": [10**13, 0]}, "too large for memory"),
        ("ConvTranspose", [(1, 3, 5), (2, 2, 3)], {}, "3 channels"),
        ("ConvTranspose", [(1, 2, 1), (2, 2, 3)], {"pads": [2, 2]}, "pads take more"),
        ("ConvTranspose", [(1, 2, 5), (2, 2, 3)], {"strides": [10**13]}, "too large for memory"),
    ],
)
def test_bad_input_is_refused(op_type, shapes, attributes, message):
    with pytest.raises(RunError, match=message):
        run_op(op_type, 22, list(map(sample, shapes)), **attributes)
