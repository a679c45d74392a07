import pytest
from onnx import TensorProto, checker, helper

from modelkit.errors import CheckError
from modelkit.infer.check import infer_facts, infer_node_facts, infer_types
from modelkit.infer.facts import Conflict, Fact
from modelkit.protos.tensors import sparse_tensor
from modelkit.protos.types import SCALAR_TYPES, from_proto
from modelkit.text import parse_model, parse_node

HEADER = '<ir_version: 10, opset_import: ["" : 21, "my" : 1]>\n'
FLOAT = SCALAR_TYPES["float32"]


def model_of(text):
    return parse_model(HEADER + text)


def types_of(model):
    model = model_of(model) if isinstance(model, str) else model
    infer_types(model, strict=True)
    return {name: str(fact.type).replace('"', "") for name, fact in infer_facts(model).items()}


def test_shapes_computed_as_exporters_write_them():
    types = types_of("""
        g (float16[B,S,8] x, float16[512,8] table) => (scores)
        <int64 i0 = {0}, int64 i1 = {1}, int64[1] zero = {0}, int64[2] heads = {2, 4},
         int64[1] rest = {-1}> {
          shape = Shape(x)
          b = Gather(shape, i0)
          s = Gather(shape, i1)
          b1 = Unsqueeze(b, zero)
          s1 = Unsqueeze(s, zero)
          target = Concat<axis = 0>(b1, s1, heads)
          split = Reshape(x, target)
          q = Transpose<perm = [0, 2, 1, 3]>(split)
          k = Transpose<perm = [0, 1, 3, 2]>(q)
          scores = MatMul(q, k)
          places = Slice(table, zero, s1)
          placed = Add(x, places)
          count = Mul(b1, s1)
          by_row = Concat<axis = 0>(count, rest)
          rows = Reshape(x, by_row)
          back = Reshape(rows, shape)
          steps = Range(i0, s, i1)
          wanted = Concat<axis = 0>(b1, rest)
          is_kept = Equal(wanted, rest)
          one = Neg(rest)
          sizes = Where(is_kept, one, wanted)
          grid = Expand(steps, sizes)
        }""")
    assert types["scores"] == "float16[B,2,S,S]"
    assert types["places"] == "float16[min(S, 512),8]"
    assert types["placed"] == types["back"] == "float16[B,S,8]"
    assert types["rows"] == "float16[B*S,8]"
    assert types["grid"] == "int64[B,S]"


def test_a_computed_size_of_zero_would_copy_another():
    types = types_of("g (float[N] x, float[M] y) => (z) { s = Shape(y) z = Reshape(x, s) }")
    assert types["z"] == "float[N]"


def test_nodes_may_come_in_any_order():
    assert types_of("g (float[N] x) => (z) { z = Neg(y) y = Neg(x) }")["z"] == "float[N]"


def test_a_default_is_not_a_constant():
    text = "g (float[6] x, int64[2] s) => (y) <int64[2] s = {2, 3}> { y = Reshape(x, s) }"
    assert types_of(text)["y"] == "float[?,?]"


def test_a_sparse_initializer_is_dense_and_never_expanded():
    model = model_of("g () => (y) { y = Neg(w) }")
    model.graph.sparse_initializer.append(sparse_tensor([1.0], [5], [10**6, 10**6], name="w"))
    assert types_of(model)["y"] == "float[1000000,1000000]"


def test_a_custom_operator_is_unknown_unless_declared():
    types = types_of(
        "g (float[N] x) => (d) <float[K] b> { a = my.F(x) b = my.F(a) c = Neg(b) d = Shape(a) }"
    )
    assert (types["a"], types["c"], types["d"]) == ("?", "float[K]", "int64[?]")


IF = """g (bool c, float[N,2] x, float[N,3] w, int64[N] i) => (y, z) {{
  y, z = If(c) <then_branch = a () => (p, q) {{ p = Neg(x) q = Neg(i) }},
                else_branch = b () => ({}) {{ r = Neg(w) s = Neg(i) }}>
}}"""


def test_if_keeps_what_the_branches_share():
    types = types_of(IF.format("r, s"))
    assert (types["y"], types["z"]) == ("float[N,?]", "int64[N]")


def test_swapped_branch_outputs_raise_only_when_strict():
    model = model_of(IF.format("s, r"))
    with pytest.raises(CheckError, match=r"If cannot give float\[N,2\] from one branch and int64"):
        infer_types(model, strict=True)
    branch = infer_types(model, strict=False).graph.node[0].attribute[0].g
    assert from_proto(branch.output[0].type) == FLOAT["N", 2]


def test_shapes_are_not_held_against_a_branch_that_never_runs():
    types = types_of("""g (float[N,3] x) => (y) <int64[1] one = {1}> {
      s = Shape<start = 1>(x)
      c = Equal(s, one)
      y = If(c) <then_branch = a () => (p) { p = Squeeze(x, one) },
                 else_branch = b () => (q) { q = Identity(x) }>
    }""")
    assert types["y"] == "float[N,3]"


def loop(inputs, nodes):
    return f"""g (int64 n, float[B,1] x) => (a, b, stack) {{
      a, b, stack = Loop(n, "", x, x) <body = body (i, c, {inputs}) => (d, u, v, w) {{
        d = Identity(c)  {nodes}
      }}>
    }}"""


def test_loop_state_that_grows_and_passes_that_on():
    types = types_of(loop("s, t", "u = Concat<axis = 1>(s, x) v = Neg(s) w = Neg(x)"))
    assert (types["a"], types["b"], types["stack"]) == ("float[B,?]", "float[B,?]", "float[?,B,1]")


def test_the_names_of_a_loop_body_stay_inside_it():
    model = model_of(loop("float[B,past] s, t", "u = Concat<axis = 1>(s, x) v = Neg(t) w = Neg(s)"))
    types = types_of(model)
    assert (types["a"], types["b"], types["stack"]) == ("float[B,?]", "float[B,1]", "float[?,B,?]")
    body = infer_types(model, strict=True).graph.node[0].attribute[0].g
    assert from_proto(body.output[1].type) == FLOAT["B", "past + 1"]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("u = Cast<to = 7>(s) v = Neg(t) w = Neg(x)", "a state keeps its type"),
        (
            "k = Constant<value_floats = [1.0, 2.0]>() u = MatMul(s, k) v = Neg(t) w = Neg(x)",
            "1 is not 2",
        ),
    ],
)
def test_a_faulty_loop(nodes, message):
    with pytest.raises(CheckError, match=message):
        types_of(loop("s, t", nodes))


def test_deeply_nested_loops_that_all_grow():
    nodes = "y20 = Neg(x)"
    for n in reversed(range(20)):
        inner = f"{nodes} t{n} = Concat<axis = 0>(s{n}, x)"
        body = f"b (i{n}, c{n}, s{n}) => (c{n}, t{n}) {{ {inner} }}"
        nodes = f'y{n} = Loop(n, "", x) <body = {body}>'
    assert types_of(f"g (int64 n, float[2] x) => (y0) {{ {nodes} }}")["y0"] == "float[?]"


def test_deeply_nested_loops_keep_a_shape_that_none_changes():
    nodes = "y12 = Neg(s11)"
    for n in reversed(range(12)):
        body = f"b (i{n}, c{n}, s{n}) => (c{n}, y{n + 1}) {{ {nodes} }}"
        start = f"s{n - 1}" if n else "x"
        nodes = f'y{n} = Loop(n, "", {start}) <body = {body}>'
    assert types_of(f"g (int64 n, float[2] x) => (y0) {{ {nodes} }}")["y0"] == "float[2]"


def test_scan_along_other_axes():
    types = types_of("""g (float[B] start, float[B,T] xs) => (total, sums) {
      total, sums = Scan(start, xs) <num_scan_inputs = 1, scan_input_axes = [-1],
        scan_output_axes = [1], body = b (s, e) => (t, u) { t = Add(s, e) u = Neg(t) }>
    }""")
    assert (types["total"], types["sums"]) == ("float[B]", "float[B,T]")


def test_functions_with_attribute_references_and_defaults():
    types = types_of("""g (float[N,2] x, int64[3] i) => (a, b, c) {
      a = my.Outer(x)
      b = my.Outer<along = 1>(x)
      c = my.Outer(i)
    }
    <domain: "my", opset_import: ["my" : 1]>
    Outer <along: int = 0> (x) => (y) { y = my.Twice<axis: int = @along>(x) }
    <domain: "my", opset_import: ["" : 21]>
    Twice <axis> (x) => (y) { y = Concat<axis: int = @axis>(x, x) }""")
    assert [types[name] for name in "abc"] == ["float[2*N,2]", "float[N,4]", "int64[6]"]


def test_calls_that_multiply_are_inferred_once():
    header = '<domain: "my", opset_import: ["" : 21, "my" : 1]>'
    text = f"g (float[N] x) => (y) {{ y = my.F40(x) }} {header} F0 (x) => (y) {{ y = Neg(x) }}"
    for n in range(40):
        text += f"{header} F{n + 1} (x) => (y) {{ t = my.F{n}(x) y = my.F{n}(t) }}"
    assert types_of(text)["y"] == "float[N]"


def test_infer_types_keeps_what_was_written():
    model = model_of("g (float[N,3] x) => (float[batch,?] z) { y = Neg(x) z = Neg(y) }")
    output = model.graph.output[0]
    output.doc_string, output.type.denotation = "scores", "TENSOR"
    output.type.tensor_type.shape.dim[1].denotation = "DATA_FEATURE"
    before = model.SerializeToString()
    typed = infer_types(model, strict=True)
    assert model.SerializeToString() == before
    output.type.tensor_type.shape.dim[1].dim_value = 3
    assert typed.graph.output[0] == output
    assert list(typed.graph.value_info) == [
        helper.make_tensor_value_info("y", TensorProto.FLOAT, ["N", 3])
    ]
    assert infer_types(typed, strict=True) == typed
    checker.check_model(typed, full_check=True)


def test_a_long_chain_in_reverse():
    model = model_of("g (float[N] v0) => (v5000) {}")
    model.graph.node.extend(
        helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in range(5000)[::-1]
    )
    assert infer_facts(model)["v5000"].type == FLOAT["N"]


def test_a_conflict_in_a_subgraph_names_its_place():
    node = parse_node("""y = If(c) <then_branch = a () => (p) { p = Add(x, c) },
                                    else_branch = b () => (q) { q = Neg(x) }>""")
    facts = {"c": Fact(SCALAR_TYPES["bool_"]), "x": Fact(FLOAT[2])}
    with pytest.raises(Conflict, match=r"^If fails at Add node for 'p' in then_branch"):
        infer_node_facts(node, facts, {"": 21}, {})


def test_branches_have_one_shape_before_opset_11():
    model = model_of(IF.format("r, s"))
    model.opset_import[0].version = 10
    with pytest.raises(CheckError, match="different shapes need opset 11"):
        types_of(model)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("(s, e) => (t) { t = Concat<axis = 0>(s, e) }", "a state keeps its shape"),
        ("(s, float[5] e) => (t) { t = Add(s, e) }", r"'e' is declared as float\[5\], but it is"),
        ("(float[2,1] s, e) => (t) { t = Add(s, e) }", r"'s' is declared as float\[2,1\]"),
    ],
)
def test_a_faulty_scan(body, message):
    with pytest.raises(CheckError, match=message):
        types_of(f"""g (float[2] z, float[4,2] x) => (y) {{
          y = Scan(z, x) <num_scan_inputs = 1, body = b {body}> }}""")


@pytest.mark.parametrize(
    ("node", "unsure", "sure"),
    [
        ("If({}) <then_branch = a () => (t) {{ {} }}, else_branch = b () => (e) {{ e = Neg(k) }}>",
         "c", "yes"),
        ('Loop({}, "", k) <body = b (j, go, s) => (go, t) {{ {} }}>', "n", "one"),
    ],
)  # fmt: skip
@pytest.mark.parametrize(
    "use",
    [
        "t = Gather(x, i)",
        "t = Gather(x, n)",
        "none = SequenceEmpty()  item = SequenceAt(none, i)  t = ReduceSum<keepdims = 0>(item)",
    ],
)
def test_a_bad_index_is_a_fault_only_where_it_is_sure_to_be_used(node, unsure, sure, use):
    text = """g (float[0] x, float k, bool c, int64 n) => (y)
      <int64 i = {{0}}, int64 one = {{1}}, bool yes = {{1}}> {{ y = {} }}"""
    assert types_of(text.format(node.format(unsure, use)))["y"] == "float"
    with pytest.raises(CheckError, match=r"cannot use (any )?index|an empty sequence"):
        types_of(text.format(node.format(sure, use)))


@pytest.mark.parametrize("declared", ["int64[7]", "int64[2]", "float[7]", "float[3]"])
def test_a_functions_declaration_must_be_true_of_some_call(declared):
    text = f"""g (float[2] x, float[3] z) => (y, w) {{ y = my.F(x)  w = my.F(z) }}
    <domain: "my", opset_import: ["" : 21]>
    F (a) => (b) <{declared} middle> {{ middle = Neg(a)  b = Abs(middle) }}"""
    if declared == "float[3]":
        assert types_of(text)["y"] == "float[2]"
    else:
        with pytest.raises(CheckError, match="in function F: 'middle' is declared as"):
            types_of(text)
