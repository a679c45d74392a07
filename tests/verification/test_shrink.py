import numpy as np
import pytest

import modelkit as mk
from modelkit.protos.walk import all_nodes
from tests.support.verifying import CHAIN, FUNCTION, LOOP, failure, layers


def operators(model):
    return [node.op_type for node in all_nodes(model.proto)]


def made(model):
    return {node.output[0] for node in model.proto.graph.node}


def test_two_distant_nodes_are_kept_and_every_candidate_runs():
    candidates = []

    def fails(model):
        candidates.append(model)
        return {"product0", "bent4"} <= made(model)

    small = mk.shrink(layers(), fails)
    assert made(small) == {"product0", "bent4"} and len(small.to_text(comments=False)) < 700
    for candidate in candidates:
        candidate.check()
        assert candidate.run()


def test_nodes_between_two_that_must_be_connected_are_bypassed():
    def fails(model):
        part = (
            model.extract([], "bent4") if not model.inputs else model.extract(model.inputs, "bent4")
        )
        return "product0" in made(part)

    assert made(mk.shrink(layers(), fails)) == {"product0", "bent4"}


def test_the_data_that_fails_is_kept():
    text = "g (float[64,64] x) => (float[64,64] y) { a = Neg(x)  b = Sqrt(a)  y = Exp(b) }"
    x = -np.ones((64, 64), np.float32)
    x[50, 50] = 7

    def fails(model):
        return "Sqrt" in operators(model) and np.isnan(model.run(outputs="b")["b"]).any()

    small = mk.shrink(mk.parse(text), fails, inputs={"x": x})
    a = small.run(outputs="a")["a"]
    assert operators(small) == ["Sqrt"] and a.size <= 16 and a.min() == -7


@pytest.mark.parametrize("text", [CHAIN, LOOP, FUNCTION], ids=["graph", "loop", "function"])
def test_a_difference_from_a_peer(text, faulty_runtime):
    small = mk.shrink(mk.parse(text), "onnxruntime")
    assert operators(small) == ["Erf"] and failure(mk.parse(small.to_text())).mismatches


@pytest.mark.parametrize("text", [CHAIN, LOOP], ids=["graph", "loop"])
def test_a_model_that_nothing_can_load(text):
    small = mk.shrink(mk.parse(text.replace("Erf", "Nonesuch")), "onnxruntime")
    assert operators(small) == ["Nonesuch"]


def test_a_refusal_has_a_reproducer():
    text = """g (float[2] x) => (float[2] y) {
        d = Cast<to = 16>(x)  r = Det(d)  f = Cast<to = 1>(r)  y = Add(x, f)
    }""".replace("float[2]", "float[2,2]")
    report = failure('<ir_version: 10, opset_import: ["" : 22]>\n' + text)
    assert "onnxruntime cannot load" in str(report) and operators(report.reproducer) == ["Det"]
    assert "onnxruntime cannot load" in str(failure(report.reproducer))


def test_an_error_of_the_engine():
    text = """g (float[3] x) => (float y) <int64 one = {1}, int64 far = {9}> {
        n = Neg(x)  at = Add(one, far)  picked = Gather(n, at)  y = Exp(picked)
    }"""

    def fails(model):
        try:
            model.run()
        except mk.RunError as error:
            return "Gather" in str(error)

    assert operators(mk.shrink(mk.parse(text), fails)) == ["Gather"]


def test_a_sequence_is_carried_too():
    text = """g (seq(float[2]) s) => (float[?] y) {
        c = ConcatFromSequence<axis = 0>(s)  y = Neg(c)
    }"""
    small = mk.shrink(mk.parse(text), lambda m: m.run() and "ConcatFromSequence" in operators(m))
    assert operators(small) == ["SequenceConstruct", "ConcatFromSequence"]


@pytest.mark.parametrize(
    ("fails", "options", "words"),
    [
        (lambda model: False, {}, "does not fail on generated inputs"),
        ("onnxruntime", {"inputs": {"x": [[1, 2, 3]]}}, "does not fail on these inputs"),
        ("onnx", {}, "fails is a function"),
        (bool, {"inputs": {"z": 1}}, "no input 'z'"),
        (bool, {"inputs": 3}, "one feed dict"),
    ],
)
def test_misuse(fails, options, words):
    with pytest.raises(mk.ModelkitError, match=words):
        mk.shrink(mk.parse(CHAIN), fails, **options)


def test_a_broken_test_is_not_swallowed():
    with pytest.raises(ZeroDivisionError):
        mk.shrink(mk.parse(CHAIN), lambda model: 1 // 0)


@pytest.mark.download
def test_minilm(minilm_path):
    small = mk.shrink(minilm_path, lambda m: {"Erf", "Softmax"} <= set(operators(m)))
    assert (
        sorted(operators(small)) == ["Erf", "Softmax"] and len(small.to_text(comments=False)) < 2000
    )


def test_a_failure_that_lies_in_the_header_is_shrunk():
    model = mk.parse('<ir_version: 10, opset_import: ["" : 999]>' + CHAIN)
    assert len(operators(mk.shrink(model, lambda m: m.opsets[""] == 999))) == 1


def test_nodes_that_are_out_of_order_or_in_a_cycle_stay_so():
    def fails(model):
        return [op for op in operators(model) if op != "Neg"] == ["Exp", "Abs"]

    for source in ("x", "y"):
        text = f"g (float[2] x) => (float[2] y) {{ y = Exp(b)  b = Neg(a)  a = Abs({source}) }}"
        assert operators(mk.shrink(mk.parse(text), fails)) == ["Exp", "Abs"]


def test_a_node_in_a_subgraph_is_bypassed():
    small = mk.shrink(mk.parse(LOOP), lambda m: {"Loop", "Erf"} <= set(operators(m)))
    small.check()
    assert len(operators(small)) < len(operators(mk.parse(LOOP)))


def test_a_recursive_function_is_shrunk_to_its_call():
    model = mk.parse(FUNCTION.replace("Erf(v)", "my.Act(v)"))
    assert len(made(mk.shrink(model, lambda m: m.proto.functions))) == 1
