"""Functions of each element."""

from __future__ import annotations

import numpy as np

from modelkit.builder.value import Value
from modelkit.xp._calling import Array, Operand, binary, call, unary

abs = unary(np.abs)
acos = unary(np.acos)
acosh = unary(np.acosh)
asin = unary(np.asin)
asinh = unary(np.asinh)
atan = unary(np.atan)
atanh = unary(np.atanh)
bitwise_invert = unary(np.bitwise_invert)
ceil = unary(np.ceil)
conj = unary(np.conj)
cos = unary(np.cos)
cosh = unary(np.cosh)
exp = unary(np.exp)
expm1 = unary(np.expm1)
floor = unary(np.floor)
imag = unary(np.imag)
isfinite = unary(np.isfinite)
isinf = unary(np.isinf)
isnan = unary(np.isnan)
log = unary(np.log)
log10 = unary(np.log10)
log1p = unary(np.log1p)
log2 = unary(np.log2)
logical_not = unary(np.logical_not)
negative = unary(np.negative)
positive = unary(np.positive)
real = unary(np.real)
reciprocal = unary(np.reciprocal)
round = unary(np.round)
sign = unary(np.sign)
signbit = unary(np.signbit)
sin = unary(np.sin)
sinh = unary(np.sinh)
sqrt = unary(np.sqrt)
square = unary(np.square)
tan = unary(np.tan)
tanh = unary(np.tanh)
trunc = unary(np.trunc)

add = binary(np.add)
atan2 = binary(np.atan2)
bitwise_and = binary(np.bitwise_and)
bitwise_left_shift = binary(np.bitwise_left_shift)
bitwise_or = binary(np.bitwise_or)
bitwise_right_shift = binary(np.bitwise_right_shift)
bitwise_xor = binary(np.bitwise_xor)
copysign = binary(np.copysign)
divide = binary(np.divide)
equal = binary(np.equal)
floor_divide = binary(np.floor_divide)
greater = binary(np.greater)
greater_equal = binary(np.greater_equal)
hypot = binary(np.hypot)
less = binary(np.less)
less_equal = binary(np.less_equal)
logaddexp = binary(np.logaddexp)
logical_and = binary(np.logical_and)
logical_or = binary(np.logical_or)
logical_xor = binary(np.logical_xor)
maximum = binary(np.maximum)
minimum = binary(np.minimum)
multiply = binary(np.multiply)
nextafter = binary(np.nextafter)
not_equal = binary(np.not_equal)
pow = binary(np.pow)
remainder = binary(np.remainder)
subtract = binary(np.subtract)


def clip(x: Array, /, min: Operand | None = None, max: Operand | None = None) -> Value:
    """Limit each element to a range."""
    return call(np.clip, x, min, max)


def where(condition: Array, x1: Operand, x2: Operand, /) -> Value:
    """Choose each element from one of two operands."""
    return call(np.where, condition, x1, x2)
