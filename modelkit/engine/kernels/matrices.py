"""Einsum, grouped products, and operators on the diagonals of matrices."""

from __future__ import annotations

import numpy as np

from modelkit.engine.checks import as_scalar
from modelkit.engine.registry import kernel
from modelkit.ops.geometry import Equation, labelled
from modelkit.protos.elements import DTYPES, Array, element_code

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
