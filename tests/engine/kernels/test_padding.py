import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelkit.errors import RunError
from modelkit.protos.versions import NEWEST_OPSETS
from tests.support.engine import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    ints,
    run_op,
    sample,
)
from tests.support.windows import lists_of, quick

SHAPES = st.lists(st.integers(1, 5), min_size=1, max_size=4)


def some_axes(rank):
    return st.lists(st.integers(-rank, rank - 1), min_size=1, unique_by=lambda axis: axis % rank)


@quick
@given(SHAPES, st.sampled_from([7, 11, 13, 18, 19, 21]), st.sampled_from("fdiqB"), st.data())
def test_pad_matches_onnxruntime(shape, opset, dtype, data):
    mode = data.draw(st.sampled_from(["constant", "edge", "reflect"] + ["wrap"] * (opset >= 19)))
    axes = data.draw(st.none() | some_axes(len(shape))) if opset >= 18 else None
    before, after = [], []
    for axis in axes or range(len(shape)):
        first = data.draw(st.integers(0, shape[axis] - 1))
        left = data.draw(st.integers(1, shape[axis] - first))
        amounts = st.integers(0, left - 1 if mode in ("reflect", "wrap") else 4)
        before.append(-first or data.draw(amounts))
        after.append(first + left - shape[axis] or data.draw(amounts))
    if opset < 11:
        options = {"mode": mode, "pads": before + after, "value": 1.5}
        assert_matches_onnxruntime("Pad", opset, [sample(shape)], **options)
    else:
        inputs = [sample(shape, dtype), ints(*before, *after), np.array(7, dtype)]
        assert_matches_onnxruntime(
            "Pad", opset, inputs + ([ints(*axes)] if axes else []), mode=mode
        )


@quick
@given(lists_of(2, 1, 4), lists_of(4, 0, 9), st.sampled_from(["edge", "reflect", "wrap"]))
def test_long_pads_repeat_as_in_numpy(shape, pads, mode):
    x = sample(shape)
    expected = np.pad(x, np.reshape(pads, (2, 2)).T, mode)
    assert_same(run_op("Pad", 19, [x, ints(*pads)], mode=mode), [expected])


@quick
@given(SHAPES, st.data())
def test_center_crop_pad_matches_onnxruntime(shape, data):
    axes = data.draw(st.none() | some_axes(len(shape)))
    sizes = data.draw(lists_of(len(axes or shape), 1, 8))
    assert_matches_onnxruntime("CenterCropPad", 18, [sample(shape), ints(*sizes)], axes=axes)


@pytest.mark.parametrize(
    ("x", "value", "fill"),
    [
        (np.array(["a"], object), None, ""),
        (np.array(["a"], object), np.array("bc", object), "bc"),
        (np.array([True]), None, False),
        (ints(1), np.array(2**62 + 1), 2**62 + 1),
        (floats(1), floats(), 0),
        (floats(1), floats(-np.inf), -np.inf),
        (np.array([1j]), np.array(2 + 1j), 2 + 1j),
        (np.array([1], ml_dtypes.int4), np.array(-3, ml_dtypes.int4), -3),
        (np.array([1], ml_dtypes.float8_e5m2), np.array(0.5, ml_dtypes.float8_e5m2), 0.5),
    ],
)
def test_constant_of_every_kind(x, value, fill):
    expected = np.array([fill, x[0]], x.dtype)
    assert_same(run_op("Pad", 21, [x, ints(1, 0), value]), [expected])


def test_scalars_empty_tensors_and_crops_past_the_end():
    assert_same(run_op("Pad", 18, [sample(()), ints()]), [sample(())])
    assert_same(run_op("Pad", 18, [floats(), ints(1, 1)]), [floats(0, 0)])
    assert_same(run_op("Pad", 18, [floats(1, 2), ints(-3, 3)]), [floats(0, 0)])
    assert_same(run_op("Pad", 18, [floats(1, 2), ints(3, -4)]), [floats(0)])
    assert run_op("Pad", 18, [sample((0, 2)), ints(0, 1, 0, 1)], mode="edge")[0].shape == (0, 4)


def test_opset_1_calls_them_paddings():
    assert_same(run_op("Pad", 1, [floats(1)], paddings=[1, 0], value=2.0), [floats(2, 1)])


@pytest.mark.parametrize(
    ("x", "pads", "mode", "message"),
    [
        (floats(1), [1], "constant", "must have 2 values"),
        (floats(1), [-2, 0], "constant", "negative size"),
        (floats(1), [10**13, 0], "edge", "too large for memory"),
        (floats(), [1, 0], "edge", "no elements"),
        (floats(1), [1, 0], "mirror", "mode cannot be"),
        (floats(1), [1, 0], "wrap", "needs opset 19"),
    ],
)
def test_bad_pads_are_refused(x, pads, mode, message):
    with pytest.raises(RunError, match=message):
        run_op("Pad", 18, [x, ints(*pads)], mode=mode)


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_blocks_move_as_in_onnxruntime_and_back(mode):
    x, options = sample((2, 18, 2, 4)), {"blocksize": 3, "mode": mode}
    (image,) = assert_matches_onnxruntime("DepthToSpace", 13, [x], **options)
    assert_matches_onnxruntime("SpaceToDepth", 13, [image], blocksize=3)
    if NEWEST_OPSETS[""] >= 28:  # SpaceToDepth has no mode before.
        assert_same(run_op("SpaceToDepth", 28, [image], **options), [x])


@pytest.mark.parametrize("op_type", ["DepthToSpace", "SpaceToDepth"])
def test_blocks_must_fit(op_type):
    with pytest.raises(RunError, match="blocks of 2"):
        run_op(op_type, 13, [sample((1, 3, 3, 3))], blocksize=2)
