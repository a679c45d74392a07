"""Matrix products, Einstein sums and norms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from string import ascii_letters
from typing import Any

import numpy as np

from modelkit.arrays.core import (
    FLOAT64,
    array_operands,
    axes_in,
    cast,
    convert,
    draft,
    has_rank,
    integer,
    is_positive,
    kind,
    node,
    operands,
    require,
    sizes,
    tensor,
)
from modelkit.arrays.reductions import count_nonzero, max_, min_, reduce, sum_
from modelkit.arrays.shapes import expand_dims, moveaxis, permute, ravel, reshape
from modelkit.arrays.widening import compute, in_full_precision
from modelkit.builder.array_functions import implements
from modelkit.builder.value import Value
from modelkit.builder.views import view_or_copy
from modelkit.errors import BuildValueError, UnsupportedError
from modelkit.infer.facts import clash
from modelkit.ops.geometry import Equation


@implements(np.matmul, np.linalg.matmul)
def matmul(x1: Any, x2: Any, /) -> Value:
    if isinstance(x2, list | tuple):
        x1, x2 = operands(x1, x2)
    # onnxruntime multiplies by a vector one row at a time, and forgets a Transpose of the matrix.
    # The pattern of a rule is never run, and must match the MatMul that exporters write.
    is_by_vector = getattr(x2, "ndim", None) == 1 and getattr(x1, "ndim", 2) > 1
    if is_by_vector and not draft().tracing.intercept:
        x, y = operands(x1, x2)
        return node("Squeeze", compute("MatMul", x, expand_dims(y, 1)), axes=[-1])
    return compute("MatMul", x1, x2)


@implements(np.dot, order="K")
def dot(a: Any, b: Any) -> Value:
    x, y = array_operands(a, b)
    if x.ndim == 0 or y.ndim == 0:
        return x * y
    return matmul(x, y) if y.ndim <= 2 else tensordot(x, y, (-1, -2))


@implements(np.vdot)
def vdot(a: Any, b: Any, /) -> Value:
    return matmul(*map(ravel, array_operands(a, b)))


@implements(np.inner, order="K")
def inner(a: Any, b: Any, /) -> Value:
    x, y = array_operands(a, b)
    return x * y if x.ndim == 0 or y.ndim == 0 else tensordot(x, y, (-1, -1))


@implements(np.outer, np.linalg.outer, order="K")
def outer(a: Any, b: Any) -> Value:
    x, y = map(ravel, array_operands(a, b))
    return expand_dims(x, 1) * y


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Value:
    x, y = (moveaxis(value, axis, -1) for value in operands(x1, x2))
    _require_equal_sizes(x, [x.ndim - 1], y, [y.ndim - 1])
    return reduce("ReduceSum", x * y, -1, False)


@implements(np.tensordot, np.linalg.tensordot, order="K", zero_d=True)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Value:
    x, y = array_operands(a, b)
    if not isinstance(axes, list | tuple):
        count = integer(axes, "axes")
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise BuildValueError(f"axes is a number, or the axes of each operand, not {axes}")
    summed_x, summed_y = axes_in(x, axes[0]), axes_in(y, axes[1])
    _require_equal_sizes(x, summed_x, y, summed_y)
    kept_x = [axis for axis in range(x.ndim) if axis not in summed_x]
    kept_y = [axis for axis in range(y.ndim) if axis not in summed_y]
    rows, columns = [x.shape[i] for i in kept_x], [y.shape[i] for i in kept_y]
    x, y = permute(x, kept_x + summed_x), permute(y, summed_y + kept_y)
    if len(summed_x) == 1 and len(kept_y) <= 1:
        return matmul(x, y)
    depth = math.prod(x.shape[len(rows) :])
    product = matmul(reshape(x, [math.prod(rows), depth]), reshape(y, [depth, math.prod(columns)]))
    return reshape(product, rows + columns)


@implements(np.kron, order="K")
def kron(a: Any, b: Any) -> Value:
    x, y = array_operands(a, b)
    rank = max(x.ndim, y.ndim)
    x, y = (expand_dims(value, range(rank - value.ndim)) for value in (x, y))
    blocks = expand_dims(x, range(1, 2 * rank, 2)) * expand_dims(y, range(0, 2 * rank, 2))
    return reshape(blocks, [m * n for m, n in zip(x.shape, y.shape, strict=True)])


@implements(np.einsum, view=True)
def einsum(
    *arguments: Any, optimize: Any = False, dtype: Any = None, casting: Any = "safe"
) -> Value:
    equation, *items = arguments if isinstance(arguments[0], str) else _from_sublists(arguments)
    try:  # Its result is made explicit, since runtimes differ on whether capitals sort first.
        inputs, _, output = str(Equation.parse(equation)).partition("->")
    except ValueError as error:
        raise BuildValueError(str(error)) from None
    if dtype is not None:
        items = [convert(tensor(item), dtype, casting) for item in items]
    values = array_operands(*items)
    result = _einsum(inputs.split(","), output, values)
    if len(values) == 1 and set(inputs) == set(output) and result.ndim:  # Nothing is summed.
        if "." not in inputs and len(inputs) == len(output):
            return permute(values[0], [inputs.index(label) for label in output])
        return view_or_copy(result, values[0])
    return result.copy("F")  # Its layout follows the equation.


@implements(np.cross, np.linalg.cross, order="K")
def cross(a: Any, b: Any, *, axis: int = -1) -> Value:
    x, y = (moveaxis(value, axis, -1) for value in array_operands(a, b))
    for value in (x, y):
        if sizes(value)[-1] == 2:
            raise UnsupportedError("vectors of size 2 are not supported; append a 0 to each")
        require(value.shape[-1] == 3, ValueError, "a cross product needs vectors of size 3")
    after, before = (..., [1, 2, 0]), (..., [2, 0, 1])
    return moveaxis(x[after] * y[before] - x[before] * y[after], -1, axis)


@implements(np.linalg.norm, order="K")
def norm(x: Value, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Value:
    x = as_double(x)
    axes = list(range(x.ndim)) if axis is None else axes_in(x, axis)
    if (axis is None and ord is None) or len(axes) == 1:
        return vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise BuildValueError(f"a norm is over one axis or two, not {len(axes)} of {x._described}")
    if ord in (None, "fro", "f"):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if ord in (2, -2, "nuc"):
        values: Any = np.linalg.svd(moveaxis(x, axes, (-2, -1)), compute_uv=False)
        total: Any = {2: max_, -2: min_, "nuc": sum_}[ord]
        result: Value = total(values, -1, initial=None if ord == -2 else 0)
        return expand_dims(result, axes) if keepdims else result
    if ord not in (1, -1, np.inf, -np.inf):
        raise BuildValueError(f"there is no matrix norm ord={ord!r}")
    sums = sum_(abs(x), axes[abs(ord) != 1], keepdims=True)
    if ord > 0:
        return max_(sums, axes, keepdims=keepdims, initial=0)
    return min_(sums, axes, keepdims=keepdims)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Value, /, *, keepdims: bool = False, ord: Any = "fro") -> Value:
    return norm(x, ord, (-2, -1), keepdims)


@implements(np.linalg.vector_norm)
def vector_norm(x: Value, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Value:
    x = as_double(x)
    if not isinstance(ord, int | float | np.number):
        raise UnsupportedError(f"ord must be a known number for a vector, not {ord!r}")
    if ord == np.inf:
        return max_(abs(x), axis, keepdims=keepdims, initial=0)
    if ord == -np.inf:
        return min_(abs(x), axis, keepdims=keepdims)
    if ord == 0:
        return cast(count_nonzero(x, axis, keepdims=keepdims), x.dtype)
    if ord in (1, 2):
        result = reduce(f"ReduceL{ord:.0f}", x, axis, keepdims)
        return abs(x) if result is x else result
    total = sum_(abs(in_full_precision(x)) ** float(ord), axis, keepdims=keepdims)
    return cast(total ** (1 / float(ord)), x.dtype)


def as_double(x: Value) -> Value:
    """np.linalg takes all integers as float64."""
    return cast(x, FLOAT64) if kind(x) in "biu" else x


def _require_equal_sizes(x: Value, axes_x: list[int], y: Value, axes_y: list[int]) -> None:
    left, right = [sizes(x)[i] for i in axes_x], [sizes(y)[i] for i in axes_y]
    if len(left) != len(right) or any(map(clash, left, right)):
        raise BuildValueError(
            f"the axes {axes_x} of {x._described} and {axes_y} of {y._described} are summed "
            "together, so their sizes must be equal"
        )
    for i, j in zip(axes_x, axes_y, strict=True):
        require(x.shape[i] == y.shape[j], ValueError, "axes that are summed together must be equal")


def _from_sublists(arguments: tuple[Any, ...]) -> list[Any]:
    """The equation and operands of `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""
    letters = sorted(ascii_letters)

    def term(labels: Any) -> str:
        if not all(label is ... or label in range(len(letters)) for label in labels):
            raise BuildValueError(f"a label is ... or an integer below 52, unlike {labels}")
        return "".join("..." if label is ... else letters[label] for label in labels)

    result = f"->{term(arguments[-1])}" if len(arguments) % 2 else ""
    return [",".join(map(term, arguments[1::2])) + result, *arguments[:-1:2]]


def _einsum(terms: list[str], output: str, items: Sequence[Value]) -> Value:
    values, labels = _with_equal_ellipses(terms, items), "".join(terms)
    for i, (term, x) in enumerate(zip(terms, values, strict=False)):
        # onnxruntime sorts the axes by their labels' first use, and crashes if a tensor is empty.
        own = term.rpartition(".")[2]
        if has_rank(x) and len(own) <= x.ndim and not all(map(is_positive, x.shape)):
            order = np.argsort([labels.index(label) for label in own]) - len(own)
            values[i] = moveaxis(x, order, sorted(order))
            terms[i] = term.removesuffix(own) + "".join(own[at] for at in order)
    # It would also take the sum of one operand's integers through float64.
    lone = [c for c in dict.fromkeys(labels) if c not in output and sum(c in t for t in terms) == 1]
    late = "".join(filter(str.isalpha, lone)) if kind(values[0]) in "iu" else ""
    result = compute("Einsum", *values, equation=f"{','.join(terms)}->{output}{late}")
    return reduce("ReduceSum", result, range(-len(late), 0), False)


def _with_equal_ellipses(terms: list[str], items: Sequence[Value]) -> list[Value]:
    """NumPy broadcasts ellipses of any lengths. In ONNX they stand for equally many axes."""
    hidden = {
        position: item.ndim - len(term.replace("...", ""))
        for position, (term, item) in enumerate(zip(terms, items, strict=False))
        if "..." in term and getattr(item.type, "shape", None) is not None
    }
    padded = list(items)
    for position, count in hidden.items():
        start, missing = terms[position].index("..."), max(hidden.values()) - count
        if count >= 0:
            padded[position] = expand_dims(items[position], range(start, start + missing))
    return padded
