import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from modelkit.errors import RunError
from modelkit.protos.elements import DTYPES, element_code
from modelkit.protos.versions import NEWEST_OPSETS
from tests.support.engine import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    ints,
    run_op,
    sample,
)

NEWEST = NEWEST_OPSETS[""]
COMMON = [bool, np.int8, np.uint16, np.int64, np.float16, np.float32, np.float64, object]


def cast(x, dtype, opset=NEWEST, **attributes):
    return run_op("Cast", opset, [x], to=element_code(np.dtype(dtype)), **attributes)[0]


def test_every_pair_of_types():
    dtypes = [dtype for dtype in DTYPES.values() if dtype.kind != "c"]
    for source, target in itertools.product(dtypes, dtypes):
        for shape in [(), (0,), (2,)]:
            x, expected = (np.full(shape, "1" if t.kind == "O" else 1, t) for t in (source, target))
            assert_same(cast(x, target), expected)


@pytest.mark.parametrize(("source", "target"), list(itertools.product(COMMON[:-1], COMMON)))
def test_common_types_agree_with_onnxruntime(source, target):
    x = sample((9,), source)
    x = abs(x) if target is np.uint16 else x
    assert_matches_onnxruntime("Cast", 21, [x], to=element_code(np.dtype(target)))


def test_strings():
    texts = np.array(["+inf", "-INF", "NaN", "1E2", "-1.5"], object)
    assert_same(cast(texts, np.float32), floats(np.inf, -np.inf, np.nan, 100, -1.5))
    assert cast(cast(texts, np.float32), object).tolist() == ["INF", "-INF", "NaN", "100", "-1.5"]
    for exact in (ints(2**62 + 1, -(2**63)), np.array([2**64 - 1], np.uint64)):
        assert_same(cast(cast(exact, object), exact.dtype), exact)
    assert_same(cast(np.array(["100.5"], object), np.int32), np.int32([100]))
    with pytest.raises(RunError, match="Hello"):
        cast(np.array(["Hello"], object), np.float32)


def test_doubles_are_rounded_once():
    assert cast(np.array([1 + 2**-8 + 2**-40]), ml_dtypes.bfloat16) == 1 + 2**-7


@pytest.mark.parametrize(
    ("dtype", "opset", "saturate", "expected"),
    [
        (ml_dtypes.float8_e4m3fn, 21, 1, [448, -448]),
        (ml_dtypes.float8_e4m3fn, 21, 0, [np.nan, np.nan]),
        (ml_dtypes.float8_e5m2, 21, 0, [np.inf, -np.inf]),
        (ml_dtypes.float8_e4m3fnuz, 23, 1, [240, np.nan]),
        (ml_dtypes.float8_e4m3fnuz, 24, 1, [240, -240]),
    ],
)
def test_saturation(dtype, opset, saturate, expected):
    result = cast(floats(1e6, -np.inf), dtype, opset, saturate=saturate)
    assert_same(result.astype(np.float32), floats(*expected))


@pytest.mark.parametrize(
    ("round_mode", "saturate", "expected"),
    [
        ("up", 1, [2, 4, 4, 2.0**-127, 2.0**127]),
        ("down", 1, [2, 2, 2, 2.0**-127, 2.0**127]),
        ("nearest", 0, [2, 2, 4, np.nan, np.nan]),
    ],
)
def test_powers_of_two(round_mode, saturate, expected):
    x = floats(2, 2.5, 3, 0, np.inf)
    result = cast(x, ml_dtypes.float8_e8m0fnu, saturate=saturate, round_mode=round_mode)
    assert_same(result.astype(np.float32), floats(*expected), atol=0)


def test_an_equal_dtype_is_the_same_type():
    x = np.array([1000], np.dtype(np.int64).newbyteorder("<"))
    assert_same(run_op("Cast", 21, [x.repeat(200)], to=1, constant=[0]), [floats(1000).repeat(200)])
    assert_same(cast(x, np.float32), floats(1000))


def test_opset_1_names_the_type():
    assert_same(run_op("Cast", 1, [floats(1.5)], to="INT64"), [ints(1)])


@pytest.mark.skipif(NEWEST < 26, reason="BitCast came with opset 26")
def test_bit_cast():
    nibbles = np.array([-1, 3], ml_dtypes.int4)
    expected = np.array([15, 3], ml_dtypes.uint4)
    assert_same(run_op("BitCast", 26, [nibbles], to=TensorProto.UINT4), [expected])
    with pytest.raises(RunError, match="int4 and int8 differ in width"):
        run_op("BitCast", 26, [nibbles], to=TensorProto.INT8)
