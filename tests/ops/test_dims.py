import copy
import operator
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelkit.infer.facts import broadcast_size
from modelkit.ops import dims
from modelkit.ops.dims import add, floor_divide, maximum, minimum, multiply, subtract

ON_INTEGERS = {
    add: operator.add,
    subtract: operator.sub,
    multiply: operator.mul,
    floor_divide: operator.floordiv,
    minimum: min,
    maximum: max,
}

trees = st.recursive(
    st.sampled_from(["A", "B", "S"]) | st.integers(-3, 6),
    lambda inner: st.tuples(st.sampled_from(list(ON_INTEGERS)), inner, inner),
    max_leaves=7,
)
GRID = [{"A": a, "B": b, "S": s} for a in (0, 1, 7) for b in (0, 1, 2) for s in (0, 1, 2, 5)]


def symbolic(tree):
    return tree[0](symbolic(tree[1]), symbolic(tree[2])) if isinstance(tree, tuple) else tree


def evaluations(*trees):
    def value(tree, sizes):
        if not isinstance(tree, tuple):
            return sizes.get(tree, tree)
        return ON_INTEGERS[tree[0]](value(tree[1], sizes), value(tree[2], sizes))

    for sizes in GRID:
        try:
            yield sizes, *[value(tree, sizes) for tree in trees]
        except ZeroDivisionError:
            continue


@given(trees)
@settings(max_examples=500)
def test_a_size_and_its_text_agree_with_integers(tree):
    size = symbolic(tree)
    for sizes, expected in evaluations(tree) if size is not None else ():
        assert dims.substitute(size, sizes) == expected
        assert eval(str(size), dict(sizes)) == expected


@given(trees, trees)
@settings(max_examples=400)
def test_what_is_proved_is_true(left, right):
    a, b = symbolic(left), symbolic(right)
    at_most, differ, both = dims.at_most(a, b), dims.differ(a, b), broadcast_size(a, b)
    for sizes, m, n in evaluations(left, right):
        assert m <= n or not at_most
        assert m != n or not differ
        if both is not None and min(m, n) >= 0 and (m == n or 1 in (m, n)):
            assert dims.substitute(both, sizes) == (n if m == 1 else m)


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (add("S", "past"), "past + S"),
        (add("past", "S"), "past + S"),
        (add("S", "S"), "2*S"),
        (multiply("S", "B"), "B*S"),
        (subtract(1, "S"), "1 - S"),
        (floor_divide("S", 2), "S//2"),
        (multiply(floor_divide("S", 2), 2), "2*(S//2)"),
        (floor_divide(dims.product(["B", "S", 8]), multiply("S", 2)), "4*B"),
        (floor_divide(multiply(add("P", "S"), "B"), add("S", "P")), "B"),
        (dims.ceil_divide(dims.ceil_divide("H", 2), 2), "(H + 3)//4"),
        (minimum(512, minimum("S", 600)), "min(S, 512)"),
        (maximum(subtract("S", 1), 0), "max(S - 1, 0)"),
        (add(maximum(subtract("S", 3), 0), minimum("S", 3)), "S"),
        (multiply("a + b", 2), "2*a + 2*b"),
        (multiply("a b", 2), "2*(a b)"),
        (floor_divide("2*S", 2), "S"),
    ],
)
def test_spelling(size, text):
    assert size == text


@given(trees, st.sampled_from(["A", "batch size", "batch-size", "if", "floor(S/2)", "a.b", "7"]))
@settings(max_examples=200)
def test_text_is_read_back_as_the_size_that_was_written(tree, name):
    size = dims.substitute(symbolic(tree), {"A": name})
    if isinstance(size, str):
        assert dims.parse(str(size)) == size
        assert dims.names_in(str(size)) == dims.names_in(size) <= {name, "B", "S"}


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("S+past", "past + S"),
        ("S-1", "S - 1"),
        ("((s0//2))", "s0//2"),
        ("Min(512, S)", "min(S, 512)"),
        ("8 - 2 - 3*-1", 9),
        *((name, name) for name in ["batch-size", "S/2", "S**2", "0*f(S)", "S//0", "(S", "min(,)"]),
    ],
)
def test_formulas_of_other_tools_are_read_and_the_rest_are_names(text, size):
    assert dims.parse(text) == size


def test_a_lone_name_or_number_is_plain():
    assert type(subtract(add("S", 1), 1)) is str
    assert type(subtract(add("S", 1), "S")) is int


def test_unknown_stays_unknown():
    assert all(operation(None, "S") is None for operation in ON_INTEGERS)
    assert floor_divide("S", 0) is None


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_a_copy_still_does_arithmetic(clone):
    assert subtract(clone(add(minimum(add("S", 1), 4), "P")), "P") == "min(S + 1, 4)"


def test_growth_is_bounded():
    size = "S"
    for _ in range(100):
        size = multiply(add(size, "B"), add(size, 1))
    assert size is None
