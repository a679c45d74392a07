import ml_dtypes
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

SHAPES = st.lists(st.integers(1, 4), min_size=1, max_size=3)


def axes(rank):
    return st.integers(-rank, rank - 1)


@given(SHAPES, st.sampled_from("fdiq"), st.booleans(), st.booleans(), st.data())
def test_top_k_matches_onnxruntime(shape, dtype, largest, is_long, data):
    axis = data.draw(axes(len(shape)))
    shape[axis] *= 300 if is_long else 1
    k = data.draw(st.integers(0, min(shape[axis], 9)))
    inputs = [sample(shape, dtype), ints(k)]
    assert_matches_onnxruntime("TopK", 11, inputs, outputs=2, axis=axis, largest=largest)


@pytest.mark.parametrize("length", [5, 500])
def test_top_k_ranks_nan_highest(length):
    x = np.arange(length, dtype=np.float32)
    x[[1, 3]] = np.nan
    assert run_op("TopK", 1, [x], k=3, outputs=2)[1].tolist() == [1, 3, length - 1]
    assert run_op("TopK", 11, [x, ints(3)], largest=0, outputs=2)[1].tolist() == [0, 2, 4]


def test_top_k_at_the_ends_of_int64():
    x = ints(-(2**63), 2**63 - 2, 2**63 - 1)
    assert_same(run_op("TopK", 11, [x, ints(3)], outputs=2), [x[::-1], ints(2, 1, 0)])


@given(SHAPES, st.sampled_from([np.float32, np.int64, np.int8, object]), st.booleans(), st.data())
def test_unique_matches_onnxruntime(shape, dtype, ordered, data):
    codes = sample(shape, np.int64) % 2
    x = codes.astype(str).astype(object) if dtype is object else codes.astype(dtype)
    axis = data.draw(st.none() | axes(len(shape)))
    assert_matches_onnxruntime("Unique", 11, [x], outputs=4, axis=axis, sorted=ordered)


@pytest.mark.parametrize(
    ("shape", "axis", "result"), [((), None, (1,)), ((0, 2), 0, (0, 2)), ((3, 0), 0, (1, 0))]
)
def test_unique_of_scalars_and_empty_tensors(shape, axis, result):
    assert run_op("Unique", 11, [sample(shape)], axis=axis, outputs=4)[0].shape == result


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (np.array(2.0), np.zeros((0, 1), np.int64)),
        (np.array(0), np.zeros((0, 0), np.int64)),
        (np.array(["", "0"], object), ints([1])),
        (np.array([-0.0, np.nan, 1], ml_dtypes.bfloat16), ints([1, 2])),
        (np.array([[0, 1j], [1, 0]]), ints([0, 1], [1, 0])),
    ],
)
def test_nonzero(x, expected):
    assert_same(run_op("NonZero", 13, [x]), [expected])


@given(SHAPES, st.data())
def test_compress_matches_onnxruntime(shape, data):
    axis = data.draw(st.none() | axes(len(shape)))
    condition = np.array(data.draw(st.lists(st.booleans(), max_size=shape[axis or 0] + 2)), bool)
    assert_matches_onnxruntime("Compress", 11, [sample(shape), condition], axis=axis)


@given(SHAPES, st.integers(1, 5), st.sampled_from("fq"), st.data())
def test_one_hot_matches_onnxruntime(shape, depth, dtype, data):
    inputs = [
        sample(shape, np.int64).astype(dtype),
        np.array(depth, dtype),
        np.array([2, 5], dtype),
    ]
    assert_matches_onnxruntime("OneHot", 11, inputs, axis=data.draw(axes(len(shape) + 1)))


def test_one_hot_counts_from_the_back_only_from_opset_11():
    inputs = [np.array(-1), np.array(2), np.array(["off", "on"], object)]
    assert run_op("OneHot", 9, inputs)[0].tolist() == ["off", "off"]
    assert run_op("OneHot", 11, inputs)[0].tolist() == ["off", "on"]


@pytest.mark.parametrize("indices", [np.array([2**64 - 1], np.uint64), floats(np.nan, -np.inf)])
def test_one_hot_ignores_indices_beyond_int64(indices):
    assert not run_op("OneHot", 11, [indices, ints(3), ints(0, 1)])[0].any()


@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.integers(0, 1), st.data())
def test_reverse_sequence_matches_onnxruntime(shape, time, data):
    lengths = ints(*[data.draw(st.integers(1, shape[time])) for _ in range(shape[1 - time])])
    inputs = [sample(shape), lengths]
    assert_matches_onnxruntime("ReverseSequence", 10, inputs, time_axis=time, batch_axis=1 - time)


@given(st.integers(0, 999), st.integers(0, 12), st.sampled_from([0, 0.1, 0.5, 1]), st.booleans())
def test_non_max_suppression_matches_onnxruntime(seed, limit, overlap, centred):
    boxes, scores = abs(sample([2, 10, 4], seed=seed)), sample([2, 3, 10], seed=seed).round()
    inputs = [boxes, scores, ints(limit), floats(overlap), floats(-0.5) if seed % 2 else None]
    assert_matches_onnxruntime("NonMaxSuppression", 11, inputs, center_point_box=centred)


def test_non_max_suppression_keeps_a_score_at_the_threshold():
    inputs = [floats([[0, 0, 1, 1]]), floats([[0.5]]), ints(1), None, floats(0.5)]
    assert_same(run_op("NonMaxSuppression", 11, inputs), [ints([0, 0, 0])])


@pytest.mark.parametrize(
    ("op_type", "inputs", "message"),
    [
        ("TopK", [floats(1, 2), ints(3)], "top 3 of 2"),
        ("Compress", [floats(1), np.array([[True]])], "must have rank 1"),
        ("OneHot", [ints(0), ints(2**50), floats(0, 1)], "too large for memory"),
        ("ReverseSequence", [sample([2, 1]), ints(3)], "lengths from 0 to 2"),
        ("NonMaxSuppression", [sample([1, 2, 4]), sample([1, 1, 3])], "boxes must be"),
    ],
)
def test_bad_input(op_type, inputs, message):
    with pytest.raises(RunError, match=message):
        run_op(op_type, 21, inputs)


@pytest.mark.parametrize(("limit", "spread"), [(5, 300), (200, 300), (2**40, 300), (2**40, 20)])
def test_non_max_suppression_of_many_boxes_with_tied_scores(limit, spread):
    random = np.random.default_rng(0)
    corners = random.random((1, 1500, 2), np.float32) * spread
    boxes = np.concatenate([corners, corners + random.integers(0, 40, corners.shape, np.uint8)], 2)
    scores = random.integers(0, 50, (1, 2, 1500)).astype(np.float32)
    inputs = [boxes, scores, ints(limit), floats(0.3), floats(0.5)]
    assert_matches_onnxruntime("NonMaxSuppression", 11, inputs)
