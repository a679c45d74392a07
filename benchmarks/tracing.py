"""Tracing, beside onnx.helper; and traced models on onnxruntime, beside ones written by hand."""

import itertools
import time
from functools import partial

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import modelkit as mk
from benchmarks import timing
from benchmarks.timing import row
from modelkit import op

seconds = partial(timing.seconds, clock=time.process_time)  # Each side has one thread.
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def encoder(layers):
    weights = [[normal(16, 16 + i) for _ in range(4)] for i in range(layers)]

    def function(x):
        for query, key, value, out in weights:
            scores = (x @ query) @ (x @ key).mT / 4
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            x = x + shares / shares.sum(-1, keepdims=True) @ (x @ value) @ out.T
            x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x

    return function


def by_helper(model):
    """What makes the same nodes with onnx.helper, and checks them."""
    proto, arrays = model.proto, dict(model.weights)
    calls = [(n.op_type, n.input[:], n.output[:], n.attribute) for n in proto.graph.node]
    calls = [(*c[:3], {a.name: helper.get_attribute_value(a) for a in c[3]}) for c in calls]
    ends = proto.graph.input[:], proto.graph.output[:]

    def make():
        nodes = [helper.make_node(*call[:3], **call[3]) for call in calls]
        tensors = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
        graph = helper.make_graph(nodes, "g", *ends, tensors)
        onnx.checker.check_model(helper.make_model(graph, opset_imports=proto.opset_import), True)

    return make


def filled(x):
    y, state = np.zeros_like(x), np.zeros(x.shape[1], np.float32)
    for i in range(len(x)):
        y[i] = state = np.tanh(state + x[i])
    return y


def appended(x):
    rows, state = [], np.zeros(x.shape[1], np.float32)
    for item in x:
        rows.append(state := np.tanh(state + item))
    return np.array(rows)


def scanned(x):
    return mk.scan(lambda s, item: ((s + item).Tanh(),) * 2, np.zeros(x.shape[1], "f"), x)[1]


def differences(x):
    y = x.copy()
    y[:, 1:-1] = x[:, 2:] - x[:, :-2]
    return y


def written():
    """NumPy's code, the nodes by hand, the inputs and a target. By hand, edge cases are ignored."""
    x, rows, v = normal(512, 1024), normal(1000, 128), normal(1024)
    return {
        "`y[i] = row` in a loop": (filled, scanned, [rows], 1.5),
        "`append` in a loop": (appended, scanned, [rows], 1.5),
        "a slice assigned": (
            differences,
            lambda x: op.Concat(x[:, :1], x[:, 2:] - x[:, :-2], x[:, -1:], axis=1),
            [x],
            1.5,
        ),
        "`max`": (lambda x: x.max(-1), lambda x: x.ReduceMax([1], keepdims=0), [x], 4),
        "`log1p`": (np.log1p, lambda x: (x + 1).Log(), [abs(x)], 2),
        "`expm1`": (np.expm1, lambda x: x.Exp() - 1, [x], 7),
        "float `//`": (
            np.floor_divide,
            lambda a, b: (a / b).Floor(),
            [np.round(x * 99), np.round(abs(normal(512, 1024)) * 9) + 1],
            7,
        ),
        "`matrix @ vector`": (lambda x: x @ v, lambda x: x.MatMul(v), [x], None),
    }


def on_onnxruntime(function, arrays):
    model = mk.trace(function, *(mk.float32["N", array.shape[1]] for array in arrays))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.to_bytes(), options)
    return partial(session.run, None, dict(zip(model.inputs, arrays, strict=True)))


def main():
    names = (f"N{i}" for i in itertools.count())  # A new name defeats the cache of inference.
    for label, function, target in (
        ("3 nodes", lambda x: np.maximum(np.tanh(x), 0).mT, 6),
        ("an encoder of 40 layers", encoder(40), 3),
    ):
        ours = lambda f=function: mk.trace(f, mk.float32[next(names), "S", 16])  # noqa: E731
        times = seconds(ours, by_helper(ours()), calls=5)
        row(f"Trace {label}, beside onnx.helper", *times, target)
    for label, (function, by_hand, arrays, target) in written().items():
        ours, peer = on_onnxruntime(function, arrays), on_onnxruntime(by_hand, arrays)
        np.testing.assert_allclose(ours()[0], peer()[0], 2e-3, 2e-3)
        row(f"Run {label}, beside nodes by hand", *seconds(ours, peer, calls=20), target)
