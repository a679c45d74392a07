import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper

from modelkit.errors import RunError
from modelkit.protos.elements import DTYPES, element_code, kind_of
from tests.support.engine import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    node_model,
    run_onnxruntime,
    run_op,
    run_ours,
    sample,
)

FIRST_OPSETS = {
    **dict.fromkeys([np.uint8, np.int8], 10),
    **dict.fromkeys([ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2], 19),
    **dict.fromkeys([ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz], 19),
    **dict.fromkeys([np.uint16, np.int16, ml_dtypes.int4, ml_dtypes.uint4], 21),
}


@st.composite
def schemes(draw):
    """An opset, a tensor's shape, a scale, a zero point and attributes."""
    dtype = draw(st.sampled_from(list(FIRST_OPSETS)))
    opset = draw(st.sampled_from([n for n in (10, 13, 19, 21, 23) if n >= FIRST_OPSETS[dtype]]))
    shape = draw(st.lists(st.integers(1, 6), max_size=3))
    scale_shape, attributes = [], {}
    if shape and opset >= 13 and draw(st.booleans()):
        axis = attributes["axis"] = draw(st.integers(-len(shape), len(shape) - 1))
        scale_shape = [shape[axis]]
        if opset >= 21 and draw(st.booleans()):
            block = attributes["block_size"] = draw(st.integers(1, shape[axis]))
            scale_shape = list(shape)
            scale_shape[axis] = -(-shape[axis] // block)
            if scale_shape == [1]:  # onnxruntime takes that scale for a scalar, and refuses it.
                del attributes["block_size"]
    real = draw(st.sampled_from("fe" if opset in (19, 21) else "f"))
    generator = np.random.default_rng(draw(st.integers(0, 99)))
    scale = np.asarray(generator.choice([0.01, 0.25, 0.3, 2], scale_shape), real)
    has_offset = kind_of(np.dtype(dtype)) != "f"
    zero_point = np.asarray(generator.integers(0, 8, scale_shape) * has_offset).astype(dtype)
    return opset, shape, scale, zero_point, attributes


@given(schemes(), st.booleans())
def test_round_trip_matches_onnxruntime(scheme, saturate):
    """The two run as a pair, since onnxruntime's Python API cannot pass most of these types."""
    opset, shape, scale, zero_point, attributes = scheme
    x = np.asarray((sample(shape) * 8).round() / 8, scale.dtype)  # Many of these are ties.
    extra = {"saturate": saturate} if opset >= 19 else {}
    inputs = [x, scale, zero_point]
    model, feeds = node_model("QuantizeLinear", opset, inputs, constant=[2], **attributes, **extra)
    model.graph.node[0].output[0] = "quantized"
    back = helper.make_node("DequantizeLinear", ["quantized", "in1", "in2"], ["out0"], **attributes)
    model.graph.node.append(back)
    assert_same(run_ours(model, feeds), run_onnxruntime(model, feeds))


@given(st.lists(st.floats(-1e4, 1e4, width=32).map(lambda x: round(x, 3)), max_size=9))
def test_dynamic_quantization_matches_onnxruntime(values):
    assert_matches_onnxruntime("DynamicQuantizeLinear", 11, [floats(*values)], outputs=3, atol=0)


def test_values_that_are_not_finite():
    x = floats(np.nan, np.inf, -np.inf, 1)
    assert_matches_onnxruntime("QuantizeLinear", 13, [x, floats(1), np.array([3], np.int8)])
    assert_matches_onnxruntime("DynamicQuantizeLinear", 11, [floats(np.nan, 1, -1)], outputs=3)


@pytest.mark.parametrize(
    ("opset", "precision", "expected"), [(21, None, 2731), (23, None, 2730), (23, 1, 2731)]
)
def test_the_precision_of_the_division(opset, precision, expected):
    inputs = [np.array(8192, np.float16), np.array(3, np.float16), np.array(0, np.int16)]
    assert run_op("QuantizeLinear", opset, inputs, precision=precision)[0] == expected


def test_int32_is_divided_and_subtracted_exactly():
    inputs = [np.array([5, 7, 2**25 + 2**24 - 1], np.int32), np.array(2, np.int32)]
    assert run_op("QuantizeLinear", 21, inputs)[0].tolist() == [2, 4, 255]
    inputs = [np.array(2**30 + 1, np.int32), np.array(2, np.float32), np.array(2**30, np.int32)]
    assert run_op("DequantizeLinear", 13, inputs)[0] == 2


def test_scales_that_are_powers_of_two():
    scale = np.array(4, ml_dtypes.float8_e8m0fnu)
    [y] = run_op("QuantizeLinear", 24, [floats(5, -99), scale], output_dtype=TensorProto.FLOAT4E2M1)
    assert y.dtype == ml_dtypes.float4_e2m1fn
    [x] = run_op("DequantizeLinear", 24, [y, scale], output_dtype=TensorProto.FLOAT16)
    assert_same(x, np.array([4, -24], np.float16))


@pytest.mark.parametrize(
    ("name", "limits"),
    [("INT2", [-2, 1]), ("UINT2", [0, 3]), ("FLOAT6E2M3", [-7.5, 7.5]), ("FLOAT6E3M2", [-28, 28])],
)
def test_the_narrowest_types_saturate(name, limits):
    if not hasattr(TensorProto, name):
        pytest.skip(f"this onnx has no {name}")
    code = getattr(TensorProto, name)
    opset = 28 if kind_of(DTYPES[code]) == "f" else 25
    inputs = [floats(-np.inf, 1e9), floats(1)]
    [y] = run_op("QuantizeLinear", opset, inputs, output_dtype=code, saturate=0)
    assert element_code(y.dtype) == code
    assert run_op("DequantizeLinear", opset, [y, floats(1)])[0].tolist() == limits


def test_empty_tensors():
    [y] = run_op("QuantizeLinear", 21, [sample([2, 0]), sample([2, 0])], block_size=4)
    assert_same(y, np.zeros((2, 0), np.uint8))


@pytest.mark.parametrize(
    ("opset", "parameters", "attributes", "message"),
    [
        (10, [floats(1, 2, 3)], {}, "before opset 13, the scale must be a scalar"),
        (13, [floats(1, 2)], {}, r"must have shape \[3\], not \[2\]"),
        (13, [floats(1, 2, 3), np.zeros(2, np.uint8)], {}, "the same shape"),
        (21, [sample([2, 1])], {"block_size": 2}, r"must have shape \[2, 2\]"),
        (21, [floats(1), np.zeros(1, np.uint8)], {"output_dtype": 3}, "output_dtype is int8"),
    ],
)
def test_bad_input(opset, parameters, attributes, message):
    with pytest.raises(RunError, match=message):
        run_op("QuantizeLinear", opset, [sample([2, 3]), *parameters], **attributes)


@pytest.mark.parametrize("opset", [19, 23, 24])
def test_infinity_saturates_in_a_fnuz_type_at_every_opset(opset):
    zero = np.zeros((), ml_dtypes.float8_e4m3fnuz)
    [y] = run_op("QuantizeLinear", opset, [floats(np.inf, -np.inf), np.ones((), np.float32), zero])
    assert y.astype(np.float32).tolist() == [240, -240]
