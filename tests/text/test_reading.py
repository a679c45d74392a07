"""Upstream's quirks, text as people type it, and sources that supply versions and places."""

import onnx.parser
import pytest

from modelkit.errors import ParseError, Problem
from modelkit.protos.tensors import to_array
from modelkit.protos.versions import opsets_of
from modelkit.text import parse_graph, parse_model, parse_node, to_text
from modelkit.text.parser import Source


@pytest.mark.parametrize(
    "node",
    [
        "y = Op(x,)",
        "y = Op(,)",
        "y = Op(x,,)",
        ", y, = Op(,x)",
        "= Op()",
        "y = If(c) <then_branch = yes => (r) {}>",
        "[] y = a.b.Op:v(x)",
        r'y = Op <a = "\n\\\""> (x)',
        "y = Op <a: int = [1, 2], b: floats = [], c = [2.5, 1], d: floats = [-0.0]> (x)",
        "y = Op <a = 5., b = 010, c = INF, d = -Infinity, e = NaN, f = 1E3> (x)",
        "y = Op <a = float, b = float[], c = float[2] w = {1, 2}, d: ints = @e, f = @g> (x)",
        "y = Op <a = float16 {15360}, b = int4[2] {33}, c = complex128 {1, 2}> (x)",
        "y = Op <a = true () => () {}, b = list => () {}, c = float unpacked {1}> (x)",
        "y = Op #@todo\n(x) # comment\n <a = 1>",
    ],
)
def test_quirk_is_read_as_upstream_reads_it(node):
    text = f"g (float w = {{1}}, untyped) => () <float v = {{2}}> {{\n{node}\n}}"
    assert (
        parse_graph(text).SerializeToString() == onnx.parser.parse_graph(text).SerializeToString()
    )


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("\ufeffy = Op(x)", "y = Op(x)"),
        ("# a\r\ny = Op(x)\r\n", "y = Op(x)"),
        ("\ty\t=\tOp(x)", "y = Op(x)"),
        (
            "y = Op(x) <a = [1, 2,], b = int8[2,] {1, 2,},>",
            "y = Op(x) <a = [1, 2], b = int8[2] {1, 2}>",
        ),
        ("y = Op(x) <a = g (b,) => (c,) <d,> {}>", "y = Op(x) <a = g (b) => (c) <d> {}>"),
        ("y = Op(x) <a = [1, 2.5]>", "y = Op(x) <a = [1.0, 2.5]>"),
        (
            "y = Op(x) <a = .5, b = float[2] {.5, -.5}>",
            "y = Op(x) <a = 0.5, b = float[2] {0.5, -0.5}>",
        ),
        ("y = Op(x) <a = +1, b = +inf, c = int8 {+1}>", "y = Op(x) <a = 1, b = inf, c = int8 {1}>"),
        (
            "y = Op(x) <a = true, b = bool[2] {true, false}>",
            "y = Op(x) <a = 1, b = bool[2] {1, 0}>",
        ),
        ("y = Op(x) <a = float[2] {1, # one }\n 2}>", "y = Op(x) <a = float[2] {1, 2}>"),
    ],
)
def test_text_as_people_type_it(typed, plain):
    assert parse_node(typed) == onnx.parser.parse_node(plain)


def test_an_integer_is_a_float_where_the_kind_says_so():
    assert to_text(parse_node("= Op() <a: float = -0, b: floats = [1]>")).endswith(
        "<a = -0.0, b = [1.0]>"
    )


def test_a_byte_order_mark_crlf_and_tabs_do_not_move_an_error():
    for text, place in [("\ufeffg $", "1:3"), ("\ufeffg () => () {\r\n\ty = $\r\n}\r\n", "2:6")]:
        with pytest.raises(ParseError, match=f"^m.onnxtxt:{place}: "):
            Source(text, "m.onnxtxt").model()


def test_small_floats_are_values_when_decimal_and_bit_patterns_when_integer():
    node = parse_node("= Op() <a = float16[2] {1.5, 2.0}, b = float16 {15360}, c = int4[2] {33}>")
    assert [to_array(a.t).tolist() for a in node.attribute] == [[1.5, 2.0], 1.0, [1, 2]]


def test_only_a_source_supplies_versions():
    text = """g (float x) => (y) <float c = {1}> {
      a = ai.onnx.ml.TreeEnsembleRegressor(x)
      y = If(a) <then_branch = t () => (b) { b = my.F(a) }>
    }
    <domain: "my"> F (a) => (b) { b = other.G(a) }"""
    bare, model = parse_model(text), Source(text).model()
    assert (bare.ir_version, len(bare.opset_import), model.ir_version) == (0, 0, 10)
    # Version 5 of ai.onnx.ml deprecates this operator.
    assert opsets_of(model.opset_import) == {"": 21, "ai.onnx.ml": 4, "my": 1, "other": 1}
    assert opsets_of(model.functions[0].opset_import) == {"": 21, "other": 1}
    assert Source(to_text(bare)).model().opset_import == []


def test_a_source_supplies_only_what_the_header_lacks():
    assert Source('<opset_import: ["" : 13]> g () => () {}').model().ir_version == 7
    model = Source("<ir_version: 11> g () => () {}").model()
    assert (model.ir_version, opsets_of(model.opset_import)) == (11, {"": 21})


LOCATED = """<ir_version: 10, opset_import: ["" : 21]>
g (float x) => (float y) <float w = {1}> {
  t = Add(x, w)
  y = If(t) <a = 1, then_branch = b () => (r) {
    #@ doc_string: "d"
    r = Neg(t)
  }>
}
<domain: "d"> F (a) => (b) { b = Neg(a) }
"""


@pytest.mark.parametrize(
    ("path", "line", "column"),
    [
        ((), 1, 1),
        (("ir_version",), 1, 2),
        (("opset_import", 0), 1, 33),
        (("graph", "input", 0, "type"), 2, 4),
        (("graph", "output", 0), 2, 17),
        (("graph", "initializer", 0), 2, 27),
        (("graph", "node", 0), 3, 3),
        (("graph", "node", 0, "op_type"), 3, 7),
        (("graph", "node", 0, "input", 1), 3, 14),
        (("graph", "node", 0, "input", 7), 3, 3),
        (("graph", "node", 1, "attribute", 1), 4, 21),
        (("graph", "node", 1, "attribute", 1, "g", "node", 0), 6, 5),
        (("functions", 0, "node", 0), 9, 30),
    ],
)
def test_a_problem_is_located_at_the_nearest_thing_on_its_path(path, line, column):
    problem = Source(LOCATED, "m.onnxtxt").locate(Problem("wrong", path))
    shown = LOCATED.split("\n")[line - 1]
    assert (problem.message, problem.path) == (
        f"m.onnxtxt:{line}:{column}: wrong\n  {shown}\n {' ' * column}^",
        path,
    )


def test_a_long_chain_meets_no_recursion_limit():
    text = "g (v0) => () {\n" + "".join(f"  v{i + 1} = Neg(v{i})\n" for i in range(100_000)) + "}"
    assert to_text(parse_graph(text)) == text
