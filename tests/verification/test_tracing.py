import itertools

import numpy as np
import pytest

import modelkit as mk
from modelkit import op

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2
LONGER = np.ones((5, 3), np.float32)


def fault(function, *args, **options):
    with pytest.raises(mk.VerificationError) as caught:
        mk.verify_trace(function, args or (X,), **options)
    assert not caught.value.report.passed
    return str(caught.value)


class Layer:
    def __init__(self):
        self.weights = np.eye(3, dtype=np.float32)

    def __call__(self, x):
        return (x @ self.weights).Relu()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 2).Relu().Softmax(),
        lambda x: (np.exp(x).sum(), {"half": x / 2}),
        lambda x: x.reshape(x.shape[0], 3, 1) / x.shape[0],
        lambda x: mk.cond(x.sum() > 4, lambda: x + 1, lambda: x - 1),
        lambda x: mk.loop(lambda i, s: (s * 2, s), x, trips=3),
        lambda x: x + op.RandomNormalLike(x),
        Layer(),
    ],
)
def test_a_correct_function_passes(function):
    report = mk.verify_trace(function, (X,), test_args=[(X + 1,), (LONGER,)])
    assert report.passed and report.trials == 3
    assert list(map(str, report.model.inputs.values())) == ["float[n0,3]"]


def test_examples_may_differ_in_rank_and_dtype():
    assert mk.verify_trace(lambda x: x + x, X, test_args=[X[0], X.astype(int)]).trials == 3


def test_the_opset_applies_to_the_call_on_data_too():
    assert mk.verify_trace(lambda x: x.Softmax(), X[None], opset=11).passed


def test_the_arguments_are_not_changed():
    def bump(x):
        x += 1
        return x

    x = X.copy()
    assert mk.verify_trace(bump, (x,)).passed and (x == X).all()


def test_results_that_differ():
    def clips_only_data(x):
        return np.minimum(x, 10) if not isinstance(x, mk.Value) else x + 0

    assert mk.verify_trace(clips_only_data, (X,)).passed
    message = fault(clips_only_data, test_args=[(X * 100,)])
    assert "results differ from those of clips_only_data on test_args" in message
    assert "300.0 against 10.0 at [1, 2]" in message


class Counting:
    __slots__ = ("stats",)

    def __init__(self):
        self.stats = {"calls": 0}

    def __call__(self, x):
        self.stats["calls"] += 1
        return x + 1


def test_an_object_whose_state_changes():
    assert "the state of an object: self.stats['calls'] went from 0 to 1" in fault(Counting())
    assert "self.stats['calls']" in fault(Counting().__call__)
    counting = Counting()
    assert "counting.stats['calls']" in fault(lambda x: counting(x) * 2)


def test_an_object_that_keeps_a_value_or_changes_an_array():
    class Keeping(Layer):
        def __call__(self, x):
            self.last = x
            return x + 1

    class Decaying(Layer):
        def __call__(self, x):
            self.weights *= 0.5
            return x + 1

    assert "self.last was added" in fault(Keeping())
    assert "self.weights changed" in fault(Decaying())


def test_a_structure_that_differs():
    turns = itertools.cycle([op.Relu, op.Tanh])
    message = fault(lambda x: next(turns)(x))
    assert (
        "structure differs between two traces" in message and "Relu and the other Tanh" in message
    )


def test_a_structure_that_depends_on_a_size():
    message = fault(lambda x: sum([*x]), test_args=[(LONGER,)])
    assert "structure differs between traces with different shapes" in message


def test_a_constant_that_differs():
    numbers = itertools.count(0.5)
    message = fault(lambda x: x + next(numbers))
    assert "A constant differs between two traces" in message and "input 1 of Add" in message
    assert "the attribute alpha" in fault(lambda x: x.LeakyRelu(alpha=next(numbers)))
    inner = fault(lambda x: mk.cond(x.sum() > 0, lambda: x * next(numbers), lambda: x))
    assert "input 1 of Mul" in inner


def test_a_constant_that_depends_on_a_size():
    message = fault(lambda x: x / len([*x]), test_args=[(LONGER,)])
    assert "A constant differs between traces with different shapes" in message


def test_python_may_branch_on_data():
    assert mk.verify_trace(lambda x: x + 1 if x.sum() > 0 else x - 1, X, test_args=[-X]).passed


def test_types_are_not_examples():
    with pytest.raises(TypeError, match="needs arrays"):
        mk.verify_trace(lambda x: x, (mk.float32[2],))


def test_state_is_compared_by_value_at_any_size():
    class Refilling:
        def __init__(self, step):
            self.step, self.table = step, np.zeros(100_000)
            self.shape, self.seen = [2, 3], {1}

        def __call__(self, x):
            self.shape, self.seen = [2, 3], {1}
            self.table[-1] += self.step
            return x + 1

    assert mk.verify_trace(Refilling(0), X).passed
    assert "object: self.table changed." in fault(Refilling(1))


def test_a_variable_that_a_method_changes_is_only_noted():
    log = []

    class Logging:
        def __call__(self, x):
            log.append(1)
            return x + 1

    assert mk.verify_trace(Logging(), X).notes == ["while it was traced, log[0] was added"]
