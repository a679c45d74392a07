import numpy as np
import pytest
from scipy import special

from modelkit.engine.registry import all_kernels
from modelkit.errors import RunError
from tests.support.engine import assert_same, floats, run_op, run_ours, sample, session, text_model

X = floats(-1, 2)
HEADER = '<domain: "my", opset_import: ["" : 21, "my" : 1]>'
LEAKY = f"""
    {HEADER} Outer <k> (p) => (q) {{ q = my.Inner<slope: float = @k>(p) }}
    {HEADER} Inner <slope: float = 0.5> (p) => (q) {{ q = LeakyRelu<alpha: float = @slope>(p) }}"""


def test_attribute_references_and_defaults():
    graph = "g (float[2] x) => (a, b) { a = my.Outer<k = 3.0>(x)  b = my.Outer(x) }"
    assert_same(run_ours(text_model(graph + LEAKY), {"x": X}), [floats(-3, 2), floats(-0.5, 2)])


def test_overloads():
    model = text_model(
        f"""g (float[2] x) => (a, b) {{ a = my.F(x)  b = my.F:abs(x) }}
        {HEADER} F (p) => (q) {{ q = Neg(p) }}
        <domain: "my", overload: "abs", opset_import: ["" : 21]> F (p) => (q) {{ q = Abs(p) }}"""
    )
    assert_same(run_ours(model, {"x": X}), [-X, abs(X)])


def test_inputs_and_outputs_may_be_omitted():
    model = text_model(
        f"""g (float[2] x) => (a, b) <float one = {{1}}> {{ a = my.F(x)  "", b = my.F(x, "", one) }}
        {HEADER} F (p, low, high) => (q, r) {{ q = Clip(p, low, high)  r = Neg(q) }}"""
    )
    assert_same(run_ours(model, {"x": X}), [X, floats(1, -1)])


def test_a_function_has_its_own_opset():
    model = text_model(
        """g (x) => (y) { y = my.F(x) }
        <domain: "my", opset_import: ["" : 11]> F (p) => (q) { q = Softmax(p) }"""
    )
    x = sample((2, 3, 4))
    assert_same(run_ours(model, {"x": x}), run_op("Softmax", 11, [x]))


def test_paths_lead_through_functions():
    ready = session(text_model("g (x) => (y) { [top] y = my.Outer(x) }" + LEAKY))
    events = []
    ready.run(None, {"x": X}, watch=events.append)
    paths = [[frame.node.op_type for frame in event.path] for event in events]
    assert paths == [["Outer", "Inner"], ["Outer"], []]
    assert events[0].node.attribute[0].f == 0.5
    with pytest.raises(RunError) as caught:
        ready.run(None, {"x": np.array(["a"])})
    assert str(caught.value).splitlines()[-2:] == [
        "  in function Inner, called by Inner node for 'q'",
        "  in function Outer, called by Outer node 'top'",
    ]


@pytest.mark.parametrize(
    ("call", "body", "message"),
    [
        ("y = my.F(x)", "q = my.F(p)", "function F is recursive: F -> F"),
        ("y = my.F(x)", "q = Add(p, x)", "function F uses undefined values: .* reads 'x'"),
        ("y = my.F(x, x)", "q = Neg(p)", "has 1 inputs, not 2"),
        ("y, z = my.F(x)", "q = Neg(p)", "has 1 outputs, not 2"),
    ],
)
def test_invalid_functions_are_refused(call, body, message):
    with pytest.raises(RunError, match=message):
        session(text_model(f"g (x) => (y) {{ {call} }} {HEADER} F (p) => (q) {{ {body} }}"))


def nested_calls(depth):
    calls = (f"{HEADER} F{i} (p) => (q) {{ q = my.F{i + 1}(p) }}" for i in range(depth))
    last = f"{HEADER} F{depth} (p) => (q) {{ q = Neg(p) }}"
    return text_model(" ".join(["g (x) => (y) { y = my.F0(x) }", *calls, last]))


def test_the_depth_of_calls():
    assert_same(run_ours(nested_calls(100), {"x": X}), [-X])
    with pytest.raises(RunError, match="nested too deeply"):
        session(nested_calls(2000))


def test_a_schema_body_follows_the_real_input_types(monkeypatch):
    monkeypatch.delitem(all_kernels(), ("", "Gelu"))
    ready = session(text_model("g (x) => (y) { y = Gelu(x) }"))
    for dtype in (np.float32, np.float64):
        x = sample((2, 3), dtype)
        assert_same(ready.run(None, {"x": x}), [x * special.ndtr(x)])


def test_a_graph_attribute_captures_from_the_caller_not_from_the_function():
    model = text_model(
        f"""g (float[2] x, bool c) => (y) {{
            y = my.Outer<branch = b () => (r) {{ r = Neg(x) }}>(c)
        }}
        {HEADER} Outer <branch> (x, unused) => (y) {{ y = my.Inner<branch: graph = @branch>(x) }}
        {HEADER} Inner <branch> (x) => (y) {{
            y = If(x) <then_branch: graph = @branch, else_branch: graph = @branch>
        }}"""
    )
    assert_same(run_ours(model, {"x": X, "c": True}), [-X])


def test_a_loop_of_no_trips_infers_its_scan_outputs_through_functions():
    body = "b (int64 i, bool go) => (go, y) { y = my.Outer(x) }"
    graph = f'g (int64 n, float[2] x) => (ys) {{ ys = Loop(n, "") <body = {body}> }}'
    assert_same(run_ours(text_model(graph + LEAKY), {"n": 0, "x": X}), [sample((0, 2))])
