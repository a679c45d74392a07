"""One-node models of onnxruntime's own operators: run on both sides, and inferred."""

import numpy as np
import pytest
from onnx import helper

import modelkit as mk
from modelkit.ops.contrib import MICROSOFT
from modelkit.protos.nodes import attribute_value
from modelkit.protos.types import type_of
from tests.support.engine import assert_same, node_model, run_onnxruntime, run_ours


def _model(op_type, inputs, domain=MICROSOFT, opset=1, attributes=None, **options):
    """`attributes` holds those whose names are taken here."""
    model, feeds = node_model(op_type, opset, inputs, domain=domain, **options)
    model.graph.node[0].attribute.extend(
        map(helper.make_attribute, attributes or {}, (attributes or {}).values())
    )
    return model, feeds


def run(op_type, inputs, **options):
    """Our outputs. Inference must give their types, with every size that it can know."""
    model, feeds = _model(op_type, inputs, **options)
    ours = run_ours(model, feeds)
    inferred = mk.Model(model).infer_types()
    inferred.check()
    assert list(inferred.outputs.values()) == list(map(type_of, ours))
    assert _built_types(model) == list(map(type_of, ours))
    return ours


def _built_types(model):
    """The types that `op.custom` gives for the same call."""
    g, (node,) = mk.Graph("g", opset=model.opset_import[0].version), model.graph.node
    values = {info.name: g.input(info.name, info.type) for info in model.graph.input}
    values |= {tensor.name: tensor for tensor in model.graph.initializer}
    options = {attribute.name: attribute_value(attribute) for attribute in node.attribute}
    options |= {"domain": node.domain, "outputs": len(node.output)}
    made = g.op.custom(node.op_type, *map(values.get, node.input), **options)
    return [value.type for value in (made if isinstance(made, tuple) else [made])]


def compare(op_type, inputs, *, atol=1e-4, steps=0, **options):
    """The same, beside onnxruntime. A quantized result may be some `steps` off, in few places."""
    ours = run(op_type, inputs, **options)
    model, feeds = _model(op_type, inputs, **options)
    theirs = run_onnxruntime(mk.Model(model).infer_types().proto, feeds)
    if steps:
        gaps = abs(ours[0].astype(int) - theirs[0])
        assert (ours[0].dtype, ours[0].shape) == (theirs[0].dtype, theirs[0].shape)
        assert gaps.max() <= steps and np.mean(gaps > 0) < 0.05
    else:
        assert_same(ours, theirs, rtol=1e-4, atol=atol)
    return ours


def assert_refused(op_type, inputs, message, *, by_check=True, **options):
    """The engine refuses the node, and so does `check` if shapes and attributes show the fault."""
    model, feeds = _model(op_type, inputs, **options)
    with pytest.raises(mk.RunError, match=None if by_check else message):
        run_ours(model, feeds)
    if by_check:
        with pytest.raises(mk.CheckError, match=f"{op_type}.*{message}"):
            mk.Model(model).check()


def normal(*shapes):
    """Small floats of each shape, all different. None stays None."""
    random = np.random.default_rng(0)
    return [None if s is None else random.normal(0, 1, s).astype(np.float32) for s in shapes]


def codes(shape, dtype=np.uint8, seed=0):
    """Bytes of 7 bits, whose products do not saturate on any processor."""
    low = 0 if dtype == np.uint8 else -64
    return np.random.default_rng(seed).integers(low, low + 128, shape).astype(dtype)


def int32(values):
    return np.array(values, np.int32)
