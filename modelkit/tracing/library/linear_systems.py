"""The compiled functions of `scipy.linalg`, in terms of NumPy's.

`overwrite_a` and its kin only permit a write, and the choice of a driver changes only rounding.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from modelkit.builder.array_functions import implements
from modelkit.errors import UnsupportedError
from modelkit.tracing.library.decompositions import as_matrices, columns, symmetric


def _stands_in(function: Callable[..., Any]) -> Callable[..., Any]:
    return implements(f"scipy.linalg.{function.__name__}", traced=True)(function)


@_stands_in
def solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Any:
    a, b = np.atleast_2d(a), np.atleast_1d(b)
    a, b = _floats(check_finite, a, b if np.result_type(a, b).kind == "f" else b * 1.0)
    a = _assumed(a, assume_a, lower)
    return np.linalg.solve(a.mT if transposed else a, b)


@_stands_in
def inv(
    a: Any,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    assume_a: str | None = None,
    lower: bool = False,
) -> Any:
    return np.linalg.inv(_assumed(_floats(check_finite, a)[0], assume_a, lower))


@_stands_in
def det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return np.linalg.det(_floats(check_finite, a)[0].astype(np.float64))


@_stands_in
def solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    a, b = _floats(check_finite, a, b)
    if unit_diagonal:
        a = np.where(np.eye(a.shape[-1], dtype=bool), 1, a)
    elif (np.diagonal(a, 0, -2, -1) == 0).any():
        raise LinAlgError("singular matrix")
    return _substitute(a, b, lower) if trans in (0, "N") else _substitute(a.mT, b, not lower)


@_stands_in
def cholesky(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    return np.linalg.cholesky(_floats(check_finite, np.atleast_2d(a))[0], upper=not lower)


@_stands_in
def cho_factor(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    factor = cholesky(a, lower, check_finite=check_finite)
    return factor + (np.triu(a, 1) if lower else np.tril(a, -1)).astype(factor.dtype), lower


@_stands_in
def cho_solve(
    c_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    c, b = _floats(check_finite, c_and_lower[0], b)
    c = c if c_and_lower[1] else c.mT
    x = _substitute(c.mT, _substitute(c, b[:, None] if b.ndim == 1 else b, True), False)
    return x[..., 0] if b.ndim == 1 else x


@_stands_in
def svd(
    a: Any,
    full_matrices: bool = True,
    compute_uv: Any = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:
    result = np.linalg.svd(_floats(check_finite, a)[0], full_matrices, compute_uv)
    return tuple(result) if compute_uv else result


@_stands_in
def eigh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    check_finite: bool = True,
    subset_by_index: Any = None,
    **options: Any,
) -> Any:
    if options.get("type", 1) != 1 or options.get("subset_by_value") is not None:
        raise UnsupportedError("type= and subset_by_value= are not supported; leave them out")
    a, *others = _floats(check_finite, a, *([] if b is None else [b]))
    a = symmetric(a, lower)
    if others:  # The factor of `b` turns the problem into an ordinary one.
        factor = np.linalg.cholesky(symmetric(others[0], lower))
        a = _substitute(factor, _substitute(factor, a, True).mT, True)
    first, last = (0, a.shape[-1] - 1) if subset_by_index is None else subset_by_index
    if subset_by_index is not None and not 0 <= first <= last < a.shape[-1]:
        raise ValueError("Requested eigenvalue indices are not valid")
    if eigvals_only:
        return np.linalg.eigvalsh(a)[..., first : last + 1]
    values, vectors = (part[..., first : last + 1] for part in np.linalg.eigh(a))
    return values, _substitute(factor.mT, vectors, False) if others else vectors


@_stands_in
def qr(
    a: Any,
    overwrite_a: bool = False,
    lwork: Any = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> Any:
    if pivoting or mode not in ("full", "economic", "r"):
        raise UnsupportedError("pivoting and raw results are not supported; leave them out")
    q, r = np.linalg.qr(
        _floats(check_finite, a)[0], "reduced" if mode == "economic" else "complete"
    )
    return (r,) if mode == "r" else (q, r)


@_stands_in
def lstsq(
    a: Any,
    b: Any,
    cond: Any = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: str | None = None,
) -> Any:
    a, b = _floats(check_finite, a, b)
    if a.ndim > 2 or lapack_driver == "gelsy":
        raise UnsupportedError("a batch and 'gelsy' are not supported; use np.linalg.pinv(a) @ b")
    x, residues, rank, s = np.linalg.lstsq(a, b, np.finfo(a.dtype).eps if cond is None else cond)
    return x, residues[0] if b.ndim == 1 and len(residues) else residues, int(rank), s


def _floats(check_finite: bool, *items: Any) -> list[Any]:
    """Arguments in the one type in which SciPy would call LAPACK."""
    arrays = [np.asarray(item) for item in items]
    for array in arrays:
        if check_finite and not np.isfinite(array).all():
            raise ValueError("array must not contain infs or NaNs")
    dtype = np.result_type(np.float32, *[array.dtype for array in arrays])
    return [array.astype(dtype) for array in arrays]


def _assumed(a: Any, structure: str | None, lower: bool) -> Any:
    """The matrix that SciPy sees, which reads only the part that a structure needs."""
    match structure:
        case None | "gen" | "general" | "banded":
            return a
        case "sym" | "symmetric" | "her" | "hermitian":
            return symmetric(a, lower)
        case "pos" | "positive definite":
            np.linalg.cholesky(a, upper=not lower)  # It fails for any other.
            return symmetric(a, lower)
        case "diagonal" | "tridiagonal":
            width = int(structure == "tridiagonal")
            return np.triu(np.tril(a, width), -width)
        case "lower triangular":
            return np.tril(a)
        case "upper triangular":
            return np.triu(a)
    raise ValueError(f"{structure} is not a recognized matrix structure")


def _substitute(a: Any, b: Any, lower: bool) -> Any:
    """Solve with one triangle of `a`, a row at a time."""
    a, dtype = as_matrices(a, is_square=True)
    right = b[:, None] if b.ndim == 1 else b
    if right.shape[-2] != a.shape[-1]:
        raise ValueError("the shapes of a and b are incompatible")
    a = np.tril(a) if lower else np.triu(a)
    x = np.zeros_like(a[..., :1] * right)
    for step in columns(a):
        k = step if lower else a.shape[-1] - 1 - step
        known = (a[..., k, None, :] @ x)[..., 0, :]
        x[..., k, :] = (right[..., k, :] - known) / a[..., k, k, None]
    return (x[..., 0] if b.ndim == 1 else x).astype(dtype)
