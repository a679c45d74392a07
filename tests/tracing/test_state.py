"""Nothing is frozen silently: random draws, clocks, and state in objects."""

import itertools
import random
import time

import numpy as np
import pytest

import modelkit as mk
from tests.support.runtimes import runners
from tests.support.scripts import check

VECTOR = mk.float64["N"]
SHARED = np.random.default_rng(0)


def draws(function, size=4000):
    """Two runs on each runtime."""
    model = mk.trace(function, VECTOR)
    return [[run({"x": np.zeros(size)})[0] for _ in range(2)] for run in runners(model)]


@pytest.mark.parametrize(
    ("function", "mean", "deviation"),
    [
        (lambda x: np.random.rand(len(x)), 0.5, 12**-0.5),
        (lambda x: np.random.randn(*x.shape), 0, 1),
        (lambda x: SHARED.normal(x + 3, 2), 3, 2),
        (lambda x: SHARED.uniform(-1, 3, x.shape), 1, 4 * 12**-0.5),
        (lambda x: np.random.default_rng().exponential(2, len(x)), 2, 2),
        (lambda x: SHARED.integers(2, size=len(x)), 0.5, 0.5),
        (lambda x: np.random.choice([0, 10], len(x), p=[0.8, 0.2]), 2, 4),
        (lambda x: SHARED.permutation(len(x)) / len(x), 0.5, 12**-0.5),
        (lambda x: SHARED.choice(8000, len(x), replace=False) / 8000, 0.5, 12**-0.5),
        (lambda x: np.array([random.random() for _ in x]), 0.5, 12**-0.5),
    ],
)
def test_a_draw_becomes_a_random_node(function, mean, deviation):
    for first, second in draws(function):
        assert first.dtype == function(np.zeros(3)).dtype and (first != second).any()
        assert abs(first.mean() - mean) < 0.2 * deviation
        assert abs(first.std() - deviation) < 0.2 * deviation


def test_a_generator_that_the_call_seeds_gives_constants():
    def seeded(x):
        np.random.seed(1)
        own = np.random.default_rng(2).normal(size=2) + random.Random(3).random()
        for _ in range(600):
            x = x * 0.5 + np.random.rand()
        return x + own

    check(seeded, [1.0, 2.0])


class Smoother:
    def __init__(self):
        self.mean, self.steps, self.window, self.buffer = None, 0, [], np.zeros(2)

    def warming_up(self, x):
        self.steps += 1
        return x * 2 if self.steps > 100 else x

    def running(self, x):
        self.mean = x if self.mean is None else (self.mean + x) / 2
        return self.mean

    def counting(self, x):
        self.steps += 1
        return x * self.steps

    def delaying(self, x):
        self.window.append(x)
        return self.window[-9] if len(self.window) > 8 else x

    def filling(self, x):
        self.buffer[:] += x[:2]
        return self.buffer

    def remembering(self, x):
        self.mean, self.steps = x * 2, self.steps + 1
        return self.mean + 1


@pytest.mark.parametrize("name", ["running", "counting", "warming_up", "delaying", "filling"])
def test_state_is_refused_and_left_as_it_was(name):
    smoother = Smoother()
    with pytest.raises(mk.BuildError, match=r"self\.(mean|steps|window|buffer).*between runs"):
        mk.trace(getattr(smoother, name), VECTOR)
    assert (smoother.mean, smoother.steps, smoother.window) == (None, 0, [])


def test_what_the_next_call_does_not_read_is_no_state():
    smoother = Smoother()
    assert mk.trace(smoother.remembering, VECTOR).run({"x": [1]})["output"] == 3
    assert smoother.steps == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + time.perf_counter(),
        lambda x: x + SHARED.gamma(2.0),
        lambda x: x + np.random.Generator(np.random.PCG64()).random(),
        lambda x: x + __import__("scipy.stats").stats.norm.rvs(),
    ],
)
def test_what_differs_in_each_call_and_has_no_node_is_refused(function):
    with pytest.raises(mk.BuildError, match="call"):
        mk.trace(function, VECTOR)


def test_a_clock_that_the_result_does_not_depend_on_is_harmless():
    def timed(x):
        start = time.perf_counter()
        y = x * 2
        print(f"took {time.perf_counter() - start}")
        return y

    check(timed, [1.0])


def test_an_outside_iterator_is_state():
    numbers = itertools.count()
    with pytest.raises(mk.BuildError, match="iterator"):
        mk.trace(lambda x: x * next(numbers), VECTOR)
