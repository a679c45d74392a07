"""A model's weights as arrays, its bytes, and a model whose data file is not there."""

import ctypes
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from typer.testing import CliRunner

import modelkit as mk
from modelkit.cli import app
from tests.support.models import weighted


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("size", [3, 1000])
def test_weights_are_read_and_replaced(size):
    proto = weighted(size=size)
    proto.graph.initializer[0].doc_string = "the scale"
    model = mk.Model(proto)
    assert list(model.weights) == ["w", "b"] and model.weights.get("x") is None
    assert not model.weights["w"].flags.writeable
    changed = model.with_weights({"w": 2 * model.weights["w"], "b": list(range(0, 2 * size, 2))})
    expected = weighted(2, size)
    expected.graph.initializer[0].doc_string = "the scale"
    assert mk.diff(changed, expected) == mk.diff(model, proto) == []


def test_weights_of_every_kind_come_back():
    g = mk.Graph("g")
    packed, words = np.ones(3000, ml_dtypes.int4), np.array(["a", "b"], object)
    g.output("p", g.initializer("packed", packed)).output("t", g.initializer("words", words))
    proto = g.build().proto
    proto.graph.sparse_initializer.append(mk.sparse_tensor([0.0, 1.0], name="sparse"))
    new = {"packed": np.full_like(packed, -3), "words": ["c", "d"], "sparse": [2.0, 0.0]}
    model = mk.Model.from_bytes(mk.Model(proto).with_weights(new).to_bytes())
    assert {k: v.tolist() for k, v in model.weights.items()} == {k: list(new[k]) for k in new}
    assert len(model.proto.graph.sparse_initializer) == 1


@pytest.mark.parametrize(
    ("arrays", "kind", "words"),
    [
        ({"W": [1, 2]}, KeyError, "no initializer 'W'; did you mean w"),
        ({"w": np.ones(2)}, TypeError, r"'w' is float\[2\], not double\[2\]; convert it"),
        ({"w": [1, 2, 3]}, ValueError, r"not float\[3\]"),
        ({"w": ["a", "b"]}, TypeError, "weight 'w': expected float32"),
        ([1, 2], TypeError, "dict"),
    ],
)
def test_wrong_weights_are_refused(arrays, kind, words):
    with pytest.raises(kind, match=words) as caught:
        mk.Model(weighted(size=2)).with_weights(arrays)
    assert isinstance(caught.value, mk.BuildError)


class Foreign:
    """An array that offers DLPack alone. `code` relabels its elements, as 4 does to bfloat16."""

    def __init__(self, array, code=None):
        self.array, self.code = array, code

    def __dlpack__(self):
        capsule = self.array.__dlpack__()
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        if self.code:
            ctypes.c_uint8.from_address(address + 20).value = self.code
        return capsule


class Trainable(Foreign):
    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("it requires a gradient")

    def __dlpack__(self):
        raise BufferError("it requires a gradient")

    def detach(self):
        return Foreign(self.array, self.code)


@pytest.mark.parametrize("kind", [Foreign, Trainable])
def test_the_arrays_of_other_libraries_are_weights_and_feeds(kind):
    values = np.arange(600).astype(ml_dtypes.bfloat16)
    theirs = kind(values.copy().view(np.uint16), code=4)
    model = mk.trace(lambda x: x + theirs, mk.bfloat16[600])
    np.testing.assert_array_equal(model.run({"x": theirs})["output"], values + values)
    theirs.array[:] = 0
    np.testing.assert_array_equal(*model.weights.values(), values)
    assert mk.tensor([kind(np.float16([1, 2]))] * 2) == mk.tensor(np.float16([[1, 2]] * 2))
    with pytest.raises(mk.BuildError, match=f"cannot read a {kind.__name__}"):
        mk.tensor(kind(np.uint8([1]), code=3))


def test_bytes_are_those_of_the_file():
    mk.Model(weighted()).save("m.onnx", external_data=True)
    data = mk.load("m.onnx").to_bytes()
    assert data == weighted().SerializeToString()
    onnxruntime.InferenceSession(data)
    buffer = bytearray(data)
    model = mk.Model.from_bytes(memoryview(buffer))
    buffer[:] = bytes(len(buffer))
    assert model.to_bytes() == data
    with pytest.raises(mk.StorageError, match="truncated"):
        mk.Model.from_bytes(data[:-9])
    with pytest.raises(TypeError, match="not str"):
        mk.Model.from_bytes("m.onnx")
    with pytest.raises(mk.StorageError, match=r"^.{1,300}use mk.Model.from_bytes"):
        mk.load(data)


@pytest.fixture
def bare():
    mk.Model(weighted()).save("m.onnx", external_data=True)
    Path("m.onnx.data").unlink()
    return mk.load("m.onnx", weights=False)


def test_a_model_without_its_data_is_inspected_and_transformed(bare):
    changed = bare.rename({"x": "a"}).with_opset(17).infer_types().extract("a", "t")
    assert changed.outputs == {"t": mk.float32[1000]} and "w" in changed.weights
    assert "m.onnx.data" in str(changed)
    assert mk.draw("m.onnx") == mk.draw(bare) == mk.draw(weighted())


def test_what_needs_absent_data_says_so(bare):
    before = Path("m.onnx").read_bytes()
    for call in (
        lambda: bare.weights["w"],
        lambda: bare.run({"x": 1.0}),
        lambda: bare.save("m.onnx"),
        lambda: bare.save("m.onnx", external_data=True),
        lambda: bare.save("other.onnxtxt"),
        lambda: bare.with_weights({"b": np.ones(1000, np.float32)}).save("other.onnx"),
        lambda: mk.Graph.from_model(bare).build().save("other.onnx"),
        lambda: mk.to_python(bare),
        lambda: mk.verify(bare),
        bare.to_bytes,
    ):
        with pytest.raises(mk.ModelkitError, match=r"'[wb]'.*'m\.onnx\.data'.*mk\.load"):
            call()
    assert {file.name: file.read_bytes() for file in Path().iterdir()} == {"m.onnx": before}


def test_absent_weights_can_be_supplied(bare):
    bare.with_weights(mk.Model(weighted(2)).weights).save("m.onnx")
    assert mk.diff(onnx.load("m.onnx"), weighted(2)) == []


@pytest.mark.parametrize("data", [None, b"version https://git-lfs.github.com/spec/v1", b"short"])
def test_commands_that_only_look_need_no_data(bare, data):
    if data:
        Path("m.onnx.data").write_bytes(data)
    for line, shown in (("info", "2,000 (8.0 kB)"), ("print --short", "Mul"), ("draw", "Mul")):
        result = CliRunner().invoke(app, [*line.split(), "m.onnx"], catch_exceptions=False)
        assert result.exit_code == 0 and shown in result.stdout and "m.onnx.data" in result.stderr
    assert CliRunner().invoke(app, ["print", "m.onnx"]).exit_code == 2


def test_a_weight_that_decides_a_shape_leaves_no_false_declaration():
    model = mk.parse("""g (float[6] x) => (float[2,3] y) <int64[2] shape = {2, 3}, float[2,3] t> {
        t = Reshape(x, shape)  y = Relu(t) }""")
    assert mk.diff(model, model.with_weights(model.weights)) == []
    turned = model.with_weights({"shape": [3, 2]})
    assert turned.outputs == {"y": mk.float32[3, 2]} and "[2,3]" not in str(turned)
    with pytest.raises(mk.BuildError, match=r"cannot take these weights:\n.*Reshape"):
        model.with_weights({"shape": [4, 2]})
