"""What the builder's tests share."""

import traceback
from contextlib import contextmanager

import onnx
import pytest

import modelkit as mk
from modelkit.protos.walk import all_nodes
from tests.support.engine import assert_same, run_onnxruntime


def run_both(model, **feeds):
    """The outputs on our engine, once onnx has accepted the model and onnxruntime has agreed."""
    model.check()
    onnx.checker.check_model(model.proto)
    ours = list(model.run(feeds).values())
    assert_same(ours, run_onnxruntime(model.proto, feeds), atol=1e-5)
    return ours[0] if len(ours) == 1 else ours


def op_types(model):
    return [node.op_type for node in all_nodes(model.proto)]


def look_at_everything(g):
    """Read every node, attribute and constant of a graph. Returns what was seen."""
    nodes = g.nodes(nested=True)
    values = {id(v._slot): v for n in nodes for v in (*n.inputs, *n.outputs) if v is not None}
    seen = [(repr(n), n.name, n.attributes, n.bodies) for n in nodes]
    return seen + [(v.type, v.const_value, v.producer, v.consumers) for v in values.values()]


@contextmanager
def refused(*words):
    """Expect a BuildError with these words, whose traceback ends close to the user's line."""
    with pytest.raises(mk.BuildError) as raised:
        yield
    for word in words:
        assert word in str(raised.value)
    files = [frame.filename for frame in traceback.extract_tb(raised.value.__traceback__)]
    last_of_users = max(i for i, file in enumerate(files) if "tests" in file)
    assert len(files) - last_of_users <= 5
