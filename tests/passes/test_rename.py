import pytest
from onnx import helper

from modelkit.errors import BuildTypeError, BuildValueError
from modelkit.model import Model, parse
from modelkit.protos.tensors import sparse_tensor
from modelkit.protos.walk import (
    captured_names,
    defined_names,
    rename_all,
    rename_captures,
    value_names,
)
from modelkit.text import parse_graph
from tests.support.models import assert_computes_the_same, weighted
from tests.support.same_model import differences

LOOP = """g (float[2] x, float[2] z) => (float[2] y) <int64 n = {3}, float[2] d> {
    d = Sub(x, z)
    y = Loop(n, "", z) <body = b (int64 i, bool c, float[2] x) => (bool c2, float[2] next) {
        c2 = Identity(c)
        next = Add(x, d)
    }>
}"""


def body_of(model):
    return model.proto.graph.node[1].attribute[0].g


def test_uses_captures_and_declarations_follow():
    model = parse(LOOP)
    renamed = model.rename({"d": "gap", "y": "out", "n": "trips"})
    assert value_names(renamed.proto).isdisjoint({"d", "y", "n"})
    assert_computes_the_same(model, renamed)
    assert (
        differences(renamed.rename({"gap": "d", "out": "y", "trips": "n"}).proto, model.proto) == []
    )


def test_names_can_swap():
    model = parse(LOOP)
    swapped = model.rename({"z": "d", "d": "z"})
    assert list(swapped.inputs) == ["x", "d"]
    assert_computes_the_same(model, swapped)


def test_a_name_that_hides_the_renamed_one_stays():
    model = parse(LOOP)
    assert body_of(model.rename({"x": "first"})) == body_of(model)


def test_a_value_of_a_subgraph_can_be_renamed():
    model = parse(LOOP)
    renamed = model.rename({"next": "sum"})
    assert body_of(renamed).output[1].name == "sum"
    assert_computes_the_same(model, renamed)


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"nxet": "a"}, "no value 'nxet' to rename; did you mean next"),
        ({"d": "z"}, "cannot rename 'd' to 'z': another value"),
        ({"d": "next"}, "cannot rename 'd' to 'next'"),
        ({"next": "d"}, "cannot rename 'next' to 'd'"),
        ({"x": "d", "d": "x"}, "cannot rename 'd' to 'x'"),
        ({"x": "a", "z": "a"}, "both 'x' and 'z'"),
        ({"x": ""}, "empty name"),
    ],
)
def test_clashes_and_unknown_names_are_refused(mapping, message):
    with pytest.raises(BuildValueError, match=message):
        parse(LOOP).rename(mapping)


@pytest.mark.parametrize("mapping", [{"x": 1}, ["x"]])
def test_names_are_strings_in_a_dict(mapping):
    with pytest.raises(BuildTypeError):
        parse(LOOP).rename(mapping)


def test_every_field_that_names_a_value_follows():
    def model_with(w, t, s):
        proto = weighted()
        graph = proto.graph
        graph.initializer[0].name = graph.node[0].input[1] = w
        graph.node[0].output[0] = graph.node[1].input[0] = t
        graph.sparse_initializer.append(sparse_tensor([1.0], [0], [2], name=s))
        note = graph.quantization_annotation.add(tensor_name=t)
        note.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value=w)
        graph.node[0].device_configurations.add().sharding_spec.add(tensor_name=w)
        info = proto.training_info.add()
        info.algorithm.node.append(helper.make_node("Sub", [w, t], ["new"]))
        info.update_binding.add(key=w, value="new")
        info.initialization_binding.add(key=w, value="start")
        return proto

    renamed = Model(model_with("w", "t", "s")).rename({"w": "W", "t": "T", "s": "S"})
    assert differences(renamed.proto, model_with("W", "T", "S")) == []


def test_held_weights_are_not_copied():
    model = Model(weighted())
    weights = model.rename({"w": "v"}).bundle.weights
    assert [id(a) for a in weights.values()] == [id(a) for a in model.bundle.weights.values()]


def test_a_local_gives_way_to_a_renamed_capture():
    graph = parse_graph("b (float x) => (float y, float e) { t = Add(x, d)\n y = Mul(t, d) }")
    rename_captures(graph, {"d": "t", "x": "unused", "e": "E"})
    assert captured_names(graph) == ["t", "E"]
    assert defined_names(graph) == {"x", "t_2", "y"}


def test_all_names_are_renamed_at_every_depth():
    graph = parse(LOOP.replace("Sub(x, z)", "Sub(x, free)")).proto.graph
    rename_all(graph, str.upper, {"free": "outer", "x": "unused"})
    assert value_names(graph) == {"outer", "", *"XZYNDIC", "C2", "NEXT"}
