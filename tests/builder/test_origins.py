"""A failure leads back to the line that made the node. Such lines here end with a label."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest

import modelkit as mk
from modelkit import op

TABLE = np.ones((4, 2), np.float32)
BAD = {"ids": np.array([9])}
TEXT = """g (int64[S] ids) => (float[S,1] y) <float[2,1] table = {1, 2}> {
  rows = Gather(table, ids)  # text
  y = Neg(rows)
}"""


def look_up(ids):
    rows = op.Gather(TABLE, ids)  # gather
    return np.tanh(rows * 2)  # after


@mk.function
def Embed(ids):
    return look_up(ids)


def in_function(ids):
    return Embed(ids)  # call


def in_branch(ids):
    return mk.cond(ids.sum() > 0, lambda: in_function(ids), lambda: look_up(ids * 0))  # cond


@mk.script
def in_script(ids):
    total = np.zeros(2, np.float32)
    for _ in range(ids.sum()):  # for
        total = total + look_up(ids).sum(0)
    return total


def traced(function=look_up, **options):
    return mk.trace(function, mk.int64["S"], **options)


def labels(message):
    return re.findall(r"^ +(?:at|from) .*  # (\w+)$", str(message), re.MULTILINE)


def failure(model):
    with pytest.raises(mk.RunError) as caught:
        model.run(BAD)
    return str(caught.value)


def edited(model):
    g = mk.Graph.from_model(model)
    for node in g.nodes("Gather", nested=True):
        node.outputs[0].named("renamed")
    return g.build()


CHANGES = {
    "none": lambda m: m,
    "copy": mk.Model,
    "deepcopy": copy.deepcopy,
    "rename": lambda m: m.rename({n.output[0]: f"v{i}" for i, n in enumerate(m.proto.graph.node)}),
    "opset": lambda m: m.with_opset(17),
    "several": lambda m: m.with_dims(S=1).infer_types().sort_nodes().with_metadata(a="b"),
    "extract": lambda m: m.extract("ids", list(m.outputs)),
    "reopen": lambda m: mk.Graph.from_model(m).build(),
    "inline": lambda m: traced(lambda ids: mk.inline(m, ids), opset=19),
    "simplify": mk.simplify,
}


def test_a_run_error_gives_the_file_the_number_and_the_text():
    number = look_up.__code__.co_firstlineno + 1
    line = f"\n  at {__file__}:{number}: rows = op.Gather(TABLE, ids)  # gather"
    assert failure(traced()).endswith(line)


@pytest.mark.parametrize("change", CHANGES)
def test_lines_outlast_changes(change):
    assert labels(failure(CHANGES[change](traced()))) == ["gather"]
    assert labels(failure(CHANGES[change](traced(in_script)))) == ["gather", "for"]
    assert labels(failure(CHANGES[change](traced(in_branch)))) == ["gather", "call", "cond"]
    assert "at <text>:2: rows = Gather(" in failure(CHANGES[change](mk.parse(TEXT)))


def test_an_inlined_function_keeps_its_lines_and_gains_nothing():
    model = traced(in_branch)
    assert labels(failure(model.inline_functions())) == ["gather", "cond"]
    assert model.inline_functions().proto == mk.Model(model.proto).inline_functions().proto


def test_an_edit_gives_its_line_to_new_nodes_only():
    assert labels(failure(edited(traced()))) == ["gather"]
    g = mk.Graph.from_model(mk.parse(TEXT).proto)
    g.output("z", g.value("y").Gather(g.value("ids") + 7))  # edit
    assert labels(failure(g.build())) == []
    with pytest.raises(mk.RunError, match="# edit"):
        g.build().run({"ids": [0]})


def test_nodes_that_stand_for_another_take_its_line():
    model = mk.trace(lambda x: x.Gelu(), mk.float32[2])  # gelu
    rule = mk.Rule(lambda x: x.Gelu(), lambda x: x * (x * 1.702).Sigmoid(), exact=False)
    for changed in (model.with_opset(13), mk.rewrite(model, [rule])):
        nodes = mk.Graph.from_model(changed).build(debug=True).proto.graph.node
        assert len(nodes) > 1 and all(node.doc_string.endswith("# gelu") for node in nodes)


def test_another_precision_or_batch_keeps_lines():
    assert labels(failure(mk.with_precision(traced(in_branch), mk.float16))) == ["gather", "cond"]
    model = mk.with_batch(mk.trace(look_up, mk.int64[1]), "N")
    assert labels(failure(model)) == ["gather"]


def test_bodies_of_text_may_share_names():
    text = """g (int64[S] ids, bool c = {0}) => (y) <float[1] table = {1}> {
      y = If(c) <then_branch = a () => (float[S] t) {
        t = Gather(table, ids)  # then
      }, else_branch = b () => (float[S] t) {
        t = Gather(table, ids)  # else
      }>
    }"""
    assert labels(failure(mk.parse(text))) == ["else"]


def test_a_file_of_text_is_named(tmp_path):
    path = tmp_path / "g.onnxtxt"
    path.write_text(TEXT.replace("Neg", "Ngt"))
    assert f"at {path}:3: y = Ngt(rows)" in failure(mk.load(path))
    with pytest.raises(mk.CheckError, match=r"g\.onnxtxt:3: y = Ngt\(rows\)"):
        mk.load(path).with_metadata(a="b").check()


def test_a_long_line_of_text_is_shown_from_its_node():
    long = TEXT.replace("  # text", "").replace("\n", " " * 200)
    assert failure(mk.parse(long)).endswith(" ...")
    assert "rows = Gather" in failure(mk.parse(long)).splitlines()[-1]


def test_an_operator_without_a_kernel_is_found():
    model = traced(lambda ids: op.custom("Odd", ids, domain="my", types=ids.type))  # custom
    assert labels(failure(model)) == ["custom"]


@pytest.mark.parametrize("function", [look_up, in_function, in_branch, in_script])
def test_a_failure_of_onnxruntime_leads_back(function):
    with pytest.raises(mk.VerificationError, match="onnxruntime cannot run") as caught:
        mk.verify(traced(function), against=lambda ids: ids, on="onnxruntime", inputs=BAD)
    assert labels(caught.value)[0] == "gather"


def test_a_node_that_onnxruntime_has_optimized_leads_back():
    def layer(x):
        y = x.Conv(np.ones((16, 16, 3, 3), np.float32))  # conv
        return y.Relu()

    model, feeds = mk.trace(layer, mk.float32[1, 16, "H", "W"]), {"x": np.ones((1, 16, 1, 1), "f")}
    with pytest.raises(mk.VerificationError, match="cannot run") as caught:
        mk.verify(model, against=layer, on="onnxruntime", inputs=feeds)
    assert labels(caught.value) == ["conv"]


def test_a_model_that_onnxruntime_does_not_load_leads_back():
    model = mk.trace(lambda x: x.Abs().Relu(), mk.bfloat16[2])  # unloadable
    with pytest.raises(mk.VerificationError, match="cannot load") as caught:
        mk.verify(model)
    assert labels(caught.value) == ["unloadable"]


def test_a_report_gives_lines():
    model, good = traced(), {"ids": [1]}
    other = traced(lambda ids: np.sin(op.Gather(TABLE, ids) * 2))
    for peer in (other, lambda ids: TABLE[ids]):
        with pytest.raises(mk.VerificationError) as caught:
            mk.verify(model, against=peer, inputs=good)
        assert labels(caught.value) == ["after"]
    with pytest.raises(mk.VerificationError) as caught:
        mk.verify(model, inputs=BAD)
    assert labels(caught.value) == ["gather"]


def test_two_traces_that_differ_lead_back():
    gains = iter([2.0, 3.0])

    def noisy(x):
        return x * next(gains)  # draw

    with pytest.raises(mk.VerificationError, match="A constant differs") as caught:
        mk.verify_trace(noisy, (np.ones(3, np.float32),))
    assert labels(caught.value) == ["draw"]


def test_no_path_enters_a_model():
    assert b"test_origins" not in traced(in_branch).to_bytes()
    data = traced(in_branch, debug=True).to_bytes()
    assert b"test_origins.py" in data and Path(__file__).parent.name.encode() not in data


def test_debug_leads_back_from_the_bytes():
    model = mk.Model.from_bytes(traced(in_branch, debug=True).to_bytes())
    assert labels(failure(model)) == ["gather", "call", "cond"]
    assert mk.Graph.from_model(model).build(debug=True).proto == model.proto
    assert traced(debug=True, opset=13).ir_version == traced(opset=13).ir_version


def test_debug_names_a_node_for_other_runtimes():
    onnxruntime = pytest.importorskip("onnxruntime")
    g = mk.Graph("g")
    with g.scope("embed"):
        rows = look_up(g.input("ids", mk.int64["S"]))
    session = onnxruntime.InferenceSession(g.output("y", rows).build(debug=True).to_bytes())
    with pytest.raises(Exception, match=r"embed/Gather_0@test_origins\.py:\d+"):
        session.run(None, BAD)


def test_debug_keeps_names_and_notes():
    proto = mk.parse(TEXT).proto
    proto.graph.node[0].name, proto.graph.node[0].doc_string = "own", "A note."
    model = traced(lambda ids: mk.inline(proto, ids), debug=True)  # inline
    assert model.proto.graph.node[0].name == "g/own"
    assert re.fullmatch(r"A note\.\nat .* # inline", model.proto.graph.node[0].doc_string)
