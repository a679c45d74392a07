"""Complex values, each held as two real ones, since ONNX has no complex arithmetic."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, NoReturn

import numpy as np

from modelkit.arrays import products, rearranging, reductions  # noqa: F401
from modelkit.arrays.arithmetic import copysign, sign
from modelkit.arrays.core import (
    BOOL,
    FLOAT32,
    FLOAT64,
    as_dtype,
    cast,
    holds_values,
    kind,
    operands,
    tensor,
)
from modelkit.arrays.creation import asarray, full_like
from modelkit.arrays.logic import isfinite, isinf, isnan, where
from modelkit.arrays.shapes import broadcast_views, read_only
from modelkit.arrays.transcendental import arctan2, cos, exp, hypot, log, sin, sqrt
from modelkit.builder.array_functions import IMPLEMENTATIONS, ON_COMPLEX, implements, is_complex
from modelkit.builder.calls.append import DType
from modelkit.builder.handles import Layout
from modelkit.builder.memory import is_mutable
from modelkit.builder.value import Value
from modelkit.builder.views import View
from modelkit.errors import BuildTypeError
from modelkit.graph.draft import Draft
from modelkit.infer.facts import Fact
from modelkit.protos.elements import Array, element_code
from modelkit.protos.types import TensorType

on_complex = partial(implements, table=ON_COMPLEX)


@dataclass(eq=False, repr=False, init=False)
class Complex(Value):
    """A complex tensor. As a dataclass, it passes through bodies and outputs as its two parts."""

    __slots__ = ("imag", "real")
    _has_parts = True
    real: Value
    imag: Value

    def __init__(self, real: Value, imag: Value) -> None:
        """The parts have one shape and one element type."""
        dtype = FLOAT64 if real.dtype == FLOAT64 else FLOAT32
        self._hold(cast(real, dtype), cast(imag, dtype), real)

    def _hold(self, real: Value, imag: Value, like: Value) -> None:
        for name, item in (("real", real), ("imag", imag), ("_layout", like._layout)):
            object.__setattr__(self, name, item)
        self._home, self._form, self._sharing = like._home, like._form, None

    def __setattr__(self, name: str, item: Any) -> None:
        if name not in ("real", "imag"):
            object.__setattr__(self, name, item)
        elif item is not (part := getattr(self, name)):
            part[...] = item
        if name == "_layout":  # The parts alternate in memory, so neither is contiguous.
            self.real._layout = self.imag._layout = min(item, Layout.ORDERED)

    @Value.shape.getter  # type: ignore[attr-defined, untyped-decorator]
    def shape(self) -> tuple[Any, ...]:
        return self.real.shape

    @property
    def const_value(self) -> Array | None:
        if self.real.const_value is None or self.imag.const_value is None:
            return None
        data = np.empty(self.real.const_value.shape, self.dtype)
        data.real, data.imag = self.real.const_value, self.imag.const_value
        return data

    def copy(self, order: str = "C") -> Complex:
        new: Complex = self._draft.lower(_joined, self.real.copy(order), self.imag.copy(order))
        return new

    def __copy__(self) -> Complex:
        new = object.__new__(Complex)  # While a branch is traced, its parts may be placeholders.
        new._hold(copy.copy(self.real), copy.copy(self.imag), self)
        return new

    def __setitem__(self, index: Any, update: Any) -> None:
        with self._draft.journal.attempting():
            self.real[index], self.imag[index] = _split(update, zero=0)

    def _update(self, result: Value) -> Value:
        real, _ = self.real._update(result.real), self.imag._update(result.imag)
        return self if real is self.real else result

    def __repr__(self) -> str:
        return f"<Value: {self.type}>"

    @property
    def _draft(self) -> Draft:
        return self.real._draft

    @property
    def _fact(self) -> Fact:
        dtype = np.result_type(self.real.dtype, np.complex64)
        return Fact(TensorType(element_code(dtype), self.real._tensor_type.shape))

    @property
    def _described(self) -> str:
        return f"a complex value ({self.type})"

    @property
    def _slot(self) -> NoReturn:  # type: ignore[override]
        raise BuildTypeError(
            f"{self._described} is held as two real ones, and ONNX cannot take it whole; "
            "use .real and .imag, or np.stack([z.real, z.imag], -1) for the layout of op.DFT"
        )


def as_complex(*items: Any) -> list[Complex]:
    """Operands as complex values of one element type."""
    given = [_split(item) for item in items]
    parts = iter(operands(*(part for pair in given for part in pair if part is not None)))
    results = []
    for _, imag in given:
        real = next(parts)
        results.append(Complex(real, full_like(real, 0) if imag is None else next(parts)))
    return results


def require_real(x: Any) -> Value:
    value = tensor(x)
    if kind(value) == "c":
        raise BuildTypeError(
            f"ONNX has no operator that takes {value._described} apart; "
            "take two real inputs, and write real + 1j * imag"
        )
    return value


def _split(item: Any, zero: Any = None) -> tuple[Any, Any]:
    """The two parts of any operand. Those of a literal are literals."""
    if not is_complex(item):
        return item, zero
    if isinstance(item, list | tuple):
        reals, imags = zip(*(_split(x) if is_complex(x) else (x, x * 0) for x in item), strict=True)
        return list(reals), list(imags)
    return item.real, item.imag


def _part_dtype(argument: Any) -> Any:
    """A complex element type as that of its parts. Other arguments stay as they are."""
    is_type = is_complex(argument) and isinstance(argument, type | np.dtype | TensorType)
    return np.finfo(as_dtype(argument)).dtype if is_type else argument


def _joined(real: Any, imag: Any) -> Any:
    if isinstance(real, list | tuple):
        return type(real)(map(_joined, real, imag))
    z = Complex(real, imag)
    z._layout = real._layout
    return z


def _as_wholes(item: Any) -> list[View]:
    """The parts of an operand, each as a view that is laid out as the whole is."""
    z = item if isinstance(item, Complex) else as_complex(item)[0].copy("K")
    views = [View(x, x, lambda x: x, lambda _, new: new, z._layout) for x in (z.real, z.imag)]
    views[0]._form = views[1]._form = z._form
    return views


def _by_parts(function: Any) -> Callable[..., Any]:
    """For a function that only moves or sums the elements of its first argument."""

    implementation = IMPLEMENTATIONS[function].implementation

    @wraps(implementation)
    def apply(z: Any, /, *args: Any, **kwargs: Any) -> Any:
        args = tuple(map(_part_dtype, args))
        kwargs = {key: _part_dtype(value) for key, value in kwargs.items()}
        constants = [kwargs.get(key, 0) for key in ("initial", "constant_values")]
        if is_complex((*args, *kwargs.values())) or np.any(np.hstack(constants)):
            raise BuildTypeError("only its first argument may be complex, and a constant must be 0")
        if isinstance(z, list | tuple):
            items = as_complex(*z)
            parts: Any = [x.real for x in items], [x.imag for x in items]
        else:
            parts = _as_wholes(z)
        real, imag = (implementation(part, *args, **kwargs) for part in parts)
        return z if real is parts[0] and isinstance(z, Complex) else _joined(real, imag)

    return apply


def _product(function: Callable[..., Any]) -> Callable[..., Complex]:
    """For a function that is linear in each of two arguments."""

    def apply(x1: Any, x2: Any, /, *args: Any, **kwargs: Any) -> Complex:
        def times(a: Value, b: Value) -> Any:
            return function(a, b, *args, **kwargs)

        a, b = as_complex(x1, x2)
        return Complex(
            times(a.real, b.real) - times(a.imag, b.imag),
            times(a.real, b.imag) + times(a.imag, b.real),
        )

    return apply


def _formula(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(formula: Callable[..., Any]) -> Callable[..., Any]:
        apply = wraps(formula)(lambda *items: formula(*as_complex(*items)))
        return on_complex(*functions)(apply)

    return register


def _converter(function: Any) -> Callable[..., Any]:
    def apply(a: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_kept = isinstance(a, Complex) and (dtype is None or as_dtype(dtype).kind == "c")
        source = a if is_kept else convert(a, dtype).copy("K")
        if not isinstance(source, Complex):
            return source
        if isinstance(a, Value) and not is_kept:
            source._layout, source._form = a.copy("K")._layout, a._form
        return _by_parts(function)(
            source, source.dtype if dtype is None else as_dtype(dtype), *args, **kwargs
        )

    return apply


def convert(a: Any, dtype: Any = None) -> Value:
    wanted: DType | None = None if dtype is None else as_dtype(dtype)
    if wanted == BOOL:
        return as_complex(a)[0] != 0
    if wanted is not None and wanted.kind != "c":
        raise BuildTypeError(f"{wanted} would lose the imaginary part; use .real or abs")
    real, imag = _split(a if holds_values(a) else np.asarray(a))
    part = _part_dtype(wanted)
    real = asarray(real, part)
    return Complex(real, full_like(real, 0) if imag is None else asarray(imag, part))


@on_complex(np.full, order="C", zero_d=True)
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    return np.broadcast_to(convert(fill_value, dtype), shape)


@on_complex(np.full_like, order="K", zero_d=True)
def complex_full_like(a: Value, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    dtype = a.dtype if dtype is None else as_dtype(dtype)
    make = (
        full
        if dtype.kind == "c" or is_complex(fill_value)
        else IMPLEMENTATIONS[np.full].implementation
    )
    return make(a.shape if shape is None else shape, fill_value, dtype)


@_formula(np.divide)
def divide(a: Complex, b: Complex) -> Complex:
    """Smith's method: the divisor is scaled by its larger part, so that no square overflows."""
    is_wide, is_zero = abs(b.real) >= abs(b.imag), b == 0
    c, d = where(is_wide, 1, b.real / b.imag), where(is_wide, b.imag / b.real, 1)
    norm = b.real * c + b.imag * d
    real, imag = (a.real * c + a.imag * d) / norm, (a.imag * c - a.real * d) / norm
    zero = abs(b.real)
    return Complex(where(is_zero, a.real / zero, real), where(is_zero, a.imag / zero, imag))


@on_complex(np.power)
def power(base: Any, exponent: Any) -> Any:
    z, w = as_complex(base, exponent)
    if isinstance(exponent, int | float) and exponent % 1 == 0 and 0 < abs(exponent) <= 100:
        half, is_odd = divmod(abs(int(exponent)), 2)
        root = power(z, half) if half else None
        result = z if root is None else root * root * z if is_odd else root * root
        return result if exponent > 0 else 1 / result
    return np.where(z == 0, (w == 0).astype(z.dtype), np.exp(w * np.log(z)))


@_formula(np.exp)
def complex_exp(z: Complex) -> Complex:
    size = exp(z.real)
    return Complex(
        where(isinf(z.real) & ~isfinite(z.imag), size, size * cos(z.imag)),
        where((z.imag == 0) | (z.real == -np.inf), 0, size * sin(z.imag)),
    )


@_formula(np.sign)
def complex_sign(z: Complex) -> Complex:
    size = where(z == 0, 1, abs(z))

    def part(own: Value, other: Value) -> Value:
        limit = where(isinf(own), where(isinf(other), np.nan, sign(own)), 0)
        return where(isinf(size), limit, own / size)

    return Complex(part(z.real, z.imag), part(z.imag, z.real))


@_formula(np.sqrt)
def complex_sqrt(z: Complex) -> Complex:
    is_infinite = isinf(z.imag)
    larger = where(is_infinite, np.inf, sqrt((abs(z.real) + abs(z)) * 0.5))
    smaller = where(is_infinite | (larger == 0), larger, abs(z.imag) / (2 * larger))
    is_right = z.real >= 0
    return Complex(
        where(is_right, larger, smaller), copysign(where(is_right, smaller, larger), z.imag)
    )


@implements(np.conjugate)
def conjugate(x: Value, /) -> Value:
    return cast(x, np.dtype(np.int8)) if kind(x) == "b" else require_real(x)


@implements(np.imag, view=True)
def imag(val: Value) -> Value:
    zeros = full_like(require_real(val), 0).copy()
    return read_only(zeros, zeros, lambda x: x) if is_mutable(val) else zeros


@on_complex(np.angle)
@implements(np.angle)
def angle(z: Any, deg: bool = False) -> Any:
    real, imag = _split(z if is_complex(z) else require_real(z), zero=0)
    radians = np.arctan2(imag, real)
    return np.rad2deg(radians) if deg else radians


@on_complex(np.where, order="K", zero_d=True)
def choose(condition: Any, x: Any, y: Any, /) -> Value:
    condition = condition != 0 if is_complex(condition) else condition
    if not is_complex((x, y)):
        return where(condition, x, y)
    a, b = as_complex(x, y)
    return Complex(where(condition, a.real, b.real), where(condition, a.imag, b.imag))


@on_complex(np.broadcast_arrays, view=True)
def broadcast(*args: Any) -> tuple[Value, ...]:
    pairs = [_split(arg) for arg in args]
    parts = iter(broadcast_views(*(part for pair in pairs for part in pair if part is not None)))
    return tuple(next(parts) if y is None else Complex(next(parts), next(parts)) for _, y in pairs)


@on_complex(operator.setitem)
def refuse_assignment(x: Value, index: Any, update: Any) -> NoReturn:
    raise BuildTypeError(f"{x._described} is real, and would lose the imaginary part")


def _like_real(function: Any, implementation: Callable[..., Any]) -> None:
    ON_COMPLEX[function] = IMPLEMENTATIONS[function]._replace(implementation=implementation)


def _register() -> None:
    implements(np.real, view=True)(require_real)
    on_complex(np.real, view=True)(lambda val: as_complex(val)[0].real)
    on_complex(np.imag, view=True)(lambda val: as_complex(val)[0].imag)
    implements(np.iscomplexobj)(lambda x: kind(tensor(x)) == "c")
    implements(np.isrealobj)(lambda x: kind(tensor(x)) != "c")
    for name in "array asarray asanyarray ascontiguousarray asfortranarray astype".split():  # noqa: SIM905
        on_complex(getattr(np, name), view=True)(_converter(getattr(np, name)))
    formulas: dict[Any, Callable[..., Any]] = {
        np.iscomplexobj: lambda z: True,
        np.isrealobj: lambda z: False,
        np.shape: lambda z: z.real.shape,
        np.ndim: lambda z: z.real.ndim,
        np.size: lambda z: z.real.size,
        np.conjugate: lambda z: Complex(z.real, -z.imag),
        np.absolute: lambda z: hypot(z.real, z.imag),
        np.add: lambda a, b: Complex(a.real + b.real, a.imag + b.imag),
        np.subtract: lambda a, b: Complex(a.real - b.real, a.imag - b.imag),
        np.square: lambda z: z * z,
        np.reciprocal: lambda z: 1 / z,
        np.log: lambda z: Complex(log(abs(z)), arctan2(z.imag, z.real)),
        np.equal: lambda a, b: (a.real == b.real) & (a.imag == b.imag),
        np.not_equal: lambda a, b: (a.real != b.real) | (a.imag != b.imag),
        np.isnan: lambda z: isnan(z.real) | isnan(z.imag),
        np.isinf: lambda z: isinf(z.real) | isinf(z.imag),
        np.isfinite: lambda z: isfinite(z.real) & isfinite(z.imag),
    }
    for function, formula in formulas.items():
        _formula(function)(formula)
    for name in "multiply matmul dot inner outer tensordot kron convolve".split():  # noqa: SIM905
        _like_real(getattr(np, name), _product(getattr(np, name)))
    on_complex(np.vecdot)(lambda a, b, axis=-1: _product(np.vecdot)(np.conj(a), b, axis=axis))
    for function in (np.linalg.norm, np.linalg.vector_norm, np.linalg.matrix_norm):
        on_complex(function)(lambda z, *args, f=function, **kwargs: f(abs(z), *args, **kwargs))
    for number, names in enumerate([("zeros", "empty"), ("ones",)]):
        for name in names:
            on_complex(getattr(np, name), order="C", zero_d=True)(
                lambda shape, dtype, n=number: full(shape, n, dtype)
            )
            on_complex(getattr(np, f"{name}_like"), order="K", zero_d=True)(
                lambda a, dtype=None, *, shape=None, n=number: complex_full_like(
                    a, n, dtype, shape=shape
                )
            )
    linear = """
        negative positive round copy sum mean cumsum trace reshape ravel transpose swapaxes moveaxis
        matrix_transpose squeeze expand_dims broadcast_to concatenate stack hstack vstack split
        array_split flip roll tile repeat pad take take_along_axis tril triu diagonal
    """
    for function in (operator.getitem, *(getattr(np, name) for name in linear.split())):
        _like_real(function, _by_parts(function))


_register()
