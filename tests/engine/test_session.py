import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from onnx import helper

from modelkit.engine.session import run_node
from modelkit.errors import RunError
from modelkit.protos.nodes import node
from tests.support.engine import (
    assert_same,
    floats,
    ints,
    node_model,
    run_op,
    session,
    text_model,
)

X = floats(-1, 2)
CHAIN = "g (float[2] x, float[2] z) => (float[2] y) { a = Relu(x) b = Neg(a) y = Add(b, z) }"


def load(graph, opset=21, **options):
    return session(text_model(graph, opset), **options)


def test_any_value_can_be_asked_for():
    feeds = {"x": X, "z": X}
    assert_same(load(CHAIN).run(["b", "x", "y"], feeds), [floats(0, -2), X, floats(-1, 0)])
    assert_same(load(CHAIN).run([], feeds), [floats(-1, 0)])


def test_only_what_is_needed_is_computed():
    seen = []
    load(CHAIN).run(["a"], {"x": X}, watch=lambda event: seen.append(event.node.op_type))
    assert seen == ["Relu"]


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (["yy"], {}, "no value 'yy'; did you mean y"),
        ("y", {}, "list of names"),
        (None, [X], "feeds are a dict"),
        (None, {"xx": X}, "no input 'xx'; did you mean x"),
        (None, {}, r"missing inputs 'x' \(float\[2\]\), 'z'"),
        (["b"], {"z": X}, "missing input 'x'"),
    ],
)
def test_wrong_names(names, feeds, message):
    with pytest.raises(RunError, match=message):
        load(CHAIN).run(names, feeds)


def test_defaults_can_be_overridden_in_any_run():
    ready = load("g (float[2] x = {1, 2}) => (float[2] y) { y = Neg(x) }")
    for feeds, expected in [({}, floats(-1, -2)), ({"x": X}, -X), ({}, floats(-1, -2))]:
        assert_same(ready.run(None, feeds), [expected])
    assert ready.get_inputs() == []
    assert [(port.name, str(port.type)) for port in ready.get_outputs()] == [("y", "float[2]")]


def test_nodes_run_in_any_order():
    ready = load("g (float[2] x) => (float[2] y) { y = Neg(b) b = Neg(a) a = Relu(x) }")
    assert_same(ready.run(None, {"x": X}), [floats(0, 2)])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Neg(y) y = Neg(a)", "cycle: Neg node for '.' -> Neg node for"),
        ("y = Add(x, ghost)", "undefined values: Add node for 'y' reads 'ghost'"),
        ("a = Neg(x)", "undefined values: 'y' is an output"),
        ("y = Neg(x) y = Abs(x)", "Abs node for 'y' defines 'y' again"),
        ("y = Add(x)", "Add is missing the required input B"),
        ("y = Neg(x, x)", r"takes 1 input \(X\), not 2"),
        ("y, z = Neg(x)", "has 1 output, not 2"),
        ("y = Softmax<axs = 0>(x)", "no attribute axs; did you mean axis"),
        ("y = Softmax<axis = 0.5>(x)", "axis must be INT, not FLOAT"),
        ("y = Cast(x)", "missing the required attribute to"),
        ("y = ReduceSum<axes = [0]>(x)", "no attribute axes: it is an input"),
    ],
)
def test_invalid_graphs_are_refused_at_load(nodes, message):
    with pytest.raises(RunError, match=message):
        load(f"g (float[2] x) => (float[2] y) {{ {nodes} }}")


def test_unsupported_operators_are_listed_together():
    graph = """g (bool c, float[2] x) => (float[2] y) {
        a = Rleu(x)  b = Gelu(a)  d = my.F(b)  e = other.Op(d)
        y = If(c) <then_branch = t () => (float[2] r) { r = my.InBranch(e) },
                   else_branch = f () => (float[2] r) { r = Neg(e) }> }
        <domain: "my", opset_import: ["my" : 1]> F (p) => (q) { q = my.InFunction(p) }"""
    with pytest.raises(RunError) as caught:
        load(graph, 13)
    for part in [
        "Rleu",
        "Relu?",
        "Gelu needs opset 20",
        "my.InBranch",
        "my.InFunction",
        "other.Op",
    ]:
        assert part in str(caught.value)


def test_an_opset_from_the_future_is_refused():
    with pytest.raises(RunError, match=r"knows ai\.onnx up to opset \d+, not 999"):
        load(CHAIN, 999)


def test_a_failure_names_the_node_and_its_inputs_in_every_run():
    ready = load("g (float[N,M] x) => (y) { [square] y = MatMul(x, x) }")
    for _ in range(2):
        with pytest.raises(RunError) as caught:
            ready.run(None, {"x": np.ones((2, 3), np.float32)})
        assert str(caught.value).splitlines()[:2] == [
            "MatMul node 'square' failed: the inner sizes differ: 3 is not 2",
            "  x: float[2,3]",
        ]
        ready.run(None, {"x": np.ones((2, 2), np.float32)})
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_names_cannot_act_on_a_terminal():
    model, feeds = node_model("MatMul", 21, [X, floats(1)], name="\x1b[2J")
    with pytest.raises(RunError) as caught:
        session(model).run(None, feeds)
    assert "\x1b" not in str(caught.value)


@pytest.mark.parametrize(
    ("op_type", "inputs", "message"),
    [
        ("Add", [X, X.astype(np.float64)], r"cannot combine float\[2\] with double\[2\]"),
        ("Sqrt", [ints(4)], "Sqrt does not take int64"),
        ("Neg", [[X]], r"does not take seq\(float\[2\]\): it takes a tensor"),
    ],
)
def test_types_are_never_promoted(op_type, inputs, message):
    with pytest.raises(RunError, match=message):
        run_op(op_type, 21, inputs)


def test_untyped_inputs_are_checked_for_each_type():
    ready = load("g (a, b) => (y) { y = Add(a, b) }")
    assert_same(ready.run(None, {"a": X, "b": X}), [2 * X])
    with pytest.raises(RunError, match="the element types differ"):
        ready.run(None, {"a": X, "b": ints(1, 2)})


def test_results_share_memory_with_nothing():
    ready = load(
        """g (float[2] x) => (x, w, a, b, c, d, d, e, s) <float[2] w = {1, 2}> {
            a = Identity(x)  b = Transpose(w)  c = Neg(w)  d = Neg(x)  e = Flatten(d)
            s = SequenceConstruct(x, w, d) }"""
    )
    feed = X.copy()
    for _ in range(3):
        *results, items = ready.run(None, {"x": feed})
        results += items
        assert [r.sum() for r in results] == [1, 3, 1, 3, -3, -1, -1, -1, 1, 3, -1]
        for result in results:
            result += 100
        assert all(result.sum() < 204 for result in results)
    assert_same(feed, X)
    assert feed.flags.writeable


def test_one_session_serves_several_threads():
    ready = load(
        """g (float[N] x, int64 n) => (y) { y = Loop(n, "", x) <body =
            b (int64 i, bool c, s) => (c, t) { u = Add(s, x) v = Neg(u) t = Neg(v) }> }"""
    )

    def run(n):
        return ready.run(None, {"x": np.full(5000, n, np.float32), "n": n})[0].max()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(40))) == [n * (n + 1) for n in range(40)]


def test_user_kernels_get_inputs_by_position_and_attributes_by_keyword():
    def scale(x, gap, other, factor, label="none"):
        assert (gap, label) == (None, "hi")
        return x * factor, other

    graph = 'g (float[2] x) => (y, z) { y, z = my.Scale<factor = 2.0, label = "hi">(x, "", x) }'
    ready = load(graph, kernels={("my", "Scale"): scale})
    assert_same(ready.run(None, {"x": X}), [2 * X, X])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, alpha: x * alpha, X * np.float32(0.01)),
        (lambda x, **attributes: x * len(attributes), X),
        (np.negative, -X),
        (partial(np.multiply, 2), 2 * X),
    ],
)
def test_user_kernels_override_ours_and_get_the_defaults_that_they_take(function, expected):
    ready = load(
        "g (float[2] x) => (y) { y = LeakyRelu(x) }", kernels={("ai.onnx", "LeakyRelu"): function}
    )
    assert_same(ready.run(None, {"x": X}), [expected])


def test_user_kernels_are_not_folded_and_may_keep_their_results():
    state = np.zeros((), np.int64)

    def tick():
        state[...] += 1
        return state

    ready = load("g () => (y) { y = my.Tick() }", kernels={("my", "Tick"): tick})
    assert [ready.run(None, {})[0] for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: x.fill(0), "read-only"), (lambda x: x, "2 outputs, but 1"), (abs, "2 outputs")],
)
def test_faults_of_user_kernels_name_the_node(function, message):
    ready = load("g (float[2] x) => (y) { y, z = my.Op(x) }", kernels={("my", "Op"): function})
    with pytest.raises(RunError, match=f"Op node for 'y' failed: .*{message}"):
        ready.run(None, {"x": X.copy()})


def test_kernels_need_a_domain():
    with pytest.raises(RunError, match=r"maps \(domain, op_type\)"):
        load(CHAIN, kernels={"Relu": abs})


def test_watch_sees_the_nodes_that_a_plan_would_fold():
    events = []
    ready = load(
        "g (float[2] x) => (y) { c = Constant<value_float = 2.0>() d = Neg(c) y = Mul(x, d) }"
    )
    ready.run(None, {"x": X})
    ready.run(None, {"x": X}, watch=events.append)
    assert [event.node.op_type for event in events] == ["Constant", "Neg", "Mul"]
    last = events[-1]
    assert_same([*last.inputs, *last.outputs], [X, np.array(-2, np.float32), -2 * X])
    assert (last.path, last.opsets[""]) == ((), 21)
    assert not last.outputs[0].flags.writeable


def test_run_node():
    clip = node("Clip", ["x", None, "high"], ["y"])
    assert_same(run_node(clip, [X, None, np.float32(1)], {"": 13}), [floats(-1, 1)])
    assert run_node(helper.make_node("Dropout", ["x"], ["y", ""]), [X], {"": 13})[1] is None
    with pytest.raises(RunError, match="has 3 inputs, not 1"):
        run_node(clip, [X], {"": 13})
    with pytest.raises(RunError, match=r"takes 1 input \(input\), not 3"):
        run_node(clip, [X, None, X], {"": 6})
