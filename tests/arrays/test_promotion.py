import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import modelkit as mk
from modelkit.errors import UnsupportedError
from tests.arrays.calls import on_arrays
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


def others(x):
    """What may stand beside an array: numbers, sizes, and lists of them and of its elements."""
    n = x.shape[0]
    return 2, 2.5, n, [1, 2, 3], np.ones(3, np.int16), [n, 1, n], [x[0], 0.5, n]


MIXING_BY_NAME = """
    add divide hypot power less where clip append concatenate stack dot inner outer vdot kron cross
    convolve matmul add.outer linspace average quantile searchsorted isclose
"""


@pytest.mark.parametrize("name", MIXING_BY_NAME.split())
def test_numbers_give_way_only_where_numpys_do(name):
    def call(function, pair):
        if name in ("concatenate", "stack"):
            return function(pair)
        if name == "average":
            return function(pair[0], weights=pair[1])
        return function(*[True] * (name == "where"), *pair, *[None] * (name == "clip"))

    function, checked = operator.attrgetter(name)(np), 0
    for dtype in (mk.uint8, mk.float32):
        array = np.ones(3, dtype.dtype)
        x = mk.Graph("g", promote=True).input("x", dtype["N"])
        for plain, other in zip(others(array), others(x), strict=True):
            for way in (1, -1):
                if expected := on_arrays(call, function, (array, plain)[::way]):
                    result = mk.script(call)(function, (x, other)[::way])
                    assert result.dtype == expected[0].dtype, (dtype, plain, way)
                    checked += 1
    assert checked


def test_lists_of_values_promote():
    def function(f, i):
        yield from (np.array([f[0], 0.1]), np.array([i[0], f[0]]), np.array([[i[0], 1], [2, 3]]))
        yield from (np.array([f, i]), np.array([f.shape[0], 0.1]), np.array([f[0], 7], np.int8))
        yield from (
            np.sum([f, i], 0),
            i * np.prod(i.shape),
            i + np.sum(i.shape),
            np.diff(i, 1, 0, 0),
        )

    f, i = np.float32([1.5, 2]), np.uint8([200, 100])
    listed = mk.script(lambda f, i: list(function(f, i)))
    assert_like_numpy(listed, f, i, style="named by size", promote=True)


def test_a_size_or_a_plain_array_may_be_any_argument():
    table = np.arange(3.0)

    @mk.script
    def function(x):
        n = x.shape[0]
        moved = np.tile(table, n), np.roll([1, 2, 3], n), np.pad(table, n), np.tril(table, n)
        return *moved, np.zeros_like(table, shape=(n,)), np.sort([n, 1]), np.round(n), np.sinc(n)

    assert_like_numpy(function, np.ones(2), style="named by size", promote=True)


def test_a_product_of_sizes_is_still_a_size():
    x = mk.trace(lambda x: x.reshape(np.prod(x.shape[:2]), -1), mk.float32["B", "S", 8])
    assert x.outputs == {"output": mk.float32["B*S", 8]}


@pytest.mark.parametrize(
    "wrapping",
    [
        lambda x: x + [200, 200, 200],  # noqa: RUF005
        lambda x: x * [x[0], 200, 200],
        lambda x: np.dot(x, [77, 150, 29]),
        lambda x: np.dot(x, 2),
        lambda x: np.concatenate([[0], x]),
        lambda x: np.append(x, 0),
        lambda x: np.maximum(x, range(3)),
    ],
)
def test_without_promote_a_literal_never_makes_an_integer_wrap_round(wrapping):
    g = mk.Graph("g")
    with pytest.raises(UnsupportedError, match="uint8 and int64"):
        wrapping(g.input("x", mk.uint8[3]))
    assert wrapping(g.input("y", mk.float32[3])).dtype == np.float32


def test_without_promote_integers_are_still_compared_with_lists():
    def function(x):
        return x == [1, 300, -1], x < 300, np.isin(x, [2, 258]), np.digitize(x, [2, 300])

    assert_like_numpy(function, np.uint8([1, 2, 255]))
