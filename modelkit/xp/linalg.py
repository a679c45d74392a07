"""The part of the array API's linear algebra that ONNX can express."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import numpy as np

from modelkit.builder.numpy.matrices import SlogdetResult
from modelkit.builder.value import Value
from modelkit.xp._calling import (
    Array,
    Axes,
    DType,
    binary,
    call,
    call_any,
    refusing,
    unary,
)

__all__ = [
    "cross",
    "det",
    "diagonal",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_transpose",
    "outer",
    "slogdet",
    "solve",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]

_DECOMPOSITIONS = "cholesky eig eigh eigvals eigvalsh matrix_rank pinv qr svd svdvals"
_LEFT_OUT = dict.fromkeys(
    _DECOMPOSITIONS.split(), "ONNX has no operator for it, so compute it beforehand, on arrays"
)

det = unary(np.linalg.det)
inv = unary(np.linalg.inv)
matrix_transpose = unary(np.matrix_transpose)
matmul = binary(np.matmul)
outer = binary(np.outer)
solve = binary(np.linalg.solve)


def cross(x1: Array, x2: Array, /, *, axis: int = -1) -> Value:
    """The cross product of vectors of three elements."""
    return call(np.cross, x1, x2, axis=axis)


def diagonal(x: Array, /, *, offset: int = 0) -> Value:
    """A diagonal of each matrix."""
    return call(np.diagonal, x, offset, -2, -1)


def trace(x: Array, /, *, offset: int = 0, dtype: DType | None = None) -> Value:
    """The sum of a diagonal of each matrix."""
    return call(np.trace, x, offset, -2, -1, dtype)


def matrix_norm(
    x: Array, /, *, keepdims: bool = False, ord: float | Literal["fro"] = "fro"
) -> Value:
    """The norm of each matrix. Those that need singular values are refused."""
    return call(np.linalg.matrix_norm, x, keepdims=keepdims, ord=ord)


def vector_norm(
    x: Array, /, *, axis: Axes | None = None, keepdims: bool = False, ord: float = 2
) -> Value:
    """The norm of vectors."""
    return call(np.linalg.vector_norm, x, axis=axis, keepdims=keepdims, ord=ord)


def matrix_power(x: Array, n: int, /) -> Value:
    """Each matrix to an integer power."""
    return call(np.linalg.matrix_power, x, n)


def slogdet(x: Array, /) -> SlogdetResult:
    """The sign of each determinant, and the logarithm of its absolute value."""
    return SlogdetResult(*call_any(np.linalg.slogdet, x))


def tensordot(x1: Array, x2: Array, /, *, axes: int | tuple[Axes, Axes] = 2) -> Value:
    """The sum of products over several axes."""
    return call(np.tensordot, x1, x2, axes)


def vecdot(x1: Array, x2: Array, /, *, axis: int = -1) -> Value:
    """The dot products of vectors. The first is conjugated."""
    return call(np.vecdot, x1, x2, axis=axis)


if not TYPE_CHECKING:
    __getattr__ = refusing("mk.xp.linalg", __all__, _LEFT_OUT)
