import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelkit.engine.steps import TripLimitError
from modelkit.errors import RunError
from tests.support.engine import (
    assert_same,
    floats,
    ints,
    run_onnxruntime,
    run_ours,
    sample,
    session,
    text_model,
)

NESTED = """g (int64 n, float[N] x, float[M] z) => (y) { [outer] y = Loop(n, "", x) <body =
    b (int64 i, bool c, s) => (c, t) <int64 two = {2}> {
        late = Equal(i, two)
        [choice] t = If(late) <then_branch = p () => (r) { [inner] r = Add(s, z) },
                               else_branch = q () => (s) { }> }> }"""


def counting_loop(inputs):
    """Counts up, and says to stop at 3."""
    return text_model(
        f"""g (int64 n, bool go) => (last, trips) <int64 zero = {{0}}, int64 one = {{1}}> {{
        last, trips = Loop({inputs}, zero) <body =
            b (int64 i, bool c, int64 s) => (bool d, int64 t, int64 j)
            <int64 three = {{3}}> {{ t = Add(s, one)  d = Less(t, three)  j = Identity(i) }}> }}"""
    )


@pytest.mark.parametrize(
    ("inputs", "n", "go", "trips"),
    [
        ("n, go", 5, True, 3),
        ("n, go", 2, True, 2),
        ("n, go", 5, False, 0),
        ("n, go", -1, True, 0),
        ('"", go', 0, True, 3),
        ('n, ""', 5, True, 5),
    ],
)
def test_loop_modes(inputs, n, go, trips):
    results = run_ours(counting_loop(inputs), {"n": n, "go": go})
    assert_same(results, [np.array(trips), np.arange(trips)])


def test_max_trips_bounds_a_loop():
    ready = session(counting_loop('n, ""'), max_trips=4)
    assert ready.run(["last"], {"n": 4}) == [4]
    with pytest.raises(TripLimitError, match="Loop node for 'last' did not end within 4 trips"):
        ready.run(["last"], {"n": 5})


def test_an_endless_loop_can_be_interrupted():
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        session(counting_loop('"", ""'), kernels={("", "Less"): interrupt}).run(["last"], {})


def test_a_loop_of_no_trips_infers_its_scan_outputs():
    graph = """g (int64 n, float[2,3] x) => (y) { y = Loop(n, "") <body =
        b (int64 i, bool c) => (c, r) { t = Transpose(x)  r = Cast<to = 6>(t) }> }"""
    results = run_ours(text_model(graph), {"n": 0, "x": sample((2, 3))})
    assert_same(results, [np.zeros((0, 3, 2), np.int32)])


def test_the_counter_has_its_declared_rank():
    graph = 'g (int64 n) => (y) { y = Loop(n, "") <body = b (int64[1] i, bool c) => (c, i) { }> }'
    assert_same(run_ours(text_model(graph), {"n": 2}), [ints([0], [1])])


def test_scan_outputs_must_keep_their_shape():
    graph = """g (int64 n) => (y) <int64 one = {1}> { y = Loop(n, "") <body =
        b (int64 i, bool c) => (c, r) { r = Range(i, n, one) }> }"""
    with pytest.raises(RunError, match=r"int64\[2\] in trip 0, but int64\[1\] in trip 1"):
        run_ours(text_model(graph), {"n": 2})


def test_values_are_captured_through_several_scopes():
    feeds = {"n": 4, "x": floats(1, 2), "z": floats(10, 20)}
    assert_same(run_ours(text_model(NESTED), feeds), [floats(11, 22)])


def test_a_failure_gives_its_path():
    with pytest.raises(RunError) as caught:
        run_ours(text_model(NESTED), {"n": 4, "x": floats(1, 2), "z": floats(1, 2, 3)})
    first, *rest = str(caught.value).splitlines()
    assert first.startswith("Add node 'inner' failed")
    assert rest == [
        "  s: float[2]",
        "  z: float[3]",
        "  in then_branch of If node 'choice'",
        "  in body of Loop node 'outer', trip 2",
    ]


def test_watch_sees_inside_subgraphs():
    events = []
    feeds = {"n": 3, "x": floats(1), "z": floats(10)}
    session(text_model(NESTED)).run(None, feeds, watch=events.append)
    assert [event.node.op_type for event in events[-4:]] == ["Equal", "Add", "If", "Loop"]
    path = [(frame.node.name, frame.attribute, frame.trip) for frame in events[-3].path]
    assert path == [("outer", "body", 2), ("choice", "then_branch", None)]
    assert events[-2].captured == {"s": 1, "z": 10}
    assert events[-1].inputs == [3, None, 1]


def test_an_error_in_the_callback_arrives_unchanged():
    def watch(event):
        raise LookupError(event.node.op_type)

    with pytest.raises(LookupError, match=r"^Equal$"):
        session(text_model(NESTED)).run(None, {"n": 1, "x": [1], "z": [1]}, watch=watch)


def test_a_branch_that_is_not_taken_is_not_folded():
    graph = """g (bool c) => (y) <int64[2] vast = {1000000, 1000000}> {
        y = If(c) <then_branch = p () => (r) { r = ConstantOfShape(vast) },
                   else_branch = q () => (r) { r = Constant<value_float = 1.0>() }> }"""
    assert run_ours(text_model(graph), {"c": False}) == [1]


def test_an_inner_name_hides_an_outer_one():
    graph = """g (int64 n) => (y) <float s = {100}, float x = {1}> { y = Loop(n, "", x) <body =
        b (int64 i, bool c, float s) => (c, t) { t = Add(s, s) }> }"""
    assert run_ours(text_model(graph), {"n": 3}) == [8]


def test_an_undefined_value_in_a_subgraph_names_its_reader():
    with pytest.raises(RunError, match="Add node 'inner' reads 'z'"):
        session(text_model(NESTED.replace(", float[M] z", "")))


SCAN_BODY = """body = b (float[] s, float[] e) => (float[] t, float[] u) {
    m = ReduceMax<keepdims = 0>(e)  t = Add(s, m)  u = Mul(e, t) }"""


@settings(max_examples=30)
@given(st.integers(-3, 2), st.integers(-3, 2), st.integers(0, 1), st.integers(0, 1))
def test_scan_agrees_with_onnxruntime(axis_in, axis_out, back_in, back_out):
    model = text_model(
        f"""g (float a, float[2,3,4] x) => (float z, float[] y) {{ z, y = Scan(a, x) <{SCAN_BODY},
        num_scan_inputs = 1, scan_input_axes = [{axis_in}], scan_output_axes = [{axis_out}],
        scan_input_directions = [{back_in}], scan_output_directions = [{back_out}]> }}"""
    )
    feeds = {"a": sample(()), "x": sample((2, 3, 4))}
    assert_same(run_ours(model, feeds), run_onnxruntime(model, feeds))


def test_scan_of_nothing():
    model = text_model(
        f"g (float a, x) => (z, y) {{ z, y = Scan(a, x) <{SCAN_BODY}, num_scan_inputs = 1> }}"
    )
    results = run_ours(model, {"a": 1, "x": sample((0, 3))})
    assert_same(results, [np.array(1, np.float32), sample((0, 3))])


@pytest.mark.parametrize("back", [0, 1])
def test_scan_8_has_a_batch_and_lengths(back):
    model = text_model(
        f"""g (int64[N] n, float[N,1] a, float[N,3,1] x) => (float[] z, float[] y) {{
        z, y = Scan(n, a, x) <num_scan_inputs = 1, directions = [{back}], body =
            b (float[1] s, float[1] e) => (float[1] t, float[1] u) {{
                t = Add(s, e) u = Neg(t) }}> }}""",
        opset=8,
    )
    feeds = {"n": ints(3, 2), "a": sample((2, 1)), "x": sample((2, 3, 1))}
    assert_same(run_ours(model, feeds), run_onnxruntime(model, feeds))
    empty = {name: value[:0] for name, value in feeds.items()}
    assert_same(run_ours(model, empty), [empty["a"], empty["x"]])


def test_sequence_map():
    model = text_model(
        """g (seq(float[N]) s, seq(float[N]) t, float k) => (y) { y = SequenceMap(s, t, k) <body =
        b (p, q, r) => (v) { u = Add(p, q)  w = Mul(u, r)  v = Sub(w, k) }> }"""
    )
    items = [floats(1), floats(2, 3)]
    assert_same(run_ours(model, {"s": items, "t": items, "k": 2}), [[floats(2), floats(6, 10)]])
    assert run_ours(model, {"s": [], "t": [], "k": 2}) == [[]]
    with pytest.raises(RunError, match=r"equally long, not \[2, 1\]"):
        run_ours(model, {"s": items, "t": items[:1], "k": 2})


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("item = Reshape(x, target)", (2, 3)),
        ("item = ConstantOfShape(target)", (2, 3)),
        (
            "own = Shape(x)  both = Concat<axis = 0>(target, own)  item = ConstantOfShape(both)",
            (2, 3, 6),
        ),
    ],
)
def test_no_iterations_give_items_whose_shape_comes_from_values(nodes, shape):
    model = text_model(
        f"""g (float[6] x, int64 n) => (items) <int64[2] target = {{2, 3}}> {{
            items = Loop(n, "") <body = b (int64 i, bool go) => (bool go, item) {{ {nodes} }}>
        }}"""
    )
    assert session(model).run(None, {"x": np.ones(6, np.float32), "n": 0})[0].shape == (0, *shape)
