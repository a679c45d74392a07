"""Work that nobody asked to run ends. Without the budget, each case takes hours or all memory."""

import markdown
import numpy as np
import pytest

import modelkit as mk
from modelkit.graph import budget
from tests.support.rewriting import operators

HEADER = '<ir_version: 10, opset_import: ["" : 21, "l" : 1]>\n'


def plus_constant(constants, nodes, functions=""):
    return f"{HEADER}g (float x) => (float y) <{constants}> {{ {nodes} y = Add(x, r) }} {functions}"


def loops(trips, inner="p = Neg(u) f = Identity(e)", ends="bool f, float p"):
    return plus_constant(
        f"float z = {{1}}, bool t = {{1}}, int64 n = {{{trips}}}",
        f"""r = Loop(n, t, z) <body = outer (int64 i, bool c, float s) => (bool d, float o) {{
        d = Identity(c)
        o = Loop(n, t, s) <body = inner (int64 j, bool e, float u)
            => ({ends}) {{ {inner} }}> }}>""",
    )


def call_tree(depth):
    head = '<domain: "l", opset_import: ["" : 21, "l" : 1]>'
    calls = (
        f"{head} F{i} (a) => (b) {{ t = l.F{i + 1}(a)  b = l.F{i + 1}(t) }}" for i in range(depth)
    )
    return plus_constant(
        "float z = {1}",
        "r = l.F0(z)",
        f"{' '.join(calls)} {head} F{depth} (a) => (b) {{ b = Neg(a) }}",
    )


def summed(product, constants=""):
    nodes = f"e = Expand(a, s) {product} b = Cast(m) <to = 1> r = ReduceSum(b) <keepdims = 0>"
    return plus_constant(f"int64[1] a = {{1}}, {constants}", nodes)


STRINGS = "".join(f"s{i + 1} = StringConcat(s{i}, s{i}) " for i in range(40))
CASES = {
    "loops": loops(99_999),
    "empty loops": loops(99_999, "", "bool e, float u"),
    "calls": call_tree(40),
    "product": summed("m = MatMul(e, e)", "int64[2] s = {2800, 2800}"),
    "einsum": summed('m = Einsum <equation = "ab,cd,ef->"> (e, e, e)', "int64[2] s = {99, 99}"),
    "broadcast": summed("t = Transpose(e) m = Add(e, t)", "int64[2] s = {1, 900000}"),
    "scratch": plus_constant(
        "float[1,1,1,1] a = {1}, float[1,4] box = {0, 0, 9e4, 9e4}, int64[1] i = {0}",
        "m = RoiAlign(a, box, i) r = ReduceSum(m) <keepdims = 0>",
    ),
    "strings": plus_constant(
        'string s0 = {"ab"}', STRINGS + "e = Equal(s40, s0) r = Cast(e) <to = 1>"
    ),
}


@pytest.fixture(autouse=True)
def less_work(monkeypatch):
    monkeypatch.setattr(budget, "_WORK", 2**26)


@pytest.mark.parametrize("case", CASES)
def test_a_constant_that_takes_too_much_is_left(case):
    model = mk.parse(CASES[case])
    assert mk.Graph.from_model(model).value("r").const_value is None
    assert operators(mk.simplify(model)) != "Add"


@pytest.mark.parametrize("text", [loops(30), call_tree(4)])
def test_the_same_folds_when_it_is_small(text):
    assert operators(mk.simplify(mk.parse(text))) == "Add"


def test_small_constants_still_fold_once_the_budget_is_spent():
    text = loops(99_999).replace("y = Add(x, r)", "k = Exp(z) w = Mul(x, r) y = Add(w, k)")
    assert "Exp" not in operators(mk.simplify(mk.parse(text)))


def test_work_on_stored_weights_is_allowed_for():
    weight = np.ones((6000, 3000), np.float32)
    model = mk.trace(lambda x: x @ mk.op.Transpose(weight), mk.float32["N", 3000])
    assert operators(mk.simplify(model)) == "MatMul"


def test_an_example_fails():
    with pytest.raises(mk.ModelkitError, match="more work than is allowed"):
        page = f"```onnx\n{loops(99_999)}\n#> x = float {{1}}\n#< y = float {{2}}\n```"
        markdown.markdown(page, extensions=["modelkit"])


def test_a_rule_is_checked_at_the_large_sizes_that_its_model_has(monkeypatch):
    monkeypatch.setattr(budget, "MAX_BYTES", 1000)
    model = mk.trace(lambda x: -(-x).Relu(), mk.float32[100, 100])
    assert (
        operators(mk.rewrite(model, mk.Rule(lambda x: -(-x).Relu(), lambda x: x.Min(0.0)))) == "Min"
    )
