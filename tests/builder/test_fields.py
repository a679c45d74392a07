"""The builder can set every field of onnx.proto, but for those that the manual lists."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import modelkit as mk
from modelkit import op
from tests.support.engine import floats
from tests.support.same_model import is_repeated

NOTES = {"doc": "What it is.", "metadata": {"key": "value"}}


def model_with_every_field():
    g = mk.Graph("g", opset={"": 21, "my": 2, "unused": 1}, **NOTES)
    denoted = mk.float32["N", 2].proto
    denoted.denotation, denoted.tensor_type.shape.dim[0].denotation = "TENSOR", "DATA_BATCH"
    x = g.input("x", denoted, **NOTES)
    others = ["seq(float)", "optional(float)", "map(int64, float)", "sparse_tensor(float[2])"]
    others = [g.input(f"x{i}", type) for i, type in enumerate([*others, "opaque(my, Thing)"])]
    scale = g.initializer("scale", floats(2), **NOTES)
    kinds = [mk.float32, mk.int32, mk.int64, mk.float64, mk.uint64]
    typed = [g.initializer(f"{kind}", mk.tensor([1], kind, raw=False)) for kind in kinds]
    sparse = mk.sparse_tensor(floats(0, 1))
    g.keep(*typed, g.initializer("words", ["a"]))

    @mk.function(domain="my", **NOTES)
    def Leak(x, *, alpha, beta: float = 0.5):
        return x.HardSigmoid(alpha=alpha, beta=beta)

    proto = mk.text.parse_function("""<domain: "my", overload: "v2", opset_import: ["" : 21]>
        Twice (p) => (q) <float[N,2] t> { t = Neg(p) q = Sub(p, t) }""")
    y = op.Mul(mk.function(proto)(Leak(x, alpha=0.1, name="leak")), scale, name="mul", **NOTES)
    body = mk.text.parse_graph("b () => (float z) { z = Constant <value = float {1}> () }")
    singles = {
        "f": 0.5,
        "i": 1,
        "s": "a",
        "t": floats(1),
        "g": body,
        "tp": mk.float32,
        "st": sparse,
    }
    attributes = singles | {f"{key}s": [value] for key, value in singles.items()}
    attributes["noted"] = mk.attribute("noted", 1, doc="An attribute.")
    inputs = y.typed(denoted).named("inner", **NOTES), g.initializer("sparse", sparse), *others
    y = op.custom("Any", *inputs, domain="my", types=x.type, **attributes)
    branch = mk.subgraph(lambda: y.Neg().named("minus", **NOTES), "branch", **NOTES)
    z = op.If(g.input("c", mk.bool_), then_branch=branch, else_branch=y.Abs)
    g.annotate(x, SCALE_TENSOR=scale).output("z", z, **NOTES)
    header = {"producer": "p", "producer_version": "1", "domain": "org.example", "model_version": 3}
    return g.build(**header, **NOTES)


def set_fields(message):
    for field, value in message.ListFields():
        yield field.full_name
        for item in (value if is_repeated(field) else [value]) if field.message_type else ():
            yield from set_fields(item)


def all_fields(descriptor, excused, seen):
    if descriptor.full_name not in seen:
        seen.add(descriptor.full_name)
        for field in descriptor.fields:
            if field.full_name not in excused:
                yield field.full_name
                if field.message_type:
                    yield from all_fields(field.message_type, excused, seen)


def test_every_field_can_be_set(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    table = manual.partition("### What the builder cannot set")[2].partition("\n#")[0]
    excused = {f"onnx.{name}" for name in re.findall(r"`(\w+Proto\.\w+)`", table)}
    mk.trace(lambda x: x + np.ones(999, np.float32), mk.float32).save(
        tmp_path / "m.onnx", external_data=True
    )
    protos = (
        model_with_every_field().proto,
        onnx.load(tmp_path / "m.onnx", load_external_data=False),
    )
    found = {name for proto in protos for name in set_fields(proto)}
    assert set(all_fields(onnx.ModelProto.DESCRIPTOR, excused, set())) == found
    assert 0 < len(excused) <= 4


def test_notes_reach_their_parts():
    graph = model_with_every_field().proto.graph
    mul, branch = graph.node[2], graph.node[-1].attribute[0].g
    parts = [graph, graph.input[0], graph.output[0], graph.initializer[0], graph.value_info[0]]
    for part in (*parts, mul, branch, branch.output[0]):
        assert (part.doc_string, part.metadata_props[0].value) == ("What it is.", "value")
    assert [graph.node[0].name, mul.name, branch.name] == ["leak", "mul", "branch"]


def test_notes_are_not_lost_on_the_way():
    inner = mk.function(lambda a: a.Relu().named("q", doc="Inner.").Neg())
    proto = mk.trace(lambda x: inner(x) + op.Constant(value=floats(1), name="c"), floats(1)).proto
    assert (
        proto.functions[0].value_info[0].doc_string == "Inner." and proto.graph.node[1].name == "c"
    )
    g = mk.Graph("g")
    x = g.input("x", mk.float32)
    g.annotate(x, SCALE_TENSOR=x).annotate(x, ZERO_POINT_TENSOR=x)
    graph = g.output("y", x.Relu().named("y", **NOTES), x.type, doc="Other.").build().proto.graph
    assert len(graph.quantization_annotation[0].quant_parameter_tensor_names) == 2
    assert (graph.output[0].doc_string, len(graph.output[0].metadata_props)) == ("Other.", 1)


def test_any_node_can_be_described_later_and_data_ignores_notes():
    g = mk.Graph("g")
    y = np.exp(g.input("x", mk.float32))
    y.producer.doc, y.producer.metadata = "Later.", {"a": "b"}
    assert (y.producer.doc, y.producer.metadata) == ("Later.", {"a": "b"})
    assert g.output("y", y).build().proto.graph.node[0].doc_string == "Later."
    assert op.Neg(floats(1), name="n", **NOTES) == -1


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda g, x: x.Neg(name="taken"), "another Relu node"),
        (lambda g, x: op.custom("A", x, domain="my", types=x.type, name="taken"), "another Relu"),
        (
            lambda g, x: op.Loop(
                1,
                True,
                x,
                body=mk.subgraph(lambda i, c, s: (c, s), "b", inputs=[None, None, "int8"]),
            ),
            "declared int8",
        ),
        (lambda g, x: x.Neg(doc=1), "doc is a string"),
        (lambda g, x: x.Neg(metadata={"a": 1}), "metadata holds strings"),
        (lambda g, x: g.input("i", mk.float32, metadata="a"), "dict of strings"),
        (lambda g, x: g.initializer("w", 1, doc=b"a"), "doc is a string"),
        (lambda g, x: g.output("z", x.producer or x, doc=1), "doc is a string"),
        (lambda g, x: g.build(model_version="1"), "is an int"),
        (lambda g, x: g.build(model_version=2**63), "int64"),
    ],
)
def test_a_wrong_note_is_refused_and_changes_nothing(call, words):
    g = mk.Graph("g")
    x = g.input("x", mk.float32)
    before = g.output("y", x.Relu(name="taken")).build().to_bytes()
    with pytest.raises(mk.BuildError, match=words):
        call(g, x)
    assert (g.build().to_bytes(), len(g.nodes())) == (before, 1)


def test_a_new_producer_drops_the_version_of_the_old():
    first = mk.Graph("g").output("y", 1).build(producer="a", producer_version="2")
    g = mk.Graph.from_model(first)
    assert [g.build(producer=name).proto.producer_version for name in "ab"] == ["2", ""]


def test_ir_version_3_lists_its_weights():
    g = mk.Graph("g", opset=7)
    model = g.output("y", g.input("x", mk.float32[2]) + floats(1, 2)).build(ir_version=3)
    onnx.checker.check_model(model.proto, full_check=True)
    assert list(model.inputs) == ["x"] and model.run({"x": [1, 1]})["y"].tolist() == [2, 3]
    g.input("k", mk.float32, default=1)
    with pytest.raises(mk.BuildError, match="default of k"):
        g.build(ir_version=3)


def test_outputs_are_chosen_by_name():
    x, weights = np.ones((2, 1, 1), np.float32), np.ones((1, 1, 1), np.float32)

    def last(x):
        return op.RNN(x, weights, weights, hidden_size=1, outputs=["Y_h"])

    model = mk.trace(last, x)
    assert model.proto.graph.node[0].output == ["", "output"]
    assert model.run({"x": x})["output"] == last(x)


def test_a_graph_under_way_shows_as_a_picture(monkeypatch):
    g = mk.Graph("<b>")
    g.input("x", mk.float32).Tanh()
    [picture] = g._repr_mimebundle_().values()
    assert "Tanh" in picture and "<b>" not in picture
    monkeypatch.setenv("PATH", "")
    assert "Tanh" in g._repr_mimebundle_()["text/vnd.mermaid"]


def test_a_node_proto_can_be_inferred():
    node = mk.node("Split", ["x"], ["a", "b"], num_outputs=2)
    assert mk.infer_node(node, ["float[4]"]) == [mk.float32[2]] * 2
