import onnx
import pytest

import modelkit as mk
from modelkit.errors import BuildValueError
from modelkit.model import Model
from modelkit.protos.walk import all_nodes
from tests.support.models import assert_computes_the_same, at_opset, op_types


def function(text, opset=21, overload=""):
    extra = f', overload: "{overload}"' if overload else ""
    return f'<domain: "my", opset_import: ["" : {opset}, "my" : 1]{extra}> {text}\n'


def main(nodes, opset=21, *functions):
    graph = f"g (float[2,3,4] x, bool c) => (float[2,3,4] y) {{ {nodes} }}\n"
    return at_opset(opset, graph + "".join(functions))


ACT = function("Act <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }")
BRANCH = """If(c) <then_branch = t () => (float[2,3,4] p) {{ {} }},
                   else_branch = e () => (float[2,3,4] q) {{ q = Neg({}) }}>"""

CASES = {
    "defaults": ("t = my.Act(x)\n y = my.Act<slope = 0.1>(t)", ACT),
    "nested, with an attribute that may be absent": (
        "t = my.Twice(x)\n y = my.Twice<k = 3.0>(t)",
        function("Twice <k> (a) => (b) { t = my.Act<slope: float = @k>(a)\n b = Add(t, t) }"),
        ACT,
    ),
    "overloads": (
        "t = my.F:one(x)\n y = my.F:two(t)",
        function("F (a) => (b) { b = Sin(a) }", overload="one"),
        function("F (a) => (b) { b = Cos(a) }", overload="two"),
    ),
    "omitted inputs and outputs": (
        'k = Constant<value = float {1}>()\n "", t = my.F(x, "", k)\n y = my.F(t)',
        function("F (a, low, high) => (b, c) { b = Clip(a, low, high)\n c = Neg(b) }"),
    ),
    "outputs that pass through or repeat": (
        "t, u, v = my.F(x)\n y = Sum(t, u, v)",
        function("F (a) => (a, b, b) { b = Sin(a) }"),
    ),
    "names that clash": (
        '"y/t" = Neg(x)\n t = Abs(x)\n y = my.F(t, "y/t")',
        function("F (x, y) => (z) { t = Sub(x, y)\n z = Mul(t, x) }"),
    ),
    "subgraphs on both sides": (
        "y = " + BRANCH.format("t = my.F(x, c)\n p = my.F(t, c)", "x"),
        function("F (a, c) => (b) { b = " + BRANCH.format("x = Sin(a)\n p = Add(x, a)", "a") + "}"),
    ),
    "an older opset": ("y = my.F(x)", function("F (a) => (b) { b = Softmax(a) }", 11)),
    "a newer opset": ("y = my.F(x)", function("F (a) => (b) { b = RMSNormalization(a, a) }", 23)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("c", [True, False])
def test_results_are_kept(name, c):
    nodes, *functions = CASES[name]
    model = main(nodes, 21, *functions)
    inlined = model.inline_functions()
    assert not inlined.proto.functions
    assert inlined.opsets == {"": 21}
    assert all(not node.domain for node in all_nodes(inlined.proto))
    assert_computes_the_same(model, inlined, c=c)


def test_a_graph_that_is_passed_in_keeps_its_captures():
    nodes = "t = Sin(x)\n y = my.F<g = b () => (float[2,3,4] p) { p = Abs(t) }>(x, c)"
    body = """F <g> (a, c) => (r) { t = Cos(a)
        r = If(c) <then_branch: graph = @g,
                   else_branch = e () => (float[2,3,4] q) { q = Neg(t) }> }"""
    expected = main("t = Sin(x)\n y = Abs(t)")
    assert_computes_the_same(expected, main(nodes, 21, function(body)).inline_functions(), c=True)


def test_the_opset_rises_when_a_function_cannot_come_down():
    body = function(
        "F (a) => (b) { i = Cast<to = 6>(a)\n n = BitwiseNot(i)\n b = Cast<to = 1>(n) }", 18
    )
    model = main("t = Softmax(x)\n y = my.F(t)", 11, body)
    assert model.inline_functions().opsets == {"": 18}
    assert_computes_the_same(model, model.inline_functions())


def test_custom_operators_keep_their_import():
    model = main("y = my.F(x)", 21, function("F (a) => (b) { b = my.Custom(a) }"))
    inlined = model.inline_functions()
    assert (op_types(inlined), inlined.opsets) == (["Custom"], {"": 21, "my": 1})
    proto = model.proto
    proto.functions[0].opset_import[1].version = 2
    with pytest.raises(BuildValueError, match="version 2 of my"):
        Model(proto).inline_functions()


def test_node_names_stay_unique():
    body = function("F (a) => (b) { [sine] b = Sin(a) }")
    inlined = main("t = my.F(x)\n y = my.F(t)", 21, body).inline_functions()
    assert [node.name for node in inlined.proto.graph.node] == ["F/sine", "F/sine_2"]


def test_what_cannot_end_is_refused_quickly():
    with pytest.raises(BuildValueError, match="recursive"):
        main("y = my.F(x)", 21, function("F (a) => (b) { b = my.F(a) }")).inline_functions()
    doubling = [
        function(f"F{i} (a) => (b) {{ t = my.F{i + 1}(a)\n b = my.F{i + 1}(t) }}")
        for i in range(40)
    ]
    with pytest.raises(BuildValueError, match="the limit is"):
        main("y = my.F0(x)", 21, *doubling).inline_functions()


def test_too_many_inputs_are_refused():
    with pytest.raises(BuildValueError, match="has 2 inputs, but the function Act has 1"):
        main("y = my.Act(x, x)", 21, ACT).inline_functions()


def test_declared_shapes_do_not_bind_calls_of_other_shapes():
    body = function("F (a) => (b) <float[2,3,4] t> { t = Neg(a)\n b = Abs(t) }")
    once = main("y = my.F(x)", 21, body).inline_functions()
    assert len(once.proto.graph.value_info[0].type.tensor_type.shape.dim) == 3
    twice = main("m = ReduceMax(x)\n u = my.F(m)\n v = my.F(x)\n y = Add(u, v)", 21, body)
    assert_computes_the_same(twice, twice.inline_functions())


def test_inlining_deeper_than_protobuf_reads_is_refused():
    def level(i):
        call = f"my.F{i + 1}(c)" if i < 40 else "Not(c)"
        return f"""<domain: "my", opset_import: ["" : 21, "my" : 1]> F{i} (c) => (y) {{
            y = If(c) <then_branch = t () => (p) {{ p = {call} }},
                       else_branch = e () => (q) {{ q = Not(c) }}> }}"""

    model = at_opset(21, "g (bool c) => (bool y) { y = my.F0(c) }" + "".join(map(level, range(41))))
    with pytest.raises(BuildValueError, match="nest subgraphs 41 deep"):
        model.inline_functions()


NESTED = """g (float x) => (float y) { t = my.A <k = 2.0> (x) y = my.B(t) }
    <domain: "my", opset_import: ["my" : 1]> A <k> (x) => (y) { y = my.B <s: float = @k> (x) }
    <domain: "my", opset_import: ["" : 21]> B <s> (x) => (y) { y = Elu <alpha: float = @s> (x) }"""


@pytest.mark.parametrize(("names", "left"), [("A", ["B"]), (["my.B"], ["A"]), ([], ["A", "B"])])
def test_only_some_functions(names, left):
    model = mk.parse(NESTED)
    result = model.inline_functions(names)
    onnx.checker.check_model(result.proto, full_check=True)
    assert [function.name for function in result.proto.functions] == left
    assert result.run({"x": -1}) == model.run({"x": -1})


def test_a_wrong_choice_of_functions_is_refused():
    with pytest.raises(mk.BuildError, match="no function 'C'"):
        mk.parse(NESTED).inline_functions(["C"])
    with pytest.raises(mk.BuildError, match="default of s"):
        mk.parse(NESTED.replace("B <s> ", "B <s: float = 3> ")).inline_functions("B")
