"""Where the Python would raise, the run fails at a node whose name says why."""

import math

import numpy as np
import pytest

import modelkit as mk
from tests.support.scripts import assert_agrees, assert_fails, check, count_nodes, guard_names

VECTOR = mk.float64["N"]


def asserts(x):
    assert x.min() >= 0 and len(x) < 9, "no negative numbers"
    return np.sqrt(x)


def raises(x):
    if x[0] < 0:
        message = f"the first of {len(x)} is {x[0]:.2f}"
        raise ValueError(message)
    return x


def raises_in_a_callee_in_a_loop(x):
    for i in range(len(x)):
        raises(x[i:])
    return x


def raises_in_one_branch(x):
    if len(x) > 1:
        unused = math.log(x[0])  # noqa: F841
    return x


def raises_after_a_loop(x):
    for v in x:
        if v > 0:
            break
    else:
        raise LookupError
    return x


def raises_unless(x):
    if x.sum() > 0:
        return x, len(x)
    raise RuntimeError("not positive")


def would_never_end(x):
    n = int(x[0])
    assert n > 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else n - 1
    return n


def divides(x):
    return 1 / int(x[0] + 1)


def overflows(x):
    n = 3
    for _ in range(int(x[0] * -9)):
        n *= n
    return n % 7


def looks_up(x):
    return {1: 2.0, 2: 3.0}[int(x[0])]


def gives_a_list(x):
    assert x[0] > 0
    return [v * 2 for v in x]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (asserts, "AssertionError: no negative numbers"),
        (raises, "ValueError: the first of N is"),
        (raises_in_a_callee_in_a_loop, "ValueError: the first of"),
        (raises_in_one_branch, "ValueError: math domain"),
        (raises_after_a_loop, "LookupError: raise LookupError"),
        (raises_unless, "RuntimeError: not positive"),
        (would_never_end, "AssertionError: assert n > 0"),
        (divides, "ZeroDivisionError"),
        (overflows, "outgrows 64 bits"),
        (looks_up, "KeyError"),
    ],
)
def test_a_run_fails_where_the_python_raises(function, words):
    model = check(function, [1.0, 2.0])
    for kept in (model, mk.simplify(model), model.with_opset(13), mk.parse(str(model))):
        assert_fails(kept, [-1.0, -2.0], match=words)
    bare = mk.trace(function, VECTOR, guards=False)
    assert not guard_names(bare)
    assert_agrees(bare, function, [(np.array([1.0, 2.0]),)])


def test_no_pass_drops_a_guard():
    def limited(x):
        assert (x < 999).all(), "too large"
        return x * 2, x[:, :1] + 1

    model = mk.trace(limited, mk.float32[1, 2])
    changed = [mk.simplify(model.with_inputs(x=mk.float32["N", 2]))]
    changed += [model.extract(["x"], ["output_1"]), mk.with_precision(model, mk.float16)]
    changed += [mk.trace(lambda x: mk.inline(model, x), mk.float32[1, 2])]
    for kept in changed:
        assert_fails(kept, np.float32([[1, 1000]]), match="too large")
    with pytest.raises(mk.VerificationError, match="mixes the samples"):
        mk.with_batch(model)


def test_an_index_is_checked_though_nothing_reads_the_result():
    def probes(x):
        _ = x[2]
        return x * 2

    assert_fails(check(probes, [1.0, 2.0, 3.0]), [1.0], match="out of")
    assert not guard_names(check(lambda x: x[2] * x, [1.0, 2.0, 3.0]))


def test_a_guard_fails_before_what_it_protects():
    def distance(a, b):
        if len(a) != len(b):
            raise ValueError("the lengths differ")
        gap = a - b
        assert gap.any(), "they are the same"
        return np.sqrt(gap @ gap), gap

    model = mk.trace(distance, VECTOR, mk.float64["M"])
    assert_fails(model, np.ones(2), np.ones(3), match="the lengths differ")


def test_strings_wait_for_guards():
    def labels(x):
        assert x[0] > 0
        return np.array(["low", "high"])[(x > 1).astype(int)]

    assert_fails(check(labels, [1.0, 2.0, 3.0]), [-1.0], match="AssertionError")


def test_a_sequence_waits_for_guards_too():
    assert_fails(mk.simplify(mk.trace(gives_a_list, VECTOR)), [-1.0], match="AssertionError")


def test_what_is_known_costs_no_node():
    def checked(x):
        if len(x) < 2 or x.ndim != 1:
            raise ValueError("too short")
        assert len(x) > 0 and x.size != 0
        if len(x) == 1:
            return x[0]
        return x[1] / (len(x) - 1) + 1 / len(x)

    model = check(checked, [1.0, 2.0])
    assert guard_names(model) == ["guard: ValueError: too short"] and not count_nodes(model, "If")
    assert not guard_names(mk.trace(checked, mk.float64[3]))
    with pytest.raises(ValueError, match="too short"):
        mk.trace(checked, mk.float64[1])


def test_a_branch_narrows_a_size_only_inside_it():
    def mean_or_zero(x):
        first = 1 / len(x) if len(x) else 0.0
        return first + 1 / len(x)

    model = check(mean_or_zero, [1.0])
    assert len(guard_names(model)) == 1
    assert_fails(model, np.zeros(0), match="ZeroDivisionError")


def test_counters_and_sizes_need_no_guard_against_overflow():
    def counts(x):
        steps = 0
        while x.sum() > 1:
            x, steps = x / 2, steps + 1
        return steps + x.shape[0] * x.shape[1] * x.shape[2] * 4

    assert not guard_names(check(counts, np.ones((2, 3, 4)), types=[mk.float64["A", "B", "C"]]))


def test_assume_and_typed_are_guards():
    model = mk.trace(lambda x: x * 2, VECTOR, assume={"N": (2, 3)})
    for size in (1, 4):
        assert_fails(model, np.ones(size), match="assumes that (it|N) is from 2 to 3")

    def declared(x):
        kept, rest = x[x > 0].typed(mk.float64["K"]), x[x < 0].typed(mk.float64["K + 1"])
        return kept.sum() + rest.sum() + x[x == 0].typed(mk.float64[1]).shape[0]

    model = mk.trace(declared, VECTOR)
    assert model.run({"x": [1, 0, -1, -1]})["output"] == 0
    for kept in (model, mk.simplify(model)):
        assert_fails(kept, [1.0, 0, -1], match="was declared to have")
        assert_fails(kept, [-1.0], match="was declared to have")


def test_a_graph_has_guards_and_can_be_built_again():
    g = mk.Graph("g")
    y = mk.script(raises)(g.input("x", VECTOR)) * 2
    first = g.output("y", y).build()
    assert g.outputs["y"].producer.op_type == "Mul" and g.build().to_bytes() == first.to_bytes()
    assert_fails(first, [-1.0], match="ValueError")


def test_guards_work_in_functions_and_explicit_bodies():
    checked = mk.function(raises)
    for function in (
        lambda x: checked(x),
        lambda x: mk.scan(lambda total, v: (total + raises(v[None])[0], None), 0.0, x)[0],
        lambda x: mk.cond(x.sum() != 0, lambda: raises(x), lambda: x),
    ):
        assert_fails(mk.trace(function, VECTOR), [-1.0], match="ValueError")


def recovers(x):
    steps = np.zeros(3)
    try:
        steps[0] = x[1]
        y = raises(x)
        steps[1] = math.sqrt(x[1])
        y = y * (1 / int(x[1] - 2))
    except ValueError:
        y = -x
    except ZeroDivisionError:
        return x, steps + 7
    else:
        steps[2] = 1
    finally:
        steps += 100
    return y, steps


def recovers_in_a_loop(x):
    total = 0.0
    for v in x:
        try:
            total += math.log(v)
        except ValueError:
            continue
    return total


@pytest.mark.parametrize("function", [recovers, recovers_in_a_loop])
def test_a_handler_that_the_data_can_reach_is_followed(function):
    check(function, [1.0, 4.0], [-1.0, 4.0], [1.0, -4.0], [1.0, 2.0])


def test_a_handler_that_cannot_be_followed_is_not_dropped():
    def around_a_loop(x):
        try:
            return raises_in_a_callee_in_a_loop(x)
        except ValueError:
            return -x

    with pytest.raises(mk.BuildError, match=r"would catch the ValueError(.*\n)+.*try:"):
        mk.trace(around_a_loop, VECTOR)

    def translates(x):
        try:
            return raises(x)
        except KeyError:
            return -x
        except ValueError as error:
            raise TypeError from error

    assert_fails(check(translates, [1.0]), [-1.0], match="ValueError")


def test_a_sum_of_nothing_cannot_be_divided_by_its_length():
    def mean(x):
        total = 0.0
        for v in x:
            total += v
        return total / len(x)

    assert_fails(check(mean, [1.0, 2.0]), np.zeros(0), match="ZeroDivisionError")


@pytest.mark.parametrize(
    "step", [lambda x: x + np.ones(2), lambda x: x @ np.ones(2), lambda x: x.reshape(2)]
)
def test_shapes_must_match_even_if_the_result_is_not_read(step):
    def function(x):
        step(x)
        return -x

    assert_fails(check(function, [1.0, 2.0]), np.zeros(3), match="Add|MatMul|Reshape")


def test_a_write_to_an_input_that_is_not_returned_can_fail():
    def function(x):
        y = -x
        x[2] = 0
        return y

    assert_fails(check(function, [1.0, 2.0, 3.0]), np.zeros(2), match="ScatterND")


def test_a_loop_or_a_branch_that_changes_nothing_can_fail():
    def looping(x):
        for i in range(int(x[0])):
            x[i]
        return x

    def branching(x):
        if x[0] > 1:
            x[2]
        return x

    for function in (looping, branching):
        assert_fails(check(function, [1.0, 2.0]), [3.0, 0.0], match="Gather")


@pytest.mark.parametrize("number", [1e-50, 1e50])
def test_a_number_keeps_its_range_where_another_path_has_a_narrow_scalar(number):
    def function(x):
        y = x[0] if x[0] > 0 else number
        return np.float64(1 / number) * y, np.log(y)

    assert_agrees(mk.trace(function, mk.float32[1]), function, np.float32([[[-1]], [[2]]]))
