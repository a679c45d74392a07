import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelkit.errors import RunError
from tests.support.engine import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    node_model,
    run_onnxruntime,
    run_op,
    run_ours,
    session,
)

SIZES = st.integers(1, 4)
BYTES = st.sampled_from([np.uint8, np.int8])
SEEDS = st.integers(0, 999).map(np.random.default_rng)


def codes(generator, shape, dtype, bits=8):
    """With 7 bits no pair of products passes int16, where onnxruntime saturates on some CPUs."""
    low = -(2 ** (bits - 1)) if dtype == np.int8 else 0
    return np.asarray(generator.integers(low, low + 2**bits, shape), dtype)


def scales(generator, shape=()):
    return np.asarray(generator.uniform(0.01, 0.1, shape), np.float32)


@st.composite
def matmul_shapes(draw):
    inner = draw(st.sampled_from([1, 3, 40]))
    a = draw(st.sampled_from([[], [2], [3, 2], [1, 2], [2, 1, 4]]))
    b = draw(st.sampled_from([[inner], [inner, 5], [3, inner, 2], [1, inner, 1]]))
    return [*a, inner], b


@given(matmul_shapes(), BYTES, BYTES, SEEDS, st.sets(st.integers(1, 3)), st.data())
def test_matmul_integer_matches_integer_arithmetic(shapes, a_type, b_type, rng, constant, data):
    a, b = codes(rng, shapes[0], a_type), codes(rng, shapes[1], b_type)
    by_row = data.draw(st.sampled_from([(), (*a.shape[:-1], 1)]))
    by_column = data.draw(st.sampled_from([(), (*b.shape[:-2], 1, b.shape[-1])][: b.ndim]))
    a_zero, b_zero = codes(rng, by_row, a_type), codes(rng, by_column, b_type)
    expected = np.asarray((a.astype(np.int32) - a_zero) @ (b.astype(np.int32) - b_zero))
    zeros = [zero.ravel() if zero.ndim == 2 else zero for zero in (a_zero, b_zero)]
    assert_same(run_op("MatMulInteger", 10, [a, b, *zeros], constant=constant), [expected])


@pytest.mark.parametrize("inner", [0, 258, 259, 1001, 40_001])
@pytest.mark.parametrize("constant", [[], [1]])
def test_long_sums_are_exact_and_wrap_in_int32(inner, constant):
    a, b = np.full((2, inner), 255, np.uint8), np.full((inner, 3), 255, np.uint8)
    b[::7, 1] = 254
    expected = a.astype(np.int32) @ b.astype(np.int32)
    assert_same(run_op("MatMulInteger", 10, [a, b], constant=constant), [expected])
    if inner:
        [y] = run_op("ConvInteger", 10, [a[..., None], b.T[..., None]], constant=constant)
        assert_same(y[..., 0], expected)


@given(matmul_shapes(), BYTES, SEEDS, st.booleans(), st.sets(st.integers(1, 7)))
def test_qlinear_matmul_matches_onnxruntime(shapes, dtype, rng, per_column, constant):
    a, b = codes(rng, shapes[0], dtype), codes(rng, shapes[1], np.int8, 7)
    columns = b.shape[-1:] if per_column and b.ndim == 2 else ()
    inputs = [a, scales(rng), codes(rng, (), dtype)]
    inputs += [b, scales(rng, columns), codes(rng, columns, np.int8, 3)]
    inputs += [np.array(0.7, np.float32), codes(rng, (), dtype)]
    assert_matches_onnxruntime("QLinearMatMul", 10, inputs, constant=constant)


def test_qlinear_matmul_by_row_and_in_float8():
    e4m3 = ml_dtypes.float8_e4m3fn
    a, b = np.array([[1.5, 2], [3, 448]], e4m3), np.array([[2, 0], [1, 4]], np.int8)
    inputs = [a, floats(1, 0.5), np.zeros(2, e4m3), b, floats(2), np.zeros(1, np.int8)]
    [y] = run_op("QLinearMatMul", 21, [*inputs, floats(2), np.zeros(1, e4m3)])
    assert_same(y, np.array([[5, 8], [224, 448]], e4m3))


@st.composite
def convolutions(draw):
    """The shapes of an input and its weights, and attributes."""
    rank, group = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    small = st.lists(st.integers(1, 2), min_size=rank, max_size=rank)
    depth, maps = draw(SIZES), draw(SIZES) * group
    attributes = {"group": group, "strides": draw(small)}
    attributes["auto_pad"] = draw(st.sampled_from([None, "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if attributes["auto_pad"] is None:
        attributes |= {"dilations": draw(small), "pads": [n - 1 for n in draw(small) + draw(small)]}
    x = [draw(st.integers(1, 2)), depth * group, *[draw(st.integers(5, 7)) for _ in range(rank)]]
    return x, [maps, depth, *[n + 1 for n in draw(small)]], attributes


@given(convolutions(), SEEDS, st.sets(st.integers(1, 3)), st.integers(2, 4))
def test_conv_integer_matches_onnxruntime(convolution, rng, constant, given_inputs):
    x, w, attributes = convolution
    inputs = [codes(rng, shape, np.uint8) for shape in (x, w, (), ())][:given_inputs]
    assert_matches_onnxruntime("ConvInteger", 10, inputs, constant=constant, **attributes)


@pytest.mark.parametrize(("depth", "group"), [(64, 1), (1, 64)])
def test_conv_integer_is_exact_at_the_sizes_of_real_layers(depth, group):
    """Whichever way Conv takes for such shapes must do nothing but multiply and add."""
    rng = np.random.default_rng(0)
    x, w = codes(rng, [1, 64, 28, 28], np.uint8), codes(rng, [64, depth, 3, 3], np.uint8, 7)
    assert_matches_onnxruntime("ConvInteger", 10, [x, w], constant=[1], group=group, pads=[1] * 4)


def test_conv_integer_with_a_zero_point_for_each_filter():
    x, w = np.array([[[1, 2]]], np.int8), np.array([[[5]], [[7]]], np.uint8)
    [y] = run_op(
        "ConvInteger", 10, [x, w, np.array(-1, np.int8), np.array([4, 9], np.uint8)], pads=[1, 0]
    )
    assert y.tolist() == [[[0, 2, 3], [0, -4, -6]]]


@given(convolutions(), BYTES, SEEDS, st.booleans(), st.booleans(), st.booleans())
def test_qlinear_conv_matches_onnxruntime(convolution, dtype, rng, per_channel, bias, constant):
    x, w, attributes = convolution
    channels = w[:1] if per_channel else []
    inputs = [codes(rng, x, dtype), scales(rng), codes(rng, (), dtype)]
    inputs += [codes(rng, w, np.int8, 7), scales(rng, channels), np.full(channels, 2, np.int8)]
    inputs += [np.array(0.7, np.float32), codes(rng, (), dtype)]
    inputs.append(rng.integers(-9999, 9999, w[:1], np.int32) if bias else None)
    positions = range(1, 9) if constant else ()
    assert_matches_onnxruntime("QLinearConv", 10, inputs, constant=positions, **attributes)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [([(2, 3), (999, 2)], "3 is not 999"), ([(2, 3), (3, 2), (3,)], "a_zero_point of shape")],
)
def test_bad_input(shapes, message):
    with pytest.raises(RunError, match=message):
        run_op("MatMulInteger", 10, [np.full(shape, 255, np.uint8) for shape in shapes])


@pytest.mark.download
def test_int8_minilm_matches_onnxruntime(minilm_int8_path):
    """A last-digit difference can tip a rounding, which later layers spread.

    So the outputs are compared by direction, and each quantized node exactly, on our inputs.
    """
    ids = np.random.default_rng(0).integers(1000, 20_000, (2, 128))
    mask = (np.arange(128) < [[128], [70]]).astype(np.int64)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    model = onnx.load(minilm_int8_path)
    [ours], [theirs] = run_ours(model, feeds), run_onnxruntime(model, feeds)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    lengths = np.linalg.norm(ours, axis=-1) * np.linalg.norm(theirs, axis=-1)
    assert (np.vecdot(ours, theirs) / lengths).min() > 0.99

    events = []
    session(model).run(None, feeds, watch=events.append)
    quantized = [e for e in events if e.node.op_type in ("MatMulInteger", "DynamicQuantizeLinear")]
    assert len(quantized) == 60
    for event in quantized:
        node = node_model(event.node.op_type, 11, event.inputs, outputs=len(event.outputs))
        assert_same(event.outputs, run_onnxruntime(*node), rtol=0, atol=0)
