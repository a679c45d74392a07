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
from tests.support.windows import lists_of, quick, windows

FLAGS = st.integers(0, 1)
SEEDS = st.integers(0, 99)
PADDINGS = ["zeros", "border", "reflection"]


@quick
@given(st.integers(2, 3), st.sampled_from(PADDINGS), FLAGS, SEEDS, st.data())
def test_grid_sample_matches_onnxruntime(rank, padding, aligned, seed, data):
    mode = data.draw(st.sampled_from(["nearest", "linear"] + ["cubic"] * (rank == 2)))
    x = sample((2, 3, *data.draw(lists_of(rank, 2, 5))))
    grid = sample((2, *data.draw(lists_of(rank, 1, 3)), rank), seed=seed) / 2
    if data.draw(st.booleans()):  # Quarters fall on ties and on the edges.
        grid = np.round(grid * 4) / 4
    options = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
    assert_matches_onnxruntime("GridSample", 20, [x, grid], atol=1e-4, **options)


@quick
@given(st.integers(2, 3), FLAGS, st.data())
def test_affine_grid_matches_onnxruntime(rank, aligned, data):
    inputs = [sample((2, rank, rank + 1)), ints(2, 3, *data.draw(lists_of(rank, 1, 9)))]
    assert_matches_onnxruntime("AffineGrid", 20, inputs, align_corners=aligned, atol=1e-5)


@quick
@given(windows(auto_pads=()), st.integers(1, 2), st.integers(1, 3), st.booleans())
def test_deform_conv(case, group, offset_group, masked):
    """With no offsets it is Conv at every rank. onnxruntime has it for images only."""
    sizes, window = case
    kernel = window["kernel_shape"]
    x, w, bias = sample((2, 6, *sizes)), sample((4, 6 // group, *kernel)), sample(4)
    (y,) = run_op("Conv", 19, [x, w, bias], group=group, **window)
    mask = sample((2, offset_group * np.prod(kernel), *y.shape[2:]))
    offset = sample((2, mask.shape[1] * len(sizes), *y.shape[2:]), seed=1)
    options = {"group": group, "offset_group": offset_group, **window}
    assert_same(run_op("DeformConv", 19, [x, w, 0 * offset, bias], **options), [y], atol=1e-3)
    if len(sizes) == 2:
        inputs = [x, w, offset, bias, mask if masked else None]
        assert_matches_onnxruntime("DeformConv", 19, inputs, atol=1e-3, **options)


@quick
@given(st.sampled_from([10, 16]), st.sampled_from(["avg", "max"]), lists_of(3, 0, 3), SEEDS, FLAGS)
def test_roi_align_matches_onnxruntime(opset, mode, counts, seed, shifted):
    corners = sample((3, 2), seed=seed) + 2
    rois = np.hstack([corners, corners + 2 * abs(sample((3, 2), seed=seed + 1))])
    options = {"output_height": counts[0] + 1, "output_width": counts[1] + 1, "mode": mode}
    options |= {"sampling_ratio": counts[2], "spatial_scale": 0.75}
    if opset >= 16 and not shifted:
        options["coordinate_transformation_mode"] = "output_half_pixel"
    inputs = [sample((2, 2, 6, 7)), rois, ints(1, 0, 1)]
    assert_matches_onnxruntime("RoiAlign", opset, inputs, atol=1e-4, **options)


@quick
@given(lists_of(4, -4, 18), st.sampled_from([[1, 1], [2, 4], [3, 2]]), st.sampled_from([0.5, 1.0]))
def test_max_roi_pool_matches_onnxruntime(corners, bins, scale):
    inputs = [sample((2, 2, 6, 7)), floats(1, *corners)[None]]
    assert_matches_onnxruntime("MaxRoiPool", 13, inputs, pooled_shape=bins, spatial_scale=scale)


def test_opset_16_names_its_modes_for_images():
    inputs = [sample((1, 2, 4, 4)), sample((1, 3, 3, 2)) / 4]
    for mode in (None, "bicubic"):
        assert_matches_onnxruntime("GridSample", 16, inputs, mode=mode, atol=1e-5)


@pytest.mark.parametrize(
    ("x", "mode", "expected"),
    [
        (np.array(["a", "b"], object), "nearest", ["a", "b", ""]),
        (ints(2**62 + 1, 3), "nearest", [2**62 + 1, 3, 0]),
        (np.array([0, 10], np.uint8), "linear", [0, 7, 0]),
        (np.array([2, 10], np.float16), "linear", [2, 8, 0]),
        (floats(2, np.inf), "linear", [2, np.inf, 0]),
    ],
)
def test_grid_sample_of_every_kind(x, mode, expected):
    inputs = [x.reshape(1, 1, 2), floats(-1, 0.5, np.inf).reshape(1, 3, 1)]
    outputs = run_op("GridSample", 22, inputs, mode=mode, align_corners=1)
    assert_same(outputs, [np.array([[expected]], x.dtype)])


@pytest.mark.parametrize("padding", PADDINGS)
def test_a_nan_in_the_grid_gives_nan(padding):
    inputs = [floats(1, 1).reshape(1, 1, 2), floats(np.nan, 0).reshape(1, 2, 1)]
    (y,) = run_op("GridSample", 22, inputs, padding_mode=padding)
    assert_same(y[0, 0], floats(np.nan, 1))


def test_empty_tensors():
    x = sample((1, 2, 3, 3))
    assert run_op("GridSample", 22, [x, sample((1, 0, 4, 2))])[0].shape == (1, 2, 0, 4)
    assert run_op("RoiAlign", 22, [x, sample((0, 4)), ints()])[0].shape == (0, 2, 1, 1)
    assert run_op("MaxRoiPool", 22, [x, sample((0, 5))], pooled_shape=[2, 2])[0].shape[0] == 0
    assert run_op("AffineGrid", 20, [sample((0, 2, 3)), ints(0, 1, 2, 3)])[0].shape == (0, 2, 3, 2)
    inputs = [x[:0], sample((4, 2, 2, 2)), sample((0, 8, 2, 2))]
    assert run_op("DeformConv", 22, inputs)[0].shape == (0, 4, 2, 2)


@pytest.mark.parametrize(
    ("op_type", "inputs", "message"),
    [
        ("GridSample", [sample((1, 2, 2, 3))], "the grid must have"),
        ("RoiAlign", [sample((1, 4)), ints(1)], "batch index 1 is out of range"),
        ("RoiAlign", [floats(0, 0, np.nan, 1)[None], ints(0)], "finite"),
        ("RoiAlign", [floats(0, 0, 1e9, 1e9)[None], ints(0)], "too large for memory"),
        ("DeformConv", [sample((1, 1, 2, 2)), sample((1, 4, 2, 2))], "offset must have shape"),
    ],
)
def test_bad_input_is_refused(op_type, inputs, message):
    with pytest.raises(RunError, match=message):
        run_op(op_type, 22, [sample((1, 1, 3, 3)), *inputs])
