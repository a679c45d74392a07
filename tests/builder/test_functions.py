from typing import NamedTuple

import numpy as np
import onnx

import modelkit as mk
from modelkit import op
from tests.support.building import op_types, refused, run_both
from tests.support.engine import floats, sample


@mk.function(domain="my")
def Act(x, *, slope: float = 0.1):
    return x.LeakyRelu(alpha=slope) + slope


@mk.function(domain="my")
def Twice(x, y=None, *, slope: float, axes=(0,)):
    result = Act(Act(x, slope=slope))
    return result if y is None else result * y, result.ReduceSum(axes=axes)


@mk.function
def Flat(x, *, scale=1):
    return x.reshape(x.shape[0], -1)[:, -1] * (scale + 1) * 0.5


def names(model):
    return [function.name for function in model.proto.functions]


def test_one_definition_serves_many_calls():
    def program(x):
        return Act(x), Act(x, slope=2), *Twice(x, slope=0.5), *Twice(x, slope=0.25, axes=[1])

    model, data = mk.trace(program, mk.float32["N", 2], opset=18), sample((3, 2))
    assert (names(model), model.opsets, model.ir_version) == (
        ["Act", "Twice"],
        {"": 18, "my": 1},
        9,
    )
    assert mk.to_value(model.proto.functions[0].attribute_proto[0]) == np.float32(0.1)
    onnx.checker.check_model(model.proto, full_check=True)
    for ours, eager in zip(run_both(model, x=data), program(data), strict=True):
        np.testing.assert_allclose(ours, eager, rtol=1e-5)


def test_other_types_ranks_and_derived_attributes_get_their_own_definitions():
    def program(a, b):
        return Flat(a), Flat(b), Flat(a, scale=3), Flat(a + 1), Twice(a, 2.0, slope=1)[0]

    a, b = sample((2, 3)), sample((2, 2, 2), np.float64)
    model = mk.trace(program, a, b)
    assert names(model) == ["Flat", "Flat_1", "Flat_2", "Act", "Twice"]
    for ours, eager in zip(run_both(model, a=a, b=b), program(a, b), strict=True):
        assert ours.dtype == eager.dtype
        np.testing.assert_allclose(ours, eager, rtol=1e-5)


def test_control_flow_and_weights_inside_a_function():
    weights = sample((20, 20))

    @mk.function
    def Power(x, *, slope: float = 0.5):
        return mk.loop(
            lambda i, s: ((s @ weights).LeakyRelu(alpha=slope).Tanh(), None), x, trips=2
        )[0]

    model = mk.trace(lambda x: Power(Power(x, slope=0.1)), mk.float32[1, 20])
    assert names(model) == ["Power"]
    data = sample((1, 20)) / 100
    expected = Power(Power(data, slope=0.1))
    np.testing.assert_allclose(model.run({"x": data})["output"], expected, atol=1e-5)


def test_assigning_in_a_function_does_not_reach_the_caller():
    @mk.function
    def Cleared(x):
        x[0] = 0
        return x

    def program(x):
        return Cleared(x) + x

    data = floats(1, 2)
    assert program(data).tolist() == run_both(mk.trace(program, data), x=data).tolist() == [1, 4]


def test_mistakes_with_functions():
    x = mk.Graph("g").input("x", mk.float32[2])

    @mk.function
    def Endless(a):
        return Endless(a)

    with refused("pass it to the function as an argument"):
        mk.function(lambda a: a + x)(x)
    with refused("recursive"):
        Endless(x)
    with refused("slop"):
        Act(x, slop=1)
    with refused("slope is keyword-only"):
        Act(x, slope=x)
    assert not x.graph.output("y", -x).build().proto.functions


def test_ordinary_python_works_while_tracing():
    class Result(NamedTuple):
        hidden: object
        total: object

    class Net:
        def __init__(self):
            self.layers = [sample((2, 2), seed=seed) for seed in range(3)]

        def __call__(self, tokens, scale=2):
            assert not hasattr(tokens, "nonsense")
            assert not hasattr(tokens, "Nonsense")
            for weights in self.layers:
                hidden = tokens = op.Tanh(tokens @ weights)
            del tokens
            return Result(hidden, hidden.sum() * scale)

    data = sample((3, 2))
    model = mk.trace(Net(), data)
    assert (model.inputs, list(model.outputs)) == (
        {"tokens": mk.float32[3, 2]},
        ["hidden", "total"],
    )
    np.testing.assert_allclose(run_both(model, tokens=data)[1], Net()(data).total, rtol=1e-5)


def test_names_of_traced_inputs_and_outputs():
    model = mk.trace(lambda *xs: ((xs[0] + xs[1]).named("sum"), xs[0]), "float[2]", floats(1, 2))
    assert (list(model.inputs), list(model.outputs)) == (["xs_0", "xs_1"], ["sum", "output_1"])
    assert op_types(mk.trace(lambda x: {"y": -x}, mk.float32)) == ["Neg"]
    with refused("one type for each"):
        mk.trace(lambda a, b: a, mk.float32)
    with refused("returned no value"):
        mk.trace(lambda a: None, mk.float32)


def test_an_int_or_a_size_takes_the_type_that_it_meets_in_the_body():
    @mk.function
    def Shift(x, n):
        return x[:n] + n

    def both(x):
        return Shift(x, 1), Shift(x, x.shape[0])

    x = floats(1, 2, 3)
    for ours, eager in zip(run_both(mk.trace(both, mk.float32["N"]), x=x), both(x), strict=True):
        np.testing.assert_array_equal(ours, eager, strict=True)


def test_a_callable_object_is_named_after_its_class():
    class Scale:
        @mk.function
        def __call__(self, x):
            return x * 2

    assert [f.name for f in mk.trace(Scale(), mk.float32).proto.functions] == ["Scale"]


def test_only_functions_are_decorated_and_traced():
    with refused("pass domain= by name"):
        mk.function("my")
    with refused("needs a function"):
        mk.trace(3, mk.float32)


def test_two_dicts_with_the_same_keys():
    model = mk.trace(lambda a, b: a["k"] + b["k"], {"k": mk.float32}, {"k": mk.float32})
    assert list(model.inputs) == ["k", "b_k"]
