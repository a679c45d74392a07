"""Square matrices: determinants, inverses and linear systems."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from modelkit.arrays.arithmetic import sign
from modelkit.arrays.complex_values import Complex, as_complex, on_complex
from modelkit.arrays.core import (
    FLOAT64,
    cast,
    node,
    operands,
    refine,
    require,
    require_rank,
    sizes,
    tensor,
)
from modelkit.arrays.creation import concatenate, eye, full, positions
from modelkit.arrays.indexing import take_along_axis
from modelkit.arrays.logic import where
from modelkit.arrays.products import as_double
from modelkit.arrays.reductions import prod, sum_
from modelkit.arrays.shapes import broadcast_arrays, expand
from modelkit.arrays.transcendental import log
from modelkit.arrays.widening import compute, in_full_precision
from modelkit.builder.array_functions import implements
from modelkit.builder.control import loop
from modelkit.builder.value import Value
from modelkit.errors import BuildValueError
from modelkit.infer.facts import clash


class SlogdetResult(NamedTuple):
    """The sign of a determinant, and the logarithm of its absolute value."""

    sign: Value
    logabsdet: Value


@implements(np.linalg.det)
def det(a: Value) -> Value:
    x = _square(as_double(a))
    if x.dtype != FLOAT64:
        return compute("Det", x)
    return prod(_eliminate(x, x.shape[-1])[1], -1)  # onnxruntime has no Det in float64.


@implements(np.linalg.slogdet)
def slogdet(a: Value) -> SlogdetResult:
    x = _square(as_double(a))
    pivots = _eliminate(x, x.shape[-1])[1]
    return SlogdetResult(prod(sign(pivots), -1), sum_(log(abs(pivots)), -1))


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Value:
    result, pivots = _solve(a, b)
    require(pivots != 0, np.linalg.LinAlgError, "Singular matrix")
    return result


@on_complex(np.linalg.solve)
def solve_complex(a: Any, b: Any) -> Value:
    """A real system of twice the size."""
    x, y = as_complex(a, b)
    n, right = _square(x.real).shape[-1], y[:, None] if y.ndim == 1 else y
    rows = [concatenate(pair, -1) for pair in ([x.real, -x.imag], [x.imag, x.real])]
    both = solve(concatenate(rows, -2), concatenate([right.real, right.imag], -2))
    shape = [*sizes(both)[:-2], sizes(x)[-1], sizes(right)[-1]]
    real, imag = (refine(part, shape) for part in (both[..., :n, :], both[..., n:, :]))
    return Complex(real[..., 0], imag[..., 0]) if y.ndim == 1 else Complex(real, imag)


@on_complex(np.linalg.inv)
def inv_complex(a: Complex) -> Value:
    return solve_complex(a, eye(_square(a.real).shape[-1], dtype=a.real.dtype))


@implements(np.linalg.inv)
def inv(a: Value) -> Value:
    x = _square(as_double(a))
    return solve(x, eye(x.shape[-1], dtype=x.dtype))


@implements("numpy.linalg._umath_linalg.inv")
def inv_or_nan(a: Value, signature: str) -> Value:
    """What `np.linalg.cond` calls, since a singular matrix is no error to it."""
    result, pivots = _solve(cast(a, FLOAT64), eye(a.shape[-1]))
    return where((pivots == 0).any(-1)[..., None, None], np.nan, result)


def _solve(a: Any, b: Any) -> tuple[Value, Value]:
    """The solution, which means nothing if a pivot is 0, and the pivots."""
    x, y = map(as_double, operands(a, b))
    n, right = _square(x).shape[-1], y[:, None] if y.ndim == 1 else y
    require_rank(right, 2)
    if clash(sizes(x)[-1], sizes(right)[-2]):
        raise BuildValueError(f"{x._described} and {y._described} must have equally many rows")
    batch = broadcast_arrays(x[..., :0, :0], right[..., :0, :0])[0].shape[:-2]
    system = concatenate([expand(part, [*batch, 1, 1]) for part in (x, right)], -1)
    reduced, pivots = _eliminate(cast(system, FLOAT64), n)  # NumPy's float32 has those digits too.
    result = cast(reduced[..., n:], x.dtype)
    result = refine(result, [*sizes(result)[:-2], sizes(x)[-1], sizes(right)[-1]])
    return result[..., 0] if y.ndim == 1 else result, pivots


def _square(a: Any) -> Value:
    x = tensor(a)
    require_rank(x, 2)
    if clash(*sizes(x)[-2:]):
        raise BuildValueError(f"the last two sizes of {x._described} must be equal")
    require(x.shape[-2] == x.shape[-1], np.linalg.LinAlgError, "the matrix must be square")
    return x


def _eliminate(system: Value, n: Any) -> tuple[Value, Value]:
    """Gauss-Jordan elimination with partial pivoting, as a Loop over the first `n` columns.

    It gives the reduced matrix, and the pivots, negated where rows were swapped.
    """
    x, rows = in_full_precision(system), positions(n)

    def step(k: Value, state: tuple[Value, Value]) -> tuple[tuple[Value, Value], None]:
        matrix, pivots = state
        heights = where(rows < k, -1, abs(matrix[..., k]))
        best = node("ArgMax", heights, axis=x.ndim - 2, keepdims=1)
        order = where(rows == k, best, where(rows == best, k, rows))
        matrix = take_along_axis(matrix, order[..., None], -2)
        row, column = matrix[..., k, :][..., None, :], matrix[..., k][..., None]
        pivot = row[..., k]
        divisor = where(pivot == 0, 1, pivot)[..., None]
        # Dividing the column, and not the row, makes equal rows cancel exactly.
        matrix = where((rows == k)[:, None], row / divisor, matrix - column / divisor * row)
        pivots = where(rows == k, where(best == k, pivot, -pivot), pivots)
        return (refine(matrix, sizes(x)), refine(pivots, sizes(x)[:-1])), None

    if isinstance(n, int) and n == 0:
        return system, full(x.shape[:-1], 1, system.dtype)
    (matrix, pivots), _ = loop(step, (x, full(x.shape[:-1], 1, x.dtype)), trips=n)
    matrix, pivots = refine(matrix, sizes(x)), refine(pivots, sizes(x)[:-1])
    return cast(matrix, system.dtype), cast(pivots, system.dtype)
