import itertools
import numbers
import operator

import numpy as np
import pytest

import modelkit as mk
from modelkit.errors import DataDependenceError
from tests.support.building import refused, run_both


def sizes(**assume):
    return mk.Graph("g", assume=assume).input("x", mk.float32["N", "M", None]).shape


def checked(x):
    if x.shape[0] < 3:
        raise ValueError("too few rows")
    return x[2]


@pytest.fixture
def model():
    return mk.trace(checked, mk.float32["N"], assume={"N": (3, 20)})


def test_what_the_ranges_decide_is_a_bool():
    n, m, unnamed = sizes(N=(1, 10), M=(10, 12))
    truths = [n, n > 0, n != 0, n <= m, n * m <= 120, 2 * n + 1 < 22, n > 0.5, n < np.inf]
    assert all([*truths, unnamed >= 0, np.int64(0) < n, (m + 1) // 2 >= 5])
    assert not any([n < 1, n == 0, n > m, n == 1.5, unnamed == -1, m - 20 > 0])
    assert max(n, 1) is n
    for open_question in (n < m, n == 1, n * m < 120, unnamed > 0, n / 2 > 1, n - 1):
        with pytest.raises(DataDependenceError):
            bool(open_question)


def test_an_answer_holds_for_every_size_in_the_ranges():
    formulas = [
        lambda n, m: n - m,
        lambda n, m: n * m - 3 * n,
        lambda n, m: (n + m) // 3,
        lambda n, m: np.minimum(n, 4) - np.maximum(m, 2),
        lambda n, m: 12 // n - m,
    ]
    symbols, answered = sizes(N=(2, 6), M=(0, 3))[:2], 0
    relations = (operator.lt, operator.ge, operator.eq)
    for formula, relation, limit in itertools.product(formulas, relations, (-20, -1, 0, 2, 7)):
        try:
            answer = bool(relation(formula(*symbols), limit))
        except DataDependenceError:
            continue
        answered += 1
        pairs = itertools.product(range(2, 7), range(4))
        assert {bool(relation(formula(*pair), limit)) for pair in pairs} == {answer}
    assert answered >= 20


def test_a_refusal_gives_the_ranges_that_would_decide():
    with refused("N < 3", "assume={'N': (3, None)} makes it False", "{'N': (0, 2)} makes it True"):
        checked(mk.Graph("g").input("x", mk.float32["N"]))


def test_symbols_are_numbers():
    n = sizes()[0]
    assert isinstance(n, numbers.Integral) and isinstance(n // 2 - 1, numbers.Integral)
    assert isinstance(n / 2, numbers.Real) and not isinstance(n / 2, numbers.Integral)


def test_the_engine_refuses_feeds_outside(model):
    for kept in (model, mk.parse(str(model)), mk.Graph.from_model(model).build()):
        assert kept.run({"x": [1, 2, 3]})["output"] == 3
        for size in (2, 21):
            with pytest.raises(mk.RunError, match=f"N is {size} in input 'x'.* from 3 to 20"):
                kept.run({"x": [1] * size})
    assert mk.Graph.from_model(model).inputs["x"].shape[0] > 2


def test_transforms_keep_the_ranges(model):
    for changed in (model.with_dims(N="rows"), model.with_inputs(x=mk.float64["rows"])):
        assert changed.metadata == {"modelkit.assume": '{"rows": [3, 20]}'}
    rowwise = mk.trace(lambda x: x + 1, mk.float32["N"], assume={"N": (1, 9)})
    assert mk.with_batch(rowwise, "B").metadata == {"modelkit.assume": '{"B": [1, 9]}'}
    assert model.with_dims(N=5).metadata == {}
    for same in (model.with_opset(18), model.extract(["x"], ["output"])):
        assert same.metadata == model.metadata
    with pytest.raises(mk.BuildError, match="from 3 to 20, so it cannot be 21"):
        model.with_dims(N=21)
    with pytest.raises(mk.BuildError, match="cannot be left without a name"):
        model.with_inputs(x=mk.float32[None])


def test_inlining_passes_the_ranges_on(model):
    outer = mk.trace(lambda a: mk.inline(model, a), mk.float32["K"], assume={"K": (1, 9)})
    assert outer.metadata == {"modelkit.assume": '{"K": [3, 9]}'}
    with pytest.raises(mk.BuildError, match="which 30 is not"):
        mk.trace(lambda a: mk.inline(model, a), mk.float32[30])
    shifted = mk.trace(lambda a: mk.inline(model, a[1:]), mk.float32["K"])
    with pytest.raises(mk.RunError, match="assumes that N is"):
        shifted.run({"a": [1, 2, 3]})


@pytest.mark.parametrize("bounds", [(100, None), (0, 1)])
def test_verify_generates_within_the_ranges(bounds):
    assert mk.verify(mk.trace(lambda x: x + 1, mk.float32["N", "M"], assume={"N": bounds})).passed


@pytest.mark.parametrize(
    ("assume", "words"),
    [
        ({"n": (1, None)}, "a size of no input"),
        ({"N": 1}, r"\(least, greatest\)"),
        ({"N": (1.5, 2)}, "each an integer"),
        ({"N": (3, 2)}, "cannot be from 3 to 2"),
        ({"N": (-1, None)}, "cannot be at least -1"),
        (["N"], "maps the names"),
    ],
)
def test_a_wrong_assumption_is_refused(assume, words):
    with pytest.raises(mk.BuildError, match=words):
        mk.trace(lambda x: x, mk.float32["N"], assume=assume)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint64"])
def test_a_symbol_is_compared_and_clips_by_its_value(dtype):
    data = np.full(300, 100, dtype)
    for function in (
        lambda x: x < x.shape[0],
        lambda x: x.shape[0] + 56 != x,
        lambda x: x > -x.shape[0],
        lambda x: x.clip(-x.shape[0], x.shape[0]),
    ):
        model = mk.trace(function, getattr(mk, dtype)["N"])
        np.testing.assert_array_equal(run_both(model, x=data), function(data), strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x % x.shape[0],
        lambda x: x.Add(x.shape[0]),
        lambda x: np.full_like(x, x.shape[0]),
        lambda x: np.maximum(x, x.shape[0]),
    ],
)
def test_a_symbol_that_does_not_fit_fails_the_run(function):
    model = mk.trace(function, mk.uint8["N"])
    assert run_both(model, x=np.ones(255, np.uint8)).dtype == np.uint8
    with pytest.raises(mk.RunError):
        model.run({"x": np.ones(300, np.uint8)})
