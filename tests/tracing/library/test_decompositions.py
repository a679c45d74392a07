"""The decompositions hold on hard matrices, judged by their residuals and their orthogonality."""

from functools import cache

import numpy as np
import onnx
import pytest
from numpy.linalg import LinAlgError

import modelkit as mk
from tests.support.both_runtimes import Traced, assert_agrees

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape)


def with_values(values, rows=None):
    """A matrix with these singular values or, if it is to be square, these eigenvalues."""
    n = len(values)
    v = np.linalg.qr(normal(n, n)).Q
    return (v if rows is None else np.linalg.qr(normal(rows, n)).Q) * values @ v.T


GRADES = np.logspace(0, -14, 8)
DEFINITE = {
    "plain": with_values([1, 2, 3, 4, 5]),
    "ill-conditioned": with_values(GRADES),
    "hilbert": 1 / (np.arange(10)[:, None] + np.arange(10) + 1),
    "graded": with_values(np.arange(1, 9)) * GRADES * GRADES[:, None],
    "repeated": with_values([1, 1, 1, 2, 2, 2]),
    "identity": np.eye(4),
    "huge": with_values([1, 2, 3]) * 1e300,
    "tiny": with_values([1, 2, 3]) * 1e-300,
    "1x1": np.array([[2.0]]),
    "empty": np.zeros((0, 0)),
    "batch": np.array([[with_values(GRADES[:3]), np.eye(3) * 1e20, with_values([1, 2, 2])]] * 2),
    "empty batch": np.zeros((0, 2, 3, 3)),
}
SYMMETRIC = DEFINITE | {
    "zero": np.zeros((3, 3)),
    "ones": np.ones((7, 7)),
    "opposite": with_values([-2, -1, 0, 0, 1, 2]),
    "exchange": np.eye(4)[::-1].copy(),
    "large": with_values(normal(40)),
}
GENERAL = SYMMETRIC | {
    "tall": normal(30, 4),
    "wide": normal(3, 7),
    "row": normal(1, 4),
    "column": -np.ones((4, 1)),
    "tall and ill-conditioned": with_values(GRADES, 12),
    "wide and deficient": with_values([3, 1, 0, 0], 6).T.copy(),
    "graded rows": normal(8, 8) * GRADES[::-1, None],
    "graded columns": normal(8, 8) * GRADES[::-1],
    "nilpotent": np.eye(5, k=1),
    "zero and wide": np.zeros((2, 4)),
    "no rows": np.zeros((0, 3)),
    "no columns": np.zeros((3, 0)),
    "wide batch": normal(2, 1, 2, 5),
}
FIXED = {"ill-conditioned", "1x1", "empty", "batch", "zero", "tall", "wide", "no rows"}


def cases(matrices):
    """Each matrix with free sizes, some with fixed ones, and in float32 those that it can hold."""
    for name, a in matrices.items():
        yield pytest.param(a, True, id=name)
        if name in FIXED:
            yield pytest.param(a, False, id=f"{name}, fixed")
        is_lost = matrices is DEFINITE and name in ("ill-conditioned", "hilbert", "batch")
        if name not in ("huge", "tiny") and not is_lost:
            yield pytest.param(a.astype(np.float32), name != "plain", id=f"{name}, float32")


@cache
def traced(function, shape, dtype, free):
    return Traced(function, np.zeros(shape, dtype), free=free)


def results(function, a, free):
    return traced(function, (1,) * a.ndim if free else a.shape, a.dtype, free).results(a)


def assert_small(residual, a):
    """Within a few roundings of the largest element of each matrix of `a`."""
    largest = np.abs(a).max((-2, -1), keepdims=True, initial=0)
    assert (np.abs(residual) <= 8 * max(a.shape[-2:]) * np.finfo(a.dtype).eps * largest).all()


def assert_orthonormal(q):
    assert_small(q.mT @ q - np.eye(q.shape[-1]), np.ones_like(q))


def choleskys(a):
    return np.linalg.cholesky(np.tril(a)), np.linalg.cholesky(np.triu(a), upper=True)


@pytest.mark.parametrize(("a", "free"), list(cases(DEFINITE)))
def test_cholesky(a, free):
    for (lower, upper), _ in results(choleskys, a, free):
        for factor in (lower, upper.mT):
            assert not np.triu(factor, 1).any()
            assert (np.diagonal(factor, 0, -2, -1) > 0).all()
            assert_small(factor @ factor.mT - a, a)


def qrs(a):
    return np.linalg.qr(a).Q, np.linalg.qr(a, "r"), np.linalg.qr(a, "complete")


@pytest.mark.parametrize(("a", "free"), list(cases(GENERAL)))
def test_qr(a, free):
    for found, _ in results(qrs, a, free):
        for q, r in (found[:2], found[2:]):
            assert not np.tril(r, -1).any()
            assert_orthonormal(q)
            assert_small(q @ r - a, a)


@pytest.mark.parametrize("name", ["plain", "identity", "exchange", "tall", "wide", "nilpotent"])
def test_qr_has_the_signs_of_lapack(name):
    traced(qrs, (1, 1), np.dtype(float), True).assert_agrees(GENERAL[name], atol=1e-13)


def eighs(a):
    result = np.linalg.eigh(np.tril(a))
    return result.eigenvalues, result.eigenvectors, np.linalg.eigvalsh(np.triu(a), "U")


@pytest.mark.parametrize(("a", "free"), list(cases(SYMMETRIC)))
def test_eigh(a, free):
    for (values, vectors, alone), wanted in results(eighs, a, free):
        assert_orthonormal(vectors)
        assert_small(a @ vectors - vectors * values[..., None, :], a)
        assert_small(np.stack([values, alone], -1) - wanted[0][..., None], a)
        assert (vectors.max(-2, initial=0) >= -vectors.min(-2, initial=0)).all()


def svds(a):
    reduced = np.linalg.svd(a, full_matrices=False)
    return reduced.U, reduced.S, reduced.Vh, np.linalg.svd(a), np.linalg.svdvals(a)


@pytest.mark.parametrize(("a", "free"), list(cases(GENERAL)))
def test_svd(a, free):
    k = min(a.shape[-2:])
    for found, wanted in results(svds, a, free):
        for u, s, vh in (found[:3], found[3:6]):
            assert_orthonormal(u)
            assert_orthonormal(vh.mT)
            assert_small(u[..., :k] * s[..., None, :] @ vh[..., :k, :] - a, a)
            assert (np.diff(s) <= 0).all()
        assert_small((found[6] - wanted[6])[..., None], a)


def test_a_hermitian_svd_reads_the_lower_triangle():
    def function(a):
        u, s, vh = np.linalg.svd(a, hermitian=True)
        return s, u * s @ vh

    assert_agrees(function, normal(4, 4), atol=1e-13)


@cache
def least_squares(rank):
    function = lambda a, b: np.linalg.lstsq(a, b)  # noqa: E731
    return Traced(function, np.ones((1, 1)), np.ones((1,) * rank), free=True)


@pytest.mark.parametrize("columns", [(), (2,)])
@pytest.mark.parametrize("name", ["plain", "tall", "wide", "ones", "zero", "no rows", "column"])
def test_lstsq(name, columns):
    a = GENERAL[name]
    least_squares(1 + len(columns)).assert_agrees(a, normal(len(a), *columns), atol=1e-12)


def test_lstsq_with_a_cutoff_and_a_constant_matrix():
    a = with_values([1, 0.1, 1e-4], 6)
    b = normal(6).astype(np.float32)
    assert_agrees(lambda a, b: np.linalg.lstsq(a, b, 1e-2), a.astype(np.float32), b, rtol=1e-5)
    assert_agrees(lambda b: np.linalg.lstsq(a, b, -1), b, rtol=1e-9)


def test_what_numpy_builds_on_them():
    def function(a, square):
        yield from (np.linalg.matrix_rank(a), np.linalg.cond(square), np.linalg.pinv(a, 1e-9))
        yield np.linalg.tensorsolve(square[:, None], square[0], axes=(1,))
        yield from (np.linalg.cond(square, 1), np.linalg.cond(square * 0, np.inf))
        yield from (np.linalg.matrix_power(square, n) for n in (-2, 0, 5))
        yield np.polyfit(a[0], a[1], 1)

    arrays = GENERAL["wide and deficient"], normal(3, 3)
    assert_agrees(lambda a, square: list(function(a, square)), *arrays, rtol=1e-10)


def test_integers_give_float64():
    function = lambda a: (np.linalg.svdvals(a), np.linalg.cholesky(a))  # noqa: E731
    assert_agrees(function, np.int8([[2, 1], [1, 3]]), rtol=1e-14)


@pytest.mark.parametrize(
    ("function", "a", "reason"),
    [
        (lambda a: np.linalg.cholesky(a), np.ones((2, 2)), "not positive definite"),
        (lambda a: np.linalg.cholesky(a), np.array([np.eye(2), -np.eye(2)]), "not positive"),
        (lambda a: np.linalg.eigh(a), np.full((3, 3), np.nan), "did not converge"),
        (lambda a: np.linalg.svd(a), np.full((3, 2), np.nan), "did not converge"),
        (lambda a: np.linalg.inv(a), np.zeros((2, 2)), "Singular"),
        (lambda a: np.linalg.solve(a, a[0]), normal(2, 3)[[0, 1, 0]], "Singular"),
    ],
)
def test_failures(function, a, reason):
    Traced(function, a, free=True).assert_fails(LinAlgError, reason, a)


@pytest.mark.parametrize("function", [np.linalg.det, np.linalg.cholesky, np.linalg.eigvalsh])
def test_free_sizes_must_be_equal(function):
    model = mk.trace(lambda a: function(a), mk.float64["M", "N"])
    with pytest.raises(mk.RunError, match=r"LinAlgError.*square"):
        model.run({"a": np.ones((1, 3))})


def test_a_singular_matrix_can_be_caught():
    def function(a):
        try:
            return np.linalg.inv(a)
        except LinAlgError:
            return a

    traced = Traced(function, np.eye(3), free=True)
    traced.assert_agrees(np.ones((3, 3)))
    traced.assert_agrees(2 * np.eye(3))


def test_what_is_not_finite_gives_nan_or_an_error_as_in_numpy():
    assert_agrees(np.linalg.eigvalsh, np.array([[2, 1], [np.nan, 2]]))
    traced = Traced(np.linalg.svdvals, infinite := np.array([[2, 1], [np.inf, 2]]), free=True)
    try:
        np.linalg.svdvals(infinite)
    except np.linalg.LinAlgError as error:
        traced.assert_fails(type(error), "converge", infinite)
    else:
        traced.assert_agrees(infinite)


@pytest.mark.parametrize("n", [3, 20, 500])
def test_the_size_of_a_model_does_not_grow(n):
    def count(graph):
        bodies = [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
        return len(graph.node) + sum(map(count, bodies))

    model = mk.trace(lambda a: np.linalg.svd(a), mk.float32[n, n])
    assert count(onnx.load_from_string(model.to_bytes()).graph) < 350


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a: np.linalg.eig(a), "np.linalg.eig: .* use np.linalg.eigh"),
        (lambda a: np.linalg.qr(a, "raw"), "mode='raw'"),
        (lambda a: np.linalg.svd(a * 1j), "complex"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(mk.BuildError, match=message):
        mk.trace(function, mk.float64[2, 2])
