import pytest

import modelkit as mk
from modelkit import cli


@pytest.fixture
def export():
    @mk.function
    def Twice(x):
        return x.Add(x, doc="secret", metadata={"stack": "secret"})

    g = mk.Graph("export")
    x = g.input("x", mk.float32["N"], doc="secret")
    y = mk.cond(x.Size() > 1, lambda: x.Neg(name="neg", metadata={"path": "secret"}), x.Abs)
    g.output("y", Twice(y), metadata={"origin": "secret"})
    return g.build(doc="secret").with_metadata(labels="cat dog").infer_types()


def test_notes_go_at_every_depth_and_what_programs_read_stays(export):
    bare = export.without_metadata()
    assert b"secret" not in bare.to_bytes() and not bare.proto.graph.value_info
    assert (bare.metadata, bare.inputs, bare.outputs) == (
        export.metadata,
        export.inputs,
        export.outputs,
    )
    assert bare.run({"x": [1, 2]})["y"].tolist() == [-2, -4]


def test_the_type_after_an_unknown_operator_stays():
    model = mk.parse("""<ir_version: 10, opset_import: ["" : 21, "my" : 1]>
        g (float[2] x) => (float[2] y) <float[2] a, float[2] b> {
          a = my.Op(x)  b = Neg(a)  y = Abs(b)
        }""")
    assert [value.name for value in model.without_metadata().proto.graph.value_info] == ["a"]


def test_the_command_strips(export, tmp_path):
    export.save(source := tmp_path / "a.onnx")
    with pytest.raises(SystemExit, match="0"):
        cli.main(["convert", str(source), str(tmp_path / "b.onnx"), "--strip"])
    assert (tmp_path / "b.onnx").read_bytes() == export.without_metadata().to_bytes()
