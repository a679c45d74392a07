"""The decompositions of `np.linalg`, and least squares.

They work in float64, as NumPy's do. A step handles whole matrices, with masks in place of slices,
so that no shape changes within a loop.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError
from numpy.linalg._linalg import EighResult, QRResult, SVDResult

from modelkit.builder.array_functions import implements
from modelkit.errors import UnsupportedError

EPSILON = 2.0**-52

_NEGLIGIBLE = 1e-100
"""In a matrix whose largest element is about 1. Its square does not underflow."""

_MOST_SWEEPS = 100
"""Jacobi's method takes about ten."""


@implements(np.linalg.cholesky, traced=True)
def cholesky(a: Any, /, *, upper: bool = False) -> Any:
    x, dtype = as_matrices(a, is_square=True)
    x = x.mT if upper else x
    rows, factor, pivots = np.arange(x.shape[-1]), np.zeros_like(x), np.zeros(x.shape[:-1])
    for k in columns(x):
        column = x[..., k] - np.matmul(factor, factor[..., k, :, None])[..., 0]
        pivots[..., k] = column[..., k]
        factor[..., k] = np.where(rows >= k, column / np.sqrt(column[..., k, None]), 0)
    if (pivots <= 0).any():
        raise LinAlgError("Matrix is not positive definite")
    return (factor.mT if upper else factor).astype(dtype)


@implements(np.linalg.qr, traced=True)
def qr(a: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise UnsupportedError(f"mode={mode!r} is not supported; use 'reduced', 'complete' or 'r'")
    x, dtype = as_matrices(a)
    size = x.shape[-2] if mode == "complete" else min(x.shape[-2:])
    normals, r = _triangulate(x)
    r = np.triu(r[..., :size, :]).astype(dtype)
    return r if mode == "r" else QRResult(_basis(normals, size).astype(dtype), r)


@implements(np.linalg.eigh, traced=True)
def eigh(a: Any, UPLO: str = "L") -> Any:
    return EighResult(*_eigen(a, UPLO, has_vectors=True))


@implements(np.linalg.eigvalsh, traced=True)
def eigvalsh(a: Any, UPLO: str = "L") -> Any:
    return _eigen(a, UPLO, has_vectors=False)


@implements(
    np.linalg.eig, np.linalg.eigvals, "scipy.linalg.eig", "scipy.linalg.eigvals", traced=True
)
def eig(*_: Any, **__: Any) -> Any:
    raise UnsupportedError(
        "the eigenvalues of a general matrix are not supported; "
        "for a symmetric one, use np.linalg.eigh or eigvalsh"
    )


@implements(np.linalg.svd, traced=True)
def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    x, dtype = as_matrices(a, is_square=hermitian)
    x = symmetric(x, lower=True) if hermitian else x
    if (~np.isfinite(x) if _svd_refuses_infinity() else np.isnan(x)).any():
        raise LinAlgError("SVD did not converge")
    *batch, m, n = x.shape
    k, scale = min(m, n), _scale(x, (-2, -1))
    wide = (x if m < n else x.mT).reshape(*batch, k, max(m, n))
    rows, turns = _orthogonalize(wide / scale, compute_uv)
    lengths = _lengths(rows)
    order = np.argsort(-lengths, axis=-1)
    s = (np.take_along_axis(lengths, order, -1) * scale[..., 0]).astype(dtype)
    if not compute_uv:
        return s
    rows, turns = (np.take_along_axis(part, order[..., None], -2) for part in (rows, turns))
    signs, size = _signs(turns), max(m, n) if full_matrices else k
    # Rows of no length have no direction, but reflections give a whole basis all the same.
    normals, r = _triangulate((rows * signs).mT)
    is_flipped = (np.eye(size, k) * r[..., :size, :]).sum(-1)[..., None, :] < 0
    short, long = (turns * signs).mT, _basis(normals, size) * np.where(is_flipped, -1.0, 1.0)
    u, v = (short, long) if m < n else (long, short)
    u = u.reshape(*batch, m, m if full_matrices else k)
    v = v.reshape(*batch, n, n if full_matrices else k)
    return SVDResult(u.astype(dtype), s, v.mT.astype(dtype))


@implements("numpy.linalg._umath_linalg.svd", traced=True)
def singular_values_or_nan(a: Any, signature: str) -> Any:
    """What `np.linalg.cond` calls, since numbers that are not finite are no error to it."""
    is_finite = np.isfinite(a).all((-2, -1))[..., None]
    values = np.linalg.svdvals(np.where(is_finite[..., None], a, 0).astype(np.float64))
    return np.where(is_finite, values, np.nan)


def _svd_refuses_infinity() -> bool:
    """Older NumPy gives NaN."""
    try:
        np.linalg.svdvals([[np.inf]])
    except LinAlgError:
        return True
    return False


@implements(np.linalg.lstsq, traced=True)
def lstsq(a: Any, b: Any, rcond: Any = None) -> Any:
    b = np.asarray(b)
    (x, first), (y, second) = as_matrices(a), as_matrices(b[:, None] if b.ndim == 1 else b)
    if x.ndim != 2 or y.ndim != 2 or len(x) != len(y):
        raise LinAlgError("Incompatible dimensions")
    if not np.isfinite(x).all():
        raise LinAlgError("SVD did not converge in Linear Least Squares")
    (m, n), dtype = x.shape, np.result_type(first, second)
    rcond = EPSILON * max(m, n) if rcond is None else rcond
    u, s, vh = np.linalg.svd(x, full_matrices=False)
    is_kept = s > s[:1] * (rcond if 0 < rcond < 1 else EPSILON / 2)
    solution = vh.T @ np.where(is_kept[:, None], u.T @ y / s[:, None], 0)
    rank = is_kept.sum().astype(np.int32)
    residuals = np.square(y - x @ solution).sum(0)[: y.shape[1] * ((rank == n) & (m > n))]
    solution = solution[:, 0] if b.ndim == 1 else solution
    return solution.astype(dtype), residuals.astype(dtype), rank, s.astype(dtype)


@implements(np.linalg.tensorsolve, traced=True)
def tensorsolve(a: Any, b: Any, axes: Any = ()) -> Any:
    """NumPy's own sets the shape of its result in place."""
    a = np.moveaxis(a, axes, range(-len(axes), 0)) if axes else np.asarray(a)
    size = np.size(b)
    return np.linalg.solve(a.reshape(size, size), np.ravel(b)).reshape(a.shape[np.ndim(b) :])


def as_matrices(a: Any, is_square: bool = False) -> tuple[Any, Any]:
    """An argument in float64, and the element type of the results."""
    a = np.asarray(a)
    if a.dtype.kind == "c":
        raise UnsupportedError("complex matrices are not supported; use [[re, -im], [im, re]]")
    if a.dtype == np.float16:
        raise TypeError("array type float16 is unsupported in linalg")
    if a.ndim < 2:
        raise LinAlgError("Array must be at least two-dimensional")
    if is_square and a.shape[-2] != a.shape[-1]:
        raise LinAlgError("Last 2 dimensions of the array must be square")
    return a.astype(np.float64), np.float32 if a.dtype == np.float32 else np.float64


def symmetric(x: Any, lower: bool) -> Any:
    """The matrices that one triangle stands for."""
    x = x if lower else x.mT
    return np.where(np.tri(x.shape[-1], dtype=bool), x, x.mT)


def columns(x: Any) -> Any:
    """The places on the diagonal. The 0 comes from the data, so that no loop over them unrolls."""
    count = min(x.shape[-2:])
    return range(count + np.count_nonzero(x[..., :0]) if count else 0)


def _scale(x: Any, axis: Any) -> Any:
    """A power of two near the largest element. Dividing by it rounds nothing."""
    largest = np.abs(x).max(axis, keepdims=True, initial=0)
    return 2.0 ** np.floor(np.log(largest) / math.log(2)).clip(-1022, 1023)


def _lengths(rows: Any) -> Any:
    scale = _scale(rows, -1)
    return np.sqrt(np.square(rows / scale).sum(-1)) * scale[..., 0]


def _signs(rows: Any) -> Any:
    """The factors that make the largest element of each row positive."""
    is_negative = rows.max(-1, keepdims=True, initial=0) < -rows.min(-1, keepdims=True, initial=0)
    return np.where(is_negative, -1.0, 1.0)


def _identities(x: Any, width: Any) -> Any:
    return np.zeros((*x.shape[:-1], width)) + np.eye(x.shape[-2], width)


def _triangulate(x: Any) -> tuple[Any, Any]:
    """Householder's reflections, with LAPACK's signs: their normals, and what they make of `x`."""
    rows, normals = np.arange(x.shape[-2]), np.zeros_like(x)
    for k in columns(x):
        column = np.where(rows >= k, x[..., k], 0)
        head, length = column[..., k, None], _lengths(column)[..., None]
        direction = column / np.copysign(length, head)
        normal = (direction + (rows == k)) / np.sqrt(1 + direction[..., k, None])
        is_needed = ((rows > k) & (column != 0)).any(-1, keepdims=True)
        normals[..., k] = normal = np.where(is_needed, normal, 0)
        x = _reflect(x, normal)
    return normals, x


def _basis(normals: Any, width: Any) -> Any:
    """The first columns of the product of the reflections."""
    q = _identities(normals, width)
    for k in columns(normals):
        q = _reflect(q, normals[..., min(normals.shape[-2:]) - 1 - k])
    return q


def _reflect(x: Any, normal: Any) -> Any:
    return x - normal[..., None] * (normal[..., None, :] @ x)


def _eigen(a: Any, triangle: str, has_vectors: bool) -> Any:
    """Jacobi's method: rotate pairs of rows, and of columns, until only the diagonal is left."""
    if triangle.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    x, dtype = as_matrices(a, is_square=True)
    x, n = symmetric(x, triangle.upper() == "L"), x.shape[-1]
    if (n > 2) & ~np.isfinite(x).all():  # LAPACK has formulas for less, which give NaN.
        raise LinAlgError("Eigenvalues did not converge")
    scale, rows, turns = _scale(x, (-2, -1)), np.arange(n), _identities(x, n)
    x, step, last = x / scale, 0, n * x.any()
    while step < last:
        partners = (step - rows) % n
        rotation, is_needed = _rotation(x[..., rows, rows], x[..., rows, partners], partners, 1)
        x = _rotate(_rotate(x, *rotation).mT, *rotation)
        x = (x + x.mT) / 2  # No rotation could remove what rounding left unsymmetric.
        turns = _rotate(turns, *rotation) if has_vectors else turns
        step, last = step + 1, _last_step(step, last, n, is_needed)
    values = np.diagonal(x, 0, -2, -1) * scale[..., 0]
    order = np.argsort(values, axis=-1)
    values = np.take_along_axis(values, order, -1).astype(dtype)
    if not has_vectors:
        return values
    return values, np.take_along_axis(turns * _signs(turns), order[..., None], -2).mT.astype(dtype)


def _orthogonalize(x: Any, has_turns: bool) -> tuple[Any, Any]:
    """Rotate pairs of rows until all are orthogonal. Gives them, and the whole rotation."""
    n, noise = x.shape[-2], np.sqrt(x.shape[-1])
    rows, turns, step, last = np.arange(n), _identities(x, n), 0, n * x.any()
    while step < last:
        partners = (step - rows) % n
        products = (x * x[..., partners, :]).sum(-1)
        rotation, is_needed = _rotation((x * x).sum(-1), products, partners, noise)
        x = _rotate(x, *rotation)
        turns = _rotate(turns, *rotation) if has_turns else turns
        step, last = step + 1, _last_step(step, last, n, is_needed)
    return x, turns


def _last_step(step: Any, last: Any, n: Any, is_needed: Any) -> Any:
    """Each row meets every other in `n` steps, so that many without a rotation end the work."""
    return np.where(is_needed & (step < _MOST_SWEEPS * n), step + 1 + n, last)


def _rotation(own: Any, shared: Any, partners: Any, noise: Any) -> tuple[Any, Any]:
    """What makes each `[[own, shared], [shared, other]]` diagonal, and whether any is not yet."""
    other, is_first = own[..., partners], np.arange(len(partners)) < partners
    least = np.maximum(np.sqrt(np.abs(own * other)) * (EPSILON * noise), _NEGLIGIBLE)
    is_needed = is_first & (np.abs(shared) > least)
    gap = (other - own) / 2
    radius = np.sqrt(gap * gap + shared * shared)
    tangent = np.where(is_needed, shared / np.where(gap < 0, gap - radius, gap + radius), 0)
    tangent = (tangent[..., partners] - tangent)[..., None]  # One angle serves both of a pair.
    cosine = 1 / np.sqrt(1 + tangent * tangent)
    return (partners, cosine, tangent * cosine), is_needed.any()


def _rotate(x: Any, partners: Any, cosine: Any, sine: Any) -> Any:
    return cosine * x + sine * x[..., partners, :]
