"""The work of `simplify` and `rewrite` grows as the number of a model's functions does."""

import cProfile
from collections import Counter
from functools import partial

import pytest

import modelkit as mk
from modelkit.graph.functions import open_function
from modelkit.model import open_graph
from modelkit.passes.simplify.disputed import is_disputed
from tests.support.rewriting import parse

BODY = "k = Constant<value_float = 2.0>() m = Neg(k) a = Neg(t) b = Neg(a) y = Mul(b, m)"
PASSES = [mk.simplify, partial(mk.rewrite, rules=mk.Rule(lambda x: x.Neg().Neg(), lambda x: x))]


def functions(count, *, is_chain=False, called=None):
    """The graph calls the first few. In a chain, each function calls the next."""
    called = count if called is None else called
    calls = " ".join(f"v{i + 1} = local.F{i}(v{i})" for i in range(called))
    text = f"(float[N] v0) => (float[N] y) {{ {calls} y = Tanh(v{called}) }}"
    for i in range(count):
        first = f"local.F{i + 1}" if is_chain and i + 1 < count else "Tanh"
        text += f" FUNCTION F{i} (x) => (y) {{ t = {first}(x) {BODY} }}"
    return parse(text)


def calls_of(work, model):
    with cProfile.Profile() as profile:
        work(model)
    return Counter({entry.code: entry.callcount for entry in profile.getstats()})


@pytest.mark.parametrize("work", PASSES)
@pytest.mark.parametrize("shape", [{}, {"is_chain": True, "called": 0}], ids=["flat", "unused"])
def test_calls_grow_as_the_functions_do(work, shape):
    work(functions(2))
    few, many = (calls_of(work, functions(count, **shape)).total() for count in (20, 80))
    assert many < 4.2 * few


@pytest.mark.parametrize("work", PASSES)
def test_a_function_is_not_opened_again_for_each_that_is_above_it(work):
    counts = calls_of(work, functions(40, is_chain=True, called=1))
    assert counts[open_function.__code__] <= 8 * 40


def test_a_call_that_was_passed_over_does_not_count_as_agreed():
    text = """(float[4] x) => (float[?] y, float[?] z) { y = local.Both(x) z = local.Far(x) }
    FUNCTION Both (x) => (y) {
        end = Constant<value_ints = [0]>() t = local.Back(x, end) y = local.Far(x)
    }
    FUNCTION Far (x) => (y) { end = Constant<value_ints = [2147483647]>() y = local.Back(x, end) }
    FUNCTION Back (x, end) => (y) {
        last = Constant<value_ints = [-1]>() y = Slice(x, last, end, last, last)
    }"""
    (both, far), agreed = open_graph(parse(text)).root.nodes, set()
    is_disputed(both, agreed=agreed)
    assert is_disputed(far, agreed=agreed)
