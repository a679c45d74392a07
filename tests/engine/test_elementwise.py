import ml_dtypes
import numpy as np
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from modelkit.errors import RunError
from modelkit.ops.schemas import find_operator, operator_history
from modelkit.protos.elements import DTYPES, element_name, kind_of
from tests.support.engine import (
    assert_same,
    floats,
    ints,
    node_model,
    run_onnxruntime,
    run_op,
    sample,
)

UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Clip Cos Cosh Elu Erf Exp Expm1
    Floor Gelu HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Log1p Mish Neg Not Reciprocal Relu
    Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu"""
BINARY = """Add And BitwiseAnd BitwiseOr BitwiseXor Div Equal GeGLU Greater GreaterOrEqual Less
    LessOrEqual Max Mean Min Mul Or Pow PRelu Sub Sum SwiGLU Xor"""
ARITIES = dict.fromkeys(UNARY.split(), 1) | dict.fromkeys(BINARY.split(), 2)
BY_SPELLING = {f"tensor({element_name(code)})": dtype for code, dtype in DTYPES.items()}


def operand(shape, dtype, seed):
    if dtype.kind in "Ob":
        return sample(shape, object if dtype.kind == "O" else bool, seed)
    values = sample(shape, dtype, seed)
    return np.asarray(abs(values) % 5 + 1, dtype) if seed and dtype.kind in "iu" else values


@pytest.mark.parametrize("name", [name for name in ARITIES if ("", name) in operator_history()])
def test_every_version_type_and_kind_of_shape(name):
    """Narrow floats must round what float32 gives. The rest agree with onnxruntime, if it runs."""
    for version in operator_history()["", name]:
        operator = find_operator("", name, version)
        allowed = operator.inputs[0].allowed & operator.input_at(ARITIES[name] - 1).allowed
        for dtype in map(BY_SPELLING.get, sorted(allowed)):
            result_type = bool if operator.outputs[0].allowed == {"tensor(bool)"} else dtype
            for shape in [(), (0, 2), (3, 5)]:
                inputs = [operand(shape, dtype, seed) for seed in range(ARITIES[name])]
                (result,) = run_op(name, version, inputs)
                assert (result.dtype, result.shape) == (result_type, shape), (operator, dtype)
            if kind_of(dtype) == "f" and dtype.itemsize < 4:
                (wide,) = run_op(name, version, [x.astype(np.float32) for x in inputs])
                with np.errstate(over="ignore"):
                    assert_same(result, wide.astype(result_type), rtol=ml_dtypes.finfo(dtype).eps)
                continue
            try:
                expected = run_onnxruntime(*node_model(name, version, inputs))
            except (ort_errors.NotImplemented, ort_errors.Fail, ort_errors.InvalidGraph):
                continue
            assert_same([result], expected)


@pytest.mark.parametrize(
    ("shape", "axis", "aligned"),
    [
        ((), None, ()),
        ((1, 1), 2, ()),
        ((4,), None, (4,)),
        ((3,), 1, (3, 1)),
        ((2, 3), 0, (2, 3, 1)),
    ],
)
@pytest.mark.parametrize(("name", "function"), [("Sub", np.subtract), ("Less", np.less)])
def test_legacy_broadcasting(name, function, shape, axis, aligned):
    a, b = sample((2, 3, 4)), sample(shape, seed=1)
    assert_same(run_op(name, 6, [a, b], broadcast=1, axis=axis), [function(a, b.reshape(aligned))])


def test_legacy_broadcasting_must_be_asked_for():
    with pytest.raises(RunError, match="need broadcast=1"):
        run_op("Add", 6, [floats(1, 2), floats(1)])
    assert run_op("Add", 1, [floats(1), floats(2)], consumed_inputs=[0, 0]) == [3]


BIG = 2**62 + 1


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "expected"),
    [
        ("Div", [ints(-(2**63), -7), ints(3, 2)], {}, ints(-(2**63 // 3), -3)),
        ("Mod", [ints(BIG, -7), ints(2, 3)], {}, ints(1, 2)),
        ("Mod", [ints(BIG, -7), ints(2, 3)], {"fmod": 1}, ints(1, -1)),
        ("Pow", [ints(3, -1, 2, -3), ints(39, -3, -1, 3)], {}, ints(3**39, -1, 0, -27)),
        ("Pow", [ints(3, 9), floats(39, 0.5)], {}, ints(3**39, 3)),
        ("Pow", [floats(-1), ints(2**24 + 1)], {}, floats(-1)),
        ("Pow", [floats(-2, 3), floats([3])], {}, floats([-8, 27])),
        ("Pow", [floats(-2, 3), floats(3)], {}, floats(-8, 27)),
        ("Clip", [ints(BIG, 0), np.array(BIG - 1)], {}, ints(BIG, BIG - 1)),
        ("Clip", [ints(0, 9), np.array(5), np.array(2)], {}, ints(2, 2)),
        ("Clip", [floats(np.inf, np.nan)], {}, floats(np.finfo(np.float32).max, np.nan)),
        ("Max", [floats(np.nan, 1), floats(1, np.nan)], {}, floats(np.nan, np.nan)),
        ("Shrink", [ints(BIG, 0)], {"bias": 1.0}, ints(BIG - 1, 0)),
        ("Round", [floats(0.5, 1.5, -2.5)], {}, floats(0, 2, -2)),
        (
            "BitShift",
            [np.uint8([255, 255]), np.uint8([1, 8])],
            {"direction": "LEFT"},
            np.uint8([254, 0]),
        ),
        ("Sum", [np.float16([2048]), np.float16([1]), np.float16([1])], {}, np.float16([2050])),
        ("Mean", [np.float16([6e4]), np.float16([6e4])], {}, np.float16([6e4])),
    ],
)
def test_exact_results(name, inputs, attributes, expected):
    assert_same(run_op(name, 21, inputs, **attributes), [expected], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["Div", "Mod"])
def test_integer_division_by_zero_is_refused(name):
    with pytest.raises(RunError, match="division by zero"):
        run_op(name, 21, [ints(1), ints(0)])
