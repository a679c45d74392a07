"""Small models for the tests of storage, transforms and diff."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from modelkit.model import Model, parse
from tests.support.engine import assert_same, run_onnxruntime


def weighted(value=1.0, size=1000):
    """`y = x * w + b`, where both weights are large enough to be held."""
    weights = [
        numpy_helper.from_array(np.arange(size, dtype=np.float32) * value, name) for name in "wb"
    ]
    graph = helper.make_graph(
        [helper.make_node("Mul", ["x", "w"], ["t"]), helper.make_node("Add", ["t", "b"], ["y"])],
        "weighted",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [size])],
        weights,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def at_opset(opset, text):
    """A model from text with no header. It may call functions of the domain `my`."""
    extra = ', "my" : 1' if "my." in text else ""
    version = max(helper.find_min_ir_version_for([helper.make_opsetid("", opset)]), 4)
    header = f'<ir_version: {10 if extra else version}, opset_import: ["" : {opset}{extra}]>'
    return parse(f"{header}\n{text}")


def op_types(model):
    return [node.op_type for node in model.bundle.proto.graph.node]


def sample_feeds(model, **given):
    """Seeded values for the inputs that are not given. A size that is not fixed is 3."""
    random = np.random.default_rng(0)
    feeds = {name: np.asarray(value, model.inputs[name].dtype) for name, value in given.items()}
    for name, type in model.inputs.items():
        if name not in feeds:
            shape = [size if isinstance(size, int) else 3 for size in type.shape]
            feeds[name] = np.asarray(random.normal(size=shape) * 2).astype(type.dtype)
    return feeds


def assert_computes_the_same(old: Model, new: Model, *, onnxruntime=True, atol=1e-5, **given):
    """`new` is valid, and gives `old`'s results on the engine and on onnxruntime."""
    onnx.checker.check_model(new.proto, full_check=True)
    new.check()
    feeds = sample_feeds(old, **given)
    expected = list(old.run(feeds).values())
    renamed = dict(zip(new.inputs, (feeds[name] for name in old.inputs), strict=True))
    assert_same(list(new.run(renamed).values()), expected, rtol=1e-4, atol=atol)
    if onnxruntime:
        assert_same(run_onnxruntime(new.proto, renamed), expected, rtol=1e-4, atol=atol)


def typed(opset, nodes, inputs="float[N,4,5,6] x", weights=""):
    """A model of nodes that compute `y`, with its types inferred."""
    return at_opset(opset, f"g ({inputs}) => (y) <{weights}> {{ {nodes} }}").infer_types()
