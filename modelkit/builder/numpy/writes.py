"""Writes of whole arrays in place: `+=`, `out=`, `where=` and `np.copyto`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from modelkit.builder.array_functions import ON_COMPLEX, implements
from modelkit.builder.memory import WATCHER
from modelkit.builder.numpy.core import (
    as_dtype,
    cast,
    draft,
    for_promotion,
    has_rank,
    tensor,
)
from modelkit.builder.numpy.logic import where as choose
from modelkit.builder.numpy.shapes import require_broadcast
from modelkit.builder.value import Value, call_numpy, with_shape_of
from modelkit.errors import BuildError, BuildTypeError, UnsupportedError


def not_writable() -> BuildError:
    return UnsupportedError(
        "a graph's value cannot be written into a NumPy array here; "
        "decorate this function with @mk.script"
    )


@implements(Value._update, table=ON_COMPLEX)
@implements(Value._update)
def store(target: Value, result: Value) -> None:
    """Write a result that was computed from its target, which keeps its type and shape."""
    _require_castable(result.dtype, target, "same_kind")
    if has_rank(target) and has_rank(result):
        require_broadcast(result, target.shape)
    target._write(with_shape_of(cast(result, target.dtype)._slot, target._slot))


@implements(np.copyto, table=ON_COMPLEX)
@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    target = _target(dst)
    _require_castable(_dtype_beside(src, target.dtype), target, casting)
    update = call_numpy(draft(), np.asarray, [src, target.dtype], {})
    if where is not True:
        update = (
            np.where(where, update, target) if target._has_parts else choose(where, update, target)
        )
    target[...] = update


@implements(np.ufunc, table=ON_COMPLEX, view=True)
@implements(np.ufunc, view=True)
def with_keywords(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """A call with `out=`, or with the `where=` and `dtype=` that every ufunc takes."""
    out, is_ufunc = keywords.pop("out", None), isinstance(function, np.ufunc)
    targets = out if isinstance(out, tuple) else (out,)
    where = keywords.pop("where", True) if is_ufunc else True
    dtype = keywords.pop("dtype", None) if is_ufunc else None
    if isinstance(dtype, type) and issubclass(dtype, np.dtype):  # Such as `np.dtypes.Int8DType`.
        dtype = dtype.type
    # The other functions that take `out` convert their result to its type, whatever that loses.
    is_strict = is_ufunc or function in (np.clip, np.concatenate, np.stack, np.einsum)
    casting = keywords.pop("casting", "same_kind" if is_strict else "unsafe")
    if dtype is not None and as_dtype(dtype).kind != "b":
        _require_operands(args, as_dtype(dtype), casting)
        args = [call_numpy(draft(), np.asarray, [arg, dtype], {}) for arg in args]
    elif is_ufunc and casting in ("no", "equiv"):
        _require_operands(args, np.result_type(*map(for_promotion, args)), casting)
    found = call_numpy(draft(), function, args, keywords)
    results = found if isinstance(found, tuple) else (found,)
    written = []
    # What `where` leaves out of a new array is undefined, so the result will do for it.
    for result, target in zip(results, (*targets, *[None] * len(results)), strict=False):
        if target is not None:
            target = _target(target)
            copyto(target, tensor(result) if result._is_weak else result, casting, where)
        written.append(result if target is None else target)
    return tuple(written) if isinstance(found, tuple) else written[0]


def _target(array: Any) -> Value:
    if isinstance(array, np.ndarray) and (watcher := WATCHER.get()):
        array = watcher.mirror(draft(), array)
    if not isinstance(array, Value):
        raise not_writable()
    return array


def _dtype_beside(item: Any, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type of an operand. A number gives way to `dtype`, if that is of its kind."""
    given = for_promotion(item)
    return given if isinstance(given, np.dtype) else np.result_type(given, dtype)


def _require_operands(args: Sequence[Any], dtype: np.dtype[Any], casting: Any) -> None:
    if not all(np.can_cast(_dtype_beside(arg, dtype), dtype, casting) for arg in args):
        raise BuildTypeError(f"casting={casting!r} cannot convert each operand to {dtype}")


def _require_castable(dtype: np.dtype[Any], target: Value, casting: Any) -> None:
    is_integer = dtype.kind in "iu" and target.dtype.kind in "iu"
    if dtype != target.dtype and not np.can_cast(dtype, target.dtype, casting):
        remedy = "convert it with astype" if is_integer else "write a = a + b in place of a += b"
        raise BuildTypeError(
            f"a result in {dtype} cannot be stored in {target._described}; {remedy}"
        )
