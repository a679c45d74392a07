"""Between tensors of one element and Python's numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from modelkit.builder.calls import guards
from modelkit.builder.calls.append import DType, as_slot, cast_slot
from modelkit.builder.symbols import ANY_INT64, Symbol, limit_of, require_64_bits
from modelkit.builder.value import Value
from modelkit.errors import BuildTypeError, UnsupportedError
from modelkit.graph.nodes import Slot
from modelkit.protos.elements import kind_of


class PossibleNumber(Value):
    """A Python number on some paths, as a sum is before its first term, and else a scalar."""

    __slots__ = ()


class NumberOrScalar(PossibleNumber):
    """One whose scalar type is too narrow for the number.

    Beside a number or a wide tensor it is computed wide, as Python would. Else it is the scalar.
    """

    __slots__ = ("wide",)

    def __init__(self, wide: Slot, dtype: DType) -> None:
        super().__init__(cast_slot(wide.block.draft, wide, dtype))
        self.wide = wide


def wide_dtype(dtype: Any) -> DType:
    """The element type in which a model holds Python's numbers of the same kind."""
    return np.dtype({"b": np.bool_, "i": np.int64, "u": np.int64}.get(kind_of(dtype), np.float64))


def is_number(item: Any) -> bool:
    return isinstance(item, Symbol) or type(item) in (bool, int, float)


def require_divisor(a: Any, b: Any) -> None:
    """Python's numbers raise for `total / count` where NumPy's give NaN, and the model fails."""
    if isinstance(a, PossibleNumber) and isinstance(b, Symbol):
        draft, is_usable = a._draft, as_slot(a._draft, b != 0)
        if not guards.decide(draft, is_usable):
            guards.may_raise(draft, ZeroDivisionError, "division by zero")
            guards.add_guard(draft, is_usable, True, "ZeroDivisionError: division by zero")


def combine(operation: Callable[..., Any], *operands: Any) -> Any:
    """An operator or a ufunc, one of whose operands is a `NumberOrScalar`."""
    mixed = [x for x in operands if isinstance(x, NumberOrScalar)]
    dtype, draft = mixed[0].dtype, mixed[0]._draft
    others = [x for x in operands if not (is_number(x) or isinstance(x, NumberOrScalar))]
    is_scalar = not others and all(x.dtype == dtype for x in mixed)
    is_widened = any(wide_dtype(dtype) == getattr(x, "dtype", bool) for x in others)
    if not is_scalar and not (is_widened and draft.tracing.promotes):
        return operation(*operands)
    with draft.promoting():
        result = operation(
            *(Value(x.wide) if isinstance(x, NumberOrScalar) else x for x in operands)
        )
    if not is_scalar or result.dtype != wide_dtype(dtype):
        return result
    if dtype.kind in "iu":  # Only one of the two would wrap round, so neither may.
        as_slot(draft, Symbol(result._slot), dtype)
    return NumberOrScalar(result._slot, dtype)


def as_number(value: Any, dtype: Any = None) -> Any:
    """A value of one element as a Python number would be: with no type of its own."""
    if isinstance(value, NumberOrScalar):
        value = Value(value.wide)
    if kind_of(value.dtype) in "cO":
        raise UnsupportedError(f"{value._described} cannot become a Python number in a model")
    draft, dtype = value._draft, np.dtype(dtype or wide_dtype(value.dtype))
    if value._is_weak and value.dtype == dtype:
        return Symbol(value._slot) if value._may_be_integer else value
    if (known := value.const_value) is not None and known.size == 1:
        return {"b": bool, "i": int, "f": float}[dtype.kind](known.item())
    tensor = Value(as_slot(draft, value, value.dtype))
    if tensor.ndim:
        if any(isinstance(size, int) and size != 1 for size in tensor.shape):
            raise BuildTypeError(f"{value._described} has not one element, so it is no number")
        tensor = tensor.reshape(())
    limit = limit_of(value) if value._is_weak else ANY_INT64
    if dtype.kind == "i" and (kind_of(tensor.dtype) == "f" or tensor.dtype == np.uint64):
        wide: Any = tensor.astype(np.float64)
        guards.require(draft, ~np.isnan(wide), ValueError, "cannot convert NaN to an integer")
        if draft.tracing.handlers:  # Otherwise the next guard serves for this too.
            guards.require(draft, ~np.isinf(wide), OverflowError, "cannot convert infinity")
        require_64_bits(abs(wide) < float(ANY_INT64))
    elif dtype.kind == "i" and tensor.itemsize < 8:
        limit = 1 if tensor.dtype == bool else 256**tensor.itemsize
    return Symbol(tensor.astype(dtype)._slot, limit)
