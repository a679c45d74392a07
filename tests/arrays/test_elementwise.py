import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.numpy_face import (
    ALL,
    FLOATS,
    INTEGERS,
    OPSETS,
    arrays,
    assert_like_numpy,
    broadcastable,
    dimension_styles,
    examples,
    shapes,
)

UNARY = """
negative positive absolute fabs sign square reciprocal floor ceil trunc fix rint round modf sqrt
cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh
arccosh arctanh deg2rad radians rad2deg degrees isnan isinf isposinf isneginf isfinite signbit
invert logical_not nan_to_num sinc
"""

BINARY = """
add subtract multiply divide floor_divide remainder divmod fmod power float_power maximum minimum
fmax fmin copysign heaviside hypot arctan2 logaddexp logaddexp2 equal not_equal less less_equal
greater greater_equal logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor
left_shift right_shift isclose allclose
"""

OPERATORS = """
add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift lt le gt ge eq ne
"""


def dtypes_of(name):
    if name.startswith("bitwise") or name.endswith(("shift", "invert")):
        return [*INTEGERS, "bool"]
    if name in ("and_", "or_", "xor"):
        return INTEGERS
    return FLOATS if name in ("sinc", "fix") else ALL


@pytest.mark.parametrize("name", UNARY.split())
@examples(5)
@given(data=st.data(), opset=st.sampled_from(OPSETS), style=dimension_styles)
def test_unary(name, data, opset, style):
    x = data.draw(arrays(dtypes_of(name), shapes()))
    if name == "reciprocal" and x.dtype.kind != "f":
        x = np.where(x == 0, np.ones_like(x), x)  # NumPy's answer for 0 depends on the processor.
    if name == "sinc" and np.isnan(np.sinc(np.zeros((), x.dtype))):
        x = np.where(x == 0, np.ones_like(x), x)  # Older NumPy gives NaN there in float16.
    assert_like_numpy(getattr(np, name), x, opset=opset, style=style)


@pytest.mark.parametrize("name", BINARY.split())
@examples(6)
@given(data=st.data(), opset=st.sampled_from(OPSETS), style=dimension_styles)
def test_binary(name, data, opset, style):
    dtype = data.draw(st.sampled_from(dtypes_of(name)))
    left, right = data.draw(broadcastable(2)).input_shapes
    a, b = (data.draw(arrays(dtype, shape)) for shape in (left, right))
    if name.endswith("power") and a.dtype.kind == "f":
        a[a == -np.inf] = -3  # NumPy's own `(-inf) ** 0.5` depends on the exponent's shape.
    if name == "power" and a.dtype.kind in "iu":
        a, b = np.asarray(a % 9), np.asarray(b % 16)  # onnxruntime takes Pow through float64.
    assert_like_numpy(getattr(np, name), a, b, opset=opset, style=style)


@pytest.mark.parametrize("name", OPERATORS.split())
@examples(5)
@given(data=st.data(), opset=st.sampled_from(OPSETS), is_reflected=st.booleans())
def test_operator_with_a_python_number(name, data, opset, is_reflected):
    x = data.draw(arrays([dtype for dtype in dtypes_of(name) if dtype != "bool"], shapes(1)))
    number, combine = data.draw(arrays(x.dtype, (), extreme=False)).item(), getattr(operator, name)
    if name == "pow" and is_reflected and x.dtype.kind in "iu":
        x %= 16
    assert_like_numpy(
        lambda x: combine(number, x) if is_reflected else combine(x, number), x, opset=opset
    )
