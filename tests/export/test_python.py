import ast
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import modelkit as mk
from tests.builder.test_control import PROGRAMS
from tests.builder.test_editing import FEEDS, NET
from tests.builder.test_fields import model_with_every_field
from tests.builder.test_functions import Twice
from tests.builder.test_node_cases import failures
from tests.support.engine import OUTDATED_CASES, assert_same, floats, run_onnxruntime, sample
from tests.support.generated import generate, seeds
from tests.support.models import at_opset
from tests.support.rebuilt import losses, rebuilt


def assert_same_results(a, b, feeds):
    assert (a.inputs, list(a.outputs), a.metadata) == (b.inputs, list(b.outputs), b.metadata)
    assert_same(list(b.run(feeds).values()), list(a.run(feeds).values()), rtol=0, atol=0)


def test_every_node_case():
    def check(proto, feeds):
        model = mk.Model(proto)
        again = rebuilt(mk.to_python(model))
        if losses(model, again):  # Only a case that onnx itself refuses may change, to suit it.
            onnx.checker.check_model(again.proto, full_check=True)
            with pytest.raises(onnx.shape_inference.InferenceError):
                onnx.checker.check_model(proto, full_check=True)
        if {"Bernoulli", "RandomUniformLike"} & {node.op_type for node in proto.graph.node}:
            assert again.outputs == model.outputs
        else:
            assert_same_results(model, again, feeds)

    assert failures(check, OUTDATED_CASES) == {}


def test_the_source_reads_as_a_person_would_write_it():
    model = mk.trace(lambda x: (x * 0.1).Softmax(axis=0), mk.float32["N", 2], name="tiny")
    assert mk.to_python(model).splitlines()[6:] == [
        "def build():",
        '    g = mk.Graph("tiny", opset=21)',
        '    x = g.input("x", mk.float32["N", 2])',
        '    const_0 = g.initializer("const_0", np.array(0.1, mk.float32))',
        "",
        "    mul_0 = op.Mul(x, const_0)",
        "    output = op.Softmax(mul_0, axis=0)",
        "",
        '    g.output("output", output, mk.float32["N", 2])',
        "    return g.build()",
    ]


@pytest.mark.parametrize("program", [*PROGRAMS, lambda x: Twice(x, x, slope=0.5, axes=[1])])
def test_subgraphs_and_functions(program):
    model = mk.trace(program, mk.float32["N", 2])
    again = rebuilt(mk.to_python(model))
    assert len(again.proto.functions) == len(model.proto.functions)
    assert_same_results(model, again, {"x": sample((3, 2))})


def test_defaults_and_metadata():
    assert_same_results(mk.parse(NET), rebuilt(mk.to_python(mk.parse(NET))), FEEDS)


def test_large_weights_go_to_a_file_beside_the_source(tmp_path):
    weights = sample((40, 40))
    low = weights.astype(mk.bfloat16.dtype)
    model = mk.trace(lambda x: (x @ weights).astype(low.dtype) @ low, mk.float32[1, 40])
    source = mk.to_python(model, weights=tmp_path / "w.npz")
    (tmp_path / "net.py").write_text(source)
    assert len(source) < 1000
    for again in (runpy.run_path(tmp_path / "net.py")["build"](), rebuilt(mk.to_python(model))):
        assert_same_results(model, again, {"x": sample((1, 40))})


@pytest.mark.parametrize(
    "name", ['"); print("code', "'''\nprint(1)\n", "lambda", "g", "é\\", "types"]
)
def test_names_and_strings_stay_data(name):
    node = mk.node(name, [name], ["y"], domain=name, a=mk.attribute(name, name))
    infos = [[mk.value_info(value, mk.float32[name])] for value in (name, "y")]
    graph = helper.make_graph([node], name, *infos, doc_string=name)
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid(name, 3)], doc_string=name)
    source = mk.to_python(proto)
    assert "print" not in {n.id for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Name)}
    assert rebuilt(source).proto.graph == graph


def test_odd_floats_keep_their_bits():
    values = np.array([0x7FC12345, 0xFFC00000, 0x80000000, 0x7F800000, 1], np.uint32).view(
        np.float32
    )
    model = mk.trace(lambda x: (x.graph.constant(values), x.graph.constant(values[2:])), floats(1))
    results = rebuilt(mk.to_python(model)).run({"x": floats(1)}).values()
    assert [result.tobytes() for result in results] == [values.tobytes(), values[2:].tobytes()]


@pytest.mark.parametrize("source", ["inline_weights.py.txt", "filed_weights.py.txt"])
def test_source_that_an_earlier_release_wrote_still_builds_its_model(source):
    stored = Path(__file__).with_name("stored")
    feeds = {"x": sample((3, 2)), "flag": np.array(True), "rows": [sample((2,))]}
    model = runpy.run_path(stored / source)["build"]()
    assert_same_results(mk.load(stored / "sample.onnxtxt"), model, feeds)


def through_python(model):
    return rebuilt(mk.to_python(model))


@pytest.mark.parametrize(
    ("outer", "call", "slope"),
    [("b", "", 0.5), ("b", "<b = 0.25>", 0.25), ("b: float = 0.75", "", 0.75)],
)
def test_an_attribute_passed_on_unset_leaves_the_default(outer, call, slope):
    model = at_opset(
        21,
        f"""g (float[1] x) => (float[1] y) {{ y = my.Outer{call}(x) }}
        <domain: "my", opset_import: ["" : 21]>
        Inner <a: float = 0.5> (p) => (q) {{ q = LeakyRelu <alpha: float = @a> (p) }}
        <domain: "my", opset_import: ["" : 21, "my" : 1]>
        Outer <{outer}> (p) => (q) {{ q = my.Inner <a: float = @b> (p) }}""",
    )
    assert through_python(model).run({"x": floats(-1)})["y"] == -slope


def test_attributes_keep_their_names():
    model = at_opset(
        21,
        """g (float[1] x) => (float[1] y) { leakRate = my.A(x) y = my.B(leakRate) }"""
        + "".join(
            f"""<domain: "my", opset_import: ["" : 21]> {name} <leakRate: float = 0.5> (p) => (q)
            {{ q = Elu <alpha: float = @leakRate> (p) }}"""
            for name in "AB"
        ),
    )
    functions = through_python(model).proto.functions
    assert [function.attribute_proto[0].name for function in functions] == ["leakRate"] * 2


def test_a_function_of_another_opset_keeps_its_meaning():
    model = at_opset(
        13,
        """g (float[1,2,2] x) => (float[1,2,2] y) { y = my.Normalise(x) }
        <domain: "my", opset_import: ["" : 11]>
        Normalise (p) => (q) { q = Softmax <axis = 1> (p) }""",
    )
    assert_same_results(model, through_python(model), {"x": sample((1, 2, 2))})


def test_a_domain_that_only_a_function_imports_keeps_its_version():
    model = at_opset(
        21,
        """g (float[1] x) => (float[1] y) { y = my.F(x) }
        <domain: "my", opset_import: ["other" : 3]> F (p) => (q) { q = other.Op(p) }""",
    )
    assert through_python(model).opsets["other"] == 3


def test_a_rank_that_only_a_body_declares_is_kept():
    """onnxruntime needs it."""
    model = mk.parse("""g (float[2,3] x, float s) => (float[2,?,?] y) <int64 last = {-1}> {
        mixed = SequenceConstruct(s, x)
        y = Scan(x) <num_scan_inputs = 1, body = step (float[3] row) => (float[?,?] item) {
            item = SequenceAt(mixed, last)
        }>
    }""")
    feeds = {"x": sample((2, 3)), "s": sample(())}
    assert run_onnxruntime(through_python(model).proto, feeds)[0].shape == (2, 2, 3)


def test_declarations_are_written_where_they_add_to_inference():
    model = at_opset(
        21,
        """g (float[12] x, int64[?] s) => (float[?,?] y) <float[R,4] rows, float[12] minus> {
            minus = Neg(x)
            rows = Reshape(minus, s)
            hidden = my.Custom(rows)
            y = Scan(hidden) <num_scan_inputs = 1, body = b (float[4] r) => (o) { o = Neg(r) }>
        }""",
    )
    source = mk.to_python(model)
    typed = [line.strip() for line in source.splitlines() if ".typed(" in line]
    assert typed == ['rows.typed(mk.float32["R", 4])']
    text = rebuilt(source).to_text()
    assert "float[R,4] " in text and "b (float[4] " in text


def test_an_output_listed_twice_is_refused():
    with pytest.raises(mk.BuildError, match="output 'y' more than once"):
        mk.to_python(mk.parse("g (float[1] x) => (float[1] y, float[1] y) { y = Neg(x) }"))


def test_what_a_loop_passes_in_overrides_the_default_in_its_body():
    model = mk.parse("""g (float[1] x, int64 n) => (float[1] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[1] s) => (bool d, float[1] t)
            <float[1] s = {5}> { d = Identity(c) t = Add(s, s) }>
    }""")
    assert through_python(model).run({"x": floats(1), "n": 2})["y"] == 4


def test_what_onnxruntime_writes_into_the_default_domain_is_rebuilt():
    model = at_opset(14, "g (float[N,4] x) => (float[N,4] y) { y = LayerNormalization(x, x) }")
    feeds = {"x": sample((2, 4))}
    assert_same(through_python(model).run(feeds)["y"], model.run(feeds)["y"])


@pytest.mark.parametrize("seed", seeds(30))
def test_a_generated_model_comes_back(seed):
    proto = generate(seed, feeds=0).proto
    assert losses(proto, through_python(proto)) == []


def test_all_that_the_builder_can_say_comes_back():
    model = model_with_every_field()
    assert losses(model, through_python(model)) == []


AWKWARD = {
    "unused": "g (float x) => (float y) { y = Neg(x) } FUNCTION F (p) => (q) { q = Abs(p) }",
    "an attribute left unset": """g (float x) => (float y) { t = my.F(x) y = my.F <a = 0.5> (t) }
        FUNCTION F <a> (p) => (q) { q = Elu <alpha: float = @a> (p) }""",
    "an attribute called name": """g (float x) => (float y) { [n] y = my.F <name = 0.5> (x) }
        FUNCTION F <name> (p) => (q) { q = Elu <alpha: float = @name> (p) }""",
    "no input": """g () => (float y) { y = my.F <v = float {1}> () }
        FUNCTION F <v> () => (q) { q = Constant <value: tensor = @v> () }""",
    "an input left out": """g (float x) => (float y) { y = my.F(x, "", x) }
        FUNCTION F (p, low, high) => (q) { q = Clip(p, low, high) }""",
    "a result that is captured": """g (float x, bool c) => (float y) { t = Neg(x)
        y = If(c) <then_branch = a () => (float u) { u = Abs(t) },
                   else_branch = b () => (float w) <float w = {1}> {}> }""",
    "weights in bodies": """g (bool c) => (float y) {
        y = If(c) <then_branch = a () => (float u) <float w = {1}> { u = Abs(w) },
                   else_branch = b () => (float u) <float w = {2}> { u = Abs(w) }> }""",
    "a vector counter": """g (int64 n, bool c) => (int64[?,1] y) { y = Loop(n, c) <body =
        b (int64[1] i, bool c1) => (bool c2, int64[1] o) {
            c2 = Identity(c1) o = Identity(i) }> }""",
    "a low IR version": """<ir_version: 10, opset_import: ["" : 23]>
        g (float x) => (float y) { y = Neg(x) }""",
    "what nothing needs": "g (float x) => (float y) <float w = {1}> { t = Abs(x) y = Neg(x) }",
}


@pytest.mark.parametrize("name", AWKWARD)
def test_what_tracing_would_change_comes_back(name):
    header = '<domain: "my", opset_import: ["" : 21]>'
    model = mk.parse(AWKWARD[name].replace("FUNCTION", header))
    assert losses(model, through_python(model)) == []


def test_what_the_builder_lacks_is_refused():
    proto = mk.parse("g (float x) => (float y) { y = Neg(x) }").proto
    proto.configuration.add(name="pair", num_devices=2)
    with pytest.raises(mk.BuildError, match="device configurations"):
        mk.to_python(proto)


def test_a_long_name_is_cut_to_its_last_words():
    model = mk.parse("g (float x) => (float y) { y = Neg(x) }").rename({"x": "ab_" * 9999 + "z"})
    assert f"    {'ab_' * 13}z = g.input(" in mk.to_python(model)


@pytest.mark.download
def test_minilm(minilm_path, tmp_path):
    model = mk.load(minilm_path)
    (tmp_path / "minilm.py").write_text(mk.to_python(model, weights=tmp_path / "minilm.npz"))
    ids = np.array([[101, 7592, 2088, 102]])
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    assert_same_results(model, runpy.run_path(tmp_path / "minilm.py")["build"](), feeds)
