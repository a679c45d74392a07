import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given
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
from tests.support.windows import lists_of, quick

SCALES = st.lists(st.sampled_from([0.3, 0.5, 0.6, 0.7, 1, 1.25, 1.5, 2, 3]), min_size=2, max_size=2)
TRANSFORMS = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


@st.composite
def resizes(draw, sizes):
    """An opset, the inputs and the attributes that say where an image is sampled."""
    opset = draw(st.sampled_from([11, 13, 18, 19]))
    transform = draw(st.sampled_from(TRANSFORMS + ["half_pixel_symmetric"] * (opset >= 19)))
    options = {"coordinate_transformation_mode": transform}
    old = draw(st.lists(sizes, min_size=2, max_size=2))
    x, scales = sample((2, 2, *old)), draw(SCALES)
    if draw(st.booleans()):
        # onnxruntime copies an axis that keeps its size, whatever the scale.
        assume(all(s == 1 or int(n * s) not in (0, n) for n, s in zip(old, scales, strict=True)))
        return opset, [x, floats(), floats(1, 1, *scales)], options
    new = draw(st.lists(sizes, min_size=2, max_size=2))
    if opset < 18:
        return opset, [x, floats(), floats() if opset == 11 else None, ints(2, 2, *new)], options
    options["axes"] = draw(st.sampled_from([[2, 3], [3, 2]]))
    return opset, [x, None, None, ints(*new)], options


@quick
@given(resizes(st.integers(1, 9)), st.sampled_from(["linear", "cubic"]), st.data())
def test_blending_matches_onnxruntime(case, mode, data):
    opset, inputs, options = case
    if mode == "cubic":
        options["cubic_coeff_a"] = data.draw(st.sampled_from([-0.75, -0.5]))
        options["exclude_outside"] = data.draw(st.integers(0, 1))
    if opset >= 18:
        options["antialias"] = data.draw(st.integers(0, 1))
    assert_matches_onnxruntime("Resize", opset, inputs, mode=mode, atol=1e-4, **options)


@quick
@given(resizes(st.sampled_from([1, 2, 4, 8, 16])), st.sampled_from(ROUNDINGS))
def test_nearest_matches_onnxruntime(case, rounding):
    """The ratios of these sizes are exact in float32, so onnxruntime sees the ties as we do."""
    opset, inputs, options = case
    assert_matches_onnxruntime("Resize", opset, inputs, nearest_mode=rounding, **options)


@quick
@given(lists_of(2, 2, 9), lists_of(2, 2, 9), st.sampled_from(["not_larger", "not_smaller"]))
def test_aspect_ratio_policies_match_onnxruntime(old, new, policy):
    inputs = [sample((1, 2, *old)), None, None, ints(*new)]
    options = {"axes": [2, 3], "keep_aspect_ratio_policy": policy, "mode": "linear"}
    assume(
        not set(enumerate(old))
        & set(enumerate(run_op("Resize", 18, inputs, **options)[0].shape[2:]))
    )
    assert_matches_onnxruntime("Resize", 18, inputs, atol=1e-4, **options)


@quick
@given(lists_of(4, -3, 11), lists_of(2, 1, 3), st.sampled_from(["nearest", "linear", "cubic"]))
def test_crop_and_resize_matches_onnxruntime(eighths, new, mode):
    top, left, bottom, right = np.divide(eighths, 8)
    roi = floats(0, 0, top, left, 1, 1, bottom, right)
    inputs = [sample((1, 2, 5, 6)), roi, None, ints(1, 2, *new)]
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    assert_matches_onnxruntime("Resize", 13, inputs, mode=mode, atol=1e-4, **options)


@quick
@given(lists_of(2, 4, 10), SCALES, st.sampled_from(["nearest", "linear"]), st.sampled_from("fi"))
def test_opset_10_and_upsample_match_onnxruntime(sizes, scales, mode, dtype):
    x, scales = sample((1, 2, *sizes), dtype), floats(1, 1, *scales)
    assume(mode == "nearest" or dtype == "f" or set(scales) <= {0.5, 1, 2})
    assert_matches_onnxruntime("Resize", 10, [x, scales], mode=mode, atol=1e-4)
    if min(scales) >= 1:
        (y,) = assert_matches_onnxruntime("Upsample", 9, [x, scales], mode=mode, atol=1e-4)
        assert_same(run_op("Upsample", 7, [x], mode=mode, scales=scales.tolist()), [y])
        factors = {"height_scale": float(scales[2]), "width_scale": float(scales[3])}
        assert_same(run_op("Upsample", 1, [x], mode=mode.replace("li", "bili"), **factors), [y])


@quick
@given(st.integers(1, 60), st.integers(1, 60))
def test_ties_are_exact_for_any_sizes(old, new):
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    outputs = run_op("Resize", 13, [np.arange(old), None, None, ints(new)], **options)
    assert_same(outputs, [np.arange(new) * old // new])


def test_tf_half_pixel_for_nn():
    options = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    assert_matches_onnxruntime("Resize", 11, [sample((4, 6)), floats(), floats(2, 0.5)], **options)


def test_a_roi_shortens_the_output_of_scales():
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": "linear"}
    outputs = run_op("Resize", 13, [floats(0, 2, 4), floats(0, 0.5), floats(2)], **options)
    assert_same(outputs, [floats(0, 1, 2)])


@pytest.mark.parametrize("x", [np.array(["a", "b"], object), ints(2**62 + 1, 1), np.array([1j, 2])])
def test_nearest_only_copies(x):
    assert_same(run_op("Resize", 19, [x, None, floats(2)]), [x.repeat(2)])


@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, np.complex64, np.int64, np.uint8]
)
def test_linear_keeps_the_type(dtype):
    outputs = run_op("Resize", 19, [np.array([0, 8], dtype), None, floats(2)], mode="linear")
    assert_same(outputs, [np.array([0, 2, 6, 8], dtype)])


def test_integers_saturate_and_stay_level():
    x = np.array([0] * 4 + [255] * 4, np.uint8)
    (y,) = run_op("Resize", 19, [x, None, None, ints(70)], mode="cubic")
    assert (y[:30].tolist(), y[40:].tolist()) == ([0] * 30, [255] * 30)


def test_an_infinity_with_no_weight_has_no_effect():
    options = {"coordinate_transformation_mode": "align_corners", "mode": "linear"}
    outputs = run_op("Resize", 19, [floats(1, np.inf), None, None, ints(3)], **options)
    assert_same(outputs, [floats(1, np.inf, np.inf)])


def test_empty_tensors_and_scalars():
    assert run_op("Resize", 19, [sample((0, 2)), None, floats(1, 2)])[0].shape == (0, 4)
    assert run_op("Resize", 19, [sample((3, 2)), None, None, ints(0, 2)])[0].shape == (0, 2)
    assert_same(run_op("Resize", 19, [sample(()), None, floats()]), [sample(())])


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ([sample(2)], {}, "either scales or sizes"),
        ([sample(2), None, floats(2), ints(4)], {}, "not both"),
        ([sample(2), None, floats(2, 2)], {}, "must have 1 values"),
        ([sample(2), None, floats(np.nan)], {}, "positive and finite"),
        ([sample(2), None, floats(1e30)], {}, "too large for memory"),
        ([sample(2), None, None, ints(-1)], {}, "0 or more"),
        ([sample(0), None, None, ints(2)], {}, "empty tensor cannot"),
        ([sample(2), None, floats(2)], {"mode": "area"}, "mode cannot be 'area'"),
        ([sample(2, object), None, floats(2)], {"mode": "linear"}, "strings cannot"),
    ],
)
def test_bad_input_is_refused(inputs, attributes, message):
    with pytest.raises(RunError, match=message):
        run_op("Resize", 19, inputs, **attributes)
