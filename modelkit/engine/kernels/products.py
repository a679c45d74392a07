"""Matrix products, Einsum, and operators on the diagonals of matrices."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from modelkit.engine.checks import as_scalar, check_broadcasts_to
from modelkit.engine.registry import kernel
from modelkit.ops.geometry import Equation, labelled
from modelkit.protos.elements import DTYPES, Array, element_code

# Matrix products.


@kernel("MatMul", widen=True, fresh=True)
def matmul(a: Array, b: Array) -> Any:
    try:
        if a.ndim > 2 and b.ndim == 2:  # NumPy would call BLAS once for each matrix of the stack.
            rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
            return (rows @ b).reshape(*a.shape[:-1], b.shape[1])
        return a @ b
    except ValueError:
        raise ValueError(_mismatch(a, b)) from None


def _mismatch(a: Array, b: Array) -> str:
    if not a.ndim or not b.ndim:
        return "a scalar is not a matrix"
    inner = b.shape[-2 if b.ndim > 1 else 0]
    if a.shape[-1] != inner:
        return f"the inner sizes differ: {a.shape[-1]} is not {inner}"
    return f"the stacks {list(a.shape[:-2])} and {list(b.shape[:-2])} do not broadcast"


@kernel("Gemm", widen=True, fresh=True)
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    opset: int,
    broadcast: int = 1,
) -> Any:
    if b.ndim != 2 or (a.ndim != 2 and opset < 29):
        raise ValueError("A and B must be matrices" if opset < 29 else "B must be a matrix")
    product = matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b)
    result = _scaled(product, alpha)
    if c is not None:
        if not broadcast and c.shape != product.shape:
            raise ValueError("before opset 7, a C of another shape needs broadcast=1")
        check_broadcasts_to(c, product.shape, "C")
        if beta:
            result = result + _scaled(c, beta)
    return result.astype(a.dtype, copy=False)


def _scaled(x: Array, factor: float) -> Any:
    """Integers stay exact under a whole factor."""
    if factor == 1:
        return x
    is_exact = x.dtype.kind in "iu" and factor.is_integer()
    return x * (np.array(int(factor)).astype(x.dtype) if is_exact else factor)


# Einsum, grouped products, and operators on the diagonals of matrices.

_SMALL = 256
"""Up to this many elements in an operand, ordering the products costs more than it saves."""


@kernel("Einsum", since=12, widen=True)
def einsum(*operands: Array, equation: str) -> Array:
    terms, output = Equation.parse(equation)
    _check_sizes(terms, operands)
    # ONNX sums over an ellipsis that the output leaves out, which NumPy refuses to do.
    drops_ellipsis = "*" in "".join(terms) and "*" not in output
    is_small = len(operands) <= 2 and max(operand.size for operand in operands) <= _SMALL
    result: Array = np.einsum(
        str(Equation(terms, "*" * drops_ellipsis + output)),
        *operands,
        optimize=False if is_small else ("greedy", 2**62),  # No limit on intermediate sizes.
    )
    if drops_ellipsis:
        result = result.sum(tuple(range(result.ndim - len(output))))
    return result.astype(operands[0].dtype, copy=False)


def _check_sizes(terms: list[str], operands: tuple[Array, ...]) -> None:
    """A size of 1 broadcasts between operands. NumPy misses a diagonal that starts with 0."""
    if len(terms) != len(operands):
        raise ValueError(f"the equation has {len(terms)} terms for {len(operands)} inputs")
    known: dict[str, int] = {}
    for term, operand in zip(terms, operands, strict=True):
        if (parts := labelled(term, operand.shape)) is None:
            raise ValueError(f"the term {term!r} does not fit an input of rank {operand.ndim}")
        own: dict[str, int] = {}
        for label, size in ((letter, part[0]) for letter, part in parts if letter != "*"):
            other = own.setdefault(label, size if size == 1 else known.setdefault(label, size))
            if other != size:
                raise ValueError(f"the label {label} has two sizes: {other} and {size}")


@kernel("GroupedMatMul", since=29, widen=True, fresh=True)
def grouped_matmul(
    x: Array, weights: Array, groups: Array, bias: Array | None = None, *, transB: int
) -> Array:
    """One product for each group. The function body copies a matrix for each selection."""
    if (x.ndim, weights.ndim, groups.ndim) != (2, 3, 2) or len(groups) != len(x):
        raise ValueError("the input, weights and group_indices must be [M,K], [G,K,N] and [M,S]")
    weights = weights.mT if transB else weights
    count, inner, width = weights.shape
    if x.shape[1] != inner:
        raise ValueError(f"the inner sizes differ: {x.shape[1]} is not {inner}")
    if bias is not None and bias.shape != (count, width):
        raise ValueError(f"the bias must have shape {[count, width]}, not {list(bias.shape)}")
    y = np.empty((*groups.shape, width), x.dtype)
    for group in np.unique(groups):
        if not 0 <= group < count:
            raise ValueError(f"group {group} is out of range for {count} groups")
        rows, selections = np.nonzero(groups == group)
        y[rows, selections] = x[rows] @ weights[group]
    return y if bias is None else y + bias[groups]


@kernel("Det", since=11, widen=True)
def determinant(x: Array) -> Array:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError("the last two axes must form square matrices")
    return np.asarray(np.linalg.det(x))


@kernel("EyeLike", since=9)
def eye_like(x: Array, *, dtype: int | None, k: int) -> Array:
    if x.ndim != 2:
        raise ValueError(f"the input must have rank 2, not {x.ndim}")
    rows, columns = x.shape
    element = x.dtype if dtype is None else DTYPES[element_code(dtype)]
    return np.eye(rows, columns, min(max(k, -rows), columns), element)


@kernel("Trilu", since=14, fresh=True)
def triangle(x: Array, k: Array | None = None, *, upper: int) -> Array:
    if x.ndim < 2:
        raise ValueError(f"the input must have rank 2 or more, not {x.ndim}")
    diagonal = 0 if k is None else as_scalar(k, "k")
    offsets = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    zero = np.array("" if x.dtype == object else 0, x.dtype)
    return np.where(offsets >= diagonal if upper else offsets <= diagonal, x, zero)
