import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import modelkit as mk
from tests.support.numpy_face import ALL, arrays, assert_like_numpy, examples

TYPES = [name for name in ALL if name != "float16"]


def assigned(a, b):
    a = a.copy()
    a[:2] = abs(b[:2])
    return a


MIXING = [np.add, np.subtract, np.multiply, np.divide, np.floor_divide, np.remainder, np.hypot]
MIXING += [np.less, np.equal, np.not_equal, np.maximum, np.bitwise_or, np.outer, np.isin, assigned]
MIXING += [lambda a, b: np.where(a > 1, a, b), lambda a, b: np.concatenate([a, b]), operator.iadd]
MIXING += [lambda a, b: np.clip(a, b, 5), lambda a, b: a @ (b * 1.0), np.convolve]


@examples(60)
@given(st.sampled_from(MIXING), arrays(TYPES, (3,), False), arrays(TYPES, (3,), False))
def test_two_types_give_numpys_result(function, a, b):
    assert_like_numpy(function, a, b, promote=True)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "uint64", "float32"])
def test_numbers_lists_and_symbols(dtype):
    def function(x):
        n = x.shape[0]
        yield from (x * (x > 0), x * np.hanning(3), x + 1, x * 0.5, x / 2, x * np.float64(2))
        yield from (x * [1, 2, 3], x + np.int8(1), x + n, x * n**0.5, x / np.sqrt(n))
        yield from (np.where(x > 0, 1.0, 0.0), x < 300, x == -1, -1 < x)  # noqa: SIM300

    x = np.array([0, 1, 2], dtype)
    assert_like_numpy(lambda x: list(function(x)), x, style="named by size", promote=True)


def test_signed_and_unsigned_compare_exactly():
    a, b = np.array([-1, 2**62 + 1, 5]), np.array([2**64 - 1, 2**62, 5], np.uint64)
    assert_like_numpy(lambda a, b: (a == b, a > b, b <= a), a, b, promote=True)


def test_operators_and_lossy_updates_are_still_refused():
    g = mk.Graph("g", promote=True)
    x, i = g.input("x", mk.float32[2]), g.input("i", mk.int64[2])
    with pytest.raises(mk.BuildError, match="astype"):
        x.Add(i)
    with pytest.raises(mk.BuildError, match="cannot be stored in i"):
        i += x
