import numpy as np
import pytest

import modelkit as mk
from tests.support.numpy_face import assert_like_numpy

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(4, 6)).round(1)
IDS = np.array([3, 0, 3, 1, 3, 0])

pytestmark = pytest.mark.parametrize("style", ["fixed", "named by axis"])


def listed(function):
    return lambda *args: list(function(*args))


@pytest.mark.parametrize("dtype", ["float64", "float32", "int32"])
def test_quantiles(dtype, style):
    def function(x):
        for method in ("linear", "lower", "higher", "nearest", "midpoint"):
            yield np.quantile(x, np.array([0, 0.3, 0.5, 1]), 1, method=method)
        yield from (np.quantile(x, 0.25), np.percentile(x, 90, (1, 0), keepdims=True))
        yield np.percentile(x, np.array([10, 50]), 0, keepdims=True)

    x = (X * 10).astype(dtype)
    x[0, 0] = np.nan if dtype == "float32" else 1
    assert_like_numpy(listed(function), x, style=style)


def test_partitions(style):
    def function(x):
        yield np.partition(x, 2)[:, 2]
        yield np.sort(np.take_along_axis(x, np.argpartition(x, -2, 0)[-2:], 0), 0)

    assert_like_numpy(listed(function), X, style=style)


def test_bins_and_interpolation(style):
    def function(x, edges):
        for right in (False, True):
            yield from (np.digitize(x, bins, right) for bins in (edges, edges[::-1], [1, 0, -1]))
        yield from (np.interp(x, edges, edges**2), np.interp(x, [0, 1], [5, 7], -1, 9))
        yield from (np.interp([0.25, np.nan], edges, edges), np.interp(x, edges[:1], [2]))
        yield np.searchsorted(edges[::-1], x, sorter=[3, 2, 1, 0])

    assert_like_numpy(listed(function), X, np.array([-0.5, 0.1, 0.1, 0.9]), style=style)


def test_counting_and_scattering(style):
    def function(x, ids):
        yield from (np.bincount(ids), np.bincount(ids, x[0], 7), np.bincount(ids[:0], minlength=2))
        yield from np.unravel_index(x.argmax(), x.shape)
        yield np.ravel_multi_index(np.unravel_index(ids, (2, 1, 2)), (2, 1, 2))
        for ufunc in (np.add, np.subtract, np.multiply, np.maximum, np.minimum):
            y = x.copy()
            ufunc.at(y, ids, x[1])
            ufunc.at(y, (slice(1, None), ids), 2)
            yield y
        np.put_along_axis(x, x.argmax(1, keepdims=True), 9, 1)
        np.put_along_axis(x, ids[:2], x[0, :2].copy(), None)
        yield x.astype(np.result_type(x, ids, 1.0))

    assert_like_numpy(listed(function), X, IDS, style=style)


def test_linear_systems(style):
    def function(a, b):
        yield from (np.linalg.solve(a, b), np.linalg.solve(a[0], b[:, 0]), np.linalg.inv(a))
        yield from (np.linalg.det(a), *np.linalg.slogdet(a), np.linalg.det(a * 0))
        yield from (np.linalg.matrix_power(a, n) for n in (0, -2))

    a = RANDOM.normal(size=(2, 3, 3))
    a[0, 0, 0] = 0
    assert_like_numpy(listed(function), a, X[:3, :2], style=style)


def test_corners_of_types_and_axes(style):
    def function(image, number):
        yield from (image / 255.0, np.sinc(image), np.sum(number, -1), np.max(number, 0))

    assert_like_numpy(listed(function), IDS.astype(np.uint8), np.array(3.0), style=style)


def test_strings_are_added(style):
    model = mk.trace(lambda s: "<" + s + s, mk.string[2 if style == "fixed" else "N"])
    assert model.run({"s": ["a", ""]})["output"].tolist() == ["<aa", "<"]
