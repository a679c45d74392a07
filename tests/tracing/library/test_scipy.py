"""SciPy's compiled functions, and those that its source builds on them, agree with SciPy."""

import math

import numpy as np
import pytest
from numpy.linalg import LinAlgError
from scipy import fft, linalg, ndimage, signal, special
from scipy.spatial import distance

import modelkit as mk
from tests.support.both_runtimes import Traced, assert_agrees

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape)


SQUARE = normal(4, 4) + 6 * np.eye(4)
"""Each of its triangles stands for another positive definite matrix."""
TALL, IMAGE, WAVES = normal(6, 3), normal(5, 7), normal(2, 30)
BYTES = RANDOM.integers(0, 256, (9, 12)).astype(np.uint8)
BYTES[:, :7] = 100  # Where it is flat, the last bit of a sum decides between 99 and 100.


@pytest.mark.parametrize("structure", [None, "sym", "pos"])
def test_solve(structure):
    def function(a, b):
        lower = linalg.solve(a, b[:, 0], lower=True, assume_a=structure)
        return lower, linalg.solve(a, b, assume_a=structure, transposed=True)

    assert_agrees(function, SQUARE, normal(4, 2), atol=1e-14)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-14)])
def test_triangles(dtype, tolerance):
    def function(a, b):
        return (
            linalg.solve_triangular(a, b),
            linalg.solve_triangular(a, b[:, 0], "T", lower=True, unit_diagonal=True),
            linalg.cholesky(a),
            linalg.cho_solve(linalg.cho_factor(a), b),
            linalg.cho_solve(linalg.cho_factor(a, lower=True), b[:, 0]),
        )

    assert_agrees(function, SQUARE.astype(dtype), normal(4, 2).astype(dtype), atol=tolerance)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, s: (linalg.inv(s), linalg.det(s)),
        lambda a, s: (linalg.qr(a), linalg.qr(a, mode="economic"), linalg.qr(a, mode="r")),
        lambda a, s: [abs(part) for part in linalg.svd(a, full_matrices=False)],
        lambda a, s: (linalg.pinv(a), linalg.svdvals(a), linalg.eigvalsh(s)),
        lambda a, s: linalg.lstsq(a, a[:, 0] ** 2),
        lambda a, s: linalg.eigh(s, lower=False, eigvals_only=True, subset_by_index=(1, 2)),
        lambda a, s: [abs(part) for part in linalg.eigh(s, s.T)],
    ],
)
def test_decompositions(function):
    assert_agrees(function, TALL, SQUARE, rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize(
    ("function", "a", "error", "reason"),
    [
        (lambda a: linalg.solve(a, a), SQUARE * np.inf, ValueError, "infs or NaNs"),
        (lambda a: linalg.solve(a, a), SQUARE * 0, LinAlgError, "Singular"),
        (lambda a: linalg.solve(a, a, assume_a="pos"), -SQUARE, LinAlgError, "positive"),
        (lambda a: linalg.solve_triangular(a, a), np.triu(SQUARE, 1), LinAlgError, "singular"),
        (lambda a: linalg.cho_factor(a)[0], -SQUARE, LinAlgError, "positive"),
        (lambda a: distance.cdist(a, a.T), TALL[:, :1], ValueError, "columns"),
    ],
)
def test_failures(function, a, error, reason):
    Traced(function, a, free=True).assert_fails(error, reason, a)


EDGES = [0.0, -0.0, np.inf, np.nan, 1e-30, -1e-30, 1e30]
REALS = np.r_[EDGES, np.arange(-30, 180, 0.5), normal(300) * 5, RANDOM.uniform(-160, 170, 100)]
CHANCES = np.r_[
    EDGES, 0.5, 1, -1, RANDOM.random(200), np.logspace(-300, 0), 1 - np.logspace(-16, 0)
]


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-6), (np.float64, 1e-14)])
@pytest.mark.parametrize(
    ("function", "x", "atol"),
    [
        (special.gamma, REALS, 0),
        (special.gammaln, REALS, 1e-14),  # These two cross 0, where SciPy loses digits too.
        (special.digamma, REALS, 1e-14),
        (special.ndtri, CHANCES, 0),
        (special.erfinv, np.r_[CHANCES, -CHANCES], 0),
    ],
)
def test_special_functions(function, x, atol, dtype, rtol):
    x, atol = x.astype(dtype), max(atol, np.finfo(dtype).smallest_subnormal)
    Traced(lambda x: function(x), x, free=True).assert_agrees(x, rtol=rtol, atol=atol)


def test_betaln():
    x = np.array([0, 0.3, 1, 2, 7.5, 20, 1e12, -0.75, -5.25])
    assert_agrees(lambda x: special.betaln(x[:, None], x), x[:6], rtol=1e-13, atol=1e-14)
    assert_agrees(lambda x: special.betaln(x, 2.5), x, rtol=1e-13)


def test_factorials_are_exact():
    assert_agrees(lambda x: (special.gamma(x), special.gammaln(x[:2])), np.arange(1, 24))
    assert_agrees(lambda x: (math.gamma(x), math.lgamma(x)), np.array(-2.5), rtol=1e-13)


def test_distances():
    metrics = "euclidean sqeuclidean cityblock chebyshev cosine correlation hamming minkowski"

    def function(a, b):
        found = [distance.cdist(a, b, metric) for metric in metrics.split()]
        return found, distance.pdist(a), distance.pdist(b[:1]), distance.pdist(a, "minkowski", p=3)

    assert_agrees(function, TALL.astype(np.float32), TALL.round(), rtol=1e-14, atol=1e-15)


@pytest.mark.parametrize(
    ("b", "a"), [([1, -0.97, 0.5], [2]), ([0.5], [2, -1, 0.3]), ([1, 2, 3], [1, 0.5]), ([2], [1])]
)
def test_lfilter(b, a):
    def function(x, zi):
        return signal.lfilter(b, a, x), signal.lfilter(b, a, x.T, 0, zi)

    zi = normal(max(len(a), len(b)) - 1, 2)
    assert_agrees(function, WAVES.astype(np.float32), zi, atol=1e-13)


def test_lfilter_with_coefficients_as_inputs():
    arrays = map(np.float32, ([1, 2], [2, -1, 0.3], WAVES))
    assert_agrees(lambda b, a, x: signal.lfilter(b, a, x), *arrays, atol=1e-5)


def test_sosfilt():
    sos = signal.butter(4, 0.2, output="sos")
    function = lambda x, zi: (signal.sosfilt(sos, x), signal.sosfilt(sos, x.T, 0, zi))  # noqa: E731
    assert_agrees(function, WAVES, normal(2, 2, 2), atol=1e-13)


def test_what_scipy_builds_on_filters_and_transforms():
    b, a = signal.butter(3, 0.2)

    def function(x):
        assert len(x) > 12
        spectrum = fft.rfft(x, norm="ortho", workers=1)
        filtered = signal.filtfilt(b, a, x), signal.savgol_filter(x, 7, 2), signal.fftconvolve(x, b)
        return filtered, abs(spectrum), fft.next_fast_len(len(x) + 1)

    assert_agrees(function, WAVES[0], atol=1e-12)


def test_nothing_is_filtered_to_nothing():
    function = lambda x: (signal.lfilter([1], [2, 1], x), ndimage.sobel(x))  # noqa: E731
    assert_agrees(function, np.zeros((2, 0)))


@pytest.mark.parametrize("boundary", ["fill", "wrap", "symm"])
def test_convolve2d(boundary):
    def function(x, kernel):
        found = [signal.convolve2d(x, kernel, mode, boundary, 2) for mode in ("full", "same")]
        return found, signal.convolve2d(kernel, x, "valid")

    assert_agrees(function, IMAGE, normal(3, 4), atol=1e-13)


@pytest.mark.parametrize("mode", ["reflect", "mirror", "nearest", "wrap", "constant"])
@pytest.mark.parametrize("image", [IMAGE.astype(np.float32), BYTES], ids=["float32", "uint8"])
def test_the_edges_of_an_image(image, mode):
    long, kernel = np.cos(np.arange(14)), np.array([[1, 0], [-2, 0.5], [3, 1]])

    def function(x):
        options = {"mode": mode, "cval": 2.5}
        return (
            ndimage.correlate1d(x, long, 0, origin=-2, **options),
            ndimage.uniform_filter1d(x, 4, origin=1, **options),
            ndimage.maximum_filter1d(x, 5, 0, origin=-1, **options),
            ndimage.minimum_filter1d(x, 2, output=np.float64, **options),
            ndimage.convolve(x, kernel, origin=(1, -1), **options),
        )

    Traced(function, image, free=mode != "nearest").assert_agrees(image)


@pytest.mark.parametrize("image", [IMAGE, BYTES], ids=["float64", "uint8"])
def test_the_filters_that_scipy_builds(image):
    def function(x):
        return (
            ndimage.gaussian_filter(x, (0.6, 1)),
            ndimage.uniform_filter(x),
            ndimage.maximum_filter(x, 3),
            ndimage.minimum_filter(x, (1, 4)),
            ndimage.sobel(x),
            ndimage.prewitt(x, 0),
            ndimage.laplace(x),
            ndimage.convolve1d(x, [1, 2, 3, 4]),
        )

    assert_agrees(function, image)


def test_a_filter_writes_to_its_output():
    def function(x, weights):
        out = np.zeros(x.shape, np.int16)
        ndimage.correlate(x * 9, weights, out)
        ndimage.correlate1d(x, weights[0], output=x)[0] = 0
        return out, x

    assert_agrees(function, IMAGE, normal(2, 3))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: distance.cdist(x, x, "jaccard"), "metric='jaccard'"),
        (lambda x: distance.pdist(x, w=[1, 2]), "w="),
        (lambda x: linalg.qr(x, pivoting=True), "pivoting"),
        (lambda x: signal.lfilter([1j], [1], x), "complex128"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(mk.BuildError, match=message):
        mk.trace(function, mk.float64[2, 2])
