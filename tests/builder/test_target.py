"""`target="onnxruntime"`. Its Relu has no kernel for int16, and its LRN takes only odd sizes."""

from contextlib import nullcontext

import numpy as np
import pytest

import modelkit as mk
from modelkit import op
from modelkit.ort.process import Process
from tests.support.verifying import load_error

ORT = {"target": "onnxruntime"}
REFUSED = r"onnxruntime \S+ cannot load Relu\(int16\[2\]\)"
TEXT = "g (int16[2] x) => (int16[2] y) {\n  t = Abs(x)\n  y = Relu(t)\n}"


@mk.function
def Rectify(x):
    return x.Abs().Relu()  # inside


def nested(x):
    return mk.cond(x[0].Cast(to=np.bool_), lambda: Rectify(x), lambda: x)


@pytest.mark.parametrize("type", [mk.float16, mk.float32, mk.float64, mk.bfloat16], ids=str)
@pytest.mark.parametrize("operator", [op.Relu, op.Erf, op.Gelu, op.IsNaN])
def test_exactly_what_does_not_load_is_refused(operator, type):
    is_refused = load_error(mk.trace(operator, type[2])) is not None
    with pytest.raises(mk.BuildError, match="cannot load") if is_refused else nullcontext():
        mk.trace(operator, type[2], **ORT)


def test_a_call_is_refused_with_the_types_that_work_and_changes_nothing():
    g = mk.Graph("g", **ORT)
    x = g.input("x", mk.int16[2])
    with pytest.raises(mk.BuildError, match=REFUSED + r".*\n.*In place of int16, it takes float"):
        x.Relu()
    assert g.nodes() == []
    g.output("y", x.astype(np.float16).Relu()).build()


def test_the_opsets_that_work_are_named():
    with pytest.raises(mk.BuildError, match=r"at opset 7 to \d+"):
        mk.trace(op.Relu, mk.float32[2], opset=5, **ORT)


def test_attributes_count():
    g = mk.Graph("g", **ORT)
    node = g.input("x", mk.float32[1, 2, 3, 3]).LRN(size=3).producer
    with pytest.raises(mk.BuildError, match="cannot load LRN"):
        node.attributes["size"] = 2
    assert node.attributes["size"] == 3


def test_an_edit_is_refused_for_what_follows_it():
    g = mk.Graph("g", **ORT)
    x = g.input("x", mk.float32[2])
    x.Abs().Relu()
    with pytest.raises(mk.BuildError, match=REFUSED):
        g.replace(x, x.astype(np.int16))


def test_bodies_functions_and_inlined_models_are_checked():
    mk.trace(nested, mk.float32[2], **ORT)
    for function in (nested, lambda x: mk.inline(mk.parse(TEXT), x)):
        with pytest.raises(mk.BuildError, match=REFUSED):
            mk.trace(function, mk.int16[2], **ORT)


def test_an_opened_model_can_be_mended():
    g = mk.Graph.from_model(mk.parse(TEXT), **ORT)
    g.replace("t", g.value("x").Neg())
    with pytest.raises(mk.CheckError, match=REFUSED):
        g.build()
    g.replace("y", g.value("x").Abs()).build()


def test_check_finds_the_innermost_node():
    model = mk.trace(nested, mk.int16[2])
    model.check()
    with pytest.raises(mk.CheckError, match=f"(?s)in function Rectify.*{REFUSED}.*# inside"):
        model.check(**ORT)
    with pytest.raises(mk.CheckError) as caught:
        mk.parse(TEXT).check(**ORT)
    assert [problem.line for problem in caught.value.problems] == [3]


def test_check_tells_what_no_node_is_at_fault_for():
    with pytest.raises(mk.CheckError, match="cannot load the model"):
        mk.parse("g (complex64 z, float x) => (float y) { y = Relu(x) }").check(**ORT)


def test_large_weights_are_no_obstacle(tmp_path):
    model = mk.trace(lambda x: x @ np.ones((300, 300), np.float32), mk.float32[300], **ORT)
    model.save(tmp_path / "m.onnx", external_data=True)
    mk.load(tmp_path / "m.onnx").check(**ORT)


def test_each_distinct_call_is_asked_about_once(monkeypatch):
    asked, ask = [], Process.ask
    monkeypatch.setattr(Process, "ask", lambda *a, **k: asked.append(a[1]) or ask(*a, **k))
    x = mk.Graph("g", **ORT).input("x", mk.float32["once"])
    for _ in range(20):
        x = x.Tanh() + x
    assert asked == ["load", "load"]


def test_an_unknown_target_is_refused():
    for work in (lambda **k: mk.Graph("g", **k), mk.parse(TEXT).check):
        with pytest.raises(mk.BuildError, match="did you mean onnxruntime"):
            work(target="onnx-runtime")
