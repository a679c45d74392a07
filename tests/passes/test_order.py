import pytest
from onnx import helper

from modelkit.errors import BuildValueError
from modelkit.export.diff import diff
from modelkit.model import Model, parse
from tests.support.models import assert_computes_the_same, at_opset, op_types

TEXT = """g (float x, bool c) => (float y) {{ {} }}
<domain: "my", opset_import: ["" : 21]> F (a) => (b) {{ {} }}"""
BRANCH = """y = If(c) <then_branch = a () => (float p) {{ {} }},
                       else_branch = b () => (float q) {{ q = my.F(x) }}>"""


def model_in(order):
    def lines(*nodes):
        return "\n".join(nodes[::order])

    branch = BRANCH.format(lines("u = Neg(t)", "p = Exp(u)"))
    return at_opset(21, TEXT.format(lines("t = Abs(x)", branch), lines("m = Sin(a)", "b = Cos(m)")))


def test_graphs_subgraphs_and_functions_are_sorted():
    assert model_in(-1).sort_nodes().proto == model_in(1).sort_nodes().proto == model_in(1).proto
    assert_computes_the_same(model_in(1), model_in(-1).sort_nodes())


def test_a_cycle_is_named():
    with pytest.raises(BuildValueError, match=r"cycle: .*Neg node for 'a'"):
        parse("g () => (float b) { a = Neg(b)\n b = Abs(a) }").sort_nodes()


def test_a_long_chain_meets_no_limit_in_any_transform():
    count = 3000
    proto = at_opset(13, f"g (float[N] v0) => (float[N] v{count}) {{ }}").proto
    proto.graph.node.extend(
        helper.make_node("Relu", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(count))
    )
    model = Model(proto).with_opset(21).sort_nodes().rename({"v0": "x"}).with_dims(N=2)
    assert op_types(model.extract("v1", f"v{count}")) == ["Relu"] * (count - 1)
    assert len(diff(model, model.rename({"v7": "w"}))) == 1
