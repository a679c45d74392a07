import pytest

import modelkit as mk
from tests.support.commands import modelkit
from tests.support.rewriting import operators, parse


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parse("(float[N] x) => (float[N] y) { a = Neg(x) b = Neg(a) y = Relu(b) }").save("m.onnx")


def test_it_counts_verifies_and_writes():
    status, said = modelkit("simplify", "m.onnx", "small.onnx")
    rows = [line.split() for line in said.splitlines()]
    assert status == 0
    assert rows[:4] == [
        ["Operator", "Before", "After"],
        ["Neg", "2", "0"],
        ["Relu", "1", "1"],
        ["All", "nodes", "3", "1"],
    ]
    assert "3 trials" in said
    assert operators(mk.load("small.onnx")) == "Relu"


def test_a_result_that_differs_is_not_written(monkeypatch, tmp_path):
    wrong = parse("(float[N] x) => (float[N] y) { y = Abs(x) }")
    monkeypatch.setattr("modelkit.passes.simplify.simplify.simplify", lambda *_, **__: wrong)
    status, said = modelkit("simplify", "m.onnx", "-o", "small.onnx")
    assert status == 1
    assert "differ" in said
    assert not (tmp_path / "small.onnx").exists()


def test_a_model_that_cannot_be_run_needs_no_verify():
    parse("(float x) => (float y) { a = Identity(x) y = local.Unknown(a) }").save("m.onnx")
    status, said = modelkit("simplify", "m.onnx", "m.onnx")
    assert status == 1
    assert "--no-verify" in said
    assert modelkit("simplify", "m.onnx", "m.onnx", "--no-verify")[0] == 0
    assert operators(mk.load("m.onnx")) == "Unknown"


def test_simplifications_can_be_skipped():
    assert modelkit("simplify", "m.onnx", "s.onnx", "--skip", "spelling,no_ops")[0] == 0
    assert operators(mk.load("s.onnx")) == "Neg Neg Relu"
    status, said = modelkit("simplify", "m.onnx", "t.onnx", "--skip", "noops", "--skip", "spelling")
    assert status != 0
    assert "did you mean no_ops?" in said
