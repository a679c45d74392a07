"""Text that is refused: what the message says, and where it points. `|` marks the place."""

import pickle
import tracemalloc

import onnx
import pytest
from onnx import helper

from modelkit.errors import ModelkitError, ParseError
from modelkit.text import parse_function, parse_graph, parse_model, parse_node, parse_type, to_text
from tests.support.text import assert_comes_back


def assert_refused(parse, marked, message):
    before, _, after = marked.partition("|")
    with pytest.raises(ParseError) as caught:
        parse(before + after)
    line, column = before.count("\n") + 1, len(before.rpartition("\n")[2]) + 1
    assert message in str(caught.value)
    assert (caught.value.line, caught.value.column) == (line, column)
    assert str(caught.value).startswith(f"<text>:{line}:{column}: ")


MANY = "1, " * 200


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("|flaot[2] x", "unknown type 'flaot'; did you mean float?"),
        ("|float64 x", "did you mean double?"),
        ("seq(|flot) x", "did you mean float?"),
        ("float[|2.5] x", "expected a size"),
        ("int8 w = {|300}", "300 is out of range for int8 (-128 to 127)"),
        ("uint8 w = {|-1}", "out of range for uint8"),
        ("uint32 w = {|4294967296}", "out of range for uint32"),
        ("int64 w = {|9223372036854775808}", "out of range for int64"),
        ("int64 w = {|" + "9" * 5000 + "}", "out of range for int64"),
        ("bool w = {|2}", "out of range for bool"),
        ("int32 w = {|1.5}", "1.5 is not an integer"),
        ("float w = {|1e39}", "out of range for float"),
        ("double w = {|1e999}", "out of range for double"),
        ("float16 w = {|70000.0}", "out of range for float16"),
        ("float16 w = {|70000}", "a bit pattern of float16"),
        ("float8e4m3fn w = {|inf}", "out of range"),
        ("float8e8m0 w = {|-1.0}", "out of range"),
        ("float4e2m1 w = {|nan}", "out of range"),
        ("float4e2m1 w = {|7.5}", "out of range"),
        ("float w = {|nan(0x1)}", "is not a NaN"),
        ("float16[2] w = {1.5, |2}", "an integer is a bit pattern and a decimal is a value"),
        ("float16[201] w = {" + MANY + "|2.0}", "ambiguous"),
        ("int8[201] w = {" + MANY + "|300}", "out of range"),
        ("float[201] w = {" + MANY + "|1e39}", "out of range"),
        ("float[201] w = {" + MANY + "1|e}", "expected ',' or '}'"),
        ("float[201] w = {" + MANY + "|, 1}", "expected a number"),
        ("float[201] w = {" + MANY + "|- 1}", "expected a number"),
        ("int4[1] w = unpacked {|8}", "out of range for int4 (-8 to 7)"),
        ("int4[2] w = |{1, 2}", "needs 1 packed byte, not 2; to give each value, write unpacked"),
        ("int8[1] w = |unpacked {1}", "only for integers of fewer than 8 bits"),
        ("float[2,2] w = |{1, 2, 3}", "float[2,2] needs 4 values, not 3"),
        ("complex64[1] w = |{1}", "a real and an imaginary part"),
        ("string[2] w = |{}", "needs 2 values"),
        ("float[2,1] w = {|{1}, {2}}", "one flat list"),
        ("float[1] w = |", "expected values in braces"),
        ("|float[N] w = {1}", "needs a fixed shape"),
        ("|w = {1}", "give a type"),
        ("float[99] w = {1, |... 98 more}", "to_text()"),
        ('string w = {b"a|\\q"}', "unknown escape"),
        ('float |b"\\xff"', "must be UTF-8"),
        ('string w = {|"\ud800"}', "not Unicode"),
        ("|sparse_tensor(int8[2]) s = {values: float {1}, indices: int64 {0}}", "element type"),
    ],
)
def test_bad_entry(entry, message):
    assert_refused(parse_graph, f"g () => ()\n<{entry}>\n{{}}", message)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("|// no", "comments start with #"),
        ("y = Op(x) <a = |\u201cb\u201d>", "curly quote"),
        ("y =|\u00a0Op(x)", "NO-BREAK SPACE"),
        ("y = Op(x) <a = |'b'>", "double quotes"),
        ('y = Op(x) <a = |"b>', "string is never closed"),
        ('y = Op(x) <a = |"b>\nz = Op(y) <a = "c">', "string is not closed on its line"),
        ("y = Op(x)|;", "no separator"),
        ("y = Op(a|.b)", "goes in double quotes"),
        ("y = Op(x, |1)", "a number needs a Constant"),
        ("y = Op(x, axis|=1)", "angle brackets"),
        ("y = Op(x\n|z = Op(y)", "expected ',' or ')', found 'z'"),
        ("y = Op(x|]", "the '(' at line 2, column 7 is still open"),
        ("y |Op(x)", "expected '='"),
        ("y = Op <a = 1> (x) |<b = 1>", "not both"),
        ("y = Op(x) <a = |[]>", "an empty list needs a list kind"),
        ("y = Op(x) <a: int = |[]>", "an empty list needs a list kind"),
        ("y = Op(x) <a: |itn = 1>", "did you mean int?"),
        ("y = Op(x) <a: int = |1.5>", "kind int, found one of kind float"),
        ("y = Op(x) <a: ints = [1, |1.5]>", "kind int, found one of kind float"),
        ('y = Op(x) <a = [1, |"b"]>', "kind int, found one of kind string"),
        ("y = Op(x) <a = |edge>", "a string goes in double quotes"),
        ("y = Op(x) <a = |9223372036854775808>", "out of range"),
        ("y = Op(x) <a = |1e39>", "out of range"),
        ("y = Op(x) <a = |[float {1}]>", "list [...]"),
        ("y = Op(x) <a = [|@b]>", "expected a value"),
        ('#@ |doc_strng: "a"\ny = Op(x)', "did you mean doc_string?"),
        ('#@ |op_type: "Sub"\ny = Op(x)', "cannot give op_type"),
        ('#@ unknown_fields: |"\\x22\\x01a"\ny = Op(x)', "hold op_type"),
        ('#@ doc_string: "a"\n#@ |doc_string: "b"\ny = Op(x)', "given twice"),
        ('y = Op(x) |#@ doc_string: "a"\nz = Op(y)', "a line of its own"),
        ('y = Op(x)\n|#@ doc_string: "a"', "nothing follows"),
    ],
)
def test_bad_node(node, message):
    assert_refused(parse_model, f"g () => () {{\n{node}\n}}", message)


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (parse_model, "|", "expected the name of a graph"),
        (parse_model, "g () => ()\n|{\n y = Op(x)\n", "'{' is never closed"),
        (parse_model, "g () |-> () {}", "the arrow is =>"),
        (parse_model, "<|ir_verison: 8> g () => () {}", "did you mean ir_version?"),
        (parse_model, "<opset_import: |21> g () => () {}", '["" : 21]'),
        (parse_model, '<domain: |"a,\n opset_import: ["" : 1]> g () => () {}', "not closed"),
        (parse_model, "g () => () {} |}", "nothing after the graph"),
        (parse_graph, "g () => () {}\n|more", "nothing after the graph"),
        (parse_function, "f () => () {} |more", "nothing after the function"),
        (parse_node, "y = Op(x) |z = Op(y)", "nothing after the node"),
        (parse_type, "float[2] |x", "nothing after the type"),
    ],
)
def test_bad_whole(parse, text, message):
    assert_refused(parse, text, message)


def test_a_long_line_is_cut_and_cannot_act_on_the_terminal():
    with pytest.raises(onnx.parser.ParseError) as caught:
        parse_node("y = Op(" + "x, " * 1000 + '"\x1b重",\t$' + ", x" * 1000)
    _, line, caret = str(caught.value).split("\n")
    assert line.startswith("  ...") and line.endswith("...") and len(line) < 120
    assert "\x1b" not in line
    assert caret.index("^") == line.index("$") + 1  # The wide character takes two columns.
    assert pickle.loads(pickle.dumps(caught.value)).column == caught.value.column


def test_a_huge_shape_is_refused_without_allocating():
    tracemalloc.start()
    try:
        assert_refused(parse_node, "= C() <v = float[1000000000000] |{1}>", "1000000000000 values")
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def nested(depth):
    return "g () => () { = If() <b = " * depth + "g (float[1] x) => () {}" + "> }" * depth


def test_nesting_up_to_the_limit_can_be_loaded_by_protobuf():
    for text in (nested(30), "g (" + "seq(" * 45 + "float[1]" + ")" * 45 + " x) => () {}"):
        model = parse_model(f"g () => () {{}} training_info {{algorithm: {text}}}")
        assert_comes_back(onnx.load_from_string(model.SerializeToString()))


@pytest.mark.parametrize(
    "text",
    [
        nested(31),
        nested(10_000),
        "g (" + "seq(" * 10_000,
        "ModelProto {" + "graph {node {attribute {" + "g {node {attribute {" * 10_000,
    ],
    ids=["31 graphs", "graphs", "types", "literals"],
)
def test_deeper_nesting_is_refused(text):
    with pytest.raises(ParseError, match="the limit is 30 subgraphs"):
        parse_model(text)


def test_deeper_nesting_is_not_printed():
    node = helper.make_node("If", [], [], body=parse_graph(nested(30)))
    with pytest.raises(ModelkitError, match="the limit is 30 subgraphs"):
        to_text(node)


def test_other_things_are_not_parsed_or_printed():
    with pytest.raises(ModelkitError, match="not bytes"):
        parse_model(b"g () => () {}")
    with pytest.raises(ModelkitError, match="not int"):
        to_text(3)
