from pathlib import Path

import numpy as np
import pytest

import modelkit as mk
from tests.support.commands import modelkit
from tests.support.rewriting import parse


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parse(
        """(float[1,2] x) => (float[1,2,1] y) <int64[3] s = {1, 2, 1}, float top = {3e38}> {
        a = Abs(x) q = Mul(a, a) r = Sqrt(q) m = Min(r, top) y = Reshape(m, s) }"""
    ).save("m.onnx")
    np.savez("typical.npz", x=np.array([[300, 4]], np.float32))


def test_both_at_once_with_a_sample():
    options = "--precision", "float16", "--batch", "2", "--sample", "typical.npz", "--no-keep-io"
    status, said = modelkit("convert", "m.onnx", "half.onnx", *options)
    assert (status, said) == (0, "")
    half = mk.load("half.onnx")
    assert half.outputs == {"y": mk.float16[2, 2, 1]}
    assert half.run({"x": [[300, 4], [1, -2]]})["y"].ravel().tolist() == [300, 4, 1, 2]


def test_a_refusal_names_the_node_and_writes_nothing():
    parse("(float[1,2] x) => (float[1,2] y) { y = Softmax <axis = 0> (x) }").save("m.onnx")
    status, said = modelkit("convert", "m.onnx", "free.onnx", "--batch", "N")
    assert status == 1
    assert "Softmax node for 'y' mixes the samples" in said
    assert not Path("free.onnx").exists()
    assert modelkit("convert", "m.onnx", "free.onnx", "--batch", "N", "--batch-axis", "1")[0] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--keep", "y"], "need --precision"),
        (["--sample", "typical.npz"], "--sample needs"),
        (["--batch", "0"], "from 1 up"),
        (["--precision", "int8"], "bfloat16"),
    ],
)
def test_misuse(options, message):
    status, said = modelkit("convert", "m.onnx", "out.onnx", *options)
    assert status == 2
    assert message in said


def test_the_tolerance_and_measuring_are_options():
    parse("(float[2] x) => (float[2] y) { s = Mul(x, x) y = Sqrt(s) }").save("n.onnx")
    for options, is_finite in (
        ([], True),
        (["--tolerance", "0.1"], True),
        (["--no-measure"], False),
    ):
        assert (
            modelkit("convert", "n.onnx", "-o", "h.onnx", "--precision", "float16", *options)[0]
            == 0
        )
        assert np.isfinite(mk.load("h.onnx").run({"x": [300, 1]})["y"]).all() == is_finite
    status, said = modelkit(
        "convert", "n.onnx", "-o", "h.onnx", "--precision", "float16", "--tolerance", "0"
    )
    assert status == 2 and "above 0" in said


def test_a_dimension_may_be_a_formula():
    parse("(float[A] a, float[B] b) => (float[B] y) { y = Neg(b) }").save("n.onnx")
    status, said = modelkit(
        "verify",
        "n.onnx",
        "--against",
        "n.onnx",
        "--dim",
        "A=5",
        "--dim",
        "B=2*A+1",
        "--trials",
        "1",
    )
    assert status == 0 and "11 elements" in said
