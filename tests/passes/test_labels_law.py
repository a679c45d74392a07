"""A size that is declared inside a model is a label: false ones change no result of any pass."""

import random
import warnings

import onnx
import pytest

import modelkit as mk
from modelkit.protos.walk import all_nodes, bodies
from tests.support.generated import assert_same_results, generate, seeds
from tests.support.inference import sizes_given


def with_false_sizes(model, seed):
    """Every inner value and output keeps its element type and its rank, and gets other sizes."""
    proto, chance = model.infer_types().proto, random.Random(seed)
    # A Loop of no iterations takes its results' sizes from what its body declares, on any runtime.
    loops = [node.attribute[0].g for node in all_nodes(proto) if node.op_type == "Loop"]
    for body in bodies(proto):
        outputs = body.output if isinstance(body, onnx.GraphProto) and body not in loops else []
        for value in (*body.value_info, *outputs):
            for size in value.type.tensor_type.shape.dim:
                if chance.random() < 0.8:
                    size.dim_value = chance.choice([1, 1, 2, 7])
                else:
                    size.dim_param = chance.choice(["N", "stale"])
    return mk.Model(proto)


def unedited(model):
    again = mk.Graph.from_model(model).build()
    assert again.to_bytes() == model.to_bytes()
    return again


def edited(model):
    """The outputs, computed again from their sizes, which the builder would like to fold."""
    g = mk.Graph.from_model(model)
    for name, value in dict(g.outputs).items():
        if isinstance(value.type, mk.TensorType):
            g.drop_output(name).output(f"{name}'", value.Reshape(value.Shape()))
        else:
            g.drop_output(name).output(f"{name}'", value)
    return g.build()


def inlined(model):
    g = mk.Graph("outer", opset=model.opsets[""])
    results = mk.inline(model, *(g.input(name, type) for name, type in model.inputs.items()))
    results = results if isinstance(results, tuple) else [results]
    for name, value in zip(model.outputs, results, strict=True):
        g.output(name, value)
    return g.build()


BY_SIZES = mk.Rule(lambda x: x.Abs(), lambda x: x.Mul(x.Sign()).Reshape(x.Shape()))

PASSES = {
    "rename": lambda model, _: model.rename({next(iter(model.outputs)): "renamed"}),
    "sort_nodes": lambda model, _: model.sort_nodes(),
    "extract": lambda model, _: model.extract(list(model.inputs), list(model.outputs)),
    "inline_functions": lambda model, _: model.inline_functions(),
    "without_metadata": lambda model, _: model.without_metadata(),
    "with_dims": lambda model, feeds: model.with_dims(sizes_given(model, feeds)),
    "with_inputs": lambda model, _: model.with_inputs(model.inputs),
    "opset 13": lambda model, _: model.with_opset(13),
    "opset 23": lambda model, _: model.with_opset(23),
    "simplify": lambda model, _: mk.simplify(model),
    "rewrite": lambda model, _: mk.rewrite(model, BY_SIZES),
    "with_precision": lambda model, _: mk.with_precision(model, mk.float64),
    "open": lambda model, _: unedited(model),
    "edit": lambda model, _: edited(model),
    "inline": lambda model, _: inlined(model),
}


@pytest.mark.parametrize("seed", seeds(12))
def test_no_pass_believes_a_false_size_or_stops_at_one(seed):
    case = generate(seed)
    model, feeds = mk.Model(case.proto), case.feeds[0]
    stale = with_false_sizes(model, seed)
    for name, change in PASSES.items():
        with warnings.catch_warnings(action="ignore"):
            try:
                expected = change(model, feeds).run(feeds)
            except mk.ModelkitError:
                continue  # It is refused for another reason, such as an opset that cannot hold it.
            found = change(stale, feeds).run(feeds)
        assert_same_results(list(found.values()), list(expected.values()), name)
