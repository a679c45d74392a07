import numpy as np
import pytest

import modelkit as mk
from modelkit import op
from tests.support.building import op_types, refused, run_both
from tests.support.engine import assert_same, floats, sample


def branch(x):
    return mk.cond(x.sum() > 0, lambda: (x + 1, 1), lambda: (x[:1], x.sum()))


def doubling(x):
    return mk.while_loop(lambda s: s[0].sum() < 100, lambda s: (s[0] * 2, s[1] + 1), (abs(x), 0))


def cache(x):
    def step(i, state):
        keys, last = state
        keys = np.concatenate([keys, last[None]])
        return (keys, keys.mean(axis=0) + i.astype(np.float32)), keys.sum()

    (keys, last), sums = mk.loop(step, (x[:0], x[0]), trips=x.shape[0])
    return keys, last, sums


def early_end(x):
    return mk.loop(lambda i, s: (s * 2, s), abs(x), trips=50, until=lambda s: s.max() > 60)


def no_trips(x):
    return mk.loop(lambda i, s: (s + 1, s[0]), x, trips=0)


def starts_from_arrays(x):
    return mk.loop(lambda i, s: (s + x[i], s), np.zeros(2, np.float32), trips=2)


def running_sum(x):
    return mk.scan(lambda s, e: (s + e, s + e), np.zeros(2, np.float32), x)


def growing_scan(x):
    return mk.scan(lambda s, e: (np.concatenate([s, e[0] * e[1]]), s.sum()), x[0], (x, x))


def nested(x):
    def row(total, e):
        inner = mk.while_loop(lambda s: s.sum() < 20, lambda s: s + abs(x[0]) + 1, e)
        return mk.cond(e[0] > 0, lambda: total + inner, lambda: total), None

    return mk.scan(row, x[0], x)[0]


def assignment(x):
    def step(i, s):
        s[i] = s[i].Relu() * 2
        return s, s[0]

    return (*mk.loop(step, x, trips=2), x)


def sequence_state(x):
    items, _ = mk.loop(
        lambda i, s: (op.SequenceInsert(s, x[i]), None), op.SequenceConstruct(x[0]), trips=2
    )
    return op.ConcatFromSequence(items, axis=0)


PROGRAMS = [branch, doubling, cache, early_end, no_trips, starts_from_arrays, running_sum]
PROGRAMS += [growing_scan, nested, assignment, sequence_state]


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_graph_computes_what_the_same_python_does_on_arrays(program, opset):
    model = mk.trace(program, mk.float32["N", 2], opset=opset)
    for data in (sample((3, 2)), -sample((3, 2)), sample((4, 2), seed=1)):
        before = data.copy()
        eager, results = program(data), run_both(model, x=data)
        if program is branch and data.sum() > 0:
            eager = eager[0], np.float32(1)  # Alone, a branch has no other to take its type from.
        expected = [np.asarray(x) for x in eager] if isinstance(eager, tuple) else np.asarray(eager)
        assert_same(results, expected, atol=1e-5)
        np.testing.assert_array_equal(data, before)


def test_types_of_results():
    assert list(map(str, mk.trace(cache, mk.float32["N", 2]).outputs.values())) == [
        "float[?,2]",
        "float[2]",
        "float[N]",
    ]
    assert "Scan" in op_types(mk.trace(running_sum, mk.float32["N", 2]))
    assert mk.trace(early_end, mk.float32[2]).outputs["output_1"] == mk.float32[None, 2]


def test_mistakes_in_bodies():
    g = mk.Graph("g")
    x, flag = g.input("x", mk.float32[2]), g.input("flag", mk.bool_)
    leaked = []
    mk.cond(flag, lambda: leaked.append(x + 1) or x, lambda: x)
    with refused("escapes", "then_branch"):
        leaked[0] * 2
    with refused("escapes"):
        g.output("y", leaked[0])
    with refused("different structures", "(value, value)"):
        mk.cond(flag, lambda: (x, x), lambda: x)
    with refused("one bool", "bool[2]", "any()"):
        mk.cond(x > 0, lambda: x, lambda: x)
    with refused("must be a function"):
        mk.cond(flag, x, x)
    with refused("from float[2] to int64[2]"):
        mk.while_loop(lambda s: flag, lambda s: s.astype(np.int64), x)
    with refused("(next state, item to stack)"):
        mk.loop(lambda i, s: s, x, trips=2)
    with refused("never end"):
        mk.loop(lambda i, s: (s, s), x)
    with refused("equally long", "2 and 3"):
        mk.scan(lambda s, e: (s, None), x, (x, np.ones(3)))
    with refused("copy()"):
        mk.cond(flag, lambda: x.__setitem__(0, 1) or x, lambda: x)
    assert op_types(g.output("y", -x).build()) == ["Neg"]


def test_what_a_body_keeps_or_names_survives_tracing_it_again():
    g = mk.Graph("g")
    kept = {}

    def grow(i, s):
        if not kept:
            kept["w"] = g.initializer("w", floats(7))
        return op.Concat(s, kept["w"], outer.named("outer"), axis=0), None

    x = g.input("x", mk.float32[1])
    outer = -x
    g.output("y", mk.loop(grow, x, trips=2)[0])
    assert run_both(g.build(), x=floats(1)).tolist() == [1, 7, -1, 7, -1]


def test_operators_take_functions_or_protos_as_bodies():
    g = mk.Graph("g")
    x = g.input("x", mk.float32[2])
    negate = mk.text.parse_graph("negate () => (float[2] y) { y = Neg(x) }")
    g.output("y", op.If(x.sum() > 0, then_branch=negate, else_branch=negate))
    mapped = op.SequenceMap(op.SequenceConstruct(x, x * 2), body=lambda item: item + x)
    g.output("z", mapped.ConcatFromSequence(axis=0))
    x.named("renamed")
    assert [r.tolist() for r in run_both(g.build(), renamed=floats(1, 2))] == [
        [-1, -2],
        [2, 4, 3, 6],
    ]


def test_eager_calls():
    result = op.Relu(floats(-1, 2)).Mul(0.5)
    assert isinstance(result, np.ndarray)
    assert_same(np.asarray(result), floats(0, 1))
    assert op.TopK(floats(1, 3, 2), k=1)[1].tolist() == [1]
    with refused("float[2]", "int64[2]", "astype"):
        op.Add(floats(1, 2), np.array([1, 2]))
    with refused("g.op.RandomNormal"):
        op.RandomNormal(shape=[2])


def test_eager_calls_use_the_opset_of_the_trace():
    ones = np.ones((1, 2, 2), np.float32)
    model = mk.trace(lambda x: x + op.Softmax(ones), mk.float32, opset=11)
    assert model.run({"x": 0.0})["output"].tolist() == [[[0.25] * 2] * 2]


def reordered(x):
    def step(i, state):
        return {"count": state["count"] + 1, "sum": state["sum"] + x}, None

    chosen = mk.cond(x.sum() > 0, lambda: {"a": x, "b": -x}, lambda: {"b": x * 2, "a": x * 3})
    state, _ = mk.loop(step, {"sum": chosen["a"], "count": 0}, trips=2)
    return state["sum"], state["count"], chosen["b"]


def collected(x):
    def step(i, items):
        return items.SequenceInsert(x * i.astype(np.float32)), None

    items, _ = mk.loop(step, op.SequenceConstruct(x), trips=2)
    return items[-1], items.ConcatFromSequence(axis=0)


def in_doubles(x):
    total = x.astype(np.float64).sum()  # On arrays this is an np.float64, which is a float too.
    return op.Abs(total), mk.loop(lambda i, s: (s / 3, None), total, trips=2)[0]


@pytest.mark.parametrize("function", [reordered, collected, in_doubles])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_trace_agrees_with_a_run_on_arrays(function, sign):
    x = floats(1, 2) * sign
    traced = run_both(mk.trace(function, mk.float32["N"]), x=x)
    for ours, eager in zip(traced, function(x), strict=True):
        np.testing.assert_array_equal(ours, eager, strict=True)


@pytest.mark.parametrize("trips", [1, 3])
def test_a_sequence_that_starts_empty_has_the_shape_of_its_items(trips):
    def gather(x):
        def step(i, items):
            return op.SequenceInsert(items, x), None

        items, _ = mk.loop(step, op.SequenceEmpty(), trips=trips)
        return op.ConcatFromSequence(items, axis=0, new_axis=1)

    model = mk.trace(gather, mk.float32[2])
    assert model.outputs["output"] == mk.float32[None, 2]
    assert run_both(model, x=floats(1, 2)).shape == gather(floats(1, 2)).shape == (trips, 2)


def test_an_int_in_one_branch_follows_a_float_in_the_other():
    model = mk.trace(lambda flag: mk.cond(flag, lambda: 1, lambda: 2.5), mk.bool_)
    assert run_both(model, flag=np.array(False)) == np.float32(2.5)


def test_no_trips_over_an_empty_array():
    x = np.zeros((0, 2), np.float32)
    total, _ = mk.loop(lambda i, s: (s + x[i], None), floats(1, 2), trips=len(x))
    assert total.tolist() == [1, 2]


@pytest.mark.parametrize("is_traced", [True, False])
def test_a_body_must_be_a_function_of_the_right_parameters(is_traced):
    x = mk.Graph("g").input("x", mk.float32[2]) if is_traced else floats(1, 2)
    with refused("else_branch must be a function such as lambda: ..."):
        mk.cond(x[0] > 0, lambda: x, x)
    with refused("lambda state: ..., not one of (a, b)", "arrives as one tuple"):
        mk.while_loop(lambda a, b: a[0] < 5, lambda a, b: (a + b, b), (x, x))
    with refused("until must be a function"):
        mk.loop(lambda i, s: (s, None), x, until=x[0] > 0)
    with refused("lambda state, element: ..."):
        mk.scan(lambda e: e, None, x)


def test_items_of_different_shapes_cannot_be_stacked():
    with refused("float[1] and float[2]"):
        mk.loop(lambda i, s: (np.concatenate([s, s]), s), floats(1), trips=2)
