"""Arithmetic, comparison, logic, bit operators and activations, Softmax among them.

NumPy and ml_dtypes compute each half-precision element in float32, so most need no widening.
"""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np

from modelkit.engine.binding import widened
from modelkit.engine.checks import as_matrix, check_broadcasts_to, normal_axis
from modelkit.engine.registry import Run, kernel, kernel_factory
from modelkit.engine.values import in_blocks, typed
from modelkit.protos.elements import Array

_SAME_TYPE = {
    "Abs": np.absolute,
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseNot": np.invert,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Floor": np.floor,
    "Log": np.log,
    "Log1p": np.log1p,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Sqrt": np.sqrt,
    "Tan": np.tan,
    "Tanh": np.tanh,
}
for _name, _ufunc in _SAME_TYPE.items():
    kernel(_name, in_place=True)(_ufunc)

kernel("GreaterOrEqual", fresh=True)(np.greater_equal)
kernel("LessOrEqual", fresh=True)(np.less_equal)
kernel("IsNaN", fresh=True)(np.isnan)


@kernel("Where", fresh=True)
def where(condition: Array, x: Array, y: Array) -> Any:
    return np.where(condition, x, y)  # NumPy 2.0 gives it no signature.


def divide(a: Array, b: Array, out: Array | None = None) -> Any:
    """Integer quotients round towards zero."""
    if a.dtype.kind not in "iu":
        return np.divide(a, b, out)
    _refuse_zero(a, b)
    return np.floor_divide(a - np.fmod(a, b), b, out)


def power(x: Array, y: Array) -> Any:
    """The result has the type of the base, whatever that of the exponent."""
    if x.dtype.kind in "iu":
        return _integer_power(x, y)
    if y.size == 1 and y.ndim <= x.ndim and y.item() in (2, 3):  # `pow` is many times slower.
        wide = widened(x)
        result = wide * wide if y.item() == 2 else wide * wide * wide
    elif x.dtype == y.dtype:
        result = np.power(x, y)
    else:
        result = np.power(x.astype(np.float64), y.astype(np.float64))
    return result.astype(x.dtype, copy=False)


def _integer_power(x: Array, y: Array) -> Any:
    if y.dtype.kind not in "iu":
        exponents = y.astype(np.float64)
        is_whole = (exponents % 1 == 0) & (abs(exponents) < 2**63)
        exact = _integer_power(x, np.where(is_whole, exponents, 0).astype(np.int64))
        return np.where(is_whole, exact, np.power(x, exponents).astype(x.dtype))
    # Unsigned arithmetic wraps as signed does. 1 / x ** n truncates to 0 unless x is 1 or -1.
    result = np.power(x.astype(np.uint64), y.astype(np.uint64)).astype(x.dtype)
    return np.where((y < 0) & (abs(x) != 1), x.dtype.type(0), result)


def _with_legacy_broadcast(function: Run) -> Run:
    """Before opset 7 only B is broadcast, on request, and it lines up with A from `axis`."""

    def prepare(*, broadcast: int, axis: int | None) -> Run:
        def run(a: Array, b: Array) -> Any:
            if not broadcast and a.shape != b.shape:
                raise ValueError("before opset 7, inputs of different shapes need broadcast=1")
            if broadcast and b.size == 1 and b.ndim <= a.ndim:
                b = b.reshape(())
            elif broadcast and axis is not None:
                b = b.reshape(b.shape + (1,) * (a.ndim - normal_axis(axis, a.ndim) - b.ndim))
            return function(a, np.broadcast_to(b, a.shape))

        return run

    return prepare


_ARITHMETIC: dict[str, Run] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": divide,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
}
_OTHER_BINARY: dict[str, Run] = {
    "Equal": np.equal,
    "Greater": np.greater,
    "Less": np.less,
    "Pow": power,
}
for _name, _function in (_ARITHMETIC | _OTHER_BINARY).items():
    kernel(_name, since=7, fresh=True, in_place=_name in _ARITHMETIC)(_function)
    kernel_factory(_name, since=1, fresh=True)(_with_legacy_broadcast(_function))


@kernel("Mod", fresh=True)
def mod(a: Array, b: Array, *, fmod: int) -> Any:
    if fmod not in (0, 1):
        raise ValueError(f"fmod is 0 or 1, not {fmod}")
    if a.dtype.kind in "iu":
        _refuse_zero(a, b)
    return np.fmod(a, b) if fmod else np.remainder(a, b)


def _refuse_zero(a: Array, b: Array) -> None:
    if a.size and not b.all():
        raise ValueError("integer division by zero")


@kernel("BitShift", fresh=True)
def bit_shift(x: Array, y: Array, *, direction: str) -> Any:
    """NumPy too leaves only the sign's fill when the amount is negative or past the width."""
    return x << y if direction == "LEFT" else x >> y


@kernel("IsInf", fresh=True)
def is_inf(x: Array, *, detect_negative: int, detect_positive: int) -> Any:
    return np.isinf(x) & np.where(np.signbit(x), bool(detect_negative), bool(detect_positive))


@kernel("Clip", since=11, fresh=True)
def clip(x: Array, low: Any = None, high: Any = None) -> Any:
    """A bound that is left out is the type's last finite value, so infinities are clipped."""
    limits = np.iinfo(x.dtype) if x.dtype.kind in "iu" else ml_dtypes.finfo(x.dtype)
    bounds = (limits.min if low is None else low, limits.max if high is None else high)
    if any(np.size(bound) != 1 for bound in bounds):
        raise ValueError("min and max must be scalars")
    low, high = (np.asarray(bound, x.dtype).reshape(()) for bound in bounds)
    return np.clip(x, low, high).astype(x.dtype, copy=False)


@kernel("Clip", since=1, fresh=True)
def clip_by_attributes(x: Array, *, min: float | None, max: float | None) -> Any:
    return clip(x, min, max)


def _combined(ufunc: np.ufunc, inputs: tuple[Array, ...]) -> Any:
    return reduce(ufunc, inputs) if len(inputs) > 1 else inputs[0].copy()


@kernel("Max", fresh=True)
def maximum(*inputs: Array) -> Any:
    return _combined(np.maximum, inputs)


@kernel("Min", fresh=True)
def minimum(*inputs: Array) -> Any:
    return _combined(np.minimum, inputs)


@kernel("Sum", in_place=True)
def total(*inputs: Array, out: Array | None = None) -> Any:
    if len(inputs) == 2:
        return np.add(inputs[0], inputs[1], out=out)
    return _combined(np.add, tuple(map(widened, inputs))).astype(inputs[0].dtype, copy=False)


@kernel("Mean", widen=True, fresh=True)
def mean(*inputs: Array) -> Any:
    return total(*inputs) / len(inputs)


# Activation functions, and the Softmax family.

# In float32, erf(x) is tanh(x * P(x^2)) and Gelu(x) is x * sigmoid(x * Q(x^2)). P and Q are minimax
# fits, highest power first, that keep growing past the range where the result is not yet flat.
# fmt: off
_ERF = (
    1.4189655e-7, -5.6690687e-6, 8.764006e-5, -6.1978993e-4, -1.918267e-4, 0.102769054, 1.1283792,
)
_GELU = {
    "none": (
        8.85381e-14, -8.905283e-12, 2.906447e-10, 1.4494103e-10, -2.691836e-7, 8.326182e-6,
        -1.13685266e-4, -5.575904e-5, 0.07265478, 1.5957737,
    ),
    "tanh": (math.sqrt(8 / math.pi) * 0.044715, math.sqrt(8 / math.pi)),
}
# fmt: on


@kernel("Relu", in_place=True)
def relu(x: Array, out: Array | None = None) -> Any:
    if x.dtype.char in "fd":  # NumPy vectorises `clip` better than `maximum`.
        return x.clip(typed(0, x.dtype), typed(math.inf, x.dtype), out)
    if x.dtype == np.float16:  # As integers, negative numbers run from the lowest up to -inf.
        bits, result = x.view(np.int16), np.empty_like(x) if out is None else out
        np.multiply(bits, bits > typed(-math.inf, x.dtype).view(np.int16), result.view(np.int16))
        return result
    return np.maximum(x, typed(0, x.dtype), out=out)


@kernel("LeakyRelu", widen=True, fresh=True)
def leaky_relu(x: Array, *, alpha: float) -> Any:
    if 0 < alpha <= 1 and x.ndim:  # Several times faster than `where`.
        scaled = x * alpha
        return np.maximum(x, scaled, out=scaled)
    return np.where(x < 0, x * alpha, x)


@kernel("PRelu", since=7, fresh=True)
def prelu(x: Array, slope: Array) -> Any:
    check_broadcasts_to(slope, x.shape, "slope")
    return np.where(x < 0, x * slope, x)


@kernel("PRelu", since=1, fresh=True)
def prelu_by_channel(x: Array, slope: Array) -> Any:
    """Before opset 7, a vector has one slope for each channel."""
    if slope.size == 1:
        return prelu(x, slope.reshape(()))
    if slope.shape == x.shape[1:2]:
        return prelu(x, slope.reshape(-1, *[1] * (x.ndim - 2)))
    return prelu(x, slope)


@kernel("ThresholdedRelu", widen=True, fresh=True)
def thresholded_relu(x: Array, *, alpha: float) -> Any:
    return np.where(x > alpha, x, 0)


@kernel("Elu", widen=True, fresh=True)
def elu(x: Array, *, alpha: float) -> Any:
    return np.where(x < 0, alpha * np.expm1(x), x)


@kernel("Selu", widen=True, fresh=True)
def selu(x: Array, *, alpha: float, gamma: float) -> Any:
    return gamma * elu(x, alpha=alpha)


@kernel("Celu", widen=True, fresh=True)
def celu(x: Array, *, alpha: float) -> Any:
    return np.where(x < 0, alpha * np.expm1(x / alpha), x)


@kernel("Shrink", widen=True, fresh=True)
def shrink(x: Array, *, bias: float, lambd: float) -> Any:
    shift: Any = np.int64(bias).astype(x.dtype) if x.dtype.kind in "iu" and bias % 1 == 0 else bias
    return np.where(x < -lambd, x + shift, np.where(x > lambd, x - shift, 0)).astype(x.dtype)


@kernel("Sigmoid", widen=True, fresh=True)
def sigmoid(x: Array) -> Any:
    one = typed(1, x.dtype)
    return one / (np.exp(-x) + one)


@kernel("HardSigmoid", widen=True, fresh=True)
def hard_sigmoid(x: Array, *, alpha: float, beta: float) -> Any:
    return np.clip(alpha * x + beta, 0, 1)


@kernel("HardSwish", widen=True, fresh=True)
def hard_swish(x: Array) -> Any:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@kernel("Swish", widen=True, fresh=True)
def swish(x: Array, *, alpha: float) -> Any:
    return x / (1 + np.exp(-alpha * x))


@kernel("Softplus", widen=True, fresh=True)
def softplus(x: Array) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


@kernel("Softsign", widen=True, fresh=True)
def softsign(x: Array) -> Any:
    return x / (1 + abs(x))


@kernel("Mish", widen=True, fresh=True)
def mish(x: Array) -> Any:
    return x * np.tanh(softplus(x))


@kernel("Erf", widen=True, fresh=True)
def erf(x: Array) -> Any:
    if x.dtype == np.float32:  # Four times faster than SciPy's, which is also slow to import.
        return in_blocks(lambda part: np.tanh(_odd_polynomial(part, _ERF)), x.dtype, x)
    from scipy import special

    return special.erf(x).astype(x.dtype, copy=False)


@kernel("Gelu", widen=True, fresh=True)
def gelu(x: Array, *, approximate: str = "none") -> Any:
    if approximate == "none" and x.dtype != np.float32:
        from scipy import special

        return x * special.ndtr(x)
    negated = tuple(-c for c in _GELU[approximate])
    return in_blocks(lambda part: part / (np.exp(_odd_polynomial(part, negated)) + 1), x.dtype, x)


def _odd_polynomial(x: Array, coefficients: tuple[float, ...]) -> Array:
    """x * P(x^2), in a new array."""
    square = x * x
    result = np.asarray(square * coefficients[0])
    for coefficient in coefficients[1:-1]:
        result += coefficient
        result *= square
    result += coefficients[-1]
    result *= x
    return result


@kernel("GeGLU", widen=True, fresh=True)
def geglu(a: Array, b: Array, *, approximate: str) -> Any:
    return _gated(gelu(a, approximate=approximate), b)


@kernel("SwiGLU", widen=True, fresh=True)
def swiglu(a: Array, b: Array, *, alpha: float) -> Any:
    return _gated(swish(a, alpha=alpha), b)


def _gated(gate: Array, value: Array) -> Any:
    if gate.shape != value.shape:
        raise ValueError("A and B must have the same shape")
    return gate * value


@kernel("Softmax", since=13, widen=True, fresh=True)
def softmax(x: Array, *, axis: int) -> Array:
    weights = _below_peak(x, axis)
    np.exp(weights, out=weights)
    weights /= weights.sum(axis, keepdims=True)
    return weights


@kernel("LogSoftmax", since=13, widen=True, fresh=True)
def log_softmax(x: Array, *, axis: int) -> Array:
    """The peak's own weight of 1 stays out of the sum, where it would swamp small ones."""
    shifted = _below_peak(x, axis)
    is_peak = shifted == 0
    others = np.where(is_peak, 0, np.exp(shifted)).sum(axis, keepdims=True)
    shifted -= np.log1p(others + (is_peak.sum(axis, x.dtype, keepdims=True) - 1))
    return shifted


@kernel("Hardmax", since=13, fresh=True)
def hardmax(x: Array, *, axis: int) -> Array:
    axis = normal_axis(axis, x.ndim)
    result = np.zeros(x.shape, x.dtype)
    if x.size:
        np.put_along_axis(result, x.argmax(axis, keepdims=True), 1, axis)
    return result


def _below_peak(x: Array, axis: int) -> Array:
    peak: Array = x.max(normal_axis(axis, x.ndim), keepdims=True, initial=-np.inf)
    return x - peak


def _flattened(function: Run) -> Run:
    """Before opset 13, all axes from `axis` onwards are normalised together."""

    def run(x: Array, *, axis: int) -> Any:
        return function(as_matrix(x, axis), axis=1).reshape(x.shape)

    return run


for _name, _function in {"Softmax": softmax, "LogSoftmax": log_softmax, "Hardmax": hardmax}.items():
    kernel(_name, since=1, widen=True, fresh=True)(_flattened(_function))
