import ml_dtypes
import numpy as np
import pytest
from scipy import sparse

from modelkit.errors import RunError
from tests.support.engine import assert_same, floats, ints, session, text_model


def fed(type, value):
    return session(text_model(f"g ({type} x) => (x) {{ }}")).run(None, {"x": value})[0]


def texts(*values):
    return np.array(values, object)


@pytest.mark.parametrize(
    ("type", "value", "expected"),
    [
        ("float[2]", [1, 0.1], floats(1, 0.1)),
        ("float[N]", [], floats()),
        ("float[1]", floats(1).astype(">f4"), floats(1)),
        ("double", 0.1, np.array(0.1)),
        ("float", np.float32(2), np.array(2, np.float32)),
        ("int64[2]", (2**62 + 1, 3.0), ints(2**62 + 1, 3)),
        ("bool", True, np.array(True)),
        ("bfloat16[1]", [1.5], np.array([1.5], ml_dtypes.bfloat16)),
        ("string[2]", np.array(["a", "bc"]), texts("a", "bc")),
        ("string[2]", [b"a", "é"], texts("a", "é")),
        ("seq(float[N])", ([1], floats(1, 2)), [floats(1), floats(1, 2)]),
        ("optional(float[1])", None, None),
        ("optional(float[1])", [1], floats(1)),
        ("map(string, float)", {"a": 1}, {"a": 1.0}),
        ("sparse_tensor(float[1,2])", sparse.csr_array(floats([0, 1])), floats([0, 1])),
    ],
)
def test_values_are_converted_when_nothing_is_lost(type, value, expected):
    assert_same(fed(type, value), expected)


@pytest.mark.parametrize(
    ("type", "value", "message"),
    [
        ("float[2]", np.zeros(2), r"double \(float64\) elements"),
        ("float[2]", floats([1, 2]), "rank 2, not 1"),
        ("float[N,2]", floats([1, 2, 3]), "dimension 1 is 3, not 2"),
        ("float[N,N]", floats([1, 2]), "N is 2, but N is 1"),
        ("int64[1]", [1.5], "1.5 does not fit"),
        ("uint8", 256, "256 does not fit"),
        ("float", 2**24 + 1, "16777217 does not fit"),
        ("float", 1e300, "does not fit"),
        ("float8e4m3fn", 1000.0, "does not fit"),
        ("float[2]", ["a", "b"], "not strings"),
        ("string[1]", [1], "expected strings"),
        ("float[2,2]", [[1], [1, 2]], "equally long"),
        ("float[1]", None, "NoneType"),
        ("seq(float[1])", floats(1), "expected a list"),
        ("seq(float[1])", [ints(1)], "int64"),
        ("map(int64, float)", {"a": 1}, "not strings"),
        ("map(int64, float)", [], "expected a dict"),
    ],
)
def test_wrong_values_are_refused(type, value, message):
    with pytest.raises(RunError, match=f"input 'x' must be .*{message}"):
        fed(type, value)


def test_a_named_dimension_has_one_size_across_inputs():
    ready = session(text_model("g (float[N] a, float[N] b) => (y) { y = Add(a, b) }"))
    with pytest.raises(RunError, match=r"input 'b' .* N is 1, but N is 2 in input 'a'"):
        ready.run(None, {"a": [1, 2], "b": [1]})


def test_an_optional_input_may_be_left_out():
    ready = session(text_model("g (optional(float) x) => (y) { y = OptionalHasElement(x) }"))
    assert [ready.run(None, feeds)[0] for feeds in ({}, {"x": 1})] == [False, True]
