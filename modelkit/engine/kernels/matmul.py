"""Matrix products."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from modelkit.engine.checks import check_broadcasts_to
from modelkit.engine.registry import kernel
from modelkit.protos.elements import Array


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
